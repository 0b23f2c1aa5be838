"""Every method on every kind of input: derivatives, bounds and units."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from objectives import ROSENBROCK, bowl, every_variant, least_by_scipy, quadratic
from scipy.linalg import block_diag
from scipy.optimize import Bounds, nnls

from osculate import Reason, minimize


def assert_solved(result, best, rtol=1e-6):
    assert result.success, result.message
    np.testing.assert_allclose(result.x, best, rtol=rtol)


@every_variant
@pytest.mark.parametrize(
    "case", [bowl(), quadratic(5, 30), ROSENBROCK], ids=["bowl", "quad", "rosen"]
)
@pytest.mark.parametrize("given", [(), ("jac",), ("jac", "hess")], ids=len)
def test_every_method_solves_with_whatever_derivatives_it_gets(variant, case, given):
    derivatives = {name: getattr(case, name) for name in given}
    result = minimize(case.fun, case.start, **derivatives, **variant, maxiter=20_000)
    assert_solved(result, case.best, 1e-5)
    assert result.fun == case.fun(result.x)


@every_variant
@pytest.mark.parametrize("seed", range(4))
def test_units_change_nothing(variant, seed):
    random = np.random.default_rng(seed)
    units = 10.0 ** random.choice([-6, 0, 6], 4)
    case = bowl().rescaled(10.0 ** (12 if seed % 2 else -12), units)
    result = minimize(case.fun, case.start, jac=case.jac, hess=case.hess, **variant)
    assert_solved(result, case.best, 1e-5)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("given", [(), ("jac",), ("jac", "hess")], ids=len)
def test_the_default_method_solves_in_any_units(seed, given):
    random = np.random.default_rng(seed)
    base = (bowl(), ROSENBROCK, bowl()._replace(start=np.zeros(4)))[seed % 3]
    units = 10.0 ** random.choice([-6, 0, 6], len(base.start))
    case = base.rescaled(10.0 ** random.choice([-12, 12]), units)
    result = minimize(case.fun, case.start, **{name: getattr(case, name) for name in given})
    assert_solved(result, case.best, 1e-5)


@every_variant
@pytest.mark.parametrize("given", [False, True])
def test_bounds_give_the_answer_of_nnls_and_are_never_crossed(variant, given):
    random = np.random.default_rng(3)
    design, target = random.normal(size=(20, 8)), random.normal(size=20)

    def fun(x):
        assert (x >= 0).all()
        return np.sum((design @ x - target) ** 2)

    jac = (lambda x: 2 * design.T @ (design @ x - target)) if given else None
    result = minimize(fun, np.arange(8.0) % 2, jac=jac, bounds=[(0, None)] * 8, **variant)
    best = nnls(design, target)[0]
    assert result.success
    np.testing.assert_allclose(result.x, best, atol=1e-6)
    np.testing.assert_array_equal(result.x == 0, best == 0)


@every_variant
def test_equal_bounds_and_a_function_that_is_infinite_on_a_bound(variant):
    fun = lambda x: -3 * np.log(x[0]) - 47 * np.log(1 - x[0]) + (x[1] - x[2]) ** 2
    result = minimize(fun, [0.5, 0, 0], bounds=[(0, 1), (2, 2), (None, None)], **variant)
    assert_solved(result, [0.06, 2, 2], 1e-5)


@pytest.mark.parametrize("method", ["lbfgs", "cg", "hessian-free"])
def test_many_bounds_become_active_at_once(method):
    target = np.random.default_rng(0).normal(size=5000)
    both = lambda x: (np.sum((x - target) ** 2), 2 * (x - target))
    result = minimize(both, np.ones(5000), jac=True, bounds=Bounds(0, 1), method=method)
    np.testing.assert_allclose(result.x, target.clip(0, 1), atol=1e-7)
    assert result.nit < 50  # Thousands of bounds become active.


@every_variant
def test_a_saddle_is_left(variant):
    fun = lambda x: 2 * x[0] ** 2 + (x[1] ** 2 - 2.25) ** 2
    jac = lambda x: np.array([4 * x[0], 4 * x[1] * (x[1] ** 2 - 2.25)])
    hess = lambda x: np.diag([4, 12 * x[1] ** 2 - 9])
    for start in ([0, 0], [1, 0]):
        result = minimize(fun, start, jac=jac, hess=hess, **variant)
        assert result.success
        np.testing.assert_allclose(abs(result.x), [0, 1.5], atol=1e-5)


@pytest.mark.parametrize("method", ["bfgs", "lbfgs", "newton", "trust-region", "hessian-free"])
def test_a_singular_minimum_is_a_success(method):
    def powell(x):
        a, b, c, d = x
        return (a + 10 * b) ** 2 + 5 * (c - d) ** 2 + (b - 2 * c) ** 4 + 10 * (a - d) ** 4

    result = minimize(powell, [3, -1, 0, 1], method=method)
    assert result.success
    np.testing.assert_allclose(result.x, 0, atol=1e-3)


@pytest.mark.parametrize("method", ["newton", "trust-region", "levenberg-marquardt"])
def test_a_large_sparse_hessian_stays_sparse(method):
    size = 30_000
    chain = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))
    both = lambda x: (
        0.5 * x @ (chain @ x) + np.sum((x * x - 1) ** 2),
        chain @ x + 4 * x * (x * x - 1),
    )
    hess = lambda x: chain + scipy.sparse.diags_array(12 * x * x - 4)
    result = minimize(both, np.full(size, 0.1), (), method, True, hess)
    assert result.success
    assert abs(result.jac).max() < 1e-6
    assert scipy.sparse.linalg.eigsh(hess(result.x), 1, which="SA", tol=0.1)[0][0] > 0


@every_variant
def test_a_minimum_along_a_whole_line_is_a_success(variant):
    fun = lambda x: np.cosh(x[0] + x[1] - 1) + np.cosh(x[2])
    jac = lambda x: np.sinh([x[0] + x[1] - 1, x[0] + x[1] - 1, x[2]])
    hess = lambda x: block_diag(np.full((2, 2), np.cosh(x[0] + x[1] - 1)), np.cosh(x[2]))
    result = minimize(fun, [2, 1, 1], jac=jac, hess=hess, **variant)
    assert result.success
    assert result.fun == pytest.approx(2, abs=1e-10)


def test_a_start_of_zero_does_not_spoil_a_well_conditioned_problem():
    target = np.random.default_rng(0).normal(size=200)
    result = minimize(
        lambda x: (np.sum(np.cosh(x - target)), np.sinh(x - target)), 0 * target, jac=True
    )
    assert result.success
    np.testing.assert_allclose(result.x, target, atol=1e-4)
    assert result.nfev < len(target) / 2  # Scales that are badly guessed cost a call for each.


def test_variables_of_wildly_different_starts_are_all_solved():
    fun = lambda x: ROSENBROCK.fun(x[:2]) + x[2:] @ x[2:]
    jac = lambda x: np.append(ROSENBROCK.jac(x[:2]), 2 * x[2:])
    for method in ("bfgs", "lbfgs", "hessian-free"):
        result = minimize(fun, [-1.2, 1, 1e10, 1e10], jac=jac, method=method)
        assert result.success
        np.testing.assert_allclose(result.x[:2], 1, rtol=1e-4)


def test_lbfgs_holds_no_more_than_2k_plus_8_vectors():
    size, history = 200_000, 10
    curvature, start = np.geomspace(1, 100, size), np.ones(size)
    both = lambda x: (0.5 * (curvature * x) @ x, curvature * x)
    minimize(both, start, jac=True, method="lbfgs")  # Compiles the kernels.
    tracemalloc.start()
    result = minimize(both, start, jac=True, method="lbfgs", maxcor=history)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.reason == Reason.CONVERGED
    assert peak // start.nbytes <= 2 * history + 8


@pytest.mark.parametrize(
    ("size", "given", "method"),
    [
        (3, (), "bfgs"),
        (400, (), "lbfgs"),
        (3, ("hess",), "newton"),
        (3, ("hessp",), "hessian-free"),
    ],
)
def test_the_default_method_follows_the_size_and_the_derivatives(size, given, method):
    known = {"hess": lambda x: 2 * np.eye(size), "hessp": lambda x, v: 2 * v}
    extra = {name: known[name] for name in given}
    result = minimize(lambda x: (x @ x, 2 * x), np.ones(size), jac=True, **extra)
    assert result.method == method
    np.testing.assert_allclose(result.x, 0, atol=1e-6)


@pytest.mark.parametrize("method", ["lbfgs", "cg", "hessian-free"])
def test_the_units_of_coupled_variables_cost_few_calls(method):
    random = np.random.default_rng(0)
    design, y = random.normal(size=(600, 120)), random.normal(size=600)

    def calls(design):
        both = lambda w: (np.logaddexp(r := design @ w - y, -r).sum(), np.tanh(r) @ design)
        result = minimize(both, np.zeros(120), jac=True, method=method)
        assert result.success
        return result.nfev

    assert calls(design * np.geomspace(0.1, 10, 120)) < calls(design) + 120


def test_newton_follows_a_sparse_pattern_that_leaves_its_band():
    size, calls = 60, []

    def hess(x):
        calls.append(x)
        matrix = scipy.sparse.lil_array(np.diag(np.cosh(x - 3)))
        far = (1, 3, size - 1)[len(calls) % 3]
        matrix[0, far] = matrix[far, 0] = 1e-9
        return matrix

    fun, jac = lambda x: np.cosh(x - 3).sum(), lambda x: np.sinh(x - 3)
    result = minimize(fun, np.zeros(size), jac=jac, hess=hess)
    assert result.success
    np.testing.assert_allclose(result.x, 3)


@pytest.mark.parametrize("seed", range(12))
def test_a_differenced_hessian_does_not_send_redundant_variables_far_off(seed):
    random = np.random.default_rng(seed)
    design = np.column_stack([np.ones(90), np.eye(3)[np.arange(90) % 3], random.normal(size=90)])
    design *= np.sign(design[:, 4:] + random.normal(size=(90, 1)))
    fun = lambda w: np.logaddexp(0, -design @ w).sum()
    jac = lambda w: -(1 / (1 + np.exp(design @ w))) @ design
    result = minimize(fun, np.zeros(5), jac=jac, method="newton")
    assert result.success
    assert result.fun == pytest.approx(least_by_scipy(fun, np.zeros(5), jac))
    assert abs(result.x).max() < 1e3
