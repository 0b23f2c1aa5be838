"""The data of a fit, checked and made flat, and the model as a function of its parameters."""

import re
from collections.abc import Callable, Iterator
from functools import update_wrapper
from typing import Any

import numpy as np
from scipy.linalg import LinAlgError, cholesky

from osculate.api.inputs import real_array, require_finite
from osculate.linalg.space import EMPTY, FLOAT, Array

OMIT_ADVICE = " Pass nan_policy='omit' to leave out points with NaN."


def numeric(values: Any, name: str) -> Array:
    """Return float64, or complex if the values are, without a copy where that is possible."""
    if type(values) is np.ndarray and values.dtype is FLOAT:
        return values
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(np.result_type(values.dtype, float)), np.nan)
    return np.asarray(values, complex) if np.iscomplexobj(values) else real_array(values, name)


def predictors(xdata: Any) -> Any:
    """Return arrays for what is array-like. Any other object goes to the model as it is."""
    if isinstance(xdata, np.ndarray) and xdata.dtype.kind in "fiubc":
        return numeric(xdata, "xdata")
    if isinstance(xdata, list | tuple | range) or (hasattr(xdata, "to_numpy") and xdata.ndim == 1):
        try:
            return numeric(xdata, "xdata")
        except ValueError:
            return xdata
    return xdata


def protected(x: Any) -> Any:
    """Return a view that a model cannot change, as `x -= centre` would for every later call."""
    if isinstance(x, np.ndarray):
        x = x.view()
        x.setflags(write=False)
    return x


def check_finite_data(values: Any, name: str, advice: str = OMIT_ADVICE) -> None:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "fc":
        return
    if not (values.ndim == 1 and values.dtype is FLOAT and values.dot(values) < np.inf):
        require_finite(values, name, advice)


def check_nan_policy(policy: Any, x: Any, y: Any) -> None:
    if policy == "propagate":
        raise ValueError("`nan_policy='propagate'` is not supported by this function.")
    if policy not in ("raise", "omit", None):
        raise ValueError("nan_policy must be one of {'raise', 'omit', None}.")
    if policy == "raise" and (np.isnan(y).any() or any(_nan_in(part).any() for part in _parts(x))):
        raise ValueError(f"The input contains nan values.{OMIT_ADVICE}")


def _parts(x: Any) -> Iterator[Any]:
    """Yield x, or else each predictor of a dict or of a tuple that makes no single array."""
    if isinstance(x, dict | tuple | list):
        yield from map(predictors, x.values() if isinstance(x, dict) else x)
    else:
        yield x


def _nan_in(x: Any) -> Array:
    if hasattr(x, "isna"):
        return np.asarray(x.isna())
    return np.asarray(x != x if isinstance(x, np.ndarray) else False)


def _points_come(x: Any, shape: tuple[int, ...]) -> str | None:
    """Say whether x has its points "last", "first" (as a table does), or nowhere to be seen."""
    if isinstance(x, np.ndarray) and x.shape[x.ndim - len(shape) :] == shape:
        return "last"
    return "first" if getattr(x, "shape", ())[: len(shape)] == shape else None


def gaps_in(x: Any, shape: tuple[int, ...]) -> Array:
    """Mark the points, laid out in this shape, at which some predictor is NaN."""
    gaps = np.zeros(shape, bool)
    for part in _parts(x):
        order, nan = _points_come(part, shape), _nan_in(part)
        if order == "last":
            gaps |= nan.reshape(-1, *shape).any(axis=0)
        elif order and nan.any():
            gaps |= nan.reshape(*shape, -1).any(axis=-1)
    return gaps


def kept_of(x: Any, kept: Array) -> Any:
    """Return x at some of its points. Of a dict or a tuple, parts of other sizes stay whole."""

    def cut(part: Any) -> Any:
        order = _points_come(predictors(part), kept.shape)
        return predictors(part)[(..., kept) if order == "last" else kept] if order else part

    if isinstance(x, dict):
        return {name: cut(part) for name, part in x.items()}
    if isinstance(x, tuple | list):
        return tuple(map(cut, x))
    if not _points_come(x, kept.shape):
        raise ValueError(
            f"Cannot omit points: `xdata` does not match the shape of `ydata`, {kept.shape}."
        )
    return cut(x)


def without_nan(x: Any, y: Array, sigma: Array | None) -> tuple[Any, Array, Array | None]:
    """Leave out each point where x or y is NaN, and its sigma."""
    missing = np.isnan(y) | gaps_in(x, y.shape)
    if not missing.any():
        return x, y, sigma
    if missing.all():
        raise ValueError("Every point has a NaN, so none is left to fit.")
    x = kept_of(x, ~missing)
    if sigma is not None and sigma.shape == y.shape:
        sigma = sigma[~missing]
    elif sigma is not None and sigma.shape == (y.size, y.size):
        sigma = sigma[np.ix_(~missing.ravel(), ~missing.ravel())]
    elif sigma is not None and sigma.size != 1:
        raise _wrong_shape(sigma, y)
    return x, y[~missing], sigma


def check_sigma(sigma: Array) -> None:
    wrong = ~(sigma > 0)
    if wrong.any():
        index = np.unravel_index(np.argmax(wrong), sigma.shape)
        place = f"[{', '.join(map(str, index))}]" if index else ""
        raise ValueError(
            f"`sigma` must be positive, but sigma{place} is {sigma[index]}. "
            "For counts with empty bins, use loss='poisson' and no sigma."
        )


def _wrong_shape(sigma: Array, y: Array) -> ValueError:
    return ValueError(f"`sigma` has shape {sigma.shape}, but `ydata` has shape {y.shape}.")


def weights_from(sigma: Array | None, y: Array) -> Array:
    """Return 1/sigma for each real number in y, or the Cholesky factor of their covariance."""
    if sigma is None:
        return EMPTY
    parts = 1 + (y.dtype.kind == "c")
    if sigma.size == 1 or sigma.shape == y.shape:
        check_sigma(sigma)
        return np.tile(
            np.broadcast_to(1 / (sigma if sigma.size > 1 else sigma.item()), y.shape).ravel(), parts
        )
    if sigma.shape != (y.size, y.size):
        raise _wrong_shape(sigma, y)
    require_finite(sigma, "sigma")
    if abs(sigma - sigma.T).max() > 1e-6 * abs(sigma).max():
        raise ValueError("`sigma`, as a covariance matrix, must be symmetric.")
    try:
        return np.kron(np.eye(parts), cholesky(sigma, lower=True))
    except LinAlgError:
        raise ValueError("`sigma`, as a covariance matrix, must be positive definite.") from None


def flat(values: Array) -> Array:
    """Return a vector of real numbers: for complex values, the real parts and then the rest."""
    if values.dtype.kind == "c":
        return np.concatenate([values.real.ravel(), values.imag.ravel()])
    values = values.ravel()
    return values if values.flags.writeable else values.copy()


class _OnCopy:
    """A model that writes to its x, and so gets a new one at every call."""

    def __init__(self, model: Callable[..., Any]) -> None:
        update_wrapper(self, model)
        self.model = model

    def __call__(self, x: Any, *parameters: Any) -> Any:
        return self.model(x.copy(), *parameters)


class Curve:
    """The model at the data's x, as a function of a vector of parameters."""

    def __init__(self, model: Callable[..., Any], x: Any, y: Array) -> None:
        self.model, self.x = model, protected(x)
        self.shape, self.is_complex = y.shape, y.dtype.kind == "c"

    def __call__(self, parameters: Array) -> Array:
        try:
            values = self.model(self.x, *parameters)
        except (ValueError, TypeError) as error:
            if not (isinstance(self.x, np.ndarray) and re.search("read-?only", str(error))):
                raise
            self.model = self.model if type(self.model) is _OnCopy else _OnCopy(self.model)
            values = self.model(self.x, *parameters)
        plain = type(values) is np.ndarray and values.dtype is FLOAT and not self.is_complex
        if plain and values.shape == self.shape:
            return values.ravel()
        values = self._shaped(np.asarray(values))
        if parameters.dtype.kind == "c":  # A complex step.
            return values.ravel()
        if values.dtype.kind == "c" and not self.is_complex:
            raise ValueError(
                "The model gives complex values but `ydata` is real. Make `ydata` complex, or "
                "return the part that was measured."
            )
        return flat(values.astype(complex if self.is_complex else float))

    def _shaped(self, values: Array) -> Array:
        if values.dtype.kind not in "fiubc":
            raise ValueError(f"The model must return numbers, but it gave {values.dtype}.")
        if values.size == np.prod(self.shape) and min(values.ndim, len(self.shape)) == 1:
            return values
        try:
            return np.broadcast_to(values, self.shape)
        except ValueError:
            raise ValueError(
                f"The lengths do not match: the model gives shape {values.shape} for `xdata`, "
                f"but `ydata` has shape {self.shape}."
            ) from None
