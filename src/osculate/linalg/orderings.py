"""The order in which a sparse LDLᵀ factor eliminates its rows, and the pattern that results.

A pattern is a pair of arrays: where each column starts, and the rows of its entries.
"""

import numpy as np
import qdldl
import scipy.sparse

from osculate.arrays.space import Array
from osculate.compiled.kernels import kernel

Pattern = tuple[Array, Array]

# A simple order will do if its factor has at most this many entries for each of the matrix's.
# Finding a better one would cost as much as ten such factorizations.
SLIGHT_FILL = 3.0


@kernel
def _compress(pattern: Pattern, places: Array, rows: Array, columns: Array, work: Array) -> int:
    """Sort entries by column, and merge equal ones. Write their places, and return their count."""
    (starts, kept), by_column, last = pattern, work[: len(rows)], work[len(rows) :]
    for column in columns:
        starts[column + 1] += 1
    for j in range(len(starts) - 1):
        starts[j + 1] += starts[j]
        last[j] = starts[j]
    for k in range(len(rows)):
        by_column[last[columns[k]]] = k
        last[columns[k]] += 1
    for j in range(len(last)):
        last[j] = -1
    count = begin = 0
    for j in range(len(starts) - 1):
        end, starts[j] = starts[j + 1], count
        for k in by_column[begin:end]:
            if last[rows[k]] < starts[j]:
                last[rows[k]], kept[count], count = count, rows[k], count + 1
            places[k] = last[rows[k]]
        begin = end
    starts[-1] = count
    return count


def compressed(rows: Array, columns: Array, size: int) -> tuple[Pattern, Array]:
    """Return the pattern of some entries, and the place of each in it."""
    starts, (kept, places) = np.zeros(size + 1, np.int64), np.empty((2, len(rows)), np.int64)
    count = _compress((starts, kept), places, rows, columns, np.empty(len(rows) + size, np.int64))
    return (starts, kept[:count]), places


@kernel
def _breadth_first(order: Array, graph: Pattern, seen: Array, first: int) -> None:
    """List the rows level by level from `first`, and then those that it does not reach."""
    (starts, others), count, unseen = graph, 0, 0
    for done in range(len(order)):
        if done == count:
            while seen[first]:
                first, unseen = unseen, unseen + 1
            order[count], seen[first], count = first, True, count + 1
        for other in others[starts[order[done]] : starts[order[done] + 1]]:
            if not seen[other]:
                order[count], seen[other], count = other, True, count + 1


@kernel
def _delay_equations(
    out: Array, order: Array, equations: Array, graph: Pattern, work: Array
) -> None:
    """Put each equation after a variable of its own, which gives it a pivot that is not zero.

    The rows of `work` start at -1.
    """
    (starts, others), ranks, partners, count = graph, work[0], work[1], 0
    for rank in range(len(order)):
        ranks[order[rank]] = rank
    for row in order:
        best = -1
        for other in others[starts[row] : starts[row + 1] if equations[row] else 0]:
            if other != row and partners[other] < 0 and (best < 0 or ranks[other] < ranks[best]):
                best = other
        if best >= 0:
            partners[best] = row
        if best < 0 or ranks[best] < ranks[row]:
            out[count], count = row, count + 1
        if partners[row] >= 0 and not equations[row]:
            out[count], count = partners[row], count + 1


@kernel
def walk_tree(
    graph: Pattern, order: Array, work: Array, cursors: Array, out: Array, limit: float
) -> bool:
    """Visit the entries of L row by row, along the elimination tree (Liu 1990), up to a limit.

    Each advances its column's cursor, and is written there if `out` has room.
    """
    (starts, others), ranks, parents, marks, count = graph, work[0], work[1], work[2], 0
    for k in range(len(order)):
        ranks[order[k]], parents[k] = k, -1
    for k in range(len(order)):
        marks[k] = k
        for other in others[starts[order[k]] : starts[order[k] + 1]]:
            i = ranks[other]
            while i < k and marks[i] != k:
                if len(out):
                    out[cursors[i]] = k
                parents[i] = k if parents[i] < 0 else parents[i]
                marks[i], cursors[i], count = k, cursors[i] + 1, count + 1
                i = parents[i]
        if count > limit:
            return False
    return True


def _by_degree(graph: Pattern) -> Array:
    """It suits many small blocks that are joined by a few rows."""
    return np.argsort(np.diff(graph[0]).clip(0, 255).astype(np.uint8), kind="stable")


def _banded(graph: Pattern) -> Array:
    """Cuthill and McKee's order, reversed. It suits a chain.

    The last search starts in the middle, so the halves alternate, and a processor overlaps them.
    """
    order = np.zeros(len(graph[0]) - 1, np.int64)
    for place in (-1, -1, len(order) // 2):
        _breadth_first(order, graph, np.zeros(len(order), bool), order[place])
    return order[::-1].copy()


def _minimum_degree(graph: Pattern) -> Array:
    """QDLDL has the approximate minimum degree order, as part of a factor."""
    (starts, rows), size = graph, len(graph[0]) - 1
    columns = np.repeat(np.arange(size), np.diff(starts))
    upper = np.flatnonzero(rows <= columns)
    parts = 1.0 * (rows == columns)[upper], rows[upper], np.searchsorted(upper, starts)
    matrix = scipy.sparse.csc_matrix(parts, (size, size))
    return qdldl.Solver(matrix, upper=True).factors()[2].astype(np.int64)


def elimination(rows: Array, columns: Array, equations: Array) -> tuple[Array, Pattern]:
    """Return an order for a symmetric matrix with these entries, and the pattern of its L."""
    size = len(equations)
    both = [
        np.concatenate([*sides, np.arange(size)]) for sides in ((rows, columns), (columns, rows))
    ]
    graph, order = compressed(both[0], both[1], size)[0], np.empty(size, np.int64)
    for find in (_banded, _by_degree, _minimum_degree):
        work, tops = np.full((3, size), -1), np.zeros(size + 1, np.int64)
        _delay_equations(order, find(graph), equations, graph, work)
        limit = np.inf if find is _minimum_degree else SLIGHT_FILL * len(graph[1]) / 2
        if walk_tree(graph, order, work, tops[1:], np.empty(0, np.uint32), limit):
            break
    tops = np.cumsum(tops)
    below = np.empty(tops[-1], np.uint32)  # Unsigned, so that no loop tests for a negative index.
    walk_tree(graph, order, work, tops[:-1].copy(), below, np.inf)
    return order, (tops, below)
