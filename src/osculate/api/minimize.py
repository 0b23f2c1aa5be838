"""`minimize`: the front door for a scalar function."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from osculate.api.assembly import assemble, check_method, default_method, uses_matrix
from osculate.api.inputs import bound_arrays, choice, paired_bounds, real_array, starting_point
from osculate.api.libraries import library_of
from osculate.api.objective import Objective, bind
from osculate.api.observers import Observer, observer_for
from osculate.api.options import checked_options, given_tolerances, resolve_method
from osculate.api.results import Result, with_advice
from osculate.api.values_only import SCHEMES, ValuesOnly
from osculate.api.workers import worker_map
from osculate.core.bounds import NumpyBox
from osculate.core.loop import Run
from osculate.core.problem import Point
from osculate.core.reasons import Halt, Reason
from osculate.core.scaling import typical_lengths
from osculate.curvature.bfgs import Bfgs
from osculate.curvature.lbfgs import LimitedBfgs
from osculate.linalg.space import NUMPY, Array

# autograd's gradient costs as much as some tens of calls; a Hessian takes n gradients.
AUTOGRAD_SIZE, AUTOGRAD_SIZE_FOR_HESSIANS = 50, 10


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str | Callable[..., Any] | None = None,
    jac: Any = None,
    hess: Any = None,
    hessp: Callable[..., Any] | None = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: dict[str, Any] | None = None,
    **keywords: Any,
) -> Result:
    """Find a local minimum of `fun(x, *args)`. The arguments are those of SciPy's `minimize`.

    Parameters
    ----------
    x0 : array of any shape; torch tensors; or a JAX pytree
        The start. `fun` and the result see x in this form.
    method : str, optional
        "newton", "trust-region", "levenberg-marquardt", "hessian-free", "bfgs", "lbfgs", "cg",
        "gradient-descent", or SciPy's name for one. By default it follows from the size and the
        derivatives given.
    jac : callable, True or str, optional
        The gradient; True if `fun` returns it beside the value; or "2-point", "3-point" or "cs".
    hess, hessp : callable, optional
        The Hessian (dense, sparse or an operator), or its product with a vector.
    bounds : Bounds or (low, high) pairs, optional
        `fun` is never called outside them.
    tol : float, optional
        As in SciPy. With no tolerance, the run ends at a confirmed minimum, in any units.
    callback : callable, optional
        Called after each iteration. It can end the run by raising `StopIteration`.
    options, **keywords
        Options, in either form; docs/api.md lists them.

    Returns
    -------
    Result
        The best point seen. `success` means a local minimum, and `reason` says why the run ended.

    Examples
    --------
    >>> valley = lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    >>> minimize(valley, [-1.2, 1.0]).x.round(6)
    array([1., 1.])
    """
    if constraints is not None and (not isinstance(constraints, tuple | list) or constraints):
        raise ValueError(
            "Osculate takes bounds but no general constraints: use scipy.optimize.minimize with "
            "method='SLSQP' or 'trust-constr' for those."
        )
    args = args if isinstance(args, tuple) else (args,)
    if tol is not None:
        keywords["tol"] = tol
    if callable(method):
        given = {"jac": jac, "hess": hess, "hessp": hessp, "bounds": bounds, "callback": callback}
        return method(fun, x0, args=args, **given, **(options or {}) | keywords)
    options = checked_options(options, keywords)
    if library_of(x0):
        from osculate.api.foreign import minimize_foreign

        functions = fun, jac, hess, hessp
        return minimize_foreign(x0, functions, args, method, bounds, callback, options)
    x = starting_point(x0)
    shape, x = x.shape, x.reshape(-1)
    limits = None if bounds is None else bound_arrays(*paired_bounds(bounds, shape), shape)
    box = None if limits is None else NumpyBox(NUMPY, *limits)
    if not (hess is None or callable(hess) or hasattr(hess, "update")):
        choice(hess, SCHEMES, "`hess`")
    hess = hess if callable(hess) else None
    method, spoken = choose_method(method, options, len(x), bounds, hess, hessp)

    if args or len(shape) > 1:
        fun, jac, hess, hessp = (
            bind(function, args, shape) for function in (fun, jac, hess, hessp)
        )
    if "preconditioner" in options:
        options["preconditioner"] = _flat(bind(options["preconditioner"], args, shape))
    x = x if box is None else box.clip(x)
    if jac is True or callable(jac):
        problem = Objective(fun, jac, hess, hessp, shape, box)
        return solve(problem, lambda: problem.evaluate(x), x, method, spoken, options, callback)
    plain = ValuesOnly(fun, None, hess, hessp, shape, box)
    wants_hessian = hess is None and uses_matrix(method, options)
    scheme, steps = _difference_plan(jac, x, options, wants_hessian)
    with worker_map(options.get("workers")) as mapper:
        begin = lambda: plain.begin(x, scheme, mapper, steps)  # noqa: E731
        return solve(plain, begin, x, method, spoken, options, callback)


def choose_method(
    method: Any, options: dict[str, Any], size: int, bounds: Any, hess: Any, hessp: Any
) -> tuple[str, str]:
    """Return our name for the method, and SciPy's, which decides what a tolerance means."""
    spoken = str(method).lower() if method else "bfgs" if bounds is None else "l-bfgs-b"
    if method is None:
        method = default_method(size, hess is not None, hessp is not None)
    else:
        method, subproblem = resolve_method(method)
        if subproblem:
            options.setdefault("subproblem", subproblem)
    check_method(method, options, size, hess is not None)
    return method, spoken


def _flat(function: Callable[..., Any]) -> Callable[..., Array]:
    return lambda x, vector: np.array(function(x.copy(), vector.copy()), float).reshape(x.shape)


def _difference_plan(
    jac: Any, x: Array, options: dict[str, Any], wants_hessian: bool
) -> tuple[str, Array | None]:
    """Return the scheme for derivatives, and the caller's own steps if there are any."""
    steps = None
    if "finite_diff_rel_step" in options:
        steps = abs(options["finite_diff_rel_step"] * np.where(x == 0, 1.0, x))
    elif "eps" in options:
        steps = abs(options["eps"] * np.ones_like(x))
    if jac is not None and jac is not False:
        return choice(jac, SCHEMES, "`jac`"), steps
    pays = len(x) >= (AUTOGRAD_SIZE_FOR_HESSIANS if wants_hessian else AUTOGRAD_SIZE)
    return "autograd" if pays and steps is None and "workers" not in options else "2-point", steps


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
            halt = Halt(Reason.INTERRUPTED, "Interrupted from the keyboard.")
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
        lengths = real_array(options["x_scale"], "x_scale").reshape(-1)
        if lengths.size not in (1, len(start.x)) or not ((lengths > 0) & (lengths < np.inf)).all():
            raise ValueError("`x_scale` must be one positive number, or one for each variable.")
        problem.set_lengths(space.from_host(lengths * np.ones(len(start.x))), None)
    else:
        problem.set_lengths(typical_lengths(space, start), start.x)
    return Run(*assemble(method, options, problem), start, given_tolerances(options, spoken))


def _iterate(run: Run, problem: Objective, limit: float, observer: Observer | None) -> Halt:
    if observer is None:
        return run.finish(limit)
    describe = lambda: _state(problem, run.point, run.iterations)  # noqa: E731
    slope = lambda: problem.space.largest(run.gradient)  # noqa: E731
    observer.record(describe, slope)
    return run.finish(limit, lambda point: observer.notify(describe, slope))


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
        result["hess_inv"] = run.model.inverse_hessian()
    elif isinstance(run.model, LimitedBfgs):
        result["hess_inv"] = InverseHessian(run.model)
    elif getattr(run.model, "point", None) is run.point and hasattr(run.model, "hessian"):
        result["hess"] = run.model.hessian.copy()
    if observer and observer.history is not None:
        if options.get("history"):
            result["history"] = observer.history
        if options.get("return_all"):
            result["allvecs"] = [state.x for state in observer.history]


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
