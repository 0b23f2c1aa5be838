"""Tests of the function itself, for when it does not behave as its derivatives say."""

import math

from osculate.arrays.space import Vector
from osculate.derivatives.noise import DEVIATIONS, LEAST_STEP, Noise, cancellation, noise_around
from osculate.problems.problem import Point, Problem

SLOPE_LENGTHS = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7)  # Relative to x; from curvature's error to noise's.
SAME_SLOPE = 0.01  # A gradient may be off by this share...
MARGIN = 10  # ...and by this many times the error of the values' slope.


def noise_near(problem: Problem, point: Point, thorough: bool = True) -> float:
    """Return the change in the value that chance could explain, as calls around `point` show."""
    place = point.x, problem.sizes(point.x), problem.inside
    return DEVIATIONS * noise_around(problem.value, *place, point.value, thorough, problem.space)


def measured_at(problem: Problem, point: Point, first: float, thorough: bool = True) -> Noise:
    """Return the noise around a point: the problem's own measure, if that was taken there.

    Roughness beyond the values so far, of which `first` is the largest, is a steep wall. At a value
    of zero it is the edge of a region of zeros. The last measure then stands.
    """
    known = problem.measured
    if known.x is point.x:
        return known
    noise = noise_near(problem, point, thorough)
    most = max(abs(first), abs(point.value)) if point.value else known.size
    if noise > DEVIATIONS * most and first < math.inf:
        return known._replace(x=point.x)
    return Noise(noise, abs(point.value), point.x)


def slope_conflict(problem: Problem, point: Point, direction: Vector) -> tuple[float, float] | None:
    """Return the gradient's slope along `direction` and the values' slope, if they differ.

    The values' slope must be the same over two lengths, so noise and curvature cannot fake it.
    """
    space, x = problem.space, point.x
    reach = space.largest(direction / problem.sizes(x))
    if not 0 < reach < math.inf:
        return None
    direction, noise = direction / reach, problem.noise(point.value)
    room = math.inf if problem.box is None else problem.box.room(x, direction)
    claimed, previous = space.dot(point.gradient, direction), math.nan
    for length in SLOPE_LENGTHS:
        if 2 * length >= room or length < LEAST_STEP * problem.precision:
            continue
        near, far = (problem.value(x + t * direction) - point.value for t in (length, 2 * length))
        seen = (4 * near - far) / (2 * length)
        # Up a steep wall, the values are far noisier than at its foot.
        rounding = cancellation(problem.precision, far, abs(far - 2 * near) / length**2)
        doubt = abs(seen - previous) + MARGIN * (noise + rounding) / length
        if abs(seen - claimed) > max(MARGIN * doubt, SAME_SLOPE * abs(claimed)) and doubt == doubt:
            return claimed, seen
        if abs(seen - claimed) <= SAME_SLOPE * abs(claimed):
            break
        previous = seen
    return None
