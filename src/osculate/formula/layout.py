"""The names of a fit's parameters: where each lies in the fit's vector, and which are tied."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from numbers import Real
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.formula.quantities import Quantity, quantity_from
from osculate.problems.curve import Model
from osculate.problems.parameters import require_parameters


class Layout:
    """The model's `parameters` in order, each once for every group unless it is shared.

    A tied parameter keeps its place in the vector, but nothing reads it there.
    """

    def __init__(
        self,
        parameters: Sequence[str],
        tied: Mapping[str, Any] | None = None,
        groups: Sequence[str] = (),
        shared: Collection[str] = (),
    ) -> None:
        self.parameters, self.groups = list(parameters), list(groups)
        self.ties = _checked_ties(self.parameters, {} if tied is None else tied)
        require_parameters(shared, self.parameters, "`shared`")
        self.local = {name for name in parameters if groups and self._varies(name, shared)}
        for name in self.local.intersection(shared):
            raise ValueError(f"{name} is shared, but it is tied to a parameter that is not.")
        self.widths = [len(groups) if name in self.local else 1 for name in parameters]

    def _varies(self, name: str, shared: Collection[str]) -> bool:
        if name in self.ties:
            return any(self._varies(other, shared) for other in self.ties[name].names)
        return name not in shared

    @property
    def tied(self) -> dict[str, str]:
        return {name: tie.text for name, tie in self.ties.items()}

    @cached_property
    def names(self) -> list[str]:
        return [
            self.name_in(name, group)
            for name, width in zip(self.parameters, self.widths, strict=True)
            for group in (self.groups or [""])[:width]
        ]

    def name_in(self, name: str, group: str) -> str:
        return f"{name}[{group}]" if name in self.local else name

    @cached_property
    def index(self) -> Array:
        """The positions of the model's parameters, with a row for each group."""
        widths, rows = np.array(self.widths), np.arange(len(self.groups) or 1)[:, None]
        return np.cumsum(widths) - widths + np.minimum(rows, widths - 1)

    @cached_property
    def positions(self) -> dict[str, Any]:
        """Each name's position. A parameter that is not shared has one for every group too."""
        columns = zip(self.parameters, self.index.T, strict=True)
        whole = {name: at if name in self.local else int(at[0]) for name, at in columns}
        return whole | {name: j for j, name in enumerate(self.names)}

    @cached_property
    def is_local(self) -> Array:
        """Marks the model's parameters that have a value in each group."""
        return np.array([name in self.local for name in self.parameters])

    @cached_property
    def is_tied(self) -> Array:
        return np.repeat([name in self.ties for name in self.parameters], self.widths)

    def position_of(self, name: str, user: str) -> Any:
        require_parameters([name], self.positions, user)
        return self.positions[name]

    def group_number(self, label: Any) -> int:
        if not self.groups:
            raise ValueError("`by` names a group, but this is no global fit.")
        texts = [str(label)]
        if isinstance(label, Real) and float(label).is_integer():  # 5 and 5.0 are one label.
            texts += [str(float(label)), str(int(float(label)))] * (float(label) == label)
        for text in filter(self.groups.__contains__, texts):
            return self.groups.index(text)
        raise ValueError(f"There is no group {label!r}; the first is {self.groups[0]!r}.")

    def quantity(self, given: Any) -> Quantity:
        """Return a name, a formula or a function in terms of the parameters that are not tied."""
        return self.untied(quantity_from(given, self.positions))

    def untied(self, quantity: Quantity) -> Quantity:
        parts = [self._through_tie(name) for name in quantity.names]
        if all(part is None for part in parts):
            return quantity
        pairs = zip(parts, quantity.names, strict=True)
        inner = [part or Quantity.parameter(name) for part, name in pairs]
        names = list(dict.fromkeys(name for part in inner for name in part.names))

        def function(*values: Any) -> Any:
            known = dict(zip(names, values, strict=True))
            return quantity.function(*(one.function(*map(known.get, one.names)) for one in inner))

        return Quantity(quantity.text, names, function)

    def _through_tie(self, name: str) -> Quantity | None:
        if name in self.ties:
            return self.untied(self.ties[name])
        base, _, group = name[:-1].partition("[")
        if name in self.parameters or base not in self.ties:
            return None
        tie = self.ties[base]
        return self.untied(tie._replace(names=[self.name_in(one, group) for one in tie.names]))

    def value(self, quantity: Quantity, x: Array) -> Any:
        return quantity.function(*(x[self.positions[name]] for name in quantity.names))

    def completed(self, x: Array) -> Array:
        """Return x with the values of the tied parameters filled in."""
        x = x.copy()
        for name in self.ties:
            x[self.positions[name]] = self.value(self.quantity(name), x)
        return x


def _checked_ties(parameters: list[str], tied: Mapping[str, Any]) -> dict[str, Quantity]:
    if not isinstance(tied, Mapping):
        raise TypeError("`tied` must map names to formulas, as {'b': '1 - a'} does.")
    ties = {}
    for name, text in tied.items():
        if name not in parameters and str(name).partition("[")[0] in parameters:
            raise ValueError(
                f"A tie holds within every group, so it cannot set {name}. Relate groups by a "
                f"constraint, as in '{name} == {text}'."
            )
        require_parameters([name], parameters, "`tied`")
        if not isinstance(text, str | Real):
            raise TypeError(f"`tied` must give {name} a formula, such as '1 - a', not {text!r}.")
        ties[name] = quantity_from(str(text), parameters)
    try:
        TopologicalSorter({name: tie.names for name, tie in ties.items()}).prepare()
    except CycleError as error:
        circle = " -> ".join(reversed(error.args[1]))
        raise ValueError(f"The ties are circular: {circle}. Leave one of them free.") from None
    return ties


class TiedModel(Model):
    """A model that ignores the values given for its tied parameters, and computes its own."""

    def __init__(self, model: Callable[..., Any], names: list[str], tied: Mapping[str, Any]):
        self.model, self.layout = model, Layout(names, tied)
        self.parameters, self.limits = names, {}
        quantities = map(self.layout.quantity, names)
        self.rules = tuple((one.function, tuple(map(names.index, one.names))) for one in quantities)
        self.function = _tied(model.function if isinstance(model, Model) else model, self.rules)

    def __call__(self, x: Any, *parameters: Any) -> Any:
        return _tied(self.model, self.rules)(x, *parameters)

    def __reduce__(self) -> tuple[Any, ...]:
        return TiedModel, (self.model, self.layout.parameters, self.layout.tied)


def _tied(model: Callable[..., Any], rules: tuple[Any, ...]) -> Callable[..., Any]:
    """Each rule is a parameter's function, and the positions of its arguments."""
    return lambda x, *given: model(x, *[rule(*[given[j] for j in at]) for rule, at in rules])


def bare(model: Any) -> Any:
    """Return the model as the caller gave it."""
    return model.model if isinstance(model, TiedModel) else model
