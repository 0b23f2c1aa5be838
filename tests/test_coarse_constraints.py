"""Constrained problems whose functions are coarser than the type of their values says."""

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

from osculate import Reason, curve_fit, minimize

STARTS = np.random.default_rng(0).uniform(-1, 1, (20, 2))
IN_DISC = np.array([0.7864, 0.6177])  # Rosenbrock's minimum there.
T = np.linspace(0, 8, 25)


def count_solved(results):
    assert all(abs(one.x - IN_DISC).max() < 0.02 for one in results if one.success)
    return sum(one.success for one in results)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("decimals", [4, 6])
def test_a_smooth_constraint_hides_no_stairs_of_the_objective(decimals, gradient):
    disc = {"type": "ineq", "fun": lambda x: 1 - x @ x}
    options = {"jac": rosen_der if gradient else "2-point", "constraints": disc}
    results = [minimize(lambda x: round(rosen(x), decimals), start, **options) for start in STARTS]
    assert count_solved(results) >= 18
    assert sum(one.reason == Reason.BAD_GRADIENT for one in results) <= 1


def test_an_equation_in_single_precision_holds_to_its_own_rounding():
    circle = {
        "type": "eq",
        "fun": lambda x: float(np.float32(1.1) - np.float32(x) @ np.float32(x)) - 0.1,
        "jac": lambda x: -2 * x,
    }
    results = [minimize(rosen, abs(start), jac=rosen_der, constraints=circle) for start in STARTS]
    assert count_solved(results) >= 18
    assert max(one.constr_violation for one in results if one.success) < 1e-5


def test_a_conflict_is_not_taken_for_noise():
    conflict = [
        {"type": "ineq", "fun": lambda x: float(np.float32(1 - x @ x))},
        {"type": "ineq", "fun": lambda x: float(np.float32(x[0] - 1.001))},
    ]
    assert not any(minimize(rosen, start, constraints=conflict).success for start in STARTS[:5])


@pytest.mark.parametrize("blur", [lambda y: y.astype(np.float32), lambda y: y.round(4)])
@pytest.mark.parametrize("seed", range(8))
def test_the_errors_of_a_constrained_fit_are_those_of_the_smooth_model(seed, blur):
    def smooth(t, a, b, c):
        return c * a / (a - b) * (np.exp(-b * t) - np.exp(-a * t))

    random, truth = np.random.default_rng(seed), np.array([1.5, 0.3, 5])
    y, start = smooth(T, *truth) + random.normal(0, 0.1, 25), truth * random.uniform(0.8, 1.2, 3)
    exact, coarse = (
        curve_fit(model, T, y, start, constraints=["a + b <= 1.6"])
        for model in (smooth, lambda t, a, b, c: blur(smooth(t, a, b, c)))
    )
    assert coarse.stderr == pytest.approx(exact.stderr, rel=0.05)
