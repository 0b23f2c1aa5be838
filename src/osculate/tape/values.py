"""A tape's values, for many sets of parameters at once."""

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.kernels import kernel
from osculate.tape.interpreter import forward, make_plan
from osculate.tape.trace import Tape

BLOCK = 256  # Points whose rows of the tape stay in cache together.


@kernel
def _evaluate(
    out: Array, tape: tuple[Array, ...], owns: Array, xs: Array, plan: Array, values: Array
) -> None:
    code, constants, data = tape
    make_plan(code, plan)
    for k in range(len(out)):
        own = owns[k % len(owns)]
        for start in range(0, out.shape[1], BLOCK):
            count = min(BLOCK, out.shape[1] - start)
            forward(code, plan, constants, data, own, xs[k], values, start, count, start > 0)
            for i in range(count):
                out[k, start + i] = values[len(code) - 1, i]


def taped_values(tape: Tape, owns: Array, xs: Array) -> Array:
    """Return a row of the model's values for each row of parameters."""
    out, rows = np.empty((len(xs), tape.data.shape[1])), len(tape.code)
    work = np.empty((rows, 3), bool), np.empty((rows + 1, BLOCK + 8))
    _evaluate(out, tuple(tape), owns, np.ascontiguousarray(xs), *work)
    return out
