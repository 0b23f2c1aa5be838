"""Call a model once with stand-ins, and keep what it did as a tape."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import osculate.tape.functions
from osculate.linalg.space import Array
from osculate.tape import interpreter as op
from osculate.tape.recorder import Recorder, Traced, Untraceable

MOST_PARAMETERS = 200
MOST_STACKED = 32  # Separate expressions in one vector of residuals; the work grows as its square.


class Tape(NamedTuple):
    code: Array
    constants: Array
    data: Array  # One row for each array that the model used, one column for each point.

    def uses(self, parameter: int) -> bool:
        operations = self.code[self.code[:, 0] > op.OWN_DATA]
        return bool((operations[:, 1:3] == parameter).any())


def trace(call: Callable[[Recorder], Any], size: int, shape: tuple[int, ...] | None) -> Tape | None:
    """Record `call` as a tape with an output of this shape (any, if None), or return None."""
    if size > MOST_PARAMETERS:
        return None
    recorder = Recorder(size)
    try:
        return _finish(recorder, call(recorder), size, shape)
    except Exception:  # A fault of the model's own shows again when it is called with numbers.
        return None


def _finish(recorder: Recorder, output: Any, size: int, shape: tuple[int, ...] | None) -> Tape:
    if type(output) is not Traced:
        output = _stacked(recorder, output)
    if output.row != len(recorder.code) // 4 - 1 or output.row <= size:
        recorder.apply(op.ADD, output, 0.0)
    arrays = recorder.arrays
    if shape is None:
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
        if len(shape) > 1 and not recorder.reshaped:
            raise Untraceable
    count = math.prod(shape)
    data = np.empty((len(arrays), count))
    for k, array in enumerate(arrays):
        if array.shape == shape or (recorder.reshaped and array.size == count):
            data[k] = array.ravel()
        else:
            whole = np.broadcast_shapes(*(a.shape for a in arrays)) if recorder.reshaped else shape
            data[k].reshape(whole)[...] = array
    code = np.array(recorder.code, np.int64).reshape(-1, 4)
    return Tape(code, np.array(recorder.constants), data)


def _stacked(recorder: Recorder, entries: Any) -> Traced:
    """Turn a short sequence of single values into one value that varies by position."""
    if recorder.arrays or len(entries) > MOST_STACKED or np.ndim(entries) != 1:
        raise Untraceable
    positions = recorder.row(np.arange(len(entries)))
    output = recorder.apply(op.ADD, entries[0], 0.0)
    for position, entry in enumerate(entries[1:], 1):
        here = recorder.emit(op.EQUAL, positions, recorder.row(position), positions)
        output = recorder.emit(op.SELECT, recorder.row(entry), output.row, here.row)
    return output


class ParameterVector(np.ndarray):
    """The x of a residual function: stand-ins that can be indexed, unpacked and multiplied."""

    @classmethod
    def of(cls, recorder: Recorder) -> "ParameterVector":
        return np.fromiter(recorder.parameters, object).view(cls)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        plain = [np.asarray(item) for item in inputs]
        if method != "__call__" or options:
            raise Untraceable
        if ufunc is np.matmul:
            return _matrix_product(*plain)
        if np.broadcast(*plain).size > MOST_PARAMETERS:
            raise Untraceable
        return np.frompyfunc(lambda *one: ufunc(*one), ufunc.nin, 1)(*plain).view(type(self))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.dot:
            return _matrix_product(*map(np.asarray, args))
        if function is np.polyval:
            return osculate.tape.functions.FUNCTIONS["polyval"](None, *args)
        raise Untraceable


def _matrix_product(matrix: Array, vector: Array) -> Any:
    if vector.dtype != object or vector.ndim != 1 or matrix.ndim > 2:
        raise Untraceable
    return sum(column * entry for column, entry in zip(matrix.T, vector, strict=True))
