"""Rearranging, joining and making arrays: NumPy's own function does each, on the cells."""

import operator
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from osculate.tape.library.complexes import Complex, is_complex
from osculate.tape.library.selection import resolved
from osculate.tape.obstacles import Untraceable
from osculate.tape.recording.cells import placed, scattered
from osculate.tape.recording.elementwise import from_numbers, is_boolean, tape_of
from osculate.tape.recording.recorder import Recorder
from osculate.tape.recording.standin import (
    SEQUENCES,
    StandIn,
    follow,
    follows,
    numbers,
    open_tape,
    operand,
)
from osculate.tape.recording.traced import Mask, Traced, as_traced, cells_for, from_cells, traced
from osculate.tape.sweeps import operations as op

# Each only moves the entries of its first argument, or puts zeros among them.
MOVING = (
    "reshape ravel transpose matrix_transpose swapaxes moveaxis rollaxis squeeze expand_dims "
    "broadcast_to flip fliplr flipud roll rot90 tile repeat resize take take_along_axis delete "
    "diag diagonal diagflat triu tril split array_split hsplit vsplit dsplit "
    "fft.fftshift fft.ifftshift"
)
JOINING = "hstack vstack dstack column_stack block"  # The same, for a list of arrays.
MOVING_ALL = "atleast_1d atleast_2d atleast_3d broadcast_arrays meshgrid"  # For all arguments.
COPYING_PADS = ("constant", "edge", "reflect", "symmetric", "wrap")


def _function(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(import_module(module), attribute)


def _wrapped(tape: Recorder, result: Any, kind: type[Traced]) -> Any:
    if type(result) in SEQUENCES:
        return type(result)(_wrapped(tape, one, kind) for one in result)
    return from_cells(tape, result, kind)


def moved(move: Callable[..., Any], x: Traced, *args: Any, **options: Any) -> Any:
    args = numbers(args, "a shape or an index that depends on the variables")
    if not x.tape.is_open:
        raise Untraceable
    return _wrapped(x.tape, move(x.cells(), *args, **options), type(x))


def _joined(join: Callable[..., Any], arrays: Any, *args: Any, **options: Any) -> Any:
    tape, leaves = tape_of(arrays), []

    def cells(item: Any) -> Any:
        if join is np.block and type(item) is list:
            return [cells(one) for one in item]
        leaves.append(item := operand(tape, item))
        return cells_for(tape, item)

    if np.dtype(options.pop("dtype", None)) != float:
        raise Untraceable
    result = join([cells(one) for one in arrays], *args, **options)
    return _wrapped(tape, result, Mask if all(map(is_boolean, leaves)) else Traced)


def _moved_all(move: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    if is_complex(arrays):
        if len(arrays) > 1:
            raise Untraceable
        return Complex(*(move(part) for part in arrays[0].parts()))
    return _joined(lambda cells: move(*cells, **options), resolved(arrays))


follows("numpy.copy", "linear")(lambda a, order="K": a.copy())


@follows("numpy.concatenate", "joining")
def _concatenate(arrays: Any, axis: int | None = 0, **options: Any) -> Any:
    tape = tape_of(arrays)
    is_rows = all(type(one) is Traced and one.tape is tape and one.row >= 0 for one in arrays)
    if options or not (is_rows and axis == 0 and all(one.ndim == 1 for one in arrays)):
        return _joined(np.concatenate, arrays, axis, **options)
    pieces, size = [], 0
    for one in arrays:
        pieces.append((one.row, size, len(one)))
        size += len(one)
    return traced(tape, placed(tape, size, pieces), (size,))


@follows("numpy.stack", "joining")
def _stack(arrays: Any, axis: int = 0, stacks_all: bool = False, **options: Any) -> Any:
    """`stacks_all` is for a list that NumPy would make an array of, whatever it holds."""
    tape = tape_of(arrays)
    if axis == 0 and all(
        type(one) is Traced and one.tape is tape and not one.shape for one in arrays
    ):
        return from_numbers(tape, [one.row for one in arrays], (len(arrays),))
    return follow(np.stack, (arrays,)) if stacks_all else _joined(np.stack, arrays, axis, **options)


@follows("numpy.append", "general")
def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    pair = [np.ravel(one) if axis is None else one for one in (arr, values)]
    return np.concatenate(pair, axis or 0)


@follows("numpy.insert")
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    return _joined(lambda cells: np.insert(cells[0], obj, cells[1], axis), (arr, values))


@follows("numpy.pad", "linear")
def _pad(x: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    tape = tape_of(x, *options.values())
    if mode not in COPYING_PADS or options.keys() - {"constant_values"}:
        raise Untraceable
    options = {key: cells_for(tape, value) for key, value in options.items()}
    return from_cells(tape, np.pad(cells_for(tape, x), pad_width, mode, **options))


@follows("numpy.fill_diagonal")
def _fill_diagonal(a: Traced, val: Any) -> None:
    cells = a.cells().copy()
    np.fill_diagonal(cells, cells_for(a.tape, val))
    a.write(..., cells)


@follows("numpy.copyto", "general")
def _copy_to(dst: Traced, src: Any, where: Any = True) -> None:
    dst[...] = src if where is True else np.where(where, src, dst)


@follows("numpy.choose", "joining")
def _choose(a: Any, choices: Any) -> Any:
    return _joined(
        partial(np.choose, numbers(a, "an index that depends on the variables")), choices
    )


@follows("numpy.vander")
def _vandermonde(x: Any, N: int | None = None, increasing: bool = False) -> Any:
    powers = range(len(x) if N is None else N)
    return np.stack([x**k for k in (powers if increasing else powers[::-1])], 1)


@follows("numpy.bincount")
def _bin_count(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    tape, places = tape_of(weights), np.array(x, np.int64)
    size = len(np.bincount(places, minlength=minlength))
    if weights.shape != places.shape:
        raise Untraceable
    chain = tape.emit_array(op.ZEROS, size)
    return traced(tape, scattered(tape, chain, size, weights.whole(), places), (size,))


def _add_at(sign: float, a: Any, index: Any, b: Any) -> None:
    if not isinstance(a, Traced):
        raise Untraceable
    places = np.arange(a.size).reshape(a.shape)[numbers(index, "an index")]
    terms = np.broadcast_to(as_traced(a.tape, sign * b), places.shape)
    a.updated(a + _bin_count(places.ravel(), terms.ravel(), a.size).reshape(a.shape))


follows("add.at")(partial(_add_at, 1.0))
follows("subtract.at")(partial(_add_at, -1.0))


@follows("numpy.array numpy.asarray numpy.asanyarray numpy.ascontiguousarray", "creating")
def _array(tape: Recorder, object: Any, dtype: Any = None, **options: Any) -> Any:
    """Plain numbers stay plain, unless the function may assign to them."""
    if not open_tape((object,)):
        raise Untraceable
    result = operand(tape, object)
    if dtype is not None and np.dtype(dtype) not in (result.dtype, np.dtype("O")):
        result = result.astype(dtype)
    missing = options.get("ndmin", 0) - result.ndim
    return result.reshape((1,) * missing + result.shape) if missing > 0 else result


@follows("numpy.array", "creating")
def _new_array(
    tape: Recorder, object: Any, dtype: Any = None, copy: Any = True, **rest: Any
) -> Any:
    if not open_tape((object,)):
        return writable(tape, np.array(object, dtype, copy=copy, **rest))
    result = _array(tape, object, dtype, **rest)
    return result.copy() if copy and result is object else result


def writable(tape: Recorder, array: Any) -> Any:
    """Return a stand-in for a new, plain array if the function may assign stand-ins to it."""
    if not (tape.assigns and array.ndim and array.size and array.dtype in (float, complex)):
        return array
    if array.dtype == complex:
        return Complex(writable(tape, array.real), writable(tape, array.imag))
    return from_cells(tape, cells_for(tape, np.asarray(array)))


def _filled(number: Any, tape: Recorder, shape: Any, dtype: Any = None, order: Any = "C") -> Any:
    dtype, cells = np.dtype(dtype), np.zeros(shape, np.int64, order)
    if dtype not in (float, complex) or not (cells.ndim and cells.size):
        raise Untraceable  # Then NumPy makes it.
    if dtype == complex or is_complex(number):
        return Complex(*(_filled(part(number), tape, shape) for part in (np.real, np.imag)))
    if isinstance(number, StandIn) or np.ndim(number) or number:
        cells[...] = cells_for(tape, 1.0 * number)
    return from_cells(tape, cells)


def _filled_like(number: Any, tape: Recorder, a: Any, dtype: Any = None, shape: Any = None) -> Any:
    a = operand(tape, a)
    dtype = np.result_type(getattr(a, "dtype", type(a))) if dtype is None else dtype
    return _filled(number, tape, np.shape(a) if shape is None else shape, dtype)


@follows("numpy.full", "creating")
def _full(tape: Recorder, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    number = operand(tape, fill_value)
    return _filled(number, tape, shape, dtype or getattr(number, "dtype", type(number)))


@follows("numpy.full_like", "creating")
def _full_like(tape: Recorder, a: Any, fill_value: Any, *args: Any, **options: Any) -> Any:
    return _filled_like(operand(tape, fill_value), tape, a, *args, **options)


@follows("numpy.linspace")
def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Any:
    shares = np.linspace(0, 1, num, endpoint)
    return start + np.multiply.outer(shares, stop - start)


def _made(name: str, tape: Recorder, *args: Any, **options: Any) -> Any:
    return writable(tape, _function(name)(*args, **options))


def _by_name(wrap: Callable[..., Any], name: str, *args: Any, **options: Any) -> Any:
    """SciPy's modules are imported only by a function that uses them."""
    return wrap(_function(name), *args, **options)


for _name in MOVING.split():
    follows(f"numpy.{_name}", "linear")(partial(moved, _function(f"numpy.{_name}")))
follows("numpy.unstack", "linear")(lambda x, axis=0: tuple(np.moveaxis(x, axis, 0)))
follows("numpy.sliding_window_view", "linear")(
    partial(moved, np.lib.stride_tricks.sliding_window_view)
)
for _name in JOINING.split():
    follows(f"numpy.{_name}", "joining")(partial(_joined, getattr(np, _name)))
for _name in MOVING_ALL.split():
    follows(f"numpy.{_name}", "general")(partial(_moved_all, getattr(np, _name)))
for _name in ("toeplitz", "hankel", "circulant", "block_diag"):
    follows(f"scipy.linalg.{_name}")(partial(_by_name, _moved_all, f"scipy.linalg.{_name}"))
follows("scipy.spatial.squareform")(partial(_by_name, moved, "scipy.spatial.distance.squareform"))
for _name, _number in {"zeros": 0.0, "empty": 0.0, "ones": 1.0}.items():
    follows(f"numpy.{_name}", "creating")(partial(_filled, _number))
    follows(f"numpy.{_name}_like", "creating")(partial(_filled_like, _number))
for _name in ("numpy.eye", "numpy.identity"):
    follows(_name, "creating")(partial(_made, _name))
for _name in ("shape", "ndim"):
    follows(f"numpy.{_name}", "general")(operator.attrgetter(_name))
follows("numpy.size", "general")(lambda x, axis=None: x.size if axis is None else x.shape[axis])
follows("numpy.diag_indices_from", "general")(lambda x: np.diag_indices(len(x), x.ndim))
follows("numpy.triu_indices_from")(lambda x, k=0: np.triu_indices(len(x), k, x.shape[1]))
follows("numpy.tril_indices_from")(lambda x, k=0: np.tril_indices(len(x), k, x.shape[1]))
follows("numpy.isscalar", "general")(lambda x: x.ndim == 0)
follows("numpy.result_type", "general")(
    lambda *items: np.result_type(*(getattr(one, "dtype", one) for one in items))
)
