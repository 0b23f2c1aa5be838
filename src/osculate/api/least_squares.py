"""`least_squares`: the front door for a vector of residuals."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from osculate.api.foreign_squares import ForeignResiduals
from osculate.api.results import Result
from osculate.api.squares_errors import standard_errors
from osculate.api.squares_observer import watch
from osculate.api.squares_options import (
    UNSET,
    apply_options,
    checked_jacobian,
    checked_start,
    new_parameters,
    require_gtol,
    verdict_fields,
)
from osculate.api.squares_tape import require_room_for_jacobian, trace_residuals
from osculate.api.workers import worker_map
from osculate.api.wrapping import is_wrapped, wrapped
from osculate.arrays.space import Array
from osculate.derivatives.differences import SCHEMES
from osculate.problems.inputs import (
    choice,
    has_constraints,
    require_finite,
    starting_point,
)
from osculate.problems.libraries import library_of
from osculate.problems.losses import NEWTON
from osculate.problems.residuals import ResidualFunction
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.solvers.squares.called import transposed_product, weighted_rows
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.outcome import Interrupted, Outcome
from osculate.starts.recovery import confirmed, solve
from osculate.tape.trace import Call

STATE = ("x", "cost", "optimality", "nit", "nfev")
LAZY_JACOBIAN = 2_000_000  # Entries. A larger taped Jacobian is computed only if it is asked for.
MOST_DENSE = 25_000_000  # Entries. A larger one that is sparse is returned as such.
SEARCH_GAIN = 1e-6  # A history that ends further above the answer has missed the gain of a search.


def least_squares(
    fun: Callable[..., Any],
    x0: Any,
    jac: Any = None,
    bounds: Any = None,
    method: str | None = None,
    ftol: float | None = UNSET,
    xtol: float | None = UNSET,
    gtol: float | None = UNSET,
    x_scale: Any = None,
    loss: Any = "linear",
    f_scale: float = 1.0,
    diff_step: Any = None,
    tr_solver: str | None = None,
    tr_options: dict[str, Any] | None = None,
    jac_sparsity: Any = None,
    max_nfev: int | None = None,
    verbose: int = 0,
    args: Any = (),
    kwargs: dict[str, Any] | None = None,
    callback: Callable[..., Any] | None = None,
    workers: Any = None,
    *,
    constraints: Any = (),
    stderr: bool = False,
    has_aux: bool = False,
    history: bool = False,
    progress: bool | str | None = None,
) -> Result:
    """Minimize ½ Σ ρ(fun(x)²). The arguments are those of SciPy's `least_squares`.

    Parameters
    ----------
    jac : callable or str, optional
        A function that returns the Jacobian (dense, sparse or an operator), or "2-point",
        "3-point" or "cs". By default `fun` is traced for exact derivatives, or else differenced.
    bounds : (lower, upper) or Bounds, optional
        `fun` is never called outside them. Equal bounds hold a variable still.
    method : str, optional
        "trust-region", "levenberg-marquardt", "dogleg", "hessian-free", or SciPy's name for one.
    ftol, xtol, gtol : float, optional
        As in SciPy. With none given, the run goes on to the accuracy that the function allows.
    loss : str or callable
        "linear", "soft_l1", "huber", "cauchy", "arctan", or a function as in SciPy.
    jac_sparsity : matrix, optional
        The pattern of the Jacobian, which makes differences and linear algebra sparse.
    constraints : dict, LinearConstraint, NonlinearConstraint, or a list of them
        As for `minimize`.
    stderr : bool
        Add `covariance` and `stderr`, scaled by the scatter of the residuals as in `curve_fit`.
    has_aux : bool
        `fun` returns (residuals, aux), and the result has `aux` at the answer.
    progress : bool or "table", optional
        By default a long solve shows a live line, on a terminal only.

    Returns
    -------
    Result
        SciPy's fields, with `reason`, `derivatives` and `nit`.

    Examples
    --------
    >>> t = np.arange(5.0)
    >>> least_squares(lambda p: p[0] * np.exp(-p[1] * t) - 2.0**-t, [3, 1]).x.round(6)
    array([1.      , 0.693147])
    """
    args, kwargs = tuple(args) if np.iterable(args) else (args,), kwargs or {}
    if has_aux or is_wrapped(fun, x0):
        return wrapped(least_squares, locals() | {"has_aux": False}, has_aux)
    if has_constraints(constraints):
        return _constrained(dict(locals()))
    foreign = ForeignResiduals(fun, x0, jac, bounds, args, kwargs) if library_of(x0) else None
    if foreign:
        fun, x0, jac, bounds = (
            foreign.library.residuals,
            foreign.start,
            foreign.jacobian,
            foreign.bounds,
        )
        x_scale, args, kwargs = foreign.scale(x_scale), (), {}
    translate = foreign.translate if foreign else lambda result: result
    start = starting_point(x0)
    if start.ndim > 1:
        raise ValueError(f"`x0` must be a vector, but its shape is {start.shape}.")
    parameters = new_parameters(start, bounds)
    if bounds is not None:
        for side in () if hasattr(bounds, "lb") else bounds:
            if np.shape(side) not in ((), start.shape):
                raise ValueError(
                    f"`bounds` has {np.size(side)} entries for {len(start)} variables."
                )
        parameters = checked_start(parameters)
    function = ResidualFunction(fun, args, kwargs)
    problem = SquaresProblem(Residuals(function), parameters)
    if foreign:
        problem.precision, problem.automatic = foreign.precision(), foreign.given is None
        problem.algebra = foreign.library.algebra
        problem.cost_gradient = foreign.library.cost_gradient if problem.automatic else None
    options = apply_options(
        problem,
        None,
        method=method,
        loss=loss,
        f_scale=f_scale,
        ftol=ftol,
        xtol=xtol,
        gtol=gtol,
        x_scale=x_scale,
        diff_step=diff_step,
        max_nfev=max_nfev,
        tr_solver=tr_solver,
        tr_options=tr_options,
    )
    with np.errstate(all="ignore"), worker_map(workers) as problem.mapper:
        if callable(jac):
            given = lambda x: function.without_masked_rows(jac(x, *args, **kwargs))  # noqa: E731
            problem.jacobian = checked_jacobian(given, problem)
        elif jac is not None:
            problem.scheme = choice(jac, SCHEMES, "`jac`")
        if jac_sparsity is not None and not callable(jac):
            problem.pattern = _checked_pattern(jac_sparsity, problem)
        if jac is None and diff_step is None and workers is None:
            trace_residuals(
                problem, Call(partial(fun, **kwargs) if kwargs else fun, args, is_complex=None)
            )
        if not callable(jac):
            require_room_for_jacobian(problem)
        progress = "table" if verbose == 2 else progress
        options, observer = watch(problem, options, progress, callback, history, translate)
        try:
            outcome = solve(problem, options)
        except Interrupted as interrupted:
            outcome = confirmed(problem, options, interrupted.outcome, None)
        finally:
            if observer:
                observer.close()
        if not outcome.cost < math.inf:
            require_finite(outcome.residuals, "fun(x0)", " Choose another start.")
        result = translate(_result(problem, options, outcome))
        if stderr:
            result.update(standard_errors(problem, outcome))
    if observer and history:
        states = result["history"] = observer.history or []
        if not states or states[-1].cost > (1 + SEARCH_GAIN) * result.cost:
            states.append(Result({key: result[key] for key in STATE}))
    if verbose:
        print(result)
    return result


def _constrained(given: dict[str, Any]) -> Result:
    from osculate.api.constrained_squares import least_squares_constrained

    return least_squares_constrained(given)


def _checked_pattern(sparsity: Any, problem: SquaresProblem) -> Any:
    pattern = sparsity if scipy.sparse.issparse(sparsity) else np.atleast_2d(sparsity)
    pattern, shape = scipy.sparse.csc_array(pattern) != 0, (problem.points, problem.parameters.size)
    if pattern.shape != shape:
        raise ValueError(f"`jac_sparsity` must have shape {shape}, not {pattern.shape}.")
    pattern.sort_indices()
    return pattern


def _result(problem: SquaresProblem, options: Options, outcome: Outcome) -> Result:
    x, (_, lower, upper, _), residuals = outcome.x.copy(), problem.parameters, outcome.residuals
    _, local, weights = problem.loss.weigh(residuals, NEWTON)
    result = SquaresResult(x=x, fun=residuals)
    jacobian = outcome.jacobian
    if problem.tape is not None and len(x) * len(residuals) > LAZY_JACOBIAN and weights is None:
        result.__dict__["taped"], gradient = problem, outcome.gradient
    else:
        jacobian = jacobian if problem.tape is None else _taped_jacobian(problem, x)
        gradient = transposed_product(jacobian, residuals if weights is None else local * weights)
        result["jac"] = jacobian if weights is None else weighted_rows(jacobian, weights)
    result["grad"] = gradient
    result["optimality"] = problem.parameters.optimality(x, gradient)
    result["active_mask"] = np.where(x <= lower, -1, x >= upper)
    require_gtol(options, outcome, result.optimality)
    result.update(verdict_fields(options, outcome, problem.untraced))
    return result


def _taped_jacobian(problem: SquaresProblem, x: Array) -> Any:
    """As in SciPy, it is an array unless the caller gave a pattern; or unless it is huge."""
    jacobian = problem.taped_jacobian(x)
    is_small = problem.pattern is None and math.prod(jacobian.shape) <= MOST_DENSE
    return jacobian.toarray() if is_small and scipy.sparse.issparse(jacobian) else jacobian


class SquaresResult(Result):
    """A result whose `jac`, if it is very large, is computed from the tape at first use."""

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name == "jac" else super().get(name, default)

    def __contains__(self, name: object) -> bool:
        return name == "jac" or super().__contains__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Result(self, jac=self["jac"]).__reduce__()

    def __missing__(self, name: str) -> Any:
        if name != "jac" or "taped" not in vars(self):
            raise KeyError(name)
        self["jac"] = _taped_jacobian(self.__dict__.pop("taped"), self["x"])
        return self["jac"]
