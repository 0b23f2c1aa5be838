"""Turn a stack of images into the traces that `fit_many` works on, with no copy where possible."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from osculate.problems import data

MOST_COORDINATES = 4  # Arrays of an image's shape. An x with more has one for each fit.
Values = Callable[[Any], Any]  # The model as a function of x alone; it gives None if it fails.


def as_traces(values: Values, x: Any, ys: Any, sigma: Any, axis: Any) -> tuple[Any, Any, Any]:
    """Return x, ys and sigma with each fit's points along one last axis."""
    if axis is None:
        axes = _spanned(values, x, ys.shape)
    else:
        axes = normalize_axis_tuple(axis, ys.ndim, "axis")
    if axes == (ys.ndim - 1,):
        return x, ys, sigma
    own = tuple(ys.shape[k] for k in axes)

    def laid_out(array: Any) -> Any:
        if np.ndim(array) == ys.ndim:
            array = np.moveaxis(array, axes, range(-len(axes), 0))
        if np.shape(array)[-len(axes) :] != own:
            return array
        return array.reshape(*array.shape[: -len(axes)], math.prod(own))

    if np.shape(sigma) != (0,):
        sigma = laid_out(sigma)
    if len(axes) == 1:
        return laid_out(x) if getattr(x, "shape", None) == ys.shape else x, laid_out(ys), sigma
    # Flat coordinates let single points be left out, if the model takes them.
    whole = data.predictors(x)
    if isinstance(whole, np.ndarray) and whole.shape[-len(own) :] == own:
        flat = whole.reshape(*whole.shape[: -len(own)], -1)
        found = values(flat)
        if found is not None and np.array_equal(found, np.ravel(values(whole)), equal_nan=True):
            return flat, laid_out(ys), sigma
    return x, laid_out(ys), sigma


def _spanned(values: Values, x: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the axes of `ys` that the model's values span. It is called only if x leaves doubt."""
    last = (len(shape) - 1,)
    parts = x if isinstance(x, tuple | list) and np.ndim(x[:1]) > 1 else [x]
    shapes = [np.shape(part) for part in parts if isinstance(part, np.ndarray | list | range)]
    size = sum(map(math.prod, shapes))
    is_image = len(shape) > 2 and any(len(one) > 1 for one in shapes)
    is_image = is_image and size <= MOST_COORDINATES * math.prod(shape[-2:])
    is_first = len(shape) > 1 and any(one[-1:] == shape[:1] != shape[-1:] for one in shapes)
    found = np.shape(values(data.predictors(x))) if is_image or is_first else ()
    if is_image and found == shape[-2:]:
        return len(shape) - 2, *last
    return (0,) if is_first and found == shape[:1] else last
