"""Steps from a QR factor of a dense Jacobian, which stay accurate where JᵀJ would not."""

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.kernels import kernel
from osculate.linalg.triangular import back_substitute, clear, reflect, solve_normal, squared_image
from osculate.solvers.squares.vectors import (
    FREE,
    GRADIENT,
    HEADER,
    LOWER,
    NORMS,
    PINNED,
    SCALE,
    SPARE,
    STEP,
    UPPER,
    VectorDescent,
    X,
)


def new_matrices(size: int) -> Array:
    return np.zeros((4, size + 1, size + 1))


def report_width(size: int) -> int:
    """A dense report holds x, (JᵀJ)⁻¹ and the triangle, each flat, after its header."""
    return HEADER + 2 * size * (size + 1)


@kernel
def _adopt(vectors: Array, triangle: Array, fresh: Array) -> bool:
    size, total = len(triangle), 0.0
    for j in range(size):
        for k in range(j, size + 1):
            total += fresh[j, k] * fresh[j, k]
    if not total < np.inf:
        return False
    for k in range(size):
        squared = slope = 0.0
        for j in range(k + 1):
            triangle[j, k] = entry = fresh[j, k]
            squared += entry * entry
            slope += entry * fresh[j, size]
        triangle[k, size] = fresh[k, size]
        vectors[NORMS, k], vectors[GRADIENT, k] = np.sqrt(squared), slope
    return True


@kernel
def _factor(
    vectors: Array, triangle: Array, factor: Array, columns: Array, shift: float, cutoff: float
) -> int:
    """Factor the columns marked in SPARE, with damping. Unmark and count those that depend."""
    size, dependent = len(triangle), 0
    clear(factor)
    for i in range(size):
        target = triangle[i, size]
        for k in range(size):
            columns[k, i] = triangle[i, k] * vectors[SPARE, k]
            if vectors[PINNED, k]:
                target += triangle[i, k] * vectors[STEP, k]
        columns[size, i] = target
    for j in range(size):
        if vectors[SPARE, j]:
            factor[j, j] = np.sqrt(shift) * vectors[SCALE, j]
            if not reflect(factor, columns, j, j + 1, cutoff * vectors[NORMS, j]):
                vectors[SPARE, j] = factor[j, j] = 0.0
                dependent += 1
    return dependent


@kernel
def solve_step(
    vectors: Array, triangle: Array, factor: Array, columns: Array, shift: float, cutoff: float
) -> None:
    size, regular, free = len(triangle), True, True
    for j in range(size):
        vectors[SPARE, j] = vectors[FREE, j] * (1 - vectors[PINNED, j])
        free &= vectors[SPARE, j] > 0
        regular &= abs(triangle[j, j]) > cutoff * vectors[NORMS, j]
    if not regular and shift < cutoff:
        # Rounding would send the step far along a dependent column, so hold those still.
        _factor(vectors, triangle, factor, columns, 0.0, cutoff)
    if regular and free and shift == 0:  # As for most steps: the triangle is its own factor.
        for j in range(size):
            for k in range(size + 1):
                factor[j, k] = triangle[j, k]
    else:
        _factor(vectors, triangle, factor, columns, shift, 0.0)
    for j in range(size):
        vectors[SPARE, j] = -factor[j, size]
    back_substitute(factor, vectors[SPARE])
    for j in range(size):
        if not vectors[PINNED, j]:
            vectors[STEP, j] = vectors[SPARE, j]


@kernel
def _invert(
    out: Array, vectors: Array, triangle: Array, factor: Array, columns: Array, cutoff: float
) -> bool:
    """Write x, (JᵀJ)⁻¹ with zeros for fixed variables, and the triangle; say if J has full rank."""
    size = len(triangle)
    for j in range(size):
        vectors[SPARE, j], out[j] = vectors[LOWER, j] < vectors[UPPER, j], vectors[X, j]
        for k in range(size + 1):
            out[(size + j) * (size + 1) + k] = triangle[j, k]
    regular = _factor(vectors, triangle, factor, columns, 0.0, cutoff) == 0
    for j in range(size):
        row = out[(j + 1) * size : (j + 2) * size]
        for k in range(size):
            row[k] = j == k
        solve_normal(factor, row)
        regular &= row[j] * (cutoff * vectors[NORMS, j]) ** 2 < 1
        for k in range(j):
            row[k] = out[(k + 1) * size + j]
    return regular


class DenseDescent(VectorDescent):
    """Subclasses fold their Jacobian into `fresh`, and then `adopt` it."""

    triangle: Array  # R and Qᵀr at the current point.
    fresh: Array
    factor: Array  # The same with damping, for the variables that may move.
    columns: Array

    def divide(self, matrices: Array) -> None:
        """Share out the memory from `new_matrices`."""
        size = matrices.shape[1] - 1
        self.triangle, self.fresh = matrices[0][:size], matrices[1][:size]
        self.factor, self.columns = matrices[2][:size], matrices[3]

    def adopt(self, cost: float) -> float:
        finite = cost < np.inf and _adopt(self.vectors, self.triangle, self.fresh)
        return cost if finite else np.nan

    def solve_free(self) -> None:
        solve_step(self.vectors, self.triangle, self.factor, self.columns, self.shift, self.cutoff)

    def apply_inverse(self, row: int) -> None:
        solve_normal(self.factor, self.vectors[row])

    def curvature(self, row: int) -> float:
        return squared_image(self.triangle, self.vectors[row])

    def describe(self, out: Array) -> bool:
        return _invert(out, self.vectors, self.triangle, self.factor, self.columns, self.cutoff)
