"""Starts that mislead: on a saddle, at a value of zero, and very far above the minimum."""

import numpy as np
import pytest

from osculate import Reason, minimize

each = pytest.mark.parametrize("jac", [None, "2-point"])


def chain(size):
    return 1.9 * np.eye(size) - np.eye(size, k=1) - np.eye(size, k=-1)


@each
@pytest.mark.parametrize("size", [10, 20, 50])
def test_a_beam_at_rest_buckles(size, jac):
    matrix = chain(size)
    energy = lambda x: x @ matrix @ x + np.sum(x**4)
    pushed = minimize(energy, np.full(size, 0.01), method="newton")
    assert pushed.fun < -1e-4
    assert minimize(energy, np.zeros(size), jac=jac).fun == pytest.approx(pushed.fun)


def test_an_indefinite_quadratic_is_unbounded_from_its_centre():
    assert minimize(lambda x: x @ chain(20) @ x, np.zeros(20)).reason == Reason.UNBOUNDED


@each
def test_a_term_that_cancels_at_the_start_is_seen(jac):
    energy = lambda x: 200 * (x @ x - x[0] * x[1]) + 300 * np.sum(np.cos(x) - 1)
    result = minimize(energy, [0.0, 0.0], jac=jac)
    assert result.success
    assert abs(result.x) == pytest.approx(1.4957816)  # The root of 2x = 3 sin x.


@pytest.mark.parametrize(("unit", "jac"), [(1e6, None), (1e10, None), (1e6, "2-point")])
def test_a_saddle_in_large_units_is_left(unit, jac):
    result = minimize(lambda p: ((p[0] / unit) ** 2 - 1) ** 2 + (p[1] - 1) ** 2, [0.0, 0], jac=jac)
    assert result.success
    assert abs(result.x) == pytest.approx([unit, 1], rel=1e-5)


@each
@pytest.mark.parametrize(("origin", "span"), [(1.7e9, 100), (1.7e9, 3600), (1e8, 10), (1e8, 100)])
def test_a_line_in_unix_time_is_no_zero_for_being_far_below_the_start(origin, span, jac):
    t, y = origin + np.linspace(0, span, 40), np.linspace(0, 10, 40)
    result = minimize(lambda p: np.sum((p[0] + p[1] * t - y) ** 2), [1.0, 1.0], jac=jac)
    assert result.x[1] == pytest.approx(10 / span, rel=1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_a_drift_that_is_spread_over_many_variables_is_a_plateau(seed):
    random, size = np.random.default_rng(seed), 600
    design = random.normal(size=(6 * size, size)) / np.sqrt(size)
    signs = np.sign(design @ random.normal(size=size) + random.logistic(size=6 * size))
    design[:, 0], signs[:8] = np.arange(6 * size) < 8, 1  # One group is separated.
    design = design @ np.linalg.qr(random.normal(size=(size, size)))[0]
    cost = lambda w: np.logaddexp(0, -signs * (design @ w)).sum()
    assert minimize(cost, np.zeros(size), method="lbfgs").reason == Reason.PLATEAU


@pytest.mark.parametrize("offset", [1e8, 1e9, 1e10])
def test_an_offset_does_not_lengthen_the_differences(offset):
    valley = lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    result = minimize(lambda x: valley(x) + offset, [-1.2, 1.0], jac="2-point", maxfev=3000)
    assert result.success
    assert valley(result.x) < 1e-14 * offset
