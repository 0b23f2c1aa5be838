"""Starts for a model that came with none, drawn from the scales that its data show."""

from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.arrays.wrappers import on_host
from osculate.problems.draws import Guesser, near
from osculate.problems.squares import SquaresProblem

MOST_CYCLES = 2**14  # The fastest oscillation that is looked for, over the whole range of x.
NEARBY_SHARE = 0.6  # Of guesses. A start that failed is better evidence than the data's scales.
NEGATIVE_SHARE = 0.15  # Most models are written so that their parameters are positive.
# Ranges of guesses, as powers of ten. Each covers what data of this extent could resolve.
PEAK_WIDTHS = (-2, -0.3)  # Of the span of x.
LENGTHS_BY_GAP, LENGTHS_BY_SPAN = (-2, 0.5), (-1.5, 0.5)  # Of the gap between two points; the span.
RATES_BY_GAP, RATES_BY_SPAN = (-0.5, 2), (-1, 1.3)
FACTORS, EXPONENTS, ANY_NUMBER = (-1, 1), (-0.5, 0.7), (-4, 4)
HEIGHTS, KNEES = (-1, 0.5), (-1, 2)  # Of the largest y; of the largest x.
HIGHEST_POWER = 3  # Of x, in a polynomial whose coefficient is guessed.
# The periodogram has this many cells for each cycle, and frequencies for each cycle over the span.
CELLS_PER_CYCLE, OVERSAMPLING = 4, 8
QUANTILES = np.linspace(0.005, 0.995, 200)  # Of its strength. Frequencies are drawn from these.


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
    if isinstance(x, dict):
        x = [on_host(predictor) for predictor in x.values()]
    elif hasattr(type(x), "m_as"):  # Pint
        x = x.magnitude
    try:
        values = np.asarray(on_host(x), float)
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

        def decades(powers: tuple[float, float]) -> Array:
            return 10.0 ** random.uniform(*powers, shape)

        row = random.integers(len(rows), size=shape)
        span, reach = spans[row], reaches[row]
        place, other = rows[row, random.integers(len(y), size=(2, *shape))]
        feature = rows[row, np.searchsorted(weights, weights[-1] * random.random(shape))]
        # The gap between two points follows the data's own spacing, even or logarithmic.
        gap = np.where(place == other, span, abs(place - other))
        width = span * decades(PEAK_WIDTHS)
        frequency = random.choice(frequencies, shape)
        sizes = [
            *(width, gap * decades(LENGTHS_BY_GAP), span * decades(LENGTHS_BY_SPAN)),
            *(1 / width, decades(RATES_BY_GAP) / gap, decades(RATES_BY_SPAN) / span),
            *(width**2, width**-2.0),
            *(decades(FACTORS), decades(EXPONENTS), decades(ANY_NUMBER)),
            height * decades(HEIGHTS),
            reach * decades(KNEES),
            decades(FACTORS) / reach ** random.integers(1, HIGHEST_POWER + 1, shape),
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
    cells = ((x - low) * (CELLS_PER_CYCLE * cycles / span) + 0.5).astype(int)
    count, sums = OVERSAMPLING * cycles, np.bincount(cells, y - y.mean())
    spectrum = np.fft.rfft(sums, CELLS_PER_CYCLE * count)[1:count]
    shares = np.cumsum(_squares(abs(spectrum)) ** 2)
    return (1 + np.searchsorted(shares, shares[-1] * QUANTILES)) / (OVERSAMPLING * span)
