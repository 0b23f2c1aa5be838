"""LDLᵀ factors of a symmetric indefinite matrix in a fixed pattern, which report its inertia.

The matrix is given by the entries of one triangle, and should be scaled to entries of about one.
`signs` holds +1 for the rows of variables and -1 for those of constraints. Rows that are not `free`
are replaced by those of diag(signs).
"""

from abc import ABC, abstractmethod

import numpy as np
import qdldl
import scipy.sparse
from scipy.linalg.lapack import dsytrf, dsytrf_lwork, dsytrs

from osculate.arrays.space import Array
from osculate.compiled.kernels import kernel
from osculate.linalg.triplets import Triplets

# A dense factor can pivot, and is the faster up to this size or from this share of entries on.
DENSE_SIZE, DENSE_SHARE = 120, 0.15
# Added to the diagonal, with its sign, so that redundant rows and flat directions leave a factor.
DENSE_REGULARIZATION = 1e-13
# A sparse factor cannot pivot. It raises a smaller pivot to this, since the rounding that a pivot
# causes grows as its inverse. Refinement then makes up for the change.
LEAST_PIVOT = 1e-9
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


def factor_for(matrix: Triplets, signs: Array, equations: Array) -> IndefiniteFactor:
    """`equations` marks the rows that have nothing on the diagonal, whatever else is free."""
    size = len(signs)
    if size <= DENSE_SIZE or len(matrix.values) >= DENSE_SHARE * size * size:
        return DenseFactor(matrix, signs)
    return SparseFactor(matrix, signs, equations)


@kernel
def _assemble(
    out: Array,
    places: Array,
    diagonals: Array,
    matrix: tuple[Array, Array, Array],
    signs: Array,
    shift: Array,
    least_shift: float,
    free: Array,
) -> None:
    rows, columns, values = matrix
    for k in range(len(out)):
        out[k] = 0.0
    for k in range(len(values)):
        if free[rows[k]] and free[columns[k]]:
            out[places[k]] += values[k]
    for j in range(len(signs)):
        out[diagonals[j]] += signs[j] * (shift[j] + least_shift if free[j] else 1.0)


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
        size, rows, columns = len(signs), matrix.rows, matrix.columns
        self.places = np.maximum(rows, columns) + size * np.minimum(rows, columns)
        self.diagonals = np.arange(0, size * size, size + 1)
        self.entries = np.empty(size * size)
        self.matrix = self.entries.reshape(size, size).T
        self.room = int(dsytrf_lwork(size, lower=1)[0]) if size > DENSE_SIZE else size

    def factor(self, values: Array, shift: Array, free: Array) -> bool:
        given, places = (self.rows, self.columns, values), (self.places, self.diagonals)
        _assemble(self.entries, *places, given, self.signs, shift, DENSE_REGULARIZATION, free)
        _, self.pivots, singular = dsytrf(self.matrix, 1, self.room, 1)
        return not singular and _count_negatives(self.entries, self.pivots) == self.negatives

    def solve(self, vector: Array) -> Array:
        return dsytrs(self.matrix, self.pivots, vector, 1)[0]


@kernel
def _delay_equations(
    ranks: Array, order: Array, equations: Array, starts: Array, others: Array, taken: Array
) -> None:
    """Put each equation after a variable of its own, which gives it a pivot that is not zero.

    `ranks` are even, so that an odd one falls between them.
    """
    for row in order:
        partner = -1
        for other in others[starts[row] : starts[row + 1] if equations[row] else 0]:
            if other != row and not taken[other] and (partner < 0 or ranks[other] < ranks[partner]):
                partner = other
        if partner >= 0:
            taken[partner], ranks[row] = True, max(ranks[row], ranks[partner] + 1)


def _elimination_order(matrix: Triplets, equations: Array) -> Array:
    """Return QDLDL's approximate minimum degree order, with the equations delayed."""
    size = len(equations)
    places = np.arange(size)
    rows = np.concatenate([matrix.rows, matrix.columns, places])
    columns = np.concatenate([matrix.columns, matrix.rows, places])
    pattern = scipy.sparse.csc_matrix((1.0 * (rows == columns), (rows, columns)), (size, size))
    order = qdldl.Solver(pattern).factors()[2].astype(np.int64)
    ranks = np.empty(size, np.int64)
    ranks[order] = 2 * places
    structure = pattern.indptr.astype(np.int64), pattern.indices.astype(np.int64)
    _delay_equations(ranks, order, equations, *structure, np.zeros(size, bool))
    return np.argsort(ranks, kind="stable")


@kernel
def _walk_tree(
    starts: Array, rows: Array, parents: Array, marks: Array, cursors: Array, out: Array
) -> None:
    """Visit the entries of L row by row, along the elimination tree (Liu 1990).

    Each advances its column's cursor, and is written there if `out` has room.
    """
    for k in range(len(parents)):
        marks[k] = k
        for i in rows[starts[k] : starts[k + 1]]:
            while marks[i] != k:
                if len(out):
                    out[cursors[i]] = k
                parents[i] = k if parents[i] < 0 else parents[i]
                marks[i], cursors[i] = k, cursors[i] + 1
                i = parents[i]


@kernel
def _factor(
    upper: tuple[Array, Array, Array],
    by_column: tuple[Array, Array, Array],
    by_row: tuple[Array, Array],
    signs: Array,
    pivots: Array,
    work: Array,
    cursors: Array,
) -> int:
    """Find each row of L by a triangular solve (Davis 2005). Return the negative pivots' count."""
    (starts, rows, entries), (tops, below, factor), (lefts, beside) = upper, by_column, by_row
    negatives = 0
    for k in range(len(pivots)):
        for p in range(starts[k], starts[k + 1]):
            work[rows[p]] = entries[p]
        pivot, terms, cursors[k] = work[k], abs(work[k]), tops[k]
        work[k] = 0.0
        for j in beside[lefts[k] : lefts[k + 1]]:
            entry, end, work[j] = work[j], cursors[j], 0.0
            if entry != 0:
                for p in range(np.uint64(tops[j]), np.uint64(end)):
                    work[below[p]] -= factor[p] * entry
            factor[end], cursors[j] = entry / pivots[j], end + 1
            pivot, terms = pivot - factor[end] * entry, terms + abs(factor[end] * entry)
        least = max(LEAST_PIVOT, CANCELLED * terms)
        if not abs(pivot) < np.inf:
            return -1
        pivots[k] = pivot if abs(pivot) > least else signs[k] * least
        negatives += pivots[k] < 0
    return negatives


@kernel
def _solve(
    out: Array,
    vector: Array,
    order: Array,
    by_column: tuple[Array, ...],
    pivots: Array,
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
        entry = work[j] / pivots[j]
        for p in range(np.uint64(tops[j]), np.uint64(tops[j + 1])):
            entry -= factor[p] * work[below[p]]
        work[j] = out[order[j]] = entry


class SparseFactor(IndefiniteFactor):
    """In one order, chosen from the pattern. Unlike QDLDL's, it survives a pivot of zero."""

    def __init__(self, matrix: Triplets, signs: Array, equations: Array) -> None:
        super().__init__(matrix, signs)
        size = len(signs)
        self.order = _elimination_order(matrix, equations)
        ranks = np.empty(size, np.int64)
        ranks[self.order] = np.arange(size)
        first, second = ranks[matrix.rows], ranks[matrix.columns]
        keys = np.maximum(first, second) * size + np.minimum(first, second)
        keys, places = np.unique(np.append(keys, ranks * (size + 1)), return_inverse=True)
        self.places, self.diagonals = places[:-size], places[-size:]
        starts, rows = np.searchsorted(keys, np.arange(size + 1) * size), keys % size
        self.upper = starts, rows, np.empty(len(keys))
        self.ordered_signs, self.pivots = signs[self.order], np.empty(size)
        self._analyse(starts, rows)

    def _analyse(self, starts: Array, rows: Array) -> None:
        size = len(self.signs)
        tree, tops = (np.full(size, -1), np.full(size, -1)), np.zeros(size + 1, np.int64)
        _walk_tree(starts, rows, *tree, tops[1:], np.empty(0, np.int32))
        tops = np.cumsum(tops)
        self.cursors, below = tops[:-1].copy(), np.empty(tops[-1], np.int32)
        _walk_tree(starts, rows, *tree, self.cursors, below)
        across = scipy.sparse.csc_array(
            (np.ones(len(below), bool), below, tops), (size, size)
        ).tocsr()
        # Unsigned indices spare the inner loops a test for negative ones.
        self.by_column = tops, below.view(np.uint32), np.empty(len(below))
        self.by_row = across.indptr.astype(np.int64), across.indices.astype(np.uint32)

    def factor(self, values: Array, shift: Array, free: Array) -> bool:
        given = self.rows, self.columns, values
        _assemble(self.upper[2], self.places, self.diagonals, given, self.signs, shift, 0.0, free)
        work = self.pivots, np.zeros(len(shift)), self.cursors
        negatives = _factor(self.upper, self.by_column, self.by_row, self.ordered_signs, *work)
        return negatives == self.negatives

    def solve(self, vector: Array) -> Array:
        out = np.empty(len(vector))
        _solve(out, vector, self.order, self.by_column, self.pivots, np.empty(len(vector)))
        return out
