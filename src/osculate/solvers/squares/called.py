"""Sources of Jacobians for residuals that Python computes: given, or differenced."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from osculate.arrays.space import EPSILON, Array, dot
from osculate.compiled.kernels import vector_kernel
from osculate.derivatives.jacobians import DifferencedJacobian
from osculate.problems.losses import FOR_ERRORS, REWEIGHTED, next_floor
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.paired import LinearSolver, PairedDescent, Source
from osculate.solvers.squares.vectors import ROWS, SCALE, TRIAL, WORK, X

CUTOFF_MARGIN = 10  # Over the error that differences expect of themselves.
MILD_CURVATURE = 0.1  # The share of a step's squared change that the Jacobian may fail to explain.


def transposed_product(jacobian: Any, vector: Array) -> Array:
    """Return Jᵀv. It leaves BLAS's threads asleep: they would contend with those of the model."""
    if isinstance(jacobian, np.ndarray):
        return np.einsum("ij,i->j", jacobian, vector)
    return jacobian.T @ vector


def weighted_rows(jacobian: Any, weights: Array) -> Any:
    from scipy.sparse.linalg import aslinearoperator

    rows = scipy.sparse.diags_array(weights)
    return aslinearoperator(rows) @ jacobian if hasattr(jacobian, "matvec") else rows @ jacobian


class CalledSource(Source):
    """`differentiate` takes x and the residuals there, and gives a matrix or an operator."""

    precision = EPSILON
    measured_noise = 0.0

    def __init__(
        self,
        problem: SquaresProblem,
        differentiate: Callable[[Array, Array], Any],
        x: Array,
        residuals: Array,
    ) -> None:
        self.function, self.loss, self.differentiate = (
            problem.residuals,
            problem.loss,
            differentiate,
        )
        self.vectors, self.magnitude = np.zeros((ROWS, len(x))), 0.0
        self.curvature_floor = REWEIGHTED
        # At X, before any loss.
        self.residuals, self.jacobian = residuals, differentiate(x, residuals)
        # At TRIAL. A pending Jacobian is used in place of a new one.
        self.measured, self.pending = residuals, self.jacobian

    def measure(self, expects_acceptance: bool) -> float:
        self.measured = self.function(self.vectors[TRIAL].copy())
        return self.loss.cost(self.measured)

    def linearize(self, solver: LinearSolver) -> float:
        jacobian, self.pending = self.pending, None
        if jacobian is None:
            jacobian = self.differentiate(self.vectors[TRIAL].copy(), self.measured)
        cost, weighted, weights = self.loss.weigh(self.measured, self.curvature_floor)
        cost = solver.take_up(jacobian, weighted, weights, cost)
        if cost < math.inf:
            self.jacobian, self.curvature_floor = jacobian, next_floor(self.curvature_floor)
        return cost

    def begin_correction(self) -> Array:
        """Return the loss's derivative by each residual last measured, and keep those."""
        self.uncorrected = self.measured
        _, weighted, weights = self.loss.weigh(self.measured, self.curvature_floor)
        return weighted if weights is None else weighted * weights

    def pull_back(self) -> None:
        self.vectors[WORK] = transposed_product(self.jacobian, self.begin_correction())

    def uncorrect(self) -> None:
        self.measured = self.uncorrected

    def settle(self, squared_terms: float) -> float:
        self.residuals = self.measured
        rounding = super().settle(squared_terms) * self.precision / EPSILON
        return max(rounding, 2 * self.measured_noise)

    def rewind(self, jacobian: Any) -> None:
        self.measured, self.pending = self.residuals, jacobian

    def known_residuals(self) -> Array:
        return self.residuals

    def prepare_errors(self, descent: PairedDescent) -> None:
        if not self.loss.is_linear:
            self.curvature_floor = FOR_ERRORS
            descent.relinearize(self.jacobian)


class DifferencedSource(CalledSource):
    def __init__(
        self, problem: SquaresProblem, differences: DifferencedJacobian, x: Array, residuals: Array
    ) -> None:
        super().__init__(problem, differences, x, residuals)
        self.differences = differences

    def follow_accuracy(self, solver: LinearSolver) -> None:
        """Take on what the differences have learnt of the noise, and of their own error."""
        self.magnitude, self.measured_noise = self.differences.data_size, self.differences.noise
        solver.cutoff = CUTOFF_MARGIN * self.differences.error

    def extrapolate(self) -> bool:
        """Get the next dense Jacobian with no calls, and say whether the step allowed that."""
        columns = self.jacobian.T
        out, change = np.empty_like(columns), self.measured - self.residuals
        mild = _extrapolate(out, columns, self.vectors, change)
        self.pending = out.T if mild else None
        return mild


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
    return dot(change, change) < MILD_CURVATURE * whole
