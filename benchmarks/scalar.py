"""`minimize` on NumPy functions"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import iminuit
import nlopt
import numpy as np
import scipy.optimize

import osculate
from benchmarks.problems import Counts, Problem, Signal
from benchmarks.timing import Race, ladder

QUASI_NEWTON = ("L-BFGS-B", "NLopt", "BFGS", "SLSQP", "Minuit")
SECOND_ORDER = ("trust-exact", "Newton-CG", "trust-ncg", "trust-constr")
# Our method, what it is given besides the value, and the peers of its kind.
ENTRIES = (
    (None, "", QUASI_NEWTON),
    ("bfgs", "gradient", QUASI_NEWTON),
    ("lbfgs", "gradient", ("L-BFGS-B", "NLopt")),
    ("cg", "gradient", ("CG",)),
    ("gradient-descent", "gradient", ("CG",)),
    ("newton", "hess", SECOND_ORDER),
    ("trust-region", "hess", SECOND_ORDER),
    ("levenberg-marquardt", "hess", SECOND_ORDER),
    ("hessian-free", "hessp", ("Newton-CG", "trust-ncg", "TNC")),
)
DENSE = {"bfgs", "BFGS", "SLSQP", "Minuit", "trust-exact"}
TAKE_BOUNDS = {"L-BFGS-B", "NLopt", "SLSQP", "Minuit", "TNC", "trust-constr"}


def arguments(problem: Problem, given: str, bounds: Any) -> dict[str, Any]:
    common = {"x0": problem.start, "bounds": bounds}
    if not given:
        return common | {"fun": problem.value}
    extra = {} if given == "gradient" else {given: getattr(problem, given)}
    return common | {"fun": problem.both, "jac": True} | extra


def by_nlopt(call: dict[str, Any], tolerance: float) -> Any:
    def objective(x: Any, gradient: Any) -> float:
        value, gradient[:] = call["fun"](x)
        return value

    solver = nlopt.opt(nlopt.LD_LBFGS, len(call["x0"]))
    solver.set_min_objective(objective)
    solver.set_ftol_rel(tolerance)
    if call["bounds"]:
        solver.set_lower_bounds(call["bounds"].lb[0])
        solver.set_upper_bounds(call["bounds"].ub[0])
    try:
        return solver.optimize(call["x0"])
    except (nlopt.RoundoffLimited, nlopt.runtime_error) as error:
        raise RuntimeError from error


def by_minuit(problem: Problem, call: dict[str, Any], tolerance: float) -> Any:
    gradient = (lambda x: problem.both(x)[1]) if "jac" in call else None
    solver = iminuit.Minuit(problem.value, call["x0"], grad=gradient)
    solver.strategy, solver.tol = 0, 1e3 * tolerance
    if call["bounds"]:
        solver.limits = problem.box
    return np.array(solver.migrad().values)


def by_peer(name: str, problem: Problem, call: dict[str, Any], tolerance: float) -> Any:
    if name == "NLopt":
        return by_nlopt(call, tolerance)
    if name == "Minuit":
        return by_minuit(problem, call, tolerance)
    # The others' tolerances bound the gradient or the step, not the value.
    loose = name not in ("L-BFGS-B", "SLSQP", "TNC")
    return scipy.optimize.minimize(**call, method=name, tol=tolerance * (1e3 if loose else 1)).x


def by_osculate(method: str | None, call: dict[str, Any]) -> Any:
    return osculate.minimize(**call, method=method).x


def races() -> Iterator[Race]:
    for problem in (Counts(8, 200), Counts(200, 2000), Signal(100_000)):
        large = len(problem.start) > 1000
        for bounds in (None, scipy.optimize.Bounds(*problem.box)):
            target = problem.target(bounds)
            for method, given, kind in ENTRIES:
                peers = set(kind) & TAKE_BOUNDS if bounds else set(kind)
                peers -= (DENSE if large else set()) | (set() if given else {"NLopt"})
                if large and (method in DENSE or method == "gradient-descent" or not given):
                    continue  # Too slow for every library.
                if large and given == "hess":
                    peers -= {"trust-ncg"}  # It exhausts the memory on a sparse Hessian.
                peers = peers or {"L-BFGS-B"}  # Nothing of this kind takes bounds.
                call = arguments(problem, given, bounds)
                runs = {name: ladder(partial(by_peer, name, problem, call)) for name in peers}
                name = f"{method or 'no gradient'}: {problem.name}{', bounded' if bounds else ''}"
                yield Race(name, partial(by_osculate, method, call), runs, target)
