"""Take the problem of a fit to its verdict."""

import math
from typing import Any

import numpy as np

from osculate.api.squares_options import (
    checked_jacobian,
    require_gtol,
)
from osculate.arrays.space import Array
from osculate.derivatives.differences import SCHEMES
from osculate.problems.inputs import choice
from osculate.problems.orthogonal import SHARP
from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.outcome import Outcome
from osculate.starts.guesses import guesser
from osculate.starts.recovery import solve


def choose_derivatives(problem: SquaresProblem, jac: Any, options: Any = None) -> None:
    """Use the caller's Jacobian or scheme, or else trace the model. `options` are the caller's."""
    curve: Any = problem.residuals.model
    if callable(jac):
        layout = np.transpose if options and options.get("col_deriv") else np.asarray
        problem.jacobian = checked_jacobian(lambda point: layout(jac(curve.x, *point)), problem)
    elif jac is not None:
        problem.scheme = choice(jac, SCHEMES, "`jac`")
    elif problem.relative_step is None:
        problem.trace(curve.as_call())


def solved(
    problem: SquaresProblem, options: Options, unknown: Array | None, first: Outcome | None = None
) -> Outcome:
    """`unknown` marks the starts that were not given. `first` is the first run, if that is over."""
    curve: Any = problem.residuals.model
    if curve.sigma_x is not None:
        return first or _solved_in_x(problem, options, unknown)
    return _solved(problem, options, unknown, first)


def _solved_in_x(problem: SquaresProblem, options: Options, unknown: Array | None) -> Outcome:
    """Each point follows one part of the curve. Solve again if some other part may be nearer."""
    curve: Any = problem.residuals.model
    outcome = _solved(problem, options, unknown, None)
    if curve.is_bent or outcome.reason == Reason.STOPPED or curve.sharpness(outcome.x) <= SHARP:
        return outcome
    has_nearer_places, curve.is_bent = curve.finds_nearer(outcome.x), True
    if outcome.reason == Reason.CONVERGED:
        if not has_nearer_places:
            return outcome
        problem.restart_at(outcome.x.copy())
    again = _solved(problem, options, None, None)
    again.add_work(outcome)
    return again


def _solved(
    problem: SquaresProblem, options: Options, unknown: Array | None, first: Outcome | None
) -> Outcome:
    if unknown is None or not unknown.any():
        return solve(problem, options, guesser(problem), first)
    from osculate.fitting.peaks import start_peaks
    from osculate.starts.counts import solve_counts
    from osculate.starts.unaided import solve_unaided

    start_peaks(problem, unknown)
    search = solve_counts if problem.loss.is_likelihood else solve_unaided
    return search(problem, options, unknown)


def finish(problem: SquaresProblem, options: Options, outcome: Outcome) -> None:
    """Put a run's verdict in the terms of a fit, and of the caller's tolerances."""
    if not outcome.cost < math.inf:
        outcome.message = (
            "The model, or its derivative, is not finite at the start; give another `p0`, "
            "or look for NaN in `xdata`, or masked entries in the model's own arrays."
        )
        if problem.loss.is_likelihood:
            need = "a probability" if problem.loss.most_value == 1 else "a positive mean"
            outcome.message += (
                f" With loss={problem.loss.name!r} it must give {need} at every point."
            )
    if options.tolerances is not None:
        require_gtol(options, outcome, problem.parameters.optimality(outcome.x, outcome.gradient))
