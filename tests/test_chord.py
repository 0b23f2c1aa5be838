"""Large dense fits keep their factor while the Jacobian hardly changes, to the same answer."""

import math

import numpy as np
import pytest
import scipy.optimize

from osculate import least_squares
from osculate.solvers.squares.chord import ChordDescent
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


@pytest.mark.parametrize("end", [{}, {"ftol": 1e-7}, {"xtol": 1e-5}, {"max_nfev": 7}])
def test_only_a_new_factor_ends_a_run(end, kept, monkeypatch):
    seen, iterate = [], ChordDescent.iterate

    def watched(descent):
        verdict = iterate(descent)
        seen.append(descent.source.is_stale)
        return verdict

    monkeypatch.setattr(ChordDescent, "iterate", watched)
    fun, jac = functions(*saturating(0))
    least_squares(fun, np.zeros(SIZE), jac, **end)
    assert kept
    assert seen[-2:] == [False, False]


def test_a_rejected_step_renews_the_factor(kept, monkeypatch):
    seen, adjust = [], ChordDescent.adjust
    monkeypatch.setattr(
        ChordDescent,
        "adjust",
        lambda self, gain, *rest: (
            seen.append((gain, self.source.is_stale)) or adjust(self, gain, *rest)
        ),
    )
    fun, jac = functions(*saturating(0))
    failures = [math.nan]  # The first call after a factor was kept fails.
    flawed = lambda x: fun(x) + (failures.pop() if kept and failures else 0)
    assert least_squares(flawed, np.zeros(SIZE), jac).success
    assert [is_stale for gain, is_stale in seen if gain < 0][:1] == [False]


def test_a_jacobian_that_changes_is_factored_anew_though_the_cost_hardly_falls(kept):
    fun, jac = functions(*saturating(0))
    raised = lambda x: np.append(fun(x), 1e3)
    least_squares(raised, np.zeros(SIZE), lambda x: np.vstack([jac(x), 0 * x]), max_nfev=2)
    assert not kept


def test_a_factor_that_cannot_be_renewed_ends_the_run(kept):
    fun, jac = functions(*saturating(0))
    result = least_squares(
        lambda x: np.append(fun(x), 0),
        np.zeros(SIZE),
        lambda x: np.vstack([jac(x), np.full(SIZE, 1e200 if kept else 0)]),
    )
    assert kept
    assert not result.success


def stop_at_sixth(exception):
    def callback(intermediate_result):
        if intermediate_result.nit == 6:
            raise exception

    return {"callback": callback}


@pytest.mark.parametrize(
    "end",
    [{}, {"ftol": 1e-7}, {"max_nfev": 7}, *map(stop_at_sixth, (StopIteration, KeyboardInterrupt))],
)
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
