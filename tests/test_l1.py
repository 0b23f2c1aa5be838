"""`l1=` gives the lasso's answer, with exact zeros."""

import numpy as np
import pytest
from scipy.optimize import LinearConstraint

from osculate import minimize

RNG = np.random.default_rng(0)
MATRIX = RNG.normal(size=(30, 12))
DATA = MATRIX[:, :3] @ [2, -3, 1] + 0.1 * RNG.normal(size=30)
squares = lambda x: 0.5 * np.sum((MATRIX @ x - DATA) ** 2)
slope = lambda x: MATRIX.T @ (MATRIX @ x - DATA)


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"jac": "2-point"},
        {"jac": slope, "method": "lbfgs"},
        {"fun": lambda x: (squares(x), slope(x)), "jac": True},
        {"jac": slope, "hess": lambda x: MATRIX.T @ MATRIX},
        {"jac": slope, "hessp": lambda x, v: MATRIX.T @ (MATRIX @ v)},
    ],
)
def test_lasso_meets_its_conditions(given):
    weights, seen = np.append(np.full(11, 2.0), 0), []
    result = minimize(x0=np.ones(12), l1=weights, callback=seen.append, **{"fun": squares} | given)
    x, used = result.x, result.x != 0
    assert result.success
    assert np.flatnonzero(used).tolist() == [0, 1, 2, 11]
    assert slope(x)[used] == pytest.approx(-(weights * np.sign(x))[used], abs=1e-3)
    assert np.all(abs(slope(x))[~used] < 2)
    assert result.fun == pytest.approx(squares(x) + weights @ abs(x))
    assert abs(result.jac).max() < 1e-3
    assert seen[-1].shape == (12,)


def test_with_bounds_and_a_shape():
    centre = np.array([[3.0, -3], [0.5, 0.5]])
    bounds = [[(None, 1), (-9, 9)], [(0.2, 9), (-9, 9)]]
    result = minimize(
        lambda x: 0.5 * np.sum((x - centre) ** 2), np.zeros((2, 2)), bounds=bounds, l1=1
    )
    assert result.x == pytest.approx(np.array([[1, -2], [0.2, 0]]), rel=1e-6, abs=0)


@pytest.mark.parametrize("linear", [True, False])
def test_basis_pursuit_recovers_a_sparse_vector(linear):
    truth, rows = np.zeros(12), MATRIX[:8]
    truth[[2, 7]] = 1.5, -2
    exact = {"type": "eq", "fun": lambda x: rows @ (x - truth), "jac": lambda x: rows}
    exact = LinearConstraint(rows, rows @ truth, rows @ truth) if linear else exact
    result = minimize(lambda x: 0.0, np.ones(12), constraints=exact, l1=1)
    assert result.success
    assert result.x == pytest.approx(truth, rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"l1": -1}, "at least 0"),
        ({"l1": [1, 2]}, "2 entries"),
        ({"l1": 1, "stderr": True}, "stderr"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises(ValueError, match=message):
        minimize(squares, np.ones(12), **given)
