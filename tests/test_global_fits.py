"""Global fits, against the same problem written out in full."""

import copy
import math
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from black_box import black_box
from scipy.optimize import OptimizeWarning

from osculate import Fit, FitError, curve_fit

LABELS = ["b", "a", "c"]
RANDOM = np.random.default_rng(0)
GROUP = RANDOM.permutation(np.repeat([0, 1, 2], [12, 20, 9]))
GROUP[:3] = 0, 1, 2
T = RANDOM.uniform(0, 6, len(GROUP))
Y = np.array([30, 20, 40])[GROUP] * np.exp(-T / 2) + np.array([5, 8, 6])[GROUP]
Y = RANDOM.poisson(Y).astype(float)
BY = np.array(LABELS)[GROUP]


def decay(t, a, tau, c):
    return a * np.exp(-t / tau) + c


def opaque(t, a, tau, c):
    return np.array([a * math.exp(-one / tau) + c for one in t])


def written_out(t, a0, a1, a2, tau, c0, c1, c2):
    return decay(t, np.choose(GROUP, [a0, a1, a2]), tau, np.choose(GROUP, [c0, c1, c2]))


def assert_same(fit, full):
    assert (fit.x - full.x) / np.sqrt(full.covariance.diagonal()) == pytest.approx(0, abs=1e-3)
    assert fit.covariance == pytest.approx(full.covariance, rel=1e-3, abs=1e-6)
    assert fit.dof == full.dof


@pytest.mark.parametrize("model", ["a*exp(-t/tau) + c", decay, black_box(decay), opaque])
@pytest.mark.parametrize("options", [{}, {"sigma": 1 + T}, {"loss": "huber"}, {"loss": "poisson"}])
def test_it_is_the_fit_written_out(model, options):
    fit = curve_fit(model, T, Y, [20, 1, 3], by=BY, shared=["tau"], **options)
    full = curve_fit(written_out, T, Y, [20, 20, 20, 1, 3, 3, 3], jac="3-point", **options)
    assert fit.names == ["a[b]", "a[a]", "a[c]", "tau", "c[b]", "c[a]", "c[c]"]
    assert_same(fit, full)
    assert fit.interval("tau") == pytest.approx(full.interval("tau"), rel=1e-4)
    assert fit.interval("a[b]/a[c]") == pytest.approx(full.interval("a0/a2"), rel=1e-4)
    assert tuple(fit.derive("a[b] - c[a]")) == pytest.approx(
        tuple(full.derive("a0 - c1")), rel=1e-3
    )
    assert fit.derive("a*tau").stderr[1] == pytest.approx(full.derive("a1*tau").stderr, rel=1e-3)
    assert fit.predict().stderr == pytest.approx(full.predict().stderr, rel=1e-3)
    assert fit.predict(T, by="c").stderr[GROUP == 2] == pytest.approx(fit.predict(by="c").stderr)


@pytest.mark.parametrize("x", [T, pd.Series(T, index=np.arange(len(T))[::-1])])
def test_a_model_sees_only_its_own_group(x):
    model = lambda t, a, tau, c: decay(t - t.min(), a, tau, c)
    since = T - pd.Series(T).groupby(GROUP).transform("min").to_numpy()
    fit = curve_fit(model, x, Y, [20, 1, 3], by=BY, shared="tau")
    assert_same(fit, curve_fit(decay, since, Y, [20, 1, 3], by=BY, shared="tau"))


def test_one_odd_group_among_many_is_noticed():
    group, x = np.repeat(np.arange(9), 5), np.tile(np.arange(5.0), 9)
    x[group == 4] += 2
    fit = curve_fit(lambda x, a, b: a + b * (x - x.min()), x, x, [0, 2], by=group, shared="b")
    assert fit.params["a[4]"] == pytest.approx(2)


def test_peaks_in_different_places_need_no_start():
    centres = np.linspace(2, 18, 12)
    group, x = np.repeat(np.arange(12), 80), np.tile(np.linspace(0, 20, 80), 12)
    y = (2 + group) * np.exp(-((x - centres[group]) ** 2) / 0.5)
    y += np.random.default_rng(1).normal(0, 0.05, len(x))
    table = {"x": x, "y": y, "run": group}
    fit = curve_fit("y ~ area*gaussian(x, centre, width)", table, by="run", shared=["width"])
    assert fit.derive("centre").value == pytest.approx(centres, abs=0.05)
    assert fit.params["width"] == pytest.approx(0.5, abs=0.01)


def test_settings_for_one_group_and_ties_in_each():
    given = {"fixed": {"a[a]": 20}, "bounds": {"a[c]": (None, 30)}, "tied": {"c": "a/4"}}
    fit = curve_fit(decay, T, Y, {"a": [25, 20, 25], "tau": 1}, by=BY, shared=["tau"], **given)
    model = lambda t, a0, a2, tau: written_out(t, a0, 20, a2, tau, a0 / 4, 5, a2 / 4)
    full = curve_fit(model, T, Y, [25, 25, 1], bounds={"a2": (None, 30)}, jac="3-point")
    assert (fit.fixed, fit.on_bound, fit.dof) == (["a[a]"], ["a[c]"], full.dof)
    assert (fit.params["c[b]"], fit.stderr["c[b]"]) == pytest.approx(
        tuple(full.derive("a0/4")), 1e-4
    )
    assert fit.interval("c[b]") == pytest.approx(full.interval("a0/4"), rel=1e-4)
    assert (fit.params["c[a]"], fit.stderr["c[a]"]) == (5, 0)


def test_complex_groups_and_gaps():
    z = np.array([1, 2, 3])[GROUP] / (1 + 2j * T) + 0.01 * np.exp(9j * np.arange(len(T)))
    labels = np.where(np.arange(len(T)) == 5, None, BY)
    model, kept = lambda w, r, tau: r / (1 + 1j * w * tau), np.arange(len(T)) != 5
    fit = curve_fit(model, T, z, [1, 1], by=labels, shared="tau", nan_policy="omit")
    whole = lambda w, *p: model(w, np.choose(GROUP[kept], p[:3]), p[3])
    assert_same(fit, curve_fit(whole, T[kept], z[kept], [1, 1, 1, 1], jac="3-point"))


def test_undetermined_parameters_are_those_of_the_poor_group():
    x = np.where(GROUP == 1, 2.0, T)
    with pytest.warns(OptimizeWarning, match=r"a\[a\], b\[a\]"):
        fit = curve_fit("a + b*x + c*x^2", x, Y, [1, 1, 1], by=BY, shared="c")
    assert fit.undetermined == ["a[a]", "b[a]"]
    with pytest.warns(OptimizeWarning):
        fit = curve_fit("a + b*x + c", T, Y, [1, 1, 1], by=BY, shared=["b", "c"])
    assert fit.undetermined == ["a[b]", "a[a]", "a[c]", "c"]
    plain = curve_fit("a + b*x", T, Y, [1, 1], by=BY, shared="b")
    assert fit.stderr["b"] == pytest.approx(plain.stderr["b"], rel=1e-5)


def test_a_plateau_is_no_success():
    with pytest.raises(FitError) as caught:
        curve_fit("a + exp(-k*x)", T + 1, GROUP - 1 / (T + 1) ** 9, [1, 1], by=BY, shared="k")
    assert str(caught.value.reason) == "plateau"


def test_one_group_that_runs_away_is_put_right_or_named():
    group, t = np.repeat(np.arange(40), 10), np.tile(np.linspace(0, 6, 10), 40)
    y = decay(t, 3, 2, 1) + np.random.default_rng(3).normal(0, 0.05, 400)
    y[group == 7] = 3 - 0.05 * t[:10] ** 2  # Its best decay has a negative lifetime.
    fit = curve_fit(decay, t, y, [1, 1, 0], by=group)
    alone = curve_fit(decay, t[:10], y[group == 7], [1, 1, 0])
    assert fit.params["tau[7]"] == pytest.approx(alone.params["tau"], rel=1e-4)
    with pytest.raises(FitError, match="the group '7'"):
        curve_fit(decay, t, y, [1, 1, 0], by=group, bounds={"tau": (0, None)})


def many_lines(count):
    group, x = np.repeat(np.arange(count), 5), np.tile(np.arange(5.0), count)
    y = group + 0.5 * x + np.random.default_rng(2).normal(0, 0.1, len(x))
    return curve_fit("a + b*x", x, y, by=group, shared="b")


def test_memory_is_linear_in_the_groups_and_the_report_is_short():
    many_lines(9)
    tracemalloc.start()
    fit = many_lines(4000)
    copies = [pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit), Fit.from_json(fit.to_json())]
    assert len(str(fit).splitlines()) < 45
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 4000**2 / 4
    variance = fit.reduced_chi_squared
    for one in (fit, *copies):
        assert one.covariance[3, -1] == pytest.approx(-2 * variance / 40_000)
        assert one.derive("a[1] - a[2]").stderr == pytest.approx(math.sqrt(2 * variance / 5))
        assert one.predict([2.0], by=7).stderr == pytest.approx(math.sqrt(variance / 5))
    assert np.ptp(copies[0].interval("b")) == pytest.approx(2 * 1.96 * fit.stderr["b"], rel=1e-3)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"shared": ["tau"]}, "`shared` needs `by`"),
        ({"by": BY, "shared": ["tao"]}, "names 'tao'.*Did you mean 'tau'"),
        ({"by": BY[1:]}, "shapes are"),
        ({"by": "run"}, "no table"),
        (
            {"by": np.where(np.arange(len(T)) == 7, "lone", BY), "shared": "tau"},
            "'lone' has too few",
        ),
        ({"by": np.where(np.arange(len(T)) == 7, np.nan, GROUP)}, r"by\[7\] names no group"),
        ({"by": BY, "fixed": {"a[d]": 1}}, r"names 'a\[d\]'"),
        ({"by": BY, "shared": "c", "tied": {"c": "a"}}, "c is shared, but it is tied"),
        ({"by": BY, "sigma": np.eye(len(T))}, "not a matrix"),
    ],
)
def test_bad_input_is_named(given, words):
    with pytest.raises(ValueError, match=words):
        curve_fit(decay, T, Y, [20, 1, 3], **given)
