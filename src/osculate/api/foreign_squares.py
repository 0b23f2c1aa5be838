"""`least_squares` on torch tensors and JAX pytrees."""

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
from osculate.arrays.space import Array


class ForeignResiduals:
    """A problem in the flat NumPy form that `least_squares` solves, and the way back."""

    def __init__(self, fun: Any, x0: Any, jac: Any, bounds: Any, args: Any, kwargs: Any) -> None:
        self.library = library = open_library(x0, with_arguments(fun, args, kwargs))
        self.start = flat_start(library, x0)
        self.bounds = flat_limits(library, x0, bounds, paired=False)
        if self.bounds is not None:  # A start on a bound may have been rounded across it.
            inside = np.clip(self.start, *self.bounds)
            close = abs(inside - self.start) <= 2 * library.precision * abs(self.start)
            self.start = np.where(close, inside, self.start)
        self.given = given_derivative(with_arguments(jac, args, kwargs), "`jac`")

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
        return x_scale if plain else flat_side(self.library, x_scale, 1.0)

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
