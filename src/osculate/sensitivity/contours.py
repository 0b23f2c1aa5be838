"""The edge of the joint confidence region of two coordinates.

It starts from the ends of their two profiles. Then it splits the longest side of the polygon, again
and again, by searching along that side's normal. So it follows a bent region too, as MINUIT does.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from osculate.arrays.space import Array
from osculate.sensitivity.intervals import end_of, limits_of
from osculate.sensitivity.surfaces import Coordinate, Refit, Region

FIRST_MOVE, MOST_MOVES = (
    0.1,
    8,
)  # Along a normal, in lengths of the side. Each next is twice as far.
ACCURACY = 1e-6  # Of a point, in the same unit.
SAME_POINT = 1e-6  # In units of the region's size.


class Corner(NamedTuple):
    place: Array
    x: Array


def contour(region: Region, pair: tuple[Coordinate, Coordinate], count: int) -> Array:
    """Return up to `count` points, anticlockwise, and then the first one again."""
    corners = [_extreme(region, pair, k, side) for side in (1, -1) for k in (0, 1)]
    places = np.array([corner.place for corner in corners])
    extent = np.ptp(places, axis=0)
    if not extent.all():
        name = pair[int(np.argmin(extent))].name
        raise ValueError(f"{name} cannot vary in this fit, so it has no contour.")
    # In these units the region is about round, however strongly the two are correlated.
    _, lengths, axes = np.linalg.svd((places - places.mean(axis=0)) / extent, full_matrices=False)
    lengths = np.maximum(lengths, _thickness(region, pair) * lengths[0])
    if lengths[1] < SAME_POINT * lengths[0]:
        raise ValueError(f"{pair[0].name} determines {pair[1].name}, so they have no contour.")
    basis = extent[:, None] * axes.T * lengths
    to_round = np.linalg.inv(basis)

    def side_after(k: int) -> Array:
        return to_round @ (corners[(k + 1) % len(corners)].place - corners[k].place)

    gaps = [float(np.linalg.norm(side_after(k))) for k in range(len(corners))]
    while len(corners) < count and max(gaps) > SAME_POINT:
        k = int(np.argmax(gaps))
        along, ends = side_after(k), (corners[k], corners[(k + 1) % len(corners)])
        normal = basis @ [along[1], -along[0]] * np.sign(np.linalg.det(basis))
        if (corner := _between(region, pair, ends, normal)) is None:
            gaps[k] = 0.0
            continue
        corners.insert(k + 1, corner)
        gaps[k : k + 1] = [float(np.linalg.norm(side_after(j))) for j in (k, k + 1)]
    return np.array([corner.place for corner in (*corners, corners[0])])


def _thickness(region: Region, pair: tuple[Coordinate, Coordinate]) -> float:
    """Return the ratio of the axes of the linear region, with each coordinate in its own error."""
    gradients = np.array([one.gradient(region.best) for one in pair])
    (first, both), (_, second) = gradients @ np.transpose([region.spread(one) for one in gradients])
    correlation = min(abs(both) / math.sqrt(first * second), 1.0) if first * second > 0 else 1.0
    return math.sqrt((1 - correlation) / (1 + correlation))


def _extreme(region: Region, pair: tuple[Coordinate, Coordinate], k: int, side: int) -> Corner:
    value, x = end_of(region, pair[k], side)
    if math.isinf(value):
        raise ValueError(
            f"The data set no {'upper' if side > 0 else 'lower'} limit on {pair[k].name} at this "
            "level, so the contour does not close. Lower the level, or give it a bound."
        )
    place = np.array([one.value(x) for one in pair])
    place[k] = value
    return Corner(place, x)


def _between(
    region: Region, pair: tuple[Coordinate, Coordinate], ends: tuple[Corner, Corner], normal: Array
) -> Corner | None:
    """Search from the middle of a side for the region's edge, which may be a bound."""
    middle, start = (0.5 * (one + other) for one, other in zip(*ends, strict=True))
    lower, upper = np.transpose([limits_of(region, one) for one in pair])
    walls = np.sort([(lower - middle) / normal, (upper - middle) / normal], axis=0)
    walls = walls[:, normal != 0]
    seen: dict[float, Refit] = {}

    def excess(distance: float) -> float:
        if distance not in seen:
            near = min(seen, key=lambda other: abs(other - distance), default=None)
            usable = near is not None and seen[near].excess < 1
            x = seen[near].x if usable and near is not None else start
            seen[distance] = region.refit(pair, place_at(distance).tolist(), x)
        return seen[distance].excess

    def place_at(distance: float) -> Array:
        return np.clip(middle + distance * normal, lower, upper)

    is_inside, last = excess(0.0) < 0, 0.0
    for move in FIRST_MOVE * 2.0 ** np.arange(MOST_MOVES):
        distance = min(move, walls[1].min()) if is_inside else max(-move, walls[0].max())
        if (excess(distance) < 0) != is_inside:
            distance = brentq(excess, last, distance, xtol=ACCURACY)
            excess(distance)
            return Corner(place_at(distance), seen[distance].x)
        if abs(distance) < move:
            return Corner(place_at(distance), seen[distance].x) if is_inside else None
        last = distance
    return None
