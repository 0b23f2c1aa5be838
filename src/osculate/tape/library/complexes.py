"""Complex numbers, as pairs of real stand-ins."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from osculate.arrays.space import FLOAT
from osculate.tape.library.ufuncs import MOST_MULTIPLIED, smooth
from osculate.tape.obstacles import Untraceable
from osculate.tape.recording.elementwise import broadcast_shape, select, tape_of
from osculate.tape.recording.standin import (
    EXTENSIONS,
    SEQUENCES,
    Options,
    Rule,
    StandIn,
    follow,
    follows,
    numbers,
    operand,
)
from osculate.tape.recording.traced import Traced, as_traced

COMPLEX_RULES: dict[str, Callable[..., Any]] = {}


def _quick(name: str, general: Any, is_reflected: bool = False) -> Any:
    """Arithmetic with the usual operands takes a short way to its rule."""

    def method(self: "Complex", other: Any) -> Any:
        tape, kind = self.tape, type(other)
        is_usual = (
            other.tape is tape if kind in (Complex, Traced) else kind in (float, int, complex)
        )
        if not (is_usual and tape.is_open):
            return general(self, other)
        return COMPLEX_RULES[name](*((other, self) if is_reflected else (self, other)))

    return method


class Complex(StandIn):
    dtype = np.dtype(complex)
    __add__ = __radd__ = _quick("add", StandIn.__add__)
    __mul__ = __rmul__ = _quick("multiply", StandIn.__mul__)
    __sub__, __truediv__ = (
        _quick("subtract", StandIn.__sub__),
        _quick("divide", StandIn.__truediv__),
    )
    __rsub__ = _quick("subtract", StandIn.__rsub__, True)
    __rtruediv__ = _quick("divide", StandIn.__rtruediv__, True)

    def __init__(self, real: Any, imag: Any) -> None:
        """The parts become its own, so neither may be an array that the function can reach."""
        self.tape = tape_of(real, imag)
        self.pair = real, imag  # Until `parts` is called, one may be smaller, or a constant.
        self.shape = getattr(real, "shape", ())
        if getattr(imag, "shape", ()) != self.shape:
            self.shape = broadcast_shape(self.shape, np.shape(imag))

    def parts(self) -> tuple[Any, Any]:
        """Return both as stand-ins of the full shape."""
        if not self.tape.is_open:
            return self.value().real, self.value().imag
        self.pair = self._in_full(self.pair[0]), self._in_full(self.pair[1])
        return self.pair

    @property
    def real(self) -> Any:
        return self.parts()[0]

    @property
    def imag(self) -> Any:
        return self.parts()[1]

    def _in_full(self, part: Any) -> Any:
        part = part if type(part) is Traced else as_traced(self.tape, part)
        return part if part.shape == self.shape else np.broadcast_to(part, self.shape).copy()

    def value(self) -> Any:
        if "kept" in vars(self):
            return self.kept
        real, imag = (x.value() if isinstance(x, StandIn) else x for x in self.pair)
        value = np.empty(self.shape, complex)
        value.real, value.imag = real, imag
        if not self.tape.is_open:
            self.kept: Any = value[()]
        return value[()]

    def numbers(self, what: str, cause: str = "") -> Any:
        numbers(self.pair, what, cause)
        return self.value()

    def __getitem__(self, index: Any) -> Any:
        if not self.tape.is_open:
            return self.value()[numbers(index, "")]
        index = numbers(index, "an index that depends on the variables")
        return _paired(*(part[index] for part in self.parts()))

    def __setitem__(self, index: Any, value: Any) -> None:
        if not self.tape.is_open:
            self.value()[numbers(index, "")] = numbers(value, "")
            return
        index, value = (
            numbers(index, "an index that depends on the variables"),
            operand(self.tape, value),
        )
        real, imag = self.parts()
        real[index], imag[index] = np.copy(_part(value, 0)), np.copy(_part(value, 1))


def _paired(real: Any, imag: Any) -> Any:
    if type(real) in SEQUENCES:
        return type(real)(map(_paired, real, imag))
    if isinstance(real, StandIn) or isinstance(imag, StandIn):
        return Complex(real, imag)
    return real + 1j * imag


def is_complex(item: Any) -> bool:
    if type(item) in SEQUENCES:
        return any(map(is_complex, item))
    return isinstance(item, complex) or getattr(item, "dtype", FLOAT).kind == "c"


def _part(item: Any, which: int) -> Any:
    """Return the real parts for 0, and the imaginary for 1. What holds no numbers is left alone."""
    if type(item) in SEQUENCES:
        return type(item)(_part(one, which) for one in item)
    if isinstance(item, Complex):
        return item.parts()[which]
    return np.imag(item) if which else np.real(item)


def _extend(function: Any, rule: Rule, args: Any, options: Options) -> Any:
    if not is_complex(args):
        return NotImplemented
    if rule.name in COMPLEX_RULES:
        return COMPLEX_RULES[rule.name](*args, **options)

    def on(*parts: Any) -> Any:
        return follow(function, (*parts, *args[len(parts) :]), options, rule)

    if rule.kind == "bilinear":
        (a, b), (c, d) = ((_part(one, 0), _part(one, 1)) for one in args[:2])
        if not is_complex(args[0]):
            return _paired(on(a, c), on(a, d))
        if not is_complex(args[1]):
            return _paired(on(a, c), on(b, c))
        return _paired(on(a, c) - on(b, d), on(a, d) + on(b, c))
    if rule.kind not in ("linear", "joining") or is_complex(args[1:]):
        raise Untraceable
    return _paired(on(_part(args[0], 0)), on(_part(args[0], 1)))


EXTENSIONS.append(_extend)


def follows_complex(names: str) -> Callable[[Any], Any]:
    def register(record: Any) -> Any:
        COMPLEX_RULES.update(dict.fromkeys(names.split(), record))
        return record

    return register


def _pair(z: Any) -> tuple[Any, Any]:
    """Return the parts, with a plain zero for one that is absent, so that it costs nothing."""
    if isinstance(z, Complex):
        return z.pair
    if type(z) is Traced or not is_complex(z):
        return z, 0.0
    return z.real if np.count_nonzero(z.real) else 0.0, z.imag


def _is_zero(x: Any) -> bool:
    return type(x) is float and x == 0


def _product(a: Any, b: Any) -> Any:
    return 0.0 if _is_zero(a) or _is_zero(b) else a * b


def _sum(a: Any, b: Any, sign: float = 1.0) -> Any:
    if _is_zero(a) and sign > 0:
        a, b = b, a
    if _is_zero(b):
        return a.copy() if hasattr(a, "copy") else a
    return a + b if sign > 0 else a - b


@follows_complex("add")
def _add(z: Any, w: Any, sign: float = 1.0) -> Any:
    (a, b), (c, d) = _pair(z), _pair(w)
    return _paired(_sum(a, c, sign), _sum(b, d, sign))


@follows_complex("multiply")
def _multiply(z: Any, w: Any) -> Any:
    (a, b), (c, d) = _pair(z), _pair(w)
    return _paired(_sum(_product(a, c), _product(b, d), -1.0), _sum(_product(a, d), _product(b, c)))


@follows_complex("divide")
def _divide(z: Any, w: Any) -> Any:
    if not is_complex(w):
        return _paired(*(0.0 if _is_zero(part) else part / w for part in _pair(z)))
    if not isinstance(w, StandIn):
        return _multiply(z, 1 / w)
    c, d = _pair(w)
    squared = _squared_modulus(w)
    inverse = Complex(c / squared, d / -squared)
    return inverse if isinstance(z, int | float) and z == 1 else _multiply(z, inverse)


def _squared_modulus(z: Any) -> Any:
    a, b = _pair(z)
    return _sum(_product(a, a), _product(b, b))


@follows_complex("exp")
def _exp(z: Any) -> Any:
    real, angle = _pair(z)
    modulus = np.exp(real)
    return _paired(modulus * np.cos(angle), modulus * np.sin(angle))


@follows_complex("log")
def _log(z: Any) -> Any:
    return _paired(0.5 * np.log(_squared_modulus(z)), np.arctan2(z.imag, z.real))


@follows_complex("power float_power")
def _power(z: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and abs(exponent) in range(1, MOST_MULTIPLIED + 1):
        product = reduce(operator.mul, [z] * (int(abs(exponent)) - 1), z * 1.0)
        return product if exponent > 0 else 1.0 / product
    logarithm = (
        _log(z) if isinstance(z, Complex) else np.log(z if isinstance(z, StandIn) else z + 0j)
    )
    return _exp(_multiply(logarithm, exponent))


@follows_complex("sqrt")
@smooth
def _sqrt(z: Any) -> Any:
    """The larger part comes from a sum with no cancellation, and the smaller from their product."""
    a, b = z.real, z.imag
    larger = np.sqrt(0.5 * (np.sqrt(_squared_modulus(z)) + abs(a)))
    smaller, sign = b / (2 * larger), select(b < 0, -1.0, 1.0)
    return _paired(select(a < 0, sign * smaller, larger), select(a < 0, sign * larger, smaller))


@follows_complex("tanh")
@smooth
def _tanh(z: Any) -> Any:
    """Kahan's form, which does not overflow."""
    t, u = np.tanh(z.real), np.tan(z.imag)
    bottom = 1 + (t * u) ** 2
    return _paired(t * (1 + u * u) / bottom, u / np.cosh(z.real) ** 2 / bottom)


@follows_complex("numpy.angle")
def _angle(z: Any, deg: bool = False) -> Any:
    angle = np.arctan2(z.imag, z.real)
    return np.degrees(angle) if deg else angle


COMPLEX_RULES.update(
    subtract=lambda z, w: _add(z, w, -1.0),
    negative=lambda z: z * -1.0,
    positive=lambda z: z * 1.0,
    conjugate=lambda z: _paired(1.0 * z.real, -1.0 * z.imag),
    square=lambda z: z * z,
    reciprocal=lambda z: 1.0 / z,
    absolute=lambda z: np.sqrt(_squared_modulus(z)),
    log10=lambda z: _log(z) / np.log(10),
    sinh=lambda z: _paired(np.sinh(z.real) * np.cos(z.imag), np.cosh(z.real) * np.sin(z.imag)),
    cosh=lambda z: _paired(np.cosh(z.real) * np.cos(z.imag), np.sinh(z.real) * np.sin(z.imag)),
    sin=lambda z: -1j * np.sinh(1j * z),
    cos=lambda z: np.cosh(1j * z),
    tan=lambda z: -1j * np.tanh(1j * z),
    isfinite=lambda z: np.isfinite(z.real) & np.isfinite(z.imag),
    isnan=lambda z: np.isnan(z.real) | np.isnan(z.imag),
)
COMPLEX_RULES["numpy.where"] = lambda mask, z, w: _paired(
    *(np.where(mask, *parts) for parts in zip(_pair(z), _pair(w), strict=True))
)


def _viewed_as(x: Any, dtype: Any) -> Any:
    """`x.view(complex)` pairs the entries of the last axis, and `z.view(float)` parts them."""
    if type(x) is Traced and np.dtype(dtype) == complex and x.shape[-1] % 2 == 0:
        return Complex(x[..., ::2], x[..., 1::2])
    if isinstance(x, Complex) and np.dtype(dtype) == float:
        return np.stack(x.parts(), -1).reshape(*x.shape[:-1], -1)
    raise Untraceable


follows("view", "general")(_viewed_as)
follows("numpy.real", "general")(lambda z: z.real)
follows("numpy.imag", "general")(lambda z: z.imag)
follows("numpy.iscomplexobj", "general")(is_complex)
follows("numpy.isrealobj", "general")(lambda z: not is_complex(z))
