"""What the certificate sees of a constrained point: the objective along the constraints."""

import math
from collections.abc import Iterator

import numpy as np

from osculate.arrays.space import NUMPY, Array, dot
from osculate.problems.bounds import NumpyBox
from osculate.problems.domain import excuse
from osculate.problems.problem import NEAR_ZERO, Point
from osculate.problems.reasons import Halt, Reason
from osculate.solvers.constrained.checks import Samples
from osculate.solvers.constrained.program import Iterate
from osculate.solvers.constrained.progress import LONG_MOVE, SMALL_STEP
from osculate.solvers.constrained.sqp import Sqp, Status
from osculate.solvers.constrained.subproblem import AIM_ROUNDINGS
from osculate.solvers.constrained.tangents import Tangents, shortest_secant
from osculate.verdict.doubts import LEADING, along, escape, joint_growth, outward_way, switched_off
from osculate.verdict.site import (
    NEAR,
    SHELF_LEAD,
    Doubt,
    Finding,
    Floor,
    Site,
    weak_curvature,
)
from osculate.verdict.survey import PLACE_POWERS
from osculate.verdict.tails import NO_EFFECT, count_on_tails

MOST_FLOOR_STEPS, MOST_PROJECTIONS = 30, 8  # Newton's method needs few, if it converges at all.
CLEAR = 0.1  # A floor is known well enough once the rest of its fall is this share of its height.
ON_CONSTRAINTS = 1e-8  # In lengths. The multipliers correct a value for so small a violation.
# A value that has drifted down to this share of its fall is soon lost in the rounding of the other
# variables. A profile then follows it down only to the second share of itself.
FADED, FADING_TOLERANCE = 1e-10, 1e-3
LINEAR_RATE, PARALLEL = 0.3, 0.9  # Of the last step, and a cosine. x³ gives 1/2 and 1.
SLOW_APPROACH = 15  # Short steps. Toward a regular minimum, fewer do.
# A slope that keeps this share of its first value is looked along, as far as it promises so many
# tolerances. Of such variables, only the steepest few are.
KEPT_SLOPE, CLEAR_PROMISE, MOST_NEGLECTED = 0.1, 100.0, 3
PROBED_SHARE = 0.4  # Of the steps so far: the most probes that are in proportion to the run.
TANGENT = 0.1  # Of a constraint's scale. A move that changes it by more is held by it.


class ConstrainedSite(Site):
    """Every point that it visits is first brought onto the constraints."""

    space = NUMPY
    has_weak_direction = False
    is_probed = False  # Whether probes have measured a learnt Hessian anew, in every tangent.

    def __init__(self, run: Sqp, is_settled: bool) -> None:
        """A run that has not settled only asks whether it drifts along a plateau."""
        self.run, self.is_settled, progress = run, is_settled, run.progress
        self.box, self.point = NumpyBox(NUMPY, *run.bounds), _point(run.point, run.step.multipliers)
        self.start, self.fall = progress.start.x, progress.fall
        self.lengths = np.maximum(progress.lengths, abs(self.start))
        self.measured_noise = progress.measured.size
        weak = weak_curvature(self.noise, self.fall)
        if not run.program.has_hessian:  # The error of a slope, over the shortest step that counts.
            weak = max(weak, progress.slope_error / shortest_secant(run))
            stiffest = NUMPY.largest(
                run.subproblem.hessian.matrix.row_peaks(self.spans) * self.spans
            )
            weak = max(weak, run.program.secant_error * stiffest)
        self.tangents = Tangents(run, weak)
        self.on_constraints = max(ON_CONSTRAINTS, AIM_ROUNDINGS * run.program.precision)

    @property
    def spans(self) -> Array:
        return self.run.subproblem.scales.lengths

    @property
    def noise(self) -> float:
        return self.run.progress.noise

    @property
    def tolerance(self) -> float:
        size = abs(self.point.value)
        # Beside a zero that the steps have converged to, only a fall below zero matters.
        is_converged = self.run.progress.move <= SMALL_STEP
        if self.is_settled and is_converged and size <= NEAR_ZERO * self.fall:
            error = self.run.program.precision ** PLACE_POWERS[not self.has_exact_slopes]
            misplaced = self.fall * min(error**2, NEAR_ZERO)  # What that error in x adds.
            return max(self.run.progress.tolerance, size, misplaced)
        is_fading = not self.is_settled and size <= FADED * self.fall
        return max(self.run.progress.tolerance, FADING_TOLERANCE * size * is_fading)

    @property
    def has_exact_slopes(self) -> bool:
        program = self.run.program
        return program.error <= program.precision and not self.run.progress.has_noise

    def test_newton_step(self) -> Finding | None:
        """A learnt Hessian may have made the step look short. Probe what no step has explored."""
        run = self.run
        if not self.is_settled or run.program.has_hessian:
            return None
        was_negligible = run.progress.is_negligible(run.step)
        self.is_probed = self._needs_probes()
        if self.tangents.explore(afresh=self.is_probed):
            run.plan()
            if was_negligible and not run.progress.is_negligible(run.step):
                return Finding(None, self.point)
        self.tangents = Tangents(run, self.tangents.weak)
        run.load(run.step.multipliers, allow_indefinite=True)
        return None

    def _needs_probes(self) -> bool:
        """Secants from a curvature that was fading contradict each other, and slow the approach."""
        progress = self.run.progress
        if len(self.start) > PROBED_SHARE * self.run.iterations:
            return False
        if progress.short_steps > SLOW_APPROACH or progress.drifting_steps:
            return True
        return next(self.tangents.weak_directions(), None) is not None

    def doubts(self) -> Iterator[Doubt]:
        run, travel = self.run, self.point.x - self.start
        if run.progress.move > LONG_MOVE:
            yield along(self, run.step.direction)
        if self.is_settled and travel.any() and not run.progress.is_negligible(run.step):
            yield along(self, travel)  # The model has failed, so it cannot name the doubts.
        if self.is_settled:
            yield from self._neglected()
            yield from self._inflections()
        for direction, curvature in self.tangents.weak_directions():
            dips = (1, -1) if curvature < -self.tolerance else ()
            is_exact = run.program.has_hessian and not run.progress.has_noise
            is_weak = curvature > -self.tangents.weak or not is_exact
            self.has_weak_direction |= is_weak
            yield along(self, direction, dips=dips, is_weak=is_weak)
        if self.is_settled and self.has_weak_direction:
            is_unconstrained = run.point.jacobian.transposed().row_peaks(1 / run.scales.rows) == 0
            has_stayed = abs(travel) < LONG_MOVE * self.spans
            is_unseen = (run.point.gradient == 0) | has_stayed
            yield from switched_off(self, is_unseen & is_unconstrained)
        if self.is_settled:
            yield from self._escapes()

    def _neglected(self) -> Iterator[Doubt]:
        """A length far too short hides a slope from a learnt Hessian. But that slope stays."""
        progress = self.run.progress
        if self.run.program.has_hessian:
            return
        slopes, first = progress.lagrangian_gradient, abs(progress.start.gradient)
        promises = abs(slopes) * self.spans * (abs(slopes) > KEPT_SLOPE * first) * (first > 0)
        clear = CLEAR_PROMISE * max(self.tolerance, progress.slope_error * NEAR)
        for j in np.argsort(-promises)[:MOST_NEGLECTED]:
            if promises[j] > clear:
                held = np.arange(len(slopes)) == j
                lead = min(clear / promises[j], NEAR)
                yield Doubt(-slopes * held, held, is_weak=False, lead=lead)

    def _escapes(self) -> Iterator[Doubt]:
        """Only a way that the binding constraints leave open is worth a call."""
        if (way := outward_way(self, self.tangents.free[: len(self.start)])) is not None:
            is_held = abs(self.run.point.jacobian.dot(way)) > TANGENT * self.run.scales.rows
            if not is_held[self.tangents.binding].any():
                yield from escape(self, way)
            drift = self.run.progress.drift  # It follows a valley that bends.
            if drift is not None and self._leads_out(drift, way):
                yield along(self, drift, is_weak=False, lead=SHELF_LEAD)
        if not self.has_exact_slopes:
            yield from joint_growth(self)
        if self.run.progress.has_noise and (drift := self.run.progress.drift) is not None:
            yield along(self, drift)  # The curvature since then may be only rounding.

    def _leads_out(self, move: Array, way: Array) -> bool:
        shares = move / self.spans
        return bool((shares * np.sign(way)).max() > LEADING * NUMPY.largest(shares))

    def _inflections(self) -> Iterator[Doubt]:
        """Where the curvature is about to vanish, Newton's steps shrink only linearly.

        The slowest such direction fills the step, and the next is what the last step lacks of it.
        """
        run, crept = self.run, self.point.x - self.run.progress.arrival
        is_slow = run.progress.short_steps > SLOW_APPROACH
        # The last steps of a learnt Hessian follow its errors, so the whole approach must tell.
        if self.is_probed:
            for direction, _ in Tangents(run, self.slight_curvature).weak_directions():
                for lead in (SHELF_LEAD, -SHELF_LEAD):
                    yield along(self, direction, is_weak=False, lead=lead)
        elif not run.program.has_hessian and is_slow and crept.any():
            yield along(self, crept, is_weak=False, lead=SHELF_LEAD)
        if run.previous is None or not run.was_whole:
            return
        last, step = (run.point.x - run.previous.x) / self.spans, run.step.direction / self.spans
        rate = dot(step, last) / (dot(last, last) or 1.0)
        if rate > LINEAR_RATE and rate * dot(step, last) > PARALLEL**2 * dot(step, step):
            lead = SHELF_LEAD * (self.has_run_off or is_slow)
            yield along(self, run.step.direction, is_weak=False, dips=(1,), lead=lead)
            faster = rate * last - step  # With a learnt Hessian, it is mostly that one's error.
            if run.program.has_hessian and NUMPY.largest(faster) > run.program.precision:
                yield along(self, faster * self.spans, is_weak=False, dips=(1,))

    def _branch(self, x: Array, bounds: Array) -> Sqp | None:
        start = self.run.program.visit(np.clip(x, *bounds))
        return None if start is None else self.run.branch(start, bounds)

    def _is_within(self, misses: Array) -> bool:
        return NUMPY.largest(misses / self.run.subproblem.scales.rows) <= self.on_constraints

    def visit(self, x: Array) -> Point:
        binding = self.tangents.binding
        try:
            for left in range(MOST_PROJECTIONS, -1, -1):
                if not (branch := self._branch(x, self.run.bounds)):
                    break
                point = branch.point
                misses = point.violations + binding * abs(point.constraints)
                if left and not self._is_within(misses):
                    x = branch.projection(binding)
                elif self._is_within(point.violations):
                    return _point(point, self.run.step.multipliers)
        except Exception as error:
            self._excuse(error)
        return Point(x, math.inf, None)

    def floor(self, x: Array, held: Array, level: float) -> Floor:
        x = np.clip(x, *self.run.bounds)
        found = Floor(Point(x, math.inf, None), False)
        try:
            branch = self._branch(x, np.where(held, x, self.run.bounds))
            while branch and branch.iterations < MOST_FLOOR_STEPS:
                branch.plan()
                step, gain = branch.step, branch.progress.gain
                here = _point(branch.point, step.multipliers)
                is_higher = not step.is_elastic and gain <= CLEAR * (here.value - level)
                if self._is_within(branch.point.violations):
                    is_lower = gain <= CLEAR * (level - here.value)
                    found = Floor(here, is_higher or is_lower or gain <= self.tolerance)
                elif is_higher and step.size < CLEAR:
                    found = Floor(here, True)
                if found.is_settled or branch.advance() is not Status.MOVED:
                    break
        except Halt as halt:
            if halt.reason is not Reason.UNBOUNDED:
                raise
        except Exception as error:
            self._excuse(error)
        return found

    def _excuse(self, error: Exception) -> None:
        excuse(error, lambda: self._branch(self.point.x, self.run.bounds))

    def noise_near(self, point: Point) -> float:
        return Samples(self.run, point.x).lagrangian_noise()

    def conclude(self) -> Finding:
        if not self.is_settled:
            return Finding(None, self.point)
        if count := self._count_on_tails():
            return Finding(Reason.PLATEAU, self.point, NO_EFFECT.format(count))
        return Finding(
            Reason.CONVERGED, self.point, "Found a local minimum within the constraints."
        )

    def _count_on_tails(self) -> int:
        is_zero = abs(self.point.value) <= NEAR_ZERO * self.fall
        if is_zero or not (self.has_weak_direction and self.has_exact_slopes):
            return 0
        slopes = self.run.point.gradient
        is_faint = abs(slopes) * self.spans <= self.tolerance
        return count_on_tails(self, is_faint, slopes, self._slopes_at)

    def _slopes_at(self, x: Array) -> Array | None:
        try:
            there = self.run.program.visit(np.clip(x, *self.run.bounds))
        except Exception as error:
            self._excuse(error)
            return None
        return None if there is None else there.gradient


def _point(iterate: Iterate, multipliers: Array) -> Point:
    """Correct the value for what is left of the violation, to first order."""
    excess = np.copysign(iterate.violations, iterate.constraints)
    return Point(iterate.x, iterate.value + dot(multipliers, excess), None)
