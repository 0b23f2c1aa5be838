"""Sparse least squares, and the three ways of solving its linear systems."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from osculate import least_squares
from osculate.linalg.schur import SchurFactor
from osculate.linalg.sparse import Iterative, LdlFactor, SparseSymmetric


def incidence(pairs, size):
    """One row for each pair: the second variable minus the first."""
    rows, signs = np.repeat(np.arange(len(pairs)), 2), np.tile([-1.0, 1.0], len(pairs))
    return scipy.sparse.csr_array((signs, (rows, np.ravel(pairs))), (len(pairs), size))


def chain(size):
    return incidence(np.column_stack([np.arange(size - 1), np.arange(1, size)]), size)


def bipartite(few, many):
    random = np.random.default_rng(0)
    pairs = [(i, few + j) for j in range(many) for i in random.choice(few, 4, replace=False)]
    return incidence(pairs, few + many)


def tangle(size):
    first = np.tile(np.arange(size), 5)
    others = (first + np.random.default_rng(0).integers(1, size, len(first))) % size
    return incidence(np.column_stack([first, others]), size)


@pytest.mark.parametrize(
    ("design", "kind"),
    [(chain(5000), LdlFactor), (bipartite(12, 500), SchurFactor), (tangle(8000), Iterative)],
    ids=["chain", "bipartite", "tangle"],
)
def test_each_pattern_gets_the_solver_that_suits_it(design, kind):
    size = design.shape[1]
    matrix, solver, truth = (design.T @ design).tocsc(), SparseSymmetric(), np.cos(np.arange(size))
    solver.load(matrix, None)
    assert not solver.factor(np.full(size, -0.5))
    assert solver.factor(np.full(size, 0.1))
    assert isinstance(solver.solver, kind)
    np.testing.assert_allclose(solver.solve(matrix @ truth + 0.1 * truth), truth, atol=1e-5)


def survey(design, outliers=0.0):
    """Heights from noisy, nonlinear readings of their differences; their mean is left free."""
    random = np.random.default_rng(1)
    seen = np.sinh(design @ random.uniform(0, 1, design.shape[1]))
    seen += 0.01 * random.normal(size=len(seen)) + outliers * (np.arange(len(seen)) % 17 == 0)
    jacobian = lambda x: scipy.sparse.diags_array(np.cosh(design @ x)) @ design
    return (lambda x: np.sinh(design @ x) - seen), jacobian


@pytest.mark.parametrize("design", [bipartite(6, 40), tangle(50)], ids=["bipartite", "tangle"])
@pytest.mark.parametrize("by_pattern", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bounds": (0.2, 0.8)},
        {"loss": "soft_l1", "f_scale": 0.05},
        {"method": "trust-region"},
        {"method": "dogleg"},
    ],
    ids=str,
)
def test_sparse_and_dense_reach_the_same_cost_despite_a_gauge_freedom(design, by_pattern, options):
    fun, jacobian = survey(design, 1.0 if "loss" in options else 0.0)
    start = np.full(design.shape[1], 0.5)
    given = {"jac_sparsity": design} if by_pattern else {"jac": jacobian}
    sparse = least_squares(fun, start, **given, **options)
    dense = least_squares(fun, start, lambda x: jacobian(x).toarray(), **options)
    assert sparse.success
    assert scipy.sparse.issparse(sparse.jac)
    assert sparse.cost == pytest.approx(dense.cost, rel=1e-7)
    assert sparse.nit < 40


@pytest.mark.parametrize("start", [0.0, 1e-13, 1e3])
def test_difference_steps_suit_any_start(start):
    design = tangle(60)
    truth = np.random.default_rng(0).normal(size=60)
    fun = lambda x: np.append(design @ (x - truth), np.arcsinh(x - truth))
    pattern = scipy.sparse.vstack([design, scipy.sparse.eye_array(60)])
    result = least_squares(fun, np.full(60, start), jac_sparsity=pattern)
    assert result.success
    np.testing.assert_allclose(result.x, truth, atol=1e-8)


def test_an_answer_near_zero_by_chance_is_no_plateau():
    design = scipy.sparse.vstack([scipy.sparse.eye_array(50)] * 2)
    truth = np.append(1e-9, np.ones(49))
    seen = np.append(truth + 0.1, truth - 0.1)
    assert least_squares(lambda x: design @ x - seen, np.zeros(50), lambda x: design).success


def test_single_precision_residuals_work():
    fun, _ = survey(design := tangle(50))
    result = least_squares(
        lambda x: fun(x.astype(np.float32)), np.full(50, 0.5), jac_sparsity=design
    )
    assert result.success
    assert result.cost == pytest.approx(least_squares(fun, np.full(50, 0.5)).cost, rel=1e-3)


@pytest.mark.parametrize("full_row", [False, True])
def test_nothing_of_size_n_squared_is_made(full_row):
    size = 20_000
    blocks = [chain(size), scipy.sparse.eye_array(size), np.ones((int(full_row), size))]
    design = scipy.sparse.vstack([scipy.sparse.csr_array(block) for block in blocks]).tocsr()
    truth = np.sin(np.arange(size))
    run = lambda: least_squares(lambda x: design @ (x - truth), np.zeros(size), lambda x: design)
    run()  # Compiles the kernels.
    tracemalloc.start()
    result = run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(result.x, truth, atol=1e-6)
    assert peak < 200 * truth.nbytes


@pytest.mark.parametrize("size", [50, 2000])
@pytest.mark.parametrize("noise", [1e-3, 1e-4, 1e-6])
def test_noise_in_the_function_does_not_end_a_fit_far_above_its_minimum(size, noise):
    random = np.random.default_rng(0)
    readings = lambda x: np.append(np.sinh(np.diff(x)), 0.3 * x)
    seen = readings(random.random(size)) + 0.01 * random.normal(size=2 * size - 1)
    links = scipy.sparse.diags_array([1.0, 1.0], offsets=[0, 1], shape=(size - 1, size))
    given = {"jac_sparsity": scipy.sparse.vstack([links, scipy.sparse.eye_array(size)])}
    clean = lambda x: readings(x) - seen
    noisy = lambda x: clean(x) + noise * random.normal(size=len(seen))
    best, result = (least_squares(fun, np.full(size, 0.5), **given) for fun in (clean, noisy))
    assert result.success
    assert np.sum(clean(result.x) ** 2) / 2 < 1.05 * best.cost
