"""Least squares on a tape, a block of points at a time, with the whole loop compiled."""

import sys
import threading
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import Array, combine, dot
from osculate.compiled.kernels import (
    JIT_DISABLED,
    constants,
    in_another_process,
    jitable,
    kernel,
    vector_kernel,
)
from osculate.compiled.structs import CompiledClass
from osculate.compiled.threads import check_cancelled
from osculate.linalg.triangular import absorb, clear
from osculate.problems.losses import FOR_ERRORS, LINEAR, POISSON, next_caution, weigh
from osculate.solvers.squares.dense import DenseDescent, new_matrices, report_width
from osculate.solvers.squares.descent import NOT_FINITE, RUNNING, Settings
from osculate.solvers.squares.outcome import Interrupted, Outcome
from osculate.solvers.squares.vectors import CUTOFF, EVALUATIONS, ROWS, TRIAL, WORK, X
from osculate.steps.damping import DampingRule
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
    sample: Sample, work: Workspace, size: int, start: int, count: int, caution: float
) -> float:
    """Write a block's residuals after the Jacobian's rows, and its weights; return its cost."""
    values, slopes, last, total = work.values, work.slopes, len(sample.code) - 1, 0.0
    target, weight = sample.target[start : start + count], sample.weight[start : start + count]
    subtract = target.size > 0 and sample.loss != POISSON
    for i in range(count):
        factor = weight[i] if weight.size else 1.0
        residual = (values[last, i] - (target[i] if subtract else 0.0)) * factor if factor else 0.0
        slopes[size, i], slopes[last, i] = residual, factor
        total += residual * residual
    if sample.loss == LINEAR:
        return 0.5 * total
    return weigh(
        sample.loss, sample.loss_scale, caution, target, slopes[size, :count], slopes[last]
    )


@vector_kernel
def sweep(
    sample: Sample,
    work: Workspace,
    vectors: Array,
    job: int,
    caution: float,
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
                cost += _residuals(sample, work, size, start, count, caution)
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


class TapedDescent(DenseDescent):
    """Never holds the Jacobian: each block is folded into the factor as it is computed."""

    sample: Sample
    work: Workspace
    caution: float
    ahead: float  # The cost at TRIAL if `fresh` holds the factor there already, else NaN.
    sweeps: int  # In this call of `fit_rows`.
    paused: bool  # Whether the last call left a fit unfinished.

    def configure(self, sample: Sample) -> None:
        self.sample = sample
        make_plan(sample.code, self.work.plan)
        self.cutoff, self.caution, self.ahead = CUTOFF, 1.0, np.nan
        self.magnitude = _magnitude(sample.target, sample.weight, sample.loss == POISSON)

    def sweep(self, job: int) -> float:
        """Do `job` for every point, into `fresh`."""
        clear(self.fresh)
        self.sweeps += 1
        begin, end = FIRST_POINT, self.sample.data.shape[1]
        return sweep(
            self.sample, self.work, self.vectors, job, self.caution, self.fresh, begin, end
        )

    def measure(self) -> float:
        # While steps succeed, it is cheaper to factor in the same sweep than in a second one.
        cost = self.sweep(FACTOR if self.hopeful else COST)
        self.ahead = cost if self.hopeful else np.nan
        return cost

    def linearize(self) -> float:
        cost = self.ahead if self.ahead < np.inf else self.sweep(FACTOR)
        self.ahead, self.caution = np.nan, next_caution(self.caution)
        return self.adopt(cost)

    def pull_back(self) -> None:
        self.sweep(PULL_BACK)
        self.ahead = np.nan
        for j in range(self.vectors.shape[1]):
            self.vectors[WORK, j] = self.fresh[0, j]

    def prepare_errors(self) -> None:
        """Weigh the rows by the loss's true curvature, as the covariance needs."""
        if self.sample.loss != LINEAR:
            combine(self.vectors, TRIAL, 1.0, X, 0.0, X)
            self.caution, self.ahead = FOR_ERRORS, np.nan
            self.linearize()


@vector_kernel
def _magnitude(target: Array, weight: Array, counts: bool) -> float:
    total = 0.0
    for i in range(target.size):
        factor = weight[i] if weight.size else 1.0
        total += (target[i] if counts else (factor * target[i]) ** 2) if factor else 0.0
    return np.sqrt(total)


_MATRIX, _VECTOR = np.empty((0, 0)), np.empty(0)
SEPARATE = (
    *("sweep", "solve_free", "apply_inverse", "predict", "confine", "accelerate", "dogleg"),
    *("evaluate", "correct", "linearize", "move", "advance"),
)
COMPILED = CompiledClass(
    TapedDescent,
    {
        Array: _MATRIX,
        Settings: Settings(),
        Sample: Sample(
            _MATRIX.astype(np.int64), _VECTOR, _MATRIX, _MATRIX, _VECTOR, _VECTOR, 0, 0.0
        ),
        Workspace: Workspace(_MATRIX.astype(bool), _MATRIX, _MATRIX),
    },
    SEPARATE,
)
_descent_in = COMPILED.view
_first_fit = threading.Lock()


@kernel
def fit_rows(
    state: Array,
    shared: tuple[Any, ...],
    owns: Array,
    targets: Array,
    weights: Array,
    setups: Array,
    numbers: Array,
    work: tuple[Array, Array, Array],
    vectors: Array,
    matrices: Array,
    out: Array,
    first: int,
    most_sweeps: int,
) -> int:
    """Run one fit for each row of `out`. An input with a single row is shared by them all.

    After `most_sweeps` it reports on the fit at hand, and returns the `first` row for the next
    call, which goes on exactly where this one paused.
    Arguments are plain tuples and arrays, which Numba takes from Python many times faster.
    """
    descent = _descent_in(state)
    descent.sweeps = 0
    descent.work, descent.vectors = Workspace(*work), vectors
    descent.settings = unpack_settings(numbers)
    descent.divide(matrices)
    code, numerals, data, loss, loss_scale = shared
    for k in range(first, len(out)):
        verdict = RUNNING
        if not descent.paused:
            own, target = owns[k % len(owns)], targets[k % len(targets)]
            weight = weights[k % len(weights)]
            descent.configure(Sample(code, numerals, data, own, target, weight, loss, loss_scale))
            verdict = RUNNING if descent.start(setups[k % len(setups)]) else NOT_FINITE
        while verdict == RUNNING and descent.sweeps < most_sweeps:
            verdict = descent.iterate()
        descent.paused = verdict == RUNNING
        if not descent.paused:
            descent.prepare_errors()
        descent.report(verdict, out[k])
        if descent.sweeps >= most_sweeps:
            return k if descent.paused else k + 1
    return len(out)


@lru_cache(maxsize=64)
def _packed(settings: Settings) -> Array:
    return np.array(settings[:-1], float)


@jitable
def unpack_settings(numbers: Array) -> Settings:
    rule = DampingRule(True, 0.9, 2.0)  # The default, which is all that compiled fits offer.
    n = numbers
    return Settings(int(n[0]), n[1], n[2], n[3], int(n[4]), n[5], n[6], n[7], n[8], n[9] > 0, rule)


@cache
def _blank_state() -> Array:
    """On the first fit after installing, say why it waits, and compile on two cores."""
    with _first_fit:  # Other threads wait here, and then find it done.
        check_cancelled()
        if not COMPILED.is_ready():
            notice = "osculate: compiling the fitting kernels; this takes some seconds, once."
            print(notice, file=sys.stderr)
            with in_another_process(f"from {__name__} import COMPILED; COMPILED.compile('sweep')"):
                for name in SEPARATE[1:]:
                    COMPILED.compile(name)
        return COMPILED.blank


def run_fits(
    shared: tuple[Any, ...],
    owns: Array,
    targets: Array,
    weights: Array,
    setups: Array,
    settings: Settings,
) -> Array:
    """Return a report for each fit. `shared` is the tape, the loss and the loss's scale.

    Ctrl-C during a single fit raises `Interrupted`, with its best point.
    """
    size, count = setups.shape[2], max(len(owns), len(targets), len(weights), len(setups))
    code, points = shared[0], shared[2].shape[1]
    out = np.zeros((count, report_width(size)))
    # Solving for a step costs about as much as sweeping 4 points for each parameter.
    most_sweeps = WORK_PER_CALL // ((points + 4 * size) * work_per_point(code, size))
    try:
        if most_sweeps == 0 or JIT_DISABLED:
            from osculate.solvers.squares.tall import fit_rows_in_python

            fit_rows_in_python(shared, owns, targets, weights, setups, settings, out)
            return out
        state, numbers, row = _blank_state().copy(), _packed(settings), 0
        work, vectors, matrices = (
            workspace(code, points),
            np.zeros((ROWS, size)),
            new_matrices(size),
        )
        given = state, shared, owns, targets, weights, setups, numbers, work, vectors, matrices, out
        while (row := fit_rows(*given, row, most_sweeps)) < count:
            check_cancelled()
    except KeyboardInterrupt:
        if count == 1 and out[0, EVALUATIONS]:
            raise Interrupted(Outcome(out[0], size)) from None
        raise
    return out
