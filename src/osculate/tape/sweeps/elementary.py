"""Elementary functions for the interpreter. The commonest are written out, to vectorize."""

import math

import numpy as np

from osculate.compiled.intrinsics import Pointer, call_address, from_bits, to_bits
from osculate.compiled.kernels import fused_jitable, jitable

# The functions that `call` knows by number. It takes any other by its address.
OWN_FUNCTIONS = (
    *("tanh", "floor", "rint", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh"),
    *("arcsinh", "arccosh", "arctanh", "expm1"),
)

# ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
LN2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
LN2_LOW = 1.9082149292705877e-10
EXP_SERIES = tuple((1 / math.factorial(k), 1 / math.factorial(k - 1)) for k in range(13, 1, -2))
LOG_SERIES = tuple(2 / k for k in range(21, 1, -2))
# π/2 in three parts, of which the first two multiply exactly by any count up to MOST_QUARTERS.
QUARTER_HIGH = math.floor(math.pi / 2 * 2**32) / 2**32
QUARTER_MIDDLE, QUARTER_LOW = 6.077100506303966e-11, 2.0222662487959506e-21
MOST_QUARTERS = 2.0**20
SINE_SERIES = tuple((-1) ** (k // 2) / math.factorial(k) for k in range(17, 1, -2))
COSINE_SERIES = tuple((-1) ** (k // 2) / math.factorial(k) for k in range(16, 0, -2))
# Below this, 1 - exp(-2x) loses digits, and Lambert's continued fraction for tanh loses none.
SMALL_TANH, TANH_DENOMINATORS = 0.6, (15.0, 13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0)


@jitable
def _low_bits(whole: float) -> int:
    """Return an integer that ends in the bits of `whole`. AVX2 has no vector conversion."""
    return to_bits(whole + 1.5 * 2.0**52)


@fused_jitable
def exp(out: Pointer, source: Pointer, count: int) -> None:
    for i in range(count):
        x = source[i]
        limited = x if x > -746.0 else -746.0
        limited = limited if limited < 710.0 else 710.0
        power = np.rint(limited * (1 / math.log(2)))
        rest = (limited - power * LN2_HIGH) - power * LN2_LOW
        odd = even = 0.0  # Two short chains of products run side by side.
        for first, second in EXP_SERIES:
            odd, even = odd * (rest * rest) + first, even * (rest * rest) + second
        # 2**power is applied in halves, so that results near either end of the range are right.
        biased = _low_bits(power + 2046) & 4095
        value = (1 + (rest + rest * rest * (even + rest * odd))) * from_bits((biased >> 1) << 52)
        value *= from_bits((biased - (biased >> 1)) << 52)
        out[i] = value if x == x else x


@fused_jitable
def log(out: Pointer, source: Pointer, count: int) -> None:
    for i in range(count):
        x = source[i]
        tiny = x < 1e-300
        bits = to_bits(x * 2.0**64 if tiny else x)
        power = (bits - to_bits(math.sqrt(0.5))) >> 52
        excess = from_bits(bits - (power << 52)) - 1  # Between √½ - 1 and √2 - 1.
        ratio = excess / (2 + excess)  # log(1 + excess) = 2 artanh(ratio)
        series = 0.0
        for coefficient in LOG_SERIES:
            series = (series + coefficient) * (ratio * ratio)
        exponent = np.int32(power) - (64.0 if tiny else 0.0)
        value = exponent * LN2_HIGH + (excess - ratio * (excess - series) + exponent * LN2_LOW)
        value = value if x < np.inf else x
        out[i] = value if x > 0 else (-np.inf if x == 0 else np.nan)


@fused_jitable
def sine(out: Pointer, source: Pointer, quarters: int, count: int) -> None:
    """Write sin(x + quarters·π/2), for no quarter or one."""
    small = True
    for i in range(count):
        x = source[i]
        turns = np.rint(x * (2 / math.pi))
        small &= abs(turns) < MOST_QUARTERS
        rest = ((x - turns * QUARTER_HIGH) - turns * QUARTER_MIDDLE) - turns * QUARTER_LOW
        odd = even = 0.0
        for coefficient in SINE_SERIES:
            odd = (odd + coefficient) * (rest * rest)
        for coefficient in COSINE_SERIES:
            even = (even + coefficient) * (rest * rest)
        quadrant = _low_bits(turns) + quarters
        value = 1 + even if quadrant & 1 else rest + rest * odd
        out[i] = -value if quadrant & 2 else value
    for i in range(0 if small else count):
        out[i] = np.cos(source[i]) if quarters else np.sin(source[i])


@jitable
def power(
    out: Pointer, base: Pointer, exponent: Pointer, logarithm: Pointer, spare: Pointer, count: int
) -> None:
    """`spare` may be `logarithm`."""
    is_finite = True
    for i in range(count):
        spare[i] = exponent[i] * logarithm[i]
        is_finite &= abs(spare[i]) < np.inf
    exp(out, spare, count)
    for i in range(0 if is_finite else count):
        if not abs(spare[i]) < np.inf:
            out[i] = base[i] ** exponent[i]


@fused_jitable
def _tanh(out: Pointer, source: Pointer, spare: Pointer, count: int) -> None:
    for i in range(count):
        spare[i] = -2 * abs(source[i])
    exp(out, spare, count)
    for i in range(count):
        x, top, bottom = source[i], 17.0, 1.0
        for denominator in TANH_DENOMINATORS:
            top, bottom = denominator * top + x * x * bottom, top
        is_small = abs(x) < SMALL_TANH
        numerator = x * bottom if is_small else np.copysign(1 - out[i], x)
        out[i] = numerator / (top if is_small else 1 + out[i])


@jitable
def call(out: Pointer, source: Pointer, function: int, spare: Pointer, count: int) -> None:
    if function == 0:
        _tanh(out, source, spare, count)
    for i in range(count if function else 0):
        x = source[i]
        if function < 4:
            y = np.floor(x) if function == 1 else np.rint(x) if function == 2 else np.tan(x)
        elif function < 7:
            y = np.arcsin(x) if function == 4 else np.arccos(x) if function == 5 else np.arctan(x)
        elif function < 10:
            y = np.sinh(x) if function == 7 else np.cosh(x) if function == 8 else np.arcsinh(x)
        else:
            y = (
                np.arccosh(x)
                if function == 10
                else np.arctanh(x)
                if function == 11
                else np.expm1(x)
            )
        out[i] = y


@jitable
def call_library(
    out: Pointer, a: Pointer, b: Pointer, c: Pointer, address: int, arity: int, count: int
) -> None:
    for i in range(count):
        if arity == 1:
            out[i] = call_address(address, (a[i],))
        elif arity == 2:
            out[i] = call_address(address, (a[i], b[i]))
        else:
            out[i] = call_address(address, (a[i], b[i], c[i]))
