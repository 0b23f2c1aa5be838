"""Solve a global fit."""

import math
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.fitting.constrained import Constraints
from osculate.fitting.groups.curve import (
    choose_group_derivatives,
    grouped_curve,
    require_points_in_groups,
)
from osculate.fitting.groups.review import review
from osculate.fitting.groups.starts import first_start, repaired
from osculate.fitting.solving import solved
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
    curve, parameters = grouped_curve(problem), problem.parameters
    require_points_in_groups(curve, parameters.movable)
    curve.check_broadcasting(beside(parameters.start, parameters).start)
    choose_group_derivatives(problem, jac)


def solve_groups(
    problem: SquaresProblem, options: Options, unknown: Array | None, jac: Any
) -> Outcome:
    curve, given = grouped_curve(problem), problem.parameters
    if unknown is not None:
        start = first_start(problem, options.auxiliary(), unknown, jac)
        problem.parameters = given.starting_at(start)
    outcome, failures = _reviewed(problem, options, jac)
    if failures:
        _name_failures(problem, outcome, failures)
    if curve is not problem.residuals.model:  # With errors in x, the ordinary fit did the rest.
        return outcome
    may_search = options.evaluation_limit is None and curve.is_local.any()
    if outcome.reason in RECOVERABLE and may_search and not failures:
        start = repaired(problem, options.auxiliary(), outcome.x, given.movable, jac)
        if not np.array_equal(start, outcome.x):
            problem.restart_at(start)
            first = outcome
            outcome = solved(problem, options, None)
            outcome.add_work(first)
    is_unchecked = curve.broadcasts and outcome.cost < math.inf
    if is_unchecked and not curve.check_broadcasting(outcome.x, every_group=True):
        problem.parameters, problem.first_start = given, None
        choose_group_derivatives(problem, jac)
        return solve_groups(problem, options, unknown, jac)
    return _polished(problem, options, outcome)


def review_constrained(
    problem: SquaresProblem, options: Options, outcome: Outcome, jac: Any, constraints: Constraints
) -> None:
    """Fail a fit in which a group runs away, and no constraint is there to stop it."""
    is_over = outcome.reason in (Reason.STOPPED, Reason.INFEASIBLE) or not outcome.cost < math.inf
    if is_over or not grouped_curve(problem).is_local.any():
        return
    violation = constraints.violation(outcome.x)

    def allows(x: Array) -> bool:
        return constraints.violation(x) <= violation

    found = review(problem, problem.parameters, options.auxiliary(), outcome, jac, allows)
    if found.failures:
        _name_failures(problem, outcome, found.failures)


def _name_failures(problem: SquaresProblem, outcome: Outcome, failures: dict[int, Reason]) -> None:
    group, reason = next(iter(failures.items()))
    label = grouped_curve(problem).layout.groups[group]
    others = f", and for {len(failures) - 1:,} more" if len(failures) > 1 else ""
    outcome.reason, outcome.passed = reason, 0
    outcome.message = (
        f"No minimum was found for the group {label!r} ({reason}){others}. "
        "Leave it out, or bound, fix or share a parameter."
    )


def _reviewed(
    problem: SquaresProblem, options: Options, jac: Any
) -> tuple[Outcome, dict[int, Reason]]:
    """Run, and settle the doubtful groups by themselves, where each would slow down all the rest.

    Return also the groups that have no minimum. The caller's budget limits the runs of the whole.
    """
    if not grouped_curve(problem).is_local.any():
        return solved(problem, options, None), {}
    given, budget = problem.parameters, options.evaluation_limit or math.inf
    outcome = solved(problem, options.limited(min(FIRST_RUN, budget)), None)
    failures: dict[int, Reason] = {}
    for count in range(MOST_REVIEWS):
        left = max(budget - outcome.evaluations, 0)
        if outcome.reason == Reason.STOPPED or not outcome.cost < math.inf:
            return outcome, {}
        if outcome.reason == Reason.BUDGET and (budget <= FIRST_RUN or not left):
            break
        found = review(problem, given, options.auxiliary(), outcome, jac)
        is_cut_short = outcome.reason == Reason.BUDGET and not found.failures.keys() & failures
        failures = found.failures
        if not (found.has_gained or is_cut_short) or count == MOST_REVIEWS - 1:
            break
        # If no group is at fault, the run simply needs longer.
        is_last = not (failures or found.has_gained)
        limit = max(left if is_last else min(left, FIRST_RUN), 1)
        problem.restart_at(found.x)
        earlier = outcome
        outcome = solved(problem, options.limited(limit) if limit < math.inf else options, None)
        outcome.add_work(earlier)
        if is_last and outcome.reason == Reason.BUDGET:
            break
    return outcome, failures


def _polished(problem: SquaresProblem, options: Options, outcome: Outcome) -> Outcome:
    """Go on to the digits of a dense fit. A sparse run stops sooner, as its steps may be costly."""
    if outcome.reason != Reason.CONVERGED or options.tolerances is not None or outcome.is_exact:
        return outcome
    closer = options.auxiliary(POLISHING_RUN)._replace(tolerances=POLISHED)
    better = run(problem, problem.parameters.starting_at(outcome.x), closer)
    if not better.cost <= outcome.cost + outcome.noise:
        return outcome
    better.reason, better.passed, better.message = outcome.reason, 0, outcome.message
    better.add_work(outcome)
    return better
