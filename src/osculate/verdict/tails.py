"""Tell a tail that rounding has levelled, as in 1 - tanh(t), from a hinge or a bowl.

At the end of such a tail the value and its slope are exactly level, or are all noise. No step shows
that the minimum is far off, but the way there does: it ends in stairs, one rounding high.
"""

import math
from functools import cache

from osculate.arrays.space import Vector
from osculate.verdict.site import NEAR, Site

EDGE_WIDTH = 0.03  # Of the way to an edge: how closely it is located.
CLOSEST_EDGE = 1e-30  # The share of the way at which the search for an edge begins.
MOST_BISECTIONS = 40  # Each halves the logarithm of a range, so a few usually do.
ROUNDED_RISE = 1e-5  # Of the height: more than a few roundings of float32.
STAIR_WIDTH = 1e-4  # Of the way. Over it a tail changes by under 1%, and a hinge by many roundings.

ROUNDED = "The run ended on a plateau, where only rounding keeps the value from falling further."


def between(risen: float, level: float) -> float:
    """Bisect the logarithms of two shares of a way. Until one has risen, square the other."""
    return max(math.sqrt(risen * level), level * level / 2 * (risen == CLOSEST_EDGE))


def is_rounded_tail(site: Site, way: Vector) -> bool:
    """Say whether the straight `way` to the point came down a tail, which goes on level."""
    x, value = site.point.x, site.point.value
    if not site.fall > 0 or (site.box is not None and not (site.box.clip(x + way) != x).any()):
        return False
    # The point lies at 1 / (1 + NEAR) of the whole line.
    value_at = cache(lambda share: site.visit(x + ((1 + NEAR) * share - 1) * way).value)
    bottom = value_at(1.0)
    if not (bottom <= value and bottom < value_at(0.0)):
        return False
    risen, level = CLOSEST_EDGE, 1.0
    for _ in range(MOST_BISECTIONS):
        if level <= (1 + EDGE_WIDTH) * risen:
            break
        middle = between(risen, level)
        risen, level = (middle, level) if value_at(middle) > bottom else (risen, middle)
    stair = value_at(risen)
    if not stair - bottom < ROUNDED_RISE * min(value_at(0.0) - bottom, site.fall):
        return False
    # A hinge's side always slopes.
    return any(value_at(risen * (1 + side * STAIR_WIDTH)) == stair for side in (1, -1))
