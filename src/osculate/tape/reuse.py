"""Keep the tapes of the last few pure models, for a loop that fits one model to many sets of data.

A model is pure if all that it can reach by name is numbers, small arrays, NumPy's and SciPy's
functions, and other pure functions. Its tape serves again while all of those, and x, are as they
were. The real function still has the last word on each answer.
"""

import builtins
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import FLOAT, Array
from osculate.tape.adapting.adapter import MISSING
from osculate.tape.adapting.usage import usage_of
from osculate.tape.branch import Branch
from osculate.tape.recording.standin import PLAIN
from osculate.tape.trace import Call, trace

KEPT_MODELS = 8
MOST_BYTES = 200_000  # Of arrays. With more, a fit takes far longer than its recording.
MOST_TAPE_BYTES = 5 * MOST_BYTES
PURE_PACKAGES = ("numpy", "scipy", "math", "cmath")
IMPURE_NAMES = frozenset(("random", "rvs", "load", "loadtxt", "genfromtxt", "fromfile"))
PURE_BUILTINS = (
    abs,
    complex,
    enumerate,
    float,
    int,
    len,
    list,
    max,
    min,
    pow,
    range,
    sum,
    tuple,
    zip,
)


class Impure(Exception):
    """The function's result may depend on more than its arguments and the names that it reads."""


class Reads(NamedTuple):
    """What a function's names led to."""

    names: list[tuple[dict[str, Any], str, Any]]
    attributes: list[tuple[Any, str, Any]]  # Of cells and functions.
    arrays: list[tuple[Any, tuple[Any, ...]]]

    def note(self, item: Any) -> None:
        kind = type(item)
        if kind is np.ndarray and item.dtype.kind in "fiubc" and item.nbytes <= MOST_BYTES:
            self.arrays.append((item, _content(item)))
        elif kind is tuple:
            for one in item:
                self.note(one)
        elif kind is FunctionType and not _is_pure_library(item.__module__):
            if not any(owner is item for owner, _, _ in self.attributes):
                self._note_function(item)
        elif kind is ModuleType or (callable(item) and hasattr(item, "__name__")):
            module = item.__name__ if kind is ModuleType else getattr(item, "__module__", None)
            is_bound = not isinstance(getattr(item, "__self__", None), ModuleType | None)
            if is_bound or not (kind is np.ufunc or _is_pure_library(module)):
                raise Impure
        elif kind not in PLAIN and kind is not complex:
            raise Impure

    def _note_function(self, function: FunctionType) -> None:
        usage, scope = usage_of(function.__code__), function.__globals__
        if usage.has_effects or vars(function) or not IMPURE_NAMES.isdisjoint(usage.attributes):
            raise Impure
        self.attributes.extend(
            (function, name, getattr(function, name)) for name in ("__code__", "__defaults__")
        )
        self.note((function.__defaults__, function.__kwdefaults__))
        for name in usage.globals:
            self.names.append((scope, name, item := scope.get(name, MISSING)))
            if item is not MISSING or vars(builtins).get(name) not in PURE_BUILTINS:
                self.note(item)
        for cell in function.__closure__ or ():
            self.attributes.append((cell, "cell_contents", cell.cell_contents))
            self.note(cell.cell_contents)

    def still_hold(self) -> bool:
        for scope, name, item in self.names:
            if scope.get(name, MISSING) is not item:
                return False
        for owner, name, item in self.attributes:
            if getattr(owner, name, MISSING) is not item:
                return False
        return not self.arrays or all(_content(array) == was for array, was in self.arrays)


def _is_pure_library(module: str | None) -> bool:
    package, *rest = (module or "").split(".")
    return package in PURE_PACKAGES and IMPURE_NAMES.isdisjoint(rest)


def _content(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


class Kept(NamedTuple):
    arguments: tuple[Any, ...]
    reads: Reads | None = None
    branch: Branch | None = None


# By the function's identity. An entry with `reads` holds the function, which keeps that valid.
_kept: dict[int, Kept] = {}


def first_branch(call: Call, x: Array, scalars: bool, order: int) -> Branch:
    """Record a call, unless it is that of a pure model whose tape is kept."""
    function, data = call.function, call.extras[0] if call.spread and call.extras else None
    is_small = type(data) is np.ndarray and data.nbytes <= MOST_BYTES and data.dtype is FLOAT
    if not (is_small and type(function) is FunctionType and len(call.extras) == 1):
        return Branch(trace(call, x, scalars, order))
    arguments = len(x), scalars, order, call.output, call.is_complex, _content(data)
    last = _kept.get(id(function))
    if last is None or last.arguments != arguments:  # Most models never come a second time.
        if len(_kept) >= KEPT_MODELS:
            _kept.clear()
        _kept[id(function)] = Kept(arguments)
        return Branch(trace(call, x, scalars, order))
    if last.reads and last.branch and last.reads.still_hold():
        return last.branch.copy()
    reads, branch = _reads_of(function), Branch(trace(call, x, scalars, order))
    tape = branch.tape
    is_light = tape.code.nbytes + tape.data.nbytes <= MOST_TAPE_BYTES
    is_kept = reads and is_light and not tape.guards
    _kept[id(function)] = Kept(arguments, reads, branch.copy()) if is_kept else Kept(arguments)
    return branch


def _reads_of(function: FunctionType) -> Reads | None:
    reads = Reads([], [], [])
    try:
        reads.note(function)
    except (Impure, ValueError):  # The second is for a cell that is still empty.
        return None
    return reads
