"""Choose a method, and put it together from a curvature model and a step control."""

import math
import warnings
from typing import Any

import numpy as np
from scipy.optimize import OptimizeWarning

from osculate.api.options import resolve_method
from osculate.curvature.bfgs import UPDATES, Bfgs
from osculate.curvature.conjugate import FORMULAS, Conjugate
from osculate.curvature.hessian_free import HessianFree
from osculate.curvature.lbfgs import LimitedBfgs
from osculate.curvature.newton import Newton
from osculate.curvature.self_scaled import SelfScaled
from osculate.curvature.steepest import Steepest
from osculate.problems.inputs import choice, real_array, require_memory
from osculate.problems.problem import Problem
from osculate.steps.damping import DampingRule
from osculate.steps.line_search import FARTHEST, LONGEST_GUESS, LineSearch
from osculate.steps.model import Control, Model
from osculate.steps.trust import Damping, TrustRegion
from osculate.steps.watchdog import Watchdog

# Up to here, BFGS saves more in evaluations than its matrix costs.
DENSE_SIZE = 300
CHOICES = {
    "update": UPDATES,
    "formula": FORMULAS,
    "subproblem": ("exact", "dogleg", "steihaug"),
    "damping_rule": ("gain-ratio", "classic"),
}
DAMPED, MATRIX_FREE = ("levenberg-marquardt", "hessian-free"), ("hessian-free", "trust-region")
# The methods that each special option applies to.
APPLIES = {
    **dict.fromkeys(("update", "hess_inv0"), ("bfgs",)),
    **dict.fromkeys(("formula", "restart"), ("cg",)),
    **dict.fromkeys(("subproblem", "initial_trust_radius", "max_trust_radius"), ("trust-region",)),
    **dict.fromkeys(("damping", "damping_rule", "decrease", "increase"), DAMPED),
    **dict.fromkeys(("preconditioner", "cg_maxiter"), MATRIX_FREE),
    "maxcor": ("lbfgs",),
}


def choose_method(
    method: Any, options: dict[str, Any], size: int, bounds: Any, hess: Any, hessp: Any
) -> tuple[str, str]:
    """Return our name for the method, and SciPy's, which decides what a tolerance means."""
    spoken = str(method).lower() if method else "bfgs" if bounds is None else "l-bfgs-b"
    if method is None:
        method = _default_method(size, hess is not None, hessp is not None)
        method = "lbfgs" if method == "bfgs" and "maxcor" in options else method
    else:
        method, subproblem = resolve_method(method)
        if subproblem:
            options.setdefault("subproblem", subproblem)
    _check_method(method, options, size, hess is not None)
    return method, spoken


def _default_method(size: int, has_hessian: bool, has_products: bool) -> str:
    if has_hessian:
        return "newton"
    if has_products:
        return "hessian-free"
    return "bfgs" if size <= DENSE_SIZE else "lbfgs"


def _check_method(method: str, options: dict[str, Any], size: int, has_hessian: bool) -> None:
    """Refuse what cannot work, before the function is ever called."""
    for name in options.keys() & APPLIES.keys():
        if name in CHOICES:
            options[name] = choice(options[name], CHOICES[name], name)
        if method not in APPLIES[name]:
            warnings.warn(f"`{name}` has no effect on {method!r}.", OptimizeWarning, stacklevel=4)
    if options.get("c2", 0) >= 1 or options.get("maxcor") == math.inf:
        raise ValueError("`c2` must be below 1, and `maxcor` finite.")
    if method == "trust-region":
        options.setdefault("subproblem", "exact" if has_hessian else "steihaug")
    if method == "bfgs" or (uses_matrix(method, options) and not has_hessian):
        advice = "Use method='lbfgs' or 'hessian-free', or give a sparse Hessian."
        require_memory(3.0 * size * size, f"Method {method!r} on {size:,} variables", advice)
    if not options.get("decrease", 0.9) <= 1 < options.get("increase", 2):
        raise ValueError("`decrease` must be at most 1, and `increase` above 1.")


def uses_matrix(method: str, options: dict[str, Any]) -> bool:
    if method == "trust-region":
        return bool(options["subproblem"] != "steihaug")
    return method in ("newton", "levenberg-marquardt")


def assemble(method: str, options: dict[str, Any], problem: Problem) -> tuple[Model, Control]:
    size, automatic = len(problem.lengths), "x_scale" not in options
    model: Model
    if method == "lbfgs":
        model = LimitedBfgs(problem, options.get("maxcor", 10), automatic)
    elif method == "bfgs":
        rule, first = options.get("update", UPDATES[0]), _first_inverse(options, size)
        model = SelfScaled(problem, first) if rule == UPDATES[0] else Bfgs(problem, rule, first)
    elif method == "cg":
        period = options.get("restart", 6 * size)
        model = Conjugate(problem, options.get("formula", FORMULAS[0]), period, automatic)
    elif method == "gradient-descent":
        model = Steepest(problem, automatic)
    else:
        return _second_order(method, options, problem)
    if "c2" in options:
        model.flatness = options["c2"]
    paced = isinstance(model, SelfScaled) and size >= 16  # It overrates what is unexplored.
    trusted = method == "bfgs" and problem.box is None  # A whole matrix, and no bound to run into.
    return model, LineSearch(model, LONGEST_GUESS * (2 if trusted else 1), paced)


def _second_order(method: str, options: dict[str, Any], problem: Problem) -> tuple[Model, Control]:
    metric = problem.lengths**-2.0 if "x_scale" in options else None
    model: Newton | HessianFree
    if uses_matrix(method, options):
        model = Newton(problem, options.get("subproblem") == "dogleg", metric)
    else:
        limit = options.get("cg_maxiter", min(2 * len(problem.lengths) + 2, 1000))
        model = HessianFree(problem, limit, options.get("preconditioner"), metric)
    if method == "newton":
        search = Watchdog if problem.exact_gradient and problem.box is None else LineSearch
        return model, search(model, math.inf if problem.exact_gradient else FARTHEST)
    if method == "trust-region":
        radii = (
            options.get("initial_trust_radius", math.nan),
            options.get("max_trust_radius", math.inf),
        )
        return model, TrustRegion(model, *radii)
    classic = options.get("damping_rule") == "classic" or {"decrease", "increase"} & options.keys()
    rule = DampingRule(not classic, options.get("decrease", 0.9), options.get("increase", 2.0))
    backtracks = 2 if method == "hessian-free" else 0
    return model, Damping(model, rule, options.get("damping", 1e-3), backtracks)


def _first_inverse(options: dict[str, Any], size: int) -> Any:
    if "hess_inv0" not in options:
        return None
    matrix = real_array(options["hess_inv0"], "hess_inv0")
    if matrix.shape != (size, size) or not np.linalg.eigvalsh(matrix)[0] > 0:
        raise ValueError(f"`hess_inv0` must be a positive definite matrix of shape {(size, size)}.")
    return np.asfortranarray(np.triu(matrix))
