"""What the linear solvers share that keep a Jacobian sparse, or know it only by its products."""

import math
from typing import Any

import numpy as np
import scipy.sparse

from osculate.arrays.space import EMPTY, NUMPY, Array, dot
from osculate.solvers.squares.called import weighted_rows
from osculate.solvers.squares.paired import LinearSolver
from osculate.solvers.squares.vectors import GRADIENT, NORMS

PROBES = 16  # Random vectors that give the norms of an operator's columns, to about a fifth.
PROBE_VARIANCE = 7 / 12  # Of an entry of `NUMPY.random`.


class ProductSolver(LinearSolver):
    weighted: Any  # The Jacobian, with the loss's weights on its rows.
    entries: Any  # The same if it is a matrix, and None if it is an operator.
    local: Array  # The residuals that go with it.
    weights: Array | None
    movable: Array  # The variables that the factor at hand lets move...
    prepared_for = EMPTY  # ...and the diagonal that it adds.

    def __init__(self, vectors: Array) -> None:
        self.vectors = vectors

    def take_up(self, jacobian: Any, residuals: Array, weights: Array | None, cost: float) -> float:
        if weights is not None and scipy.sparse.issparse(jacobian):
            weighted = (
                jacobian.copy()
            )  # It stays CSC, and keeps its pattern where a weight is zero.
            weighted.data *= weights[jacobian.indices]
        else:
            weighted = jacobian if weights is None else weighted_rows(jacobian, weights)
        norms, gradient = _column_norms(weighted), weighted.T @ residuals
        if not math.isfinite(cost + norms.sum() + gradient.sum()):
            return math.nan
        self.weighted, self.vectors[NORMS], self.vectors[GRADIENT] = weighted, norms, gradient
        self.local, self.weights, self.prepared_for = residuals, weights, EMPTY
        self.entries = None if hasattr(weighted, "matvec") else weighted
        return cost

    def curvature(self, row: int) -> float:
        image = np.asarray(self.weighted @ self.vectors[row], float)
        return dot(image, image)

    def units(self, movable: Array) -> Array:
        """Return 1/‖Jⱼ‖ for the variables that may move, and zero for the others."""
        return movable / np.where(movable, self.vectors[NORMS], 1.0)


def squared_entries(matrix: Any) -> Any:
    if isinstance(matrix, np.ndarray):
        return matrix * matrix
    return type(matrix)((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)


def _column_norms(jacobian: Any) -> Array:
    if not hasattr(jacobian, "matvec"):
        return np.sqrt(squared_entries(jacobian).T @ np.ones(jacobian.shape[0]))
    # Random signs estimate them (Hutchinson 1989).
    probes = (NUMPY.random(jacobian.shape[0], seed) for seed in range(PROBES))
    return np.sqrt(sum((jacobian.T @ probe) ** 2 for probe in probes) / (PROBES * PROBE_VARIANCE))
