"""Ways of writing a model: each is traced rightly, or else fitted as a black box."""

import contextlib
import functools
import math

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from scipy.optimize import approx_fprime

from osculate import curve_fit, least_squares

X = np.linspace(0.1, 4, 40)
TRUTH, START = np.array([2.03, 0.74]), [1.7, 0.8]
BUFFER = np.zeros(40)


def decay(x, a, b):
    return a * np.exp(-b * x)


def summed_in_place(x, a, b):
    total = np.zeros_like(x)
    for k in (1, 2):
        total += decay(x, a, k * b)
    return total


def reused_buffer(x, a, b):
    power = np.ones_like(x)
    total = a * power
    power *= x
    total = total + b * power
    power[:] = 0
    return total


def changed_under_another_name(x, a, b):
    y = a * x
    same, kept = y, y.copy()
    y += b
    np.sqrt(y, out=y)
    return same + kept


def number_is_not_changed_in_place(x, a, b):
    c = a
    c += b
    return a * x + c


def changed_through_a_view(x, a, b):
    y = a * x + b
    head = y[:10]
    head *= 2
    return y


def assigned(x, a, b):
    y = decay(x, a, b)
    y[y < 0.5] = 0.5
    y[x < 1] += b * x[x < 1]
    y[-3:] = a
    return y


def assigned_to_numbers(x, a, b):
    y = np.zeros_like(x)
    y[x < 2] = decay(x[x < 2], a, b)
    return y


def written_to_a_buffer(x, a, b):
    np.exp(-b * x, out=BUFFER)
    return a * (2 * BUFFER)


def tries_math(x, a, b):
    rate = START[1]
    with contextlib.suppress(Exception):
        rate = math.fabs(b)
    return decay(x, a, rate)


@functools.cache
def cached_shape(b):
    return np.exp(-b * X)


TRACED = {
    "summed in place": summed_in_place,
    "reused buffer": reused_buffer,
    "alias": changed_under_another_name,
    "number": number_is_not_changed_in_place,
    "assigned": assigned,
    "asarray of x": lambda x, a, b: decay(np.asarray(x, float), a, b),
    "sum": lambda x, a, b: sum(decay(x, a, k * b) for k in (1, 2)),
    "np.sum of a list": lambda x, a, b: np.sum([decay(x, a, k * b) for k in (1, 2)], axis=0),
    "sum over an axis": lambda x, a, b: decay(x[:, None], a, b * np.arange(3)).sum(axis=1),
    "mean of a stack": lambda x, a, b: np.stack([a * x, np.sin(b * x)]).mean(0),
    "array of parameters": lambda x, *p: np.exp(np.array(p))[0] * x + p[1],
    "matrix product": lambda x, a, b: np.exp(-b * np.outer(x, [1, 2])) @ [a, 1.0],
    "polyval": lambda x, *p: np.polyval(p, x),
    "first point": lambda x, a, b: a * (y := np.exp(-b * x)) / y[0],
    "reversed": lambda x, a, b: decay(x, a, b)[::-1] + b * x,
    "diff": lambda x, a, b: np.diff(decay(np.append(0, x), a, b)),
    "concatenate": lambda x, a, b: np.concatenate([a * x[:15], decay(x[15:], a, b)]),
    "transposed": lambda x, a, b: decay(x.reshape(5, 8), a, b).T.ravel(),
    "broadcast": lambda x, a, b: (np.sin(a * x[:5, None]) + b * x[:8]).flatten(),
    "column": lambda x, a, b: decay(x[:, None], a, b),
    "piecewise": lambda x, a, b: np.piecewise(x, [x < a], [lambda x: b * x, lambda x: b * a]),
    "select": lambda x, a, b: np.select([x < 1, x < a], [b, b * x], b * a),
    "clip": lambda x, a, b: np.clip(x, b, a) + x.clip(max=a) + (b * x).clip(1),
    "mask": lambda x, a, b: (x > 1) * a + (x > b).astype(float) * (x - b) ** 2,
    "pandas": lambda x, a, b: decay(pd.Series(x), a, b).to_numpy() + pd.Series(x) * a,
    "shape": lambda x, a, b: (y := a * x) / len(y) + b * np.ones_like(y) * y.shape[0],
    "view": changed_through_a_view,
    "assigned to numbers": assigned_to_numbers,
    "in a try": tries_math,
    "cache": lambda x, a, b: a * cached_shape(b),
    "branch": lambda x, a, b: decay(x, a, b) if b > 0 else x,
    "type test": lambda x, a, b: decay(x, a, b) * (1 if isinstance(a, float) else 2),
    "math": lambda x, a, b: math.exp(a) * x + b,
    "normalized": lambda x, a, b: a * (y := np.exp(-b * x)) / y.sum(),
    "hidden maximum": lambda x, a, b: a * (y := np.asarray(np.exp(-b * x))) / y.max(),
    "total of a list": lambda x, a, b: np.sum([b * x, b * x]) + a * x,
    "vectorize": np.vectorize(lambda x, a, b: a * x + b),
    "cumsum": lambda x, a, b: np.cumsum(decay(x, a, b)),
    "convolve": lambda x, a, b: np.convolve(decay(x, a, b), [1, 2, 1], "same"),
    "stats": lambda x, a, b: scipy.stats.norm.pdf(x, a, b),
    "complex inside": lambda x, a, b: abs(a / (1 + 1j * b * x)),
}
CALLED = {
    "out": written_to_a_buffer,
    "aligned by pandas": lambda x, a, b: a * pd.Series(x) + b * pd.Series(x**2, range(39, -1, -1)),
    "exact type": lambda x, a, b: decay(x, a, b) * (1 if type(a) is np.float64 else 2),
}


@pytest.mark.parametrize("name", TRACED | CALLED)
def test_model(name):
    model = (TRACED | CALLED)[name]
    flat = lambda p: np.ravel(model(X, *p)).copy()
    fit = curve_fit(model, X, flat(TRUTH), START, absolute_sigma=True)
    assert (fit.derivatives == "tape") == (name in TRACED)
    np.testing.assert_allclose(fit.x, TRUTH, rtol=1e-7)
    jacobian = approx_fprime(TRUTH, flat)
    np.testing.assert_allclose(fit.covariance, np.linalg.inv(jacobian.T @ jacobian), rtol=1e-4)


def test_a_random_model_is_not_frozen():
    random = np.random.default_rng(0)
    model = lambda x, a, b: decay(x, a, b) + 1e-8 * random.normal(size=len(x))
    fit = curve_fit(model, X, decay(X, *TRUTH), START)
    assert fit.derivatives != "tape"
    np.testing.assert_allclose(fit.x, TRUTH, rtol=1e-6)


Y = decay(X, *TRUTH) + 0.05 * np.random.default_rng(0).normal(size=40)
GROUPS, DESIGN = np.arange(40) % 2, np.vander(X, 4)


def unpacked(p):
    a, b, c, d = p
    return decay(X, a, b) + c + d * X - Y


def filled_in(p):
    residuals = np.zeros_like(p)
    residuals[0], residuals[1:] = p[0] - 2, p[1:] - p[:-1] ** 2
    return residuals


def scaled_in_place(p):
    q = p.copy()
    q[1:] *= 2
    return np.polyval(q, X) - Y


RESIDUALS = {
    "unpacked": unpacked,
    "filled in": filled_in,
    "in place": scaled_in_place,
    "list": lambda p: [p[0] - 1, 10 * (p[1] - p[0] ** 2), p[2] * p[3] - 2, p[3] - 1, 3.0],
    "array": lambda p: np.array([p[0] - 1, np.sin(p[1]), p[2] - p.sum(), p @ p - 5]),
    "vector": lambda p: np.exp(p) - np.arange(1, 5),
    "matrix": lambda p: DESIGN @ p - Y,
    "dot": lambda p: np.dot(np.sinh(p), DESIGN.T) - Y,
    "penalty": lambda p: np.concatenate([unpacked(p), 0.1 * p]),
    "append": lambda p: np.append(unpacked(p), p[2] - 1),
    "blocks": lambda p: np.hstack([decay(X, *p[:2]) - Y, (p[2] * X + p[3] - Y)[::2], [p[0], 1]]),
    "groups": lambda p: decay(X, p[:2][GROUPS], p[2:][GROUPS]) - Y,
    "terms": lambda p: np.sum(p[:2, None] * np.sin(p[2:, None] * X), axis=0) - np.sin(X) - Y,
    "pairs": lambda p: sum(a * np.cos(b * X) for a, b in p.reshape(2, 2)) - Y,
    "interleaved": lambda p: np.column_stack([p[0] * X + p[1] - Y, decay(X, *p[2:]) - Y]).ravel(),
    "unused array": lambda p: (p[0] * X, p - [1, 2, 3, 4])[1],
    "transposed": lambda p: np.array([p[0] * X + p[1] - Y, decay(X, *p[2:]) - Y]).T.ravel(),
}


@pytest.mark.parametrize("name", RESIDUALS)
def test_residual_function(name):
    function = RESIDUALS[name]
    result = least_squares(function, [1.5, 0.6, 0.4, 1.2])
    assert result.success
    assert result.derivatives == "tape"
    expected = approx_fprime(result.x, lambda p: np.array(function(p)))
    np.testing.assert_allclose(result.jac, expected, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(expected.T @ result.fun, 0, atol=1e-4)


def test_a_named_scheme_turns_tracing_off():
    seen = set()

    def model(x, a, b):
        seen.add(type(a))
        return decay(x, a, b)

    assert curve_fit(model, X, Y, START, jac="2-point").derivatives != "tape"
    assert seen == {np.float64}
