"""When a method sees no step worth taking: find one for it, or say why there is none."""

from __future__ import annotations

import math
from collections import deque
from typing import TYPE_CHECKING

from osculate.arrays.space import Vector
from osculate.problems.diagnosis import inward_direction, slope_conflict, update_noise
from osculate.problems.problem import Point
from osculate.problems.reasons import Halt, Reason
from osculate.steps.line_search import MAX_NEWTON_STEP
from osculate.verdict.plateaus import find_plateau
from osculate.verdict.survey import MOST_PROBES, Survey
from osculate.verdict.valleys import Valley

if TYPE_CHECKING:
    from osculate.solvers.minimize import Run

MOST_REVISIONS = 20  # Of the variables' lengths. They take no step, so no other limit counts them.


class Examiner:
    """Each call of `examine` moves the run, improves what it knows, or sets the verdict."""

    def __init__(self, run: Run) -> None:
        self.run, self.problem = run, run.problem
        self.start, self.had_effect = run.point.x, run.point.gradient != 0
        # The last iterates, where their memory is no matter.
        self.trail: deque[Point] = deque(maxlen=32 * (len(self.start) <= MOST_PROBES))
        self.verdict: Halt | None = None
        self.noise_measured_at: Vector = None
        self.revisions_left = MOST_REVISIONS

    def examine(self) -> None:
        run, problem = self.run, self.problem
        if refined := problem.refine(run.point):
            run.move_to(refined)
            return
        point, failures, run.idle = run.point, problem.failures, 0
        known_way_down = run.model.negative_curvature(point, run.free)
        survey = Survey(run.model, run.stopping, point, run.gradient, run.free)
        worth = max(min(survey.worth, 1e-3 * abs(point.value)), survey.noise)
        if known_way_down is not None and self._escape(known_way_down, worth):
            return
        survey.find_newton_step()
        settled = run.stopping.is_settled(point, survey.step, survey.decrease)
        settled = settled or run.stopping.is_pinned(point, survey.step)
        if (survey.blocked or not settled) and self._follow(survey):
            return
        # At a singular minimum the curvature changes within a probe, which spoils the solve.
        survey.blocked &= not (survey.slight or run.stopping.has_vanished(point.value))
        settled = settled and not survey.blocked
        survey.find_way_down()
        if self._revise_lengths(survey.overlong(), survey.sizes, 0.1):
            return
        worth = max(worth, 2 * survey.decrease * settled)  # Any direction might pick that up.
        if survey.downward is not None and self._escape(survey.downward, worth):
            return
        doubtful = survey.suspect or survey.undefined or not survey.complete
        doubtful = doubtful or (survey.partial and survey.is_noisy)
        cornered = not survey.size and point.value < run.stopping.first
        if settled and not doubtful and (survey.curved or cornered):
            self._conclude(survey)
        elif not (self._land(survey) or self._fall_back(survey) or self._learn_noise()):
            self._explain(survey, settled, problem.failures > failures)

    def audit(self) -> None:
        """Check the gradient of a run that struggles: a wrong one can creep on for very long."""
        problem, point = self.problem, self.run.point
        if not problem.exact_gradient:
            return
        direction = inward_direction(problem, point.x, 3)
        ahead = slope_conflict(problem, point, direction)
        behind = ahead and slope_conflict(problem, point, -direction)
        # At a kink the two slopes would differ, and the run may well get past it.
        if ahead and behind and math.isclose(ahead[1], -behind[1], rel_tol=1e-3):
            self._reject_gradient(ahead, "it is wrong")

    def _reject_gradient(self, slopes: tuple[float, float], cause: str) -> None:
        if not self.problem.distrust_gradient():
            claim = "The gradient gives a slope of {:.3g} where the values give {:.3g}"
            raise Halt(Reason.BAD_GRADIENT, f"{claim.format(*slopes)}: {cause}.")

    def _revise_lengths(self, which: Vector | None, known: Vector, factor: float) -> bool:
        """Give the marked variables a multiple of a `known` length, and start the model afresh."""
        problem = self.problem
        if which is None or not self.revisions_left:
            return False
        self.revisions_left -= 1
        lengths = problem.space.xp.where(which, factor * known, problem.lengths)
        problem.set_lengths(lengths, problem.origin)
        self.run.restart()
        return True

    def _follow(self, survey: Survey) -> bool:
        """Search along the Newton step; if its solve was blocked, along other ways down too."""
        run = self.run
        if survey.blocked and survey.downward is None and self._fall_back(survey):
            return True
        step = survey.step
        if not self.problem.exact_gradient:
            reach = self.problem.space.largest(step / self.problem.spans(run.point.x))
            step = step * (MAX_NEWTON_STEP / reach) if reach > MAX_NEWTON_STEP else step
        moved = run.descend(step, survey.noise)
        if survey.blocked and survey.downward is not None:
            reach = run.stopping.reach(run.point, survey.downward)
            moved |= run.descend(survey.downward * (1e-3 / reach), survey.noise)
        if moved:
            run.control.reset()
        return moved

    def _escape(self, direction: Vector, worth: float) -> bool:
        """Try both ways along a direction with no upward curvature, from near to far."""
        run, problem, point = self.run, self.problem, self.run.point
        direction = direction / problem.space.largest(direction / problem.spans(point.x))
        if problem.space.dot(direction, run.gradient) > 0:
            direction = -direction
        for way in (direction, -direction):
            for length in (1e-3, 1e-1, 1.0, 1e-6):
                trial = self._visit(length * way)
                if trial.value < point.value - worth and self._accept(trial):
                    run.descend(length * way, 0.0)
                    run.control.reset()
                    return True
        return False

    def _visit(self, step: Vector) -> Point:
        point, problem = self.run.point, self.problem
        ceiling = point.value + 2 * problem.noise(point.value)
        return problem.evaluate(problem.inside(point.x + step), ceiling)

    def _accept(self, trial: Point) -> bool:
        usable = (
            trial.gradient is not None and self.problem.space.largest(trial.gradient) < math.inf
        )
        if usable:
            self.run.move_to(trial)
        return usable

    def _land(self, survey: Survey) -> bool:
        """Put variables on a bound that only rounding keeps them from: it would cut every step."""
        problem, point = self.problem, self.run.point
        if problem.box is None:
            return False
        downhill = -problem.space.xp.sign(self.run.gradient)
        step = 100 * problem.precision * problem.spans(point.x) * downhill
        unblocked = problem.box.move(point.x, 1.0, step)[1]
        if unblocked is step:
            return False
        trial = self._visit(step - unblocked)
        return trial.value <= point.value + survey.noise and self._accept(trial)

    def _fall_back(self, survey: Survey) -> bool:
        """Try plain gradient descent, and start the model afresh if that does better."""
        run, space = self.run, self.problem.space
        sizes = self.problem.sizes(run.point.x)
        weighted = sizes * run.gradient
        peak = space.largest(weighted)
        if not peak > 0 or not run.descend(weighted * (-1e-3 / peak) * sizes, survey.worth):
            return False
        run.restart()
        return True

    def _learn_noise(self) -> bool:
        if self.noise_measured_at is self.run.point.x:
            return False
        self.noise_measured_at = self.run.point.x
        largest = max(abs(self.run.stopping.first), abs(self.run.point.value))
        if self.run.point.value == 0:  # The edge of a region of zeros is not noise.
            largest = 10 * self.problem.measured_noise
        return update_noise(self.problem, self.run.point, largest)

    def _conclude(self, survey: Survey) -> None:
        """Take the last Newton step, which is known already and often doubles the digits."""
        run, point = self.run, self.run.point
        if (point.x + survey.step != point.x).any():
            trial = self._visit(survey.step)
            if trial.value <= point.value + survey.noise and self._accept(trial):
                if trial.value < point.value - 100 * survey.worth:
                    return
                if self._is_degenerate(point, trial) and self._overshoot(survey):
                    return
        if self.trail and survey.free is None:  # The run itself may have followed a valley.
            level = point.value + 1e5 * survey.worth
            old = next((one for one in self.trail if one.value <= level), self.trail[-1])
            survey.note_curvature(point.x - old.x, point.gradient - old.gradient)
        valley = Valley(survey, run.point)
        if survey.is_noisy and (lower := valley.lower_point()) and self._accept(lower):
            return
        plateau = find_plateau(valley, self.start, self.had_effect)
        # A slope that is too slight to matter still shows that this is not yet the plateau.
        gain = survey.noise if plateau else survey.worth
        if self._take_best(gain, 2 if survey.is_noisy else 10 if plateau else 100):
            return
        if plateau and self._revise_lengths(plateau.cramped, valley.spans, 30.0):
            return
        if plateau:
            raise Halt(Reason.PLATEAU, f"The run ended on a plateau, where {plateau.description}.")
        self.verdict = Halt(
            Reason.CONVERGED,
            f"Found a local minimum: the decrease left is about {survey.decrease:.1e}, "
            f"at a value of {run.point.value:.6g}.",
        )

    def _take_best(self, gain: float, margin: float) -> bool:
        """Go to a lower point that was met in passing, if a second call bears out a `gain`."""
        best, value = self.problem.best, self.run.point.value
        if not (best and best.value < value - margin * gain):
            return False
        again = self.problem.evaluate(best.x)
        return again.value < value - gain and self._accept(again)

    def _is_degenerate(self, old: Point, new: Point) -> bool:
        """Say whether a Newton step left much of the slope, as it does where curvature fades."""
        dot, step = self.problem.space.dot, new.x - old.x
        return dot(new.gradient, step) < 0.1 * dot(old.gradient, step) < 0

    def _overshoot(self, survey: Survey) -> bool:
        """Look beyond a flat point: Newton's method closes in on that of x³ as on a minimum."""
        point = self.run.point
        trial = self._visit(survey.step * (1e-2 / self.run.stopping.reach(point, survey.step)))
        return trial.value < point.value - survey.worth and self._accept(trial)

    def _explain(self, survey: Survey, settled: bool, met_failures: bool) -> None:
        """No direction leads down. Decide whether that makes this a minimum."""
        run, problem, point = self.run, self.problem, self.run.point
        fall = run.stopping.first - point.value
        zero = abs(point.value) <= problem.precision**2 * fall
        if problem.exact_gradient:
            steepest = -run.gradient * problem.sizes(point.x) ** 2
            for direction in (steepest, inward_direction(problem, point.x, 3)):
                conflict = slope_conflict(problem, point, direction)
                # At the edge of a region of zeros, the values fake a slight slope.
                if conflict and max(map(abs, conflict)) > 1e-6 * fall * zero:
                    self._reject_gradient(conflict, "it is wrong, or the function has a kink here")
                    return
        promising = not settled and survey.decrease > 30 * survey.noise
        misled = survey.blocked or survey.partial or promising or not survey.curved
        plain = survey.without_model() if survey.size and misled else None
        if plain and plain.curved and not plain.blocked:
            if run.descend(plain.step, plain.worth):
                return
            survey, settled = plain, plain.decrease <= plain.worth
        sloped = problem.space.dot(abs(run.gradient), problem.sizes(point.x)) > 1e4 * survey.worth
        if survey.undefined or (met_failures and (not settled or (sloped and not survey.curved))):
            raise Halt(Reason.NOT_FINITE, "Every way down leads to NaN or infinite values.")
        if survey.size and not survey.curved and not point.value < run.stopping.first:
            raise Halt(Reason.PLATEAU, "The function is flat around the start.")
        unfinished = survey.blocked or (sloped and not survey.curved)
        if unfinished and not zero:
            raise Halt(Reason.STALLED, "No step lowers the value, though the gradient is not zero.")
        if not (zero or settled or survey.decrease <= 30 * survey.noise):
            raise Halt(
                Reason.STALLED,
                f"No step lowers the value, though the derivatives promise {survey.decrease:.1e} "
                f"against noise of {survey.noise:.1e}.",
            )
        self._conclude(survey)
