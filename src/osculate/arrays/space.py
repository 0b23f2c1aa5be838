"""The few vector operations that solvers need from an array library, and NumPy's version.

In a kernel this module stands in for `NUMPY`, so a function of a space can be compiled as it is.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy import empty  # Looking it up in the module would take a fifth as long as the call.
from numpy.typing import NDArray

from osculate.arrays.pairs import Pairs
from osculate.compiled.intrinsics import from_bits, to_bits
from osculate.compiled.kernels import allocating, kernel, vector_kernel

# A flat array of any library. Arithmetic, comparisons, `abs` and `.any()` work on it directly.
Vector: TypeAlias = Any
Array: TypeAlias = NDArray[Any]

EPSILON = float(np.finfo(float).eps)
TINY = 1e-300  # It keeps a divisor from zero, and its inverse is finite.
FLOAT, EMPTY = np.dtype(float), np.empty(0)


@vector_kernel
def dot(left: Array, right: Array) -> float:
    total = 0.0
    for i in range(left.size):
        total += left[i] * right[i]
    return total


@vector_kernel
def dots(left: Array, first: Array, second: Array) -> tuple[float, float]:
    """Return the products of `left` with two vectors, in one pass."""
    with_first = with_second = 0.0
    for i in range(left.size):
        with_first += left[i] * first[i]
        with_second += left[i] * second[i]
    return with_first, with_second


@vector_kernel
def squared_length(vector: Array, scale: Array) -> float:
    """Return Σ vector² / scale."""
    total = 0.0
    for i in range(vector.size):
        total += vector[i] * (vector[i] / scale[i])
    return total


@vector_kernel
def weighted_dot(left: Array, weights: Array, right: Array) -> float:
    total = 0.0
    for i in range(left.size):
        total += left[i] * (weights[i] * right[i])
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


@allocating
def move(x: Vector, length: float, direction: Vector) -> Vector:
    """Return x + length * direction as a new vector."""
    out = empty(len(x))
    _move(out, x, length, direction)
    return out


@kernel
def _blend(out: Array, a: float, first: Array, b: float, second: Array) -> None:
    for i in range(out.size):
        out[i] = a * first[i] + b * second[i]


def blend(a: float, first: Vector, b: float, second: Vector) -> Vector:
    """Return a * first + b * second as a new vector."""
    out = empty(len(first))
    _blend(out, a, first, b, second)
    return out


@kernel
def _scale(out: Array, factor: float, weights: Array, vector: Array) -> None:
    for i in range(out.size):
        out[i] = factor * (weights[i] * vector[i])


def scaled(factor: float, weights: Vector, vector: Vector) -> Vector:
    """Return factor * weights * vector as a new vector."""
    out = empty(len(vector))
    _scale(out, factor, weights, vector)
    return out


@kernel
def _mask(out: Array, vector: Array, free: Array) -> None:
    for i in range(out.size):
        out[i] = vector[i] * free[i]


def masked(vector: Vector, free: Vector | None) -> Vector:
    """Return the vector with zeros where it is not `free`; itself if that is None."""
    if free is None:
        return vector
    out = empty(len(vector))
    _mask(out, vector, free)
    return out


@kernel
def _choose(out: Array, marks: Array, marked: Array, others: Array) -> None:
    for i in range(out.size):
        first, second = marked[i], others[i]
        out[i] = first if marks[i] else second


def choose(marks: Vector, marked: Vector, others: Vector) -> Vector:
    """Return the entries of `marked` where `marks` holds, and else those of `others`."""
    out = empty(len(marked))
    _choose(out, marks, marked, others)
    return out


@kernel
def _add_weighted(out: Array, x: Array, weights: Array, vector: Array) -> None:
    for i in range(out.size):
        out[i] = x[i] + weights[i] * vector[i]


def add_weighted(x: Vector, weights: Vector, vector: Vector) -> Vector:
    """Return x + weights * vector as a new vector."""
    out = empty(len(x))
    _add_weighted(out, x, weights, vector)
    return out


@kernel
def add_squares(total: Array, vector: Array, factor: float) -> None:
    """Add (factor * vector)² to `total`, in place."""
    for i in range(total.size):
        total[i] += (factor * vector[i]) ** 2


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
    # As integers, magnitudes keep their order with NaN above all, and their maximum vectorizes.
    peak = 0
    for i in range(vector.size):
        peak = max(peak, to_bits(abs(vector[i])))
    return from_bits(peak)


@kernel
def _reach(step: Array, x: Array, lengths: Array) -> float:
    peak = 0
    for i in range(x.size):
        share = abs(step[i]) / (abs(x[i]) + lengths[i])
        peak = max(peak, to_bits(share if share > 0 else 0.0))
    return from_bits(peak)


@vector_kernel
def _multiply(out: Array, upper: Array, vector: Array, factor: float) -> None:
    """`upper` is a symmetric matrix's upper triangle, with its columns contiguous."""
    for j in range(len(out)):
        entry, total = factor * vector[j], upper[j, j] * vector[j]
        for i in range(j):
            total += upper[i, j] * vector[i]
            out[i] += upper[i, j] * entry
        out[j] = factor * total


@allocating
def multiply(matrix: Any, vector: Vector, factor: float) -> Vector:
    """Return factor * matrix @ vector."""
    out = empty(len(vector))
    _multiply(out, matrix, vector, factor)
    return out


@kernel
def add_outer(upper: Any, left: Vector, right: Vector, square: float, cross: float) -> None:
    """Add square·left leftᵀ + cross·(left rightᵀ + right leftᵀ) to a matrix in place."""
    for j in range(len(left)):
        first, second = square * left[j] + cross * right[j], cross * left[j]
        for i in range(j + 1):
            upper[i, j] += left[i] * first + right[i] * second


@kernel
def add_matrix(upper: Any, other: Any, factor: float) -> None:
    """Add factor * other to a matrix in place."""
    for j in range(len(upper)):
        for i in range(j + 1):
            upper[i, j] += factor * other[i, j]


@kernel
def _mirror(out: Array, upper: Array, factor: float) -> None:
    for j in range(len(out)):
        for i in range(j + 1):
            out[i, j] = out[j, i] = factor * upper[i, j]


class Space:
    """Flat float64 NumPy vectors. Another array library overrides these members."""

    # The module that holds `where`, `clip`, `maximum`, `minimum`, `sqrt`, `log`, `ones_like`...
    xp: Any = np
    epsilon = EPSILON

    # Compiled, because on short vectors a threaded BLAS spends longer waking up than working.
    dot = staticmethod(dot)
    dots = staticmethod(dots)
    weighted_dot = staticmethod(weighted_dot)
    squared_length = staticmethod(squared_length)
    total = staticmethod(_total)
    largest = staticmethod(_largest)  # The largest magnitude, or NaN if there is one.
    reach = staticmethod(_reach)  # The largest entry of a step, relative to |x| + lengths.
    move = staticmethod(move)
    blend = staticmethod(blend)
    scaled = staticmethod(scaled)
    masked = staticmethod(masked)
    choose = staticmethod(choose)
    add_weighted = staticmethod(add_weighted)
    add_squares = staticmethod(add_squares)
    # These take the matrices of `diagonal_matrix`.
    multiply = staticmethod(multiply)
    add_outer = staticmethod(add_outer)
    add_matrix = staticmethod(add_matrix)

    def zeros(self, size: int) -> Vector:
        return np.zeros(size)

    def count_nonzero(self, vector: Vector) -> int:
        """On short vectors, `any` and `sum` take far longer."""
        return int(np.count_nonzero(vector))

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
        """Return a symmetric matrix, of which one triangle is kept up."""
        matrix = np.zeros((len(diagonal),) * 2)
        matrix.ravel()[:: len(diagonal) + 1] = diagonal
        return matrix.T

    def full_matrix(self, matrix: Any, factor: float) -> Any:
        """Return factor * matrix as an ordinary array."""
        _mirror(out := np.empty(matrix.shape), matrix, factor)
        return out


NUMPY = Space()
