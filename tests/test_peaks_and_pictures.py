"""Line shapes, their starts, and the pictures that suit each kind of data."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import special, stats

from osculate import curve_fit, fit_likelihood
from osculate.formula.model import Formula

X = np.linspace(400, 460, 400)
SPECTRUM = "a1*voigt(x, c1, s1, g1) + a2*voigt(x, c2, s2, g2) + a3*voigt(x, c3, s3, g3) + b + m*x"
TRUTH = np.array([50, 415, 1, 0.6, 80, 424, 1.3, 0.9, 30, 440, 0.8, 1.2, 1, 0.003])
NOISE = np.random.default_rng(0).normal(0, 0.2, 400)


def spectrum(x, a1, c1, s1, g1, a2, c2, s2, g2, a3, c3, s3, g3, b, m):
    peaks = (a1, c1, s1, g1), (a2, c2, s2, g2), (a3, c3, s3, g3)
    return sum(a * special.voigt_profile(x - c, s, g) for a, c, s, g in peaks) + b + m * x


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_the_shapes_are_the_densities():
    bell, wings = stats.norm(430, 2 / np.sqrt(2 * np.log(2))).pdf(X), stats.cauchy(430, 2).pdf(X)
    for text, expected in {
        "gaussian(x, 430, w)": stats.norm(430, 2).pdf(X),
        "lorentzian(x, 430, w)": wings,
        "voigt(x, 430, 0, w)": wings,
        "voigt(x, 430, w, 0)": stats.norm(430, 2).pdf(X),
        "pseudo_voigt(x, 430, w, 0.25)": 0.75 * bell + 0.25 * wings,
    }.items():
        assert Formula(text, ["x"])(X, 2.0) == pytest.approx(expected)


def test_a_width_and_a_share_keep_to_their_ranges():
    y = 40 * np.exp(-(((X - 430) / 3) ** 4))  # Its wings are lighter than a Gaussian's.
    assert curve_fit("a*voigt(x, c, s, g)", X, y, [100, 430, 1, 1]).params["g"] == 0
    assert curve_fit("a*pseudo_voigt(x, c, w, share)", X, y).on_bound == ["share"]


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
@pytest.mark.parametrize(
    ("model", "places"), [(SPECTRUM, True), (spectrum, True), (SPECTRUM, False)]
)
def test_three_peaks_need_no_search(model, places, unit, monkeypatch):
    monkeypatch.setattr("osculate.starts.unaided.Search", None)
    y = spectrum(X, *TRUTH) + NOISE
    start = {"c1": 415.4 * unit, "c2": 423.5 * unit, "c3": 440.3 * unit} if places else None
    best = curve_fit(spectrum, X, y, TRUTH).chi_squared
    assert curve_fit(model, X * unit, y, start).chi_squared == pytest.approx(best)


@pytest.mark.parametrize("model", [SPECTRUM, spectrum])
def test_each_peak_is_drawn_on_the_baseline(model):
    fit = curve_fit(model, X, spectrum(X, *TRUTH) + NOISE, TRUTH)
    lines = {line.get_label(): line.get_data() for line in fit.plot()[0].lines}
    (x, second), (a, c, s, g) = lines["a2"], fit.x[4:8]
    assert lines["baseline"][1] == pytest.approx(fit.x[12] + fit.x[13] * x)
    assert second - lines["baseline"][1] == pytest.approx(a * special.voigt_profile(x - c, s, g))
    assert len(fit.plot(terms=False)[0].lines) == 2


def test_logarithmic_axes():
    x = np.geomspace(1e-3, 10, 20)
    fit = curve_fit("a*x/(half + x)", x, 2 * x / (0.1 + x) + 0.2 * NOISE[:20] - 0.03)
    top, bottom = fit.plot(logy=True)
    assert (top.get_xscale(), bottom.get_xscale(), top.get_yscale()) == ("log",) * 3
    assert np.diff(np.log(top.lines[1].get_xdata())).max() < 0.02
    assert "not positive" in top.lines[0].get_label()
    assert fit.plot(logx=False)[0].get_xscale() == "linear"
    with pytest.raises(ValueError, match="needs positive"):
        curve_fit("a*x", -x, x).plot(logx=True)


def test_complex_data_get_a_nyquist_plot():
    w = np.geomspace(0.01, 100, 30)
    z = 2 / (1 + 1j * w) + 0.1 * NOISE[:30]
    fit = curve_fit(lambda w, r, tau: r / (1 + 1j * w * tau), w, z, [1, 2])
    plane, residuals = fit.plot()
    assert plane.lines[0].get_xydata() @ [1, -1j] == pytest.approx(z)
    assert abs(plane.lines[1].get_xydata() @ [1, 1j] - fit.x[0] / 2) == pytest.approx(fit.x[0] / 2)
    assert residuals.lines[1].get_ydata() == pytest.approx(-fit.fun[30:])


def test_an_image_gets_three_panels():
    u, v = np.meshgrid(np.linspace(-2, 2, 25), np.linspace(-1, 1, 16))
    table = {"v": v, "u": u, "y": 5 * np.exp(-(u**2) - v**2) + NOISE.reshape(16, 25)}
    fit = curve_fit("y ~ a*exp(-(v^2 + u^2)/s)", table)
    data, model, residual = (np.asarray(ax.collections[0].get_array()) for ax in fit.plot())
    assert data == pytest.approx(table["y"])
    assert data - model == pytest.approx(residual)
    assert residual.ravel() == pytest.approx(-fit.fun)
    assert fit.plot()[0].get_xlabel() == "u"


@pytest.mark.parametrize("given", [{}, {"sigma": 0.2, "sigma_x": 0.1}])
def test_each_group_gets_a_panel(given):
    group = np.array(["$a", "b", "c", "b"])[np.arange(400) % 4]
    y = (group == "b") + 0.1 * X + NOISE
    fit = curve_fit("a + b*x", X, y, by=group, shared="b", **given)
    panels = fit.plot()
    panels[0, 0].figure.canvas.draw()
    assert [top.get_title() for top, _ in panels] == [r"\$a", "b", "c"]
    x, curve = next(one for one in panels[1, 0].lines if one.get_label() == "fit").get_data()
    assert curve == pytest.approx(fit.params["a[b]"] + fit.params["b"] * x)
    assert len(fit.plot(by="b")[1].lines[0].get_xdata()) == 200


def test_profiles_and_a_long_bent_contour():
    lives = np.random.default_rng(0).gamma(3, 2, 15)
    nll = lambda shape, scale: -stats.gamma.logpdf(lives, shape, scale=scale).sum()
    quick = lambda shape, scale: (
        special.gammaln(shape) + shape * np.log(scale) - (shape - 1) * np.log(lives) + lives / scale
    )
    fit = fit_likelihood(quick, [1, 1], (0, None))
    assert [ax.get_xlabel() for ax in fit.plot()] == ["shape", "scale"]
    points = fit.contour("shape", "scale", 0.999, points=30).plot().lines[0].get_xydata()
    rises = [2 * (nll(*point) - fit.cost) for point in points]
    assert rises == pytest.approx([stats.chi2.ppf(0.999, 2)] * 31, rel=1e-4)
    assert (points[14:0:-1, 1] < points[16:30, 1]).all()
