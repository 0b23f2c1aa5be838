"""Put plain values where a traced function has kept stand-ins: in logs, caches and attributes."""

import operator
from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from osculate.tape.adapting.proxies import Proxy, Watched, Wrapper, owner_of
from osculate.tape.adapting.usage import is_foreign, usage_of
from osculate.tape.recording.standin import PLAIN, StandIn

LAST_ITEMS = 256  # Of a list or a dict. What a call adds to a long one is at its end.
MOST_HOLDERS = 2_000  # A stand-in that is not found among so many still acts as its value.


def restore(roots: Iterable[Any]) -> None:
    """Search what these functions and objects hold, nearest first."""
    pending, seen = deque(roots), dict[int, Any]()
    while pending and len(seen) < MOST_HOLDERS:
        holder = pending.popleft()
        if type(holder) not in PLAIN and id(holder) not in seen:
            seen[id(holder)] = holder
            pending += _restore_within(holder)


def _restore_within(holder: Any) -> Iterable[Any]:
    """Return what it holds."""
    kind = type(holder)
    if kind is tuple:
        return holder[-LAST_ITEMS:]
    if kind is MethodType:
        return holder.__func__, holder.__self__
    if kind is partial:
        return holder.func, holder.args, holder.keywords
    if issubclass(kind, dict):
        return _restore_entries(holder, [*islice(reversed(holder), LAST_ITEMS)])
    if issubclass(kind, list | deque):
        return _restore_entries(holder, range(len(holder))[-LAST_ITEMS:])
    if kind is FunctionType:
        return () if is_foreign(holder.__module__) else _restore_names(holder)
    if kind.__name__ == "SimpleNamespace" or not is_foreign(kind.__module__):
        methods = (one for base in kind.__mro__[:-1] for one in vars(base).values())
        own = getattr(holder, "__dict__", None)
        return own, *(one for one in methods if type(one) in (FunctionType, list, dict))
    return ()


def _restore_names(function: FunctionType) -> list[Any]:
    scope = function.__globals__
    names = [name for name in usage_of(function.__code__).globals if name in scope]
    held = [function.__defaults__, vars(function), *_restore_entries(scope, names)]
    for cell in function.__closure__ or ():
        try:
            item = cell.cell_contents
        except ValueError:  # It is still empty.
            continue
        if (plain := _plain(item)) is not item:
            cell.cell_contents = plain
        held.append(plain)
    return held


def _restore_entries(holder: Any, keys: Iterable[Any]) -> list[Any]:
    held = []
    for key in keys:
        item = holder[key]
        if (plain := _plain(item)) is not item:
            holder[key] = plain
        held.append(plain)
    return held


def _plain(item: Any) -> Any:
    kind = type(item)
    if issubclass(kind, StandIn):
        return item if item.tape.is_open else item.value()  # An open one is an outer solve's.
    if kind is Watched:
        is_whole = type(base := item.base) is np.ndarray and _is_same_memory(base, item)
        return base if is_whole else item.view(np.ndarray)
    if kind is Proxy:
        return owner_of(item)
    if kind is Wrapper:
        return item.function
    if kind is tuple and len(item) <= LAST_ITEMS:
        plain = tuple(map(_plain, item))
        return item if all(map(operator.is_, plain, item)) else plain
    return item


def _is_same_memory(first: Any, second: Any) -> bool:
    return first.__array_interface__ == second.__array_interface__
