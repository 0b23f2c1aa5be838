"""Sparse symmetric matrices whose entries lie near the diagonal, which need no ordering.

Unsigned indices spare the kernels a test for negative ones.
"""

from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.kernels import kernel
from osculate.linalg.symmetric import Symmetric

MAX_BANDWIDTH = 16  # Diagonals above the main one. The work grows as its square.
MAX_FILL = 4  # Entries of the band for each of the matrix. Beyond that, the work is on zeros.


@kernel
def _width(pointers: Array, indices: Array) -> int:
    width = 0
    for j in range(len(pointers) - 1):
        for p in range(pointers[j], pointers[j + 1]):
            width = max(width, abs(indices[np.uint64(p)] - j))
    return width


@kernel
def _gather(band: Array, pointers: Array, indices: Array, entries: Array) -> None:
    for j in range(band.shape[1]):
        for p in range(pointers[j], pointers[j + 1]):
            i = indices[np.uint64(p)]
            if i <= j:
                band[np.uint64(j - i), np.uint64(i)] += entries[np.uint64(p)]


@kernel
def _factor(out: Array, band: Array, shift: Array) -> bool:
    """Factor as UᵀDU. Row 0 of `out` is 1/D, and the others hold the diagonals of DU."""
    rows, size = band.shape
    for j in range(size):
        for k in range(min(rows, size - j)):
            entry = band[k, j] + (0.0 if k else shift[j])
            for back in range(1, min(rows - k, j + 1)):
                i = np.uint64(j - back)
                entry -= out[back, i] * out[back + k, i] * out[0, i]
            if not (k or entry > 0):
                return False
            out[k, j] = entry if k else 1 / entry
    return True


@kernel
def _solve(out: Array, factor: Array, vector: Array) -> None:
    """Each entry waits for the one before, so that one stays in a register and is used last."""
    rows, size = factor.shape
    last = 0.0
    for j in range(size):
        total = vector[j]
        for k in range(2, min(rows, j + 1)):
            total -= factor[k, np.uint64(j - k)] * out[np.uint64(j - k)]
        link = factor[1, np.uint64(j - 1)] * factor[0, j] if rows > 1 and j else 0.0
        out[j] = last = total * factor[0, j] - link * last
    for back in range(size):
        i = np.uint64(size - 1 - back)
        total = out[i]
        for k in range(2, min(rows, back + 1)):
            total -= factor[0, i] * factor[k, i] * out[i + np.uint64(k)]
        link = factor[0, i] * factor[1, i] if rows > 1 and back else 0.0
        out[i] = last = total - link * last


def band_rows(matrix: Any) -> int:
    """Return the diagonals in one triangle of a CSC matrix's band, or 0 if that is wasteful."""
    rows = _width(matrix.indptr, matrix.indices) + 1
    is_dense = rows * matrix.shape[0] <= MAX_FILL * matrix.nnz
    return rows if rows <= MAX_BANDWIDTH + 1 and is_dense else 0


class BandedSymmetric(Symmetric):
    """Entry (k, j) of `band` is the matrix's (j, j + k)."""

    def __init__(self, rows: int, size: int) -> None:
        self.band, self.factors = np.empty((rows, size)), np.empty((rows, size))

    def load(self, matrix: Any, free: Array | None) -> None:
        band = self.band
        band.fill(0.0)
        _gather(band, matrix.indptr, matrix.indices, matrix.data)
        if free is not None:
            np.abs(band[0], out=band[0], where=~free)
            for k in range(1, len(band)):
                band[k, :-k] *= free[:-k] & free[k:]

    def diagonal(self) -> Array:
        return self.band[0]

    def multiply(self, vector: Array) -> Array:
        image = self.band[0] * vector
        for k, diagonal in enumerate(self.band[1:], 1):
            image[:-k] += diagonal[:-k] * vector[k:]
            image[k:] += diagonal[:-k] * vector[:-k]
        return image

    def factor(self, shift: Array) -> bool:
        return _factor(self.factors, self.band, shift)

    def solve(self, vector: Array) -> Array:
        _solve(out := np.empty(len(vector)), self.factors, vector)
        return out
