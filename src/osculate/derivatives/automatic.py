"""Gradients of plain NumPy functions, by autograd.

autograd expects code written against `autograd.numpy`. A stand-in array sends NumPy's own calls
there, and refuses whatever would drop the derivative or turn into slow arrays of objects.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NoReturn

import autograd.numpy as anp
import autograd.scipy.special
import numpy as np
from autograd.core import make_vjp
from autograd.tracer import getval, isbox
from numpy.lib.mixins import NDArrayOperatorsMixin

from osculate.arrays.space import Array


def _unwrap(item: Any) -> Any:
    if isinstance(item, StandIn):
        return item.box
    return type(item)(map(_unwrap, item)) if type(item) in (list, tuple) else item


def _wrap(item: Any) -> Any:
    if isbox(item) and isinstance(getval(item), np.ndarray | np.generic | float):
        return StandIn(item)
    if isbox(item) or type(item) in (list, tuple):
        return tuple(_wrap(part) for part in item)
    return item


def _call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return _wrap(function(*_unwrap(args), **{key: _unwrap(item) for key, item in kwargs.items()}))


class StandIn(NDArrayOperatorsMixin):
    """Looks like an array to NumPy code, and holds one of autograd's boxes."""

    def __init__(self, box: Any) -> None:
        self.box = box

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs:
            self._refuse()
        name = ufunc.__name__
        return _call(getattr(anp, name, None) or getattr(autograd.scipy.special, name), args, {})

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if "out" in kwargs:
            self._refuse()
        path = [*function.__module__.split(".")[1:], function.__name__]
        return _call(reduce(getattr, path, anp), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "box":
            raise AttributeError(name)
        member = getattr(self.box, name)
        return (lambda *a, **k: _call(member, a, k)) if callable(member) else _wrap(member)

    def __getitem__(self, index: Any) -> Any:
        return _wrap(self.box[index])

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def __len__(self) -> int:
        return len(self.box)

    def __bool__(self) -> bool:
        return bool(getval(self.box))

    def copy(self) -> "StandIn":
        return self

    def dot(self, other: Any) -> Any:
        return np.dot(self, other)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("autograd cannot follow this operation")

    __array__ = __float__ = __setitem__ = _refuse

    # `total += term` makes a new value. The check against the function catches any aliasing.
    __iadd__, __isub__ = NDArrayOperatorsMixin.__add__, NDArrayOperatorsMixin.__sub__
    __imul__, __itruediv__ = NDArrayOperatorsMixin.__mul__, NDArrayOperatorsMixin.__truediv__


def value_and_gradient(function: Callable[[Any], Any], x: Array) -> tuple[float, Array] | None:
    """Return both, or None if autograd cannot follow the function."""
    try:
        pull_back, value = make_vjp(lambda box: _unwrap(function(StandIn(box))), x.copy())
        gradient = np.array(pull_back(np.ones_like(value)), float).reshape(x.shape)
        return float(np.reshape(value, ())), gradient
    except Exception:  # A fault of the function's own shows again when it is called plainly.
        return None
