"""Factor JᵀJ + D where most columns of J fall in small blocks, no two of which share a row.

The points of a bundle adjustment are such blocks, as are the groups of a global fit. Each is
eliminated straight from its rows, and LAPACK factors the Schur complement of the other columns.
JᵀJ itself is never formed.
"""

from typing import Any

import numpy as np
from scipy.linalg import lapack

from osculate.arrays.space import Array
from osculate.compiled.intrinsics import shifted
from osculate.compiled.kernels import kernel, vector_kernel
from osculate.linalg.schur import LARGEST_REST

WIDEST_BLOCK = 16
NONE = -1


@kernel
def _find_blocks(
    pointers: Array, rows: Array, order: Array, owners: Array, blocks: Array, widths: Array
) -> int:
    """Put each column in the one block that owns any of its rows, or in a new one; count them."""
    count = 0
    for j in order:
        block, fits = NONE, True
        for row in rows[pointers[j] : pointers[j + 1]]:
            fits = owners[row] == NONE or block == NONE or owners[row] == block
            block = max(block, owners[row])
            if not fits:
                break
        if fits and (block == NONE or widths[block] < WIDEST_BLOCK):
            block, count = (count, count + 1) if block == NONE else (block, count)
            blocks[j] = block
            widths[block] += 1
            for row in rows[pointers[j] : pointers[j + 1]]:
                owners[row] = block
    return count


@kernel
def _list_columns(
    ends: Array, entries: Array, own: Array, widths: Array, marks: Array, lists: tuple[Array, ...]
) -> None:
    """List each block's own columns, and then the others in its rows.

    `entries` holds the column of each entry, and gets its position in its block's list.
    """
    (starts, columns), at, taken = lists, 0, 0
    for block in range(len(widths)):
        first = starts[block] = at
        for j in own[taken : taken + widths[block]]:
            columns[at], marks[j], at = j, at, at + 1
        taken += widths[block]
        for p in range(ends[block], ends[block + 1]):
            j = entries[p]
            if marks[j] < first:
                columns[at], marks[j], at = j, at, at + 1
            entries[p] = marks[j] - first
    starts[len(widths)] = at


@vector_kernel
def _eliminate(
    rows: tuple[Array, ...],
    blocks: tuple[Array, ...],
    values: Array,
    shifts: Array,
    panels: Array,
    rest: Array,
    work: Array,
) -> bool:
    """Give each block its rows of the Cholesky factor, and add the complement to `rest`.

    Each pair of columns goes to one triangle of `rest` or to the other.
    """
    first_rows, pointers, positions, sources = rows
    widths, starts, columns, places = blocks
    panel = shifted(panels, 0)
    for block in range(len(widths)):
        width, length = widths[block], starts[block + 1] - starts[block]
        own = places[starts[block] :]
        for i in range(width * length):
            panel[i] = 0.0
        for row in range(first_rows[block], first_rows[block + 1]):
            first, count = pointers[row], np.uint64(pointers[row + 1] - pointers[row])
            at = positions[first:]
            for p in range(count):
                work[p] = values[sources[first + np.int64(p)]]
            for p in range(count):
                if at[p] < width:
                    target, value = shifted(panel, np.int64(at[p]) * length), work[p]
                    for q in range(count):
                        target[np.int64(at[q])] += value * work[q]
                    continue
                target, value = shifted(rest[own[at[p]]], 0), work[p]
                for q in range(p, count):  # The block's own columns go to the spare last one.
                    target[np.int64(own[at[q]])] += value * work[q]
        for i in range(width):
            pivot_row = shifted(panel, i * length)
            pivot_row[i] += shifts[columns[starts[block] + i]]
            if not pivot_row[i] > 0:
                return False
            inverse = 1 / np.sqrt(pivot_row[i])
            for q in range(length):
                pivot_row[q] *= inverse
            for k in range(i + 1, width):
                later, factor = shifted(panel, k * length), pivot_row[k]
                for q in range(length):
                    later[q] -= factor * pivot_row[q]
        for p in range(width, length if width else 0):
            target = shifted(rest[own[p]], 0)
            for i in range(0, width, 3):  # Three at a time, since `rest` is reached by an index.
                first_row, last = shifted(panel, i * length), width - 1
                second_row = shifted(panel, min(i + 1, last) * length)
                third_row = shifted(panel, min(i + 2, last) * length)
                a, b, c = first_row[p], second_row[p] * (i < last), third_row[p] * (i + 1 < last)
                for q in range(p, length):
                    product = a * first_row[q] + b * second_row[q] + c * third_row[q]
                    target[np.int64(own[np.uint64(q)])] -= product
        panel = shifted(panel, width * length)
    return True


@vector_kernel
def _substitute(blocks: tuple[Array, ...], panels: Array, x: Array, forward: bool) -> None:
    widths, starts, columns, _ = blocks
    at = 0 if forward else len(panels)
    for turn in range(len(widths)):
        block = turn if forward else len(widths) - 1 - turn
        own = columns[starts[block] : starts[block + 1]]
        for step in range(widths[block]):
            i = step if forward else widths[block] - 1 - step
            row, at = (at, at + len(own)) if forward else (at - len(own), at - len(own))
            value, pivot = x[own[i]], panels[row + i]
            for q in range(np.uint64(i + 1), np.uint64(len(own))):
                if forward:
                    x[own[q]] -= panels[np.uint64(row) + q] * (value / pivot)
                else:
                    value -= panels[np.uint64(row) + q] * x[own[q]]
            x[own[i]] = value / pivot


class SeparableFactor:
    """For one CSC pattern of J. It is of use only if it `pays`."""

    def __init__(self, jacobian: Any) -> None:
        (height, size), structure = jacobian.shape, (jacobian.indptr, jacobian.indices)
        owners, blocks, widths = np.full(height, NONE), np.full(size, NONE), np.zeros(size + 1, int)
        order = np.argsort(np.diff(jacobian.indptr), kind="stable")
        count = _find_blocks(*structure, order, owners, blocks, widths)
        self.kept = np.flatnonzero(blocks == NONE)
        self.pays = 0 < len(self.kept) <= min(LARGEST_REST, size / 2)
        if self.pays:
            owners[owners == NONE] = count  # A last block, with no columns of its own.
            self._arrange(jacobian, owners, blocks, widths[: count + 1])

    def _arrange(self, jacobian: Any, owners: Array, blocks: Array, widths: Array) -> None:
        rest, size = len(self.kept), len(blocks)
        ranks = np.empty(len(owners), jacobian.indices.dtype)
        ranks[np.argsort(owners, kind="stable")] = np.arange(len(owners))
        parts = np.arange(jacobian.nnz, dtype=np.uint32), ranks[jacobian.indices], jacobian.indptr
        by_row = type(jacobian)(parts, jacobian.shape).tocsr()
        first_rows = np.append(0, np.cumsum(np.bincount(owners, minlength=len(widths))))
        pointers, positions = by_row.indptr.astype(int), by_row.indices.astype(np.uint32)
        starts, columns = np.empty(len(widths) + 1, int), np.empty(jacobian.nnz + size, np.uint32)
        own, marks = np.argsort(blocks, kind="stable")[rest:], np.full(size, NONE)
        _list_columns(pointers[first_rows], positions, own, widths, marks, (starts, columns))
        places, columns = np.full(size, rest, np.uint32), columns[: starts[-1]]
        places[self.kept] = np.arange(rest)
        self.rows = first_rows, pointers, positions, by_row.data
        self.blocks = widths, starts, columns, places[columns]
        lengths = np.diff(starts)
        self.panels, self.work = np.empty(widths @ lengths), np.empty(lengths.max())
        self.pays = widths @ lengths**2 >= rest * rest  # Then any order would fill the rest in.

    def factor(self, values: Array, shifts: Array) -> bool:
        """Factor with these entries of J, and say whether the matrix is positive definite."""
        rest = np.zeros((len(self.kept), len(self.kept) + 1))
        if not _eliminate(self.rows, self.blocks, values, shifts, self.panels, rest, self.work):
            return False
        complement = rest[:, :-1] + rest[:, :-1].T
        np.fill_diagonal(complement, rest.diagonal() + shifts[self.kept])
        self.complement, failure = lapack.dpotrf(complement.T, clean=False, overwrite_a=True)
        return not failure

    def solve(self, vector: Array) -> Array:
        x = vector.copy()
        _substitute(self.blocks, self.panels, x, True)
        x[self.kept] = lapack.dpotrs(self.complement, x[self.kept])[0]
        _substitute(self.blocks, self.panels, x, False)
        return x
