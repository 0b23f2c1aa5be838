"""A taped fit whose loop runs in Python: to share a long sweep among cores, or to be watched."""

import numpy as np

from osculate.linalg.space import Array
from osculate.linalg.threads import core_count, map_in_threads
from osculate.linalg.triangular import absorb
from osculate.squares.dense import new_matrices
from osculate.squares.descent import Settings
from osculate.squares.losses import LINEAR
from osculate.squares.taped import (
    FACTOR,
    JACOBIAN,
    PULL_BACK,
    Sample,
    TapedDescent,
    Workspace,
    sweep,
    workspace,
)
from osculate.squares.vectors import ROWS
from osculate.tape.interpreter import make_plan
from osculate.tape.trace import Tape

# Points in one job. It is fixed, so that the answer does not depend on the number of cores.
CHUNK = 2**16


class TallDescent(TapedDescent):
    def __init__(self, sample: Sample, size: int, settings: Settings) -> None:
        self.settings, self.vectors = settings, np.zeros((ROWS, size))
        self.work = Workspace(*workspace(sample.code, sample.data.shape[1]))
        self.divide(new_matrices(size))
        self.configure(sample)

    def sweep(self, job: int) -> float:
        points, total = self.sample.data.shape[1], 0.0

        def sweep_chunk(begin: int) -> tuple[float, Array]:
            work, out = Workspace(*map(np.copy, self.work)), np.zeros_like(self.fresh)
            end = min(begin + CHUNK, points)
            return sweep(self.sample, work, self.vectors, job, self.caution, out, begin, end), out

        self.fresh.fill(0.0)
        starts = range(0, points, CHUNK)
        for cost, part in map_in_threads(sweep_chunk, starts, min(core_count(), len(starts))):
            total += cost
            if job == FACTOR:
                absorb(self.fresh, part.T.copy(), len(part))
            elif job == PULL_BACK:
                self.fresh += part
        return total


def taped_jacobian(tape: Tape, x: Array) -> Array:
    """Return the whole Jacobian of the taped model."""
    empty, points = np.empty(0), tape.data.shape[1]
    sample = Sample(*tape, np.empty((0, 0)), empty, empty, LINEAR, 1.0)
    work, columns = Workspace(*workspace(tape.code, points)), np.empty((len(x), points))
    make_plan(tape.code, work.plan)
    sweep(sample, work, np.tile(x, (ROWS, 1)), JACOBIAN, 1.0, columns, 0, points)
    return columns.T
