"""Errors, intervals and bands against closed forms and simulations."""

import warnings

import numpy as np
import pytest
from scipy import stats

from osculate import FitError, curve_fit, fit_many

T = np.linspace(0, 5, 60)
LOSSES = ["huber", "soft_l1", "cauchy", "arctan"]


def decay(t, a, k):
    return a * np.exp(-k * t)


def noisy(count, wild, seed=0):
    random = np.random.default_rng(seed)
    noise = random.normal(0, 0.05, (count, len(T)))
    return decay(T, 3, 0.8) + noise * np.where(random.random(noise.shape) < 0.1, wild, 1)


def best_fit(*arguments, **options):
    try:
        with warnings.catch_warnings(action="ignore"):
            return curve_fit(*arguments, **options)
    except FitError as error:
        return error.fit


@pytest.mark.parametrize("wild", [1, 50])
@pytest.mark.parametrize(
    ("loss", "scale"), [*((loss, 0.1) for loss in LOSSES), ("huber", 0.001), ("soft_l1", 0.001)]
)
@pytest.mark.parametrize("known", [{}, {"sigma": 0.05, "absolute_sigma": True}])
def test_robust_errors_cover(loss, scale, wild, known):
    scale /= known.get("sigma", 1)
    fits = fit_many(decay, T, noisy(1500, wild), [3, 0.8], loss=loss, f_scale=scale, **known)
    covered = np.mean(abs(fits.x - [3, 0.8]) < 2 * fits.stderr, axis=0)
    assert covered == pytest.approx([0.95, 0.95], abs=0.03)


@pytest.mark.parametrize("loss", LOSSES)
def test_robust_intervals_and_bands_cover(loss):
    covered = []
    for y, new in zip(noisy(250, 20), noisy(250, 20, seed=1), strict=True):
        fit = curve_fit(decay, T, y, [3, 0.8], loss=loss, f_scale=0.1)
        (low, high), (lower, upper) = fit.interval("k", 0.8), fit.predict(level=0.8).prediction
        covered.append([low < 0.8 < high, np.mean((lower < new) & (new < upper))])
    assert np.mean(covered, axis=0) == pytest.approx([0.8, 0.8], abs=0.07)


def test_robust_errors_are_the_same_on_every_path():
    ys, options = noisy(3, 50), {"f_scale": 0.1, "nan_policy": "omit", "sigma": 1 + T}
    ys[1, ::7] = np.nan
    cauchy = lambda z: [np.log1p(z), 1 / (1 + z), -1 / (1 + z) ** 2]
    many = fit_many(decay, T, ys, [3, 1], loss="cauchy", **options)
    for y, expected in zip(ys, many.stderr, strict=True):
        for way in ({"loss": "cauchy"}, {"loss": cauchy}, {"loss": "cauchy", "jac": "2-point"}):
            fit = curve_fit(decay, T, y, [3, 1], **way, **options)
            assert list(fit.stderr.values()) == pytest.approx(expected, rel=1e-4)


def test_a_robust_loss_that_sees_no_outliers_gives_the_plain_errors():
    y = noisy(1, 1)[0]
    plain, robust = (curve_fit(decay, T, y, [3, 1], loss=loss) for loss in ("linear", "huber"))
    assert robust.covariance == pytest.approx(plain.covariance)
    assert robust.interval("k") == pytest.approx(plain.interval("k"))


@pytest.mark.parametrize(("offset", "degree"), [(0, 5), (650, 3), (1e5, 2), (1.7e9, 1)])
def test_bands_of_an_ill_conditioned_polynomial(offset, degree):
    y = 1 + T + np.random.default_rng(0).normal(0, 0.1, 60)
    basis = np.linalg.qr(np.vander(T - 2.5, degree + 1))[0]
    deviation = np.linalg.norm(y - basis @ (basis.T @ y)) / np.sqrt(59 - degree)
    fit = curve_fit(lambda x, *p: np.polyval(p, x), T + offset, y, np.zeros(degree + 1))
    expected = deviation * np.linalg.norm(basis, axis=1)
    assert fit.predict(T + offset).stderr == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("noise", [1e-12, 0.05, 3])
@pytest.mark.parametrize("bounds", [None, ([0, 0.9], [2.9, 5])])
def test_bands_follow_the_slopes(noise, bounds):
    def model(t, a, k):
        assert bounds is None or not isinstance(a, float) or (a <= 2.9 and k >= 0.9)
        return decay(t, a, k)

    y = decay(T, 3, 0.8) + noise * np.random.default_rng(2).normal(size=60)
    fit = curve_fit(model, T, y, [2, 1], bounds=bounds)
    slopes = np.c_[decay(T, 1, fit.x[1]), -T * decay(T, *fit.x)]
    expected = np.sqrt(np.sum(slopes @ fit.covariance * slopes, axis=1))
    assert fit.predict().stderr == pytest.approx(expected, rel=2e-3, abs=0)


def test_the_prediction_band_of_counts_holds_them():
    counts = np.random.default_rng(0).poisson(decay(T, 30, 1) + 0.1)
    fit = curve_fit("a*exp(-k*t) + c", T, counts, [20, 1, 0.1], loss="poisson")
    found = fit.predict(np.linspace(0, 9, 30))
    (lower, upper), mean = found.prediction, stats.poisson(np.maximum(found.value, 0))
    assert min(lower.min(), found.confidence[0].min()) == 0
    assert (mean.cdf(upper) - mean.cdf(np.ceil(lower) - 1)).min() >= 0.95
    assert upper[0] - lower[0] < 6 * np.sqrt(found.value[0])


def profile_share(fit, columns, y):
    """The rise in cost, over that at an interval's end, if only a linear fit is left."""
    left = y - columns @ np.linalg.lstsq(columns, y)[0]
    return (left @ left - fit.chi_squared) / fit.reduced_chi_squared / stats.f.ppf(0.95, 1, fit.dof)


@pytest.mark.parametrize("jac", [None, "2-point"])
def test_a_decay_that_may_be_a_line_has_only_a_lower_limit(jac):
    model, open_ends = lambda t, a, tau, c: a * np.exp(-t / tau) + c, []
    for seed in range(8):
        y = 5 - 0.5 * T + np.random.default_rng(seed).normal(0, 0.1, 60)
        fit = best_fit(model, T, y, [3, 4, 1], bounds={"tau": (0, None)}, jac=jac)
        ends = list(fit.interval("tau"))
        if profile_share(fit, np.c_[T, T**0], y) < 1:
            open_ends.append(ends.pop())
        for end in ends:
            assert profile_share(fit, np.c_[np.exp(-T / end), T**0], y) == pytest.approx(1, 1e-3)
    assert set(open_ends) == {np.inf}


@pytest.mark.parametrize("form", [lambda p: p, np.exp, lambda p: 1 / p], ids=["k", "log", "1/k"])
def test_a_decay_too_fast_to_see_has_a_limit_on_one_side(form):
    y = np.where(T == 0, 3, -0.02 * np.cos(40 * T) ** 2)
    fit = best_fit(lambda t, a, p: decay(t, a, form(p)), T, y, [3, 2.0])
    slow, fast = sorted(form(np.float64(end)) if end else np.inf for end in fit.interval("p"))
    assert profile_share(fit, np.exp(-slow * T)[:, None], y) == pytest.approx(1, rel=1e-3)
    assert fast == np.inf


def test_an_end_many_decades_from_the_estimate():
    fit = curve_fit("log(k)", [0, 1], [-3, 3], [2], sigma=30, absolute_sigma=True)
    reach = 1.959963985 * 30 / np.sqrt(2)
    assert np.log(fit.interval("k")) == pytest.approx([-reach, reach])


@pytest.mark.parametrize("sigma", [np.full(60, 7.0), 1 + T, np.diag(1 + T) + 0.5])
def test_information_criteria_are_those_of_the_likelihood(sigma):
    y = noisy(1, 1)[0]
    plain, fit = (curve_fit(decay, T, y, [3, 1], sigma=one) for one in (None, 1e3 * sigma))
    shape = sigma if sigma.ndim == 2 else np.diag(sigma**2)

    def log_likelihood(fit, shape):
        left = y - decay(T, *fit.x)
        scale = left @ np.linalg.solve(shape, left) / 60
        return stats.multivariate_normal(cov=scale * shape).logpdf(left)

    gain = 2 * (log_likelihood(fit, shape) - log_likelihood(plain, np.eye(60)))
    assert (plain.aic - fit.aic, plain.bic - fit.bic) == pytest.approx((gain, gain), abs=1e-6)


@pytest.mark.parametrize("points", [60, 5000])
def test_predict_notices_a_new_model_but_not_new_data(points):
    t, dose = np.linspace(0, 5, points), [1.0]
    y = decay(t, 3, 1) + 0.01 * np.sin(9 * t)
    fit = curve_fit(lambda t, a, k: dose[0] * decay(t, a, k), t, y, [1, 2], sigma=1 + t)
    for _ in range(2):
        for dose[0] in (1.1, np.nan):
            with pytest.raises(ValueError, match="has changed"):
                fit.predict(0.0)
        dose[0] = 1.0
        assert fit.predict(0.0).value == pytest.approx(fit.x[0])
        y[:] = 0
