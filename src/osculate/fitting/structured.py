"""A fit with more structure than one curve: ties, constraints, groups, or errors in x."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from osculate.api.squares_observer import watch
from osculate.api.squares_options import checked_start
from osculate.arrays.space import Array
from osculate.fitting import errors_in_x
from osculate.fitting.arguments import (
    Arguments,
    apply_fit_options,
    checked_data,
    new_problem,
    require_enough_points,
)
from osculate.fitting.constrained import Active, Constraints, within_constraints
from osculate.fitting.fit import Fit
from osculate.fitting.groups.curve import GroupedCurve
from osculate.fitting.groups.inputs import checked_labels, for_every_group, laid_out, numbered
from osculate.fitting.groups.solving import prepare_groups, review_constrained, solve_groups
from osculate.fitting.parameters import NamedParameters, Settings, parameters_of, with_defaults
from osculate.fitting.single import new_fit, quiet_fit
from osculate.fitting.solving import choose_derivatives, finish, solved
from osculate.fitting.structured_errors import structured_estimate
from osculate.fitting.ties import layout_entries, with_tied_rows, without_tied
from osculate.formula.layout import Layout, TiedModel
from osculate.formula.model import column_or
from osculate.problems import data
from osculate.problems.curve import Curve
from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.sensitivity.factored import FactoredCovariance
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.ranges import require_data_range


class Structure(NamedTuple):
    """The arguments of `curve_fit` with these names."""

    tied: Any
    constraints: Any
    by: Any
    shared: Any
    sigma_x: Any

    def with_columns(self, model: Any, table: Any) -> "Structure":
        """Replace the names of columns by their values."""
        if not (isinstance(self.by, str) or isinstance(self.sigma_x, str | Mapping)):
            return self
        sigma_x = errors_in_x.sigma_x_from(self.sigma_x, model, table)
        return self._replace(by=column_or(self.by, table, "by"), sigma_x=sigma_x)

    def check(self, jac: Any) -> None:
        if self.shared is not None and self.by is None:
            raise ValueError("`shared` needs `by`, which says to which group each point belongs.")
        for name in ("tied", "by", "sigma_x") if callable(jac) else ():
            if getattr(self, name) is not None:
                raise ValueError(
                    f"`jac` cannot be a function in a fit with `{name}`: leave it out."
                )


def structured_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    settings: Settings,
    structure: Structure,
    given: Arguments,
) -> Fit:
    """Like `quiet_fit`."""
    structure.check(given.jac)
    x, y, labels, sigma_x = _points(xdata, ydata, structure, given)
    if structure.tied is structure.constraints is structure.by is None:
        return quiet_fit(f, x, ydata, *parameters_of(f, *settings), given, sigma_x)
    x, y, sigma = checked_data(x, ydata if labels is None else y, given)

    p0, bounds, fixed = map(for_every_group, settings)
    named = NamedParameters(f, p0, bounds, fixed, tied=structure.tied)
    groups, members = numbered(labels) if labels is not None else ([], None)
    shared = [structure.shared] if isinstance(structure.shared, str) else structure.shared
    layout = Layout(named.names, structure.tied, groups, [] if shared is None else list(shared))
    parameters, limits = without_tied(layout, laid_out(named, layout, settings))
    parameters, unknown = with_defaults(checked_start(parameters, layout.names))
    constraints = Constraints(layout, structure.constraints, limits)

    model = TiedModel(f, named.names, layout.tied) if layout.ties else f
    curve = Curve(model, x, y) if members is None else GroupedCurve(model, x, y, layout, members)
    problem = new_problem(curve, y, ydata, sigma, parameters)
    options = apply_fit_options(problem, given.options)
    if groups:
        prepare_groups(problem, given.jac)
    require_enough_points(parameters.movable.sum() - constraints.equations, problem.residuals.count)
    require_data_range(problem.residuals)

    solve: Any = partial(solve_groups, jac=given.jac) if groups else solved
    if sigma_x is not None and groups:
        ordinary, problem = problem, errors_in_x.orthogonal(problem, sigma_x)
        errors_in_x.start_from(problem, solve(ordinary, options.auxiliary(), unknown), unknown)
    elif sigma_x is not None:
        problem, first = errors_in_x.started(problem, sigma_x, options, unknown, given)
        solve = partial(solved, first=first)
    elif not groups:
        choose_derivatives(problem, given.jac, given.options)

    (watched, observer), active = (
        watch(problem, options, given.progress, given.callback),
        Active([]),
    )
    try:
        outcome = free = solve(problem, watched, unknown if sigma_x is None else None)
        if constraints:
            outcome, active = within_constraints(problem, watched, constraints, free)
            if groups and free.reason != Reason.CONVERGED:
                review_constrained(problem, options, outcome, given.jac, constraints)
    finally:
        if observer:
            observer.close()
    finish(problem, options.auxiliary() if active.texts else options, outcome)
    return _fit(problem, options, outcome, constraints, active, given)


def _points(
    xdata: Any, ydata: Any, structure: Structure, given: Arguments
) -> tuple[Any, Array, Array | None, Array | None]:
    """Return x and y; and the labels and sigma_x of the points that `checked_data` will keep."""
    x, y = data.predictors(xdata), data.numeric(ydata, "ydata")
    labels, sigma_x, omits = None, None, given.nan_policy == "omit"
    if y.ndim == 0:
        raise ValueError("`ydata` must have an entry for each point.")
    if structure.by is not None:
        sigma = data.standard_deviations(given.sigma, ydata)
        labels, y = checked_labels(structure.by, x, y, sigma, omits)
    if structure.sigma_x is not None:
        x, sigma_x = errors_in_x.shaped_like(structure.sigma_x, x, y)
    if omits and (missing := np.isnan(y) | data.gaps_in(x, y.shape)).any():
        labels, sigma_x = (one if one is None else one[..., ~missing] for one in (labels, sigma_x))
    return x, y, labels, sigma_x if sigma_x is not None and np.count_nonzero(sigma_x) else None


def _fit(
    problem: SquaresProblem,
    options: Options,
    outcome: Outcome,
    constraints: Constraints,
    active: Active,
    given: Arguments,
) -> Fit:
    """Find the covariance, fill in the tied parameters, and make the result."""
    layout, absolute = constraints.layout, given.absolute_sigma or problem.loss.is_absolute
    covariance, uncertainty, size = structured_estimate(problem, outcome, layout, active, absolute)
    if layout.ties:
        outcome.x = layout.completed(outcome.x)
        problem.parameters = problem.parameters.holding(layout.is_tied, outcome.x[layout.is_tied])
        covariance = with_tied_rows(layout, outcome.x, uncertainty, covariance)
        uncertainty = uncertainty._replace(factors=covariance)
    covariance = covariance.exported() if isinstance(covariance, FactoredCovariance) else covariance
    fit = new_fit(problem, options, outcome, covariance, uncertainty, size, given)
    fit.update(layout_entries(layout), constraints=constraints.texts, active=active.texts)
    fit["undetermined"], fit.__dict__["layout"] = fit.undetermined, layout
    if active.texts and active.normals.shape[0] > constraints.equations:
        fit["free_parameters"] = constraints.free_count(active, problem.parameters.movable)
    return fit
