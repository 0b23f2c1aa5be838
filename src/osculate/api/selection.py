"""Choose the method of a call to `minimize`, and fit the options to it."""

from typing import Any

from scipy.optimize import OptimizeWarning

from osculate.api.assembly import METHOD_OPTIONS, METHODS
from osculate.api.options import Options
from osculate.problems.inputs import choice, require_memory
from osculate.problems.warning import warn

DENSE_SIZE = 300  # Up to here, BFGS saves more in evaluations than its matrix costs.
MATRIX_COPIES = 3.0  # The n × n arrays that a dense method holds at once.
ALIASES = {alias: name for name, method in METHODS.items() for alias in method.aliases}
DERIVATIVE_FREE = ("nelder-mead", "powell", "cobyla", "cobyqa")


def choose_method(
    method: Any, options: Options, size: int, bounds: Any, hess: Any, hessp: Any
) -> tuple[str, str]:
    """Return our name for the method, and SciPy's, which decides what a tolerance means.

    `options` gains what the method implies, and loses what does not apply to it.
    """
    if method is None:
        name = _default_method(options, size, hess is not None, hessp is not None)
        scipy_method = "bfgs" if bounds is None else "l-bfgs-b"
    else:
        name, scipy_method = _resolve(method, options), method.lower()
    _fit_options(name, options, size, hess is not None)
    return name, scipy_method


def constrained_method(method: Any) -> str:
    """Return the SciPy method whose conventions a call with constraints follows."""
    given = "slsqp" if method is None else str(method).lower()
    if given not in ("sqp", "slsqp", "trust-constr"):
        message = f"Method {_resolve(method, {})!r} takes no constraints, so 'sqp' is used."
        warn(message, OptimizeWarning)
    return "trust-constr" if given == "trust-constr" else "slsqp"


def uses_matrix(name: str, options: Options) -> bool:
    """Say whether the method needs the Hessian's entries, not only its products."""
    return METHODS[name].matrix == "hessian" and options.get("subproblem") != "steihaug"


def _default_method(options: Options, size: int, has_hessian: bool, has_products: bool) -> str:
    if has_hessian:
        return "newton"
    if has_products:
        return "hessian-free"
    return "bfgs" if size <= DENSE_SIZE and "maxcor" not in options else "lbfgs"


def _resolve(method: Any, options: Options) -> str:
    """Return our name for a method, and add the options that SciPy's name implies."""
    given = str(method).lower()
    if given in DERIVATIVE_FREE:
        raise ValueError(
            f"{method!r} is a derivative-free method: use scipy.optimize.minimize for it. If the "
            "function is smooth, leave out `method`; no gradient is needed."
        )
    if given not in ALIASES:
        return choice(method, METHODS, "method")
    for key, value in METHODS[ALIASES[given]].aliases[given].items():
        options.setdefault(key, value)
    return ALIASES[given]


def _fit_options(name: str, options: Options, size: int, has_hessian: bool) -> None:
    """Drop what has no effect, and refuse what cannot work, before the function is ever called."""
    method = METHODS[name]
    for key in options.keys() & METHOD_OPTIONS.keys():
        if key not in method.options:
            warn(f"`{key}` has no effect on {name!r}.", OptimizeWarning)
            del options[key]
    if "subproblem" in method.options:
        options.setdefault("subproblem", "exact" if has_hessian else "steihaug")
    if method.matrix == "inverse" or (uses_matrix(name, options) and not has_hessian):
        what = f"Method {name!r} on {size:,} variables"
        advice = "Use method='lbfgs' or 'hessian-free', or give a sparse Hessian."
        require_memory(MATRIX_COPIES * size * size, what, advice)
