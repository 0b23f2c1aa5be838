"""NumPy's elementwise functions, each spelled in the tape's few operations."""

import math
from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any

import numpy as np

from osculate.tape.obstacles import Untraceable, describe
from osculate.tape.recording.elementwise import (
    apply,
    chained,
    frozen,
    is_boolean,
    select,
    tape_of,
    times,
)
from osculate.tape.recording.standin import StandIn, follow, follows, open_tape, operand
from osculate.tape.recording.traced import UNARY, Mask, Traced, traced
from osculate.tape.sweeps import operations as op
from osculate.tape.sweeps.elementary import OWN_FUNCTIONS

# Whole powers up to this are products, which are fast for a negative base too.
MOST_MULTIPLIED = 16
SMALL_SINC = 0.02  # Below this angle, three terms of the series are exact, and have a slope.
ROUNDED = "Rounding to some digits leaves no slope. Round only the answer."
Slope = Callable[..., Any]


def smooth(record: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a rule whose comparisons only choose between forms of one smooth function."""

    @wraps(record)
    def call(*args: Any, **options: Any) -> Any:
        tape = open_tape(args) or tape_of(*options.values())
        had_kinks = tape.has_kinks
        result = record(*args, **options)
        tape.has_kinks = had_kinks
        return result

    return call


def called(name: str, slopes: tuple[Slope, ...], *args: Any) -> Any:
    """Record a function that a library evaluates. Each slope takes its arguments and its value."""
    tape = tape_of(*args)
    if name in OWN_FUNCTIONS:
        number = OWN_FUNCTIONS.index(name)
    else:
        tape.calls += [name] * (name not in tape.calls)
        number = len(OWN_FUNCTIONS) + tape.calls.index(name)
    value = apply(op.CALL, *args, function=number)
    if not (tape.order and slopes):
        return value
    tape.order -= 1  # A slope needs one derivative fewer.
    try:
        y = called(name, slopes, *args) if tape.order else value
        for x, slope in zip(args, slopes, strict=True):
            value = chained(value, x, slope(*args, y)) if isinstance(x, StandIn) else value
    finally:
        tape.order += 1
    return value


def power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float | np.integer):
        if exponent == 0:
            return times(base, 0.0) + 1.0
        if exponent == 1:
            return 1.0 * base
        if exponent == 0.5:
            return np.sqrt(base)
        if exponent in range(2, MOST_MULTIPLIED + 1):
            even = base * base if exponent < 4 else power(base * base, exponent // 2)
            return even * base if exponent % 2 else even
        if exponent == -0.5 or exponent in range(-MOST_MULTIPLIED, 0):
            return 1.0 / power(base, -exponent)
    return apply(
        op.POWER, base, exponent, np.log(base if isinstance(base, StandIn) else 1.0 * base)
    )


def _add(a: Any, b: Any) -> Any:
    total = apply(op.ADD, a, b)
    return _compare(op.LESS, 0.0, total) if is_boolean(a) and is_boolean(b) else total


def _multiply(a: Any, b: Any) -> Any:
    return apply(op.MULTIPLY, a, b, kind=Mask if is_boolean(a) and is_boolean(b) else Traced)


def _compare(operation: int, a: Any, b: Any) -> Any:
    tape_of(a, b).has_kinks = True
    return apply(operation, a, b, kind=Mask)


def negated(x: Any) -> Any:
    return apply(op.EQUAL, x, 0.0, kind=Mask)


def _equal(a: Any, b: Any) -> Any:
    return _compare(op.EQUAL, a, b)


def truth(x: Any) -> Any:
    if is_boolean(x):
        return x
    return negated(_equal(x, 0.0)) if isinstance(x, StandIn) else x != 0


def _is_nan(x: Any) -> Any:
    return negated(apply(op.EQUAL, x, x)) if isinstance(x, StandIn) else np.isnan(x)


def _extreme(operation: int, a: Any, b: Any) -> Any:
    tape_of(a, b).has_kinks = True
    return apply(operation, a, b, kind=Mask if is_boolean(a) and is_boolean(b) else Traced)


def _extreme_but_for_nan(operation: int, a: Any, b: Any) -> Any:
    return select(_is_nan(a), b, select(_is_nan(b), a, _extreme(operation, a, b)))


def _rounded(name: str, x: Any) -> Any:
    x.tape.has_kinks = True
    return called(name, (), x)


def _round(x: Any, decimals: int = 0) -> Any:
    if not decimals:
        return np.rint(x)
    rounded = smooth(np.rint)(x * 10.0**decimals) / 10.0**decimals
    row = x.tape.emit(op.FREEZE, rounded.whole())
    x.tape.for_display[row] = describe("", ROUNDED)
    return traced(x.tape, row, rounded.shape)


def _log1p(x: Any) -> Any:
    """The second term puts back what rounding took from 1 + x."""
    rounded = 1.0 + x
    inverse = 1.0 / rounded
    return chained(frozen(np.log(rounded) + times(x - (rounded - 1.0), inverse)), x, inverse)


@smooth
def _log_add_exp(a: Any, b: Any) -> Any:
    larger, smaller = apply(op.MAXIMUM, a, b), apply(op.MINIMUM, b, a)  # A tie gives both a share.
    total = larger + _log1p(np.exp(smaller - larger))
    return select(apply(op.EQUAL, larger, -math.inf), larger, total)


@smooth
def _arctan2(y: Any, x: Any) -> Any:
    turn = select(y < 0, -math.pi, math.pi)
    is_shallow = abs(y) <= abs(x)
    angle = np.arctan(times(select(is_shallow, y, x), 1.0 / select(is_shallow, x, y)))
    return select(is_shallow, angle + (x < 0) * turn, 0.5 * turn - angle)


@smooth
def _sinc(x: Any) -> Any:
    angle = math.pi * x
    series = 1 - angle**2 / 6 * (1 - angle**2 / 20 * (1 - angle**2 / 42))
    return select(abs(angle) < SMALL_SINC, series, np.sin(angle) / angle)


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    lower, upper = a_min if min is None else min, a_max if max is None else max
    x = 1.0 * x if lower is None else np.maximum(x, lower)
    return x if upper is None else np.minimum(x, upper)


def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    largest = np.finfo(float).max
    x = select(x > largest, largest if posinf is None else posinf, x)
    x = select(x < -largest, -largest if neginf is None else neginf, x)
    return select(_is_nan(x), nan, x)


def _is_close(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return abs(a - b) <= atol + rtol * abs(b)


# The derivative of each function that is not an operation, from its argument x and its value y.
SLOPES: dict[str, Slope] = {
    "tan": lambda x, y: 1 + y * y,
    "arcsin": lambda x, y: 1 / np.sqrt(1 - x * x),
    "arccos": lambda x, y: -1 / np.sqrt(1 - x * x),
    "arctan": lambda x, y: 1 / (1 + x * x),
    "sinh": lambda x, y: np.cosh(x),
    "cosh": lambda x, y: np.sinh(x),
    "tanh": lambda x, y: 4 / (2 + (e := np.exp(2 * x)) + 1 / e),
    "arcsinh": lambda x, y: 1 / np.sqrt(x * x + 1),
    "arccosh": lambda x, y: 1 / np.sqrt(x * x - 1),
    "arctanh": lambda x, y: 1 / (1 - x * x),
    "expm1": lambda x, y: np.exp(x),
    "cbrt": lambda x, y: 1 / (3 * y * y),
}

SPELLED: dict[str, Callable[..., Any]] = {
    **{ufunc.__name__: partial(apply, operation) for ufunc, operation in UNARY.items()},
    "add": _add,
    "subtract": partial(apply, op.SUBTRACT),
    "multiply": _multiply,
    "divide": partial(apply, op.DIVIDE),
    "power float_power": power,
    "negative": lambda x: -1.0 * x,
    "positive conjugate": lambda x: 1.0 * x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "exp2": lambda x: np.exp(x * math.log(2)),
    "exp10": lambda x: np.exp(x * math.log(10)),
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "log1p": _log1p,
    "logaddexp": _log_add_exp,
    "logaddexp2": lambda a, b: _log_add_exp(a * math.log(2), b * math.log(2)) / math.log(2),
    "hypot": lambda x, y: np.sqrt(x * x + y * y),
    "deg2rad radians": lambda x: x * (math.pi / 180),
    "rad2deg degrees": lambda x: x * (180 / math.pi),
    "arctan2": _arctan2,
    "numpy.sinc": _sinc,
    "numpy.angle": lambda x, deg=False: select(x < 0, 180.0 if deg else math.pi, 0.0),
    # Those with kinks and steps.
    "absolute fabs": lambda x: _extreme(op.MAXIMUM, x, -x),
    "sign": lambda x: select(_is_nan(x), x, 1.0 * (x > 0) - (x < 0)),
    "heaviside": lambda x, middle: select(negated(x), middle, 0.5 + 0.5 * np.sign(x)),
    "copysign": lambda x, sign: select(sign < 0, -abs(x), abs(x)),
    "floor": partial(_rounded, "floor"),
    "rint": partial(_rounded, "rint"),
    "ceil": lambda x: -np.floor(-x),
    "trunc numpy.fix": lambda x: np.copysign(np.floor(abs(x)), frozen(x)),
    "numpy.round numpy.around": _round,
    "floor_divide": lambda x, period: np.floor(x / period),
    "remainder": lambda x, period: x - period * np.floor(x / period),
    "fmod": lambda x, period: x - period * np.trunc(x / period),
    "maximum": partial(_extreme, op.MAXIMUM),
    "minimum": partial(_extreme, op.MINIMUM),
    "fmax": partial(_extreme_but_for_nan, op.MAXIMUM),
    "fmin": partial(_extreme_but_for_nan, op.MINIMUM),
    "clip numpy.clip": _clip,
    "numpy.where": lambda mask, *sides: select(mask, *sides) if sides else np.nonzero(mask),
    "numpy.nan_to_num": smooth(_nan_to_num),
    # Those that give booleans.
    "less": partial(_compare, op.LESS),
    "less_equal": partial(_compare, op.LESS_EQUAL),
    "greater": lambda a, b: _compare(op.LESS, b, a),
    "greater_equal": lambda a, b: _compare(op.LESS_EQUAL, b, a),
    "equal": _equal,
    "not_equal": lambda a, b: negated(_equal(a, b)),
    "numpy.isclose": _is_close,
    "isnan": _is_nan,
    "isfinite": smooth(lambda x: abs(x) < math.inf),
    "isinf": lambda x: apply(op.EQUAL, smooth(abs)(x), math.inf, kind=Mask),
    "logical_not invert": lambda x: negated(truth(x)),
    "logical_and bitwise_and": lambda a, b: _multiply(truth(a), truth(b)),
    "logical_or bitwise_or": lambda a, b: _add(truth(a), truth(b)),
    "logical_xor bitwise_xor": lambda a, b: truth(a) != truth(b),
}

for _names, _spelling in SPELLED.items():
    follows(_names, "elementwise")(_spelling)
for _name, _slope in SLOPES.items():
    follows(_name, "elementwise")(partial(called, _name, (_slope,)))


@follows("numpy.astype", "general")
def _as_type(x: Any, dtype: Any, copy: bool = True) -> Any:
    dtype = np.dtype(dtype)
    if dtype == bool:
        return x != 0 if x.dtype.kind == "c" else truth(x)
    if dtype == complex:
        return x + 0j
    if dtype == float or (x.dtype == bool and dtype.kind in "if"):
        return 1.0 * x.real
    if dtype.kind not in "iu":
        raise Untraceable("The tape computes in float64. Keep the function's values in it too.")
    return np.trunc(x).fixed().astype(dtype)


@follows("numpy.select", "joining")
def _select_first(condlist: Any, choicelist: Any, default: Any = 0.0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = np.where(condition, choice, default)
    return default


@follows("numpy.piecewise", "creating")
def _piecewise(tape: Any, x: Any, condlist: Any, funclist: Any, *args: Any) -> Any:
    """Compute each piece at every point, where NumPy gives it only its own."""
    x, conditions = operand(tape, x), condlist if type(condlist) in (list, tuple) else [condlist]
    is_defined = np.ndim(conditions[0]) == np.ndim(x)
    pieces = [piece(x.copy(), *args) if callable(piece) else piece for piece in funclist]
    if not (is_defined and open_tape([x, conditions, pieces])):
        raise Untraceable
    default = pieces.pop() if len(pieces) > len(conditions) else 0.0
    return _select_first(conditions[::-1], pieces[::-1], default)


@follows("numpy.polyval", "general")
def _polyval(p: Any, x: Any) -> Any:
    first, *rest = p
    return reduce(lambda total, term: total * x + term, rest, first if rest else first + 0.0 * x)


@follows("numpy.polynomial.polyval", "general")
def _rising_polyval(x: Any, c: Any) -> Any:
    if np.ndim(c) != 1:
        raise Untraceable
    return _polyval(c[::-1], x)


@follows("numpy.polynomial.chebval", "general")
def _chebyshev_series(x: Any, c: Any) -> Any:
    """Clenshaw's recurrence."""
    if np.ndim(c) != 1:
        raise Untraceable
    later = latest = 0.0
    for term in c[:0:-1]:
        later, latest = term + 2 * x * later - latest, later
    return c[0] + x * later - latest


@follows("numpy.polynomial.legval", "general")
def _legendre_series(x: Any, c: Any) -> Any:
    if np.ndim(c) != 1:
        raise Untraceable
    total, before, term = 0.0 * x, 0.0, 1.0
    for k, weight in enumerate(c):
        total = total + weight * term
        before, term = term, ((2 * k + 1) * x * term - k * before) / (k + 1)
    return total


def _outer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    return follow(ufunc, (np.reshape(a, np.shape(a) + (1,) * np.ndim(b)), b))


for _ufunc in (np.add, np.subtract, np.multiply, np.divide, np.power, np.maximum, np.minimum):
    follows(f"{_ufunc.__name__}.outer", "general")(partial(_outer, _ufunc))
