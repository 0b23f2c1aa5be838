"""Take least squares to a verdict: run, confirm the tape, and recover from a plateau."""

import math

import numpy as np

from osculate.arrays.space import EPSILON, Array
from osculate.problems.draws import Guesser, near
from osculate.problems.parameters import Parameters
from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.certified import run_certified
from osculate.solvers.squares.fits import is_compilable
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.outcome import Interrupted, Outcome
from osculate.solvers.squares.ranges import require_range
from osculate.solvers.squares.rank import undetermined
from osculate.solvers.squares.run import linearized, run
from osculate.solvers.squares.trials import Trials
from osculate.starts.ranking import better, is_better, is_on_plateau
from osculate.starts.search import promising_starts
from osculate.tape.function import DISAGREES, NOT_SMOOTH, inward_step, nearby

PLATEAU = Reason.PLATEAU
RECOVERABLE = (PLATEAU, Reason.STALLED, Reason.NOT_FINITE, Reason.BUDGET)
RESTARTABLE = (Reason.CONVERGED, PLATEAU, Reason.STALLED)
# Differences get past an infinite derivative, such as that of √x at a bound of zero.
SINGULAR = (Reason.NOT_FINITE, Reason.BAD_GRADIENT)
MOST_RESTARTS = 3  # From beside bounds and zeros. Each may land on others.
RECOVERY_EFFORT = 64
RECOVERY_BUDGET = 2000  # A caller who allows fewer evaluations has not paid for a search.
MOST_RECOVERED = 30  # Parameters. Among more, random starts find nothing.
# A tape's cost may differ from the model's by this share, and this many times the guessed rounding:
# their operations come in another order.
SAME_COST, ROUNDINGS = 1e-10, 1e3
SAME_PLATEAU = 1e-5  # Far out, terms cancel, and the two differ by more than rounding suggests.
BLACK_BOX_THRIFT = 4  # A black box gets this many times fewer guesses, as each costs calls.


def solve(
    problem: SquaresProblem,
    options: Options,
    guess: Guesser | None = None,
    first: Outcome | None = None,
) -> Outcome:
    """Return the final outcome, with its residuals.

    `guess` supplies starts for a recovery. `first` is the first run's outcome, if that is over.
    """
    outcome = run_certified(problem, problem.parameters, options, first)
    try:
        require_range(problem, outcome)
        if not outcome.is_plain and _deserves_recovery(problem, options, outcome):
            outcome = search(problem, options, outcome, guess or near(problem.parameters.start))
    except KeyboardInterrupt:
        raise Interrupted(outcome) from None
    return confirmed(problem, options, outcome, guess)


def confirmed(
    problem: SquaresProblem, options: Options, outcome: Outcome, guess: Guesser | None
) -> Outcome:
    """Check a taped answer against a real call of the model; if they differ, drop the tape."""
    if problem.tape is not None and not outcome.is_generic:
        outcome = _restarted_inward(problem, options, outcome)
    if problem.tape is None:
        return outcome
    outcome.residuals = problem.residuals(outcome.x.copy())
    cost = problem.loss.cost(outcome.residuals)
    # The tape is NaN where Python's own numbers turn complex, and that stalls it too.
    singular = outcome.reason in SINGULAR or (
        outcome.reason is Reason.STALLED and problem.tape.scalars
    )
    if agrees(cost, outcome) and not singular and _agrees_nearby(problem, outcome):
        outcome.cost = cost
        return outcome
    if outcome.reason in (Reason.INTERRUPTED, Reason.STOPPED):  # The caller wants no more runs.
        outcome.cost = cost
        return outcome
    problem.drop_tape(problem.tape.obstacle or (NOT_SMOOTH if singular else DISAGREES))
    return solve(problem, options, guess)


def _restarted_inward(problem: SquaresProblem, options: Options, outcome: Outcome) -> Outcome:
    """Run again from beside the bounds and zeros that x lies on, if the cost falls there."""
    parameters, limit = problem.parameters, options.evaluation_limit
    for _ in range(MOST_RESTARTS):
        x, left = outcome.x, limit and limit - outcome.evaluations
        step = inward_step(x, parameters.clip, parameters.start)
        is_over = outcome.reason not in RESTARTABLE or (left is not None and left <= 1)
        if is_over or outcome.is_exact or not step.any():
            break
        start, quiet = (
            parameters.starting_at(x + step),
            options._replace(observer=None, evaluation_limit=left),
        )
        is_on_bounds = (parameters.clip(x - step) == x).all()
        if is_on_bounds and not (step * linearized(problem, start, quiet).gradient < 0).any():
            break
        again = run_certified(problem, start, quiet)
        if not is_better(again, outcome):
            break
        again.add_work(outcome)
        again.first_cost, outcome = outcome.first_cost, again
    return outcome


def beside(x: Array, parameters: Parameters) -> Parameters:
    """Return parameters that start near x, where every variable has moved."""
    sizes = np.maximum(abs(x), abs(parameters.start))
    return parameters.starting_at(nearby(x, parameters.clip, sizes))


def _agrees_nearby(problem: SquaresProblem, outcome: Outcome) -> bool:
    """A term that the tape lacks may well vanish at a start, at a bound or at zero."""
    assert problem.tape is not None
    if outcome.is_generic:
        return True
    x = beside(outcome.x, problem.parameters).start
    return problem.tape.agrees_at(x, problem.residuals.model(x.copy()))


def agrees(cost: float, outcome: Outcome) -> bool:
    """Say whether the cost from a real call of the model bears out a taped run."""
    share = SAME_PLATEAU if outcome.reason is PLATEAU else SAME_COST
    return cost < math.inf and abs(cost - outcome.cost) <= share * cost + ROUNDINGS * outcome.noise


def _deserves_recovery(problem: SquaresProblem, options: Options, outcome: Outcome) -> bool:
    limited = options.evaluation_limit is not None and options.evaluation_limit < RECOVERY_BUDGET
    small = outcome.is_dense and len(outcome.x) <= MOST_RECOVERED
    if limited or not small or not outcome.cost < math.inf:
        return False
    if outcome.reason != Reason.CONVERGED:
        return outcome.reason in RECOVERABLE
    # Two terms that have merged into one may be a saddle, with a better fit elsewhere.
    if outcome.is_exact or not undetermined(outcome, problem.parameters.movable)[0].any():
        return False
    if outcome.cost <= EPSILON**2 * outcome.first_cost:
        return False
    movable = problem.parameters.movable
    return movable.sum() in Trials(problem, problem.parameters, options).ranks_elsewhere(movable)


def search(problem: SquaresProblem, options: Options, best: Outcome, guess: Guesser) -> Outcome:
    """Return the best of `best` and of runs from promising starts."""
    effort = RECOVERY_EFFORT // (1 if is_compilable(problem) else BLACK_BOX_THRIFT)
    starts, problem = promising_starts(problem, options, guess, effort), problem.exploring()
    for start in starts:
        outcome = run(problem, parameters := problem.parameters.starting_at(start), options)
        if is_on_plateau(outcome, best, problem.parameters):
            outcome.is_definite = False
        if best.reason != Reason.CONVERGED or outcome.is_definite or is_better(outcome, best):
            outcome = run_certified(problem, parameters, options, outcome)
        is_sound = outcome.reason == Reason.CONVERGED and outcome.is_definite
        best = better(best, outcome)
        if best.reason == Reason.STOPPED or (is_sound and best.reason == Reason.CONVERGED):
            break
    return best
