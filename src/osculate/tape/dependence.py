"""Whether a tape uses a variable at any x. Data can cut it off, as a column of zeros does."""

import numpy as np

from osculate.arrays.space import Array
from osculate.tape.recording.values import stacked_factors
from osculate.tape.sweeps import operations as op
from osculate.tape.sweeps.operations import FIRST_VARIABLE
from osculate.tape.trace import Tape


def uses(tape: Tape, variable: int) -> bool:
    """Say whether the output or a guard is computed from a variable that has a node of its own."""
    marks: dict[int, Array] = {}  # For each row, the entries that are computed from it.
    data: dict[int, Array] = {}
    for row, operation, *operands in tape.rows():
        if operation <= op.DATA:
            start, size, _ = operands
            marks[row] = np.broadcast_to(row == FIRST_VARIABLE + variable, size)
            if operation == op.DATA:
                data[row] = tape.data[start : start + size]
            continue
        given, constants = [marks[one] for one in operands], [data.get(one) for one in operands]
        details = tape.code[row + 1].tolist() if operation >= op.CALL else [0] * 4
        size = details[0] or max(map(len, given))
        if not any(one.any() for one in given):
            marks[row] = np.broadcast_to(False, size)
        elif operation <= op.FILL:
            marks[row] = np.broadcast_to(_elementwise(operation, given, constants), size)
        else:
            marks[row] = np.broadcast_to(_of_arrays(operation, given, constants, details), size)
    return any(marks[row].any() for row in tape.code[-1, :2].tolist())


def _elementwise(operation: int, marks: list[Array], constants: list[Array | None]) -> Array:
    a, b, c = marks
    if operation == op.SELECT and constants[2] is not None:
        return np.where(constants[2] != 0, a, b)
    factors = {op.MULTIPLY: constants[:2], op.TIMES: constants[:2], op.DIVIDE: constants[:1]}
    known = next((one for one in factors.get(operation, ()) if one is not None), 1.0)
    return (a | b | c) & (known != 0)


def _of_arrays(
    operation: int, marks: list[Array], constants: list[Array | None], details: list[int]
) -> Array:
    """Follow single entries through the usual ways to pick and to mix parameters."""
    (a, b, _), (left, right, index), (size, p, q, r) = marks, constants, details
    if operation == op.SLICE:
        return a[p : p + size]
    if operation == op.PLACE:
        return b | np.pad(a, (p, size - p - len(a)))
    if operation == op.GATHER and index is not None:
        return a[index.astype(int) + r]
    if operation == op.MATMUL and not (left is None and right is None):
        a, b = a if left is None else left != 0, b if right is None else right != 0
        return np.matmul(*stacked_factors(a.reshape(size // (p * q), -1), b, p, q, r)).ravel()
    return np.array(True)
