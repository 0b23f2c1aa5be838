"""The least value along a valley, by predictor-corrector continuation (Allgower and Georg 1990).

A stride extends the line through the nearest floors, holds a variable there, and minimizes over the
rest. A floor that comes out high may only have lost a winding valley, so it is believed only once
shorter strides have shown the rise to begin gradually.
"""

import math
from collections.abc import Callable
from functools import cache, cached_property

from osculate.arrays.space import Vector
from osculate.problems.problem import Point
from osculate.verdict.site import CANCELLED_NOISE, MARGIN, NEAR, Doubt, Floor, Site

Line = Callable[[float], float]  # The rise at each place on a straight line.

FAINT_CHANGE = 1e-4  # Relative. Noise that nobody has measured can fake this much.
LARGE_GAIN = 1e-3  # Relative to the value; its square is relative to the fall.
CLEAR_RISE = 300.0  # In tolerances. Less cannot be told from the side of a shallow bowl.
SAME_NOISE = 10.0  # A measure of the noise serves up to this many times as far out.
# The error of a floor that did not settle: relative to the fall, and in noises.
UNSETTLED_SHARE, UNSETTLED_NOISES = 1e-9, 100.0
FARTHEST = 1e30  # In spans. A fall beyond it is left to the solver's test for a runaway.
LONG_STRIDE = 30.0  # The growth of looks along variables whose spans may be too short.
LEAST_ROOM = 1e-3  # In spans. A bound that is closer ends the valley.

# A stride is cut by these after a high floor. The first cut makes a quartic's rise faint at once.
FIRST_CUT, CUT = 16.0, 2.0
GROWTH = 4.0  # Of a stride over level ground, unless the last was cut.
SHORTEST_STRIDE = 1e-5  # In spans. Over it even the rise from a kink is faint.
MOST_STRIDES = 40  # A valley that needs more winds too tightly to be followed.
LEAST_CHORD = 0.1  # In spans. A shorter stride may show only a bend, not where the valley leads.
LEAST_SHARE = 0.03  # Of a stride. A variable that moves less cannot carry the valley round a turn.
TURN_RISE = 1e-2  # Of the first rise. Another way of holding changes a true one by less.
ADVANCE = 0.5  # Of a stride. A floor that slides further back has only returned into a bowl.
# A power law is fitted at these multiples of the held variable. A steeper one is no such law.
POWER_SHARES, MOST_POWER = (1.3, 0.7), 4.0


def _is_within(t: float, measured_at: float) -> bool:
    """Say whether a measure of the noise serves at t."""
    return bool(measured_at) and 0 < t / measured_at <= SAME_NOISE


class Continuation:
    """The floors at distances t from a point, in spans, along a doubtful direction."""

    def __init__(self, site: Site, doubt: Doubt) -> None:
        self.site, self.doubt = site, doubt
        measured = doubt.direction * doubt.held if doubt.is_weak else doubt.direction
        self.course = doubt.direction / site.space.largest(measured / site.spans)
        self.floors = {0.0: Floor(site.point, True)}
        self.noises: dict[float, float] = {}  # By the place where they were measured.
        # A change that does not matter: between floors, which may be unsettled, and between values.
        self.tolerance = self.value_tolerance = site.tolerance
        self.is_lost = False  # Whether some goal was not reached, though the ground stayed level.
        self.has_passed_start = False  # Whether level ground led back, and then away again.

    @cached_property
    def start(self) -> float:
        """The place at which the held variables are nearest to where the run began."""
        return self.place_of(self.site.start)

    def place_of(self, x: Vector) -> float:
        site, space = self.site, self.site.space
        course = self.course * self.doubt.held / site.lengths
        weights = course / space.largest(course)
        back = space.dot(weights, (x - site.point.x) / site.lengths)
        return back / space.dot(weights, course)

    @cached_property
    def holds_runaway(self) -> bool:
        """Whether a held variable is far beyond its start. Terms that cancel may then be huge."""
        return bool((self.site.grown & self.doubt.held).any())

    def allow_noise(self, noise: float) -> None:
        self.value_tolerance = max(self.value_tolerance, noise)
        self.tolerance = max(self.tolerance, noise)

    def rise(self, t: float) -> float:
        """Return the floor less the point's value; infinity where the function ends."""
        if t not in self.floors:
            self.floors[t] = self._floor_at(t)
        rise = self.floors[t].point.value - self.site.point.value
        return rise if rise == rise else math.inf

    def line(self, way: Vector) -> Line:
        """Return the rise along a straight line. A value costs far less than a floor."""
        point, visit = self.site.point, self.site.visit
        return cache(lambda t: visit(point.x + t * way).value - point.value)

    def behind(self, t: float) -> float:
        """Return a place on the other side from t: the start if that lies there."""
        is_there = self.start * math.copysign(1.0, t) < 0 and abs(self.start) > NEAR
        return self.start if is_there else math.copysign(NEAR, -t)

    def level_places(self) -> list[Point]:
        """Return the level floors so far that lie well on the way to the start."""
        level = (t for t in self.floors if self.rise(t) <= MARGIN * self.tolerance)
        return [
            self.floors[t].point
            for t in level
            if abs(t) >= NEAR and 0 < t / (self.start or math.inf) <= 1
        ]

    def low_places(self) -> list[Point]:
        """Return the floors so far that have not risen clearly."""
        most = CLEAR_RISE * self.tolerance
        return [floor.point for t, floor in self.floors.items() if self.rise(t) <= most]

    def follow(self, near: float, goal: float, stride: float = math.inf) -> float:
        """Go from level ground at `near` to `goal`, or to the first place that is not level.

        If no stride succeeds, it returns a zero with the sign of `goal`. Read it with `copysign`.
        """
        if self.doubt.is_idle:  # Its variables are held whatever the others do, so it cannot wind.
            return goal
        was_cut = False
        for _ in range(MOST_STRIDES):
            t = goal if stride >= abs(goal - near) else near + math.copysign(stride, goal)
            stride = abs(t - near)
            self._settle(t)
            if self.is_lower(t):
                return t
            if self.is_level(t):
                self.has_passed_start |= stride >= LEAST_CHORD and self._recedes(near, t)
                if t == goal or self.doubt.is_redundant or self.has_passed_start:
                    return t
                near, stride, was_cut = t, stride * (1 if was_cut and near else GROWTH), False
            elif not self._is_gradual(t, stride):
                del self.floors[t]
                stride, was_cut = stride / (CUT if near else FIRST_CUT), True
            elif self._is_turn(near, t):
                break
            else:
                return t
        self.is_lost = True
        return near or math.copysign(0.0, goal)

    def _settle(self, t: float) -> None:
        """A faint rise would be believed, so give its floor a second run if it needs one."""
        if not self._is_faint(t) or self.floors[t].is_settled:
            return
        if self.rise(t) > MARGIN * self.tolerance:
            site = self.site
            self.floors[t] = site.floor(self.floors[t].point.x, self.doubt.held, site.point.value)

    def _recedes(self, near: float, t: float) -> bool:
        """Say whether a stride toward the start in the held variable leads away from it in all."""
        site, first, second = self.site, self.floors[near].point.x, self.floors[t].point.x
        move, back = (
            (second - first) / site.scales,
            (site.start - (first + second) / 2) / site.scales,
        )
        if self.holds_runaway:  # Beside its return, the moves of ordinary variables are nothing.
            back = back * site.grown
        return t * self.start > 0 and site.space.dot(move / site.space.largest(move), back) < 0

    def _is_gradual(self, t: float, stride: float) -> bool:
        """Say whether a shorter stride would tell no more of a rise."""
        if self.rise(t) == math.inf:  # A bound, or else the end of the function's domain.
            return self.floors[t].is_settled or stride <= max(abs(t), 1.0) / FIRST_CUT**2
        return self._is_faint(t) or stride <= SHORTEST_STRIDE

    def _is_turn(self, near: float, t: float) -> bool:
        """Say whether the valley only turns back in the held variable, and goes on in another."""
        site, base, x = self.site, self.floors[near].point, self.floors[t].point.x
        moves = abs((x - base.x) / site.scales)
        others = moves * ~self.doubt.held
        if not (self._is_faint(t) and others.max() > LEAST_SHARE * moves.max()):
            return False
        floor = site.floor(x, others == others.max(), base.value).point
        has_advanced = abs((floor.x - base.x) / site.scales).max() > ADVANCE * moves.max()
        return bool(has_advanced) and floor.value - site.point.value < TURN_RISE * self.rise(t)

    def _is_faint(self, t: float) -> bool:
        return self.rise(t) <= max(FAINT_CHANGE * self.site.fall, CLEAR_RISE * self.tolerance)

    def predict(self, t: float) -> Vector:
        """Extend the line through the two nearest low floors."""
        first, *others = sorted(filter(self._is_faint, self.floors), key=lambda one: abs(one - t))
        x, slope = self.floors[first].point.x, self.course
        if others and self.site.space.largest(x - self.floors[others[0]].point.x):
            slope = (x - self.floors[others[0]].point.x) / (first - others[0])
        return x + (t - first) * slope

    def scaled_by(self, factor: float) -> float:
        """Find the floor where the held variable is so many times as large, and return its place.

        So far away no line predicts it, but a power law does where a product stays constant.
        """
        site, xp = self.site, self.site.space.xp
        origin = self.place_of(0 * site.start)
        if (t := origin * (1 - factor)) not in self.floors:
            ahead, behind = (self.predict(origin * (1 - share)) for share in POWER_SHARES)
            powers = xp.log(ahead / behind) / math.log(POWER_SHARES[0] / POWER_SHARES[1])
            x = xp.where(abs(powers) <= MOST_POWER, site.point.x * factor**powers, self.predict(t))
            self.floors[t] = self._floor_at(t, x)
        return t

    def _floor_at(self, t: float, guess: Vector = None) -> Floor:
        """Beyond a bound, only a lower point on it counts."""
        site, x, held = self.site, self.site.point.x, self.doubt.held
        room = math.inf if site.box is None else site.box.room(x, t * self.course * held)
        if room * abs(t) >= LEAST_ROOM or room >= 1:
            values = (floor.point.value for floor in self.floors.values())
            lowest = min(value for value in values if value < math.inf)
            guess = self.predict(t * min(room, 1.0)) if guess is None or room < 1 else guess
            floor = site.floor(guess, held, lowest)
            if room >= 1 or floor.point.value < site.point.value - MARGIN * self.tolerance:
                return floor
        return Floor(Point(x, math.inf, None), True)

    def rounding(self, t: float) -> float:
        """Return what chance can do to a value. Terms that cancel grow with the distance."""
        return MARGIN * self.site.noise * (1 + abs(t))

    def matters(self, change: float, t: float) -> bool:
        """A faint change counts only once the noise has been measured where it was seen."""
        if not change > max(MARGIN * self.tolerance, self.rounding(t)):
            return False
        may_be_lost = change < math.inf and self._loses_digits(t)
        if change > FAINT_CHANGE * abs(self.site.point.value) and not may_be_lost:
            return True
        near = [noise for place, noise in self.noises.items() if _is_within(t, place)]
        # Along a weak direction the noise may grow exponentially, so no nearer measure serves.
        is_stale = may_be_lost and self.doubt.is_weak and change > MARGIN * max(near, default=0.0)
        if is_stale or not near:
            near.append(self.noise_at(t))
        return change > MARGIN * max(near)

    def noise_at(self, t: float) -> float:
        if t not in self.noises:
            self.noises[t] = self.site.noise_near(self.floors[t].point)
        return self.noises[t]

    def _loses_digits(self, t: float) -> bool:
        """Further out, terms that cancel lose more digits; at once, if some are lost already."""
        site = self.site
        if not t * self.start < 0:
            return False
        noise = max([site.measured_noise, *self.noises.values()])
        has_lost_digits = self.doubt.is_weak and noise > CANCELLED_NOISE * abs(site.point.value)
        is_far = abs(t) > 1 and not site.has_exact_slopes
        return (is_far or has_lost_digits) and self.site.has_run_off

    def is_lower(self, t: float) -> bool:
        """The rounding is only a bound, so a large gain within it is held against a measure."""
        site, gain = self.site, -self.rise(t)
        if self.matters(gain, t):
            return True
        is_large = gain > max(LARGE_GAIN * abs(site.point.value), LARGE_GAIN**2 * site.fall)
        return is_large and gain > MARGIN**2 * self.noise_at(t) > 0

    def is_level(self, t: float) -> bool:
        """A rise that proves to be noise raises the tolerance for the looks that follow."""
        rise = self.rise(t)
        error = max(UNSETTLED_SHARE * self.site.fall, UNSETTLED_NOISES * self.site.noise)
        if self.holds_runaway:
            error = max(error, FAINT_CHANGE * abs(self.site.point.value))
        if not self.floors[t].is_settled and rise <= error:
            self.tolerance = max(self.tolerance, rise / MARGIN)
        elif self.matters(rise / max(1.0, t * t), t):
            return False
        elif not self._loses_digits(t):
            self.allow_noise(rise / MARGIN)
        elif t in self.noises:  # The noise out there overstates that behind, so take the point's.
            self.allow_noise(self.noise_at(0.0))
        return True
