"""A tape swept from Python: to divide a long sweep into jobs, or to let a run be watched."""

import numpy as np

from osculate.arrays.space import EMPTY, Array
from osculate.compiled.threads import check_cancelled, core_count, map_in_threads
from osculate.linalg.triangular import absorb
from osculate.problems.losses import LINEAR, REWEIGHTED
from osculate.solvers.squares.dense import DenseQR
from osculate.solvers.squares.descent import Settings
from osculate.solvers.squares.paired import PairedDescent
from osculate.solvers.squares.taped import (
    FACTOR,
    LEFT_BRANCH,
    PULL_BACK,
    RESIDUALS,
    WORK_PER_CALL,
    Sample,
    TapedSource,
    Workspace,
    shared_part,
    sweep,
    work_per_sweep,
    workspace,
)
from osculate.solvers.squares.vectors import ROWS
from osculate.tape.branch import Sweeps
from osculate.tape.sweeps.steps import BLOCK

CHUNK = 2**16  # The most points in one job.
# The fewest, for each parameter. Merging a job's factor costs as much as one point for each.
LEAST_POINTS_PER_PARAMETER = 4
STREAMED_SHARE = 0.9  # Of the work. With less, each job would repeat too much of the rest.


def _chunk_length(sweeps: Sweeps, points: int, size: int) -> int:
    """Return the points in one job. The number of cores has no say, lest it change the answer."""
    affordable = WORK_PER_CALL * points // work_per_sweep(sweeps, points)
    return min(BLOCK * (max(affordable, LEAST_POINTS_PER_PARAMETER * size) // BLOCK + 1), CHUNK)


class TallSource(TapedSource):
    def __init__(self, sweeps: Sweeps, sample: Sample, solver: DenseQR, threads: int) -> None:
        self.vectors, self.fresh = solver.vectors, solver.fresh
        self.configure(sample)
        self.tape, self.chunk = sweeps, _chunk_length(sweeps, sample.points, len(self.fresh))
        layout = sweeps.layout
        is_streamed = layout.last_work >= STREAMED_SHARE * layout.point_work and not sample.own.size
        self.threads = threads if is_streamed else 1
        # Without threads, the steps before the stream are run once for all the jobs.
        self.shared = None if self.threads > 1 else Workspace(*workspace(sweeps, sample.points))

    def sweep(self, job: int) -> float:
        sample, total = self.sample, 0.0

        def sweep_chunk(begin: int) -> tuple[float, Array]:
            work = self.shared or Workspace(*workspace(self.tape, sample.points))
            out, end = np.zeros_like(self.fresh), min(begin + self.chunk, sample.points)
            first, floor = sample.stream if begin and self.shared else 0, self.curvature_floor
            return sweep(sample, work, self.vectors, job, floor, out, begin, end, first), out

        self.fresh.fill(0.0)
        starts = range(0, sample.points, self.chunk)
        for cost, part in map_in_threads(sweep_chunk, starts, min(self.threads, len(starts))):
            total += cost
            self.has_left |= cost == LEFT_BRANCH
            if job == FACTOR:
                absorb(self.fresh, part.T.copy(), len(part))
            elif job == PULL_BACK:
                self.fresh += part
        return np.nan if self.has_left else total


def tall_descent(
    sweeps: Sweeps, sample: Sample, settings: Settings, threads: int | None = None
) -> PairedDescent:
    solver = DenseQR(np.zeros((ROWS, len(sweeps.outputs) - 2)))
    source = TallSource(sweeps, sample, solver, threads or core_count())
    return PairedDescent(source, solver, settings)


def taped_values(sweeps: Sweeps, points: int, owns: Array, xs: Array) -> Array:
    """Return a row of the model's values for each row of parameters."""
    out, vectors = np.full((len(xs), 1, points), np.nan), np.empty((ROWS, xs.shape[1]))
    work, shared = Workspace(*workspace(sweeps, points)), shared_part(sweeps, points)
    for k, x in enumerate(xs):
        vectors[:] = x
        sample = Sample(*shared, owns[k % len(owns)], EMPTY, EMPTY, LINEAR, 1.0, False)
        sweep(sample, work, vectors, RESIDUALS, REWEIGHTED, out[k], 0, points, 0)
        check_cancelled()
    return out[:, 0]
