"""A fit with more structure than one curve: ties, constraints, groups, or errors in x."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from osculate.api.squares_observer import watch
from osculate.api.squares_options import checked_start, new_parameters
from osculate.arrays.space import Array
from osculate.fitting import errors_in_x, groups
from osculate.fitting.constrained import (
    Active,
    Constraints,
    constrained_inverse,
    within_constraints,
)
from osculate.fitting.fit import Fit
from osculate.fitting.group_starts import first_start, repaired
from osculate.fitting.parameters import NamedParameters, limits_from, with_defaults
from osculate.fitting.single import (
    apply_fit_options,
    checked_data,
    choose_derivatives,
    finish,
    new_fit,
    require_enough_points,
    solved,
)
from osculate.fitting.ties import tie_entries, with_tied_rows, without_tied
from osculate.formula.layout import Layout, TiedModel
from osculate.formula.model import column_or
from osculate.problems import data
from osculate.problems.losses import FOR_ERRORS
from osculate.problems.orthogonal import OrthogonalCurve
from osculate.problems.parameters import Parameters
from osculate.problems.reasons import Reason
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.sensitivity.covariance import Uncertainty, estimate, variances_of
from osculate.sensitivity.factored import FactoredCovariance
from osculate.solvers.squares.options import TOLERANCES, Options, Tolerances
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.ranges import require_data_range
from osculate.solvers.squares.run import run
from osculate.starts.recovery import RECOVERABLE, beside

POLISHED = Tolerances(ftol=TOLERANCES["forward"], xtol=0.0, gtol=0.0, scaled=True)
POLISHING_RUN = 8  # Evaluations.


class Structure(NamedTuple):
    """The arguments of `curve_fit` with these names."""

    tied: Any
    constraints: Any
    by: Any
    shared: Any
    sigma_x: Any

    def with_columns(self, model: Any, table: Any) -> "Structure":
        """Replace the names of columns by their values."""
        sigma_x = errors_in_x.sigma_x_from(self.sigma_x, model, table)
        return self._replace(by=column_or(self.by, table, "by"), sigma_x=sigma_x)


def structured_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    settings: tuple[Any, Any, Any],
    structure: Structure,
    *,
    sigma: Any,
    absolute_sigma: bool,
    nan_policy: str | None,
    options: dict[str, Any],
    jac: Any,
    check_finite: bool | None,
    full_output: bool,
    progress: bool | str | None,
    callback: Any,
) -> Fit:
    """Like `quiet_fit`. `settings` are `p0`, `bounds` and `fixed`, as the caller gave them."""
    _check(structure, jac)
    x, y, sigma, labels, sigma_x = _points(xdata, ydata, sigma, structure, check_finite, nan_policy)
    p0, bounds, fixed = map(_for_every_group, settings)
    given = NamedParameters(f, p0, bounds, fixed, tied=structure.tied)
    names, members = groups.numbered(labels) if labels is not None else ([], None)
    shared = [structure.shared] if isinstance(structure.shared, str) else structure.shared
    layout = Layout(given.names, structure.tied, names, [] if shared is None else list(shared))
    parameters, limits = without_tied(layout, _spread(given, layout, settings), given.fixed)
    parameters, unknown = with_defaults(checked_start(parameters, layout.names))
    constraints = Constraints(layout, structure.constraints, limits)

    model = TiedModel(f, given.names, layout.tied) if layout.ties else f
    if members is None:
        curve = data.Curve(model, x, y)
        curve.axes = data.axes_of(ydata) if y.ndim > 1 else ()
    else:
        curve = groups.GroupedCurve(model, x, y, layout, members)
    problem = SquaresProblem(
        Residuals(curve, data.flat(y), data.weights_from(sigma, y)), parameters
    )
    chosen = apply_fit_options(problem, options)
    free = int(np.sum(parameters.movable))
    if members is None:
        choose_derivatives(problem, jac, bool(options.get("col_deriv")))
    else:
        _prepare_groups(problem, jac)
    require_enough_points(free - constraints.equations, problem.residuals.count)
    require_data_range(problem.residuals)

    if sigma_x is not None and sigma_x.any():
        plain, problem = problem, errors_in_x.orthogonal(problem, sigma_x)
        start = _ordinary_start(plain, chosen.auxiliary(), unknown, jac)
        errors_in_x.require_pointwise(problem.residuals.model, start)  # type: ignore[arg-type]
        problem.parameters = problem.parameters.starting_at(start)
    (watched, observer), active = watch(problem, chosen, progress, callback), Active([])
    try:
        if sigma_x is not None and sigma_x.any():
            outcome = errors_in_x.solve_orthogonal(problem, watched)
        elif members is not None:
            outcome = _solve_groups(problem, watched, unknown, jac)
        else:
            outcome = solved(problem, watched, unknown)
        if constraints:
            outcome, active = within_constraints(problem, watched, constraints, outcome)
    finally:
        if observer:
            observer.close()
    finish(problem, chosen.auxiliary() if active.texts else chosen, outcome)
    fit = _fit(problem, chosen, outcome, layout, active, absolute_sigma, full_output)
    fit["constraints"] = constraints.texts
    return fit


def _check(structure: Structure, jac: Any) -> None:
    if structure.shared is not None and structure.by is None:
        raise ValueError("`shared` needs `by`, which says to which group each point belongs.")
    for name in ("tied", "by", "sigma_x"):
        if callable(jac) and getattr(structure, name) is not None:
            raise ValueError(f"`jac` cannot be a function in a fit with `{name}`: leave it out.")


def _points(
    xdata: Any, ydata: Any, sigma: Any, structure: Structure, check_finite: Any, nan_policy: Any
) -> tuple[Any, Array, Array | None, Array | None, Array | None]:
    """Return x, y, sigma, the labels and sigma_x, without the points that are to be omitted."""
    x, y = data.predictors(xdata), data.numeric(ydata, "ydata")
    sigma, labels, sigma_x = data.standard_deviations(sigma, ydata), None, None
    if y.ndim == 0:
        raise ValueError("`ydata` must have an entry for each point.")
    if structure.by is not None:
        labels = np.asarray(structure.by)
        if y.ndim > 1 or labels.shape != y.shape:
            raise ValueError(
                f"`by` and `ydata` must be vectors with an entry for each point, but their shapes "
                f"are {labels.shape} and {y.shape}."
            )
        if sigma is not None and sigma.ndim == 2 and sigma.size > 1:
            raise ValueError("With `by`, `sigma` must be a number or a vector, not a matrix.")
        if (missing := groups.unlabelled(labels)).any():
            if nan_policy != "omit":
                raise ValueError(f"by[{np.argmax(missing)}] names no group.{data.OMIT_ADVICE}")
            y = np.where(missing, np.nan, y)
    if structure.sigma_x is not None:
        x, sigma_x = errors_in_x.shaped_like(structure.sigma_x, x, y)
    if nan_policy == "omit" and (missing := np.isnan(y) | data.gaps_in(x, y.shape)).any():
        labels, sigma_x = (one if one is None else one[..., ~missing] for one in (labels, sigma_x))
    return *checked_data(x, y, sigma, check_finite, nan_policy), labels, sigma_x


def _is_of_one_group(name: Any) -> bool:
    return isinstance(name, str) and name.endswith("]")


def _for_every_group(given: Any) -> Any:
    if isinstance(given, Mapping):
        return {name: value for name, value in given.items() if not _is_of_one_group(name)}
    return [name for name in given if not _is_of_one_group(name)] if _are_names(given) else given


def _are_names(given: Any) -> bool:
    return isinstance(given, list | tuple | set) and all(isinstance(one, str) for one in given)


def _spread(given: NamedParameters, layout: Layout, settings: tuple[Any, Any, Any]) -> Parameters:
    """Lay out what was said of the model's parameters, and then of single ones such as a[3]."""
    index, sides = layout.index, []
    for side in (given.start, given.lower, given.upper):
        if side.ndim > 2 or (side.ndim == 2 and len(side) not in (1, len(index))):
            each = f", or one for each of the {len(index)} groups" if layout.groups else ""
            raise ValueError(f"`p0` and `bounds` must have one number for each parameter{each}.")
        whole = np.empty(index.max() + 1)
        whole[index] = side
        differs = ((whole[index] != side) & (side == side)).any(axis=0)
        for name in np.array(layout.parameters)[differs]:
            raise ValueError(f"{name} is shared, so it takes one start and one pair of bounds.")
        sides.append(whole)
    start, lower, upper = sides
    for what, setting in zip(("p0", "bounds", "fixed"), settings, strict=True):
        named = setting if isinstance(setting, Mapping) or _are_names(setting) else ()
        for name in filter(_is_of_one_group, named):
            j = layout.position_of(name, f"`{what}`")
            value = named[name] if isinstance(named, Mapping) else None
            if what == "bounds":
                lower[j], upper[j] = limits_from(value)
            elif value is not None:
                start[j] = value
            if what == "fixed":
                if not lower[j] <= start[j] <= upper[j] and lower[j] != upper[j]:
                    raise ValueError(f"{name} is fixed, but has no value within its bounds.")
                lower[j] = upper[j] = start[j]
    return new_parameters(start, (lower, upper), layout.names)


def _prepare_groups(problem: SquaresProblem, jac: Any) -> None:
    curve, parameters = groups.grouped_curve(problem), problem.parameters
    groups.require_points_in_groups(curve, parameters.movable)
    curve.check_broadcasting(beside(parameters.start, parameters).start)
    groups.choose_group_derivatives(problem, jac)


def _solve_groups(
    problem: SquaresProblem, options: Options, unknown: Array | None, jac: Any
) -> Outcome:
    curve, given = groups.grouped_curve(problem), problem.parameters
    if unknown is not None:
        start = first_start(problem, options.auxiliary(), unknown, jac)
        problem.parameters = given.starting_at(start)
    outcome = solved(problem, options, None)
    if outcome.reason in RECOVERABLE and options.evaluation_limit is None and curve.is_local.any():
        start = repaired(problem, options.auxiliary(), outcome.x, given.movable, jac)
        if not np.array_equal(start, outcome.x):
            problem.parameters, first = given.starting_at(start), outcome
            outcome = solved(problem, options, None)
            outcome.add_work(first)
    if (
        curve.broadcasts
        and outcome.cost < math.inf
        and not curve.check_broadcasting(outcome.x, True)
    ):
        problem.parameters = given
        groups.choose_group_derivatives(problem, jac)
        return _solve_groups(problem, options, unknown, jac)
    return _polished(problem, options, outcome)


def _polished(problem: SquaresProblem, options: Options, outcome: Outcome) -> Outcome:
    """Go on to the digits of a dense fit. A sparse run stops sooner, as its steps may be dear."""
    if outcome.reason != Reason.CONVERGED or options.tolerances is not None or outcome.is_exact:
        return outcome
    closer = options.auxiliary(POLISHING_RUN)._replace(tolerances=POLISHED)
    better = run(problem, problem.parameters.starting_at(outcome.x), closer)
    if not better.cost <= outcome.cost + outcome.noise:
        return outcome
    better.reason, better.passed, better.message = outcome.reason, 0, outcome.message
    better.add_work(outcome)
    return better


def _ordinary_start(
    problem: SquaresProblem, options: Options, unknown: Array | None, jac: Any
) -> Array:
    """Return the fit that takes x as exact, unless that has failed from a start of the caller's."""
    start, is_grouped = (
        problem.parameters.start,
        isinstance(problem.residuals.model, groups.GroupedCurve),
    )
    outcome = (
        _solve_groups(problem, options, unknown, jac)
        if is_grouped
        else solved(problem, options, unknown)
    )
    usable = outcome.reason == Reason.CONVERGED or (unknown is not None and outcome.cost < math.inf)
    return outcome.x.copy() if usable else start


def _fit(
    problem: SquaresProblem,
    options: Options,
    outcome: Outcome,
    layout: Layout,
    active: Active,
    absolute: bool,
    full: bool,
) -> Fit:
    absolute, free = absolute or problem.loss.is_absolute, int(np.sum(problem.parameters.movable))
    movable = problem.parameters.movable
    spread: Any
    if not outcome.cost < math.inf or not (active.texts or layout.groups):
        spread, uncertainty = estimate(problem, outcome, free, absolute)
    else:
        weights = problem.loss.weigh(outcome.residuals, FOR_ERRORS)[2]
        if active.texts:
            inverse, rank, free = constrained_inverse(outcome, weights, active.normals, movable)
        else:
            inverse, rank = groups.grouped_inverse(problem, outcome, weights)
        rank = rank if problem.residuals.count > free else free
        variance = variances_of(problem, outcome, rank, absolute)[0]
        of_cost = variances_of(problem, outcome, free, absolute)[1]
        uncertainty = Uncertainty(None, 0.0, variance, of_cost, inverse.times(variance))
        spread = uncertainty.factors
    if layout.ties:
        outcome.x = layout.completed(outcome.x)
        problem.parameters = problem.parameters.holding(layout.is_tied, outcome.x[layout.is_tied])
        factors = with_tied_rows(layout, outcome.x, uncertainty, spread)
        spread, uncertainty = factors, uncertainty._replace(factors=factors)
    spread = spread.exported() if isinstance(spread, FactoredCovariance) else spread
    fit = new_fit(problem, options, outcome, spread, uncertainty, free, absolute, full)
    fit.update(tie_entries(layout), active=active.texts)
    fit["undetermined"], fit.__dict__["layout"] = fit.undetermined, layout
    curve = problem.residuals.model
    if isinstance(curve, OrthogonalCurve):
        fit["x_fitted"] = curve.known_projection(fit.x).places.reshape(curve.x.shape)
    return fit
