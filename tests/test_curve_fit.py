"""`curve_fit`'s data and parameters, its errors, and what it says when the data fall short."""

import functools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from scipy.optimize import Bounds, OptimizeWarning

from osculate import FitError, Reason, curve_fit, fit_many

X, START = np.arange(1.0, 31.0), [90, 8]
RANDOM = np.random.default_rng(0)


def decay(t, a, tau):
    return a * np.exp(-t / tau)


Y = RANDOM.poisson(decay(X, 100, 7)).astype(float)
SIGMA = RANDOM.uniform(1, 3, 30)
MATRIX = np.outer(SIGMA, SIGMA) * 0.5 ** abs(X - X[:, None])
BOTH_WAYS = pytest.mark.parametrize("jac", [None, "2-point"])


def assert_same(fit, expected, tolerance=1e-6):
    np.testing.assert_allclose(fit[0], expected[0], rtol=tolerance)
    np.testing.assert_allclose(fit[1], expected[1], rtol=100 * tolerance)


@BOTH_WAYS
@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("sigma", [None, 2.0, SIGMA, MATRIX])
def test_sigma_means_what_it_does_in_scipy(sigma, absolute, jac):
    expected = scipy.optimize.curve_fit(decay, X, Y, START, sigma, absolute, ftol=1e-15, xtol=1e-15)
    assert_same(curve_fit(decay, X, Y, START, sigma, absolute, jac=jac), expected)


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_robust_losses_agree_with_scipy(loss):
    y = Y + 80 * (X == 12)
    options = {"loss": loss, "f_scale": 8, "method": "trf"}
    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
    expected = scipy.optimize.curve_fit(decay, X, y, START, **options, **tight)
    np.testing.assert_allclose(curve_fit(decay, X, y, START, **options).x, expected[0], rtol=1e-6)


@BOTH_WAYS
def test_poisson_fit_solves_the_likelihood_equations(jac):
    (a, tau), covariance = curve_fit(decay, X, Y, START, loss="poisson", jac=jac)
    mean = decay(X, a, tau)
    slopes = np.array([mean / a, mean * X / tau**2])
    np.testing.assert_allclose(slopes @ (Y / mean), slopes.sum(axis=1), rtol=1e-7)
    digits = 4 if jac else 5  # Differences are not taken again after the last, short step.
    np.testing.assert_allclose(covariance, np.linalg.inv(slopes / mean @ slopes.T), 10.0**-digits)


@BOTH_WAYS
def test_poisson_fit_rests_where_the_mean_of_an_empty_bin_reaches_zero(jac):
    x, counts = np.arange(6.0), np.array([9, 6, 4, 1, 0, 0])
    fit = curve_fit(lambda x, a, b: a + b * x, x, counts, [8, -1], loss="poisson", jac=jac)
    slope = counts.sum() / (5 - x).sum()  # The best line through zero at the last bin.
    np.testing.assert_allclose(fit.x, [5 * slope, -slope], rtol=1e-7)


def test_a_model_that_writes_to_x_gets_a_copy():
    def shifted(t, start, tau):
        t -= start
        return decay(t, 100, tau)

    def rescaled(t, a, tau):
        t *= 2
        return decay(t, a, 2 * tau)

    for model in (shifted, rescaled):
        x, start = X.copy(), [0.5 if model is shifted else 90, 8]
        fit = curve_fit(model, x, Y, start)
        assert_same(fit, curve_fit(lambda t, *p, model=model: model(t.copy(), *p), X, Y, start))
        assert fit.names[1] == "tau"
        np.testing.assert_array_equal(x, X)


def read_only(values):
    return np.frombuffer(values.tobytes())


@pytest.mark.parametrize(
    "form",
    [
        *(list, tuple, pd.Series, np.float32, np.uint8, read_only, np.ma.array),
        lambda values: pd.Series(values, index=range(99, 69, -1), dtype="Int64"),
        lambda values: np.repeat(values, 2)[::2],
        lambda values: values.astype(">f8"),
        lambda values: values.reshape(5, 6),
        lambda values: np.asfortranarray(values.reshape(5, 6)),
    ],
)
def test_forms_of_data(form):
    fit = curve_fit(decay, form(X), form(Y), START, form(np.ceil(SIGMA)))
    assert fit.derivatives == "tape"
    assert_same(fit, curve_fit(decay, X, Y, START, np.ceil(SIGMA)), 1e-13)


Z = RANDOM.normal(size=30)


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x, z: (x, z), lambda x: x),
        (lambda x, z: np.array([x, z]), lambda x: (x[0], x[1])),
        (lambda x, z: np.column_stack([x, z]), lambda x: (x[:, 0], x[:, 1])),
        (lambda x, z: pd.DataFrame({"t": x, "z": z}), lambda x: (x.t, x["z"])),
        (lambda x, z: {"t": x, "z": z, "unit": "s"}, lambda x: (x["t"], x["z"])),
        (lambda x, z: (x, z, 1.0), lambda x: (x[0], x[1] * x[2])),
    ],
)
def test_several_predictors_with_missing_points(pack, unpack):
    def model(x, a, tau, b):
        t, z = unpack(x)
        return decay(t, a, tau) + b * z

    y, z = decay(X, 100, 7) + 3 * Z, Z.copy()
    y[3] = z[8] = np.nan
    fit = curve_fit(model, pack(X, z), y, [90, 8, 1], SIGMA, nan_policy="omit")
    assert (fit.derivatives, fit.dof) == ("tape", 25)
    np.testing.assert_allclose(fit.x, [100, 7, 3], rtol=1e-12)
    with pytest.raises(ValueError, match="nan"):
        curve_fit(model, pack(X, z), Y, [90, 8, 1], nan_policy="raise")
    with pytest.raises((ValueError, FitError), match=r"`xdata` must be finite|NaN in `xdata`"):
        curve_fit(model, pack(X, z), Y, [90, 8, 1])


@pytest.mark.parametrize("sigma", [SIGMA, MATRIX])
def test_omitted_points_take_their_sigma_along(sigma):
    kept = X % 7 > 0
    part = sigma[kept][:, kept] if sigma.ndim == 2 else sigma[kept]
    expected = curve_fit(decay, X[kept], Y[kept], START, part)
    for y in (np.where(kept, Y, np.nan), np.ma.array(Y, mask=~kept), pd.array(Y).copy()):
        if hasattr(y, "isna"):
            y[~kept] = pd.NA
        assert_same(curve_fit(decay, X, y, START, sigma, nan_policy="omit"), expected, 1e-13)


def test_complex_data_are_fitted_whole():
    pole = lambda x, a, tau: a / (1 + 1j * tau * x)
    y = pole(X, 50, 0.2) + Z + 1j * Z[::-1]
    parts = lambda x, *p: np.append(pole(x, *p).real, pole(x, *p).imag)
    expected = curve_fit(parts, X, np.append(y.real, y.imag), [40, 0.1], np.tile(SIGMA, 2))
    assert_same(curve_fit(pole, X, y, [40, 0.1], SIGMA), expected)


def test_full_output():
    popt, pcov, details, message, status = curve_fit(decay, X, Y, START, full_output=True)
    np.testing.assert_allclose(details["fvec"], decay(X, *popt) - Y)
    assert (pcov.shape, status in (1, 2, 3, 4), "minimum" in message) == ((2, 2), True, True)


def test_names_come_from_the_model():
    class Model:
        def __call__(self, t, a, tau, exp=np.exp):
            return a * exp(-t / tau)

    shifted = functools.partial(lambda t, a, tau, c: decay(t, a, tau) + c, c=0)
    expected = pytest.approx(curve_fit(decay, X, Y, START).params)
    for model in (Model(), Model().__call__, shifted, lambda t, *p: decay(t, *p)):
        assert curve_fit(model, X, Y, {"a": 90, "tau": 8}).params == expected
    assert curve_fit(lambda t, *b: decay(t, *b), X, Y, START).names == ["b0", "b1"]


@BOTH_WAYS
@pytest.mark.parametrize(
    "options",
    [
        {"fixed": {"tau": 5}},
        {"p0": [90, 5], "fixed": "tau"},
        {"p0": {"a": 90, "tau": 5}, "fixed": ["tau"]},
        {"p0": START, "bounds": {"tau": (5, 5)}},
    ],
)
def test_fixed_parameters(options, jac):
    fit = curve_fit(decay, X, Y, jac=jac, **options)
    alone = curve_fit(lambda t, a: decay(t, a, 5), X, Y, [90])
    assert fit.params == pytest.approx(alone.params | {"tau": 5})
    assert fit.stderr == pytest.approx(alone.stderr | {"tau": 0}, rel=1e-6)


@pytest.mark.parametrize(
    "bounds",
    [{"tau": (None, 5)}, (0, [np.inf, 5]), ([0, None], [None, 5]), Bounds([0, 0], [1000, 5])],
)
def test_forms_of_bounds(bounds):
    fit = curve_fit(decay, X, Y, [90, 4], bounds=bounds)
    assert (fit.params["tau"], fit.on_bound) == (5, ["tau"])


@BOTH_WAYS
@pytest.mark.parametrize(
    ("model", "lost"),
    [
        (lambda t, a, tau, b: decay(t, a * b, tau), ["a", "b"]),
        (lambda t, a, tau, b: decay(t - b, a, tau), ["a", "b"]),
        (lambda t, a, tau, b: decay(t, a, tau), ["b"]),
    ],
)
def test_an_undetermined_parameter_is_named_and_its_error_is_infinite(model, lost, jac):
    with pytest.warns(OptimizeWarning, match=f"do not determine {', '.join(lost)}"):
        fit = curve_fit(model, X, Y, [90, 8, 1], jac=jac)
    assert [name for name, error in fit.stderr.items() if error == np.inf] == lost
    assert fit.stderr["tau"] == pytest.approx(curve_fit(decay, X, Y, START).stderr["tau"], 1e-5)


@BOTH_WAYS
def test_a_start_on_a_plateau_is_recovered_from(jac):
    fit = curve_fit(decay, X, Y, [1, 1e-3], jac=jac)
    assert_same(fit, curve_fit(decay, X, Y, START))


def test_a_minimum_at_infinity_raises_with_the_best_point():
    with pytest.raises(FitError, match="Best point") as caught:
        curve_fit(lambda t, k: np.exp(-k * t), X, -np.ones(30), [1])
    assert caught.value.reason == Reason.PLATEAU
    assert caught.value.fit.chi_squared == pytest.approx(30)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sigma": SIGMA * (X != 4)}, r"sigma\[3\] is 0"),
        ({"sigma": -1}, "must be positive"),
        ({"sigma": SIGMA[1:]}, "`sigma` has shape"),
        ({"sigma": -MATRIX}, "positive definite"),
        ({"sigma": np.tril(MATRIX)}, "symmetric"),
        ({"sigma": MATRIX * np.nan}, "`sigma` must be finite"),
        ({"ydata": np.where(X == 3, np.nan, Y)}, r"ydata\[2\] is nan"),
        ({"xdata": np.where(X == 3, np.inf, X)}, r"xdata\[2\] is inf"),
        ({"ydata": Y * np.nan, "nan_policy": "omit"}, "none is left"),
        ({"xdata": X[1:]}, "lengths do not match"),
        ({"xdata": X[:, None], "ydata": Y[1:]}, "lengths do not match"),
        ({"xdata": X[:1], "ydata": Y[:1]}, "too few points"),
        ({"xdata": [], "ydata": []}, "empty"),
        ({"ydata": ["a"] * 30}, "`ydata` must be an array of real numbers"),
        ({"f": lambda t, a, tau: a * t + 1j * tau}, "complex values"),
        ({"p0": [np.nan, 1]}, "`p0` must be finite"),
        ({"p0": {"tua": 1}}, "Did you mean 'tau'"),
        ({"p0": {"a": np.inf}}, "`p0` must be finite"),
        ({"p0": {"a": 1}, "fixed": ["tau"]}, "tau is fixed but has no value"),
        ({"fixed": {"tau": np.inf}}, "`fixed` must be finite"),
        ({"fixed": {"tau": 9}, "bounds": {"tau": (0, 5)}}, "tau is fixed outside its bounds"),
        ({"bounds": {"tau": 1}}, "a pair"),
        ({"bounds": {"tau": (9, 1)}}, "bounds of tau leave no room"),
        ({"bounds": (0, [1, 2, 3])}, "3 entries for 2 parameters"),
        ({"bounds": (0, 10)}, "outside of provided bounds: a"),
        ({"ydata": -Y, "loss": "poisson"}, "counts of zero or more"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        curve_fit(**{"f": decay, "xdata": X, "ydata": Y, "p0": START} | changes)


def test_a_start_that_leaves_out_a_fixed_parameter_is_explained():
    with pytest.raises(TypeError, match="fixed ones too"):
        curve_fit(decay, X, Y, [90], fixed={"tau": 7})


def test_a_tall_fit_never_holds_its_jacobian():
    x, truth = np.linspace(-1, 1, 300_000), np.arange(1.0, 13.0)
    y = np.polyval(truth, x)
    curve_fit(decay, X, Y, START)  # Loading the kernels takes memory too.
    tracemalloc.start()
    fit = curve_fit(lambda x, *p: np.polyval(p, x), x, y, np.ones(12))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(fit.x, truth, rtol=1e-9)
    assert peak < 0.6 * len(truth) * y.nbytes


def test_a_poisson_background_that_ends_at_zero_keeps_an_honest_error():
    t, truth = np.linspace(0, 20, 100), [40, 1.5, 0.005]
    model = lambda t, a, tau, c: a * np.exp(-t / tau) + c
    counts = np.random.default_rng(0).poisson(model(t, *truth), (200, 100))
    fits = fit_many(model, t, counts, [30, 1, 1], loss="poisson")
    assert (abs(fits.x - truth) < 2 * fits.stderr).mean(axis=0).min() > 0.9
    lowest = np.argmin(fits.x[:, 2])
    for form in (model, lambda t, a, tau, c: model(t, float(a), tau, c)):
        fit = curve_fit(form, t, counts[lowest], [30, 1, 1], loss="poisson")
        assert fit.stderr["c"] == pytest.approx(fits.stderr[lowest, 2], rel=0.01)
        assert 0.005 < fit.stderr["c"] < 0.03


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(4))
def test_a_rounded_model_may_have_a_redundant_parameter(seed):
    t = np.linspace(0, 10, 25)
    y = 3 * np.exp(-0.4 * t) + np.random.default_rng(seed).normal(0, 0.06, 25)
    model = lambda t, a, b, k: (a * b * np.exp(-k * t)).round(4)
    a, b, k = curve_fit(model, t, y, [1, 1, 0.5]).x
    smooth = curve_fit(lambda t, a, k: a * np.exp(-k * t), t, y, [1, 0.5])
    assert [a * b, k] == pytest.approx(smooth.x, rel=3e-3)
