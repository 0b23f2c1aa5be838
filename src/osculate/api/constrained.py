"""`minimize` with general constraints."""

import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy.optimize import OptimizeWarning
from scipy.sparse.linalg import LinearOperator

from osculate.api.assembly import METHOD_OPTIONS
from osculate.api.constraints import Constraint, read_constraints
from osculate.api.foreign_inputs import flat_side, with_arguments
from osculate.api.observers import observer_for
from osculate.api.options import Options, given_tolerances
from osculate.api.programs import Solve
from osculate.api.results import Result, minimize_status
from osculate.api.selection import constrained_method
from osculate.api.sourcing import Variables
from osculate.arrays.space import NUMPY, Array
from osculate.derivatives.differences import SCHEMES
from osculate.problems.inputs import checked_scale, choice
from osculate.problems.problem import Point
from osculate.problems.sources import Budget
from osculate.problems.warning import warn
from osculate.solvers.constrained.sqp import Sqp
from osculate.verdict.tolerances import Tolerances

WITHOUT_EFFECT = (*METHOD_OPTIONS, "eps", "workers")


def minimize_constrained(
    fun: Callable[..., Any],
    x0: Any,
    jac: Any,
    hess: Any,
    hessp: Any,
    args: tuple[Any, ...],
    method: str | None,
    bounds: Any,
    constraints: Any,
    callback: Callable[..., Any] | None,
    options: Options,
) -> Result:
    scipy_method = constrained_method(method)
    for key in options.keys() & WITHOUT_EFFECT:
        warn(f"`{key}` has no effect with constraints.", OptimizeWarning)
    variables, is_trust_constr = Variables.read(x0, bounds, True), scipy_method == "trust-constr"
    fun, jac, hess, hessp = (with_arguments(f, args, {}) for f in (fun, jac, hess, hessp))
    keep = bool(options.get("history") or options.get("return_all"))
    tolerances = given_tolerances(options, scipy_method)
    solve = Solve(
        _objective(variables, fun, jac, hess, hessp, options.get("finite_diff_rel_step")),
        read_constraints(constraints, len(variables.x)),
        variables,
        Budget(options.get("maxfev") or options.get("maxfun") or math.inf),
        lengths=given_lengths(variables, options.get("x_scale")),
        iteration_limit=options.get("maxiter"),
        observer=observer_for(callback, keep, options.get("progress"), is_trust_constr),
        test=tolerances and partial(_passed, tolerances),
    )
    result = solve.finish(partial(_trust_constr_state, monotonic()) if is_trust_constr else _state)
    result["status"] = minimize_status(result, is_trust_constr)
    if solve.observer and options.get("history"):
        result["history"] = solve.observer.history
    if solve.observer and options.get("return_all"):
        result["allvecs"] = [state.x for state in solve.observer.history or ()]
    if options.get("stderr"):
        from osculate.sensitivity.constrained import lagrangian_covariance

        solve.budget.limit = math.inf
        covariance = lagrangian_covariance(solve.run if result.success else None, len(variables.x))
        errors = np.sqrt(covariance.diagonal()).reshape(variables.shape)
        result.update(solve.counts(), covariance=covariance, stderr=errors)
    if options.get("disp"):
        print(result)
    return result


def given_lengths(variables: Variables, x_scale: Any) -> Array | None:
    if x_scale is None:
        return None
    scale = flat_side(variables.library, x_scale, 1.0) if variables.library else x_scale
    return checked_scale(scale, len(variables.x))


def _objective(
    variables: Variables, fun: Any, jac: Any, hess: Any, hessp: Any, relative_step: Any
) -> Constraint:
    """The objective's weight is always one, so its Hessian need not be multiplied."""
    if not (jac is None or isinstance(jac, bool) or callable(jac)):
        jac = choice(jac, SCHEMES, "`jac`")
    if not (hess is None or callable(hess) or hasattr(hess, "update")):
        choice(hess, SCHEMES, "`hess`")
    objective = Constraint("`fun`", fun, variables.flat(jac or None, is_like_x=True))
    objective.relative_step = relative_step if isinstance(jac, str) else None
    if callable(hess):
        objective.hess = lambda x, _: variables.flat(hess)(x)
    elif hessp is not None:
        export, size = variables.export, len(variables.x)
        read = variables.library.flatten if variables.library else np.ravel
        objective.hess = lambda x, _: LinearOperator(
            (size, size), lambda v: read(hessp(export(x), export(v.ravel()))), dtype=float
        )
    return objective


def _passed(tolerances: Tolerances, run: Sqp) -> str | None:
    """Apply the caller's tests to the Lagrangian."""
    point, before = run.point, run.previous
    old = None
    if before and run.was_whole:  # A step onto the constraints may leave the value as it was.
        old = Point(before.x, max(before.value, point.value + run.progress.gain), None)
    unbounded: Any = SimpleNamespace(space=NUMPY, box=None)
    return tolerances.passed(
        unbounded, old, Point(point.x, point.value, run.optimality_residuals())
    )


def _state(solve: Solve) -> Result:
    return solve.state(fun=solve.point.value, jac=solve.variables.export(solve.gradient))


def _trust_constr_state(began: float, solve: Solve) -> Result:
    """Add the fields of SciPy's trust-constr. Its multipliers `v` are signed, by constraint."""
    state, outputs, run = _state(solve), solve.point.outputs, solve.run
    weights = solve.program.weights(solve.point, solve.multipliers)
    state.update(
        grad=state.jac,
        lagrangian_grad=solve.variables.export(solve.lagrangian_gradient()),
        constr=[outputs[part].copy() for part in solve.rows.parts],
        v=[weights[part] for part in solve.rows.parts],
        niter=state.nit,
        tr_radius=NUMPY.largest(run.step.direction) if run and solve.is_planned else math.nan,
        execution_time=monotonic() - began,
    )
    return state
