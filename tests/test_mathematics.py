"""Each method against an answer that is worked out independently."""

import numpy as np
import pytest
import scipy.sparse
from objectives import ROSENBROCK, bowl, definite, quadratic

from osculate import minimize
from osculate.arrays.pairs import Pairs
from osculate.arrays.space import NUMPY
from osculate.linalg.banded import BandedSymmetric, band_rows
from osculate.linalg.krylov import solve_definite
from osculate.linalg.subproblems import dogleg_step, exact_step
from osculate.linalg.symmetric import DenseSymmetric
from osculate.linalg.triangular import absorb
from osculate.problems.bounds import Box, NumpyBox
from osculate.problems.objective import Objective
from osculate.steps.damping import DampingRule, next_damping
from osculate.steps.line_search import search


def textbook_update(inverse, step, change):
    projector = np.eye(len(step)) - np.outer(step, change) / (step @ change)
    return projector @ inverse @ projector.T + np.outer(step, step) / (step @ change)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_newton_solves_a_quadratic_in_one_step(form):
    case = quadratic(12, 1e6)
    hess = lambda x: form(case.hess(x))
    result = minimize(case.fun, case.start, jac=case.jac, hess=hess, method="newton", maxiter=1)
    np.testing.assert_allclose(result.x, case.best, rtol=1e-8)


@pytest.mark.parametrize("formula", ["hager-zhang", "polak-ribiere", "fletcher-reeves"])
def test_conjugate_gradients_solve_a_quadratic_in_n_steps(formula):
    case = quadratic(6, 50)
    options = {"formula": formula, "c2": 1e-9, "x_scale": 1.0}
    run = lambda steps: minimize(case.fun, case.start, (), "cg", case.jac, maxiter=steps, **options)
    np.testing.assert_allclose(run(6).x, case.best, rtol=1e-7)
    assert not np.allclose(run(5).x, case.best, rtol=1e-3)


def test_conjugate_gradients_take_about_one_call_for_each_variable_of_a_chain():
    load, seen, steps = np.linspace(0, 1, 200), {}, []

    def energy(x):
        pull = -np.diff(x, 2, prepend=0, append=0)
        seen[x.tobytes()] = value = x @ (pull / 2 - load)
        return value, pull - load

    note = lambda intermediate_result: steps.append(intermediate_result)
    result = minimize(energy, 0 * load, jac=True, method="cg", callback=note)
    stiffness = 2 * np.eye(200) - np.eye(200, k=1) - np.eye(200, k=-1)
    np.testing.assert_allclose(result.x, np.linalg.solve(stiffness, load), rtol=1e-4)
    assert result.nfev < 2 * len(load)  # Exact searches would take two for each.
    assert all(step.fun == seen[step.x.tobytes()] for step in steps)  # None is interpolated.


@pytest.mark.parametrize("size", [1, 7, 100])
@pytest.mark.parametrize("odd", [0.0, -0.0, -1e300, 5e-324, np.inf, -np.inf, np.nan, -np.nan])
def test_extremes_by_bits_are_those_by_comparison(size, odd):
    random = np.random.default_rng(size)
    step, x = random.normal(size=size), random.uniform(-1, 1, size)
    step[size // 2], x[0] = odd, 1.0
    np.testing.assert_equal(NUMPY.largest(step), abs(step).max())
    shares = abs(step) / (abs(x) + 1)
    assert NUMPY.reach(step, x, np.ones(size)) == np.nanmax(shares, initial=0.0)
    if np.isfinite(odd):
        limits = NUMPY, np.full(size, -np.inf), np.ones(size)
        with np.errstate(all="ignore"):
            assert NumpyBox(*limits).room(x, step) == Box(*limits).room(x, step)


@pytest.mark.parametrize("update", ["self-scaled", "textbook", "broyden", None])
def test_the_secant_equation_holds(update):
    case = quadratic(7, 100) if update == "self-scaled" else bowl(7)
    method = {"method": "bfgs", "update": update} if update else {"method": "lbfgs"}
    result = minimize(case.fun, case.start, jac=case.jac, maxiter=4, history=True, **method)
    old, new = result.history[-2:]
    np.testing.assert_allclose(result.hess_inv @ (new.jac - old.jac), new.x - old.x, rtol=1e-8)


def test_textbook_bfgs_follows_the_formula():
    case, inverse = bowl(5), np.eye(5)
    options = {"update": "textbook", "hess_inv0": np.eye(5), "maxiter": 5, "history": True}
    result = minimize(case.fun, case.start, (), "bfgs", case.jac, **options)
    assert result.nit == 5
    for old, new in zip(result.history, result.history[1:], strict=False):
        inverse = textbook_update(inverse, new.x - old.x, new.jac - old.jac)
    np.testing.assert_allclose(result.hess_inv, inverse, rtol=1e-9)


@pytest.mark.parametrize("count", [1, 4, 6, 11])
def test_lbfgs_equals_textbook_bfgs_on_the_pairs_it_holds(count):
    random, matrix, pairs = np.random.default_rng(count), definite(9, 30), Pairs(9, 6)
    scale, steps, zero = random.uniform(0.5, 2, 9), random.normal(size=(count, 9)), np.zeros(9)
    for step in steps:
        assert pairs.append(scale, zero, step, zero, matrix @ step)
    last = matrix @ steps[-1]
    inverse = np.diag(scale) * (steps[-1] @ last) / (last @ (scale * last))
    for step in steps[-6:]:
        inverse = textbook_update(inverse, step, matrix @ step)
    vector = random.normal(size=9)
    np.testing.assert_allclose(pairs.descend(scale, vector)[0], -inverse @ vector, rtol=1e-10)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("hard", [False, True])
def test_the_exact_subproblem_meets_its_optimality_conditions(seed, hard):
    random = np.random.default_rng(seed)
    matrix = definite(6, 20, seed) - (5 if hard else random.uniform(-1, 5)) * np.eye(6)
    values, vectors = np.linalg.eigh(matrix)
    gradient, radius = random.normal(size=6), 10.0 if hard else 10 ** random.uniform(-1, 1)
    if hard:
        gradient -= vectors[:, 0] * (vectors[:, 0] @ gradient)
    solver = DenseSymmetric()
    solver.load(matrix, None)
    factor = lambda shift: solver.factor(np.full(6, shift))
    step = exact_step(solver, factor, gradient, np.ones(6), radius, 1e-12)
    shift = -step @ (matrix @ step + gradient) / (step @ step)
    np.testing.assert_allclose(matrix @ step + shift * step, -gradient, atol=1e-4)
    assert shift >= max(0, -values[0]) - 1e-6
    assert np.linalg.norm(step) <= radius * (1 + 1e-9)
    assert shift * (radius - np.linalg.norm(step)) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("radius", [0.01, 0.3, 100])
def test_a_dogleg_step_fills_the_radius_and_beats_the_cauchy_point(radius):
    matrix, gradient = definite(5, 30), np.linspace(1, 2, 5)
    model = lambda step: gradient @ step + 0.5 * step @ matrix @ step
    newton, curvature = -np.linalg.solve(matrix, gradient), gradient @ matrix @ gradient
    step = dogleg_step(gradient, newton, curvature, np.ones(5), radius)
    cauchy = -gradient * min(gradient @ gradient / curvature, radius / np.linalg.norm(gradient))
    assert np.linalg.norm(step) == pytest.approx(min(radius, np.linalg.norm(newton)))
    assert model(step) <= model(cauchy) + 1e-12


def test_steihaug_stops_on_the_radius():
    case = quadratic(5, 30)
    options = {"hessp": lambda x, v: case.hess(x) @ v, "initial_trust_radius": 0.5, "maxiter": 1}
    result = minimize(case.fun, case.start, (), "trust-ncg", case.jac, **options)
    assert np.linalg.norm(result.x - case.start) == pytest.approx(0.5)


def test_a_levenberg_marquardt_step_is_the_damped_newton_step():
    case = bowl()
    options = {"damping": 2.0, "x_scale": 1.0, "maxiter": 1}
    result = minimize(case.fun, case.start, (), "lm", case.jac, case.hess, **options)
    step = -np.linalg.solve(2 * np.eye(4) + case.hess(case.start), case.jac(case.start))
    np.testing.assert_allclose(result.x, case.start + step)


def test_the_classic_damping_rule_uses_its_two_factors():
    assert next_damping(DampingRule(False), 1.0, 0.01, 0) == 0.9
    assert next_damping(DampingRule(False, 0.5, 3.0), 1.0, -1.0, 4) == 3.0


def test_linear_conjugate_gradients_match_a_direct_solve():
    matrix, vector = definite(20, 1e3), np.ones(20)
    solution, reached = solve_definite(matrix.dot, matrix.diagonal(), vector, 1e-12)
    assert reached
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, vector), rtol=1e-8)


def test_an_exact_preconditioner_saves_products():
    case = quadratic(30, 1e5)
    given = {"jac": case.jac, "hessp": lambda x, v: case.hess(x) @ v}
    inverse = lambda x, v: np.linalg.solve(case.hess(x), v)
    plain = minimize(case.fun, case.start, **given)
    helped = minimize(case.fun, case.start, **given, preconditioner=inverse)
    np.testing.assert_allclose(helped.x, case.best, rtol=1e-6)
    assert helped.nhev < plain.nhev / 2


@pytest.mark.parametrize("length", [1e-9, 1e-3, 1.0, 1e4])
@pytest.mark.parametrize("wolfe_c2", [0.9, 0.1])
def test_the_line_search_meets_the_strong_wolfe_conditions(length, wolfe_c2):
    problem = Objective(ROSENBROCK.fun, ROSENBROCK.jac, None, None, (2,), None)
    problem.lengths, start = np.ones(2), problem.evaluate(ROSENBROCK.start)
    direction = -length * start.gradient
    slope = direction @ start.gradient
    point, taken = search(problem, start, direction, slope, wolfe_c2)
    assert point.value <= start.value + 1e-4 * taken * slope
    assert abs(point.gradient @ direction) <= -wolfe_c2 * slope


@pytest.mark.parametrize("width", [0, 1, 4])
@pytest.mark.parametrize("held", [False, True])
def test_a_banded_matrix_acts_as_its_dense_form(width, held):
    random = np.random.default_rng(width)
    matrix = np.triu(np.tril(random.normal(size=(12, 12)), width))
    matrix += matrix.T
    sparse, free = scipy.sparse.csc_array(matrix), random.random(12) < 0.7 if held else None
    banded, dense = BandedSymmetric(band_rows(sparse), 12), DenseSymmetric()
    banded.load(sparse, free)
    dense.load(matrix, free)
    vector, lowest = random.normal(size=12), np.linalg.eigvalsh(dense.matrix)[0]
    np.testing.assert_allclose(banded.multiply(vector), dense.matrix @ vector)
    for solver in (banded, dense):
        assert not solver.factor(np.full(12, -lowest - 0.01))
        assert solver.factor(np.full(12, 0.01 - lowest))
        shifted = dense.matrix + (0.01 - lowest) * np.eye(12)
        np.testing.assert_allclose(shifted @ solver.solve(vector), vector)


@pytest.mark.parametrize("exponent", range(-165, -149))
def test_a_block_whose_squares_underflow_leaves_the_qr_factor_exact(exponent):
    random, r_factor = np.random.default_rng(0), np.zeros((3, 4))
    blocks = random.normal(size=(2, 4, 50))
    blocks[0, 1] *= 10.0**exponent  # The far tail of a peak.
    rows = np.hstack(blocks).T
    for block in blocks:
        absorb(r_factor, block, 50)
    np.testing.assert_allclose(r_factor[:, :3].T @ r_factor, rows[:, :3].T @ rows, atol=1e-12)
