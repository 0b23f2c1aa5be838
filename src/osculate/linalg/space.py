"""The few vector operations that solvers need from an array library, and NumPy's version."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from osculate.linalg.compilation import kernel, vector_kernel
from osculate.linalg.pairs import Pairs

# A flat array of any library. Arithmetic, comparisons, `abs` and `.any()` work on it directly.
Vector: TypeAlias = Any
Array: TypeAlias = NDArray[Any]

EPSILON = float(np.finfo(float).eps)
FLOAT, EMPTY = np.dtype(float), np.empty(0)


@vector_kernel
def dot(left: Array, right: Array) -> float:
    total = 0.0
    for i in range(left.size):
        total += left[i] * right[i]
    return total


@vector_kernel
def _total(vector: Array) -> float:
    total = 0.0
    for i in range(vector.size):
        total += vector[i]
    return total


@kernel
def _move(out: Array, x: Array, length: float, direction: Array) -> None:
    for i in range(x.size):
        out[i] = x[i] + length * direction[i]


@kernel
def combine(rows: Array, out: int, a: float, first: int, b: float, second: int) -> None:
    """Set row `out` to a times one row plus b times another."""
    for i in range(rows.shape[1]):
        rows[out, i] = a * rows[first, i] + b * rows[second, i]


@kernel
def _scatter(out: Array, seed: int) -> None:
    # Park and Miller's generator. Seeding one of NumPy's takes longer than a small solve's step.
    state = 123_456_789 + 98_765_431 * seed
    for i in range(out.size):
        state = state * 48_271 % 2_147_483_647
        uniform = state / 2_147_483_647 - 0.5
        out[i] = uniform + (0.5 if uniform > 0 else -0.5)


@kernel
def _largest(vector: Array) -> float:
    peak = 0.0
    for entry in vector:
        if entry != entry:
            return np.nan
        peak = max(peak, abs(entry))
    return peak


@kernel
def _reach(step: Array, x: Array, lengths: Array) -> float:
    peak = 0.0
    for i in range(x.size):
        size = abs(x[i]) + lengths[i]
        if abs(step[i]) > peak * size:
            peak = abs(step[i]) / size
    return peak


@vector_kernel
def _multiply(out: Array, upper: Array, vector: Array, factor: float) -> None:
    """`upper` is a symmetric matrix's upper triangle, with its columns contiguous."""
    for j in range(len(out)):
        entry, total = factor * vector[j], upper[j, j] * vector[j]
        for i in range(j):
            total += upper[i, j] * vector[i]
            out[i] += upper[i, j] * entry
        out[j] = factor * total


@kernel
def _add_outer(upper: Array, left: Array, right: Array) -> None:
    for j in range(len(left)):
        first, second = left[j], right[j]
        for i in range(j + 1):
            upper[i, j] += left[i] * second + right[i] * first


class Space:
    """Flat float64 NumPy vectors. Another array library overrides these members."""

    # The module that holds `where`, `clip`, `maximum`, `minimum`, `sqrt`, `log`, `ones_like`...
    xp: Any = np
    epsilon = EPSILON

    # Compiled, because on short vectors a threaded BLAS spends longer waking up than working.
    dot = staticmethod(dot)
    total = staticmethod(_total)
    largest = staticmethod(_largest)  # The largest magnitude, or NaN if there is one.
    reach = staticmethod(_reach)  # The largest entry of a step, relative to |x| + lengths.

    def move(self, x: Vector, length: float, direction: Vector) -> Vector:
        """Return x + length * direction as a new vector."""
        out = np.empty(len(x))
        _move(out, x, length, direction)
        return out

    def from_host(self, array: Array) -> Vector:
        return array

    def to_host(self, vector: Vector) -> Array:
        return np.asarray(vector)

    def random(self, size: int, seed: int) -> Vector:
        """Return repeatable entries of either sign, none of them near zero."""
        out = np.empty(size)
        _scatter(out, seed)
        return self.from_host(out)

    def pairs(self, size: int, capacity: int) -> Pairs:
        """Return an empty store for the pairs of L-BFGS."""
        return Pairs(size, capacity)

    def diagonal_matrix(self, diagonal: Vector) -> Any:
        """Return a symmetric matrix for `multiply` and `add_outer`, which use one triangle."""
        return np.diag(diagonal).T

    def multiply(self, matrix: Any, vector: Vector, factor: float) -> Vector:
        """Return factor * matrix @ vector."""
        out = np.empty(len(vector))
        _multiply(out, matrix, vector, factor)
        return out

    def add_outer(self, matrix: Any, left: Vector, right: Vector) -> None:
        """Add left rightᵀ + right leftᵀ to `matrix` in place."""
        _add_outer(matrix, left, right)

    def add_matrix(self, matrix: Any, other: Any, factor: float) -> None:
        """Add factor * other to `matrix` in place."""
        entries = matrix.T.reshape(-1)
        _move(entries, entries, factor, other.T.reshape(-1))

    def full_matrix(self, matrix: Any) -> Any:
        """Return the matrix with both triangles filled."""
        return matrix + np.triu(matrix, 1).T


NUMPY = Space()
