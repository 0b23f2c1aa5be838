"""Points that look like minima, since no step of the run has tried the way down."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import osculate
from osculate import Reason
from osculate.verdict import faint_slopes


@pytest.mark.parametrize("unit", [1e8, 1e12, 1e18])
@pytest.mark.parametrize("shape", [lambda u: u - 1, lambda u: u**2 - 1], ids=["bowl", "saddle"])
def test_a_variable_that_changes_no_digit_at_first(shape, unit):
    cost = lambda p: shape(p[0] / unit) ** 2 + (p[1] - 1) ** 2
    result = osculate.minimize(cost, [0.0, 0.0], jac="2-point")
    assert result.success
    np.testing.assert_allclose(abs(result.x), [unit, 1], rtol=1e-5)


@pytest.mark.parametrize("trouble", ["slows down", "raises"])
def test_an_unused_variable_is_stepped_on_only_while_the_model_copes(trouble, monkeypatch):
    sizes = []  # A call takes a microsecond for each unit of the variable, by this clock.
    monkeypatch.setattr(faint_slopes, "perf_counter", lambda: 1e-6 * sum(sizes))

    def cost(p):
        sizes.append(abs(p[0]))
        if trouble == "raises" and abs(p[0]) > 1e3:
            raise RuntimeError("Too many steps.")
        return np.cosh(p[1] - 1)

    result = osculate.minimize(cost, [0.5, 0.5], jac="2-point")
    assert result.success
    assert result.x == pytest.approx([0.5, 1], rel=1e-5)
    assert max(sizes) < 1e7


@pytest.mark.parametrize("depth", [15, 25])
def test_a_saddle_that_a_mirror_symmetry_holds_among_many_variables(depth):
    size = 400
    load = np.linspace(-1, 1, size)

    def energy(x):
        strain = size * np.sum(np.diff(x, prepend=0, append=0) ** 2)
        return strain + (depth * np.sum((x**2 - 1) ** 2) + load @ x) / size

    def force(x):
        strain = -2 * size * np.diff(x, 2, prepend=0, append=0)
        return strain + (4 * depth * x * (x**2 - 1) + load) / size

    result = osculate.minimize(energy, np.zeros(size), jac=force)
    assert result.success
    assert result.fun == pytest.approx(osculate.minimize(energy, np.full(size, 0.5)).fun)


@pytest.mark.parametrize("size", [20, 300])
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_sparse_drift_beside_a_gauge_freedom(size, is_traced):
    gaps = np.random.default_rng(0).uniform(1, 2, size - 1)

    def residuals(x):
        chain, (a, b) = x[:size], x[size:]
        return np.hstack(
            [np.diff(chain) - gaps, chain[2:] - chain[:-2] - 3, 1 + np.exp(-a - b), a - 2 * b]
        )

    start = np.zeros(size + 2)
    pattern = csr_array(
        np.array([residuals(unit) != residuals(start) for unit in np.eye(size + 2)]).T
    )
    options = {} if is_traced else {"jac": "2-point", "jac_sparsity": pattern}
    assert osculate.least_squares(residuals, start, **options).reason == Reason.PLATEAU


@pytest.mark.parametrize("jac", [None, "2-point"])
@pytest.mark.parametrize("seed", [1, 3, 5])
def test_an_inflection_of_fifth_order_along_a_constraint(seed, jac):
    random = np.random.default_rng(seed)
    bend = random.uniform(0.2, 1)
    result = osculate.minimize(
        lambda x: x[0] ** 5 + 1 + (x[2] - x[1]) ** 2,
        random.uniform(0.5, 1.5, 3),
        jac=jac,
        constraints=[
            {"type": "eq", "fun": lambda x: x[1] - bend * x[0] ** 2},
            {"type": "ineq", "fun": lambda x: x[0] + 1},
        ],
    )
    assert result.success
    np.testing.assert_allclose(result.x, [-1, bend, bend], atol=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_an_exact_gradient_across_a_steep_valley_is_believed(seed):
    random = np.random.default_rng(seed)
    t = 1.7e9 + np.linspace(0, 10 ** random.uniform(1, 4), 40)
    y = np.linspace(0, 10, 40) + 0.1 * random.normal(size=40)
    residuals = lambda p: p[0] + p[1] * t - y
    gradient = lambda p: 2 * np.array([residuals(p).sum(), residuals(p) @ t])
    result = osculate.minimize(lambda p: np.sum(residuals(p) ** 2), [1.0, 1.0], jac=gradient)
    assert result.reason != Reason.BAD_GRADIENT
    assert result.fun == pytest.approx(np.polyfit(t - t.mean(), y, 1, full=True)[1][0], rel=1e-3)
