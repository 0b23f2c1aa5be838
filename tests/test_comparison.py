"""`compare_fits`, against the textbook's formulas."""

import numpy as np
import pytest
from scipy import stats

from osculate import compare_fits, curve_fit, fit_likelihood

X = np.linspace(1, 5, 30)
Y = 2 + 0.5 * X + np.random.default_rng(0).normal(0, 0.3, 30)
MODELS = "a + b*x + c*x^2 + d*x^3", "a + 0*x", "a + b*x"


def test_criteria_weights_and_f_tests():
    found = compare_fits(*(curve_fit(model, X, Y) for model in MODELS))
    sizes = np.array([4, 1, 2])
    squares = np.array([np.polyfit(X, Y, size - 1, full=True)[1][0] for size in sizes])
    k = sizes + 1  # The variance counts too.
    aicc = 30 * np.log(squares / 30) + 2 * k + 2 * k * (k + 1) / (30 - k - 1)
    assert np.diff(found.aicc) == pytest.approx(np.diff(aicc))
    assert found.aicc_weights == pytest.approx(np.exp(-aicc / 2) / np.exp(-aicc / 2).sum())
    assert found.bic == pytest.approx(30 * np.log(squares / 30) + sizes * np.log(30))
    f = (squares[2] - squares[0]) / 2 / (squares[0] / 26)
    assert (found.statistic, found.p_value) == pytest.approx((f, stats.f.sf(f, 2, 26)))
    assert (found.test, found.best) == ("F", "a + b*x")
    assert found.to_frame().loc["a + b*x", "p_value"] < 1e-9


def test_known_errors_and_likelihoods_get_the_likelihood_ratio():
    small, large = (curve_fit(model, X, Y, None, 0.3, True) for model in (MODELS[2], MODELS[0]))
    expected = stats.chi2.sf(small.chi_squared - large.chi_squared, 2)
    assert compare_fits({"<line>": small, "cubic": large}).p_value == pytest.approx(expected)
    assert "&lt;line&gt;" in compare_fits({"<line>": small, "cubic": large})._repr_html_()
    nll = lambda a, b, c, d: 0.5 * ((np.polyval([d, c, b, a], X) - Y) / 0.3) ** 2
    fits = [fit_likelihood(nll, [1, 1, 0, 0], fixed=fixed) for fixed in (["c", "d"], None)]
    found = compare_fits(fits)
    assert (found.test, found.p_value) == ("likelihood ratio", pytest.approx(expected, rel=1e-5))
    assert found.aicc == pytest.approx(compare_fits(small, large).aicc)


@pytest.mark.parametrize("other", ["a + b*x^2", "a*sin(9*x) + b*cos(9*x) + c"])
def test_models_that_cannot_be_nested_get_no_test(other):
    assert np.isnan(compare_fits(curve_fit("a + b*x", X, Y), curve_fit(other, X, Y)).p_value)


@pytest.mark.parametrize(
    ("x", "y", "given", "words"),
    [
        (X[1:], Y[1:], {}, "number of points"),
        (X, Y + 1e-6, {}, "ydata"),
        (X, Y, {"sigma": X}, "sigma"),
        (X, Y, {"sigma_x": 1}, "sigma_x"),
        (X, Y, {"loss": "huber"}, "loss"),
    ],
)
def test_other_data_are_refused(x, y, given, words):
    with pytest.raises(ValueError, match=f"not to the same data.*{words}"):
        compare_fits(curve_fit("a*x", X, Y), curve_fit("a + b*x", x, y, **given))


def test_data_that_were_overwritten_are_refused():
    y = Y.copy()
    first = curve_fit("a*x", X, y)
    y *= 2
    with pytest.raises(ValueError, match="have changed"):
        compare_fits(first, curve_fit("a + b*x", X, y))
