"""Attach a solution to autograd's graph, by the implicit function theorem."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, minres
from torch import Tensor

from osculate.api.conditions import Conditions, balanced_inverse
from osculate.api.constraints import read_constraints
from osculate.api.foreign_inputs import open_library
from osculate.api.results import Result
from osculate.api.wrapping import Door, Inner
from osculate.arrays.space import Array
from osculate.arrays.torch_layout import Layout
from osculate.derivatives.torch_dependence import Implicit, Undifferentiable, reaches_other_leaves
from osculate.derivatives.torch_passes import dense_jacobian, pull_back
from osculate.linalg.square import krylov_solver
from osculate.problems.inputs import has_constraints
from osculate.problems.tensors import tensors_in

LARGEST_DENSE = 500  # Unknowns. Beyond, an iterative solve takes fewer passes than a matrix does.
MOST_ROUNDS = 5  # Of an iterative solve, each on what the last has left.
# Shares of the dtype's digits: those that an iterative solve aims for, and those it must reach.
SOUGHT_DIGITS, LEAST_DIGITS = 0.75, 0.5


class Watch:
    """Notes at a function's first call whether it depends on tensors that require a gradient."""

    depends = False

    def over(self, function: Callable[..., Any]) -> Callable[..., Any]:
        is_first = True

        def call(x: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_first
            result = function(x, *args, **kwargs)
            if is_first:
                is_first = False
                self.depends |= reaches_other_leaves(tensors_in(result), tensors_in(x))
            return result

        return call


def differentiable(door: Door, given: dict[str, Any]) -> Result:
    watch, changes = Watch(), {}
    if has_constraints(given.get("constraints")):
        constraints = read_constraints(given["constraints"], open_library(given["x0"], id).size)
        changes["constraints"] = [
            replace(one, fun=one.fun and watch.over(one.fun)) for one in constraints
        ]
    result = door(**given | changes | {"fun": Inner(watch.over(given["fun"]))})
    settings = tensors_in([given.get("bounds"), given.get("options", {}).get("l1")])
    if watch.depends or any(tensor.requires_grad for tensor in settings):
        _attach(result, Conditions(door.__name__, given))
    return result


def _attach(result: Result, conditions: Conditions) -> None:
    library = conditions.library
    x = library.joined(library.spread(result.x), like_x=True)
    multipliers = result.get("multipliers", x[:0]).to(x)
    with torch.no_grad():
        conditions.set_limits([len(function(x)) for function in conditions.functions])
    held = conditions.held(x, multipliers)
    z = conditions.pack(x, multipliers, held).detach().requires_grad_()
    residual = conditions.residual(z, held)

    def adjoint(weights: Tensor) -> Tensor:
        if not result.success:
            raise RuntimeError(
                f"The solve ended as '{result.reason}', so its answer has no derivative. To treat "
                "it as a constant, `detach()` it."
            )
        return _solve_transposed(residual, z, weights, conditions)

    found, multipliers = conditions.unpack(Implicit.apply(residual, z.detach(), adjoint), held)
    found = x + (found - found.detach())  # A bound may differ from x by its rounding.
    result["x"] = library.unflatten(found)
    if "multipliers" in result:
        result["multipliers"] = multipliers
    if conditions.door != "minimize":
        result["fun"] = conditions.fun(found)
    for key in ("jac", "grad"):
        if tensors_in(result.get(key)):
            result[key] = library.map_arrays(
                result[key], lambda part: Undifferentiable.apply(part, found)
            )


def _solve_transposed(
    residual: Tensor, z: Tensor, weights: Tensor, conditions: Conditions
) -> Tensor:
    """Return u with uᵀ(∂G/∂z) = weights."""
    if len(z) <= LARGEST_DENSE or len(z) != len(residual):
        matrix = dense_jacobian(residual, Layout([z]))
        inverse, is_determined = balanced_inverse(torch, matrix, conditions.size)
        if not is_determined:
            raise RuntimeError(
                "The solution has no derivative that can be found: its conditions are singular, "
                "so they leave x free in some direction. Check that the solution is unique, or "
                "use float64. To treat it as a constant, `detach()` it."
            )
        return (weights @ inverse).to(residual)

    def product(vector: Array) -> Array:
        (image,) = pull_back([residual], [z], [torch.as_tensor(vector.ravel()).to(residual)])
        return np.zeros(len(z)) if image is None else image.double().cpu().numpy()

    operator = LinearOperator((len(z),) * 2, product, dtype=float)
    wanted, precision = weights.double().cpu().numpy(), torch.finfo(z.dtype).eps
    found, left, restarted = np.zeros(len(z)), wanted, krylov_solver(None)
    for _ in range(MOST_ROUNDS):
        if np.linalg.norm(left) <= precision**LEAST_DIGITS * np.linalg.norm(wanted):
            return torch.as_tensor(found).to(residual)
        share = precision**SOUGHT_DIGITS
        if conditions.door == "root":
            found += restarted(operator, left, share)
        else:
            found += minres(operator, left, rtol=share)[0]
        left = wanted - product(found)
    raise RuntimeError(
        "The derivative of the solution could not be found: its conditions are singular or too "
        "badly scaled. Check that the solution is unique, or use float64."
    )
