"""NumPy's and SciPy's elementwise functions, each spelled in the tape's few operations."""

import math
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import scipy.special as special

from osculate.compiled.intrinsics import cython_address
from osculate.tape import interpreter as op
from osculate.tape import layout
from osculate.tape.elementary import SCALAR_FUNCTIONS
from osculate.tape.recorder import Recorder, Untraceable
from osculate.tape.voigt import VOIGT

ROOT_PI = math.sqrt(math.pi)
MOST_MULTIPLIED = (
    16  # Whole powers up to this are products, which are fast for a negative base too.
)


def _power(tape: Recorder, base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float | np.integer):
        if exponent == 2:
            return base * base
        if exponent == 1:
            return base.copy()
        if exponent == 0.5:
            return _unary(op.SQRT, tape, base)
        if exponent in range(3, MOST_MULTIPLIED + 1):
            even = _power(tape, base * base, exponent // 2)
            return even * base if exponent % 2 else even
        if exponent == -0.5 or exponent in range(-MOST_MULTIPLIED, 0):
            return 1.0 / _power(tape, base, -exponent)
    return tape.apply(op.POWER, base, exponent)


def _unary(operation: int, tape: Recorder, x: Any) -> Any:
    return tape.emit(operation, x.row, x.row, x.row)


def _clip(tape: Recorder, x: Any, a_min: Any = None, a_max: Any = None, **limits: Any) -> Any:
    lower, upper = limits.pop("min", a_min), limits.pop("max", a_max)
    if limits:
        tape.refuse()
    x = tape.node(x) if lower is None else np.maximum(tape.node(x), lower)
    return x if upper is None else np.minimum(x, upper)


def _select(tape: Recorder, condlist: Any, choicelist: Any, default: Any = 0.0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = tape.select(condition, choice, default)
    return default


def _piecewise(tape: Recorder, x: Any, condlist: Any, funclist: Any, *args: Any) -> Any:
    """Compute each piece at every point, where NumPy gives it only its own."""
    conditions = condlist if isinstance(condlist, list | tuple) else [condlist]
    pieces = [piece(tape.node(x), *args) if callable(piece) else piece for piece in funclist]
    default = pieces.pop() if len(pieces) > len(conditions) else 0.0
    return _select(tape, conditions[::-1], pieces[::-1], default)


@cache
def _function_number(name: str) -> int:
    """Return the interpreter's number for a function, or the address of SciPy's real version."""
    if name in SCALAR_FUNCTIONS:
        return SCALAR_FUNCTIONS.index(name)
    from scipy.special import cython_special

    for symbol, capsule in cython_special.__pyx_capi__.items():
        named = symbol.removeprefix("__pyx_fuse_").lstrip("0123456789") == name
        if named and '"double (double, int __pyx_skip_dispatch)"' in repr(capsule):
            return int(cython_address(cython_special.__name__, symbol))
    raise Untraceable


def _call(name: str, x: Any) -> Any:
    return x.tape.emit(op.CALL, x.row, x.row, _function_number(name))


def _chained(name: str, slope: Callable[..., Any], tape: Recorder, x: Any) -> Any:
    value = _call(name, x)
    return tape.emit(op.CHAIN, x.row, value.row, tape.row(slope(x, value)))


def _log_add_exp(a: Any, b: Any) -> Any:
    larger, gap = np.where(a >= b, a, b), np.where(a >= b, b - a, a - b)
    return np.where(larger == -math.inf, larger, larger + np.log1p(np.exp(gap)))


def _beta(a: Any, b: Any) -> Any:
    direct = special.gamma(a) * special.gamma(b) / special.gamma(a + b)
    return np.where((a > 0) & (b > 0) & (a + b > 100), np.exp(special.betaln(a, b)), direct)


def _arctan2(y: Any, x: Any) -> Any:
    turn = np.where(y < 0, -math.pi, math.pi)
    shallow, steep = np.arctan(y / x) + (x < 0) * turn, 0.5 * turn - np.arctan(x / y)
    return np.where((x == 0) & (y == 0), 0.0, np.where(abs(y) <= abs(x), shallow, steep))


def _sinc(x: Any) -> Any:
    angle = math.pi * x
    series = 1 - angle**2 / 6 * (1 - angle**2 / 20 * (1 - angle**2 / 42))
    return np.where(abs(angle) < 0.02, series, np.sin(angle) / angle)


def _truth(x: Any) -> Any:
    return x if x.dtype == bool else x != 0


def _bell(x: Any) -> Any:
    return np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _over(top: Any, x: Any) -> Any:
    """Return top/x for the Bessel functions of order one, which tend to x/2."""
    return np.where(x == 0, 0.5, top / x)


# The derivative of each function that a library evaluates, from its argument x and its value y.
SLOPES: dict[str, Callable[[Any, Any], Any]] = {
    "sin": lambda x, y: _call("cos", x),
    "cos": lambda x, y: -_call("sin", x),
    "tan": lambda x, y: 1 + y * y,
    "arcsin": lambda x, y: (1 - x * x) ** -0.5,
    "arccos": lambda x, y: -((1 - x * x) ** -0.5),
    "arctan": lambda x, y: 1 / (1 + x * x),
    "sinh": lambda x, y: _call("cosh", x),
    "cosh": lambda x, y: _call("sinh", x),
    "tanh": lambda x, y: 4 / (2 + (e := np.exp(2 * x)) + 1 / e),
    "arcsinh": lambda x, y: (x * x + 1) ** -0.5,
    "arccosh": lambda x, y: (x * x - 1) ** -0.5,
    "arctanh": lambda x, y: 1 / (1 - x * x),
    "log1p": lambda x, y: 1 / (1 + x),
    "expm1": lambda x, y: np.exp(x),
    "cbrt": lambda x, y: 1 / (3 * y * y),
    "erf": lambda x, y: 2 / ROOT_PI * np.exp(-x * x),
    "erfc": lambda x, y: -2 / ROOT_PI * np.exp(-x * x),
    "erfcx": lambda x, y: 2 * x * y - 2 / ROOT_PI,
    "erfinv": lambda x, y: ROOT_PI / 2 * np.exp(y * y),
    "dawsn": lambda x, y: 1 - 2 * x * y,
    "ndtr": lambda x, y: _bell(x),
    "ndtri": lambda x, y: 1 / _bell(y),
    "log_ndtr": lambda x, y: np.exp(-0.5 * x * x - y) / math.sqrt(2 * math.pi),
    "gamma": lambda x, y: y * _call("psi", x),
    "gammaln": lambda x, y: _call("psi", x),
    "exp1": lambda x, y: -np.exp(-x) / x,
    "expi": lambda x, y: np.exp(x) / x,
    "j0": lambda x, y: -_call("j1", x),
    "j1": lambda x, y: _call("j0", x) - _over(y, x),
    "y0": lambda x, y: -_call("y1", x),
    "y1": lambda x, y: _call("y0", x) - y / x,
    "i0": lambda x, y: _call("i1", x),
    "i1": lambda x, y: _call("i0", x) - _over(y, x),
    "i0e": lambda x, y: _call("i1e", x) - np.sign(x) * y,
    "i1e": lambda x, y: _call("i0e", x) - _over(y, x) - np.sign(x) * y,
    "k0": lambda x, y: -_call("k1", x),
    "k1": lambda x, y: -_call("k0", x) - y / x,
}

# Functions that are written in terms of others.
SPELLED: dict[str, Callable[..., Any]] = {
    "negative": lambda x: -x,
    "positive": lambda x: +x,
    "conjugate": lambda x: +x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "absolute": lambda x: np.where(x < 0, -x, x),
    "fabs": abs,
    "sign": lambda x: np.where(x == x, (x > 0) - (x < 0), x),
    "heaviside": lambda x, middle: np.where(x == 0, middle, 0.5 + 0.5 * np.sign(x)),
    "copysign": lambda x, sign: np.where(sign < 0, -abs(x), abs(x)),
    "floor": partial(_call, "floor"),
    "rint": partial(_call, "rint"),
    "ceil": lambda x: -np.floor(-x),
    "remainder": lambda x, period: x - period * np.floor(x / period),
    "exp2": lambda x: np.exp(x * math.log(2)),
    "exp10": lambda x: np.exp(x * math.log(10)),
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "hypot": lambda x, y: np.sqrt(x * x + y * y),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "radians": np.deg2rad,
    "degrees": np.rad2deg,
    "arctan2": _arctan2,
    "logaddexp": _log_add_exp,
    "maximum": lambda a, b: np.where((a >= b) | (a != a), a, b),
    "minimum": lambda a, b: np.where((a <= b) | (a != a), a, b),
    "fmax": lambda a, b: np.where((a >= b) | (b != b), a, b),
    "fmin": lambda a, b: np.where((a <= b) | (b != b), a, b),
    "isnan": lambda x: x != x,
    "isfinite": lambda x: abs(x) < math.inf,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: _truth(a) * _truth(b),
    "logical_or": lambda a, b: _truth(a) + _truth(b),
    "invert": np.logical_not,
    "bitwise_and": np.logical_and,
    "bitwise_or": np.logical_or,
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "log_expit": lambda x: -np.logaddexp(0.0, -x),
    "logit": lambda x: np.log(x / (1 - x)),
    "xlogy": lambda x, y: np.where((x == 0) & (y <= 0), 0.0, x * np.log(y)),
    "betaln": lambda a, b: special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b),
    "beta": _beta,
}


def _binary(operation: int, swap: bool = False) -> Callable[..., Any]:
    if swap:
        return lambda tape, a, b: tape.apply(operation, b, a)
    return lambda tape, a, b: tape.apply(operation, a, b)


def _spelled(spelling: Callable[..., Any], tape: Recorder, *inputs: Any) -> Any:
    return spelling(*(one if type(one) is tape.stand_in else np.asanyarray(one) for one in inputs))


def _polyval(tape: Recorder, coefficients: Any, x: Any) -> Any:
    x = tape.node(x)
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients)


# How NumPy's functions are recorded, by name. Each takes the recorder, then NumPy's arguments.
UFUNCS: dict[str, Callable[..., Any]] = {
    name: partial(_chained, name, slope) for name, slope in SLOPES.items()
}
UFUNCS.update({name: partial(_spelled, spelling) for name, spelling in SPELLED.items()})
UFUNCS.update(
    add=_binary(op.ADD),
    subtract=_binary(op.SUBTRACT),
    multiply=_binary(op.MULTIPLY),
    divide=_binary(op.DIVIDE),
    less=_binary(op.LESS),
    less_equal=_binary(op.LESS_EQUAL),
    greater=_binary(op.LESS, swap=True),
    greater_equal=_binary(op.LESS_EQUAL, swap=True),
    equal=_binary(op.EQUAL),
    not_equal=lambda tape, a, b: tape.apply(op.EQUAL, a, b) == 0,
    exp=partial(_unary, op.EXP),
    log=partial(_unary, op.LOG),
    sqrt=partial(_unary, op.SQRT),
    power=_power,
    float_power=_power,
    matmul=layout.product,
    clip=_clip,
    voigt_profile=lambda tape, *inputs: tape.emit(VOIGT, *map(tape.row, inputs)),
)
FUNCTIONS: dict[str, Callable[..., Any]] = layout.FUNCTIONS | {
    "where": Recorder.select,
    "select": _select,
    "piecewise": _piecewise,
    "clip": _clip,
    "sinc": partial(_spelled, _sinc),
    "polyval": _polyval,
    "i0": UFUNCS["i0"],
    "real": lambda tape, x: x,
}
