"""The stand-in for real numbers and arrays."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from osculate.arrays.space import FLOAT, Array
from osculate.tape.obstacles import Untraceable
from osculate.tape.recording import cells as cell_arrays
from osculate.tape.recording.cells import ROW_SHIFT
from osculate.tape.recording.recorder import Recorder
from osculate.tape.recording.standin import REAL_STAND_INS, RULES, StandIn, follow, operand
from osculate.tape.sweeps import operations as op

NO_ROW = -1
NUMBERS = frozenset((float, int, np.float64, np.int64))  # Constants that need no conversion.
OPERATORS: dict[int, Callable[[Any, Any], Any]] = {
    op.ADD: operator.add,
    op.SUBTRACT: operator.sub,
    op.MULTIPLY: operator.mul,
    op.DIVIDE: operator.truediv,
    op.LESS: operator.lt,
    op.LESS_EQUAL: operator.le,
}
_new = object.__new__


def _arithmetic(operation: int, ufunc: np.ufunc, is_reflected: bool = False) -> Any:
    """Arithmetic on operands of one shape is most of any function, so it takes a short way."""
    plain = OPERATORS[operation]

    def method(self: "Traced", other: Any) -> Any:
        tape, kind, shape, row = self.tape, type(other), self.shape, NO_ROW
        code = tape.code
        if self.row < 0 or len(code) >> 2 > tape.limit:
            if kind in NUMBERS and not tape.is_open:  # The rest of a long loop comes this way.
                return plain(other, self.value()) if is_reflected else plain(self.value(), other)
        elif kind is Traced:
            if other.tape is tape and (not shape or not other.shape or other.shape == shape):
                row, shape = other.row, shape or other.shape
        elif kind in NUMBERS:
            row = tape.constant(other)
        elif kind is np.ndarray and other.dtype is FLOAT:
            is_aligned = other.shape == shape or (not shape and other.ndim == 1 and len(other))
            row, shape = tape.array(other) if is_aligned else NO_ROW, other.shape
        if row < 0:
            return follow(ufunc, (other, self) if is_reflected else (self, other))
        result = _new(Traced)
        result.tape, result.row, result.shape = tape, len(code) >> 2, shape
        code += (operation, row, self.row, 0) if is_reflected else (operation, self.row, row, 0)
        return result

    return method


def _comparison(operation: int, ufunc: np.ufunc, is_reflected: bool) -> Any:
    arithmetic = _arithmetic(operation, ufunc, is_reflected)

    def method(self: "Traced", other: Any) -> Any:
        result = arithmetic(self, other)
        if type(result) is Traced:
            result.__class__, self.tape.has_kinks = Mask, True
        return result

    return method


def _in_place(method: Callable[..., Any]) -> Any:
    return lambda self, other: (
        self.updated(method(self, other)) if self.shape else method(self, other)
    )


def _unary(operation: int, ufunc: np.ufunc) -> Callable[["Traced"], Any]:
    def record(self: "Traced") -> Any:
        tape = self.tape
        if self.row < 0 or len(tape.code) >> 2 > tape.limit:
            return follow(ufunc, (self,))
        return traced(tape, tape.emit(operation, self.row), self.shape)

    return record


class Traced(StandIn):
    """It is one row of the tape, or a row for each part along its short axes, or an array of cells.

    Once it has cells, they are the truth, since a view may change them.
    """

    row: int
    parts: Array | None = None
    held: Array | None = None  # Its cells.
    kept: Any = None  # Its value, once the tape is closed.
    dtype = FLOAT

    __add__, __radd__ = _arithmetic(op.ADD, np.add), _arithmetic(op.ADD, np.add, True)
    __sub__ = _arithmetic(op.SUBTRACT, np.subtract)
    __rsub__ = _arithmetic(op.SUBTRACT, np.subtract, True)
    __mul__ = _arithmetic(op.MULTIPLY, np.multiply)
    __rmul__ = _arithmetic(op.MULTIPLY, np.multiply, True)
    __truediv__ = _arithmetic(op.DIVIDE, np.divide)
    __rtruediv__ = _arithmetic(op.DIVIDE, np.divide, True)
    __iadd__, __isub__ = _in_place(__add__), _in_place(__sub__)
    __imul__, __itruediv__ = _in_place(__mul__), _in_place(__truediv__)

    __lt__, __gt__ = (_comparison(op.LESS, np.less, turned) for turned in (False, True))
    __le__, __ge__ = (_comparison(op.LESS_EQUAL, np.less_equal, turned) for turned in (False, True))

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) in NUMBERS and exponent == 2:
            return self * self
        return follow(np.power, (self, exponent), rule=RULES["power"])

    def copy(self, order: str = "C") -> Any:
        if not self.tape.is_open:
            return self.value().copy(order)
        if self.row < 0 and self.parts is None:
            return from_cells(self.tape, self.cells().copy(), type(self))
        result = traced(self.tape, self.row, self.shape, type(self))
        result.parts = self.parts
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if options or method != "__call__" or (quick := QUICK.get(ufunc)) is None:
            return super().__array_ufunc__(ufunc, method, *inputs, **options)
        return quick[0](*inputs) if inputs[0] is self else quick[1](self, inputs[0])

    @property
    def real(self) -> "Traced":
        return self

    @property
    def imag(self) -> Array:
        return np.zeros(self.shape)

    def cells(self) -> Array:
        if self.held is not None:
            return self.held
        rows = self.row if self.parts is None else self.parts
        cells = cell_arrays.cells_of_rows(self.tape, rows, self.shape)
        if self.shape:
            self.held = cells
            self.tape.cached.append(self)
        return cells

    def whole(self) -> int:
        """Return one row that holds all its entries."""
        if self.row < 0:
            self.row = cell_arrays.row_of_cells(self.tape, self.cells())
            self.tape.cached.append(self)
        return self.row

    def value(self) -> Any:
        if self.kept is not None:
            return self.kept
        if self.held is None and self.row >= 0:
            value = self.tape.values[self.row].reshape(self.shape).astype(self.dtype)[()]
        elif self.tape.is_open or self.dtype != FLOAT:
            value = cell_arrays.values_of_cells(self.tape, self.cells()).astype(self.dtype)
        else:
            value = _converted(self.tape, self.cells())
        if not self.tape.is_open:
            self.kept = value
        return value

    def numbers(self, what: str, cause: str = "") -> Any:
        if self.tape.is_open and self.varies():
            self.tape.give_up(what, cause)
        return self.value()

    def varies(self) -> bool:
        rows = [self.row] if self.row >= 0 else np.unique(self.cells() >> ROW_SHIFT).tolist()
        return self.tape.varies(set(rows))

    def fixed(self) -> Any:
        """Return the value, and let the tape hold only while it stays so."""
        value = self.value()
        if self.tape.is_open:
            try:
                self.tape.require(self.whole(), np.ravel(value).astype(float))
            except Untraceable as error:
                self.tape.give_up("", str(error))
        return value

    def __getitem__(self, index: Any) -> Any:
        parts = self.parts if type(index) is int and self.tape.is_open else None
        if parts is not None and parts.shape == self.shape == (len(parts),):
            return traced(self.tape, parts.item(index), (), type(self))
        kinds = map(type, index) if type(index) is tuple else (type(index),)
        if SIMPLE_INDEXES.issuperset(kinds) and len(self.tape.code) >> 2 <= self.tape.limit:
            return from_cells(self.tape, self.cells()[index], type(self))
        return follow(operator.getitem, (self, as_tuple(index)), rule=RULES["indexing"])

    def __setitem__(self, index: Any, value: Any) -> None:
        is_number = type(value) is Traced and value.tape is self.tape and not value.shape
        if is_number and type(index) is int and self.tape.is_open:
            self.write(index, value.row << ROW_SHIFT)
        elif type(index) is int and type(value) in NUMBERS and not self.tape.is_open:
            self.value()[index] = value
        else:
            follow(operator.setitem, (self, as_tuple(index), value), rule=RULES["assignment"])

    def write(self, index: Any, cells: Any) -> None:
        self.cells()[index] = cells
        for one in self.tape.cached:
            one.row, one.parts = NO_ROW, None
        self.tape.cached.clear()

    def updated(self, result: Any) -> Any:
        is_alike = type(result) is type(self) and result.shape == self.shape
        if not (is_alike and self.shape and result.held is None):
            return super().updated(result)
        if self.held is not None:
            self.write(..., result.cells())
            self.tape.cached.append(self)
        self.row, self.parts = result.row, result.parts
        return self


class Mask(Traced):
    """Booleans. Where they steer the function, they become guards, and not obstacles."""

    dtype = np.dtype(bool)

    def numbers(self, what: str, cause: str = "") -> Any:
        return self.fixed()

    def __bool__(self) -> bool:
        return bool(self.fixed())


def traced(tape: Recorder, row: int, shape: tuple[int, ...], kind: type[Traced] = Traced) -> Traced:
    result = _new(kind)
    result.tape, result.row, result.shape = tape, row, shape
    return result


def from_cells(tape: Recorder, cells: Any, kind: type[Traced] = Traced) -> Any:
    if not cells.ndim:
        return traced(tape, cell_arrays.row_of_run(tape, int(cells)), (), kind)
    if not cells.size:
        return np.empty(cells.shape, kind.dtype)
    result = traced(tape, NO_ROW, cells.shape, kind)
    result.held = cells
    return result


def as_traced(tape: Recorder, item: Any) -> Traced:
    """Return a real stand-in, even for a constant."""
    item = operand(tape, item)
    if isinstance(item, StandIn):
        if not isinstance(item, Traced):
            raise Untraceable
        return item
    array = np.asarray(item)
    row = tape.array(array) if array.ndim else tape.constant(float(array))
    return traced(tape, row, array.shape, Mask if array.dtype == bool else Traced)


def cells_for(tape: Recorder, item: Any) -> Array:
    """Return the cells of a stand-in, or of a constant."""
    item = operand(tape, item)
    if not isinstance(item, StandIn) and not np.count_nonzero(item):
        return np.zeros(np.shape(item), np.int64)
    return as_traced(tape, item).cells()


def _converted(tape: Recorder, cells: Array) -> Array:
    """Turn cells into numbers where they lie, so that arrays which shared memory still do."""
    base: Any = cells
    while base.base is not None:
        base = base.base
    if id(base) not in tape.converted:
        tape.converted[id(base)] = base
        base.view(FLOAT)[...] = cell_arrays.values_of_cells(tape, base)
    return cells.view(FLOAT)


def as_tuple(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


REAL_STAND_INS.update((Traced, Mask))
SIMPLE_INDEXES = frozenset((int, np.int64, slice, np.ndarray, type(None), type(...)))
UNARY = {np.sqrt: op.SQRT, np.exp: op.EXP, np.log: op.LOG, np.sin: op.SIN, np.cos: op.COS}
QUICK: dict[np.ufunc, tuple[Any, ...]] = {
    np.add: (Traced.__add__, Traced.__radd__),
    np.subtract: (Traced.__sub__, Traced.__rsub__),
    np.multiply: (Traced.__mul__, Traced.__rmul__),
    np.less: (Traced.__lt__, Traced.__gt__),
    np.greater: (Traced.__gt__, Traced.__lt__),
    np.less_equal: (Traced.__le__, Traced.__ge__),
    np.greater_equal: (Traced.__ge__, Traced.__le__),
    np.divide: (Traced.__truediv__, Traced.__rtruediv__),
    **{ufunc: (_unary(operation, ufunc),) for ufunc, operation in UNARY.items()},
}
