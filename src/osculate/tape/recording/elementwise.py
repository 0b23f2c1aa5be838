"""Record one elementwise operation, with NumPy's broadcasting.

An array with short axes beside a long one, such as N points in space or N values of a few peaks,
is recorded as one row for each place along the short axes. Slices and sums along them then cost
nothing, and the whole computation stays one loop over the long axis.
"""

import itertools
import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.tape.obstacles import Untraceable
from osculate.tape.recording.cells import row_of_cells, row_of_run
from osculate.tape.recording.recorder import Recorder
from osculate.tape.recording.standin import StandIn, open_tape
from osculate.tape.recording.traced import NO_ROW, NUMBERS, Mask, Traced, traced
from osculate.tape.sweeps import operations as op

Shape = tuple[int, ...]
LONG = 16  # Points that repay a row of their own. Whole arrays need so many for each part.


def apply(
    operation: int, *operands: Any, kind: type[Traced] = Traced, function: int | None = None
) -> Any:
    """At least one operand is a stand-in. `function` is the number for a CALL."""
    if function is None and (result := _on_rows(operation, operands, kind)) is not None:
        return result
    tape, shape = tape_of(*operands), ()
    for one in operands:
        if isinstance(one, StandIn) and not isinstance(one, Traced):
            raise Untraceable
        if (own := getattr(one, "shape", ())) and own != shape:
            shape = broadcast_shape(shape, own) if shape else own
    if 0 in shape:
        return np.empty(shape, kind.dtype)

    def emit(*rows: int) -> int:
        if function is None:
            return tape.emit(operation, *rows)
        return tape.emit_array(op.CALL, 0, *rows, details=(function, len(rows), 0))

    counts = part_counts(tape, shape, operands) if shape else None
    if counts is None:
        return traced(tape, emit(*[row_for(tape, one, shape) for one in operands]), shape, kind)
    if counts == shape and function is None:
        rows = [number_rows(tape, one, shape) for one in operands]
        return from_numbers(tape, list(map(partial(tape.emit, operation), *rows)), shape, kind)
    blank = np.zeros(counts, np.int64)
    parts = [(blank + parts_for(tape, one, shape, counts)).ravel().tolist() for one in operands]
    blank.flat = list(map(emit, *parts))
    return from_parts(tape, blank, shape, kind)


def _on_rows(operation: int, operands: Any, kind: type[Traced]) -> Traced | None:
    """Take a short way if each operand is a number, or one row of the same shape."""
    shape: Shape = ()
    tape, rows = tape_of(*operands), []
    for one in operands:
        if type(one) in NUMBERS:
            rows.append(tape.constant(one))
        elif isinstance(one, Traced) and one.row >= 0 and shape in ((), one.shape or shape):
            rows.append(one.row)
            shape = one.shape or shape
        else:
            return None
    return traced(tape, tape.emit(operation, *rows), shape, kind)


broadcast_shape = lru_cache(maxsize=256)(np.broadcast_shapes)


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


def from_numbers(
    tape: Recorder, rows: list[int], shape: Shape, kind: type[Traced] = Traced
) -> Traced:
    """Return a small array, each of whose entries has a row."""
    result = traced(tape, rows[0] if len(rows) == 1 else NO_ROW, shape, kind)
    result.parts = np.array(rows).reshape(shape)
    return result


def number_rows(tape: Recorder, item: Any, shape: Shape) -> list[int]:
    """Return a row for each entry of a small array, broadcast to this shape."""
    own = getattr(item, "shape", ())
    if not own:
        return [row_for(tape, item, ())] * math.prod(shape)
    if not isinstance(item, Traced):
        rows = list(map(tape.constant, item.ravel().tolist()))
    elif item.parts is not None and item.parts.shape == own:
        rows = item.parts.ravel().tolist()
    else:
        rows = [row_of_run(tape, cell) for cell in item.cells().ravel().tolist()]
    return rows if own == shape else [rows[k] for k in _sources(own, shape)]


@lru_cache(maxsize=256)
def _sources(own: Shape, shape: Shape) -> list[int]:
    return np.broadcast_to(np.arange(math.prod(own)).reshape(own), shape).ravel().tolist()


def is_in_parts(item: Any) -> bool:
    """Say whether it is in parts already, or is a few numbers that may lie in as many rows."""
    if not isinstance(item, Traced):
        return False
    return item.parts is not None or (item.row < 0 and item.size <= item.tape.most_parts)


def part_counts(tape: Recorder, shape: Shape, operands: Any) -> Shape | None:
    """Return the number of parts along each axis, which is its length or 1; or None for one row."""
    is_parted = any(map(is_in_parts, operands))
    return _counts(shape, is_parted, tape.most_parts) if is_parted or len(shape) > 1 else None


@lru_cache(maxsize=256)
def _counts(shape: Shape, is_parted: bool, most: int) -> Shape | None:
    size = math.prod(shape)
    if is_parted and size <= most:
        return shape
    counts, count = [1] * len(shape), 1
    for axis in sorted(range(len(shape)), key=shape.__getitem__)[:-1]:
        if count * shape[axis] <= most:
            counts[axis], count = shape[axis], count * shape[axis]
    pays = size // count >= (LONG if is_parted else LONG * count)
    return tuple(counts) if count > 1 and pays else None


def row_for(tape: Recorder, item: Any, shape: Shape) -> int:
    """Return a row that holds one number, or else the item broadcast to this shape."""
    if isinstance(item, Traced):
        if item.shape == shape or item.size in (1, math.prod(shape)):
            return item.whole()
        return _spread(tape, item.cells(), shape)
    if not isinstance(item, np.ndarray):
        return tape.constant(item)
    if item.size == 1:
        return tape.constant(item.item())
    return tape.array(item if item.size == math.prod(shape) else np.broadcast_to(item, shape))


def parts_for(tape: Recorder, item: Any, shape: Shape, counts: Shape) -> Any:
    """Return rows that broadcast to `counts`. Each holds one number, or spans the long axes."""
    own, own_counts, long, is_reusable = _partition(getattr(item, "shape", ()), shape, counts)
    if max(own_counts) == 1:
        return row_for(tape, item, long)
    if not isinstance(item, Traced):
        return _by_part(lambda part: row_for(tape, part, long), item.reshape(own), own_counts)
    if is_reusable and item.parts is not None and item.parts.shape == own_counts[-item.ndim :]:
        return item.parts
    cells = item.cells().reshape(own)
    if own == own_counts:
        parts = np.array([row_of_run(tape, cell) for cell in cells.ravel().tolist()]).reshape(own)
    else:
        parts = _by_part(lambda part: _spread(tape, part, long), cells, own_counts)
    if is_reusable:
        item.parts = parts.reshape(own_counts[-item.ndim :])
        tape.cached.append(item)
    return parts


@lru_cache(maxsize=256)
def _partition(own: Shape, shape: Shape, counts: Shape) -> tuple[Shape, Shape, Shape, bool]:
    """Return an operand's shape and parts on all the axes, and the shape of the result's parts.

    Say too whether the operand's parts need no broadcasting, so that it can keep them.
    """
    own = (1,) * (len(shape) - len(own)) + own
    own_counts = tuple(map(min, own, counts))
    long = tuple(whole // count for whole, count in zip(shape, counts, strict=True))
    return own, own_counts, long, math.prod(own) // math.prod(own_counts) in (1, math.prod(long))


def _spread(tape: Recorder, cells: Array, shape: Shape) -> int:
    is_whole = cells.size == math.prod(shape)
    return row_of_cells(tape, cells if is_whole else np.broadcast_to(cells, shape))


def _by_part(row_of: Any, array: Array, counts: Shape) -> Array:
    parts = np.empty(counts, np.int64)
    for place in itertools.product(*map(range, counts)):
        where = (
            slice(k, k + 1) if n > 1 else slice(None) for k, n in zip(place, counts, strict=True)
        )
        parts[place] = row_of(array[tuple(where)])
    return parts


def select(condition: Any, yes: Any, no: Any) -> Any:
    """Like `np.where`, for any mixture of real stand-ins and numbers."""
    if not isinstance(condition, StandIn):
        if not (isinstance(yes, StandIn) or isinstance(no, StandIn)):
            return np.where(condition, yes, no)
        shapes = [getattr(one, "shape", ()) for one in (yes, no, condition)]
        is_whole = isinstance(yes, Traced) and yes.shape == broadcast_shape(*shapes)
        if is_whole and np.count_nonzero(condition) == math.prod(shapes[2]):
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
