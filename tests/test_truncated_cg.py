"""The stopping rules of truncated conjugate gradients."""

import numpy as np
import pytest

from osculate import minimize
from osculate.arrays.space import NUMPY
from osculate.linalg.fused import FusedSolver
from osculate.linalg.krylov import ConjugateSolver, Exit, distance_to_sphere, truncated_cg

GRADIENT, DIAGONAL = np.ones(6), np.arange(1.0, 7.0)


def solver_for(diagonal, gradient=GRADIENT, **start):
    return ConjugateSolver(NUMPY, gradient, lambda v: diagonal * v, lambda v: v, **start)


def decrease(step, diagonal):
    return -GRADIENT @ step - 0.5 * step @ (diagonal * step)


@pytest.mark.parametrize("guess", [None, np.arange(6.0), np.zeros(6)])
def test_converges_from_any_guess(guess):
    solver = solver_for(DIAGONAL, guess=guess)
    assert truncated_cg(solver, 100, 1e-20) == (Exit.CONVERGED, 6)
    np.testing.assert_allclose(solver.step, -GRADIENT / DIAGONAL)


@pytest.mark.parametrize("rule", [{"limit": 3}, {"limit": 9, "is_last": lambda _, k: k == 2}])
def test_a_truncated_step_is_the_best_in_its_krylov_space(rule):
    solver, basis = solver_for(DIAGONAL), np.vander(DIAGONAL, 3)
    assert truncated_cg(solver, forcing=0.0, **rule) == (Exit.TRUNCATED, 3)
    best = -basis @ np.linalg.solve(basis.T * DIAGONAL @ basis, basis.T @ GRADIENT)
    np.testing.assert_allclose(solver.step, best)
    assert solver.decrease == pytest.approx(decrease(best, DIAGONAL))


@pytest.mark.parametrize("diagonal", [DIAGONAL, DIAGONAL - 3.2, -DIAGONAL])
def test_stops_on_the_boundary_whatever_the_curvature(diagonal):
    solver = solver_for(diagonal)
    to_boundary = lambda s, d: distance_to_sphere(s @ s, s @ d, d @ d, 1.0)
    assert truncated_cg(solver, 100, 0.0, to_boundary=to_boundary)[0] is Exit.BOUNDARY
    assert np.linalg.norm(solver.step) == pytest.approx(1)
    assert solver.decrease == pytest.approx(decrease(solver.step, diagonal))


def test_keeps_a_direction_of_negative_curvature():
    diagonal = DIAGONAL - 1.5
    solver = solver_for(diagonal)
    assert truncated_cg(solver, 100, 0.0)[0] is Exit.CURVATURE
    assert solver.direction @ (diagonal * solver.direction) < 0 < decrease(solver.step, diagonal)


def test_stops_when_progress_stalls():
    diagonal = np.linspace(1, 1e3, 2000)
    stalled, full = (solver_for(diagonal, np.ones(2000)) for _ in range(2))
    why, steps = truncated_cg(stalled, 2000, 1e-20, stop_on_stall=True)
    assert why is Exit.TRUNCATED
    assert steps < truncated_cg(full, 2000, 1e-20)[1]
    assert stalled.decrease == pytest.approx(full.decrease, rel=0.05)


@pytest.mark.parametrize("guess", [None, np.arange(6.0), np.zeros(6)])
@pytest.mark.parametrize("limit", [1, 3, 100])
def test_the_fused_solver_takes_the_same_steps_and_changes_no_input(guess, limit):
    matrix, shift = np.diag(DIAGONAL) + 0.3, DIAGONAL[::-1] / 9
    gradient, given = GRADIENT.copy(), None if guess is None else guess.copy()
    product = lambda v: matrix @ v + shift * v
    plain = ConjugateSolver(NUMPY, GRADIENT, product, lambda v: DIAGONAL * v, guess)
    fused = FusedSolver(gradient, matrix.dot, shift, DIAGONAL, given)
    assert truncated_cg(fused, limit, 1e-12) == truncated_cg(plain, limit, 1e-12)
    np.testing.assert_allclose(fused.step, plain.step)
    assert fused.decrease == pytest.approx(plain.decrease)
    np.testing.assert_equal((gradient, given), (GRADIENT, guess))


def test_hessian_free_keeps_its_krylov_space_where_no_scale_would_help():
    """With a fresh start every 32 products, this takes 40,000 of them."""
    random = np.random.default_rng(0)
    axes = np.linalg.qr(random.normal(size=(400, 400)))[0]
    hessian, answer = axes * np.geomspace(1, 1e-6, 400) @ axes.T, random.normal(size=400)
    result = minimize(
        lambda x: (1 + 0.5 * (x - answer) @ hessian @ (x - answer), hessian @ (x - answer)),
        np.ones(400),
        jac=True,
        hessp=lambda x, v: hessian @ v,
        method="hessian-free",
    )
    assert result.success
    assert result.fun < 1 + 1e-7
    assert result.nhev < 8000
