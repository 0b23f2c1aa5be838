"""Call a model once with stand-ins, and keep what it did as a tape."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import FLOAT, Array
from osculate.tape import interpreter as op
from osculate.tape.layout import joined
from osculate.tape.recorder import Recorder, live_rows
from osculate.tape.traced import Traced
from osculate.tape.voigt import VOIGT, voigt_profile

MOST_PARAMETERS = 200
INTEGER = np.dtype(np.int64)


class Tape(NamedTuple):
    code: Array
    constants: Array
    data: Array  # One row for each array that the model used, one column for each point.

    def uses(self, parameter: int) -> bool:
        return parameter in live_rows(self.code.ravel().tolist(), len(self.code) - 1)


def trace(call: Callable[[Recorder], Any], size: int, shape: tuple[int, ...] | None) -> Tape | None:
    """Record `call` as a tape with an output of this shape (a vector, if None), or return None."""
    if size > MOST_PARAMETERS:
        return None
    recorder = Recorder(size, Traced)
    try:
        return _finish(recorder, call(recorder), size, shape)
    except Exception:  # A fault of the model's own shows again when it is called with numbers.
        return None
    finally:
        # Its stand-ins refer back to it, so its copies of the data would wait for the collector.
        recorder.parameters.clear()


def _finish(recorder: Recorder, output: Any, size: int, shape: tuple[int, ...] | None) -> Tape:
    if type(output) is not Traced:
        output = _gathered(recorder, output, shape)
    last = output.row == len(recorder.code) // 4 - 1
    if not last or recorder.code[-4] <= op.OWN_DATA or recorder.overwritten:
        output = recorder.apply(op.ADD, output, 0.0)
    if recorder.spoiled:
        recorder.refuse()
    uneven: Any = recorder.shapes or {array.shape for array in recorder.arrays} != {shape}
    if uneven := uneven or VOIGT in recorder.code[::4]:
        shape, recorder = _layout(recorder, output.shape, shape), _replayed(recorder, size)
    code, arrays = recorder.code, recorder.arrays
    if uneven:
        arrays = [np.broadcast_to(array, shape or ()) for array in arrays]
    data = np.array(arrays, FLOAT)
    if data.ndim != 2:
        data = data.reshape(len(arrays), math.prod(shape or ()))
    return Tape(
        np.fromiter(code, INTEGER, len(code)).reshape(-1, 4), np.array(recorder.constants), data
    )


def _gathered(recorder: Recorder, output: Any, shape: tuple[int, ...] | None) -> Traced:
    """Return one stand-in for a list of them, or an array of objects."""
    entries = np.asarray(output)
    if entries.dtype != object:  # Numbers alone: the model did not compute with its parameters.
        recorder.refuse()
    # An array of objects has lost the axes of its entries, and with them any change of their
    # order. Only where there are data to compare with will the final check notice that.
    if shape is not None and entries.ndim == 1 and np.ndim(entries[0]):
        return joined(np.stack, recorder, entries)
    return recorder.node(entries)


def _layout(
    recorder: Recorder, found: tuple[int, ...], wanted: tuple[int, ...] | None
) -> tuple[int, ...]:
    """Return the shape that the data are broadcast to, before they are made flat."""
    if wanted is None:
        return found if len(found) <= 1 else recorder.refuse()
    if math.prod(found) == math.prod(wanted) and min(len(found), len(wanted)) == 1:
        return found
    return wanted if np.broadcast_shapes(found, wanted) == wanted else recorder.refuse()


def _replayed(recorder: Recorder, size: int) -> Recorder:
    """Record again only what the last row needs, with each Voigt profile written out."""
    fresh, rows = Recorder(size, Traced), list(range(len(recorder.code) // 4))
    fresh.parameters.clear()
    for k in live_rows(recorder.code, rows[-1]):
        operation, a, b, c = recorder.code[4 * k : 4 * k + 4]
        if operation == op.CONSTANT:
            rows[k] = fresh.row(recorder.constants[a])
        elif operation == op.DATA:
            rows[k] = fresh.leaf(recorder.arrays[a])
        elif operation == op.OWN_DATA:
            rows[k] = fresh.emit(operation, a, b, c).row
        elif operation == VOIGT:
            rows[k] = voigt_profile(*(fresh.at(rows[operand]) for operand in (a, b, c))).row
        elif operation != op.PARAMETER:
            c = c if operation == op.CALL else rows[c]
            rows[k] = fresh.emit(operation, rows[a], rows[b], c).row
    return fresh
