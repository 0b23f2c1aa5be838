"""Derived quantities, ties, profiles and contours, against closed forms."""

import math
import pickle

import dask.array as da
import numpy as np
import pytest
from black_box import black_box
from scipy import optimize, stats

from osculate import curve_fit, fit_many
from osculate.sensitivity import contours, intervals

X = np.linspace(1, 5, 30)
Y = 2 + 0.5 * X + np.random.default_rng(0).normal(0, 0.3, 30)
T = np.linspace(0, 6, 25)
DECAY = 3 * np.exp(-T / 2) + 0.5 + np.random.default_rng(1).normal(0, 0.15, 25)


def line(x, a, b):
    return a + b * x


opaque_line = black_box(line)


def decay(t, a, tau, c):
    return a * np.exp(-t / tau) + c


def linear(design, y):
    best, (squares,) = np.linalg.lstsq(design, y)[:2]
    return best, squares / (len(y) - len(best)) * np.linalg.inv(design.T @ design)


@pytest.fixture(params=["direct", "by refits"])
def either_way(request, monkeypatch):
    if request.param == "by refits":
        monkeypatch.setattr(intervals, "direct_end", lambda *arguments: None)


@pytest.mark.parametrize("model", [line, opaque_line])
@pytest.mark.parametrize("quantity", ["a/b", lambda b, a: a / b, lambda **p: p["a"] / p["b"]])
def test_a_ratio_has_the_delta_methods_error(model, quantity):
    (a, b), covariance = linear(np.c_[X**0, X], Y)
    slopes = np.array([1 / b, -a / b**2])
    value, error = curve_fit(model, X, Y).derive(quantity)
    assert (value, error) == pytest.approx((a / b, math.sqrt(slopes @ covariance @ slopes)))


@pytest.mark.parametrize("model", [line, opaque_line])
def test_a_ratio_has_fiellers_interval(model, either_way):
    (a, b), c = linear(np.c_[X**0, X], Y)
    t = stats.t.ppf(0.975, 28)
    roots = np.roots(
        [b * b - t * t * c[1, 1], 2 * (t * t * c[0, 1] - a * b), a * a - t * t * c[0, 0]]
    )
    assert curve_fit(model, X, Y).interval("a/b") == pytest.approx(np.sort(roots), rel=1e-5)


@pytest.mark.parametrize("loss", ["linear", "soft_l1", "poisson"])
def test_an_interval_does_not_depend_on_how_the_model_is_written(loss, either_way):
    y = np.round(10 * DECAY)
    fit = curve_fit(decay, T, y, [30, 2, 5], loss=loss)
    low, high = fit.interval("tau")
    assert fit.interval("1/tau") == pytest.approx((1 / high, 1 / low), rel=1e-5)
    by_area = curve_fit("area/tau*exp(-t/tau) + c", T, y, [60, 2, 5], loss=loss)
    assert fit.interval("a*tau") == pytest.approx(by_area.interval("area"), rel=1e-4)


def test_a_quantity_stops_at_the_limit_of_its_range():
    fit = curve_fit(decay, T, DECAY, [3, 2, 0.5], bounds={"c": (0.4, None)})
    assert fit.interval("2*c") == pytest.approx(2 * np.array(fit.interval("c")), rel=1e-4)
    flat = curve_fit(line, X, Y - 0.5 * X)
    low, high = flat.interval("b")
    assert low < 0 < high
    assert flat.interval("b^2") == pytest.approx((0, max(low**2, high**2)), rel=1e-4, abs=1e-8)


def test_an_overflow_is_no_end():
    x = np.linspace(0.2, 6, 8)
    y = np.array([0.95, 1.1, 0.9, 1.05, 1.0, 1.1, 0.95, 1.05])  # The curve may be level: k = 0.
    assert curve_fit("v*x/(k + x)", x, y, [1, 0.1]).interval("v/k")[1] == np.inf
    assert curve_fit("slope*k*x/(k + x)", x, y, [10, 0.1]).interval("slope")[1] == np.inf


def test_a_step_does_not_jump_a_pole():
    fit = curve_fit("1/p^2 + 0*x", X, np.ones(30), [1], sigma=12, absolute_sigma=True)
    assert fit.interval("p") == pytest.approx(((1 + 1.959964 * 12 / 30**0.5) ** -0.5, np.inf))


@pytest.mark.filterwarnings("ignore::scipy.optimize.OptimizeWarning")
def test_a_product_may_be_determined_where_its_factors_are_not():
    fit = curve_fit("c + p*q*x", X, Y, [1, 1, 1])
    assert fit.derive("p*q").stderr == pytest.approx(curve_fit(line, X, Y).stderr["b"], rel=1e-5)
    assert fit.derive("p + 2*q").stderr == np.inf


def test_a_fixed_parameter_adds_no_error():
    fit = curve_fit(line, X, Y, fixed={"a": 2})
    assert tuple(fit.derive("3*a")) == (6, 0)
    assert fit.interval("3*a") == (6, 6)
    assert fit.derive("a*b").stderr == pytest.approx(2 * fit.stderr["b"])


@pytest.mark.parametrize("wrap", [np.asarray, lambda ys: da.from_array(ys, (2, -1))])
@pytest.mark.parametrize("quantity", ["a*tau", lambda a, tau: math.log(a) + max(tau, a)])
def test_many_fits_derive_what_each_would(wrap, quantity):
    ys = DECAY + np.random.default_rng(2).normal(0, 0.05, (3, 25))
    fits = fit_many(decay, T, wrap(ys), [3, 2, 0.5])
    alone = [curve_fit(decay, T, y, [3, 2, 0.5]) for y in ys]
    expected = np.transpose([tuple(fit.derive(quantity)) for fit in alone])
    for found in (fits, pickle.loads(pickle.dumps(fits))):
        np.testing.assert_allclose(
            [np.asarray(one) for one in found.derive(quantity)], expected, 1e-6
        )
        np.testing.assert_allclose(found.stderr["tau"], [fit.stderr["tau"] for fit in alone])
        np.testing.assert_array_equal(found.stderr["tau"], found.stderr[:, 1])
    assert fits.to_frame()["tau_stderr"].tolist() == np.asarray(fits.stderr["tau"]).tolist()


@pytest.mark.parametrize("model", ["a + b*x", line, opaque_line])
def test_a_tied_parameter_has_a_value_an_error_and_an_interval(model):
    (share,), ((variance,),) = linear((1 - X)[:, None], Y - X)
    fit = curve_fit(model, X, Y, tied={"b": "1 - a"})
    assert fit.x == pytest.approx([share, 1 - share])
    assert fit.covariance == pytest.approx(variance * np.array([[1, -1], [-1, 1]]), rel=1e-5)
    assert (fit.dof, fit.fixed, fit.on_bound) == (29, [], [])
    assert fit.interval("b") == pytest.approx(1 - np.array(fit.interval("a"))[::-1])
    assert fit.derive("a + b").stderr == pytest.approx(0, abs=1e-9)
    assert fit.predict([3.0]).stderr == pytest.approx(2 * math.sqrt(variance), rel=1e-5)
    assert "= 1 - a" in str(fit)
    many = fit_many(model, X, [Y, Y], tied={"b": "1 - a"})
    assert many.stderr["b"] == pytest.approx([fit.stderr["b"]] * 2, rel=1e-5)
    assert many.derive("2*b").value == pytest.approx([2 * fit.x[1]] * 2)


def test_ties_may_follow_each_other():
    fit = curve_fit(decay, T, DECAY, tied={"c": "tau/4", "tau": "2*a/3"})
    plain = curve_fit("a*exp(-1.5*t/a) + a/6", T, DECAY, [3])
    assert list(fit.stderr.values()) == pytest.approx(
        plain.stderr["a"] * np.array([1, 2 / 3, 1 / 6])
    )


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"tied": {"a": "2*b", "b": "a"}}, "circular: [ab] -> [ab] -> [ab]"),
        ({"tied": {"a": "a + 1"}}, "circular: a -> a"),
        ({"tied": {"c": "a"}}, "`tied` names 'c'"),
        ({"tied": {"a": "2*slope"}}, "names 'slope'"),
        ({"tied": {"a": "b"}, "fixed": {"a": 1}}, "a is both fixed and tied"),
        ({"constraints": ["a + b"]}, "needs two sides"),
        ({"constraints": ["a <= c"]}, "no parameter 'c'"),
        ({"constraints": ["a <= __import__('os')"]}, "no function"),
    ],
)
def test_bad_links_are_named(given, words):
    with pytest.raises(ValueError, match=words):
        curve_fit(line, X, Y, **given)


def test_bad_quantities_are_named():
    fit = curve_fit(line, X, Y)
    for quantity in ("a/c", lambda a, c: a / c):
        with pytest.raises(ValueError, match="names 'c'"):
            fit.derive(quantity)


def test_a_linear_profile_is_a_parabola():
    fit = curve_fit(line, X, Y)
    for quantity in ("b", "a + 2*b"):
        curve, (best, error) = fit.profile(quantity), fit.derive(quantity)
        assert curve.rise == pytest.approx(((curve.values - best) / error) ** 2, abs=1e-5)
        assert curve.values[[0, -1]] == pytest.approx(fit.interval(quantity, 0.99))
    values, rise = fit.profile("b", [9.0, -3.0])
    assert rise == pytest.approx(((values - fit.x[1]) / fit.stderr["b"]) ** 2)


@pytest.mark.parametrize("shift", [0, 1e4])
def test_a_linear_contour_is_the_ellipse_of_the_f_test(shift):
    fit = curve_fit(line, X + shift, Y, [1, 1])
    points = fit.contour("a", "b", 0.9, points=32)
    unit = np.linalg.solve(np.linalg.cholesky(fit.covariance), (points - fit.x).T).T @ [1, 1j]
    assert abs(unit) ** 2 == pytest.approx(2 * stats.f.ppf(0.9, 2, 28), rel=1e-4)
    turns = np.angle(unit[1:] / unit[:-1])
    assert turns.sum() == pytest.approx(2 * np.pi)
    assert 0 < turns.min() < turns.max() < 0.5


def test_a_bent_contour_is_level_and_ends_at_a_bound():
    fit = curve_fit(decay, T, DECAY, [3, 2, 0.5], 0.3, True, bounds={"tau": (0, 3.5)})

    def rise(tau, c):
        column = np.exp(-T / tau)
        a = column @ (DECAY - c) / (column @ column)
        return np.sum((decay(T, a, tau, c) - DECAY) ** 2) / 0.09 - fit.chi_squared

    points = fit.contour("tau", "c")
    rises, on_bound = np.array([rise(*point) for point in points]), points[:, 0] == 3.5
    assert rises[~on_bound] == pytest.approx(stats.chi2.ppf(0.95, 2), rel=1e-4)
    assert on_bound.any()
    assert (rises[on_bound] < stats.chi2.ppf(0.95, 2) + 1e-3).all()


def test_a_contour_that_does_not_close_says_so():
    fit = curve_fit(decay, T, DECAY, [3, 2, 0.5], 2, True, bounds={"tau": (0, None)})
    with pytest.raises(ValueError, match="does not close"):
        fit.contour("tau", "c")


def test_a_black_box_interval_takes_few_calls():
    calls = []

    def model(t, a, tau, c):
        calls.append(tau)
        return decay(t, a, tau, c)

    fit = curve_fit(model, T, DECAY, [3, 2, 0.5], jac="2-point")
    calls.clear()
    low, high = fit.interval("tau")
    assert len(calls) < 60

    def excess(tau):
        squares = np.linalg.lstsq(np.c_[np.exp(-T / tau), T**0], DECAY)[1][0]
        return (squares - fit.chi_squared) / fit.reduced_chi_squared - stats.f.ppf(0.95, 1, 22)

    ends = optimize.brentq(excess, 0.5, fit.x[1]), optimize.brentq(excess, fit.x[1], 9)
    assert (low, high) == pytest.approx(ends)


@pytest.mark.parametrize("pair", [("a", "tau"), ("a*tau", "c/a")])
def test_newtons_contour_is_that_of_refits(pair, monkeypatch):
    t = np.linspace(0, 10, 40)
    y = 3 * np.exp(-t / 2) + 0.5 + np.random.default_rng(0).normal(0, 0.2, 40)
    fit = curve_fit("a*exp(-t/tau) + c", t, y, [3, 2, 0.5])
    with monkeypatch.context() as patch:
        patch.delattr(contours, "_bracketed")
        followed = np.asarray(fit.contour(*pair, points=12))
    monkeypatch.setattr(contours, "_followed", lambda *given: None)
    bracketed = np.asarray(fit.contour(*pair, points=12))
    assert (followed - bracketed) / np.ptp(bracketed, axis=0) == pytest.approx(0, abs=2e-4)
