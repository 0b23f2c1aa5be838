"""Large dense fits keep their factor while the Jacobian hardly changes, to the same answer."""

import numpy as np
import pytest
import scipy.optimize

from osculate import least_squares
from osculate.solvers.squares.dense import DenseQR

ROWS, SIZE = 600, 60


def saturating(seed, noise=0.05):
    random = np.random.default_rng(seed)
    design = random.normal(size=(ROWS, SIZE)) / np.sqrt(SIZE) * 10 ** random.uniform(-3, 3, SIZE)
    truth = random.normal(size=SIZE) / np.linalg.norm(design, axis=0) * np.sqrt(ROWS / SIZE)
    return design, np.tanh(design @ truth) + noise * random.normal(size=ROWS)


def functions(design, seen):
    return (
        lambda x: np.tanh(design @ x) - seen,
        lambda x: design / np.cosh(design @ x)[:, None] ** 2,
    )


@pytest.fixture
def kept(monkeypatch):
    """The gradients that were taken with an old factor."""
    gradients, take = [], DenseQR.take_gradient
    monkeypatch.setattr(
        DenseQR, "take_gradient", lambda self, g, cost: gradients.append(g) or take(self, g, cost)
    )
    return gradients


@pytest.mark.parametrize("method", ["trust-region", "levenberg-marquardt", "dogleg"])
@pytest.mark.parametrize("is_bounded", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_answer_is_the_minimum(seed, is_bounded, method, kept):
    fun, jac = functions(*saturating(seed))
    norms = np.linalg.norm(jac(np.zeros(SIZE)), axis=0)
    bounds = (-3 / norms, 3 / norms) if is_bounded else (-np.inf, np.inf)
    result = least_squares(fun, np.zeros(SIZE), jac, bounds, method)
    assert result.success
    assert kept
    assert result.active_mask.any() == is_bounded
    assert abs(fun(result.x) @ jac(result.x) / norms)[result.active_mask == 0].max() < 1e-7


def test_an_exact_fit_keeps_its_quadratic_convergence(kept):
    fun, jac = functions(*saturating(0, noise=0))
    assert least_squares(fun, np.zeros(SIZE), jac).cost < 1e-25
    assert not kept


def stop_at_sixth(intermediate_result):
    if intermediate_result.nit == 6:
        raise StopIteration


@pytest.mark.parametrize("end", [{}, {"ftol": 1e-7}, {"max_nfev": 7}, {"callback": stop_at_sixth}])
def test_the_jacobian_of_tensors_is_that_at_the_end(end, kept):
    torch = pytest.importorskip("torch")
    design, seen = saturating(0)
    fun, jac = functions(design, seen)
    result = least_squares(
        lambda x: (torch.from_numpy(design) @ x).tanh() - torch.from_numpy(seen),
        torch.zeros(SIZE, dtype=torch.float64),
        **end,
    )
    assert kept
    np.testing.assert_allclose(result.jac, jac(result.x.numpy()), rtol=1e-6)
    if not end:
        best = scipy.optimize.least_squares(fun, np.zeros(SIZE), jac, method="lm", ftol=1e-14)
        assert result.cost == pytest.approx(best.cost, rel=1e-12)
