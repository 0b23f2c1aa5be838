"""Steps from the normal equations, by a sparse factor or by conjugate gradients.

They are fast, but hide singular values of the scaled Jacobian below about 1e-7.
"""

from abc import abstractmethod
from typing import Any

import numpy as np
import scipy.sparse

from osculate.arrays.space import Array
from osculate.compiled.kernels import kernel
from osculate.linalg.krylov import solve_definite
from osculate.linalg.separable import SeparableFactor
from osculate.linalg.sparse import SparseSymmetric
from osculate.solvers.squares.products import ProductSolver
from osculate.solvers.squares.vectors import FREE, GRADIENT, NORMS, PINNED, SCALE, STEP, release

LEAST_SHIFT = 1e-15  # Rounding in JᵀJ hides anything less.
# Where rounding makes the matrix indefinite, the shift grows so fast that any matrix soon factors.
MOST_RETRIES, SHIFT_GROWTH, LEAST_RETRY_SHIFT = 10, 100, 1e-14
# JᵀJ is worth forming with up to this many entries for each of J's, or this many in all (32 MB).
MOST_FILL, SMALL_GRAM = 100, 4e6
CG_TOLERANCE = 1e-6  # Relative. Looser solves would cost more Jacobians than they save products.


def has_sparse_gram(jacobian: Any) -> bool:
    """A few full rows would make JᵀJ dense."""
    if not scipy.sparse.issparse(jacobian):
        return False
    products = np.sum(np.bincount(jacobian.indices).astype(float) ** 2)
    return bool(min(products, jacobian.shape[1] ** 2) <= max(MOST_FILL * jacobian.nnz, SMALL_GRAM))


class NormalEquations(ProductSolver):
    """Subclasses solve with JᵀJ + diag(shifts) on the variables that may move."""

    @abstractmethod
    def prepare(self, shifts: Array) -> bool:
        """Get ready to solve, and say whether the matrix is positive definite."""

    @abstractmethod
    def inverse(self, vector: Array) -> Array: ...

    def solve(self, damping: float, keep_pinned: bool) -> tuple[float, float]:
        self.shift, v = damping, self.vectors
        if not keep_pinned:
            release(v)
        movable = v[FREE] * (1 - v[PINNED]) * (v[NORMS] > 0)
        shifts = np.maximum(self.shift * v[SCALE] ** 2, LEAST_SHIFT * v[NORMS] ** 2) + (1 - movable)
        if not (np.array_equal(shifts, self.prepared_for) and (movable == self.movable).all()):
            self.movable, self.prepared_for = movable, shifts
            for _ in range(MOST_RETRIES):
                if self.prepare(shifts):
                    break
                shifts = np.maximum(SHIFT_GROWTH * shifts, LEAST_RETRY_SHIFT * v[NORMS] ** 2)
        held = v[STEP] * v[PINNED]
        gradient = (
            v[GRADIENT] + self.weighted.T @ (self.weighted @ held) if held.any() else v[GRADIENT]
        )
        v[STEP] = held - self.inverse(gradient * movable) * movable
        return self.predict()

    def prepare_inverse(self) -> bool:
        if self.vectors[PINNED].any():
            self.solve(self.shift, False)
        return True

    def apply_inverse(self, row: int) -> None:
        self.vectors[row] = self.inverse(self.vectors[row] * self.movable) * self.movable


@kernel
def _gram(
    gram: tuple[Array, ...], columns: tuple[Array, ...], rows: tuple[Array, ...], work: Array
) -> None:
    """Fill the entries of JᵀJ in its known pattern. Each matrix is (pointers, indices, entries)."""
    for j in range(len(work)):
        for p in range(columns[0][j], columns[0][j + 1]):
            row, entry = columns[1][p], columns[2][p]
            for q in range(np.uint64(rows[0][row]), np.uint64(rows[0][row + 1])):
                work[np.uint64(rows[1][q])] += entry * rows[2][q]
        for p in range(gram[0][j], gram[0][j + 1]):
            gram[2][p], work[gram[1][p]] = work[gram[1][p]], 0.0


def _parts(matrix: Any) -> tuple[Array, Array, Array]:
    return matrix.indptr, matrix.indices, matrix.data


class SparseFactor(NormalEquations):
    """Factors JᵀJ, and keeps its symbolic analysis for as long as the pattern holds."""

    pattern: Any = None
    matrix: SeparableFactor | SparseSymmetric
    formed = False  # Whether `gram` is that of the Jacobian at hand.

    def take_up(self, jacobian: Any, residuals: Array, weights: Array | None, cost: float) -> float:
        self.formed = False
        return super().take_up(jacobian, residuals, weights, cost)

    def prepare(self, shifts: Array) -> bool:
        jacobian, structure = self.weighted, _parts(self.weighted)[:2]
        if self.pattern is None or not all(map(_is_same, structure, self.pattern)):
            self.pattern, self.matrix = structure, SeparableFactor(jacobian)
            if not self.matrix.pays:
                self._analyse_gram()
        movable = None if self.movable.all() else self.movable
        if isinstance(self.matrix, SeparableFactor):
            values = jacobian.data
            if movable is not None:
                values = values * np.repeat(movable, np.diff(jacobian.indptr))
            return self.matrix.factor(values, shifts)
        if not self.formed:
            self.by_row.data, work = jacobian.data[self.row_order], np.zeros(jacobian.shape[1])
            _gram(_parts(self.gram), _parts(jacobian), _parts(self.by_row), work)
            self.formed = True
        self.matrix.load(self.gram, movable)
        return self.matrix.factor(shifts)

    def _analyse_gram(self) -> None:
        jacobian, self.matrix = self.weighted, SparseSymmetric(semidefinite=True)
        places = np.arange(1.0, jacobian.nnz + 1)
        numbered = type(jacobian)((places, *self.pattern[::-1]), jacobian.shape)
        self.by_row = numbered.tocsr()
        self.row_order = self.by_row.data.astype(np.int64) - 1
        self.gram = (numbered.T @ self.by_row).T
        self.gram.sort_indices()

    def inverse(self, vector: Array) -> Array:
        return self.matrix.solve(vector)


def _is_same(first: Array, second: Array) -> bool:
    return first is second or np.array_equal(first, second)


class ConjugateGradients(NormalEquations):
    """Hessian-free Gauss-Newton: conjugate gradients on products with J and its transpose."""

    matrix_free = True

    def prepare(self, shifts: Array) -> bool:
        self.shifts = shifts
        return True

    def inverse(self, vector: Array) -> Array:
        def product(direction: Array) -> Array:
            image = self.weighted.T @ (self.weighted @ direction)
            return image * self.movable + self.shifts * direction

        diagonal = self.vectors[NORMS] ** 2 + self.shifts
        return solve_definite(product, diagonal, vector, CG_TOLERANCE)[0]
