"""A point of `minimize`, whose curvature is known from the last steps or else from probes."""

import math
from collections.abc import Iterator

from osculate.arrays.space import Vector
from osculate.linalg.krylov import Operator
from osculate.problems.diagnosis import noise_near, update_noise
from osculate.problems.problem import VANISHED, Point, has_vanished
from osculate.problems.reasons import Reason
from osculate.steps.line_search import FARTHEST, search
from osculate.steps.model import Model
from osculate.verdict.probes import (
    MOST_PROBES,
    NewtonStep,
    Probes,
    cancellation,
    contradicts_slopes,
)
from osculate.verdict.profile import NEAR, Profile
from osculate.verdict.site import WEAK, Doubt, Finding, Floor, Site
from osculate.verdict.stalls import Stall
from osculate.verdict.stopping import VALUE_TOLERANCE, Stopping
from osculate.verdict.trail import Trail
from osculate.verdict.valleys import find_floor

# A slope whose leverage is under this many negligible decreases, times √n up to a limit, can hide
# nothing that matters. Nor can one that a solve has cut to this share.
HARMLESS, MOST_DILUTION, SOLVED = 1e4, 30.0, 1e-6
CLEAR_GAIN = 1e3  # In tolerances. With so much in sight, a solve need only cut the slope to...
ROUGHLY_SOLVED = 1e-2  # ...this share. A solve that leaves more is blocked.
MOSTLY = 0.5  # Nothing can hide behind a step that explains this share of a vanishing value.
FEWEST_RANDOM_PROBES, MOST_RANDOM_PROBES, CALLS_PER_PROBE = 3, 6, 8
SLOPE_LEFT = 0.1  # Where curvature fades, as at x³, Newton's step leaves more of the slope.
CONTRACTED = 0.1  # The share of a promised decrease that may be left after the step.
# Probes lose curvature that is below the precision to this power, beside that of single variables.
PROBE_POWER, ROUGH_PROBE_POWER = 0.6, 0.25
CRAWL = 0.1  # A step that gains less of its promise has met a bend in the valley.
DRIFT_MARKS, DRIFT_REACH, DRIFT_GAIN = 3, 0.1, 1e-3
NEAR_ZERO = 0.03  # The share of a vanishing value that does not matter.
MOST_SINGLED_OUT = 3  # Idle variables that are profiled one at a time.
# Differences place a floor to about this power of the precision, and exact slopes to these roundings.
FLOOR_POWER, FLOOR_ROUNDINGS = 0.55, 100.0
LOWER_IN_PASSING = 100.0  # In tolerances: how much lower a point must be to be worth a second call.
WOLFE_C2 = 0.5


class ProbedSite(Site):
    def __init__(
        self,
        model: Model,
        stopping: Stopping,
        trail: Trail,
        point: Point,
        free: Vector | None,
    ) -> None:
        self.model, self.stopping, self.trail, self.free = model, stopping, trail, free
        self.problem = problem = model.problem
        self.space, self.box, self.point, self.start = (
            problem.space,
            problem.box,
            point,
            trail.start.x,
        )
        self.spans, self.fall = problem.spans(point.x), stopping.first - point.value
        self.has_exact_slopes = problem.exact_gradient
        self.probes = Probes(problem, point, free, model.learn)
        self.is_explored = False  # Whether the last steps have measured every direction.
        self.shelf: Vector = None  # A direction in which Newton's step does not contract.
        self.bend: Vector = None  # One in which it gains little of its promise.
        self.decrease = 0.0
        self.effects: Vector = None  # The curvature of each variable alone, over its span.

    @property
    def noise(self) -> float:  # type: ignore[override]
        problem, value = self.problem, self.point.value
        rounding = cancellation(problem, value, self.probes.stiffness)
        return max(problem.noise(value), rounding, self._blur(2 * problem.precision))

    @property
    def tolerance(self) -> float:  # type: ignore[override]
        value, precision = self.point.value, self.problem.precision
        least = max(self.noise, self.stopping.negligible(value))
        if not has_vanished(value, self.stopping.first):
            return least
        blur = FLOOR_ROUNDINGS * precision if self.has_exact_slopes else precision**FLOOR_POWER
        explained = self.stopping.is_vanishing(value, self.decrease)
        return max(least, self._blur(blur), NEAR_ZERO * abs(value) * explained)

    def _blur(self, error: float) -> float:
        """Return the rise that a relative error in x causes. It matters at a minimum of zero."""
        return min(max(self.probes.stiffness, self.fall) * error * error, VANISHED * self.fall)

    def test_newton_step(self) -> Finding | None:
        if self._is_proved_by_trail():
            return None
        probes, failures = self.probes, self.problem.failures
        newton = self._solve(self.model.precondition)
        if not self._is_negligible(newton) and (lower := self.descend(newton.step)):
            if self.point.value - lower.value < CRAWL * newton.decrease:
                self.bend = newton.step
            return Finding(None, lower, is_obstructed=self.bend is not None)
        if self._is_blocked(newton) or not self._is_negligible(newton):
            plain = self._solve(probes.by_metric)
            step = plain.step if probes.is_curved else probes.downward
            if not self._is_negligible(plain) or self._is_blocked(plain):
                if lower := self.descend(step, self.tolerance):
                    return Finding(None, lower, restart=True)
            newton = min(newton, plain, key=lambda one: one.leverage)
        self.decrease = newton.decrease
        if self.model.negative_curvature(self.point, self.free) is None:
            probes.explore(self.model.precondition, int(min(self._allowance(), MOST_RANDOM_PROBES)))
        if probes.effects is not None:
            self.effects = probes.effects * (self.spans / probes.sizes) ** 2
        if self.problem.shorten_lengths(probes, self.stopping.first):
            return Finding(None, self.point, restart=True)
        is_sound = not (probes.is_suspect or probes.is_undefined or self._is_blocked(newton))
        is_sound &= cancellation(self.problem, self.point.value, probes.stiffness) < 1e-2 * max(
            abs(self.point.value), self.fall
        )
        if is_sound and self._is_negligible(newton):
            return self._take_last(newton.step)
        is_blocked = self._is_blocked(newton)
        found = Stall(self, newton, is_blocked, self.problem.failures > failures).explain()
        if found is None:
            self.shelf = newton.step if self.space.largest(newton.step) > 0 else None
        return found and found._replace(
            is_obstructed=found.reason in (Reason.STALLED, Reason.NOT_FINITE)
        )

    def _is_proved_by_trail(self) -> bool:
        """Take the last step by the curvature that the run has met, and see that it contracts."""
        old, stopping = self.point, self.stopping
        secants = self.trail.secants(old, self.free, self.spans)
        if secants is None or not stopping.is_settled(old, secants.step, secants.decrease):
            return False
        self.decrease, self.effects = secants.decrease, secants.effects
        if secants.softness <= WEAK * self.tolerance:
            return False
        if self.model.negative_curvature(old, self.free) is not None:
            return False
        if self.has_exact_slopes and contradicts_slopes(
            self.problem, self.trail.points[-1], old, self.space.total(self.effects)
        ):
            return False
        self.is_explored = self._take_last(secants.step) is None and self.shelf is None
        if self.is_explored and not stopping.is_pinned(old, secants.step):
            left = self.point.gradient @ secants.root
            self.is_explored = 0.5 * left @ left <= CONTRACTED * secants.decrease
        if not self.is_explored:
            self.point, self.shelf = old, None
        return self.is_explored

    def _solve(self, precondition: Operator) -> NewtonStep:
        probes, stopping, value = self.probes, self.stopping, self.point.value
        whole, harmless = probes.leverage(probes.gradient), self._harmless()
        clear, vanished = CLEAR_GAIN * self.tolerance, has_vanished(value, stopping.first)

        def is_enough(found: NewtonStep) -> bool:
            if vanished and found.decrease > MOSTLY * abs(value):
                return True
            if found.decrease > clear and found.leverage < ROUGHLY_SOLVED * whole:
                return True
            return found.leverage <= max(harmless, self.problem.precision * probes.stiffness)

        return probes.newton_step(precondition, is_enough, MOST_PROBES)

    def _harmless(self) -> float:
        probes = self.probes
        dilution = min(math.sqrt(probes.count), MOST_DILUTION)  # A move gains 1/√n of the leverage.
        small = HARMLESS * dilution * self.stopping.negligible(self.point.value)
        solved = 0.0 if has_vanished(self.point.value, self.stopping.first) else SOLVED
        return max(small, self.noise, solved * probes.leverage(probes.gradient))

    def _is_negligible(self, newton: NewtonStep) -> bool:
        stopping, point = self.stopping, self.point
        settled = stopping.is_settled(point, newton.step, newton.decrease)
        return settled or stopping.is_pinned(point, newton.step)

    def _is_blocked(self, newton: NewtonStep) -> bool:
        """Say whether a solve left a slope that matters, and that noise cannot explain."""
        probes = self.probes
        if self.stopping.is_vanishing(self.point.value, newton.decrease):
            return False
        # Even against the stiffest curvature, a larger leverage would gain more than the noise.
        hidden = 10 * math.sqrt(self.noise * probes.stiffness)
        whole = probes.leverage(probes.gradient)
        return newton.leverage > max(100 * self._harmless(), ROUGHLY_SOLVED * whole, hidden)

    def descend(self, step: Vector | None, least: float = 0.0) -> Point | None:
        """Search along a step, for a gain of more than the noise and than `least`."""
        problem, point = self.problem, self.point
        if step is None:
            return None
        reach = self.space.largest(step / self.spans)
        if reach > FARTHEST and not self.has_exact_slopes:  # Noise can fake such a flat curve.
            step = step * (FARTHEST / reach)
        if not -math.inf < (slope := self.space.dot(step, self.probes.gradient)) < 0:
            return None
        lower = search(problem, point, step, slope, WOLFE_C2)[0]
        least = max(least, problem.noise(point.value))
        return lower if lower and lower.value < point.value - least else None

    def _take_last(self, step: Vector) -> Finding | None:
        """Take the last Newton step, which often doubles the digits. Go on if it gains much more."""
        old, tolerance, dot = self.point, self.tolerance, self.space.dot
        if self.stopping.is_pinned(old, step):
            return None
        new = self.visit(old.x + step)
        if not (new.value <= old.value + self.noise and self.is_usable(new)):
            return None
        if new.value < old.value - LOWER_IN_PASSING * tolerance:
            return Finding(None, new)
        self.point = new
        if dot(new.gradient, step) < SLOPE_LEFT * dot(old.gradient, step) < 0:
            self.shelf = step
        return None

    def is_usable(self, point: Point) -> bool:
        return point.gradient is not None and self.space.largest(point.gradient) < math.inf

    def doubts(self) -> Iterator[Doubt]:
        probes, weak = self.probes, WEAK * self.tolerance * VALUE_TOLERANCE / self.stopping.share
        if not probes.count:
            return
        if self.bend is not None:
            lead = min(self.space.largest(self.bend / self.spans), NEAR)
            yield self._along(self.bend, is_weak=False, lead=lead)
            return
        if self.shelf is not None and not self.stopping.is_large:
            yield self._along(self.shelf, is_weak=False, dips=(1,))
        downward = None
        if not self.is_explored:
            downward = self.model.negative_curvature(self.point, self.free)
            downward = probes.downward if downward is None else downward
            if downward is not None:
                yield self._along(downward, is_weak=False, dips=(1, -1))
            yield from self._idle_variables(weak)
        if (valley := self._flattest(weak)) is not None:
            probes.measure_stiffness()
            yield self._along(valley)
        elif downward is not None:
            yield self._along(downward)

    def _flattest(self, weak: float) -> Vector | None:
        """Return a direction whose curvature is weak, or is lost beside that of its variables.

        The run's own moves come first: they follow a narrow valley better than any probe.
        """
        probes, space, effects = self.probes, self.space, self.effects
        lost = self.problem.precision ** (
            PROBE_POWER if self.has_exact_slopes else ROUGH_PROBE_POWER
        )
        most = weak if effects is None else max(weak, lost * space.total(effects))
        # Each move is as far as raises the value by its rise, if the function is quadratic.
        moves = [
            (chord, max(gain, self.tolerance))
            for chord, gain in self.trail.chords(self.point, most)
        ]
        if self.trail.is_short:  # Among many variables some are always slow. Few of those grow.
            moves = [(chord, gain) for chord, gain in moves if self._growth(chord) > DRIFT_REACH]
        found = self._flattest_of(moves, weak, lost)
        if found is None and probes.flattest is not None:
            whole = probes.flattest / space.largest(probes.flattest / probes.sizes)
            found = self._flattest_of([(whole, 0.5 * probes.softness)], weak, lost)
        return found

    def _growth(self, chord: Vector) -> float:
        """Return the most that a move to this point took any variable away from zero, in spans."""
        return float(((abs(self.point.x) - abs(self.point.x - chord)) / self.spans).max())

    def _flattest_of(self, moves: list[tuple[Vector, float]], weak: float, lost: float) -> Vector:
        flattest, least = None, 1.0
        for move, rise in moves:
            shares = (move if self.free is None else move * self.free) / self.spans
            limit = weak * min(self.space.largest(shares), 1.0) ** 2
            if self.effects is not None:
                limit = max(limit, lost * self.space.dot(self.effects, shares.clip(-1, 1) ** 2))
            if 2 * rise < least * limit:
                flattest, least = shares * self.spans, 2 * rise / limit
        return flattest

    def follow_drift(self) -> Finding | None:
        """Profile the run's last stretch, if it went far outward for little."""
        if len(self.trail.milestones) < DRIFT_MARKS or self.effects_unknown():
            return None
        old = self.trail.milestones[-DRIFT_MARKS]
        chord = self.point.x - old.x if self.free is None else (self.point.x - old.x) * self.free
        if not (
            self.space.largest(chord / self.spans) > DRIFT_REACH
            and old.value - self.point.value < DRIFT_GAIN * self.fall
        ):
            return None
        self.probes.measure_stiffness()
        return Profile(self, self._along(chord, is_weak=False, lead=NEAR)).judge()

    def effects_unknown(self):
        return self.trail.is_short

    def _along(self, direction: Vector, **kind: bool) -> Doubt:
        """A profile sets the variable that moves most."""
        shares = abs(direction / self.spans)
        return Doubt(direction, shares == shares.max(), **kind)

    def _idle_variables(self, weak: float) -> Iterator[Doubt]:
        """Yield the variables that have no effect: all together, then the idlest alone."""
        xp = self.space.xp
        if self.effects is None or self.trail.is_short:  # Among very many, a few may well be idle.
            return
        effects = self.effects * (1 - 1.0 * self.problem.faint_variables(self.point.x))
        idle = effects <= weak if self.free is None else (effects <= weak) & self.free
        if not (count := int(idle.sum())):
            return
        travel = self.point.x - self.start
        direction = xp.where(travel == 0, self.spans * self.space.random(len(idle), 6), travel)
        ranks = xp.where(idle & (travel != 0), effects, math.inf).argsort().argsort()
        singles = (idle & (ranks == rank) for rank in range(min(count, MOST_SINGLED_OUT)))
        for held in (idle, *singles) if count > 1 else (idle,):
            if held.any():
                yield Doubt(direction * held, held, is_idle=True)

    def visit(self, x: Vector) -> Point:
        ceiling = self.point.value + 2 * self.noise
        return self.problem.evaluate(self.problem.inside(x), ceiling)

    def floor(self, x: Vector, held: Vector) -> Floor:
        movable = ~held if self.free is None else ~held & self.free
        normal = (x - self.point.x) * held / self.spans**2
        return find_floor(
            self.model, x, movable, normal, self.point.value, self.tolerance, self._allowance()
        )

    def _allowance(self) -> float:
        """Return the calls that one look may take. On a large problem they follow the run's."""
        if not self.trail.is_short:
            return math.inf
        return max(self.problem.evaluations // CALLS_PER_PROBE, FEWEST_RANDOM_PROBES)

    def noise_near(self, point: Point) -> float:
        return noise_near(self.problem, point)

    def measure_noise(self, point: Point) -> None:
        largest = max(abs(self.stopping.first), abs(point.value))
        if point.value == 0:  # The edge of a region of zeros is not noise.
            largest = 10 * self.problem.measured_noise
        update_noise(self.problem, point, largest)

    def conclude(self) -> Finding:
        point, best = self.point, self.problem.best
        if best and best.value < point.value - LOWER_IN_PASSING * self.tolerance:
            again = self.problem.evaluate(best.x)  # Noise may have made it look low.
            if again.value < point.value - self.tolerance and self.is_usable(again):
                return Finding(None, again)
        is_flat = self.probes.count and not (self.probes.is_curved or self.is_explored)
        if is_flat and not self.fall > 0 and not self._rises_around():
            return Finding(Reason.PLATEAU, point, "The function is flat around the start.")
        return Finding(
            Reason.CONVERGED,
            point,
            f"Found a local minimum: the decrease left is about {self.decrease:.1e}, "
            f"at a value of {point.value:.6g}.",
        )

    def _rises_around(self) -> bool:
        step = 0.3 * self.probes.random() * self.problem.lengths * self.spans
        sides = (self.visit(self.point.x + way).value for way in (step, -step))
        return all(value > self.point.value + self.tolerance for value in sides)
