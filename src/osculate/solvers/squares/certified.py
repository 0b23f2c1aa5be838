"""Run least squares until the certificate gives a verdict."""

import math

from osculate.problems.parameters import Parameters
from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.claims import is_contradicted
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.outcome import Interrupted, Outcome
from osculate.solvers.squares.run import linearized, run
from osculate.solvers.squares.site import FactoredSite, may_cancel
from osculate.solvers.squares.trials import Trials
from osculate.verdict.certificate import certify

ENDED = (Reason.CONVERGED, Reason.STALLED)  # The loop's reasons for seeing no step.
MOST_RESUMPTIONS = 20  # Each has found a lower point. A run that needs more is crawling.


def run_certified(
    problem: SquaresProblem, parameters: Parameters, options: Options, first: Outcome | None = None
) -> Outcome:
    """Run from these parameters, unless `first` is that run already, and judge the end."""
    outcome = first or run(problem, parameters, options)
    is_first_on_tape = outcome.derivatives == "tape" and parameters is problem.parameters
    if outcome.is_definite and not is_first_on_tape and may_cancel(outcome, problem):
        outcome.is_definite = False
    if outcome.is_plain and outcome.jacobian is None:
        return outcome
    try:
        has_crawled = outcome.reason == Reason.BUDGET and options.evaluation_limit is None
        is_over = outcome.reason in ENDED or has_crawled
        is_claimed = is_over and _is_claimed(problem, outcome)
        if is_claimed and is_contradicted(problem, parameters, outcome):
            # The run's Jacobian may be that from before its last step.
            fresh = linearized(problem, parameters.starting_at(outcome.x), options)
            if is_contradicted(problem, parameters, fresh):
                outcome.reason, outcome.passed = Reason.BAD_GRADIENT, 0
    except KeyboardInterrupt:
        raise Interrupted(outcome) from None
    return _certified(problem, parameters, options, outcome)


def _is_claimed(problem: SquaresProblem, outcome: Outcome) -> bool:
    """Say whether the Jacobian rests on the caller's word."""
    is_given = outcome.derivatives == "given" and not problem.automatic
    return problem.tape is None and (problem.pattern is not None or is_given)


def _certified(
    problem: SquaresProblem, parameters: Parameters, options: Options, outcome: Outcome
) -> Outcome:
    """Return the outcome with its final reason, or a lower one."""
    if not _is_doubtful(outcome):
        return outcome
    trials = Trials(problem, parameters, options)
    try:
        for _ in range(MOST_RESUMPTIONS):
            finding = certify(FactoredSite(trials, outcome))
            if finding.point.x is not outcome.x:
                outcome = _resumed(
                    problem, parameters.starting_at(finding.point.x), options, outcome
                )
            if finding.reason is not None and outcome.reason != Reason.STOPPED:
                outcome.reason, outcome.passed = finding.reason, 0
                outcome.message = finding.message if finding.reason == Reason.STALLED else ""
            if finding.reason is not None or not _is_doubtful(outcome):
                return outcome
    except KeyboardInterrupt as interrupt:
        later = getattr(interrupt, "outcome", outcome)
        raise Interrupted(later if later.cost < outcome.cost else outcome) from None
    outcome.reason = Reason.STALLED
    return outcome


def _resumed(
    problem: SquaresProblem, parameters: Parameters, options: Options, before: Outcome
) -> Outcome:
    """Go on with the caller's own run from a lower point, on what is left of its budget."""
    if options.evaluation_limit:
        if (left := options.evaluation_limit - before.evaluations) < 1:
            before.reason = Reason.BUDGET
            return before
        options = options.limited(left)
    # The gain may have been noise, which forward differences would not notice.
    outcome = run(problem.exploring().measuring_noise(), parameters, options)
    outcome.add_work(before)
    outcome.first_cost = before.first_cost
    outcome.is_definite &= not may_cancel(outcome, problem)
    return outcome


def _is_doubtful(outcome: Outcome) -> bool:
    """A run with a message knows the cause of its end."""
    unexplained = outcome.reason in ENDED and not (outcome.is_plain or outcome.message)
    return unexplained and outcome.cost < math.inf
