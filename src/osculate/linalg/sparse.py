"""Sparse symmetric solves: by a Schur complement, a sparse LDLᵀ factor, or conjugate gradients."""

from typing import Any

import numpy as np
import qdldl
import scipy.sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import spilu

from osculate.arrays.space import NUMPY, Array
from osculate.compiled.kernels import kernel
from osculate.linalg.krylov import solve_definite
from osculate.linalg.schur import SchurFactor
from osculate.linalg.symmetric import Symmetric

LARGEST_FACTOR = 300_000_000  # Entries; at 16 bytes each, about 5 GB.
TRIAL_RUNS = 3.0
TRIAL_ITERATIONS = 200
SLIGHT_WORK = 1e9  # or than so many multiplications, about a second.
BEARABLE_WORK = 10 * SLIGHT_WORK  # Once CG struggles, a sure answer is worth ten seconds.
BANDED_FILL = 50.0  # Entries of a factor for each of the matrix. With more it is never that cheap.
LONGEST_CG = 2e4  # Multiplications for each entry. A factor with more is slower than any run of CG.
# Relative residuals: for a step, and for a probe that need only meet any negative curvature.
CG_TOLERANCE, PROBE_TOLERANCE = 1e-7, 1e-6


class LdlFactor:
    """By QDLDL, which orders the matrix once and then refactors in the same pattern."""

    solver: Any

    def __init__(self, pattern: Any, columns: Array) -> None:
        self.upper = pattern.indices <= columns
        pointers = np.append(0, np.cumsum(np.bincount(columns[self.upper])))
        parts = pattern.data[self.upper], pattern.indices[self.upper], pointers
        self.matrix, self.solver = scipy.sparse.csc_matrix(parts, pattern.shape), None

    def factor(self, entries: Array) -> bool:
        self.matrix.data = entries[self.upper]
        try:
            if self.solver is None:
                self.solver = qdldl.Solver(self.matrix, upper=True)
            else:
                self.solver.update(self.matrix, upper=True)
        except RuntimeError:  # A pivot was zero.
            return False
        return bool((self.solver.factors()[1] > 0).all())

    def solve(self, vector: Array) -> Array:
        return self.solver.solve(vector)


class Iterative:
    """Conjugate gradients, for a matrix whose factor would take too long or not fit."""

    def __init__(self, pattern: Any, diagonals: Array, semidefinite: bool) -> None:
        self.matrix, self.diagonals, self.semidefinite = pattern.copy().T, diagonals, semidefinite
        self.struggles = False

    def factor(self, entries: Array) -> bool:
        self.matrix.data, self.diagonal = entries, entries[self.diagonals]
        if not (self.diagonal > 0).all():
            return False
        if self.semidefinite:
            return True
        probe = NUMPY.random(len(self.diagonal), 0) * np.sqrt(self.diagonal)
        return solve_definite(self.matrix.dot, self.diagonal, probe, PROBE_TOLERANCE)[1] is not None

    def solve(self, vector: Array, limit: int | None = None) -> Array:
        solution, reached = solve_definite(
            self.matrix.dot, self.diagonal, vector, CG_TOLERANCE, limit
        )
        self.struggles = not reached
        return solution


@kernel
def _count_fill(pointers: Array, indices: Array, work: Array, limit: float) -> float:
    """Count a Cholesky factor's entries by its elimination tree, up to `limit` (Liu 1990).

    The rows of `work` start at -1, and end as parents, marks and column counts.
    """
    parents, marks, counts, total = work[0], work[1], work[2], 0.0
    for j in range(len(parents)):
        marks[j], counts[j] = j, 0
        for i in indices[pointers[j] : pointers[j + 1]]:
            while i < j and marks[i] != j:
                parents[i] = j if parents[i] < 0 else parents[i]
                marks[i], counts[i], total = j, counts[i] + 1, total + 1
                i = parents[i]
        if total > limit:
            break
    return total


def factor_work(pattern: Any, order: Array, limit: float) -> float:
    """Return the multiplications to factor in this order; infinity beyond `limit` entries."""
    ordered, work = pattern[order][:, order], np.full((3, len(order)), -1)
    if _count_fill(ordered.indptr, ordered.indices.astype(np.int64), work, float(limit)) > limit:
        return np.inf
    return float(np.sum(work[2].astype(float) ** 2)) / 2


def minimum_degree_order(pattern: Any) -> Array:
    """Return a fill-reducing order. SuperLU's is at hand as that of a factor that drops all."""
    size = pattern.shape[0]
    dominant = scipy.sparse.csc_matrix(pattern * (0.1 / size) + scipy.sparse.eye_array(size))
    return np.argsort(spilu(dominant, drop_tol=1.0, fill_factor=1, relax=1, panel_size=1).perm_c)


class SparseSymmetric(Symmetric):
    """Chooses a way to solve from the pattern, and keeps it for as long as the pattern holds."""

    def __init__(self, semidefinite: bool = False) -> None:
        self.semidefinite = semidefinite
        self.structure: tuple[Array, ...] = ()
        self.solver: SchurFactor | LdlFactor | Iterative

    def load(self, matrix: Any, free: Array | None) -> None:
        matrix.sum_duplicates()
        structure = matrix.indptr, matrix.indices
        if not (self.structure and all(map(np.array_equal, structure, self.structure))):
            self.structure = structure
            self._analyse(matrix)
        entries = self.matrix.data
        entries[self.sources] = matrix.data
        if free is not None:
            diagonal = entries[self.diagonals]
            entries *= free[self.matrix.indices] * free[self.columns]
            entries[self.diagonals] = np.where(free, diagonal, abs(diagonal))

    def _analyse(self, matrix: Any) -> None:
        size = matrix.shape[0]
        given = scipy.sparse.csc_array((np.ones(matrix.nnz), *self.structure[::-1]), matrix.shape)
        extra = scipy.sparse.eye_array(size, format="csc")
        pattern = 4 * given + (extra if self.semidefinite else extra + given.T)
        self.sources = (
            slice(None) if pattern.nnz == matrix.nnz else np.flatnonzero(pattern.data >= 4)
        )
        self.columns = np.repeat(np.arange(size), np.diff(pattern.indptr))
        self.diagonals = np.flatnonzero(pattern.indices == self.columns)
        self.matrix, self.fits = pattern, True
        self.solver = SchurFactor(pattern, self.diagonals)
        if not self.solver.pays:
            self.solver = (
                LdlFactor(pattern, self.columns)
                if self._factor_is_cheap(pattern)
                else Iterative(pattern, self.diagonals, self.semidefinite)
            )
        pattern.data[:] = 0.0

    def _factor_is_cheap(self, pattern: Any) -> bool:
        affordable = max(TRIAL_RUNS * TRIAL_ITERATIONS * pattern.nnz, SLIGHT_WORK)
        if pattern.shape[0] ** 3 / 6 <= affordable:
            return True
        banded = reverse_cuthill_mckee(pattern, symmetric_mode=True)
        return (
            factor_work(pattern, banded, min(BANDED_FILL * pattern.nnz, LARGEST_FACTOR))
            <= affordable
        )

    def diagonal(self) -> Array:
        return self.matrix.data[self.diagonals]

    def multiply(self, vector: Array) -> Array:
        return self.matrix @ vector

    def factor(self, shift: Array) -> bool:
        entries, self.shift = self.matrix.data.copy(), shift
        entries[self.diagonals] += shift
        return self.solver.factor(entries)

    def solve(self, vector: Array) -> Array:
        solver = self.solver
        if not (isinstance(solver, Iterative) and self.fits):
            return solver.solve(vector)
        solution = solver.solve(vector, TRIAL_ITERATIONS)
        if not solver.struggles:
            return solution
        ones = scipy.sparse.csc_array(
            (np.ones(self.matrix.nnz), self.matrix.indices, self.matrix.indptr)
        )
        work = factor_work(ones, minimum_degree_order(ones), LARGEST_FACTOR)
        self.fits = work <= max(LONGEST_CG * ones.nnz, BEARABLE_WORK)
        if self.fits:
            self.solver = LdlFactor(self.matrix, self.columns)
            if not self.factor(self.shift):
                return solution
        return self.solver.solve(vector)
