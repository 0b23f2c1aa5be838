"""One fit, from checked arguments to a `Fit`, for `curve_fit` and `fit_many`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from osculate.api.squares_observer import watch
from osculate.api.squares_options import (
    checked_start,
    verdict_fields,
)
from osculate.arrays.space import Array
from osculate.fitting.arguments import (
    Arguments,
    apply_fit_options,
    checked_data,
    new_problem,
    require_enough_points,
)
from osculate.fitting.fit import Fit
from osculate.fitting.flat_bounds import with_flat_bounds
from osculate.fitting.parameters import with_defaults
from osculate.fitting.solving import choose_derivatives, finish, solved
from osculate.problems.curve import Curve
from osculate.problems.parameters import Parameters
from osculate.problems.squares import SquaresProblem
from osculate.sensitivity.covariance import Uncertainty, estimate
from osculate.sensitivity.quality import witnesses
from osculate.solvers.squares.options import DEFAULTS, Options
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.ranges import require_data_range


def quiet_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    parameters: Parameters,
    names: list[str] | None,
    given: Arguments,
    sigma_x: Array | None = None,
) -> Fit:
    """Like `curve_fit`, but a failure is returned. `names` is None only for a plain, full start."""
    unknown = first = None
    if names is not None:
        parameters, unknown = with_defaults(checked_start(parameters, names))
    x, y, sigma = checked_data(xdata, ydata, given)
    if y.ndim == 0:  # One target for however many values the model gives.
        y = np.full(np.shape(f(x, *parameters.start)), y)
    problem = new_problem(Curve(f, x, y), y, ydata, sigma, parameters)
    options = apply_fit_options(problem, given.options) if given.options else DEFAULTS
    if sigma_x is None:
        choose_derivatives(problem, given.jac, given.options)
    else:
        from osculate.fitting.errors_in_x import started

        (problem, first), unknown = started(problem, sigma_x, options, unknown, given), None
    options, observer = watch(problem, options, given.progress, given.callback)
    try:
        return fit_problem(problem, options, given, unknown, names, first)
    finally:
        if observer:
            observer.close()


def fit_problem(
    problem: SquaresProblem,
    options: Options,
    given: Arguments,
    unknown: Array | None,
    names: list[str] | None,
    first: Outcome | None = None,
) -> Fit:
    """Solve a problem whose model is a `Curve`. `unknown` and `first` are those of `solved`."""
    parameters = problem.parameters
    size = len(parameters.start) if names is None else int(np.count_nonzero(parameters.movable))
    require_enough_points(size, problem.residuals.count)
    require_data_range(problem.residuals)
    outcome = solved(problem, options, unknown, first)
    finish(problem, options, outcome)
    absolute = given.absolute_sigma or problem.loss.is_absolute
    covariance, uncertainty = estimate(problem, outcome, size, absolute)
    if names is not None:  # Else there are no bounds.
        covariance, uncertainty = with_flat_bounds(problem, outcome, covariance, uncertainty)
    fit = new_fit(problem, options, outcome, covariance, uncertainty, size, given)
    if names is not None:
        fit["names"] = names
    if not (outcome.full_rank and uncertainty.variance < math.inf):
        fit["undetermined"] = fit.undetermined
    return fit


def new_fit(
    problem: SquaresProblem,
    options: Options,
    outcome: Outcome,
    covariance: Any,
    uncertainty: Uncertainty,
    size: int,
    given: Arguments,
) -> Fit:
    """`size` is the number of free parameters."""
    x, residuals = outcome.x.copy(), problem.residuals
    fit = Fit(
        verdict_fields(options, outcome, problem.untraced),
        x=x,
        covariance=covariance,
        fun=outcome.residuals,
        dof=residuals.count - size,
        absolute_sigma=given.absolute_sigma or problem.loss.is_absolute,
    )
    fit.__dict__.update(
        problem=problem,
        options=options,
        uncertainty=uncertainty,
        witnesses=witnesses(residuals.target).copy(),
        unpacked=(x, covariance, *_details(fit, outcome)) if given.full_output else (x, covariance),
    )
    curve: Any = residuals.model
    if curve.sigma_x is not None:
        fit["x_fitted"] = curve.known_projection(x).places.reshape(curve.x.shape).copy()
    return fit


def _details(fit: Fit, outcome: Outcome) -> tuple[dict[str, Any], str, int]:
    """Return the rest of SciPy's `full_output`, in MINPACK's layout."""
    details = {"nfev": fit.nfev, "fvec": fit.fun, "ipvt": np.arange(len(fit.x))}
    if outcome.is_dense:
        details |= {"fjac": outcome.r_factor.T.copy(), "qtf": outcome.qtr.copy()}
    return details, fit.message, fit.status
