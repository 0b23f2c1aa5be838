"""Symmetric matrices, dense or sparse, solved after a shift of the diagonal."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.compiled.kernels import vector_kernel
from osculate.linalg.triangular import solve_normal

# Below this, threads save less than they cost.
THREADED_SIZE = 256


@vector_kernel
def _cholesky(upper: Array, matrix: Array, shift: Array) -> bool:
    for j in range(len(matrix)):
        row, given = upper[j, j:], matrix[j, j:]
        for i in range(row.size):
            row[i] = given[i]
        row[0] += shift[j]
        for k in range(j):
            above, weight = upper[k, j:], upper[k, j]
            for i in range(row.size):
                row[i] -= weight * above[i]
        if not row[0] > 0:
            return False
        inverse = 1 / np.sqrt(row[0])
        for i in range(row.size):
            row[i] *= inverse
    return True


def cholesky(matrix: Array, shift: Array, algebra: Any = np) -> Array | None:
    """Return the upper factor of a symmetric matrix plus diag(shift), or None if it has none.

    `algebra` is the library whose threads the caller's function uses: others would contend.
    """
    if len(matrix) < THREADED_SIZE:
        upper = np.zeros(matrix.shape)
        return upper if _cholesky(upper, matrix, shift) else None
    work = matrix.copy()
    work.reshape(-1)[:: len(work) + 1] += shift
    try:
        upper = algebra.linalg.cholesky(algebra.asarray(work, device="cpu"), upper=True)
    except algebra.linalg.LinAlgError:
        return None
    return np.ascontiguousarray(upper)


class Symmetric(ABC):
    """A matrix A that can factor A + diag(shift) where that is positive definite."""

    @abstractmethod
    def load(self, matrix: Any, free: Array | None) -> None:
        """Take new entries. Variables that are not `free` are cut off from all others."""

    @abstractmethod
    def diagonal(self) -> Array: ...

    @abstractmethod
    def multiply(self, vector: Array) -> Array: ...

    @abstractmethod
    def factor(self, shift: Array) -> bool:
        """Factor A + diag(shift), and say whether it is positive definite."""

    @abstractmethod
    def solve(self, vector: Array) -> Array:
        """Solve with the last factor, which must have succeeded."""

    def lowest_mode(self, metric: Array, rounds: int) -> tuple[Array, float]:
        """Estimate the least eigenpair of Av = λ diag(metric) v by inverse iteration.

        The vector has unit length in the metric. It converges faster the closer the last
        factor was to singular.
        """
        vector = NUMPY.random(len(metric), 0) / np.sqrt(metric)
        for _ in range(rounds):
            vector = self.solve(metric * vector)
            vector /= np.sqrt(NUMPY.dot(vector, metric * vector))
        return vector, NUMPY.dot(vector, self.multiply(vector))


class DenseSymmetric(Symmetric):
    """By Cholesky's factorization."""

    r_factor: Any

    def __init__(self, algebra: Any = np) -> None:
        self.algebra = algebra

    def load(self, matrix: Any, free: Array | None) -> None:
        if free is not None:
            diagonal = matrix.diagonal()
            matrix = matrix * np.outer(free, free)
            np.fill_diagonal(matrix, np.where(free > 0, diagonal, abs(diagonal)))
        self.matrix = np.ascontiguousarray(matrix)

    def diagonal(self) -> Array:
        return self.matrix.diagonal()

    def multiply(self, vector: Array) -> Array:
        return NUMPY.multiply(self.matrix.T, vector, 1.0)

    def factor(self, shift: Array) -> bool:
        self.r_factor = cholesky(self.matrix, shift, self.algebra)
        return self.r_factor is not None

    def solve(self, vector: Array) -> Array:
        solve_normal(self.r_factor, solution := vector.copy())
        return solution
