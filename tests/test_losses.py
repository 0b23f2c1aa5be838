"""The table of losses, and the kernel that goes by it."""

import numpy as np
import pytest

from osculate import curve_fit, fit_many
from osculate.problems.losses import KINDS, REWEIGHTED, weigh

RESIDUALS = np.array([-3.0, 0.2, 0.9, 5.0])


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.is_robust])
def test_a_robust_loss_computes_its_own_rho_and_slope(kind):
    loss, h = kind(0.7), 1e-6
    expected = 0.5 * 0.7**2 * sum(kind.rho((r / 0.7) ** 2)[0] for r in RESIDUALS)
    assert loss.cost(RESIDUALS) == pytest.approx(expected)
    slopes = [
        (loss.cost(RESIDUALS + s) - loss.cost(RESIDUALS - s)) / (2 * h) for s in h * np.eye(4)
    ]
    np.testing.assert_allclose(loss.influence(RESIDUALS), slopes, atol=1e-8)


@pytest.mark.parametrize("number", [-1, len(KINDS)])
def test_an_unknown_number_is_no_loss(number):
    assert np.isnan(weigh(number, 1.0, REWEIGHTED, np.empty(0), RESIDUALS.copy(), np.ones(4)))


def test_many_fits_of_counts_may_have_gaps():
    t, decay = np.linspace(0, 3, 30), lambda t, a, rate: a * np.exp(-rate * t)
    counts = np.random.default_rng(0).poisson(decay(t, 50, 1), (3, 30)).astype(float)
    counts[:, 4] = np.nan
    options = {"loss": "poisson", "nan_policy": "omit"}
    alone = [curve_fit(decay, t, one, [30, 2], **options).x for one in counts]
    np.testing.assert_allclose(fit_many(decay, t, counts, [30, 2], **options).x, alone, rtol=1e-7)
