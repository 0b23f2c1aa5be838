"""Standard errors of a negative log-likelihood."""

import pickle

import numpy as np
import pytest

from osculate import minimize

DRAWS = np.random.default_rng(0).normal(5, 2, 400)


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("method", ["bfgs", "lbfgs", "newton"])
def test_a_normal_sample(unit, method):
    data = unit * DRAWS
    fun = lambda p: len(data) * np.log(p[1]) + 0.5 * np.sum(((data - p[0]) / p[1]) ** 2)
    result = minimize(fun, [unit, unit], method=method, stderr=True)
    assert result.stderr == pytest.approx(data.std() / np.sqrt([400, 800]), rel=1e-4)
    assert pickle.loads(pickle.dumps(result)).stderr.tolist() == result.stderr.tolist()


@pytest.mark.parametrize("given", [(), ("jac",), ("jac", "hess")])
def test_strong_correlations(given):
    matrix = np.array([[1, 0.99999], [0.99999, 1]])
    known = {"jac": lambda x: matrix @ (x - 3), "hess": lambda x: matrix}
    fun = lambda x: 7 + 0.5 * (x - 3) @ matrix @ (x - 3)
    result = minimize(fun, [0, 1], stderr=True, **{name: known[name] for name in given})
    assert result.covariance == pytest.approx(np.linalg.inv(matrix), rel=1e-4)


def test_bound_pinned_and_undetermined_variables():
    fun = lambda x: (x[0] + 1) ** 2 + x[1] ** 2 + (x[2] + x[3] - 1) ** 2 + 2 * (x[4] - 1) ** 2
    result = minimize(fun, np.full(5, 2.0), bounds=[(0, 9), (2, 2)] + 3 * [(-99, 99)], stderr=True)
    assert result.stderr == pytest.approx([np.nan, 0, np.inf, np.inf, 0.5], nan_ok=True)


def test_a_failure_has_no_errors():
    assert np.isnan(minimize(lambda x: np.cosh(x[0]), [9.0], maxiter=1, stderr=True).stderr).all()
