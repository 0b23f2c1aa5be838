"""The edge of the joint confidence region of two coordinates.

The first coordinate is stepped across its interval, along the floor of its profile's valley. At
each step the second is moved up and down to the edge. So a long, bent region comes out whole.
"""

import math

import numpy as np
from scipy.optimize import brentq

from osculate.arrays.space import Array
from osculate.sensitivity.intervals import along, ends_of
from osculate.sensitivity.surfaces import Coordinate, Refit, Region

Pair = tuple[Coordinate, Coordinate]

TIP = 1e-5  # Where the valley's floor lacks less than this share of the rise, the region ends.
FIRST_MOVE = 0.6  # Of the way to the edge that a linear model expects. Each next is twice as far.
THINNEST = 1e-7  # The least first move, as a share of the second coordinate's interval.
ACCURACY = 1e-6  # Of a point, relative to its distance from the valley's floor.


def contour(region: Region, pair: Pair, count: int) -> Array:
    """Return about `count` points, anticlockwise, and then the first one again."""
    (left, right), limits = (_closed_interval(region, one) for one in pair)
    # These places would space the points evenly around an ellipse.
    places = left + (right - left) * np.sin(np.linspace(0, np.pi / 2, count // 2 + 1)) ** 2
    places[-1] = right
    width = max(_half_width(region, pair), THINNEST * (limits[1] - limits[0]))
    below, above = [], []
    for floor in along(region, pair[0], places):
        if floor.share > 1 - TIP:
            below.append((floor.value, pair[1].value(floor.x)))
            continue
        move = FIRST_MOVE * width * math.sqrt(1 - max(floor.share, 0.0))
        below.append((floor.value, _edge(region, pair, floor, -move, limits[0])))
        above.append((floor.value, _edge(region, pair, floor, move, limits[1])))
    return np.array([*below, *above[::-1], below[0]])


def _closed_interval(region: Region, one: Coordinate) -> tuple[float, float]:
    low, high = ends_of(region, one)
    if math.isinf(high - low):
        raise ValueError(
            f"The data set no {'upper' if math.isinf(high) else 'lower'} limit on {one.name} at "
            "this level, so the contour does not close. Lower the level, or give it a bound."
        )
    return low, high


def _half_width(region: Region, pair: Pair) -> float:
    """Return how far a linear model lets the second coordinate move while the first is held."""
    first, second = (one.gradient(region.best) for one in pair)
    second = second - (second @ region.trend(pair[0])) * first
    return float(np.nan_to_num(np.sqrt(2 * region.rise * (second @ region.spread(second)))))


def _edge(region: Region, pair: Pair, floor: Refit, move: float, limit: float) -> float:
    """Return where the second coordinate leaves the region, going from the floor to a limit."""
    centre = inner = pair[1].value(floor.x)
    known, start = {centre: floor.share}, floor.x

    def excess(value: float) -> float:
        nonlocal start
        if value not in known:
            found = region.refit(pair, (floor.value, value), start)
            known[value], start = found.share, found.x if found.share < 1 else start
        # Like a profile's own, this is linear if the model is.
        return floor._replace(share=(known[value] - floor.share) / (1 - floor.share)).excess

    while (limit - inner) * move > 0:
        outer = centre + move if abs(move) < abs(limit - centre) else limit
        if excess(outer) >= 0:
            return float(brentq(excess, inner, outer, xtol=ACCURACY * abs(outer - centre)))
        inner, move = outer, 2 * move
    return inner
