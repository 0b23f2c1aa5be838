"""`curve_fit`: fit a model to data."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from osculate.fitting.arguments import Arguments, as_the_loss_needs
from osculate.fitting.fit import Fit, checked_fit
from osculate.fitting.parameters import Settings, parameters_of
from osculate.fitting.single import quiet_fit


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
    given = Arguments(
        sigma,
        absolute_sigma,
        nan_policy,
        options,
        jac,
        check_finite,
        full_output,
        progress,
        callback,
    )
    with np.errstate(all="ignore"):
        if tied is constraints is by is shared is sigma_x is None:
            fit = quiet_fit(f, xdata, ydata, *parameters_of(f, p0, bounds, fixed), given)
        else:
            from osculate.fitting.structured import Structure, structured_fit

            structure = Structure(tied, constraints, by, shared, sigma_x).with_columns(f, table)
            fit = structured_fit(f, xdata, ydata, Settings(p0, bounds, fixed), structure, given)
    return checked_fit(fit)
