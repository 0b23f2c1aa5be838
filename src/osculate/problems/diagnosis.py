"""Tests of the function itself, for when it does not behave as its derivatives say."""

import math

from osculate.arrays.space import Vector
from osculate.derivatives.noise import DEVIATIONS, noise_around
from osculate.problems.problem import Point, Problem

SLOPE_LENGTHS = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7)  # Relative to x; from curvature's error to noise's.
ROUNDINGS = 100  # Of x. A shorter step is not the one that was meant.
SAME_SLOPE = 0.01  # A gradient may be off by this share...
MARGIN = 10  # ...and by this many times the error of the values' slope.


def noise_near(problem: Problem, point: Point, thorough: bool = True) -> float:
    """Return the change in the value that chance could explain, as calls around `point` show."""
    place = point.x, problem.sizes(point.x), problem.inside
    return DEVIATIONS * noise_around(problem.value, *place, point.value, thorough, problem.space)


def update_noise(problem: Problem, point: Point, first: float, thorough: bool = True) -> bool:
    """Measure the noise around a new `point`, and say whether it was taken up.

    Roughness beyond the values so far, of which `first` is the largest, is a steep wall. At a value
    of zero it is the edge of a region of zeros.
    """
    if problem.noise_measured_at is point.x:
        return False
    problem.noise_measured_at, noise = point.x, noise_near(problem, point, thorough)
    most = max(abs(first), abs(point.value)) if point.value else problem.measured_noise
    if noise > DEVIATIONS * most and first < math.inf:
        return False
    problem.measured_noise, problem.measured_at = noise, abs(point.value)
    return True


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
        if 2 * length >= room or length < ROUNDINGS * problem.precision:
            continue
        near, far = (problem.value(x + t * direction) - point.value for t in (length, 2 * length))
        seen = (4 * near - far) / (2 * length)
        doubt = abs(seen - previous) + MARGIN * noise / length
        if abs(seen - claimed) > max(MARGIN * doubt, SAME_SLOPE * abs(claimed)) and doubt == doubt:
            return claimed, seen
        if abs(seen - claimed) <= SAME_SLOPE * abs(claimed):
            break
        previous = seen
    return None
