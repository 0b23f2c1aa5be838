"""Orthogonal distance, against Deming's line and the problem with every true x unknown."""

import math
import pickle

import numpy as np
import pytest
from black_box import black_box
from scipy import optimize

from osculate import FitError, curve_fit

RANDOM = np.random.default_rng(0)
TRUE = np.linspace(0.5, 5, 25)
SX, SY = 0.05 + 0.03 * TRUE, np.full(25, 0.05)
X = TRUE + SX * RANDOM.normal(size=25)
Y = 3 * np.exp(-TRUE / 1.5) + 0.5 + SY * RANDOM.normal(size=25)


def decay(x, a, tau, c):
    return a * np.exp(-x / tau) + c


@black_box
def opaque(x, a, tau, c):
    return np.array([a * math.exp(-one / tau) + c for one in x])


def in_full(model, x, y, sigma_x, start, rho=None):
    """Return the parameters, the true x, and the parameters' covariance."""
    size = len(start)

    def residuals(z):
        shifts = z[size:].reshape(x.shape)
        misses = np.vstack([(model(x + sigma_x * shifts, *z[:size]) - y) / SY, shifts])
        squares = np.sum(misses**2, axis=0)
        return (misses if rho is None else misses * np.sqrt(rho(squares) / squares)).ravel()

    tight = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-14)
    found = optimize.least_squares(residuals, np.append(start, 0 * x), "3-point", **tight)
    covariance = np.linalg.inv(found.jac.T @ found.jac)[:size, :size]
    return found.x[:size], x + sigma_x * found.x[size:].reshape(x.shape), covariance


@pytest.mark.parametrize("model", ["a*exp(-x/tau) + c", decay, opaque])
@pytest.mark.parametrize("start", [[2, 1, 0.3], None])
def test_it_is_the_fit_with_every_x_unknown(model, start):
    best, places, covariance = in_full(decay, X, Y, SX, [2, 1, 0.3])
    fit = curve_fit(model, X, Y, start, SY, True, sigma_x=SX)
    assert fit.x == pytest.approx(best)
    assert fit.x_fitted == pytest.approx(places)
    assert fit.covariance == pytest.approx(covariance, rel=1e-4)
    assert fit.dof == 22
    assert pickle.loads(pickle.dumps(fit)).interval("tau") == pytest.approx(fit.interval("tau"))


@pytest.mark.parametrize("offset", [0, 1e9])
def test_a_line_is_demings(offset):
    (xx, xy), (_, yy) = np.cov(X, Y)
    slope = (yy - 0.25 * xx + math.sqrt((yy - 0.25 * xx) ** 2 + xy**2)) / (2 * xy)
    model = lambda x, a, b: a + b * (x - offset)
    fit = curve_fit(model, X + offset, Y, [0, 1], 0.5, sigma_x=1)
    assert fit.params["b"] == pytest.approx(slope)


@pytest.mark.parametrize("points", [300, 20_000])
@pytest.mark.parametrize("model", [decay, lambda x, a, tau, c: a * x + tau / (c + x)])
def test_the_compiled_steps_give_the_general_answer(model, points):
    random, true = np.random.default_rng(3), np.linspace(1, 5, points)
    x, y = true + random.normal(0, 0.05, points), model(true, 3, 1.5, 0.5)
    given = x, y + random.normal(0, 0.03, points), [2.8, 1.3, 0.4], 0.03
    quick, general = (curve_fit(model, *given, sigma_x=0.05, jac=jac) for jac in (None, "2-point"))
    assert quick.derivatives == "tape"
    assert (quick.x - general.x) / np.sqrt(general.covariance.diagonal()) == pytest.approx(
        0, abs=1e-4
    )
    assert quick.covariance == pytest.approx(general.covariance, rel=1e-4)
    assert quick.fun == pytest.approx(general.fun, abs=1e-4)
    assert quick.interval("a") == pytest.approx(general.interval("a"), rel=1e-6)


@pytest.mark.parametrize(
    "given",
    [{"fixed": {"tau": 1.4}}, {"tied": {"c": "a/6"}}, {"sigma_x": SX * (np.arange(25) % 3 > 0)}],
)
def test_the_compiled_steps_take_held_parameters_and_exact_points(given):
    given = {"p0": [3, 1.4, 0.5], "sigma": SY, "sigma_x": SX} | given
    quick, general = (curve_fit(decay, X, Y, jac=jac, **given) for jac in (None, "2-point"))
    assert quick.derivatives == "tape"
    assert quick.x == pytest.approx(general.x)
    assert quick.x_fitted == pytest.approx(general.x_fitted)
    assert quick.covariance == pytest.approx(general.covariance, rel=1e-4)


def test_a_loss_acts_on_the_whole_distance():
    y = np.where(np.arange(25) == 15, 2.0, Y)
    fit = curve_fit(decay, X, y, [2, 1, 0.3], SY, sigma_x=SX, loss="soft_l1")
    best = in_full(decay, X, y, SX, fit.x * 1.01, lambda z: 2 * (np.sqrt(1 + z) - 1))[0]
    assert fit.x == pytest.approx(best, rel=1e-4)


def test_bounds_ties_and_intervals():
    given = {"sigma": SY, "absolute_sigma": True, "sigma_x": SX}
    fit = curve_fit(decay, X, Y, [2, 1, 0.3], **given)
    high = fit.interval("tau")[1]
    held = curve_fit(decay, X, Y, [2, 3, 0.3], bounds={"tau": (high, None)}, **given)
    assert held.on_bound == ["tau"]
    assert held.chi_squared - fit.chi_squared == pytest.approx(1.959964**2, rel=1e-5)
    tied = curve_fit(decay, X, Y, tied={"c": "a/6"}, **given)
    assert tied.x[:2] == pytest.approx(
        in_full(lambda x, a, tau: decay(x, a, tau, a / 6), X, Y, SX, [2, 1])[0]
    )


def test_a_constraint_acts_as_the_bound_does_even_after_a_pickle():
    given = {"p0": [2, 1, 0.3], "sigma": SY, "absolute_sigma": True, "sigma_x": SX}
    bounded = curve_fit(decay, X, Y, bounds={"tau": (None, 1.2)}, **given)
    fit = pickle.loads(pickle.dumps(curve_fit(decay, X, Y, constraints="tau <= 1.2", **given)))
    assert fit.active == ["tau <= 1.2"]
    assert fit.predict(TRUE).value == pytest.approx(bounded.predict(TRUE).value, rel=1e-5)
    assert fit.interval("a") == pytest.approx(bounded.interval("a"), rel=1e-4)


def test_several_predictors_of_which_some_are_exact():
    model = lambda x, a, tau, b: a * np.exp(-x[0] / tau) + b * x[1] ** 2 + 0.5 * x[2]
    x = np.array([X, np.cos(7 * TRUE), np.sin(5 * TRUE)])
    y = model([TRUE, *x[1:]], 3, 1.5, 1) + 0.05 * np.cos(99 * TRUE)
    sigma_x = np.array([SX, 0.1 + 0 * SX, 0 * SX])
    best, _, covariance = in_full(model, x, y, sigma_x, [3, 1, 1])
    table = dict(zip("uvw", x, strict=True)) | {"y": y, "du": SX}
    formula, spreads = "y ~ a*exp(-u/tau) + b*v^2 + w/2", {"u": "du", "v": 0.1}
    for fit in (
        curve_fit(model, x, y, [3, 1, 1], SY, True, sigma_x=sigma_x),
        curve_fit(formula, table, None, [3, 1, 1], SY, True, sigma_x=spreads),
    ):
        assert fit.x == pytest.approx(best)
        assert fit.covariance == pytest.approx(covariance, rel=1e-4)


@pytest.mark.parametrize("model", [decay, opaque])
def test_groups_with_errors_in_x(model):
    group = np.arange(25) % 2
    whole = lambda x, a0, a1, tau, c: decay(x, np.where(group, a1, a0), tau, c)
    best, _, covariance = in_full(whole, X, Y, SX, [3, 3, 1, 0.3])
    fit = curve_fit(model, X, Y, [3, 1, 0.3], SY, True, sigma_x=SX, by=group, shared=["tau", "c"])
    assert fit.x == pytest.approx(best, rel=1e-4)
    assert fit.covariance == pytest.approx(covariance, rel=1e-3)


def test_a_point_at_the_edge_of_the_domain():
    x = np.linspace(0, 4, 25)
    y = 2 * np.sqrt(x) + 0.05 * np.cos(9 * x)
    fit = curve_fit("a*sqrt(x)", x, y, [1], 0.05, sigma_x=0.05)
    places = np.linspace(0, 2.2, 40_001)[:, None] ** 2
    cost = lambda a: np.min((a * np.sqrt(places) - y) ** 2 + (places - x) ** 2, axis=0).sum()
    assert fit.chi_squared == pytest.approx(cost(fit.x[0]) / 0.05**2, rel=1e-3)


@pytest.mark.filterwarnings("ignore::scipy.optimize.OptimizeWarning")
def test_a_redundant_parameter_is_undetermined():
    fit = curve_fit("p*q*exp(-x/tau) + c", X, Y, [1, 2, 1, 0], SY, sigma_x=SX)
    assert fit.undetermined == ["p", "q"]


@pytest.mark.parametrize(
    ("model", "given", "words"),
    [
        (decay, {"sigma_x": -1}, "not negative"),
        (decay, {"sigma_x": SX[1:]}, "has shape"),
        (decay, {"sigma_x": 1, "loss": "poisson"}, "not loss='poisson'"),
        (lambda x, *p: decay(x - x[0], *p), {"sigma_x": SX}, "that point's x alone"),
    ],
)
def test_bad_input_is_named(model, given, words):
    with pytest.raises(ValueError, match=words):
        curve_fit(model, X, Y, [2, 1, 0.3], **given)


def test_the_parts_of_complex_data_have_their_own_sigmas():
    z = 2 * (1 + 3j) * TRUE + RANDOM.normal(size=25) + 5j * RANDOM.normal(size=25)
    fit = curve_fit(lambda x, a: a * (1 + 3j) * x, TRUE, z, [1], 1 + 5j, True)
    information = (1 + 9 / 25) * TRUE @ TRUE
    assert fit.x == pytest.approx(TRUE @ (z.real + 3 * z.imag / 25) / information)
    assert fit.covariance == pytest.approx(1 / information)
    low, high = fit.predict(0.0).prediction
    assert high - low == pytest.approx(2 * 1.959964 * (1 + 5j))


@pytest.mark.parametrize(("sigma_x", "sigma"), [(0.06, 0.06), (0.15, 0.02), (0.3, 0.02)])
def test_each_point_finds_the_nearest_of_several_branches(sigma_x, sigma):
    random, true = np.random.default_rng(2), np.linspace(0, 10, 80)
    x, y = true + random.normal(0, sigma_x, 80), np.sin(3 * true) + random.normal(0, sigma, 80)
    fit = curve_fit("a*sin(w*x + phase)", x, y, [0.9, 3, 0.1], sigma, True, sigma_x=sigma_x)
    (a, w, phase), shifts = fit.x, np.linspace(-5, 5, 20_001)[:, None]
    misses = (a * np.sin(w * (x + sigma_x * shifts) + phase) - y) / sigma
    assert fit.fun**2 == pytest.approx(np.min(misses**2 + shifts**2, axis=0), abs=1e-3)
    assert fit.reduced_chi_squared < 1.3


def test_the_worst_line_through_symmetric_data_is_no_success():
    x, y = np.tile([-1, 1, 1, -1.0], 5), np.arange(20.0) // 4  # The best line is vertical.
    with pytest.raises(FitError):
        curve_fit("a*x + b", x, y, [1, 0], 1, sigma_x=1)


def test_a_difference_of_the_distances_takes_one_call():
    calls = []
    model = black_box(
        lambda x, *p: calls.append(p) or sum(c * np.cos(k * x) for k, c in enumerate(p))
    )
    y = model(TRUE, *np.ones(6)) + SY * np.cos(99 * TRUE)
    fit = curve_fit(model, TRUE + 0.01 * np.sin(77 * TRUE), y, np.ones(6), SY, sigma_x=0.01)
    # A search takes three calls at the least, and so a Jacobian would take 18.
    assert len(calls) < 18 * fit.njev + 60
    assert fit.x == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("model", [decay, opaque])
def test_errors_in_x_may_dwarf_those_in_y(model):
    y = decay(TRUE, 3, 1.5, 0.5)
    inverse = curve_fit("-tau*log((y - c)/a)", {"y": y}, X, [1.5, 0.5, 3], SX, True)
    fit = curve_fit(model, X, y, [3, 1.5, 0.5], 1e-6, True, sigma_x=SX)
    assert fit.params == pytest.approx(inverse.params, rel=1e-5)
    assert fit.stderr == pytest.approx(inverse.stderr, rel=1e-3)
