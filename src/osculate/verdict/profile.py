"""Follow a doubtful direction a finite way, minimizing over the rest, as along a curved valley.

| the profile is                              | so the point is                      |
|---------------------------------------------|--------------------------------------|
| lower on a side, and then turns up          | no minimum: the solver goes on       |
| higher on both sides                        | a minimum                            |
| level on both, back to the start            | one of many, as redundancy gives     |
| level onward, and rises from an edge behind | one of many, as a hinge gives        |
| level or fading onward, at a tail's end     | on a plateau: the minimum is far off |
"""

import math
from collections.abc import Callable
from functools import cache

from osculate.arrays.space import Vector
from osculate.problems.problem import Point
from osculate.problems.reasons import Reason
from osculate.verdict.site import Doubt, Finding, Floor, Site

# Distances, in spans.
CLOSE, NEAR, FAR = (3e-2, 1e-3), 0.3, 1.5
APPROACH = (1 / 16, 1 / 4, 1 / 2)  # Shares of the way to a place that one stride has missed.
LEAST_ROOM = 1e-3  # A bound that is closer ends the valley.
FARTHEST = 1e30  # A march that still falls here is left to the solver's test for a runaway.
LONG_STRIDE = 30.0  # The growth of looks along variables whose spans may be too short.

LEAST_GROWTH, MOST_GROWTH = 0.1, 2.0  # A march's stride, relative to the distance so far.

MARGIN = 3.0  # In noises or tolerances: a change that counts.
FAINT_CHANGE = 1e-4  # Relative to the value. Noise that nobody has measured can fake this much.
LARGE_GAIN = 1e-3  # Relative to the value.
SAME_NOISE = 10.0  # A measure of the noise serves up to this many times as far out.
UNRESOLVED = 1e-9  # Relative to the fall. A floor that stalls below this may truly be level.
CLEAR_RISE = 300.0  # In tolerances. Less cannot be told from the side of a shallow bowl.
LOPSIDED = 1e-3  # A bowl rises onward by at least this share of its rise behind.
UNSETTLED = 100.0  # In noises: the error of a floor that did not settle.
EDGE_WIDTH = 0.03  # A rise that starts within this share of the way is an edge, not a tail.
CLOSEST_EDGE = 1e-30  # The share of the way at which the search for an edge begins.
MOST_BISECTIONS = 40  # A rise that is still sudden after these is a cliff.


class Profile:
    """The least value as a function of t, the distance in spans along a direction."""

    def __init__(self, site: Site, doubt: Doubt) -> None:
        self.site, self.doubt, space = site, doubt, site.space
        self.course = doubt.direction / space.largest(doubt.direction / site.spans)
        self.held_part = self.course * doubt.held
        # Where the run began: the variables that have outgrown their lengths most decide.
        weights = self.course / site.lengths / space.largest(self.course / site.lengths)
        back = space.dot(weights, (site.start - site.point.x) / site.lengths)
        self.start = back / space.dot(weights, self.course / site.lengths)
        self.floors = {0.0: Floor(site.point, True)}
        self.noises: dict[float, float] = {}  # Where they were measured.
        self.tolerance = site.tolerance

    def judge(self) -> Finding | None:
        """Return None if the point is a minimum in this direction."""
        if dip := self._look_close():
            # It may be only the near end of a long valley, which the solver would creep along.
            far = self._look_far() if self.doubt.is_weak else None
            return far if far and far.point.value < dip.value else Finding(None, dip)
        if self.doubt.lead and self._is_lower(self.doubt.lead):
            return self._march(self.doubt.lead)
        if not self.doubt.is_weak or (self.doubt.is_idle and self._has_effect()):
            return None
        return self._look_far()

    def _has_effect(self) -> bool:
        """Noise can make variables look idle that raise the value clearly both ways."""
        site, step = self.site, NEAR * self.course
        if site.noise < site.tolerance:
            return False
        places = [site.point.x + step, site.point.x - step]
        if site.box is not None:
            places = [x for x in places if (site.box.clip(x) == x).all()]
        least = max(CLEAR_RISE * self.tolerance, UNRESOLVED * site.fall)
        rises = (site.visit(x).value - site.point.value for x in places)
        return bool(places) and all(rise > least for rise in rises)

    def _look_close(self) -> Point | None:
        site = self.site
        for distance in CLOSE:
            for side in self.doubt.dips:
                trial = site.visit(site.point.x + side * distance * self.course)
                if trial.value < site.point.value - MARGIN * site.tolerance:
                    return trial
        return None

    def _look_far(self) -> Finding | None:
        onward = -1.0 if self.start > 0 else 1.0
        for side in (onward, -onward):
            if self._is_lower(t := self._approach(0.0, side * NEAR)):
                return self._march(t)
            if side == onward and self._ends_at_edge(t):
                return None
        if lower := self._down_faint_slope():
            return self._march(lower)
        if self.doubt.is_redundant or self._is_level_to_start(onward):
            return None if self._is_level(onward * NEAR) else self._look_between()
        is_other_lower = self.rise(-onward * NEAR) < self.rise(onward * NEAR) - self.tolerance
        if is_other_lower and not self._is_level(onward * NEAR):
            onward = -onward
        if not self._is_level(onward * NEAR):
            return self._look_between() or (self._plateau(0.0) if self._is_cut_off() else None)
        for far in self._far_places(onward):
            if self._is_lower(t := self._approach(onward * NEAR, far)):
                return self._march(t)
            if not (self._is_level(t) or self._is_lopsided(t)):
                return None
        return self._look_behind(onward)

    def _ends_at_edge(self, t: float) -> bool:
        """Say whether level ground runs straight from t through the point to a hinge's edge.

        That takes only a few values, where floors beyond a hinge would take many steps each.
        """
        site, least = self.site, MARGIN * self.tolerance
        if not abs(self.rise(t)) <= least:
            return False
        way = (self.floors[t].point.x - site.point.x) / t

        @cache
        def straight(place: float) -> float:
            return site.visit(site.point.x + place * way).value - site.point.value

        behind = self._behind(t)
        if not (abs(straight(t / 2)) <= least and site.fall * LOPSIDED < straight(behind)):
            return False
        return straight(behind) < math.inf and not self._has_tail(behind, t, straight)

    def _is_level_to_start(self, onward: float) -> bool:
        """Then nothing has led the run along this valley, and it need not be followed further."""
        places = (onward * NEAR, -onward * NEAR, self._behind(onward))
        least = MARGIN * self.tolerance
        return not self.doubt.is_idle and all(abs(self.rise(t)) <= least for t in places)

    def _down_faint_slope(self) -> float | None:
        """A straight slope gains little over spans that are far too short. Return a lower place."""
        t = min((NEAR, -NEAR), key=self.rise)
        bend, gain = abs(self.rise(t) + self.rise(-t)), -self.rise(t)
        if not gain > max(MARGIN * bend, self._rounding(t)):
            return None
        while abs(t) < FARTHEST and self.rise(LONG_STRIDE * t) < MARGIN * self.rise(t):
            if self._is_lower(t := LONG_STRIDE * t):
                return t
        return None

    def _is_lopsided(self, t: float) -> bool:
        """Say whether the rise at t is too slight to be the other side of a bowl."""
        rise = self.rise(t) / LOPSIDED
        return rise < LOPSIDED * self.site.fall and rise < self.rise(self._behind(t))

    def _look_behind(self, onward: float) -> Finding | None:
        """The way onward is level. How the ground rises behind tells a plateau from a minimum."""
        behind, faint = self._behind(onward), MARGIN * self.tolerance
        if abs(behind) < FAR and faint < self.rise(behind) < CLEAR_RISE * faint:
            is_sure = self.doubt.is_idle and self.floors[behind].is_settled
            if is_sure and self._matters(self.rise(behind), behind):
                return self._plateau(0.0)
            behind = -onward * FAR
        if self._is_lower(behind):
            return self._march(behind)
        return self._plateau(0.0) if self._has_tail(behind, 0.0) else None

    def _is_cut_off(self) -> bool:
        """Say whether a floor that still fell faintly was then lost, as in a winding valley."""
        least = max(self.site.tolerance, self._rounding(0.0))
        faint = UNRESOLVED * abs(self.site.point.value)
        for side in (NEAR, -NEAR):
            t, wall = APPROACH[0] * side, LOPSIDED**2 * self.rise(side)
            if not (wall > least and (t in self.floors or wall > self.rise(-side))):
                continue
            if least < self.rise(-side) < faint and not least < self.rise(t) < self.rise(-side):
                return True
            if self.rise(t) < 0 and least < self.rise(-t) - self.rise(t) < faint:
                return True
        return False

    def rise(self, t: float) -> float:
        """Return the profile less the point's value; infinity where the function ends."""
        if t not in self.floors:
            self.floors[t] = self._floor_at(t)
        rise = self.floors[t].point.value - self.site.point.value
        return rise if rise == rise else math.inf

    def _floor_at(self, t: float) -> Floor:
        """Beyond a bound, only a lower point on it counts."""
        site, x = self.site, self.site.point.x
        room = math.inf if site.box is None else site.box.room(x, t * self.held_part)
        if room * abs(t) >= LEAST_ROOM or room >= 1:
            lowest = min(
                one.point.value for one in self.floors.values() if one.point.value < math.inf
            )
            floor = site.floor(self._predict(t * min(room, 1.0)), self.doubt.held, lowest)
            if room >= 1 or floor.point.value < site.point.value - MARGIN * self.tolerance:
                return floor
        return Floor(Point(x, math.inf, None), False)

    def _predict(self, t: float) -> Vector:
        """Extend the line through the two nearest floors."""
        known = (one for one, floor in self.floors.items() if floor.point.value < math.inf)
        first, *others = sorted(known, key=lambda one: abs(one - t))
        x, slope = self.floors[first].point.x, self.course
        if others and self.site.space.largest(x - self.floors[others[0]].point.x):
            slope = (x - self.floors[others[0]].point.x) / (first - others[0])
        return x + (t - first) * slope

    def _approach(self, near: float, t: float) -> float:
        """Look at t from level ground at `near`. Return t, or a lower place on the way.

        A long stride can lose a narrow valley, so a high floor is approached again in short ones.
        """
        if self.doubt.is_idle or self.rise(t) <= max(self.tolerance, FAINT_CHANGE * self.site.fall):
            return t
        high = self.floors.pop(t)
        for place in (*(near + share * (t - near) for share in APPROACH), t):
            if self._is_lower(place):
                return place
            if not self._is_level(place):
                break
        self.floors.setdefault(t, high)
        return t

    def _rounding(self, t: float) -> float:
        """Return what chance can do to a value. Terms that cancel grow with the distance."""
        return MARGIN * self.site.noise * (1 + abs(t))

    def _matters(self, change: float, t: float) -> bool:
        """A faint change counts only once the noise has been measured where it was seen."""
        if not change > max(MARGIN * self.tolerance, self._rounding(t)):
            return False
        if change > FAINT_CHANGE * abs(self.site.point.value):
            return True
        near = (noise for place, noise in self.noises.items() if 0 < t / place <= SAME_NOISE)
        if (noise := max(near, default=None)) is None:
            noise = self.noises[t] = self.site.noise_near(self.floors[t].point)
        return change > MARGIN * noise

    def _is_lower(self, t: float) -> bool:
        """The site's noise is a bound, so a large gain within it is held against a measure."""
        site, gain = self.site, -self.rise(t)
        if self._matters(gain, t):
            return True
        is_large = gain > max(LARGE_GAIN * abs(site.point.value), LOPSIDED**2 * site.fall)
        return is_large and gain > MARGIN**2 * site.noise_near(self.floors[t].point) > 0

    def _is_level(self, t: float) -> bool:
        """A rise that proves to be noise raises the tolerance for the looks that follow."""
        rise = self.rise(t)
        error = max(UNRESOLVED * self.site.fall, UNSETTLED * self.site.noise)
        is_unresolved = not self.floors[t].is_settled and rise <= error
        if not is_unresolved and self._matters(rise / max(1.0, t * t), t):
            return False
        self.tolerance = max(self.tolerance, rise / MARGIN)
        return True

    def _look_between(self) -> Finding | None:
        """Noise may have hidden the slope, and then a parabola through the three points dips."""
        ahead, behind = self.rise(NEAR), self.rise(-NEAR)
        vertex = 0.5 * NEAR * (behind - ahead) / (ahead + behind)
        dip = 0.25 * vertex / NEAR * (behind - ahead)
        if self.site.has_exact_slopes or not dip > MARGIN * self.tolerance:
            return None
        lower = next(filter(self._is_lower, (vertex, vertex / 4)), None)
        return None if lower is None else Finding(None, self.floors[lower].point)

    def _far_places(self, side: float) -> list[float]:
        """A bowl rises as much onward as behind, so look as far ahead as the run has come."""
        places = [side * max(FAR, abs(self.start))]
        longest = self.site.space.largest(self.course)
        while self.doubt.is_idle and abs(places[-1]) * longest < 1:
            places.append(side * min(abs(places[-1]) * LONG_STRIDE, 2 / longest))
        return places

    def _march(self, t: float) -> Finding:
        """Go on while the profile falls. If it fades and never turns up, that is a plateau."""
        offset, growth = min(abs(t) / NEAR, 1.0), 1.0
        while abs(t) < FARTHEST and growth >= LEAST_GROWTH:
            ahead = t + math.copysign(growth * (offset + abs(t)), t)
            gain = self.rise(t) - self.rise(ahead)
            if not self._matters(abs(gain), ahead):
                is_far = abs(t) > FAR and growth > LEAST_GROWTH and self.rise(ahead) < math.inf
                if is_far and self._has_tail(self._behind(t), t):
                    return self._plateau(t)
                if abs(t) > FAR or gain < 0:
                    break
            elif gain < self.rise(t):  # So long a stride may have lost the valley.
                del self.floors[ahead]
                growth /= 4
                continue
            elif gain < 0:
                break
            t, growth = ahead, min(2 * growth, MOST_GROWTH)
        return Finding(None, self.floors[t].point, restart=abs(t) > FAR)

    def _behind(self, t: float) -> float:
        """Return a place on the other side from t: the start if that lies there."""
        return (
            self.start if self.start * t < 0 and abs(self.start) > NEAR else math.copysign(NEAR, -t)
        )

    def _has_tail(
        self, high: float, low: float, line: Callable[[float], float] | None = None
    ) -> bool:
        """Say whether the rise from level ground at `low` to `high` is clear, and starts gradually.

        A slight rise then spreads over a wide stretch, and a search soon meets one. It runs
        along the floors, or else along the rises that `line` gives.
        """
        tolerance, base = max(MARGIN * self.tolerance, self._rounding(low)), self.rise(low)
        rise_at = line or self.rise
        height = min(rise_at(high) - base, self.site.fall - base)
        if not height > CLEAR_RISE * tolerance:
            return False
        slight = tolerance * (height / tolerance) ** (1 / 3)
        risen, level = CLOSEST_EDGE, 1.0  # Shares of the way from `high` to `low`.
        for _ in range(MOST_BISECTIONS):
            if level <= (1 + EDGE_WIDTH) * risen:
                break
            # Halve the interval of the logarithms, once it has a lower end.
            middle = max(math.sqrt(risen * level), level * level / 2 * (risen == CLOSEST_EDGE))
            rise = rise_at(t := high + middle * (low - high)) - base
            if tolerance < rise <= slight and (line or self.floors[t].is_settled):
                return True
            if 2 * height < rise < math.inf:  # Widths count from where the rise is still whole.
                high, low, risen, level = t, high + level * (low - high), CLOSEST_EDGE, 1.0
            else:
                risen, level = (risen, middle) if rise <= tolerance else (middle, level)
        return False

    def _plateau(self, t: float) -> Finding:
        if self.doubt.is_idle:
            what = f"{int(self.doubt.held.sum())} of the variables have no effect"
        else:
            what = "the value does not rise however far some variables go"
        message = f"The run ended on a plateau, where {what}."
        return Finding(Reason.PLATEAU, self.floors[t].point, message)
