"""Jacobians from a tape, folded into a QR factor a block of points at a time."""

from typing import NamedTuple

import numpy as np

from osculate.arrays.space import Array, combine, dot
from osculate.compiled.intrinsics import Pointer, shifted
from osculate.compiled.kernels import constants, jitable, vector_jitable, vector_kernel
from osculate.linalg.triangular import absorb, clear
from osculate.problems.losses import FOR_ERRORS, LINEAR, REWEIGHTED, next_floor, weigh
from osculate.solvers.squares.dense import DenseQR
from osculate.solvers.squares.paired import PairedDescent, Source
from osculate.solvers.squares.vectors import TRIAL, WORK, X
from osculate.tape.branch import Sweeps
from osculate.tape.program import new_heap
from osculate.tape.sweeps.arrays import copy, fill
from osculate.tape.sweeps.interpreter import EVERY_POINT, is_uniform, locate, run, times
from osculate.tape.sweeps.steps import BLOCK, FIRST_INPUT, LINE

# Python sees Ctrl-C only between kernels, so one call does about this much of the tape's work.
# That takes some hundredths of a second.
WORK_PER_CALL = 2 * 10**8
LEFT_BRANCH = -np.inf  # The cost of a sweep whose guard has failed.

# What a sweep does besides adding up the cost.
COST, FACTOR, PULL_BACK, RESIDUALS = constants(4)
(FIRST_POINT,) = constants(1)


class Sample(NamedTuple):
    """A tape's `Sweeps` and the data of one fit. The residuals are (model - target) * weight."""

    steps: Array
    outputs: Array
    data: Array
    at_point: int  # The first step that is not constant.
    stream: int  # The first step of the loop that is run a block at a time.
    points: int
    own: Array  # Predictors that differ from fit to fit.
    target: Array  # Empty for zeros.
    weight: Array  # Empty for ones. A point with no weight is left out, whatever its value.
    loss: int
    loss_scale: float
    is_likelihood: bool  # Whether the loss takes the model's values, and the target apart.


class Workspace(NamedTuple):
    heaps: Array  # For the tape at TRIAL, and at X.
    slopes: Array  # A block of the Jacobian's columns, then of the residuals, then of the weights.


def shared_part(sweeps: Sweeps, points: int) -> tuple[Array, Array, Array, int, int, int]:
    """Return the fields of a `Sample` that come from the tape."""
    return *sweeps[:3], sweeps.layout.at_point, sweeps.layout.stream, points


def workspace(sweeps: Sweeps, points: int) -> tuple[Array, Array]:
    # Rows a power of two apart would share a set of the cache.
    shape = len(sweeps.outputs), min(points + -points % LINE, BLOCK) + LINE
    return new_heap(sweeps.layout.heap, 2), new_heap(shape[1], shape[0])


def work_per_sweep(sweeps: Sweeps, points: int) -> int:
    """Count the tape's work and that of the QR factor."""
    return sweeps.layout.point_work + points * len(sweeps.outputs) ** 2


@jitable
def begin_sweep(sample: Sample, heap: Pointer, x: Array, first: int, skips: bool) -> bool:
    """Run the steps from `first` up to the stream, and say whether the guard holds."""
    data, own = shifted(sample.data, 0), sample.own
    for j in range(len(x)):
        heap[FIRST_INPUT + j] = x[j]
    for k in range(len(own) if first == 0 else 0):
        copy(
            shifted(heap, FIRST_INPUT + len(x) + k * sample.points),
            shifted(own[k], 0),
            sample.points,
        )
    run(sample.steps, heap, data, (first, sample.stream), 0, EVERY_POINT, skips)
    return locate(heap, data, sample.outputs[0], 0)[0] == 0


@jitable
def output_block(sample: Sample, heap: Pointer, output: int, start: int, count: int) -> Pointer:
    """Point at a block of an output."""
    found = locate(heap, shifted(sample.data, 0), sample.outputs[output], start)
    if not is_uniform(sample.outputs[output]):
        return found
    fill(heap, found[0], count)
    return heap


@vector_jitable
def _residuals(
    sample: Sample, values: Pointer, slopes: Array, start: int, count: int, floor: float
) -> float:
    """Write a block's residuals and weights after the Jacobian's columns, and return its cost."""
    size, last, total = len(slopes) - 2, len(slopes) - 1, 0.0
    target, weight = sample.target[start : start + count], sample.weight[start : start + count]
    subtract = target.size > 0 and not sample.is_likelihood
    for i in range(count):
        factor = weight[i] if weight.size else 1.0
        residual = (values[i] - (target[i] if subtract else 0.0)) * factor if factor else 0.0
        slopes[size, i], slopes[last, i] = residual, factor
        total += residual * residual
    if sample.loss == LINEAR:
        return 0.5 * total
    return weigh(sample.loss, sample.loss_scale, floor, target, slopes[size, :count], slopes[last])


@vector_kernel
def sweep(
    sample: Sample,
    work: Workspace,
    vectors: Array,
    job: int,
    floor: float,
    out: Array,
    begin: int,
    end: int,
    first: int,
) -> float:
    """Return the cost at TRIAL of a range of points, and do `job` for them into `out`.

    The steps before `first` have been run already.
    """
    slopes, size, cost = work.slopes, vectors.shape[1], 0.0
    # Pulling back takes the residuals at TRIAL, and then the Jacobian at X.
    turns, rows = 2 if job == PULL_BACK else 1, (sample.stream, len(sample.steps))
    for turn in range(turns):
        heap, skips = shifted(work.heaps[turn], 0), job == COST or turn < turns - 1
        row = 0 if turn and first <= sample.at_point else first
        if not begin_sweep(sample, heap, vectors[X if turn else TRIAL], row, skips):
            return LEFT_BRANCH
    for start in range(begin, end, BLOCK):
        count = min(BLOCK, end - start)
        for turn in range(turns):
            heap, skips = shifted(work.heaps[turn], 0), job == COST or turn < turns - 1
            run(sample.steps, heap, shifted(sample.data, 0), rows, start, start + count, skips)
            if turn == 0:
                values = output_block(sample, heap, 1, start, count)
                cost += _residuals(sample, values, slopes, start, count, floor)
        for j in range(0 if job == COST else size):
            column = output_block(sample, heap, 2 + j, start, count)
            for i in range(count):
                slopes[j, i] = times(column[i], slopes[size + 1, i])
        if job == FACTOR:
            absorb(out, slopes, count)
        elif job == PULL_BACK:
            for j in range(size):
                out[0, j] += dot(slopes[j, :count], slopes[size, :count])
        elif job == RESIDUALS:
            copy(shifted(out[0], start), shifted(slopes[size], 0), count)
    return cost


class TapedSource(Source):
    """Never holds the Jacobian: each block is folded into the factor as it is computed."""

    sample: Sample
    work: Workspace
    fresh: Array  # That of the `DenseQR` which it is paired with.
    ahead: float  # The cost at TRIAL if `fresh` holds the factor there already, else NaN.
    sweeps: int  # In this call of `fit_rows`.
    first_step: int  # Of the next sweep. The first one has run those that are constant.
    paused: bool  # Whether the last call left a fit unfinished.

    def configure(self, sample: Sample) -> None:
        self.sample = sample
        self.first_step, self.has_left = 0, False
        self.curvature_floor, self.ahead = REWEIGHTED, np.nan
        self.magnitude = _magnitude(sample.target, sample.weight, sample.is_likelihood)

    def sweep(self, job: int) -> float:
        """Do `job` for every point, into `fresh`."""
        clear(self.fresh)
        self.sweeps += 1
        sample, floor, first = self.sample, self.curvature_floor, self.first_step
        self.first_step = sample.at_point
        points = FIRST_POINT, sample.points
        cost = sweep(sample, self.work, self.vectors, job, floor, self.fresh, *points, first)
        self.has_left |= cost == LEFT_BRANCH
        return np.nan if self.has_left else cost

    def measure(self, expects_acceptance: bool) -> float:
        # While steps succeed, it is cheaper to factor in the same sweep than in a second one.
        cost = self.sweep(FACTOR if expects_acceptance else COST)
        self.ahead = cost if expects_acceptance else np.nan
        return cost

    def linearize(self, solver: DenseQR) -> float:
        cost = self.ahead if self.ahead < np.inf else self.sweep(FACTOR)
        self.ahead, self.curvature_floor = np.nan, next_floor(self.curvature_floor)
        return solver.adopt(cost)

    def pull_back(self) -> None:
        self.sweep(PULL_BACK)
        self.ahead = np.nan
        for j in range(self.vectors.shape[1]):
            self.vectors[WORK, j] = self.fresh[0, j]

    def prepare_errors(self, descent: PairedDescent) -> None:
        if self.sample.loss != LINEAR:
            combine(self.vectors, TRIAL, 1.0, X, 0.0, X)
            self.curvature_floor, self.ahead = FOR_ERRORS, np.nan
            descent.source.linearize(descent.solver)


@vector_kernel
def _magnitude(target: Array, weight: Array, counts: bool) -> float:
    total = 0.0
    for i in range(target.size):
        factor = weight[i] if weight.size else 1.0
        total += (target[i] if counts else (factor * target[i]) ** 2) if factor else 0.0
    return np.sqrt(total)
