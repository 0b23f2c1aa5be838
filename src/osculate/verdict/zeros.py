"""The tests that equations and constraints share: of a zero, of a derivative, and by restarts."""

import math
from collections.abc import Iterator

import numpy as np

from osculate.arrays.space import NUMPY, Array

RESTARTS = (1e-2, 0.3, -1.0)  # In lengths: moves off a point where the violation may have a saddle.
NEARLY_UNDERFLOWED = 1e-280  # A function and its slope this small are about to look like zero.
# In lengths, to check a given derivative. Noise cannot explain the first, nor a kink the second.
TEST_STEPS = (1e-3, 1e-5)
WRONG_SHARE = 1e-2  # Of the terms of the change that a derivative predicts.
MANY_ROUNDINGS = 1e3  # What the many operations of one output may add up to.
GROWTH = 4.0  # A function that crosses zero is at least this much larger on one side.
# One that keeps its sign must grow by this share of the precision's digits: 8,000 times in float64.
DOUBLE_ROOT_DIGITS = 0.25
# In lengths. Noise may hide a crossing over the shorter of these, and NaN over the longer.
WIDE_REACHES = (1e-4, 1e-2, 0.3)


def moves_around(lengths: Array, precision: float, is_wide: bool = False) -> Iterator[Array]:
    """Yield moves to both sides. One direction may by chance leave a function as it is."""
    for reach in (math.sqrt(precision), *WIDE_REACHES * is_wide):
        for seed in (5, 6):
            yield (move := reach * lengths * NUMPY.random(len(lengths), seed))
            yield -move


def crosses_zero(values: Array, errors: Array, around: Iterator[Array], precision: float) -> bool:
    """Say whether each function grows well beyond its error among `around`, and changes sign.

    At a double root the sign stays, but the growth is far more than a ripple such as cos x shows.
    """
    is_open, peaks, has_crossed = values != 0, np.zeros(len(values)), np.zeros(len(values), bool)
    while is_open.any() and (near := next(around, None)) is not None:
        peaks = np.fmax(peaks, abs(near))
        has_crossed |= np.sign(values) * near <= 0
        is_open &= ~(peaks > np.where(has_crossed, GROWTH, precision**-DOUBLE_ROOT_DIGITS) * errors)
    return not is_open.any()


def restart_moves(size: int) -> Iterator[Array]:
    for k, reach in enumerate(RESTARTS, 1):
        yield reach * NUMPY.random(size, len(RESTARTS) - k)


def mispredicted(change: Array, here: Array, there: Array, terms: Array, rounding: Array) -> Array:
    """Mark the outputs whose change over a step s is not between J·s `here` and J·s `there`.

    `terms` is |J|·|s|, and `rounding` is that of each output.
    """
    allowed = abs(here - there) + WRONG_SHARE * terms + MANY_ROUNDINGS * rounding
    return abs(change - (here + there) / 2) > allowed
