"""Least squares on residuals that Python computes, and its form for a dense Jacobian."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from osculate.arrays.space import EPSILON, Array
from osculate.compiled.kernels import kernel
from osculate.linalg.symmetric import cholesky
from osculate.linalg.triangular import absorb, clear, squared_image
from osculate.problems.losses import FOR_ERRORS, Loss, next_caution
from osculate.solvers.squares.dense import DenseDescent, new_matrices, solve_step
from osculate.solvers.squares.descent import Settings
from osculate.solvers.squares.vectors import (
    CUTOFF,
    ROWS,
    STEP,
    TRIAL,
    WORK,
    VectorDescent,
    X,
    length_and_slope,
    release,
)

# From this many variables on, LAPACK's blocked routines beat folding rows in one at a time.
BLOCKED_SIZE = 48


def transposed_product(jacobian: Any, vector: Array) -> Array:
    """Return Jᵀv. It leaves BLAS's threads asleep: they would contend with those of the model."""
    if isinstance(jacobian, np.ndarray):
        return np.einsum("ij,i->j", jacobian, vector)
    return jacobian.T @ vector


class CalledDescent(VectorDescent):
    """Subclasses do the linear algebra for one kind of Jacobian."""

    measured_noise = 0.0
    matrix_free = False
    precision = EPSILON
    algebra: Any = np

    def __init__(
        self,
        function: Callable[[Array], Array],
        differentiate: Callable[[Array, Array], Any],
        loss: Loss,
        first: tuple[Array, Any],
        size: int,
        settings: Settings,
    ) -> None:
        """`first` holds the residuals and the Jacobian at the start."""
        self.function, self.differentiate, self.loss = function, differentiate, loss
        self.settings, self.vectors = settings, np.zeros((ROWS, size))
        self.magnitude, self.caution, self.cutoff = 0.0, 1.0, CUTOFF
        self.measured, self.pending = first
        self.residuals, self.jacobian = first  # At the current point, before any loss.

    @abstractmethod
    def take_up(self, jacobian: Any, residuals: Array, weights: Array | None, cost: float) -> float:
        """Like `linearize`, given the Jacobian, the weights of its rows, and weighted residuals."""

    def measure(self) -> float:
        self.measured = self.function(self.vectors[TRIAL].copy())
        return self.loss.weigh(self.measured, self.caution)[0]

    def correct(self) -> float:
        self.kept = self.measured
        return super().correct()

    def uncorrect(self) -> None:
        super().uncorrect()
        self.measured = self.kept

    def linearize(self) -> float:
        jacobian, self.pending = self.pending, None
        if jacobian is None:
            jacobian = self.differentiate(self.vectors[TRIAL].copy(), self.measured)
        cost, weighted, weights = self.loss.weigh(self.measured, self.caution)
        cost = self.take_up(jacobian, weighted, weights, cost)
        if cost < math.inf:
            self.jacobian, self.caution = jacobian, next_caution(self.caution)
        return cost

    def move(self, cost: float, linearize: bool) -> bool:
        moved = super().move(cost, linearize)
        if moved:
            self.residuals = self.measured
        return moved

    def relinearize(self, jacobian: Any = None) -> None:
        """Linearize again where the descent stands, with this Jacobian or a new one."""
        self.vectors[TRIAL], self.measured, self.pending = self.vectors[X], self.residuals, jacobian
        self.jacobians += jacobian is None
        self.linearize()
        self.settle()

    def resume(self, settings: Settings) -> None:
        """Go on after a verdict, now that the Jacobian or the noise is better known."""
        iterations, first_cost = self.iterations, self.first_cost
        self.settings, self.radius = settings, math.inf
        self.settle()
        self.begin(self.cost)
        self.iterations, self.first_cost, self.damping = iterations, first_cost, 1e-10

    def settle(self) -> None:
        super().settle()
        self.rounding = max(self.rounding * self.precision / EPSILON, 2 * self.measured_noise)

    def prepare_errors(self) -> None:
        """Weigh the rows as the covariance needs."""
        if not self.loss.is_linear:
            self.caution = FOR_ERRORS
            self.relinearize(self.jacobian)

    def pull_back(self) -> None:
        _, weighted, weights = self.loss.weigh(self.measured, self.caution)
        weighted = weighted if weights is None else weighted * weights
        self.vectors[WORK] = transposed_product(self.jacobian, weighted)

    def needs_sharper_jacobian(self, error: float) -> bool:
        """Say whether a Jacobian with this relative error could have moved the answer."""
        return False


@kernel
def _fold(fresh: Array, columns: Array, residuals: Array, block: Array) -> None:
    clear(fresh)
    for start in range(0, residuals.size, block.shape[1]):
        count = min(block.shape[1], residuals.size - start)
        for j in range(len(block)):
            source = columns[j, start:] if j < len(columns) else residuals[start:]
            for i in range(count):
                block[j, i] = source[i]
        absorb(fresh, block, count)


@kernel
def _step(
    vectors: Array, triangle: Array, factor: Array, columns: Array, shift: float, cutoff: float
) -> tuple[float, float]:
    release(vectors)
    solve_step(vectors, triangle, factor, columns, shift, cutoff)
    length, slope = length_and_slope(vectors)
    return length, -slope - 0.5 * squared_image(triangle, vectors[STEP])


class CalledDenseDescent(CalledDescent, DenseDescent):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        size = self.vectors.shape[1]
        self.divide(new_matrices(size))
        self.block = np.empty((size + 1, 264))
        self.ill_conditioned = False

    def solve(self, damping: float) -> float:
        """Do it in one call of a kernel: beside a cheap model, each one from Python counts."""
        self.shift, matrices = damping, (self.triangle, self.factor, self.columns)
        self.length, predicted = _step(self.vectors, *matrices, damping, self.cutoff)
        return predicted

    def take_up(self, jacobian: Any, residuals: Array, weights: Array | None, cost: float) -> float:
        columns = jacobian.T if weights is None else jacobian.T * weights
        size = len(columns)
        if size < BLOCKED_SIZE:
            _fold(self.fresh, np.ascontiguousarray(columns), residuals, self.block)
        elif not self._factor_gram(columns, residuals):
            stacked = np.vstack([columns, residuals]).T
            factor = lapack.dgeqrt(min(32, *stacked.shape), stacked, overwrite_a=True)[0][:size]
            self.fresh[: len(factor)] = np.triu(factor)
        return self.adopt(cost)

    def _factor_gram(self, columns: Array, residuals: Array) -> bool:
        """Get the factor from JᵀJ, several times sooner, unless that would lose half the digits."""
        if self.ill_conditioned:
            return False
        view = partial(self.algebra.asarray, device="cpu")
        shared = view(columns)
        gram = np.asarray(shared @ shared.T)
        norms = np.sqrt(gram.diagonal())
        upper = cholesky(gram / np.outer(norms, norms), np.zeros(len(gram)), self.algebra)
        self.ill_conditioned = upper is None or not lapack.dtrcon(upper.T, uplo="L")[0] > 1e-4
        if upper is not None and not self.ill_conditioned:
            self.fresh[:, :-1] = upper * norms
            slopes = np.asarray(shared @ view(residuals)) / norms
            self.fresh[:, -1] = blas.dtrsv(upper.T, slopes, lower=True)
        return not self.ill_conditioned
