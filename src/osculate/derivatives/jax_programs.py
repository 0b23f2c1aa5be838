"""Compiled derivatives of JAX functions, shared by all functions that trace to the same program.

A function is traced in every solve, so a change to what it closes over is never missed. The arrays
that it closes over are arguments of the program, so new data need no new compilation.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, find_top_trace, jaxpr_as_fun

Function = Callable[..., Any]

UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerIntegerConversionError,
)


def is_transformed() -> bool:
    """Say whether this runs under `jit`, `vmap`, `grad` or the like."""
    here = find_top_trace(())
    with jax.core.eval_context():
        return here is not find_top_trace(())


def _in_reverse(reverse: Callable[[], Any], forward: Callable[[], Any]) -> Any:
    """A `while_loop` has no reverse mode. Forward mode takes a pass for each variable."""
    try:
        return reverse()
    except ValueError as error:
        if "while_loop" not in str(error):
            raise
    return forward()


def value_and_gradient(function: Function, x: Any) -> tuple[Any, Any]:
    return _in_reverse(
        lambda: jax.value_and_grad(function)(x), lambda: (function(x), jax.jacfwd(function)(x))
    )


def gradient_and_value(function: Function, x: Any) -> Any:
    value, gradient = value_and_gradient(function, x)
    return jnp.append(gradient, value)  # One array takes one transfer.


def hessian_product(function: Function, x: Any, vector: Any) -> Any:
    # Reverse mode twice, since a function with a `custom_vjp` has no forward mode.
    return _in_reverse(
        lambda: jax.vjp(jax.grad(function), x)[1](vector)[0],
        lambda: jax.jvp(jax.jacfwd(function), (x,), (vector,))[1],
    )


def hessian(function: Function, x: Any) -> Any:
    return _in_reverse(
        lambda: jax.jacrev(jax.grad(function))(x), lambda: jax.jacfwd(jax.jacfwd(function))(x)
    )


def weighted_hessian(function: Function, x: Any, weights: Any) -> Any:
    return hessian(lambda x: jnp.vdot(function(x), weights), x)


def values(function: Function, x: Any) -> Any:
    return function(x)


def jacobian(function: Function, x: Any) -> Any:
    return _in_reverse(lambda: _jacobian(function, x), lambda: jax.jacfwd(function)(x))


def _jacobian(function: Function, x: Any) -> Any:
    outputs, push = jax.vjp(function, x)
    if outputs.size >= x.size:
        try:
            return jax.jacfwd(function)(x)
        except TypeError:  # A `custom_vjp`, which has no forward mode.
            pass
    return jax.vmap(push)(jnp.eye(outputs.size, dtype=outputs.dtype))[0]


@dataclass(frozen=True)
class Program:
    """Equal to any program with the same operations, shapes and inline numbers."""

    structure: Hashable
    jaxpr: Jaxpr = field(compare=False)


def _structure(part: Any) -> Hashable:
    """Describe a part of a program. Raise TypeError if it is not fit to be kept."""
    if isinstance(part, ClosedJaxpr):
        # It would keep the caller's data alive, and make JAX miss changes to a NumPy array.
        if part.consts:
            raise TypeError
        part = part.jaxpr
    if isinstance(part, tuple | list):
        return type(part), *map(_structure, part)
    if not isinstance(part, Jaxpr):
        return hash(part), part
    made = (*part.constvars, *part.invars, *(out for step in part.eqns for out in step.outvars))
    numbers = {variable: number for number, variable in enumerate(made)}

    def name(atom: Any) -> Hashable:
        literal = isinstance(atom, Literal)
        return (atom.aval, np.asarray(atom.val).tobytes()) if literal else numbers[atom]

    def describe(step: JaxprEqn) -> Hashable:
        if "callback" in step.params:  # It would keep alive all that it closes over.
            raise TypeError
        # A custom derivative rule is a new object in each trace, and has done its work by now.
        ruled = step.primitive.name.startswith(("custom_jvp_call", "custom_vjp_call"))
        settings = (
            (key, _structure(value))
            for key, value in step.params.items()
            if not ruled or isinstance(value, ClosedJaxpr)
        )
        return step.primitive, *map(name, step.invars), *settings

    shapes = tuple(variable.aval for variable in made)
    return shapes, len(part.invars), tuple(map(describe, part.eqns)), *map(name, part.outvars)


def _compile(jaxpr: Jaxpr) -> Function:
    return jax.jit(lambda constants, *x: jaxpr_as_fun(ClosedJaxpr(jaxpr, constants))(*x)[0])


@lru_cache(maxsize=16)
def _kept(program: Program) -> Function:
    return _compile(program.jaxpr)


def compiled(derivative: Function, function: Function, *vectors: Any) -> Function:
    """Return `derivative` of `function` for such vectors, compiled unless it branches on values."""
    try:
        # A new lambda, since JAX remembers the trace of a function that it has seen.
        traced = jax.make_jaxpr(lambda *vectors: derivative(function, *vectors))(*vectors)
    except UNTRACEABLE:
        return lambda *vectors: derivative(function, *map(jnp.asarray, vectors))
    # From JAX 0.12 a jaxpr holds the values of its constants, unless they are replaced like this.
    jaxpr = traced.jaxpr.replace(constvars=traced.jaxpr.constvars)
    try:
        run = _kept(Program(_structure(jaxpr), jaxpr))
    except TypeError:
        run = _compile(jaxpr)
    constants = [jnp.array(one) if isinstance(one, np.ndarray) else one for one in traced.consts]
    return partial(run, constants)
