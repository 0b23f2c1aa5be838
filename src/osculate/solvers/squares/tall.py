"""A tape swept from Python: to divide a long sweep into jobs, or to let a run be watched."""

from functools import partial
from typing import Any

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
from osculate.tape.branch import Branch, Sweeps
from osculate.tape.sweeps.steps import BLOCK

CHUNK = 2**16  # The most points in one job.
# The fewest, for each parameter. Merging a job's factor costs as much as one point for each.
LEAST_POINTS_PER_PARAMETER = 4


def _chunk_length(sweeps: Sweeps, points: int, size: int) -> int:
    """Return the points in one job. The number of cores has no say, lest it change the answer."""
    affordable = WORK_PER_CALL * points // work_per_sweep(sweeps, points)
    return min(BLOCK * (max(affordable, LEAST_POINTS_PER_PARAMETER * size) // BLOCK + 1), CHUNK)


class Piece:
    """A stretch of the points, with its own sweeps."""

    def __init__(self, sweeps: Sweeps, span: slice, whole: Sample, threads: int) -> None:
        points, layout = span.stop - span.start, sweeps.layout
        data = whole.own, whole.target[span], whole.weight[span]
        self.sweeps, self.sample = sweeps, Sample(*shared_part(sweeps, points), *data, *whole[-3:])
        self.chunk = _chunk_length(sweeps, points, len(sweeps.outputs) - 2)
        self.starts = range(0, points, self.chunk)
        # With threads, each job repeats the steps before the stream.
        repeated = len(self.starts) * (layout.point_work - layout.last_work)
        is_streamed = repeated <= layout.last_work and not whole.own.size
        self.threads = min(threads, len(self.starts)) if is_streamed else 1
        # Without threads, the steps before the stream are run once for all the jobs.
        self.shared = None if self.threads > 1 else Workspace(*workspace(sweeps, points))

    def sweep(self, vectors: Array, job: int, floor: float, begin: int) -> tuple[float, Array]:
        sample, size = self.sample, vectors.shape[1]
        work = self.shared or Workspace(*workspace(self.sweeps, sample.points))
        out, end = np.zeros((size, size + 1)), min(begin + self.chunk, sample.points)
        first = sample.stream if begin and self.shared else 0
        return sweep(sample, work, vectors, job, floor, out, begin, end, first), out


class TallSource(TapedSource):
    def __init__(self, branch: Branch, sample: Sample, solver: DenseQR, threads: int) -> None:
        self.vectors, self.fresh = solver.vectors, solver.fresh
        self.configure(sample)
        is_whole = sample.own.size or sample.points <= CHUNK
        pieces: Any = [(slice(0, sample.points), branch.sweeps)] if is_whole else branch.pieces
        self.pieces = [Piece(sweeps, span, sample, threads) for span, sweeps in pieces]

    def sweep(self, job: int) -> float:
        total = 0.0
        self.fresh.fill(0.0)
        for piece in self.pieces:
            sweep_chunk = partial(piece.sweep, self.vectors, job, self.curvature_floor)
            for cost, part in map_in_threads(sweep_chunk, piece.starts, piece.threads):
                total += cost
                self.has_left |= cost == LEFT_BRANCH
                if job == FACTOR:
                    absorb(self.fresh, part.T.copy(), len(part))
                elif job == PULL_BACK:
                    self.fresh += part
        return np.nan if self.has_left else total


def tall_descent(
    branch: Branch, sample: Sample, settings: Settings, threads: int | None = None
) -> PairedDescent:
    solver = DenseQR(np.zeros((ROWS, branch.size)))
    source = TallSource(branch, sample, solver, threads or core_count())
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
