"""Where to look for a fall that is too faint to count near the point."""

import math
from collections.abc import Iterator
from time import perf_counter

from osculate.verdict.continuation import (
    CLEAR_RISE,
    FARTHEST,
    LARGE_GAIN,
    LONG_STRIDE,
    Continuation,
)
from osculate.verdict.site import CANCELLED_NOISE, MARGIN, NEAR

STRAIGHT = 0.01  # The share by which a straight slope may differ between the two sides.
OVERSTATED = 10.0  # The usual excess of a bound on the rounding over the rounding itself.
# A look that takes this many times as long as the first, and this many seconds, is the last.
SLOWER, SLOW_SECONDS = 10.0, 0.1
MOST_SCALINGS = 11  # Each by `LONG_STRIDE`. Together they span the digits of float64.


def far_places(valley: Continuation) -> Iterator[float]:
    """Yield places where a fall that is too faint to count nearby would have become clear."""
    lowest = min(valley.floors, key=valley.rise)
    is_sloped = any(valley.rise(t) > 0 for t in valley.floors)
    if -valley.rise(lowest) > valley.rounding(lowest) / (OVERSTATED if is_sloped else 1.0):
        yield from _growing_falls(valley, lowest)
        yield lowest  # A look for something else may have met it.
    pair = [t for t in (NEAR, -NEAR) if t in valley.floors and valley.is_level(t)]
    if valley.doubt.is_unseen:
        for t in pair:
            yield from _first_effects(valley, t)
    if len(pair) == 2:
        yield from by_slopes(valley, *pair)
    yield from _quieter_places(valley)


def _first_effects(valley: Continuation, t: float) -> Iterator[float]:
    """Variables that change no digit may be far too small, so step on until they change one.

    Out there a model may fail, or slow down without end, as an integrator does with a
    huge rate. Either shows that the variables are not too small.
    """
    first_seconds = math.inf
    while abs(t := LONG_STRIDE * t) < FARTHEST:
        begun = perf_counter()
        if valley.rise(t) > valley.rounding(0.0):
            return
        first_seconds = min(first_seconds, seconds := perf_counter() - begun)
        yield t
        if seconds > max(SLOWER * first_seconds, SLOW_SECONDS):
            return


def _quieter_places(valley: Continuation) -> Iterator[float]:
    """Huge terms that cancel make noise, which can hide a slope. So scale the held variable
    down, and then up, for as long as the noise stays less and the floor stays low.
    """
    site, value = valley.site, abs(valley.site.point.value)
    first = max([site.measured_noise, *valley.noises.values()])
    if valley.doubt.is_idle or not CANCELLED_NOISE * value < first < value:
        return
    for factor in (1 / LONG_STRIDE, LONG_STRIDE):
        for power in range(1, MOST_SCALINGS):
            yield (t := valley.scaled_by(factor**power))
            if not (valley.rise(t) < CLEAR_RISE * first and valley.noise_at(t) < first / MARGIN):
                break


def _growing_falls(valley: Continuation, t: float) -> Iterator[float]:
    """Lengthen a look for as long as that makes its fall clearly greater."""
    while abs(t) < FARTHEST and valley.rise(LONG_STRIDE * t) < MARGIN * valley.rise(t):
        yield (t := LONG_STRIDE * t)


def by_slopes(valley: Continuation, *pair: float) -> list[float]:
    """Slopes show a fall that the values cannot. If it is regular, say where they could."""
    site, way = valley.site, valley.course * valley.doubt.held
    gradients = [valley.floors[t].point.gradient for t in pair]
    if pair[0] == pair[1] or any(one is None for one in gradients):
        return []
    first, second = (site.space.dot(one, way) for one in gradients)
    gains = CLEAR_RISE * valley.tolerance, MARGIN * LARGE_GAIN * abs(site.point.value)
    curvature = (first - second) / (pair[0] - pair[1])
    if abs(first - second) < STRAIGHT * abs(first):
        places = [-gain / first for gain in gains]
    elif curvature < 0 and abs(first + second) < STRAIGHT * abs(first):  # A ridge.
        places = [math.sqrt(-2 * gain / curvature) for gain in gains]
    else:
        return []
    return [t for t in places if max(map(abs, pair)) < abs(t) < FARTHEST]
