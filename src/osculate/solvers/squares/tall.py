"""A tape swept from Python: to divide a long sweep into jobs, or to let a run be watched."""

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.threads import core_count, map_in_threads
from osculate.linalg.triangular import absorb
from osculate.problems.losses import LINEAR, REWEIGHTED
from osculate.solvers.squares.dense import DenseQR
from osculate.solvers.squares.descent import Settings
from osculate.solvers.squares.paired import PairedDescent
from osculate.solvers.squares.taped import (
    BLOCK,
    FACTOR,
    JACOBIAN,
    PULL_BACK,
    WORK_PER_CALL,
    Sample,
    TapedSource,
    Workspace,
    sweep,
    work_per_point,
    workspace,
)
from osculate.solvers.squares.vectors import ROWS
from osculate.tape.interpreter import make_plan
from osculate.tape.trace import Tape

CHUNK = 2**16  # The most points in one job.
# The fewest, for each parameter. Merging a job's factor costs as much as one point for each.
LEAST_POINTS_PER_PARAMETER = 4


def _chunk_length(code: Array, size: int) -> int:
    """Return the points in one job. The number of cores has no say, lest it change the answer."""
    points = max(WORK_PER_CALL // work_per_point(code, size), LEAST_POINTS_PER_PARAMETER * size)
    return min(BLOCK * (points // BLOCK + 1), CHUNK)


class TallSource(TapedSource):
    def __init__(self, sample: Sample, solver: DenseQR, threads: int) -> None:
        self.vectors, self.fresh = solver.vectors, solver.fresh
        self.work = Workspace(*workspace(sample.code, sample.data.shape[1]))
        self.configure(sample)
        self.chunk, self.threads = _chunk_length(sample.code, len(self.fresh)), threads

    def sweep(self, job: int) -> float:
        points, total = self.sample.data.shape[1], 0.0

        def sweep_chunk(begin: int) -> tuple[float, Array]:
            work, out = Workspace(*map(np.copy, self.work)), np.zeros_like(self.fresh)
            end, floor = min(begin + self.chunk, points), self.curvature_floor
            return sweep(self.sample, work, self.vectors, job, floor, out, begin, end), out

        self.fresh.fill(0.0)
        starts = range(0, points, self.chunk)
        for cost, part in map_in_threads(sweep_chunk, starts, min(self.threads, len(starts))):
            total += cost
            if job == FACTOR:
                absorb(self.fresh, part.T.copy(), len(part))
            elif job == PULL_BACK:
                self.fresh += part
        return total


def tall_descent(
    sample: Sample, size: int, settings: Settings, threads: int | None = None
) -> PairedDescent:
    solver = DenseQR(np.zeros((ROWS, size)))
    return PairedDescent(TallSource(sample, solver, threads or core_count()), solver, settings)


def taped_jacobian(tape: Tape, x: Array) -> Array:
    """Return the whole Jacobian of the taped model."""
    empty, points = np.empty(0), tape.data.shape[1]
    sample = Sample(*tape, np.empty((0, 0)), empty, empty, LINEAR, 1.0, False)
    work, columns = Workspace(*workspace(tape.code, points)), np.empty((len(x), points))
    make_plan(tape.code, work.plan)
    vectors, chunk = np.tile(x, (ROWS, 1)), _chunk_length(tape.code, len(x))
    for begin in range(0, points, chunk):
        end = min(begin + chunk, points)
        sweep(sample, work, vectors, JACOBIAN, REWEIGHTED, columns, begin, end)
    return columns.T
