"""What a copied function finds in place of libraries' functions, arrays, objects and globals."""

from collections.abc import Callable
from typing import Any

import numpy as np

from osculate.arrays.space import FLOAT
from osculate.tape.library.rearranging import writable
from osculate.tape.recording.recorder import CURRENT
from osculate.tape.recording.standin import StandIn, follow, open_tape
from osculate.tape.recording.traced import as_traced, as_tuple


class Wrapper:
    """A library's function that looks for stand-ins among its arguments, and in lists of them."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __call__(self, *args: Any, **options: Any) -> Any:
        if "out" in options or (type(self.function) is np.ufunc and list not in map(type, args)):
            return self.function(*args, **options)
        result = follow(self.function, args, options)
        is_watched = type(result) is np.ndarray and (tape := CURRENT.get()) and tape.watches
        return result.view(Watched) if is_watched and result.dtype.kind in "fc" else result

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def __instancecheck__(self, item: Any) -> bool:
        return isinstance(item, self.function)


class Joiner:
    """`np.r_` or `np.c_`."""

    def __init__(self, real: Any, join: Callable[[Any], Any]) -> None:
        self.real, self.join = real, join

    def __getitem__(self, items: Any) -> Any:
        items = as_tuple(items)
        if not open_tape(items) or isinstance(items[0], str):
            return self.real[items]
        return follow(
            self.join, ([self.real[one] if type(one) is slice else one for one in items],)
        )


class Watched(np.ndarray):
    """A view of a plain array, whose methods take stand-ins."""

    def dot(self, other: Any, out: Any = None) -> Any:
        return follow(np.dot, (self, other)) if out is None else np.dot(self, other, out)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, StandIn) and index.tape.is_open and self.dtype is FLOAT:
            return as_traced(index.tape, self.view(np.ndarray))[index]
        return super().__getitem__(index)

    def copy(self, order: Any = "C") -> Any:
        tape, array = CURRENT.get(), self.view(np.ndarray).copy(order)
        return writable(tape, array) if tape and tape.is_open else array

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(Watched)


class Proxy:
    """An object or a module, with some of its attributes adapted."""

    def __init__(self, owner: Any, adapted: dict[str, Any]) -> None:
        vars(self).update(adapted, _Proxy__owner=owner)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For `isinstance` and `super`.
        return type(self.__owner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__owner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__owner, name, value)
        vars(self).pop(name, None)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return vars(self).get("__call__", self.__owner)(*args, **options)

    def __getitem__(self, key: Any) -> Any:
        return self.__owner[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__owner[key] = value

    def __iter__(self) -> Any:
        return iter(self.__owner)

    def __contains__(self, item: Any) -> bool:
        return item in self.__owner

    def __enter__(self) -> Any:
        return self.__owner.__enter__()

    def __exit__(self, *error: Any) -> Any:
        return self.__owner.__exit__(*error)

    def __reduce_ex__(self, protocol: Any) -> Any:  # For `copy` and `pickle`.
        return self.__owner.__reduce_ex__(protocol)

    def __len__(self) -> int:
        return len(self.__owner)

    def __bool__(self) -> bool:
        return bool(self.__owner)


def owner_of(proxy: Proxy) -> Any:
    return vars(proxy)["_Proxy__owner"]


class Scope(dict[str, Any]):
    """Globals with some names adapted. A function made in the call finds the rest in `real`."""

    real: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.real[name]
