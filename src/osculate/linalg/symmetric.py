"""Symmetric matrices, dense or sparse, solved after a shift of the diagonal."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy.linalg import lapack

from osculate.linalg.space import NUMPY, Array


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
        self.triangle, failure = lapack.dpotrf(work.T, lower=True, clean=False, overwrite_a=True)
        return not failure

    def solve(self, vector: Array) -> Array:
        return np.asarray(lapack.dpotrs(self.triangle, vector, lower=True)[0])
