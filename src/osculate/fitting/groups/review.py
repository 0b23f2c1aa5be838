"""A verdict for each doubtful group of a global fit.

One group that runs off to a plateau changes the whole cost too little for the sparse run to judge.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.fitting.groups.curve import grouped_curve, grouped_inverse
from osculate.fitting.groups.starts import fit_of_group
from osculate.fitting.solving import solved
from osculate.problems.parameters import Parameters
from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.outcome import Outcome

# A group is doubtful if a step of one standard error misses its linear effect by this share.
MOST_MISS = 1.0
PATIENCE = 10  # The most doubtful go first, until so many in a row have proved sound.
LEAST_GAIN = 1e-6  # Of a group's cost.


class Review(NamedTuple):
    x: Array
    has_gained: bool
    failures: dict[int, Reason]  # By group.


def review(
    problem: SquaresProblem,
    given: Parameters,
    options: Options,
    outcome: Outcome,
    jac: Any,
    allows: Callable[[Array], bool] = lambda x: True,
) -> Review:
    """Fit each doubtful group as `curve_fit` would from its `given` start, with the rest held.

    A result counts only if the constraints, which `allows` stands for, leave it open.
    """
    curve, x = grouped_curve(problem), outcome.x.copy()
    index, shared = curve.layout.index, curve.layout.index[0, ~curve.is_local]
    starts = [given.starting_at(start).holding(shared, x[shared]) for start in (given.start, x)]
    failures: dict[int, Reason] = {}
    has_gained, sound = False, 0
    for group in _doubtful(problem, outcome).tolist():
        for start in starts:  # The second serves if the first finds a worse minimum.
            alone = fit_of_group(problem, group, start, jac)
            before, found = alone.cost(outcome.x[index[group]]), solved(alone, options, None)
            if found.cost <= (1 + LEAST_GAIN) * before + found.slack:
                break
        is_lower = found.cost < (1 - LEAST_GAIN) * before - found.slack
        moved = x.copy()
        moved[index[group]] = found.x
        if not allows(moved):
            is_lower = False
        elif found.reason != Reason.CONVERGED:
            failures[group] = found.reason
        elif is_lower:
            x, has_gained = moved, True
        if (sound := 0 if is_lower or group in failures else sound + 1) == PATIENCE:
            break
    return Review(x, has_gained, failures)


def _doubtful(problem: SquaresProblem, outcome: Outcome) -> Array:
    """Return the groups whose own parameters are far from linear, or undetermined; worst first."""
    curve, inverse = grouped_curve(problem), grouped_inverse(problem, outcome, None)[0]
    residuals, own = outcome.residuals, curve.layout.index[:, curve.is_local]
    scatter, misses = np.sqrt(np.mean(residuals**2)), np.zeros(len(own))
    explored = problem.exploring()
    for column in inverse.local.T if not outcome.is_exact else ():
        step = problem.parameters.clip(outcome.x + scatter * column) - outcome.x
        miss = explored.residuals(outcome.x + step) - residuals - outcome.jacobian @ step
        misses += np.bincount(curve.owners, (miss / scatter) ** 2)
    misses[inverse.lost[own].any(axis=1) | np.isnan(misses)] = np.inf
    order = np.argsort(-misses, kind="stable")
    return order[misses[order] > MOST_MISS**2]
