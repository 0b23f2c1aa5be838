"""Run the constrained solver for any front door, and describe how it ended."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from osculate.api.advice import with_advice
from osculate.api.constraints import Constraint, Rows
from osculate.api.observers import Observer
from osculate.api.results import Result
from osculate.api.sourcing import Sources, Variables
from osculate.arrays.space import NUMPY, Array
from osculate.problems.bounds import is_free
from osculate.problems.losses import Loss
from osculate.problems.reasons import Halt, Reason, interruption
from osculate.problems.sources import Budget
from osculate.solvers.constrained.ending import Ending
from osculate.solvers.constrained.program import Iterate, Program
from osculate.solvers.constrained.sqp import Sqp
from osculate.solvers.constrained.start import begin
from osculate.tape.function import NOT_SMOOTH, Untraceable

BASE_ITERATIONS, ITERATIONS_PER_VARIABLE = 1000, 10  # The default limit.
# After these, the point that the run ended on is the one to report.
FINAL = (Reason.CONVERGED, Reason.PLATEAU, Reason.INFEASIBLE, Reason.UNBOUNDED, Reason.STOPPED)


@dataclass
class Solve:
    """One call with constraints. A front door sets these fields, and calls `finish`."""

    objective: Constraint
    constraints: list[Constraint]
    variables: Variables
    budget: Budget
    loss: Loss | None = None
    lengths: Array | None = None
    iteration_limit: float | None = None
    trials: Budget = field(default_factory=Budget)  # Of points, whatever their differences cost.
    observer: Observer | None = None
    # The caller's own test of a feasible point. It returns a message once that is passed.
    test: Callable[[Sqp], str | None] | None = None

    def __post_init__(self) -> None:
        flat = self.variables.flat
        self.constraints = [
            replace(c, jac=flat(c.jac), hess=flat(c.hess)) for c in self.constraints
        ]
        self.run: Sqp | None = None
        self.earlier = Result(nit=0, njev=0, nhev=0)  # The work of a run on a tape that failed...
        self.origin: Iterate | None = None  # ...and its start. A tail shows only beside that.

    def finish(self, describe: Callable[["Solve"], Result]) -> Result:
        """`describe` gives the state in the front door's own terms."""
        self.describe, untraced = describe, None
        try:
            with np.errstate(all="ignore"):
                halt = self._attempt(not isinstance(self.objective.jac, str))
                if halt is None:
                    untraced = self.sources.untraced() or NOT_SMOOTH
                    if self.run is not None:
                        progress = self.run.progress
                        self.origin, self.lengths = progress.start, progress.lengths
                    self.earlier, self.run = self.counts(), None
                    halt = self._attempt(False)
                assert halt is not None
                result = describe(self)
        finally:
            if self.observer:
                self.observer.close()
        names = dict.fromkeys(one.name for one in self.program.sources if one.name != "exact")
        result.update(
            success=halt.reason == Reason.CONVERGED,
            reason=halt.reason,
            message=with_advice(halt.reason, halt.message, halt.has_advice),
            method="sqp",
            derivatives=" and ".join(names),
            untraced=untraced or self.sources.untraced(),
        )
        if self.run is not None:
            result["active_normals"] = self.point.jacobian.sparse_rows(
                self.rows.limits.binding(self.multipliers)
            )
        return result

    def _attempt(self, may_trace: bool) -> Halt | None:
        """Return None if a tape proved unfaithful. `variables.x` is then where to go on."""
        variables = self.variables
        sources = Sources([self.objective, *self.constraints], variables, self.budget, may_trace)
        sources.require_room()
        self.sources = sources
        head, self.rows = sources.parts[0].stop, Rows(self.constraints, sources.parts[1:])
        if self.loss is None and head != 1:
            raise ValueError(
                f"`fun` must return one real number, not {head}. Pass jac=True if it returns its "
                "gradient too, or use `least_squares` if it returns residuals."
            )
        self.program = Program(
            sources.sources, sources.sizes, head, self.rows.limits, self.loss, self.trials
        )
        start = self.end = self.program.assess(variables.x, sources.real_outputs(variables.x))
        halt: Halt | None
        try:
            halt = self._run(start)
        except Untraceable:
            halt = None
        if not sources.has_tape:
            return halt
        point, is_unbounded = self.point, halt is not None and halt.reason is Reason.UNBOUNDED
        outputs, halt = sources.confirm(point.x, point.outputs, halt)
        real = self.program.assess(point.x, outputs)
        if halt:
            point.outputs, point.violations = real.outputs, real.violations
            point.value = real.value
            return halt
        if abs(real.value) < math.inf and not is_unbounded:
            variables.x = point.x
        return None

    def _run(self, start: Iterate) -> Halt:
        limit, ending = self.iteration_limit, None
        if limit is None:
            limit = BASE_ITERATIONS + ITERATIONS_PER_VARIABLE * len(start.x)
        try:
            self.run = begin(self.program, start, self.variables.bounds, self.lengths)
            if self.origin is not None:
                self.run.progress.count_from(self.origin)
            ending = Ending(self.run, self.rows.name)
            halt = ending.finish(limit - self.earlier.nit, self._observe)
        except Halt as early:
            halt = early
        except KeyboardInterrupt:
            halt = interruption()
        if ending and halt.reason not in FINAL:
            ending.retreat()
        return halt

    def _observe(self) -> Halt | None:
        run, observer = self.run, self.observer
        assert run is not None
        if observer and (run.iterations or not self.earlier.nit):
            tell = observer.notify if run.iterations else observer.record
            tell(lambda: self.describe(self), lambda: NUMPY.largest(self.lagrangian_gradient()))
        if not self.test or run.feasibility.violated() is not None:
            return None
        return Halt(Reason.CONVERGED, message) if (message := self.test(run)) else None

    @property
    def point(self) -> Iterate:
        return self.run.point if self.run else self.end

    @property
    def gradient(self) -> Array:
        return self.point.gradient if self.run else self.point.x * math.nan

    @property
    def multipliers(self) -> Array:
        return (
            self.run.step.multipliers
            if self.run and self.is_planned
            else self.point.violations * math.nan
        )

    @property
    def is_planned(self) -> bool:
        return hasattr(self.run, "step")

    def lagrangian_gradient(self) -> Array:
        """Return the part of it that no bound holds."""
        if self.run is None:
            return self.gradient
        gradient = self.gradient + self.point.jacobian.transposed_dot(self.multipliers)
        return gradient * is_free(self.point.x, gradient, *self.variables.bounds)

    def counts(self) -> Result:
        earlier, program = self.earlier, self.program
        return Result(
            nit=earlier.nit + (self.run.iterations if self.run else 0),
            nfev=self.budget.spent,
            njev=earlier.njev + program.jacobians,
            nhev=earlier.nhev + program.hessians,
        )

    def state(self, **own: Any) -> Result:
        """Return what every front door reports, with its `own` fields."""
        return Result(
            x=self.variables.export(self.point.x),
            **own,
            **self.counts(),
            multipliers=self.variables.array(self.multipliers + 0.0),
            constr_violation=float(self.point.violations.max(initial=0.0)),
            optimality=NUMPY.largest(self.lagrangian_gradient()),
        )
