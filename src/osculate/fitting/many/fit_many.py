"""`fit_many`: one model, fitted to every trace of an array."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from osculate.api.squares_options import checked_start
from osculate.arrays.wrappers import has_units
from osculate.compiled.threads import core_count
from osculate.fitting.arguments import Arguments, as_the_loss_needs, require_enough_points
from osculate.fitting.many.batch import Batch, Plan
from osculate.fitting.many.chunks import Inputs
from osculate.fitting.many.fits import Fits
from osculate.fitting.many.rows import CHI_SQUARED, REASON, parts_of, row_width
from osculate.fitting.many.stacks import Values, as_traces
from osculate.fitting.parameters import NamedParameters
from osculate.formula.layout import TiedModel
from osculate.problems import data
from osculate.problems.inputs import bound_arrays, require_finite
from osculate.problems.losses import LOSSES
from osculate.problems.parameters import Parameters

MOST_PREDICTORS = 200  # An x with more rows than this has one for each fit.


def fit_many(
    model: Callable[..., Any] | str,
    x: Any,
    ys: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    bounds: Any = None,
    *,
    fixed: Any = None,
    tied: Mapping[str, str] | None = None,
    trials: Any = None,
    nan_policy: str | None = None,
    jac: Any = None,
    axis: int | tuple[int, ...] | None = None,
    workers: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Fits:
    """Fit `model(x, *parameters)` to each trace along the last axis of `ys`, on every core.

    Each fit gets the answer of `curve_fit`, whose arguments these are. `x`, `p0`, `sigma`, `bounds`
    and fixed values are shared, or have the leading axes of `ys` too. A trace that cannot be
    fitted fails alone, with its `reason`.

    Parameters
    ----------
    ys : array, memory map or Dask array
        For a Dask array the results are lazy.
    axis : int or tuple, optional
        The axes of `ys` that one fit spans. By default it is the last; or the last two, if the
        model gives an image; or the first, if only that has the length of the model's values.
    workers : int, optional
        The number of threads. It does not change the answers.
    progress : bool, optional
        By default a bar appears after a second, on a terminal or in a notebook.

    Examples
    --------
    >>> t = np.arange(5.0)
    >>> fit_many(lambda t, a, b: a * t + b, t, [2 * t + 1, 3 * t - 1], [1, 0]).x.round(9)
    array([[ 2.,  1.],
           [ 3., -1.]])
    """
    if data.axes_of(sigma):
        sigma = data.standard_deviations(sigma, ys)
    ys, table = _array(ys, "ys", True), x
    if isinstance(model, str):
        from osculate.formula.model import bind_formula

        model, x, ys, sigma = bind_formula(model, x, ys, sigma, p0, bounds, fixed, tied)
    ys, sigma = as_the_loss_needs(options.get("loss"), ys, sigma, trials, table)
    if ys.ndim == 0 or ys.shape[-1] == 0:
        raise ValueError("`ys` must have its points along a last axis that is not empty.")
    if workers is not None and workers != -1 and not workers >= 1:
        raise ValueError(f"`workers` must be a number of threads, or -1 for all, not {workers!r}.")
    given = NamedParameters(model, p0, bounds, fixed, tied=tied)
    model = _with_ties(model, given, tied) if tied else model
    sigma = np.empty(0) if sigma is None else np.atleast_1d(sigma) if np.isscalar(sigma) else sigma
    sigma = _array(sigma, "sigma", ys.dtype.kind == "c")
    values = partial(_values_or_none, model, len(given.names))
    x, ys, sigma = as_traces(values, x, ys, sigma, axis)
    x, predictors = _split_predictors(values, x, ys)
    inputs = Inputs(ys, sigma, given.start, given.lower, given.upper, predictors)
    _check(inputs, given, x, nan_policy, options)
    plan = Plan(
        model,
        data.protected(x),
        given.names,
        Arguments(None, absolute_sigma, nan_policy, options, jac),
    )
    if data.is_lazy(ys):
        rows, untraced = _lazily(plan, inputs), _obstacle_for_lazy(plan, inputs)
    else:
        threads = core_count() if workers in (None, -1) else workers
        rows = _with_progress(batch := Batch(plan, inputs), int(threads or 1), progress)
        untraced = batch.problem.untraced
    found, errors, covariances = parts_of(rows, len(given.names))
    reasons, chi_squared = rows[..., REASON].astype(np.int8), rows[..., CHI_SQUARED]
    ties = {name: str(tie) for name, tie in (tied or {}).items()}
    return Fits(given.names, found, errors, chi_squared, reasons, covariances, ties, untraced)


def _values_or_none(model: Any, size: int, x: Any) -> Any:
    """Call the model, only to see what it makes of this x."""
    with np.errstate(all="ignore"), suppress(Exception):
        return np.asarray(model(data.protected(x), *np.ones(size)))
    return None


def _obstacle_for_lazy(plan: Plan, inputs: Inputs) -> str | None:
    """Trace the model on blank data, so that no block is computed for it."""
    ones = np.ones(inputs.ys.shape[-1], inputs.ys.dtype)
    known = (np.ones(len(plan.names)) if data.is_lazy(one) else one for one in inputs[2:5])
    start, lower, upper = (one.reshape(-1, one.shape[-1])[0] for one in known)
    blank = Inputs(
        ones[None], np.empty(0), start, lower, upper, (ones.real,) * len(inputs.predictors)
    )
    return Batch(plan, blank).problem.untraced


def _with_ties(model: Any, given: NamedParameters, tied: Mapping[str, str]) -> Any:
    """Return the model that computes its tied parameters, and hold those in `given`."""
    whole = TiedModel(model, given.names, tied)
    for name in tied:
        j = given.names.index(name)
        if np.isfinite(given.lower[..., j]).any() or np.isfinite(given.upper[..., j]).any():
            raise ValueError(f"{name} is tied, so only `curve_fit` can keep it within bounds.")
        given.start[..., j] = given.lower[..., j] = given.upper[..., j] = 1.0
    return whole


def _array(values: Any, name: str, may_be_complex: bool = False) -> Any:
    """Leave large arrays where and as they are."""
    if data.axes_of(values):
        values = values.data
    if not (isinstance(values, np.ndarray) or data.is_lazy(values)) or has_units(values):
        values = data.numeric(values, name)
    if values.dtype.kind not in ("fiubc" if may_be_complex else "fiub"):
        raise ValueError(f"`{name}` cannot be an array of {values.dtype}.")
    return values


def _split_predictors(values: Values, x: Any, ys: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return `Plan.x`, and the predictors that differ from fit to fit."""
    if isinstance(x, tuple) and any(getattr(part, "ndim", 0) == ys.ndim > 1 for part in x):
        parts = tuple(_array(part if np.ndim(part) else [part], "x") for part in x)
        if all(_broadcasts(part.shape, ys.shape) for part in parts):
            return True, parts
    if np.ndim(ys) > 1 and len(data.axes_of(x)) > 1:
        x = x.data
    if not (data.is_lazy(x) or (isinstance(x, np.ndarray) and x.ndim > 1)):
        x = data.predictors(x)
    if not (data.is_lazy(x) or isinstance(x, np.ndarray)):
        return x, ()
    extra = x.ndim - ys.ndim
    if ys.ndim == 1 or extra not in (0, 1) or not _broadcasts(x.shape[extra:], ys.shape):
        return data.predictors(np.asarray(x) if data.is_lazy(x) else x), ()
    if x.ndim == 2 and (len(x) <= MOST_PREDICTORS or x.shape[1] == 1):
        # A row for each fit, or for each predictor? The model knows.
        shared = data.protected(data.predictors(np.asarray(x)))
        if np.shape(values(shared)) == ys.shape[-1:]:
            return shared, ()
    return bool(extra), tuple(_array(x, "x")) if extra else (_array(x, "x"),)


def _broadcasts(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(one in (1, other) for one, other in pairs)


def _check(
    inputs: Inputs, given: NamedParameters, x: Any, nan_policy: Any, options: dict[str, Any]
) -> None:
    """Refuse what is wrong with every fit. What is wrong with one makes only that one fail."""
    ys, sigma = inputs[:2]
    for name, array in zip(("sigma", "p0", "bounds", "bounds"), inputs[1:5], strict=True):
        last = ys.shape[-1] if name == "sigma" else len(given.names)
        if array.shape != (0,) and not _broadcasts(array.shape, (*ys.shape[:-1], last)):
            raise ValueError(
                f"`{name}` has shape {array.shape}; it must be shared, {(last,)}, "
                f"or given for each fit, {(*ys.shape[:-1], last)}."
            )
    data.check_nan_policy(nan_policy, x, np.empty(0))
    if nan_policy != "omit":
        data.check_finite_data(x, "x")
        if sigma.ndim == 1 and not data.is_lazy(sigma):
            data.check_sigma(sigma)
    if given.start.ndim == 1 and np.isinf(given.start).any():
        require_finite(given.start, "p0")
    if isinstance(loss := options.get("loss"), str) and loss in LOSSES:
        LOSSES[loss].check(np.empty(0), sigma.size > 0)
    if given.lower.ndim == given.upper.ndim == 1:
        bound_arrays(given.lower, given.upper, given.lower.shape, given.names)
        require_enough_points(int(np.sum(given.lower < given.upper)), ys.shape[-1])
        if given.start.ndim == 1:
            checked_start(Parameters(given.start, given.lower, given.upper), given.names)


def _with_progress(batch: Batch, threads: int, progress: bool | None) -> Any:
    if progress is None:
        progress = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    with np.errstate(all="ignore"):
        if progress:
            from tqdm import tqdm

            with tqdm(total=batch.count, unit=" fits", delay=1.0, leave=False) as bar:
                rows = batch.run(threads, bar.update)
        else:
            rows = batch.run(threads, lambda count: None)
    if batch.error and not batch.any_fitted:  # Then the fault is not one trace's.
        raise batch.error
    return rows


def _fit_block(plan: Plan, *blocks: Any) -> Any:
    with np.errstate(all="ignore"):  # Dask runs one block on each core already.
        return Batch(plan, Inputs._make((*blocks[:5], blocks[5:]))).run(1, lambda count: None)


def _lazily(plan: Plan, inputs: Inputs) -> Any:
    import dask.array as da

    ys = inputs.ys.rechunk({-1: -1})
    axes, operands = [f"axis{k}" for k in range(ys.ndim - 1)], []
    for k, array in enumerate((ys, *inputs[1:5], *inputs.predictors)):
        array = array.reshape((1,) * (ys.ndim - array.ndim) + array.shape)
        sizes = zip(array.shape[:-1], ys.chunks, strict=False)
        chunks = (*(1 if size == 1 else chunk for size, chunk in sizes), -1)
        operands += [da.asarray(array).rechunk(chunks), (*axes, f"last{k}")]
    width = row_width(len(plan.names))
    layout = {"new_axes": {"row": width}, "concatenate": True, "meta": np.empty((0,) * ys.ndim)}
    return da.blockwise(partial(_fit_block, plan), (*axes, "row"), *operands, **layout)
