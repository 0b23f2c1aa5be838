"""One fit, from checked arguments to a `Fit`, for `curve_fit` and `fit_many`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from osculate.api.observers import watch
from osculate.api.squares_options import (
    apply_options,
    checked_jacobian,
    require_gtol,
    require_inside,
    verdict_fields,
)
from osculate.arrays.space import Array
from osculate.derivatives.differences import SCHEMES
from osculate.fitting.fit import Fit
from osculate.fitting.parameters import default_start
from osculate.problems import data
from osculate.problems.bounds import is_free
from osculate.problems.inputs import choice, real_array, suggestion
from osculate.problems.losses import POISSON
from osculate.sensitivity.covariance import estimate
from osculate.sensitivity.quality import witnesses
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.ranges import require_data_range
from osculate.solvers.squares.task import Residuals, Task
from osculate.solvers.squares.vectors import BOUNDS, LOWER, START, UPPER
from osculate.starts.guesses import guesser
from osculate.starts.recovery import solve
from osculate.tape.trace import trace

# Options of `least_squares` and `leastsq`, and those of them that change nothing here.
OPTIONS = {
    *("method", "loss", "f_scale", "ftol", "xtol", "gtol", "x_scale", "diff_step", "max_nfev"),
    *("tr_solver", "tr_options", "maxfev", "epsfcn", "diag"),
}
WITHOUT_EFFECT = ("col_deriv", "factor", "verbose", "workers", "jac_sparsity")


class TooFewPointsError(ValueError, TypeError):
    """There are more parameters than data. SciPy raises a TypeError for this."""


def quiet_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    setup: Array,
    names: list[str] | None,
    *,
    sigma: Any,
    absolute_sigma: bool,
    nan_policy: str | None,
    options: dict[str, Any],
    jac: Any,
    check_finite: bool | None = None,
    full_output: bool = False,
    progress: bool | str | None = False,
    callback: Any = None,
) -> Fit:
    """Like `curve_fit`, but a failure is returned. `names` is None only for a plain, full start."""
    unknown = None
    if names is not None:
        require_inside(setup, names)
        if np.isnan(setup[START]).any():
            unknown = np.isnan(setup[START])
            setup[START] = np.where(unknown, default_start(*setup[BOUNDS]), setup[START])
    x, y, sigma = _data(xdata, ydata, sigma, check_finite, nan_policy)
    if y.ndim == 0:  # One target for however many values the model gives.
        y = np.full(np.shape(f(x, *setup[START])), y)
    curve = data.Curve(f, x, y)
    if y.ndim > 1:
        curve.axes = data.axes_of(ydata)
    task = Task(Residuals(curve, data.flat(y), data.weights_from(sigma, y)), setup)
    if options:
        apply_fit_options(task, options)
    if callable(jac):
        layout = np.transpose if options.get("col_deriv") else np.asarray
        task.jacobian = checked_jacobian(lambda parameters: layout(jac(x, *parameters)), task)
    elif jac is not None:
        task.scheme = choice(jac, SCHEMES, "`jac`")
    elif y.dtype.kind != "c" and task.relative_step is None:
        task.tape = trace(lambda tape: curve.at(curve.x, tape.parameters), setup.shape[1], y.shape)
    observer = watch(task, progress, callback)
    try:
        return fit_task(task, absolute_sigma, unknown, names, full_output)
    finally:
        if observer:
            observer.close()


def _data(
    xdata: Any, ydata: Any, sigma: Any, check_finite: bool | None, nan_policy: str | None
) -> tuple[Any, Array, Array | None]:
    x, y = data.predictors(xdata), data.numeric(ydata, "ydata")
    sigma = data.standard_deviations(sigma, ydata)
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
    options = {name: value for name, value in given.items() if name not in WITHOUT_EFFECT}
    for name in options.keys() - OPTIONS:
        raise TypeError(f"Unknown keyword {name!r}.{suggestion(name, sorted(OPTIONS))}")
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
    size = setup.shape[1] if names is None else int(np.sum(setup[LOWER] < setup[UPPER]))
    require_enough_points(size, points)
    require_data_range(task.residuals)
    if unknown is None:
        outcome = solve(task, guesser(task))
    else:
        from osculate.starts.unaided import solve_unaided

        outcome = solve_unaided(task, unknown)
    if not outcome.cost < math.inf:
        outcome.message = (
            "The model, or its derivative, is not finite at the start; give another `p0`, "
            "or look for NaN in `xdata`, or masked entries in the model's own arrays."
        )
    if task.tolerances is not None:
        gradient = outcome.slopes()[0]
        free = is_free(outcome.x, gradient, *setup[BOUNDS])
        require_gtol(task, outcome, float(abs(gradient * free).max()))
    absolute = absolute or task.loss.kind == POISSON
    x, (spread, uncertainty) = outcome.x.copy(), estimate(task, outcome, size, absolute)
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
        task=task,
        uncertainty=uncertainty,
        witnesses=witnesses(task.residuals.target).copy(),
        unpacked=(x, spread, *_details(fit, outcome)) if full else (x, spread),
    )
    if names is not None:
        fit["names"] = names
    if not (outcome.regular and uncertainty.variance < math.inf):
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
