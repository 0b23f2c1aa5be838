"""The start can mislead the guess at a variable's length. The answer and verdict must not care."""

import numpy as np
import pytest
from scipy.optimize import Bounds, lsq_linear

from osculate import minimize

pytestmark = pytest.mark.parametrize("method", ["bfgs", "lbfgs", "cg", "trust-region"])


def regression(seed, mean=0.0, units=1.0):
    """With `mean` zero, the intercept's slope at the origin is nothing but rounding."""
    random = np.random.default_rng(seed)
    design = np.column_stack([np.ones(200), random.normal(size=(200, 4)) + 1])
    y = design @ [0, 1, -0.5, 0.3, 0.8] + random.normal(size=200)
    return design * units, (y - y.mean()) / y.std() + mean


def squares(design, y):
    return lambda w: (np.sum((design @ w - y) ** 2), 2 * (design @ w - y) @ design)


def assert_solved_in_float32(design, y, start, method):
    torch = pytest.importorskip("torch")
    rows, seen, x0 = (torch.tensor(array).float() for array in (design, y, start))
    result = minimize(lambda w: (rows @ w - seen).square().sum(), x0, method=method)
    sizes = abs(design).mean(axis=0)
    assert result.success
    np.testing.assert_allclose(
        result.x.numpy() * sizes, np.linalg.lstsq(design / sizes, y)[0], atol=1e-2
    )


def test_centred_data_cost_no_more_calls_than_others(method):
    def calls(design, y):
        result = minimize(lambda w: np.sum((design @ w - y) ** 2), np.zeros(5), method=method)
        np.testing.assert_allclose(result.x, np.linalg.lstsq(design, y)[0], atol=1e-5)
        return result.nfev

    centred, others = (sum(calls(*regression(k, mean)) for k in range(8)) for mean in (0.0, 0.3))
    assert centred < 1.4 * others


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("mean", [0.0, 1e-5, 1e-3])
@pytest.mark.parametrize("units", [1.0, 1e-4, 1e4, np.geomspace(1, 1e8, 5)])
def test_a_slope_that_is_zero_by_symmetry_is_no_sign_of_small_units(method, seed, mean, units):
    assert_solved_in_float32(*regression(seed, mean, units), np.zeros(5), method)


@pytest.mark.parametrize("coefficient", [0.0, 1e-4, 1e-2])
def test_a_minimum_near_a_tiny_start_is_no_plateau(method, coefficient):
    design, y = regression(0)
    y += design[:, 1] * (coefficient - np.linalg.lstsq(design, y)[0][1])
    assert_solved_in_float32(design, y, np.full(5, 1e-8), method)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("limit", [0.1, 2.0])
def test_bounds_far_closer_than_the_guessed_lengths_do_not_make_a_run_crawl(method, seed, limit):
    units = 1e4 * 10 ** np.random.default_rng(seed).uniform(-2, 2, 5)
    design, y = regression(seed, 0.1, units)
    both, bounds = squares(design, y), Bounds(-limit / units, limit / units)
    result = minimize(both, np.zeros(5), jac=True, method=method, bounds=bounds, maxfev=400)
    assert result.success
    best = lsq_linear(design / units, y, (-limit, limit), "bvls").x
    np.testing.assert_allclose(result.x * units, best, atol=1e-4)


@pytest.mark.parametrize("seed", [410, 747, 1436])
def test_a_variable_that_rounding_keeps_off_its_bound_does_not_stall_a_run(method, seed):
    random = np.random.default_rng(seed)
    design, y = (random.normal(size=(20, 2)) + 1) * 1e-4, random.normal(size=20)
    sizes = abs(design).mean(axis=0)
    bounds = Bounds([0, -np.inf], 0.15 / sizes)
    result = minimize(squares(design, y), 0.1 / sizes, jac=True, method=method, bounds=bounds)
    assert result.success
    best = lsq_linear(design / sizes, y, ([0, -np.inf], 0.15), "bvls").x
    np.testing.assert_allclose(result.x * sizes, best, atol=1e-4)


def test_a_run_that_takes_no_step_returns_its_start(method):
    both = squares(*regression(0, units=np.geomspace(1, 1e4, 5)))
    assert not minimize(both, np.zeros(5), jac=True, method=method, maxiter=0).x.any()


@pytest.mark.parametrize("bounds", [None, Bounds(0, np.inf)])
def test_variables_at_zero_among_many_keep_their_lengths_on_a_warm_start(method, bounds):
    random = np.random.default_rng(0)
    weights, best = random.uniform(1, 2, 300), 1e3 * random.uniform(1, 2, 300)
    best[:5] = 0
    both = lambda x: (weights @ (x - best) ** 2, 2 * weights * (x - best))
    start = best * (1 + 1e-6 * random.normal(size=300))
    # BFGS unlearns too long a first step one direction at a time.
    calls = 1000 if method == "bfgs" else 100
    result = minimize(both, start, jac=True, method=method, bounds=bounds, maxfev=calls)
    assert result.success
    assert result.fun < 1e-4 * both(start)[0]


@pytest.mark.parametrize("seed", range(3))
def test_a_restart_without_a_gradient_at_a_minimum_near_zero_is_no_plateau(method, seed):
    data = np.random.default_rng(seed).normal(size=100)
    data = (data - data.mean()) / data.std()
    normal = lambda p: 100 * p[1] + 0.5 * np.sum((data - p[0]) ** 2) * np.exp(-2 * p[1])
    for fun, start in ((normal, minimize(normal, [1.0, 1.0]).x), (lambda x: 1 + x @ x, [1e-8] * 2)):
        result = minimize(fun, start, method=method)
        assert (result.success, result.x) == (True, pytest.approx([0, 0], abs=1e-5))


@pytest.mark.parametrize("seed", [6, 24, 28])
def test_a_model_that_was_started_afresh_does_not_spoil_the_last_step(method, seed):
    design, y = regression(seed, 0.1, 1e5)
    result = minimize(squares(design, y), np.zeros(5), jac=True, method=method)
    assert result.success
    np.testing.assert_allclose(1e5 * result.x, np.linalg.lstsq(design / 1e5, y)[0], atol=1e-5)
