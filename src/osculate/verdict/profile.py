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

from osculate.problems.problem import Point
from osculate.problems.reasons import Reason
from osculate.verdict.continuation import (
    CLEAR_RISE,
    FAINT_CHANGE,
    FARTHEST,
    LONG_STRIDE,
    SAME_NOISE,
    SHORTEST_STRIDE,
    Continuation,
)
from osculate.verdict.faint_slopes import by_slopes, far_places
from osculate.verdict.noisy_bowls import BOWL_RISE, coarse_noise, require_bowl
from osculate.verdict.site import MARGIN, NEAR, RUN_OFF, Finding
from osculate.verdict.tails import has_tail

# Distances are in spans.
CLOSE = (3e-2, 1e-3)  # Where the way down from a saddle or a shelf is looked for.
FAR = 1.5  # Far enough to double any variable that leads.
LONG_TAIL = 6.0  # A faint gain that is spread over more is no approach to a hinge.
LEAST_GROWTH, MOST_GROWTH = 0.1, 2.0  # A march's stride, relative to the distance so far.
RETREAT = 4.0  # The cut in a stride that has overshot.

NEARER = 30.0  # A level floor is a better answer if it is this many times nearer to the start.
TAIL_REACHES = (1.0, 4.0, 16.0)  # Of the way back. Most of a direction may be a redundancy.
FAINT_FALL = 10.0  # In noises. Beside a true minimum, no floor is lower by so much.
DEEPEST_DIP = 10.0  # Of the value. A parabola that dips further shows only a lopsided bowl.
LOPSIDED = 1e-3  # A bowl rises onward by at least this share of its rise behind.
JUMP_SHARE = 0.8  # Of a rise. If this much is left nearer in, it is a jump.

JUMPS = "The value jumps on both sides, as it does where rounding has taken all its digits."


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
        least = max(FAINT_CHANGE * CLOSE[0] * self.site.height, MARGIN * self.tolerance)
        least = max(least, BOWL_RISE * self.site.noise)
        is_flat = abs(doubt.lead) >= CLOSE[0] and self.rise(doubt.lead) <= least
        if not (doubt.is_weak or is_flat):
            return None
        self.allow_noise(noise := coarse_noise(self))
        finding = self._look_far()
        if finding and finding.reason is None:
            return finding
        if (lower := next(filter(self.is_lower, far_places(self)), None)) is not None:
            return self._march(lower)
        return finding or (require_bowl(self, noise) if noise else self._look_again())

    def _look_again(self) -> Finding | None:
        """A tail that winds can pass for a faint bowl, where it turns back in the held variable."""
        site, doubt = self.site, self.doubt
        if site.has_exact_slopes or not self.site.has_run_off:
            return None
        lowest = min(self.floors, key=self.rise)
        if -self.rise(lowest) > max(FAINT_FALL * site.noise, self.tolerance / MARGIN):
            return Finding(None, self.floors[lowest].point)
        others = abs(self.course / site.scales) * ~doubt.held
        if doubt.is_idle or doubt.is_redundant or doubt.is_repeated or not others.any():
            return None
        again = doubt._replace(held=others == others.max(), dips=(), lead=0.0, is_repeated=True)
        return Profile(site, again).judge()

    def _look_close(self) -> Point | None:
        site, sides = self.site, list(self.doubt.dips)
        for distance in CLOSE:
            for side in sides.copy():
                trial = site.visit(site.point.x + side * distance * self.course)
                if trial.value < site.point.value - MARGIN * site.tolerance:
                    return trial
                if abs(trial.value - site.point.value) <= site.noise:
                    sides.remove(side)  # No rise would cancel a nearer dip so exactly.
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
        if self._function_ends(ahead) and abs(back) >= NEAR and self.is_level(back):
            return self._judge_open_end(math.copysign(1.0, ahead), back, back)
        if not (self.is_level(ahead) or self.is_level(back)):
            if self._is_between_jumps(ahead, back):
                return Finding(Reason.STALLED, self.site.point, JUMPS)
            return self._look_between(ahead, back)
        is_lopsided = self.doubt.is_redundant and not (self.is_level(ahead) and self.is_level(back))
        if is_lopsided and ahead * back and (dip := self._look_between(ahead, back)):
            return dip  # A true redundancy is level both ways.
        if self.doubt.is_redundant or self._is_level_to_start(ahead, back):
            return self._look_straight(ahead, ahead) or self._return_toward_start()
        return self._look_on(ahead, back) if self.is_level(ahead) else self._look_on(back, ahead)

    def _is_exact_zero(self, onward: float) -> bool:
        """Say whether a value of exactly zero is neither the end of a tail nor a way to less.

        A run lands on it only at a root or beyond a hinge, and straight looks can tell those.
        """
        straight, behind = self.line(self.course), self.behind(onward)
        is_least = straight(onward) >= 0 and straight(behind) >= 0
        return is_least and not has_tail(self, behind, 0.0, straight)

    def _is_between_jumps(self, *sides: float) -> bool:
        """Say whether a run that came far has walls on both sides, of which one is a jump.

        That shows within the shortest stride, or for idle variables within any.
        """
        site, is_idle = self.site, self.doubt.is_idle
        if not all(FAINT_CHANGE * site.fall < self.rise(t) < math.inf for t in sides):
            return False
        is_near = is_idle or all(abs(t) <= SHORTEST_STRIDE for t in sides)
        if not (
            is_near and site.space.largest(site.travels(site.point) * self.doubt.held) > RUN_OFF
        ):
            return False
        # Nearer in, the rise of a bowl, a kink or a cusp is clearly less.
        cut = RETREAT**2 if is_idle else RETREAT
        return any(self.rise(t / cut) > JUMP_SHARE * self.rise(t) for t in sides)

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
        straight = self.line((self.floors[t].point.x - site.point.x) / t)
        behind = self.behind(t)
        clear = max(LOPSIDED * site.fall, CLEAR_RISE * least)
        if not (clear < straight(behind) < math.inf and abs(straight(t / 2)) <= least):
            return False
        return not has_tail(self, behind, t, straight)

    def _is_level_to_start(self, ahead: float, back: float) -> bool:
        """Then nothing has led the run along this valley, and it need not be followed further."""
        if self.doubt.is_idle:
            return False
        places = (ahead, back) if self.has_passed_start else (ahead, back, self.behind(ahead))
        return all(abs(self.rise(t)) <= MARGIN * self.tolerance for t in places)

    def _return_toward_start(self) -> Finding | None:
        """Go back along level ground that the run has drifted along. Its minima may turn to
        saddles there, as where two terms have merged and their amplitudes cancel.
        """
        if not self.holds_runaway:
            return None
        floor, most = self.floors.get(self.start), FAINT_CHANGE * self.site.height
        if floor is None or not self.rise(self.start) < min(MARGIN * self.tolerance, most):
            return None
        # The product of the distances falls with each return, so that returns come to an end.
        ratios = (1 + self.site.travels(self.site.point)) / (1 + self.site.travels(floor.point))
        is_nearer = self.site.space.total(self.site.space.xp.log(ratios)) > math.log(NEARER)
        return Finding(None, floor.point, restart=True) if is_nearer else None

    def _look_straight(self, t: float, side: float) -> Finding | None:
        """A redundancy lets each floor make up for the held variable, and so hides a tail behind
        level ground. A straight line through the floor at t cannot. `side` is the way onward.
        """
        if self.doubt.is_redundant or not (t and self.site.has_run_off):
            return None
        x, box = self.site.point.x, self.site.box
        way = self.floors[t].point.x - x
        if box is not None and box.room(x, way) < math.inf:
            return None
        straight = self.line(way / t)
        for behind in (reach * self.behind(side) for reach in TAIL_REACHES):
            if LOPSIDED * self.site.fall < straight(behind):
                onward, least = straight(-behind), min(straight(behind), self.site.fall)
                is_open = onward < LOPSIDED**2 * least or not math.isfinite(onward)
                is_tail = is_open and has_tail(self, behind, t, straight)
                return self._plateau(0.0) if is_tail else None
        return None

    def _look_on(self, ahead: float, back: float) -> Finding | None:
        """Go on over level ground. A bowl would rise within as far as the run has come."""
        side, longest = math.copysign(1.0, ahead), self.site.space.largest(self.course)
        goal, near = max(FAR, abs(self.start)), ahead
        while True:
            if self.is_lower(ahead := self.follow(ahead, side * goal)):
                return self._march(ahead)
            is_open = self.is_level(ahead) or self._function_ends(ahead) or self._is_lopsided(ahead)
            if not (is_open or self._breaks_down(side)):
                return None
            if not (self.doubt.is_idle and goal * longest < 1):
                return self._judge_open_end(side, back, near)
            goal = min(goal * LONG_STRIDE, 2 / longest)  # An idle variable goes at least to 1.

    def _function_ends(self, t: float) -> bool:
        """Say whether the function, and no bound, ends at t, beyond a run that came far."""
        has_ended = self.rise(t) == math.inf and not self.floors[t].is_settled
        return has_ended and t * self.start < 0 and self.site.has_run_off

    def _breaks_down(self, side: float) -> bool:
        """Say whether the noise grows so fast onward that a rise far out may be lost digits."""
        if side * NEAR not in self.floors or side * self.start >= 0 or not self.site.has_run_off:
            return False
        return self.noise_at(side * NEAR) > SAME_NOISE * self.site.tolerance

    def _is_lopsided(self, t: float) -> bool:
        """Say whether the rise at t is too slight to be the other side of a bowl."""
        rise = self.rise(t) / LOPSIDED
        return rise < LOPSIDED * self.site.fall and rise < self.rise(self.behind(t))

    def _judge_open_end(self, side: float, back: float, level_place: float) -> Finding | None:
        """Nothing rises onward. How the ground rises behind tells a plateau from a minimum."""
        if finding := self._look_behind(side, back):
            return finding
        behind = self.behind(side)
        is_settled = behind in self.floors and self.floors[behind].is_settled
        has_edge = is_settled and self.rise(behind) > LOPSIDED * self.site.fall
        # Beside an idle variable, that edge may be only where the others cease to make up for it.
        is_sure = has_edge and not self.doubt.is_idle
        return None if is_sure else self._look_straight(level_place, side)

    def _look_behind(self, side: float, back: float) -> Finding | None:
        """Look for a tail along the floors."""
        behind, faint = self.behind(side), MARGIN * self.tolerance
        if self.is_level(back) and self.is_lower(back := self.follow(back, behind)):
            return self._march(back)
        if self.has_passed_start or (
            self.is_level(back) and not (self.is_lost or self.doubt.is_idle)
        ):
            return None
        if self.is_lost:
            is_away = side * self.start < 0 and self.site.has_run_off
            return self._plateau(0.0) if is_away and self._has_followed_valley() else None
        if abs(behind) < FAR and faint < self.rise(behind) < CLEAR_RISE * faint:
            is_sure = self.doubt.is_idle and self.floors[behind].is_settled
            if is_sure and self.matters(self.rise(behind), behind):
                return self._plateau(0.0)
            behind = -side * FAR
        if self.is_lower(behind):
            return self._march(behind)
        return self._plateau(0.0) if has_tail(self, behind, 0.0) else None

    def _has_followed_valley(self) -> bool:
        """If no stride met level ground, the wrong variables may have been held."""
        return any(t and self.rise(t) <= MARGIN * self.tolerance for t in self.floors)

    def _march(self, t: float) -> Finding:
        """Go on while the profile falls. If it fades and never turns up, that is a plateau."""
        offset, growth, last = min(abs(t) / NEAR, 1.0), 1.0, 0.0
        while abs(t) < FARTHEST and growth >= LEAST_GROWTH:
            ahead = t + math.copysign(growth * (offset + abs(t)), t)
            gain = self.rise(t) - self.rise(ahead)
            if not self.matters(abs(gain), ahead):
                is_far = abs(t) > FAR and growth > LEAST_GROWTH and self.rise(ahead) < math.inf
                is_faint = abs(t) > LONG_TAIL and -self.rise(t) < FAINT_CHANGE * self.site.height
                beyond = by_slopes(self, last, t) if is_far else []
                if further := next(filter(self.is_lower, beyond), None):
                    last, t = t, further
                    continue
                if is_far and (is_faint or has_tail(self, self.behind(t), t)):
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

    def _plateau(self, t: float) -> Finding:
        if self.doubt.is_idle:
            what = f"{int(self.doubt.held.sum())} of the variables have no effect"
        else:
            what = "the value does not rise however far some variables go"
        message = f"The run ended on a plateau, where {what}."
        return Finding(Reason.PLATEAU, self.floors[t].point, message)
