"""The tape's values against NumPy's, and its derivatives against independent ones."""

import numpy as np
import pytest
import scipy.special as special

from osculate.tape.function import TracedFunction
from osculate.tape.library import special as special_rules
from osculate.tape.library import ufuncs
from osculate.tape.trace import Call

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run(model, x, parameters):
    """Return the values and the Jacobian that the tape gives."""
    x, parameters = np.asarray(x, float), np.array(parameters, float)
    tape = TracedFunction(Call(model, (x,), spread=True, output=x.shape), parameters, True, 1)
    assert tape.obstacle is None
    return tape.values(parameters), tape.jacobian(parameters)


def differences(model, x, parameters, step=1e-4):
    """Return the Jacobian by differences of fourth order."""

    def column(unit):
        at = lambda k: 1.0 * model(x, *(parameters + k * step * unit))
        return (8 * (at(1) - at(-1)) - at(2) + at(-2)) / (12 * step)

    return np.transpose([column(unit) for unit in np.eye(len(parameters))])


ANALYTIC_UNARY = [
    *(np.sin, np.cos, np.tanh, np.arctan, np.arcsinh, np.negative, np.square, special.erf),
    lambda u: np.exp(np.sin(u)),
    lambda u: np.log(1.5 + np.cos(u)),
    lambda u: np.sqrt(1 + u * u),
    lambda u: np.tanh(u) ** 7,
    lambda u: (2 + np.sin(u)) ** -3,
]
ANALYTIC_BINARY = [
    *(np.add, np.subtract, np.multiply),
    lambda u, v: u / (1 + v * v),
    lambda u, v: (1.5 + np.sin(u)) ** np.cos(v),
    lambda u, v: np.where(np.real(u) > np.real(v) + 0.01, u * v, u - v),
]


def random_model(seed):
    """Each step draws on any earlier ones, so that results are shared or left unused."""

    def model(x, *parameters):
        random, pool = np.random.default_rng(seed), [x, x[::-1], 0.7, *parameters]
        for _ in range(random.integers(3, 25)):
            u, v = (pool[k] for k in random.integers(len(pool), size=2))
            if random.random() < 0.4:
                pool.append(random.choice(ANALYTIC_UNARY)(u))
            else:
                pool.append(random.choice(ANALYTIC_BINARY)(u, v))
        return pool[-1] + pool[-2] * pool[-3] + x * parameters[0]

    return model


def test_random_expressions_match_numpy_and_complex_steps():
    for seed in range(300):
        random, model = np.random.default_rng(seed), random_model(seed)
        x, parameters = random.uniform(-2, 2, random.integers(1, 600)), random.normal(size=3)
        values, jacobian = run(model, x, parameters)
        expected = [model(x, *(parameters + 1e-30j * unit)).imag / 1e-30 for unit in np.eye(3)]
        np.testing.assert_allclose(values, model(x, *parameters), rtol=1e-11, atol=1e-11)
        np.testing.assert_allclose(jacobian.T, expected, rtol=1e-9, atol=1e-9)


LOGICAL = {"invert", "bitwise_and", "bitwise_or", "bitwise_xor"}  # NumPy takes no floats for these.
TABLES = ufuncs.SLOPES, ufuncs.SPELLED, special_rules.SLOPES, special_rules.SMOOTH
NAMES = {name for table in TABLES for names in table for name in names.split() if "." not in name}
NAMES -= LOGICAL | {"clip", "wofz"}
POSITIVE = "voigt_profile gammainc gammaincc betainc stdtr jv yv iv kv ive kve huber pseudo_huber"


@pytest.mark.parametrize("name", sorted(NAMES))
def test_every_function(name):
    function = getattr(np if isinstance(getattr(np, name, None), np.ufunc) else special, name)
    x = np.random.default_rng(1).uniform(-3, 3, 200)
    factors = [x, np.roll(x, 1), np.roll(x, 2)][: function.nin]
    if name in POSITIVE.split():
        factors = np.abs(factors) / (4 if name == "betainc" else 1)
    model = lambda x, *scales: function(*(s * f for s, f in zip(scales, factors, strict=True)))
    parameters = np.array([0.9, 1.1, 0.8])[: function.nin]
    values, jacobian = run(model, x, parameters)
    expected = 1.0 * model(x, *parameters)
    defined = np.isfinite(expected) if name == "betaln" else slice(None)
    np.testing.assert_allclose(values[defined], expected[defined], rtol=1e-12, atol=1e-14)
    coarse, fine = (differences(model, x, parameters, step) for step in (2e-4, 1e-4))
    smooth = abs(coarse - fine) <= 1e-8 * (1 + abs(fine))
    assert smooth.mean() > 0.1
    np.testing.assert_allclose(jacobian[smooth], fine[smooth], rtol=1e-7, atol=1e-7)

    # Second derivatives, against differences of the first.
    tape = TracedFunction(Call(model, (x,), spread=True), parameters, True, 2)
    weights = 1.0 * (smooth.all(axis=1) & np.isfinite(expected))
    gradient = lambda _, *p: tape.gradient(np.array(p), weights)
    expected = differences(gradient, None, parameters, 1e-5)
    np.testing.assert_allclose(tape.hessian(parameters, weights), expected, rtol=1e-6, atol=1e-6)


SPECIAL_VALUES = [0.0, 1.0, -1.0, 5e-324, 1e-310, 709.7, 710.0, -745.0, -746.0, 1e308, -1e308]


@pytest.mark.parametrize(
    "function", [np.exp, np.log, np.log1p, np.tanh, np.sin, np.cos, np.sqrt, np.abs, np.sign]
)
def test_elementary_functions_are_right_to_the_last_digits(function):
    random = np.random.default_rng(2)
    for x in (
        random.uniform(-750, 750, 5000),
        random.normal(size=5000) * 10.0 ** random.uniform(-300, 5, 5000),
        np.arange(-2000, 2000) * 250.5 * np.pi,  # Where sine or cosine nearly vanishes.
        random.normal(size=100) * 1e15,
        np.array([*SPECIAL_VALUES, np.inf, -np.inf, np.nan]),
    ):
        values = run(lambda x, a: function(a * x), x, [1.0])[0]
        np.testing.assert_allclose(values, function(x), rtol=7e-16, atol=5e-324)


@pytest.mark.parametrize("power", [*range(-17, 18), 0.5, -0.5, 2.5, 3.0, np.int64(5)])
def test_constant_powers_of_any_base(power):
    x = np.array([-2.5, -1.0, 0.0, 0.3, 4.0, np.nan])
    values, jacobian = run(lambda x, a: (a * x) ** power, x, [1.0])
    np.testing.assert_allclose(values, x**power, rtol=1e-14)
    finite = np.isfinite(x * x**power)
    np.testing.assert_allclose(jacobian[finite, 0], power * x[finite] ** power, rtol=1e-14)


@pytest.mark.parametrize(
    ("model", "values", "jacobian"),
    [
        (lambda x, a: x**a, [0, 1], [0, 0]),
        (lambda x, a: (x / a) ** (a / 4), [0, 0.5**0.5], [0, 0.5**0.5 * (np.log(0.5) - 1) / 4]),
        (lambda x, a: np.sqrt(a * x), [0, 2**0.5], [0, 0.5**1.5]),
        (lambda x, a: np.exp(-a / x), [0, np.exp(-2)], [0, -np.exp(-2)]),
        (lambda x, a: np.where(x > 0, np.log(a * x), a), [2, np.log(2)], [1, 0.5]),
        (lambda x, a: np.where(x > 0.5, np.sqrt(a * x - 1), 0), [0, 1], [0, 0.5]),
        (lambda x, a: np.maximum(a * x - 1, 0) ** 0.3, [0, 1], [0, 0.3]),
        (lambda x, a: special.expit(1000 * a * (2 * x - 1)), [0, 1], [0, 0]),
        (lambda x, a: np.tanh(1000 * a * (2 * x - 1)), [-1, 1], [0, 0]),
        (lambda x, a: np.sinc(a * x), [1, 0], [0, 0.5]),
        (lambda x, a: special.j1(a * x) * (1 - x), [0, 0], [0, 0]),
        (lambda x, a: special.xlogy(x, a * (2 * x - 1)), [0, np.log(2)], [0, 0.5]),
        (lambda x, a: np.logaddexp(np.log(a * x), np.log(x)), [-np.inf, np.log(3)], [0, 1 / 3]),
        (lambda x, a: np.hypot(a * x, x), [0, 5**0.5], [0, 2 / 5**0.5]),
        (lambda x, a: a * ((x < a) + (x > 1 / a)), [2, 2], [1, 1]),
        (lambda x, a: a * (~(x > 1 / a) | (x > a) & (x > 0)), [2, 0], [1, 0]),
    ],
)
def test_edges(model, values, jacobian):
    found = run(model, [0.0, 1.0], [2.0])
    np.testing.assert_allclose(found[0], values, atol=1e-15)
    np.testing.assert_allclose(found[1][:, 0], jacobian, atol=1e-15)


@pytest.mark.parametrize("function", [np.maximum, np.minimum, np.fmax, np.fmin, np.heaviside])
def test_nan_spreads_as_in_numpy(function):
    x, other = np.array([np.nan, 1, np.nan, 0]), np.array([1, np.nan, np.nan, 3])
    model = lambda x, a: function(a * x, other)
    np.testing.assert_array_equal(run(model, x, [2])[0], model(x, 2))


@pytest.mark.parametrize("widths", [(1, 0), (0, 1), (1, 1e-6), (1e-6, 1), (0.01, 0.02), (30, 5)])
def test_voigt_profile_from_gaussian_to_lorentzian(widths):
    x = np.linspace(-50, 50, 1001)
    expected = special.voigt_profile(x, *widths)
    values = run(special.voigt_profile, x, widths)[0]
    np.testing.assert_allclose(values, expected, rtol=1e-12, atol=1e-13 * expected.max())


@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (lambda x: np.log(1 / (1 + np.exp(-x))), -400.0, 1.0),
        (special.erfcx, 1e6, -1e-12 / np.sqrt(np.pi)),
        (special.erfcx, 31.0, 62 * special.erfcx(31.0) - 2 / np.sqrt(np.pi)),
        (special.log_ndtr, -1e7, 1e7),
        (special.ellipk, 0.0, np.pi / 8),
        (special.ellipe, 9e-5, (special.ellipe(9e-5) - special.ellipk(9e-5)) / 18e-5),
        (lambda x: special.ive(0, x), -2.0, special.i1e(-2.0) + special.i0e(-2.0)),
        (lambda order: special.jv(order, 2.0), 0.0, np.pi / 2 * special.y0(2.0)),
        (lambda x: x + np.sum(np.ones((2, 0)) @ (x * np.ones(3))[:0]), 1.0, 1.0),
    ],
)
def test_a_slope_at_an_awkward_point(function, x, slope):
    jacobian = run(lambda t, p: function(p) + t, [0.0], [x])[1]
    assert jacobian.item() == pytest.approx(slope, rel=1e-9, abs=0)
