"""The record of a model's operations, and of the numbers and arrays that they use."""

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from osculate.arrays.space import Array
from osculate.tape import interpreter as op

if TYPE_CHECKING:
    from osculate.tape.traced import Traced

LONGEST = 4000  # Operations. A longer model is called as a black box.
MOST_STACKED = 32  # Separate expressions in one array. Each is computed at every point.
MASKS_AND_UNITS = ("filled", "unit", "units")  # What marks an array that is more than its numbers.


class Untraceable(TypeError):
    """The model did something that a tape cannot hold."""


def live_rows(code: Sequence[int], output: int) -> list[int]:
    """Return, in order, the rows of flat `code` that row `output` is computed from."""
    live = {output}
    for k in range(output, -1, -1):
        if k in live and (operation := code[4 * k]) > op.OWN_DATA:
            live.update(code[4 * k + 1 : 4 * k + (3 if operation == op.CALL else 4)])
    return sorted(live)


@cache
def _opening(size: int) -> tuple[int, ...]:
    """Return the rows that every tape starts with: the parameters, and a zero."""
    return (*(n for j in range(size) for n in (op.PARAMETER, j, 0, 0)), op.CONSTANT, 0, 0, 0)


class Recorder:
    """Rows are numbers here. `stand_in` wraps one in the class that a model computes with."""

    own_shape: tuple[int, ...] = ()  # Of the predictors that differ from fit to fit.
    spoiled = False  # Set by a refusal, which the model might catch and carry on from.
    overwritten: Callable[[], Any] | None = None  # An array that stayed stale after an `out=`.

    def __init__(self, size: int, stand_in: type["Traced"]) -> None:
        self.stand_in = stand_in
        self.code = list(_opening(size))
        self.constants = [0.0]
        self.arrays: list[Array] = []
        self.known = {0.0: size}
        self.contents: list[tuple[tuple[Any, ...], int]] = []  # Of the model's arrays, with rows.
        self.shapes: list[tuple[int, ...]] = []  # Of the rows so far, worked out on demand.
        self.truths: set[int] = set()  # Rows that NumPy would hold as booleans.
        self.viewed: set[int] = set()  # Rows whose memory NumPy would share between arrays.
        self.parameters = list(map(self.at, range(size)))

    def refuse(self) -> NoReturn:
        self.spoiled = True
        raise Untraceable

    def emit(self, operation: int, a: int, b: int, c: int) -> "Traced":
        node = _new(self.stand_in)
        node.tape, node.row = self, len(self.code) >> 2
        if node.row > LONGEST or (self.overwritten and self.overwritten() is not None):
            self.refuse()
        self.code += (operation, a, b, c)
        return node

    def node(self, operand: Any) -> "Traced":
        """Return a new stand-in for `operand`."""
        return self.at(self.row(operand))

    def at(self, row: int) -> "Traced":
        node = _new(self.stand_in)
        node.tape, node.row = self, row
        return node

    def apply(self, operation: int, a: Any, b: Any) -> "Traced":
        a, b = self.row(a), self.row(b)
        node = self.emit(operation, a, b, a)
        if operation >= op.LESS:
            self.truths.add(node.row)
        elif self.truths and a in self.truths and b in self.truths:
            if operation == op.ADD:  # True + True is True.
                return self.apply(op.LESS, 0.0, node)
            if operation == op.MULTIPLY:
                self.truths.add(node.row)
        return node

    def select(self, condition: Any, yes: Any, no: Any) -> "Traced":
        a, b = self.row(yes), self.row(no)
        node = self.emit(op.SELECT, a, b, self.row(condition))
        if a in self.truths and b in self.truths:
            self.truths.add(node.row)
        return node

    def row(self, operand: Any) -> int:
        """Return the row that holds `operand`, adding one for a number or an array."""
        kind = type(operand)
        if kind is self.stand_in:
            return operand.row if operand.tape is self else self.refuse()
        if kind is not float and kind is not int:
            if kind is not np.ndarray and any(hasattr(kind, name) for name in MASKS_AND_UNITS):
                self.refuse()
            array = np.asarray(operand)
            if array.dtype.kind not in "fiubO":
                self.refuse()
            if array.dtype.kind == "O":
                return self._gathered(array)
            if array.ndim:
                return self._snapshot(array)
        number = float(operand)
        if number not in self.known:
            self.known[number] = self.emit(op.CONSTANT, len(self.constants), 0, 0).row
            self.constants.append(number)
        return self.known[number]

    def _snapshot(self, array: Array) -> int:
        """Keep the array as it is now: the model may go on to change it."""
        content = array.shape, array.dtype, array.tobytes()
        for earlier, row in self.contents:
            if earlier == content:
                return row
        row = self.leaf(np.ndarray(*content))
        self.contents.append((content, row))
        return row

    def leaf(self, array: Array) -> int:
        """Add a row for an array that nothing will change."""
        row = self.emit(op.DATA, len(self.arrays), 0, 0).row
        self.arrays.append(array)
        if array.dtype.kind == "b":
            self.truths.add(row)
        return row

    def _gathered(self, entries: Array) -> int:
        """Return a row for an array of objects, each a number or a stand-in for one."""
        if not all(
            isinstance(one, self.stand_in | float | int | np.number) for one in entries.flat
        ):
            self.refuse()
        rows = np.array([self.row(entry) for entry in entries.flat]).reshape(entries.shape)
        if not rows.ndim:
            return int(rows)
        distinct = np.unique(rows).tolist()
        if not 0 < len(distinct) <= MOST_STACKED or any(map(self.shape, distinct)):
            self.refuse()
        output = self.known[0.0]
        for row in distinct:
            output = self.emit(op.SELECT, row, output, self.leaf(rows == row)).row
        return output

    def shape(self, row: int) -> tuple[int, ...]:
        """Return the shape that NumPy would have given a row."""
        shapes = self.shapes
        for k in range(len(shapes), row + 1):
            operation, a, b, c = self.code[4 * k : 4 * k + 4]
            if operation > op.OWN_DATA:
                seen = {shapes[a], shapes[b], shapes[a if operation == op.CALL else c]} - {()}
                shapes.append(seen.pop() if len(seen) == 1 else np.broadcast_shapes(*seen))
            elif operation == op.DATA:
                shapes.append(self.arrays[a].shape)
            else:
                shapes.append(self.own_shape if operation == op.OWN_DATA else ())
        return shapes[row]

    def overwrite(self, array: Array) -> None:
        """Allow `array += term` only if the array is gone by the next operation, unread."""
        if array.base is not None:
            self.refuse()
        self.overwritten = weakref.ref(array)


_new = object.__new__
