"""(JᵀJ)⁻¹ of a global fit, in time that is linear in its groups.

With each group's own columns first, J's triangular factor is an arrow: a small triangle L for each
group, beside it that group's rows K of the shared columns, and below them one triangle S. Its
inverse has L⁻¹ on the diagonal, and -L⁻¹KS⁻¹ above S⁻¹.
"""

import numpy as np

from osculate.arrays.space import Array
from osculate.sensitivity.factored import SHARED, FactoredCovariance
from osculate.sensitivity.inverses import leaks, pseudo_inverse, square_r_factor


def arrow_inverse(
    slopes: Array, members: Array, index: Array, is_local: Array, movable: Array, cutoff: float
) -> tuple[FactoredCovariance, int]:
    """Return the inverse, and J's rank. `cutoff` is the relative error of J.

    `slopes` has a row for each of the model's parameters and a column for each residual.
    `members` has each residual's group, and `index` each group's positions in the fit's vector.
    """
    own, common = index[:, is_local], index[0, ~is_local]
    columns = np.vstack([slopes[is_local], slopes[~is_local]])
    columns *= movable[np.hstack([own, index[:, ~is_local]])].T[:, members]
    count, norms = own.shape[1], np.ones(len(movable))
    for positions, column in zip(own.T, columns, strict=False):
        norms[positions] = np.sqrt(np.bincount(members, column * column))
    norms[common] = np.linalg.norm(columns[count:], axis=1)
    norms[norms == 0] = 1.0
    columns[:count] /= norms[own].T[:, members]
    columns[count:] /= norms[common][:, None]

    rows = _eliminate(columns, members, count, cutoff)
    own_root, own_null, own_inverse, own_least = pseudo_inverse(rows[:, :, :count], cutoff)
    root, null, _, least = pseudo_inverse(square_r_factor(columns[count:].T), cutoff)
    follow = -own_inverse @ rows[:, :, count:]  # How a group's best values move with shared ones.

    shared, local = np.zeros((len(norms), len(common))), np.zeros((len(norms), count))
    shared[common], shared[own], local[own] = root, follow @ root, own_root
    group, lost = np.full(len(norms), SHARED), np.zeros(len(norms), bool)
    group[own] = np.arange(len(own))[:, None]
    lost[common] = leaks(null, least, cutoff)
    lost[own] = leaks(own_null, own_least, cutoff) | leaks(follow @ null, least, cutoff)
    rank = np.count_nonzero(root.any(axis=0)) + np.count_nonzero(own_root.any(axis=1))
    factors = movable[:, None] / norms[:, None]
    return FactoredCovariance(shared * factors, local * factors, group, lost & movable), int(rank)


def _eliminate(columns: Array, members: Array, count: int, cutoff: float) -> Array:
    """Run modified Gram-Schmidt on the first `count` columns in every group, and return [L K]."""
    rows = np.zeros((members.max() + 1, count, len(columns)))
    for j in range(count):
        length = np.sqrt(np.bincount(members, columns[j] ** 2))
        rows[:, j, j] = length = np.where(length > cutoff, length, 0.0)
        unit = columns[j] / np.where(length > 0, length, np.inf)[members]
        for k in range(j + 1, len(columns)):
            rows[:, j, k] = np.bincount(members, unit * columns[k])
            columns[k] -= unit * rows[members, j, k]
    return rows
