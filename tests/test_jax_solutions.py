"""A solve under JAX's transformations."""

import numpy as np
import pytest
from scipy.optimize import LinearConstraint

from osculate import Reason, least_squares, minimize, root

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(autouse=True)
def double_precision():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


def on_circle(a):
    constraints = [{"type": "eq", "fun": lambda x: x @ x - a}, LinearConstraint([1, 1], -9)]
    return minimize(lambda x: -3 * x[0] - 4 * x[1], jnp.ones(2), constraints=constraints).x[0]


# Each solve, and its answer in closed form.
SOLVES = {
    "constraints": (on_circle, lambda a: 0.6 * a**0.5),
    "bounds": (
        lambda a: minimize(
            lambda p: (p["u"] - 3) ** 2, {"u": jnp.ones(())}, bounds={"u": (0, a)}
        ).x["u"],
        lambda a: jnp.minimum(a, 3),
    ),
    "l1": (
        lambda a: minimize(lambda x: 0.5 * jnp.sum((x - 3) ** 2), jnp.ones(1), l1=a).x[0],
        lambda a: jnp.maximum(3 - a, 0),
    ),
    "cost": (
        lambda a: least_squares(lambda x, a: jnp.append(x - a, x), jnp.ones(1), args=(a,)).cost,
        lambda a: a**2 / 4,
    ),
    "root": (
        lambda a: root(lambda x: (x**3 - a, 2 * x), jnp.ones(1), has_aux=True).aux[0],
        lambda a: 2 * a ** (1 / 3),
    ),
}


@pytest.mark.parametrize("name", SOLVES)
def test_jit_vmap_and_grad(name):
    found, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(f)))(jnp.array([2.0, 4])) for f in SOLVES[name]
    )
    assert np.array(found) == pytest.approx(np.array(expected), rel=1e-5, abs=1e-9)


def test_second_derivative():
    solve = lambda a: root(lambda x: x**3 - a, jnp.ones(1)).x[0]
    assert jax.jit(jax.hessian(solve))(8.0) == pytest.approx(-2 / 9 / 32)


def test_many_variables_need_no_matrix():
    goal = jnp.linspace(1, 2, 3000)
    solve = lambda a: minimize(lambda x: jnp.sum((x - goal) ** 2 + a * x**2), 0 * goal).x.sum()
    assert jax.jit(jax.grad(solve))(3.0) == pytest.approx(-4500 / 16, rel=1e-5)
    assert jax.jit(jax.jacfwd(solve))(3.0) == pytest.approx(-4500 / 16, rel=1e-5)


@pytest.mark.parametrize(("dtype", "weight"), [("float32", 1e4), ("float64", 1e9)])
def test_more_equations_than_variables(dtype, weight):
    def solve(a):
        fun = lambda x: jnp.array([weight * (x[0] + x[1] - 1), x[0] - a**2, 2 * (x[0] - a**2)])
        return root(fun, jnp.ones(2, dtype)).x[1]

    found = jax.jit(lambda a: (jax.grad(solve)(a), jax.hessian(solve)(a)))(jnp.array(2, dtype))
    assert np.array(found) == pytest.approx([-4, -2], rel=1e-4)


SINGULAR = {
    "few equations": lambda a: root(lambda x: x[:1] + 100 * x[1:] - a, jnp.ones(2)),
    "flat minimum": lambda a: minimize(lambda x: jnp.sum((x - a) ** 4), jnp.ones(2)),
    "large": lambda a: root(lambda x: (x - a) ** 3, jnp.ones(1001)),
}


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("name", SINGULAR)
def test_singular_conditions_give_nan(name, mode):
    def solve(a):
        result = SINGULAR[name](a)
        return result.x[0], result.success

    slope, success = jax.jit(mode(solve, has_aux=True))(1.0)
    assert success
    assert np.isnan(slope)


def test_failure_is_reported_and_has_no_derivative():
    solve = lambda a: root(lambda x: x**2 + a, jnp.ones(1))
    assert jax.jit(lambda a: solve(a).reason)(1.0) == Reason.INFEASIBLE
    assert np.isnan(jax.grad(lambda a: solve(a).x[0])(1.0))


@pytest.mark.parametrize("method", ["bfgs", "newton", "hessian-free", "squares"])
def test_while_loop(method):
    def square_root(x):
        unsettled = lambda r: abs(r * r - x).max() > 1e-14
        return jax.lax.while_loop(unsettled, lambda r: (r + x / r) / 2, x + 1)

    if method == "squares":
        result = least_squares(lambda x: square_root(x) - 2, jnp.ones(2), bounds=(0.1, 9))
    else:
        fun = lambda x: jnp.sum((square_root(x) - 2) ** 2)
        result = minimize(fun, jnp.ones(2), method=method, bounds=(0.1, 9))
    assert np.array(result.x) == pytest.approx([4, 4], rel=1e-5)
