"""Run a table of steps. One interpreter, compiled once, serves every function and derivative."""

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.intrinsics import Pointer, shifted
from osculate.compiled.kernels import FUSE, fused_jitable, jitable, kernel
from osculate.compiled.separate import Separate, signature_of
from osculate.tape.sweeps import arrays, elementary
from osculate.tape.sweeps import operations as op
from osculate.tape.sweeps import steps as st
from osculate.tape.sweeps.elementary import OWN_FUNCTIONS
from osculate.tape.sweeps.operations import OP, SIZE, A, B, C, P, Q, R

EVERY_POINT = 2**62


@jitable
def locate(heap: Pointer, data: Pointer, location: int, start: int) -> Pointer:
    """Point at the block of an array that begins at the point `start`."""
    kind, offset = location & 3, location >> 2
    return shifted(data if kind == st.IN_DATA else heap, offset + start * (kind >= st.IN_HEAP))


@jitable
def is_uniform(location: int) -> bool:
    return location & 3 == st.UNIFORM


@jitable
def times(a: float, b: float) -> float:
    return 0.0 if (a == 0) | (b == 0) else a * b


@fused_jitable
def _with_number(
    operation: int, out: Pointer, a: Pointer, b: float, c: Pointer, count: int
) -> bool:
    """Do arithmetic whose second operand is one number, if that can be done with no broadcast."""
    if operation == op.DIVIDE or (operation >= op.TIMES and not 0 < abs(b) < np.inf):
        return False
    if operation == op.TIMES_ADD:
        for i in range(count):
            out[i] = a[i] * b + c[i]
        return True
    scale = b if operation >= op.MULTIPLY else 1.0
    shift = b if operation == op.ADD else -b if operation == op.SUBTRACT else -0.0
    for i in range(count):
        out[i] = a[i] * scale + shift
    return True


@jitable
def _elementwise(
    operation: int, out: Pointer, a: Pointer, b: Pointer, c: Pointer, spare: Pointer, count: int
) -> None:
    if operation <= op.SUBTRACT:
        sign = 1.0 if operation == op.ADD else -1.0
        for i in range(count):
            out[i] = a[i] + sign * b[i]
    elif operation == op.MULTIPLY:
        for i in range(count):
            out[i] = a[i] * b[i]
    elif operation == op.TIMES:
        for i in range(count):
            out[i] = times(a[i], b[i])
    elif operation == op.TIMES_ADD:
        for i in range(count):
            out[i] = times(a[i], b[i]) + c[i]
    elif operation == op.DIVIDE:
        for i in range(count):
            out[i] = a[i] / b[i]
    elif operation <= op.MINIMUM:
        sign = 1.0 if operation == op.MAXIMUM else -1.0
        for i in range(count):
            first, second = a[i], b[i]
            out[i] = first if (sign * first >= sign * second) | (first != first) else second
    elif operation == op.SELECT:
        for i in range(count):
            yes, no = a[i], b[i]
            out[i] = yes if c[i] != 0 else no
    elif operation == op.POWER:
        elementary.power(out, a, b, c, spare, count)
    elif operation == op.SQRT:
        for i in range(count):
            out[i] = np.sqrt(a[i])
    elif operation == op.EXP:
        elementary.exp(out, a, count)
    elif operation == op.LOG:
        elementary.log(out, a, count)
    elif operation <= op.COS:
        elementary.sine(out, a, operation - op.SIN, count)
    else:
        for i in range(count):
            less, equal = a[i] < b[i], a[i] == b[i]
            out[i] = (less & (operation != op.EQUAL)) | (equal & (operation != op.LESS))


@jitable
def _operand(
    heap: Pointer, data: Pointer, step: Array, side: int, start: int, count: int
) -> Pointer:
    """Point at a block of an operand. A number is repeated in that side's own register."""
    found = locate(heap, data, step[A + side], start)
    if not is_uniform(step[A + side]):
        return found
    register = shifted(heap, side * st.STRIDE)
    arrays.fill(register, found[0], count)
    return register


@jitable
def _run_elementwise(heap: Pointer, data: Pointer, step: Array, start: int, count: int) -> None:
    operation, out = step[OP], locate(heap, data, step[st.OUT], start)
    is_ternary = operation in (op.TIMES_ADD, op.SELECT, op.POWER)
    arity = 3 if is_ternary else 1 if op.SQRT <= operation <= op.COS else 2
    arity = step[Q] if operation == op.CALL else arity
    a = b = c = _operand(heap, data, step, 0, start, count)
    if arity > 2:
        c = _operand(heap, data, step, 2, start, count)
    has_number = operation <= op.TIMES_ADD and is_uniform(step[B])
    if has_number and _with_number(operation, out, a, heap[step[B] >> 2], c, count):
        return
    if arity > 1:
        b = _operand(heap, data, step, 1, start, count)
    spare = shifted(heap, 2 * st.STRIDE)
    if operation != op.CALL:
        _elementwise(operation, out, a, b, c, spare, count)
    elif step[P] < len(OWN_FUNCTIONS):
        elementary.call(out, a, step[P], spare, count)
    else:
        elementary.call_library(out, a, b, c, step[st.ADDRESS], arity, count)


@jitable
def _run_move(heap: Pointer, data: Pointer, step: Array, start: int, count: int) -> None:
    """Do a block of an operation that takes entries from a whole array, or adds them to one."""
    operation, is_link = step[OP], step[OP] >= op.SUM
    out = locate(heap, data, step[st.OUT], 0 if is_link else start)
    a, c = locate(heap, data, step[A], start if is_link else 0), locate(heap, data, step[C], start)
    if operation <= op.SLICE and operation not in (op.SEARCH, op.GATHER):
        arrays.fill(out, a[step[P]], count)
    elif operation == op.SEARCH:
        arrays.search(out, a, c, step[st.SIZE_OF_A] - 1, count)
    elif operation == op.GATHER:
        arrays.gather(out, shifted(a, step[R]), c, step[P], step[Q], start, count)
    elif operation == op.SUM:
        arrays.add_compensated(out, arrays.total(a, count))
    elif operation == op.PLACE:
        arrays.add_to(shifted(out, step[P] + start), a, count)
    else:
        arrays.scatter(shifted(out, step[R]), a, c, step[P], step[Q], start, count)


@jitable
def _run_whole(heap: Pointer, data: Pointer, step: Array) -> None:
    operation, size, p, q = step[OP], step[SIZE], step[P], step[Q]
    out, size_of_a = locate(heap, data, step[st.OUT], 0), step[st.SIZE_OF_A]
    a, b = locate(heap, data, step[A], 0), locate(heap, data, step[B], 0)
    if operation == op.ZEROS:
        arrays.fill(out, 0.0, size + 1)
    elif operation == op.REVERSE:
        for i in range(size):
            out[i] = a[size - 1 - i]
    elif operation == op.MATMUL:
        inner = size_of_a * q // size
        for k in range(size // (p * q)):
            left, right = shifted(a, k * p * inner), shifted(b, k * inner * q)
            product = shifted(out, k * p * q)
            arrays.matmul(product, left, right, (p, inner, q), step[R], step[st.ADDRESS])
    elif operation == op.CONVOLVE:
        negligible = arrays.NEGLIGIBLE_TAP if step[B] & 3 == st.IN_DATA else 0.0
        arrays.convolve(out, a, b, (size, size_of_a, step[st.SIZE_OF_B]), p, heap, negligible)
    elif operation == op.RECUR:
        arrays.recur(out, a, b, step[st.SIZE_OF_B], size, p, 1 - 2 * q)
    else:
        arrays.argmax(out, a, size, size_of_a // size)


@jitable
def _run_numbers(
    heap: Pointer, data: Pointer, steps: Array, row: int, end: int, skips: bool
) -> int:
    """Run on while the steps are arithmetic on single numbers, and return the next row."""
    while row < end:
        step = steps[np.uint64(row)]
        operation = step[OP]
        if step[st.FOR_VALUE] or not skips:
            if operation == op.PLACE:
                heap[(step[st.OUT] >> 2) + step[P]] += heap[step[A] >> 2]
                row += 1
                continue
            if operation > op.TIMES_ADD:
                break
            a, b = heap[step[A] >> 2], heap[step[B] >> 2]
            if operation >= op.TIMES:
                value = times(a, b) + heap[step[C] >> 2]
            elif operation >= op.MULTIPLY:
                value = a * b if operation == op.MULTIPLY else a / b
            else:
                value = a + b if operation == op.ADD else a - b
            heap[step[st.OUT] >> 2] = data[step[P]] if operation == op.DATA else value
        row += 1
    return row


def _run(
    steps: Array,
    heap: Pointer,
    data: Pointer,
    rows: tuple[int, int],
    first: int,
    end: int,
    skips: bool,
) -> int:
    """Run a range of steps, with loops held to a range of points. `skips` leaves out derivatives.

    Return the row that was reached. Short of the end, it is a step for Python to do.
    """
    row, last = rows
    while True:
        row = _run_numbers(heap, data, steps, row, last, skips)
        if row == last:
            break
        operation, body, length = steps[row, OP], 1, 1
        if operation == st.LOOP:
            body, length, row = steps[row, P], min(steps[row, SIZE], end), row + 1
        elif operation >= op.LINEAR or (operation == op.CONVOLVE and steps[row, R]):
            break
        for start in range(first, length, st.BLOCK):
            count = min(st.BLOCK, length - start)
            for k in range(row, row + body):
                step = steps[np.uint64(k)]
                if skips and not step[st.FOR_VALUE]:
                    continue
                if step[OP] <= op.CALL:
                    _run_elementwise(heap, data, step, start, count)
                elif step[OP] < op.ZEROS:
                    _run_move(heap, data, step, start, count)
                else:
                    _run_whole(heap, data, step)
        row += body
    return row


_SIGNATURE = signature_of(_run, {Array: np.empty((0, 0), np.int64), tuple[int, int]: (0, 0)})
INTERPRETER = Separate("interpreter", _run, _SIGNATURE, fastmath=FUSE)
run = INTERPRETER.caller()


@kernel
def evaluate(
    steps: Array, heap: Array, data: Array, row: int, last: int, outputs: Array, out: Array
) -> int:
    """Like `run`. At the end, fill `out` from `outputs`: rows of a location and a length."""
    own, shared, filled = shifted(heap, 0), shifted(data, 0), 0
    row = run(steps, own, shared, (row, last), 0, EVERY_POINT, False)
    for k in range(len(outputs) if row == last else 0):
        source, length = locate(own, shared, outputs[k, 0], 0), outputs[k, 1]
        if is_uniform(outputs[k, 0]):
            arrays.fill(shifted(out, filled), source[0], length)
        else:
            arrays.copy(shifted(out, filled), source, length)
        filled += length
    return row


@kernel
def line_offset(memory: Array) -> int:
    """Return the first entry that starts a line of the cache."""
    return -int(memory.ctypes.data // memory.itemsize) % st.LINE
