"""The edge of the joint confidence region of two coordinates.

The first coordinate steps across its interval, and at each step the second moves down and up to
the edge. So a long, bent region comes out whole. Newton's method follows the edge from point to
point. Where it cannot, each point is bracketed by refits, from the floor of the profile's valley.
"""

import math

import numpy as np
import scipy

from osculate.arrays.space import Array
from osculate.sensitivity.direct import (
    MOST_STEPS,
    QuadraticModel,
    direct_end,
    has_settled,
    is_regular,
)
from osculate.sensitivity.intervals import along, ends_of
from osculate.sensitivity.surfaces import Coordinate, Refit, Region

Pair = tuple[Coordinate, Coordinate]
Point = tuple[float, float]

LONGEST_STEP = 1.0  # Of Newton's, squared, over the distance from the fit to the edge.
TIP = 1e-5  # Where the valley's floor lacks less than this share of the rise, the region ends.
FIRST_MOVE = 0.6  # Of the way to the edge that a linear model expects. Each next is twice as far.
THINNEST = 1e-7  # The least first move, as a share of the second coordinate's interval.
ACCURACY = 1e-6  # Of a point, relative to its distance from the valley's floor.


def contour(region: Region, pair: Pair, count: int) -> Array:
    """Return about `count` points, anticlockwise, and then the first one again."""
    left, right = _closed_interval(region, pair[0])
    # These places would space the points evenly around an ellipse.
    places = left + (right - left) * np.sin(np.linspace(0, np.pi / 2, count // 2 + 1)) ** 2
    places[-1] = right
    points = _followed(region, pair, places) or _bracketed(region, pair, places)
    return np.array([*points, points[0]])


def _followed(region: Region, pair: Pair, places: Array) -> list[Point] | None:
    """Go round the edge. Each point starts on the parabola through the last three."""
    if not all(is_regular(region, one) for one in pair):
        return None
    tips = [_tip(region, pair[0], side, places[-(side > 0)]) for side in (-1, 1)]
    model, path = QuadraticModel(region), [tips[0]]
    for side, inner, tip in ((-1, places[1:-1], tips[1]), (1, places[-2:0:-1], tips[0])):
        for place in inner.tolist():
            start = 3 * (path[-1] - path[-2]) + path[-3] if len(path) > 2 else path[-1]
            start = start if model.contains(start) else path[-1]
            if (x := _on_edge(model, pair, place, side, start)) is None:
                return None
            path.append(x)
        path.append(tip)
    return [(pair[0].value(x), pair[1].value(x)) for x in path[:-1]]


def _tip(region: Region, one: Coordinate, side: int, value: float) -> Array:
    """Return the parameters at an end of the interval."""
    found = direct_end(region, one, side, None)
    return found[1] if found else along(region, one, np.array([value]))[0].x


def _on_edge(model: QuadraticModel, pair: Pair, place: float, side: int, x: Array) -> Array | None:
    (first, second), last = pair, math.inf
    for _ in range(MOST_STEPS):
        if not model.move_to(x):
            return None
        found = model.step(second.gradient(x), side, (first.gradient(x), place - first.value(x)))
        if found is None or not (found[1] < LONGEST_STEP and model.contains(x := x + found[0])):
            return None
        if has_settled(found[1], last):
            return x if model.region.surface.allows(x) else None
        last = found[1]
    return None


def _bracketed(region: Region, pair: Pair, places: Array) -> list[Point]:
    limits = _closed_interval(region, pair[1])
    width = max(_half_width(region, pair), THINNEST * (limits[1] - limits[0]))
    below, above = [], []
    for floor in along(region, pair[0], places):
        if floor.share > 1 - TIP:
            below.append((floor.value, pair[1].value(floor.x)))
            continue
        move = FIRST_MOVE * width * math.sqrt(1 - max(floor.share, 0.0))
        below.append((floor.value, _edge(region, pair, floor, -move, limits[0])))
        above.append((floor.value, _edge(region, pair, floor, move, limits[1])))
    return below + above[::-1]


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
            accuracy = ACCURACY * abs(outer - centre)
            return float(scipy.optimize.brentq(excess, inner, outer, xtol=accuracy))
        inner, move = outer, 2 * move
    return inner
