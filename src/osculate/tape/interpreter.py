"""Run a tape over a block of points: values forward, then every derivative in one sweep back.

Row k of `code` is (operation, a, b, c) and computes row k of `values`. The first n rows are the
parameters, row n is spare, and the last row is the output.
"""

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.kernels import jitable, kernel
from osculate.tape.elementary import call_rows, exp_rows, log_rows

PARAMETER, CONSTANT, DATA, OWN_DATA = range(4)  # Leaves: `a` says which one.
ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER, EXP, LOG, SQRT = range(4, 12)
SELECT = 12  # a where c holds, else b.
CHAIN = 13  # The value b, whose derivative by a is c.
LESS, LESS_EQUAL, EQUAL, CALL = range(14, 18)  # No derivative passes these. CALL applies c to a.

# The columns of a plan.
VARIES, ACTIVE, REACHED = range(3)


@kernel
def make_plan(code: Array, plan: Array) -> None:
    """Mark the rows that vary from point to point, and those that depend on a parameter."""
    for k in range(len(code)):
        operation, a, b, c = code[k, 0], code[k, 1], code[k, 2], code[k, 3]
        if operation <= OWN_DATA:
            plan[k, VARIES], plan[k, ACTIVE] = operation >= DATA, operation == PARAMETER
        else:
            third = a if operation == CALL else c
            plan[k, VARIES] = plan[a, VARIES] | plan[b, VARIES] | plan[third, VARIES]
            plan[k, ACTIVE] = (plan[a, ACTIVE] | plan[b, ACTIVE]) & (operation <= CHAIN)


@kernel
def _apply(v: Array, k: int, operation: int, a: int, b: int, c: int, count: int) -> None:
    if operation == ADD:
        for i in range(count):
            v[k, i] = v[a, i] + v[b, i]
    elif operation == SUBTRACT:
        for i in range(count):
            v[k, i] = v[a, i] - v[b, i]
    elif operation == MULTIPLY:
        for i in range(count):
            v[k, i] = v[a, i] * v[b, i]
    elif operation == DIVIDE:
        for i in range(count):
            v[k, i] = v[a, i] / v[b, i]
    elif operation == SQRT:
        for i in range(count):
            v[k, i] = np.sqrt(v[a, i])
    elif operation == CALL:
        call_rows(v, k, a, c, count)
    elif operation == EXP:
        exp_rows(v, k, a, count)
    elif operation == LOG:
        log_rows(v, k, a, count)
    elif operation == POWER:
        spare = len(v) - 1
        log_rows(v, spare, a, count)
        for i in range(count):
            v[spare, i] *= v[b, i]
        exp_rows(v, k, spare, count)
        for i in range(count):
            if not abs(v[spare, i]) < np.inf:
                v[k, i] = v[a, i] ** v[b, i]
    elif operation <= CHAIN:
        for i in range(count):
            v[k, i] = v[a, i] if operation == SELECT and v[c, i] != 0 else v[b, i]
    else:
        for i in range(count):
            less, equal = v[a, i] < v[b, i], v[a, i] == v[b, i]
            v[k, i] = (less & (operation != EQUAL)) | (equal & (operation != LESS))


@kernel
def forward(
    code: Array,
    plan: Array,
    constants: Array,
    data: Array,
    own: Array,
    x: Array,
    values: Array,
    start: int,
    count: int,
    again: bool,
) -> None:
    """Fill `values` for `count` points. Called `again` at the same x, it keeps uniform rows."""
    for k in range(len(code)):
        operation, a = code[k, 0], code[k, 1]
        if again and not plan[k, VARIES]:
            continue
        if operation == DATA:
            for i in range(count):
                values[k, i] = data[a, np.uint64(start + i)]
        elif operation == OWN_DATA:
            for i in range(count):
                values[k, i] = own[a, np.uint64(start + i)]
        elif operation > OWN_DATA:
            _apply(values, k, operation, a, code[k, 2], code[k, 3], count if plan[k, VARIES] else 1)
        else:
            values[k, 0] = x[a] if operation == PARAMETER else constants[a]
        if not plan[k, VARIES]:
            uniform = values[k, 0]
            for i in range(count):
                values[k, i] = uniform


@jitable
def _times(left: float, right: float) -> float:
    """Zero wins over infinity and NaN: so 0**p, √0 and a branch not taken come out right."""
    return 0.0 if (left == 0) | (right == 0) else left * right


@kernel
def _partial(
    v: Array, k: int, operation: int, a: int, b: int, c: int, first: bool, count: int
) -> int:
    """Return the row that holds row k's derivative by its first or second operand."""
    out = len(v) - 1
    if operation == MULTIPLY:
        return b if first else a
    if operation == EXP:
        return k
    if operation == CHAIN:
        return c
    if operation == SELECT:
        for i in range(count):
            v[out, i] = (v[c, i] != 0) == first
    elif operation == DIVIDE and not first:
        for i in range(count):
            v[out, i] = -v[k, i] / v[b, i]
    elif operation != POWER:
        top, bottom = (0.5, k) if operation == SQRT else (1.0, b)
        for i in range(count):
            v[out, i] = top / v[bottom, i]
    elif first:
        for i in range(count):
            v[out, i] = v[b, i] * v[k, i] / v[a, i]
        for i in range(count):
            if not abs(v[out, i]) < np.inf:
                v[out, i] = _times(v[b, i], v[a, i] ** (v[b, i] - 1))
    else:
        log_rows(v, out, a, count)
        for i in range(count):  # 0**p is taken as flat in p, even at the jump at p = 0.
            v[out, i] = _times(v[k, i] * (v[a, i] != 0), v[out, i])
    return out


@kernel
def backward(code: Array, plan: Array, values: Array, slopes: Array, size: int, count: int) -> None:
    """From the weights in the output's row of `slopes`, fill its first `size` rows with Jᵀ."""
    last = len(code) - 1
    for k in range(last + 1):
        plan[k, REACHED] = k == last and plan[k, ACTIVE]
    for k in range(last, size, -1):
        if not plan[k, REACHED]:
            continue
        operation, a, b, c = code[k, 0], code[k, 1], code[k, 2], code[k, 3]
        for side in range(2 if operation <= POWER or operation == SELECT else 1):
            operand = b if side else a
            if not plan[operand, ACTIVE]:
                continue
            keep, plan[operand, REACHED] = plan[operand, REACHED], True
            if operation <= SUBTRACT:
                sign = -1.0 if side and operation == SUBTRACT else 1.0
                for i in range(count):
                    slopes[operand, i] = sign * slopes[k, i] + (slopes[operand, i] if keep else 0.0)
            else:
                row = _partial(values, k, operation, a, b, c, side == 0, count)
                for i in range(count):
                    term = _times(slopes[k, i], values[row, i])
                    slopes[operand, i] = term + (slopes[operand, i] if keep else 0.0)
    for k in range(size):
        if not plan[k, REACHED]:
            for i in range(count):
                slopes[k, i] = 0.0
