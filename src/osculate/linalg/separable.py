"""Factor JᵀJ + D where most columns of J fall in small blocks, no two of which share a row.

The points of a bundle adjustment are such blocks, as are the groups of a global fit. Each is
eliminated straight from its rows, and LAPACK factors the Schur complement of the other columns.
JᵀJ itself is never formed.
"""

from typing import Any

import numpy as np
from scipy.linalg import lapack

from osculate.arrays.space import Array
from osculate.compiled.intrinsics import Pointer, shifted
from osculate.compiled.kernels import fused_jitable, kernel, vector_kernel
from osculate.linalg.schur import LARGEST_REST

WIDEST_BLOCK = 16
NONE = -1
TILE = 3  # Rows and vectors that are taken together.
# The dense factor may take this many times the operations of the blocks, as it runs so much faster.
DENSE_SPEED = 100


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


@fused_jitable
def _add_outer(rest: Array, places: Array, count: int, vectors: Array, sign: float) -> None:
    """Add Σ vvᵀ over three vectors to rest + restᵀ, at these places.

    Three rows of `rest` are done in one pass, since each entry is reached by an index. After
    `count`, the vectors must have two zeros, and `places` two more entries.
    """
    u, v, w = shifted(vectors[0], 0), shifted(vectors[1], 0), shifted(vectors[2], 0)
    for p in range(0, count, TILE):
        top, middle = shifted(rest[places[p]], 0), shifted(rest[places[p + 1]], 0)
        bottom = shifted(rest[places[p + 2]], 0)
        for first, end, weight in ((p, p + TILE, 0.5 * sign), (p + TILE, count, sign)):
            u0, u1, u2 = weight * u[p], weight * u[p + 1], weight * u[p + 2]
            v0, v1, v2 = weight * v[p], weight * v[p + 1], weight * v[p + 2]
            w0, w1, w2 = weight * w[p], weight * w[p + 1], weight * w[p + 2]
            for q in range(first, end):
                place, a, b, c = np.int64(places[np.uint64(q)]), u[q], v[q], w[q]
                top[place] += u0 * a + v0 * b + w0 * c
                middle[place] += u1 * a + v1 * b + w1 * c
                bottom[place] += u2 * a + v2 * b + w2 * c


@fused_jitable
def _copy_rows(
    rows: tuple[Array, ...], row: int, end: int, values: Array, work: Array
) -> tuple[int, int]:
    """Copy to `work` up to three rows that have the same columns. Return their length and count."""
    _, pointers, positions, sources = rows
    first, length, count = pointers[row], pointers[row + 1] - pointers[row], 0
    for k in range(TILE):
        start = pointers[min(row + k, end - 1)]
        is_alike = count == k and row + k < end and pointers[row + k + 1] - start == length
        for p in range(np.uint64(length if is_alike and k else 0)):
            is_alike &= positions[np.uint64(first) + p] == positions[np.uint64(start) + p]
        for p in range(np.uint64(length)):
            work[k, p] = values[sources[np.uint64(start) + p]] if is_alike else 0.0
        count += is_alike
    return length, count


@fused_jitable
def _factor_panel(panel: Pointer, width: int, length: int) -> bool:
    """Turn a block's rows of the matrix into its rows of the Cholesky factor."""
    for i in range(width):
        pivot_row = shifted(panel, i * length)
        if not pivot_row[i] > 0:
            return False
        inverse = 1 / np.sqrt(pivot_row[i])
        for q in range(length):
            pivot_row[q] *= inverse
        for k in range(i + 1, width):
            later, factor = shifted(panel, k * length), pivot_row[k]
            for q in range(length):
                later[q] -= factor * pivot_row[q]
    return True


@kernel
def _eliminate(
    rows: tuple[Array, ...],
    blocks: tuple[Array, ...],
    values: Array,
    shifts: Array,
    panels: Array,
    rest: Array,
    work: Array,
    shared: Array,
) -> bool:
    """Give each block its rows of the Cholesky factor, and add the complement to rest + restᵀ."""
    (widths, starts, columns, places), panel = blocks, shifted(panels, 0)
    for block in range(len(widths)):
        width, length, row = widths[block], starts[block + 1] - starts[block], rows[0][block]
        own = places[starts[block] :]
        for i in range(width * length):
            panel[i] = 0.0
        while row < rows[0][block + 1]:
            at, kept = rows[2][rows[1][row] :], 0
            count, taken = _copy_rows(rows, row, rows[0][block + 1], values, work)
            for p in range(np.uint64(count)):
                a, b, c = work[0, p], work[1, p], work[2, p]
                target = shifted(panel, np.int64(at[p]) * length)
                for q in range(np.uint64(count if at[p] < width else 0)):
                    target[np.int64(at[q])] += a * work[0, q] + b * work[1, q] + c * work[2, q]
                work[3, kept], work[4, kept], work[5, kept], shared[kept] = a, b, c, own[at[p]]
                kept += at[p] >= width
            for k in range(TILE):
                work[TILE + k, kept] = work[TILE + k, kept + 1] = 0.0
            _add_outer(rest, shared, kept, work[TILE:], 1.0)
            row += taken
        for i in range(width):
            panel[i * length + i] += shifts[columns[starts[block] + i]]
        if not _factor_panel(panel, width, length):
            return False
        for first in range(0, width, TILE):
            for k in range(TILE):
                source, target = shifted(panel, (first + k) * length + width), shifted(work[k], 0)
                filled = length - width if first + k < width else 0
                for q in range(filled):
                    target[q] = source[q]
                for q in range(filled, length - width + 2):
                    target[q] = 0.0
            _add_outer(rest, own[width:], length - width, work, -1.0)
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
            # In the order of their columns, blocks read J's entries nearly in sequence.
            last = np.zeros(count, int)
            last[blocks[blocks != NONE]] = np.flatnonzero(blocks != NONE)
            order = np.append(np.argsort(last), count)  # At the end, the rows of no block.
            numbers = np.argsort(order)
            blocks = np.where(blocks == NONE, NONE, numbers[blocks])
            self._arrange(jacobian, numbers[owners], blocks, widths[order])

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
        places, columns = np.zeros(size, np.uint32), columns[: starts[-1]]
        places[self.kept] = np.arange(rest)
        self.rows = first_rows, pointers, positions, by_row.data
        self.blocks = widths, starts, columns, np.pad(places[columns], (0, TILE))
        lengths = np.diff(starts)
        self.panels = np.empty(widths @ lengths)
        self.work = np.empty((2 * TILE, lengths.max() + TILE))
        self.pays = rest**3 <= DENSE_SPEED * (widths @ lengths**2)

    def factor(self, values: Array, shifts: Array) -> bool:
        """Factor with these entries of J, and say whether the matrix is positive definite."""
        rest, shared = np.zeros((len(self.kept),) * 2), np.zeros(self.work.shape[1], np.uint32)
        memory = self.panels, rest, self.work, shared
        if not _eliminate(self.rows, self.blocks, values, shifts, *memory):
            return False
        complement = rest + rest.T + np.diag(shifts[self.kept])
        self.complement, failure = lapack.dpotrf(complement.T, clean=False, overwrite_a=True)
        return not failure

    def solve(self, vector: Array) -> Array:
        x = vector.copy()
        _substitute(self.blocks, self.panels, x, True)
        x[self.kept] = lapack.dpotrs(self.complement, x[self.kept])[0]
        _substitute(self.blocks, self.panels, x, False)
        return x
