"""One fit, from checked arguments to a `Fit`, for `curve_fit` and `fit_many`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from osculate.api.squares_observer import watch
from osculate.api.squares_options import (
    apply_options,
    checked_jacobian,
    checked_start,
    require_gtol,
    verdict_fields,
)
from osculate.arrays.space import Array
from osculate.derivatives.differences import SCHEMES
from osculate.fitting.fit import Fit
from osculate.fitting.flat_bounds import with_flat_bounds_held
from osculate.fitting.parameters import with_defaults
from osculate.problems import data
from osculate.problems.inputs import choice, real_array, suggestion
from osculate.problems.losses import Binomial
from osculate.problems.parameters import Parameters
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.sensitivity.covariance import Uncertainty, estimate
from osculate.sensitivity.quality import witnesses
from osculate.solvers.squares.options import DEFAULTS, Options
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.ranges import require_data_range
from osculate.starts.guesses import guesser
from osculate.starts.recovery import solve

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
    parameters: Parameters,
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
        parameters, unknown = with_defaults(checked_start(parameters, names))
    x, y, sigma = checked_data(xdata, ydata, sigma, check_finite, nan_policy)
    if y.ndim == 0:  # One target for however many values the model gives.
        y = np.full(np.shape(f(x, *parameters.start)), y)
    curve = data.Curve(f, x, y)
    if y.ndim > 1:
        curve.axes = data.axes_of(ydata)
    problem = SquaresProblem(
        Residuals(curve, data.flat(y), data.weights_from(sigma, y)), parameters
    )
    chosen = apply_fit_options(problem, options) if options else DEFAULTS
    choose_derivatives(problem, jac, bool(options.get("col_deriv")))
    chosen, observer = watch(problem, chosen, progress, callback)
    try:
        return fit_problem(problem, chosen, absolute_sigma, unknown, names, full_output)
    finally:
        if observer:
            observer.close()


def as_the_loss_needs(
    loss: Any, ydata: Any, sigma: Any, trials: Any, table: Any
) -> tuple[Any, Any]:
    """Return `ydata` and `sigma`, which the binomial loss takes as proportions."""
    if isinstance(loss, str) and loss.lower() == Binomial.name:
        from osculate.formula.model import column_or

        return data.proportions(ydata, column_or(trials, table, "trials"), sigma)
    if trials is not None:
        raise ValueError("`trials` needs loss='binomial'.")
    return ydata, sigma


def choose_derivatives(problem: SquaresProblem, jac: Any, by_column: bool = False) -> None:
    """Use the caller's Jacobian or scheme, or else trace the model."""
    curve: Any = problem.residuals.model
    if callable(jac):
        layout = np.transpose if by_column else np.asarray
        problem.jacobian = checked_jacobian(lambda point: layout(jac(curve.x, *point)), problem)
    elif jac is not None:
        problem.scheme = choice(jac, SCHEMES, "`jac`")
    elif problem.relative_step is None:
        problem.trace(curve.as_call())


def checked_data(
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


def apply_fit_options(problem: SquaresProblem, given: dict[str, Any]) -> Options:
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
    chosen = apply_options(problem, problem.residuals.target, **options)
    problem.loss.check(problem.residuals.target, problem.residuals.weight.size > 0)
    problem.loss = problem.loss.with_weights(problem.residuals.weight)
    return chosen


def require_enough_points(size: int, points: int) -> None:
    if size > points:
        raise TooFewPointsError(
            f"The number of func parameters={size} must not exceed the number of data "
            f"points={points}: there are too few points for this model."
        )


def fit_problem(
    problem: SquaresProblem,
    options: Options,
    absolute: bool,
    unknown: Array | None,
    names: list[str] | None,
    full: bool = False,
    first: Outcome | None = None,
) -> Fit:
    """Solve a problem whose model is a `Curve`. `unknown` marks the starts that were not given.

    `first` is the outcome of the run from the start, if that is over already.
    """
    size = (
        len(problem.parameters.start) if names is None else int(np.sum(problem.parameters.movable))
    )
    require_enough_points(size, problem.residuals.count)
    require_data_range(problem.residuals)
    outcome = solved(problem, options, unknown, first)
    finish(problem, options, outcome)
    absolute = absolute or problem.loss.is_absolute
    spread, uncertainty = estimate(problem, outcome, size, absolute)
    if names is not None:  # Else there are no bounds.
        spread, uncertainty = with_flat_bounds_held(problem, outcome, spread, uncertainty)
    fit = new_fit(problem, options, outcome, spread, uncertainty, size, absolute, full)
    if names is not None:
        fit["names"] = names
    if not (outcome.full_rank and uncertainty.variance < math.inf):
        fit["undetermined"] = fit.undetermined
    return fit


def solved(
    problem: SquaresProblem, options: Options, unknown: Array | None, first: Outcome | None = None
) -> Outcome:
    if unknown is None or not unknown.any():
        return solve(problem, options, guesser(problem), first)
    from osculate.fitting.peaks import start_peaks
    from osculate.starts.counts import solve_counts
    from osculate.starts.unaided import solve_unaided

    start_peaks(problem, unknown)
    return (solve_counts if problem.loss.is_likelihood else solve_unaided)(
        problem, options, unknown
    )


def finish(problem: SquaresProblem, options: Options, outcome: Outcome) -> None:
    """Put a run's verdict in the terms of a fit, and of the caller's tolerances."""
    if not outcome.cost < math.inf:
        outcome.message = (
            "The model, or its derivative, is not finite at the start; give another `p0`, "
            "or look for NaN in `xdata`, or masked entries in the model's own arrays."
        )
        if problem.loss.is_likelihood:
            need = "a probability" if problem.loss.most_value == 1 else "a positive mean"
            outcome.message += (
                f" With loss={problem.loss.name!r} it must give {need} at every point."
            )
    if options.tolerances is not None:
        require_gtol(options, outcome, problem.parameters.optimality(outcome.x, outcome.gradient))


def new_fit(
    problem: SquaresProblem,
    options: Options,
    outcome: Outcome,
    covariance: Any,
    uncertainty: Uncertainty,
    size: int,
    absolute: bool,
    full: bool,
) -> Fit:
    """`size` is the number of free parameters."""
    x = outcome.x.copy()
    fit = Fit(
        verdict_fields(options, outcome, problem.untraced),
        x=x,
        covariance=covariance,
        fun=outcome.residuals,
        dof=problem.residuals.count - size,
        absolute_sigma=absolute,
    )
    fit.__dict__.update(
        problem=problem,
        options=options,
        uncertainty=uncertainty,
        witnesses=witnesses(problem.residuals.target).copy(),
        unpacked=(x, covariance, *_details(fit, outcome)) if full else (x, covariance),
    )
    return fit


def _details(fit: Fit, outcome: Outcome) -> tuple[dict[str, Any], str, int]:
    """Return the rest of SciPy's `full_output`, in MINPACK's layout."""
    details = {"nfev": fit.nfev, "fvec": fit.fun, "ipvt": np.arange(len(fit.x))}
    if outcome.is_dense:
        details |= {"fjac": outcome.r_factor.T.copy(), "qtf": outcome.qtr.copy()}
    return details, fit.message, fit.status
