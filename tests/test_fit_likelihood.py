"""`fit_likelihood` and the binomial loss, against closed forms and MINOS."""

import math
import pickle

import iminuit
import numpy as np
import pytest
from black_box import black_box
from scipy import optimize, special, stats

from osculate import Fit, FitError, curve_fit, fit_likelihood, fit_many

Y = np.random.default_rng(0).normal(3, 2, 30)
POSITIVE = {"width": (0, None)}


def normal(mean, width):
    return np.log(width) + 0.5 * ((Y - mean) / width) ** 2


def opaque(width, mean):
    width, mean = black_box(lambda *both: both)(width, mean)
    return sum(math.log(width) + 0.5 * ((one - mean) / width) ** 2 for one in Y.tolist())


@pytest.mark.parametrize("nll", [normal, opaque])
def test_a_normal_sample(nll):
    fit = fit_likelihood(nll, {"mean": 0, "width": 1}, {"width": (1e-9, None)}, points=30)
    assert (fit.derivatives == "tape") == (nll is normal)
    assert fit.params == pytest.approx({"mean": Y.mean(), "width": Y.std()})
    assert fit.stderr == pytest.approx(
        {"mean": Y.std() / 30**0.5, "width": Y.std() / 60**0.5}, 1e-5
    )
    reach = Y.std() * math.sqrt(math.expm1(stats.chi2.ppf(0.95, 1) / 30))
    assert fit.interval("mean") == pytest.approx((Y.mean() - reach, Y.mean() + reach))
    assert fit.interval("width^2") == pytest.approx(np.square(fit.interval("width")), rel=1e-5)
    assert fit.bic == pytest.approx(2 * opaque(Y.std(), Y.mean()) + 2 * math.log(30))
    rises = [2 * (opaque(*point) - fit.cost) for point in fit.contour("width", "mean", points=12)]
    assert rises == pytest.approx([stats.chi2.ppf(0.95, 2)] * 13, rel=1e-4)
    for again in (pickle.loads(pickle.dumps(fit)), Fit.from_json(fit.to_json())):
        assert str(again) == str(fit)
        assert again.derive("mean/width").stderr == pytest.approx(fit.derive("mean/width").stderr)
    assert pickle.loads(pickle.dumps(fit)).interval("mean") == pytest.approx(fit.interval("mean"))


def test_a_small_signal_has_the_intervals_of_minos():
    random = np.random.default_rng(1)
    masses = np.append(random.normal(5, 0.3, 25), random.uniform(0, 10, 100))

    def nll(share, mass, width):
        return -np.log(share * stats.norm.pdf(masses, mass, width) + (1 - share) / 10).sum()

    fit = fit_likelihood(nll, [0.3, 5.2, 0.5], {"share": (0, 1), "width": (0.05, None)})
    peer = iminuit.Minuit(nll, *fit.x)
    peer.errordef, peer.tol, peer.limits["width"] = 0.5, 1e-4, (0.05, None)
    peer.migrad().hesse().minos(cl=0.9)
    assert list(fit.stderr.values()) == pytest.approx(list(peer.errors), rel=1e-2)
    for name, errors in peer.merrors.items():
        sides = np.subtract(fit.interval(name, 0.9), fit.params[name])
        assert sides == pytest.approx([errors.lower, errors.upper], rel=1e-2)


def test_fixed_and_tied_parameters():
    fit = fit_likelihood(normal, {"mean": 0}, fixed={"width": 2})
    assert (fit.fixed, fit.stderr, fit.points) == (
        ["width"],
        pytest.approx({"mean": 2 / 30**0.5, "width": 0}),
        30,
    )
    fit = fit_likelihood(normal, {"mean": 1}, tied={"width": "mean/2"})
    plain = fit_likelihood(lambda width: normal(2 * width, width), [1], POSITIVE)
    assert (fit.params["width"], fit.stderr["width"]) == pytest.approx(
        tuple(plain.derive("width")), 1e-5
    )
    assert fit.interval("width") == pytest.approx(plain.interval("width"), rel=1e-5)
    assert fit.aic == pytest.approx(plain.aic)


def test_an_estimate_on_a_bound_has_an_upper_limit():
    nll = lambda signal, rest: signal + 3 - 2 * np.log(signal + 3) + 0.5 * (rest - signal) ** 2
    fit = fit_likelihood(nll, {"signal": 1, "rest": 1}, {"signal": (0, None)})
    limit = optimize.brentq(lambda s: 2 * (nll(s, s) - nll(0, 0)) - stats.chi2.ppf(0.95, 1), 0, 20)
    assert fit.on_bound == ["signal"]
    assert fit.interval("signal") == pytest.approx((0, limit))
    assert fit.interval("rest")[1] > limit
    assert math.isnan(fit.derive("signal + rest").stderr)


def test_failures_and_bad_input():
    with pytest.raises(FitError):
        fit_likelihood(lambda rate: -rate, {"rate": 1})
    with pytest.raises(ValueError, match="give width a finite start"):
        fit_likelihood(normal, {"mean": 0})
    with pytest.raises(ValueError, match="names 'sigma'"):
        fit_likelihood(normal, {"mean": 0, "width": 1, "sigma": 1})
    data = Y.copy()
    fit = fit_likelihood(lambda mean: 0.5 * np.sum((data - mean) ** 2), {"mean": 0})
    data += 1
    with pytest.raises(ValueError, match="have changed"):
        fit.interval("mean")


DOSE, TRIALS = np.linspace(-3, 3, 9), np.arange(10, 19)
DEATHS = np.array([0, 0, 2, 3, 8, 11, 15, 17, 18])


@pytest.mark.parametrize("jac", [None, "2-point"])
def test_the_binomial_loss_is_logistic_regression(jac):
    chance = lambda a, b: special.expit(a + b * DOSE)
    nll = lambda a, b: -stats.binom.logpmf(DEATHS, TRIALS, chance(a, b))
    exact = fit_likelihood(nll, [0, 1])
    given = {"loss": "binomial", "trials": TRIALS, "jac": jac}
    fit = curve_fit("expit(a + b*x)", DOSE, DEATHS, **given)
    assert fit.x == pytest.approx(exact.x, rel=1e-5)
    assert fit.covariance == pytest.approx(exact.covariance, rel=1e-4)
    assert fit.interval("-a/b") == pytest.approx(exact.interval("-a/b"), rel=1e-4)
    saturated = -stats.binom.logpmf(DEATHS, TRIALS, DEATHS / TRIALS).sum()
    assert fit.chi_squared == pytest.approx(2 * (exact.cost - saturated))
    low, high = fit.predict().prediction
    assert (low.min(), high.max()) == (0, 1)
    assert ((low <= DEATHS / TRIALS) & (high >= DEATHS / TRIALS)).all()
    assert pickle.loads(pickle.dumps(fit)).interval("b") == pytest.approx(fit.interval("b"))
    many = fit_many("expit(a + b*x)", DOSE, [DEATHS, DEATHS + 1], [0, 1], **given)
    assert many.success.tolist() == [True, False]
    assert many.stderr[0] == pytest.approx(list(fit.stderr.values()), rel=1e-5)


def test_single_outcomes_give_the_fit_of_their_counts():
    outcomes = np.concatenate([np.arange(n) < k for k, n in zip(DEATHS, TRIALS, strict=True)])
    fit = curve_fit("expit(a + b*x)", DOSE.repeat(TRIALS), outcomes, loss="binomial")
    table = {"x": DOSE, "k": DEATHS, "n": TRIALS}
    counted = curve_fit("k ~ expit(a + b*x)", table, loss="binomial", trials="n")
    assert fit.stderr == pytest.approx(counted.stderr)


def test_bad_counts_and_separated_outcomes():
    with pytest.raises(ValueError, match="from 0 to `trials`"):
        curve_fit("expit(a + b*x)", DOSE, DEATHS, loss="binomial")
    with pytest.raises(ValueError, match="needs loss='binomial'"):
        curve_fit("expit(a + b*x)", DOSE, DEATHS, trials=TRIALS)
    with pytest.raises(FitError):
        curve_fit("expit(a + b*x)", DOSE, DOSE > 0.1, [0, 1], loss="binomial")
