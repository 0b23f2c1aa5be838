"""Common curves fit with no start, in any units."""

import math

import numpy as np
import pytest
from black_box import black_box
from scipy.optimize import OptimizeWarning

from osculate import FitError, curve_fit
from osculate.formula.model import Formula

# Each formula, with its parameters when x spans `u` from `o` on and y is of size `v`.
CURVES = {
    "decay": ("a*exp(-x/tau) + c", lambda u, v, o: [3 * v, 0.2 * u, -v]),
    "two decays": ("a*exp(-x/p) + b*exp(-x/q)", lambda u, v, o: [v, 0.03 * u, v, 0.4 * u]),
    "saturation": ("top*x/(half + x)", lambda u, v, o: [v, 0.1 * u]),
    "hill": ("top*x^n/(k^n + x^n)", lambda u, v, o: [v, 2.5, 0.3 * u]),
    "dip": ("a*exp(-(x - m)^2/(2*s^2)) + c", lambda u, v, o: [-v, o + 0.6 * u, 0.03 * u, 9 * v]),
    "bell": ("a*exp(-k*(x - m)^2)", lambda u, v, o: [v, 200 / u**2, o + 0.6 * u]),
    "lorentz": ("a*w/((x - m)^2 + w^2)", lambda u, v, o: [v * u, 0.05 * u, o + 0.3 * u]),
    "sigmoid": ("a/(1 + exp(-k*(x - m))) + c", lambda u, v, o: [v, 25 / u, o + 0.4 * u, v]),
    "two peaks": (
        "a*exp(-((x - m)/s)^2) + b*exp(-((x - n)/w)^2)",
        lambda u, v, o: [v, o + 0.3 * u, 0.04 * u, 0.4 * v, o + 0.7 * u, 0.08 * u],
    ),
    "ringing": ("a*exp(-x/tau)*sin(w*x + p)", lambda u, v, o: [v, 0.5 * u, 70 / u, 1.0]),
}


def measured(name, across, up, points=120):
    text, values = CURVES[name]
    origin = 100 * across * ("- m" in text)
    model, truth = Formula(text, ["x"]), values(across, up, origin)
    x = origin + across * np.linspace(0.01, 1, points)
    y = model(x, *truth)
    return model, x, y + 0.01 * np.ptp(y) * np.random.default_rng(1).normal(size=points), truth


@pytest.mark.parametrize(("across", "up"), [(1, 1), (1e-7, 1e5), (1e9, 1e-9)])
@pytest.mark.parametrize("name", CURVES)
def test_the_search_finds_what_the_true_start_does(name, across, up):
    model, x, y, truth = measured(name, across, up)
    fit, guided = curve_fit(model, x, y), curve_fit(model, x, y, truth)
    assert fit.cost == pytest.approx(guided.cost, rel=1e-7, abs=0)
    # Terms may swap places, but widths are positive and phases small.
    assert np.sort(fit.x) == pytest.approx(np.sort(guided.x), rel=1e-4, abs=0)


@pytest.mark.parametrize("jac", [None, "2-point"])
def test_a_peak_too_narrow_for_an_even_sample(jac):
    x = np.random.default_rng(2).uniform(400, 700, 100_000)
    y = 5 * np.exp(-(((x - 589.3) / 0.03) ** 2)) + np.random.default_rng(3).normal(1, 0.2, len(x))
    fit = curve_fit("a*exp(-((x - m)/s)^2) + c", x, y, jac=jac)
    assert fit.x == pytest.approx([5, 589.3, 0.03, 1], rel=0.05)


def test_large_data_with_a_model_that_looks_at_all_points():
    x = np.linspace(1000, 1010, 20_000)
    model = lambda x, a, tau: a * np.exp(-(x - x[0]) / tau)
    assert curve_fit(model, x, model(x, 3e4, 0.02)).x == pytest.approx([3e4, 0.02])


def test_a_spot_in_an_image():
    grid = np.mgrid[:120.0, :120.0]
    spot = lambda p, a, row, column, s: a * np.exp(-((p[0] - row) ** 2 + (p[1] - column) ** 2) / s)
    assert curve_fit(spot, grid, spot(grid, 7, 90, 25, 30)).x == pytest.approx([7, 90, 25, 30])


def test_a_model_that_raises_at_wild_guesses():
    x = np.linspace(0, 5e3, 12)
    model = lambda x, a, tau: np.array([a * math.exp(-value / tau) for value in x])
    assert curve_fit(model, x, model(x, 3, 2e3)).x == pytest.approx([3, 2e3])


def test_outliers_and_counts():
    model, x, y, truth = measured("dip", 1e-3, 1e4)
    counts = np.random.default_rng(4).poisson(model(x, *truth))
    assert curve_fit(model, x, counts, loss="poisson").x == pytest.approx(truth, rel=0.05)
    y[::17] += 5e4
    assert curve_fit(model, x, y, loss="cauchy", f_scale=100).x == pytest.approx(truth, rel=0.05)


@pytest.mark.parametrize("formula", ["a*x/(k + x)", "a*(1 - exp(-x/k^2))"])
def test_a_best_fit_at_infinity_is_no_success(formula):
    x = np.linspace(0, 5, 25)
    with pytest.raises(FitError):
        curve_fit(formula, x, x + 0.05 * x**2, bounds=(0, np.inf))


@pytest.mark.parametrize("formula", ["a*b*exp(-k*x)", "a*exp(b - k*x)", "(a + b)*exp(-k*x)"])
def test_redundant_parameters_are_no_failure(formula):
    x = np.linspace(0, 5, 25)
    with pytest.warns(OptimizeWarning):
        fit = curve_fit(formula, x, 7 * np.exp(-x) + 0.01 * np.sin(9 * x))
    assert fit.undetermined == ["a", "b"]
    assert fit.params["k"] == pytest.approx(1, rel=0.01)


def test_an_interrupt_ends_the_search():
    calls = iter(range(10**6))

    def model(x, a, k):
        if next(calls) == 500:
            raise KeyboardInterrupt
        return a * np.exp(-float(k) * x)

    with pytest.raises(KeyboardInterrupt):
        curve_fit(black_box(model), np.arange(40.0), np.sin(np.arange(40.0)))


def test_a_default_start_that_lands_on_an_alias():
    x = np.arange(50) * (2 * np.pi / 0.97)  # Here a frequency of 1 looks like one of 0.03.
    fit = curve_fit("a*sin(w*x + p)", x, 2 * np.sin(0.03 * x + 1))
    assert fit.x == pytest.approx([2, 0.03, 1])
