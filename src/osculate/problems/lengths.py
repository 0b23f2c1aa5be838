"""Guess the lengths of the metric from the start, so that no method depends on the user's units."""

import math

from osculate.arrays.space import Space, Vector
from osculate.problems.metric import geometric_mean
from osculate.problems.problem import Point, Problem

CHANCE_RATIO = 3.0  # Lengths within this ratio of the common one are taken to share its unit.
CHANCE_VARIANCE = 2.0  # Slopes in one unit have logarithms of variance 1.2; this leaves a margin.
MAX_SLOPE_RATIO = 1e8  # With no size to confirm it, a slope says no more: it may have underflowed.
LEAST_LENGTH = 0.1  # Of the start's size. A shorter one would make the first steps crawl.
DOUBTFUL_RATIO = 100.0  # A length this far above the least, from a slope alone, is worth a call.
NUDGE = 1e-3  # The share of a length that the test moves by: a true slope hardly changes.


def choose_lengths(problem: Problem, start: Point) -> None:
    """Give the problem its variables' typical lengths.

    A slope may be slight because its variable is in small units. It may also be zero but for
    rounding, as an intercept's is on centred data; then a nudge changes it beyond all proportion.
    """
    space, x = problem.space, start.x
    problem.set_lengths(lengths := typical_lengths(space, x, start.gradient), x)
    if space.count_nonzero(x) == len(x):
        return
    if not space.count_nonzero(doubtful := (lengths > DOUBTFUL_RATIO * lengths.min()) & (x == 0)):
        return
    best = problem.best, problem.lowest
    changes = _slope_changes(problem, start, doubtful)
    if (accidental := doubtful & ~(changes <= 1)).any():
        # If all lengths are too long, all slopes change much, and that is no accident.
        usual = space.largest(_slope_changes(problem, start, ~doubtful)[~doubtful])
        accidental &= ~(changes <= DOUBTFUL_RATIO * usual)
        problem.set_lengths(typical_lengths(space, x, start.gradient * ~accidental), x)
    problem.best, problem.lowest = best  # A run that takes no step returns its start.


def _slope_changes(problem: Problem, start: Point, moved: Vector) -> Vector:
    """Nudge some variables downhill, and return the relative change in each slope."""
    xp, gradient = problem.space.xp, start.gradient
    image = problem.probe(start, -xp.sign(gradient) * problem.lengths * moved, NUDGE)[2]
    return xp.where(gradient == 0, 0.0, NUDGE * abs(image / gradient))


def typical_lengths(space: Space, x: Vector, gradient: Vector) -> Vector:
    """Guess how far each variable has to go, from the start and the gradient there.

    A variable in small units has a large value and a slight slope, while one that is large by
    accident has an ordinary slope. So lengths differ only as far as both signs agree.
    """
    xp, size = space.xp, abs(x)
    steepness = abs(gradient)
    if not space.count_nonzero(x):  # The usual start. Only the slopes have a say.
        by_slope = xp.where(steepness > 0, geometric_mean(space, steepness)[0] / steepness, 1.0)
        return _beyond_chance(space, by_slope.clip(1 / MAX_SLOPE_RATIO, MAX_SLOPE_RATIO))
    common, all_sized = geometric_mean(space, size)
    by_size = size / common
    if all_sized and space.largest(xp.log(by_size)) <= math.log(CHANCE_RATIO):
        return space.zeros(len(x)) + common  # The rest would find the same, more slowly.
    # A zero says nothing, and leaves the word to the other sign.
    by_slope = geometric_mean(space, steepness)[0] / steepness
    by_slope = xp.where(steepness > 0, by_slope, xp.where(size > 0, by_size, 1.0))
    by_size = xp.where(size > 0, by_size, by_slope.clip(1 / MAX_SLOPE_RATIO, MAX_SLOPE_RATIO))
    low, high = xp.minimum(by_size, by_slope), xp.maximum(by_size, by_slope)
    agreed = xp.maximum(low, high.clip(None, 1.0))  # The median of the two and 1.
    return xp.maximum(common * _beyond_chance(space, agreed), LEAST_LENGTH * size)


def _beyond_chance(space: Space, ratios: Vector) -> Vector:
    """Return the part of each ratio of lengths that variables of one unit would not show.

    By chance, the least of n slopes is about n times below the rest, and the greatest twice
    above. The wider all are spread, the less of that is chance.
    """
    logarithms, count = space.xp.log(ratios), len(ratios)
    variance = space.dot(logarithms, logarithms) / count
    chance = CHANCE_VARIANCE / max(variance, CHANCE_VARIANCE)
    return ratios / ratios.clip(0.5**chance / CHANCE_RATIO, count**chance * CHANCE_RATIO)
