"""(JᵀJ)⁻¹ of a global fit, in time that is linear in its groups.

With each group's own columns first, J's triangular factor is an arrow: a small triangle L for each
group, beside it that group's rows K of the shared columns, and below them one triangle S. Its
inverse has L⁻¹ on the diagonal, and -L⁻¹KS⁻¹ above S⁻¹.
"""

from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.sensitivity.factored import SHARED, FactoredCovariance
from osculate.solvers.squares.rank import LEAK_LIMITS, LEAK_MARGIN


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
    own_root, own_null, own_inverse, own_least = _invert(rows[:, :, :count], cutoff)
    root, null, _, least = _invert(_triangle(columns[count:].T), cutoff)
    follow = -own_inverse @ rows[:, :, count:]  # How a group's best values move with shared ones.

    shared, local = np.zeros((len(norms), len(common))), np.zeros((len(norms), count))
    shared[common], shared[own], local[own] = root, follow @ root, own_root
    group, lost = np.full(len(norms), SHARED), np.zeros(len(norms), bool)
    group[own] = np.arange(len(own))[:, None]
    lost[common] = _leaks(null, least, cutoff)
    lost[own] = _leaks(own_null, own_least, cutoff) | _leaks(follow @ null, least, cutoff)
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


def _triangle(matrix: Array) -> Any:
    """Return the square R of a QR factorization, even of a matrix with too few rows."""
    rows, columns = matrix.shape
    return np.linalg.qr(np.pad(matrix, ((0, max(columns - rows, 0)), (0, 0))), mode="r")


def _invert(triangles: Array, cutoff: float) -> tuple[Array, Array, Array, Array]:
    """Return a root of (RᵀR)⁺, a basis of R's null space, R⁺, and the least singular value kept."""
    left, singular, right = np.linalg.svd(triangles)
    kept, axes = singular > 2 * cutoff, right.mT
    singular = np.where(kept, singular, np.inf)
    root = axes / singular[..., None, :]
    return root, axes * ~kept[..., None, :], root @ left.mT, singular.min(axis=-1, initial=1.0)


def _leaks(null: Array, least: Array, cutoff: float) -> Array:
    """Mark the parameters that have a share in the null space, beyond what J's error explains."""
    return (
        np.linalg.norm(null, axis=-1)
        > np.clip(LEAK_MARGIN * cutoff / least, *LEAK_LIMITS)[..., None]
    )


def inverse_along(
    factor: Array, basis: Array, scales: Array, cutoff: float
) -> tuple[FactoredCovariance, int]:
    """Return Z(ZᵀJᵀJZ)⁻¹Zᵀ and JZ's rank. `scales` give the columns of J unit length."""
    axes = np.linalg.qr(basis / scales[:, None])[0] * basis.any(axis=1, keepdims=True)
    root, null, _, least = _invert(_triangle(factor * scales @ axes), cutoff)
    inverse = FactoredCovariance.of_root(
        scales[:, None] * axes @ root, _leaks(axes @ null, least, cutoff)
    )
    return inverse, int(np.count_nonzero(root.any(axis=0)))
