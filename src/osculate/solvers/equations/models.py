"""The linear model of equations, F + Jd, with each row and each variable in a unit of its own."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator

from osculate.arrays.space import NUMPY, Array, dot
from osculate.linalg.krylov import distance_to_sphere
from osculate.linalg.square import krylov_solver, shortest_fit, solve_square
from osculate.problems.sources import Source

FARTHEST_ROOT = 1e3  # In lengths. A row that is flatter than this is scaled by its value.
ROW_MEMORY = 0.5  # A row's scale keeps this share, so that the merit changes only slowly.
SINGULAR_STEP = 1e8  # In lengths. A longer Newton step may be only the rounding of a zero pivot.
FIRST_FORCING, LEAST_FORCING = 1e-2, 1e-6  # The share of F that an iterative solve may leave.


class LinearModel(ABC):
    """A step s moves x by lengths·s, and the merit is ‖F / rows‖."""

    rows: Any = 0.0
    newton: Array

    @abstractmethod
    def load(self, jacobian: Any, values: Array, lengths: Array) -> bool:
        """Find Newton's step, and say whether the Jacobian is finite."""

    @abstractmethod
    def step_within(self, radius: float) -> tuple[Array, float]:
        """Return a step, and the merit that the model expects there."""

    @abstractmethod
    def terms(self, x: Array) -> Array:
        """Return the size of what each equation sums: Σ|Jᵢⱼxⱼ|."""


class Dogleg(LinearModel):
    """For a matrix (Powell 1970)."""

    def load(self, jacobian: Any, values: Array, lengths: Array) -> bool:
        if isinstance(jacobian, np.ndarray):
            matrix = jacobian * lengths
            peaks = abs(matrix).max(axis=1)
        else:
            matrix = scipy.sparse.csc_array(jacobian, dtype=float, copy=True)
            matrix.data *= np.repeat(lengths, np.diff(matrix.indptr))
            np.maximum.at(peaks := np.zeros(len(values)), matrix.indices, abs(matrix.data))
        if not peaks.sum() < math.inf:
            return False
        rows = np.maximum(np.maximum(peaks, abs(values) / FARTHEST_ROOT), ROW_MEMORY * self.rows)
        self.rows, self.lengths = np.where(rows > 0, rows, 1.0), lengths
        if isinstance(matrix, np.ndarray):
            matrix /= self.rows[:, None]
        else:
            matrix.data /= self.rows[matrix.indices]
        self.matrix, self.values = matrix, values / self.rows
        self.newton = solve_square(matrix, -self.values)
        if NUMPY.largest(self.newton) > SINGULAR_STEP:
            self.newton = shortest_fit(matrix, -self.values)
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
        return step, float(np.linalg.norm(self.values + self.matrix @ step))

    def terms(self, x: Array) -> Array:
        return abs(self.matrix) @ abs(x / self.lengths) * self.rows


class Krylov(LinearModel):
    """For an operator, which need have no transpose: an inexact Newton step, cut to the radius."""

    rows, last_merit = 1.0, 0.0

    def __init__(self, preconditioner: Any) -> None:
        self.solve = krylov_solver(preconditioner)

    def load(self, jacobian: Any, values: Array, lengths: Array) -> bool:
        if jacobian.shape[0] != jacobian.shape[1]:
            raise ValueError(
                f"A matrix-free solve needs as many equations as variables, not {jacobian.shape}."
            )
        merit = float(np.linalg.norm(values))
        # The faster F falls, the more a close solve pays (Eisenstat and Walker 1996).
        forcing = (merit / self.last_merit) ** 2 if self.last_merit else FIRST_FORCING
        move = (
            self.solve(jacobian, -values / merit, min(max(forcing, LEAST_FORCING), FIRST_FORCING))
            * merit
        )
        self.jacobian, self.values, self.last_merit = jacobian, values, merit
        self.newton, self.image = move / lengths, jacobian @ move
        return bool(np.isfinite(self.image).all())

    def step_within(self, radius: float) -> tuple[Array, float]:
        share = min(radius / (float(np.linalg.norm(self.newton)) or 1.0), 1.0)
        return share * self.newton, float(np.linalg.norm(self.values + share * self.image))

    def terms(self, x: Array) -> Array:
        """Random signs keep the terms from cancelling."""
        return sum(abs(self.jacobian @ (x * NUMPY.random(len(x), seed))) for seed in range(3))  # type: ignore[return-value]


class MatrixFree(Source):
    """Products with another source's Jacobian, each by one difference."""

    name = "2-point"

    def __init__(self, source: Source) -> None:
        self.source = source

    def values(self, x: Array) -> Array:
        values = self.source.values(x)
        self.precision = self.source.precision
        return values

    def jacobian(self, x: Array, values: Array) -> Any:
        reach = math.sqrt(self.precision) * (NUMPY.largest(x) or 1.0)

        def product(vector: Array) -> Array:
            if not (size := NUMPY.largest(vector := np.ravel(vector).astype(float))):
                return np.zeros(len(values))
            return (self.values(x + reach / size * vector) - values) * (size / reach)

        return LinearOperator((len(values), len(x)), product, dtype=float)
