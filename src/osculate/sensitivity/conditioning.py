"""A factored covariance along linear constraints, in time that is linear in the groups.

The estimate varies as B·z, where B is the root and z has independent unit entries: some shared,
and some for each group. Constraints N confine z to the null space of NB.
"""

from typing import Any

import numpy as np
import scipy

from osculate.arrays.space import Array
from osculate.problems.inputs import require_memory
from osculate.sensitivity.factored import SHARED, FactoredCovariance

NEGLIGIBLE = 1e-7  # Relative. Differences leave errors nearly this large in a gradient.


def along_constraints(whole: FactoredCovariance, normals: Any) -> tuple[FactoredCovariance, int]:
    """Return the covariance, and the rank of the constraints, whose gradients are sparse rows.

    Nothing may be `lost`. The groups that one constraint relates to others join the shared root.
    """
    normals = scipy.sparse.csr_array(normals)
    rows, columns = normals.nonzero()
    groups = whole.group[columns]
    last = np.full(normals.shape[0], SHARED)
    np.maximum.at(last, rows, groups)
    related = rows[(groups != SHARED) & (groups != last[rows])]
    joined = _joined(whole, np.setdiff1d(groups[np.isin(rows, related)], [SHARED]))

    found, rank = _within_groups(joined, normals, last)
    before, after = (np.sum(one.shared**2, 1) + np.sum(one.local**2, 1) for one in (whole, found))
    is_set = after < NEGLIGIBLE**2 * before
    found.shared[is_set] = found.local[is_set] = 0.0
    return found, rank


def _joined(whole: FactoredCovariance, groups: Array) -> FactoredCovariance:
    """Move these groups' own columns into the shared root."""
    numbers = 4.0 * len(whole) * len(groups) * whole.local.shape[1]
    require_memory(numbers, "A global fit whose constraints bind", "Use bounds or `tied`.")
    members = np.equal.outer(whole.group, groups)
    own = (members[:, :, None] * whole.local[:, None, :]).reshape(len(whole), -1)
    local = whole.local * ~members.any(axis=1, keepdims=True)
    return FactoredCovariance(np.hstack([whole.shared, own]), local, whole.group, whole.lost)


def _within_groups(
    whole: FactoredCovariance, normals: Any, owners: Array
) -> tuple[FactoredCovariance, int]:
    """Each constraint reads A·s + L·u = 0, with s the shared z, and u that of its owner."""
    rows = np.hstack([normals @ whole.shared, normals @ whole.local])
    sizes, width = np.linalg.norm(rows, axis=1, keepdims=True), whole.shared.shape[1]
    rows /= np.where(sizes > 0, sizes, 1.0)
    has_own = rows[:, width:].any(axis=1)
    groups, blocks = _by_group(rows[has_own], owners[has_own])
    a, own = blocks[..., :width], blocks[..., width:]

    # A group's u follows s, as -L⁺A·s, in the directions that L sees. It stays free in the rest.
    left, singular, right = np.linalg.svd(own, full_matrices=False)
    is_seen = singular > NEGLIGIBLE
    inverse = right.mT / np.where(is_seen, singular, np.inf)[:, None] @ left.mT
    follow, shared, local = -inverse @ a, whole.shared.copy(), whole.local.copy()
    at = np.flatnonzero(np.isin(whole.group, groups))
    block, moved = np.searchsorted(groups, whole.group[at]), whole.local[at, None]
    shared[at] += (moved @ follow[block])[:, 0]
    local[at] -= (moved @ (inverse @ own)[block])[:, 0]

    # What no u can meet constrains s itself. Each u that follows s adds its square to that of s.
    left_over = np.vstack([rows[~has_own, :width], *(a + own @ follow)])
    _, singular, right = np.linalg.svd(np.linalg.qr(left_over, mode="r"))
    rank = np.count_nonzero(singular > NEGLIGIBLE)
    basis = right[rank:].T
    r_factor = np.linalg.qr(np.vstack([basis, *(follow @ basis)]), mode="r")
    shared = scipy.linalg.solve_triangular(r_factor, (shared @ basis).T, trans="T").T
    found = FactoredCovariance(shared, local, whole.group, whole.lost)
    return found, int(rank + np.count_nonzero(is_seen))


def _by_group(rows: Array, owners: Array) -> tuple[Array, Array]:
    """Return the groups in order, and a block of rows for each, padded with zeros."""
    order = np.argsort(owners, kind="stable")
    groups, first, block = np.unique(owners[order], return_index=True, return_inverse=True)
    places = np.arange(len(rows)) - first[block]
    blocks = np.zeros((len(groups), places.max(initial=0) + 1, rows.shape[1]))
    blocks[block, places] = rows[order]
    return groups, blocks
