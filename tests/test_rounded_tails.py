"""Rounding inside a function must not turn a tail into a bowl or a hinge."""

import numpy as np
import pytest
from scipy.special import expit

import osculate
from osculate import Reason

T = np.linspace(0, 10, 40)
NOISE = 0.05 * np.random.default_rng(1).normal(size=(8, len(T)))
STARTS = [[0, 0], [1, -0.1], [1, 0.01]]
JACOBIANS = [{}, {"jac": "2-point"}]


def rise(t, a, k):
    return a * (1 - np.exp(-k * t))


@pytest.mark.parametrize("options", JACOBIANS)
@pytest.mark.parametrize("start", STARTS)
def test_a_saturation_curve_is_found_from_beyond_its_straight_limit(start, options):
    y = rise(T, 3, 0.4)
    fitted = osculate.curve_fit(rise, T, y, start, **options)[0]
    result = osculate.least_squares(lambda p: rise(T, *p) - y, start, **options)
    assert result.success
    np.testing.assert_allclose([fitted, result.x], [[3, 0.4]] * 2, rtol=1e-7)


@pytest.mark.parametrize("start", STARTS[:2])
def test_many_saturation_curves_are_found(start):
    fits = osculate.fit_many(rise, T, rise(T, 3, 0.4) + NOISE, start)
    assert fits.success.all()
    np.testing.assert_allclose(fits.params["a"], 3, rtol=0.05)
    np.testing.assert_allclose(fits.params["k"], 0.4, rtol=0.05)


@pytest.mark.parametrize("options", JACOBIANS)
@pytest.mark.parametrize("start", [[0, 0], [1, 0.01]])
@pytest.mark.parametrize(
    ("shape", "power"),
    [(lambda u: 1 / (1 + np.exp(-u)) - 0.5, 2), (lambda u: 1 - np.cos(u / 10), 3)],
    ids=["logistic", "cosine"],
)
def test_a_best_fit_at_infinity_is_no_success(shape, power, start, options):
    """The data bend upward faster than the model can, for any finite a and k."""
    y = 0.02 * T**power
    result = osculate.least_squares(lambda p: p[0] * shape(p[1] * T) - y, start, **options)
    assert not result.success


@pytest.mark.parametrize("options", JACOBIANS)
def test_a_true_minimum_far_from_the_start_is_a_success(options):
    y = rise(T, 3e4, 1e-4)
    result = osculate.least_squares(lambda p: rise(T, *p) - y, [1, 0.01], **options)
    assert result.success
    np.testing.assert_allclose(result.x, [3e4, 1e-4], rtol=1e-5)


def separable(points, size):
    """Return rows whose products with some weights are all positive."""
    random = np.random.default_rng(points)
    features = random.normal(size=(points, size))
    return features * np.sign(features @ random.normal(size=size))[:, None]


SHAPES = [(4, 2), (50, 3), (30, 10), (40, 30)]


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_logistic_loss_that_rounds_to_zero_is_a_plateau(shape, is_given):
    rows = separable(*shape)
    with np.errstate(over="ignore"):
        result = osculate.minimize(
            lambda w: np.sum(np.log(1 + np.exp(-rows @ w))),
            np.zeros(shape[1]),
            jac=(lambda w: -(1 / (1 + np.exp(rows @ w))) @ rows) if is_given else None,
        )
    assert result.reason == Reason.PLATEAU


@pytest.mark.parametrize("power", [2, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_hinge_loss_of_zero_is_a_minimum(shape, power):
    rows = separable(*shape)
    result = osculate.minimize(
        lambda w: np.sum(np.maximum(0, 1 - rows @ w) ** power), np.zeros(shape[1])
    )
    assert result.success
    assert (rows @ result.x).min() > 1 - 1e-4


@pytest.mark.parametrize("options", JACOBIANS)
@pytest.mark.parametrize(
    "bowl", [lambda d: np.log(1 + d**2), lambda d: 1 - np.cos(d), lambda d: np.log(1 + d**4)]
)
def test_a_bowl_whose_bottom_rounds_to_zero_is_a_minimum(bowl, options):
    result = osculate.minimize(lambda x: np.sum(bowl(x - [1, 0.5])), [0.0, 0.0], **options)
    assert result.success
    np.testing.assert_allclose(result.x, [1, 0.5], atol=1e-3)


def test_a_tail_that_rounds_to_zero_among_many_variables():
    design = np.random.default_rng(0).normal(size=(200, 400))
    result = osculate.minimize(lambda w: np.log(1 + np.exp(-design @ w)).sum(), np.zeros(400))
    assert result.reason == osculate.Reason.PLATEAU


def random_separable(seed):
    random = np.random.default_rng(seed)
    features = random.normal(size=(random.integers(4, 50), random.integers(1, 8)))
    return features * np.sign(features @ random.normal(size=features.shape[1]))[:, None]


@pytest.mark.parametrize("options", JACOBIANS)
@pytest.mark.parametrize("seed", [0, 5, 9, 19, 20])
def test_residuals_that_round_to_zero_are_no_exact_fit(seed, options):
    rows = random_separable(seed)
    start = np.zeros(rows.shape[1])
    result = osculate.least_squares(lambda w: 1 - expit(rows @ w), start, **options)
    assert result.reason == Reason.PLATEAU


@pytest.mark.parametrize("seed", [3, 4, 12])
def test_a_tail_whose_slope_rounds_to_zero_too(seed):
    rows = random_separable(seed)
    start, loss = np.zeros(rows.shape[1]), lambda w: np.sum(1 - np.tanh(rows @ w))
    results = (
        osculate.minimize(loss, start, jac=lambda w: (np.tanh(rows @ w) ** 2 - 1) @ rows),
        osculate.minimize(loss, start, jac="2-point"),
        osculate.minimize(lambda w: np.sum((1 - expit(rows @ w)) ** 2), start, jac="2-point"),
    )
    assert [result.reason for result in results] == [Reason.PLATEAU] * 3


@pytest.mark.parametrize("seed", range(3))
def test_a_start_far_along_a_level_valley_is_no_redundancy(seed):
    """Out there, the rounding of 1 - exp(-kt) hides the slope."""
    residuals = lambda p: rise(T, *p) - rise(T, 3, 0.4) - NOISE[seed]
    fit = osculate.least_squares(residuals, [1e8, 0.4 / 1e8])
    result = osculate.minimize(lambda p: np.sum(residuals(p) ** 2), [2e7, 0.4 / 2e7])
    for one in (fit, result):
        assert one.success
        assert one.x == pytest.approx([3, 0.4], rel=0.05)


@pytest.mark.parametrize("method", [None, "cg", "hessian-free"])
@pytest.mark.parametrize("seed", [0, 1, 4, 12, 24])
def test_a_tail_that_only_some_terms_keep(seed, method):
    """Where the outcome is 1 the terms cancel to zero, and elsewhere they keep all their digits."""
    random = np.random.default_rng(seed)
    rows = np.c_[np.ones(100), random.normal(size=(100, 3))]
    outcomes = rows @ random.normal(size=4) > 0
    loss = lambda w: np.sum(np.logaddexp(0, rows @ w) - outcomes * (rows @ w))
    for jac in (None, lambda w: (expit(rows @ w) - outcomes) @ rows):
        assert not osculate.minimize(loss, np.zeros(4), jac=jac, method=method).success


@pytest.mark.parametrize("precision", [np.float64, np.float32])
@pytest.mark.parametrize("seed", range(8))
def test_data_that_bend_the_wrong_way_have_no_time_constant(seed, precision):
    """Far out, 1 - exp(-t/tau) moves in stairs, whose differences look like a second column."""
    t = np.linspace(0.1, 5, 30)
    y = 2 * t + 0.05 * t**2 + np.random.default_rng(seed).normal(0, 0.1, 30)
    model = lambda t, a, tau: a * (1 - np.exp(-(t / tau).astype(precision)))
    with pytest.raises(osculate.FitError):
        osculate.curve_fit(model, t, y, bounds=(0, np.inf))


@pytest.mark.parametrize("seed", range(6))
def test_errors_are_right_with_single_precision_inside_a_model(seed):
    model = lambda t, a, w, p, c: a * np.sin((w * t + p).astype(np.float32)) + c
    fit = osculate.curve_fit(model, T, 2 * np.sin(3 * T + 0.5) + NOISE[seed], [1.8, 3.05, 0.4, 0])
    a, angle = fit.x[0], fit.x[1] * T + fit.x[2]
    columns = np.array([np.sin(angle), a * T * np.cos(angle), a * np.cos(angle), T**0])
    variances = np.linalg.inv(columns @ columns.T).diagonal() * fit.reduced_chi_squared
    assert fit.covariance.diagonal() == pytest.approx(variances, rel=0.02)
