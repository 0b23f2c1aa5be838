"""A model at the data's x, as a function of a vector of parameters."""

import re
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from osculate.arrays.space import FLOAT, Array
from osculate.arrays.wrappers import plain_array
from osculate.problems.data import aligned, flat, is_labelled, protected
from osculate.tape.trace import Call


class Model:
    """A model that the library builds, as from a formula. It needs no inspection."""

    parameters: list[str]
    limits: dict[str, tuple[float, float]]  # Bounds that hold unless the caller gives others.
    # The model as a closure, for an x that is an array. The tape records that several times faster
    # than an object, and can tell whether it is pure.
    function: Callable[..., Any]


class Curve:
    writes_to_x = False  # Then it gets a new x at every call.
    axes: tuple[Any, ...] = ()  # The names of the data's axes, if they have any.
    sigma_x: Any = None  # With errors in x, a row for each predictor.

    def __init__(self, model: Callable[..., Any], x: Any, y: Array) -> None:
        self.model, self.x = model, protected(x)
        self.shape, self.is_complex = y.shape, y.dtype.kind == "c"

    @property
    def plain(self) -> "Curve":
        """The curve that takes x as exact."""
        return self

    def blank(self, shape: Any = None) -> Array:
        """Return an array that stands for the data, or for some of them, in another curve."""
        return np.empty(shape or self.shape, complex if self.is_complex else float)

    def moved_to(self, places: Array) -> Self:
        """Return the same curve at other values of x."""
        other = object.__new__(type(self))  # `copy.copy` takes as long as a model's call.
        vars(other).update(vars(self), x=protected(places.reshape(self.x.shape)))
        return other

    def at(self, x: Any, parameters: Any) -> Any:
        is_safe = type(x) is np.ndarray and not self.writes_to_x
        return self.model(x if is_safe else self._shielded(x), *parameters)

    def as_call(self) -> Call:
        """Return the same call, for the tape to make."""
        function = self.model.function if isinstance(self.model, Model) else self.model
        return Call(function, (self._shielded(self.x),), True, None, self.shape, self.is_complex)

    def _shielded(self, x: Any) -> Any:
        """The model may not change the caller's x."""
        if type(x) is not np.ndarray and is_labelled(x):
            return x.copy(deep=hasattr(x, "dtype"))
        return x.copy() if self.writes_to_x else x

    def __call__(self, parameters: Array) -> Array:
        try:
            values = self.at(self.x, parameters.flat)  # An array's own iterator is slow to end.
        except (ValueError, TypeError) as error:
            if not (isinstance(self.x, np.ndarray) and re.search("read-?only", str(error))):
                raise
            self.writes_to_x = True
            values = self.at(self.x, parameters)
        is_real = type(values) is np.ndarray and values.dtype is FLOAT and not self.is_complex
        if is_real and values.shape == self.shape:
            return values.ravel()
        values = self._shaped(plain_array(aligned(values, self.axes), "f(x)"))
        if parameters.dtype.kind == "c":  # A complex step.
            return values.ravel()
        if values.dtype.kind == "c" and not self.is_complex:
            raise ValueError(
                "The model gives complex values but `ydata` is real. Make `ydata` complex, or "
                "return the part that was measured."
            )
        return flat(values.astype(complex if self.is_complex else float))

    def _shaped(self, values: Array) -> Array:
        if values.dtype.kind not in "fiubc":
            raise ValueError(f"The model must return numbers, but it gave {values.dtype}.")
        if values.size == np.prod(self.shape) and min(values.ndim, len(self.shape)) == 1:
            return values
        try:
            return np.broadcast_to(values, self.shape)
        except ValueError:
            raise ValueError(
                f"The lengths do not match: the model gives shape {values.shape} for `xdata`, "
                f"but `ydata` has shape {self.shape}."
            ) from None
