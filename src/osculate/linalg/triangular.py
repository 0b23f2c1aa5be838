"""QR factors built a block of rows at a time, so that no tall matrix is ever held.

An `r_factor` has shape (n, n + 1): the factor R, and beside it Qᵀ times the right-hand side.
"""

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.kernels import jitable, kernel, vector_kernel

# A smaller sum of squares, as in the far tail of a peak, has lost digits to underflow. A reflection
# made from it would not be orthogonal, and would spoil the other columns.
SMALLEST_SQUARE = 1e-306


@vector_kernel
def reflect(r_factor: Array, columns: Array, j: int, count: int, least: float) -> bool:
    """Fold column j of a block into `r_factor` by a Householder reflection.

    `columns[k, :count]` is column k of the block, which is overwritten. A column whose norm is
    not above `least` is left out, and False is returned.
    """
    squared = 0.0
    for i in range(count):
        squared += columns[j, i] * columns[j, i]
    if squared <= max(least * least, SMALLEST_SQUARE):
        return False
    corner = r_factor[j, j]
    pivot = -np.copysign(np.sqrt(corner * corner + squared), corner)
    head, inverse = corner - pivot, 1 / (pivot * (corner - pivot))
    r_factor[j, j] = pivot
    for k in range(j + 1, r_factor.shape[1]):
        weight = head * r_factor[j, k]
        for i in range(count):
            weight += columns[j, i] * columns[k, i]
        weight *= inverse
        r_factor[j, k] += weight * head
        for i in range(count):
            columns[k, i] += weight * columns[j, i]
    return True


@kernel
def clear(matrix: Array) -> None:
    for j in range(matrix.shape[0]):
        for k in range(matrix.shape[1]):
            matrix[j, k] = 0.0


@kernel
def absorb(r_factor: Array, columns: Array, count: int) -> None:
    """Fold a block of `count` rows into `r_factor`."""
    for j in range(len(r_factor)):
        reflect(r_factor, columns, j, count, 0.0)


@jitable
def _between(start: int, stop: int) -> range:
    """Count unsigned: a loop that must test for negative indices does not vectorize."""
    return range(np.uint64(start), np.uint64(stop))


@vector_kernel
def back_substitute(r_factor: Array, vector: Array) -> None:
    """Solve Rx = vector in place. Where the diagonal is zero, so is x."""
    size = len(r_factor)
    for j in range(size - 1, -1, -1):
        total = vector[j]
        for k in _between(j + 1, size):
            total -= r_factor[j, k] * vector[k]
        vector[j] = total / r_factor[j, j] if r_factor[j, j] else 0.0


@vector_kernel
def solve_normal(r_factor: Array, vector: Array) -> None:
    """Solve RᵀRx = vector in place."""
    size = len(r_factor)
    for j in range(size):
        entry = vector[j] = vector[j] / r_factor[j, j] if r_factor[j, j] else 0.0
        for k in _between(j + 1, size):
            vector[k] -= r_factor[j, k] * entry
    back_substitute(r_factor, vector)


@vector_kernel
def squared_image(r_factor: Array, vector: Array) -> float:
    """Return ‖R @ vector‖²."""
    total = 0.0
    for j in range(len(r_factor)):
        entry = 0.0
        for k in _between(j, len(r_factor)):
            entry += r_factor[j, k] * vector[k]
        total += entry * entry
    return total
