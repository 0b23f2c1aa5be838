"""A Voigt line has no slope by its Gaussian width at zero, in whichever way it is fitted."""

import numpy as np
import pytest
from scipy.special import voigt_profile

from osculate import curve_fit, fit_many
from osculate.starts import unaided

X = np.linspace(400, 440, 200)
VOIGT, LORENTZIAN = "a*voigt(x, c, s, g)", "a*lorentzian(x, c, g)"
GROUP = np.repeat(np.arange(8), len(X))


def lines(sigma):
    noise = np.random.default_rng(1).normal(0, 0.25, (8, len(X)))
    return 50 * voigt_profile(X - 420, sigma, 1) + noise


ON_BOUND = (
    50 * voigt_profile(X - 420, 0, 1)
    + 0.2 * np.exp(-9 * (X - 420) ** 2)
    + 0.25 * (-1) ** np.arange(200)
)


def separate(ys, start):
    return [curve_fit(VOIGT, X, y, start) for y in ys]


def errors(fit):
    return np.sqrt(fit.covariance.diagonal())


@pytest.mark.parametrize("jac", [None, "2-point"])
def test_a_width_that_ends_at_zero_spoils_no_errors(jac):
    y = ON_BOUND
    fit, plain = (curve_fit(model, X, y, {"c": 420}, jac=jac) for model in (VOIGT, LORENTZIAN))
    assert fit.on_bound == ["s"]
    assert 0.01 < fit.stderr["s"] < 0.2
    assert fit.predict([420.0]).stderr == pytest.approx(plain.predict([420.0]).stderr, rel=0.02)
    width = fit.derive("1.0692*g + sqrt(0.8664*g^2 + 8*ln(2)*s^2)")
    assert width.stderr == pytest.approx(2 * plain.stderr["g"], rel=0.02)


@pytest.mark.parametrize("sigma", [0, 0.7])
@pytest.mark.parametrize("first", [0, 0.3])
def test_many_fits_are_the_separate_ones(sigma, first):
    ys, start = lines(sigma), [45, 420, first, 1.2]
    fits, alone = fit_many(VOIGT, X, ys, start), separate(ys, [45, 420, 0.3, 1.2])
    assert (fits.params["s"] == 0).any() == (sigma == 0)
    assert fits.x == pytest.approx(np.array([fit.x for fit in alone]), abs=1e-4)
    assert fits.stderr == pytest.approx(np.array([errors(fit) for fit in alone]), rel=0.06)


@pytest.mark.parametrize("sigma", [0, 0.7])
@pytest.mark.parametrize("first", [0, 0.3])
@pytest.mark.parametrize("jac", [None, "2-point"])
def test_groups_that_share_nothing_are_the_separate_fits(sigma, first, jac):
    ys, start = lines(sigma), [45, 420, first, 1.2]
    fit = curve_fit(VOIGT, np.tile(X, 8), ys.ravel(), start, by=GROUP, jac=jac)
    alone = separate(ys, [45, 420, 0.3, 1.2])
    assert fit.chi_squared == pytest.approx(sum(one.chi_squared for one in alone), rel=1e-7)
    assert errors(fit) == pytest.approx(np.array([errors(one) for one in alone]).T.ravel(), rel=0.2)


def test_a_shared_width_and_a_constraint_leave_the_errors_of_the_lorentzian():
    y = np.tile(ON_BOUND, 8)
    for given in ({"by": GROUP, "shared": ["g"]}, {"constraints": ["a >= 51"]}):
        plain = curve_fit(LORENTZIAN, np.tile(X, 8), y, [45, 420, 1.2], **given)
        given |= {"shared": ["s", "g"]} if "by" in given else {}
        fit = curve_fit(VOIGT, np.tile(X, 8), y, [45, 420, 0.3, 1.2], **given)
        assert fit.params["s"] < 1e-9
        assert 0.01 < fit.stderr.pop("s") < 0.1
        assert fit.stderr == pytest.approx(plain.stderr, rel=0.01)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("seed", range(5))
def test_three_peaks_with_no_start_need_no_general_search(seed, sign, monkeypatch):
    random, x = np.random.default_rng(seed), np.linspace(400, 460, 300)
    lows, highs = np.array([[20, -4, 0.3, 0.1], [90, 4, 2, 2]])
    peaks = random.uniform(lows, highs, (3, 4)) * [sign, 1, 1, 1]
    peaks[:, 1] += [415, 428, 442]
    y = sum(a * voigt_profile(x - c, s, g) for a, c, s, g in peaks) + 0.2 * (-1) ** np.arange(300)
    model = "".join(f"a{k}*voigt(x, c{k}, s{k}, g{k}) + " for k in range(3)) + "b + m*x"
    best = curve_fit(model, x, y, [*peaks.ravel(), 0, 0])
    monkeypatch.delattr(unaided, "Search")
    assert curve_fit(model, x, y).chi_squared == pytest.approx(best.chi_squared)
