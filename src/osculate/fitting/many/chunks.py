"""The inputs of many fits, read a few traces at a time from wherever they lie."""

import math
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.arrays.wrappers import plain_array
from osculate.problems.parameters import Parameters
from osculate.solvers.squares.fits import NO_OWN_DATA


class Inputs(NamedTuple):
    """Arrays whose leading axes broadcast to those of `ys`, and whose last axis is one fit's."""

    ys: Any
    sigma: Any  # Empty along its last axis if there is none.
    start: Any  # NaN where it is to be searched for.
    lower: Any
    upper: Any
    predictors: tuple[Any, ...]  # Empty if x is shared.


def _rows(array: Any, shape: tuple[int, ...], rows: slice) -> Array:
    """Return a private copy of some fits' entries, or one row if all fits share it."""
    if array.size == array.shape[-1]:
        part = array.reshape(1, array.shape[-1])
    elif array.shape[:-1] == shape and array.flags.c_contiguous:
        part = array.reshape(math.prod(shape), -1)[rows]
    else:
        index = np.unravel_index(np.arange(rows.start, rows.stop), shape)[1 - array.ndim :]
        part = array[tuple(k % size for k, size in zip(index, array.shape, strict=False))]
    return plain_array(part.astype(complex if part.dtype.kind == "c" else float, "C"), "ys")


class Chunk:
    """Consecutive fits, one to a row. An array with a single row is shared by them all."""

    def __init__(self, inputs: Inputs, rows: slice, scale: Array | None, gaps: Any) -> None:
        """`gaps` marks the points that every fit leaves out. If None, no fit may leave any out."""
        shape, points = inputs.ys.shape[:-1], inputs.ys.shape[-1]
        self.ys, self.sigma, *given = (_rows(array, shape, rows) for array in inputs[:5])
        start, lower, upper = np.broadcast_arrays(*given)
        start = np.where(lower == upper, lower, start)
        self.parameters = Parameters(start, lower, upper, scale)

        self.owns = NO_OWN_DATA
        if inputs.predictors:
            columns = (_rows(predictor, shape, rows) for predictor in inputs.predictors)
            self.owns = np.stack(np.broadcast_arrays(self.ys.real, *columns)[1:], axis=1)
        self.missing = np.zeros((1, points), bool)
        sound = np.isfinite(self.ys)
        if inputs.predictors:
            sound &= np.isfinite(self.owns).all(axis=1)
        self.weights = self.sigma
        if self.sigma.size:
            sound &= self.sigma > 0
            self.weights = np.ones(points) / self.sigma
        if gaps is not None:
            self.missing = np.isnan(self.ys) | gaps
            if inputs.predictors:
                self.missing |= np.isnan(self.owns).any(axis=1)
            sound |= self.missing
            self.weights = np.where(self.missing, 0.0, self.weights if self.sigma.size else 1.0)

        used = points - np.count_nonzero(self.missing, axis=1)
        self.free = np.count_nonzero(lower < upper, axis=1)
        self.freedom = used - self.free
        inside = ~(start < lower) & ~(start > upper) & ~np.isinf(start) & (lower <= upper)
        # The others would make `curve_fit` raise, and so they fail alone.
        self.usable = sound.all(axis=1) & inside.all(axis=1) & (self.freedom >= 0) & (used > 0)

    def parameters_of(self, rows: Array) -> Parameters:
        start, lower, upper, scale = self.parameters
        return Parameters(some(start, rows), some(lower, rows), some(upper, rows), scale)


def some(array: Array, rows: Array) -> Array:
    """Return several fits' rows of one of a chunk's arrays, or the one that they share."""
    return array if array.ndim == 1 or len(array) <= 1 else array[rows]


def entry(array: Array, k: int) -> Array:
    """Return fit k's row of one of a chunk's arrays."""
    return array[k % len(array)]
