"""Differences for a sparse Jacobian: columns that share no row move together (Curtis et al. 1974)."""

from typing import Any

import numpy as np
import scipy.sparse

from osculate.derivatives.differences import Differences, Mapper
from osculate.linalg.compilation import kernel
from osculate.linalg.space import Array


@kernel
def _colour(
    starts: Array, rows: Array, row_starts: Array, columns: Array, colours: Array, taken: Array
) -> None:
    """Give each column in turn the first colour that no column in any of its rows has."""
    for j in range(len(colours)):
        for row in rows[starts[j] : starts[j + 1]]:
            for other in columns[row_starts[row] : row_starts[row + 1]]:
                if other >= j:
                    break
                taken[colours[other]] = j
        colour = 0
        while taken[colour] == j:
            colour += 1
        colours[j] = colour


class ColouredDifferences(Differences):
    """Changes and derivatives are the entries of `pattern`, a CSC matrix, in its order."""

    def __init__(
        self, call_each: Mapper, x: Array, lower: Array | None, upper: Array | None, pattern: Any
    ) -> None:
        super().__init__(call_each, x, lower, upper)
        self.pattern, by_row = pattern, pattern.tocsr()
        self.colours = np.empty(len(x), np.int64)
        structure = (pattern.indptr, pattern.indices, by_row.indptr, by_row.indices)
        _colour(
            *(part.astype(np.int64) for part in structure), self.colours, np.full(len(x) + 1, -1)
        )
        self.owners = np.repeat(np.arange(len(x)), np.diff(pattern.indptr))
        entry_colours = self.colours[self.owners]
        ends = np.cumsum(np.bincount(entry_colours, minlength=self.colours.max() + 1))
        self.entries = np.split(np.argsort(entry_colours, kind="stable"), ends[:-1])
        self.rows = [pattern.indices[entries] for entries in self.entries]

    def changes(self, x: Array, value: Any, offsets: Array, which: Array | None = None) -> Array:
        moved = x + offsets if which is None else np.where(which, x + offsets, x)
        used = range(len(self.entries)) if which is None else np.unique(self.colours[which])
        points = (np.where(self.colours == colour, moved, x) for colour in used)
        changes = np.zeros(self.pattern.nnz, moved.dtype)
        for colour, values in zip(used, self.call_each(points), strict=True):
            changes[self.entries[colour]] = (values - value)[self.rows[colour]]
        return changes

    def spread(self, entries: Array, changes: Array) -> Array:
        return entries[self.owners]

    def norms(self, changes: Array) -> Array:
        return np.sqrt(np.bincount(self.owners, changes * changes, self.pattern.shape[1]))

    def matrix(self, slopes: Array) -> Any:
        pattern = self.pattern
        return scipy.sparse.csc_array((slopes, pattern.indices, pattern.indptr), pattern.shape)
