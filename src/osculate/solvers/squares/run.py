"""Choose the source of Jacobians and the linear solver that suit a problem, and drive them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from osculate.arrays.space import EPSILON, NUMPY, Array, dot
from osculate.derivatives.coloured import SparseJacobian
from osculate.derivatives.jacobians import DifferencedJacobian
from osculate.derivatives.noise import NOISY
from osculate.problems.parameters import Parameters
from osculate.problems.reasons import Halt, Reason
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.called import CalledSource, DifferencedSource
from osculate.solvers.squares.chord import ChordDescent, ChordSource
from osculate.solvers.squares.dense import BLOCKED_SIZE, DenseQR
from osculate.solvers.squares.descent import BUDGET, CONVERGED, NOT_FINITE, RUNNING, STALLED
from osculate.solvers.squares.differenced import DifferencedDescent
from osculate.solvers.squares.fits import NO_OWN_DATA, is_compilable, run_fits
from osculate.solvers.squares.options import Options, settings_for
from osculate.solvers.squares.outcome import (
    COST,
    EVALUATIONS,
    GTOL,
    HEADER,
    NOISE,
    VERDICT,
    Interrupted,
    Outcome,
    Outcomes,
    report_width,
)
from osculate.solvers.squares.paired import PairedDescent
from osculate.solvers.squares.tall import CHUNK, tall_descent
from osculate.solvers.squares.taped import Sample, shared_part
from osculate.solvers.squares.vectors import GRADIENT, NORMS, SCALE, START, WORK, X, setups_of
from osculate.tape.obstacles import Untraceable

Ending = tuple[int, str]  # A verdict, and a message if its cause is known.

# The margins on the noise, made for float64, would swallow half of float32's digits. So a coarse
# precision counts as this much finer, and its Jacobian's error as this many roundings.
COARSE_ALLOWANCE, COARSE_CUTOFF = 32, 4
MOST_SHARPENINGS = 4  # Each measures the noise anew, which costs several Jacobians.
# Sharper differences have shown nothing new if no column's norm changed by this share, and the
# noise did not grow by this factor.
SAME_COLUMNS, SAME_NOISE = 0.5, 2
INVERSE_ITERATIONS = 2  # Each costs a solve, and shrinks the stiff part by the condition number.
# Of the travel. Those solves magnify it by far more, if J lacks a direction. An iterative one sees
# only what is well above its tolerance, and gets the second.
ASYMMETRY, ITERATIVE_ASYMMETRY = 1e-6, 1e-2


def runs_compiled(problem: SquaresProblem, options: Options) -> bool:
    return is_compilable(problem) and not options.matrix_free


def run(problem: SquaresProblem, parameters: Parameters, options: Options) -> Outcome:
    """Run from these parameters, in place of the problem's own, to the solver's own verdict."""
    if not runs_compiled(problem, options):
        outcome = _run_called(problem, parameters, options)
    else:
        assert problem.tape is not None
        branch = problem.tape.branch
        if options.observer is None and branch.points <= CHUNK:
            outcome = Outcome(_run_compiled(problem, parameters, options)[0], len(parameters.start))
        else:
            outcome = _run_tall(problem, parameters, options)
        if outcome.reason is Reason.NOT_FINITE and branch.tape.guards:
            outcome = _run_called(problem, parameters, options)  # It follows a change of branch.
    if outcome.reason == Reason.INTERRUPTED:
        raise Interrupted(outcome)
    return outcome


def run_each(problem: SquaresProblem, parameters: Parameters, options: Options) -> Outcomes:
    """Run from each row of the parameters."""
    size = parameters.size
    if problem.tape and runs_compiled(problem, options):
        reports = _run_compiled(problem, parameters, options)
        is_left = (reports[:, VERDICT] == NOT_FINITE) & problem.tape.branch.tape.guards
    else:
        reports = np.zeros((len(parameters.start), report_width(size)))
        is_left = np.ones(len(reports), bool)
    for k in np.flatnonzero(is_left).tolist():
        report = run(problem, parameters.row(k), options).report
        reports[k, : len(report)] = report
    return Outcomes(reports, size)


def linearized(problem: SquaresProblem, parameters: Parameters, options: Options) -> Outcome:
    """Return the cost and the Jacobian's factor at the start, and take no step."""
    return run(problem, parameters, options._replace(evaluation_limit=1, observer=None))


def _run_compiled(problem: SquaresProblem, parameters: Parameters, options: Options) -> Array:
    assert problem.tape is not None
    data, settings = problem.residuals, settings_for(options, "exact", parameters.start.shape[-1])
    rows = NO_OWN_DATA, data.target[None], data.weight[None]
    return run_fits(problem.tape.branch, problem.loss, *rows, parameters, settings)


def _run_tall(problem: SquaresProblem, parameters: Parameters, options: Options) -> Outcome:
    assert problem.tape is not None
    loss, size = problem.loss, parameters.size
    data = NO_OWN_DATA[0], problem.residuals.target, problem.residuals.weight
    sweeps, points = problem.tape.branch.sweeps, problem.tape.branch.points
    assert sweeps is not None
    sample = Sample(
        *shared_part(sweeps, points), *data, loss.number, loss.scale, loss.is_likelihood
    )
    descent = tall_descent(problem.tape.branch, sample, settings_for(options, "exact", size))
    return _outcome(descent, *_drive(descent, options, descent.start(setups_of(parameters)[0])))


def _run_called(problem: SquaresProblem, parameters: Parameters, options: Options) -> Outcome:
    """Run the loop in Python: on the tape while that holds, and else on the function itself."""
    if problem.tape is not None:
        try:
            return _run_in_python(problem.on_tape(), parameters, options)
        except Untraceable as error:
            problem.drop_tape(str(error))
    return _run_in_python(problem, parameters, options)


def _run_in_python(problem: SquaresProblem, parameters: Parameters, options: Options) -> Outcome:
    x = parameters.start.copy()
    residuals = problem.residuals(x.copy())
    if not math.isfinite(dot(residuals, residuals)):
        return _not_finite(x, residuals)
    source = _source_for(problem, parameters, x, residuals)
    descent = _descent_for(source, problem, options)
    if problem.precision > EPSILON:
        source.precision = problem.precision / COARSE_ALLOWANCE
        descent.solver.cutoff = COARSE_CUTOFF * problem.precision
    setup = setups_of(parameters)[0]
    if isinstance(source, DifferencedSource):
        outcome = _outcome(descent, *_drive_differenced(descent, source, options, setup))
        outcome.derivatives = source.differences.scheme
        outcome.is_noisy = source.differences.precision > NOISY
    else:
        is_finite, norms = descent.start(setup), descent.vectors[NORMS].copy()
        outcome = _outcome(descent, *_drive(descent, options, is_finite))
        outcome.first_norms = norms if parameters is problem.parameters else None
        outcome.derivatives = "tape" if problem.tape else "given"
    outcome.residuals, outcome.jacobian = source.residuals, source.jacobian
    return outcome


def _source_for(
    problem: SquaresProblem, parameters: Parameters, x: Array, residuals: Array
) -> CalledSource:
    function = problem.residuals
    given: Callable[[Array], Any] | None = problem.jacobian
    if problem.tape is not None:
        given = problem.taped_jacobian
    if given is not None:
        kind = ChordSource if len(x) >= BLOCKED_SIZE and problem.loss.is_linear else CalledSource
        return kind(problem, lambda x, _: function.whiten(given(x)), x, residuals)
    plan = problem.mapper, x.copy(), parameters.bounds, problem.scheme, problem.relative_step
    differences = (
        DifferencedJacobian(function, *plan)
        if problem.pattern is None
        else SparseJacobian(problem.pattern, function, *plan)
    )
    data = function.whiten(function.target)
    differences.data_size = math.sqrt(dot(data, data))
    return DifferencedSource(problem, differences, x, residuals)


def _descent_for(source: CalledSource, problem: SquaresProblem, options: Options) -> PairedDescent:
    """Pair the source with the linear solver that suits its first Jacobian."""
    size, is_array = source.vectors.shape[1], isinstance(source.jacobian, np.ndarray)
    if is_array and not options.matrix_free:
        solver = DenseQR(source.vectors, problem.algebra)
        if isinstance(source, DifferencedSource):
            return DifferencedDescent(source, solver, settings_for(options, "forward", size))
        kind = ChordDescent if isinstance(source, ChordSource) else PairedDescent
        return kind(source, solver, settings_for(options, "exact", size))
    if options.dense_only and not is_array:
        raise ValueError("tr_solver='exact' needs a dense Jacobian: leave `tr_solver` out.")
    # These import SciPy's sparse solvers, which a dense fit should not wait for.
    from osculate.solvers.squares.checked import CheckedDescent
    from osculate.solvers.squares.normal import ConjugateGradients, SparseFactor, has_sparse_gram

    factors = not options.matrix_free and has_sparse_gram(source.jacobian)
    normal = SparseFactor(source.vectors) if factors else ConjugateGradients(source.vectors)
    return CheckedDescent(source, normal, settings_for(options, "sparse", size))


def _drive(descent: PairedDescent, options: Options, is_finite: bool) -> Ending:
    verdict, observer = RUNNING if is_finite else NOT_FINITE, options.observer
    try:
        while verdict == RUNNING:
            before = descent.iterations
            verdict = descent.iterate()
            verdict = NOT_FINITE if descent.source.has_left else verdict
            if observer is not None and descent.iterations > before:
                observer(descent)
    except Halt as halt:
        return halt.reason, halt.message
    except KeyboardInterrupt:
        return Reason.INTERRUPTED, ""
    return verdict, ""


def _drive_differenced(
    descent: PairedDescent, source: DifferencedSource, options: Options, setup: Array
) -> Ending:
    """Run on forward differences, and go on with central ones if they could do better."""
    differences, v = source.differences, descent.vectors
    source.follow_accuracy(descent.solver)
    verdict, message = _drive(descent, options, descent.start(setup))
    for _ in range(MOST_SHARPENINGS):
        forward = differences.scheme == "2-point"
        stuck = verdict in (STALLED, NOT_FINITE) and descent.cost < math.inf
        blurred = verdict == CONVERGED and not descent.passed and forward
        blurred = blurred and descent.needs_sharper_jacobian(differences.error)
        # The caller's `gtol` is for the true gradient, which forward differences only estimate.
        by_gradient = verdict == CONVERGED and forward and descent.settings.gtol > 0
        if not (stuck or blurred or (by_gradient and descent.passed <= GTOL)):
            break
        descent.passed = 0
        noise, norms = differences.noise, v[NORMS].copy()
        differences.sharpen()
        descent.relinearize()
        source.follow_accuracy(descent.solver)
        same = np.allclose(v[NORMS], norms, rtol=SAME_COLUMNS, atol=0.0)
        if not forward and same and differences.noise <= SAME_NOISE * noise:
            break
        if descent.scale_decay and not same:  # The old columns were noise, and so is their scale.
            v[SCALE] = v[NORMS]
        kind = "central" if isinstance(descent.solver, DenseQR) else "sparse"
        descent.resume(settings_for(options, kind, len(norms)))
        verdict, message = _drive(descent, options, True)
    return verdict, message


def _outcome(descent: PairedDescent, verdict: int, message: str) -> Outcome:
    vectors, size, solver = descent.vectors, descent.vectors.shape[1], descent.solver
    flattest, is_dense = None, isinstance(solver, DenseQR)
    try:
        if verdict in (CONVERGED, STALLED, BUDGET) and not (is_dense or descent.passed or message):
            flattest = _flattest_part(descent)
        if isinstance(descent.source, ChordSource):  # A callback or Ctrl-C may have ended the run.
            descent.source.renew_factor(descent)
        if descent.cost < math.inf and verdict != Reason.INTERRUPTED:
            descent.source.prepare_errors(descent)
    except KeyboardInterrupt:
        verdict = Reason.INTERRUPTED
    report = np.empty(report_width(size, is_dense))
    descent.report(int(verdict), report)
    outcome = Outcome(report, size)
    outcome.message, outcome.cutoff, outcome.matrix_free = (
        message,
        solver.cutoff,
        solver.matrix_free,
    )
    if not outcome.is_dense:
        outcome.gradient, outcome.column_norms = vectors[GRADIENT], vectors[NORMS]
        outcome.flattest = flattest
    return outcome


def _flattest_part(descent: PairedDescent) -> tuple[Array, float] | None:
    """Return the flattest direction v of the run's travel, by inverse iteration, and ‖Jv‖/‖Dv‖.

    D holds the columns' norms. A slight random part reveals a direction that symmetry hid.
    """
    v, solver = descent.vectors, descent.solver
    if not solver.prepare_inverse():
        return None
    travel = v[X] - v[START]
    peak, random = NUMPY.largest(travel * v[NORMS]), NUMPY.random(len(travel), 9)
    share = ITERATIVE_ASYMMETRY if solver.matrix_free else ASYMMETRY
    v[WORK] = travel + (share * peak or 1.0) * random / np.where(v[NORMS] > 0, v[NORMS], np.inf)
    for _ in range(INVERSE_ITERATIONS):
        if not 0 < (peak := abs(v[WORK] * v[NORMS]).max()) < math.inf:
            return None
        v[WORK] *= v[NORMS] * (v[NORMS] / peak)
        solver.apply_inverse(WORK)
    size = float(np.linalg.norm(v[WORK] * v[NORMS]))
    return (
        (v[WORK] / size, math.sqrt(solver.curvature(WORK)) / size) if 0 < size < math.inf else None
    )


def _not_finite(x: Array, residuals: Array) -> Outcome:
    report = np.append(np.zeros(HEADER), x)
    report[[VERDICT, COST, EVALUATIONS, NOISE]] = NOT_FINITE, math.nan, 1, EPSILON
    outcome = Outcome(report, len(x))
    outcome.residuals, outcome.gradient, outcome.column_norms = (
        residuals,
        x * math.nan,
        x * math.nan,
    )
    return outcome
