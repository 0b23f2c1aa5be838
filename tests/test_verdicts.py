"""Each way that a run can end is named, and none but a minimum is a success."""

import numpy as np
import pytest
from black_box import black_box
from objectives import ROSENBROCK, bowl, every_variant, least_by_scipy
from scipy.optimize import rosen
from scipy.special import expit

from osculate import Reason, minimize


@every_variant
@pytest.mark.parametrize(
    "fun",
    [
        lambda x: (x[0] - 2) ** 2 - 3 * x[1],
        lambda x: x[0] ** 2 - x[1] ** 2,
        lambda x: x[0] ** 2 + x[1] ** 3,
    ],
    ids=["linear", "saddle", "cubic"],
)
def test_a_function_that_falls_without_end_is_unbounded(variant, fun):
    assert minimize(fun, [1.0, 1.0], **variant).reason == Reason.UNBOUNDED


def test_unbounded_is_named():
    assert minimize(lambda x: x[0] ** 2 - x[1], [1, 1]).reason == Reason.UNBOUNDED
    assert minimize(lambda x: np.log(x[0]), [1], bounds=[(0, 2)]).reason == Reason.UNBOUNDED


@every_variant
@pytest.mark.parametrize("wrong", [[1, -1, 1, 1], [0, 0, 0, 0], [1, 1, 0, 1]], ids=str)
def test_a_wrong_gradient_is_soon_found_out(variant, wrong):
    case = bowl()
    jac = lambda x: case.jac(x) * wrong
    results = [minimize(case.fun, case.start * size, jac=jac, **variant) for size in (1, 0.9, 1.1)]
    assert {result.reason for result in results} == {Reason.BAD_GRADIENT}
    assert np.median([result.nit for result in results]) < 200


def test_a_wrong_gradient_is_named():
    case = bowl()
    result = minimize(case.fun, case.start, jac=lambda x: case.jac(x) + 0.3)
    assert result.reason == Reason.BAD_GRADIENT
    assert "check_derivatives" in result.message


@every_variant
def test_injected_nans_are_survived_and_never_give_a_false_success(variant):
    case, solved = bowl(), 0
    for seed in range(8):
        random = np.random.default_rng(seed)

        def spoil(f, random=random):
            is_lost = lambda x: (x != case.start).any() and random.random() < 0.15
            return lambda x: f(x) * (np.nan if is_lost(x) else 1.0)

        jac = spoil(case.jac) if seed % 2 else None
        result = minimize(spoil(case.fun), case.start, jac=jac, **variant, maxiter=300)
        is_solved = np.allclose(result.x, case.best, rtol=1e-4)
        assert is_solved or not result.success
        solved += is_solved
    assert solved >= 4


@every_variant
@pytest.mark.parametrize("call", [1, 3, 9])
@pytest.mark.parametrize("size", [4, 60])
def test_an_exception_of_the_function_reaches_the_caller(variant, call, size):
    case, calls = bowl(size), []

    def fun(x):
        calls.append(1)
        if len(calls) >= call:
            raise ZeroDivisionError
        return case.fun(x)

    with pytest.raises(ZeroDivisionError):
        minimize(fun if call < 9 else black_box(fun), case.start, **variant)


@every_variant
def test_a_wall_of_nan_before_the_minimum_is_no_success(variant):
    fun = lambda x: np.sum((x - 3) ** 2) if x[0] < 2 else np.nan
    result = minimize(fun, [0.0, 0.0], jac=lambda x: 2 * (x - 3), **variant, maxiter=300)
    assert not result.success
    assert result.fun < fun(np.zeros(2))


def test_nan_at_the_start_is_named():
    assert minimize(lambda x: np.nan, [1.0]).reason == Reason.NOT_FINITE


@pytest.mark.parametrize("start", [[30.0, 30.0], [1e3, -1e3]])
def test_a_flat_start_is_a_plateau(start):
    assert minimize(lambda x: 1 - np.exp(-((x + 99) @ (x + 99))), start).reason == Reason.PLATEAU


@pytest.mark.parametrize("start", [[30.0, 30.0], [1e3, -1e3]])
def test_a_start_that_is_flat_for_its_size_is_left_toward_zero(start):
    result = minimize(lambda x: 1 - np.exp(-((x - 0.5) @ (x - 0.5))), start)
    assert result.success
    assert result.x == pytest.approx([0.5, 0.5], abs=1e-5)


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: 1 + np.sum(np.exp(-x)),
        lambda x: np.sum(np.exp(-x)),
        lambda x: 1 + np.exp(-x[0]) + (x[1] - 2) ** 2,
    ],
)
@pytest.mark.parametrize("jac", [None, "cs"])
def test_a_minimum_at_infinity_is_a_plateau(fun, jac):
    assert minimize(fun, [0.0, 1.0], jac=jac).reason == Reason.PLATEAU


def test_a_flat_region_at_zero_is_a_minimum():
    result = minimize(lambda x: np.sum(np.maximum(1 - x, 0) ** 2), np.zeros(3))
    assert result.success
    assert result.x.min() > 1 - 1e-6


def test_a_long_first_step_does_not_jump_over_the_valley():
    t = np.arange(8.0, 26.0)
    fun = lambda p: np.sum((p[0] * t ** (p[1] + p[2] * np.log(t)) - 1.5 * t**0.8) ** 2)
    result = minimize(fun, [100, 0, 0])
    np.testing.assert_allclose(result.x, [1.5, 0.8, 0], atol=1e-3)


@every_variant
@pytest.mark.parametrize("seed", range(4))
def test_a_rate_that_runs_off_and_loses_its_effect_is_no_success(variant, seed):
    t, start = np.arange(1.0, 16.0), np.random.default_rng(seed).uniform(0.5, 1.5, 2)
    curve = lambda p: p[0] * (1 - np.exp(-p[1] * t))
    fun = lambda p: 1 + np.sum((curve(p) - curve([200, 0.5])) ** 2)
    result = minimize(fun, start, jac="cs", **variant, maxiter=500)
    if result.success:
        np.testing.assert_allclose(result.x, [200, 0.5], rtol=1e-5)
    else:
        assert result.reason == Reason.PLATEAU


def test_a_variable_that_is_never_used_is_no_failure():
    result = minimize(lambda x: 1 + (x[0] - 2) ** 2, [0.0, 1.0])
    assert (result.success, result.x) == (True, pytest.approx([2, 1]))


@pytest.mark.parametrize("limit", [{"maxiter": 3}, {"maxfev": 11}])
def test_a_spent_budget_returns_the_best_point(limit):
    seen = []

    def both(x):
        seen.append(ROSENBROCK.fun(x))
        return seen[-1], ROSENBROCK.jac(x)

    result = minimize(both, ROSENBROCK.start, jac=True, **limit)
    assert (result.reason, result.status) == (Reason.BUDGET, 1)
    assert result.fun == min(seen) == ROSENBROCK.fun(result.x) < seen[0]
    assert result.nfev == len(seen) <= limit.get("maxfev", 99)


def test_ctrl_c_returns_the_progress_so_far():
    seen = []

    def both(x):
        if len(seen) == 12:
            raise KeyboardInterrupt
        seen.append(ROSENBROCK.fun(x))
        return seen[-1], ROSENBROCK.jac(x)

    result = minimize(both, ROSENBROCK.start, jac=True)
    assert (result.reason, result.fun) == (Reason.INTERRUPTED, min(seen))


@every_variant
def test_a_start_at_the_minimum_is_a_success(variant):
    case = bowl()
    result = minimize(case.fun, case.best, jac=case.jac, **variant)
    assert result.success
    np.testing.assert_allclose(result.x, case.best, rtol=1e-7)


def test_a_huge_constant_does_not_hide_the_minimum_from_the_gradient():
    case = bowl()
    result = minimize(lambda x: 1e9 + case.fun(x), case.start, jac=case.jac)
    assert result.success
    np.testing.assert_allclose(result.x, case.best, atol=1e-2)


def logistic(design, signs, penalty=0.0):
    fun = lambda w: np.logaddexp(0, -signs * (design @ w)).sum() + penalty * w @ w
    jac = lambda w: 2 * penalty * w - (signs * expit(-signs * (design @ w))) @ design
    return fun, jac


def with_a_pure_group(seed, is_baseline):
    """Six cases that all succeed: their coefficient, or the intercept, is best at infinity."""
    random = np.random.default_rng(seed)
    group = (np.arange(60) < 6) ^ is_baseline
    design = np.column_stack([np.ones(60), random.normal(size=(60, 2)), group])
    signs = np.sign(design[:, 1] + random.normal(size=60))
    signs[:6] = 1
    return design, signs


@pytest.mark.parametrize("method", ["bfgs", "lbfgs", "newton"])
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("is_baseline", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_separated_group_is_a_plateau_unless_a_penalty_holds_it(method, given, is_baseline, seed):
    def solve(penalty):
        fun, jac = logistic(*with_a_pure_group(seed, is_baseline), penalty)
        return minimize(fun, np.zeros(4), jac=jac if given else None, method=method), fun, jac

    assert solve(0.0)[0].reason == Reason.PLATEAU
    held, fun, jac = solve(1e-5)
    assert held.success
    assert held.fun == pytest.approx(least_by_scipy(fun, np.zeros(4), jac), rel=1e-8)


@pytest.mark.parametrize("method", ["cg", "trust-region"])
@pytest.mark.parametrize("seed", [4, 10, 22, 58])
def test_a_separated_baseline_does_not_deceive_a_method_without_a_matrix(method, seed):
    fun = logistic(*with_a_pure_group(seed, True))[0]
    assert minimize(fun, np.zeros(4), method=method).reason == Reason.PLATEAU


@pytest.mark.parametrize("seed", range(5))
def test_a_line_or_ray_of_minima_is_no_plateau(seed):
    random, t = np.random.default_rng(seed), np.linspace(0, 3, 30)
    matrix, y = random.normal(size=(5, 5)), 3 * np.exp(-t) + 0.1 * random.normal(size=30)
    quotient = minimize(lambda x: x @ matrix @ x / (x @ x), random.normal(size=5))
    assert quotient.success
    assert quotient.fun == pytest.approx(np.linalg.eigvalsh(matrix + matrix.T)[0] / 2)
    product = lambda p: np.sum((p[0] * p[1] * np.exp(-p[2] * t) - y) ** 2)
    result = minimize(product, random.uniform(0.2, 3, 3))
    assert result.success
    assert result.fun == pytest.approx(least_by_scipy(lambda p: product([1, *p]), [3, 1]))


@pytest.mark.parametrize("deviation", [1e-6, 1e-4])
def test_noise_does_not_hide_the_slope_of_a_curved_valley(deviation):
    """One run in some tens meets noise that stops it early, and rounding decides which."""
    random = np.random.default_rng(0)
    noisy = lambda x: rosen(x) + deviation * random.normal()
    results = [minimize(noisy, [-1.2, 1]) for _ in range(40)]
    assert np.mean([rosen(result.x) < 20 * deviation for result in results]) >= 0.85
    assert all(rosen(result.x) < 100 * deviation for result in results if result.success)


@pytest.mark.parametrize("method", ["bfgs", "newton"])
@pytest.mark.parametrize("given", [False, True])
def test_the_edge_of_a_region_of_zeros_is_neither_noise_nor_a_wrong_slope(method, given):
    """Rounding decides on which side of the edge a run ends. Twenty runs meet both."""

    def solve(seed):
        random = np.random.default_rng(seed)
        design = random.normal(size=(20, 3))
        design *= np.sign(design @ random.normal(size=3))[:, None]
        short = lambda w: np.maximum(0, 1 - design @ w)
        jac = (lambda w: -2 * short(w) @ design) if given else None
        return minimize(lambda w: short(w) @ short(w), np.zeros(3), jac=jac, method=method)

    results = [solve(seed) for seed in range(20)]
    assert max(result.fun for result in results) < 1e-12
    assert {result.reason for result in results} == {Reason.CONVERGED}


@pytest.mark.parametrize("method", ["bfgs", "lbfgs", "newton"])
@pytest.mark.parametrize("start", [[-3, -2], [-30, 4], [-1, -7]])
def test_level_ground_that_starts_at_a_hinge_is_a_minimum(method, start):
    short = lambda x: max(0, 1 - x[0] - x[1])
    fun = lambda x: 1 + (x[0] - x[1]) ** 2 + short(x) ** 2
    jac = lambda x: 2 * (x - x[::-1] - short(x))
    result = minimize(fun, start, jac=jac, method=method)
    assert result.success
    assert result.fun == pytest.approx(1, abs=1e-10)


def test_an_unused_variable_stays_where_it_is_in_an_exact_fit():
    design = np.random.default_rng(0).normal(size=(30, 4)) * [1, 1, 1, 0]
    misses = lambda w: design @ (w - [1, 2, 3, 0])
    derivatives = {"jac": lambda w: 2 * misses(w) @ design, "hess": lambda w: 2 * design.T @ design}
    result = minimize(lambda w: misses(w) @ misses(w), np.ones(4), **derivatives)
    assert result.success
    np.testing.assert_allclose(result.x, [1, 2, 3, 1])


def test_newton_does_not_creep_along_one_step_of_a_rounded_function():
    start = [1.8951213247291925, -2.9835689989791114]
    result = minimize(lambda x: round(rosen(x), 3), start, method="newton", maxfev=20_000)
    assert result.reason != Reason.BUDGET
    assert result.fun < 1e-3 * rosen(start)


@pytest.mark.parametrize("method", ["bfgs", "newton"])
def test_a_faint_effect_that_is_above_the_noise_is_no_plateau(method):
    weights = np.array([1.0, 1e-11])
    fun, jac = lambda x: 1 + weights @ (x - 2) ** 2, lambda x: 2 * weights * (x - 2)
    result = minimize(fun, [1.0, 1.0], jac=jac, method=method)
    assert result.success
    assert result.fun == pytest.approx(1, abs=1e-10)


def cluster(x):
    """Five atoms in a plane: any shift or turn of a minimum is another."""
    first, second = np.triu_indices(5, 1)
    gaps = x.reshape(5, 2)[first] - x.reshape(5, 2)[second]
    distances = np.hypot(*gaps.T)
    pulls = np.exp(2 - 2 * distances)
    forces = (4 * pulls * (1 - pulls) / distances)[:, None] * gaps
    return np.sum(pulls**2 - 2 * pulls), ((np.eye(5)[first] - np.eye(5)[second]).T @ forces).ravel()


@pytest.mark.parametrize("method", ["bfgs", "lbfgs", "newton"])
@pytest.mark.parametrize("seed", [61, 68, 69, 116, 290, 433])
def test_bounds_that_cut_across_a_line_of_minima_do_not_make_it_a_plateau(method, seed):
    start = 0.7 * np.random.default_rng(seed).normal(size=10)
    bounds = list(zip(start - 1, start + 1, strict=True))
    result = minimize(cluster, start, jac=True, method=method, bounds=bounds)
    assert result.success
    assert result.fun == pytest.approx(least_by_scipy(cluster, result.x, True, bounds), rel=1e-8)
