"""Tell a fit that has run off toward infinity from one whose parameters are merely redundant.

The judge of an ordinary run compares its end with its start. A search has no start to compare with.
"""

import numpy as np

from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.judge import undetermined
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.run import run

VAGUE = 1e3  # A standard error this many times the value is as good as infinite.


def has_run_away(problem: SquaresProblem, options: Options, outcome: Outcome) -> bool:
    """Say whether an undetermined parameter can grow at no cost, but not shrink."""
    if outcome.reason != Reason.CONVERGED or not outcome.is_dense:
        return False
    lower, upper = problem.parameters.bounds
    options, x = options.auxiliary(60), outcome.x
    level = outcome.cost * (1 + 1e-3) + 100 * outcome.noise
    on_bound = np.sum(problem.parameters.bounds == x)

    def rises(j: int, factor: float) -> bool | None:
        """Hold parameter j at a multiple of its value, and refit. None if that settles nothing."""
        if not lower[j] <= factor * x[j] <= upper[j]:
            return None
        held = run(problem, problem.parameters.starting_at(x).holding(j, factor * x[j]), options)
        inside = np.sum(problem.parameters.bounds == held.x) <= on_bound
        sound = held.reason == Reason.CONVERGED and held.full_rank and inside
        return False if held.cost <= level else (sound or None)

    lost, root = undetermined(outcome, lower < upper)
    lost |= np.sum(root**2, axis=1) * 2 * outcome.cost / problem.points > (VAGUE * x) ** 2
    return any(
        rises(j, 2.0) is False and any(rises(j, 100.0**-k) for k in range(1, 9))
        for j in np.flatnonzero(lost).tolist()
    )
