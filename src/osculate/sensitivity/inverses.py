"""Inverses of triangular factors that may have lost rank, and what that leaves undetermined."""

from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.sensitivity.factored import FactoredCovariance
from osculate.solvers.squares.rank import LEAK_LIMITS, LEAK_MARGIN


def square_r_factor(matrix: Array) -> Any:
    """Return the square R of a QR factorization, even of a matrix with too few rows."""
    rows, columns = matrix.shape
    return np.linalg.qr(np.pad(matrix, ((0, max(columns - rows, 0)), (0, 0))), mode="r")


def pseudo_inverse(triangles: Array, cutoff: float) -> tuple[Array, Array, Array, Array]:
    """Return a root of (RᵀR)⁺, a basis of R's null space, R⁺, and the least singular value kept."""
    left, singular, right = np.linalg.svd(triangles)
    kept, axes = singular > 2 * cutoff, right.mT
    singular = np.where(kept, singular, np.inf)
    root = axes / singular[..., None, :]
    return root, axes * ~kept[..., None, :], root @ left.mT, singular.min(axis=-1, initial=1.0)


def leaks(null: Array, least: Array, cutoff: float) -> Array:
    """Mark the parameters that have a share in the null space, beyond what J's error explains."""
    explained = np.clip(LEAK_MARGIN * cutoff / least, *LEAK_LIMITS)
    return np.linalg.norm(null, axis=-1) > explained[..., None]


def inverse_along(
    factor: Array, basis: Array, scales: Array, cutoff: float
) -> tuple[FactoredCovariance, int]:
    """Return Z(ZᵀJᵀJZ)⁻¹Zᵀ and JZ's rank. `scales` give the columns of J unit length."""
    axes = np.linalg.qr(basis / scales[:, None])[0] * basis.any(axis=1, keepdims=True)
    root, null, _, least = pseudo_inverse(square_r_factor(factor * scales @ axes), cutoff)
    lost = leaks(axes @ null, least, cutoff)
    inverse = FactoredCovariance.of_root(scales[:, None] * axes @ root, lost)
    return inverse, int(np.count_nonzero(root.any(axis=0)))
