"""The linear model of equations, F + Jd, with each row and each variable in a unit of its own."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from osculate.arrays.space import EMPTY, NUMPY, Array, dot
from osculate.compiled.kernels import kernel
from osculate.linalg.krylov import distance_to_sphere
from osculate.linalg.square import SquareSolver, krylov_solver
from osculate.problems.sources import Source

FARTHEST_ROOT = 1e3  # In lengths. A row that is flatter than this is scaled by its value.
ROW_MEMORY = 0.5  # A row's scale keeps this share, so that the merit changes only slowly.
FIRST_FORCING, LEAST_FORCING = 1e-2, 1e-6  # The share of F that an iterative solve may leave.
SAME_UNIT = 100.0  # An operator's scales within this factor of their median count as equal.


@kernel
def _scale_rows(slopes: Array, values: Array, last: Array) -> None:
    for i in range(len(slopes)):
        scale = max(slopes[i], abs(values[i]) / FARTHEST_ROOT)
        slopes[i] = max(scale, ROW_MEMORY * last[i] if len(last) else 0.0) or 1.0


class LinearModel(ABC):
    """A step s moves x by lengths·s, and the merit is ‖F / rows‖."""

    rows: Array = EMPTY
    newton: Array

    @abstractmethod
    def load(self, jacobian: Any, values: Array, lengths: Array) -> bool:
        """Find Newton's step, and say whether the Jacobian is finite."""

    @abstractmethod
    def step_within(self, radius: float) -> tuple[Array, float]:
        """Return a step, `newton` itself if that fits, and the merit that the model expects."""

    @abstractmethod
    def terms(self, x: Array) -> Array:
        """Return the size of what each equation sums: Σ|Jᵢⱼxⱼ|."""

    def merit(self, values: Array) -> float:
        scaled = values / self.rows
        return math.sqrt(dot(scaled, scaled))

    def _row_scales(self, slopes: Array, values: Array) -> Array:
        _scale_rows(slopes, values, self.rows)
        return slopes


class Dogleg(LinearModel):
    """For a matrix (Powell 1970)."""

    def __init__(self) -> None:
        self.solve = SquareSolver()

    def load(self, jacobian: Any, values: Array, lengths: Array) -> bool:
        if isinstance(jacobian, np.ndarray):
            matrix = jacobian * lengths
            peaks = np.maximum.reduce(abs(matrix), axis=1)
        else:
            matrix = scipy.sparse.csc_array(jacobian, dtype=float, copy=True)
            matrix.data *= np.repeat(lengths, np.diff(matrix.indptr))
            np.maximum.at(peaks := np.zeros(len(values)), matrix.indices, abs(matrix.data))
        if not NUMPY.total(peaks) < math.inf:
            return False
        self.rows, self.lengths = self._row_scales(peaks, values), lengths
        if isinstance(matrix, np.ndarray):
            matrix /= self.rows[:, None]
        else:
            matrix.data /= self.rows[matrix.indices]
        self.matrix, self.values = matrix, values / self.rows
        self.newton = self.solve(matrix, -self.values, self.rows, lengths)
        return True

    def step_within(self, radius: float) -> tuple[Array, float]:
        step = self.newton
        if dot(step, step) > radius**2:
            descent = -(self.matrix.T @ self.values)
            image = self.matrix @ descent
            cauchy = descent * (dot(descent, descent) / (dot(image, image) or 1.0))
            squared, rest = dot(cauchy, cauchy), step - cauchy
            if squared >= radius**2:
                step = cauchy * (radius / math.sqrt(squared))
            else:
                share = distance_to_sphere(squared, dot(cauchy, rest), dot(rest, rest), radius)
                step = cauchy + share * rest
        left = self.values + self.matrix.dot(step)
        return step, math.sqrt(dot(left, left))

    def terms(self, x: Array) -> Array:
        return abs(self.matrix) @ abs(x / self.lengths) * self.rows


class Krylov(LinearModel):
    """For an operator, which need have no transpose: an inexact Newton step, cut to the radius."""

    last_values: Array | None = None

    def __init__(self, preconditioner: Any) -> None:
        self.preconditioner = preconditioner
        self.solve = krylov_solver(None)

    def load(self, jacobian: Any, values: Array, lengths: Array) -> bool:
        if jacobian.shape[0] != jacobian.shape[1]:
            raise ValueError(
                f"A matrix-free solve needs as many equations as variables, not {jacobian.shape}."
            )
        self.jacobian = jacobian
        if not np.isfinite(slopes := self.terms(lengths)).all():
            return False
        self.rows = rows = _levelled(self._row_scales(slopes, values))
        self.units = units = _levelled(lengths)
        scaled = LinearOperator(
            jacobian.shape, lambda step: jacobian @ (units * step) / rows, dtype=float
        )
        if self.last_values is None and self.preconditioner is not None:
            self.solve = krylov_solver(LinearOperator(jacobian.shape, self._invert, dtype=float))
        self.values = values / rows
        merit, forcing = float(np.linalg.norm(self.values)), FIRST_FORCING
        # The faster F falls, the more a close solve pays (Eisenstat and Walker 1996).
        if self.last_values is not None:
            share = float(merit / np.linalg.norm(self.last_values / rows))
            forcing = min(max(share * share, LEAST_FORCING), FIRST_FORCING)
        step = self.solve(scaled, -self.values / merit, forcing) * merit
        self.newton, self.image, self.last_values = step * units / lengths, scaled @ step, values
        return bool(np.isfinite(self.image).all())

    def _invert(self, vector: Array) -> Array:
        """Apply the caller's preconditioner in the current scales."""
        return aslinearoperator(self.preconditioner) @ (vector * self.rows) / self.units

    def step_within(self, radius: float) -> tuple[Array, float]:
        share = min(radius / (float(np.linalg.norm(self.newton)) or 1.0), 1.0)
        step = self.newton if share == 1 else share * self.newton
        return step, float(np.linalg.norm(self.values + share * self.image))

    def terms(self, x: Array) -> Array:
        """Random signs keep the terms from cancelling."""
        return sum(abs(self.jacobian @ (x * NUMPY.random(len(x), seed))) for seed in range(3))  # type: ignore[return-value]


def _levelled(scales: Array) -> Array:
    """Keep only the clear differences: uneven scales spoil the symmetry that speeds up GMRES."""
    middle = np.partition(scales, len(scales) // 2)[len(scales) // 2]
    return np.where((scales < SAME_UNIT * middle) & (SAME_UNIT * scales > middle), middle, scales)


class MatrixFree(Source):
    """Products with another source's Jacobian, each by one difference."""

    name = "2-point"
    lengths: Array  # A large move of each variable. The solver keeps it up to date.

    def __init__(self, source: Source) -> None:
        self.source = source

    def values(self, x: Array) -> Array:
        values = self.source.values(x)
        self.precision = self.source.precision
        return values

    def jacobian(self, x: Array, values: Array) -> Any:
        reach, units = math.sqrt(self.precision), _levelled(self.lengths)

        def product(vector: Array) -> Array:
            vector = np.ravel(vector)
            if not (size := NUMPY.largest(vector / units)):
                return np.zeros(len(values))
            return (self.values(x + reach / size * vector) - values) * (size / reach)

        return LinearOperator((len(values), len(x)), product, dtype=float)
