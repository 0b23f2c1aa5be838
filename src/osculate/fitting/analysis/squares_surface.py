"""The cost of a least-squares fit, as profiles explore it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from osculate.arrays.space import Array
from osculate.derivatives.noise import noise_around
from osculate.fitting.constrained import Constraints, minimum_in, solve_within
from osculate.fitting.groups.curve import grouped_inverse
from osculate.problems.losses import FOR_ERRORS, Loss
from osculate.problems.parameters import Parameters
from osculate.problems.reasons import Reason
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.sensitivity.surfaces import Local, Minimum, Spring, Surface
from osculate.solvers.squares.run import linearized, run


class SquaresSurface(Surface):
    def __init__(self, fit: Any, problem: SquaresProblem, constraints: Constraints) -> None:
        self.fitted, self.parameters, self.constraints = problem, problem.parameters, constraints
        self.problem = problem.exploring()
        self.options, self.is_constrained = fit.options.auxiliary(), bool(fit.active)
        uncertainty, self.is_grouped = fit.uncertainty, bool(fit.groups)
        self.has_full_rank = uncertainty.cutoff == 0 and not (self.is_grouped or fit.active)
        # Under a robust loss the Hessian is JᵀJ over this factor.
        self.inverse_scale = uncertainty.variance / (uncertainty.cost_variance or math.nan)

    def noise(self, x: Array) -> float:
        residuals = self.problem.residuals(x.copy())
        noise = noise_around(self.problem.residuals, x, abs(x), self.parameters.clip, residuals)
        return noise * float(np.linalg.norm(residuals))

    def local(self, x: Array) -> Local | None:
        problem = self.problem
        outcome = linearized(problem, self.parameters.starting_at(x), self.options)
        if not outcome.cost < math.inf:
            return None
        inverse: Any
        if self.is_grouped:
            weights = problem.loss.weigh(outcome.residuals, FOR_ERRORS)[2]
            inverse = grouped_inverse(self.fitted, outcome, weights)[0]
            if inverse.lost.any():
                return None
        elif outcome.full_rank:
            inverse = outcome.inverse
        else:
            return None
        # The solver may have begun a hair's breadth from x.
        cost = outcome.cost + outcome.gradient @ (x - outcome.x)
        return Local(cost, outcome.gradient, lambda vector: self.inverse_scale * (inverse @ vector))

    def minimum(self, parameters: Parameters, springs: Sequence[Spring]) -> Minimum:
        problem = _with_springs(self.problem, springs) if springs else self.problem
        outcome = run(problem, parameters, self.options)
        if outcome.cost < math.inf and not self.allows(outcome.x):
            result = solve_within(problem, parameters, self.options, self.constraints)
            return minimum_in(result, "cost")
        is_regular = outcome.full_rank or not self.has_full_rank
        is_spent = outcome.reason == Reason.BUDGET
        return Minimum(outcome.cost, outcome.x, outcome.noise, is_regular, is_spent)


class _PlainAtTheEnd(Loss):
    """A loss for all but the last residuals, which are simply squared."""

    is_linear, number = False, -1

    def __init__(self, loss: Loss, count: int) -> None:
        super().__init__(loss.scale)
        self.loss, self.count = loss, count

    def weigh(self, residuals: Array, floor: float) -> tuple[float, Array, Array | None]:
        cost, local, weights = self.loss.weigh(residuals[: self.count], floor)
        assert weights is not None
        rest = residuals[self.count :]
        weights = np.append(weights, np.ones(len(rest)))
        return cost + 0.5 * float(rest @ rest), np.append(local, rest), weights


def _with_springs(problem: SquaresProblem, springs: Sequence[Spring]) -> SquaresProblem:
    data, loss, pattern = problem.residuals, problem.loss, problem.pattern
    residuals = Residuals(lambda x: np.append(data(x), [spring(x) for spring in springs]))
    if pattern is not None:
        rows = np.zeros((len(springs), pattern.shape[1]), bool)
        for row, spring in zip(rows, springs, strict=True):
            row[spring.coordinate.support] = True
        pattern = scipy.sparse.vstack([pattern, scipy.sparse.csc_array(rows)], format="csc")
    loss = loss if loss.is_linear else _PlainAtTheEnd(loss, data.count)
    return replace(
        problem, residuals=residuals, loss=loss, pattern=pattern, tape=None, jacobian=None
    )
