"""Fits on a tape with the whole loop compiled: one, or many in a row."""

from functools import cache
from typing import Any, Final

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.first_run import compile_ahead
from osculate.compiled.kernels import JIT_DISABLED, compile_for, kernel
from osculate.compiled.structs import CompiledClass
from osculate.compiled.threads import check_cancelled
from osculate.problems.losses import Loss
from osculate.problems.parameters import Parameters
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.dense import DenseQR, new_matrices
from osculate.solvers.squares.descent import (
    NOT_FINITE,
    RUNNING,
    Settings,
    pack_settings,
    unpack_settings,
)
from osculate.solvers.squares.outcome import EVALUATIONS, Interrupted, Outcome, report_width
from osculate.solvers.squares.paired import LinearSolver, PairedDescent, Source
from osculate.solvers.squares.tall import tall_descent
from osculate.solvers.squares.taped import (
    WORK_PER_CALL,
    Sample,
    TapedSource,
    Workspace,
    shared_part,
    work_per_sweep,
    workspace,
)
from osculate.solvers.squares.vectors import ROWS, setups_of
from osculate.tape.branch import Branch, Sweeps
from osculate.tape.program import GRAPH_JOBS

Memory = tuple[Array, tuple[Array, Array], Array, Array]  # The first four of `fit_rows`.

NO_OWN_DATA = np.empty((1, 0, 0))
MOST_KEPT = 50_000  # Numbers in the heap and a matrix, for memory to be kept for the next fit.
OWN: Final = 6  # The place of `own` in a `Sample`: a fit's data go there, among shared fields.
STEP_POINTS = 4  # Solving for a step costs as much as sweeping this many for each parameter.

_MATRIX, _VECTOR = np.empty((0, 0)), np.empty(0)
_SHARED = _MATRIX.astype(np.int64), _VECTOR.astype(np.int64), _VECTOR, 0, 0, 0
_EXAMPLES: dict[Any, Any] = {
    Array: _MATRIX,
    tuple[float, float]: (0.0, 0.0),
    Settings: Settings(),
    Sample: Sample(*_SHARED, _MATRIX, _VECTOR, _VECTOR, 0, 0.0, False),
    Workspace: Workspace(_MATRIX, _MATRIX),
}
SOLVER = CompiledClass(DenseQR, _EXAMPLES, ("solve", "apply_inverse", "predict"))
SOURCE = CompiledClass(TapedSource, _EXAMPLES | {DenseQR: SOLVER}, ("sweep", "linearize"))
DESCENT = CompiledClass(
    PairedDescent,
    _EXAMPLES | {Source: SOURCE, LinearSolver: SOLVER},
    ("advance", "accelerate", "confine", "dogleg", "evaluate", "correct", "move"),
)
_descent_in = DESCENT.view
# The last small fit's memory, by its layout: allocating is a tenth of such a fit. A user takes it
# out, so no two threads share it.
_spare: dict[tuple[int, int, int], Memory] = {}


@kernel
def fit_rows(
    state: Array,
    work: tuple[Array, Array],
    vectors: Array,
    matrices: Array,
    shared: tuple[Array, Array, Array, int, int, int, int, float, bool],
    owns: Array,
    targets: Array,
    weights: Array,
    setups: Array,
    numbers: Array,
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
    source, solver = descent.source, descent.solver
    solver.use_memory(vectors, matrices)
    source.vectors, source.fresh = vectors, solver.fresh
    source.work, source.sweeps = Workspace(*work), 0
    descent.vectors, descent.settings = vectors, unpack_settings(numbers)
    for k in range(first, len(out)):
        verdict = RUNNING
        if not source.paused:
            own, target = owns[k % len(owns)], targets[k % len(targets)]
            weight = weights[k % len(weights)]
            source.configure(Sample(*shared[:OWN], own, target, weight, *shared[OWN:]))
            verdict = RUNNING if descent.start(setups[k % len(setups)]) else NOT_FINITE
        while verdict == RUNNING and source.sweeps < most_sweeps:
            verdict = descent.iterate()
            verdict = NOT_FINITE if source.has_left else verdict
        source.paused = verdict == RUNNING
        if not source.paused:
            source.prepare_errors(descent)
        descent.report(verdict, out[k])
        if source.sweeps >= most_sweeps:
            return k if source.paused else k + 1
    return len(out)


def _fit_rows_in_python(
    branch: Branch,
    shared: tuple[Any, ...],
    owns: Array,
    targets: Array,
    weights: Array,
    setups: Array,
    settings: Settings,
    out: Array,
) -> None:
    """Like `fit_rows`, for fits of which a single sweep would keep Ctrl-C waiting."""
    for k, report in enumerate(out):
        own, target, weight, setup = (one[k % len(one)] for one in (owns, targets, weights, setups))
        sample = Sample._make((*shared[:OWN], own, target, weight, *shared[OWN:]))
        # The caller owns the cores.
        descent = tall_descent(branch, sample, settings, threads=1)
        verdict = RUNNING if descent.start(setup) else NOT_FINITE
        try:
            while verdict == RUNNING:
                verdict = descent.iterate()
                verdict = NOT_FINITE if descent.source.has_left else verdict
            descent.source.prepare_errors(descent)
        except KeyboardInterrupt:
            descent.report(verdict, report)
            raise
        descent.report(verdict, report)


def _compile_fit_rows() -> None:
    rows, shared = np.empty((0, 0, 0)), (*_SHARED, 0, 0.0, False)
    memory = _SHARED[1], (_MATRIX, _MATRIX), _MATRIX, new_matrices(1)
    compile_for(fit_rows, *memory, shared, rows, _MATRIX, _MATRIX, rows, _VECTOR, _MATRIX, 0, 0)


FIRST_JOBS = [
    *GRAPH_JOBS,
    _compile_fit_rows,
    *(method.load for owner in (SOURCE, DESCENT, SOLVER) for method in owner.separate),
]


@cache
def prepare_kernels() -> None:
    compile_ahead(__name__, "the solvers for fits")


def is_compilable(problem: SquaresProblem) -> bool:
    """Say whether kernels can compute the cost with no call of Python."""
    tape, is_plain = problem.tape, problem.residuals.weight.ndim == 1 and problem.loss.number >= 0
    if tape is None or not (is_plain and tape.scalars):
        return False
    prepare_kernels()  # Before the next line compiles some of them by itself.
    return tape.branch.sweeps is not None


def _new_memory(sweeps: Sweeps, points: int, size: int) -> Memory:
    state = DESCENT.blank.copy()
    return state, workspace(sweeps, points), np.zeros((ROWS, size)), new_matrices(size)


def run_fits(
    branch: Branch,
    loss: Loss,
    owns: Array,
    targets: Array,
    weights: Array,
    parameters: Parameters,
    settings: Settings,
) -> Array:
    """Return a report for each fit. The data have a row for each, or one that they all share.

    A fit that leaves the branch ends as NOT_FINITE. Ctrl-C during a single fit raises
    `Interrupted`, with its best point.
    """
    prepare_kernels()
    sweeps, points, setups = branch.sweeps, branch.points, setups_of(parameters)
    assert sweeps is not None
    shared = *shared_part(sweeps, points), loss.number, loss.scale, loss.is_likelihood
    size, count = setups.shape[2], max(len(owns), len(targets), len(weights), len(setups))
    out = np.zeros((count, report_width(size)))
    most_sweeps = WORK_PER_CALL // work_per_sweep(sweeps, points + STEP_POINTS * size)
    try:
        if most_sweeps == 0 or JIT_DISABLED:
            _fit_rows_in_python(branch, shared, owns, targets, weights, setups, settings, out)
            return out
        layout, row = (sweeps.layout.heap, points, size), 0
        memory = _spare.pop(layout, None) or _new_memory(sweeps, points, size)
        given = *memory, shared, owns, targets, weights, setups, pack_settings(settings), out
        while (row := fit_rows(*given, row, most_sweeps)) < count:
            check_cancelled()
        if sweeps.layout.heap + size * size <= MOST_KEPT:
            _spare.clear()
            _spare[layout] = memory
    except KeyboardInterrupt:
        if count == 1 and out[0, EVALUATIONS]:
            raise Interrupted(Outcome(out[0], size)) from None
        raise
    return out
