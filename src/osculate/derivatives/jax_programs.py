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

KEPT_PROGRAMS = 16
RULES = ("custom_jvp_call", "custom_vjp_call")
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


def values(function: Function, *vectors: Any) -> Any:
    return function(*vectors)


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
        ruled = step.primitive.name.startswith(RULES)
        settings = (
            (key, _structure(value))
            for key, value in step.params.items()
            if not ruled or isinstance(value, ClosedJaxpr)
        )
        return step.primitive, *map(name, step.invars), *settings

    shapes = tuple(variable.aval for variable in made)
    return shapes, len(part.invars), tuple(map(describe, part.eqns)), *map(name, part.outvars)


def _is_plain(part: Any) -> bool:
    """Say whether a part of a program has no custom rule, and no arrays of its own."""
    if isinstance(part, ClosedJaxpr):
        if part.consts:
            return False
        part = part.jaxpr
    if not isinstance(part, Jaxpr):
        return not isinstance(part, tuple | list) or all(map(_is_plain, part))
    return all(
        not step.primitive.name.startswith(RULES) and _is_plain(list(step.params.values()))
        for step in part.eqns
    )


def bare_program(traced: ClosedJaxpr) -> Jaxpr:
    """From JAX 0.12 a jaxpr holds the values of its constants, unless they are replaced so."""
    return traced.jaxpr.replace(constvars=traced.jaxpr.constvars)


def evaluate(jaxpr: Jaxpr, constants: list[Any], *vectors: Any) -> Any:
    return jaxpr_as_fun(ClosedJaxpr(jaxpr, constants))(*vectors)[0]


def _compile(derivative: Function, jaxpr: Jaxpr) -> Any:
    def run(constants: list[Any], *vectors: Any) -> Any:
        return derivative(partial(evaluate, jaxpr, constants), *vectors)

    return jax.jit(run)


@lru_cache(maxsize=KEPT_PROGRAMS)
def _kept(derivative: Function, program: Program) -> Function:
    return _compile(derivative, program.jaxpr)


def _trace(function: Function, *vectors: Any) -> tuple[Jaxpr, list[Any]]:
    """Return a function's operations, and the arrays that it closes over."""
    # A new lambda, since JAX remembers the trace of a function that it has seen.
    traced = jax.make_jaxpr(lambda *vectors: function(*vectors))(*vectors)
    constants = [jnp.array(one) if isinstance(one, np.ndarray) else one for one in traced.consts]
    return bare_program(traced), constants


def compiled(derivative: Function, function: Function, *vectors: Any) -> Function:
    """Return `derivative` of `function` for such vectors, compiled unless it branches on values.

    The function's own trace tells its derivative, and takes a third of the time. But a custom rule
    may read what the function does not, and only the derivative's trace shows that.
    """
    try:
        jaxpr, constants = _trace(function, vectors[0])
        if not _is_plain(jaxpr):
            whole = partial(derivative, partial(evaluate, jaxpr, constants))
            (jaxpr, constants), derivative = _trace(whole, *vectors), values
    except UNTRACEABLE:
        return lambda *vectors: derivative(function, *map(jnp.asarray, vectors))
    try:
        run = _kept(derivative, Program(_structure(jaxpr), jaxpr))
    except TypeError:
        # Only the executable is kept: while a trace lives, JAX reuses its copies of NumPy arrays.
        run = _compile(derivative, jaxpr).lower(constants, *vectors).compile()
    return partial(run, constants)
