"""The loop of `minimize`, taken an iteration at a time on a function that may change."""

from torch import Tensor

from osculate.curvature.conjugate import Conjugate
from osculate.curvature.lbfgs import LimitedBfgs
from osculate.problems.problem import Point
from osculate.problems.reasons import Halt, Reason
from osculate.solvers.minimize import Run
from osculate.steps.line_search import LineSearch
from osculate.steps.model import Model
from osculate.torch.closure_problem import ClosureProblem
from osculate.torch.status import Verdict
from osculate.verdict.tolerances import Tolerances
from osculate.verdict.trail import Trail

# The certificate takes a value for zero if it is tiny beside the fall so far. Random weights on
# large inputs start so high that any value would be, so the fall counts only up to this multiple.
MOST_FALL = 1e8
PROBE_PAIRS = 10


class SteppedRun(Run):
    problem: ClosureProblem

    def __init__(self, model: Model, start: Point) -> None:
        # With tolerances given, though none is set, the run goes on by slopes where values tie.
        super().__init__(model, LineSearch(model), start, Tolerances())
        self.trail = Trail(self.problem, start)

    def resume(self, start: Point) -> None:
        self.stopping.first = max(self.stopping.first, start.value)
        self.move_to(start)

    def advance_or_restart(self) -> bool:
        """Take the model's step, or failing that one of gradient descent."""
        if not self.model.informed:  # Its first guess may stem from another batch.
            self.restart()
        if self.advance():
            return True
        if not self.model.informed:
            return False
        self.restart()
        return self.advance()

    def retreat(self, x: Tensor) -> bool:
        """Start afresh from `x` if the loss is lower there, and say whether it was."""
        problem = self.problem
        there = problem.evaluate(problem.inside(x))
        if not (there.value < self.point.value and there.gradient.isfinite().all()):
            return False
        problem.closure.keep()
        self.move_to(there)
        self.restart()
        return True

    def examine(self) -> Verdict | None:
        """Return the certificate's verdict, or None if it found a way to go on."""
        # A weight on a large input is small in earnest, and so must the probes of it be.
        self.problem.set_lengths(self.problem.lengths, self.point.x)
        self.stopping.limit_fall(self.point.value, MOST_FALL)
        model = self.model
        if isinstance(model, Conjugate):  # The probes need a model that learns from them.
            self.model = LimitedBfgs(self.problem, PROBE_PAIRS, rescale=False)
            self.restart()
        try:
            halt = self._examine()
        except Halt as failure:
            if failure.reason is Reason.UNBOUNDED:
                raise
            halt = failure
        finally:
            self.model = model
        return None if halt is None else (halt.reason, halt.message)
