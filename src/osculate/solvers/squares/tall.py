"""A taped fit whose loop runs in Python: to divide a long sweep into jobs, or to be watched."""

from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.threads import core_count, map_in_threads
from osculate.linalg.triangular import absorb
from osculate.problems.losses import LINEAR
from osculate.solvers.squares.dense import new_matrices
from osculate.solvers.squares.descent import NOT_FINITE, RUNNING, Settings
from osculate.solvers.squares.taped import (
    BLOCK,
    FACTOR,
    JACOBIAN,
    PULL_BACK,
    WORK_PER_CALL,
    Sample,
    TapedDescent,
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


class TallDescent(TapedDescent):
    def __init__(
        self, sample: Sample, size: int, settings: Settings, threads: int | None = None
    ) -> None:
        self.settings, self.vectors = settings, np.zeros((ROWS, size))
        self.work = Workspace(*workspace(sample.code, sample.data.shape[1]))
        self.divide(new_matrices(size))
        self.configure(sample)
        self.chunk, self.threads = _chunk_length(sample.code, size), threads or core_count()

    def sweep(self, job: int) -> float:
        points, total = self.sample.data.shape[1], 0.0

        def sweep_chunk(begin: int) -> tuple[float, Array]:
            work, out = Workspace(*map(np.copy, self.work)), np.zeros_like(self.fresh)
            end = min(begin + self.chunk, points)
            return sweep(self.sample, work, self.vectors, job, self.caution, out, begin, end), out

        self.fresh.fill(0.0)
        starts = range(0, points, self.chunk)
        for cost, part in map_in_threads(sweep_chunk, starts, min(self.threads, len(starts))):
            total += cost
            if job == FACTOR:
                absorb(self.fresh, part.T.copy(), len(part))
            elif job == PULL_BACK:
                self.fresh += part
        return total


def fit_rows_in_python(
    shared: tuple[Any, ...],
    owns: Array,
    targets: Array,
    weights: Array,
    setups: Array,
    settings: Settings,
    out: Array,
) -> None:
    """Like `fit_rows`, for fits of which a single sweep would keep Ctrl-C waiting."""
    code, numerals, data, loss, loss_scale = shared
    for k, report in enumerate(out):
        own, target, weight, setup = (one[k % len(one)] for one in (owns, targets, weights, setups))
        sample = Sample(code, numerals, data, own, target, weight, loss, loss_scale)
        descent = TallDescent(
            sample, setup.shape[1], settings, threads=1
        )  # The caller owns the cores.
        verdict = RUNNING if descent.start(setup) else NOT_FINITE
        try:
            while verdict == RUNNING:
                verdict = descent.iterate()
            descent.prepare_errors()
        except KeyboardInterrupt:
            descent.report(verdict, report)
            raise
        descent.report(verdict, report)


def taped_jacobian(tape: Tape, x: Array) -> Array:
    """Return the whole Jacobian of the taped model."""
    empty, points = np.empty(0), tape.data.shape[1]
    sample = Sample(*tape, np.empty((0, 0)), empty, empty, LINEAR, 1.0)
    work, columns = Workspace(*workspace(tape.code, points)), np.empty((len(x), points))
    make_plan(tape.code, work.plan)
    vectors, chunk = np.tile(x, (ROWS, 1)), _chunk_length(tape.code, len(x))
    for begin in range(0, points, chunk):
        sweep(sample, work, vectors, JACOBIAN, 1.0, columns, begin, min(begin + chunk, points))
    return columns.T
