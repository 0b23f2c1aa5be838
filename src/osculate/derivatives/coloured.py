"""A sparse Jacobian by differences: columns that share no row move as one (Curtis et al. 1974)."""

import math
from typing import Any

import numpy as np
import scipy

from osculate.arrays.space import EPSILON, Array
from osculate.compiled.kernels import kernel
from osculate.derivatives.differences import BEST_RATIO, Differences, Mapper
from osculate.derivatives.jacobians import DifferencedJacobian

LEVERAGE_SHARE = 0.1  # A variable's length, over its leverage. Its rows may bend within all of it.
LONGEST = 1e3  # Times a typical variable: the length of one with almost no effect.
# A first Jacobian is differenced again if a column's error, times that share, is more than this.
TOLERATED_ERROR = 1e-4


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

    def __init__(self, pattern: Any, call_each: Mapper, x: Array, bounds: Any) -> None:
        super().__init__(call_each, x, bounds)
        self.pattern, by_row = pattern, pattern.tocsr()
        self.colours = np.empty(len(x), np.int64)
        starts, rows, row_starts, columns = (
            part.astype(np.int64)
            for part in (pattern.indptr, pattern.indices, by_row.indptr, by_row.indices)
        )
        _colour(starts, rows, row_starts, columns, self.colours, np.full(len(x) + 1, -1))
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

    def signals(self, changes: Array) -> Array:
        """A column meets only its own rows' share of the noise."""
        rows = np.maximum(np.diff(self.pattern.indptr), 1)
        return self.norms(changes) * np.sqrt(self.pattern.shape[0] / rows)


@kernel
def _leverages(
    out: Array, terms: Array, starts: Array, rows: Array, slopes: Array, x: Array
) -> None:
    """Find how far each variable must move to change its rows by the size of their terms.

    `terms` starts as the magnitudes of the residuals.
    """
    for j in range(len(x)):
        for p in range(starts[j], starts[j + 1]):
            terms[rows[p]] += abs(slopes[p] * x[j])
    for j in range(len(x)):
        total = squared = 0.0
        for p in range(starts[j], starts[j + 1]):
            total, squared = total + terms[rows[p]] ** 2, squared + slopes[p] ** 2
        out[j] = math.sqrt(total / squared) if squared else np.inf


class SparseJacobian(DifferencedJacobian):
    """Among many variables some are near zero by chance, so steps follow the last Jacobian."""

    def __init__(self, pattern: Any, *arguments: Any) -> None:
        self.pattern, self.lengths = pattern, np.zeros(pattern.shape[1])
        super().__init__(*arguments)
        self.free &= np.diff(pattern.indptr) > 0

    def new_differences(self, *arguments: Any) -> Differences:
        return ColouredDifferences(self.pattern, *arguments)

    def matrix(self, slopes: Array) -> Any:
        pattern = self.pattern
        return scipy.sparse.csc_array((slopes, pattern.indices, pattern.indptr), pattern.shape)

    def guess_steps(self, x: Array, residuals: Array) -> Any:
        pattern, leverages = self.pattern, np.empty(len(x))
        typical = np.maximum(abs(x), abs(x).mean() or 1.0)
        for _ in range(3):
            lengths = np.maximum(abs(x), self.lengths)
            lengths = np.where(lengths > 0, lengths, typical)
            self.differences.steps = lengths / BEST_RATIO
            slopes = self.differences.forward(x, residuals)
            _leverages(leverages, abs(residuals), pattern.indptr, pattern.indices, slopes, x)
            self.lengths = np.minimum(LEVERAGE_SHARE * leverages, LONGEST * typical)
            # A column's relative error is √ε times its leverage over its length.
            is_rough = self.lengths * math.sqrt(EPSILON) > TOLERATED_ERROR * lengths
            if not (self.free & is_rough).any():
                break
        # Steps that mostly change nothing are lost in noise that is more than rounding.
        has_no_effect = np.isinf(leverages[self.free])
        is_noisy = 2 * np.count_nonzero(has_no_effect) > has_no_effect.size
        return None if is_noisy or np.isnan(leverages).any() else slopes
