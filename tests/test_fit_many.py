"""`fit_many` gives each trace the answer that `curve_fit` gives it alone."""

import math
import warnings

import numpy as np
import pytest
from black_box import black_box

from osculate import FitError, Reason, curve_fit, fit_many

X, START = np.linspace(-5, 5, 48), np.array([7.0, 0.0, 1.0, 1.0])
COUNT = 12


def peak(x, a, c, w, b):
    return a * np.exp(-0.5 * ((x - c) / w) ** 2) + b


@black_box
def untraceable(x, a, c, w, b):
    return peak(x, a, c, w, b)


def peaks(*shape):
    random = np.random.default_rng(0)
    truth = random.uniform([5, -1, 0.7, 0.5], [10, 1, 1.5, 2], (*shape, 4))
    return peak(X, *np.moveaxis(truth, -1, 0)[..., None]) + 0.1 * random.normal(size=(*shape, 48))


YS = peaks(COUNT)


def alone(*arguments, **options):
    with warnings.catch_warnings(action="ignore"):
        try:
            return curve_fit(*arguments, **options)
        except FitError as error:
            return error.fit


def assert_same(fits, k, fit, tolerance=0.0):
    assert fits.reason[k] == fit.reason
    np.testing.assert_allclose(fits.x[k], fit.x, rtol=tolerance)
    errors = list(fit.stderr.values())
    np.testing.assert_allclose(fits.stderr[k], errors, rtol=max(tolerance, 1e-11))
    np.testing.assert_allclose(fits.chi_squared[k], fit.chi_squared, rtol=1e-11)


def soft(z):
    return np.array([2 * (np.sqrt(1 + z) - 1), (1 + z) ** -0.5, -0.5 * (1 + z) ** -1.5])


@pytest.mark.parametrize("model", [peak, untraceable, "a*exp(-0.5*((x - c)/w)**2) + b"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sigma": 0.3, "absolute_sigma": True},
        {"sigma": np.linspace(0.1, 0.3, 48)},
        {"bounds": {"w": (0.9, 1.1), "b": (0, None)}},
        {"fixed": {"b": 1.2}},
        {"loss": "huber", "f_scale": 0.1},
        {"loss": "poisson"},
        {"loss": soft},
        {"method": "lm", "x_scale": [1, 2, 3, 4]},
        {"maxfev": 3},
        {"xtol": 1e-3},
        {"jac": "3-point"},
    ],
)
def test_shared_settings(model, options):
    fits = fit_many(model, X, YS[:3], START, **options)
    assert fits.names == list("acwb")
    assert fits.success.all() == ("maxfev" not in options)
    for k in range(3):
        assert_same(fits, k, alone(model, X, YS[k], START, **options))


@pytest.mark.parametrize("model", [peak, untraceable, lambda x, *p: peak(x - x.mean(), *p)])
def test_everything_given_for_each_fit(model):
    random = np.random.default_rng(1)
    xs, sigmas = X + 0.01 * random.normal(size=YS.shape), random.uniform(0.1, 0.2, YS.shape)
    starts = START + 0.05 * random.normal(size=(COUNT, 4))
    lower, upper = starts - [9, 9, 0.1, 0], starts + np.array([9, 9, 0.1, 0])
    fits = fit_many(model, xs, YS, starts, sigmas, bounds=(lower, upper))
    assert fits.success.all()
    for k in range(COUNT):
        fit = alone(model, xs[k], YS[k], starts[k], sigmas[k], bounds=(lower[k], upper[k]))
        assert_same(fits, k, fit, 1e-9)


def test_leading_axes_broadcast():
    ys, levels, sigma = peaks(3, 4), np.array([0.9, 1.0, 1.1, 1.2]), [[[0.1]], [[0.2]], [[0.3]]]
    start = dict(zip("acw", START, strict=False))
    fits = fit_many(peak, X, np.asfortranarray(ys), start, sigma, fixed={"b": levels})
    assert fits.success.all()
    assert fits.x.shape == fits.stderr.shape == (3, 4, 4)
    assert fits.success.shape == fits.params["w"].shape == (3, 4)
    for i, j in np.ndindex(3, 4):
        fit = alone(peak, X, ys[i, j], start, sigma[i][0][0], fixed={"b": levels[j]})
        assert_same(fits, (i, j), fit)
    assert_same(fit_many(peak, X, ys[0, 0], START), (), alone(peak, X, ys[0, 0], START))
    assert fit_many(peak, X, ys[:0], START).x.shape == (0, 4, 4)


@pytest.mark.parametrize("count", [2, 5, 20])
def test_several_predictors(count):
    plane = lambda x, a, b: a * x[0] + b * x[1]
    own = np.random.default_rng(2).normal(size=(count, 48))
    for x, ys in [
        (np.array([X, X**2]), np.tile(2 * X + 3 * X**2, (count, 1))),
        ((own, X), 2 * own + 3 * X),
        (np.array([own, own**2]), 2 * own + 3 * own**2),
    ]:
        np.testing.assert_allclose(fit_many(plane, x, ys, [1, 1]).x, [[2, 3]] * count)
    rows = fit_many(lambda x, a: a * x[-1], own, np.tile(3 * own[-1], (count, 1)), [1])
    np.testing.assert_allclose(rows.x, 3)
    ragged = fit_many(lambda x, a: a * x[0] ** x[1], (X, 2), [3 * X**2] * count, [1])
    np.testing.assert_allclose(ragged.x, 3)


@pytest.mark.parametrize("model", [peak, untraceable, lambda x, *p: peak(x - x[0] - 5, *p)])
@pytest.mark.parametrize("own_x", [False, True])
def test_missing_points(model, own_x):
    ys, x, sigma = YS.copy(), X.copy(), np.full(YS.shape, 0.1)
    ys[1:][np.random.default_rng(3).random((COUNT - 1, 48)) < 0.2] = ys[2, 0] = x[7] = np.nan
    sigma[np.isnan(ys)] = 0
    given = np.tile(x, (COUNT, 1)) if own_x else x
    for traces in (ys, np.ma.array(np.nan_to_num(ys), mask=np.isnan(ys))):
        fits = fit_many(model, given, traces, START, sigma, nan_policy="omit")
        assert fits.success.all()
        for k in range(COUNT):
            assert_same(fits, k, alone(model, x, ys[k], START, sigma[k], nan_policy="omit"), 1e-7)


def test_missing_points_under_a_template():
    template, ys = peak(X, *START), np.outer([2, 3], peak(X, *START))
    ys[0, 5] = np.nan
    fits = fit_many(lambda x, a: a * template, X, ys, [1], nan_policy="omit")
    np.testing.assert_allclose(fits.x, [[2], [3]])


def test_photon_counts_with_no_background():
    counts = np.random.default_rng(5).poisson(peak(X, 7, 0, 1, 0.01), (100, 48))
    fits = fit_many(peak, X, counts, START, loss="poisson")
    bounded = fit_many(peak, X, counts, START, loss="poisson", bounds={"b": (0, None)})
    assert fits.success.all()
    assert (fits.chi_squared <= bounded.chi_squared + 1e-6).all()
    assert peak(X, *fits.x.T[..., None]).min() > -1e-7


def test_traces_of_pure_noise():
    ys = 1 + 0.2 * np.random.default_rng(4).normal(size=(60, 48))
    fits = fit_many(peak, X, ys, START)
    assert np.isinf(fits.stderr).any()
    for k, y in enumerate(ys):
        assert_same(fits, k, alone(peak, X, y, START))


def test_starts_are_searched_for_and_complex_data_are_fitted():
    assert_same(fit_many(peak, X, YS[:2]), 1, alone(peak, X, YS[1]))
    pole = lambda x, a, tau: a / (1 + 1j * tau * x)
    fits = fit_many(pole, X, [pole(X, 2, 0.5), pole(X, 3, 0.7)], [1, 1])
    np.testing.assert_allclose(fits.x, [[2, 0.5], [3, 0.7]])


@pytest.mark.parametrize("model", [peak, untraceable])
def test_a_bad_trace_fails_alone(model):
    ys, xs, sigma = YS.copy(), np.tile(X, (COUNT, 1)), np.ones(YS.shape)
    starts, levels = np.tile(START, (COUNT, 1)), np.ones(COUNT)
    ys[0, 3], ys[1, 4], xs[2, 5], sigma[3, 6], sigma[4, 7] = np.nan, np.inf, np.nan, 0, -1
    starts[5, 2], starts[6, 0], ys[7] = -1, np.inf, 1e200
    levels[8:10] = np.nan, -1
    options = {"bounds": {"w": (0, None), "b": (0, None)}, "fixed": {"b": levels}}
    fits = fit_many(model, xs, ys, starts, sigma, **options)
    assert fits.success.tolist() == [False] * 10 + [True] * 2
    assert (fits.reason[:7] == Reason.NOT_FINITE).all()
    assert np.isnan(fits.x[:7]).all()
    assert "2 converged" in repr(fits)
    nothing = np.full((3, 48), np.nan)
    nothing[0, :3] = 1
    for options in ({}, {"nan_policy": "omit"}):
        assert not fit_many(model, X, nothing, START, **options).success.any()
    assert fit_many(model, X, [YS[0], -YS[1]], START, loss="poisson").success.tolist() == [1, 0]


def test_a_model_that_raises_for_one_trace_fails_there_alone():
    def model(x, a):
        return math.log(a) * x

    assert fit_many(model, X, [X, X], [[-1], [2]]).success.tolist() == [False, True]


def test_a_wrong_tape_is_dropped():
    model = lambda x, a, c, w, b: peak(x, a * (1 if isinstance(a, float) else 2), c, w, b)
    fits = fit_many(model, X, peak(X, 8, 0.5, 1.2, 1.5) * np.array([[1], [2]]), START)
    np.testing.assert_allclose(fits.x, [[8, 0.5, 1.2, 1.5], [16, 0.5, 1.2, 3]], 1e-5)


def test_a_broken_model_raises_at_once():
    calls = []

    def model(x, a):
        calls.append(a)
        raise KeyError("typo")

    with pytest.raises(KeyError, match="typo"):
        fit_many(model, X, np.ones((5000, 48)), [1])
    assert len(calls) < 10
    with pytest.raises(KeyError, match="typo"):
        fit_many(model, X, np.ones((2, 48)), [[1], [2]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[1:]}, "lengths do not match"),
        ({"x": np.where(X > 0, X, np.nan)}, "`x` must be finite"),
        ({"ys": np.ones((3, 0))}, "not empty"),
        ({"ys": np.array([["a"]])}, "`ys` cannot be"),
        ({"x": X[:3], "ys": YS[:, :3]}, "too few points"),
        ({"ys": YS * np.nan, "nan_policy": "raise"}, "contains nan"),
        ({"sigma": np.ones(COUNT)}, "`sigma` has shape"),
        ({"sigma": 0.0}, "must be positive"),
        ({"sigma": 1.0, "loss": "poisson"}, "takes no `sigma`"),
        ({"p0": np.ones((5, 4))}, "`p0` has shape"),
        ({"p0": [1, 1, np.inf, 1]}, "`p0` must be finite"),
        ({"bounds": {"a": (8, 9)}}, "outside of provided bounds: a"),
        ({"loss": "hubber"}, "Did you mean 'huber'"),
        ({"workers": 0}, "`workers`"),
    ],
)
def test_what_is_wrong_for_every_fit_raises(changes, message):
    with pytest.raises(ValueError, match=message):
        fit_many(peak, **{"x": X, "ys": YS, "p0": START} | changes)


@pytest.mark.parametrize("place", [17, 299])
def test_a_branch_that_the_tape_misses_is_found_in_any_one_fit(place):
    def model(x, k):
        return (2 * k if isinstance(k, float) and k > 5 else k) * x

    x, slopes = np.arange(1.0, 9), np.linspace(1, 2, 300)
    slopes[place] = 12
    fits = fit_many(model, x, slopes[:, None] * x + 0.01 * np.cos(9 * x), [1.0])
    assert fits.params["k"] == pytest.approx(np.where(slopes == 12, 6, slopes), abs=1e-3)
