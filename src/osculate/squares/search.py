"""Look for a good start: solve for the linear parameters from many seeded guesses of the rest."""

from collections.abc import Callable

import numpy as np

from osculate.linalg.space import Array
from osculate.squares.task import Residuals, Task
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
    lower, upper = setup[1:3]
    anywhere = lower + random.random(points.shape) * (upper - lower)
    mirrored = np.where(points < lower, lower + abs(points), upper - abs(points))
    inside = np.where(np.isfinite(anywhere), anywhere, mirrored)
    return np.where((points < lower) | (points > upper), inside, points)


def linear_parameters(task: Task, x: Array) -> Array:
    """Mark a set of parameters in which the residuals are jointly linear around x."""
    lower, upper = task.setup[1:3]
    reach = np.where(x == 0, 1.0, abs(x)) * np.linspace(0.3, 0.4, len(x))
    up, down = np.minimum(reach, (upper - x) / 3), np.minimum(reach, (x - lower) / 3)
    steps, linear = np.where(up >= down, up, -down), np.zeros(len(x), bool)
    centre = task.residuals(x.copy())
    for j in np.flatnonzero(steps):
        alone = np.arange(len(x)) == j
        for moving in (alone, alone | linear)[: 1 + linear.any()]:
            once, twice = (task.residuals(x + k * steps * moving) - centre for k in (1, 2))
            rounding = 1e-14 * np.linalg.norm(centre)
            if not np.linalg.norm(twice - 2 * once) + rounding < 1e-7 * np.linalg.norm(once):
                break
        else:
            linear[j] = True
    return linear


def thinned(task: Task) -> Task:
    """Return the task on a seeded sample of its points, if it is taped and large."""
    if task.tape is None or not task.is_compiled or task.tape.data.shape[1] <= MOST_POINTS:
        return task
    edges = np.linspace(0, task.tape.data.shape[1], MOST_POINTS + 1).astype(int)
    kept, whole = np.random.default_rng(0).integers(edges[:-1], edges[1:]), task.residuals
    target, weight = (side[kept] if side.size else side for side in (whole.target, whole.weight))
    tape = Tape(*task.tape[:2], np.ascontiguousarray(task.tape.data[:, kept]))
    return task.variant(tape=tape, residuals=Residuals(whole.model, target, weight))


def promising_starts(task: Task, guess: Guesser, effort: int) -> Array:
    """Return a few starts, best first. `effort` is the number of guesses for each parameter."""
    random, setup = np.random.default_rng(0), task.setup
    task = task.variant(observe=None, tolerances=None)
    guesses = within_bounds(guess(random, 8), setup, random)
    linear = np.zeros(setup.shape[1], bool)
    for x in (setup[0], *guesses):  # Far from the data, a parameter may have no effect at all.
        found = linear_parameters(task, x)
        if found.sum() > linear.sum():
            linear = found
            if x is not setup[0] or linear.all():
                break
    count = effort * min(int(np.sum(~linear & (setup[1] < setup[2]))), 6) + 1
    setups = np.tile(setup, (count, 1, 1))
    setups[1:, 0] = np.where(
        linear, setup[0], within_bounds(guess(random, count - 1), setup, random)
    )
    held = setups.copy()
    held[:, 1:3, ~linear] = setups[:, :1, ~linear]
    small = thinned(task)
    costs, setups[:, 0] = small.variant(evaluation_limit=3, bold=True).attempt_each(held)
    # The best guesses often share a basin, so others from down the ranking join them.
    ranking = np.argsort(costs)[: max(np.isfinite(costs).sum(), 1)]
    picks = np.unique(np.geomspace(1, max(len(ranking) // 2, 1), max(count // 8, 4)).astype(int))
    setups = setups[ranking[picks - 1]]
    costs, points = small.variant(evaluation_limit=60).attempt_each(setups)
    ranking = np.argsort(costs)
    distinct = np.append(True, np.diff(costs[ranking]) > 1e-6 * costs[ranking][1:])
    return points[ranking[distinct][:4]]
