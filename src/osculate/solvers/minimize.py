"""The loop that runs any pair of a curvature model and a step control."""

import math
from collections.abc import Callable

from osculate.arrays.space import Vector
from osculate.problems.problem import Point
from osculate.problems.reasons import Halt, Reason, interruption
from osculate.solvers.polishing import shrink_gradient
from osculate.steps.line_search import check_runaway, search
from osculate.steps.model import Control, Model
from osculate.verdict.examiner import Examiner
from osculate.verdict.stopping import VALUE_TOLERANCE, Stopping, Tolerances

# Steps in a row that may gain less than the noise before the point is examined.
PATIENCE = 5


class Run:
    """The state of a minimization. `advance` takes one step; `finish` runs to a verdict."""

    def __init__(
        self, model: Model, control: Control, start: Point, given: Tolerances | None = None
    ) -> None:
        self.model, self.control, self.problem = model, control, model.problem
        self.stopping = Stopping(self.problem, start, given)
        self.iterations = self.idle = 0
        self.growth = self.recent_growth = math.inf
        self.move_to(start)
        self.restart()

    def move_to(self, point: Point) -> None:
        self.point, box = point, self.problem.box
        if box is None:
            self.gradient, self.free = point.gradient, None
        else:
            self.gradient, self.free = box.reduce(point.x, point.gradient)

    def restart(self) -> None:
        """Forget the curvature, so that the next step is one of gradient descent."""
        self.model.reset(self.problem.first_inverse(self.point.x, self.gradient))
        self.control.reset()

    def advance(self) -> bool:
        """Take the method's own step. False means that it sees none worth taking, or failed."""
        problem, point, gradient, free = self.problem, self.point, self.gradient, self.free
        step, slope = self.control.propose(point, gradient, free)
        if problem.box is not None:
            free, step, slope = self._respect_bounds(step, slope)
        if not -math.inf < slope < 0.0:
            return False
        value, stopping = point.value, self.stopping
        noise = problem.noise(value)
        near = -slope <= 2.0 * (noise + VALUE_TOLERANCE * abs(stopping.first - value))
        if near and self.model.informed and stopping.is_settled(point, step, -0.5 * slope):
            return False
        trial = self.control.take(point, gradient, free, step, slope)
        if trial is None:
            return False
        self.idle = 0 if value - trial.value > noise else self.idle + 1
        if problem.box is None:
            self.point, self.gradient = trial, trial.gradient
        else:
            self.move_to(trial)
        return True

    def _respect_bounds(self, step: Vector, slope: float) -> tuple[Vector | None, Vector, float]:
        """If the step relies on variables that a bound is about to stop, land them and replan.

        Otherwise the projected path would turn uphill at once (Bertsekas 1982).
        """
        point, free, box, dot = self.point, self.free, self.problem.box, self.problem.space.dot
        assert box is not None
        ahead, along = box.move(point.x, self.model.nearness, step)
        if along is step:
            return free, step, slope
        landing = self.problem.space.xp.where(along == step, 0.0, ahead - point.x)
        if dot(along, self.gradient) > 0.9 * slope:
            stopped = box.blocked(point.x, point.gradient, step, self.model.nearness)
            free, landing = ~stopped if free is None else free & ~stopped, landing * stopped
            along = self.control.propose(point, self.gradient * free, free)[0]
            step = along + landing * (1 + 1e-10)
        else:
            step = self.problem.space.xp.where(ahead == point.x, 0.0, step)
        return free, step, dot(step, self.gradient)

    def descend(self, direction: Vector, worth: float, flatness: float = 0.5) -> bool:
        """Search along a direction that is not the model's; move if it gains over `worth`."""
        point = self.point
        slope = self.problem.space.dot(direction, self.gradient)
        if not -math.inf < slope < 0:
            return False
        trial = search(self.problem, point, direction, slope, flatness)[0]
        if trial is None or not trial.value < point.value - worth:
            return False
        self.model.update(point, trial, self.free, 0.0)
        self.move_to(trial)
        return True

    def finish(self, limit: float, observe: Callable[[], None] | None = None) -> Halt:
        """Iterate until there is a reason to stop, at most `limit` times, and return it."""
        examiner, given = Examiner(self), self.stopping.given
        remember = examiner.trail.append
        try:
            self._test_given(None)
            opening = self.problem.box is not None
            while self.iterations < limit:
                old = self.point
                if opening:
                    opening = self._open()
                elif examiner.verdict is not None:
                    self._polish()
                elif self.idle > PATIENCE or not self.advance():
                    examiner.examine()
                if self.point.x is not old.x:
                    self.iterations += 1
                    remember(old)
                    if observe is not None:
                        observe()
                    if self.iterations % 32 == 0:
                        self._watch(examiner)
                if examiner.verdict is not None and not (given and given.needs_gradient):
                    return examiner.verdict
                if given is not None and self.point.x is not old.x:
                    self._test_given(old)
        except Halt as halt:
            return halt.with_traceback(None)
        except KeyboardInterrupt:
            return interruption()
        return Halt(Reason.BUDGET, f"Maximum number of iterations ({limit}) reached.")

    def _polish(self) -> None:
        """At a minimum of the values, go on toward the caller's `gtol`."""
        given = self.stopping.given
        assert given is not None
        if passed := self.stopping.given_test(None, self.point, self.gradient):
            raise Halt(Reason.CONVERGED, passed)
        if not shrink_gradient(self):
            norm = self.stopping.gradient_norm(self.point, self.gradient, given.norm)
            raise Halt(
                Reason.STALLED,
                f"This is a minimum, but rounding keeps the gradient's norm at {norm:.3g}, above "
                f"gtol = {given.gradient:g}. Raise `gtol`, or leave it out.",
            )

    def _open(self) -> bool:
        """Take a projected gradient step, which finds many bounds at once; say if more are due.

        They go on while they change which bounds hold (Moré and Toraldo 1991).
        """
        held = self.free
        if not self.descend(-self.model.scale * self.gradient, 0.0, 0.9):
            return False
        changed = self.free is not None and (held is None or bool((held != self.free).any()))
        return self.iterations == 0 or (changed and self.iterations < 3)

    def _watch(self, examiner: Examiner) -> None:
        """Look for signs of a run that would never end; for the dear ones, ever more rarely."""
        growth = check_runaway(self.problem, self.point)
        faded = abs(self.point.value) < 1e-60 * (self.stopping.first - self.point.value)
        if faded and growth > 1.05 * self.recent_growth and not self._is_collapsing():
            raise Halt(Reason.PLATEAU, "The value fades toward zero as the variables keep growing.")
        self.recent_growth = growth if faded else math.inf
        if self.iterations.bit_count() > 1:
            return
        if self.problem.evaluations > 4 * self.iterations:
            examiner.audit()
        if self.iterations >= 128:  # Rounding can slow a runaway to a crawl.
            check_runaway(self.problem, self.point, max(1e10, 1.5 * self.growth))
            self.growth = growth

    def _is_collapsing(self) -> bool:
        """Say whether a variable races to zero, which explains a fading value better."""
        x = self.point.x
        return bool(((x != 0) & (abs(x) < 1e-15 * self.problem.lengths)).any())

    def _test_given(self, old: Point | None) -> None:
        if self.stopping.given is None:
            return
        if self.stopping.given_test(old, self.point, self.gradient):
            self.move_to(self.problem.refine(self.point) or self.point)
            passed = self.stopping.given_test(old, self.point, self.gradient)
            if passed and self.model.negative_curvature(self.point, self.free) is None:
                raise Halt(Reason.CONVERGED, passed)
