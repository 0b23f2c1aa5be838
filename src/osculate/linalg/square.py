"""Newton's step for equations, from a Jacobian that is dense, sparse or only an operator."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
from scipy.linalg.lapack import dgesv
from scipy.sparse.linalg import lgmres, splu

from osculate.arrays.space import NUMPY, Array

SINGULAR_STEP = 1e8  # A longer solution may be only the rounding of a zero pivot.
# Refinement ends at a correction of the first share of the solution. It gives up if one is more
# than the second share of the last, which bounds it to eight solves.
REFINED, SLOW_REFINEMENT = 1e-4, 0.25
STRONG_DIAGONAL, LONG_ROW = 0.25, 100  # The largest entry of a scaled row is about one.
PIVOT_THRESHOLD = 0.01  # Of its column: a smaller diagonal entry is no pivot.
RANK_CUTOFF = 1e-12  # Of the largest singular value, once rows and columns are scaled.
DAMPING = 1e-7  # On a singular sparse matrix. Its square acts as the cutoff does.
# LGMRES runs in rounds of some restarts, with thirty products each. It ends at a round that leaves
# this share of the residual, as one does when the products' own errors are all that is left.
RESTARTS, MOST_ROUNDS, STAGNANT = 5, 100, 0.98


class SquareSolver:
    """Solves for one Jacobian after another, by LU if it can, and else for the shortest best fit.

    A sparse factor costs as much as thirty solves, so it serves later matrices while it can.
    """

    factor: Any = None
    scales: tuple[Array, Array]  # Of the rows and columns of the matrix that was factored.

    def __call__(self, matrix: Any, vector: Array, rows: Array, columns: Array) -> Array:
        """`matrix` is diag(rows)⁻¹·J·diag(columns)."""
        found = None
        if matrix.shape[0] == matrix.shape[1] and isinstance(matrix, np.ndarray):
            found, is_singular = dgesv(matrix, vector)[2:]
            found = None if is_singular else found
        elif matrix.shape[0] == matrix.shape[1]:
            found = self.factor and self._refined(matrix, vector, rows, columns)
            if found is None:
                self.factor = None  # Two factors may not fit in memory.
                self.factor, self.scales = _sparse_lu(matrix), (rows, columns)
                found = self.factor and self.factor.solve(vector)
        if found is not None and NUMPY.largest(found) <= SINGULAR_STEP:
            return found
        self.factor = None
        return _shortest_fit(matrix, vector)

    def _refined(self, matrix: Any, vector: Array, rows: Array, columns: Array) -> Array | None:
        """Solve by iterative refinement with the old factor. Return None if that is slow."""
        into, out_of = rows / self.scales[0], self.scales[1] / columns
        found = self.factor.solve(vector * into) * out_of
        last = first = NUMPY.largest(found)
        while last > REFINED * first:
            correction = self.factor.solve((vector - matrix @ found) * into) * out_of
            found, size = found + correction, NUMPY.largest(correction)
            if not size <= SLOW_REFINEMENT * last:
                return None
            last = size
        return found


def _sparse_lu(matrix: Any) -> Any:
    """Return None if the matrix is singular.

    If its diagonal can serve as the pivots, an order for A + Aᵀ halves the fill. Finding that order
    takes quadratic time for a long row or column.
    """
    longest = max(np.diff(matrix.indptr).max(), np.bincount(matrix.indices).max(initial=0))
    settings: dict[str, Any] = {}
    if longest <= LONG_ROW and abs(matrix.diagonal()).min() >= STRONG_DIAGONAL:
        settings = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
        settings |= {"diag_pivot_thresh": PIVOT_THRESHOLD, "relax": 1, "panel_size": 4}
    try:
        return splu(matrix, **settings)
    except RuntimeError:
        return None


def _shortest_fit(matrix: Any, vector: Array) -> Array:
    if isinstance(matrix, np.ndarray):
        return np.linalg.lstsq(matrix, vector, RANK_CUTOFF)[0]
    height, width = matrix.shape
    above, below = (DAMPING * scipy.sparse.eye_array(size) for size in matrix.shape)
    augmented = scipy.sparse.block_array([[above, matrix], [matrix.T, -below]], format="csc")
    return splu(augmented).solve(np.append(vector, np.zeros(width)))[height:]


def krylov_solver(preconditioner: Any) -> Callable[[Any, Array, float], Array]:
    """Return `solve(operator, vector, forcing)`, which reuses what its earlier calls have found."""
    kept: list[Any] = []

    def solve(operator: Any, vector: Array, forcing: float) -> Array:
        settings = {"M": preconditioner, "outer_v": kept, "store_outer_Av": False}
        found, left = np.zeros(len(vector)), np.linalg.norm(vector)
        for _ in range(MOST_ROUNDS):
            better, failed = lgmres(
                operator, vector, found, rtol=forcing, maxiter=RESTARTS, **settings
            )
            if not failed:
                return better
            before, left = left, np.linalg.norm(vector - operator @ better)
            found = better if left < before else found
            if not left < STAGNANT * before:
                break
        return found

    return solve
