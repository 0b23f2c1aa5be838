"""A negative log-likelihood, as profiles explore it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from osculate.arrays.space import Array
from osculate.derivatives.noise import noise_around
from osculate.fitting.constrained import Constraints, minimum_in
from osculate.fitting.fit import Fit
from osculate.fitting.likelihood import Likelihood
from osculate.problems.parameters import Parameters
from osculate.sensitivity.surfaces import Local, Minimum, Spring, Surface
from osculate.tape.branch import Branch
from osculate.tape.function import TracedFunction, Untraceable, trace_function

# A forward difference in standard errors. Its known curvature is taken off, so it may be long.
STEP = 1e-4


class LikelihoodSurface(Surface):
    def __init__(self, fit: Fit, problem: Likelihood, constraints: Constraints) -> None:
        self.fit, self.fitted, self.parameters = fit, problem, problem.parameters
        self.constraints, self.is_constrained = constraints, bool(fit.active)
        self.problem, self.free = problem.exploring, self.parameters.movable
        # On a bound, or where the data leave a parameter open, the Hessian is no guide.
        self.is_regular = bool(np.isfinite(fit.covariance).all())

    @cached_property
    def tape(self) -> TracedFunction | None:
        """The fit has checked this function's tape. It is kept for the thread's next profile."""
        kept, fit = self.fitted.tapes, self.fit
        if fit.derivatives == "tape" and not hasattr(kept, "tape"):
            inside = self.fitted.parameters.clip
            kept.tape = trace_function(self.fitted.of_vector, fit.x, inside=inside)
        return kept.tape if fit.derivatives == "tape" and kept.tape.obstacle is None else None

    @cached_property
    def axes(self) -> Array:
        """Steps of one standard error, along which the Hessian is the identity, as rows."""
        free = self.free
        axes = np.zeros((np.count_nonzero(free), len(free)))
        axes[:, free] = np.linalg.cholesky(self.fit.covariance[np.ix_(free, free)]).T
        return axes

    def noise(self, x: Array) -> float:
        return noise_around(self.problem.cost, x, abs(x), self.parameters.clip)

    def local(self, x: Array) -> Local | None:
        if not self.is_regular:
            return None
        if self.tape is not None:
            try:
                cost, gradient = self.tape.on_branch(Branch.value_and_gradient, x)
                return Local(cost, gradient * self.free, None)
            except Untraceable:
                self.tape = None
        cost, nearby = self.problem.cost(x), x + STEP * self.axes
        if not (self.parameters.clip(nearby) == nearby).all():
            return None
        slopes = (np.array([self.problem.cost(one) for one in nearby]) - cost) / STEP - 0.5 * STEP
        gradient, free = np.zeros(len(x)), self.free
        gradient[free] = np.linalg.solve(self.axes[:, free], slopes)
        return Local(cost, gradient, None)

    def minimum(self, parameters: Parameters, springs: Sequence[Spring]) -> Minimum:
        result = self.problem.minimized(parameters, self.constraints, springs, {"progress": False})
        return minimum_in(result, "fun")
