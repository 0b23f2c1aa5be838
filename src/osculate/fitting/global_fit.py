"""Solve a global fit."""

import math
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.fitting import groups
from osculate.fitting.group_review import review
from osculate.fitting.group_starts import first_start, repaired
from osculate.fitting.single import (
    solved,
)
from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.options import TOLERANCES, Options, Tolerances
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.run import run
from osculate.starts.recovery import RECOVERABLE, beside

POLISHED = Tolerances(ftol=TOLERANCES["forward"], xtol=0.0, gtol=0.0, scaled=True)
FIRST_RUN, POLISHING_RUN = 60, 8  # Evaluations.
MOST_REVIEWS = 8  # Each moves the shared parameters less than the last.


def prepare_groups(problem: SquaresProblem, jac: Any) -> None:
    curve, parameters = groups.grouped_curve(problem), problem.parameters
    groups.require_points_in_groups(curve, parameters.movable)
    curve.check_broadcasting(beside(parameters.start, parameters).start)
    groups.choose_group_derivatives(problem, jac)


def solve_groups(
    problem: SquaresProblem, options: Options, unknown: Array | None, jac: Any
) -> Outcome:
    curve, given = groups.grouped_curve(problem), problem.parameters
    if unknown is not None:
        start = first_start(problem, options.auxiliary(), unknown, jac)
        problem.parameters = given.starting_at(start)
    is_free = options.evaluation_limit is None and curve.is_local.any()
    outcome, failures = (
        _reviewed(problem, options, jac) if is_free else (solved(problem, options, None), {})
    )
    if failures:
        group, reason = next(iter(failures.items()))
        others = f", and for {len(failures) - 1:,} more" if len(failures) > 1 else ""
        outcome.reason, outcome.passed = reason, 0
        outcome.message = (
            f"No minimum was found for the group {curve.layout.groups[group]!r} ({reason})"
            f"{others}. Leave it out, or bound, fix or share a parameter."
        )
    elif outcome.reason in RECOVERABLE and is_free:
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
        return solve_groups(problem, options, unknown, jac)
    return _polished(problem, options, outcome)


def _reviewed(
    problem: SquaresProblem, options: Options, jac: Any
) -> tuple[Outcome, dict[int, Reason]]:
    """Run, and settle the doubtful groups by themselves, where each would slow down all the rest.

    Return also the groups that have no minimum.
    """
    given, outcome = problem.parameters, solved(problem, options.limited(FIRST_RUN), None)
    failures: dict[int, Reason] = {}
    for count in range(MOST_REVIEWS):
        if outcome.reason == Reason.STOPPED or not outcome.cost < math.inf:
            return outcome, {}
        found = review(problem, given, options.auxiliary(), outcome, jac)
        is_cut_short = outcome.reason == Reason.BUDGET and not found.failures.keys() & failures
        failures = found.failures
        if not (found.has_gained or is_cut_short) or count == MOST_REVIEWS - 1:
            break
        # With nothing to blame on a group, the run simply needs longer.
        limited = options.limited(FIRST_RUN) if failures or found.has_gained else options
        problem.parameters, earlier = given.starting_at(found.x), outcome
        outcome = solved(problem, limited, None)
        outcome.add_work(earlier)
        if limited is options and outcome.reason == Reason.BUDGET:
            break
    return outcome, failures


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
