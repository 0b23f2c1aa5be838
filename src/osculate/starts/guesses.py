"""Starts for a model that came with none, drawn from the scales that its data show."""

from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.draws import Guesser, near
from osculate.problems.squares import SquaresProblem

MOST_CYCLES = 2**14  # The fastest oscillation that is looked for, over the whole range of x.
NEARBY_SHARE = (
    0.6  # Of guesses. A start that failed is still better evidence than the data's scales.
)
NEGATIVE_SHARE = 0.15  # Most models are written so that their parameters are positive.


def guesser(problem: SquaresProblem) -> Guesser:
    """Guess near a start that failed, and from the data."""

    def guess(random: np.random.Generator, count: int) -> Array:
        rows, y, start = rows_of(problem), problem.residuals.target, problem.parameters.start
        drawn = from_data(rows, y, y - np.median(y), strong_frequencies(rows, y), len(start))
        nearby = random.random((count, 1)) < NEARBY_SHARE
        return np.where(nearby, near(start)(random, count), drawn(random, count))

    return guess


def rows_of(problem: SquaresProblem) -> Array:
    """Return one row for each predictor. An x that is no set of numbers counts the points."""
    curve: Any = problem.residuals.model
    x, points = curve.x, problem.residuals.count
    try:
        x = (
            list(x.values())
            if isinstance(x, dict)
            else x.magnitude
            if hasattr(type(x), "m_as")
            else x
        )
        values = np.asarray(x, float)
    except (TypeError, ValueError):
        values = np.empty(0)
    if not values.size or values.size % points or not np.isfinite(values.sum()):
        return np.arange(float(points))[None]
    tall = values.ndim == 2 and values.shape[0] == points != values.shape[1]
    return values.T if tall else values.reshape(-1, points)


def from_data(rows: Array, y: Array, unexplained: Array, frequencies: Array, size: int) -> Guesser:
    """Guess that each parameter is a place, a width, a rate, a height or a plain number.

    Places are drawn mostly where `unexplained` is large, since peaks and dips are centred there.
    """
    height, weights = float(abs(y).max()) or 1.0, np.cumsum(_squares(unexplained))
    spans = np.ptp(rows, axis=1)
    reaches = np.where(rows.any(axis=1), abs(rows).max(axis=1), 1.0)
    spans = np.where(spans > 0, spans, reaches)

    def guess(random: np.random.Generator, count: int) -> Array:
        shape = (count, size)

        def decades(low: float, high: float) -> Array:
            return 10.0 ** random.uniform(low, high, shape)

        row = random.integers(len(rows), size=shape)
        span, reach = spans[row], reaches[row]
        place, other = rows[row, random.integers(len(y), size=(2, *shape))]
        feature = rows[row, np.searchsorted(weights, weights[-1] * random.random(shape))]
        # The gap between two points follows the data's own spacing, even or logarithmic.
        gap = np.where(place == other, span, abs(place - other))
        width = span * decades(-2, -0.3)
        frequency = random.choice(frequencies, shape)
        sizes = [
            *(width, gap * decades(-2, 0.5), span * decades(-1.5, 0.5)),
            *(1 / width, decades(-0.5, 2) / gap, decades(-1, 1.3) / span),
            *(width**2, width**-2.0),
            *(decades(-1, 1), decades(-0.5, 0.7), decades(-4, 4)),
            height * decades(-1, 0.5),
            reach * decades(-1, 2),
            decades(-1, 1) / reach ** random.integers(1, 4, shape),
            np.choose(
                random.integers(3, size=shape), [2 * np.pi * frequency, frequency, 1 / frequency]
            ),
        ]
        signs = np.where(random.random(shape) < NEGATIVE_SHARE, -1.0, 1.0)
        logarithm = np.log(abs(feature) + (feature == 0)) / random.choice([1, np.log(10)], shape)
        kinds = [*(signs * one for one in sizes), place, feature, feature, feature, logarithm]
        return np.choose(random.integers(len(kinds), size=shape), kinds)

    return guess


def _squares(values: Array) -> Array:
    """Return squares that neither overflow nor are all zero."""
    largest = abs(values).max()
    return (values / largest) ** 2 if 0 < largest < np.inf else np.ones(len(values))


def strong_frequencies(rows: Array, y: Array) -> Array:
    """Return frequencies of the periodogram, each about as often as it is strong."""
    x, cycles = rows[0], min(len(y) // 2 + 1, MOST_CYCLES)
    low, span = x.min(), np.ptp(x)
    if not span > 0:
        return np.ones(1)
    cells = ((x - low) * (4 * cycles / span) + 0.5).astype(int)
    spectrum = np.fft.rfft(np.bincount(cells, y - y.mean()), 32 * cycles)[1 : 8 * cycles]
    shares = np.cumsum(_squares(abs(spectrum)) ** 2)
    return (1 + np.searchsorted(shares, shares[-1] * np.linspace(0.005, 0.995, 200))) / (8 * span)
