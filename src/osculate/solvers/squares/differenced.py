"""When to stop, and when to skip differences, where a Jacobian costs a call for every variable."""

import math
from collections.abc import Callable

from osculate.arrays.space import NUMPY, TINY, Array, dot
from osculate.compiled.kernels import kernel
from osculate.derivatives.noise import ZOOM, roughness
from osculate.solvers.squares.called import DifferencedSource
from osculate.solvers.squares.dense import DenseQR
from osculate.solvers.squares.descent import CONVERGED, RUNNING, SLOW, STALLED
from osculate.solvers.squares.noise_checked import NoiseCheckedDescent
from osculate.solvers.squares.vectors import BOUNDS, NORMS, STEP, X

# A Jacobian is extrapolated only while a step leaves less than this share of the cost, with more
# variables than these, and at a condition number that does not magnify its error beyond use.
FAST, FEW_VARIABLES, WELL_CONDITIONED = 0.5, 2, 30
REVIEW = 8  # Iterations between looks at whether a run still gets anywhere.
CLOSE = 0.3  # Standard errors. A rough function counts as converged this near to its minimum.
# At a review, a run is stuck if it gained less than this share of the variance, with more than the
# first number of tries for each step; or more than the second, whatever it still promises.
LEAST_PROGRESS, SOME_TRIES, MANY_TRIES = 1e-3, 2, 3
JAGGED_REACHES = (1e-5, 1e-2)  # The least and the most that a look for jumps spans, relative to x.
JAGGED = 1e-3  # Jumps matter if they could change the cost by this share of what a step promises.
BORNE_OUT = 0.5  # The share by which a step's gain may miss its prediction.
# With differences, the last step should leave this relative error in x. That test applies from this
# cutoff on, and while the decrease left is between these multiples of the tolerance.
LAST_DIGITS, COARSE_CUTOFF, BORDERLINE = 7e-7, 1e-8, (0.01, 1e4)
# Forward differences serve while their error, times the condition number, is below the first of
# these, and moves no variable by the second share of itself.
SAFE_ERROR, SAFE_SHIFT = 1e-5, 1e-7


def is_jagged(
    cost: Callable[[Array], float], x: Array, step: Array, bounds: Array, promise: float
) -> bool:
    """Say whether jumps in the residuals, and not their curvature, spoil a step from x."""
    sizes = abs(x) + abs(step)
    reach = NUMPY.largest(step[sizes > 0] / sizes[sizes > 0]) if step.any() else 1.0
    span = step * min(max(reach, JAGGED_REACHES[0]), JAGGED_REACHES[1]) / reach

    def jumps(span: Array) -> float:
        first, last = (x - span).clip(*bounds), (x + span).clip(*bounds)
        return roughness(lambda share: cost(first + share * (last - first)), cost(first.copy()))

    wide = jumps(span)
    return wide > JAGGED * promise and jumps(span / ZOOM) > wide / ZOOM**2


@kernel
def _condition(vectors: Array, r_factor: Array) -> float:
    """Estimate the condition number of the scaled Jacobian, by its least pivot."""
    worst = 1.0
    for j in range(len(r_factor)):
        if vectors[NORMS, j] > 0:
            worst = max(worst, vectors[NORMS, j] / abs(r_factor[j, j]))
    return worst


class DifferencedDescent(NoiseCheckedDescent):
    source: DifferencedSource
    solver: DenseQR
    mark = 0, 0, math.inf  # The iterations, evaluations and cost at the last review.
    is_rough = False  # Whether the function's jumps ended the run, close to a minimum.
    close_at = math.inf  # The cost where a Jacobian that proved right promised little.

    def advance(self) -> int:
        verdict = self._review()
        verdict = super().advance() if verdict == RUNNING else verdict
        if verdict == RUNNING or not self.extrapolated:
            return verdict
        self.extrapolated = False
        self.relinearize()
        self.resume(self.settings)
        return RUNNING

    def move(self, cost: float, linearize: bool) -> bool:
        """While the cost falls fast, every other Jacobian can do without differences."""
        if linearize:
            fast = cost < FAST * self.cost and self.source.loss.is_linear
            due = fast and not self.extrapolated and self.vectors.shape[1] > FEW_VARIABLES
            steady = due and _condition(self.vectors, self.solver.r_factor) < WELL_CONDITIONED
            self.extrapolated = steady and self.source.extrapolate()
        return super().move(cost, linearize)

    def _cost_at(self, x: Array) -> float:
        return self.source.loss.cost(self.source.function(x))

    def _variance(self) -> float:
        return 2 * self.cost / max(len(self.source.residuals) - self.vectors.shape[1], 1)

    def commit(self, cost: float, predicted: float, noise: float) -> bool:
        """Note when the minimum is near: once the run sits on a jump, differences cannot tell."""
        borne_out = (
            abs(self.cost - cost - predicted) < BORNE_OUT * predicted and not self.extrapolated
        )
        if borne_out and (left := self.solver.r_factor[:, -1]) @ left < CLOSE**2 * self._variance():
            self.close_at = self.cost
        return super().commit(cost, predicted, noise)

    def _review(self) -> int:
        """A rough function, such as an adaptive integrator's, lets steps gain nothing for ever."""
        iterations, evaluations, cost = self.mark
        if self.iterations >= iterations + REVIEW:
            self.mark = self.iterations, self.evaluations, self.cost
            variance = self._variance()
            tries, fall = (self.evaluations - evaluations) / REVIEW, cost - self.cost
            if tries > SOME_TRIES and fall < LEAST_PROGRESS * variance:
                left = self.solve(0.0)
                if tries > MANY_TRIES or fall < left:
                    is_close = (
                        self.close_at - self.cost < variance or 2 * left < CLOSE**2 * variance
                    )
                    # Until the noise is measured, the Jacobian may be made of it.
                    if self.is_uncalibrated or not is_close:
                        return STALLED
                    v = self.vectors
                    self.is_rough = is_jagged(self._cost_at, v[X], v[STEP], v[BOUNDS], left)
                    return CONVERGED if self.is_rough else RUNNING
        return RUNNING

    def is_negligible(self, predicted: float) -> bool:
        """Differences are dear, so the tolerance follows the digits that the variables have."""
        rate = self.rate(predicted)
        left = predicted * rate / max(self.tolerance * self.cost, TINY)
        is_borderline = self.iterations and BORDERLINE[0] < left <= BORDERLINE[1]
        if self.solver.cutoff <= COARSE_CUTOFF or not is_borderline:
            return super().is_negligible(predicted)
        return self.relative_step() * math.sqrt(rate) <= LAST_DIGITS

    def conclude(self, predicted: float, noise: float) -> int:
        """Where convergence is slow, the secant makes the last step better at no cost in calls."""
        slow = (
            self.iterations > 1 and not self.extrapolated and predicted > SLOW * self.last_predicted
        )
        return super().conclude(self.accelerate(predicted) if slow else predicted, noise)

    def needs_sharper_jacobian(self, error: float) -> bool:
        condition = _condition(self.vectors, self.solver.r_factor)
        if self.is_rough and error * condition < SAFE_ERROR:
            return False
        effects = abs(self.vectors[NORMS] * self.vectors[X]).tolist()
        spread = condition * math.sqrt(dot(self.source.residuals, self.source.residuals))
        least = max(min(filter(None, effects), default=0.0), spread)
        return error * condition > SAFE_ERROR or error * condition * spread > SAFE_SHIFT * least
