"""`minimize` on torch tensors and JAX pytrees, through the same solvers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from osculate.api.foreign_inputs import (
    flat_limits,
    flat_side,
    flat_start,
    given_derivative,
    open_library,
    with_arguments,
)
from osculate.api.results import Result
from osculate.api.running import solve
from osculate.api.selection import choose_method, uses_matrix
from osculate.arrays.space import NUMPY, Vector
from osculate.problems.bounds import Box, NumpyBox
from osculate.problems.libraries import Library
from osculate.problems.objective import Objective
from osculate.problems.problem import Point
from osculate.problems.reasons import Halt, Reason


class ForeignObjective(Objective):
    """Derivatives that the caller gives are used; the library supplies the others."""

    twice_differentiable = True

    def __init__(
        self, library: Library, fun: Any, jac: Any, hess: Any, hessp: Any, box: Box | None
    ) -> None:
        host_hess = hess and (lambda x: _square(library, hess(library.export(x))))
        super().__init__(fun, jac, host_hess, hessp, (library.size,), box)
        self.library, self.space, self.precision = library, library.space, library.precision
        self.derivatives, self.algebra = "given" if jac else library.name, library.algebra

    def export(self, vector: Vector) -> Any:
        return self.library.export(vector)

    def compute(self, x: Vector, ceiling: float) -> Point:
        self.spend()
        library = self.library
        if not self.jac:
            value, gradient = library.value_and_gradient(x)
        else:
            value = self.fun(self.export(x))
            if self.jac is True and not (isinstance(value, tuple | list) and len(value) == 2):
                raise ValueError("With jac=True, `fun` must return (value, gradient).")
            value, gradient = value if self.jac is True else (value, self.jac(self.export(x)))
            value, gradient = self.number(library.to_host(value)), library.flatten(gradient)
        self.gradient_evaluations += 1
        self.precision = max(self.precision, library.precision)
        return Point(x, value, gradient)

    def hessian(self, point: Point) -> Any:
        if self.jac or self.hess or self.hessp:
            return super().hessian(point)
        if (matrix := self._automatic(self.library.hessian, point.x)) is None:
            return super().hessian(point)
        if not math.isfinite(matrix.sum()):
            raise Halt(Reason.NOT_FINITE, "The Hessian holds NaN or infinity.")
        return 0.5 * (matrix + matrix.T)

    def hessian_product(self, point: Point, vector: Vector) -> Vector:
        if not self.hessp and (self.jac or self.hess):
            return super().hessian_product(point, vector)
        if self.hessp:
            self.hessian_evaluations += 1
            return self.library.flatten(self.hessp(self.export(point.x), self.export(vector)))
        image = self._automatic(self.library.hessian_product, point.x, vector)
        return super().hessian_product(point, vector) if image is None else image

    def _automatic(self, derivative: Callable[..., Any], *vectors: Vector) -> Any:
        """Return a second derivative, or None if the library has none for some operation.

        Gradients are differenced then, so a fault of the function itself still shows.
        """
        if self.twice_differentiable:
            try:
                found = derivative(*vectors)
            except (RuntimeError, ValueError):
                self.twice_differentiable = False
            else:
                self.hessian_evaluations += 1
                return found
        return None


def _square(library: Library, matrix: Any) -> Any:
    matrix, size = library.to_host(matrix), library.size
    return matrix.reshape(size, size) if np.size(matrix) == size * size else matrix


def minimize_foreign(
    x0: Any,
    functions: tuple[Any, Any, Any, Any],
    args: tuple[Any, ...],
    method: str | None,
    bounds: Any,
    callback: Callable[..., Any] | None,
    options: dict[str, Any],
) -> Result:
    """`functions` are the caller's `fun`, `jac`, `hess` and `hessp`."""
    fun, jac, hess, hessp = (with_arguments(function, args, {}) for function in functions)
    jac = jac if jac is True else given_derivative(jac, "`jac`")
    hess = given_derivative(hess, "`hess`")
    library = open_library(x0, fun)
    method, scipy_method = choose_method(method, options, library.size, bounds, hess, hessp)
    if not (uses_matrix(method, options) or hess or "hess_inv0" in options):
        library.prefer_device()  # Matrices are factored on the host, and their vectors with them.
    space, x = library.space, flat_start(library, x0)
    limits = flat_limits(library, x0, bounds, paired=True)
    box = None if limits is None else (NumpyBox if space is NUMPY else Box)(space, *limits)
    x = x if box is None else box.clip(x)
    if "x_scale" in options:
        options["x_scale"] = flat_side(library, options["x_scale"], 1.0)
    if "hess_inv0" in options:
        options["hess_inv0"] = library.to_host(options["hess_inv0"])
    if "preconditioner" in options:
        given, export = with_arguments(options["preconditioner"], args, {}), library.export
        options["preconditioner"] = lambda x, v: library.flatten(given(export(x), export(v)))
    problem = ForeignObjective(library, library.function, jac, hess, hessp, box)
    return solve(problem, lambda: problem.evaluate(x), x, method, scipy_method, options, callback)
