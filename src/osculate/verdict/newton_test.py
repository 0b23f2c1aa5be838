"""The first test of a point of `minimize`: Newton's step must be negligible, and must contract."""

import math

import numpy as np

from osculate.arrays.space import Vector
from osculate.derivatives.noise import cancellation
from osculate.linalg.krylov import Operator
from osculate.problems.diagnosis import measured_at, noise_near
from osculate.problems.problem import Point
from osculate.verdict import stalls
from osculate.verdict.known_curvature import Curvature, from_hessian
from osculate.verdict.probes import MOST_PROBES, NewtonStep, contradicts_slopes
from osculate.verdict.site import MARGIN, SWAMPED, Finding
from osculate.verdict.stopping import STEP_TOLERANCE
from osculate.verdict.survey import Survey
from osculate.verdict.valleys import descend

# A slope can hide nothing that matters if its leverage is under this many negligible decreases,
# times √n up to a limit. Nor can one that a solve has cut to the last share.
NEGLIGIBLE_LEVERAGE, MOST_DILUTION, SOLVED = 1e4, 30.0, 1e-6
# With this many tolerances to gain, a solve need only cut the slope to this share. One that leaves
# more, and this many negligible leverages, and more than noise can hide, is blocked.
CLEAR_GAIN, ROUGHLY_SOLVED, BLOCKED = 1e3, 1e-2, 30.0
# Nothing hides behind a step that explains this share of a value near zero; among many variables.
EXPLAINED, EXPLAINED_AMONG_MANY = 0.99, 0.5
SOFT = 1e-3  # Of the greatest effect: a variable that the stiff ones' rounding may drown.
MOST_RANDOM_PROBES = 6  # A good preconditioner leaves few directions for them to find.
RANDOM_SHARE = 0.2  # Of a long run's steps: a hard problem hides a saddle better.
EASY_RUN = 100  # Steps. If no more were needed, a few probes find any clear way down.
# Two sorted moves are twins if their gap is the first share of the gap before. By chance 1% are;
# more than the second share shows a symmetry.
TWIN_GAP, MANY_TWINS = 1e-2, 0.2
PROBES_AT_ZERO = 3  # A function that has fallen to zero exactly is seldom negative anywhere.
SECANT_ERROR = 0.3  # The share by which the last step's curvature may differ from the Hessian's.
# The accuracy of a known curvature, as a power of the precision: by exact slopes, by differences.
SECANT_POWERS = (0.85, 0.4)

CONTRACTED = 0.1  # The share of a slope, or of a promise, that Newton's step may leave.
SINGULAR_CUT = 0.05  # Toward a singular zero it leaves more of the value; else digits are cheap.
LEAST_GAIN_RATIO = 0.1  # A step that gains less of its promise has met a bend in the valley.
UNEXPECTED = 100.0  # In tolerances: a gain that shows that the point was not yet the minimum.
NEEDLESS_STEP = 1e-7  # Relative to x: a last step that is not worth its call.
WITHIN_NOISE = 30.0  # In tolerances: a promise that a search may fail to see.
OTHER_NOISE = 2.0  # A measure this far from the assumed noise calls for a new look.
BLURRING = 1e-8  # Of the value: noise that leaves differences with few digits.
EDGE_SLOPE = 1e-5  # Relative to the fall. The edge of level ground fakes this much.


class NewtonTest:
    """It takes the curvature that the run knows if that suffices, and else probes for it."""

    def __init__(self, survey: Survey) -> None:
        self.survey, self.problem, self.model = survey, survey.problem, survey.model
        self.stopping, self.probes = survey.stopping, survey.probes

    def run(self) -> Finding | None:
        """Return None if the step is negligible; else where it leads, or why it fails."""
        known = self._known_curvature()
        return None if known and self._passes_by(known) else self._by_probes()

    def _known_curvature(self) -> Curvature | None:
        """Return the tape's Hessian, or else the last steps' measure of it, if they bear it out."""
        survey, point, dot = self.survey, self.survey.point, self.survey.space.dot
        if not survey.trail.points:
            return None
        before, is_taped = survey.trail.points[-1], self.problem.derivatives == "tape"
        if is_taped and (hessian := self.model.dense_hessian(point, survey.free)) is not None:
            step = point.x - before.x  # The caller may have given a Hessian of their own.
            expected, seen = dot(step, hessian @ step), dot(step, point.gradient - before.gradient)
            is_borne_out = abs(seen - expected) <= SECANT_ERROR * expected
            return (
                from_hessian(hessian, point.gradient, survey.spans, survey.free)
                if is_borne_out
                else None
            )
        known = survey.trail.secants(point, survey.free)
        if known is None or self.model.negative_curvature(point, survey.free) is not None:
            return None
        stiffness = survey.space.total(known.effects)
        return None if contradicts_slopes(self.problem, before, point, stiffness) else known

    def _passes_by(self, known: Curvature) -> bool:
        survey, old = self.survey, self.survey.point
        if not self.stopping.is_settled(old, known.step, known.decrease):
            return False
        survey.decrease, survey.effects = known.decrease, known.effects
        error = survey.accuracy(SECANT_POWERS) * survey.space.total(known.effects)
        if known.softness <= max(survey.weak, error):
            return False
        contracts = self._take_last(known.step) is None and survey.uncontracted is None
        if contracts and survey.point is not old:
            left = survey.point.gradient @ known.root
            contracts = 0.5 * left @ left <= CONTRACTED * known.decrease
        if contracts:
            survey.is_spanned, survey.softest = True, known.flattest
        else:
            survey.point, survey.uncontracted, survey.obstructed = old, None, None
        return contracts

    def _by_probes(self) -> Finding | None:
        survey, problem, probes, point = self.survey, self.problem, self.probes, self.survey.point
        failures, newton = problem.failures, self._solve(self.model.precondition)
        if not self._is_negligible(newton) and (lower := self._descend(newton.step, 0.0)):
            if point.value - lower.value < LEAST_GAIN_RATIO * newton.decrease:
                survey.obstructed = newton.step
            return Finding(None, lower, is_obstructed=survey.obstructed is not None)
        is_misled = not (probes.is_curved or probes.is_undefined or probes.downward is not None)
        if is_misled and self._is_blocked(newton) and problem.revisions_left:
            return Finding(None, point, restart=True)  # The model has no way down at all.
        if not self._is_sound(newton):
            plain = self._solve(probes.by_metric)
            step = plain.step if probes.is_curved else probes.downward
            if not self._is_sound(plain) and (lower := self._descend(step, survey.tolerance)):
                return Finding(None, lower, restart=True)
            newton = min(plain, newton, key=lambda one: one.leverage)
        survey.step, survey.decrease = newton.step, newton.decrease
        # Slopes that have led to a value of zero are right, whatever rounding makes of the probes.
        is_vanishing = self.stopping.is_vanishing(point.value, newton.decrease)
        if is_vanishing and self._is_sound(newton) and not probes.is_undefined:
            return self._take_last(newton.step) or self._explore()  # The run often goes on.
        if restart := self._explore() or self._descend_beside_stiff(newton):
            return restart
        if self._is_sound(newton) and not (probes.is_suspect or probes.is_undefined):
            # Among many variables and without a Hessian, the step is too rough to add digits.
            is_rough = self.stopping.is_large and not problem.hessian_evaluations
            return None if is_rough and not survey.is_near_zero else self._take_last(newton.step)
        return self._explain(newton, problem.failures > failures)

    def _descend_beside_stiff(self, newton: NewtonStep) -> Finding | None:
        """The rounding of stiff variables excuses their own slopes, but not those of the others."""
        survey, probes, effects = self.survey, self.probes, self.probes.effects
        if effects is None or survey.is_near_zero or not self.problem.exact_gradient:
            return None
        soft = probes.gradient * (effects < SOFT * survey.space.largest(effects))
        if not min(probes.leverage(soft), newton.leverage) > BLOCKED * self._negligible_leverage():
            return None
        downhill = -soft * probes.sizes**2
        length = -WITHIN_NOISE * survey.tolerance / survey.space.dot(downhill, soft)
        lower = self._descend(length * downhill, MARGIN * survey.tolerance)
        point = survey.point
        if lower is None or point.value - lower.value < MARGIN * noise_near(self.problem, point):
            return None
        return Finding(None, lower, restart=True)

    def _explore(self) -> Finding | None:
        """Probe at random. Return a restart if the variables' lengths prove far too long."""
        survey, probes = self.survey, self.probes
        if self.model.negative_curvature(probes.point, survey.free) is None:
            most: float = PROBES_AT_ZERO if survey.is_near_zero else MOST_RANDOM_PROBES
            most = min(survey.allowance, most)
            is_quiet = survey.noise < self.stopping.negligible(survey.point.value)
            if is_quiet and not (survey.is_near_zero or self.stopping.is_large):
                most = max(most, RANDOM_SHARE * len(self.stopping.values))
            is_long = RANDOM_SHARE * (len(self.stopping.values) - EASY_RUN) > most
            if is_long and self._has_twins():
                most = RANDOM_SHARE * len(self.stopping.values)
            most = max(most, min(self._count_balanced(), MOST_PROBES))
            probes.explore(self.model.precondition, int(most))
        survey.take_effects()
        lengths = probes.shorter_lengths(self.stopping.first)
        return (
            None if lengths is None else Finding(None, survey.point, restart=True, lengths=lengths)
        )

    def _count_balanced(self) -> int:
        """Count the variables that symmetry holds at their start. No step has explored those."""
        point = self.probes.point
        is_balanced = (point.gradient == 0) & (point.x == self.stopping.start)
        return self.survey.space.count_nonzero(self.probes.if_free(is_balanced))

    def _has_twins(self) -> bool:
        """Say whether many variables have moved alike. No step has tried to move those apart."""
        travels = self.survey.space.to_host(abs(self.probes.point.x - self.stopping.start))
        gaps = np.diff(np.sort(travels[travels > 0]))
        is_twin = gaps[1:] <= TWIN_GAP * gaps[:-1]
        return bool(is_twin.sum() > MANY_TWINS * len(is_twin))

    def _solve(self, precondition: Operator) -> NewtonStep:
        survey, probes = self.survey, self.probes
        share = EXPLAINED_AMONG_MANY if survey.trail.is_short else EXPLAINED
        explained = share * abs(survey.point.value) if survey.is_near_zero else math.inf
        negligible, clear = self._negligible_leverage(), CLEAR_GAIN * survey.tolerance

        def is_enough(found: NewtonStep) -> bool:
            if found.decrease > explained:
                return True
            if found.decrease > clear and found.leverage < ROUGHLY_SOLVED * probes.whole:
                return True
            return found.leverage <= max(negligible, self.problem.precision * probes.stiffness)

        return probes.newton_step(precondition, is_enough, MOST_PROBES)

    def _negligible_leverage(self) -> float:
        # Among many variables, a move gains only about 1/√n of the leverage.
        survey, dilution = self.survey, min(math.sqrt(self.probes.count), MOST_DILUTION)
        small = NEGLIGIBLE_LEVERAGE * dilution * self.stopping.negligible(survey.point.value)
        return max(small, survey.noise, 0.0 if survey.is_near_zero else SOLVED * self.probes.whole)

    def _hidden_leverage(self) -> float:
        """Even against the stiffest curvature, a larger one would gain more than the noise."""
        return math.sqrt(self.survey.noise) * math.sqrt(self.probes.stiffness)

    def _is_negligible(self, newton: NewtonStep) -> bool:
        stopping, point = self.stopping, self.survey.point
        settled = stopping.is_settled(point, newton.step, newton.decrease)
        return settled or stopping.is_pinned(point, newton.step)

    def _is_blocked(self, newton: NewtonStep) -> bool:
        """Say whether a solve left a slope that matters, and that noise cannot explain."""
        probes, value = self.probes, self.survey.point.value
        rounding = cancellation(self.problem.precision, value, probes.stiffness)
        if rounding > SWAMPED * max(abs(value), self.survey.fall):
            return True
        if self.stopping.is_vanishing(value, newton.decrease):
            return False
        return (
            newton.leverage > ROUGHLY_SOLVED * probes.whole
            and newton.leverage > BLOCKED * self._negligible_leverage()
            and (newton.leverage > MARGIN * self._hidden_leverage() or probes.is_at_kink)
        )

    def _is_sound(self, newton: NewtonStep) -> bool:
        return self._is_negligible(newton) and not self._is_blocked(newton)

    def _descend(self, step: Vector | None, least: float) -> Point | None:
        point = self.survey.point
        lower, least = (
            descend(self.problem, point, step),
            max(least, self.problem.noise(point.value)),
        )
        return lower if lower and lower.value < point.value - least else None

    def _take_last(self, step: Vector) -> Finding | None:
        """Take the last Newton step, which often doubles the digits. Go on if it gains far more."""
        survey, old, dot = self.survey, self.survey.point, self.survey.space.dot
        reach, tolerance = self.stopping.reach(old, step), survey.tolerance
        if self.stopping.is_pinned(old, step) or (
            reach <= NEEDLESS_STEP and not survey.is_near_zero
        ):
            return None
        new = survey.visit(old.x + step)
        is_far = survey.is_near_zero and reach > STEP_TOLERANCE
        if not (new.value <= old.value + survey.noise and survey.is_usable(new)):
            survey.uncontracted, survey.obstructed = step, step if is_far else None
            return None
        is_regular = is_far and 0 < new.value < SINGULAR_CUT * old.value
        if is_regular or new.value < old.value - UNEXPECTED * tolerance:
            return Finding(None, new)
        survey.point = new
        if dot(new.gradient, step) < CONTRACTED * dot(old.gradient, step) < 0:
            survey.uncontracted = step
        return None

    def _explain(self, newton: NewtonStep, met_failures: bool) -> Finding | None:
        """No step leads down. Return None if noise or rounding explains that."""
        survey, problem, probes, point = self.survey, self.problem, self.probes, self.survey.point
        if (x := stalls.landing(problem, point.x, probes.gradient)) is not None:
            landed = survey.visit(x)
            if landed.value <= point.value + survey.noise and survey.is_usable(landed):
                return Finding(None, landed)
        measured, assumed = measured_at(problem, point, self.stopping.first), survey.noise
        noise = measured.at(point.value, problem.precision)
        if noise > OTHER_NOISE * assumed or OTHER_NOISE * noise < problem.noise(point.value):
            return Finding(None, point, noise=measured)
        is_zero = abs(point.value) <= problem.precision * survey.fall
        is_blocked = self._is_blocked(newton) and not is_zero
        is_slight = is_zero or newton.decrease <= WITHIN_NOISE * survey.tolerance
        # Under real noise, differences cannot tell a smaller slope from none. A kink is no noise.
        if not problem.exact_gradient and noise > BLURRING * abs(point.value):
            is_slight |= probes.whole <= self._hidden_leverage()
        is_excused = not is_blocked and (is_slight or self._is_negligible(newton))
        if problem.exact_gradient and (probes.is_suspect or not is_excused):
            downhill = -probes.gradient * probes.sizes**2
            least = EDGE_SLOPE * (survey.fall if is_zero else min(survey.fall, abs(point.value)))
            if wrong := stalls.check_slopes(problem, point, downhill, least):
                return wrong
        if is_excused and not probes.is_undefined:
            survey.uncontracted = newton.step if survey.space.largest(newton.step) > 0 else None
            return None
        promise = None if is_blocked else newton.decrease
        return stalls.stalled(point, promise, survey.noise, met_failures or probes.is_undefined)
