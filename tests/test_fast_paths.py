"""Tapes and batches answer the question that the caller's own function asks."""

import numpy as np
import pytest

from osculate import Reason, curve_fit, fit_many, least_squares, minimize

X = np.arange(21.0)
CENTRE = np.random.default_rng(0).normal(0, 2, 60)


def only_for_numbers(x, term):
    """A term that no stand-in sees."""
    return term() if type(x) in (np.ndarray, np.float64) else 0.0


@pytest.mark.parametrize(
    ("term", "answer"),
    [
        (lambda x: 5 * x @ x, CENTRE / 6),
        # It is zero near the start, and matters only at the answer.
        (lambda x: np.sum(np.maximum(x - 1, 0) ** 2), np.minimum(CENTRE, (CENTRE + 1) / 2)),
    ],
)
def test_minimize_misses_no_term(term, answer):
    fun = lambda x: np.sum((x - CENTRE) ** 2) + only_for_numbers(x, lambda: term(x))
    result = minimize(fun, np.zeros(60))
    assert (result.success, result.fun) == (True, fun(result.x))
    assert result.x == pytest.approx(answer, abs=1e-5)


def test_a_wall_that_the_tape_misses_is_no_runaway():
    wall = lambda x: np.sum(np.maximum(x - 1, 0) ** 2)
    result = minimize(lambda x: only_for_numbers(x, lambda: wall(x)) - np.sum(x), np.zeros(60))
    assert result.success
    assert result.x == pytest.approx(np.full(60, 1.5), abs=1e-5)


@pytest.mark.parametrize("limit", [8, 12, 20])
def test_checking_the_tape_stays_within_the_budget(limit):
    calls = []
    fun = lambda x: calls.append(1) or np.sum(np.cosh(x - CENTRE) * np.arange(1, 61) ** 2)
    result = minimize(fun, np.zeros(60), maxfev=limit)
    assert (result.reason, result.derivatives) == (Reason.BUDGET, "tape")
    assert len(calls) <= result.nfev <= limit


@pytest.mark.filterwarnings("ignore:Covariance")
@pytest.mark.parametrize("sigma", [None, np.eye(21)])
@pytest.mark.parametrize(
    ("model", "start", "bounds"),
    [
        (lambda x, a, b: a + only_for_numbers(b, lambda: b * x), [1, 0], None),
        (lambda x, a, b: a - b * x + only_for_numbers(b, lambda: 2 * b * x), [1, 1], (0, 9)),
    ],
)
def test_a_fit_misses_no_term_that_vanishes_at_its_answer(model, start, bounds, sigma):
    y = 5 + 2 * X + 0.1 * np.sin(X)
    expected = pytest.approx(np.polyfit(X, y, 1)[::-1])
    assert curve_fit(model, X, y, start, sigma, bounds=bounds).x == expected
    assert fit_many(model, X, [y], start, bounds=bounds).x[0] == expected
    assert least_squares(lambda p: model(X, *p) - y, start, bounds=bounds).x == expected


@pytest.mark.parametrize("own_x", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, b: a + b * x,
        lambda x, a, b: a + b * np.asarray(x),
        lambda x, a, b: a + b * (x - x.mean()),
        lambda x, a, b: a + b * (x - np.median(x)),
        lambda x, a, b: a + b * (x - x[0]),
        lambda x, a, b: a + b * x / x.max(),
        lambda x, a, b: a / len(x) + b * x,
        lambda x, a, b: a + b * np.cumsum(np.ones_like(x)),
        lambda x, a, b: a * np.gradient(x) + b * x,
    ],
)
def test_omitted_points_are_omitted_from_the_model_too(model, own_x):
    random = np.random.default_rng(0)
    ys = 5 + 2 * X + random.normal(0, 0.1, (20, 21))
    ys[random.random(ys.shape) < 0.15] = np.nan
    many = fit_many(model, np.tile(X, (20, 1)) if own_x else X, ys, [1, 1], nan_policy="omit")
    for y, x, errors in zip(ys, many.x, many.stderr, strict=True):
        alone = curve_fit(model, X, y, [1, 1], nan_policy="omit")
        assert (*x, *errors) == pytest.approx((*alone.x, *alone.stderr.values()), rel=1e-5)
