"""Sparse least squares, and the ways of solving its linear systems."""

import tracemalloc

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from scipy.sparse.linalg import aslinearoperator

from osculate import least_squares
from osculate.linalg import augmented
from osculate.linalg.box import BoxProblem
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
    result = least_squares(lambda x: design @ x - seen, np.zeros(50), lambda x: design)
    assert_solved(result, truth, 1e-5)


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


# Ill-conditioned Jacobians.

either_jacobian = pytest.mark.parametrize("given", ["jac", "jac_sparsity"])


def solve_linear(design, target, given, start=0.0, **options):
    design = scipy.sparse.csr_array(design)
    if given == "jac_sparsity":
        options["jac_sparsity"] = design
    else:
        options["jac"] = lambda x: design if given == "jac" else aslinearoperator(design)
    return least_squares(lambda x: design @ x - target, np.full(design.shape[1], start), **options)


def assert_solved(result, truth, tolerance):
    assert result.success
    np.testing.assert_allclose(result.x, truth, rtol=0, atol=tolerance)


def laplacian(size):
    """-u'' on the unit interval, with u = 0 at both ends."""
    stencil = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(size, size))
    return stencil.tocsr() * (size + 1.0) ** 2


def beam(size):
    """A simply supported beam, its load, and its deflection. The condition number is n⁴/6."""
    shape = np.sin(np.pi * np.arange(1, size + 1) / (size + 1))
    eigenvalue = (2 * (size + 1) * np.sin(np.pi / 2 / (size + 1))) ** 4
    return laplacian(size) @ laplacian(size), eigenvalue * shape, shape


def stiff_smoother(weight, size=200):
    """Data, and so heavy a penalty on curvature that the answer is a line."""
    t = np.linspace(0, 1, size)
    data = 1 + 2 * t + np.sin(9 * t) + 0.1 * np.random.default_rng(0).normal(size=size)
    design = scipy.sparse.vstack(
        [scipy.sparse.eye_array(size), weight * chain(size - 1) @ chain(size)]
    )
    return design, np.append(data, np.zeros(size - 2)), np.column_stack([1 - t, t])


@either_jacobian
def test_a_nonlinear_equation_on_a_fine_grid(given):
    size = 30_000
    second, truth = laplacian(size), np.sin(np.pi * np.arange(1, size + 1) / (size + 1))
    source = np.pi**2 * truth + np.sinh(truth)
    jacobian = lambda u: second + scipy.sparse.diags_array(np.cosh(u))
    options = {given: jacobian if given == "jac" else second}
    result = least_squares(lambda u: second @ u + np.sinh(u) - source, np.zeros(size), **options)
    assert_solved(result, truth, 1e-7)


@either_jacobian
@pytest.mark.parametrize("size", [200, 1500])
@pytest.mark.parametrize(
    "options",
    [{}, {"bounds": (0, 2)}, {"method": "trust-region"}, {"method": "dogleg"}, {"ftol": 1e-8}],
    ids=str,
)
def test_a_beam(given, size, options):
    design, load, truth = beam(size)
    assert_solved(solve_linear(design, load, given, **options), truth, 1e-4)


@either_jacobian
@pytest.mark.parametrize("scatter", [0.0, 30.0])
@pytest.mark.parametrize("start", [0.0, 0.9])
def test_an_overdetermined_beam(given, scatter, start):
    design, load, truth = beam(600)
    errors = scatter * np.random.default_rng(0).normal(size=600)
    target = np.append(load + errors, load - errors)
    result = solve_linear(scipy.sparse.vstack([design] * 2), target, given, start * truth)
    assert_solved(result, truth, 1e-4)


@either_jacobian
def test_an_underdetermined_beam(given):
    design, load, _ = beam(600)
    result = solve_linear(design[2:-2], load[2:-2], given)
    assert result.success
    assert abs(result.fun).max() < 1e-4 * load.max()
    assert abs(result.x).max() < 2


@either_jacobian
@pytest.mark.parametrize("imbalance", [0.0, 10.0])
def test_a_gauge_freedom_beside_weak_directions_is_not_followed(given, imbalance):
    size = 800
    second = chain(size).T @ chain(size) * float(size) ** 2
    truth = np.cos(np.pi * (np.arange(size) + 0.5) / size)
    load = (2 * size * np.sin(np.pi / 2 / size)) ** 4 * truth + imbalance
    result = solve_linear(second @ second, load, given)
    assert_solved(result, truth + result.x.mean(), 1e-4)
    assert abs(result.x.mean()) < 0.05


@either_jacobian
@pytest.mark.parametrize("weight", [1e9, 1e11])
@pytest.mark.parametrize(
    "options", [{}, {"bounds": (0, 2.4)}, {"loss": "huber", "f_scale": 0.5}], ids=str
)
def test_a_stiff_penalty(given, weight, options):
    design, target, lines = stiff_smoother(weight)
    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
    ends = scipy.optimize.least_squares(
        lambda p: lines @ p - target[:200], [1, 1], **tight, **options
    )
    result = solve_linear(design, target, given, 1.0, **options)
    assert_solved(result, lines @ ends.x, 2e-4)
    assert list(result.active_mask[[0, -1]]) == list(ends.active_mask)


@either_jacobian
def test_a_stiff_penalty_in_two_dimensions(given):
    eye, data = scipy.sparse.eye_array, np.random.default_rng(0).normal(1, 1, 900)
    slopes = [scipy.sparse.kron(chain(30), eye(30)), scipy.sparse.kron(eye(30), chain(30))]
    design = scipy.sparse.vstack([eye(900), *(1e10 * one for one in slopes)])
    assert_solved(solve_linear(design, np.append(data, np.zeros(1740)), given), data.mean(), 1e-6)


@either_jacobian
@pytest.mark.parametrize("weight", [1e6, 1e9, 1e12])
@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, 0.5)])
def test_heavily_weighted_constraints(given, weight, bounds):
    data = np.random.default_rng(0).normal(size=300)
    design = scipy.sparse.vstack([scipy.sparse.eye_array(300), weight * chain(300)[::2]])
    result = solve_linear(design, np.append(data, np.zeros(150)), given, bounds=bounds)
    assert_solved(result, np.clip(data.reshape(-1, 2).mean(axis=1), *bounds).repeat(2), 1e-5)


def test_a_heavily_weighted_full_row_does_not_fill_the_factor():
    size = 5000
    data = np.random.default_rng(0).normal(size=size)
    design = scipy.sparse.vstack(
        [scipy.sparse.eye_array(size), scipy.sparse.csr_array(np.full((1, size), 1e9))]
    )
    assert_solved(solve_linear(design, np.append(data, 0), "jac"), data - data.mean(), 1e-6)
    system = augmented.AugmentedSystem(design / 1e9, np.full(size, 1e-28), np.zeros(size, bool))
    assert system.factor.nnz < 20 * size


def test_a_start_on_the_bounds_of_a_stiff_problem_is_not_taken_for_its_minimum():
    design, target, _ = stiff_smoother(1e6, 100)
    best = scipy.optimize.lsq_linear(design.toarray(), target, (1.8, 2.4), method="bvls", tol=1e-15)
    assert_solved(solve_linear(design, target, "jac", 1.8, bounds=(1.8, 2.4)), best.x, 1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_the_interior_point_method_agrees_with_an_active_set_method(seed):
    random = np.random.default_rng(seed)
    matrix, b = random.normal(size=(40, 25)) / 6, random.normal(size=40)
    box = np.array([random.choice([-np.inf, -0.2, 0], 25), random.choice([np.inf, 0.3], 25)])
    problem = BoxProblem(scipy.sparse.csc_array(matrix), np.full(25, 1e-28), 1e-14, b, box)
    best = scipy.optimize.lsq_linear(matrix, b, box, method="bvls", tol=1e-15)
    np.testing.assert_allclose(problem.solve(0.0), best.x, atol=1e-10)


def test_hessian_free_factors_a_matrix_that_its_iterations_cannot_solve():
    design, load, truth = beam(200)
    assert_solved(solve_linear(design, load, "jac", method="hessian-free"), truth, 1e-6)


def assert_refused(result):
    assert not result.success
    assert "ill-conditioned" in result.message


def test_an_operator_that_cannot_be_solved_is_no_success():
    assert_refused(solve_linear(*beam(200)[:2], "operator"))
    assert_refused(solve_linear(*stiff_smoother(1e10)[:2], "operator"))


def test_a_gauge_freedom_in_an_operator_is_no_failure():
    design, truth = tangle(50), np.sin(np.arange(50))
    target = design @ truth + 0.1 * np.random.default_rng(0).normal(size=250)
    result = solve_linear(design, target, "operator")
    best = np.linalg.lstsq(design.toarray(), target)[0]
    assert_solved(result, best + result.x.mean(), 1e-6)


def test_a_factor_that_does_not_fit_is_no_success(monkeypatch):
    monkeypatch.setattr(augmented, "LARGEST_FACTOR", 1000)
    assert_refused(solve_linear(*stiff_smoother(1e10)[:2], "jac"))


@either_jacobian
def test_a_condition_number_beyond_float64_is_no_success(given):
    assert_refused(solve_linear(*beam(15_000)[:2], given))
    assert_refused(solve_linear(*stiff_smoother(1e15)[:2], given))


@pytest.mark.parametrize("design", [bipartite(6, 40), tangle(50)], ids=["bipartite", "tangle"])
@either_jacobian
@pytest.mark.parametrize("options", [{}, {"bounds": (0.2, 0.8)}, {"loss": "soft_l1"}], ids=str)
def test_a_well_conditioned_problem_keeps_to_the_normal_equations(
    design, given, options, monkeypatch
):
    monkeypatch.delattr(augmented, "splu")
    fun, jacobian = survey(design)
    start = np.full(design.shape[1], 0.5)
    result = least_squares(fun, start, **options, **{given: jacobian if given == "jac" else design})
    dense = least_squares(fun, start, lambda x: jacobian(x).toarray(), **options)
    assert (result.success, result.cost) == (True, pytest.approx(dense.cost))


def test_a_tiny_variable_beside_a_huge_one_keeps_its_slope():
    """A step of the huge one's size would pass over all that the tiny one does."""
    t, random = np.linspace(0, 4e-6, 30), np.random.default_rng(0)
    model = lambda p: p[0] * t / (p[1] ** 2 + t)
    y = model([3e6, 1e-3]) + random.normal(0, 3e4, 30)
    starts = random.uniform([0.5e6, 2e-3], [1e6, 4e-3], (12, 2))
    options = {"jac": "2-point", "jac_sparsity": np.ones((30, 2))}
    results = [least_squares(lambda p: model(p) - y, start, **options) for start in starts]
    answers = [abs(result.x) for result in results if result.success]
    assert len(answers) >= 9  # A few runs may lose their way, and say so.
    assert all(answer == pytest.approx([3e6, 1e-3], rel=0.1) for answer in answers)
