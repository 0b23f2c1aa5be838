"""Newton's step for equations, from a Jacobian that is dense, sparse or only an operator."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.sparse
from scipy.linalg.lapack import dgesv
from scipy.sparse.linalg import lgmres, splu

from osculate.arrays.space import Array

RANK_CUTOFF = 1e-12  # Of the largest singular value, once rows and columns are scaled.
DAMPING = 1e-7  # On a singular sparse matrix. Its square acts as the cutoff does.
# LGMRES runs in rounds of some restarts, with thirty products each. It ends at a round that leaves
# this share of the residual, as one does when the products' own errors are all that is left.
RESTARTS, MOST_ROUNDS, STAGNANT = 5, 100, 0.98


def solve_square(matrix: Any, vector: Array) -> Array:
    """Solve by LU. If the matrix is singular or not square, return the shortest best fit."""
    is_dense, (height, width) = isinstance(matrix, np.ndarray), matrix.shape
    if height == width:
        with suppress(RuntimeError):
            *_, found, singular = (
                dgesv(matrix, vector) if is_dense else (splu(matrix).solve(vector), 0)
            )
            if not singular and np.isfinite(found).all():
                return found
    return shortest_fit(matrix, vector)


def shortest_fit(matrix: Any, vector: Array) -> Array:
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
