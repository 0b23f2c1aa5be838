"""Indexing, reshaping and joining, on a tape that knows only elementwise operations.

f(x)[index] is f(x[index]), so each is done by recording the expression again on rearranged data.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from osculate.arrays.space import Array
from osculate.tape import interpreter as op
from osculate.tape.recorder import MOST_STACKED, Recorder, live_rows

if TYPE_CHECKING:
    from osculate.tape.traced import Traced

Move = Callable[[Array], Any]
# Each joined block is computed at the points of all. Past this total, differences are cheaper.
MOST_REPEATED = 10**6


def spread(node: "Traced", shape: tuple[int, ...]) -> "Traced":
    """Broadcast `node` against this shape."""
    if node.shape == shape:
        return node
    tape = node.tape
    return tape.select(tape.at(tape.leaf(np.broadcast_to(True, shape))), node, node)


def moved(node: "Traced", move: Move) -> "Traced":
    """Return `move(node)`, for a function that only rearranges the entries of an array."""
    tape, shape = node.tape, node.shape
    result = move(np.broadcast_to(False, shape))
    if not result.size:
        tape.refuse()
    rows: dict[int, int] = {}
    for k in live_rows(tape.code, node.row):
        operation, a, b, c = tape.code[4 * k : 4 * k + 4]
        if not tape.shape(k):
            rows[k] = k
        elif operation == op.OWN_DATA:
            tape.refuse()
        elif operation == op.DATA:
            array = move(np.broadcast_to(tape.arrays[a], shape))
            rows[k] = tape.leaf(array) if any(array.strides) else tape.row(array.flat[0])
        elif operation == op.SELECT and tape.code[4 * rows[c]] == op.CONSTANT:
            rows[k] = rows[b if rows[c] == tape.known[0.0] else a]
        else:
            c = c if operation == op.CALL else rows[c]
            rows[k] = tape.emit(operation, rows[a], rows[b], c).row
            if k in tape.truths:
                tape.truths.add(rows[k])
    return spread(tape.at(rows[node.row]), result.shape)


def view(node: "Traced", move: Move) -> "Traced":
    """Like `moved`, where NumPy would share memory: then neither may be changed in place."""
    result = moved(node, move)
    if result.shape:
        node.tape.viewed.update((node.row, result.row))
    return result


def _plain(tape: Recorder, index: Any) -> Any:
    """Return the index, unless it depends on the parameters."""
    if isinstance(index, tuple):
        return tuple(_plain(tape, part) for part in index)
    return tape.refuse() if isinstance(index, tape.stand_in) else index


def indexed(node: "Traced", index: Any) -> "Traced":
    index = _plain(node.tape, index)
    return (moved if isinstance(index, np.ndarray) else view)(node, lambda array: array[index])


def _positions(shape: tuple[int, ...]) -> Array:
    return np.arange(math.prod(shape)).reshape(shape)


def _taken(part: "Traced", positions: Array) -> "Traced":
    """Return the entries of `part` at these flat positions, and any where they are negative."""
    if not part.shape:
        return part
    return moved(part, lambda array: array.ravel()[np.maximum(positions, 0)])


def assign(node: "Traced", index: Any, value: Any) -> None:
    tape = node.tape
    value = tape.node(value)
    if isinstance(index, tape.stand_in) and index.shape == node.shape and not value.shape:
        node.become(tape.select(index, value, node))
        return
    positions = np.full(node.shape, -1)
    positions[_plain(tape, index)] = _positions(value.shape)
    node.become(tape.select(positions >= 0, _taken(value, positions), node))


def joined(join: Callable[..., Array], tape: Recorder, parts: Any, *args: Any, **axis: Any) -> Any:
    if len(parts) > MOST_STACKED or set(axis) - {"axis"}:
        tape.refuse()
    parts = [tape.node(part) for part in parts]
    owners = join([np.full(part.shape, k) for k, part in enumerate(parts)], *args, **axis)
    if len(parts) > 4 and len(parts) * owners.size > MOST_REPEATED:
        tape.refuse()
    positions = join([_positions(part.shape) for part in parts], *args, **axis)
    result = tape.node(0.0)
    for k, part in enumerate(parts):
        if part.size:
            here = owners == k
            result = tape.select(here, _taken(part, positions * here), result)
    return result


def _viewed(
    function: Callable[..., Any], tape: Recorder, node: Any, *args: Any, **named: Any
) -> Any:
    return view(node, lambda array: function(array, *args, **named))


def _ravel(tape: Recorder, node: "Traced") -> "Traced":
    return node if node.ndim == 1 else view(node, np.ravel)


def _reduced(
    combine: Callable[..., Any], tape: Recorder, node: Any, axis: int | None = None
) -> Any:
    """Combine a few terms. A sum over all the points would couple them, as no tape can."""
    count = node.size if axis is None else node.shape[axis]
    if count > MOST_STACKED:
        tape.refuse()

    def term(k: int, array: Array) -> Any:
        return array.flat[k] if axis is None else np.moveaxis(array, axis, 0)[k]

    return reduce(combine, (moved(node, partial(term, k)) for k in range(count)))


def _sum(tape: Recorder, node: Any, axis: int | None = None) -> Any:
    return _reduced(operator.add, tape, 1.0 * node, axis)  # Booleans are counted.


def _mean(tape: Recorder, node: Any, axis: int | None = None) -> Any:
    return _sum(tape, node, axis) / (node.size if axis is None else node.shape[axis])


def product(tape: Recorder, left: Any, right: Any) -> Any:
    """Multiply a vector with a matrix or another vector, one term at a time."""
    left, right = (one if type(one) is tape.stand_in else np.asarray(one) for one in (left, right))
    few = len(right) <= max(MOST_STACKED, len(tape.parameters))
    if not (few and (left.ndim, right.ndim) in ((1, 1), (1, 2), (2, 1))):
        tape.refuse()
    return reduce(operator.add, (a * b for a, b in zip(left.T, right, strict=True)))


def _filled(value: float, tape: Recorder, like: Any, dtype: Any = float) -> "Traced":
    if np.dtype(dtype) not in (float, object):
        tape.refuse()
    return spread(tape.node(value), like.shape)


_VIEWS = (np.reshape, np.transpose, np.squeeze, np.expand_dims, np.broadcast_to, np.flip)
_JOINS = (np.concatenate, np.hstack, np.vstack, np.stack, np.column_stack)

OF_ONE_ARRAY: dict[str, Callable[..., Any]] = {
    **{function.__name__: partial(_viewed, function) for function in _VIEWS},
    "ravel": _ravel,
    "copy": lambda tape, node: node.copy(),
    "shape": lambda tape, node: node.shape,
    "ndim": lambda tape, node: node.ndim,
    "size": lambda tape, node: node.size,
    "sum": _sum,
    "mean": _mean,
    "prod": partial(_reduced, operator.mul),
    "diff": lambda tape, node: node[..., 1:] - node[..., :-1],
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **OF_ONE_ARRAY,
    **{join.__name__: partial(joined, join) for join in _JOINS},
    "append": lambda tape, *parts: joined(lambda both: np.append(*both), tape, parts),
    "dot": product,
    "zeros_like": partial(_filled, 0.0),
    "empty_like": partial(_filled, 0.0),
    "ones_like": partial(_filled, 1.0),
}
