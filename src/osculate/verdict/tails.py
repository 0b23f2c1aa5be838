"""Tell a tail, whose minimum is far off, from a hinge or a bowl, by how the ground begins to rise.

At the end of a tail that rounding has levelled, as in 1 - tanh(t), the value and its slope are
exactly level, or are all noise. But the way there ends in stairs, one rounding high.
"""

import math
from collections.abc import Callable
from functools import cache

from osculate.arrays.space import Vector
from osculate.problems.problem import NEAR_ZERO, Point
from osculate.verdict.continuation import CLEAR_RISE, Continuation, Line
from osculate.verdict.site import MARGIN, NEAR, Site
from osculate.verdict.zeros import NEARLY_UNDERFLOWED

Slopes = Callable[[Vector], Vector | None]  # The gradient at x, if it has one.

EDGE_WIDTH = 0.03  # Of the way to an edge: how closely it is located.
EDGE_RISE = 0.3  # Of the height. More within that width is a jump: the valley was lost.
CLOSEST_EDGE = 1e-30  # The share of the way at which the search for an edge begins.
MOST_BISECTIONS = 40  # Each halves the logarithm of a range, so a few usually do.
ROUNDED_RISE = 1e-5  # Of the height: more than a few roundings of float32.
FADED = 0.1  # Of a value: the most that a stride along an exponential tail leaves.
FADED_SLOPE = 1e-2  # A slope that falls to this share within a stride belongs to a tail.
PAST_EDGE = 1e-6  # In strides. So faint a slope of a hinge lies far closer to its edge.
PAST_BOTTOM = 3.0  # In strides. One may end at the bottom of a bowl by chance, but not two.
STAIR_WIDTH = 1e-4  # Of the way. Over it a tail changes by under 1%, and a hinge by many roundings.
SHORTER_LOOKS = (0.1, 0.02, 0.003)  # Of the way, where the function ends within `NEAR` of it.
# An exponential is sampled at these shares of the longest part of the way where it is not yet zero.
DECAY_PLACES, DECAY_PARTS = (0.3, 0.55, 0.8), (1.0, 0.5, 0.25)
# Each stride leaves less than the first share, and cuts less than so many times the last's digits.
DECAY, STEADY = 0.01, 1.3

NO_EFFECT = "The run ended on a plateau, where {} of the variables have no effect."
OVERFLOWED = "The run ended on a plateau, where the value fades until the function overflows."
ROUNDED = "The run ended on a plateau, where only rounding keeps the value from falling further."


def _between(risen: float, level: float) -> float:
    """Bisect the logarithms of two shares of a way. Until one has risen, square the other."""
    return max(math.sqrt(risen * level), level * level / 2 * (risen == CLOSEST_EDGE))


class Approach:
    """The straight way from an origin, at t = -1, through an end point, at t = 0."""

    def __init__(self, site: Site, origin: Vector, end: Point) -> None:
        self.site, self.end, self.way = site, end, (way := end.x - origin)
        self.along: Line = cache(lambda t: site.visit(end.x + t * way).value)

    def is_rounded_tail(self) -> bool:
        """Say whether it came down a tail, which goes on level."""
        site, along, x, value = self.site, self.along, self.end.x, self.end.value
        is_blocked = site.box is not None and not (site.box.clip(x + self.way) != x).any()
        if is_blocked or not site.fall > 0:
            return False
        is_level = along(NEAR) <= value + NEAR_ZERO * site.fall
        if is_level and site.grown.any() and self._decays():  # Far out, noise may hide the stairs.
            return True
        if not along(NEAR) <= value:
            return False
        # Beyond a hinge the value would be zero, and beyond another valley it would rise.
        if 0 < along(NEAR) < FADED * value and 0 <= along(2 * NEAR) < FADED * along(NEAR):
            return True
        return ends_in_stairs(along, ROUNDED_RISE * min(along(-1.0) - along(NEAR), site.fall))

    def fades_into_overflow(self) -> bool:
        """Say whether it came far down a tail, of which only overflow hides the rest."""
        site, along, value = self.site, self.along, self.end.value
        if not (site.grown.any() and value >= -NEAR_ZERO * site.fall) or math.isfinite(along(NEAR)):
            return False
        onward = next(filter(math.isfinite, map(along, SHORTER_LOOKS)), value)
        level = (1 + FADED) * value + MARGIN * site.tolerance
        if onward <= level + NEAR_ZERO * site.fall and self._decays():
            return True
        if onward > level:
            return False
        if value == 0:
            return ends_in_stairs(lambda t: along(min(t, 0.0)), ROUNDED_RISE * site.fall)
        # A power that vanishes at the end of its domain would be far higher just behind.
        return along(-SHORTER_LOOKS[-1]) <= level < FADED * along(-NEAR)

    def _decays(self) -> bool:
        """Say whether equal strides cut the value by like factors, as no power does."""
        along = self.along
        for part in DECAY_PARTS:
            first, second, third = (part * share - 1 for share in DECAY_PLACES)
            if (last := along(third)) > 0:
                middle = along(second)
                if not (last < DECAY * middle and middle < DECAY * along(first) < math.inf):
                    return False
                return math.log(middle / last) < STEADY * math.log(along(first) / middle)
        return False


def count_on_tails(site: Site, idle: Vector, slopes: Vector, slopes_at: Slopes) -> int:
    """Count the idle variables whose slope is too faint to follow, and fades on one side.

    An unused variable has no slope at all, one in a shallow bowl keeps its slope, and one at the
    edge of a hinge loses it at once.
    """
    if not site.space.count_nonzero(idle):
        return 0
    x, signs = site.point.x, site.space.xp.sign(slopes)
    stride = NEAR * site.spans * signs * idle
    for step in (stride, -stride) if stride.any() else ():
        if (far := slopes_at(x + step)) is None:
            continue
        faded = idle & (abs(far) < FADED_SLOPE * abs(slopes))
        if faded.any() and (further := slopes_at(x + PAST_BOTTOM * step)) is not None:
            faded &= abs(further) < FADED_SLOPE * abs(slopes)
        close = slopes_at(x + PAST_EDGE * step) if faded.any() else None
        if close is not None and (count := site.space.count_nonzero(faded & (close * signs > 0))):
            return count
    return 0


def ends_in_stairs(along: Line, highest: float) -> bool:
    """Say whether the way from t = -1 meets the level of `NEAR` by a stair under `highest`."""
    value_at = cache(lambda share: along((1 + NEAR) * share - 1))
    if not (bottom := along(NEAR)) < along(-1.0):
        return False
    risen, level = CLOSEST_EDGE, 1.0
    for _ in range(MOST_BISECTIONS):
        if level <= (1 + EDGE_WIDTH) * risen:
            break
        middle = _between(risen, level)
        risen, level = (middle, level) if value_at(middle) > bottom else (risen, middle)
    stair = value_at(risen)
    if not stair - bottom < highest:
        return False
    if stair - bottom < NEARLY_UNDERFLOWED:
        return True
    # A hinge's side always slopes.
    return any(value_at(risen * (1 + side * STAIR_WIDTH)) == stair for side in (1, -1, 0.1))


def has_tail(valley: Continuation, high: float, low: float, line: Line | None = None) -> bool:
    """Say whether the ground rises clearly from `low` to `high`, but from no hinge's edge.

    A tail spreads a slight rise over a wide stretch, and a search soon meets one. It runs
    along the floors, or else along the rises that `line` gives.
    """
    base = valley.rise(low)
    # A line passes through the floor at `low`, and shares only that floor's error.
    tolerance = max(valley.value_tolerance, base) if line else valley.tolerance
    tolerance = max(MARGIN * tolerance, valley.rounding(low))
    rise_at, end = line or valley.rise, valley.floors[low].point
    height = min(rise_at(high) - base, valley.site.fall - base)
    if not height > CLEAR_RISE * tolerance:
        return False
    slight = tolerance * (height / tolerance) ** (1 / 3)
    # The strides may have met the tail already, where a bisection would lose the valley.
    if not line and valley.site.point.value and valley.site.has_run_off:
        met = (t for t, one in valley.floors.items() if one.is_settled and t * high > 0)
        if any(tolerance < valley.rise(t) - base <= slight for t in met):
            return True
    risen, level, first_rise = CLOSEST_EDGE, 1.0, height  # Shares of the way from `high`.
    if not line:  # No edge lies beyond a level floor. A high one there would have lost the valley.
        known = (t for t in valley.floors if valley.rise(t) - base <= tolerance)
        level = min(share for t in known if (share := (t - high) / (low - high)) > 0)
    for _ in range(MOST_BISECTIONS):
        if level <= (1 + EDGE_WIDTH) * risen:
            break
        middle = _between(risen, level)
        rise = rise_at(t := high + middle * (low - high)) - base
        if tolerance < rise <= slight and (line or valley.floors[t].is_settled):
            return True
        if 2 * height < rise < math.inf:  # Widths count from where the rise is still whole.
            high, low, risen, level = t, high + level * (low - high), CLOSEST_EDGE, 1.0
            first_rise = height
        elif rise <= tolerance:
            level = middle
        else:
            risen, first_rise = middle, rise
    origin = valley.site.point.x + high * valley.course
    if end.value == 0 and Approach(valley.site, origin, end).is_rounded_tail():
        return True
    is_jump = EDGE_RISE * height < first_rise < math.inf
    return is_jump and not valley.doubt.is_idle and valley.site.has_run_off
