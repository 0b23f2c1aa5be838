"""Starts for a global fit that came with none: from the most varied group, then group by group."""

from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.fitting.groups.curve import grouped_curve, on_group, with_errors_in_x
from osculate.fitting.solving import choose_derivatives, solved
from osculate.problems.curve import Curve
from osculate.problems.parameters import Parameters
from osculate.problems.reasons import Reason
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.run import run

MOST_TRIED = 3  # Groups that are fitted alone, until one determines every parameter.
SHORT_RUN = 50  # Evaluations: enough for the groups whose start is near.
# The worst groups are searched one by one, until so many in a row have gained less than this share.
PATIENCE, LEAST_GAIN = 3, 0.01


def first_start(problem: SquaresProblem, options: Options, unknown: Array, jac: Any) -> Array:
    """Return a start for the whole fit. `unknown` marks those that were not given."""
    curve, parameters = grouped_curve(problem), problem.parameters
    index, best = curve.layout.index, None
    tried: list[int | None] = [*_most_varied(problem)[:MOST_TRIED]]
    for group in tried or [None]:
        alone = fit_of_group(problem, group, parameters, jac)
        outcome = solved(alone, options, unknown[index[group or 0]])
        is_sound = outcome.reason == Reason.CONVERGED and outcome.full_rank
        best = outcome if best is None or is_sound else best
        if is_sound:
            break
    assert best is not None
    found = np.empty(parameters.size)
    found[index] = best.x
    start = parameters.clip(np.where(unknown & np.isfinite(found), found, parameters.start))
    if not curve.is_local.any():
        return start
    shared = index[0, ~curve.is_local]
    held = parameters.starting_at(start).holding(shared, start[shared])
    if held.movable.any():
        start = run(problem, held, options.limited(SHORT_RUN)).x
    return repaired(problem, options, start, unknown, jac)


def repaired(
    problem: SquaresProblem, options: Options, x: Array, unknown: Array, jac: Any
) -> Array:
    """Search for better values of the worst groups' own parameters, with the shared ones held."""
    curve, x, idle = grouped_curve(problem), x.copy(), 0
    index, shared = curve.layout.index, curve.layout.index[0, ~curve.is_local]
    held = problem.parameters.starting_at(x).holding(shared, x[shared])
    squares = problem.residuals(x.copy()) ** 2
    misfits = np.bincount(curve.owners, squares) / np.bincount(curve.owners)
    unknown = unknown & held.movable
    for group in np.argsort(-np.nan_to_num(misfits, nan=np.inf)).tolist():
        if unknown[index[group]].any():
            alone = fit_of_group(problem, group, held, jac)
            before = alone.cost(x[index[group]])
            outcome = solved(alone, options, unknown[index[group]])
            has_gained = outcome.cost < np.inf and not outcome.cost >= (1 - LEAST_GAIN) * before
            x[index[group]] = outcome.x if has_gained else x[index[group]]
            if (idle := 0 if has_gained else idle + 1) == PATIENCE:
                break
    return x


def _most_varied(problem: SquaresProblem) -> list[int]:
    """Return the groups with enough points for a fit of their own, the most varied first."""
    curve, data = grouped_curve(problem), problem.residuals
    counts = np.bincount(curve.owners)
    means = np.bincount(curve.owners, data.target) / counts
    spreads = np.bincount(curve.owners, data.whiten(data.target - means[curve.owners]) ** 2)
    order = np.argsort(-spreads)
    needed = problem.parameters.movable[curve.layout.index].sum(axis=1)
    return order[(counts > needed)[order]].tolist()


def fit_of_group(
    problem: SquaresProblem, group: int | None, parameters: Parameters, jac: Any
) -> SquaresProblem:
    """Return the fit of one group, or for None, of all the data as one."""
    whole, data = grouped_curve(problem), problem.residuals
    at = whole.layout.index[group or 0]
    own = Parameters(parameters.start[at], parameters.lower[at], parameters.upper[at])
    if group is None:
        curve = Curve(whole.model, whole.x, whole.blank())
        alone = SquaresProblem(Residuals(curve, data.target, data.weight), own, problem.loss)
    else:
        alone = on_group(problem, group, whole.part(group, whole.x), own)
    choose_derivatives(alone, jac)
    return alone if group is None else with_errors_in_x(problem, group, alone)
