"""Pick out the directions in which a point's curvature proves nothing."""

import math
from collections.abc import Iterator
from typing import Any

from osculate.arrays.space import Vector
from osculate.verdict.site import Doubt, Site

LEADING = 0.3  # Of the largest move of any variable.
TIE_BREAK = 1e-3  # Among variables that have not grown, the one that moves most is held.
MOST_SINGLED_OUT = 3  # Idle variables that are profiled one at a time.


def along(site: Site, direction: Vector, **kind: Any) -> Doubt:
    """Return a doubt whose profile sets one variable: of those that move much, the one that has
    grown most. A valley may turn back in any other.
    """
    moves = abs(direction / site.scales)
    moves /= moves.max()
    growths = ((abs(site.point.x) - abs(site.start)) / site.scales).clip(0, None)
    growths /= growths.max() or 1.0
    merits = (growths + TIE_BREAK * moves) * moves * (moves >= LEADING)
    # Where a·k stays constant, k grows as much as a by its effect, yet only a has run off.
    if (runaways := merits * site.grown).any():
        merits = runaways
    return Doubt(direction, merits == merits.max(), **kind)


def idle_variables(site: Site, effects: Vector, idle: Vector) -> Iterator[Doubt]:
    """Yield the variables that have no effect: all together, then the idlest that moved, alone."""
    space, travel = site.space, site.point.x - site.start
    if not (count := int(idle.sum())):
        return
    direction = space.xp.where(travel == 0, site.spans * space.random(len(idle), 6), travel)
    yield Doubt(direction * idle, idle, is_idle=True)
    moved = idle & (travel != 0)
    ranks = space.xp.where(moved, effects, math.inf).argsort().argsort()
    for rank in range(min(int(moved.sum()), MOST_SINGLED_OUT) if count > 1 else 0):
        yield Doubt(direction * (ranks == rank), ranks == rank, is_idle=True)
