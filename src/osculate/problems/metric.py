"""First guesses of each variable's unit, so that no method depends on the user's choice of them."""

import math

from osculate.arrays.space import Space, Vector
from osculate.problems.problem import Point, Problem

SPREAD = 3.0  # The ratio of lengths that chance could explain.
DOUBTFUL = 100.0  # A ratio that is worth a test.
ROUNDING = 1e-15
NUDGE = 1e-3  # The share of a length that the test moves by.


def choose_lengths(problem: Problem, start: Point) -> None:
    """Give the problem its variables' typical lengths.

    A slope may be slight because its variable is in small units. It may also be zero but for
    rounding, as an intercept's is on centred data; then a nudge changes it beyond all proportion.
    """
    space, x = problem.space, start.x
    problem.set_lengths(lengths := typical_lengths(space, x, start.gradient), x)
    if not (doubtful := (lengths > DOUBTFUL * lengths.min()) & (x == 0)).any():
        return
    best = problem.best, problem.lowest
    changes = _slope_changes(problem, start, doubtful)
    if (accidental := doubtful & ~(changes <= 1)).any():
        usual = space.largest(_slope_changes(problem, start, ~doubtful)[~doubtful])
        accidental &= ~(changes <= DOUBTFUL * usual)
        problem.set_lengths(typical_lengths(space, x, start.gradient * ~accidental), x)
    problem.best, problem.lowest = best  # A run that takes no step returns its start.


def _slope_changes(problem: Problem, start: Point, moved: Vector) -> Vector:
    """Nudge some variables downhill, and return the relative change in each slope."""
    xp, gradient = problem.space.xp, start.gradient
    image = problem.probe(start, -xp.sign(gradient) * problem.lengths * moved, NUDGE)[2]
    return xp.where(gradient == 0, 0.0, NUDGE * abs(image / gradient))


def typical_lengths(space: Space, x: Vector, gradient: Vector) -> Vector:
    """Guess how far each variable has to go, from the start and the gradient there.

    A variable in small units has a small value and a large derivative, while one that is small
    by accident has an ordinary derivative. So lengths differ only as far as both signs agree.
    """
    xp = space.xp
    size = abs(x)
    common, sized = geometric_mean(space, size)
    by_size = size / common
    if sized and space.largest(xp.log(by_size)) <= math.log(SPREAD):  # No sizes differ by much.
        return xp.full_like(size, common)
    steepness = abs(gradient)
    effect = steepness * size
    # Drop what rounding leaves of a zero, unless a large variable explains so slight a slope.
    steepness *= (steepness > ROUNDING * space.largest(steepness)) | (
        effect > math.sqrt(ROUNDING) * space.largest(effect)
    )
    mean_steepness, sloped = geometric_mean(space, steepness)
    by_slope = mean_steepness / steepness
    if not sloped:
        by_slope = xp.where(steepness > 0, by_slope, xp.where(size > 0, by_size, 1.0))
    if not sized:
        by_size = xp.where(size > 0, by_size, by_slope.clip(1e-8, 1e8))
    # The middle one of the two guesses and 1.
    agreed = xp.maximum(
        xp.minimum(by_size, by_slope), xp.maximum(by_size, by_slope).clip(None, 1.0)
    )
    # Derivatives that differ by chance alone have logarithms of variance 1.2, and the least of n
    # is about n times below the rest. The wider they spread, the more they say about units.
    logarithms = xp.log(agreed)
    chance = min(2 * len(size) / max(space.dot(logarithms, logarithms), 1e-300), 1.0)
    explained = agreed.clip(0.5**chance / SPREAD, len(size) ** chance * SPREAD)
    return xp.maximum(common * agreed / explained, 0.1 * size)


def geometric_mean(space: Space, magnitudes: Vector) -> tuple[float, bool]:
    """Return the mean of the entries that are not zero, and whether that is all of them."""
    count, total = len(magnitudes), space.total(space.xp.log(magnitudes))
    if math.isfinite(total):
        return math.exp(total / count), True
    nonzero = magnitudes > 0
    total = float(space.xp.log(space.xp.where(nonzero, magnitudes, 1.0)).sum())
    return math.exp(total / max(int(nonzero.sum()), 1)), False


def first_scale(space: Space, lengths: Vector, x: Vector, gradient: Vector) -> Vector:
    """Return the diagonal inverse Hessian whose first step moves some variable by its own size."""
    relative = lengths * gradient * (lengths / space.xp.maximum(lengths, abs(x)))
    peak = space.largest(relative)
    return lengths * (lengths / peak) if 0 < peak < math.inf else lengths * lengths
