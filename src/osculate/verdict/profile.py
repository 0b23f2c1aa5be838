"""Judge a doubtful direction by its profile: the least value as a function of the distance.

| the profile is                              | so the point is                      |
|---------------------------------------------|--------------------------------------|
| lower on a side, and then turns up          | no minimum: the solver goes on       |
| higher on both sides                        | a minimum                            |
| level on both, back to the start            | one of many, as redundancy gives     |
| level onward, and rises from an edge behind | one of many, as a hinge gives        |
| level or fading onward, with no such edge   | on a plateau: the minimum is far off |
"""

import math
from collections.abc import Callable, Iterator
from functools import cache

from osculate.arrays.space import Vector
from osculate.derivatives.noise import DEVIATIONS, roughness
from osculate.problems.problem import Point
from osculate.problems.reasons import Reason
from osculate.verdict.continuation import CLEAR_RISE, FAINT_CHANGE, LARGE_GAIN, Continuation
from osculate.verdict.site import CANCELLED_NOISE, MARGIN, NEAR, RUN_OFF, Finding
from osculate.verdict.tails import (
    CLOSEST_EDGE,
    EDGE_WIDTH,
    MOST_BISECTIONS,
    between,
    is_rounded_tail,
)

Line = Callable[[float], float]  # The rise at each place on a straight line.

# Distances are in spans.
CLOSE = (3e-2, 1e-3)  # Where the way down from a saddle or a shelf is looked for.
WIDE = 0.75  # A parabola rises six times as much as it does at `NEAR`.
FAR = 1.5  # Far enough to double any variable that leads.
LONG_TAIL = 6.0  # A faint gain that is spread over more is no approach to a hinge.
FARTHEST = 1e30  # A march that still falls here is left to the solver's test for a runaway.
LONG_STRIDE = 30.0  # The growth of looks along variables whose spans may be too short.
STRAIGHT = 0.01  # The share by which a straight slope may differ between the two sides.
LEAST_GROWTH, MOST_GROWTH = 0.1, 2.0  # A march's stride, relative to the distance so far.
RETREAT = 4.0  # The cut in a stride that has overshot.

NEARER = 30.0  # A level floor is a better answer if it is this many times nearer to the start.
ROUGH_STRETCH = 1e-4  # In spans: many roundings of float32, yet too short to show a bend.
FAINT_FALL = 10.0  # In noises. Beside a true minimum, no floor is lower by so much.
BOWL_RISE = 30.0  # In noises. A floor that noise keeps from settling is too high by less.
# Under coarse noise, walls this many times as steep as a bowl can hide a second valley within it.
NARROW = 1e5
OVERSTATED = 10.0  # The usual excess of a bound on the rounding over the rounding itself.
DEEPEST_DIP = 10.0  # Of the value. A parabola that dips further shows only a lopsided bowl.
LOPSIDED = 1e-3  # A bowl rises onward by at least this share of its rise behind.
EDGE_RISE = 0.3  # Of the height. More within that width is a jump: the valley was lost.


class Profile(Continuation):
    def judge(self) -> Finding | None:
        """Return None if the point is a minimum in this direction."""
        doubt = self.doubt
        if dip := self._look_close():
            # It may be only the near end of a long valley, which the solver would creep along.
            far = self._look_far() if doubt.is_weak else None
            return far if far and far.point.value < dip.value else Finding(None, dip)
        if doubt.lead and self.is_lower(doubt.lead):
            return self._march(doubt.lead)
        # A floor that hardly rises so far ahead shows that the curvature was overrated.
        least = max(FAINT_CHANGE * CLOSE[0] * self._height(), MARGIN * self.tolerance)
        least = max(least, BOWL_RISE * self.site.noise)
        is_flat = abs(doubt.lead) >= CLOSE[0] and self.rise(doubt.lead) <= least
        if not (doubt.is_weak or is_flat):
            return None
        noise = self._coarse_noise()
        self.tolerance = max(self.tolerance, noise)
        finding = self._look_far()
        if finding and finding.reason is None:
            return finding
        if (lower := next(filter(self.is_lower, self._far_places()), None)) is not None:
            return self._march(lower)
        return finding or (self._require_bowl(noise) if noise else self._look_again())

    def _far_places(self) -> Iterator[float]:
        """Yield places where a fall that is too faint to count nearby would have become clear."""
        lowest = min(self.floors, key=self.rise)
        is_sloped = any(self.rise(t) > 0 for t in self.floors)
        if -self.rise(lowest) > self.rounding(lowest) / (OVERSTATED if is_sloped else 1.0):
            yield from self._strides(lowest, lambda near, far: far < MARGIN * near)
        pair = [t for t in (NEAR, -NEAR) if t in self.floors and self.is_level(t)]
        if self.doubt.is_unseen:
            for t in pair:
                yield from self._strides(t, lambda _, far: far <= self.rounding(0.0))
        if len(pair) == 2:
            yield from self._by_slopes(*pair)
        yield from self._quieter_places()

    def _quieter_places(self) -> Iterator[float]:
        """Huge terms that cancel make noise, which can hide a slope. So scale the held variable
        down, and then up, for as long as that lessens the noise.
        """
        site, value = self.site, abs(self.site.point.value)
        first = max([site.measured_noise, *self.noises.values()])
        if self.doubt.is_idle or not CANCELLED_NOISE * value < first < value:
            return
        for factor in (1 / LONG_STRIDE, LONG_STRIDE):
            scale, noise, last = factor, first, math.inf
            while CANCELLED_NOISE * value < noise < last / MARGIN:
                yield (t := self.scaled_by(scale))
                if not self.rise(t) < CLEAR_RISE * first:
                    break
                scale, noise, last = scale * factor, site.noise_near(self.floors[t].point), noise

    def _strides(self, t: float, goes_on: Callable[[float, float], bool]) -> Iterator[float]:
        """Lengthen a look for as long as the rises at its old and its new end call for that."""
        while abs(t) < FARTHEST and goes_on(self.rise(t), self.rise(LONG_STRIDE * t)):
            yield (t := LONG_STRIDE * t)

    def _look_again(self) -> Finding | None:
        """A tail that winds can pass for a faint bowl, where it turns back in the held variable."""
        site, doubt = self.site, self.doubt
        if site.has_exact_slopes or not self._has_run_off():
            return None
        lowest = min(self.floors, key=self.rise)
        if -self.rise(lowest) > max(FAINT_FALL * site.noise, self.tolerance / MARGIN):
            return Finding(None, self.floors[lowest].point)
        others = abs(self.course / site.scales) * ~doubt.held
        if doubt.is_idle or doubt.is_redundant or doubt.is_repeated or not others.any():
            return None
        again = doubt._replace(held=others == others.max(), dips=(), lead=0.0, is_repeated=True)
        return Profile(site, again).judge()

    def _coarse_noise(self) -> float:
        """Return the noise along the valley if it could hide a long slope there, and else zero.

        Across a valley the function is too steep for a step that shows all of its rounding.
        """
        site, least = self.site, self.site.coarse_noise
        if site.has_exact_slopes or not least < abs(site.point.value):
            return 0.0
        if self.doubt.is_idle:  # Noise can hide an effect, but an unused variable changes nothing.
            return site.noise if site.noise > least and self._line(self.course)(NEAR) else 0.0
        noise = DEVIATIONS * roughness(self._line(ROUGH_STRETCH * self.course), 0.0)
        if self.holds_runaway:
            self.tolerance = max(self.tolerance, noise)
        noise = max(noise, min(site.measured_noise, site.noise))  # That stretch may be one stair.
        return noise if noise > least else 0.0

    def _require_bowl(self, noise: float) -> Finding | None:
        """Under coarse noise level ground proves nothing, and floors come out too high.

        They are sought from the valley's side, where the noise is greater by the root of the value.
        """
        value, wall = abs(self.site.point.value), self._line(self.course * self.doubt.held)(NEAR)
        growth = math.sqrt(wall / value) if 0 < wall < math.inf else 1.0
        least = max(BOWL_RISE, growth)
        if all(self._rises_clearly(side, least, noise) for side in (-1, 1)):
            is_narrow = wall > NARROW * max(self.rise(-NEAR), self.rise(NEAR))
            if not (is_narrow and len(self.course) > 2):
                return None
        message = (
            f"Noise of {noise:.1e}, at a value of {self.site.point.value:.3g}, hides whether a "
            "valley goes on down."
        )
        return Finding(Reason.STALLED, self.site.point, message)

    def _rises_clearly(self, side: int, noises: float, noise: float) -> bool:
        """Where the rise has begun, look further too, where the noise may be greater."""
        if (rise := self.rise(side * NEAR)) > noises * noise:
            return True
        if not (rise > MARGIN * noise and self.rise(t := side * WIDE) > noises * noise):
            return False
        return self.rise(t) > MARGIN * self.site.noise_near(self.floors[t].point)

    def _height(self) -> float:
        """Return a scale of the values that neither an offset nor a high start inflates."""
        return min(self.site.fall, abs(self.site.point.value))

    def _look_close(self) -> Point | None:
        site = self.site
        for distance in CLOSE:
            for side in self.doubt.dips:
                trial = site.visit(site.point.x + side * distance * self.course)
                if trial.value < site.point.value - MARGIN * site.tolerance:
                    return trial
        return None

    def _look_far(self) -> Finding | None:
        """Look both ways, first away from the start. Go further only over level ground."""
        onward = -NEAR if self.start > 0 else NEAR
        if self.site.point.value == 0 < self.site.fall and self._is_exact_zero(onward):
            return None
        if self.is_lower(ahead := self.follow(0.0, onward)):
            return self._march(ahead)
        if self._ends_at_edge(ahead):
            return None
        back = self.follow(0.0, -onward, math.inf if self.is_level(ahead) else abs(ahead))
        if abs(back) < abs(ahead) and not (self.is_level(ahead) or self.is_level(back)):
            ahead = self.follow(0.0, onward, abs(back))  # The long stride may have been lucky.
        if lower := next(filter(self.is_lower, (back, ahead)), None):
            return self._march(lower)
        if not (self.is_level(ahead) or self.is_level(back)):
            return self._look_between(ahead, back)
        if self.doubt.is_redundant or self._is_level_to_start(ahead, back):
            return self._return_toward_start()
        return self._look_on(ahead, back) if self.is_level(ahead) else self._look_on(back, ahead)

    def _is_exact_zero(self, onward: float) -> bool:
        """Say whether a value of exactly zero is neither the end of a tail nor a way to less.

        A run lands on it only at a root or beyond a hinge, and straight looks can tell those.
        """
        straight, behind = self._line(self.course), self._behind(onward)
        is_least = straight(onward) >= 0 and straight(behind) >= 0
        return is_least and not self._has_tail(behind, 0.0, straight)

    def _line(self, way: Vector) -> Line:
        """Return the rise along a straight line. A value costs far less than a floor."""
        point, visit = self.site.point, self.site.visit
        return cache(lambda t: visit(point.x + t * way).value - point.value)

    def _look_between(self, first: float, second: float) -> Finding | None:
        """Noise may have hidden the slope, and then a parabola through the three points dips."""
        chords = self.rise(first) / first, self.rise(second) / second
        curvature = (chords[0] - chords[1]) / (first - second)
        if not 0 < curvature < math.inf:
            return None
        vertex = 0.5 * (first - chords[0] / curvature)
        # Exact slopes miss a dip only where a stiff direction hides it, and then it is slight.
        most = DEEPEST_DIP * abs(self.site.point.value) if self.site.has_exact_slopes else math.inf
        if not MARGIN * self.tolerance < curvature * vertex**2 < most:
            return None
        lower = next(filter(self.is_lower, (vertex, vertex / RETREAT)), None)
        return None if lower is None else Finding(None, self.floors[lower].point)

    def _ends_at_edge(self, t: float) -> bool:
        """Say whether level ground runs straight from t through the point to a hinge's edge."""
        site, least = self.site, MARGIN * self.tolerance
        if not (t and abs(self.rise(t)) <= least):
            return False
        straight = self._line((self.floors[t].point.x - site.point.x) / t)
        behind = self._behind(t)
        clear = max(LOPSIDED * site.fall, CLEAR_RISE * least)
        if not (abs(straight(t / 2)) <= least and clear < straight(behind)):
            return False
        return straight(behind) < math.inf and not self._has_tail(behind, t, straight)

    def _by_slopes(self, *pair: float) -> list[float]:
        """Slopes show a fall that the values cannot. If it is regular, say where they could."""
        site, way = self.site, self.course * self.doubt.held
        gradients = [self.floors[t].point.gradient for t in pair]
        if pair[0] == pair[1] or any(one is None for one in gradients):
            return []
        first, second = (site.space.dot(one, way) for one in gradients)
        gains = CLEAR_RISE * self.tolerance, MARGIN * LARGE_GAIN * abs(site.point.value)
        curvature = (first - second) / (pair[0] - pair[1])
        if abs(first - second) < STRAIGHT * abs(first):
            places = [-gain / first for gain in gains]
        elif curvature < 0 and abs(first + second) < STRAIGHT * abs(first):  # A ridge.
            places = [math.sqrt(-2 * gain / curvature) for gain in gains]
        else:
            return []
        return [t for t in places if max(map(abs, pair)) < abs(t) < FARTHEST]

    def _is_level_to_start(self, ahead: float, back: float) -> bool:
        """Then nothing has led the run along this valley, and it need not be followed further."""
        if self.doubt.is_idle:
            return False
        places = (ahead, back) if self.has_passed_start else (ahead, back, self._behind(ahead))
        return all(abs(self.rise(t)) <= MARGIN * self.tolerance for t in places)

    def _return_toward_start(self) -> Finding | None:
        """Go back along level ground that the run has drifted along. Its minima may turn to
        saddles there, as where two terms have merged and their amplitudes cancel.
        """
        if not self.holds_runaway:
            return None
        floor, most = self.floors.get(self.start), FAINT_CHANGE * self._height()
        if floor is None or not self.rise(self.start) < min(MARGIN * self.tolerance, most):
            return None
        # The product of the distances falls with each return, so that returns come to an end.
        ratios = (1 + self._travels(self.site.point)) / (1 + self._travels(floor.point))
        is_nearer = self.site.space.total(self.site.space.xp.log(ratios)) > math.log(NEARER)
        return Finding(None, floor.point, restart=True) if is_nearer else None

    def _look_on(self, ahead: float, back: float) -> Finding | None:
        """Go on over level ground. A bowl would rise within as far as the run has come."""
        side, longest = math.copysign(1.0, ahead), self.site.space.largest(self.course)
        goal = max(FAR, abs(self.start))
        while True:
            if self.is_lower(ahead := self.follow(ahead, side * goal)):
                return self._march(ahead)
            if not (self.is_level(ahead) or self._is_lopsided(ahead)):
                return None
            if not (self.doubt.is_idle and goal * longest < 1):
                return self._look_behind(side, back)
            goal = min(goal * LONG_STRIDE, 2 / longest)  # An idle variable goes at least to 1.

    def _is_lopsided(self, t: float) -> bool:
        """Say whether the rise at t is too slight to be the other side of a bowl."""
        rise = self.rise(t) / LOPSIDED
        return rise < LOPSIDED * self.site.fall and rise < self.rise(self._behind(t))

    def _look_behind(self, side: float, back: float) -> Finding | None:
        """The way onward is level. How the ground rises behind tells a plateau from a minimum."""
        behind, faint = self._behind(side), MARGIN * self.tolerance
        if self.is_level(back) and self.is_lower(back := self.follow(back, behind)):
            return self._march(back)
        if self.has_passed_start or (
            self.is_level(back) and not (self.is_lost or self.doubt.is_idle)
        ):
            return None
        if self.is_lost:
            return self._plateau(0.0) if side * self.start < 0 and self._has_run_off() else None
        if abs(behind) < FAR and faint < self.rise(behind) < CLEAR_RISE * faint:
            is_sure = self.doubt.is_idle and self.floors[behind].is_settled
            if is_sure and self.matters(self.rise(behind), behind):
                return self._plateau(0.0)
            behind = -side * FAR
        if self.is_lower(behind):
            return self._march(behind)
        return self._plateau(0.0) if self._has_tail(behind, 0.0) else None

    def _has_run_off(self) -> bool:
        """A valley that turns back may be a ring of minima, but a run does not leave by one."""
        return self.site.space.largest(self._travels(self.site.point)) > RUN_OFF

    def _travels(self, point: Point) -> Vector:
        return abs(point.x - self.site.start) / self.site.lengths

    def _march(self, t: float) -> Finding:
        """Go on while the profile falls. If it fades and never turns up, that is a plateau."""
        offset, growth, last = min(abs(t) / NEAR, 1.0), 1.0, 0.0
        while abs(t) < FARTHEST and growth >= LEAST_GROWTH:
            ahead = t + math.copysign(growth * (offset + abs(t)), t)
            gain = self.rise(t) - self.rise(ahead)
            if not self.matters(abs(gain), ahead):
                is_far = abs(t) > FAR and growth > LEAST_GROWTH and self.rise(ahead) < math.inf
                is_faint = abs(t) > LONG_TAIL and -self.rise(t) < FAINT_CHANGE * self._height()
                beyond = self._by_slopes(last, t) if is_far else []
                if further := next(filter(self.is_lower, beyond), None):
                    last, t = t, further
                    continue
                if is_far and (is_faint or self._has_tail(self._behind(t), t)):
                    return self._plateau(t)
                if abs(t) > FAR or gain < 0:
                    break
            elif gain < self.rise(t):  # So long a stride may have lost the valley.
                del self.floors[ahead]
                growth /= RETREAT
                continue
            elif gain < 0:
                break
            last, t, growth = t, ahead, min(2 * growth, MOST_GROWTH)
        return Finding(
            None, self.floors[t].point, restart=abs(t) > FAR, passed=self.floors[last].point
        )

    def _behind(self, t: float) -> float:
        """Return a place on the other side from t: the start if that lies there."""
        is_there = self.start * t < 0 and abs(self.start) > NEAR
        return self.start if is_there else math.copysign(NEAR, -t)

    def _has_tail(self, high: float, low: float, line: Line | None = None) -> bool:
        """Say whether the ground rises clearly from `low` to `high`, but from no hinge's edge.

        A tail spreads a slight rise over a wide stretch, and a search soon meets one. It runs
        along the floors, or else along the rises that `line` gives.
        """
        tolerance, base = max(MARGIN * self.tolerance, self.rounding(low)), self.rise(low)
        rise_at, is_zero = line or self.rise, self.floors[low].point.value == 0
        height = min(rise_at(high) - base, self.site.fall - base)
        if not height > CLEAR_RISE * tolerance:
            return False
        slight = tolerance * (height / tolerance) ** (1 / 3)
        # The strides may have met the tail already, where a bisection would lose the valley.
        if not line and self.site.point.value and self._has_run_off():
            met = (t for t, one in self.floors.items() if one.is_settled and t * high > 0)
            if any(tolerance < self.rise(t) - base <= slight for t in met):
                return True
        risen, level, first_rise = CLOSEST_EDGE, 1.0, height  # Shares of the way from `high`.
        for _ in range(MOST_BISECTIONS):
            if level <= (1 + EDGE_WIDTH) * risen:
                break
            middle = between(risen, level)
            rise = rise_at(t := high + middle * (low - high)) - base
            if tolerance < rise <= slight and (line or self.floors[t].is_settled):
                return True
            if 2 * height < rise < math.inf:  # Widths count from where the rise is still whole.
                high, low, risen, level = t, high + level * (low - high), CLOSEST_EDGE, 1.0
                first_rise = height
            elif rise <= tolerance:
                level = middle
            else:
                risen, first_rise = middle, rise
        if is_zero and is_rounded_tail(self.site, -high * self.course):
            return True
        is_jump = EDGE_RISE * height < first_rise < math.inf
        return is_jump and not self.doubt.is_idle and self._has_run_off()

    def _plateau(self, t: float) -> Finding:
        if self.doubt.is_idle:
            what = f"{int(self.doubt.held.sum())} of the variables have no effect"
        else:
            what = "the value does not rise however far some variables go"
        message = f"The run ended on a plateau, where {what}."
        return Finding(Reason.PLATEAU, self.floors[t].point, message)
