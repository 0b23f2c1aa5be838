"""`curve_fit`: fit a model to data."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.optimize import OptimizeWarning

from osculate.api.inputs import choice, real_array, require_finite, starting_point
from osculate.api.observers import watch
from osculate.api.squares_options import (
    apply_options,
    checked_jacobian,
    new_setup,
    require_inside,
    verdict_fields,
)
from osculate.api.values_only import SCHEMES
from osculate.core.reasons import Reason
from osculate.fitting import data
from osculate.fitting.fit import Fit, FitError, covariance
from osculate.fitting.guesses import guesser
from osculate.fitting.parameters import Parameters, default_start
from osculate.linalg.space import Array
from osculate.squares.losses import POISSON
from osculate.squares.outcome import Outcome
from osculate.squares.solve import solve
from osculate.squares.task import Residuals, Task
from osculate.tape.trace import trace


class TooFewPointsError(ValueError, TypeError):
    """There are more parameters than data. SciPy raises a TypeError for this."""


def curve_fit(
    f: Callable[..., Any] | str,
    xdata: Any,
    ydata: Any = None,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = None,
    method: str | None = None,
    jac: Any = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    fixed: Any = None,
    progress: bool | str | None = None,
    **options: Any,
) -> Fit:
    """Fit `f(xdata, *parameters)` to `ydata`. The arguments are those of SciPy's `curve_fit`.

    Parameters
    ----------
    f : callable or str
        A function, or a formula such as "y ~ a*exp(-t/tau)", whose `xdata` may be a whole table.
    p0 : sequence or dict, optional
        The start. Parameters that it leaves out are searched for.
    sigma : number, vector or matrix, optional
        The standard deviations of the data, or their covariance.
    bounds : (lower, upper), Bounds or dict, optional
        As a dict, `{"tau": (0, None)}`.
    jac : callable or str, optional
        By default `f` is traced for exact derivatives; "2-point" turns that off.
    fixed : dict or names, optional
        Parameters to hold still, at the values given here or in `p0`.
    progress : bool or "table", optional
        By default a long fit shows a live line, on a terminal only.
    **options
        Those of `least_squares`, such as `loss`, which may also be "poisson" for counts.

    Returns
    -------
    Fit
        It unpacks as `popt, pcov`, and has `params` and `stderr` by name.

    Raises
    ------
    FitError
        A `RuntimeError`, if no minimum was found. Its `fit` holds the best point.

    Examples
    --------
    >>> t = np.arange(6.0)
    >>> fit = curve_fit(lambda t, a, tau: a * np.exp(-t / tau), t, 3 * np.exp(-t / 2), [1, 1])
    >>> round(fit.params["tau"], 9)
    2.0
    """
    if isinstance(f, str):
        from osculate.fitting.formula import bind_formula

        f, xdata, ydata, sigma = bind_formula(f, xdata, ydata, sigma, p0, bounds, fixed)
    elif ydata is None:
        raise TypeError("`ydata` is missing. Only a formula can take it from a table.")
    with np.errstate(all="ignore"):
        setup, names = _setup(f, p0, bounds, fixed)
        if method is not None:
            options["method"] = method
        given = sigma, absolute_sigma, nan_policy, options, names, jac, check_finite, full_output
        fit = quiet_fit(f, xdata, ydata, setup, *given, progress)
    if not fit["success"]:
        raise FitError(f"Optimal parameters not found: {fit.message} Best point: {fit.params}", fit)
    if "undetermined" in fit and fit.undetermined:
        warnings.warn(
            "Covariance of the parameters could not be estimated: the data do not determine "
            f"{', '.join(fit.undetermined)}.",
            OptimizeWarning,
            stacklevel=2,
        )
    return fit


def _setup(f: Any, p0: Any, bounds: Any, fixed: Any) -> tuple[Array, list[str] | None]:
    """Return the task's setup, with NaN for a start that is not given; and the names, if needed."""
    if not callable(f):
        raise TypeError(f"The model must be a function, not {f!r}.")
    if bounds is None and fixed is None and isinstance(p0, np.ndarray | list | tuple):
        return new_setup(starting_point(p0, "p0").ravel(), None), None
    given = Parameters(f, p0, bounds, fixed)
    if max(given.start.ndim, given.lower.ndim, given.upper.ndim) > 1:
        raise ValueError("`p0` and `bounds` must have one number for each parameter.")
    if p0 is not None and not isinstance(p0, Mapping):
        require_finite(given.start, "p0")
    return new_setup(given.start, (given.lower, given.upper), given.names), given.names


def quiet_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    setup: Array,
    sigma: Any,
    absolute_sigma: bool,
    nan_policy: str | None,
    options: dict[str, Any],
    names: list[str] | None,
    jac: Any = None,
    check_finite: bool | None = None,
    full_output: bool = False,
    progress: bool | str | None = False,
) -> Fit:
    """Like `curve_fit`, but a failure is returned. `names` is None only for a plain, full start."""
    unknown = None
    if names is not None:
        require_inside(setup, names)
        if np.isnan(setup[0]).any():
            unknown = np.isnan(setup[0])
            setup[0] = np.where(unknown, default_start(*setup[1:3]), setup[0])
    x, y, sigma = _data(xdata, ydata, sigma, check_finite, nan_policy)
    if y.ndim == 0:  # One target for however many values the model gives.
        y = np.full(np.shape(f(x, *setup[0])), y)
    curve = data.Curve(f, x, y)
    task = Task(Residuals(curve, data.flat(y), data.weights_from(sigma, y)), setup)
    if options:
        apply_fit_options(task, options)
    if callable(jac):
        layout = np.transpose if options.get("col_deriv") else np.asarray
        task.jacobian = checked_jacobian(lambda parameters: layout(jac(x, *parameters)), task)
    elif jac is not None:
        task.scheme = choice(jac, SCHEMES, "`jac`")
    elif y.dtype.kind != "c" and task.relative_step is None:
        task.tape = trace(lambda tape: f(curve.x, *tape.parameters), setup.shape[1], y.shape)
    observer = watch(task, progress)
    try:
        return fit_task(task, absolute_sigma, unknown, names, full_output)
    finally:
        if observer:
            observer.close()


def _data(
    xdata: Any, ydata: Any, sigma: Any, check_finite: bool | None, nan_policy: str | None
) -> tuple[Any, Array, Array | None]:
    x, y = data.predictors(xdata), data.numeric(ydata, "ydata")
    sigma = None if sigma is None else real_array(sigma, "sigma")
    if nan_policy is not None:
        data.check_nan_policy(nan_policy, x, y)
    if nan_policy == "omit":
        x, y, sigma = data.without_nan(x, y, sigma)
    if y.size == 0:
        raise ValueError("`ydata` must not be empty.")
    data.check_finite_data(y, "ydata")
    if check_finite is not False:
        data.check_finite_data(x, "xdata")
    return x, y, sigma


def apply_fit_options(task: Task, given: dict[str, Any]) -> None:
    """Take `least_squares`' options, and those of `leastsq` that SciPy's default passes on."""
    if "args" in given:
        raise ValueError(
            "`args` is not supported: bind extra values with a lambda, or use `fixed`."
        )
    options = {k: v for k, v in given.items() if k not in ("col_deriv", "factor", "verbose")}
    if maxfev := options.pop("maxfev", None):
        options["max_nfev"] = maxfev
    if epsfcn := options.pop("epsfcn", None):
        options["diff_step"] = math.sqrt(epsfcn)
    if (diag := options.pop("diag", None)) is not None:
        options["x_scale"] = 1 / real_array(diag, "diag")
    apply_options(task, task.residuals.target, **options)
    task.matrix_free = False  # The covariance needs the Jacobian's factor in any case.
    if task.loss.kind == POISSON:
        check_counts(task.residuals.target, task.residuals.weight.size > 0)


def check_counts(counts: Array, has_sigma: bool) -> None:
    if has_sigma:
        raise ValueError("loss='poisson' takes no `sigma`: the counts give their own variance.")
    if (counts < 0).any():
        raise ValueError(
            f"loss='poisson' needs counts of zero or more, but one is {counts.min():g}."
        )


def require_enough_points(size: int, points: int) -> None:
    if size > points:
        raise TooFewPointsError(
            f"The number of func parameters={size} must not exceed the number of data "
            f"points={points}: there are too few points for this model."
        )


def fit_task(
    task: Task, absolute: bool, unknown: Array | None, names: list[str] | None, full: bool = False
) -> Fit:
    """Solve a task whose model is a `Curve`. `unknown` marks the starts that were not given."""
    setup, points = task.setup, task.residuals.count
    size = setup.shape[1] if names is None else int(np.sum(setup[1] < setup[2]))
    require_enough_points(size, points)
    if unknown is None:
        outcome = solve(task, guesser(task))
    else:
        from osculate.fitting.unaided import solve_unaided

        outcome = solve_unaided(task, unknown)
    if outcome.reason == Reason.INTERRUPTED:
        raise KeyboardInterrupt
    if not outcome.cost < math.inf:
        outcome.message = (
            "The model, or its derivative, is not finite at the start; give another `p0`, "
            "or look for NaN in `xdata`."
        )
    absolute = absolute or task.loss.kind == POISSON
    x, spread = outcome.x.copy(), covariance(task, outcome, points - size, absolute)
    fields = verdict_fields(task, outcome)
    fit = Fit(
        fields,
        x=x,
        covariance=spread,
        fun=outcome.residuals,
        dof=points - size,
        absolute_sigma=absolute,
    )
    fit.__dict__.update(
        task=task, unpacked=(x, spread, *_details(fit, outcome)) if full else (x, spread)
    )
    if names is not None:
        fit["names"] = names
    if not (outcome.regular and (absolute or points > size)):
        fit["undetermined"] = fit.undetermined
    return fit


def _details(fit: Fit, outcome: Outcome) -> tuple[dict[str, Any], str, int]:
    """Return the rest of SciPy's `full_output`, in MINPACK's layout."""
    details = {"nfev": fit.nfev, "fvec": fit.fun, "ipvt": np.arange(len(fit.x))}
    if outcome.triangle is not None:
        details |= {
            "fjac": outcome.triangle[:, :-1].T.copy(),
            "qtf": outcome.triangle[:, -1].copy(),
        }
    return details, fit.message, fit.status
