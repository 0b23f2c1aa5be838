"""Each kind of interval covers the truth at its stated rate, in seeded simulations."""

import numpy as np
import pytest
from matplotlib.path import Path
from scipy import special, stats

from osculate import compare_fits, curve_fit, fit_likelihood

LEVEL, RUNS = 0.8, 300
T = np.linspace(0, 6, 24)
GROUP = np.arange(24) % 3


def decay(t, a, tau, c):
    return a * np.exp(-t / tau) + c


def covers(fit, quantity, truth):
    """Say whether the profile interval does, and the one from the standard error."""
    (low, high), (value, error) = fit.interval(quantity, LEVEL), fit.derive(quantity)
    reach = (stats.norm if fit.absolute_sigma else stats.t(fit.dof)).ppf(0.5 + LEVEL / 2)
    return low < truth < high, abs(value - truth) < reach * error


def noisy(random):
    return decay(T, 3, 2, 0.5) + random.normal(0, 0.1, 24)


def derived(random):
    return covers(curve_fit(decay, T, noisy(random), [3, 2, 0.5]), "a*tau", 6)


def tied(random):
    return covers(curve_fit(decay, T, noisy(random), [3, 2, 1], tied={"c": "a/6"}), "c", 0.5)


def global_fit(random):
    y = decay(T, 2 + GROUP, 2, 0.5) + random.normal(0, 0.1, 24)
    fit = curve_fit(decay, T, y, [3, 2, 0.5], by=GROUP, shared=["tau", "c"])
    return *covers(fit, "tau", 2), *covers(fit, "a[0]/a[2]", 0.5)


def errors_in_x(random):
    x = T + random.normal(0, 0.1, 24)
    return covers(curve_fit(decay, x, noisy(random), [3, 2, 0.5], 0.1, sigma_x=0.1), "tau", 2)


def errors_in_x_of_a_black_box(random):
    x = T + random.normal(0, 0.1, 24)
    fit = curve_fit(decay, x, noisy(random), [3, 2, 0.5], 0.1, sigma_x=0.1, jac="2-point")
    return [abs(fit.params["tau"] - 2) < stats.t(fit.dof).ppf(0.5 + LEVEL / 2) * fit.stderr["tau"]]


def constrained(random):
    fit = curve_fit(decay, T, noisy(random), [3, 2, 0.5], constraints=["a*tau == 6"])
    return [abs(fit.params["tau"] - 2) < stats.t(fit.dof).ppf(0.5 + LEVEL / 2) * fit.stderr["tau"]]


def binomial(random):
    counts = random.binomial(20, special.expit(T - 3))
    fit = curve_fit("expit(a + b*t)", T, counts, [-3, 1], loss="binomial", trials=20)
    return covers(fit, "-a/b", 3)


def likelihood(random):
    lives = 2 * random.weibull(1.5, 80)
    nll = lambda k, scale: (lives / scale) ** k - np.log(k / lives * (lives / scale) ** k)
    return covers(fit_likelihood(nll, [1.5, 2], (0, None)), "k", 1.5)


def contour(random):
    fit = curve_fit(decay, T, noisy(random), [3, 2, 0.5])
    return [Path(fit.contour("a", "tau", LEVEL, points=20)).contains_point((3, 2))]


def nested_models(random):
    y = noisy(random)
    fits = [curve_fit(decay, T, y, [3, 2, 0.5], fixed=fixed) for fixed in (["c"], None)]
    return [compare_fits(*fits).p_value > 1 - LEVEL]


@pytest.mark.parametrize(
    "run",
    [
        *(derived, tied, constrained, global_fit, errors_in_x, errors_in_x_of_a_black_box),
        *(binomial, likelihood, contour, nested_models),
    ],
)
def test_the_stated_rate(run):
    random = np.random.default_rng(0)
    rates = np.mean([run(random) for _ in range(RUNS)], axis=0)
    assert rates == pytest.approx(LEVEL, abs=3 * np.sqrt(LEVEL * (1 - LEVEL) / RUNS))
