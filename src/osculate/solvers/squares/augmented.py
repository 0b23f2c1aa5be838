"""Steps from the augmented system, which keeps the singular values that JᵀJ would lose."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.sparse

from osculate.arrays.space import EMPTY, EPSILON, Array, dot
from osculate.linalg.augmented import AugmentedSystem, factor_fits, norm
from osculate.linalg.box import BoxProblem
from osculate.problems.reasons import Halt, Reason
from osculate.solvers.squares.called import CalledSource
from osculate.solvers.squares.products import ProductSolver
from osculate.solvers.squares.slopes import (
    difference_linear_rows,
    measured_slopes,
    pattern_differences,
)
from osculate.solvers.squares.vectors import (
    BOUNDS,
    CUTOFF,
    LOWER,
    NORMS,
    SCALE,
    STEP,
    UPPER,
    WORK,
    X,
    release,
)

LEAST_SINGULAR_VALUE = 1e-14  # Of J with unit columns. It is J's rounding, with a margin.
SINGULAR_MARGIN = 10.0  # Over a singular value that proved to be only the error in J.
PAST_BOUND = 1 + 8 * EPSILON  # Of a step to a bound, which rounding must not leave just short.
ROUNDING_MARGIN = 8.0  # Times ε: the most error in a sum of terms that counts as rounding.
DISAGREEMENT = 0.5  # A slope that J misses by this share is only J's error.
ILL_CONDITIONED = "The Jacobian is too ill-conditioned to find the minimum, which may be far away."


def can_augment(solver: ProductSolver) -> bool:
    possible = solver.entries is not None and not isinstance(solver, AugmentedSolver)
    return possible and factor_fits(scipy.sparse.csc_array(solver.entries))


class AugmentedSolver(ProductSolver):
    """It takes over from another solver, in the middle of a run."""

    keeps_bounds = avoids_gradient = True
    singular = LEAST_SINGULAR_VALUE  # No step follows a scaled singular value below this.
    noise: float  # In the cost.
    step: Array  # The last one solved for.
    system: Any = None  # The `AugmentedSystem` that gave it...
    shifts: Array  # ...with this damping of each variable.

    def __init__(self, last: ProductSolver, source: CalledSource) -> None:
        super().__init__(last.vectors)
        self.weighted, self.entries, self.local = last.weighted, last.entries, last.local
        self.weights, self.shift, self.cutoff = last.weights, last.shift, last.cutoff
        self.source, self.matrix_free = source, last.matrix_free
        self.plain_jacobian, source.differentiate = source.differentiate, self._sharper_jacobian

    def _sharper_jacobian(self, x: Array, residuals: Array) -> Any:
        jacobian = self.plain_jacobian(x, residuals)
        if differences := pattern_differences(self.source):
            self.singular = LEAST_SINGULAR_VALUE
            difference_linear_rows(differences, self, x, residuals, jacobian)
        return jacobian

    def reset(self) -> None:
        self.singular, self.prepared_for = LEAST_SINGULAR_VALUE, EMPTY

    def count_noise(self, rounding: float) -> None:
        """Count it row by row: heavily weighted rows have large errors, but small residuals."""
        terms = (self.entries * self.entries) @ self.vectors[X] ** 2 + self.local**2
        # Noise that rounding does not explain may be in any row.
        other = max(rounding - ROUNDING_MARGIN * EPSILON * math.sqrt(terms.sum()), 0.0)
        by_rows = 2 * EPSILON * dot(np.sqrt(terms), abs(self.local))
        self.noise = by_rows + other * norm(self.local) + rounding**2

    def solve(self, damping: float, keep_pinned: bool) -> tuple[float, float]:
        self.shift = damping
        release(self.vectors)
        self._solve_within_bounds()
        while self.cutoff > CUTOFF and self._raise_singular():
            self._solve_within_bounds()
        return self.predict()

    def _solve_within_bounds(self) -> None:
        v = self.vectors
        self.movable = (v[LOWER] < v[UPPER]) & (v[NORMS] > 0)
        units = self.units(self.movable)
        shifts = np.maximum(self.shift * (v[SCALE] * units) ** 2, self.singular**2)
        if np.array_equal(shifts, self.prepared_for):
            v[STEP] = self.step
            return
        box = np.where(self.movable, (v[BOUNDS] - v[X]) * v[NORMS], 0.0)
        problem = BoxProblem(self._scaled(), shifts, self.singular, -self.local, box)
        self.system = None
        try:
            step = problem.solve(self.noise)
        except np.linalg.LinAlgError as error:
            raise Halt(Reason.STALLED, f"{ILL_CONDITIONED} {error}") from error
        self.step = step * units * np.where((step == box).any(axis=0), PAST_BOUND, 1.0)
        self.system, self.shifts, self.prepared_for = problem.system, shifts, shifts
        v[STEP] = self.step

    def _raise_singular(self) -> bool:
        """Say whether the step's weakest direction is only J's error, and rule it out if so."""
        units = self.units(self.movable)
        weakest = self.system.damped_part(self.vectors[STEP] * self.vectors[NORMS])
        image = self.weighted @ (weakest * units)
        if not self.singular * norm(weakest) < norm(image) < self.cutoff * norm(weakest):
            return False
        # Along a gauge freedom the function changes not at all as J says.
        slopes = measured_slopes(self.source, self, weakest * units)
        if not abs(dot(image, slopes) / dot(image, image) - 1) > DISAGREEMENT:
            return False
        self.singular = SINGULAR_MARGIN * norm(image) / norm(weakest)
        return True

    def prepare_inverse(self) -> bool:
        if self.system is None:  # The budget ran out as this solver took over.
            return False
        v, solved = self.vectors, self.system.free
        free = solved | (self.movable & (v[LOWER] < v[X]) & (v[X] < v[UPPER]))
        if (free != solved).any():
            with suppress(np.linalg.LinAlgError):
                self.system = AugmentedSystem(self._scaled(), self.shifts, ~free)
                self.prepared_for = EMPTY
        return True

    def _scaled(self) -> Any:
        units = scipy.sparse.diags_array(self.units(self.movable))
        return scipy.sparse.csc_array(self.entries) @ units

    def apply_inverse(self, row: int) -> None:
        units = self.units(self.movable)
        self.vectors[row] = units * self.system.solve(None, units * self.vectors[row])[0]

    def solve_correction(self, source: CalledSource) -> None:
        """Start from the residuals, since the rounding in Jᵀr would swamp the weak directions."""
        v, units, slopes = self.vectors, self.units(self.movable), source.begin_correction()
        local = slopes if self.weights is None else slopes / self.weights
        change = self.system.solve(local, self.shift * v[SCALE] ** 2 * v[STEP] * units)[0]
        v[WORK] = units * self.system.without_null_part(change, self.singular)
