"""The usual fit with errors in x, in compiled code: one predictor, a start, and a traced model."""

from typing import Any

import numpy as np

from osculate.arrays.space import dot
from osculate.problems.losses import PLAIN
from osculate.problems.orthogonal import Projection
from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.fits import run_fits
from osculate.solvers.squares.options import DEFAULTS, settings_for
from osculate.solvers.squares.orthogonal import Tangents, tangent_problem
from osculate.solvers.squares.outcome import Outcome
from osculate.starts.recovery import agrees
from osculate.tape.branch import Branch
from osculate.tape.function import TracedFunction
from osculate.tape.trace import OwnData


def by_tangents(problem: SquaresProblem) -> Outcome | None:
    """Return the outcome of an orthogonal problem, or None for another case or at any doubt."""
    curve: Any = problem.residuals.model
    given = problem.parameters
    if not _is_usual(problem):
        return None
    call = curve.plain.as_call()._replace(extras=(OwnData(curve.rows[0], is_variable=True),))
    traced = TracedFunction(call, given.start, True, 1, given.clip)
    if traced.obstacle or not traced.branch.tape.is_pointwise or not traced.branch.sweeps:
        return None
    points = curve.rows[0], curve.sigma_x[0], curve.y, curve.weights
    found = tangent_problem(traced.branch.sweeps, *points, given)
    if found is None or (outcome := _verdict(problem, traced.branch, found)) is None:
        return None
    cosines = found.weights / curve.weights
    curve.adopt(outcome.x, Projection(found.places[None], outcome.residuals, cosines))
    if found.has_sharp_turn and curve.finds_nearer(outcome.x):
        return None
    curve.is_bent = found.has_sharp_turn
    return outcome


def _is_usual(problem: SquaresProblem) -> bool:
    curve: Any = problem.residuals.model
    start, _, _, scale = problem.parameters
    is_plain = problem.loss.is_linear and scale is None and problem.relative_step is None
    is_vector = type(curve.x) is np.ndarray and curve.x.ndim == 1
    return is_plain and is_vector and len(curve.y) > len(start)


def _verdict(problem: SquaresProblem, branch: Branch, found: Tangents) -> Outcome | None:
    """The usual loop on the tangent problem, and a real call, must both bear the steps out."""
    assert branch.sweeps is not None
    curve: Any = problem.residuals.model
    # Without its last output, the slope by x, this is the tape of an ordinary fit.
    ordinary, start = branch.copy(), problem.parameters.starting_at(found.parameters)
    ordinary.sweeps = branch.sweeps._replace(outputs=branch.sweeps.outputs[:-1])
    rows = found.places[None, None], found.targets[None], found.weights[None]
    settings = settings_for(DEFAULTS, "exact", start.size)
    outcome = Outcome(run_fits(ordinary, PLAIN, *rows, start, settings)[0], start.size)
    if not (outcome.reason is Reason.CONVERGED and outcome.is_definite):
        return None
    values = curve.plain.moved_to(found.places)(outcome.x)
    outcome.residuals = (values - found.targets) * found.weights
    outcome.iterations += found.steps
    outcome.evaluations += 2 * found.steps
    outcome.jacobians += found.steps
    return outcome if agrees(0.5 * dot(outcome.residuals, outcome.residuals), outcome) else None
