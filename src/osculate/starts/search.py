"""Look for a good start: solve for the linear parameters from many seeded guesses of the rest."""

from dataclasses import replace
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.draws import Guesser, within_bounds
from osculate.problems.losses import PLAIN
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.solvers.squares.fits import is_compilable
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.run import run_each
from osculate.starts.ranking import magnitude

MOST_POINTS = 400  # Larger data sets are thinned for the search.
TRIALS = 8  # Guesses at which to look for linear parameters, if the start does not show them.
MOST_DIMENSIONS = 6  # More nonlinear parameters get no more guesses, which could not cover them.
REACHES = (0.3, 0.4)  # Of the moves that test for linearity. They differ, so that none cancel.
# Rounding in the residuals, relative to their norm. A move has an effect if that is below the
# second share of its change, and is linear if its second difference is below the third.
ROUNDING, FELT, STRAIGHT = 1e-14, 1e-8, 1e-7
# A linear problem takes one step and a check. Reweighting for a robust loss takes a few more.
LINEAR_RUN = Options(undamped=True, evaluation_limit=3)
ROBUST_EVALUATIONS = 5
SHORT_RUN = 60  # Evaluations: enough to tell which basin a guess lies in.
# One guess in this many gets a short run, and at least these few; so do some patterns of signs.
GUESSES_PER_RUN, FEWEST_RUNS, SIGN_PATTERNS = 8, 4, 6
SAME_COST = 1e-6  # Relative. Short runs that end this close have found one minimum.
MOST_STARTS = 4  # Each gets a full run.


def _linear_around(problem: SquaresProblem, x: Array) -> tuple[Array, bool]:
    """Mark parameters in which the residuals are jointly linear; say if all had an effect at x."""
    lower, upper = problem.parameters.bounds
    reach = np.where(x == 0, 1.0, abs(x)) * np.linspace(*REACHES, len(x))
    up, down = np.minimum(reach, (upper - x) / 3), np.minimum(reach, (x - lower) / 3)
    steps, linear = np.where(up >= down, up, -down), np.zeros(len(x), bool)
    centre, felt = problem.residuals(x.copy()), True
    rounding = ROUNDING * np.linalg.norm(centre)
    if not rounding < np.inf:
        return linear, False
    for j in np.flatnonzero(steps):
        alone = np.arange(len(x)) == j
        for moving in (alone, alone | linear)[: 1 + linear.any()]:
            once, twice = (problem.residuals(x + k * steps * moving) - centre for k in (1, 2))
            felt &= bool(rounding < FELT * np.linalg.norm(once))
            if not np.linalg.norm(twice - 2 * once) + rounding < STRAIGHT * np.linalg.norm(once):
                break
        else:
            linear[j] = True
    return linear, felt


def linear_parameters(problem: SquaresProblem, trials: Array) -> Array:
    """Look around several points, since far from the data a parameter may have no effect."""
    linear = np.zeros(problem.parameters.size, bool)
    for x in trials:
        found, felt = _linear_around(problem, x)
        linear = found if found.sum() > linear.sum() else linear
        if felt:
            break
    return linear


def spread_over(points: int, count: int) -> Array:
    """Return `count` seeded positions, one from each of as many stretches."""
    edges = np.linspace(0, points, count + 1).astype(int)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def subset(problem: SquaresProblem, kept: Array, model: Any = None) -> SquaresProblem:
    """Return the problem on some of its points. `model` gives their values without the others'."""
    whole, tape = problem.residuals, problem.tape
    target, weight = (side[kept] if side.size else side for side in (whole.target, whole.weight))
    return replace(
        problem,
        tape=tape and tape.on_points(kept),
        residuals=Residuals(model or (lambda x: whole.model(x)[kept]), target, weight),
        loss=problem.loss.on_points(kept),
        jacobian=None,
    )


def with_linear_solved(
    problem: SquaresProblem, points: Array, linear: Array
) -> tuple[Array, Array]:
    """Return the costs and the points, after solving each for its linear parameters."""
    if not len(points):
        return np.empty(0), points
    starts = problem.parameters.clip(np.where(linear, problem.parameters.start, points))
    held = problem.parameters.starting_at(starts).holding(~linear, starts[:, ~linear])
    # Far from the data a robust loss is nearly flat, so plain least squares goes first.
    ends = run_each(
        replace(problem, loss=PLAIN) if problem.loss.is_robust else problem, held, LINEAR_RUN
    )
    if problem.loss.is_robust:
        ends = run_each(problem, held.starting_at(ends.x), LINEAR_RUN.limited(ROBUST_EVALUATIONS))
    return ends.cost, ends.x


def polished(problem: SquaresProblem, options: Options, guesses: Array, linear: Array) -> Array:
    """Run a short way from the promising guesses. Return a few distinct ends, best first."""
    costs, points = with_linear_solved(problem, guesses, linear)
    # The best guesses often share a basin, so others from down the ranking join them.
    ranking = np.argsort(costs)[: max(np.isfinite(costs).sum(), 1)]
    places = np.geomspace(
        1, max(len(ranking) // 2, 1), max(len(guesses) // GUESSES_PER_RUN, FEWEST_RUNS)
    )
    # So does the best with each pattern of signs, since a run seldom gets across zero.
    signs = (points[ranking] < 0)[:, ~linear] @ 2.0 ** np.arange(np.sum(~linear))
    leaders = np.sort(np.unique(signs, return_index=True)[1])[:SIGN_PATTERNS]
    points = points[ranking[np.union1d(places.astype(int) - 1, leaders)]]
    ends = run_each(problem, problem.parameters.starting_at(points), options.auxiliary(SHORT_RUN))
    costs, points = ends.cost, ends.x
    ranking = np.argsort(costs)
    distinct = np.append(True, np.diff(costs[ranking]) > SAME_COST * costs[ranking][1:])
    sizes = magnitude(points[ranking][:, ~linear])
    return points[ranking[np.lexsort((sizes, np.cumsum(distinct)))][distinct][:MOST_STARTS]]


def promising_starts(
    problem: SquaresProblem, options: Options, guess: Guesser, effort: int
) -> Array:
    """Return a few starts, best first. `effort` is the number of guesses for each parameter."""
    random, given = np.random.default_rng(0), problem.parameters
    problem = problem.exploring()
    trials = np.vstack([given.start, within_bounds(guess(random, TRIALS), given, random)])
    linear = linear_parameters(problem, trials)
    count = effort * min(int(np.sum(~linear & given.movable)), MOST_DIMENSIONS)
    guesses = np.vstack([given.start, within_bounds(guess(random, count), given, random)])
    if (
        problem.tape is not None
        and is_compilable(problem)
        and problem.tape.branch.points > MOST_POINTS
    ):
        problem = subset(problem, spread_over(problem.tape.branch.points, MOST_POINTS))
    return polished(problem, options, guesses, linear)
