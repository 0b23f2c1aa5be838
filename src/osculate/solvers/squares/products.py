"""What the linear solvers share that keep a Jacobian sparse, or know it only by its products."""

import math
from typing import Any

import numpy as np
import scipy.sparse

from osculate.arrays.space import EMPTY, NUMPY, Array, dot
from osculate.compiled.kernels import vector_kernel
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
        norms, gradient = column_norms(weighted), weighted.T @ residuals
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


@vector_kernel
def _sparse_norms(pointers: Array, rows: Array, entries: Array, weights: Array, out: Array) -> None:
    for j in range(len(out)):
        total = 0.0
        for p in range(np.uint64(pointers[j]), np.uint64(pointers[j + 1])):
            total += (entries[p] * (weights[rows[p]] if len(weights) else 1.0)) ** 2
        out[j] = np.sqrt(total)


def column_norms(jacobian: Any, weights: Array = EMPTY) -> Array:
    """Return those of an array or a CSC matrix with weights on its rows, or of an operator."""
    if scipy.sparse.issparse(jacobian):
        norms = np.empty(jacobian.shape[1])
        _sparse_norms(jacobian.indptr, jacobian.indices, jacobian.data, weights, norms)
        return norms
    if isinstance(jacobian, np.ndarray):
        squares = weights**2 if len(weights) else np.ones(len(jacobian))
        return np.sqrt((jacobian * jacobian).T @ squares)
    # Random signs estimate them (Hutchinson 1989).
    probes = (NUMPY.random(jacobian.shape[0], seed) for seed in range(PROBES))
    return np.sqrt(sum((jacobian.T @ probe) ** 2 for probe in probes) / (PROBES * PROBE_VARIANCE))
