"""What a fit says of itself: statistics, intervals, bands, and words."""

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import OptimizeWarning, brentq

from osculate import FitError, curve_fit
from osculate.reports.text import rounded

X = np.linspace(0, 5, 25)
NOISE = np.random.default_rng(0).normal(size=25)
LINE, DECAY = 2 * X + 1 + 0.3 * NOISE, 3 * np.exp(-X / 2) + 0.5 + 0.15 * NOISE


def decay(x, a, tau, c):
    return a * np.exp(-x / tau) + c


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (1.23456, 0.0234, "1.235 ± 0.023"),
        (9.9996, 0.00996, "10.000 ± 0.010"),
        (1234.5, 234.0, "1230 ± 230"),
        (-0.0004, 0.2, "-0.00040 ± 0.20"),
        (0.31, 13.0, "0.31 ± 13"),
        (2.5, 4.2e7, "2.5 ± 4.2e+07"),
        (0.0, 13.0, "0 ± 13"),
        (6.0221e23, 3.4e20, "(6.0221 ± 0.0034)e+23"),
        (2.5, np.inf, "2.5"),
    ],
)
def test_rounding(value, error, text):
    assert rounded(value, error) == text


def test_a_line_matches_its_closed_forms():
    fit, line = curve_fit("a*x + b", X, LINE), stats.linregress(X, LINE)
    reach, new = stats.t.ppf(0.975, 23), np.array([-1.0, 2.0, 9.0])
    assert fit.r_squared == pytest.approx(line.rvalue**2)
    assert fit.interval("a") == pytest.approx(line.slope + reach * line.stderr * np.array([-1, 1]))
    leverage = 1 / 25 + (new - X.mean()) ** 2 / (25 * X.var())
    centre, found = line.slope * new + line.intercept, fit.predict(new)
    for band, extra in ((found.confidence, 0), (found.prediction, 1)):
        half = reach * np.sqrt(fit.reduced_chi_squared * (extra + leverage))
        assert np.array(band) == pytest.approx(np.array([centre - half, centre + half]))


def test_statistics_and_intervals_match_lmfit():
    lmfit = pytest.importorskip("lmfit")
    fit, peer = curve_fit(decay, X, DECAY), lmfit.Model(decay).fit(DECAY, x=X, a=3, tau=2, c=0)
    ours = fit.reduced_chi_squared, fit.r_squared, fit.aic, fit.bic
    assert ours == pytest.approx((peer.redchi, peer.rsquared, peer.aic, peer.bic))
    assert fit.correlation[1, 2] == pytest.approx(peer.params["tau"].correl["c"], rel=1e-4)
    for name, (low, _, high) in peer.conf_interval(sigmas=[0.95]).items():
        assert fit.interval(name) == pytest.approx((low[1], high[1]), rel=2e-3)


def test_intervals_with_known_errors_match_minos():
    iminuit = pytest.importorskip("iminuit")
    peer = iminuit.Minuit(
        pytest.importorskip("iminuit.cost").LeastSquares(X, DECAY, 0.15, decay), 3, 2, 0.5
    )
    peer.migrad().minos()
    fit = curve_fit(decay, X, DECAY, sigma=0.15, absolute_sigma=True)
    for name, error in peer.merrors.items():
        sides = np.subtract(fit.interval(name, 0.682689), fit.params[name])
        assert sides == pytest.approx([error.lower, error.upper], rel=1e-2)


def test_a_poisson_interval_is_the_likelihood_ratio_one():
    fit = curve_fit("rate", np.arange(4), [0, 2, 1, 0], loss="poisson")
    excess = lambda rate: 2 * (4 * rate - 3 - 3 * np.log(rate / 0.75)) - stats.chi2.ppf(0.95, 1)
    expected = brentq(excess, 1e-3, 0.75), brentq(excess, 0.75, 9)
    assert fit.interval("rate") == pytest.approx(expected)


def test_intervals_end_at_bounds_or_stay_open():
    fit = curve_fit(decay, X, DECAY, bounds={"tau": (None, 1.5)})
    assert fit.interval("tau")[1] == 1.5
    assert "tau is on a bound" in str(fit)
    barely_curved = curve_fit("a*x/(k + x)", X, X / (30 + X) - 0.01 * NOISE, bounds=(0, np.inf))
    assert barely_curved.interval("k", 0.9999)[1] == np.inf


def test_varying_sigma_needs_that_of_new_points():
    fit = curve_fit("a*x + b", X, LINE, sigma=0.1 + X, absolute_sigma=True)
    with pytest.raises(ValueError, match="sigma"):
        _ = fit.predict(2.0).prediction
    found = fit.predict(2.0, sigma=0.5)
    assert found.prediction[1] - found.value == pytest.approx(
        1.959964 * np.hypot(found.stderr, 0.5)
    )


def test_the_report_says_what_matters():
    text = str(curve_fit(decay, X, DECAY))
    assert all(part in text for part in ("±", "tau, c", "reduced chi-squared", "R²", "AIC", "BIC"))
    assert "fixed" in str(curve_fit(decay, X, DECAY, fixed={"c": 0.5}))
    with pytest.warns(OptimizeWarning):
        assert "do not determine a, b" in str(curve_fit("a*b*x + c", X, LINE))
    with pytest.raises(FitError) as failure:
        curve_fit(decay, X, DECAY, [1, 1, 1], max_nfev=2)
    assert "not a solution" in str(failure.value.fit)
    assert "±" not in str(failure.value.fit)


def test_html_escapes_the_users_text():
    html = curve_fit("y ~ a*`<b>x` + c", {"<b>x": X, "y": LINE})._repr_html_()
    assert "&lt;b&gt;x" in html
    assert "<b>x" not in html


def test_changed_data_are_noticed():
    y = DECAY.copy()
    fit = curve_fit(decay, X, y)
    y[3] += 1
    assert np.isnan(fit.r_squared)
    with pytest.raises(ValueError, match="have changed"):
        fit.interval("tau")
