"""A best fit at infinity is no success, whichever solver takes the model, and after any restart."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.special import gammaln, logsumexp

import osculate
from osculate import FitError, Reason

T = np.linspace(0.1, 5, 30)
GROUPS = np.repeat(range(3), len(T))


def rise(t, a, k):
    return a * (1 - np.exp(-k * t))


def michaelis_menten(t, a, k):
    return a * t / (k + t)


def bending_upward(seed, curves=1):
    """Both models bend downward, so their best is the straight line that they tend to."""
    t = np.tile(T, curves)
    return t, 2 * t + 0.05 * t**2 + np.random.default_rng(seed).normal(0, 0.1, len(t))


@pytest.mark.parametrize("model", [rise, michaelis_menten])
@pytest.mark.parametrize("seed", range(4))
class TestSaturation:
    def test_global_fit(self, model, seed):
        t, y = bending_upward(seed, 3)
        with pytest.raises(FitError):
            osculate.curve_fit(model, t, y, [1, 1], by=GROUPS, shared=["k"], bounds=(0, np.inf))

    def test_sparse_fit(self, model, seed):
        t, y = bending_upward(seed, 3)
        pattern = csr_array(np.c_[np.eye(3)[GROUPS], np.ones(len(t))])
        result = osculate.least_squares(
            lambda p: model(t, p[GROUPS], p[3]) - y,
            np.ones(4),
            jac_sparsity=pattern,
            bounds=(0, np.inf),
        )
        assert not result.success

    def test_constrained_fit(self, model, seed):
        with pytest.raises(FitError):
            osculate.curve_fit(model, *bending_upward(seed), [1, 1], constraints=["k >= 0"])


@pytest.mark.parametrize("seed", range(4))
def test_counts_that_vary_too_little_have_no_dispersion(seed):
    """The negative binomial tends to the Poisson distribution as r grows."""
    counts = np.random.default_rng(seed).binomial(10, 0.5, 200)

    def cost(p):
        mean, r = np.exp(p)
        choices = gammaln(counts + r) - gammaln(r)
        return -np.sum(choices + r * np.log(r / (r + mean)) + counts * np.log(mean / (r + mean)))

    assert not osculate.minimize(cost, [0.0, 0.0]).success


def softmax_cost(features, labels, normalizer):
    def cost(weights):
        scores = features @ weights.reshape(-1, 3)
        return np.sum(normalizer(scores) - scores[np.arange(len(labels)), labels])

    return cost


NORMALIZERS = {
    "stable": lambda scores: logsumexp(scores, axis=1),
    "naive": lambda scores: np.log(np.exp(scores).sum(axis=1)),
}


@pytest.mark.parametrize("normalizer", NORMALIZERS)
@pytest.mark.parametrize("seed", range(8, 16))
def test_a_redundancy_hides_no_tail(seed, normalizer):
    """Adding one vector to every class's weights changes nothing, even where classes overlap."""
    random = np.random.default_rng(seed)
    features = np.c_[np.ones(60), random.normal(size=(60, 2))]
    separable = (features @ random.normal(size=(3, 3))).argmax(axis=1)
    with np.errstate(all="ignore"):
        apart, mixed = (
            osculate.minimize(softmax_cost(features, labels, NORMALIZERS[normalizer]), np.zeros(9))
            for labels in (separable, random.integers(3, size=60))
        )
    assert not apart.success
    assert mixed.reason == Reason.CONVERGED


@pytest.mark.parametrize(
    ("bowl", "floor"), [(lambda d: d**4, 0), (lambda d: d**4, 1), (lambda d: min(d, 0) ** 2, 0)]
)
def test_a_distant_minimum_near_the_end_of_the_domain_is_no_tail(bowl, floor):
    cost = lambda x: floor + bowl(x[0] - 500) + (x[1] - 1) ** 2 if x[0] < 600 else np.nan
    result = osculate.minimize(cost, [1.0, 0.0])
    assert result.success
    assert result.fun == pytest.approx(floor, abs=1e-6)
