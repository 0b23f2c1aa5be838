"""The data of a fit, checked and made flat."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import scipy

from osculate.arrays.space import EMPTY, FLOAT, Array
from osculate.arrays.wrappers import has_units, is_tensor, on_host, plain_array
from osculate.problems.inputs import real_array, require_finite
from osculate.problems.warning import warn

MOST_ASYMMETRY = 1e-6  # Relative, of a covariance matrix. It allows for rounding to float32.
OMIT_ADVICE = " Pass nan_policy='omit' to leave out points with NaN."


def numeric(values: Any, name: str) -> Array:
    """Return float64, or complex if the values are, without a copy where that is possible."""
    if type(values) is np.ndarray and values.dtype is FLOAT:
        return values
    values = plain_array(values, name) if has_units(values) else on_host(values)
    if np.iscomplexobj(values):
        return np.asarray(plain_array(values, name), complex)
    return real_array(values, name)


def is_lazy(array: Any) -> bool:
    """Say whether this is a Dask array. Wrappers such as xarray's only look like one."""
    return hasattr(type(array), "rechunk") and hasattr(array, "__dask_graph__")


def is_labelled(x: Any) -> bool:
    """Say whether x is an object of pandas or xarray that has an index."""
    return hasattr(type(x), "loc") or hasattr(type(x), "get_loc")


def predictors(xdata: Any) -> Any:
    """Return arrays for plain numbers. Any other object goes to the model as it is."""
    if type(xdata) is np.ndarray:
        return numeric(xdata, "xdata") if xdata.dtype.kind in "fiubc" else xdata
    if has_units(xdata) or (type(xdata) is tuple and any(map(is_tensor, xdata))):
        return xdata
    if is_labelled(xdata):  # Integers would overflow, and float32 would cost the fit its digits.
        dtype = getattr(xdata, "dtype", FLOAT)
        return xdata.astype(float) if dtype.kind in "fiu" and dtype != FLOAT else xdata
    if isinstance(xdata, np.ndarray | list | tuple | range) or hasattr(xdata, "isna"):
        with suppress(ValueError):
            return numeric(xdata, "xdata")
    return xdata


def axes_of(values: Any) -> tuple[Any, ...]:
    """Return the names of an xarray's axes."""
    return tuple(values.dims) if hasattr(type(values), "dims") else ()


def aligned(values: Any, axes: tuple[Any, ...]) -> Any:
    """Put an xarray's axes in this order, if it has these very axes."""
    return values.transpose(*axes) if axes and set(axes_of(values)) == set(axes) else values


def standard_deviations(sigma: Any, ydata: Any) -> Array | None:
    if sigma is None:
        return None
    if type(sigma) is float or (type(sigma) is np.ndarray and sigma.dtype is FLOAT):
        return np.asarray(sigma)
    units = {str(one.attrs["units"]) for one in (sigma, ydata) if "units" in _attributes(one)}
    if len(units) > 1:
        raise ValueError(f"`sigma` and `ydata` differ in units: {' and '.join(sorted(units))}.")
    sigma = aligned(sigma, axes_of(ydata))
    if not has_units(sigma) and np.iscomplexobj(on_host(sigma)) and np.iscomplexobj(on_host(ydata)):
        return numeric(sigma, "sigma")  # One for each part of the data.
    return real_array(sigma, "sigma")


def proportions(successes: Any, trials: Any, sigma: Any) -> tuple[Any, Any]:
    """Return the data and the `sigma` that the binomial loss takes: k/n and 1/n."""
    if sigma is not None:
        raise ValueError("loss='binomial' takes `trials`, not `sigma`.")
    trials = real_array(1.0 if trials is None else trials, "trials")
    successes = successes if is_lazy(successes) else real_array(successes, "ydata")
    try:
        trials = (
            trials if trials.ndim < successes.ndim else np.broadcast_to(trials, successes.shape)
        )
        np.broadcast_shapes(trials.shape, successes.shape)
    except ValueError:
        raise ValueError(
            f"`trials` has shape {trials.shape}, but the data have shape {successes.shape}."
        ) from None
    if (wrong := ~((trials > 0) & (trials < np.inf))).any():
        raise ValueError(f"`trials` must be positive, but one is {trials[wrong].flat[0]:g}.")
    if not is_lazy(successes) and trials.max(initial=0) > 1 and _are_proportions(successes):
        warn(
            "loss='binomial' takes numbers of successes, but `ydata` looks like proportions: "
            "multiply it by `trials`."
        )
    return successes / trials, 1 / trials


def _are_proportions(values: Array) -> bool:
    return not (values > 1).any() and bool(((values > 0) & (values < 1)).any())


def _attributes(values: Any) -> Any:
    return values.attrs if is_labelled(values) and hasattr(values, "attrs") else ()


def protected(x: Any) -> Any:
    """Return a view that a model cannot change, as `x -= centre` would for every later call."""
    if isinstance(x, np.ndarray):
        x = x.view()
        x.setflags(write=False)
    return x


def check_finite_data(values: Any, name: str) -> None:
    if type(values) is not np.ndarray:
        if not (is_labelled(values) and hasattr(values, "dtype")) or has_units(values):
            return
        values = np.asarray(values)
    if values.dtype.kind not in "fc":
        return
    if not (values.ndim == 1 and values.dtype is FLOAT and values.dot(values) < np.inf):
        require_finite(values, name, OMIT_ADVICE)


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
    return np.asarray(on_host(x != x) if hasattr(x, "dtype") else False)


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


def kept_of(x: Any, kept: Array, count: int | None = None) -> Any:
    """Return x at some of its points: those of a mask, or else these positions among `count`.

    Of a dict or a tuple, parts of other sizes stay whole.
    """
    shape = kept.shape if count is None else (count,)

    def cut(part: Any) -> Any:
        values = predictors(part)
        order = _points_come(values, shape)
        if order and hasattr(type(part), "dims") and kept.ndim > 1:
            return values.stack(point=part.dims[: kept.ndim])[..., kept.ravel()]
        if order == "first" and count is not None:
            return getattr(values, "iloc", values)[kept]
        return values[(..., kept) if order == "last" else kept] if order else part

    if isinstance(x, dict):
        return {name: cut(part) for name, part in x.items()}
    if isinstance(x, tuple | list):
        return tuple(map(cut, x))
    if not _points_come(x, shape):
        job = "omit points" if count is None else "split the groups"
        raise ValueError(f"Cannot {job}: `xdata` does not match the shape of `ydata`, {shape}.")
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
    wrong = ~(sigma.real > 0)
    if sigma.dtype.kind == "c":
        wrong |= ~(sigma.imag > 0)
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
        if sigma.dtype.kind == "c":
            return 1 / flat(np.broadcast_to(sigma if sigma.size > 1 else sigma.item(), y.shape))
        weights = np.empty((parts, y.size))
        weights[:] = 1 / sigma.ravel()
        return weights.ravel()
    if sigma.shape != (y.size, y.size) or sigma.dtype.kind == "c":
        raise _wrong_shape(sigma, y)
    require_finite(sigma, "sigma")
    if abs(sigma - sigma.T).max() > MOST_ASYMMETRY * abs(sigma).max():
        raise ValueError("`sigma`, as a covariance matrix, must be symmetric.")
    try:
        return np.kron(np.eye(parts), scipy.linalg.cholesky(sigma, lower=True))
    except np.linalg.LinAlgError:
        raise ValueError("`sigma`, as a covariance matrix, must be positive definite.") from None


def flat(values: Array) -> Array:
    """Return a vector of real numbers: for complex values, the real parts and then the rest."""
    if values.dtype.kind == "c":
        return np.concatenate([values.real.ravel(), values.imag.ravel()])
    values = values.ravel()
    return values if values.flags.writeable else values.copy()
