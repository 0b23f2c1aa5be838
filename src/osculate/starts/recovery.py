"""Take a least-squares task to a verdict: run it, confirm the tape, and recover from a plateau."""

import math

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.problems.reasons import Reason
from osculate.solvers.squares.judge import Judge, at
from osculate.solvers.squares.outcome import Interrupted, Outcome
from osculate.solvers.squares.ranges import require_range
from osculate.solvers.squares.task import Task
from osculate.solvers.squares.vectors import BOUNDS, START
from osculate.starts.search import Guesser, near, promising_starts

RECOVERABLE = (Reason.PLATEAU, Reason.STALLED, Reason.NOT_FINITE, Reason.BUDGET)
RECOVERY_EFFORT = 64
RECOVERY_BUDGET = 2000  # A caller who allows fewer evaluations has not paid for a search.
MOST_RECOVERED = 30  # Parameters. Among more, random starts find nothing.
# Relative to a variable: a distance that still counts as a special place, and a move away from it.
SPECIAL, NEARBY = 1e-6, 1e-3


def solve(task: Task, guess: Guesser | None = None) -> Outcome:
    """Return the final outcome, with its residuals. `guess` supplies starts for a recovery."""
    outcome = reviewed(task, task.setup)
    require_range(task, outcome)
    if _deserves_recovery(task, outcome):
        try:
            outcome = search(task, outcome, guess or near(task.setup[START]), RECOVERY_EFFORT)
        except KeyboardInterrupt:
            raise Interrupted(outcome) from None
    return confirmed(task, outcome, guess)


def confirmed(task: Task, outcome: Outcome, guess: Guesser | None) -> Outcome:
    """Check a taped answer against a real call of the model; if they differ, drop the tape."""
    if task.tape is None:
        return outcome
    if outcome.residuals is None:
        outcome.residuals = task.residuals(outcome.x.copy())
    cost = task.loss.weigh(outcome.residuals, 1.0)[0]
    # Differences get past an infinite derivative, such as that of √x at a bound of zero.
    singular = outcome.reason in (Reason.NOT_FINITE, Reason.BAD_GRADIENT)
    if agrees(cost, outcome) and not singular and _agrees_nearby(task, outcome):
        outcome.cost = cost
        return outcome
    if outcome.reason in (Reason.INTERRUPTED, Reason.STOPPED):  # The caller wants no more runs.
        outcome.cost = cost
        return outcome
    task.tape = None
    return solve(task, guess)


def is_generic(outcome: Outcome, setup: Array) -> bool:
    """Say whether x is as good as random, so that functions which agree there are the same.

    A term that a tape lacks may well vanish at a start, at a bound or at zero.
    """
    for x, start, lower, upper, _ in zip(outcome.x.tolist(), *setup.tolist(), strict=True):
        near = SPECIAL * abs(start)
        if lower < upper and (abs(x) <= near or abs(x - start) <= near or x in (lower, upper)):
            return False
    return not outcome.still


def beside(x: Array, setup: Array) -> Array:
    """Return a setup that starts near x, where every variable has moved."""
    sizes = np.maximum(abs(x), abs(setup[START]))
    step = NEARBY * np.where(sizes > 0, sizes, 1.0) * NUMPY.random(len(x), 8)
    ahead, behind = (np.clip(x + way, *setup[BOUNDS]) for way in (step, -step))
    return at(setup, np.where(abs(ahead - x) >= abs(behind - x), ahead, behind))


def _agrees_nearby(task: Task, outcome: Outcome) -> bool:
    if not task.is_compiled or is_generic(outcome, task.setup):
        return True
    nearby = task.variant(evaluation_limit=1, observe=None).attempt(beside(outcome.x, task.setup))
    return agrees(task.cost(nearby.x), nearby)


def agrees(cost: float, outcome: Outcome) -> bool:
    """Say whether the cost from a real call of the model bears out a taped run."""
    return cost < math.inf and abs(cost - outcome.cost) <= 1e-10 * cost + 1e3 * outcome.noise


def _deserves_recovery(task: Task, outcome: Outcome) -> bool:
    if outcome.is_plain:
        return False
    limited = task.evaluation_limit is not None and task.evaluation_limit < RECOVERY_BUDGET
    small = outcome.triangle is not None and len(outcome.x) <= MOST_RECOVERED
    if limited or not small or not outcome.cost < math.inf:
        return False
    if outcome.reason != Reason.CONVERGED:
        return outcome.reason in RECOVERABLE
    # Two terms that have merged into one may be a saddle, with a better fit elsewhere.
    judge = Judge(task)
    return (
        judge.is_singular(outcome)
        and not judge.is_exact(outcome)
        and not judge.is_always_singular()
    )


def reviewed(task: Task, setup: Array) -> Outcome:
    """Run from one setup and judge the end, with no recovery."""
    outcome = task.attempt(setup)
    if outcome.is_plain and outcome.jacobian is None and not outcome.still:
        return outcome
    try:
        return _judged(task, setup, outcome)
    except KeyboardInterrupt:
        raise Interrupted(outcome) from None


def _judged(task: Task, setup: Array, outcome: Outcome) -> Outcome:
    claimed = outcome.derivatives in ("given", "tape") and not (task.automatic or task.is_compiled)
    claimed |= task.pattern is not None
    ended = outcome.reason in (Reason.CONVERGED, Reason.STALLED)
    if claimed and ended and Judge(task.variant(setup=setup)).contradicts(outcome):
        outcome.reason, outcome.passed = Reason.BAD_GRADIENT, 0
        return outcome
    if outcome.is_plain:
        return Judge(task.variant(setup=setup)).off_saddle(outcome) if outcome.still else outcome
    if not outcome.cost < math.inf:
        return outcome
    return Judge(task.variant(setup=setup)).review(outcome)


def search(task: Task, best: Outcome, guess: Guesser, effort: int) -> Outcome:
    """Return the best of `best` and of runs from promising starts."""
    for start in promising_starts(task, guess, effort if task.is_compiled else effort // 4):
        outcome = reviewed(task, at(task.setup, start))
        margin = (
            1e-8 * best.cost + min(best.noise, 1e-6 * best.cost) if best.cost < math.inf else 0.0
        )
        lower = outcome.cost < best.cost - margin or not best.cost < math.inf
        sound = outcome.reason == Reason.CONVERGED and outcome.regular
        if lower or (
            sound and best.reason != Reason.CONVERGED and outcome.cost <= best.cost + margin
        ):
            best, outcome = outcome, best
        best.add_work(outcome)
        if outcome.reason == Reason.STOPPED:
            best.reason, best.message = outcome.reason, outcome.message
        if best.reason == Reason.STOPPED or (sound and best.reason == Reason.CONVERGED):
            break
    return best
