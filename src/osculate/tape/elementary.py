"""Elementary functions for the interpreter. The commonest are written out, to vectorize."""

import math

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.intrinsics import call_address, from_bits, to_bits
from osculate.compiled.kernels import jitable, kernel

# Functions that `call_rows` knows. A larger number is the address of one of SciPy's.
SCALAR_FUNCTIONS = (
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh"),
    *("arcsinh", "arccosh", "arctanh", "log1p", "expm1", "floor", "rint"),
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


@jitable
def _low_bits(whole: float) -> int:
    """Return an integer that ends in the bits of `whole`. AVX2 has no vector conversion."""
    return to_bits(whole + 1.5 * 2.0**52)


def _exp_rows(rows: Array, out: int, source: int, count: int) -> None:
    for i in range(count):
        x = rows[source, i]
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
        rows[out, i] = value if x == x else x


def _log_rows(rows: Array, out: int, source: int, count: int) -> None:
    for i in range(count):
        x = rows[source, i]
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
        rows[out, i] = value if x > 0 else (-np.inf if x == 0 else np.nan)


def _sine_rows(rows: Array, out: int, source: int, quarters: int, count: int) -> bool:
    """Write sin(x + quarters·π/2), and say whether every x was small enough for this method."""
    small = True
    for i in range(count):
        x = rows[source, i]
        turns = np.rint(x * (2 / math.pi))
        small &= abs(turns) < MOST_QUARTERS
        rest = ((x - turns * QUARTER_HIGH) - turns * QUARTER_MIDDLE) - turns * QUARTER_LOW
        sine = cosine = 0.0
        for coefficient in SINE_SERIES:
            sine = (sine + coefficient) * (rest * rest)
        for coefficient in COSINE_SERIES:
            cosine = (cosine + coefficient) * (rest * rest)
        quadrant = _low_bits(turns) + quarters
        value = 1 + cosine if quadrant & 1 else rest + rest * sine
        rows[out, i] = -value if quadrant & 2 else value
    return small


sine_rows = kernel(_sine_rows, fastmath={"contract"})
exp_rows = kernel(_exp_rows, fastmath={"contract"})
log_rows = kernel(_log_rows, fastmath={"contract"})


@kernel
def call_rows(rows: Array, out: int, source: int, function: int, count: int) -> None:
    if function < 2 and sine_rows(rows, out, source, function, count):
        return
    for i in range(count):
        x = rows[source, i]
        if function >= len(SCALAR_FUNCTIONS):
            y = call_address(function, x)
        elif function < 3:
            y = np.sin(x) if function == 0 else np.cos(x) if function == 1 else np.tan(x)
        elif function < 6:
            y = np.arcsin(x) if function == 3 else np.arccos(x) if function == 4 else np.arctan(x)
        elif function < 9:
            y = np.sinh(x) if function == 6 else np.cosh(x) if function == 7 else np.tanh(x)
        elif function < 11:
            y = np.arcsinh(x) if function == 9 else np.arccosh(x)
        elif function < 14:
            y = np.arctanh(x) if function == 11 else np.log1p(x) if function == 12 else np.expm1(x)
        else:
            y = np.floor(x) if function == 14 else np.rint(x)
        rows[out, i] = y
