"""Stand-ins for parameters, which write down each operation in place of doing it."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np

from osculate.arrays.space import Array
from osculate.tape import interpreter as op
from osculate.tape import layout
from osculate.tape.functions import FUNCTIONS, UFUNCS
from osculate.tape.recorder import MOST_STACKED, Recorder


def _binary(operation: int) -> tuple[Any, Any]:
    """Arithmetic is most of any model, so it goes straight to `emit` where no booleans are met."""

    def direct(self: "Traced", other: Any) -> "Traced":
        tape = self.tape
        if operation >= op.LESS or self.row in tape.truths:
            return tape.apply(operation, self, other)
        return tape.emit(operation, self.row, tape.row(other), self.row)

    def reflected(self: "Traced", other: Any) -> "Traced":
        tape = self.tape
        if operation >= op.LESS or self.row in tape.truths:
            return tape.apply(operation, other, self)
        return tape.emit(operation, tape.row(other), self.row, self.row)

    return direct, reflected


def _ufunc(name: str) -> tuple[Any, Any]:
    return (
        lambda self, *others: UFUNCS[name](self.tape, self, *others),
        lambda self, other: UFUNCS[name](self.tape, other, self),
    )


def _function(name: str) -> Any:
    return lambda self, *args, **options: FUNCTIONS[name](self.tape, self, *args, **options)


def _in_place(operator: Callable[..., Any]) -> Any:
    def method(self: "Traced", other: Any) -> "Traced":
        result = operator(self, other)
        return self.become(result) if self.shape else result

    return method


class Traced:
    """A value that depends on the parameters. It has no number, so nothing can branch on it."""

    __slots__ = ("row", "tape")
    tape: Recorder
    row: int
    __array_priority__ = 10_000  # Above pandas, so that a column times a parameter comes here.
    __pandas_priority__ = 10_000

    __add__, __radd__ = _binary(op.ADD)
    __sub__, __rsub__ = _binary(op.SUBTRACT)
    __mul__, __rmul__ = _binary(op.MULTIPLY)
    __truediv__, __rtruediv__ = _binary(op.DIVIDE)
    __lt__, __gt__ = _binary(op.LESS)
    __le__, __ge__ = _binary(op.LESS_EQUAL)
    __eq__, __ne__ = _binary(op.EQUAL)[0], _ufunc("not_equal")[0]
    __pow__, __rpow__ = _ufunc("power")
    __mod__, __rmod__ = _ufunc("remainder")
    __matmul__, __rmatmul__ = _ufunc("matmul")
    __and__, __rand__ = _ufunc("logical_and")
    __or__, __ror__ = _ufunc("logical_or")
    __abs__, __invert__ = _ufunc("absolute")[0], _ufunc("logical_not")[0]
    __iadd__, __isub__, __imul__ = map(_in_place, (__add__, __sub__, __mul__))
    __itruediv__, __ipow__, __imod__ = map(_in_place, (__truediv__, __pow__, __mod__))
    __iand__, __ior__ = map(_in_place, (__and__, __or__))
    clip, sum, mean, prod, dot = map(_function, ("clip", "sum", "mean", "prod", "dot"))
    ravel, squeeze, transpose = map(_function, ("ravel", "squeeze", "transpose"))
    T = property(transpose)
    __getitem__, __setitem__ = layout.indexed, layout.assign

    def __neg__(self) -> "Traced":
        return self.tape.apply(op.MULTIPLY, self, -1.0)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        record = UFUNCS.get(ufunc.__name__)
        if record is None or method != "__call__" or len(options) > ("out" in options):
            self._refuse()
        result = record(self.tape, *inputs)
        if not options:
            return result
        (out,) = options["out"]
        result = layout.spread(result, out.shape)
        if type(out) is Traced:
            return out.become(result)
        self.tape.overwrite(out)  # After `total += term`, Python binds the name to the result.
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        try:
            return FUNCTIONS[function.__name__](self.tape, *args, **options)
        except Exception:
            self._refuse()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        """Stay one object, so that NumPy does not take an array apart point by point."""
        return np.fromiter([self], object).reshape(())

    def __getattr__(self, name: str) -> Any:
        if name not in UFUNCS:  # On an array of objects, np.exp calls the method `exp` of each.
            raise AttributeError(name)
        return partial(UFUNCS[name], self.tape, self)

    def become(self, value: "Traced") -> "Traced":
        """Change in place, so that every name for this array sees it."""
        if self.row in self.tape.viewed:
            self._refuse()
        self.row = value.row
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tape.shape(self.row)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(bool if self.row in self.tape.truths else float)

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def __iter__(self) -> Iterator["Traced"]:
        if len(self) > MOST_STACKED:
            self._refuse()
        return (self[k] for k in range(len(self)))

    def copy(self) -> "Traced":
        return self.tape.node(self)

    def astype(self, dtype: Any) -> "Traced":
        exact = np.dtype(dtype) == float or (self.dtype == bool and np.dtype(dtype).kind in "if")
        return 1.0 * self if exact else self._refuse()

    def reshape(self, *shape: Any) -> "Traced":
        return layout.view(self, lambda array: array.reshape(*shape))

    def flatten(self) -> "Traced":
        return layout.moved(self, np.ravel)

    __pos__ = to_numpy = copy

    def _refuse(self) -> NoReturn:
        self.tape.refuse()

    __bool__ = __float__ = __int__ = __complex__ = _refuse


class ParameterVector(np.ndarray):
    """The x of a residual function: an array of objects, each a stand-in for one number."""

    @classmethod
    def of(cls, recorder: Recorder) -> "ParameterVector":
        return np.fromiter(recorder.parameters, object).view(cls)

    def _tape(self) -> Recorder:
        return next(entry.tape for entry in self.flat if type(entry) is Traced)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        tape = self._tape()
        if ufunc is np.matmul and not options:
            return UFUNCS["matmul"](tape, *inputs)
        if method == "__call__" and not options:
            size = math.prod(np.broadcast_shapes(*map(np.shape, inputs)))
            whole = any(type(item) is Traced and item.shape for item in inputs)
            if whole or size > max(MOST_STACKED, len(tape.parameters)):
                return ufunc(*map(tape.node, inputs))
            ufunc = np.frompyfunc(lambda *one, each=ufunc: each(*one), ufunc.nin, 1)
        if "out" in options:
            options["out"] = tuple(map(np.asarray, options["out"]))
        result = getattr(ufunc, method)(*map(np.asarray, inputs), **options)
        return result.view(type(self)) if isinstance(result, np.ndarray) else result

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function.__name__ in FUNCTIONS and function.__name__ not in layout.OF_ONE_ARRAY:
            return FUNCTIONS[function.__name__](self._tape(), *args, **options)
        return super().__array_function__(function, types, args, options)
