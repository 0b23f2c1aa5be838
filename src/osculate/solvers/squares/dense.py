"""Steps from a QR factor of a dense Jacobian, which stay accurate where JᵀJ would not."""

from functools import partial
from typing import Any

import numpy as np
import scipy

from osculate.arrays.space import Array
from osculate.compiled.kernels import kernel
from osculate.linalg.symmetric import cholesky
from osculate.linalg.triangular import (
    absorb,
    back_substitute,
    clear,
    reflect,
    solve_normal,
    squared_image,
)
from osculate.solvers.squares.paired import LinearSolver
from osculate.solvers.squares.vectors import (
    CUTOFF,
    FREE,
    GRADIENT,
    LOWER,
    NORMS,
    PINNED,
    SCALE,
    SPARE,
    STEP,
    UPPER,
    X,
    length_and_slope,
)

# From this many variables on, LAPACK's blocked routines beat folding rows in one at a time.
BLOCKED_SIZE, LAPACK_BLOCK = 48, 32
FOLDED_ROWS = 264  # They stay in cache together. Columns a power of two apart would share a set.
LEAST_RECIPROCAL_CONDITION = 1e-4  # JᵀJ squares it, and below this loses half the digits.


def new_matrices(size: int) -> Array:
    return np.zeros((4, size + 1, size + 1))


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
def _adopt(vectors: Array, r_factor: Array, fresh: Array) -> bool:
    size, total = len(r_factor), 0.0
    for j in range(size):
        for k in range(j, size + 1):
            total += fresh[j, k] * fresh[j, k]
    if not total < np.inf:
        return False
    for k in range(size):
        squared = slope = 0.0
        for j in range(k + 1):
            r_factor[j, k] = entry = fresh[j, k]
            squared += entry * entry
            slope += entry * fresh[j, size]
        r_factor[k, size] = fresh[k, size]
        vectors[NORMS, k], vectors[GRADIENT, k] = np.sqrt(squared), slope
    return True


@kernel
def _factor(
    vectors: Array, r_factor: Array, factor: Array, columns: Array, shift: float, cutoff: float
) -> int:
    """Factor the columns marked in SPARE, with damping. Unmark and count those that depend."""
    size, dependent = len(r_factor), 0
    clear(factor)
    for i in range(size):
        target = r_factor[i, size]
        for k in range(size):
            columns[k, i] = r_factor[i, k] * vectors[SPARE, k]
            if vectors[PINNED, k]:
                target += r_factor[i, k] * vectors[STEP, k]
        columns[size, i] = target
    for j in range(size):
        if vectors[SPARE, j]:
            factor[j, j] = np.sqrt(shift) * vectors[SCALE, j]
            if not reflect(factor, columns, j, j + 1, cutoff * vectors[NORMS, j]):
                vectors[SPARE, j] = factor[j, j] = 0.0
                dependent += 1
    return dependent


@kernel
def _solve(
    vectors: Array,
    r_factor: Array,
    factor: Array,
    columns: Array,
    shift: float,
    cutoff: float,
    keep_pinned: bool,
) -> tuple[float, float]:
    """Solve and predict in one kernel: beside a cheap model, each call from Python counts."""
    size, full_rank, free = len(r_factor), True, True
    for j in range(size):
        if not keep_pinned:
            vectors[PINNED, j] = 0.0
        vectors[SPARE, j] = vectors[FREE, j] * (1 - vectors[PINNED, j])
        free &= vectors[SPARE, j] > 0
        full_rank &= abs(r_factor[j, j]) > cutoff * vectors[NORMS, j]
    if not full_rank and shift < cutoff:
        # Rounding would send the step far along a dependent column, so hold those still.
        _factor(vectors, r_factor, factor, columns, 0.0, cutoff)
    if full_rank and free and shift == 0:  # As for most steps: R is its own factor.
        for j in range(size):
            for k in range(size + 1):
                factor[j, k] = r_factor[j, k]
    else:
        _factor(vectors, r_factor, factor, columns, shift, 0.0)
    for j in range(size):
        vectors[SPARE, j] = -factor[j, size]
    back_substitute(factor, vectors[SPARE])
    for j in range(size):
        if not vectors[PINNED, j]:
            vectors[STEP, j] = vectors[SPARE, j]
    length, slope = length_and_slope(vectors)
    return length, -slope - 0.5 * squared_image(r_factor, vectors[STEP])


@kernel
def _invert(
    out: Array, vectors: Array, r_factor: Array, factor: Array, columns: Array, cutoff: float
) -> bool:
    """Write x, (JᵀJ)⁻¹ with zeros for fixed variables, and [R Qᵀr]; say if J has full rank."""
    size = len(r_factor)
    for j in range(size):
        vectors[SPARE, j], out[j] = vectors[LOWER, j] < vectors[UPPER, j], vectors[X, j]
        for k in range(size + 1):
            out[(size + j) * (size + 1) + k] = r_factor[j, k]
    full_rank = _factor(vectors, r_factor, factor, columns, 0.0, cutoff) == 0
    for j in range(size):
        row = out[(j + 1) * size : (j + 2) * size]
        for k in range(size):
            row[k] = j == k
        solve_normal(factor, row)
        full_rank &= row[j] * (cutoff * vectors[NORMS, j]) ** 2 < 1
        for k in range(j):
            row[k] = out[(k + 1) * size + j]
    return full_rank


class DenseQR(LinearSolver):
    """It takes up a whole Jacobian. Or a source folds one into `fresh`, and calls `adopt`."""

    r_factor: Array  # R at the current point, with Qᵀr as a last column.
    fresh: Array
    factor: Array  # The same with damping, for the variables that may move.
    columns: Array

    def __init__(self, vectors: Array, algebra: Any = np) -> None:
        size = vectors.shape[1]
        self.use_memory(vectors, new_matrices(size))
        self.algebra, self.ill_conditioned = algebra, False
        self.block = np.empty((size + 1, FOLDED_ROWS))

    def use_memory(self, vectors: Array, matrices: Array) -> None:
        """`matrices` comes from `new_matrices`."""
        size = vectors.shape[1]
        self.vectors, self.cutoff = vectors, CUTOFF
        self.r_factor, self.fresh = matrices[0][:size], matrices[1][:size]
        self.factor, self.columns = matrices[2][:size], matrices[3]

    def take_up(self, jacobian: Any, residuals: Array, weights: Array | None, cost: float) -> float:
        columns = jacobian.T if weights is None else jacobian.T * weights
        size = len(columns)
        if size < BLOCKED_SIZE:
            _fold(self.fresh, np.ascontiguousarray(columns), residuals, self.block)
        elif not self._factor_gram(columns, residuals):
            stacked = np.vstack([columns, residuals]).T
            factor = scipy.linalg.lapack.dgeqrt(
                min(LAPACK_BLOCK, *stacked.shape), stacked, overwrite_a=True
            )[0][:size]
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
        reciprocal = 0.0 if upper is None else scipy.linalg.lapack.dtrcon(upper.T, uplo="L")[0]
        self.ill_conditioned = not reciprocal > LEAST_RECIPROCAL_CONDITION
        if upper is not None and not self.ill_conditioned:
            self.fresh[:, :-1] = upper * norms
            self._project(np.asarray(shared @ view(residuals)))
        return not self.ill_conditioned

    def take_gradient(self, gradient: Array, cost: float) -> float:
        """Like `take_up`, but keep the factor, which must not be `ill_conditioned`."""
        self.fresh[:] = self.r_factor
        self._project(gradient)
        return self.adopt(cost)

    def _project(self, gradient: Array) -> None:
        """Qᵀr = R⁻ᵀ(Jᵀr)."""
        self.fresh[:, -1] = scipy.linalg.blas.dtrsv(self.fresh[:, :-1].T, gradient, lower=True)

    def adopt(self, cost: float) -> float:
        finite = cost < np.inf and _adopt(self.vectors, self.r_factor, self.fresh)
        return cost if finite else np.nan

    def solve(self, damping: float, keep_pinned: bool) -> tuple[float, float]:
        self.shift, v = damping, self.vectors
        return _solve(
            v, self.r_factor, self.factor, self.columns, damping, self.cutoff, keep_pinned
        )

    def apply_inverse(self, row: int) -> None:
        solve_normal(self.factor, self.vectors[row])

    def curvature(self, row: int) -> float:
        return squared_image(self.r_factor, self.vectors[row])

    def describe(self, out: Array) -> bool:
        return _invert(out, self.vectors, self.r_factor, self.factor, self.columns, self.cutoff)
