"""The functions of scipy.special: their slopes, or their spellings in simpler ones."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import scipy

from osculate.tape.library.complexes import Complex, follows_complex
from osculate.tape.library.ufuncs import Slope, called, smooth
from osculate.tape.recording.elementwise import frozen, select, times
from osculate.tape.recording.standin import StandIn, follows
from osculate.tape.recording.traced import Traced, traced
from osculate.tape.sweeps import operations as op

ROOT_PI, ROOT_TWO = math.sqrt(math.pi), math.sqrt(2)
LARGE_BETA = 100  # Above this sum, the gamma functions in a beta function may overflow.
# Central differences of eighth order, for slopes by a shape parameter, which have no closed form.
# With this step, relative to the scale on which the function changes, about 13 digits are right.
STENCIL, SHAPE_STEP = (4 / 5, -1 / 5, 4 / 105, -1 / 280), 0.02
ORDER_SCALE = 0.5  # A Bessel function changes by its own size over about so much of its order.
LARGE_ERFCX, SMALL_MODULUS = (
    30,
    1e-4,
)  # Beyond these, a series beats the direct form.
# After so many terms of the trigamma's sum, Euler and Maclaurin's series gives every digit.
DIRECT_TERMS, BERNOULLI = 10, (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
SMALL_EXPREL = 0.05  # Below this, eight terms of the series are exact.
WEIDEMAN_TERMS = 38  # Enough for 14 digits of a Voigt peak's height.
WEIDEMAN_REACH = math.sqrt(WEIDEMAN_TERMS / ROOT_TWO)  # L


def _bell(x: Any) -> Any:
    return np.exp(-0.5 * x * x) / (ROOT_TWO * ROOT_PI)


def _over(top: Any, x: Any) -> Any:
    """Return top/x for the Bessel functions of order one, which tend to x/2."""
    return select(x == 0, 0.5, top / x)


def _shape_scale(shape: Any) -> Any:
    return np.minimum(shape, np.sqrt(shape))


def _by_shape(name: str, which: int, scale: Callable[[Any], Any] = _shape_scale) -> Slope:
    """Return the slope by a parameter, given the scale on which the function changes with it."""

    def slope(*args_and_value: Any) -> Any:
        *args, _ = args_and_value
        shape = args[which]
        step = SHAPE_STEP * frozen(scale(shape))

        def at(offset: int) -> Any:
            return getattr(scipy.special, name)(
                *args[:which], shape + offset * step, *args[which + 1 :]
            )

        return sum(weight * (at(k) - at(-k)) for k, weight in enumerate(STENCIL, 1)) / step

    return slope


def _gamma_density(a: Any, x: Any) -> Any:
    return np.exp(scipy.special.xlogy(a - 1, x) - x - scipy.special.gammaln(a))


def _beta_density(a: Any, b: Any, x: Any) -> Any:
    return np.exp(
        scipy.special.xlogy(a - 1, x)
        + scipy.special.xlog1py(b - 1, -x)
        - scipy.special.betaln(a, b)
    )


def student_log_density(x: Any, df: Any) -> Any:
    scale = (
        scipy.special.gammaln(0.5 * df + 0.5)
        - scipy.special.gammaln(0.5 * df)
        - 0.5 * np.log(math.pi * df)
    )
    return scale - (0.5 * df + 0.5) * np.log1p(x * x / df)


def _bessel(name: str, first: float, second: float, own: float = 0.0) -> tuple[Slope, Slope]:
    """The slope by x is first·f(v - 1) + second·f(v + 1) + own·sign(x)·f(v)."""

    def slope(order: Any, x: Any, y: Any) -> Any:
        function, growth = getattr(scipy.special, name), own * np.sign(x) if own else 0.0
        return first * function(order - 1, x) + second * function(order + 1, x) + growth * y

    return _by_shape(name, 0, lambda order: ORDER_SCALE), slope


def _erfcx_slope(x: Any, y: Any) -> Any:
    """Far out, the terms of 2xy - 2/√π cancel, so its asymptotic series takes over."""
    u, series = 0.5 / (x * x), 1.0
    for k in range(13, 1, -2):
        series = 1 - k * u * series
    return select(x > LARGE_ERFCX, -u * series, ROOT_PI * x * y - 1) * (2 / ROOT_PI)


def _elliptic_slope(direct: Any, m: Any, first: float, second: float, third: float) -> Any:
    """Near m = 0 the direct form cancels, and the series π/8·(first + second·m + …) serves."""
    return select(abs(m) < SMALL_MODULUS, math.pi / 8 * (first + m * (second + m * third)), direct)


# The derivative of each function by each argument, from the arguments and the value y.
SLOPES: dict[str, Slope | tuple[Slope, ...]] = {
    "erf": lambda x, y: 2 / ROOT_PI * np.exp(-x * x),
    "erfc": lambda x, y: -2 / ROOT_PI * np.exp(-x * x),
    "erfcx": _erfcx_slope,
    "erfi": lambda x, y: 2 / ROOT_PI * np.exp(x * x),
    "erfinv": lambda x, y: ROOT_PI / 2 * np.exp(y * y),
    "erfcinv": lambda x, y: -ROOT_PI / 2 * np.exp(y * y),
    "dawsn": lambda x, y: 1 - 2 * x * y,
    "ndtr": lambda x, y: _bell(x),
    "ndtri": lambda x, y: 1 / _bell(y),
    "log_ndtr": lambda x, y: ROOT_TWO / ROOT_PI / scipy.special.erfcx(-x / ROOT_TWO),
    "gamma": lambda x, y: y * scipy.special.psi(x),
    "rgamma": lambda x, y: -y * scipy.special.psi(x),
    "gammaln": lambda x, y: scipy.special.psi(x),
    "loggamma": lambda x, y: scipy.special.psi(x),
    "psi": lambda x, y: _trigamma(x),
    "exp1": lambda x, y: -np.exp(-x) / x,
    "expi": lambda x, y: np.exp(x) / x,
    "j0": lambda x, y: -scipy.special.j1(x),
    "j1": lambda x, y: scipy.special.j0(x) - _over(y, x),
    "y0": lambda x, y: -scipy.special.y1(x),
    "y1": lambda x, y: scipy.special.y0(x) - y / x,
    "i0": lambda x, y: scipy.special.i1(x),
    "i1": lambda x, y: scipy.special.i0(x) - _over(y, x),
    "i0e": lambda x, y: scipy.special.i1e(x) - np.sign(x) * y,
    "i1e": lambda x, y: scipy.special.i0e(x) - _over(y, x) - np.sign(x) * y,
    "k0": lambda x, y: -scipy.special.k1(x),
    "k1": lambda x, y: -scipy.special.k0(x) - y / x,
    "k0e": lambda x, y: y - scipy.special.k1e(x),
    "k1e": lambda x, y: y - scipy.special.k0e(x) - y / x,
    "ellipk": lambda m, y: _elliptic_slope(
        (scipy.special.ellipe(m) / (1 - m) - y) / (2 * m), m, 1, 9 / 8, 75 / 64
    ),
    "ellipe": lambda m, y: _elliptic_slope(
        (y - scipy.special.ellipk(m)) / (2 * m), m, -1, -3 / 8, -15 / 64
    ),
    "jv": _bessel("jv", 0.5, -0.5),
    "yv": _bessel("yv", 0.5, -0.5),
    "iv": _bessel("iv", 0.5, 0.5),
    "kv": _bessel("kv", -0.5, -0.5),
    "ive": _bessel("ive", 0.5, 0.5, -1.0),
    "kve": _bessel("kve", -0.5, -0.5, 1.0),
    "gammainc": (_by_shape("gammainc", 0), lambda a, x, y: _gamma_density(a, x)),
    "gammaincc": (_by_shape("gammaincc", 0), lambda a, x, y: -_gamma_density(a, x)),
    "betainc": (
        *(_by_shape("betainc", which) for which in (0, 1)),
        lambda a, b, x, y: _beta_density(a, b, x),
    ),
    "stdtr": (_by_shape("stdtr", 0), lambda df, x, y: np.exp(student_log_density(x, df))),
    "owens_t": (
        lambda h, a, y: -_bell(h) * (scipy.special.ndtr(a * h) - 0.5),
        lambda h, a, y: _bell(h) * _bell(a * h) / (1 + a * a),
    ),
}


@smooth
def _trigamma(x: Any) -> Any:
    """Return Σ 1/(x + k)², of which SciPy has no form that a kernel can call."""
    is_negative = x < 0
    z = select(is_negative, 1 - x, x)
    inverse = 1 / (z + DIRECT_TERMS)
    series = 0.0
    for weight in BERNOULLI[::-1]:
        series = (series + weight) * (inverse * inverse)
    tail = inverse * (1 + 0.5 * inverse + series)
    total = tail + sum(1 / (z + k) ** 2 for k in range(DIRECT_TERMS))
    return select(is_negative, (math.pi / np.sin(math.pi * x)) ** 2 - total, total)


def _beta(a: Any, b: Any) -> Any:
    direct = scipy.special.gamma(a) * scipy.special.gamma(b) / scipy.special.gamma(a + b)
    return select(
        (a > 0) & (b > 0) & (a + b > LARGE_BETA), np.exp(scipy.special.betaln(a, b)), direct
    )


def _box_cox(logarithm: Any, power: Any) -> Any:
    return logarithm * scipy.special.exprel(power * logarithm)


def _exprel(x: Any) -> Any:
    """Near zero, expm1(x)/x is right, but its slope is not."""
    series = 1.0
    for k in range(9, 1, -1):
        series = 1 + series * x / k
    return select(abs(x) < SMALL_EXPREL, series, np.expm1(x) / x)


def _relative_entropy(x: Any, y: Any) -> Any:
    inside = select((x > 0) & (y > 0), x * np.log(x / y), math.inf)
    return select((x == 0) & (y >= 0), 0.0, inside)


@cache
def _weideman_coefficients() -> list[float]:
    """Return those of the polynomial p, the highest first."""
    terms = WEIDEMAN_TERMS
    angles = np.arange(1 - 2 * terms, 2 * terms) * math.pi / (2 * terms)
    squares = (WEIDEMAN_REACH * np.tan(angles / 2)) ** 2
    waves = np.cos(np.outer(np.arange(terms, 0, -1), angles))
    return (waves @ (np.exp(-squares) * (WEIDEMAN_REACH**2 + squares)) / (4 * terms)).tolist()


def _remainder(linear: Traced, constant: Traced) -> list[Traced]:
    """Divide p by Z² - linear·Z - constant. There are many terms, so this works on bare rows."""
    tape, first, second = linear.tape, linear.whole(), constant.whole()
    slope, offset, *rest = map(tape.constant, _weideman_coefficients())
    for coefficient in rest:
        new_slope = tape.emit(op.TIMES_ADD, first, slope, offset)
        slope, offset = new_slope, tape.emit(op.TIMES_ADD, second, slope, coefficient)
    return [traced(tape, row, linear.shape) for row in (slope, offset)]


def _scaled_faddeeva(x: Any, y: Any, scale: Any) -> tuple[Any, Any]:
    """Return the parts of w(z)/s at z = (x + iy)/s, for y ≥ 0. The scale s may be zero.

    Weideman (1994), Computation of the complex error function: with Z = (L + iz)/(L - iz),
    w(z) = 2p(Z)/(L - iz)² + 1/(√π(L - iz)).
    """
    width = WEIDEMAN_REACH * scale + y
    inverse = 1 / (width * width + x * x)
    real, imaginary = width * inverse, x * inverse  # 1/(s(L - iz))
    reach = 2 * WEIDEMAN_REACH * scale
    u, v = reach * real - 1, reach * imaginary  # Z
    # Dividing p by the real quadratic with the root Z leaves p(Z) = slope·Z + offset.
    slope, offset = _remainder(2 * u, -(u * u + v * v))
    p, q = (slope * u + offset) * (2 * scale), slope * v * (2 * scale)
    p, q = p * real - q * imaginary + 1 / ROOT_PI, p * imaginary + q * real
    return p * real - q * imaginary, p * imaginary + q * real


def _voigt_profile(x: Any, sigma: Any, gamma: Any) -> Any:
    value = _scaled_faddeeva(x, gamma, ROOT_TWO * sigma)[0] / ROOT_PI
    return select((sigma >= 0) & (gamma >= 0), value, math.nan)


@follows_complex("wofz")
@smooth
def _faddeeva(z: Any) -> Complex:
    """Below the real axis, w(z) = 2exp(-z²) - w(-z)."""
    x, y = z.pair if isinstance(z, Complex) else (z, 0.0)
    is_below = y < 0
    real, imaginary = _scaled_faddeeva(x, select(is_below, -y, y), 1.0)
    if isinstance(is_below, StandIn) or np.any(is_below):
        height, angle = 2 * np.exp(y * y - x * x), select(is_below, -2 * x * y, 0.0)
        real = select(is_below, height * np.cos(angle) - real, real)
        imaginary = imaginary + select(is_below, height * np.sin(angle), 0.0)
    return Complex(real, imaginary)


SMOOTH: dict[str, Callable[..., Any]] = {
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "log_expit": lambda x: -np.logaddexp(0.0, -x),
    "scipy.special.softplus": lambda x: np.logaddexp(0.0, x),
    "logit": lambda x: np.log(x / (1 - x)),
    "xlogy": lambda x, y: times(x, np.log(y)),
    "xlog1py": lambda x, y: times(x, np.log1p(y)),
    "entr": lambda x: select(x < 0, -math.inf, -times(x, np.log(x))),
    "rel_entr": _relative_entropy,
    "kl_div": lambda x, y: _relative_entropy(x, y) - x + y,
    "betaln": lambda a, b: (
        scipy.special.gammaln(a) + scipy.special.gammaln(b) - scipy.special.gammaln(a + b)
    ),
    "beta": _beta,
    "exprel": _exprel,
    "boxcox": lambda x, power: _box_cox(np.log(x), power),
    "boxcox1p": lambda x, power: _box_cox(np.log1p(x), power),
    "huber": lambda d, r: select(abs(r) <= d, 0.5 * r * r, d * (abs(r) - 0.5 * d)),
    "pseudo_huber": lambda d, r: r * r / (1 + np.sqrt(1 + (r / d) ** 2)),
    "voigt_profile": _voigt_profile,
    "wofz": _faddeeva,
    "numpy.i0": lambda x: scipy.special.i0(x),
}

for _name, _spelling in SMOOTH.items():
    follows(_name, "elementwise")(smooth(_spelling))
for _name, _slopes in SLOPES.items():
    _slopes = _slopes if isinstance(_slopes, tuple) else (_slopes,)
    follows(_name, "elementwise")(smooth(partial(called, _name, _slopes)))
