"""A user's NumPy function, with whatever derivatives came with it, as a problem for the solvers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray
from scipy.sparse import csc_array, issparse

from osculate.arrays.space import EMPTY, FLOAT, NUMPY, Array, Vector
from osculate.problems.bounds import Box
from osculate.problems.problem import Point, Problem
from osculate.problems.reasons import Halt, Reason


class Bound:
    """A function with its extra arguments and the shape of x. It pickles, for worker processes."""

    def __init__(self, function: Callable[..., Any], args: Any, shape: tuple[int, ...]) -> None:
        self.function, self.args, self.shape = function, args, shape

    def __call__(self, *vectors: Any) -> Any:
        return self.function(*(vector.reshape(self.shape) for vector in vectors), *self.args)


def bind(function: Any, args: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
    plain = not callable(function) or (not args and len(shape) == 1)
    return function if plain else Bound(function, args, shape)


class Objective(Problem):
    """The function gets a copy of x and its output is copied, so either may be a reused buffer."""

    derivatives = "given"
    untraced: str | None = None  # Why there is no tape, if one was tried.
    gradient_evaluations = 0

    def __init__(
        self, fun: Any, jac: Any, hess: Any, hessp: Any, shape: tuple[int, ...], box: Box | None
    ) -> None:
        super().__init__(NUMPY, box)
        self.fun, self.jac, self.hess, self.hessp, self.shape = fun, jac, hess, hessp, shape
        self.flat = (math.prod(shape),)
        self.operator_at: Point | None = None
        self.operator: Any = None

    def export(self, vector: Vector) -> Any:
        """Return a copy of `vector` in the form that x0 had."""
        return vector.reshape(self.shape).copy()

    def confirmed(self, point: Point, reason: Reason) -> Point:
        """Return the end of a run as the caller's own function has it."""
        return point

    def compute(self, x: Vector, ceiling: float) -> Point:
        self.evaluations += 1
        if self.evaluations > self.evaluation_limit:
            raise self.overspent()
        value = self.fun(x.copy())
        if self.jac is True:
            try:
                value, gradient = value
            except (TypeError, ValueError):
                raise ValueError("With jac=True, `fun` must return (value, gradient).") from None
        if type(value) is not float:
            value = float(value) if isinstance(value, float) else self.number(value)
        if self.jac is not True:
            if not value <= ceiling:
                return Point(x, value, None)
            gradient = self.jac(x.copy())
        self.gradient_evaluations += 1
        return Point(x, value, self.vector(gradient, "The gradient"))

    def number(self, value: Any) -> float:
        array = np.asarray(value) if not isinstance(value, tuple) else np.array(None)
        if array.size != 1 or array.dtype.kind not in "fiub":
            what = f"{array.dtype} of shape {array.shape}" if array.dtype != object else type(value)
            raise ValueError(
                f"`fun` must return one real number, not {what}. Pass jac=True if it returns its "
                "gradient too, or use `least_squares` if it returns residuals."
            )
        if array.dtype.kind == "f":
            self.precision = max(self.precision, float(np.finfo(array.dtype).eps))
        return math.nan if np.ma.is_masked(value) else float(array.item())

    def vector(self, value: Any, what: str) -> Array:
        if type(value) is ndarray and value.dtype is FLOAT and value.shape == self.flat:
            return value.copy()
        array = np.asarray(value)
        if array.size != self.flat[0] or array.dtype.kind not in "fiub":
            raise ValueError(
                f"{what} must be real and shaped like x, {self.shape}, "
                f"but it is {array.dtype} of shape {array.shape}."
            )
        if np.ma.is_masked(value):
            array = np.where(value.mask, np.nan, array)
        return array.astype(float, "C").ravel()

    def hessian(self, point: Point) -> Any:
        if self.hess is None:
            return super().hessian(point)
        matrix = self._given_hessian(point)
        return super().hessian(point) if hasattr(matrix, "matvec") else matrix

    def _given_hessian(self, point: Point) -> Any:
        if point is self.operator_at:
            return self.operator
        self.hessian_evaluations += 1
        matrix, size = self.hess(point.x.copy()), len(point.x)
        if isinstance(matrix, np.ndarray) or not (issparse(matrix) or hasattr(matrix, "matvec")):
            entries = matrix = np.array(matrix, float, order="C", ndmin=2)
            if matrix.ndim > 2 and matrix.shape == 2 * self.shape:
                matrix = matrix.reshape(size, size)
        elif issparse(matrix):
            rows = matrix.format == "csr" and matrix.shape == (size, size)  # They are its columns.
            matrix = csc_array(matrix.T if rows else matrix, dtype=float, copy=True)
            entries = matrix.data
        else:
            entries = EMPTY
        if matrix.shape != (size, size):
            raise ValueError(f"The Hessian must have shape {(size, size)}, not {matrix.shape}.")
        if not math.isfinite(NUMPY.total(entries.ravel())):
            raise Halt(Reason.NOT_FINITE, "The Hessian holds NaN or infinity.")
        self.operator_at, self.operator = point, matrix
        return matrix

    def hessian_product(self, point: Point, vector: Vector) -> Vector:
        if self.hessp is not None:
            self.hessian_evaluations += 1
            return self.vector(self.hessp(point.x.copy(), vector.copy()), "`hessp`'s result")
        if self.hess is not None:
            return self.vector(self._given_hessian(point) @ vector, "The Hessian's product")
        return super().hessian_product(point, vector)
