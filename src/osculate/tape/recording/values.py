"""The values of a recording where it is made, worked out only if they are asked for."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.tape.sweeps import operations as op
from osculate.tape.sweeps.elementary import OWN_FUNCTIONS

HostFunction = Callable[[Array, Array], Any]


def _times(a: Array, b: Array) -> Array:
    return np.where((a == 0) | (b == 0), 0.0, a * b)


ELEMENTWISE: dict[int, Callable[[Array, Array, Array], Array]] = {
    op.ADD: lambda a, b, c: a + b,
    op.SUBTRACT: lambda a, b, c: a - b,
    op.MULTIPLY: lambda a, b, c: a * b,
    op.DIVIDE: lambda a, b, c: a / b,
    op.TIMES: lambda a, b, c: _times(a, b),
    op.TIMES_ADD: lambda a, b, c: _times(a, b) + c,
    op.MAXIMUM: lambda a, b, c: np.maximum(a, b),
    op.MINIMUM: lambda a, b, c: np.minimum(a, b),
    op.SELECT: lambda a, b, c: np.where(c != 0, a, b),
    op.POWER: lambda a, b, c: a**b,
    op.SQRT: lambda a, b, c: np.sqrt(a),
    op.EXP: lambda a, b, c: np.exp(a),
    op.LOG: lambda a, b, c: np.log(a),
    op.SIN: lambda a, b, c: np.sin(a),
    op.COS: lambda a, b, c: np.cos(a),
    op.CHAIN: lambda a, b, c: b,
    op.SECOND_ORDER: lambda a, b, c: a,
    op.FREEZE: lambda a, b, c: a,
    op.LESS: lambda a, b, c: 1.0 * (a < b),
    op.LESS_EQUAL: lambda a, b, c: 1.0 * (a <= b),
    op.EQUAL: lambda a, b, c: 1.0 * (a == b),
}


def run_hosted(function: HostFunction, a: Array, b: Array, size: int) -> Array:
    """A matrix that cannot be factored gives NaN, which a solver can step back from."""
    try:
        return np.ravel(function(a, b))
    except np.linalg.LinAlgError:
        return np.full(size, np.nan)


def convolution(a: Array, b: Array, offset: int, size: int, by_fft: bool) -> Array:
    from scipy import fft

    length = len(a) + len(b) - 1
    if by_fft:
        padded = fft.next_fast_len(length, real=True)
        full = fft.irfft(fft.rfft(a, padded) * fft.rfft(b, padded), padded)[:length]
    else:
        full = np.convolve(a, b)
    margins = max(-offset, 0), max(offset + size - length, 0)
    return np.pad(full, margins)[max(offset, 0) :][:size]


class Values:
    """It shares the recorder's lists, and so sees what is recorded later."""

    def __init__(
        self,
        code: list[int],
        data: bytearray,
        inputs: Array,
        calls: list[str],
        hosts: list[HostFunction],
    ) -> None:
        self.code, self.data, self.inputs, self.calls, self.hosts = code, data, inputs, calls, hosts
        self.rows: dict[int, Array] = {}

    def __getitem__(self, wanted: int) -> Array:
        return self.rows[wanted] if wanted in self.rows else self._computed(wanted)

    @np.errstate(all="ignore")
    def _computed(self, wanted: int) -> Array:
        rows, code, pending = self.rows, self.code, [wanted]
        while wanted not in rows:
            row = pending[-1]
            operation, a, b, c = code[4 * row : 4 * row + 4]
            if row in rows:
                pending.pop()
            elif operation == op.INPUT:
                rows[row] = self.inputs[a : a + b]
            elif operation == op.DATA:
                rows[row] = np.frombuffer(self.data[8 * a : 8 * (a + b)])
            elif missing := [one for one in (a, b, c) if one not in rows]:
                pending += missing
            elif operation < op.CALL:
                rows[row] = ELEMENTWISE[operation](rows[a], rows[b], rows[c])
            else:
                details = code[4 * row + 4 : 4 * row + 8]
                rows[row] = self._with_details(operation, rows[a], rows[b], rows[c], details)
        return rows[wanted]

    def _with_details(
        self, operation: int, a: Array, b: Array, c: Array, details: Sequence[int]
    ) -> Array:
        size, p, q, r = details
        match operation:
            case op.CALL if p < len(OWN_FUNCTIONS):
                return getattr(np, OWN_FUNCTIONS[p])(a)
            case op.CALL:
                from scipy import special

                return getattr(special, self.calls[p - len(OWN_FUNCTIONS)])(*(a, b, c)[:q])
            case op.FILL | op.ZEROS:
                return np.full(size, a[0])
            case op.SEARCH:
                return 1.0 * np.searchsorted(a[1:-1], c, "right")
            case op.GATHER:
                return a[c.astype(int) + r]
            case op.SLICE:
                return a[p : p + size]
            case op.SUM:
                return b + a.sum()
            case op.PLACE:
                b[p : p + len(a)] += a
            case op.SCATTER:
                np.add.at(b, c.astype(int) + r, a)
            case op.MATMUL:
                return _matmul(a.reshape(size // (p * q), -1), b, p, q, r)
            case op.CONVOLVE:
                return convolution(a, b, p, size, bool(r))
            case op.RECUR:
                from scipy.signal import lfilter

                return lfilter([1.0], b, a.reshape(-1, p)).ravel()
            case op.ARGMAX:
                return a.reshape(size, -1).argmax(1) + np.arange(0.0, len(a), len(a) // size)
            case _:
                return run_hosted(self.hosts[p], a, b, size)
        return b


def stacked_factors(a: Array, b: Array, rows: int, columns: int, turned: int) -> list[Array]:
    """Return the two stacks of a MATMUL as matrices. `a` has a row for each of its own."""
    count = len(a)
    left = a.reshape(count, -1, rows).mT if turned & 1 else a.reshape(count, rows, -1)
    return [left, b.reshape(count, columns, -1).mT if turned & 2 else b.reshape(count, -1, columns)]


def _matmul(a: Array, b: Array, rows: int, columns: int, turned: int) -> Array:
    return np.matmul(*stacked_factors(a, b, rows, columns, turned)).ravel()
