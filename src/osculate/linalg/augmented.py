"""Sparse least squares by the augmented system, whose condition number is A's and not its square.

    [ αI     A  ] [(b - As)/α]   [ b  ]
    [ Aᵀ  -D²/α ] [    s     ] = [-c/α]     gives     s = (AᵀA + D²)⁻¹(Aᵀb + c).

It is solved by a pivoted LU factor and iterative refinement (Björck 1967; Arioli, Duff and
de Rijk 1989).
"""

import math
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

from osculate.arrays.space import NUMPY, Array, dot
from osculate.linalg.sparse import LARGEST_FACTOR, factor_work, minimum_degree_order

MOST_WORK = 1e11  # Multiplications for one factor...
MOST_WORK_PER_ENTRY = 1e5  # ...or so many for each entry of the system, if that is more.
DENSE_ROW = 10.0  # COLAMD orders without the rows that have over 10√n entries.
# A dense pivot row would fill the factor. Scaled by this, such rows are chosen last.
DENSE_ROW_SCALE = 2.0**-200
REFINEMENTS = 5
REFINED = 1e-10  # A relative correction after which no other is needed.
GAP = 10.0  # The factor, each way, around the cutoff that must hold no singular value.


def norm(vector: Array) -> float:
    return math.sqrt(dot(vector, vector))


def _is_dense(system: Any) -> Array:
    return np.diff(system.indptr) > DENSE_ROW * math.sqrt(system.shape[0])


def _assemble(matrix: Any, upper: Array, lower: Array) -> Any:
    diagonal = scipy.sparse.diags_array
    blocks = [[diagonal(upper), matrix], [matrix.T, diagonal(lower)]]
    return scipy.sparse.block_array(blocks, format="csc")


def factor_fits(matrix: Any) -> bool:
    """Say whether the factor is affordable, whichever pivots it takes.

    L and U lie within the Cholesky factor of KᵀK, for the system K (George and Ng 1987).
    """
    ones = scipy.sparse.csc_array(
        (np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape
    )
    system = _assemble(ones, *map(np.ones, matrix.shape))
    size, dense = system.shape[0], _is_dense(system)
    rows = system[:, ~dense][~dense].tocsr()
    if rows.shape[0] == 0:
        return size * size <= LARGEST_FACTOR
    rows = rows[:, minimum_degree_order(rows)]
    rows.sort_indices()
    # Linking a row's first column to its others gives the same factor as linking all pairs.
    first = np.repeat(rows.indices[rows.indptr[:-1]], np.diff(rows.indptr))
    links = scipy.sparse.csc_array((rows.data, (first, rows.indices)), rows.shape)
    room = LARGEST_FACTOR / 2 - size * np.count_nonzero(dense)
    work = factor_work(links, np.arange(rows.shape[0]), room)
    return work <= max(MOST_WORK, MOST_WORK_PER_ENTRY * system.nnz)


class AugmentedSystem:
    """For a matrix A whose columns have about unit norm, and D² = diag(shifts) > 0."""

    def __init__(self, matrix: Any, shifts: Array, held: Array) -> None:
        """Factor. The variables that are `held` are zero in every solution."""
        self.free, shifts = ~held, np.where(held, 1.0, shifts)
        matrix = matrix @ scipy.sparse.diags_array(self.free.astype(float))
        self.matrix, self.shifts = matrix, shifts
        self.alpha = math.sqrt(shifts.min())  # About the least singular value of [A; D].
        self.system = _assemble(matrix, np.full(matrix.shape[0], self.alpha), -shifts / self.alpha)
        self.row_scale = np.where(_is_dense(self.system), DENSE_ROW_SCALE, 1.0)
        self.system.data *= self.row_scale[self.system.indices]
        try:
            self.factor = splu(self.system)
        except (RuntimeError, MemoryError) as error:  # A pivot was zero, or SuperLU had no room.
            raise np.linalg.LinAlgError("The augmented system could not be factored.") from error

    def solve(self, b: Array | None, c: Array | None = None) -> tuple[Array, Array]:
        """Return s and b - As. The latter is free of the rounding in the product As."""
        rows, right, last = self.matrix.shape[0], np.zeros(self.system.shape[0]), math.inf
        right[:rows] = 0.0 if b is None else b
        right[rows:] = 0.0 if c is None else -c * self.free / self.alpha
        right *= self.row_scale
        solution = self.factor.solve(right)
        for _ in range(REFINEMENTS):
            correction = self.factor.solve(right - self.system @ solution)
            if not (size := norm(correction[rows:])) < 0.5 * last:
                break
            solution, last = solution + correction, size
            if size <= REFINED * norm(solution[rows:]):
                break
        return solution[rows:] * self.free, self.alpha * solution[:rows]

    def damped_part(self, s: Array) -> Array:
        """Return (AᵀA + D²)⁻¹D²s: the part of s along singular values below D."""
        return self.solve(None, self.shifts * s)[0]

    def without_null_part(self, s: Array, cutoff: float) -> Array:
        """Take from s what errors in A put along singular values below `cutoff`."""
        for _ in range(2 * REFINEMENTS):
            part = self.damped_part(s)
            if not norm(self.matrix @ part) < cutoff * norm(part):
                break
            s = s - part
            if norm(part) <= REFINED * norm(s):
                break
        return s

    def has_unclear_rank(self, cutoff: float) -> bool:
        """Say whether singular values lie close on both sides of `cutoff`, which must be D.

        True null directions are set apart from the others by a gap.
        """
        below = near = NUMPY.random(len(self.shifts), 4)
        for _ in range(2):  # With t = D²/(σ² + D²), these filter by t² and by t²(1 - t)².
            below = self.damped_part(below)
            near = self.damped_part(near - self.damped_part(near))
        if not (norm(self.matrix @ below) < cutoff * norm(below) and norm(near) > GAP**-4):
            return False
        return cutoff / GAP < norm(self.matrix @ near) / norm(near) < cutoff * GAP
