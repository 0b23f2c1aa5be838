"""A point of `minimize`, whose curvature is known from the last steps or else from probes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from osculate.arrays.space import Vector
from osculate.linalg.krylov import Operator
from osculate.problems.diagnosis import noise_near, update_noise
from osculate.problems.problem import VANISHED, Point, has_vanished
from osculate.problems.reasons import Halt, Reason
from osculate.steps.model import Model
from osculate.verdict import stalls
from osculate.verdict.doubts import along, flattest, idle_variables
from osculate.verdict.probes import (
    MOST_PROBES,
    NewtonStep,
    Probes,
    cancellation,
    contradicts_slopes,
)
from osculate.verdict.profile import Profile
from osculate.verdict.site import (
    MARGIN,
    NEAR,
    OUTSIDE_DOMAIN,
    SWAMPED,
    Doubt,
    Finding,
    Floor,
    Site,
    weak_curvature,
)
from osculate.verdict.stopping import STEP_TOLERANCE, VALUE_TOLERANCE, Stopping
from osculate.verdict.trail import Trail
from osculate.verdict.valleys import descend, find_floor

# A slope whose leverage is under this many negligible decreases, times √n up to a limit, can hide
# nothing that matters. Nor can one that a solve has cut to this share.
HARMLESS, MOST_DILUTION, SOLVED = 1e4, 30.0, 1e-6
# With this many tolerances to gain, a solve need only cut the slope to this share. One that leaves
# more, and this many times what is harmless, and more than noise can hide, is blocked.
CLEAR_GAIN, ROUGHLY_SOLVED, BLOCKED = 1e3, 1e-2, 30.0
# Nothing hides behind a step that explains this share of a vanishing value; among many variables.
MOSTLY, LARGELY = 0.99, 0.5
NEAR_ZERO = 0.03  # The share of such a value that does not matter.
FEWEST_PROBES, MOST_RANDOM_PROBES, CALLS_PER_PROBE = 3, 6, 12
FLOOR_SHARE, FLOOR_GRADIENTS = 0.25, 25  # A floor gets this share of the run's calls, or these.

CONTRACTED = 0.1  # The share of a slope, or of a promise, that Newton's step may leave.
SINGULAR_CUT = 0.05  # Toward a singular zero it leaves more of the value; else digits are cheap.
CRAWL = 0.1  # A step that gains less of its promise has met a bend in the valley.
UNEXPECTED = 100.0  # In tolerances: a gain that shows that the point was not yet the minimum.
WITHIN_NOISE = 30.0  # In tolerances: a promise that a search may fail to see.
SHELF = 100.0  # The margin on the curvature that is expected near an inflection.
SHELF_LEAD = 0.03  # In spans: how far beyond it to look.
HELD_CURVATURE = 2.0  # The factor by which the rise there may differ from a parabola's.
NOISY = 1e-8  # Relative to the value: far more than the rounding of float64.
EDGE_SLOPE = 1e-6  # Relative to the fall. The edge of level ground fakes this much.
UNSEEN_STIFFNESS = 1e8  # The most by which the fall may stand in for the curvature that was seen.
# A run drifts if it goes this many spans for this share of its fall.
DRIFT_REACH, DRIFT_GAIN = 0.1, 1e-3

# Accuracies, as powers of the precision; with exact slopes, and with differences.
CHORD_POWERS, PROBE_POWERS = (0.6, 0.25), (0.45, 0.25)  # Of a curvature.
FLOOR_POWERS = (0.87, 0.55)  # Of the place of a minimum.

FADES = "The value fades toward zero as the variables keep growing."


class ProbedSite(Site):
    def __init__(
        self, model: Model, stopping: Stopping, trail: Trail, point: Point, free: Vector | None
    ) -> None:
        self.model, self.stopping, self.trail, self.free = model, stopping, trail, free
        self.problem = problem = model.problem
        self.space, self.box, self.point = problem.space, problem.box, point
        self.start, self.lengths = trail.start.x, problem.lengths
        self.fall, self.run_calls = stopping.first - point.value, problem.evaluations
        self.has_vanished = has_vanished(point.value, stopping.first)
        self.probes = Probes(problem, point, free, model.learn)
        self.decrease = 0.0  # What Newton's step promises.
        self.effects: Vector = None  # The curvature of each variable alone, over its span.
        self.is_explored = False  # Whether the last steps have measured every direction.
        self.is_midway = False  # Whether the run still sees steps, so that a look is optional.
        self.shelf: Vector = None  # A Newton step that does not contract.
        self.bend: Vector = None  # One that gains little of its promise.
        self.softest: Vector = None  # A direction whose curvature may belong to an inflection.

    @property
    def spans(self) -> Vector:
        return self.problem.spans(self.probes.point.x)

    @property
    def noise(self) -> float:
        problem, value = self.problem, self.point.value
        rounding = cancellation(problem, value, self.probes.stiffness)
        return max(problem.noise(value), rounding, self._rise_for(2 * problem.precision))

    @property
    def tolerance(self) -> float:
        value = self.point.value
        least = max(self.noise, self.stopping.negligible(value))
        if not self.has_vanished:
            return least
        share = NEAR_ZERO * self.stopping.is_vanishing(value, self.decrease)
        return max(least, self._rise_for(self._accuracy(FLOOR_POWERS)), share * abs(value))

    @property
    def has_exact_slopes(self) -> bool:
        return self.problem.exact_gradient and self.noise < self.tolerance

    def _accuracy(self, powers: tuple[float, float]) -> float:
        return self.problem.precision ** powers[not self.problem.exact_gradient]

    def _rise_for(self, error: float) -> float:
        """Return the rise that a relative error in x causes. It matters at a minimum of zero."""
        seen = self.probes.stiffness  # Probes may have missed the stiffest direction.
        stiffness = max(seen, min(self.fall, UNSEEN_STIFFNESS * seen or math.inf))
        return min(stiffness * error * error, VANISHED * self.fall)

    def _weak(self) -> float:
        """Differences under noise can hide a slope even where the curvature is fair."""
        tolerance = self.tolerance * VALUE_TOLERANCE / self.stopping.share
        return weak_curvature(tolerance, self.fall if self.problem.exact_gradient else math.inf)

    def _allowance(self) -> float:
        """Return the calls that one look may take. Unless cheap, they follow the run's."""
        if not (self.trail.is_short or self.is_midway):
            return math.inf
        return max(self.problem.evaluations // CALLS_PER_PROBE, FEWEST_PROBES)

    def test_newton_step(self) -> Finding | None:
        if self._is_proved_by_trail():
            return None
        problem, probes, failures = self.problem, self.probes, self.problem.failures
        newton = self._solve(self.model.precondition)
        if not self._is_negligible(newton) and (lower := self._descend(newton.step, 0.0)):
            if self.point.value - lower.value < CRAWL * newton.decrease:
                self.bend = newton.step
            return Finding(None, lower, is_obstructed=self.bend is not None)
        is_misled = not (probes.is_curved or probes.is_undefined or probes.downward is not None)
        if is_misled and self._is_blocked(newton) and problem.revisions_left:
            problem.revisions_left -= 1  # Rounding has left the model with no way down at all.
            return Finding(None, self.point, restart=True)
        if not self._is_sound(newton):
            plain = self._solve(probes.by_metric)
            step = plain.step if probes.is_curved else probes.downward
            if not self._is_sound(plain) and (lower := self._descend(step, self.tolerance)):
                return Finding(None, lower, restart=True)
            newton = min(plain, newton, key=lambda one: one.leverage)
        self.decrease = newton.decrease
        if self.model.negative_curvature(self.point, self.free) is None:
            probes.explore(self.model.precondition, int(min(self._allowance(), MOST_RANDOM_PROBES)))
        if probes.effects is not None:
            self.effects = probes.effects * (self.spans / probes.sizes) ** 2
        if probes.shorten_lengths(self.stopping.first):
            return Finding(None, self.point, restart=True)
        # Slopes that have led to a value of zero are right, whatever rounding makes of the probes.
        is_vanishing = self.stopping.is_vanishing(self.point.value, newton.decrease)
        is_trusted = is_vanishing or not probes.is_suspect
        if self._is_sound(newton) and is_trusted and not probes.is_undefined:
            return self._take_last(newton.step)
        return self._explain(newton, problem.failures > failures)

    def _is_proved_by_trail(self) -> bool:
        """Take the last step by the curvature that the run has met, and see that it contracts."""
        old, stopping = self.point, self.stopping
        secants = self.trail.secants(old, self.free)
        if secants is None or not stopping.is_settled(old, secants.step, secants.decrease):
            return False
        self.decrease, self.effects = secants.decrease, secants.effects
        stiffness, before = self.space.total(secants.effects), self.trail.points[-1]
        if (
            secants.softness <= self._weak()
            or self.model.negative_curvature(old, self.free) is not None
            or contradicts_slopes(self.problem, before, old, stiffness)
        ):
            return False
        self.is_explored = self._take_last(secants.step) is None and self.shelf is None
        if self.is_explored and not stopping.is_pinned(old, secants.step):
            left = self.point.gradient @ secants.root
            self.is_explored = 0.5 * left @ left <= CONTRACTED * secants.decrease
        if not self.is_explored:
            self.point, self.shelf = old, None
        elif self._may_be_shelf(secants.softness):
            self.softest = secants.flattest
        return self.is_explored

    def _solve(self, precondition: Operator) -> NewtonStep:
        probes = self.probes
        explained = abs(self.point.value) * (LARGELY if self.trail.is_short else MOSTLY)
        harmless, clear = self._harmless(), CLEAR_GAIN * self.tolerance

        def is_enough(found: NewtonStep) -> bool:
            if self.has_vanished and found.decrease > explained:
                return True
            if found.decrease > clear and found.leverage < ROUGHLY_SOLVED * probes.whole:
                return True
            return found.leverage <= max(harmless, self.problem.precision * probes.stiffness)

        return probes.newton_step(precondition, is_enough, MOST_PROBES)

    def _harmless(self) -> float:
        # Among many variables, a move gains only about 1/√n of the leverage.
        dilution = min(math.sqrt(self.probes.count), MOST_DILUTION)
        small = HARMLESS * dilution * self.stopping.negligible(self.point.value)
        return max(small, self.noise, 0.0 if self.has_vanished else SOLVED * self.probes.whole)

    def _is_negligible(self, newton: NewtonStep) -> bool:
        stopping, point = self.stopping, self.point
        settled = stopping.is_settled(point, newton.step, newton.decrease)
        return settled or stopping.is_pinned(point, newton.step)

    def _is_blocked(self, newton: NewtonStep) -> bool:
        """Say whether a solve left a slope that matters, and that noise cannot explain."""
        probes, value = self.probes, self.point.value
        if cancellation(self.problem, value, probes.stiffness) > SWAMPED * max(
            abs(value), self.fall
        ):
            return True
        if self.stopping.is_vanishing(value, newton.decrease):
            return False
        hidden = MARGIN * self._hidden_leverage()
        matters = newton.leverage > max(BLOCKED * self._harmless(), ROUGHLY_SOLVED * probes.whole)
        return matters and (newton.leverage > hidden or probes.is_at_kink)

    def _hidden_leverage(self) -> float:
        """Even against the stiffest curvature, a larger one would gain more than the noise."""
        return math.sqrt(self.noise) * math.sqrt(self.probes.stiffness)

    def _is_sound(self, newton: NewtonStep) -> bool:
        return self._is_negligible(newton) and not self._is_blocked(newton)

    def _descend(self, step: Vector | None, least: float) -> Point | None:
        lower = descend(self.problem, self.point, step)
        least = max(least, self.problem.noise(self.point.value))
        return lower if lower and lower.value < self.point.value - least else None

    def _take_last(self, step: Vector) -> Finding | None:
        """Take the last Newton step, which often doubles the digits. Go on if it gains far more."""
        old, tolerance, dot = self.point, self.tolerance, self.space.dot
        if self.stopping.is_pinned(old, step):
            return None
        new = self.visit(old.x + step)
        if not (new.value <= old.value + self.noise and self._is_usable(new)):
            self.shelf = step
            return None
        is_far = self.stopping.reach(old, step) > STEP_TOLERANCE
        is_regular = self.has_vanished and is_far and 0 < new.value < SINGULAR_CUT * old.value
        if is_regular or new.value < old.value - UNEXPECTED * tolerance:
            return Finding(None, new)
        self.point = new
        if dot(new.gradient, step) < CONTRACTED * dot(old.gradient, step) < 0:
            self.shelf = step
        return None

    def _is_usable(self, point: Point) -> bool:
        return point.gradient is not None and self.space.largest(point.gradient) < math.inf

    def _explain(self, newton: NewtonStep, met_failures: bool) -> Finding | None:
        """No step leads down. Return None if noise or rounding explains that."""
        problem, point, probes = self.problem, self.point, self.probes
        if (x := stalls.landing(problem, point.x, probes.gradient)) is not None:
            landed = self.visit(x)
            if landed.value <= point.value + self.noise and self._is_usable(landed):
                return Finding(None, landed)
        assumed = self.noise
        if update_noise(problem, point, self.stopping.first) and self.noise > 2 * assumed:
            return Finding(None, point)
        is_zero = abs(point.value) <= problem.precision * self.fall
        is_blocked = self._is_blocked(newton) and not is_zero
        is_slight = is_zero or newton.decrease <= WITHIN_NOISE * self.tolerance
        # Under real noise, differences cannot tell a smaller slope from none. A kink is no noise.
        if not problem.exact_gradient and problem.noise(point.value) > NOISY * abs(point.value):
            is_slight |= probes.whole <= self._hidden_leverage()
        is_excused = not is_blocked and (is_slight or self._is_negligible(newton))
        if problem.exact_gradient and (probes.is_suspect or not is_excused):
            downhill = -probes.gradient * probes.sizes**2
            least = EDGE_SLOPE * (self.fall if is_zero else min(self.fall, abs(point.value)))
            if wrong := stalls.check_slopes(problem, point, downhill, least):
                return wrong
        if is_excused and not probes.is_undefined:
            self.shelf = newton.step if self.space.largest(newton.step) > 0 else None
            return None
        promise = None if is_blocked else newton.decrease
        return stalls.stalled(point, promise, self.noise, met_failures or probes.is_undefined)

    def doubts(self) -> Iterator[Doubt]:
        if not self.probes.count:
            return
        if self.bend is not None:
            yield self._further_along(self.bend)
            return
        if self.shelf is not None and not self.stopping.is_large:
            yield along(self, self.shelf, is_weak=False, dips=(1,))
        weak, downward = self._weak(), None
        if not self.is_explored:
            downward = self.model.negative_curvature(self.point, self.free)
            downward = self.probes.downward if downward is None else downward
            if downward is not None:
                yield along(self, downward, is_weak=False, dips=(1, -1))
            if not self.trail.is_short:  # Among very many variables, a few may well be idle.
                effects = self.effects * (1 - 1.0 * self.problem.faint_variables(self.point.x))
                idle = effects <= weak if self.free is None else (effects <= weak) & self.free
                yield from idle_variables(self, effects, idle)
        # The run's own moves come first: they follow a narrow valley better than any probe.
        for valley in (self._flattest_chord(weak), self._flattest_probe(weak), downward):
            if valley is not None:
                self.probes.measure_stiffness()
                yield along(self, valley)
                return
        yield from self._inflections()

    def _inflections(self) -> Iterator[Doubt]:
        """Look a little onward where the curvature is slight, and doubt it if it has not held."""
        probes, way = self.probes, self.softest
        if 0 < probes.softness < math.inf:
            reach = self.space.largest(probes.flattest / probes.sizes)
            probed = probes.flattest / (reach * math.sqrt(probes.softness))
            way = (
                probed if self._may_be_shelf(self.space.largest(probed / self.spans) ** -2) else way
            )
        if way is None:
            return
        is_onward = self.space.dot(way / self.spans**2, self.point.x - self.start) >= 0
        lead = SHELF_LEAD if is_onward else -SHELF_LEAD
        length = lead / self.space.largest(way / self.spans)
        rise = self.visit(self.point.x + length * way).value - self.point.value
        if not 1 / HELD_CURVATURE < 2 * rise / length**2 < HELD_CURVATURE:
            yield along(self, way, is_weak=False, lead=lead)

    def _may_be_shelf(self, curvature: float) -> bool:
        """Toward an inflection, the curvature falls only as the cube root of the gain left."""
        if self.has_vanished or self.trail.is_short:
            return False
        height = min(self.fall, abs(self.point.value))
        return curvature < SHELF * math.cbrt(self.tolerance) * math.cbrt(height) ** 2

    def _flattest_chord(self, weak: float) -> Vector | None:
        accuracy, effects, tolerance = self._accuracy(CHORD_POWERS), self.effects, self.tolerance
        most = weak if effects is None else max(weak, accuracy * self.space.total(effects))
        moves = (
            (self.probes.masked(chord), max(gain, tolerance))
            for chord, gain in self.trail.chords(self.point, most)
            # Among many variables some are always slow, but few of those grow.
            if not self.trail.is_short or self._growth(chord) > DRIFT_REACH
        )
        return flattest(self, moves, weak, accuracy, effects)

    def _flattest_probe(self, weak: float) -> Vector | None:
        probes = self.probes
        if probes.flattest is None or self.trail.is_short:
            return None
        whole = probes.flattest / self.space.largest(probes.flattest / probes.sizes)
        accuracy = self._accuracy(PROBE_POWERS)
        return flattest(self, [(whole, 0.5 * probes.softness)], weak, accuracy, self.effects)

    def _growth(self, chord: Vector) -> float:
        """Return the most that a move to this point took any variable away from zero, in spans."""
        return float(((abs(self.point.x) - abs(self.point.x - chord)) / self.spans).max())

    def follow_drift(self, old: Point) -> Finding | None:
        """Profile the stretch since `old`, if it went far for little: a curved valley is slow."""
        chord = self.probes.masked(self.point.x - old.x)
        reach = self.space.largest(chord / self.probes.sizes)
        if not (reach > DRIFT_REACH and old.value - self.point.value < DRIFT_GAIN * self.fall):
            return None
        self.is_midway = True
        self.probes.measure_stiffness()
        return Profile(self, self._further_along(chord)).judge()

    def _further_along(self, move: Vector) -> Doubt:
        """Return the doubt that a curved valley is lower about one such move ahead."""
        lead = min(self.space.largest(move / self.spans), NEAR)
        return along(self, move, is_weak=False, lead=lead)

    def visit(self, x: Vector) -> Point:
        with self._far_from_home():
            return self.problem.evaluate(self.problem.inside(x), self.point.value + 2 * self.noise)
        return Point(x, math.inf, None)

    def floor(self, x: Vector, held: Vector, level: float) -> Floor:
        movable = ~held if self.free is None else ~held & self.free
        normal = (x - self.point.x) * held / self.spans**2
        tolerance, calls = self.tolerance, self._allowance()
        if calls == math.inf:
            gradient_calls = 1 if self.problem.exact_gradient else 2 * len(x)
            calls = max(FLOOR_SHARE * self.run_calls, FLOOR_GRADIENTS * gradient_calls)
        with self._far_from_home():
            return find_floor(self.model, x, movable, normal, level, tolerance, calls)
        return Floor(Point(x, math.inf, None), False)

    @contextmanager
    def _far_from_home(self) -> Iterator[None]:
        """Out there the function may fail or overflow, and its noise is not that at the point."""
        problem = self.problem
        known = problem.measured_noise, problem.measured_at
        try:
            yield
        except OUTSIDE_DOMAIN:
            pass
        except Halt as halt:
            if halt.reason != Reason.UNBOUNDED:
                raise
        finally:
            problem.measured_noise, problem.measured_at = known

    def noise_near(self, point: Point) -> float:
        with self._far_from_home():
            return noise_near(self.problem, point)
        return math.inf

    def conclude(self) -> Finding:
        point, best = self.point, self.problem.best
        if best and best.value < point.value - UNEXPECTED * self.tolerance:
            again = self.visit(best.x)  # Noise may have made it look low.
            if again.value < point.value - self.tolerance and self._is_usable(again):
                return Finding(None, again)
        if self._fades_onward():
            return Finding(Reason.PLATEAU, point, FADES)
        is_flat = self.probes.count and not (self.probes.is_curved or self.is_explored)
        if is_flat and not self.fall > 0 and not self._rises_around():
            return Finding(Reason.PLATEAU, point, "The function is flat around the start.")
        return Finding(
            Reason.CONVERGED,
            point,
            f"Found a local minimum: the decrease left is about {self.decrease:.1e}, "
            f"at a value of {point.value:.6g}.",
        )

    def _fades_onward(self) -> bool:
        """Among many variables no profile is taken of a slow approach to zero, but one value is."""
        value = self.point.value
        if not (self.trail.is_short and self.has_vanished and self.stopping.is_slow(value)):
            return False
        step = -self.probes.masked(self.model.precondition(self.probes.gradient))
        if not 0 < (reach := self.space.largest(step / self.spans)) < math.inf:
            return False
        return self.visit(self.point.x + step * (NEAR / reach)).value < value

    def _rises_around(self) -> bool:
        step = NEAR * self.probes.masked(self.space.random(len(self.start), 1) * self.spans)
        sides = (self.visit(self.point.x + way).value for way in (step, -step))
        return all(value > self.point.value + self.tolerance for value in sides)
