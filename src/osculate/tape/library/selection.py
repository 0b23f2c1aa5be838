"""Indexing and assignment, also by a mask that depends on the variables.

`y[mask] = f(x[mask])` is recorded as a choice at every point, so it holds as the mask changes.
Anything else that is done with the selected entries fixes the mask, as a guard.
"""

from typing import Any

import numpy as np

from osculate.tape.library.complexes import is_complex
from osculate.tape.obstacles import Untraceable
from osculate.tape.recording.elementwise import select
from osculate.tape.recording.recorder import Recorder
from osculate.tape.recording.standin import (
    EXTENSIONS,
    SEQUENCES,
    Options,
    Rule,
    StandIn,
    follow,
    follows,
    numbers,
    operand,
)
from osculate.tape.recording.traced import NUMBERS, UNARY, Mask, Traced, cells_for, from_cells

DEPENDENT_INDEX = "an index that depends on the variables"


def _on_full(name: str) -> Any:
    """Arithmetic with a number, or under the very same mask, takes a short way."""
    general, quick = getattr(StandIn, name), getattr(Traced, name)

    def method(self: "Selection", other: Any) -> Any:
        is_alike = type(other) is Selection and other.resolved is None
        is_alike = is_alike and other.mask.row == self.mask.row >= 0 and other.tape is self.tape
        is_number = type(other) in NUMBERS or (type(other) is Traced and not other.shape)
        if self.resolved is not None or not (is_alike or is_number) or self.dtype == bool:
            return general(self, other)
        return _selected(quick(self.full, other.full if is_alike else other), self.mask)

    return method


def _selected(full: Any, mask: Mask) -> Any:
    return Selection(full, mask) if isinstance(full, Traced) else full[mask.fixed()]


class Selection(StandIn):
    """The entries of `full` where `mask` holds."""

    __add__, __radd__, __sub__, __rsub__ = map(
        _on_full, ("__add__", "__radd__", "__sub__", "__rsub__")
    )
    __mul__, __rmul__, __pow__ = map(_on_full, ("__mul__", "__rmul__", "__pow__"))
    __truediv__, __rtruediv__ = map(_on_full, ("__truediv__", "__rtruediv__"))

    ndim = 1
    resolved: Any = None

    def __init__(self, full: Traced, mask: Mask) -> None:
        self.tape, self.full, self.mask, self.dtype = full.tape, full, mask, full.dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc in UNARY and method == "__call__" and not options and self.resolved is None:
            return _selected(ufunc(self.full), self.mask)
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def entries(self) -> Any:
        if self.resolved is None:
            self.resolved = self.full[self.mask.fixed()]
        return self.resolved

    def is_under(self, mask: Traced) -> bool:
        is_alike = self.resolved is None and mask.shape == self.mask.shape
        return is_alike and self.tape.is_same(self.mask.whole(), mask.whole())

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.entries().shape

    @property
    def real(self) -> "Selection":
        return self

    def value(self) -> Any:
        if self.resolved is None and self.tape.is_open:
            return self.full.value()[self.mask.value()]
        entries = self.entries()
        return entries.value() if isinstance(entries, StandIn) else entries

    def numbers(self, what: str, cause: str = "") -> Any:
        return numbers(self.entries(), what, cause)

    def __getitem__(self, index: Any) -> Any:
        return self.entries()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.entries()[index] = value

    def updated(self, result: Any) -> Any:
        if not (isinstance(result, Selection) and self.is_under(result.mask)):
            return super().updated(result)
        self.full = result.full
        return self


def resolved(item: Any) -> Any:
    if type(item) in SEQUENCES:
        return type(item)(map(resolved, item))
    return item.entries() if isinstance(item, Selection) else item


def _first_selection(items: Any) -> Selection | None:
    for item in items:
        if type(item) is Selection:
            return item
        if type(item) in SEQUENCES and (found := _first_selection(item)) is not None:
            return found
    return None


def _extend(function: Any, rule: Rule, args: Any, options: Options) -> Any:
    given = [*args, *options.values()]
    first = _first_selection(given)
    if first is None:
        return NotImplemented
    mask = first.mask
    is_aligned = not is_complex(given) and all(
        one.is_under(mask) if isinstance(one, Selection) else np.ndim(one) == 0 for one in given
    )
    if is_aligned and rule.name in ("numpy.sum", "numpy.mean") and len(given) == 1:
        total = np.sum(select(mask, 1.0 * first.full, 0.0))
        return total if rule.name == "numpy.sum" else total / np.sum(mask)
    is_pointwise = is_aligned and rule.kind == "elementwise"
    given = [getattr(one, "full", one) for one in given] if is_pointwise else resolved(given)
    result = follow(
        function, given[: len(args)], dict(zip(options, given[len(args) :], strict=True)), rule
    )
    return _selected(result, mask) if is_pointwise else result


EXTENSIONS.insert(0, _extend)


def _whole_mask(x: Traced, index: tuple[Any, ...]) -> Mask | None:
    is_mask = len(index) == 1 and isinstance(index[0], Mask) and index[0].tape is x.tape
    return index[0] if is_mask and x.shape and index[0].shape == x.shape else None


@follows("indexing", "creating")
def _get(tape: Recorder, x: Traced, index: tuple[Any, ...]) -> Any:
    if x.tape is not tape:
        raise Untraceable
    if (mask := _whole_mask(x, index)) is not None:
        return Selection(x.copy(), mask.copy())
    index = numbers(index, DEPENDENT_INDEX)
    if not tape.is_open:
        raise Untraceable
    return from_cells(tape, x.cells()[index], type(x))


@follows("assignment", "creating")
def _set(tape: Recorder, x: Traced, index: tuple[Any, ...], value: Any) -> None:
    mask, value = _whole_mask(x, index), operand(tape, value)
    if x.tape is not tape or is_complex(value):
        raise Untraceable
    is_selected = isinstance(value, Selection) and mask is not None and value.is_under(mask)
    if is_selected or (
        mask is not None and not isinstance(value, Selection) and not np.ndim(value)
    ):
        x.updated(select(mask, value.full if is_selected else value, x))
        return
    index, value = numbers(index, DEPENDENT_INDEX), resolved(value)
    if not tape.is_open:
        raise Untraceable
    is_cast = isinstance(x, Mask) and not isinstance(value, Mask)
    x.write(index, cells_for(tape, value != 0 if is_cast else value))
