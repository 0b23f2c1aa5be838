"""`curve_fit`: fit a model to data."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.optimize import OptimizeWarning

from osculate.api.squares_options import new_parameters
from osculate.fitting.fit import Fit, FitError
from osculate.fitting.parameters import NamedParameters
from osculate.fitting.single import quiet_fit
from osculate.problems.inputs import require_finite, starting_point
from osculate.problems.parameters import Parameters, no_bounds

PLAIN_STARTS = (np.ndarray, list, tuple)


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
    callback: Callable[..., Any] | None = None,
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
        from osculate.formula.model import bind_formula

        f, xdata, ydata, sigma = bind_formula(f, xdata, ydata, sigma, p0, bounds, fixed)
    elif ydata is None:
        raise TypeError("`ydata` is missing. Only a formula can take it from a table.")
    with np.errstate(all="ignore"):
        parameters, names = _parameters(f, p0, bounds, fixed)
        if method is not None:
            options["method"] = method
        fit = quiet_fit(
            f,
            xdata,
            ydata,
            parameters,
            names,
            sigma=sigma,
            absolute_sigma=absolute_sigma,
            nan_policy=nan_policy,
            options=options,
            jac=jac,
            check_finite=check_finite,
            full_output=full_output,
            progress=progress,
            callback=callback,
        )
    if not fit["success"]:
        raise FitError(f"Optimal parameters not found: {fit.message} Best point: {fit.params}", fit)
    if dict.get(fit, "undetermined"):
        warnings.warn(
            "Covariance of the parameters could not be estimated: the data do not determine "
            f"{', '.join(fit.undetermined)}.",
            OptimizeWarning,
            stacklevel=2,
        )
    return fit


def _parameters(f: Any, p0: Any, bounds: Any, fixed: Any) -> tuple[Parameters, list[str] | None]:
    """Return the parameters, with NaN for a start that is not given; and the names, if needed."""
    if not callable(f):
        raise TypeError(f"The model must be a function, not {f!r}.")
    if bounds is None and fixed is None and isinstance(p0, PLAIN_STARTS):
        start = starting_point(p0, "p0").ravel()
        return Parameters(start, *no_bounds(len(start))), None
    given = NamedParameters(f, p0, bounds, fixed)
    if max(given.start.ndim, given.lower.ndim, given.upper.ndim) > 1:
        raise ValueError("`p0` and `bounds` must have one number for each parameter.")
    if p0 is not None and not isinstance(p0, Mapping):
        require_finite(given.start, "p0")
    return new_parameters(given.start, (given.lower, given.upper), given.names), given.names
