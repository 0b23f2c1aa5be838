"""`minimize` and `least_squares` on JAX functions and pytrees."""

import gc
import sys
import weakref
from typing import NamedTuple

import numpy as np
import pytest

import osculate

jax = pytest.importorskip("jax")
jnp = jax.numpy
jax_programs = pytest.importorskip("osculate.derivatives.jax_programs")


class Decay(NamedTuple):
    amplitude: float
    rates: dict


def valley(x):
    x = x.ravel()
    return jnp.sum(5 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("method", ["bfgs", "lbfgs", "newton", "hessian-free"])
def test_derivatives_are_traced_once_and_the_form_is_kept(method):
    calls = []
    result = osculate.minimize(
        lambda x: calls.append(1) or valley(x), jnp.full((2, 2), 0.5), method=method
    )
    assert (result.success, result.derivatives) == (True, "jax")
    assert (result.x.shape, result.x.dtype) == ((2, 2), jnp.float32)
    np.testing.assert_allclose(result.x, 1, atol=2e-3)
    assert len(calls) <= 2 < result.nfev


def test_a_pytree_with_bounds_and_a_leaf_that_is_no_number():
    start = {"a": jnp.zeros(2), "b": [0.0, jnp.ones((1, 1))], "f": jnp.square}

    def loss(p, goal):
        return jnp.sum(p["f"](p["a"] - goal)) + (p["b"][0] + 1) ** 2 + (p["b"][1][0, 0] - 4) ** 2

    result = osculate.minimize(loss, start, (jnp.array([-1.0, 2.0]),), bounds={"a": (0.1, None)})
    assert result.success
    assert float(result.x["a"][0]) >= 0.1
    np.testing.assert_allclose(result.x["a"], [0.1, 2], atol=2e-3)
    np.testing.assert_allclose([result.x["b"][0], result.x["b"][1][0, 0]], [-1, 4], atol=2e-3)


def test_a_function_that_branches_on_values_runs_without_jit():
    result = osculate.minimize(lambda x: (x - 2) ** 2 if x > 0 else 4 - 4 * x, jnp.array(-1.0))
    assert float(result.x) == pytest.approx(2, abs=1e-3)


def test_least_squares_on_a_named_tuple():
    t = jnp.linspace(0, 4, 30)
    y = 3 * jnp.exp(-0.7 * t)
    start = Decay(jnp.array(1.0), {"k": jnp.array(2.0)})
    result = osculate.least_squares(lambda p: p.amplitude * jnp.exp(-p.rates["k"] * t) - y, start)
    assert result.success
    np.testing.assert_allclose([result.x.amplitude, result.x.rates["k"]], [3, 0.7], rtol=1e-5)


def test_least_squares_through_a_custom_reverse_rule():
    cube = jax.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (x**3, x), lambda x, weight: (3 * x**2 * weight,))
    result = osculate.least_squares(lambda x: cube(x) - jnp.array([8.0, 27.0]), jnp.ones(2))
    np.testing.assert_allclose(result.x, [2, 3], rtol=1e-5)


def test_a_vector_is_refused_as_a_value():
    with pytest.raises(ValueError, match="one real number"):
        osculate.minimize(lambda x: x, jnp.ones(2))


def test_new_data_reuse_the_compiled_derivatives_and_are_seen():
    hits = []
    for target in (1.0, 2.0, -3.0):
        data = np.full(3, target)
        result = osculate.minimize(lambda x, data=data: jnp.cosh(x - data).sum(), jnp.zeros(3))
        assert np.allclose(result.x, target, atol=1e-2)
        hits.append(jax_programs._kept.cache_info().hits)
    assert hits[0] < hits[1] < hits[2]


def scanned(x, state):
    return jax.lax.scan(lambda total, one: (total + (one - state["to"]) ** 2, None), 0.0, x)[0]


def with_own_rule(x, state):
    pull = jax.custom_jvp(lambda x: jnp.sum((x - state["to"]) ** 2))
    pull.defjvp(lambda x, moves: (pull(*x), jnp.sum(2 * (x[0] - state["to"]) * moves[0])))
    return pull(x)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, state: jnp.sum((x - state["to"]) ** 2),
        lambda x, state: jnp.sum((x - state["array"]) ** 2),
        lambda x, state: jax.jit(lambda x: jnp.sum((x - state["array"]) ** 2))(x),
        lambda x, state: jnp.sum((x - jnp.arange(9.0)[int(state["to"])]) ** 2),
        scanned,
        with_own_rule,
    ],
)
def test_a_change_to_what_the_function_reads_is_never_missed(loss):
    state = {"array": np.empty(2)}
    for target in (1.0, 4.0):
        state["to"] = state["array"][:] = target
        result = osculate.minimize(loss, jnp.zeros(2), args=(state,))
        assert np.allclose(result.x, target, atol=1e-2)


def test_a_change_is_not_missed_while_an_earlier_solve_is_still_held():
    target, held = np.empty(2), []

    def residuals(x):
        return jax.jit(lambda x: x - target)(x)

    def hold_the_solve(x):
        held.append(sys._getframe(1))  # As a traceback does.

    for value in (1.0, 4.0):
        target[:] = value
        loss = lambda x: jnp.sum(residuals(x) ** 2)
        result = osculate.minimize(loss, jnp.zeros(2), callback=hold_the_solve)
        assert np.allclose(result.x, value, atol=1e-2)
        result = osculate.least_squares(residuals, jnp.zeros(2), callback=hold_the_solve)
        assert np.allclose(result.x, value, atol=1e-2)
    assert held


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, data: jnp.where(x > data, x - data, 2 * (data - x)) @ abs(x - data),
        lambda x, data: jax.lax.scan(lambda s, d: (s + (d[0] - d[1]) ** 2, d), 0.0, (x, data))[0],
        lambda x, data: jax.nn.softplus(x - data).sum() + jax.nn.softplus(data - x).sum(),
    ],
)
def test_nested_programs_are_reused_on_new_data(loss):
    misses = []
    for data in (jnp.array([1.0, 2.0]), jnp.array([-2.0, 0.5])):
        hits = jax_programs._kept.cache_info().hits
        gradient = jax_programs.compiled(
            jax_programs.gradient_and_value, lambda x, data=data: loss(x, data), jnp.zeros(2)
        )
        expected = jax.grad(loss)(jnp.zeros(2), data)
        np.testing.assert_allclose(gradient(jnp.zeros(2))[:2], expected, rtol=1e-5)
        misses.append(jax_programs._kept.cache_info().misses)
    assert misses[0] == misses[1]
    assert jax_programs._kept.cache_info().hits == hits + 1


def test_a_change_that_only_a_custom_rule_reads_is_seen():
    state = {}

    def loss(x):
        scaled = jax.custom_jvp(lambda x: x)
        scaled.defjvp(lambda x, moves: (x[0], state["slope"] * moves[0]))
        return jax.lax.cond(x[0] < 9, lambda x: scaled(x).sum(), jnp.sum, x)

    for state["slope"] in (2.0, 3.0):
        gradient = jax_programs.compiled(jax_programs.gradient_and_value, loss, jnp.zeros(1))
        assert gradient(jnp.zeros(1))[0] == state["slope"]


def test_a_custom_rule_does_not_defeat_reuse():
    hits = []
    for _ in range(2):
        osculate.minimize(lambda x: jnp.sum((jax.nn.relu(x) - 2) ** 2), jnp.ones(2))
        hits.append(jax_programs._kept.cache_info().hits)
    assert hits[0] < hits[1]


@pytest.mark.parametrize("wrap", [lambda loss: loss, jax.jit])
def test_no_data_outlive_their_solve(wrap):
    data = jnp.arange(3.0)
    reference = weakref.ref(data)
    osculate.minimize(wrap(lambda x, data=data: jnp.cosh(x - data).sum()), jnp.zeros(3))
    del data
    gc.collect()
    assert reference() is None


def test_a_derivative_rule_that_branches_on_values_runs_without_jit():
    loss = jax.custom_vjp(lambda x: jnp.sum((x - 1) ** 2))
    loss.defvjp(lambda x: (loss(x), x), lambda x, g: (2 * g * (x - 1) if x[0] > -5 else x,))
    np.testing.assert_allclose(osculate.minimize(loss, jnp.zeros(2)).x, 1, atol=1e-3)
