"""A model's parameters: their names, starts, bounds, and which are held still."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np

from osculate.api.squares_options import split_bounds
from osculate.arrays.space import Array
from osculate.problems.inputs import real_array, suggestion
from osculate.problems.parameters import Parameters


def _takes_a_number(argument: inspect.Parameter) -> bool:
    """A default such as `shape="gauss"` or `normalize=True` marks a setting, not a parameter."""
    return not isinstance(argument.default, str | bool) and (
        argument.default is argument.empty or not callable(argument.default)
    )


def parameter_names(model: Callable[..., Any], count: int | None) -> list[str]:
    """Name `count` parameters after the model's arguments; all of them if `count` is None."""
    try:
        arguments = list(inspect.signature(model).parameters.values())
    except ValueError:  # A built-in function or a ufunc.
        arguments = []
    positional = [one for one in arguments if one.kind <= one.POSITIONAL_OR_KEYWORD][1:]
    names = [one.name for one in positional]
    if count is None:
        names = names[: len(list(takewhile(_takes_a_number, positional)))]
        if not names:
            raise ValueError("Unable to determine the number of fit parameters: give `p0`.")
        return names
    rest = next((one.name for one in arguments if one.kind == one.VAR_POSITIONAL), "p")
    return names[:count] + [f"{rest}{k}" for k in range(count - len(names))]


def _require_enough_starts(model: Callable[..., Any], count: int) -> None:
    with suppress(ValueError):  # A built-in function has no signature.
        signature = inspect.signature(model)
        try:
            signature.bind(*range(count + 1))
        except TypeError as error:
            raise TypeError(
                f"`p0` has {count} entries, which the model {signature} cannot take: {error}. "
                "Give one for each parameter, fixed ones too, or else a dict."
            ) from None


def _known(keys: Any, names: Sequence[str], what: str) -> None:
    for key in keys:
        if key not in names:
            raise ValueError(
                f"`{what}` names {key!r}, which is no parameter.{suggestion(key, names)}"
            )


class NamedParameters:
    """What the caller said of each parameter, as arrays whose last axis runs over them.

    A start of NaN is one that was not given.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        p0: Any,
        bounds: Any,
        fixed: Any,
        names: Sequence[str] = (),
        tied: Any = None,
    ) -> None:
        """`names` are by default those of the model's arguments."""
        if p0 is None or isinstance(p0, Mapping):
            self.names = names = list(names) or self._names_for(model, p0)
            self.start = self._by_name(p0 or {}, np.nan, "p0")
        else:
            self.start = np.atleast_1d(real_array(p0, "p0"))
            if not names:
                names = parameter_names(model, self.start.shape[-1])
                _require_enough_starts(model, len(names))
            self.names = names = list(names)
        self.lower, self.upper = self._bounds(bounds)
        for name, (low, high) in implied_bounds(model).items():
            if name in (tied or ()):
                continue
            j = names.index(name)
            self.lower[..., j] = np.where(self.lower[..., j] == -np.inf, low, self.lower[..., j])
            self.upper[..., j] = np.where(self.upper[..., j] == np.inf, high, self.upper[..., j])
        self.fixed: list[str] = []
        if isinstance(fixed, Mapping):
            values = self._by_name(fixed, np.nan, "fixed")
            self.start = np.where([fixed.get(name) is None for name in names], self.start, values)
        if fixed is not None:
            self.fixed = fixed = [fixed] if isinstance(fixed, str) else list(fixed)
            _known(fixed, names, "fixed")
            held = np.isin(names, fixed)
            for name in np.array(names)[held & np.isnan(self.start).reshape(-1, len(names)).all(0)]:
                raise ValueError(f"{name} is fixed but has no value: give it in `fixed` or `p0`.")
            outside = held & ((self.start < self.lower) | (self.start > self.upper))
            for name in np.array(names)[outside.reshape(-1, len(names)).all(0)]:
                raise ValueError(f"{name} is fixed outside its bounds.")
            # Of many fits, one whose bound is NaN fails alone.
            self.lower = np.where(outside, np.nan, np.where(held, self.start, self.lower))
            self.upper = np.where(held, self.start, self.upper)

    @staticmethod
    def _names_for(model: Callable[..., Any], p0: Mapping[str, Any] | None) -> list[str]:
        code = getattr(model, "__code__", None)
        if p0 and code and code.co_flags & inspect.CO_VARARGS and code.co_argcount <= 1:
            return list(p0)  # The model takes *parameters, so the caller's names are the only ones.
        return parameter_names(model, None)

    def _by_name(self, given: Mapping[str, Any], default: float, what: str) -> Array:
        _known(given, self.names, what)
        values = [default if given.get(name) is None else given[name] for name in self.names]
        is_plain = all(type(value) in (int, float) for value in values)
        if is_plain and (what == "bounds" or not any(map(math.isinf, values))):
            return np.array(values, float)
        columns = [real_array(value, what) for value in values]
        for name, column in zip(self.names, columns, strict=True):
            if what != "bounds" and not column.ndim and np.isinf(column):
                raise ValueError(f"`{what}` must be finite, but {name} is {column}.")
        return np.stack(np.broadcast_arrays(*columns), axis=-1)

    def _bounds(self, bounds: Any) -> tuple[Array, Array]:
        if bounds is None:
            bounds = {}
        if not isinstance(bounds, Mapping):
            lower, upper = split_bounds(bounds)
        else:
            pairs = {name: limits_from(pair) for name, pair in bounds.items()}
            lower, upper = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
        return self._side(lower, -np.inf), self._side(upper, np.inf)

    def _side(self, side: Any, default: float) -> Array:
        if isinstance(side, Mapping):
            return self._by_name(side, default, "bounds")
        if isinstance(side, list | tuple):
            side = [default if limit is None else limit for limit in side]
        array = real_array(default if side is None else side, "bounds")
        if array.shape[-1:] not in ((), (1,), (len(self.names),)):
            raise ValueError(
                f"`bounds` has {array.shape[-1]} entries for {len(self.names)} parameters."
            )
        return array * np.ones(len(self.names))


def limits_from(pair: Any) -> tuple[Any, Any]:
    if not (hasattr(pair, "__len__") and len(pair) == 2):
        raise ValueError("`bounds` must give each name a pair (lower, upper); None is no limit.")
    return -np.inf if pair[0] is None else pair[0], np.inf if pair[1] is None else pair[1]


def implied_bounds(model: Any) -> Mapping[str, tuple[float, float]]:
    """Return those of the widths of a formula's line shapes."""
    return model.limits if hasattr(type(model), "peaks") else {}


def with_defaults(parameters: Parameters) -> tuple[Parameters, Array | None]:
    """Fill in the starts that were not given. Return which those are, if there are any."""
    start, lower, upper, _ = parameters
    if not (unknown := np.isnan(start)).any():
        return parameters, None
    return parameters.starting_at(np.where(unknown, default_start(lower, upper), start)), unknown


def default_start(lower: Array, upper: Array) -> Array:
    """Return SciPy's start: one, or else a point inside the bounds."""
    low, high = np.isfinite(lower), np.isfinite(upper)
    return np.select([low & high, low, high], [0.5 * (lower + upper), lower + 1, upper - 1], 1.0)
