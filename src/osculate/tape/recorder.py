"""Stand-ins for parameters that write down each operation in place of doing it."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from osculate.linalg.space import Array
from osculate.tape import interpreter as op

LONGEST = 4000  # Operations. A longer model is called as a black box.

# How NumPy's functions are recorded, by name. `functions` fills both.
UFUNCS: dict[str, Callable[..., Any]] = {}
FUNCTIONS: dict[str, Callable[..., Any]] = {}


class Untraceable(TypeError):
    """The model did something that a tape cannot hold."""


class Recorder:
    """The operations so far, and the numbers and arrays that they use."""

    def __init__(self, size: int) -> None:
        self.code: list[int] = []
        self.constants = [0.0]
        self.arrays: list[Array] = []
        self.known: dict[float, int] = {}
        self.array_rows: dict[int, int] = {}
        self.reshaped = False
        self.parameters = [self.emit(op.PARAMETER, j, 0, 0) for j in range(size)]
        self.known[0.0] = self.emit(op.CONSTANT, 0, 0, 0).row

    def emit(self, operation: int, a: int, b: int, c: int) -> "Traced":
        node = _new(Traced)
        node.tape, node.row = self, len(self.code) >> 2
        if node.row > LONGEST:
            raise Untraceable
        self.code += (operation, a, b, c)
        return node

    def row(self, operand: Any) -> int:
        """Return the row that holds `operand`, adding one for a number or an array."""
        kind = type(operand)
        if kind is Traced and operand.tape is self:
            return operand.row
        if kind is not float and kind is not int:
            array = np.asarray(operand)
            if array.dtype.kind not in "fiub" or hasattr(operand, "filled"):  # A masked array.
                raise Untraceable
            if array.ndim:
                return self._array_row(array)
        number = float(operand)
        if number not in self.known:
            self.known[number] = self.emit(op.CONSTANT, len(self.constants), 0, 0).row
            self.constants.append(number)
        return self.known[number]

    def _array_row(self, array: Array) -> int:
        if id(array) not in self.array_rows:
            self.array_rows[id(array)] = self.emit(op.DATA, len(self.arrays), 0, 0).row
            self.arrays.append(array)
        return self.array_rows[id(array)]

    def apply(self, operation: int, a: Any, b: Any) -> "Traced":
        a, b = self.row(a), self.row(b)
        return self.emit(operation, a, b, a)


def _binary(operation: int) -> tuple[Any, Any]:
    def direct(self: "Traced", other: Any) -> "Traced":
        return self.tape.emit(operation, self.row, self.tape.row(other), self.row)

    def reflected(self: "Traced", other: Any) -> "Traced":
        return self.tape.emit(operation, self.tape.row(other), self.row, self.row)

    return direct, reflected


def _ufunc(name: str) -> tuple[Any, Any]:
    return (
        lambda self, *others: UFUNCS[name](self.tape, self, *others),
        lambda self, other: UFUNCS[name](self.tape, other, self),
    )


class Traced:
    """A value that depends on the parameters. It has no number, so nothing can branch on it."""

    __slots__ = ("row", "tape")
    tape: Recorder
    row: int
    dtype = np.dtype(float)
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
    __and__, __rand__ = _ufunc("logical_and")
    __or__, __ror__ = _ufunc("logical_or")
    __abs__, __invert__ = _ufunc("absolute")[0], _ufunc("logical_not")[0]

    def __neg__(self) -> "Traced":
        return self.tape.apply(op.MULTIPLY, self, -1.0)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        # With `out`, as in `total += term`, Python rebinds the name to what is returned.
        if method != "__call__" or len(options) > ("out" in options):
            raise Untraceable
        return UFUNCS[ufunc.__name__](self.tape, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return FUNCTIONS[function.__name__](self.tape, *args, **options)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return FUNCTIONS["clip"](self.tape, self, min, max)

    def copy(self) -> "Traced":
        return self

    def reshape(self, *shape: Any) -> "Traced":
        self.tape.reshaped = True  # Points keep their order; `trace` checks that this is so.
        return self

    def ravel(self) -> "Traced":
        return self.reshape()

    flatten, __pos__ = ravel, copy

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise Untraceable

    __bool__ = __float__ = __index__ = __complex__ = _refuse


_new = object.__new__
