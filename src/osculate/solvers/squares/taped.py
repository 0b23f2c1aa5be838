"""Jacobians from a tape, folded into a QR factor a block of points at a time."""

from typing import NamedTuple

import numpy as np

from osculate.arrays.space import Array, combine, dot
from osculate.compiled.kernels import constants, vector_kernel
from osculate.linalg.triangular import absorb, clear
from osculate.problems.losses import FOR_ERRORS, LINEAR, REWEIGHTED, next_floor, weigh
from osculate.solvers.squares.dense import DenseQR
from osculate.solvers.squares.paired import PairedDescent, Source
from osculate.solvers.squares.vectors import TRIAL, WORK, X
from osculate.tape.interpreter import backward, forward, make_plan

BLOCK = 256  # Points whose rows of the tape stay in cache together.
# Python sees Ctrl-C only between kernels, so one call does about this many operations on single
# points. They take some hundredths of a second, or under one if all are special functions.
WORK_PER_CALL = 2 * 10**7

# What a sweep does besides adding up the cost.
COST, FACTOR, PULL_BACK, JACOBIAN = constants(4)
(FIRST_POINT,) = constants(1)


class Sample(NamedTuple):
    """A tape and the data of one fit. The residuals are (model - target) * weight."""

    code: Array
    constants: Array
    data: Array
    own: Array  # Predictors that differ from fit to fit.
    target: Array  # Empty for zeros.
    weight: Array  # Empty for ones. A point with no weight is left out, whatever its value.
    loss: int
    loss_scale: float
    is_likelihood: bool  # Whether the loss takes the model's values, and the target apart.


class Workspace(NamedTuple):
    plan: Array
    values: Array
    slopes: Array


def workspace(code: Array, points: int) -> tuple[Array, Array, Array]:
    shape = len(code) + 1, min(points, BLOCK) + 8  # Rows a power of two apart would share a set.
    return np.empty((len(code), 3), bool), np.empty(shape), np.empty(shape)


def work_per_point(code: Array, size: int) -> int:
    """Count the tape's operations, and those of the QR factor, which are several times faster."""
    return len(code) + size * size // 4


@vector_kernel
def _residuals(
    sample: Sample, work: Workspace, size: int, start: int, count: int, floor: float
) -> float:
    """Write a block's residuals after the Jacobian's rows, and its weights; return its cost."""
    values, slopes, last, total = work.values, work.slopes, len(sample.code) - 1, 0.0
    target, weight = sample.target[start : start + count], sample.weight[start : start + count]
    subtract = target.size > 0 and not sample.is_likelihood
    for i in range(count):
        factor = weight[i] if weight.size else 1.0
        residual = (values[last, i] - (target[i] if subtract else 0.0)) * factor if factor else 0.0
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
) -> float:
    """Return the cost at TRIAL of a range of points, and do `job` for them into `out`."""
    code, plan, values, slopes = sample.code, work.plan, work.values, work.slopes
    size, cost = vectors.shape[1], 0.0
    for start in range(begin, end, BLOCK):
        count, again = min(BLOCK, end - start), start > begin and job != PULL_BACK
        # Pulling back takes the residuals at TRIAL, and then the Jacobian at X.
        for turn in range(2 if job == PULL_BACK else 1):
            x = vectors[X if turn else TRIAL]
            forward(
                code,
                plan,
                sample.constants,
                sample.data,
                sample.own,
                x,
                values,
                start,
                count,
                again,
            )
            if turn == 0:
                cost += _residuals(sample, work, size, start, count, floor)
        if job != COST:
            backward(code, plan, values, slopes, size, count)
        if job == FACTOR:
            absorb(out, slopes, count)
        elif job == PULL_BACK:
            for j in range(size):
                out[0, j] += dot(slopes[j, :count], slopes[size, :count])
        elif job == JACOBIAN:
            for j in range(len(out)):
                for i in range(count):
                    out[j, start + i] = slopes[j, i]
    return cost


class TapedSource(Source):
    """Never holds the Jacobian: each block is folded into the factor as it is computed."""

    sample: Sample
    work: Workspace
    fresh: Array  # That of the `DenseQR` which it is paired with.
    ahead: float  # The cost at TRIAL if `fresh` holds the factor there already, else NaN.
    sweeps: int  # In this call of `fit_rows`.
    paused: bool  # Whether the last call left a fit unfinished.

    def configure(self, sample: Sample) -> None:
        self.sample = sample
        make_plan(sample.code, self.work.plan)
        self.curvature_floor, self.ahead = REWEIGHTED, np.nan
        self.magnitude = _magnitude(sample.target, sample.weight, sample.is_likelihood)

    def sweep(self, job: int) -> float:
        """Do `job` for every point, into `fresh`."""
        clear(self.fresh)
        self.sweeps += 1
        begin, end, floor = FIRST_POINT, self.sample.data.shape[1], self.curvature_floor
        return sweep(self.sample, self.work, self.vectors, job, floor, self.fresh, begin, end)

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
