"""Starts for a model that came with none, drawn from the scales that its data show."""

import numpy as np

from osculate.linalg.space import Array
from osculate.squares.search import Guesser


def from_data(x: object, y: Array, size: int) -> Guesser:
    """Guess that each parameter is a place, a width, a rate, a height or a plain number."""

    def guess(random: np.random.Generator, count: int) -> Array:
        shape = (count, size)

        def decades(low: float, high: float) -> Array:
            return 10.0 ** random.uniform(low, high, shape)

        places = _predictor(x, y, random)
        span = float(np.ptp(places)) or float(abs(places[0])) or 1.0
        reach, height = float(abs(places).max()) or 1.0, float(abs(y).max()) or 1.0
        kinds = [
            random.choice(places, shape),
            _features(places, y, random, shape),
            span * decades(-2, 0.5),
            span * decades(-1.5, 0),
            decades(-0.5, 2) / span,
            decades(-1, 1.3) / span,
            decades(-1, 1),
            decades(-0.5, 0.7),
            height * decades(-1, 0.5),
            decades(-1, 1) / reach ** random.integers(1, 4, shape),
            _periods(places, y, random, shape),
            decades(-4, 4),
        ]
        signs = np.where(random.random(shape) < 0.15, -1.0, 1.0)
        return signs * np.choose(random.integers(len(kinds), size=shape), kinds)

    return guess


def _predictor(x: object, y: Array, random: np.random.Generator) -> Array:
    """Return the values of x, or of all its predictors together."""
    columns = list(x.values()) if isinstance(x, dict) else x
    try:
        values = np.asarray(columns, float).ravel()
    except (TypeError, ValueError):
        return np.ones(1)
    return values if values.size and np.isfinite(values).all() else np.ones(1)


def _features(x: Array, y: Array, random: np.random.Generator, shape: tuple[int, int]) -> Array:
    """Draw places where y stands out: peaks and dips are likely to be centred there."""
    weights = (y - np.median(y)) ** 2
    if x.size % y.size or not weights.sum() > 0:
        return random.choice(x, shape)
    return random.choice(
        x, shape, p=np.resize(weights, x.size) / (weights.sum() * (x.size // y.size))
    )


def _periods(x: Array, y: Array, random: np.random.Generator, shape: tuple[int, int]) -> Array:
    """Draw the strongest oscillation in y, as a period or as a frequency of either kind."""
    if x.shape != y.shape or not np.ptp(x) > 0:
        return np.ones(shape)
    order, count = np.argsort(x), min(2 * len(x), 2**16)
    even = np.interp(np.linspace(x.min(), x.max(), count), x[order], y[order])
    power = abs(np.fft.rfft(even - even.mean(), 8 * count))[1:] ** 4
    if not 0 < power.sum() < np.inf:
        return np.ones(shape)
    frequency = (1 + random.choice(len(power), shape, p=power / power.sum())) / (8 * np.ptp(x))
    frequency *= (count - 1) / count
    return np.choose(
        random.integers(3, size=shape), [frequency, 2 * np.pi * frequency, 1 / frequency]
    )


def leaves_only_noise(x: object, y: Array, residuals: Array) -> bool:
    """Say whether a fit explains most of y and leaves no trend, so that no search could gain."""
    left, whole = residuals @ residuals, np.sum((y - y.mean()) ** 2)
    if not isinstance(x, np.ndarray) or x.shape != residuals.shape or len(x) < 30:
        return False
    steps = np.diff(residuals[np.argsort(x)])
    return bool(
        left < 0.2 * whole and steps @ steps > left * (2 - 4 / np.sqrt(len(x)))
    )  # Durbin-Watson
