"""Dense least squares on a black box, where each Jacobian costs a call for every variable."""

import math
from typing import Any

import numpy as np

from osculate.arrays.space import Array, dot
from osculate.compiled.kernels import kernel, vector_kernel
from osculate.solvers.squares.called import CalledDenseDescent
from osculate.solvers.squares.descent import CONVERGED, RUNNING, STALLED
from osculate.solvers.squares.vectors import NORMS, SCALE, TRIAL, X

REVIEW = 8  # Iterations between looks at whether a run still gets anywhere.
CLOSE = 0.3  # Standard errors. A rough function counts as converged this near to its minimum.


@vector_kernel
def _extrapolate(out: Array, columns: Array, vectors: Array, change: Array) -> bool:
    """Carry the Jacobian to the end of a step, as a parabola through its ends says, if it is mild.

    This is twice Broyden's update. `change` is that of the residuals, and is overwritten.
    """
    v, whole, squared = vectors, dot(change, change), 0.0
    for j in range(len(columns)):
        step = v[TRIAL, j] - v[X, j]
        squared += (step * v[SCALE, j]) ** 2
        for i in range(change.size):
            change[i] -= step * columns[j, i]
    for j in range(len(columns)):
        weight = 2 * (v[TRIAL, j] - v[X, j]) * v[SCALE, j] * (v[SCALE, j] / squared)
        for i in range(change.size):
            out[j, i] = columns[j, i] + weight * change[i]
    return dot(change, change) < 0.1 * whole


@kernel
def _condition(vectors: Array, triangle: Array) -> float:
    """Estimate the condition number of the scaled Jacobian, by its least pivot."""
    worst = 1.0
    for j in range(len(triangle)):
        if vectors[NORMS, j] > 0:
            worst = max(worst, vectors[NORMS, j] / abs(triangle[j, j]))
    return worst


class DifferencedDescent(CalledDenseDescent):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.mark = 0, 0, math.inf  # The iterations, evaluations and cost at the last review.
        self.is_rough = False  # Whether the function's jumps ended the run, close to a minimum.
        self.close_at = math.inf  # The cost where a Jacobian that proved right promised little.
        self.carried = False  # Whether the Jacobian is only extrapolated from the last point.

    def advance(self) -> int:
        verdict = self._review()
        verdict = super().advance() if verdict == RUNNING else verdict
        if verdict == RUNNING or not self.carried:
            return verdict
        self.carried = False
        self.relinearize()
        self.resume(self.settings)
        return RUNNING

    def move(self, cost: float, linearize: bool) -> bool:
        """While the cost falls fast, every other Jacobian can do without differences."""
        if linearize:
            fast = cost < 0.5 * self.cost and len(self.triangle) > 2 and self.loss.is_linear
            steady = fast and not self.carried and _condition(self.vectors, self.triangle) < 30
            self.carried = steady and self._carry()
        return super().move(cost, linearize)

    def _carry(self) -> bool:
        columns = self.jacobian.T
        out, change = np.empty_like(columns), self.measured - self.residuals
        mild = _extrapolate(out, columns, self.vectors, change)
        self.pending = out.T if mild else None
        return mild

    def _variance(self) -> float:
        return 2 * self.cost / max(len(self.residuals) - len(self.triangle), 1)

    def commit(self, cost: float, predicted: float, noise: float) -> bool:
        """Note when the minimum is near: once the run sits on a jump, differences cannot tell."""
        borne_out = abs(self.cost - cost - predicted) < 0.5 * predicted and not self.carried
        if borne_out and (left := self.triangle[:, -1]) @ left < CLOSE**2 * self._variance():
            self.close_at = self.cost
        return super().commit(cost, predicted, noise)

    def _review(self) -> int:
        """A rough function, such as an adaptive integrator's, lets steps gain nothing for ever."""
        iterations, evaluations, cost = self.mark
        if self.iterations >= iterations + REVIEW:
            self.mark = self.iterations, self.evaluations, self.cost
            variance = self._variance()
            tries, fall = (self.evaluations - evaluations) / REVIEW, cost - self.cost
            if tries > 2 and fall < 1e-3 * variance:
                left = self.solve(0.0)
                if tries > 3 or fall < left:
                    was_close = self.close_at - self.cost < variance
                    self.is_rough = was_close or left < 0.5 * CLOSE**2 * variance
                    return CONVERGED if self.is_rough else STALLED
        return RUNNING

    def is_negligible(self, predicted: float) -> bool:
        """Differences are dear, so the tolerance follows the digits that the variables have."""
        rate = self.rate(predicted)
        left = predicted * rate / max(self.tolerance * self.cost, 1e-300)
        if self.cutoff <= 1e-8 or not self.iterations or not 0.01 < left <= 1e4:
            return super().is_negligible(predicted)
        return self.reach() * math.sqrt(rate) <= 7e-7

    def conclude(self, predicted: float, noise: float) -> int:
        """Where convergence is slow, the secant makes the last step better at no cost in calls."""
        slow = self.iterations > 1 and not self.carried and predicted > 1e-3 * self.promised
        return super().conclude(self.accelerate(predicted) if slow else predicted, noise)

    def needs_sharper_jacobian(self, error: float) -> bool:
        condition = _condition(self.vectors, self.triangle)
        if self.is_rough and error * condition < 1e-5:
            return False
        effects = abs(self.vectors[NORMS] * self.vectors[X]).tolist()
        spread = condition * math.sqrt(dot(self.residuals, self.residuals))
        least = max(min(filter(None, effects), default=0.0), spread)
        return error * condition > 1e-5 or error * condition * spread > 1e-7 * least
