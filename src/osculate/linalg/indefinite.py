"""LDLᵀ factors of a symmetric indefinite matrix in a fixed pattern, which report its inertia.

The matrix is given by the entries of one triangle, and should be scaled to entries of about one.
`signs` holds +1 for the rows of variables and -1 for those of constraints. Rows that are not `free`
are left out, and a solve takes and gives zeros there.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import scipy.sparse
from scipy.linalg.lapack import dsytrf, dsytrf_lwork, dsytrs
from scipy.sparse.linalg import splu

from osculate.arrays.space import Array
from osculate.compiled.kernels import kernel
from osculate.linalg.orderings import Pattern, compressed, elimination
from osculate.linalg.triplets import Triplets

# A dense factor can pivot, and is the faster up to this size or from this share of entries on.
DENSE_SIZE, DENSE_SHARE = 120, 0.15
# Added to the diagonal, with its sign, so that redundant rows and flat directions leave a factor.
DENSE_REGULARIZATION = 1e-13
# A sparse factor cannot pivot. It raises a smaller pivot to this, since the rounding that a pivot
# causes grows as its inverse. Refinement then makes up for the change.
LEAST_PIVOT = 1e-9
PIVOTED_REGULARIZATION = 1e-22  # Below the square of the least singular value that J can show.
LEAST_PAIRED = 8  # Entries. Shorter columns gain nothing from being taken in pairs.
CANCELLED = 1e-14  # A pivot that is this share of the terms it was summed from is only rounding.


class IndefiniteFactor(ABC):
    def __init__(self, matrix: Triplets, signs: Array) -> None:
        self.rows, self.columns, self.signs = matrix.rows, matrix.columns, signs
        self.negatives = int(np.count_nonzero(signs < 0))

    @abstractmethod
    def factor(self, values: Array, shift: Array, free: Array) -> bool:
        """Factor the matrix plus diag(signs·shift). Say whether its inertia is that of `signs`."""

    @abstractmethod
    def solve(self, vector: Array) -> Array: ...

    def sharpen(self) -> bool:
        """Solve more accurately from now on, and say whether that was possible."""
        return False


def factor_for(matrix: Triplets, signs: Array, equations: Array) -> IndefiniteFactor:
    """`equations` marks the rows that have nothing on the diagonal, whatever else is free."""
    size = len(signs)
    if size <= DENSE_SIZE or len(matrix.values) >= DENSE_SHARE * size * size:
        return DenseFactor(matrix, signs)
    return SparseFactor(matrix, signs, equations)


@kernel
def _pack(
    out: Array, ranks: Array, matrix: tuple[Array, ...], signs: Array, shift: Array, free: Array
) -> tuple[int, int]:
    """Write the free rows and columns alone. Return how many there are, and how many negative."""
    (rows, columns, values), size, negatives = matrix, 0, 0
    for j in range(len(free)):
        ranks[j] = size if free[j] else -1
        size += free[j]
        negatives += free[j] and signs[j] < 0
    for k in range(size * size):
        out[k] = 0.0
    for k in range(len(values)):
        i, j = ranks[np.uint64(rows[k])], ranks[np.uint64(columns[k])]
        if min(i, j) >= 0:
            out[np.uint64(max(i, j) + size * min(i, j))] += values[k]
    for j in range(len(free)):
        if free[j]:
            out[ranks[j] * (size + 1)] += signs[j] * (shift[j] + DENSE_REGULARIZATION)
    return size, negatives


@kernel
def _count_negatives(factor: Array, pivots: Array) -> int:
    """LAPACK marks both rows of a 2 × 2 block, which has one eigenvalue of each sign."""
    halves = 0
    for j in range(len(pivots)):
        pivot = factor[j * (len(pivots) + 1)]
        if pivot != pivot:
            return -1
        halves += 1 if pivots[j] < 0 else 2 * (pivot < 0)
    return halves // 2


class DenseFactor(IndefiniteFactor):
    """With Bunch and Kaufman's pivoting."""

    def __init__(self, matrix: Triplets, signs: Array) -> None:
        super().__init__(matrix, signs)
        size = len(signs)
        self.entries, self.ranks = np.empty(size * size), np.empty(size, np.int64)
        self.room = int(dsytrf_lwork(size, lower=1)[0]) if size > DENSE_SIZE else size

    def factor(self, values: Array, shift: Array, free: Array) -> bool:
        given = self.rows, self.columns, values
        size, negatives = _pack(self.entries, self.ranks, given, self.signs, shift, free)
        self.matrix = self.entries[: size * size].reshape(size, size).T
        self.free = None if size == len(free) else free.nonzero()[0]
        if not size:
            return True
        _, self.pivots, singular = dsytrf(self.matrix, 1, self.room, 1)
        return not singular and _count_negatives(self.entries, self.pivots) == negatives

    def solve(self, vector: Array) -> Array:
        if self.free is None:
            return dsytrs(self.matrix, self.pivots, vector, 1)[0]
        found = np.zeros(len(vector))
        if len(self.free):
            found[self.free] = dsytrs(self.matrix, self.pivots, vector[self.free], 1)[0]
        return found


@kernel
def _assemble(
    out: Array, places: Array, matrix: tuple[Array, ...], signs: Array, shift: Array, free: Array
) -> None:
    """`places` are those of the entries, and then of the diagonal."""
    rows, columns, values = matrix
    for k in range(len(out)):
        out[k] = 0.0
    for k in range(len(values)):
        if free[np.uint64(rows[k])] & free[np.uint64(columns[k])]:
            out[np.uint64(places[k])] += values[k]
    for j in range(len(signs)):
        out[np.uint64(places[len(values) + j])] += signs[j] * (shift[j] if free[j] else 1.0)


@kernel
def _by_rows(by_row: tuple[Array, Array, Array], by_column: Pattern) -> None:
    (lefts, beside, is_paired), (tops, below) = by_row, by_column
    for j in range(len(tops) - 2):
        count, later = tops[j + 1] - tops[j], tops[j + 2] - tops[j + 1]
        is_paired[j] = count == later + 1 and count > LEAST_PAIRED and below[tops[j]] == j + 1
    for row in below:
        lefts[row + 2] += 1
    for k in range(2, len(lefts)):
        lefts[k] += lefts[k - 1]
    for j in range(len(tops) - 1):
        for row in below[tops[j] : tops[j + 1]]:
            beside[lefts[row + 1]] = j
            lefts[row + 1] += 1


@kernel
def _factor(
    upper: tuple[Array, Array, Array],
    by_column: tuple[Array, Array, Array],
    by_row: tuple[Array, Array, Array],
    signs: Array,
    inverses: Array,
    work: Array,
    cursors: Array,
) -> int:
    """Find each row of L by a triangular solve (Davis 2005). Return the negative pivots' count.

    A column that `is_paired` has the next one's row and then its pattern, so one pass does both.
    """
    (starts, rows, entries), (tops, below, factor), (lefts, beside, is_paired) = (
        upper,
        by_column,
        by_row,
    )
    negatives = 0
    for k in range(len(inverses)):
        for p in range(np.uint64(starts[k]), np.uint64(starts[k + 1])):
            work[rows[p]] = entries[p]
        pivot, terms, cursors[k] = work[k], abs(work[k]), tops[k]
        work[k] = 0.0
        is_applied = False
        for q in range(np.uint64(lefts[k]), np.uint64(lefts[k + 1])):
            j = beside[q]
            entry, start, end = work[j], np.uint64(tops[j]), np.uint64(cursors[j])
            if is_applied or entry == 0:
                is_applied = False
            elif is_paired[j] and start < end:
                work[j + 1] -= factor[start] * entry
                second, gap = work[j + 1], np.uint64(tops[j + 1] - tops[j] - 1)
                for p in range(start + np.uint64(1), end):
                    work[below[p]] -= factor[p] * entry + factor[p + gap] * second
                is_applied = True
            else:
                for p in range(start, end):
                    work[below[p]] -= factor[p] * entry
            work[j], factor[end], cursors[j] = 0.0, entry * inverses[j], cursors[j] + 1
            pivot, terms = pivot - factor[end] * entry, terms + abs(factor[end] * entry)
        least = max(LEAST_PIVOT, CANCELLED * terms)
        if not abs(pivot) < np.inf:
            return -1
        inverses[k] = 1 / (pivot if abs(pivot) > least else signs[k] * least)
        negatives += inverses[k] < 0
    return negatives


@kernel
def _solve(
    out: Array,
    vector: Array,
    order: Array,
    by_column: tuple[Array, ...],
    inverses: Array,
    work: Array,
) -> None:
    tops, below, factor = by_column
    for j in range(len(order)):
        work[j] = vector[order[j]]
    for j in range(len(order)):
        entry = work[j]
        for p in range(np.uint64(tops[j]), np.uint64(tops[j + 1])):
            work[below[p]] -= factor[p] * entry
    for j in range(len(order) - 1, -1, -1):
        entry = work[j] * inverses[j]
        for p in range(np.uint64(tops[j]), np.uint64(tops[j + 1])):
            entry -= factor[p] * work[below[p]]
        work[j] = out[order[j]] = entry


class SparseFactor(IndefiniteFactor):
    """In one order, chosen from the pattern. Unlike QDLDL's, it survives a pivot of zero."""

    is_sharp = False
    pivoted: Any = None

    def __init__(self, matrix: Triplets, signs: Array, equations: Array) -> None:
        super().__init__(matrix, signs)
        size, ranks = len(signs), np.empty(len(signs), np.int64)
        order, (tops, below) = elimination(matrix.rows, matrix.columns, equations)
        ranks[order] = np.arange(size)
        first, second = (np.append(ranks[side], ranks) for side in matrix[:2])
        (starts, rows), self.places = compressed(
            np.minimum(first, second), np.maximum(first, second), size
        )
        self.upper = starts, rows.astype(np.uint32), np.empty(len(rows))
        self.order, self.by_column = order.astype(np.uint32), (tops, below, np.empty(len(below)))
        self.by_row = (
            np.zeros(size + 2, np.int64),
            np.empty(len(below), np.uint32),
            np.zeros(size, bool),
        )
        _by_rows(self.by_row, (tops, below))
        self.ordered_signs, self.inverses = signs[order], np.empty(size)
        self.cursors = np.empty(size, np.int64)

    def factor(self, values: Array, shift: Array, free: Array) -> bool:
        given = self.rows, self.columns, values
        _assemble(self.upper[2], self.places, given, self.signs, shift, free)
        work = self.inverses, np.zeros(len(shift)), self.cursors
        negatives = _factor(self.upper, self.by_column, self.by_row, self.ordered_signs, *work)
        self.pivoted = None
        return negatives == self.negatives

    def sharpen(self) -> bool:
        """Without pivoting, errors grow as the condition of JJᵀ. SuperLU's grow as that of J."""
        was_sharp, self.is_sharp = self.is_sharp, True
        return not was_sharp

    def _pivoted(self) -> Any:
        starts, rows, entries = self.upper
        upper = scipy.sparse.csc_array(
            (entries, rows.astype(np.int64), starts), (len(self.order),) * 2
        )
        diagonal = PIVOTED_REGULARIZATION * self.ordered_signs - upper.diagonal()
        try:
            return splu(
                scipy.sparse.csc_array(upper + upper.T + scipy.sparse.diags_array(diagonal))
            )
        except RuntimeError:  # It is singular, which only the factor without pivoting survives.
            return False

    def solve(self, vector: Array) -> Array:
        out = np.empty(len(vector))
        if self.is_sharp and self.pivoted is None:
            self.pivoted = self._pivoted()
        if self.pivoted:
            out[self.order] = self.pivoted.solve(vector[self.order])
            return out
        _solve(out, vector, self.order, self.by_column, self.inverses, np.empty(len(vector)))
        return out
