"""Random values of a problem's parameters, for searches and for questions about the model."""

from collections.abc import Callable

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.parameters import Parameters

Guesser = Callable[[np.random.Generator, int], Array]  # Returns that many rows of parameters.

SPREADS = (0.1, 0.5, 1.5)  # Standard deviations, in decades. Each guess takes one.
FLIPPED = 0.1  # The chance that a start has the wrong sign.


def near(start: Array) -> Guesser:
    """Guess within a few decades of the start."""

    def guess(random: np.random.Generator, count: int) -> Array:
        shape = (count, len(start))
        decades = random.normal(size=shape) * random.choice(SPREADS, (count, 1))
        signs = np.where(random.random(shape) < np.where(start == 0, 0.5, FLIPPED), -1.0, 1.0)
        return signs * np.where(start == 0, 1.0, start) * 10.0**decades

    return guess


def within_bounds(points: Array, parameters: Parameters, random: np.random.Generator) -> Array:
    """Replace each entry that is out of bounds by one inside."""
    lower, upper = parameters.lower, parameters.upper
    anywhere = lower + random.random(points.shape) * (upper - lower)
    mirrored = np.where(points < lower, lower + abs(points), upper - abs(points))
    inside = np.where(np.isfinite(anywhere), anywhere, mirrored)
    return np.where((points < lower) | (points > upper), inside, points)


def elsewhere(parameters: Parameters, count: int) -> Array:
    """Return the same few points at every call, around the start and within the bounds."""
    random = np.random.default_rng(1)
    return within_bounds(near(parameters.start)(random, count), parameters, random)
