"""Steps from the normal equations, for a Jacobian that is sparse or known only by its products."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import aslinearoperator

from osculate.arrays.space import NUMPY, Array, dot
from osculate.compiled.kernels import kernel
from osculate.linalg.krylov import solve_definite
from osculate.linalg.sparse import SparseSymmetric
from osculate.solvers.squares.called import CalledDescent
from osculate.solvers.squares.descent import RUNNING
from osculate.solvers.squares.tuning import SPARSE_TOLERANCE
from osculate.solvers.squares.vectors import FREE, GRADIENT, NORMS, PINNED, SCALE, STEP, X

LEAST_SHIFT = 1e-15  # Rounding in JᵀJ hides anything less.
UPHILL_STEPS = 3


class NormalDescent(CalledDescent):
    """Subclasses solve with JᵀJ + diag(shifts) on the variables that may move."""

    weighted: Any  # The Jacobian, with the loss's weights on its rows.
    movable: Array
    shift = 0.0

    @abstractmethod
    def prepare(self, shifts: Array) -> bool:
        """Get ready to solve, and say whether the matrix is positive definite."""

    @abstractmethod
    def inverse(self, vector: Array) -> Array: ...

    def adopt(self, weighted: Any, norms: Array, residuals: Array, cost: float) -> float:
        gradient = weighted.T @ residuals
        if not math.isfinite(cost + norms.sum() + gradient.sum()):
            return math.nan
        self.weighted, self.vectors[NORMS], self.vectors[GRADIENT] = weighted, norms, gradient
        self.prepared_for = math.nan
        return cost

    def solve(self, damping: float) -> float:
        """Damp enough that the Jacobian's error cannot pass for a decrease worth having.

        Along a direction that changes nothing, such as a gauge freedom, the gradient is only that
        error, and it promises a decrease of about `blur` times the cost over the damping.
        """
        blur = 2 * self.cutoff**2 / len(self.residuals)
        hidden = self.measured_noise / math.sqrt(self.cost) if self.cost else 0.0  # By noise.
        safe = blur / max(SPARSE_TOLERANCE, 0.01 * hidden)
        if damping >= safe or safe <= LEAST_SHIFT:
            return super().solve(damping)
        if self.shift == safe and self.is_negligible(predicted := super().solve(safe)):
            return predicted
        predicted = super().solve(damping)
        faked = predicted * max(damping, LEAST_SHIFT) <= blur * self.cost
        return super().solve(safe) if faked else predicted

    def solve_free(self) -> None:
        v = self.vectors
        movable = v[FREE] * (1 - v[PINNED]) * (v[NORMS] > 0)
        if not (self.shift == self.prepared_for and np.array_equal(movable, self.movable)):
            self.movable, self.prepared_for = movable, self.shift
            shifts = (
                np.maximum(self.shift * v[SCALE] ** 2, LEAST_SHIFT * v[NORMS] ** 2) + 1 - movable
            )
            for _ in range(10):
                if self.prepare(shifts):
                    break
                shifts = np.maximum(100 * shifts, 1e-14 * v[NORMS] ** 2)
        held = v[STEP] * v[PINNED]
        gradient = (
            v[GRADIENT] + self.weighted.T @ (self.weighted @ held) if held.any() else v[GRADIENT]
        )
        v[STEP] = held - self.inverse(gradient * movable) * movable

    def apply_inverse(self, row: int) -> None:
        self.vectors[row] = self.inverse(self.vectors[row] * self.movable) * self.movable

    def curvature(self, row: int) -> float:
        image = np.asarray(self.weighted @ self.vectors[row], float)
        return dot(image, image)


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


class SparseDescent(NormalDescent):
    """Factors JᵀJ, and keeps its symbolic analysis for as long as the pattern holds."""

    pattern: Any = None

    def take_up(self, jacobian: Any, residuals: Array, weights: Array | None, cost: float) -> float:
        if weights is not None:
            jacobian = jacobian.copy()
            jacobian.data *= weights[jacobian.indices]
        squares = type(jacobian)((jacobian.data**2, *_parts(jacobian)[1::-1]), jacobian.shape)
        self.formed = False
        return self.adopt(jacobian, np.sqrt(squares.sum(axis=0)), residuals, cost)

    def prepare(self, shifts: Array) -> bool:
        if not self.formed:
            self._form_gram()
        self.matrix.load(self.gram, None if self.movable.all() else self.movable)
        return self.matrix.factor(shifts)

    def _form_gram(self) -> None:
        jacobian = self.weighted
        structure = _parts(jacobian)[:2]
        if self.pattern is None or not all(map(np.array_equal, structure, self.pattern)):
            self.pattern, self.matrix = structure, SparseSymmetric(semidefinite=True)
            places = np.arange(1.0, jacobian.nnz + 1)
            numbered = type(jacobian)((places, *structure[::-1]), jacobian.shape)
            self.by_row = numbered.tocsr()
            self.row_order = self.by_row.data.astype(np.int64) - 1
            self.gram = (numbered.T @ self.by_row).T
            self.gram.sort_indices()
        self.by_row.data = jacobian.data[self.row_order]
        _gram(_parts(self.gram), _parts(jacobian), _parts(self.by_row), np.zeros(jacobian.shape[1]))
        self.formed = True

    def inverse(self, vector: Array) -> Array:
        return self.matrix.solve(vector)

    def advance(self) -> int:
        return RUNNING if self.iterations == 0 and self._leap() else super().advance()

    def _leap(self) -> bool:
        """Try undamped steps that may go uphill, and keep them only if they end lower.

        Long chains, as in pose graphs, must unwind through worse points, and damping makes them
        crawl (the watchdog of Chamberlain et al. 1982).
        """
        saved, cost = self.vectors.copy(), self.cost
        residuals, jacobian, last = self.residuals, self.jacobian, math.inf
        for _ in range(UPHILL_STEPS + 1):
            if self.evaluations + 1 >= self.settings.evaluation_limit:
                break
            predicted = self.solve(self.settings.damping)
            if predicted <= 1e-3 * self.cost or not self.confine(predicted) > 0:
                break
            trial = self.evaluate()
            if not (trial < last and self.move(trial, True)):
                break
            if trial < cost:
                self.iterations += 1
                self.radius = max(self.radius, self.length)
                return True
            last = trial
        if not np.array_equal(saved[X], self.vectors[X]):
            self.vectors[:], self.cost, self.residuals = saved, cost, residuals
            self.relinearize(jacobian)
        return False


class OperatorDescent(NormalDescent):
    """Hessian-free Gauss-Newton: conjugate gradients on products with J and its transpose."""

    matrix_free = True

    def take_up(self, jacobian: Any, residuals: Array, weights: Array | None, cost: float) -> float:
        if scipy.sparse.issparse(jacobian) or isinstance(jacobian, np.ndarray):
            squares = jacobian * jacobian
            squared = squares.T @ (np.ones(len(residuals)) if weights is None else weights**2)
        else:
            squared = None
        if weights is not None:
            jacobian = aslinearoperator(scipy.sparse.diags_array(weights)) @ aslinearoperator(
                jacobian
            )
        if squared is None:  # Random signs estimate the norms of the columns (Hutchinson 1989).
            probes = (NUMPY.random(len(residuals), seed) for seed in range(16))
            squared = sum((jacobian.T @ probe) ** 2 for probe in probes) / (16 * 7 / 12)
        return self.adopt(jacobian, np.sqrt(squared), residuals, cost)

    def prepare(self, shifts: Array) -> bool:
        self.shifts = shifts
        return True

    def inverse(self, vector: Array) -> Array:
        def product(direction: Array) -> Array:
            image = self.weighted.T @ (self.weighted @ direction)
            return image * self.movable + self.shifts * direction

        return solve_definite(product, self.vectors[NORMS] ** 2 + self.shifts, vector, 1e-6)[0]
