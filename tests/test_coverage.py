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
    return covers_linearly(fit, "tau", 2)


def covers_linearly(fit, name, truth):
    reach = stats.t(fit.dof).ppf(0.5 + LEVEL / 2)
    return [abs(fit.params[name] - truth) < reach * fit.stderr[name]]


def robust_errors_in_x(random):
    x = T + 0.05 * random.standard_t(3, 24)
    fit = curve_fit(decay, x, noisy(random), [3, 2, 0.5], 0.1, sigma_x=0.05, loss="huber")
    return covers_linearly(fit, "tau", 2)


def robust_groups(random):
    y = decay(T, 2 + GROUP, 2, 0.5) + 0.1 * random.standard_t(3, 24)
    given = {"by": GROUP, "shared": ["tau", "c"], "loss": "huber", "f_scale": 0.1}
    return covers_linearly(curve_fit(decay, T, y, [3, 2, 0.5], **given), "tau", 2)


def constrained(random):
    fit = curve_fit(decay, T, noisy(random), [3, 2, 0.5], constraints=["a*tau == 6"])
    return covers_linearly(fit, "tau", 2)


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
        *(binomial, likelihood, contour, nested_models, robust_errors_in_x, robust_groups),
    ],
)
def test_the_stated_rate(run):
    random = np.random.default_rng(0)
    rates = np.mean([run(random) for _ in range(RUNS)], axis=0)
    assert rates == pytest.approx(LEVEL, abs=3 * np.sqrt(LEVEL * (1 - LEVEL) / RUNS))


def test_the_interval_of_a_ratio_with_a_weak_divisor_holds_the_truth_if_the_data_allow_it():
    random = np.random.default_rng(0)
    for _ in range(10):
        y = 1 + 0.01 * T + random.normal(0, 0.2, 24)
        fit, true = curve_fit("a + b*t", T, y, [1, 0]), curve_fit("a + a*t/100", T, y, [1])
        low, high = fit.interval("a/b", LEVEL)
        assert low < 100 < high or compare_fits(true, fit).p_value < 1 - LEVEL
