"""Sums, extremes and other reductions, over any axes."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from osculate.tape.library.ufuncs import negated, smooth, truth
from osculate.tape.obstacles import Untraceable
from osculate.tape.recording.cells import scattered
from osculate.tape.recording.elementwise import (
    apply,
    from_parts,
    frozen,
    is_in_parts,
    number_rows,
    part_counts,
    parts_for,
    select,
)
from osculate.tape.recording.hosted import hosted
from osculate.tape.recording.recorder import Recorder
from osculate.tape.recording.standin import StandIn, follows
from osculate.tape.recording.traced import Mask, Traced, traced
from osculate.tape.sweeps import operations as op

Axes = tuple[int, ...]


def _axes(x: Any, axis: Any) -> Axes:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _shape_after(shape: Axes, axes: Axes, keepdims: bool = True) -> Axes:
    return tuple(1 if k in axes else n for k, n in enumerate(shape) if keepdims or k not in axes)


def _sum_of_row(tape: Recorder, row: int, shape: Axes, axes: Axes) -> int:
    kept = _shape_after(shape, axes)
    if kept == shape:
        return row
    size = math.prod(kept)
    chain = tape.emit_array(op.ZEROS, size)
    if size == 1:
        return tape.emit_array(op.SUM, 1, row, chain)
    places = np.broadcast_to(np.arange(size).reshape(kept), shape).flatten()
    return scattered(tape, chain, size, row, places)


@follows("numpy.sum", "linear")
def total(
    a: Traced, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    x = a if where is True else select(where, a, 0.0)
    tape, axes = x.tape, _axes(x, axis)
    shape = _shape_after(x.shape, axes, keepdims)
    if x.size <= tape.most_parts and len(axes) == x.ndim and is_in_parts(x):
        return traced(
            tape, reduce(partial(tape.emit, op.ADD), number_rows(tape, x, x.shape)), shape
        )
    is_one_sum = x.row >= 0 and len(axes) == x.ndim
    counts = None if is_one_sum else part_counts(tape, x.shape, (x,))
    if counts is None:
        return traced(tape, _sum_of_row(tape, x.whole(), x.shape, axes), shape)
    parts, kept = parts_for(tape, x, x.shape, counts), _shape_after(counts, axes)
    long = tuple(whole // count for whole, count in zip(x.shape, counts, strict=True))
    order = sorted(range(x.ndim), key=axes.__contains__)
    terms = np.reshape(parts, counts).transpose(order).reshape(math.prod(kept), -1)
    sums = [reduce(partial(tape.emit, op.ADD), rows) for rows in terms.tolist()]
    rows = [_sum_of_row(tape, row, long, axes) for row in sums]
    return from_parts(tape, np.reshape(rows, _shape_after(counts, axes, keepdims)), shape)


@follows("numpy.mean", "linear")
def mean(a: Traced, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return total(a, axis, keepdims=keepdims) / math.prod(a.shape[k] for k in _axes(a, axis))


@follows("numpy.average")
def _average(a: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return mean(a, axis)
    if np.shape(weights) != np.shape(a):
        weights = np.reshape(weights, [-1 if k in _axes(a, axis) else 1 for k in range(a.ndim)])
    return np.sum(a * weights, axis) / np.sum(weights, axis)


@follows("numpy.var")
def _variance(a: Traced, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    squares = (a - mean(a, axis, keepdims=True)) ** 2
    count = math.prod(a.shape[k] for k in _axes(a, axis))
    return total(squares, axis, keepdims=keepdims) / (count - ddof)


def _along_last(x: Any, axes: Axes) -> Any:
    """Return x with these axes made into one, at the end."""
    if axes == (x.ndim - 1,):
        return x
    return np.moveaxis(x, axes, range(-len(axes), 0)).reshape(
        *_shape_after(x.shape, axes, False), -1
    )


def _folded(combine: Callable[..., Any], x: Any) -> Any:
    """Combine the entries of the last axis: one by one if they are few, or else by halves."""
    while x.shape[-1] > x.tape.most_parts:
        half = x.shape[-1] // 2
        pairs = combine(x[..., :half], x[..., half : 2 * half])
        x = np.concatenate([pairs, x[..., 2 * half :]], -1) if x.shape[-1] % 2 else pairs
    return reduce(combine, _columns(x)).copy()


def _columns(x: Any) -> list[Any]:
    """Return the entries along the last axis, to be read and not changed."""
    is_parted = isinstance(x, Traced) and x.parts is not None
    if is_parted and x.parts.size == x.parts.shape[-1] == x.shape[-1]:
        return [traced(x.tape, row, x.shape[:-1], type(x)) for row in x.parts.ravel().tolist()]
    return [x[..., k] for k in range(x.shape[-1])]


def _reduction(reduce_last: Callable[[Any], Any]) -> Callable[..., Any]:
    def record(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        axes = _axes(a, axis)
        result = reduce_last(_along_last(a, axes))
        if not keepdims:
            return result
        shape = _shape_after(a.shape, axes)
        is_row = isinstance(result, Traced) and result.row >= 0
        return traced(a.tape, result.row, shape) if is_row else np.reshape(result, shape)

    return record


def taken(table: Traced, index: Traced) -> Traced:
    """Return the entries of a flat table at places that the tape computes."""
    tape = table.tape
    row = tape.emit_array(op.GATHER, index.size, table.whole(), c=index.whole(), details=(1, 0, 0))
    return traced(tape, row, index.shape)


def _places_of_largest(x: Traced) -> Traced:
    x.tape.has_kinks = True
    return traced(
        x.tape, x.tape.emit_array(op.ARGMAX, x.size // x.shape[-1], x.whole()), x.shape[:-1]
    )


def _largest(x: Traced) -> Any:
    x.tape.has_kinks = True
    if x.shape[-1] <= x.tape.most_parts and (x.ndim > 1 or is_in_parts(x)):
        return _folded(partial(apply, op.MAXIMUM), x)
    return taken(x, _places_of_largest(x))


def _order(values: Any, length: Any) -> Any:
    rows = values.reshape(-1, int(length[0]))
    return np.argsort(rows, kind="stable") + np.arange(0.0, rows.size, rows.shape[1])[:, None]


def _places_in_order(x: Traced) -> Traced:
    x.tape.has_kinks = True
    return hosted(_order, x.shape, x, x.shape[-1])


@follows("numpy.sort")
def _sort(a: Any, axis: int | None = -1, kind: Any = None) -> Any:
    x = a.ravel() if axis is None else np.moveaxis(a, axis, -1)
    ordered: Any = taken(x, _places_in_order(x))
    return np.moveaxis(ordered, -1, axis or 0)


@follows("numpy.argsort")
def _argsort(a: Any, axis: int | None = -1, kind: Any = None) -> Any:
    x = a.ravel() if axis is None else np.moveaxis(a, axis, -1)
    return np.moveaxis(_places_in_order(x).fixed().astype(int) % x.shape[-1], -1, axis or 0)


def _quantile(share: float, x: Traced) -> Any:
    place, ordered = share * (x.shape[-1] - 1), _sort(x)
    low, high = ordered[..., math.floor(place)], ordered[..., math.ceil(place)]
    return low + place % 1 * (high - low)


def _argmax(x: Traced) -> Any:
    return _places_of_largest(x).fixed().astype(int) % x.shape[-1]


largest = follows("numpy.max numpy.amax")(_reduction(_largest))
smallest = follows("numpy.min numpy.amin")(_reduction(lambda x: -_largest(-x)))
product = follows("numpy.prod", "general")(_reduction(partial(_folded, np.multiply)))
follows("numpy.argmax")(_reduction(_argmax))
follows("numpy.argmin")(_reduction(lambda x: _argmax(-x)))
follows("numpy.median")(_reduction(partial(_quantile, 0.5)))
follows("numpy.quantile")(lambda a, q, **rest: _reduction(partial(_quantile, q))(a, **rest))
follows("numpy.percentile")(lambda a, q, **rest: np.quantile(a, q / 100, **rest))
follows("numpy.ptp")(lambda *args, **rest: largest(*args, **rest) - smallest(*args, **rest))
follows("numpy.std")(lambda *args, **rest: np.sqrt(_variance(*args, **rest)))
follows("numpy.trace", "linear")(lambda *args, **rest: np.diagonal(*args, **rest).sum(-1))
follows("numpy.count_nonzero")(lambda a, *args, **rest: total(truth(a), *args, **rest))
follows("numpy.any")(lambda a, *args, **rest: negated(negated(total(truth(a), *args, **rest))))
follows("numpy.all")(lambda a, *args, **rest: negated(total(negated(truth(a)), *args, **rest)))
follows("numpy.allclose")(lambda *args, **rest: bool(np.all(np.isclose(*args, **rest))))
follows("numpy.array_equal")(lambda a, b: np.shape(a) == np.shape(b) and bool(np.all(a == b)))
follows("numpy.nansum")(lambda a, *args, **rest: total(select(np.isnan(a), 0.0, a), *args, **rest))
follows("numpy.nanmean")(
    lambda a, *args, **rest: np.nansum(a, *args, **rest) / total(~np.isnan(a), *args, **rest)
)
for _ufunc, _rule in {
    "add": total,
    "multiply": product,
    "maximum": largest,
    "minimum": smallest,
}.items():
    follows(f"{_ufunc}.reduce")(
        partial(lambda rule, a, axis=0, **rest: rule(a, axis, **rest), _rule)
    )


@follows("numpy.searchsorted")
def _search_sorted(a: Any, v: Any, side: str = "left") -> Any:
    """The answer holds while each value stays between the same neighbours."""
    grid, values = (one.value() if isinstance(one, StandIn) else one for one in (a, v))
    places = np.searchsorted(grid, values, side)  # type: ignore[call-overload]
    edges = np.concatenate([[-math.inf], a, [math.inf]])
    low, high = edges[places], edges[places + 1]
    holds = (low < v) & (v <= high) if side == "left" else (low <= v) & (v < high)
    if not (isinstance(holds, Mask) and np.all(holds.fixed())):
        raise Untraceable
    return places


@smooth
def _shift(a: Any, axis: Any) -> Any:
    """Return what to subtract before exp, so that it does not overflow. It cancels in the end."""
    top = frozen(largest(a, axis, keepdims=True))
    return select(top - top, 0.0, top)  # That is NaN unless it is finite.


@follows("scipy.special.logsumexp")
def _log_sum_exp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False) -> Any:
    shift = _shift(a, axis) if isinstance(a, StandIn) else np.max(a, axis, keepdims=True)
    terms = np.exp(a - shift) if b is None else b * np.exp(a - shift)
    result = np.log(total(terms, axis, keepdims=True)) + shift
    return (
        result if keepdims else result.reshape(_shape_after(terms.shape, _axes(terms, axis), False))
    )


@follows("scipy.special.softmax")
def _softmax(x: Any, axis: Any = None) -> Any:
    terms = np.exp(x - _shift(x, axis))
    return terms / total(terms, axis, keepdims=True)


follows("scipy.special.log_softmax")(lambda x, axis=None: x - _log_sum_exp(x, axis, keepdims=True))
follows("logaddexp.reduce")(lambda a, axis=0, keepdims=False: _log_sum_exp(a, axis, None, keepdims))


@follows("numpy.linalg.norm scipy.linalg.norm", "general")
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord in (None, "fro") or (ord == 2 and len(_axes(x, axis)) == 1):
        squares = x.real**2 + x.imag**2 if x.dtype.kind == "c" else x * x
        return np.sqrt(np.sum(squares, axis, keepdims=keepdims))
    if len(_axes(x, axis)) > 1 or ord == 0:
        raise Untraceable
    if abs(ord) == math.inf:
        return (np.max if ord > 0 else np.min)(abs(x), axis, keepdims=keepdims)
    return np.sum(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


@follows("numpy.cov")
def _covariance(m: Any, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    rows = np.atleast_2d(m) if rowvar or m.ndim == 1 else m.T
    centred = rows - mean(rows, 1, keepdims=True)
    return np.squeeze(
        centred @ centred.T / (rows.shape[1] - ((not bias) if ddof is None else ddof))
    )


def _distances(offsets: Any, metric: str) -> Any:
    if metric == "cityblock":
        return np.sum(abs(offsets), -1)
    squares = np.sum(offsets * offsets, -1)
    return {"euclidean": np.sqrt, "sqeuclidean": np.positive}[metric](squares)


@follows("scipy.spatial.cdist")
def _cross_distances(XA: Any, XB: Any, metric: str = "euclidean") -> Any:
    return _distances(XA[:, None] - XB, metric)


@follows("scipy.spatial.pdist")
def _pair_distances(X: Any, metric: str = "euclidean") -> Any:
    first, second = np.triu_indices(len(X), 1)
    return _distances(X[first] - X[second], metric)
