"""`curve_fit`: fit a model to data."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from osculate.api.squares_options import new_parameters
from osculate.fitting.fit import Fit, checked_fit
from osculate.fitting.parameters import NamedParameters, implied_bounds
from osculate.fitting.single import as_the_loss_needs, quiet_fit
from osculate.fitting.structure import Structure
from osculate.problems.inputs import require_finite, starting_point
from osculate.problems.parameters import Parameters, no_bounds

PLAIN_STARTS = (np.ndarray, list, tuple)
# With any of these, a fit with errors in x goes the general way.
NOT_EASY = ("nan_policy", "options", "jac", "full_output", "progress", "callback")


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
    tied: Mapping[str, str] | None = None,
    constraints: Any = None,
    by: Any = None,
    shared: Any = None,
    sigma_x: Any = None,
    trials: Any = None,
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
        The standard deviations of the data, or their covariance. A complex one gives those of the
        real and the imaginary parts.
    bounds : (lower, upper), Bounds or dict, optional
        As a dict, `{"tau": (0, None)}`.
    jac : callable or str, optional
        By default `f` is traced for exact derivatives; "2-point" turns that off.
    fixed : dict or names, optional
        Parameters to hold still, at the values given here or in `p0`.
    tied : dict, optional
        Parameters that follow from others, as in `{"b": "1 - a"}`.
    constraints : list of str, optional
        Relations between parameters, such as "t1 <= t2" or "a + b == 1".
    by : array or str, optional
        The group of each point, or the column that holds it, for a global fit. Each group has its
        own parameters, named as in "a[label]", except for those in `shared`.
    sigma_x : number, array or str, optional
        The standard deviations of `xdata`. The fit is then by orthogonal distance.
    trials : number, array or str, optional
        For loss="binomial", where `ydata` counts successes and `f` gives their probability.
    progress : bool or "table", optional
        By default a long fit shows a live line, on a terminal only.
    **options
        Those of `least_squares`, such as `loss`, which may also be "poisson" or "binomial".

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
    table = xdata
    if isinstance(f, str):
        from osculate.formula.model import bind_formula

        f, xdata, ydata, sigma = bind_formula(f, xdata, ydata, sigma, p0, bounds, fixed, tied)
    elif ydata is None:
        raise TypeError("`ydata` is missing. Only a formula can take it from a table.")
    elif not callable(f):
        raise TypeError(f"The model must be a function, not {f!r}.")
    if method is not None:
        options["method"] = method
    if options or trials is not None:
        ydata, sigma = as_the_loss_needs(options.get("loss"), ydata, sigma, trials, table)
        if trials is not None and sigma.ndim:  # A vector would not broadcast, as a `sigma`.
            sigma = np.broadcast_to(sigma, ydata.shape)
    rest: dict[str, Any] = {
        "sigma": sigma,
        "absolute_sigma": absolute_sigma,
        "nan_policy": nan_policy,
        "options": options,
        "jac": jac,
        "check_finite": check_finite,
        "full_output": full_output,
        "progress": progress,
        "callback": callback,
    }
    with np.errstate(all="ignore"):
        if tied is constraints is by is shared is sigma_x is None:
            fit = quiet_fit(f, xdata, ydata, *_parameters(f, p0, bounds, fixed), **rest)
        else:
            structure = Structure(tied, constraints, by, shared, sigma_x).with_columns(f, table)
            fit = _with_structure(f, xdata, ydata, (p0, bounds, fixed), structure, rest)
    return checked_fit(fit)


def _with_structure(
    f: Any, xdata: Any, ydata: Any, settings: Any, structure: Structure, rest: dict[str, Any]
) -> Fit:
    has_only_sigma_x = all(part is None for part in structure[:-1])
    if (
        has_only_sigma_x
        and rest["check_finite"] is not False
        and not any(rest[name] for name in NOT_EASY)
    ):
        from osculate.fitting.easy_errors_in_x import easy_fit

        parameters, names = _parameters(f, *settings)
        start, lower, upper, _ = parameters
        if names is None or ((lower < start) & (start < upper)).all():
            given = rest["sigma"], structure.sigma_x, rest["absolute_sigma"]
            if (fit := easy_fit(f, xdata, ydata, parameters, *given)) is not None:
                fit.update({} if names is None else {"names": names})
                return fit
    from osculate.fitting.structured import structured_fit

    return structured_fit(f, xdata, ydata, settings, structure, **rest)


def _parameters(f: Any, p0: Any, bounds: Any, fixed: Any) -> tuple[Parameters, list[str] | None]:
    """Return the parameters, with NaN for a start that is not given; and the names, if needed."""
    if bounds is None and fixed is None and isinstance(p0, PLAIN_STARTS) and not implied_bounds(f):
        start = starting_point(p0, "p0").ravel()
        return Parameters(start, *no_bounds(len(start))), None
    given = NamedParameters(f, p0, bounds, fixed)
    if max(given.start.ndim, given.lower.ndim, given.upper.ndim) > 1:
        raise ValueError("`p0` and `bounds` must have one number for each parameter.")
    if p0 is not None and not isinstance(p0, Mapping):
        require_finite(given.start, "p0")
    return new_parameters(given.start, (given.lower, given.upper), given.names), given.names
