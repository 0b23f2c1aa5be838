"""Slopes by long differences, which keep the digits that a sparse Jacobian's columns lose."""

import math
from typing import Any

import numpy as np

from osculate.arrays.space import Array, dot
from osculate.derivatives.coloured import SparseJacobian
from osculate.derivatives.differences import Differences
from osculate.linalg.augmented import norm
from osculate.solvers.squares.called import CalledSource, DifferencedSource
from osculate.solvers.squares.products import ProductSolver
from osculate.solvers.squares.vectors import BOUNDS, NORMS, X

PROBE = 1e-4  # The relative length of a difference along one direction.
LONG_STEP, OTHER_STEP = 0.03, 0.3 * 0.03  # The same, for the entries of a linear row.
LINEARITY = 1e-10  # In such a row, slopes over two lengths agree better than short steps could.
SHORT_ERROR = 0.1  # Of a row: more than short steps lose to rounding.


def _sizes(solver: ProductSolver, x: Array) -> Array:
    """Return each variable's scale. It is never so small that rounding in r would hide it."""
    least = math.sqrt(np.mean(solver.local**2)) * solver.units(solver.vectors[NORMS] > 0)
    return np.maximum(np.maximum(abs(x), abs(x).mean() or 1.0), least)


def measured_slopes(
    source: CalledSource, solver: ProductSolver, direction: Array, stretch: float = 1.0
) -> Array:
    """Return J times `direction` by a central difference.

    Along a weak direction it is far more accurate than a Jacobian differenced by columns.
    """
    v = solver.vectors
    # Where x is tiny, the change must still stand out from the rounding in the residuals.
    least = norm(solver.local) / norm(direction * v[NORMS])
    length = stretch * max(PROBE / (abs(direction) / _sizes(solver, v[X])).max(), least)
    ahead, behind = (np.clip(v[X] + t * direction, *v[BOUNDS]) for t in (length, -length))
    span = dot(ahead - behind, direction) / dot(direction, direction)  # Bounds may shorten it.
    change = (source.function(ahead).copy() - source.function(behind)) / span
    return change if solver.weights is None else change * solver.weights


def pattern_differences(source: CalledSource) -> Differences | None:
    """Return what differences J by its pattern, unless the caller chose the steps."""
    jacobian = source.differences if isinstance(source, DifferencedSource) else None
    if not isinstance(jacobian, SparseJacobian) or jacobian.scheme == "cs":
        return None
    return jacobian.differences if jacobian.differences.adaptive else None


def _within(x: Array, step: Array, bounds: Array) -> Array:
    """Cut a step at the bounds; by half again where x + step would round to beyond one."""
    step = np.clip(x + step, *bounds) - x
    return np.where(np.clip(x + step, *bounds) == x + step, step, 0.5 * step)


def difference_linear_rows(
    differences: Differences, solver: ProductSolver, x: Array, residuals: Array, jacobian: Any
) -> None:
    """Stiff rows are mostly linear, and there long steps give J nearly all its digits."""
    sizes, bounds = _sizes(solver, x), solver.vectors[BOUNDS]

    def secants(share: float) -> Array:
        ahead, behind = (_within(x, t * sizes, bounds) for t in (share, -share))
        changes = [differences.changes(x, residuals, side) for side in (ahead, behind)]
        spans = ahead - behind + (ahead == behind)  # A fixed variable has none.
        return differences.quotients(changes[0] - changes[1], spans)

    def by_row(entries: Array) -> Array:
        return np.bincount(jacobian.indices, abs(entries), jacobian.shape[0])

    slopes, weights = secants(LONG_STEP), np.repeat(sizes, np.diff(jacobian.indptr))
    linear = by_row(slopes - secants(OTHER_STEP)) < LINEARITY * by_row(slopes)
    # Long steps also agree where both pass over all that a small variable does.
    linear &= by_row((slopes - jacobian.data) * weights) < SHORT_ERROR * by_row(slopes * weights)
    jacobian.data = np.where(linear[jacobian.indices], slopes, jacobian.data)
