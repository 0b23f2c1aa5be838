"""A model's parameters: their names, starts, bounds, and which are held still."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from osculate.api.squares_options import new_parameters, split_bounds
from osculate.arrays.space import Array
from osculate.problems.curve import Model
from osculate.problems.inputs import real_array, require_finite, starting_point
from osculate.problems.parameters import Parameters, no_bounds, require_parameters

PLAIN_STARTS = (np.ndarray, list, tuple)


class Settings(NamedTuple):
    """What the caller said of the parameters."""

    p0: Any
    bounds: Any
    fixed: Any


def parameters_of(model: Any, p0: Any, bounds: Any, fixed: Any) -> tuple[Parameters, Any]:
    """Return those of one curve, with NaN for a start not given; and the names, if needed."""
    if bounds is fixed is None and isinstance(p0, PLAIN_STARTS) and not _implied_bounds(model):
        start = starting_point(p0, "p0").ravel()
        return Parameters(start, *no_bounds(len(start))), None
    given = NamedParameters(model, p0, bounds, fixed)
    if p0 is not None and not isinstance(p0, Mapping):
        require_finite(given.start, "p0")
    return given.of_one_fit(), given.names


def _takes_a_number(argument: inspect.Parameter) -> bool:
    """A default such as `shape="gauss"` or `normalize=True` marks a setting, not a parameter."""
    return not isinstance(argument.default, str | bool) and (
        argument.default is argument.empty or not callable(argument.default)
    )


def _is_plain(model: Any) -> bool:
    """Say whether a function's code shows all its signature. `inspect` takes as long as a fit."""
    if type(model) is not FunctionType:
        return False
    return not (model.__defaults__ or model.__code__.co_kwonlyargcount or vars(model))


def parameter_names(model: Callable[..., Any], count: int | None) -> list[str]:
    """Name `count` parameters after the model's arguments; all of them if `count` is None."""
    if isinstance(model, Model) and count in (None, len(model.parameters)):
        return list(model.parameters)
    if (
        _is_plain(model)
        and count in (None, (taken := model.__code__.co_argcount) - 1)
        and taken > 1
    ):
        return list(model.__code__.co_varnames[1:taken])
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
    if _is_plain(model) and model.__code__.co_argcount == count + 1:
        return
    with suppress(ValueError):  # A built-in function has no signature.
        signature = inspect.signature(model)
        try:
            signature.bind(*range(count + 1))
        except TypeError as error:
            raise TypeError(
                f"`p0` has {count} entries, which the model {signature} cannot take: {error}. "
                "Give one for each parameter, fixed ones too, or else a dict."
            ) from None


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
        for name, (low, high) in _implied_bounds(model).items():
            if name in (tied or ()):
                continue
            j = names.index(name)
            self.lower[..., j] = np.where(self.lower[..., j] == -np.inf, low, self.lower[..., j])
            self.upper[..., j] = np.where(self.upper[..., j] == np.inf, high, self.upper[..., j])
        if fixed is not None:
            self._fix(fixed, tied)

    def of_one_fit(self) -> Parameters:
        if max(self.start.ndim, self.lower.ndim, self.upper.ndim) > 1:
            raise ValueError("`p0` and `bounds` must have one number for each parameter.")
        return new_parameters(self.start, (self.lower, self.upper), self.names)

    def _fix(self, fixed: Any, tied: Any) -> None:
        names = self.names
        if isinstance(fixed, Mapping):
            values = self._by_name(fixed, np.nan, "fixed")
            self.start = np.where([fixed.get(name) is None for name in names], self.start, values)
        fixed = [fixed] if isinstance(fixed, str) else list(fixed)
        require_parameters(fixed, names, "`fixed`")
        held = np.array([name in fixed for name in names])
        outside = held & ((self.start < self.lower) | (self.start > self.upper))
        for name in fixed:
            j = names.index(name)
            if name in (tied or ()):
                raise ValueError(f"{name} is both fixed and tied: choose one.")
            if np.isnan(self.start[..., j]).all():
                raise ValueError(f"{name} is fixed but has no value: give it in `fixed` or `p0`.")
            if outside[..., j].all():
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
        require_parameters(given, self.names, f"`{what}`")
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
            return np.full(len(self.names), -np.inf), np.full(len(self.names), np.inf)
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


def _implied_bounds(model: Any) -> Mapping[str, tuple[float, float]]:
    return model.limits if isinstance(model, Model) else {}


def with_defaults(parameters: Parameters) -> tuple[Parameters, Array | None]:
    """Fill in the starts that were not given. Return which those are, if there are any."""
    start, lower, upper, _ = parameters
    if not np.count_nonzero(unknown := np.isnan(start)):
        return parameters, None
    return parameters.starting_at(np.where(unknown, default_start(lower, upper), start)), unknown


def default_start(lower: Array, upper: Array) -> Array:
    """Return SciPy's start: one, or else a point inside the bounds."""
    low, high = np.isfinite(lower), np.isfinite(upper)
    return np.select([low & high, low, high], [0.5 * (lower + upper), lower + 1, upper - 1], 1.0)
