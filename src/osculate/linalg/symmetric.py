"""Symmetric matrices, dense or sparse, solved after a shift of the diagonal."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy.linalg import lapack

from osculate.linalg.space import NUMPY, Array

THREADED_SIZE = 64


def cholesky(matrix: Array) -> Array | None:
    """Return the lower factor of a symmetric matrix, which may be overwritten; None if it has none.

    NumPy and SciPy ship a thread pool each, which stall one another when used in turn. So a matrix
    large enough for threads goes to NumPy, as the caller's own products do.
    """
    if len(matrix) < THREADED_SIZE:
        factor, failure = lapack.dpotrf(matrix.T, lower=True, clean=False, overwrite_a=True)
        return None if failure else factor
    try:
        return np.linalg.cholesky(matrix, upper=True).T
    except np.linalg.LinAlgError:
        return None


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
    """By LAPACK's Cholesky factorization."""

    def load(self, matrix: Any, free: Array | None) -> None:
        if free is not None:
            diagonal = matrix.diagonal()
            matrix = matrix * np.outer(free, free)
            np.fill_diagonal(matrix, np.where(free > 0, diagonal, abs(diagonal)))
        self.matrix = matrix

    def diagonal(self) -> Array:
        return np.array(self.matrix.diagonal())

    def multiply(self, vector: Array) -> Array:
        return np.asarray(self.matrix @ vector)

    def factor(self, shift: Array) -> bool:
        work = np.array(self.matrix, order="C")
        work.reshape(-1)[:: len(work) + 1] += shift
        self.triangle = cholesky(work)
        return self.triangle is not None

    def solve(self, vector: Array) -> Array:
        return np.asarray(lapack.dpotrs(self.triangle, vector, lower=True)[0])
