"""Solve a global fit."""

import math
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.fitting import groups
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
POLISHING_RUN = 8  # Evaluations.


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
    outcome = solved(problem, options, None)
    if outcome.reason in RECOVERABLE and options.evaluation_limit is None and curve.is_local.any():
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
