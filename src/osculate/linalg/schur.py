"""Eliminate many small independent blocks, and factor the dense rest with LAPACK."""

from typing import Any

import numpy as np
from scipy.linalg import lapack

from osculate.arrays.space import NUMPY, Array
from osculate.compiled.kernels import kernel

LARGEST_REST = 10_000


@kernel
def _choose(pointers: Array, indices: Array, order: Array, signatures: Array, state: Array) -> None:
    """Mark with 1 blocks of like columns, sparsest first, that touch no block marked before."""
    for j in order:
        if state[j] == 0:
            for i in indices[pointers[j] : pointers[j + 1]]:
                state[i] = 1 if signatures[i] == signatures[j] and state[i] >= 0 else -1


@kernel
def _eliminate(
    pointers: Array, indices: Array, entries: Array, diagonals: Array, places: Array, rest: Array
) -> bool:
    """Turn the eliminated columns into those of the Cholesky factor, and subtract them from `rest`.

    `places` is a variable's row in `rest`, or -1 if it is eliminated.
    """
    for j in range(len(places)):
        column = entries[pointers[j] : pointers[j + 1]]
        rows = indices[pointers[j] : pointers[j + 1]]
        if places[j] >= 0:
            for p in range(len(rows)):
                if places[rows[p]] >= places[j]:
                    rest[places[j], places[rows[p]]] += column[p]
            continue
        if not entries[diagonals[j]] > 0:
            return False
        inverse = 1 / np.sqrt(entries[diagonals[j]])
        for p in range(len(rows)):
            column[p] *= inverse if places[rows[p]] >= 0 or rows[p] >= j else 0.0
        for p in range(len(rows)):
            factor, place = column[p], places[rows[p]]
            if place >= 0:
                target = rest[place]
                for q in range(np.uint64(p), np.uint64(len(rows))):
                    # Entries of eliminated variables go to the spare last column.
                    target[places[np.uint64(rows[q])]] -= factor * column[q]
            elif rows[p] > j:  # A later column of this block, which has the same rows.
                later = entries[pointers[rows[p]] : pointers[rows[p] + 1]]
                for q in range(len(rows)):
                    later[q] -= factor * column[q]
    return True


@kernel
def _substitute(
    pointers: Array,
    indices: Array,
    entries: Array,
    diagonals: Array,
    order: Array,
    x: Array,
    forward: bool,
) -> None:
    for j in order:
        pivot, value = entries[diagonals[j]], x[j]
        if forward:
            for p in range(pointers[j], pointers[j + 1]):
                x[indices[p]] -= entries[p] * (value / pivot)
        else:
            x[j] = 0.0
            for p in range(pointers[j], pointers[j + 1]):
                value -= entries[p] * x[indices[p]]
        x[j] = value / pivot


class SchurFactor:
    """For a symmetric CSC pattern with sorted rows and a full diagonal."""

    def __init__(self, pattern: Any, diagonals: Array) -> None:
        self.structure, self.diagonals = (pattern.indptr, pattern.indices), diagonals
        size, degrees = pattern.shape[0], np.diff(pattern.indptr)
        labels = np.random.default_rng(0).integers(2**63, size=size, dtype=np.uint64)
        signatures = np.add.reduceat(labels[pattern.indices], pattern.indptr[:-1])
        state = np.zeros(size, np.int64)
        _choose(*self.structure, np.argsort(degrees, kind="stable"), signatures, state)
        self.eliminated, self.kept = np.flatnonzero(state == 1), np.flatnonzero(state != 1)
        self.places = np.full(size, -1)
        self.places[self.kept] = np.arange(len(self.kept))
        # It pays if the rest is small, and would fill in whatever the order.
        fill, rest = NUMPY.dot(*[degrees[self.eliminated].astype(float)] * 2), len(self.kept)
        self.pays = 0 < rest <= min(LARGEST_REST, size / 2) and fill >= rest * rest

    def factor(self, entries: Array) -> bool:
        """Factor, overwriting `entries`, and say whether the matrix is positive definite."""
        rest, self.entries = np.zeros((len(self.kept), len(self.kept) + 1)), entries
        if not _eliminate(*self.structure, entries, self.diagonals, self.places, rest):
            return False
        self.cholesky, failure = lapack.dpotrf(rest.T[:-1], lower=True, clean=False)
        return not failure

    def solve(self, vector: Array) -> Array:
        x, given = vector.copy(), (*self.structure, self.entries, self.diagonals)
        _substitute(*given, self.eliminated, x, True)
        x[self.kept] = lapack.dpotrs(self.cholesky, x[self.kept], lower=True)[0]
        _substitute(*given, self.eliminated[::-1].copy(), x, False)
        return x
