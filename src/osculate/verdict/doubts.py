"""Pick out the directions in which a point's curvature proves nothing."""

import math
import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

from osculate.arrays.space import Vector
from osculate.problems.problem import Point
from osculate.verdict.site import MARGIN, NEAR, RUN_OFF, Doubt, Site

LEADING = 0.3  # Of the largest move of any variable.
TIE_BREAK = 1e-3  # Among variables that have not grown, the one that moves most is held.
MOST_SINGLED_OUT = 3  # Idle variables that are profiled one at a time.
MOST_ESCAPING = 10  # Variables. More that move together are a gauge freedom's, as of a whole map.
CANCELLED = 1e-2  # Of the rise that one variable causes: what is left if the others grow too.
SAME_WAY = 0.9  # The squared cosine of two directions that need only one profile.
SHRINKINGS = (0.3, 3e-2, 1e-3, 1e-6)  # The shares of itself at which a variable may act again.
FAINT_RISE = 1e-3  # Of the height. A stride from a regular minimum rises by more.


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


def joint_growth(site: Site, known: Vector = None) -> Iterator[Doubt]:
    """Yield the direction in which huge terms cancel as they grow, unless it is the `known` one.

    Values tell it, since out there differences may show nothing but the stairs of rounding.
    """
    point, dot = site.point, site.space.dot
    if site.space.count_nonzero(site.grown) < (2 if known is None else 1):
        return
    growth = point.x * site.grown / site.spans
    if known is not None:
        other = known / site.spans
        if not dot(growth, other) ** 2 < SAME_WAY * dot(growth, growth) * dot(other, other):
            return
    doubt = along(site, growth * site.spans)
    together, alone = (
        site.visit(point.x + NEAR * move).value - point.value
        for move in (doubt.direction, doubt.direction * doubt.held)
    )
    if together < CANCELLED * alone:
        yield doubt


def outward_way(site: Site, free: Vector | None) -> Vector | None:
    """Return the part of x that has led the run far outward, if any has."""
    x = site.point.x
    growths = site.space.masked((abs(x) - abs(site.start)) / site.lengths, free)
    most = float(growths.max())
    return x * (growths > LEADING * most) if most > RUN_OFF else None


def escape(site: Site, way: Vector) -> Iterator[Doubt]:
    """Yield an outward way along which the value hardly depends on how far the run has come.

    Far down a tail, rounding or a learnt Hessian can fake a curvature. A long stride cannot.
    """
    if site.visit(site.point.x - NEAR * way).value - site.point.value < FAINT_RISE * site.height:
        yield along(site, way)


def joint_travel(site: Site, held: Vector, level_places: list[Point]) -> Doubt | None:
    """Return a doubt that holds more variables than a profile that was level toward the start.

    A redundancy may have let another variable run off in place of the held one, and so hidden a
    tail. If the floors name none, all that have run off are held.
    """
    space, travel = site.space, site.point.x - site.start
    if not level_places:
        return None
    here = 1 + site.travels(site.point)
    growths = reduce(space.xp.maximum, ((1 + site.travels(one)) / here for one in level_places))
    growths = growths * ~held
    if space.largest(here * held) > RUN_OFF and (most := space.largest(growths)) > RUN_OFF:
        return Doubt(travel * held, held | (growths == most))
    return Doubt(travel * site.grown, site.grown) if space.count_nonzero(site.grown) > 1 else None


def joint_escape(site: Site, low_places: list[Point]) -> Doubt | None:
    """Return a doubt that takes further out all the variables of a valley that have run off.

    With one of them held, the floors may have traded it against another, and so got no further.
    """
    x = site.point.x
    is_out = abs(x) - abs(site.start) > RUN_OFF * site.lengths
    moves = (abs(one.x - x) > LEADING * NEAR * abs(x) for one in low_places)
    held = is_out & reduce(operator.or_, moves, False)
    return Doubt(x * held, held) if 1 < site.space.count_nonzero(held) <= MOST_ESCAPING else None


def switched_off(site: Site, unseen: Vector) -> Iterator[Doubt]:
    """Yield a way down for variables that have no slope at all only because they are too large,
    as is the centre of a peak beyond the data, or a rate at which a term underflows.
    """
    point = site.point
    if not site.space.count_nonzero(large := point.x * unseen):
        return
    for share in SHRINKINGS:
        move = (share - 1) * large
        if site.visit(point.x + move).value < point.value - MARGIN * site.tolerance:
            lead = site.space.largest(move / site.spans)
            yield Doubt(move, large != 0, is_weak=False, lead=lead)
            return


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
