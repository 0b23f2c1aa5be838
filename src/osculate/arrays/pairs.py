"""The steps and gradient changes that L-BFGS remembers, and the compact product with them.

With S and Y the pairs, R the upper triangle of SᵀY and γD the first matrix, the inverse Hessian is

    H = γD + [S  γDY] [R⁻ᵀ(diag(R) + γYᵀDY)R⁻¹   -R⁻ᵀ] [Sᵀ   ]
                      [-R⁻¹                        0  ] [γYᵀD]

(Byrd, Nocedal and Schnabel 1994, equation 2.6). Each pair is divided by √(sᵀy), which leaves H
as it is, makes diag(R) the identity and keeps the rows within the range of float32.
"""

from typing import Any

import numpy as np
from numpy import empty  # Looking it up in the module would take a fifth as long as the call.
from numpy.typing import NDArray

from osculate.compiled.kernels import kernel, vector_kernel

Array = NDArray[Any]

# From this size on, time goes to reading memory, and float32 rows halve it.
SINGLE_PRECISION_SIZE = 20_000
# Entries of a vector that stay in cache while every row passes over them.
BLOCK = 4096


@kernel
def compact_weights(
    tables: Array, products: Array, stored: int, fresh: bool, least: float
) -> float:
    """Turn the rows' products with v into their weights in Hv, in place; return γ ≥ `least`.

    Row 2j is sⱼ and row 2j + 1 is Dyⱼ. `products[0]` holds their products with v, and
    `products[1]` those with the newest y if it is `fresh`. `tables` holds SᵀY and YᵀDY.
    """
    capacity = tables.shape[1]
    count = min(stored, capacity)
    newest = (stored - 1) % capacity
    cross, gram = tables[0], tables[1]
    if fresh:
        for j in range(count):
            cross[j, newest] = products[1, 2 * j]
            gram[j, newest] = gram[newest, j] = products[1, 2 * j + 1]
    gamma = max(1.0 / gram[newest, newest], least)
    weights, solved = products[0], products[1]
    for age in range(count):
        i = newest - age + (capacity if age > newest else 0)
        total = weights[2 * i]
        for younger in range(age):
            j = newest - younger + (capacity if younger > newest else 0)
            total -= cross[i, j] * solved[j]
        solved[i] = total
    for age in range(count - 1, -1, -1):
        i = newest - age + (capacity if age > newest else 0)
        total = -weights[2 * i + 1]
        for j in range(count):
            total += gram[i, j] * solved[j]
        total = solved[i] + gamma * total
        for older in range(age + 1, count):
            j = newest - older + (capacity if older > newest else 0)
            total -= cross[j, i] * weights[2 * j]
        weights[2 * i], weights[2 * i + 1] = total, -gamma * solved[i]
    return gamma


@vector_kernel
def _append(
    rows: Array, slot: int, scale: Array, old_x: Array, x: Array, old_slope: Array, slope: Array
) -> bool:
    curvature = 0.0
    for i in range(x.size):
        curvature += (x[i] - old_x[i]) * (slope[i] - old_slope[i])
    if not 0.0 < curvature < np.inf:
        return False
    factor = 1.0 / np.sqrt(curvature)
    for i in range(x.size):
        rows[2 * slot, i] = factor * (x[i] - old_x[i])
        rows[2 * slot + 1, i] = factor * scale[i] * (slope[i] - old_slope[i])
    return True


@vector_kernel
def _descend(
    out: Array,
    rows: Array,
    tables: Array,
    products: Array,
    stored: int,
    fresh: bool,
    scale: Array,
    vector: Array,
) -> float:
    capacity, size = tables.shape[1], vector.size
    used, newest = 2 * min(stored, capacity), 2 * ((stored - 1) % capacity) + 1
    for j in range(used):
        products[0, j] = products[1, j] = 0.0
    for start in range(0, size, BLOCK):
        block = slice(start, min(start + BLOCK, size))
        part, change, scaled, diagonal = (
            vector[block],
            out[block],
            rows[newest, block],
            scale[block],
        )
        for i in range(part.size):
            change[i] = scaled[i] / diagonal[i]
        for j in range(0, used, 2):
            step, scaled = rows[j, block], rows[j + 1, block]
            step_part = step_change = scaled_part = scaled_change = 0.0
            for i in range(part.size):
                step_part += step[i] * part[i]
                step_change += step[i] * change[i]
                scaled_part += scaled[i] * part[i]
                scaled_change += scaled[i] * change[i]
            products[0, j] += step_part
            products[1, j] += step_change
            products[0, j + 1] += scaled_part
            products[1, j + 1] += scaled_change
    gamma, slope = compact_weights(tables, products, stored, fresh, 0.0), 0.0
    for start in range(0, size, BLOCK):
        block = slice(start, min(start + BLOCK, size))
        part, result, diagonal = vector[block], out[block], scale[block]
        for i in range(part.size):
            result[i] = -gamma * diagonal[i] * part[i]
        for j in range(0, used, 2):
            step, scaled = rows[j, block], rows[j + 1, block]
            first, second = products[0, j], products[0, j + 1]
            for i in range(part.size):
                result[i] -= first * step[i] + second * scaled[i]
        for i in range(part.size):
            slope += result[i] * part[i]
    return slope


@vector_kernel
def _squares(out: Array, rows: Array) -> None:
    for start in range(0, rows.shape[1], BLOCK):
        for j in range(len(rows)):
            row, total = rows[j, start : start + BLOCK], out[j % 2, start : start + BLOCK]
            for i in range(row.size):
                total[i] += float(row[i]) * float(row[i])


@vector_kernel
def _rescale(rows: Array, gram: Array, factors: Array, scale: Array, change: Array) -> None:
    count = len(rows) // 2
    for j in range(count):
        for k in range(count):
            gram[j, k] = 0.0
    for start in range(0, scale.size, BLOCK):
        factor, diagonal = factors[start : start + BLOCK], scale[start : start + BLOCK]
        for j in range(count):
            row = rows[2 * j + 1, start : start + BLOCK]
            for i in range(row.size):
                row[i] *= factor[i]
                change[i] = row[i] / diagonal[i]
            for k in range(j + 1):
                other, total = rows[2 * k + 1, start : start + BLOCK], 0.0
                for i in range(row.size):
                    total += other[i] * change[i]
                gram[j, k] = gram[k, j] = gram[j, k] + total


class Pairs:
    """A ring of the last `capacity` pairs, as the rows of one matrix."""

    def __init__(self, size: int, capacity: int) -> None:
        dtype = np.float32 if size >= SINGLE_PRECISION_SIZE else np.float64
        self.rows: Any = np.empty((2 * capacity, size), dtype)
        self.tables = np.zeros((2, capacity, capacity))
        self.products = np.empty((2, 2 * capacity))
        self.capacity = capacity
        self.stored = 0
        self.fresh = False

    def append(self, scale: Any, old_x: Any, x: Any, old_gradient: Any, gradient: Any) -> bool:
        """Remember a pair if its curvature is positive, and say whether it was."""
        if self.fresh:  # The tables lack the previous pair until a product is taken.
            self.descend(scale, gradient)
        slot = self.stored % self.capacity
        self.fresh = _append(self.rows, slot, scale, old_x, x, old_gradient, gradient)
        if self.fresh:
            self.stored += 1
        return self.fresh

    def descend(self, scale: Any, vector: Any) -> tuple[Any, float]:
        """Return -H @ vector and its product with `vector`. At least one pair must be stored."""
        out = empty(len(vector))
        slope = _descend(
            out, self.rows, self.tables, self.products, self.stored, self.fresh, scale, vector
        )
        self.fresh = False
        return out, slope

    def squares(self) -> Any:
        """Return Σs² and Σ(Dy)² over the pairs, for each variable."""
        out = np.zeros((2, self.rows.shape[1]))
        _squares(out, self.rows[: 2 * self.stored])
        return out

    def rescale(self, factors: Any, scale: Any) -> None:
        """Follow D, which was multiplied by `factors` to give `scale`."""
        _rescale(self.rows[: 2 * self.stored], self.tables[1], factors, scale, np.empty(BLOCK))
