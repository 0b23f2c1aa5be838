"""Tell a fit that has run off toward infinity from one whose parameters are merely redundant.

The judge of an ordinary run compares its end with its start. A search has no start to compare with.
"""

import numpy as np

from osculate.problems.reasons import Reason
from osculate.solvers.squares.judge import at, undetermined
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.task import Task
from osculate.solvers.squares.vectors import BOUNDS, LOWER, START, UPPER

VAGUE = 1e3  # A standard error this many times the value is as good as infinite.


def has_run_away(task: Task, outcome: Outcome) -> bool:
    """Say whether an undetermined parameter can grow at no cost, but not shrink."""
    if outcome.reason != Reason.CONVERGED or outcome.triangle is None:
        return False
    lower, upper = task.setup[BOUNDS]
    task, x = task.variant(observe=None, tolerances=None, evaluation_limit=60), outcome.x
    level = outcome.cost * (1 + 1e-3) + 100 * outcome.noise
    on_bound = np.sum(task.setup[BOUNDS] == x)

    def rises(j: int, factor: float) -> bool | None:
        """Hold parameter j at a multiple of its value, and refit. None if that settles nothing."""
        setup = at(task.setup, x)
        setup[[START, LOWER, UPPER], j] = factor * x[j]
        if not lower[j] <= setup[START, j] <= upper[j]:
            return None
        held = task.attempt(setup)
        inside = np.sum(task.setup[BOUNDS] == held.x) <= on_bound
        sound = held.reason == Reason.CONVERGED and held.regular and inside
        return False if held.cost <= level else (sound or None)

    lost, root = undetermined(outcome, lower < upper)
    lost |= np.sum(root**2, axis=1) * 2 * outcome.cost / task.points > (VAGUE * x) ** 2
    return any(
        rises(j, 2.0) is False and any(rises(j, 100.0**-k) for k in range(1, 9))
        for j in np.flatnonzero(lost).tolist()
    )
