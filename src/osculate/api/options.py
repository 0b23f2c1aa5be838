"""Method names and options of `minimize`, SciPy's among them."""

import math
import numbers
import warnings
from typing import Any

import numpy as np
from scipy.optimize import OptimizeWarning

from osculate.problems.inputs import choice, suggestion
from osculate.verdict.tolerances import Tolerances

METHODS = (
    "newton",
    "trust-region",
    "levenberg-marquardt",
    "hessian-free",
    "bfgs",
    "lbfgs",
    "cg",
    "gradient-descent",
)
# SciPy's name: our method, and the trust-region subproblem that it implies.
SCIPY_METHODS = {
    "trust-exact": ("trust-region", "exact"),
    "dogleg": ("trust-region", "dogleg"),
    "trust-ncg": ("trust-region", "steihaug"),
    "trust-krylov": ("trust-region", "steihaug"),
    "trust-constr": ("trust-region", None),
    "lm": ("levenberg-marquardt", None),
    "newton-cg": ("hessian-free", None),
    "tnc": ("hessian-free", None),
    "l-bfgs-b": ("lbfgs", None),
    "l-bfgs": ("lbfgs", None),
    "slsqp": ("bfgs", None),
}
DERIVATIVE_FREE = ("nelder-mead", "powell", "cobyla", "cobyqa")
# The options that `tol` sets, where that is not just gtol.
TOL_MEANS = {
    "l-bfgs-b": ("gtol", "ftol"),
    "tnc": ("gtol", "ftol", "xtol"),
    "newton-cg": ("xtol",),
    "trust-constr": ("gtol", "xtol"),
    "slsqp": ("ftol",),
}

COUNTS = {"maxiter": 0, "maxfev": 1, "maxfun": 1, "maxcor": 1, "restart": 1, "cg_maxiter": 1}
AMOUNTS = {"gtol", "ftol", "xtol", "xrtol", "tol"}
POSITIVE = {"c2", "initial_trust_radius", "max_trust_radius", "damping", "decrease", "increase"}
OTHERS = {
    *("norm", "disp", "history", "return_all", "workers", "x_scale", "eps", "hess_inv0"),
    *("finite_diff_rel_step", "update", "formula", "subproblem", "damping_rule", "preconditioner"),
    *("progress", "stderr"),
}
# They tune details of SciPy's implementations that ours do not have.
WITHOUT_EFFECT = {
    *("c1", "maxls", "iprint", "eta", "inexact", "scale", "offset", "maxCGit", "stepmx"),
    *("accuracy", "minfev", "rescale", "verbose", "subproblem_maxiter", "initial_tr_radius"),
    *("barrier_tol", "initial_barrier_parameter", "initial_barrier_tolerance"),
    *("initial_constr_penalty", "sparse_jacobian", "factorization_method"),
}
KNOWN = {*COUNTS, *AMOUNTS, *POSITIVE, *OTHERS}


def resolve_method(name: Any) -> tuple[str, str | None]:
    """Return our name for a method, and the subproblem that SciPy's name implies."""
    if isinstance(name, str) and name.lower() in SCIPY_METHODS:
        return SCIPY_METHODS[name.lower()]
    if isinstance(name, str) and name.lower() in DERIVATIVE_FREE:
        raise ValueError(
            f"{name!r} is a derivative-free method: use scipy.optimize.minimize for it. If the "
            "function is smooth, leave out `method`; no gradient is needed."
        )
    return choice(name, METHODS, "method"), None


def checked_options(options: dict[str, Any] | None, keywords: dict[str, Any]) -> dict[str, Any]:
    """Merge both ways of giving options. One set to None counts as not given."""
    for name in keywords:
        if name not in KNOWN and name not in WITHOUT_EFFECT:
            raise TypeError(f"Unknown keyword {name!r}.{suggestion(name, sorted(KNOWN))}")
    merged = {}
    for name, value in ((options or {}) | keywords).items():
        if name not in KNOWN and name not in WITHOUT_EFFECT:
            warnings.warn(f"Unknown solver options: {name}", OptimizeWarning, stacklevel=3)
        elif value is not None and not (name in AMOUNTS and value == -1):  # TNC's "default".
            merged[name] = value if name in OTHERS or name not in KNOWN else _number(name, value)
    return merged


def _number(name: str, value: Any) -> float:
    least = COUNTS.get(name, 0)
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    real = isinstance(value, float | int | numbers.Real)
    if not (real and value >= least and (value or name not in POSITIVE)):
        need = "above 0" if name in POSITIVE else f"of at least {least}"
        raise ValueError(f"`{name}` must be a number {need}, not {value!r}.")
    return int(value) if name in COUNTS and value < math.inf else float(value)


def given_tolerances(options: dict[str, Any], method: str) -> Tolerances | None:
    """Return the caller's tolerances as SciPy's `method` would read them, or None."""
    if AMOUNTS.isdisjoint(options):
        return None
    if "tol" in options:
        options = dict.fromkeys(TOL_MEANS.get(method, ("gtol",)), options["tol"]) | options
    euclidean = method.startswith(("trust-", "dogleg")) and method != "trust-constr"
    norm = options.get("norm", 2 if euclidean else math.inf)
    value, step, share = map(options.get, ("ftol", "xtol", "xrtol"))
    return Tolerances(options.get("gtol"), norm, value, step, share, method in ("slsqp", "tnc"))
