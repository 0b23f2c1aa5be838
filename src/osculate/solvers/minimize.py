"""The loop that runs any pair of a curvature model and a step control."""

import math
from collections.abc import Callable

from osculate.arrays.space import Vector
from osculate.problems.problem import Point
from osculate.problems.reasons import Halt, Reason, interruption
from osculate.solvers.polishing import shrink_gradient
from osculate.steps.line_search import check_runaway, search
from osculate.steps.model import Control, Model
from osculate.verdict.certificate import certify
from osculate.verdict.probed_site import ProbedSite
from osculate.verdict.site import Finding
from osculate.verdict.stopping import Stopping
from osculate.verdict.tolerances import Tolerances, gradient_norm
from osculate.verdict.trail import Trail
from osculate.verdict.watch import MILESTONE, Watch

# Steps in a row that may gain less than the noise before the point is examined.
PATIENCE = 5
CLEAR_GAIN = 32.0  # In negligible decreases: progress that makes sharper slopes worth a new try.
NOISE_MARGIN = 100.0  # The noise is only an estimate, but a rise of this many is not chance.
LOST_START = 1e15  # Growth at which rounding swallows the start, and stops a runaway's steps.
# A step that keeps this share of its slope without the variables that reach bounds is planned anew.
KEPT_SLOPE = 0.9
OVERSHOOT = 1 + 1e-10  # It makes a variable land on its bound, and not a rounding short.
MOST_OPENINGS, OPENING_C2 = 3, 0.9  # Projected gradient steps, and their Wolfe constant.


class Run:
    """The state of a minimization. `advance` takes one step; `finish` runs to a verdict."""

    def __init__(
        self, model: Model, control: Control, start: Point, given: Tolerances | None = None
    ) -> None:
        self.model, self.control, self.problem = model, control, model.problem
        self.given = given
        self.stopping = Stopping(self.problem, self.problem.first_start or start, given is not None)
        self.iterations = self.idle = 0
        self.repeats = 0  # Examinations in a row at one value. Sharper slopes have not helped.
        self.examined_at = math.inf
        self.level_reach = 0.0  # Of an opening step that met no upward curvature to set a scale.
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
        if self.given is None:
            self.model.negligible = self.stopping.negligible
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
        near = -slope <= 2.0 * (noise + stopping.share * abs(stopping.first - value))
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
        if box.room(point.x, step) > self.model.active_margin:
            return free, step, slope
        ahead, along = box.move(point.x, self.model.active_margin, step)
        if along is step:
            return free, step, slope
        landing = self.problem.space.xp.where(along == step, 0.0, ahead - point.x)
        if dot(along, self.gradient) > KEPT_SLOPE * slope:
            stopped = box.blocked(point.x, point.gradient, step, self.model.active_margin)
            free, landing = ~stopped if free is None else free & ~stopped, landing * stopped
            along = self.control.propose(point, self.gradient * free, free)[0]
            step = along + landing * OVERSHOOT
        else:
            step = self.problem.space.xp.where(ahead == point.x, 0.0, step)
        return free, step, dot(step, self.gradient)

    def finish(self, limit: float, observe: Callable[[], None] | None = None) -> Halt:
        """Iterate until there is a reason to stop, at most `limit` times, and return it."""
        self.trail = Trail(self.problem, self.problem.first_start or self.point)
        watch = Watch(self.model, self.stopping, self.trail)
        given, remember, verdict = self.given, self.trail.append, None
        note_value = self.stopping.values.append
        try:
            self._test_given(None)
            opening = self.problem.box is not None
            while self.iterations < limit:
                old = self.point
                if opening:
                    opening = self._open()
                elif verdict is not None:
                    self._polish()
                elif self.idle > PATIENCE or not self.advance():
                    verdict = self._examine()
                if self.point.x is not old.x:
                    self.iterations += 1
                    remember(old)
                    note_value(old.value)
                    if observe is not None:
                        observe()
                    if self.iterations % MILESTONE == 0 and verdict is None:
                        self._look_back(watch)
                if verdict is not None and not (given and given.needs_gradient):
                    return verdict
                if given is not None and self.point.x is not old.x:
                    self._test_given(old)
        except Halt as halt:
            return halt.with_traceback(None)
        except KeyboardInterrupt:
            return interruption()
        return Halt(Reason.BUDGET, f"Maximum number of iterations ({limit}) reached.")

    def _examine(self) -> Halt | None:
        """The method sees no step. Return a success, raise a failure, or get it going again."""
        value = self.point.value
        has_gained = self.examined_at - value > CLEAR_GAIN * self.stopping.negligible(value)
        self.repeats = 0 if has_gained else self.repeats + 1
        self.idle, self.examined_at = 0, value
        if self.repeats < PATIENCE and (refined := self.problem.refine(self.point)):
            self.move_to(refined)
            return None
        site = ProbedSite(self.model, self.stopping, self.trail, self.point, self.free)
        return self._follow(certify(site))

    def _follow(self, finding: Finding) -> Halt | None:
        """Take up what the certificate found, and return a success or raise a failure."""
        old, new = self.point, finding.point
        if finding.noise is not None:
            self.problem.measured = finding.noise
        if finding.most_fall is not None:
            self.stopping.limit_fall(new.value, finding.most_fall)
        if new is not old:
            new = self.problem.evaluate(new.x) if new.gradient is None else new
            if not finding.restart:
                self.model.update(old, new, self.free, 0.0)
            elif new.value >= old.value:  # It went back along level ground, and must stay there.
                self.problem.best, self.problem.lowest = new, new.value
            self.move_to(new)
        if finding.restart and (new is old or finding.lengths is not None):
            self.problem.revisions_left = max(self.problem.revisions_left - 1, 0)
        if finding.restart and finding.passed:
            self.trail.mark(finding.passed)
        if finding.lengths is not None:
            self.problem.set_lengths(finding.lengths, self.problem.origin)
        if finding.reason != Reason.CONVERGED and new.value < -abs(self.stopping.first):
            check_runaway(self.problem, new, LOST_START)
        if finding.reason is None:
            self.restart() if finding.restart else self.control.reset()
            return None
        if finding.reason != Reason.CONVERGED:
            raise Halt(finding.reason, finding.message)
        return Halt(finding.reason, finding.message)

    def _polish(self) -> None:
        """At a minimum of the values, go on toward the caller's `gtol`."""
        given, problem, point = self.given, self.problem, self.point
        assert given is not None
        if passed := given.passed(problem, None, point):
            raise Halt(Reason.CONVERGED, passed)
        slack = max(problem.noise(point.value), self.stopping.negligible(point.value))
        better = shrink_gradient(self.model, point, self.free, point.value + NOISE_MARGIN * slack)
        if better is None:
            norm = gradient_norm(problem, point.x, point.gradient, given.norm)
            raise Halt(
                Reason.STALLED,
                f"This is a minimum, but rounding keeps the gradient's norm at {norm:.3g}, above "
                f"gtol = {given.gradient:g}. Raise `gtol`, or leave it out.",
                has_advice=True,
            )
        self.move_to(better)

    def _open(self) -> bool:
        """Take a projected gradient step, which finds many bounds at once; say if more are due.

        They go on while they change which bounds hold (Moré and Toraldo 1991).
        """
        point, held, direction = self.point, self.free, -self.model.scale * self.gradient
        dot, reach = self.problem.space.dot, self.stopping.reach
        if self.level_reach and (own := reach(point, direction)) > 0:
            direction *= max(self.level_reach / own, 1.0)
        if not -math.inf < (slope := dot(direction, self.gradient)) < 0:
            return False
        trial = search(self.problem, point, direction, slope, OPENING_C2)[0]
        if trial is None or not trial.value < point.value:
            return False
        self.model.update(point, trial, held, 0.0)
        step = trial.x - point.x
        is_convex = dot(step, trial.gradient - point.gradient) > 0
        self.level_reach = 0.0 if is_convex else reach(trial, step)
        self.move_to(trial)
        changed = self.free is not None and (held is None or bool((held != self.free).any()))
        return self.iterations == 0 or (changed and self.iterations < MOST_OPENINGS)

    def _look_back(self, watch: Watch) -> None:
        if finding := watch.look(self.point, self.free, self.iterations):
            self._follow(finding)
        if watch.is_crawling:
            self.idle = PATIENCE + 1

    def _test_given(self, old: Point | None) -> None:
        given, problem = self.given, self.problem
        if given is not None and given.passed(problem, old, self.point):
            self.move_to(problem.refine(self.point) or self.point)
            passed = given.passed(problem, old, self.point)
            if passed and self.model.negative_curvature(self.point, self.free) is None:
                raise Halt(Reason.CONVERGED, passed)
