"""`least_squares`: the front door for a vector of residuals."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import aslinearoperator

from osculate.api.foreign_squares import ForeignResiduals
from osculate.api.observers import watch
from osculate.api.results import Result
from osculate.api.squares_options import (
    UNSET,
    apply_options,
    checked_jacobian,
    new_setup,
    require_gtol,
    require_inside,
    verdict_fields,
)
from osculate.api.workers import worker_map
from osculate.arrays.space import Array
from osculate.derivatives.differences import SCHEMES
from osculate.problems.bounds import is_free
from osculate.problems.inputs import choice, require_finite, require_memory, starting_point
from osculate.problems.libraries import library_of
from osculate.problems.losses import NEWTON
from osculate.problems.residuals import ResidualFunction
from osculate.solvers.squares.called import transposed_product
from osculate.solvers.squares.outcome import Interrupted, Outcome
from osculate.solvers.squares.tall import taped_jacobian
from osculate.solvers.squares.task import Residuals, Task
from osculate.solvers.squares.vectors import BOUNDS
from osculate.starts.recovery import confirmed, solve
from osculate.tape.trace import trace
from osculate.tape.traced import ParameterVector

STATE = ("x", "cost", "optimality", "nit", "nfev")
LAZY_JACOBIAN = 2_000_000  # Entries. A larger taped Jacobian is computed only if it is asked for.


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
    setup = new_setup(start, bounds)
    if bounds is not None:
        for side in () if hasattr(bounds, "lb") else bounds:
            if np.shape(side) not in ((), start.shape):
                raise ValueError(
                    f"`bounds` has {np.size(side)} entries for {len(start)} variables."
                )
        require_inside(setup)
    function = ResidualFunction(fun, args, kwargs)
    task = Task(Residuals(function), setup)
    if foreign:
        task.precision, task.automatic = foreign.precision(), foreign.given is None
        task.algebra = foreign.library.algebra
    apply_options(
        task,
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
    with np.errstate(all="ignore"), worker_map(workers) as task.mapper:
        if callable(jac):
            given = lambda x: function.without_masked_rows(jac(x, *args, **kwargs))  # noqa: E731
            task.jacobian = checked_jacobian(given, task)
        elif jac is not None:
            task.scheme = choice(jac, SCHEMES, "`jac`")
        if jac_sparsity is not None and not callable(jac):
            task.pattern = _checked_pattern(jac_sparsity, task)
        elif jac is None and diff_step is None and workers is None:
            call = lambda tape: fun(ParameterVector.of(tape), *args, **kwargs)  # noqa: E731
            task.tape = trace(call, len(start), None)
        if task.pattern is None and not callable(jac) and len(start) > 1000:
            numbers = 3.0 * (task.points + 2 * len(start)) * len(start)
            require_memory(numbers, "A dense Jacobian of this size", "Give `jac_sparsity`.")
        observer = watch(task, "table" if verbose == 2 else progress, callback, history, translate)
        try:
            outcome = solve(task)
        except Interrupted as interrupted:
            outcome = confirmed(task, interrupted.outcome, None)
        finally:
            if observer:
                observer.close()
        if not outcome.cost < math.inf:
            require_finite(outcome.residuals, "fun(x0)", " Choose another start.")
        result = translate(_result(task, outcome))
    if observer and history:
        states = result["history"] = observer.history or []
        if not states or states[-1].cost > (1 + 1e-6) * result.cost:  # A search made the last gain.
            states.append(Result({key: result[key] for key in STATE}))
    if foreign:
        foreign.library.guard(result, foreign.given_bounds)
    if verbose:
        print(result)
    return result


def _checked_pattern(sparsity: Any, task: Task) -> Any:
    pattern = sparsity if scipy.sparse.issparse(sparsity) else np.atleast_2d(sparsity)
    pattern, shape = scipy.sparse.csc_array(pattern) != 0, (task.points, task.setup.shape[1])
    if pattern.shape != shape:
        raise ValueError(f"`jac_sparsity` must have shape {shape}, not {pattern.shape}.")
    pattern.sort_indices()
    return pattern


def _result(task: Task, outcome: Outcome) -> Result:
    x, (lower, upper), residuals = outcome.x.copy(), task.setup[BOUNDS], outcome.residuals
    _, local, weights = task.loss.weigh(residuals, NEWTON)
    result = SquaresResult(x=x, fun=residuals)
    jacobian = outcome.jacobian
    if task.tape is not None and len(x) * len(residuals) > LAZY_JACOBIAN and weights is None:
        result.__dict__["tape"], gradient = task.tape, outcome.slopes()[0]
    else:
        jacobian = jacobian if task.tape is None else taped_jacobian(task.tape, x)
        gradient = transposed_product(jacobian, residuals if weights is None else local * weights)
        result["jac"] = jacobian if weights is None else _weighted(jacobian, weights)
    result["grad"] = gradient
    result["optimality"] = float(abs(gradient * is_free(x, gradient, lower, upper)).max())
    result["active_mask"] = np.where(x <= lower, -1, x >= upper)
    require_gtol(task, outcome, result.optimality)
    result.update(verdict_fields(task, outcome))
    return result


def _weighted(jacobian: Any, weights: Array) -> Any:
    rows = scipy.sparse.diags_array(weights)
    return aslinearoperator(rows) @ jacobian if hasattr(jacobian, "matvec") else rows @ jacobian


class SquaresResult(Result):
    """A result whose `jac`, if it is very large, is computed from the tape at first use."""

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name == "jac" else super().get(name, default)

    def __contains__(self, name: object) -> bool:
        return name == "jac" or super().__contains__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        # A tape holds addresses that mean nothing to another process.
        return Result(self, jac=self["jac"]).__reduce__()

    def __missing__(self, name: str) -> Any:
        if name != "jac" or "tape" not in vars(self):
            raise KeyError(name)
        self["jac"] = taped_jacobian(self.__dict__.pop("tape"), self["x"])
        return self["jac"]
