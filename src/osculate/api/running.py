"""Run a method on a problem, and describe how it ended."""

import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np

from osculate.api.advice import with_advice
from osculate.api.assembly import METHODS
from osculate.api.inverses import DenseInverse, InverseHessian
from osculate.api.observers import Observer, observer_for
from osculate.api.options import given_tolerances
from osculate.api.results import Result, minimize_status
from osculate.arrays.space import EPSILON, NUMPY
from osculate.curvature.bfgs import Bfgs
from osculate.curvature.lbfgs import LimitedBfgs
from osculate.curvature.newton import Newton
from osculate.problems.inputs import checked_scale
from osculate.problems.lengths import choose_lengths
from osculate.problems.objective import Objective
from osculate.problems.problem import Point
from osculate.problems.reasons import Halt, Reason, interruption
from osculate.problems.warning import warn
from osculate.solvers.minimize import Run
from osculate.steps.model import Model

if TYPE_CHECKING:
    from osculate.api.economy import Economy

LARGEST_LENGTH = 1e150
# The default `maxiter`: SciPy's 200 for each variable, and room for a small problem's long valley.
BASE_ITERATIONS, ITERATIONS_PER_VARIABLE = 3000, 200


def solve(
    problem: Objective,
    begin: Callable[[], Point],
    x: Any,
    method: str,
    scipy_method: str,
    options: dict[str, Any],
    callback: Callable[..., Any] | None,
    economy: "Economy | None" = None,
) -> Result:
    """Run a method from the point that `begin` evaluates, and describe how it ended.

    An `economy` may change the method on the way.
    """
    problem.evaluation_limit = options.get("maxfev") or options.get("maxfun") or math.inf
    keep = bool(options.get("history") or options.get("return_all"))
    is_trust_constr, began = scipy_method == "trust-constr", monotonic()
    observer = observer_for(callback, keep, options.get("progress"), is_trust_constr)
    run: Run | None = None
    with np.errstate(all="ignore"):
        try:
            run = _start(problem, begin(), method, scipy_method, options)
            limit = options.get("maxiter", BASE_ITERATIONS + ITERATIONS_PER_VARIABLE * len(x))
            halt = _iterate(
                run, problem, limit, observer, partial(economy.watch, run) if economy else None
            )
        except Halt as early:
            halt = early
        except KeyboardInterrupt:
            halt = interruption()
        finally:
            if observer:
                observer.close()
        point = run.point if run else problem.best or Point(x, math.nan, None)
        # A success holds for the point that was judged, and for no other.
        is_lower = problem.lowest < point.value - problem.noise(point.value)
        if problem.best and is_lower and halt.reason != Reason.CONVERGED:
            point = problem.best
        point = problem.confirmed(point, halt.reason)
    result = _state(problem, point, run.iterations if run else 0)
    result.update(
        success=halt.reason == Reason.CONVERGED,
        reason=halt.reason,
        message=with_advice(halt.reason, halt.message, halt.has_advice),
        method=economy.method if economy else method,
        derivatives=problem.derivatives,
        untraced=problem.untraced,
    )
    if run and is_trust_constr:
        result.update(_trust_constr_fields(problem, run, result, began))
    result["status"] = minimize_status(result, is_trust_constr)
    if run:
        _add_extras(result, run, observer, options)
    if run and economy and "hess_inv" not in result:  # As after the default of a black box.
        result["hess_inv"] = _inverse_of(economy.first_model or run.model)
    if options.get("stderr"):
        from osculate.sensitivity.likelihood import likelihood_covariance

        covariance = likelihood_covariance(problem, point, result.success)
        result.update(
            covariance=covariance,
            stderr=np.sqrt(covariance.diagonal()).reshape(problem.shape),
            nfev=problem.evaluations,
            njev=problem.gradient_evaluations,
            nhev=problem.hessian_evaluations,
        )
    if options.get("disp"):
        print(result)
        if not result.success:
            warn(result.message, RuntimeWarning)
    return result


def _start(
    problem: Objective, start: Point, method: str, scipy_method: str, options: dict[str, Any]
) -> Run:
    space = problem.space
    if not math.isfinite(start.value):
        raise Halt(Reason.NOT_FINITE, f"The function is {start.value} at the start.")
    size, slope = space.largest(start.x), space.largest(start.gradient)
    if not slope < math.inf:
        raise Halt(Reason.NOT_FINITE, "The gradient holds NaN or infinity at the start.")
    if size > LARGEST_LENGTH or slope > LARGEST_LENGTH * abs(start.value) > 0:
        raise ValueError(
            f"A variable's scale is beyond {1 / LARGEST_LENGTH:g} to {LARGEST_LENGTH:g}, which "
            f"float64 can square: x reaches {size:.0e} and the gradient {slope:.0e}. "
            "Change the units."
        )
    if "initial_trust_radius" in options or "max_trust_radius" in options:
        options.setdefault("x_scale", 1.0)  # The caller's radius is in the caller's units.
    if "x_scale" in options:
        lengths = checked_scale(options["x_scale"], len(start.x))
        problem.set_lengths(space.from_host(lengths), None)
    elif problem.first_start is None:
        choose_lengths(problem, start)
    problem.first_start = problem.first_start or Point(start.x, start.value, None)
    model, control = METHODS[method].build(problem, options)
    return Run(model, control, start, given_tolerances(options, scipy_method))


def _iterate(
    run: Run,
    problem: Objective,
    limit: float,
    observer: Observer | None,
    watch: Callable[[], None] | None,
) -> Halt:
    if observer is None:
        return run.finish(limit, watch)
    slope, began = lambda: problem.space.largest(run.gradient), monotonic()

    def describe() -> Result:
        state = _state(problem, run.point, run.iterations)
        if observer.is_trust_constr:
            state.update(_trust_constr_fields(problem, run, state, began))
        return state

    def notify() -> None:
        observer.notify(describe, slope)
        if watch is not None:
            watch()

    observer.record(describe, slope)
    return run.finish(limit, notify)


def _trust_constr_fields(problem: Objective, run: Run, state: Result, began: float) -> Result:
    return Result(
        grad=state.jac,
        lagrangian_grad=problem.export(run.gradient),
        optimality=problem.space.largest(run.gradient),
        constr_violation=0.0,
        niter=state.nit,
        tr_radius=getattr(run.control, "radius", math.nan),
        execution_time=monotonic() - began,
    )


def _state(problem: Objective, point: Point, iterations: int) -> Result:
    gradient = point.x * math.nan if point.gradient is None else point.gradient
    return Result(
        x=problem.export(point.x),
        fun=point.value,
        jac=problem.export(gradient),
        nit=iterations,
        nfev=problem.evaluations,
        njev=problem.gradient_evaluations,
        nhev=problem.hessian_evaluations,
    )


def _inverse_of(model: Model) -> Any:
    """Return SciPy's `hess_inv`: an array, or with bounds or few pairs an operator."""
    if isinstance(model, LimitedBfgs):
        return InverseHessian(model.pairs, model.scale)
    if isinstance(model, Newton):
        inverse = np.diag(model.scale) if model.point is None else _definite_inverse(model.hessian)
    else:
        assert isinstance(model, Bfgs)
        inverse = model.inverse_hessian()
    is_bounded = model.problem.box is not None and isinstance(inverse, np.ndarray)
    return DenseInverse.of(inverse) if is_bounded else inverse


def _definite_inverse(hessian: Any) -> Any:
    """Like that of BFGS, it is positive definite even where the Hessian is not."""
    scale = abs(hessian.diagonal())
    scale = np.where(scale > 0, scale, 1.0) ** -0.5
    curvatures, axes = np.linalg.eigh(hessian * scale * scale[:, None])
    root = scale[:, None] * axes / np.sqrt(np.maximum(abs(curvatures), EPSILON))
    return root @ root.T


def _add_extras(
    result: Result, run: Run, observer: Observer | None, options: dict[str, Any]
) -> None:
    is_on_host = run.problem.space is NUMPY  # As SciPy's operators are.
    if (isinstance(run.model, LimitedBfgs) and is_on_host) or isinstance(run.model, Bfgs):
        result["hess_inv"] = _inverse_of(run.model)
    elif isinstance(run.model, Newton) and result.success and run.model.point is not None:
        result["hess"] = run.model.hessian.copy()  # From the last iteration, a tiny step before x.
    if observer and observer.history is not None:
        if options.get("history"):
            result["history"] = observer.history
        if options.get("return_all"):
            result["allvecs"] = [state.x for state in observer.history]
