"""`l1=`: add Σ weights·|x| to the function, and keep the problem smooth.

x is split into p - q, with both at least zero and the penalty weights·(p + q). At a minimum one of
the two lies on its bound, and both do where x is zero, which is therefore exact.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
from scipy.optimize import Bounds
from scipy.sparse.linalg import aslinearoperator

from osculate.api.constraints import Constraint, read_constraints
from osculate.api.foreign_inputs import flat_side, with_arguments
from osculate.api.observers import Observer
from osculate.api.results import Result
from osculate.api.sourcing import Variables
from osculate.api.wrapping import Door, Inner
from osculate.arrays.space import Array
from osculate.problems.inputs import real_array, spread_over
from osculate.problems.sources import checked_matrix

REFUSED = ("stderr", "hess_inv0", "preconditioner")  # They would be about p and q.
DROPPED = ("hess", "hess_inv", "active_normals")
PER_VARIABLE = ("x_scale", "eps", "finite_diff_rel_step")


class Split:
    """z = (p, q), in one flat array of x's library. A variable with no weight is p alone."""

    def __init__(self, variables: Variables, weights: Any) -> None:
        self.variables, self.library, self.size = variables, variables.library, len(variables.x)
        self.weights = self.flat(weights, "l1")
        if not ((self.weights >= 0) & (self.weights < np.inf)).all():
            raise ValueError("`l1` must be finite and at least 0.")
        self.prices = variables.array(np.tile(self.weights, 2))
        identity = scipy.sparse.eye_array(self.size)
        self.difference = scipy.sparse.hstack([identity, -identity], format="csr")

    def flat(self, given: Any, name: str) -> Array:
        if self.library:
            return flat_side(self.library, given, 0.0, True)
        return spread_over(real_array(given, name), self.variables.shape, name)

    def parts(self, x: Array, opposite: Array) -> Array:
        is_split = self.weights > 0
        return np.append(
            np.where(is_split, x.clip(0), x), np.where(is_split, (-opposite).clip(0), 0)
        )

    def x_of(self, z: Any) -> Any:
        x = z[: self.size] - z[self.size :]
        return self.library.unflatten(x) if self.library else x.reshape(self.variables.shape)

    def host(self, given: Any) -> Any:
        return self.library.to_host(given) if self.library else given

    def doubled(self, like_x: Any) -> Array:
        """Return a gradient by x as one by z."""
        flat = self.library.flatten(like_x) if self.library else np.ravel(like_x)
        if len(flat) != self.size:
            raise ValueError(f"A derivative must have x's {self.size} entries, not {len(flat)}.")
        return np.append(flat, -flat)

    def hessian(self, given: Any) -> Any:
        matrix = checked_matrix(self.host(given), (self.size,) * 2, "The Hessian")
        both = aslinearoperator(self.difference) if hasattr(matrix, "matvec") else self.difference
        return both.T @ matrix @ both

    def objective(self, fun: Any, jac: Any, hess: Any, hessp: Any) -> dict[str, Any]:
        slope = lambda given: self.doubled(given) + np.tile(self.weights, 2)  # noqa: E731

        def penalized(z: Any) -> Any:
            output, penalty = fun(self.x_of(z)), (self.prices * z).sum()
            if jac is True and isinstance(output, tuple | list) and len(output) == 2:
                return output[0] + penalty, slope(output[1])
            return output + penalty

        return {
            "fun": Inner(penalized),
            "jac": (lambda z: slope(jac(self.x_of(z)))) if callable(jac) else jac,
            "hess": (lambda z: self.hessian(hess(self.x_of(z)))) if callable(hess) else hess,
            "hessp": hessp and (lambda z, v: self.doubled(hessp(self.x_of(z), self.x_of(v)))),
        }

    def constraint(self, one: Constraint) -> Constraint:
        if one.matrix is not None:
            return replace(one, matrix=one.matrix @ self.difference)
        fun, jac, hess = one.fun, one.jac, one.hess

        def jacobian(z: Any) -> Any:
            matrix = self.host(jac(self.x_of(z)))
            is_sparse = scipy.sparse.issparse(matrix)
            return (matrix if is_sparse else np.reshape(matrix, (-1, self.size))) @ self.difference

        return replace(
            one,
            fun=lambda z: fun(self.x_of(z)),
            jac=jacobian if callable(jac) else jac,
            hess=hess and (lambda z, weights: self.hessian(hess(self.x_of(z), weights))),
            sparsity=None if one.sparsity is None else one.sparsity @ self.difference,
            relative_step=None if np.ndim(one.relative_step) else one.relative_step,
        )

    def translate(self, state: Result) -> Result:
        """The gradient becomes the shortest subgradient, which is zero at a free minimum."""
        state = Result({key: value for key, value in state.items() if key not in DROPPED})
        z, size = np.asarray(self.host(state.x), float), self.size
        x = z[:size] - z[size:]
        state["fun"] -= 2 * float(self.weights @ np.minimum(z[:size], z[size:]))
        state["x"] = self.variables.export(x)
        for key in state.keys() & {"jac", "grad", "lagrangian_grad"}:
            upward, downward = np.asarray(self.host(state[key]), float).reshape(2, size)
            least = np.minimum(upward, 0) - np.minimum(downward, 0)
            is_plain = (x > 0) | (self.weights == 0)
            state[key] = self.variables.export(
                np.where(is_plain, upward, np.where(x < 0, -downward, least))
            )
        return state


def minimize_with_l1(minimize: Door, given: dict[str, Any]) -> Result:
    options = dict(given["options"])
    for name in REFUSED:
        if options.get(name) is not None and options[name] is not False:
            raise ValueError(f"`{name}` cannot be used with `l1`.")
    variables = Variables.read(given["x0"], given["bounds"], True)
    split = Split(variables, options.pop("l1"))
    (lower, upper) = variables.bounds
    is_shown = options.pop("disp", False)
    for name in options.keys() & PER_VARIABLE:
        options[name] = np.tile(split.flat(options[name], name), 2)
    functions = (
        with_arguments(given[name], given["args"], {}) for name in ("fun", "jac", "hess", "hessp")
    )
    result = minimize(
        **split.objective(*functions),
        x0=variables.array(split.parts(variables.x, variables.x)),
        method=given["method"],
        bounds=Bounds(split.parts(lower, upper), split.parts(upper, lower)),
        constraints=list(map(split.constraint, read_constraints(given["constraints"], split.size))),
        callback=given["callback"] and _translated(given["callback"], split, given["method"]),
        options=options,
    )
    result = split.translate(result)
    if "history" in result:
        result["history"] = list(map(split.translate, result.history))
    if "allvecs" in result:
        result["allvecs"] = list(map(split.x_of, result.allvecs))
    if is_shown:
        print(result)
    return result


def _translated(callback: Any, split: Split, method: Any) -> Callable[..., None]:
    observer = Observer(callback, False, None, str(method).lower() == "trust-constr")
    return lambda intermediate_result: observer.notify(
        lambda: split.translate(intermediate_result), float
    )
