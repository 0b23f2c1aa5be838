"""A solve under `jit`, `vmap` or `grad`: a callback runs it, and a custom root gives its slope."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import cg, gmres
from scipy.optimize import Bounds

from osculate.api.conditions import Conditions, balanced_inverse
from osculate.api.foreign_inputs import flat_side
from osculate.api.results import Result
from osculate.api.wrapping import Door, Inner
from osculate.derivatives.jax_programs import bare_program, evaluate, jacobian

LARGEST_DENSE = 1000  # Unknowns. Beyond, even a batched matrix costs more than an iterative solve.
GMRES_RESTART, GMRES_SWEEPS = 50, 10  # It may take so many products for each unknown.
# Shares of the dtype's digits: those that an iterative solve aims for, and those it must reach.
# The second is less than in torch, where further rounds can follow.
SOUGHT_DIGITS, LEAST_DIGITS = 0.75, 0.4
COUNTS = ("success", "status", "reason", "nit", "nfev")  # What comes back as JAX integers.
UNTRACEABLE = ("callback", "history", "return_all", "stderr", "preconditioner")
_balanced_inverse = jax.jit(partial(balanced_inverse, jnp), static_argnums=1)


def differentiable(door: Door, given: dict[str, Any]) -> Result:
    conditions = Conditions(door.__name__, given)
    library = conditions.library
    start = library.joined(library.spread(given["x0"]), like_x=True)
    # A new lambda, since JAX remembers the trace of a function that it has seen.
    traces = [
        jax.make_jaxpr(lambda x, f=f: f(x))(start) for f in (conditions.fun, *conditions.functions)
    ]
    inputs = start, conditions.bounds, conditions.l1, [list(trace.consts) for trace in traces]
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(inputs)):
        with jax.core.eval_context():
            return door(**given | {"fun": Inner(given["fun"])})
    for name in UNTRACEABLE:
        if (given | given.get("options", {})).get(name):
            raise ValueError(f"`{name}` cannot be used under `jit`, `vmap` or `grad`.")
    conditions.set_limits([trace.out_avals[0].size for trace in traces[1:]])
    floats = partial(jax.ShapeDtypeStruct, dtype=start.dtype)
    shapes = floats(start.shape), floats(conditions.limits.signs.shape), floats(())
    x, multipliers, violation, counts = jax.pure_callback(
        partial(
            _solve,
            door,
            _flat_arguments(conditions),
            conditions.constraints,
            [bare_program(trace) for trace in traces],
        ),
        (*shapes, jax.ShapeDtypeStruct((len(COUNTS),), jnp.int32)),
        *jax.lax.stop_gradient(inputs),
        vmap_method="sequential",
    )
    result = Result(zip(COUNTS, counts, strict=True), success=counts[0] > 0)
    held = conditions.held(x, multipliers)
    residual, is_determined = _square_residual(conditions, x)
    validity = jnp.where(result.success & is_determined, 1, jnp.nan)
    z = jax.lax.custom_root(
        partial(residual, held=held),
        conditions.pack(x, multipliers, held),
        lambda _, z: z,
        lambda product, vector: _solve_linear(product, vector, conditions) * validity,
    )
    found, multipliers = conditions.unpack(z, held)
    found = x + (found - jax.lax.stop_gradient(found))  # A bound may differ from x by its rounding.
    result["x"] = library.unflatten(found)
    result["fun"] = (conditions.value if conditions.door == "minimize" else conditions.fun)(found)
    if conditions.door == "least_squares":
        result["cost"] = conditions.value(found)
    if conditions.constraints:
        result.update(multipliers=multipliers, constr_violation=violation)
    return result


def _square_residual(conditions: Conditions, x: Any) -> tuple[Callable[..., Any], Any]:
    """Return as many equations as unknowns, and False if they are known to leave x free.

    For other numbers of equations, J⁺F = 0 serves, with J⁺ a constant.
    """
    if conditions.door != "root" or jax.eval_shape(conditions.fun, x).shape == x.shape:
        return conditions.residual, True
    matrix = jax.lax.stop_gradient(jacobian(conditions.fun, x))
    inverse, is_determined = _balanced_inverse(matrix, conditions.size)
    return lambda z, held: (inverse @ conditions.fun(z)).astype(z.dtype), is_determined


def _flat_arguments(conditions: Conditions) -> dict[str, Any]:
    """Return the door's arguments for flat x. The caller's derivatives may hold tracers, so go."""
    dropped = ("fun", "x0", "args", "kwargs", "jac", "hess", "hessp", "bounds", "constraints")
    given = {key: value for key, value in conditions.given.items() if key not in dropped}
    if "options" in given:
        given["options"] = {key: value for key, value in given["options"].items() if key != "l1"}
    for place in (given, given.get("options", {})):
        if not isinstance(place.get("x_scale"), str | None):
            place["x_scale"] = flat_side(conditions.library, place["x_scale"], 1.0)
    return given


def _solve(
    door: Door, given: dict[str, Any], constraints: list[Any], programs: list[Any], *inputs: Any
) -> tuple[Any, ...]:
    """Run on the host, where every array has its numbers."""
    start, bounds, l1, constants = inputs
    fun, *functions = (
        partial(evaluate, program, values)
        for program, values in zip(programs, constants, strict=True)
    )
    if bounds is not None:
        given = given | {"bounds": Bounds(*np.array(bounds, float))}
    if l1 is not None:
        given = given | {"options": given["options"] | {"l1": np.array(l1, float)}}
    if constraints:
        flat = zip(constraints, functions, strict=True)
        given = given | {"constraints": [replace(c, fun=f, jac=None, hess=None) for c, f in flat]}
    with jax.core.eval_context():
        result = door(Inner(fun), jnp.asarray(start), **given)
    numbers = result.x, result.get("multipliers", []), result.get("constr_violation", 0.0)
    counts = np.array([result[name] for name in COUNTS], np.int32)
    return *(np.asarray(part, start.dtype) for part in numbers), counts


def _solve_linear(product: Callable[[Any], Any], vector: Any, conditions: Conditions) -> Any:
    """Conditions that leave x free give NaN, as does an iterative solve that fails."""
    if len(vector) <= LARGEST_DENSE:
        matrix = jax.vmap(product, out_axes=1)(jnp.eye(len(vector), dtype=vector.dtype))
        inverse, is_determined = _balanced_inverse(matrix, conditions.size)
        return inverse @ vector * jnp.where(is_determined, 1, jnp.nan)
    is_definite = conditions.door != "root" and not conditions.constraints
    precision = float(jnp.finfo(vector.dtype).eps)
    restarts = GMRES_SWEEPS * len(vector) // GMRES_RESTART
    method = cg if is_definite else partial(gmres, restart=GMRES_RESTART, maxiter=restarts)

    def solve(product: Callable[[Any], Any], wanted: Any) -> Any:
        found = method(product, wanted, tol=precision**SOUGHT_DIGITS)[0]
        left = jnp.linalg.norm(product(found) - wanted)
        return jnp.where(left <= precision**LEAST_DIGITS * jnp.linalg.norm(wanted), found, jnp.nan)

    def solve_forward(product: Callable[[Any], Any], wanted: Any) -> Any:
        """A singular system may have a solution for `wanted`, but has none for a random side."""
        probe = np.zeros(len(wanted), wanted.dtype)
        probe[: conditions.size] = np.random.default_rng(0).normal(size=conditions.size)
        is_free = jnp.isnan(solve(product, jnp.asarray(probe))).any()
        return jnp.where(is_free, jnp.nan, solve(product, wanted))

    return jax.lax.custom_linear_solve(product, vector, solve_forward, solve)
