"""Record one elementwise operation, with NumPy's broadcasting.

An array with short axes beside a long one, such as N points in space or N values of a few peaks,
is recorded as one row for each place along the short axes. Slices and sums along them then cost
nothing, and the whole computation stays one loop over the long axis.
"""

import math
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.tape.cells import row_of_cells, row_of_run
from osculate.tape.obstacles import Untraceable
from osculate.tape.recorder import Recorder
from osculate.tape.standin import StandIn, open_tape
from osculate.tape.sweeps import operations as op
from osculate.tape.traced import NO_ROW, Mask, Traced, traced

Shape = tuple[int, ...]
LONG = 16  # Points that repay a row of their own. Whole arrays need so many for each part.


def apply(
    operation: int, *operands: Any, kind: type[Traced] = Traced, function: int | None = None
) -> Any:
    """At least one operand is a stand-in. `function` is the number for a CALL."""
    tape = tape_of(*operands)
    shapes = {getattr(one, "shape", ()) for one in operands} - {()}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes) if shapes else ()
    if 0 in shape:
        return np.empty(shape, kind.dtype)

    def emit(*rows: int) -> int:
        if function is None:
            return tape.emit(operation, *rows)
        return tape.emit_array(op.CALL, 0, *rows, details=(function, len(rows), 0))

    counts = part_counts(tape, shape, operands) if shape else None
    if counts is None:
        return traced(tape, emit(*[row_for(tape, one, shape) for one in operands]), shape, kind)
    parts = np.broadcast_arrays(*(parts_for(tape, one, shape, counts) for one in operands))
    rows = list(map(emit, *(one.ravel().tolist() for one in parts)))
    return from_parts(tape, np.reshape(rows, counts), shape, kind)


def tape_of(*items: Any) -> Recorder:
    tape = open_tape(items)
    if tape is None:
        raise Untraceable
    return tape


def from_parts(tape: Recorder, parts: Array, shape: Shape, kind: type[Traced] = Traced) -> Traced:
    if parts.size == 1:
        return traced(tape, int(parts.flat[0]), shape, kind)
    result = traced(tape, NO_ROW, shape, kind)
    result.parts = parts
    return result


def is_in_parts(item: Any) -> bool:
    """Say whether it is in parts already, or is a few numbers that may lie in as many rows."""
    if not isinstance(item, Traced) or item.row >= 0:
        return False
    return item.parts is not None or item.size <= item.tape.most_parts


def part_counts(tape: Recorder, shape: Shape, operands: Any) -> Shape | None:
    """Return the number of parts along each axis, which is its length or 1; or None for one row."""
    size, is_parted = math.prod(shape), any(map(is_in_parts, operands))
    if is_parted and size <= tape.most_parts:
        return shape
    if len(shape) < 2:
        return None
    counts, count = [1] * len(shape), 1
    for axis in sorted(range(len(shape)), key=shape.__getitem__)[:-1]:
        if count * shape[axis] <= tape.most_parts:
            counts[axis], count = shape[axis], count * shape[axis]
    pays = size // count >= (LONG if is_parted else LONG * count)
    return tuple(counts) if count > 1 and pays else None


def row_for(tape: Recorder, item: Any, shape: Shape) -> int:
    """Return a row that holds one number, or else the item broadcast to this shape."""
    if isinstance(item, Traced):
        if item.shape == shape or item.size in (1, math.prod(shape)):
            return item.whole()
        return row_of_cells(tape, np.broadcast_to(item.cells(), shape))
    if isinstance(item, StandIn):
        raise Untraceable
    if not isinstance(item, np.ndarray):
        return tape.constant(item)
    if item.size == 1:
        return tape.constant(item.item())
    return tape.array(item if item.shape == shape else np.broadcast_to(item, shape))


def parts_for(tape: Recorder, item: Any, shape: Shape, counts: Shape) -> Array:
    """Return rows that broadcast to `counts`. Each holds one number, or spans the long axes."""
    own = (1,) * (len(shape) - np.ndim(item)) + np.shape(item)
    own_counts = tuple(map(min, own, counts))
    long = tuple(whole // count for whole, count in zip(shape, counts, strict=True))
    if math.prod(own_counts) == 1:
        return np.full(own_counts, row_for(tape, item, long))
    if not isinstance(item, Traced):
        entries = np.reshape(item, own)
        return _by_part(lambda part: row_for(tape, part, long), entries, own_counts)
    is_whole = math.prod(own) == math.prod(own_counts) * math.prod(long)
    is_numbers = own == own_counts
    is_reusable = is_whole or is_numbers
    if is_reusable and item.parts is not None and item.parts.shape == own_counts[-item.ndim :]:
        return item.parts.reshape(own_counts)
    cells = item.cells().reshape(own)
    if is_numbers:
        parts = np.reshape([row_of_run(tape, cell) for cell in cells.ravel().tolist()], own)
    else:
        parts = _by_part(
            lambda part: row_of_cells(tape, np.broadcast_to(part, long)), cells, own_counts
        )
    if is_reusable:
        item.parts = parts.reshape(own_counts[-item.ndim :])
        tape.cached.append(item)
    return parts


def _by_part(row_of: Any, array: Array, counts: Shape) -> Array:
    parts = np.empty(counts, np.int64)
    for place in np.ndindex(counts):
        where = (
            slice(k, k + 1) if n > 1 else slice(None) for k, n in zip(place, counts, strict=True)
        )
        parts[place] = row_of(array[tuple(where)])
    return parts


def select(condition: Any, yes: Any, no: Any) -> Any:
    """Like `np.where`, for any mixture of real stand-ins and numbers."""
    if not isinstance(condition, StandIn):
        is_full = getattr(yes, "shape", ()) == np.broadcast_shapes(
            *map(np.shape, (condition, yes, no))
        )
        if not (isinstance(yes, StandIn) or isinstance(no, StandIn)):
            return np.where(condition, yes, no)
        if is_full and isinstance(yes, Traced) and np.all(condition):
            return yes.copy()
    kind = Mask if is_boolean(yes) and is_boolean(no) else Traced
    return apply(op.SELECT, yes, no, condition, kind=kind)


def is_boolean(x: Any) -> bool:
    return getattr(x, "dtype", type(x)) == bool


def times(a: Any, b: Any) -> Any:
    """Multiply, where zero wins over infinity and NaN."""
    if isinstance(a, StandIn) or isinstance(b, StandIn):
        return apply(op.TIMES, a, b)
    return np.where((a == 0) | (b == 0), 0.0, a * b)


def frozen(x: Any) -> Any:
    return apply(op.FREEZE, x) if isinstance(x, StandIn) else x


def chained(value: Any, x: Any, slope: Any = 1.0) -> Any:
    """Return `value`, with slope·dx added to its differential."""
    return apply(op.CHAIN, x, value, slope) if isinstance(x, StandIn) else value


def second_order(x: Any) -> Any:
    """Mark a term that vanishes with its slope."""
    return apply(op.SECOND_ORDER, x)
