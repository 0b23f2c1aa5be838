"""Look for a good start: solve for the linear parameters from many seeded guesses of the rest."""

from collections.abc import Callable
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.losses import LINEAR, POISSON, Loss
from osculate.solvers.squares.task import Residuals, Task
from osculate.solvers.squares.vectors import BOUNDS, LOWER, START, UPPER
from osculate.tape.trace import Tape

Guesser = Callable[[np.random.Generator, int], Array]  # Returns that many rows of parameters.

MOST_POINTS = 400  # Larger data sets are thinned for the search.


def near(start: Array) -> Guesser:
    """Guess within a few decades of the start."""

    def guess(random: np.random.Generator, count: int) -> Array:
        shape = (count, len(start))
        decades = random.normal(size=shape) * random.choice([0.1, 0.5, 1.5], (count, 1))
        signs = np.where(random.random(shape) < np.where(start == 0, 0.5, 0.1), -1.0, 1.0)
        return signs * np.where(start == 0, 1.0, start) * 10.0**decades

    return guess


def within_bounds(points: Array, setup: Array, random: np.random.Generator) -> Array:
    """Replace each entry that is out of bounds by one inside."""
    lower, upper = setup[BOUNDS]
    anywhere = lower + random.random(points.shape) * (upper - lower)
    mirrored = np.where(points < lower, lower + abs(points), upper - abs(points))
    inside = np.where(np.isfinite(anywhere), anywhere, mirrored)
    return np.where((points < lower) | (points > upper), inside, points)


def _linear_around(task: Task, x: Array) -> tuple[Array, bool]:
    """Mark parameters in which the residuals are jointly linear; say if all had an effect at x."""
    lower, upper = task.setup[BOUNDS]
    reach = np.where(x == 0, 1.0, abs(x)) * np.linspace(0.3, 0.4, len(x))
    up, down = np.minimum(reach, (upper - x) / 3), np.minimum(reach, (x - lower) / 3)
    steps, linear = np.where(up >= down, up, -down), np.zeros(len(x), bool)
    centre, felt = task.residuals(x.copy()), True
    rounding = 1e-14 * np.linalg.norm(centre)
    if not rounding < np.inf:
        return linear, False
    for j in np.flatnonzero(steps):
        alone = np.arange(len(x)) == j
        for moving in (alone, alone | linear)[: 1 + linear.any()]:
            once, twice = (task.residuals(x + k * steps * moving) - centre for k in (1, 2))
            felt &= bool(rounding < 1e-8 * np.linalg.norm(once))
            if not np.linalg.norm(twice - 2 * once) + rounding < 1e-7 * np.linalg.norm(once):
                break
        else:
            linear[j] = True
    return linear, felt


def linear_parameters(task: Task, trials: Array) -> Array:
    """Look around several points, since far from the data a parameter may have no effect."""
    linear = np.zeros(task.setup.shape[1], bool)
    for x in trials:
        found, felt = _linear_around(task, x)
        linear = found if found.sum() > linear.sum() else linear
        if felt:
            break
    return linear


def spread_over(points: int, count: int) -> Array:
    """Return `count` seeded positions, one from each of as many stretches."""
    edges = np.linspace(0, points, count + 1).astype(int)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def subset(task: Task, kept: Array, model: Any = None) -> Task:
    """Return the task on some of its points. `model` gives their values without the others'."""
    whole, loss, tape = task.residuals, task.loss, task.tape
    target, weight, counts = (
        side[kept] if side.size else side for side in (whole.target, whole.weight, loss.counts)
    )
    return task.variant(
        tape=tape and Tape(*tape[:2], np.ascontiguousarray(tape.data[:, kept])),
        residuals=Residuals(model or (lambda x: whole.model(x)[kept]), target, weight),
        loss=Loss(loss.kind, loss.scale, counts),
        jacobian=None,
    )


def exploring(task: Task) -> Task:
    """Return the task as a search runs it: unwatched, and with NaN where the function raises.

    The caller's function was not written for wild guesses.
    """
    whole, points = task.residuals, task.points

    def model(x: Array) -> Array:
        try:
            return whole.model(x)
        except Exception:
            return np.full(points, np.nan)

    residuals = Residuals(model, whole.target, whole.weight)
    residuals.count = points
    return task.variant(residuals=residuals, observe=None, tolerances=None, evaluation_limit=None)


def with_linear_solved(task: Task, points: Array, linear: Array) -> tuple[Array, Array]:
    """Return the costs and the points, after solving each for its linear parameters."""
    if not len(points):
        return np.empty(0), points
    setups = np.tile(task.setup, (len(points), 1, 1))
    setups[:, START] = np.clip(np.where(linear, task.setup[START], points), *task.setup[BOUNDS])
    setups[:, LOWER, ~linear] = setups[:, UPPER, ~linear] = setups[:, START, ~linear]
    if task.loss.kind in (LINEAR, POISSON):
        return task.variant(evaluation_limit=3, bold=True).attempt_each(setups)
    # Far from the data a robust loss is nearly flat, so plain least squares goes first.
    plain = task.variant(evaluation_limit=3, bold=True, loss=Task.loss)
    setups[:, START] = plain.attempt_each(setups)[1]
    return task.variant(evaluation_limit=5, bold=True).attempt_each(setups)


def polished(task: Task, guesses: Array, linear: Array) -> Array:
    """Run a short way from the promising guesses. Return a few distinct ends, best first."""
    costs, points = with_linear_solved(task, guesses, linear)
    # The best guesses often share a basin, so others from down the ranking join them.
    ranking = np.argsort(costs)[: max(np.isfinite(costs).sum(), 1)]
    places = np.geomspace(1, max(len(ranking) // 2, 1), max(len(guesses) // 8, 4))
    # So does the best with each pattern of signs, since a run seldom gets across zero.
    signs = (points[ranking] < 0)[:, ~linear] @ 2.0 ** np.arange(np.sum(~linear))
    leaders = np.sort(np.unique(signs, return_index=True)[1])[:6]
    points = points[ranking[np.union1d(places.astype(int) - 1, leaders)]]
    setups = np.tile(task.setup, (len(points), 1, 1))
    setups[:, START] = points
    costs, points = task.variant(evaluation_limit=60).attempt_each(setups)
    ranking = np.argsort(costs)
    distinct = np.append(True, np.diff(costs[ranking]) > 1e-6 * costs[ranking][1:])
    # Of ends that fit alike, keep the one with the smallest numbers: no alias of an oscillation.
    sizes = np.log(abs(points[ranking][:, ~linear]) + 1e-300).sum(axis=1)
    return points[ranking[np.lexsort((sizes, np.cumsum(distinct)))][distinct][:4]]


def promising_starts(task: Task, guess: Guesser, effort: int) -> Array:
    """Return a few starts, best first. `effort` is the number of guesses for each parameter."""
    random, setup = np.random.default_rng(0), task.setup
    task = exploring(task)
    trials = np.vstack([setup[START], within_bounds(guess(random, 8), setup, random)])
    linear = linear_parameters(task, trials)
    count = effort * min(int(np.sum(~linear & (setup[LOWER] < setup[UPPER]))), 6)
    guesses = np.vstack([setup[START], within_bounds(guess(random, count), setup, random)])
    if task.tape is not None and task.is_compiled and task.tape.data.shape[1] > MOST_POINTS:
        task = subset(task, spread_over(task.tape.data.shape[1], MOST_POINTS))
    return polished(task, guesses, linear)
