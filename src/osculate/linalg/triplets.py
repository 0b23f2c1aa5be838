"""Sparse matrices as plain lists of entries, which cost next to nothing to make and to join."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from osculate.arrays.space import Array
from osculate.compiled.kernels import kernel

FULL_PATTERN = 400  # Entries. A dense matrix up to this size keeps its zeros, and so its pattern.


@kernel
def _accumulate(out: Array, targets: Array, sources: Array, values: Array, vector: Array) -> None:
    for k in range(len(values)):
        out[targets[k]] += values[k] * vector[sources[k]]


@kernel
def _row_peaks(out: Array, rows: Array, columns: Array, values: Array, scales: Array) -> None:
    for k in range(len(values)):
        out[rows[k]] = max(out[rows[k]], abs(values[k]) * scales[columns[k]])


class Triplets(NamedTuple):
    """Entries at the same place add up. The arrays are shared, so nothing may write to them."""

    rows: Array
    columns: Array
    values: Array
    shape: tuple[int, int]

    def dot(self, vector: Array) -> Array:
        _accumulate(out := np.zeros(self.shape[0]), self.rows, self.columns, self.values, vector)
        return out

    def transposed_dot(self, vector: Array) -> Array:
        _accumulate(out := np.zeros(self.shape[1]), self.columns, self.rows, self.values, vector)
        return out

    def row_peaks(self, scales: Array) -> Array:
        """Return the largest magnitude in each row, once the columns are multiplied by `scales`."""
        _row_peaks(out := np.zeros(self.shape[0]), self.rows, self.columns, self.values, scales)
        return out

    def with_values(self, values: Array) -> "Triplets":
        return Triplets(self.rows, self.columns, values, self.shape)

    def magnitudes(self) -> "Triplets":
        return self.with_values(abs(self.values))

    def transposed(self) -> "Triplets":
        return Triplets(self.columns, self.rows, self.values, self.shape[::-1])

    def selected(self, entries: Array) -> "Triplets":
        return Triplets(self.rows[entries], self.columns[entries], self.values[entries], self.shape)

    def has_pattern(self, rows: Array, columns: Array) -> bool:
        return _same(self.rows, rows) and _same(self.columns, columns)

    def dense(self) -> Array:
        height, width = self.shape
        flat = np.bincount(self.rows * width + self.columns, self.values, height * width)
        return flat.astype(float, copy=False).reshape(self.shape)

    def sparse(self) -> Any:
        return scipy.sparse.csr_array((self.values, (self.rows, self.columns)), self.shape)


def _same(one: Array, other: Array) -> bool:
    return one is other or one.tobytes() == other.tobytes()


def no_entries(shape: tuple[int, int]) -> Triplets:
    return Triplets(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0), shape)


def diagonal(values: Array) -> Triplets:
    places = np.arange(len(values))
    return Triplets(places, places, values, (len(values),) * 2)


def added(parts: Sequence[Triplets]) -> Triplets:
    """Return the sum. A smaller matrix lies in the top left corner of a larger."""
    if len(parts) == 1:
        return parts[0]
    rows, columns, values, shapes = zip(*parts, strict=True)
    return Triplets(
        np.concatenate(rows), np.concatenate(columns), np.concatenate(values), max(shapes)
    )


def stacked(parts: Sequence[Triplets]) -> Triplets:
    if len(parts) == 1:
        return parts[0]
    moved, top = [], 0
    for rows, columns, values, (height, width) in parts:
        moved.append(Triplets(rows + top, columns, values, (top := top + height, width)))
    return added(moved)


@lru_cache(maxsize=16)
def _every_place(shape: tuple[int, int]) -> tuple[Array, Array]:
    rows, columns = np.divmod(np.arange(shape[0] * shape[1]), shape[1])
    return rows, columns


class Reader:
    """Turns a run's matrices into triplets, in a pattern that changes as seldom as it can."""

    def __init__(self) -> None:
        self.seen: Any = None  # Where any dense matrix so far was not zero.
        self.pattern: tuple[Array, ...] = ()
        self.structure = b"", b""  # Of the last sparse matrix.

    def __call__(self, matrix: Any) -> Triplets:
        if isinstance(matrix, np.ndarray):
            return self._dense(matrix)
        matrix = matrix.tocsr()
        structure = matrix.indptr.tobytes(), matrix.indices.tobytes()
        if structure != self.structure or self.seen is not None:
            rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
            self.pattern = rows, matrix.indices.astype(np.int64)
            self.structure, self.seen = structure, None
        return Triplets(self.pattern[0], self.pattern[1], matrix.data.astype(float), matrix.shape)

    def _dense(self, matrix: Any) -> Triplets:
        if matrix.size <= FULL_PATTERN:
            return Triplets(*_every_place(matrix.shape), matrix.flatten(), matrix.shape)
        used = matrix != 0
        if self.seen is None or (used > self.seen).any():
            self.seen = used if self.seen is None else used | self.seen
            self.pattern = tuple(map(np.ascontiguousarray, self.seen.nonzero()))
        return Triplets(self.pattern[0], self.pattern[1], matrix[self.seen], matrix.shape)
