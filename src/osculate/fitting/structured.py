"""A fit with more structure than one curve: ties, constraints, groups, or errors in x."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from osculate.api.squares_observer import watch
from osculate.api.squares_options import checked_start
from osculate.fitting import errors_in_x
from osculate.fitting.constrained import (
    Active,
    Constraints,
    constrained_inverse,
    within_constraints,
)
from osculate.fitting.fit import Fit
from osculate.fitting.flat_bounds import with_flat_bounds_held
from osculate.fitting.groups import curve as groups
from osculate.fitting.groups.solving import (
    prepare_groups,
    review_constrained,
    solve_groups,
    solve_orthogonal_groups,
)
from osculate.fitting.parameters import NamedParameters, with_defaults
from osculate.fitting.single import (
    apply_fit_options,
    choose_derivatives,
    finish,
    new_fit,
    require_enough_points,
    solved,
)
from osculate.fitting.structure import Structure
from osculate.fitting.structured_inputs import (
    check_structure,
    checked_points,
    for_every_group,
    laid_out,
)
from osculate.fitting.ties import tie_entries, with_tied_rows, without_tied
from osculate.formula.layout import Layout, TiedModel
from osculate.problems import data
from osculate.problems.losses import FOR_ERRORS
from osculate.problems.orthogonal import OrthogonalCurve
from osculate.problems.reasons import Reason
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.sensitivity.covariance import Uncertainty, estimate, variances_of
from osculate.sensitivity.factored import FactoredCovariance
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.ranges import require_data_range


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
    check_structure(structure, jac)
    x, y, sigma, labels, sigma_x = checked_points(
        xdata, ydata, sigma, structure, check_finite, nan_policy
    )
    p0, bounds, fixed = map(for_every_group, settings)
    given = NamedParameters(f, p0, bounds, fixed, tied=structure.tied)
    names, members = groups.numbered(labels) if labels is not None else ([], None)
    shared = [structure.shared] if isinstance(structure.shared, str) else structure.shared
    layout = Layout(given.names, structure.tied, names, [] if shared is None else list(shared))
    parameters, limits = without_tied(layout, laid_out(given, layout, settings), given.fixed)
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
        prepare_groups(problem, jac)
    require_enough_points(free - constraints.equations, problem.residuals.count)
    require_data_range(problem.residuals)

    solve = solved if members is None else partial(solve_groups, jac=jac)
    if sigma_x is not None:
        plain, problem = problem, errors_in_x.orthogonal(problem, sigma_x)
        ordinary = solve(plain, chosen.auxiliary(), unknown)
        is_usable = ordinary.reason == Reason.CONVERGED or unknown is not None
        errors_in_x.start_from(problem, ordinary, is_usable and ordinary.cost < math.inf)
    (watched, observer), active = watch(problem, chosen, progress, callback), Active([])
    try:
        if sigma_x is None:
            outcome = solve(problem, watched, unknown)
        elif members is None:
            outcome = errors_in_x.solve_orthogonal(problem, watched)
        else:
            outcome = solve_orthogonal_groups(problem, watched, jac)
        if constraints:
            unconstrained = outcome
            outcome, active = within_constraints(problem, watched, constraints, unconstrained)
            if members is not None and unconstrained.reason != Reason.CONVERGED:
                review_constrained(problem, chosen, outcome, jac, constraints)
    finally:
        if observer:
            observer.close()
    finish(problem, chosen.auxiliary() if active.texts else chosen, outcome)
    fit = _fit(problem, chosen, outcome, layout, active, absolute_sigma, full_output)
    fit["constraints"] = constraints.texts
    if active.texts and active.normals.shape[0] > constraints.equations:
        fit["free_parameters"] = constraints.free_count(active, problem.parameters.movable)
    return fit


def _fit(
    problem: SquaresProblem,
    options: Options,
    outcome: Outcome,
    layout: Layout,
    active: Active,
    absolute: bool,
    full: bool,
) -> Fit:
    """Find the covariance, fill in the tied parameters, and make the result."""
    absolute, movable = absolute or problem.loss.is_absolute, problem.parameters.movable
    free = int(np.sum(movable))
    spread: Any
    if layout.groups and not outcome.cost < math.inf:
        spread = FactoredCovariance.of_root(np.empty((len(movable), 0)), movable)
        uncertainty = Uncertainty(None, 0.0, math.inf, math.inf, spread)
    elif not outcome.cost < math.inf or not (active.texts or layout.groups):
        found = estimate(problem, outcome, free, absolute)
        spread, uncertainty = with_flat_bounds_held(problem, outcome, *found)
    else:
        weights = problem.loss.weigh(outcome.residuals, FOR_ERRORS)[2]
        if layout.groups:
            inverse, rank = groups.grouped_inverse(problem, outcome, weights)
        if active.texts and layout.groups and rank == free:
            inverse, taken = inverse.along(active.normals)
            rank = free = free - taken
        elif active.texts:  # The constraints may be what determines a parameter.
            inverse, rank, free = constrained_inverse(outcome, weights, active.normals, movable)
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
