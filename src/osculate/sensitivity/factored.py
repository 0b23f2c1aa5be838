"""A covariance kept as its root, in memory that is linear in the groups of a global fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.inputs import require_memory

SHARED = -1  # The group of a parameter that belongs to all of them.
LARGEST_DENSE = 500  # Parameters. The matrix of so many takes 2 MB.


@dataclass(frozen=True, eq=False)
class FactoredCovariance:
    """Entry (i, j) is shared[i]·shared[j], plus local[i]·local[j] within one group.

    It can be indexed and multiplied like a matrix, and `toarray` builds that.
    """

    shared: Array
    local: Array
    group: Array
    lost: Array  # Marks the undetermined parameters, whose entries are infinite.

    @classmethod
    def of_root(cls, root: Array, lost: Array) -> "FactoredCovariance":
        return cls(root, root[:, :0], np.full(len(root), SHARED), lost)

    @classmethod
    def of_errors(cls, errors: Array, index: Array, is_local: Array) -> "FactoredCovariance":
        """Return a diagonal one. `index` has a row of positions for each group."""
        root, group = np.zeros((len(errors), index.shape[1])), np.full(len(errors), SHARED)
        root[index, np.arange(index.shape[1])] = errors[index]
        group[index[:, is_local]] = np.arange(len(index))[:, None]
        shared, local = (root[:, root.any(axis=0) & (is_local == kind)] for kind in (False, True))
        return cls(shared, local, group, np.zeros(len(errors), bool))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.group), len(self.group)

    def __len__(self) -> int:
        return len(self.group)

    def times(self, variance: float) -> "FactoredCovariance":
        if not variance < math.inf:
            lost = self.lost | (self.diagonal() > 0)
            return FactoredCovariance(0 * self.shared, 0 * self.local, self.group, lost)
        size = math.sqrt(variance)
        return FactoredCovariance(size * self.shared, size * self.local, self.group, self.lost)

    def plus(self, other: "FactoredCovariance") -> "FactoredCovariance":
        shared, local = np.hstack([self.shared, other.shared]), np.hstack([self.local, other.local])
        group = np.maximum(self.group, other.group)
        return FactoredCovariance(shared, local, group, self.lost | other.lost)

    def diagonal(self) -> Array:
        return self._variances(slice(None))

    def _variances(self, at: Any) -> Array:
        finite = np.sum(self.shared[at] ** 2, axis=-1) + np.sum(self.local[at] ** 2, axis=-1)
        return np.where(self.lost[at], math.inf, finite)

    def __getitem__(self, key: Any) -> Any:
        i, j = (
            np.broadcast_to(axis, self.shape)[key] for axis in np.indices(self.shape, sparse=True)
        )
        entries = np.sum(self.shared[i] * self.shared[j], axis=-1)
        entries += np.sum(self.local[i] * self.local[j], axis=-1) * (self.group[i] == self.group[j])
        both_vary = (self._variances(i) > 0) & (self._variances(j) > 0)
        return np.where((self.lost[i] | self.lost[j]) & both_vary, math.inf, entries)[()]

    def toarray(self) -> Array:
        require_memory(4.0 * len(self) ** 2, "The whole covariance", "Index it for a part.")
        matrix, varies = self.shared @ self.shared.T, self.diagonal() > 0
        matrix += self.local @ self.local.T * np.equal.outer(self.group, self.group)
        matrix[np.logical_or.outer(self.lost, self.lost) & np.outer(varies, varies)] = math.inf
        return matrix

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.toarray().astype(dtype or float, copy=False)

    def exported(self) -> Any:
        """Return the matrix, unless it is large."""
        return self.toarray() if len(self) <= LARGEST_DENSE else self

    def __matmul__(self, vector: Array) -> Array:
        """Multiply by a vector, leaving out the directions that the data do not determine."""
        product, bins = self.shared @ (vector @ self.shared), self.group - SHARED
        for column in self.local.T:
            product += column * np.bincount(bins, column * vector)[bins]
        return product

    def combined(self, positions: Sequence[Any], slopes: Sequence[Any]) -> tuple[Array, Array]:
        """Return the rows of both roots for a function, within one group, of some parameters."""
        pairs = list(zip(positions, slopes, strict=True))
        shared, local = (
            sum((root[at] * np.expand_dims(slope, -1) for at, slope in pairs), 0 * root[0])
            for root in (self.shared, self.local)
        )
        return shared, local

    def variance_of(self, positions: Sequence[Any], slopes: Sequence[Any]) -> Any:
        """Return gᵀCg for the gradient g with these entries. Arrays give a result for each."""
        variance = np.sum(self.combined(positions, slopes)[0] ** 2, axis=-1)
        for first, slope in zip(positions, slopes, strict=True) if self.local.size else ():
            pairs = zip(positions, slopes, strict=True)
            within = [one * (self.group[at] == self.group[first]) for at, one in pairs]
            together = self.combined(positions, within)[1]
            variance = variance + slope * np.sum(self.local[first] * together, axis=-1)
        return np.maximum(variance, 0.0)

    def __repr__(self) -> str:
        return f"<covariance of {len(self):,} parameters; index it, or call toarray()>"
