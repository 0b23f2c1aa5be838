"""`minimize` and `least_squares` on torch tensors and JAX pytrees, through the same solvers."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from osculate.api.assembly import uses_matrix
from osculate.api.inputs import bound_arrays, choice, paired_bounds, real_array
from osculate.api.libraries import Library, open_library
from osculate.api.minimize import choose_method, solve
from osculate.api.objective import Objective
from osculate.api.results import Result
from osculate.api.squares_options import split_bounds
from osculate.api.values_only import SCHEMES
from osculate.core.bounds import Box, NumpyBox
from osculate.core.problem import Point
from osculate.core.reasons import Halt, Reason
from osculate.linalg.space import NUMPY, Array, Vector


class ForeignObjective(Objective):
    """Derivatives that the caller gives are used; the library supplies the others."""

    def __init__(
        self, library: Library, fun: Any, jac: Any, hess: Any, hessp: Any, box: Box | None
    ) -> None:
        host_hess = hess and (lambda x: _square(library, hess(library.export(x))))
        super().__init__(fun, jac, host_hess, hessp, (library.size,), box)
        self.library, self.space, self.precision = library, library.space, library.precision
        self.derivatives = "given" if jac else library.name

    def export(self, vector: Vector) -> Any:
        return self.library.export(vector)

    def compute(self, x: Vector, ceiling: float) -> Point:
        if self.evaluations >= self.evaluation_limit:
            raise self.exhausted()
        self.evaluations += 1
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
        self.hessian_evaluations += 1
        matrix = self.library.hessian(point.x)
        if not math.isfinite(matrix.sum()):
            raise Halt(Reason.NOT_FINITE, "The Hessian holds NaN or infinity.")
        return 0.5 * (matrix + matrix.T)

    def hessian_product(self, point: Point, vector: Vector) -> Vector:
        if not self.hessp and (self.jac or self.hess):
            return super().hessian_product(point, vector)
        self.hessian_evaluations += 1
        if self.hessp:
            return self.library.flatten(self.hessp(self.export(point.x), self.export(vector)))
        return self.library.hessian_product(point.x, vector)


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
    fun, jac, hess, hessp = (_with_arguments(function, args, {}) for function in functions)
    jac, hess = jac if jac is True else _given(jac, "`jac`"), _given(hess, "`hess`")
    library = open_library(x0, fun)
    method, spoken = choose_method(method, options, library.size, bounds, hess, hessp)
    if not (uses_matrix(method, options) or hess or "hess_inv0" in options):
        library.prefer_device()  # Matrices are factored on the host, and their vectors with them.
    space, x = library.space, _start(library, x0)
    limits = _limits(library, x0, bounds, paired=True)
    box = None if limits is None else (NumpyBox if space is NUMPY else Box)(space, *limits)
    x = x if box is None else box.clip(x)
    if "x_scale" in options:
        options["x_scale"] = _flat_side(library, options["x_scale"], 1.0)
    if "preconditioner" in options:
        given, export = _with_arguments(options["preconditioner"], args, {}), library.export
        options["preconditioner"] = lambda x, v: library.flatten(given(export(x), export(v)))
    problem = ForeignObjective(library, fun, jac, hess, hessp, box)
    result = solve(problem, lambda: problem.evaluate(x), x, method, spoken, options, callback)
    if space is not NUMPY and method == "lbfgs":
        result.pop("hess_inv", None)  # SciPy's operators act on the host.
    return result


class ForeignResiduals:
    """A problem in the flat NumPy form that `least_squares` solves, and the way back."""

    def __init__(self, fun: Any, x0: Any, jac: Any, bounds: Any, args: Any, kwargs: Any) -> None:
        self.library = library = open_library(x0, _with_arguments(fun, args, kwargs))
        self.start, self.bounds = _start(library, x0), _limits(library, x0, bounds, paired=False)
        if self.bounds is not None:  # A start on a bound may have been rounded across it.
            inside = np.clip(self.start, *self.bounds)
            close = abs(inside - self.start) <= 2 * library.precision * abs(self.start)
            self.start = np.where(close, inside, self.start)
        self.given = _given(_with_arguments(jac, args, kwargs), "`jac`")

    def precision(self) -> float:
        """Return the rounding of the residuals, whose dtype shows only in a call."""
        self.library.residuals(self.start)
        return self.library.precision

    def jacobian(self, x: Array) -> Any:
        if self.given is None:
            return self.library.jacobian(x)
        matrix = self.library.to_host(self.given(self.library.export(x)))
        return matrix.reshape(-1, len(x)) if np.ndim(matrix) > 2 else matrix

    def scale(self, x_scale: Any) -> Any:
        plain = x_scale is None or isinstance(x_scale, str)
        return x_scale if plain else _flat_side(self.library, x_scale, 1.0)

    def translate(self, result: Result) -> Result:
        """Put a result, or the state at an iteration, in the caller's form."""
        library = self.library
        result.update({key: library.export(result[key]) for key in ("x", "grad") if key in result})
        for key in ("fun", "jac"):
            if isinstance(result.get(key), np.ndarray):
                result[key] = library.from_host(result[key])
        if "derivatives" in result and self.given is None:
            result["derivatives"] = library.name
        return result


def _with_arguments(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return (lambda *x: function(*x, *args, **kwargs)) if callable(function) else function


def _given(derivative: Any, name: str) -> Any:
    """Return the caller's function, if any. A scheme of differences yields to exact derivatives."""
    if isinstance(derivative, str):
        choice(derivative, SCHEMES, name)
    return derivative if callable(derivative) else None


def _start(library: Library, x0: Any) -> Vector:
    x = library.flatten(x0)
    if not library.space.largest(x) < math.inf:
        raise ValueError("`x0` must be finite, but it holds NaN or infinity.")
    return x


def _limits(library: Library, x0: Any, bounds: Any, paired: bool) -> tuple[Any, Any] | None:
    """Read bounds in the front door's own form, or as a dict of (lower, upper) by x0's keys."""
    if bounds is None:
        return None
    shape = library.shapes[0] if len(library.shapes) == 1 else (library.size,)
    if isinstance(bounds, Mapping):
        if not (isinstance(x0, Mapping) and bounds.keys() <= x0.keys()):
            raise ValueError(f"`bounds` has the keys {list(bounds)}, which `x0` must have too.")
        pairs = {key: split_bounds(bounds.get(key, (None, None))) for key in x0}
        low, high = ({key: pair[side] for key, pair in pairs.items()} for side in (0, 1))
    else:
        low, high = (
            paired_bounds(library.to_host(bounds), shape) if paired else split_bounds(bounds)
        )
    sides = _flat_side(library, low, -math.inf), _flat_side(library, high, math.inf)
    limits = bound_arrays(*sides, shape or (1,))
    return limits and library.round_inward(*limits)


def _flat_side(library: Library, side: Any, missing: float) -> Array:
    """Flatten a tree like x; leave a number or an array for the usual checks."""

    def array(value: Any) -> Array:
        return real_array(missing if value is None else library.to_host(value), "bounds")

    whole = side is None or np.isscalar(side) or hasattr(side, "shape") or len(library.shapes) == 1
    if whole and not isinstance(side, Mapping):
        return array(side)
    if isinstance(side, list) and len(side) == library.size and all(map(np.isscalar, side)):
        return array(side)
    parts = zip(library.spread(side), library.shapes, strict=True)
    return np.concatenate([np.broadcast_to(array(part), shape).ravel() for part, shape in parts])
