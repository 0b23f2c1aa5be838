"""A formula as a model: which of its names are data, and which are parameters."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from osculate.formula.grammar import (
    Apply,
    Name,
    Steps,
    as_function,
    constants_in,
    evaluate,
    names_in,
    normalized,
    operands,
    parse,
    terms_of,
)
from osculate.formula.shapes import PLACE, RANGES
from osculate.problems.curve import Model
from osculate.problems.data import is_lazy, numeric
from osculate.problems.inputs import suggestion

KEPT_FORMULAS = 16  # A loop of fits then parses once, and the tape knows the model again.


class Formula(Model):
    """A model `f(x, *parameters)`, where x is one predictor, or several stacked.

    Parameters are in order of first appearance. `declared` are names that the caller has said are
    parameters, which settles those that look like a column or a constant.
    """

    def __init__(self, text: str, columns: Collection[str], declared: Collection[str] = ()) -> None:
        self.text, (self.left, self.right) = normalized(text), parse(text)
        self.constants = {
            name: value
            for name, value in constants_in(self.left + self.right).items()
            if name not in columns and name not in declared
        }
        self.responses = [name for name in names_in(self.left) if name not in self.constants]
        names = [name for name in names_in(self.right) if name not in self.constants]
        self.predictors = [name for name in names if name in columns]
        self.parameters = [name for name in names if name not in columns]
        self._check(columns, declared)
        self.function = self._function_of(self.right)
        # A line shape's width is not negative.
        arguments = (argument for peak in self.peaks() for argument in peak)
        self.limits = {name: limits for name, limits in arguments if name and limits != PLACE}

    def _function_of(self, steps: Steps) -> Callable[..., Any]:
        """Return an expression as a function of x and the parameters."""
        rows = len(self.predictors)
        names = [*(self.predictors or [""]), *self.parameters]
        function = as_function(steps, names, self.constants)
        if rows <= 1:
            return function
        return lambda x, *parameters: function(*x, *parameters)

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self.text, [*self.predictors, *self.responses], self.parameters)

    def _check(self, columns: Collection[str], declared: Collection[str]) -> None:
        for name in self.parameters:
            for column in columns:
                if name.casefold() == column.casefold() and name not in declared:
                    raise ValueError(
                        f"{name!r} differs from the column {column!r} only in case. Write "
                        f"{column!r} for the data; for a parameter, rename it or give it a start."
                    )
        if not self.parameters:
            raise ValueError("The formula has no parameters: each of its names is data.")

    def require_response(self) -> None:
        if not self.responses:
            raise ValueError("Name the data to fit on the left of the formula, as in 'y ~ a*x'.")

    def require_data(self, columns: Collection[str]) -> None:
        """Refuse a formula in which a mistaken name has turned data into a parameter."""
        for step in self.right:
            if isinstance(step, Name) and step.quoted:
                require_column(step.text, columns)
        if not self.predictors and len(self.parameters) > 1:
            raise ValueError(
                f"The formula uses none of the data ({', '.join(columns)}): "
                f"{', '.join(self.parameters)} would all be parameters."
            )
        for name in self.responses:
            if name in self.parameters:
                raise ValueError(f"{name!r} is on both sides of the formula.")

    @property
    def __signature__(self) -> inspect.Signature:
        names = ["_" * (1 + max(map(len, self.parameters))), *self.parameters]
        kind = inspect.Parameter.POSITIONAL_ONLY  # The kind that may be named `lambda`.
        return inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def __call__(self, x: Any, *parameters: Any) -> Any:
        return self.function(self._checked(x, parameters), *parameters)

    def terms(self, x: Any, *parameters: Any) -> Iterator[tuple[list[str], Any]]:
        """Yield the parameters and the values of each term, if the formula is a sum."""
        x = self._checked(x, parameters)
        for term in terms_of(self.right):
            names = [one for one in names_in(term) if one in self.parameters]
            yield names, self._function_of(term)(x, *parameters)

    def peaks(self) -> Iterator[list[tuple[str | None, tuple[float, float]]]]:
        """Yield each line shape's arguments: the parameter, if it is just one, and its range."""
        for end, step in enumerate(self.right):
            if isinstance(step, Apply) and step.function in RANGES:
                names = map(self._parameter_in, operands(self.right, end))
                yield list(zip(names, RANGES[step.function], strict=True))

    def _parameter_in(self, steps: Steps) -> str | None:
        names = names_in(steps)
        return names[0] if len(steps) == 1 and names and names[0] in self.parameters else None

    def _checked(self, x: Any, parameters: tuple[Any, ...]) -> Any:
        """Return x as `function` takes it."""
        if len(parameters) != len(self.parameters):
            raise ValueError(
                f"The formula has {len(self.parameters)} parameters "
                f"({', '.join(self.parameters)}), but {len(parameters)} values were given."
            )
        x = self.select(x) if _is_table(x) else x
        if len(self.predictors) > 1 and len(x) != len(self.predictors):
            raise ValueError(f"The formula needs values for {', '.join(self.predictors)}.")
        return x

    def select(self, table: Any) -> Any:
        """Return the model's x from a table. A constant model gets the row numbers."""
        columns = _columns(table)
        if not self.predictors:
            return np.arange(float(len(next(iter(columns.values()), ()))))
        arrays = [_numbers(columns, name) for name in self.predictors]
        return arrays[0] if len(arrays) == 1 else np.stack(np.broadcast_arrays(*arrays))

    def response(self, table: Any) -> Any:
        """Return the left side, from a table."""
        self.require_response()
        columns = _columns(table)
        data = {name: _numbers(columns, name) for name in self.responses}
        with np.errstate(all="ignore"):
            return evaluate(self.left, self.constants | data)

    @property
    def response_label(self) -> str:
        if len(self.left) > 1:
            return self.text.replace("=", "~").split("~")[0].strip()
        return self.responses[0] if self.responses else "y"

    def __repr__(self) -> str:
        return self.text


def require_column(name: str, columns: Collection[str]) -> None:
    if name not in columns:
        for column in columns:
            if name.casefold() == column.casefold():
                raise ValueError(f"{name!r} differs from the column {column!r} only in case.")
        raise ValueError(f"There is no column {name!r}.{suggestion(name, columns)}")


def _is_table(x: Any) -> bool:
    return isinstance(x, Mapping) or hasattr(x, "columns") or _is_records(x)


def _is_records(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.names is not None


def _columns(table: Any) -> dict[str, Any]:
    keys = table.dtype.names if _is_records(table) else getattr(table, "columns", table)
    return {normalized(str(key)): table[key] for key in keys}


def _numbers(columns: dict[str, Any], name: str) -> Any:
    require_column(name, columns)
    values = columns[name]
    return values if is_lazy(values) else numeric(values, name)


def column_or(given: Any, table: Any, what: str) -> Any:
    """Return what was given, or else the column of the table that it names."""
    if not isinstance(given, str):
        return given
    if not _is_table(table):
        raise ValueError(f"`{what}` names a column, {given!r}, but `xdata` is no table.")
    require_column(normalized(given), columns := _columns(table))
    return columns[normalized(given)]


@lru_cache(maxsize=KEPT_FORMULAS)
def _variable_of(text: str) -> str:
    names = names_in(parse(text)[1])
    return "t" if "t" in names and "x" not in names else "x"


@lru_cache(maxsize=KEPT_FORMULAS)
def _formula_for(text: str, columns: tuple[str, ...], declared: tuple[str, ...]) -> Formula:
    model = Formula(text, columns, declared)
    model.require_data(columns)
    return model


def bind_formula(
    text: str, x: Any, y: Any, sigma: Any, *settings: Any
) -> tuple[Formula, Any, Any, Any]:
    """Return the model, and its x, y and sigma. `settings` are the start, bounds and fixed values.

    If `x` is no table, it is the variable that the formula calls x, or else t.
    """
    declared = [name for given in settings if isinstance(given, Mapping) for name in given]
    if not _is_table(x):
        x = {_variable_of(text): x}
    columns = _columns(x)
    model = _formula_for(text, tuple(columns), tuple(declared))
    if y is None:
        y = model.response(columns)
    elif len(model.left) > 1:
        y = model.response(columns | dict.fromkeys(model.responses[:1], y))
    sigma = _numbers(columns, normalized(sigma)) if isinstance(sigma, str) else sigma
    return model, model.select(columns), y, sigma
