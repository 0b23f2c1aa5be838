"""Run a method on a problem, and describe how it ended."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from osculate.api.assembly import assemble
from osculate.api.inputs import checked_scale
from osculate.api.observers import Observer, observer_for
from osculate.api.options import given_tolerances
from osculate.api.results import Result, with_advice
from osculate.core.loop import Run
from osculate.core.problem import Point
from osculate.core.reasons import Halt, Reason, interruption
from osculate.core.scaling import choose_lengths
from osculate.curvature.bfgs import Bfgs
from osculate.curvature.lbfgs import LimitedBfgs
from osculate.curvature.newton import Newton
from osculate.linalg.space import Array
from osculate.problems.objective import Objective


def solve(
    problem: Objective,
    begin: Callable[[], Point],
    x: Any,
    method: str,
    spoken: str,
    options: dict[str, Any],
    callback: Callable[..., Any] | None,
) -> Result:
    """Run a method from the point that `begin` evaluates, and describe how it ended."""
    problem.evaluation_limit = options.get("maxfev") or options.get("maxfun") or math.inf
    keep = bool(options.get("history") or options.get("return_all"))
    observer = observer_for(callback, keep, options.get("progress"))
    run: Run | None = None
    with np.errstate(all="ignore"):
        try:
            run = _start(problem, begin(), method, spoken, options)
            halt = _iterate(run, problem, options.get("maxiter", 3000 + 200 * len(x)), observer)
        except Halt as early:
            halt = early
        except KeyboardInterrupt:
            halt = interruption()
        finally:
            if observer:
                observer.close()
    point = run.point if run else problem.best or Point(x, math.nan, None)
    if problem.best and problem.lowest < point.value - problem.noise(point.value):
        point = problem.best
    result = _state(problem, point, run.iterations if run else 0)
    result.update(
        success=halt.reason == Reason.CONVERGED,
        status=99 if halt.reason == Reason.STOPPED else int(halt.reason),
        reason=halt.reason,
        message=with_advice(halt.reason, halt.message),
        method=method,
        derivatives=problem.derivatives,
    )
    if run:
        _add_extras(result, run, observer, options)
    if options.get("stderr"):
        from osculate.api.likelihood import add_errors

        add_errors(result, problem, point)
    if options.get("disp"):
        print(result)
        if not result.success:
            warnings.warn(result.message, RuntimeWarning, stacklevel=3)
    return result


def _start(
    problem: Objective, start: Point, method: str, spoken: str, options: dict[str, Any]
) -> Run:
    space = problem.space
    if not math.isfinite(start.value):
        raise Halt(Reason.NOT_FINITE, f"The function is {start.value} at the start.")
    if not space.largest(start.gradient) < math.inf:
        raise Halt(Reason.NOT_FINITE, "The gradient holds NaN or infinity at the start.")
    if "initial_trust_radius" in options or "max_trust_radius" in options:
        options.setdefault("x_scale", 1.0)  # The caller's radius is in the caller's units.
    if "x_scale" in options:
        lengths = checked_scale(options["x_scale"], len(start.x))
        problem.set_lengths(space.from_host(lengths), None)
    else:
        choose_lengths(problem, start)
    return Run(*assemble(method, options, problem), start, given_tolerances(options, spoken))


def _iterate(run: Run, problem: Objective, limit: float, observer: Observer | None) -> Halt:
    if observer is None:
        return run.finish(limit)
    describe = lambda: _state(problem, run.point, run.iterations)  # noqa: E731
    slope = lambda: problem.space.largest(run.gradient)  # noqa: E731
    observer.record(describe, slope)
    return run.finish(limit, lambda: observer.notify(describe, slope))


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


def _add_extras(
    result: Result, run: Run, observer: Observer | None, options: dict[str, Any]
) -> None:
    if isinstance(run.model, Bfgs):
        inverse = run.model.inverse_hessian()
        bounded = run.problem.box is not None and isinstance(inverse, np.ndarray)
        result["hess_inv"] = inverse.view(DenseInverse) if bounded else inverse
    elif isinstance(run.model, LimitedBfgs):
        result["hess_inv"] = InverseHessian(run.model)
    elif isinstance(run.model, Newton) and result.success and run.model.point is not None:
        result["hess"] = run.model.hessian.copy()  # From the last iteration, a tiny step before x.
    if observer and observer.history is not None:
        if options.get("history"):
            result["history"] = observer.history
        if options.get("return_all"):
            result["allvecs"] = [state.x for state in observer.history]


class DenseInverse(np.ndarray):
    """An array that can also be read as SciPy's operator, which a bounded run returns there."""

    def todense(self) -> Array:
        return np.asarray(self)

    def matvec(self, vector: Array) -> Array:
        return self.todense() @ vector


class InverseHessian(LinearOperator):
    """L-BFGS's inverse Hessian. It holds the pairs but not the function, so it pickles."""

    def __init__(self, model: LimitedBfgs) -> None:
        self.pairs, self.scale = model.pairs, model.scale
        self.shape, self.dtype = (len(model.scale),) * 2, np.dtype(float)

    def _matvec(self, vector: Array) -> Any:
        vector = np.array(vector, float).reshape(-1)
        return (
            -self.pairs.descend(self.scale, vector)[0] if self.pairs.stored else self.scale * vector
        )

    _rmatvec = _matvec

    def todense(self) -> Any:
        return self @ np.eye(self.shape[0])
