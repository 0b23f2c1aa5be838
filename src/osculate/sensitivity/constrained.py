"""Covariances under constraints: the estimate can vary only along those that bind.

With Z a basis of those directions and H the curvature, the covariance is Z(ZᵀHZ)⁻¹Zᵀ.
"""

import math
from typing import Any

import numpy as np
import scipy.linalg

from osculate.arrays.space import Array
from osculate.problems.inputs import require_covariance_memory
from osculate.problems.losses import Loss
from osculate.sensitivity.robust import robust_dispersion
from osculate.solvers.constrained.sqp import Sqp

REDUNDANT = 1e-8  # A normal this close to the span of the others adds no constraint.
ROUNDING = 1e-12  # An entry of an orthonormal basis below this is zero: the variable is fixed.
NO_CURVATURE = 1e3  # In errors of a curvature matrix with a unit diagonal.
SHARE_OF_ROOM = 0.1  # The longest difference, as a share of the way to a bound.
LEAK = 1e-4  # A variable with this share in a direction of no curvature is undetermined.


def tangent_basis(normals: Any, free: Array, scales: Array) -> Array:
    """Return Z, whose columns span the moves of the `free` variables along the constraints.

    `normals` has the constraints' gradients as rows. Z is orthonormal in units of `scales`.
    """
    require_covariance_memory(len(free))
    rows = (normals.toarray() if hasattr(normals, "toarray") else np.asarray(normals)) * scales
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    rows = (rows / np.where(lengths > 0, lengths, 1.0))[:, free]
    null = scipy.linalg.null_space(rows, REDUNDANT) if rows.size else np.eye(rows.shape[1])
    basis = np.zeros((len(free), null.shape[1]))
    basis[free] = np.where(abs(null) > ROUNDING, null, 0.0)
    return basis * scales[:, None]


def _inverse_along(basis: Array, curvature: Array, error: float) -> tuple[Array, int]:
    """Return Z·curvature⁻¹·Zᵀ, infinite for what is undetermined, and the curvature's rank."""
    if not np.isfinite(curvature).all():
        return np.full((len(basis),) * 2, math.nan), 0
    sizes = np.sqrt(abs(curvature.diagonal()))
    sizes = np.where(
        sizes > math.sqrt(error) * sizes.max(initial=0.0), sizes, sizes.max(initial=0.0) or 1.0
    )
    values, axes = np.linalg.eigh(curvature / sizes / sizes[:, None])
    kept, moves = values > NO_CURVATURE * error, basis / sizes @ axes
    root = moves[:, kept] / np.sqrt(values[kept])
    lost = np.linalg.norm(moves[:, ~kept], axis=1) > LEAK * np.linalg.norm(moves, axis=1)
    return np.where(np.logical_or.outer(lost, lost), math.inf, root @ root.T), int(kept.sum())


def fit_covariance(jacobian: Any, residuals: Array, loss: Loss, normals: Any, free: Array) -> Array:
    """Scale by the scatter of the residuals. A binding constraint adds a degree of freedom.

    `jacobian` is sparse, and weighted as the loss's errors need it.
    """
    norms = np.sqrt(jacobian.multiply(jacobian).sum(axis=0))
    basis = tangent_basis(normals, free, 1 / np.where(norms > 0, norms, norms.max() or 1.0))
    gram = basis.T @ ((jacobian.T @ jacobian) @ basis)
    inverse, rank = _inverse_along(basis, gram, float(np.finfo(float).eps))
    if loss.is_robust:
        variance = float(robust_dispersion(loss, residuals[None], rank, False).of_estimate[0])
    elif loss.is_absolute:
        variance = 1.0
    else:
        freedom = len(residuals) - rank
        variance = 2 * loss.cost(residuals) / freedom if freedom > 0 else math.inf
    with np.errstate(invalid="ignore"):
        return np.where(np.isinf(inverse) | (inverse == 0), inverse, inverse * variance)


def lagrangian_covariance(run: Sqp | None, size: int) -> Array:
    """For a negative log-likelihood. Errors are 0 if fixed, and NaN on a bound or with no `run`."""
    if run is None:
        require_covariance_memory(size, matrices=1)
        return np.full((size, size), math.nan)
    point, (lower, upper), multipliers = run.point, run.bounds, run.step.multipliers
    free = (lower < point.x) & (point.x < upper)
    normals = point.jacobian.sparse_rows(run.program.limits.binding(multipliers))
    basis = tangent_basis(normals, free, run.subproblem.scales.lengths)
    with np.errstate(all="ignore"):
        if run.program.has_hessian:
            images = run.curvature.at(point, multipliers).matrix.sparse() @ basis
            error = run.program.precision
        else:
            images = np.array([_image(run, step) for step in basis.T]).reshape(-1, size).T
            error = run.program.error ** (2 / 3) / math.sqrt(NO_CURVATURE)
        reduced = basis.T @ images
        covariance = _inverse_along(basis, (reduced + reduced.T) / 2, error)[0]
    on_bound = ~free & (lower < upper)
    covariance[on_bound] = covariance[:, on_bound] = math.nan
    return covariance


def _image(run: Sqp, direction: Array) -> Array:
    """Return the Lagrangian's Hessian times a direction, by a central difference."""
    x, program = run.point.x, run.program
    room = np.minimum(x - run.bounds[0], run.bounds[1] - x) / abs(direction)
    length = min(program.error ** (1 / 3), SHARE_OF_ROOM * room[direction != 0].min())
    ends = [program.visit(x + side * direction) for side in (length, -length)]
    ahead, behind = (
        x * math.nan
        if end is None
        else end.gradient + end.jacobian.transposed_dot(run.step.multipliers)
        for end in ends
    )
    return (ahead - behind) / (2 * length)
