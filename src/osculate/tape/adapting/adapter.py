"""Call a copy of a function, whose names lead to wrappers where a stand-in would be dropped.

`np.zeros`, `np.asarray`, `math.exp` and SciPy's functions do not ask their arguments what to do.
No module or object is ever changed, since other threads may use it: the copy sees proxies of them.
"""

import builtins
import operator
import sys
from collections.abc import Hashable
from functools import partial
from itertools import repeat
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from osculate.tape.adapting.proxies import Joiner, Proxy, Scope, Watched, Wrapper
from osculate.tape.adapting.usage import NO_USAGE, Usage, is_foreign, usage_of
from osculate.tape.library.interpolation import PlainSpline, is_spline
from osculate.tape.library.scalars import REPLACED
from osculate.tape.recording.recorder import Recorder
from osculate.tape.recording.standin import PLAIN, follow, open_tape, rule_for

MOST_ITEMS = 256  # A longer list or dict holds data, and is not searched for functions.
MOST_DEPTH = 30  # Of objects within objects. A longer chain, such as a linked list, is data too.
MISSING = object()
SPECIAL_NAMES = ("__name__", "__builtins__", "__package__", "__spec__")
SOLVERS = ("minimize", "least_squares", "curve_fit", "root", "fit_many", "fit_likelihood")


def _wrapped(function: Any) -> Any:
    return Wrapper(function) if isinstance(function, Hashable) and rule_for(function) else function


JOINERS = {id(np.r_): Joiner(np.r_, np.hstack), id(np.c_): Joiner(np.c_, np.column_stack)}
_libraries: dict[tuple[ModuleType, Usage], Any] = {}  # Proxies of modules that do not change.


class Adapter:
    """Adapts for one call. `finish` then passes on what the copies assigned to their names."""

    has_effects = False  # Whether some function may keep what it is given.
    depth = 0

    def __init__(self, tape: Recorder) -> None:
        self.tape = tape
        self.functions: dict[int, Any] = {}  # A function that calls itself finds the original.
        self.scopes: dict[int, tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = {}
        self.copies: dict[int, tuple[Any, ...]] = {}  # Of lists and dicts, with their items.
        self.cells: list[tuple[CellType, CellType, Any]] = []
        self.seen: dict[tuple[int, Usage], Any] = {}  # A cycle of objects finds the original too.

    def adapt(self, item: Any, usage: Usage) -> Any:
        """Return what takes the place of an item, in code that uses it so."""
        kind = type(item)
        if kind is np.ndarray:
            return item.view(Watched) if usage.watches and item.dtype.kind in "fci" else item
        if kind in PLAIN:
            return item
        if kind is np.ufunc:  # It finds stand-ins by itself, except in lists.
            return _wrapped(item) if usage.builds_lists else item
        if kind is ModuleType:
            return self._module(item, usage)
        if found := REPLACED.get(id(item)) or JOINERS.get(id(item)):
            return found
        if kind is MethodType:
            return self._method(item)
        if kind is np.vectorize:
            return partial(_entry_by_entry, item, self.adapt(item.pyfunc, usage))
        if kind is partial:
            return self._partial(item)
        if kind in (list, tuple, dict):
            return self._container(item, usage)
        module = getattr(item, "__module__", None) if callable(item) else kind.__module__
        if not is_foreign(module if isinstance(module, str) else kind.__module__):
            return self._function(item) if kind is FunctionType else self._object(item, usage)
        if kind.__module__.startswith("scipy.stats"):
            from osculate.tape.library.distributions import as_distribution

            return as_distribution(item)
        if is_spline(item):
            return PlainSpline(item)
        return _wrapped(item) if callable(item) and hasattr(item, "__name__") else item

    def arguments(self, function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the arguments as `function`, which is not yet adapted, should get them."""
        while type(function) is partial:
            function = function.func
        code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
        return args if code is None else tuple([self.adapt(one, usage_of(code)) for one in args])

    def _module(self, module: ModuleType, usage: Usage) -> Any:
        if (module, usage) in _libraries:
            return _libraries[module, usage]
        if module.__name__ == "osculate":
            return module
        proxy = self._object(module, usage)
        is_loaded = module.__name__ != "scipy"  # It loads its parts at first use.
        if is_foreign(module.__name__) and is_loaded:
            _libraries[module, usage] = proxy
        return proxy

    def _object(self, owner: Any, usage: Usage) -> Any:
        key = id(owner), usage
        if key in self.seen or self.depth > MOST_DEPTH:
            return self.seen.get(key, owner)
        self.seen[key] = owner
        self.depth += 1
        adapted, own = {}, getattr(owner, "__dict__", {})
        is_module = type(owner) is ModuleType
        for name in usage.attributes if is_module else (*usage.attributes, "__call__"):
            item = own.get(name, MISSING)
            if item is MISSING and is_module:
                item = sys.modules.get(f"{owner.__name__}.{name}", MISSING)
                if item is MISSING and owner.__name__ == "scipy" and name in owner.submodules:
                    item = getattr(owner, name)  # SciPy loads it now.
            elif item is MISSING and type(getattr(type(owner), name, None)) is FunctionType:
                item = getattr(owner, name)
            if item is not MISSING and (new := self.adapt(item, usage)) is not item:
                adapted[name] = new
        self.depth -= 1
        if adapted and not isinstance(owner, type):
            self.seen[key] = Proxy(owner, adapted)
        return self.seen[key]

    def _method(self, method: MethodType) -> Any:
        function, owner = method.__func__, method.__self__
        if type(function) is not FunctionType:
            return method
        if is_foreign(function.__module__):
            stand_in = self.adapt(owner, usage_of(function.__code__))
            return method if stand_in is owner else getattr(stand_in, method.__name__)
        new = self._function(function), self._object(owner, usage_of(function.__code__))
        return method if new[0] is function and new[1] is owner else MethodType(*new)

    def _partial(self, item: partial[Any]) -> Any:
        old = (item.func, *item.args, *item.keywords.values())
        new = (self.adapt(item.func, NO_USAGE), *self.arguments(item.func, old[1:]))
        if _are_same(old, new):
            return item
        count = 1 + len(item.args)
        return partial(new[0], *new[1:count], **dict(zip(item.keywords, new[count:], strict=True)))

    def _container(self, items: Any, usage: Usage) -> Any:
        key = id(items), usage
        if known := self.copies.get(id(items)):
            return known[1]
        if len(items) > MOST_ITEMS or key in self.seen:
            return self.seen.get(key, items)
        self.seen[key] = items
        old = [*(items.values() if type(items) is dict else items)]
        new = [self.adapt(one, usage) for one in old]
        if _are_same(old, new):
            return items
        copy = dict(zip(items, new, strict=True)) if type(items) is dict else type(items)(new)
        self.copies[id(items)] = items, copy, new, old
        return copy

    def _function(self, function: FunctionType) -> Any:
        if id(function) in self.functions:
            return self.functions[id(function)]
        self.functions[id(function)] = function
        if function.__name__ in SOLVERS and str(function.__module__).startswith("osculate"):
            return function
        usage, scope = usage_of(function.__code__), function.__globals__
        self.tape.assigns |= usage.assigns
        self.tape.watches |= usage.watches
        self.has_effects |= usage.has_effects or usage.assigns
        names, is_changed = {}, usage.sets_globals
        for name in usage.globals:
            item = scope.get(name, MISSING)
            if item is MISSING:
                item = getattr(builtins, name, MISSING)
                new = REPLACED.get(id(item), item)
            else:
                new = self.adapt(item, usage)
            is_changed |= new is not item
            if new is not MISSING:
                names[name] = new
        closure, defaults = function.__closure__ or (), function.__defaults__ or ()
        cells = [self._cell(cell, usage) for cell in closure]
        new_defaults = [self.adapt(one, usage) for one in defaults]
        if is_changed or not _are_same((*closure, *defaults), (*cells, *new_defaults)):
            copy = FunctionType(
                function.__code__, self._scope(scope, names), None, (*new_defaults,), (*cells,)
            )
            copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
            self.functions[id(function)] = copy
        return self.functions[id(function)]

    def _scope(self, scope: dict[str, Any], names: dict[str, Any]) -> dict[str, Any]:
        """Return the globals that all copies from one module share."""
        if id(scope) not in self.scopes:
            special = {key: scope[key] for key in SPECIAL_NAMES if key in scope}
            self.scopes[id(scope)] = scope, (new := Scope(special)), special
            new.real = scope
        _, copy, given = self.scopes[id(scope)]
        for name, item in names.items():
            known = given.get(name)
            if type(known) is Proxy and type(item) is Proxy:  # Each has what one function needs.
                item = Proxy(scope[name], vars(known) | vars(item))
            elif name in given and item is scope.get(name):
                continue
            copy[name] = given[name] = item
        return copy

    def _cell(self, cell: CellType, usage: Usage) -> CellType:
        for old, new, _ in self.cells:
            if old is cell:
                return new
        try:
            item = cell.cell_contents
        except ValueError:  # It is still empty.
            return cell
        if (adapted := self.adapt(item, usage)) is item:
            return cell
        self.cells.append((cell, new := CellType(adapted), adapted))
        return new

    def finish(self) -> None:
        for scope, copy, given in self.scopes.values():
            scope.update({k: v for k, v in copy.items() if v is not given.get(k, MISSING)})
            for name in copy.keys() - SPECIAL_NAMES:  # A function made in the call may outlive it.
                del copy[name]
        for items, copy, given, old in self.copies.values():
            originals = dict(zip(map(id, given), old, strict=True))
            now = [*(copy.values() if type(copy) is dict else copy)]
            if len(now) != len(given) or not _are_same(now, given):
                now = [originals.get(id(one), one) for one in now]
                items.clear()
                if type(copy) is dict:
                    items.update(zip(copy, now, strict=True))
                else:
                    items.extend(now)
        for old, new, adapted in self.cells:
            if new.cell_contents is not adapted:
                old.cell_contents = new.cell_contents
            new.cell_contents = old.cell_contents


def _entry_by_entry(real: Any, function: Any, *args: Any, **options: Any) -> Any:
    """Do what `np.vectorize` does."""
    if options or real.excluded or real.signature or not open_tape(args):
        return real(*args, **options)
    shape = np.broadcast_shapes(*map(np.shape, args))
    columns = [np.broadcast_to(one, shape).ravel() if np.ndim(one) else repeat(one) for one in args]
    return follow(np.reshape, (list(map(function, *columns)), shape)) if shape else function(*args)


def _are_same(old: Any, new: Any) -> bool:
    return all(map(operator.is_, old, new))
