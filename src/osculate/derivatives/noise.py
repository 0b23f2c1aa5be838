"""The one model of noise: the change in a function's value that chance could explain.

It is the largest of three parts, each of which a solver supplies as far as it knows it.

| part           | size                                                                     |
|----------------|--------------------------------------------------------------------------|
| rounding       | a few roundings of the value, and of the terms Σ|∂f/∂x·x| that it sums   |
| `cancellation` | in a sum of squares, the residuals' rounding times their norm            |
| a measure      | a few deviations, from a table of differences (Moré and Wild 2011)       |

Least squares takes the same measure of its residuals, and derives the cost's noise from theirs.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import EPSILON, NUMPY, Space, Vector

Clip = Callable[[Vector], Vector]  # Returns the nearest point within the bounds.

ROUNDINGS = 4.0  # The error of a sum, in roundings of its terms.
DEVIATIONS = 4.0  # What chance can explain.
NOISY = 1e3 * EPSILON  # Of the value. Rounding, even over many operations, stays below it.
LEAST_STEP = 100.0  # In roundings of x. A shorter step is not the one that was meant.
ROOM = 0.1  # Of the variables' sizes: more than any look at the noise or the slopes goes.
SPACINGS = 10.0 ** np.arange(-11, -1.5, 1.5)
STEEP = 1e-3  # A relative change that the shortest spacing should not cause.
# A spacing that shows the rounding of single precision, and the most that this can be.
SINGLE, SINGLE_NOISE = 1e-6, 1e-4
WIDE = 1e-4  # Over a longer spacing, a smooth function too departs from a cubic.
ZOOM = 4  # Over so much shorter a spacing noise stays, and a smooth misfit falls by the 4th power.
# Uneven, so that steps do not keep time with the function's rounding.
OFFSETS = np.array([0.0, 1.0, 2.17, 2.93, 4.21, 5.08, 5.87])
# Rows that are orthogonal to every cubic at those offsets: what they see is noise.
ROUGHNESS = np.linalg.svd(np.vander(OFFSETS, 4))[0][:, 4:].T


class Noise(NamedTuple):
    """The last measure of a function's noise. Without one, there is only rounding."""

    size: float = 0.0
    value: float = 0.0  # The magnitude that it was measured at. It shrinks with a smaller one.
    x: Vector = None  # The place.

    def at(self, value: float, precision: float, terms: float = 0.0) -> float:
        magnitude = abs(value)
        rounding, measured = ROUNDINGS * precision * (magnitude + terms), self.size
        if magnitude < self.value:
            measured *= magnitude / self.value
        return measured if measured > rounding else rounding


UNMEASURED = Noise()


def is_noisy(noise: float, value: float) -> bool:
    return noise > NOISY * abs(value)


def cancellation(precision: float, value: float, stiffness: float) -> float:
    """Return the rounding of a sum of squares, whose residuals are differences of larger terms.

    `stiffness` is the curvature over the variables' sizes, which is the square of those terms.
    """
    return precision * math.sqrt(abs(value) * stiffness)


def inward_direction(
    x: Vector, sizes: Vector, clip: Clip, seed: int, space: Space = NUMPY
) -> Vector:
    """Return a random direction, as long as the sizes, with room for a part of it."""
    direction = space.random(len(x), seed) * sizes
    ahead, behind = (clip(x + length * direction) for length in (ROOM, -ROOM))
    further = space.xp.where(abs(ahead - x) >= abs(behind - x), ahead, behind)
    return space.xp.where(ahead == x + ROOM * direction, direction, (further - x) / ROOM)


def noise_around(
    function: Callable[[Vector], Any],
    x: Vector,
    sizes: Vector,
    clip: Clip,
    centre: Any = None,
    thorough: bool = False,
    space: Space = NUMPY,
) -> float:
    """Measure the noise of a function at x, within its bounds. `centre` is its value, if known."""
    direction = inward_direction(x, sizes, clip, 2, space)
    along = lambda t: function(clip(x + float(t) * direction))  # noqa: E731
    return measure_noise(along, along(0.0) if centre is None else centre, thorough)


def measure_noise(along: Callable[[float], Any], centre: Any, thorough: bool = False) -> float:
    """Return the standard deviation of the noise; of its norm, if the values are vectors.

    `along(t)` is the function after a relative change t in its variables, and `centre` is
    `along(0)`. A `thorough` look also finds single precision under a smooth term.
    """
    for spacing in SPACINGS:
        second = along(spacing)
        changed = np.count_nonzero(second != centre)
        if changed and 2 * changed >= np.count_nonzero(centre):
            break
    else:
        return 0.0
    noise, size = _deviation(along, centre, second, spacing), np.linalg.norm(centre)

    def over(other: float) -> float:
        return _deviation(along, centre, along(other), other)

    # A jump after shorter spacings changed nothing is a stair of single precision, in one term.
    if SPACINGS[0] < spacing < SINGLE and size > 0 and is_noisy(noise, float(size)):
        return max(noise, over(SINGLE))
    if thorough and spacing == SPACINGS[0] and np.linalg.norm(second - centre) > STEEP * size:
        return min(noise, over(STEEP * spacing))  # The rounding of x itself looks like noise.
    if spacing > WIDE and 0 < (narrow := over(spacing / ZOOM)) < noise / ZOOM**2:
        return narrow  # It was curvature.
    # Where the function has doubled, its noise is no longer that of the centre.
    if thorough and spacing < SINGLE and np.linalg.norm((second := along(SINGLE)) - centre) <= size:
        wide = _deviation(along, centre, second, SINGLE)
        return max(noise, wide) if wide <= SINGLE_NOISE * size else noise
    return noise


def roughness(along: Callable[[float], Any], centre: Any) -> float:
    """Return the deviation of `along` from a cubic, between 0 and 1."""
    return _deviation(along, centre, along(1 / OFFSETS[-1]), 1 / OFFSETS[-1])


def _deviation(along: Callable[[float], Any], centre: Any, second: Any, spacing: float) -> float:
    rough = np.multiply.outer(ROUGHNESS[:, 1], second - centre)
    for weights, offset in zip(ROUGHNESS.T[2:], OFFSETS[2:], strict=True):
        rough += np.multiply.outer(weights, along(spacing * offset) - centre)
    return _root_mean_square(rough)


def deviation_of(changes: Any) -> float:
    """Return the deviation from a cubic of a table: the changes at `OFFSETS` after the first."""
    return _root_mean_square(ROUGHNESS[:, 1:] @ changes)


def _root_mean_square(rough: Any) -> float:
    peak = float(abs(rough).max())
    if not 0 < peak < math.inf:
        return 0.0
    return peak * math.sqrt(float(((rough / peak) ** 2).sum()) / len(ROUGHNESS))
