"""The record of a function's operations, and of the numbers and arrays that they use."""

import struct
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any

import numpy as np

from osculate.arrays.space import FLOAT, Array
from osculate.tape.obstacles import Untraceable, describe
from osculate.tape.recording.values import HostFunction, Values
from osculate.tape.sweeps import operations as op
from osculate.tape.sweeps.operations import OPENING_CONSTANTS, ZERO

MOST_ROWS = 500_000  # Recording them takes a second, and their derivatives a gigabyte.
ROWS_PER_VARIABLE = 50_000  # With more, differences end before the programs would be built.
MOST_NUMBERS = 250_000_000  # Of data, or of arrays that a sweep must keep: 2 GB.
TOO_LONG = "The function takes too many operations to record. Use whole arrays in place of loops."
TOO_LARGE = f"The tape would hold over {MOST_NUMBERS:,} numbers."
FEWEST_PARTS = 16  # An axis this short may be recorded entry by entry: a 4 × 4 matrix, or less.
SHORT_EXPRESSION = 6  # Operations deep, as a mask's condition usually is.
SAMPLED = 4  # Arrays are compared in full only if about so many of their entries agree.

_pack = struct.Struct("d").pack
_OPENING_DATA = b"".join(map(_pack, OPENING_CONSTANTS))
_OPENING_NUMBERS = {number: row for row, number in enumerate(OPENING_CONSTANTS)}

CURRENT: ContextVar["Recorder | None"] = ContextVar("recorder", default=None)


@cache
def _opening(size: int, scalars: bool) -> tuple[int, ...]:
    rows = [(op.DATA, row, 1, 0) for row in range(len(OPENING_CONSTANTS))]
    spans = [(j, 1) for j in range(size)] if scalars else [(0, size)]
    rows += [(op.INPUT, *span, op.VARIABLE) for span in spans]
    return tuple(number for row in rows for number in row)


class Recorder:
    """Its code is a flat list, four numbers to a row. A row's number stands for its result."""

    is_open = True
    obstacle: str | None = None
    guard = ZERO  # The row that counts the answers which are no longer those that were given.
    guards = 0  # Those answers.
    is_pointwise = True  # Whether each point of each array depends only on the same of others.
    has_kinks = needs_python = needs_blas = False
    assigns = watches = False  # What the code may do to plain arrays; see `usage.Usage`.

    def __init__(self, inputs: Array, size: int, scalars: bool, order: int) -> None:
        """`inputs` are the `size` variables and then any conditions. `order` is of derivatives."""
        self.inputs, self.order = inputs, order
        self.limit = min(MOST_ROWS, ROWS_PER_VARIABLE * size)  # Below zero, once it is closed.
        self.most_parts = max(size, FEWEST_PARTS) if scalars else FEWEST_PARTS
        self.code, self.data = list(_opening(size, scalars)), bytearray(_OPENING_DATA)
        self.numbers = _OPENING_NUMBERS.copy()
        self.arrays: dict[bytes, list[int]] = {}  # Rows of data, by a sample of their entries.
        self.sizes: dict[int, int] = {}  # Of the arrays that have cells.
        self.cached: list[Any] = []  # Stand-ins whose rows an assignment to cells may outdate.
        # Weak references to plain arrays that were added to in place, and what took their names.
        self.overwritten: list[tuple[Any, Any]] = []
        self.for_display: dict[int, str] = {}  # Rows that the output may not use, and why not.
        self.calls: list[str] = []  # Names in scipy.special.
        self.hosts: list[HostFunction] = []
        self.values = Values(self.code, self.data, inputs, self.calls, self.hosts)

    @cached_property
    def converted(self) -> dict[int, Array]:
        """Once it is closed: arrays of cells that now hold numbers, by their identity."""
        return {}

    def close(self) -> None:
        self.is_open, self.limit = False, -1
        self.cached.clear()
        for reference, stand_in in self.overwritten:
            if (array := reference()) is not None:  # It may have views, which must stay its own.
                array[...], stand_in.kept = stand_in.value(), array
        self.overwritten.clear()

    def give_up(self, what: str, cause: str = "") -> None:
        """From here on, the call goes on with plain numbers."""
        self.obstacle = self.obstacle or describe(what, cause)
        self.close()

    def emit(self, operation: int, a: int, b: int = ZERO, c: int = ZERO) -> int:
        row = len(self.code) >> 2
        if row > self.limit:
            raise Untraceable(TOO_LONG)
        self.code += operation, a, b, c
        return row

    def emit_array(
        self,
        operation: int,
        size: int,
        a: int = ZERO,
        b: int = ZERO,
        c: int = ZERO,
        *,
        details: tuple[int, ...] = (0, 0, 0),
    ) -> int:
        if not size and operation != op.CALL:  # Then NumPy makes the empty array.
            raise Untraceable
        row = self.emit(operation, a, b, c)
        self.code += size, *details
        if operation > op.FILL:
            self.is_pointwise = False
            self.needs_blas |= operation == op.MATMUL
        return row

    def constant(self, number: float) -> int:
        row = self.numbers.get(number)
        if row is None:
            row = self.numbers[number] = len(self.code) >> 2
            self.code += op.DATA, len(self.data) >> 3, 1, 0
            self.data += _pack(number)
        return row

    def array(self, array: Array) -> int:
        """Keep a copy of an array as it is now, since the function may go on to change it."""
        if array.dtype is not FLOAT or array.ndim != 1 or not array.flags.c_contiguous:
            if array.dtype.kind not in "fiub":
                raise Untraceable
            array = np.ascontiguousarray(array, FLOAT).reshape(-1)
        size, data, content = len(array), self.data, array.data
        if not size:
            raise Untraceable
        alike = self.arrays.setdefault(array[:: size // SAMPLED + 1].tobytes(), [])
        for row in alike[-SAMPLED:]:
            offset, length = self.code[4 * row + 1 : 4 * row + 3]
            if length == size and data.startswith(content, 8 * offset):
                return row
        if (len(data) >> 3) + size > MOST_NUMBERS:
            raise Untraceable(TOO_LARGE)
        alike.append(row := self.emit(op.DATA, len(data) >> 3, size))
        data += content
        return row

    def operands(self, row: int) -> list[int]:
        return self.code[4 * row + 1 : 4 * row + 4] if self.code[4 * row] > op.DATA else []

    def varies(self, rows: set[int]) -> bool:
        """Say whether any of these rows depends on an input."""
        return any(self.code[4 * row] == op.INPUT for row in self.sources(rows))

    def sources(self, rows: set[int]) -> Iterator[int]:
        """Yield these rows, and all that they are computed from."""
        pending, seen = list(rows), set(rows)
        while pending:
            yield (row := pending.pop())
            pending += (new := set(self.operands(row)) - seen)
            seen |= new

    def is_same(self, first: int, second: int, depth: int = SHORT_EXPRESSION) -> bool:
        """Say whether two rows are short, elementwise expressions that were written alike."""
        if first == second:
            return True
        operation = self.code[4 * first]
        if not (depth and op.DATA < operation < op.CALL and operation == self.code[4 * second]):
            return False
        pairs = zip(self.operands(first), self.operands(second), strict=True)
        return all(self.is_same(*pair, depth - 1) for pair in pairs)

    def require(self, row: int, values: Array) -> None:
        """Let the tape hold only where this row has these values."""
        expected = self.constant(float(values[0])) if len(values) == 1 else self.array(values)
        changes = self.emit(op.EQUAL, self.emit(op.EQUAL, row, expected))
        if len(values) > 1:
            changes = self.emit_array(op.SUM, 1, changes, self.emit_array(op.ZEROS, 1))
        self.guard = self.emit(op.ADD, self.guard, changes)
        self.guards += 1
