"""Plots take and return axes, and draw the right numbers."""

import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import rosen

from osculate import curve_fit, least_squares, minimize, plot_convergence, plot_paths

X = np.linspace(0, 5, 30)
Y = 3 * np.exp(-X / 2) + 0.1 * np.random.default_rng(0).normal(size=30)


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_a_fit_shows_data_curve_bands_and_residuals():
    fit = curve_fit("a*exp(-x/tau)", X, Y)
    top, bottom = fit.plot()
    assert labels(top) == ["data", "fit", "95% confidence", "95% prediction"]
    grid, curve = top.lines[1].get_data()
    assert curve == pytest.approx(fit.x[0] * np.exp(-grid / fit.x[1]))
    assert bottom.lines[0].get_ydata() == pytest.approx(-fit.fun)
    own = plt.figure().gca()
    assert fit.plot(own) is own


def test_a_model_that_holds_its_own_arrays():
    top, _ = curve_fit(lambda x, a, tau: a * np.exp(-X / tau), X, Y).plot()
    assert top.lines[1].get_xdata() == pytest.approx(X)


@pytest.mark.parametrize(
    "shape",
    [
        lambda x, tau: np.exp(-x / tau) / np.exp(-x / tau).sum(),
        lambda x, tau: np.cumsum(np.exp(-x / tau)),
        lambda x, tau: np.convolve(np.exp(-x / tau), np.ones(5))[: len(x)],
        lambda x, tau: np.exp(-(x - np.median(x)) / tau) / len(x),
    ],
)
def test_the_curve_passes_through_the_fitted_values(shape):
    fit = curve_fit(lambda x, a, tau: a * shape(x, tau), X, 3 * shape(X, 2), [1, 1])
    assert np.interp(X, *fit.plot()[0].lines[1].get_data()) == pytest.approx(3 * shape(X, 2))


def test_dates_are_the_axis():
    days = pd.Series(pd.date_range("2020", periods=30))
    top, _ = curve_fit(lambda t, a, b: a + b * t.dt.day, days, Y, [1, 1]).plot()
    np.testing.assert_array_equal(top.lines[1].get_xdata(), days)


@pytest.mark.parametrize("absolute", [False, True])
def test_error_bars_have_the_size_that_the_fit_assumes(absolute):
    sigma = 1e3 * (1 + X)
    fit = curve_fit("a*exp(-x/tau)", X, Y, sigma=sigma, absolute_sigma=absolute)
    top, bottom = fit.plot()
    scale = 1 if absolute else np.sqrt(fit.reduced_chi_squared)
    bars = np.ptp(np.array(top.collections[0].get_segments())[..., 1], axis=1)
    assert bars == pytest.approx(2 * scale * sigma)
    assert bottom.lines[0].get_ydata() == pytest.approx(-fit.fun / scale)


def test_several_predictors_and_names_that_look_like_mathematics():
    table = {"x": X, "z": X**2, r"$\cost$": Y}
    top, bottom = curve_fit(r"`$\cost$` ~ a + b*x + c*z", table).plot()
    top.figure.canvas.draw()
    assert bottom.get_xlabel() == r"fitted \$\cost\$"


def test_runs_are_drawn_from_their_history():
    runs = [minimize(rosen, [-1.2, 1], method=name, history=True) for name in ("bfgs", "newton")]
    ax = plot_convergence(runs, minimum=0.0, against="evaluations")
    assert labels(ax) == ["bfgs", "newton"]
    assert ax.lines[0].get_ydata()[0] == pytest.approx(24.2)
    own = plt.figure().gca()
    assert plot_paths(rosen, {"one": runs[0]}, own) is own
    assert own.lines[0].get_xydata()[[0, -1]] == pytest.approx(np.array([[-1.2, 1], [1, 1]]))
    assert len(plot_convergence(least_squares(np.expm1, [2.0], history=True)).lines) == 1


def test_runs_that_cannot_be_drawn():
    with pytest.raises(ValueError, match="history=True"):
        plot_convergence(minimize(rosen, [0, 0]))
    with pytest.raises(ValueError, match="two variables"):
        plot_paths(rosen, minimize(rosen, [0, 0, 0], history=True))


def test_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        curve_fit("a*x", X, Y).plot()


def test_importing_the_package_loads_no_reports():
    code = "import sys, osculate; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    unwanted = {"matplotlib", "duckdb", "osculate.reports.report", "osculate.formula.model"}
    assert not unwanted & set(loaded.stdout.split())
