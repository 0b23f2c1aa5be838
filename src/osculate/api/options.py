"""The options that all methods of `minimize` share, and the checks of any option's value."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import OptimizeWarning

from osculate.problems.inputs import choice, suggestion
from osculate.problems.warning import warn
from osculate.verdict.tolerances import Tolerances

Options = dict[str, Any]
Check = Callable[[Any, str], Any]  # (value, name) -> the value to use. It raises if that is bad.
REAL: Any = float, int, numbers.Real  # The last covers the others, but is slow to test.


def number(need: str, is_allowed: Callable[[Any], bool], whole: bool = False) -> Check:
    """Return the check of a numeric option. `need` says in words what `is_allowed` tests."""

    def check(value: Any, name: str) -> float:
        value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        if not (isinstance(value, REAL) and is_allowed(value)):
            raise ValueError(f"`{name}` must be a number {need}, not {value!r}.")
        return int(value) if whole and value < math.inf else float(value)

    return check


def one_of(*allowed: str) -> Check:
    return lambda value, name: choice(value, allowed, name)


def unchecked(value: Any, name: str) -> Any:
    """Pass an option that is checked where it is used, or not used at all."""
    return value


COUNT = number("of at least 1", lambda value: value >= 1, whole=True)
POSITIVE = number("above 0", lambda value: value > 0)
TOLERANCES = {"gtol", "ftol", "xtol", "xrtol", "tol"}
COMMON_OPTIONS: dict[str, Check] = {
    "maxiter": number("of at least 0", lambda value: value >= 0, whole=True),
    "maxfev": COUNT,
    "maxfun": COUNT,
    # Only line searches read it, but SciPy's Newton-CG takes it too, so it draws no warning.
    "c2": number("above 0 and below 1", lambda value: 0 < value < 1),
    **dict.fromkeys(TOLERANCES, number("of at least 0", lambda value: value >= 0)),
    **dict.fromkeys(("norm", "x_scale", "eps", "finite_diff_rel_step", "workers"), unchecked),
    **dict.fromkeys(("disp", "history", "return_all", "progress", "stderr"), unchecked),
    **dict.fromkeys(("l1", "has_aux"), unchecked),
}
# The options that `tol` sets, where that is not just gtol.
TOL_MEANS = {
    "l-bfgs-b": ("gtol", "ftol"),
    "tnc": ("gtol", "ftol", "xtol"),
    "newton-cg": ("xtol",),
    "trust-constr": ("gtol", "xtol"),
    "slsqp": ("ftol",),
}
# They tune details of SciPy's implementations that ours do not have.
WITHOUT_EFFECT = {
    *("c1", "maxls", "iprint", "eta", "inexact", "scale", "offset", "maxCGit", "stepmx"),
    *("accuracy", "minfev", "rescale", "verbose", "subproblem_maxiter", "initial_tr_radius"),
    *("barrier_tol", "initial_barrier_parameter", "initial_barrier_tolerance"),
    *("initial_constr_penalty", "sparse_jacobian", "factorization_method"),
}


def checked_options(options: Options | None, keywords: Options, known: dict[str, Check]) -> Options:
    """Merge both ways of giving options. One set to None counts as not given."""
    for name in keywords:
        if name not in known and name not in WITHOUT_EFFECT:
            raise TypeError(f"Unknown keyword {name!r}.{suggestion(name, sorted(known))}")
    merged = {}
    for name, value in ((options or {}) | keywords).items():
        if name not in known and name not in WITHOUT_EFFECT:
            warn(f"Unknown solver options: {name}", OptimizeWarning)
        elif value is not None and not (name in TOLERANCES and value == -1):  # TNC's "default".
            merged[name] = known.get(name, unchecked)(value, name)
    return merged


def given_tolerances(options: Options, method: str) -> Tolerances | None:
    """Return the caller's tolerances as SciPy's `method` would read them, or None."""
    if TOLERANCES.isdisjoint(options):
        return None
    if "tol" in options:
        options = dict.fromkeys(TOL_MEANS.get(method, ("gtol",)), options["tol"]) | options
    euclidean = method.startswith(("trust-", "dogleg")) and method != "trust-constr"
    norm = options.get("norm", 2 if euclidean else math.inf)
    value, step, share = map(options.get, ("ftol", "xtol", "xrtol"))
    return Tolerances(options.get("gtol"), norm, value, step, share, method in ("slsqp", "tnc"))
