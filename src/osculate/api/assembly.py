"""The methods of `minimize`, each put together from a curvature model and a step control.

To add one, write its builder and enter it in `METHODS`. The checks of its options, its callable in
`osculate.methods` and its row in `osculate compare` follow from that entry.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from osculate.api.options import (
    COMMON_OPTIONS,
    COUNT,
    POSITIVE,
    Check,
    Options,
    number,
    one_of,
    unchecked,
)
from osculate.curvature.bfgs import UPDATES, Bfgs
from osculate.curvature.conjugate import FORMULAS, RESTART_SWEEPS, Conjugate
from osculate.curvature.hessian_free import HessianFree
from osculate.curvature.interpolated import InterpolatedConjugate
from osculate.curvature.lbfgs import LimitedBfgs
from osculate.curvature.newton import Newton
from osculate.curvature.self_scaled import SelfScaled
from osculate.curvature.steepest import Steepest
from osculate.problems.inputs import real_array
from osculate.problems.problem import Problem
from osculate.steps.damping import DampingRule
from osculate.steps.line_search import MAX_GUESSED_STEP, MAX_NEWTON_STEP, LineSearch
from osculate.steps.model import Control, Model
from osculate.steps.trust import Damping, TrustRegion
from osculate.steps.watchdog import Watchdog

HISTORY = 10  # The pairs that L-BFGS keeps, as in SciPy.
# From this many variables on, self-scaled BFGS overrates its steps into unexplored directions.
OVERSHOOT_SIZE = 16
FIRST_DAMPING = 1e-3  # Relative to the metric, so that the first step is nearly Newton's.
UNBOUNDED_REACH = 2  # A whole matrix, with no bound to run into, can be trusted twice as far.
CG_SWEEPS = 2  # Of n + 1 products. One would do, but rounding spoils the conjugacy.
MAX_CG_PRODUCTS = 1000  # Beyond these, a fresh Hessian is worth more than a closer solve.
CG_BACKTRACKS = 2  # Halvings of a rejected step. Each costs a call, and a new solve costs many.

Parts = tuple[Model, Control]


@dataclass(frozen=True)
class Method:
    build: Callable[[Problem, Options], Parts]
    # The options that apply to it, beside the common ones.
    options: dict[str, Check] = field(default_factory=dict)
    # SciPy's names for it, each with the options that it implies.
    aliases: dict[str, Options] = field(default_factory=dict)
    # The n × n matrix that it works with, if any.
    matrix: Literal["hessian", "inverse"] | None = None


def _newton(problem: Problem, options: Options) -> Parts:
    model = _factored(problem, options)
    search = Watchdog if problem.exact_gradient and problem.box is None else LineSearch
    return model, search(model, math.inf if problem.exact_gradient else MAX_NEWTON_STEP)


def _trust_region(problem: Problem, options: Options) -> Parts:
    model = (_matrix_free if options["subproblem"] == "steihaug" else _factored)(problem, options)
    first = options.get("initial_trust_radius", math.nan)
    return model, TrustRegion(model, first, options.get("max_trust_radius", math.inf))


def _levenberg_marquardt(problem: Problem, options: Options) -> Parts:
    return _with_damping(_factored(problem, options), options)


def _hessian_free(problem: Problem, options: Options) -> Parts:
    return _with_damping(_matrix_free(problem, options), options, CG_BACKTRACKS)


def _bfgs(problem: Problem, options: Options) -> Parts:
    size = len(problem.lengths)
    rule, first = options.get("update", UPDATES[0]), _first_inverse(options, size)
    model = SelfScaled(problem, first) if rule == UPDATES[0] else Bfgs(problem, rule, first)
    max_step = MAX_GUESSED_STEP * (UNBOUNDED_REACH if problem.box is None else 1)
    return _with_search(model, options, max_step, rule == UPDATES[0] and size >= OVERSHOOT_SIZE)


def _lbfgs(problem: Problem, options: Options) -> Parts:
    model = LimitedBfgs(problem, options.get("maxcor", HISTORY), "x_scale" not in options)
    return _with_search(model, options)


def _cg(problem: Problem, options: Options) -> Parts:
    formula = options.get("formula", FORMULAS[0])
    period = options.get("restart", RESTART_SWEEPS * len(problem.lengths))
    interpolates = formula == FORMULAS[0] and "c2" not in options
    kind = InterpolatedConjugate if interpolates else Conjugate
    return _with_search(kind(problem, formula, period, "x_scale" not in options), options)


def _gradient_descent(problem: Problem, options: Options) -> Parts:
    return _with_search(Steepest(problem, "x_scale" not in options), options)


DAMPING_OPTIONS: dict[str, Check] = {
    "damping": POSITIVE,
    "damping_rule": one_of("gain-ratio", "classic"),
    "decrease": number("above 0 and at most 1", lambda value: 0 < value <= 1),
    "increase": number("above 1", lambda value: value > 1),
}
CG_OPTIONS: dict[str, Check] = {"preconditioner": unchecked, "cg_maxiter": COUNT}
FINITE_COUNT = number("of at least 1, and finite", lambda value: 1 <= value < math.inf, whole=True)

METHODS = {
    "newton": Method(_newton, matrix="hessian"),
    "trust-region": Method(
        _trust_region,
        options={
            "subproblem": one_of("exact", "dogleg", "steihaug"),
            "initial_trust_radius": POSITIVE,
            "max_trust_radius": POSITIVE,
            **CG_OPTIONS,
        },
        aliases={
            "trust-exact": {"subproblem": "exact"},
            "dogleg": {"subproblem": "dogleg"},
            "trust-ncg": {"subproblem": "steihaug"},
            "trust-krylov": {"subproblem": "steihaug"},
            "trust-constr": {},
        },
        matrix="hessian",  # Except for Steihaug's subproblem.
    ),
    "levenberg-marquardt": Method(
        _levenberg_marquardt, options=DAMPING_OPTIONS, aliases={"lm": {}}, matrix="hessian"
    ),
    "hessian-free": Method(
        _hessian_free, options=DAMPING_OPTIONS | CG_OPTIONS, aliases={"newton-cg": {}, "tnc": {}}
    ),
    "bfgs": Method(
        _bfgs,
        options={"update": one_of(*UPDATES), "hess_inv0": unchecked},
        aliases={"slsqp": {}},
        matrix="inverse",
    ),
    "lbfgs": Method(
        _lbfgs, options={"maxcor": FINITE_COUNT}, aliases={"l-bfgs-b": {}, "l-bfgs": {}}
    ),
    "cg": Method(_cg, options={"formula": one_of(*FORMULAS), "restart": COUNT}),
    "gradient-descent": Method(_gradient_descent),
}
METHOD_OPTIONS = {key: check for one in METHODS.values() for key, check in one.options.items()}
OPTIONS = COMMON_OPTIONS | METHOD_OPTIONS


def _with_search(
    model: Model, options: Options, max_step: float = MAX_GUESSED_STEP, by_decrease: bool = False
) -> Parts:
    if "c2" in options:
        model.wolfe_c2 = options["c2"]
    return model, LineSearch(model, max_step, by_decrease)


def _with_damping(model: Newton | HessianFree, options: Options, backtracks: int = 0) -> Parts:
    factors = {key: options[key] for key in ("decrease", "increase") if key in options}
    rule = DampingRule(not (factors or options.get("damping_rule") == "classic"), **factors)
    return model, Damping(model, rule, options.get("damping", FIRST_DAMPING), backtracks)


def _factored(problem: Problem, options: Options) -> Newton:
    return Newton(problem, options.get("subproblem") == "dogleg", _given_metric(problem, options))


def _matrix_free(problem: Problem, options: Options) -> HessianFree:
    limit = options.get("cg_maxiter", min(CG_SWEEPS * (len(problem.lengths) + 1), MAX_CG_PRODUCTS))
    metric = _given_metric(problem, options)
    return HessianFree(problem, limit, options.get("preconditioner"), metric)


def _given_metric(problem: Problem, options: Options) -> Any:
    return problem.lengths**-2.0 if "x_scale" in options else None


def _first_inverse(options: Options, size: int) -> Any:
    if "hess_inv0" not in options:
        return None
    matrix = real_array(options["hess_inv0"], "hess_inv0")
    if matrix.shape != (size, size) or not np.linalg.eigvalsh(matrix)[0] > 0:
        raise ValueError(f"`hess_inv0` must be a positive definite matrix of shape {(size, size)}.")
    return np.asfortranarray(np.triu(matrix))
