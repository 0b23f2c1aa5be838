"""A point of `minimize`, whose curvature is known from the last steps or else from probes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from osculate.arrays.space import Vector
from osculate.derivatives.noise import Noise
from osculate.problems.diagnosis import measured_at, noise_near
from osculate.problems.domain import excuse
from osculate.problems.problem import Point
from osculate.problems.reasons import Halt, Reason
from osculate.steps.model import Model
from osculate.verdict.continuation import LARGE_GAIN
from osculate.verdict.newton_test import UNEXPECTED, NewtonTest
from osculate.verdict.probed_doubts import further_along, surveyed_doubts
from osculate.verdict.profile import Profile
from osculate.verdict.site import MARGIN, NEAR, Doubt, Finding, Floor, Site
from osculate.verdict.stopping import Stopping
from osculate.verdict.survey import Survey
from osculate.verdict.tails import NO_EFFECT, count_on_tails
from osculate.verdict.trail import Trail
from osculate.verdict.valleys import find_floor

FLOOR_SHARE, FLOOR_GRADIENTS = 0.25, 25  # A floor gets this share of the run's calls, or these.
CLEAR_VALUE = 1e4  # In noises: a value that is not zero.
ZERO_SHARE = 1e-6  # Of the rise over a stride along the valley: a value that is as good as zero.
NEW_FALL = 100.0  # Of the value: the fall that stands in for that from a high start.
CANCELLED_ROUNDINGS = 100.0  # Terms that cancel are so many times their change over a stride.

FADES = "The value fades toward zero as the variables keep growing."


class ProbedSite(Site):
    def __init__(
        self, model: Model, stopping: Stopping, trail: Trail, point: Point, free: Vector | None
    ) -> None:
        self.survey = Survey(model, stopping, trail, point, free)
        self.problem = problem = model.problem
        self.space, self.box, self.point = problem.space, problem.box, point
        self.start, self.lengths = trail.start.x, problem.lengths
        self.fall, self.run_calls = self.survey.fall, problem.evaluations
        self.measured_noise = problem.measured.size
        self.floor_values: list[float] = []

    @property
    def spans(self) -> Vector:
        return self.survey.spans

    @property
    def noise(self) -> float:
        return self.survey.noise

    @property
    def tolerance(self) -> float:
        return self.survey.tolerance

    @property
    def has_exact_slopes(self) -> bool:
        return self.problem.exact_gradient and self.noise < self.tolerance

    @property
    def may_be_rounded(self) -> bool:
        return not (self.problem.exact_gradient and self.point.value and self.point.gradient.any())

    def test_newton_step(self) -> Finding | None:
        finding = NewtonTest(self.survey).run()
        self.point = self.survey.point
        return finding

    def doubts(self) -> Iterator[Doubt]:
        return surveyed_doubts(self, self.survey) if self.survey.probes.count else iter(())

    def follow_drift(self, old: Point) -> Finding | None:
        """Profile the stretch since `old`, along which the method crawls, as in a curved valley."""
        self.survey.is_rationed, probes = True, self.survey.probes
        if not (chord := probes.masked(self.point.x - old.x)).any():
            return None
        if self.survey.is_near_zero:  # At the rate of this stretch, zero is so many of them ahead.
            chord *= max(self.point.value / (old.value - self.point.value or math.inf), 1.0)
        probes.measure_stiffness()
        return Profile(self, further_along(self, chord)).judge()

    def visit(self, x: Vector) -> Point:
        with self._far_away():
            return self.survey.visit(x)
        return Point(x, math.inf, None)

    @cached_property
    def _far_model(self) -> Model:
        """What floors learn of the curvature out there must not reach the run's own model."""
        return self.survey.model.copy()

    def floor(self, x: Vector, held: Vector, level: float) -> Floor:
        survey = self.survey
        movable = ~held if survey.free is None else ~held & survey.free
        normal, calls = (x - self.point.x) * held / self.spans**2, survey.allowance
        if calls == math.inf:
            gradient_calls = 1 if self.problem.exact_gradient else 2 * len(x)
            calls = max(FLOOR_SHARE * self.run_calls, FLOOR_GRADIENTS * gradient_calls)
        with self._far_away():
            floor = find_floor(self._far_model, x, movable, normal, level, self.tolerance, calls)
            self.floor_values.append(floor.point.value)
            return floor
        return Floor(Point(x, math.inf, None), False)

    def noise_near(self, point: Point) -> float:
        with self._far_away():
            return noise_near(self.problem, point)
        return math.inf

    @contextmanager
    def _far_away(self) -> Iterator[None]:
        """Out there the function may fail or overflow, and its noise is not that at the point."""
        known = self.problem.measured
        try:
            yield
        except Halt as halt:
            if halt.reason not in (Reason.UNBOUNDED, Reason.NOT_FINITE):
                raise
        except Exception as error:
            excuse(error, lambda: self.problem.value(self.point.x))
        finally:
            self.problem.measured = known

    def conclude(self) -> Finding:
        survey, point, best = self.survey, self.point, self.problem.best
        if best and best.value < point.value - UNEXPECTED * self.tolerance:
            again = self.visit(best.x)  # Noise may have made it look low.
            # Terms that cancel, and so their rounding, grow with the distance.
            rounding = self.noise * self.space.largest((best.x - point.x) / self.spans)
            least = max(self.tolerance, min(rounding, LARGE_GAIN * abs(point.value)))
            if again.value < point.value - least and survey.is_usable(again):
                return Finding(None, again)
        if self._only_looks_like_zero():
            return Finding(None, point, most_fall=NEW_FALL)
        if noise := self._hidden_rounding():
            return Finding(None, point, noise=noise)
        if self._fades_onward():
            return Finding(Reason.PLATEAU, point, FADES)
        is_flat = survey.probes.count and not (survey.probes.is_curved or survey.is_spanned)
        if is_flat and not self.fall > 0 and not self._rises_around():
            return Finding(Reason.PLATEAU, point, "The function is flat around the start.")
        if count := self._count_on_tails():
            return Finding(Reason.PLATEAU, point, NO_EFFECT.format(count))
        message = f"Found a local minimum: the decrease left is about {survey.decrease:.1e}."
        return Finding(Reason.CONVERGED, point, message)

    def _only_looks_like_zero(self) -> bool:
        """A value may be tiny only beside the start's. In a valley, it is judged by itself."""
        value = self.point.value
        if not (self.survey.is_near_zero and self.fall > 0):
            return False
        # An unused variable changes no digit, and makes no valley.
        depth = next((abs(one - value) for one in self.floor_values if one != value), math.inf)
        return abs(value) > max(CLEAR_VALUE * self.noise, ZERO_SHARE * depth)

    def _hidden_rounding(self) -> Noise | None:
        """Return the noise, if differences were fitted to far less, and so may be blind."""
        problem, point = self.problem, self.point
        if problem.exact_gradient:
            return None
        if point.value or self.fall:  # Blind differences leave doubts, and so floors.
            if not (self.floor_values or self.survey.may_be_blind) or self.survey.is_near_zero:
                return None
            noise = measured_at(problem, point, self.survey.stopping.first)
            return noise if noise.size > MARGIN * self.tolerance else None
        # At a start where the value is zero, as that of cos x - 1 is, they may miss whole terms.
        there = self.visit(point.x + self._random_stride).value
        size = CANCELLED_ROUNDINGS * problem.precision * abs(there)
        return Noise(size, x=point.x) if problem.measured.size < size < math.inf else None

    @cached_property
    def _random_stride(self) -> Vector:
        return NEAR * self.survey.probes.masked(self.space.random(len(self.start), 1) * self.spans)

    def _fades_onward(self) -> bool:
        """Among many variables no profile is taken of a slow approach to zero, but one value is."""
        survey, value = self.survey, self.point.value
        if not (survey.trail.is_short and survey.stopping.is_singular(value)):
            return False
        step = -survey.probes.masked(survey.model.precondition(survey.probes.gradient))
        if not 0 < (reach := self.space.largest(step / self.spans)) < math.inf:
            return False
        return self.visit(self.point.x + step * (NEAR / reach)).value < value

    def _count_on_tails(self) -> int:
        survey = self.survey
        if survey.idle is None or survey.is_near_zero or not self.problem.exact_gradient:
            return 0
        return count_on_tails(self, survey.idle, self.point.gradient, self._slopes_at)

    def _slopes_at(self, x: Vector) -> Vector | None:
        return there.gradient if self.survey.is_usable(there := self.visit(x)) else None

    def _rises_around(self) -> bool:
        sides = (self.visit(self.point.x + side * self._random_stride).value for side in (1, -1))
        return all(value > self.point.value + self.tolerance for value in sides)
