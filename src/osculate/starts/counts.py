"""Starts for a likelihood of counts, which is infinite wherever the model leaves its range."""

import math
from dataclasses import replace

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.losses import PLAIN
from osculate.problems.reasons import Reason
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.outcome import Outcome
from osculate.starts.guesses import guesser
from osculate.starts.ranking import better
from osculate.starts.recovery import solve
from osculate.starts.unaided import solve_unaided

# The share of the data's spread that is kept. Less is tried until their fit stays within the range.
SHRINKAGES = (0.9, 0.5, 0.1)


def solve_counts(problem: SquaresProblem, options: Options, unknown: Array) -> Outcome:
    """Search as usual. If that began outside the range, also start from a least-squares fit.

    The search starts linear parameters at 1, so then it may never have had a finite cost.
    """
    best = solve_unaided(problem, options, unknown)
    is_sound = best.reason == Reason.CONVERGED and problem.loss.most_value == math.inf
    if best.reason == Reason.STOPPED or is_sound:
        return best
    if best.reason == Reason.CONVERGED and problem.cost(problem.parameters.start) < math.inf:
        return best
    data, given = problem.residuals, problem.parameters
    for share in SHRINKAGES:
        target = share * data.target + (1 - share) * np.mean(data.target)
        plain = replace(problem, residuals=Residuals(data.model, target, data.weight), loss=PLAIN)
        start = solve_unaided(plain, options.auxiliary(), unknown).x
        if problem.cost(start) < math.inf:
            problem.parameters = given.starting_at(start)
            return better(best, solve(problem, options, guesser(problem)))
    return best
