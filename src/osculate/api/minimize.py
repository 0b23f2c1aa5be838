"""`minimize`: the front door for a scalar function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from osculate.api.assembly import OPTIONS
from osculate.api.extended import is_extended, minimize_extended
from osculate.api.options import checked_options
from osculate.api.results import Result
from osculate.api.running import solve
from osculate.api.selection import choose_method
from osculate.api.workers import worker_map
from osculate.arrays.space import NUMPY, Array
from osculate.derivatives.differences import SCHEMES, GivenSteps
from osculate.problems.bounds import NumpyBox
from osculate.problems.inputs import (
    bound_arrays,
    choice,
    has_constraints,
    paired_bounds,
    real_array,
    starting_point,
)
from osculate.problems.libraries import library_of
from osculate.problems.objective import Objective, bind
from osculate.problems.values_only import ValuesOnly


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
    constraints : dict, LinearConstraint, NonlinearConstraint, or a list of them
        As in SciPy. The result then has `multipliers` and `constr_violation`.
    tol : float, optional
        As in SciPy. With no tolerance, the run ends at a confirmed minimum, in any units.
    callback : callable, optional
        Called after each iteration. It can end the run by raising `StopIteration`.
    options, **keywords
        Options, in either form; docs/api.md lists them. `l1=weights` adds Σ weights·|x|.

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
    args = args if isinstance(args, tuple) else (args,)
    if tol is not None:
        keywords["tol"] = tol
    if callable(method):
        given = {"jac": jac, "hess": hess, "hessp": hessp, "bounds": bounds, "callback": callback}
        given |= {"constraints": constraints} if has_constraints(constraints) else {}
        return method(fun, x0, args=args, **given, **(options or {}) | keywords)
    options = checked_options(options, keywords, OPTIONS)
    if is_extended(fun, x0, method, constraints, options):
        given = {"fun": fun, "x0": x0, "args": args, "method": method, "options": options}
        given |= {"jac": jac, "hess": hess, "hessp": hessp, "bounds": bounds, "callback": callback}
        return minimize_extended(minimize, given | {"constraints": constraints})
    if library_of(x0):
        from osculate.api.foreign import minimize_foreign

        functions = fun, jac, hess, hessp
        return minimize_foreign(x0, functions, args, method, bounds, callback, options)
    x = starting_point(x0)
    shape, x = x.shape, x.reshape(-1)
    limits = None if bounds is None else bound_arrays(*paired_bounds(bounds), shape)
    box = None if limits is None else NumpyBox(NUMPY, *limits)
    if not (hess is None or callable(hess) or hasattr(hess, "update")):
        choice(hess, SCHEMES, "`hess`")
    hess = hess if callable(hess) else None
    has_gradient = jac is True or callable(jac)
    scheme, steps = ("", None) if has_gradient else _difference_plan(jac, len(x), options)
    x, unbound = x if box is None else box.clip(x), (fun, args, shape)
    if args or len(shape) > 1:
        fun, jac, hess, hessp = (
            bind(function, args, shape) for function in (fun, jac, hess, hessp)
        )
    if "preconditioner" in options:
        options["preconditioner"] = _flat(bind(options["preconditioner"], args, shape))
    spent, untraced = 0, None
    if jac in (None, False) and steps is None and "workers" not in options:
        from osculate.api.traced import TracedAttempt

        attempt = TracedAttempt(unbound, (fun, hess, hessp), x, box)
        if (result := attempt.solve(method, options, callback)) is not None:
            return result
        spent, untraced = attempt.evaluations, attempt.obstacle
    method, scipy_method = choose_method(method, options, len(x), bounds, hess, hessp)
    if has_gradient:
        problem = Objective(fun, jac, hess, hessp, shape, box)
        return solve(
            problem, lambda: problem.evaluate(x), x, method, scipy_method, options, callback
        )
    with worker_map(options.get("workers")) as mapper:
        plain = ValuesOnly(fun, None, hess, hessp, shape, box)
        plain.evaluations, plain.untraced = spent, untraced
        begin = partial(plain.begin, x, scheme, mapper, steps)
        return solve(plain, begin, x, method, scipy_method, options, callback)


def _flat(function: Callable[..., Any]) -> Callable[..., Array]:
    return lambda x, vector: np.array(function(x.copy(), vector.copy()), float).reshape(x.shape)


def _difference_plan(jac: Any, size: int, options: dict[str, Any]) -> tuple[str, GivenSteps | None]:
    """Return the scheme for derivatives, and the caller's own steps if there are any.

    As in SciPy, `finite_diff_rel_step` goes with a named scheme, and `eps` with none.
    """
    named = jac is not None and jac is not False
    option, steps = "finite_diff_rel_step" if named else "eps", None
    if option in options:
        steps = GivenSteps(real_array(options[option], option).reshape(-1), named)
        if steps.sizes.size not in (1, size) or not np.isfinite(steps.sizes).all():
            raise ValueError(f"`{option}` must be one finite number, or one for each variable.")
    return choice(jac, SCHEMES, "`jac`") if named else "2-point", steps
