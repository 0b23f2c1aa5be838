"""The data and the options of a fit, checked and made into a least-squares problem."""

import math
from typing import Any, NamedTuple

from osculate.api.squares_options import (
    apply_options,
)
from osculate.arrays.space import Array
from osculate.problems import data
from osculate.problems.curve import Curve
from osculate.problems.inputs import real_array, suggestion
from osculate.problems.losses import Binomial
from osculate.problems.parameters import Parameters
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.solvers.squares.options import Options

# Options of `least_squares` and `leastsq`, and those of them that change nothing here.
OPTIONS = {
    *("method", "loss", "f_scale", "ftol", "xtol", "gtol", "x_scale", "diff_step", "max_nfev"),
    *("tr_solver", "tr_options", "maxfev", "epsfcn", "diag"),
}
WITHOUT_EFFECT = ("col_deriv", "factor", "verbose", "workers", "jac_sparsity")


class Arguments(NamedTuple):
    """Those of `curve_fit` that every kind of fit takes."""

    sigma: Any
    absolute_sigma: bool
    nan_policy: str | None
    options: dict[str, Any]
    jac: Any
    check_finite: bool | None = None
    full_output: bool = False
    progress: bool | str | None = False
    callback: Any = None


class TooFewPointsError(ValueError, TypeError):
    """There are more parameters than data. SciPy raises a TypeError for this."""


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


def checked_data(xdata: Any, ydata: Any, given: Arguments) -> tuple[Any, Array, Array | None]:
    """Return x, y and sigma, without the points that are to be omitted."""
    x, y = data.predictors(xdata), data.numeric(ydata, "ydata")
    sigma = data.standard_deviations(given.sigma, ydata)
    if given.nan_policy is not None:
        data.check_nan_policy(given.nan_policy, x, y)
        if given.nan_policy == "omit":
            x, y, sigma = data.without_nan(x, y, sigma)
    if y.size == 0:
        raise ValueError("`ydata` must not be empty.")
    data.check_finite_data(y, "ydata")
    if given.check_finite is not False:
        data.check_finite_data(x, "xdata")
    return x, y, sigma


def new_problem(
    curve: Curve, y: Array, ydata: Any, sigma: Array | None, parameters: Parameters
) -> SquaresProblem:
    """`ydata` is y as the caller gave it, perhaps with names for its axes."""
    if y.ndim > 1:
        curve.axes = data.axes_of(ydata)
    return SquaresProblem(Residuals(curve, data.flat(y), data.weights_from(sigma, y)), parameters)


def apply_fit_options(problem: SquaresProblem, given: dict[str, Any]) -> Options:
    """Take `least_squares`' options, and those of `leastsq` that SciPy's default passes on."""
    if "args" in given:
        raise ValueError(
            "`args` is not supported: bind extra values with a lambda, or use `fixed`."
        )
    options = {name: value for name, value in given.items() if name not in WITHOUT_EFFECT}
    for name in options.keys() - OPTIONS:
        raise TypeError(
            f"Unknown keyword {name!r}. Any that the signature does not name must be an option of "
            f"the solver.{suggestion(name, sorted(OPTIONS))}"
        )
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
