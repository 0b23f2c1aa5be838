"""`least_squares` with general constraints."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from osculate.api.constrained import given_lengths
from osculate.api.constraints import Constraint, read_constraints
from osculate.api.foreign_inputs import with_arguments
from osculate.api.observers import observer_for
from osculate.api.programs import Solve
from osculate.api.results import Result
from osculate.api.sourcing import Variables
from osculate.api.squares_options import STATUS, UNSET, checked_loss, checked_tolerances
from osculate.arrays.space import NUMPY
from osculate.derivatives.differences import SCHEMES
from osculate.problems.inputs import choice, require_finite
from osculate.problems.losses import FOR_ERRORS, Loss
from osculate.problems.residuals import ResidualFunction
from osculate.problems.sources import Budget
from osculate.sensitivity.constrained import fit_covariance
from osculate.solvers.constrained.sqp import Sqp
from osculate.solvers.squares.options import Tolerances

SPARSE_RESULT = 0.1  # A large Jacobian with a smaller share of entries is returned as sparse.
LARGE_JACOBIAN = 1e5


def least_squares_constrained(given: dict[str, Any]) -> Result:
    """`given` holds the arguments of `least_squares`, by name."""
    variables = Variables.read(given["x0"], given["bounds"], False)
    if len(variables.shape) > 1:
        raise ValueError(f"`x0` must be a vector, but its shape is {variables.shape}.")
    loss, limit, x_scale = given["loss"], given["max_nfev"], given["x_scale"]
    if limit is not None and not limit >= 1:
        raise ValueError(f"`max_nfev` must be None or at least 1, not {limit!r}.")
    tests = {name: given[name] for name in ("ftol", "xtol", "gtol")}
    is_tested = any(value is not UNSET for value in tests.values())
    progress = "table" if given["verbose"] == 2 else given["progress"]
    solve = Solve(
        _residuals(given["fun"], variables, given),
        read_constraints(given["constraints"], len(variables.x)),
        variables,
        Budget(),
        loss if isinstance(loss, Loss) else checked_loss(loss, given["f_scale"], None),
        lengths=given_lengths(variables, None if isinstance(x_scale, str) else x_scale),
        iteration_limit=limit,
        trials=Budget(limit or math.inf, spent=1),
        observer=observer_for(given["callback"], given["history"], progress, False),
        test=partial(_passed, checked_tolerances(tests, False)) if is_tested else None,
    )
    result, point = solve.finish(_state), solve.point
    if solve.run is None:
        require_finite(point.outputs[: solve.program.head], "fun(x0)", " Choose another start.")
    else:
        matrix = solve.program.residual_jacobian(point)
        size = math.prod(matrix.shape)
        is_sparse = size > LARGE_JACOBIAN and len(matrix.values) < SPARSE_RESULT * size
        result["jac"] = matrix.sparse() if is_sparse else variables.array(matrix.dense())
    lower, upper = variables.bounds
    result.update(
        grad=variables.export(solve.gradient),
        active_mask=np.where(point.x <= lower, -1, point.x >= upper),
        status=STATUS[result.reason],
    )
    if solve.observer and given["history"]:
        result["history"] = solve.observer.history
    if given["stderr"]:
        result.update(_errors(solve, result))
    if given["verbose"]:
        print(result)
    return result


def _residuals(fun: Callable[..., Any], variables: Variables, given: dict[str, Any]) -> Constraint:
    jac, args, kwargs = given["jac"], given["args"], given["kwargs"]
    if not (jac is None or callable(jac)):
        jac = choice(jac, SCHEMES, "`jac`")
    residuals = Constraint("`fun`", with_arguments(fun, args, kwargs))
    jac = with_arguments(jac, args, kwargs)
    if variables.library is None:
        residuals.checked = checked = ResidualFunction(fun, args, kwargs)
        if callable(plain := jac):
            jac = lambda x: _real_rows(checked.without_masked_rows(plain(x)))  # noqa: E731
    residuals.jac = variables.flat(jac)
    residuals.sparsity, residuals.relative_step = given["jac_sparsity"], given["diff_step"]
    return residuals


def _real_rows(matrix: Any) -> Any:
    is_complex = isinstance(matrix, np.ndarray) and matrix.dtype.kind == "c"
    return np.vstack([matrix.real, matrix.imag]) if is_complex else matrix


def _passed(given: Tolerances, run: Sqp) -> str | None:
    point, before = run.point, run.previous
    if NUMPY.largest(run.optimality_residuals()) < given.gtol:
        return "`gtol` termination condition is satisfied."
    if before is None or not run.was_whole:
        return None
    if max(abs(before.value - point.value), run.progress.gain) < given.ftol * point.value:
        return "`ftol` termination condition is satisfied."
    if np.linalg.norm(point.x - before.x) < given.xtol * (given.xtol + np.linalg.norm(point.x)):
        return "`xtol` termination condition is satisfied."
    return None


def _state(solve: Solve) -> Result:
    residuals = solve.point.outputs[: solve.program.head].copy()
    return solve.state(cost=solve.point.value, fun=solve.variables.array(residuals))


def _errors(solve: Solve, result: Result) -> dict[str, Any]:
    point, program, size = solve.point, solve.program, len(solve.point.x)
    covariance = np.full((size, size), math.nan)
    if result.success and program.loss is not None:
        covariance = fit_covariance(
            program.residual_jacobian(point, FOR_ERRORS).sparse(),
            point.outputs[: program.head],
            program.loss,
            result.active_normals,
            np.less(*solve.variables.bounds),
        )
    return {"covariance": covariance, "stderr": np.sqrt(covariance.diagonal())}
