"""Constraints between a fit's parameters, against the same fit with a tie or a bound."""

import pickle

import numpy as np
import pytest
import scipy.linalg
from black_box import black_box

from osculate import Fit, FitError, Reason, curve_fit, fit_likelihood

T = np.linspace(0, 8, 48)
NOISE = np.random.default_rng(0).normal(0, 1, 48)
Y = 30 * np.exp(-T / 2) + 5 + NOISE
GROUP = np.arange(48) % 3


def decay(t, a, tau, c):
    return a * np.exp(-t / tau) + c


def assert_same(fit, other):
    assert fit.x == pytest.approx(other.x, rel=1e-5)
    assert fit.covariance == pytest.approx(other.covariance, rel=1e-3, abs=1e-9)
    assert fit.dof == other.dof


@pytest.mark.parametrize("model", [decay, black_box(decay)])
@pytest.mark.parametrize("constraint", ["a == 4*c", "a <= 4*c", "0 < a/c < 4"])
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"sigma": 1 + T, "absolute_sigma": True},
        {"loss": "poisson"},
        {"loss": "soft_l1"},
        {"sigma": 1.0, "sigma_x": 0.05},
        {"by": GROUP, "shared": "tau"},
    ],
)
def test_one_that_binds_is_a_tie(model, constraint, given):
    fit = curve_fit(model, T, Y, [20, 1, 6], constraints=[constraint], **given)
    assert_same(fit, curve_fit(decay, T, Y, [20, 1, 6], tied={"a": "4*c"}, **given))
    assert len(fit.active) == 1
    assert ("binds" in str(fit)) == ("==" not in constraint)


def test_one_that_does_not_bind_changes_only_intervals():
    free = curve_fit(decay, T, Y, [20, 1, 6])
    limit = free.params["tau"] + 0.5 * free.stderr["tau"]
    fit = curve_fit(decay, T, Y, [20, 1, 6], constraints=f"2*tau <= {2 * limit}")
    bounded = curve_fit(decay, T, Y, [20, 1, 6], bounds={"tau": (None, limit)})
    assert_same(fit, free)
    assert fit.active == []
    for name in fit.names:
        assert fit.interval(name) == pytest.approx(bounded.interval(name), rel=1e-5)


def test_an_interval_may_leave_an_inequality_but_not_an_equation():
    known = {"sigma": 1.0, "absolute_sigma": True}
    fit = curve_fit(decay, T, Y, [20, 1, 6], constraints=["tau^2 <= 2.89"], **known)
    bounded = curve_fit(decay, T, Y, [20, 1, 6], bounds={"tau": (None, 1.7)}, **known)
    assert fit.active == ["tau^2 <= 2.89"]
    for again in (fit, pickle.loads(pickle.dumps(fit))):
        for name in ("tau", "c", "a*tau"):
            assert again.interval(name) == pytest.approx(bounded.interval(name), rel=1e-4)
    assert str(Fit.from_json(fit.to_json())) == str(fit)
    fit = curve_fit(decay, T, Y, [20, 1, 6], constraints=["a == 6*c"])
    tied = curve_fit(decay, T, Y, [20, 1, 6], tied={"a": "6*c"})
    assert fit.interval("c") == pytest.approx(tied.interval("c"), rel=1e-5)


@pytest.mark.parametrize("start", [None, [10, 4, 30, 0.5], [30, 0.5, 10, 4]])
@pytest.mark.parametrize("order", ["t1 <= t2", "t1 >= t2"])
def test_an_order_only_names_the_terms(start, order):
    y = 30 * np.exp(-T / 0.5) + 10 * np.exp(-T / 4) + 0.05 * NOISE
    fit = curve_fit("a*exp(-t/t1) + b*exp(-t/t2)", T, y, start, constraints=[order])
    assert fit.x[[1, 3]] == pytest.approx([0.5, 4][:: 1 if "<" in order else -1], rel=0.02)
    assert fit.active == []


def test_an_equation_settles_a_redundancy():
    model = "size*(p*exp(-t/2) + q)"
    fit = curve_fit(model, T, Y, [20, 0.5, 0.5], constraints=["p + q == 1"])
    assert_same(fit, curve_fit(model, T, Y, [20, 0.5, 0.5], tied={"q": "1 - p"}))


def test_a_tied_parameter_keeps_its_bounds():
    fit = curve_fit(decay, T, Y, tied={"c": "a/6"}, bounds={"c": (None, 4)})
    assert fit.x == pytest.approx(curve_fit(decay, T, Y, fixed={"a": 24, "c": 4}).x)


def test_a_constraint_between_groups():
    y = Y + 3 * (GROUP == 0)
    fit = curve_fit(decay, T, y, by=GROUP, shared=["a", "tau"], constraints=["c[0] <= c[1]"])
    merged = curve_fit(decay, T, y, by=GROUP == 2, shared=["a", "tau"])
    assert fit.stderr["c[0]"] == pytest.approx(merged.stderr["c[False]"], rel=1e-4)


def test_constraints_that_cannot_all_hold():
    with pytest.raises(FitError, match="a") as caught:
        curve_fit(decay, T, Y, [20, 1, 6], constraints=["a <= c", "a >= c + 1"])
    assert caught.value.reason == Reason.INFEASIBLE


def test_the_shares_of_a_multinomial():
    nll = lambda p, q, r: -(10 * np.log(p) + 30 * np.log(q) + 60 * np.log(r))
    fit = fit_likelihood(nll, [0.3, 0.3, 0.3], (0, 1), constraints=["p + q + r == 1"])
    tied = fit_likelihood(nll, [0.3, 0.3, 0.3], (0, 1), tied={"r": "1 - p - q"})
    shares = np.array([0.1, 0.3, 0.6])
    for one in (fit, tied):
        assert one.x == pytest.approx(shares)
        assert one.covariance == pytest.approx(
            (np.diag(shares) - np.outer(shares, shares)) / 100, 1e-4
        )
        assert one.free_parameters == 2
    assert fit.interval("r") == pytest.approx(tied.interval("r"), rel=1e-5)


@pytest.mark.parametrize(
    "constraints",
    [
        ["a + b == 1"],
        ["a + b == c", "a <= 0.2"],
        ["a == 2*b", "a + b == 3*c"],
        ["a + b == 1", "2*a + 2*b == 2", "a[0] == a[1]", "c == 0.4"],
        ["a == c", "a == 0.3"],
    ],
)
def test_constraints_in_every_group_keep_the_covariance_factored(constraints):
    random, count = np.random.default_rng(0), 12
    group, x = np.repeat(np.arange(count), 6), random.uniform(-1, 1, 6 * count)
    y = 0.3 + 0.6 * x + 0.4 * x**2 + random.normal(0, 0.1, len(x))
    given = {"by": group, "shared": "c", "constraints": constraints}
    fit = curve_fit("a + b*x + c*x^2", x, y, [0, 0, 0], 0.1, True, **given)
    assert fit.factors.shared.shape[1] <= 5

    a, b, c = np.split(np.eye(2 * count + 1), [count, 2 * count])
    rows = {"a + b == 1": a + b, "a + b == c": a + b - c, "a == 2*b": a - 2 * b, "a == c": a - c}
    rows |= {"a + b == 3*c": a + b - 3 * c, "a[0] == a[1]": a[0] - a[1], "c == 0.4": c}
    rows |= {"a <= 0.2": a[a @ fit.x > 0.2 - 1e-9], "a == 0.3": a, "2*a + 2*b == 2": a + b}
    basis = scipy.linalg.null_space(np.vstack([rows[text] for text in constraints]))
    design = (a[group] + b[group] * x[:, None] + c * x[:, None] ** 2) @ basis / 0.1
    expected = basis @ np.linalg.inv(design.T @ design) @ basis.T
    np.testing.assert_allclose(fit.covariance, expected, atol=1e-10)
    assert fit.dof == len(x) - basis.shape[1]
    equations = np.vstack([rows[text] for text in constraints if "==" in text])
    assert fit.free_parameters == scipy.linalg.null_space(equations).shape[1]
