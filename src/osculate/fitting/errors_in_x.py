"""`sigma_x`: check it, and solve the orthogonal distance problem."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from osculate.arrays.space import NUMPY, Array
from osculate.derivatives.coloured import SparseJacobian
from osculate.derivatives.jacobians import DifferencedJacobian
from osculate.formula.layout import bare
from osculate.formula.model import Formula, column_or, require_column
from osculate.problems.inputs import real_array
from osculate.problems.orthogonal import OrthogonalCurve
from osculate.problems.reasons import Reason
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.orthogonal import OFF_CENTRE
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.run import run
from osculate.starts.guesses import guesser
from osculate.starts.recovery import solve

# To see that the model treats each point alone, every other x is moved by this many sigmas. The
# values at the rest may then change by this share of what the moved ones do.
NUDGE, MOST_CROSSTALK = 0.1, 1e-2
# Forward differences cannot tell a parameter whose variance correlations inflate by more than this
# from one that is undetermined.
MOST_INFLATION = 1e10
CUTOFF = 1e-7  # Their relative error, with a margin.
QUICK_RUN = 200  # Evaluations.


def sigma_x_from(given: Any, model: Any, table: Any) -> Any:
    """Take a column's name; or for a formula, a dict that leaves out the exact predictors."""
    if not isinstance(given, Mapping):
        return column_or(given, table, "sigma_x")
    if not isinstance(model, Formula):
        raise ValueError("`sigma_x` can be a dict only for a formula. Give an array like `xdata`.")
    for name in given:
        require_column(name, model.predictors)
    rows = [column_or(given.get(name, 0.0), table, "sigma_x") for name in model.predictors]
    rows = [np.atleast_1d(real_array(row, "sigma_x")) for row in rows]
    return np.stack(np.broadcast_arrays(*rows)) if len(rows) > 1 else rows[0]


def shaped_like(given: Any, x: Any, y: Array) -> tuple[Array, Array]:
    """Return x as an array, and a `sigma_x` of the same shape."""
    if y.dtype.kind == "c":
        raise ValueError("`sigma_x` needs real `ydata`.")
    if not (isinstance(x, np.ndarray) or getattr(x, "ndim", 0) == 1):
        raise ValueError("`sigma_x` needs `xdata` as an array, with a row for each predictor.")
    x, sigma_x = real_array(x, "xdata"), real_array(given, "sigma_x")
    if y.shape not in (x.shape, x.shape[1:]):
        raise ValueError(
            f"`sigma_x` needs `xdata` with the shape of `ydata`, {y.shape}, or with a row of that "
            f"shape for each predictor; but it has shape {x.shape}."
        )
    if x.ndim > y.ndim and sigma_x.shape == x.shape[:1] != y.shape:  # One for each predictor.
        sigma_x = sigma_x.reshape(-1, *[1] * y.ndim)
    try:
        return x, sigma_x * np.ones(x.shape) if sigma_x.ndim <= x.ndim else sigma_x.reshape(x.shape)
    except ValueError:
        raise ValueError(
            f"`sigma_x` has shape {sigma_x.shape}, but `xdata` has shape {x.shape}."
        ) from None


def orthogonal(problem: SquaresProblem, sigma_x: Array) -> SquaresProblem:
    """Return the same problem, with each residual a distance in both directions."""
    data = problem.residuals
    if problem.loss.is_likelihood or data.weight.ndim == 2:
        cause = f"loss={problem.loss.name!r}" if data.weight.ndim < 2 else "a covariance matrix"
        raise ValueError(f"`sigma_x` needs a standard deviation for each y, and so not {cause}.")
    if (wrong := ~((sigma_x >= 0) & (sigma_x < np.inf))).any():
        raise ValueError(
            f"`sigma_x` must be finite and not negative, but one is {sigma_x[wrong][0]:g}."
        )
    plain: Any = data.model
    curve = OrthogonalCurve(plain, data.target, data.weight, sigma_x.reshape(-1, data.count))
    return replace(
        problem, residuals=Residuals(curve, data.target, data.weight), tape=None, jacobian=None
    )


def require_pointwise(curve: OrthogonalCurve, parameters: Array) -> None:
    if isinstance(bare(curve.model), Formula):
        return
    x, odd = curve.rows, np.arange(curve.sigma_x.shape[1]) % 2 == 1
    before = curve.curve(parameters).copy()
    for moved in (odd, ~odd):
        change = np.nan_to_num(
            curve.moved_to(x + NUDGE * curve.sigma_x * moved)(parameters) - before
        )
        if np.linalg.norm(change[~moved]) > MOST_CROSSTALK * np.linalg.norm(change[moved]):
            raise ValueError(
                "`sigma_x` needs a model whose value at each point depends on that point's x "
                "alone, but this one changes when other points move. If it measures from one "
                "point, as in x - x[0], give that point a `sigma_x` of zero."
            )


def with_quick_jacobian(problem: SquaresProblem) -> SquaresProblem:
    """Difference the model at the nearest points, which stay put to first order."""
    curve: Any = problem.residuals.model
    parameters, places = problem.parameters, curve.places.copy()
    plain = curve.moved_to(places)
    plan = plain, map, parameters.start.copy(), parameters.bounds, "2-point", None
    pattern = problem.pattern
    differences = DifferencedJacobian(*plan) if pattern is None else SparseJacobian(pattern, *plan)

    def jacobian(x: Array) -> Any:
        found = curve.known_projection(x)
        places[:] = found.places
        matrix = differences(x, plain(x).copy())
        if pattern is None:
            return matrix * found.cosines[:, None]
        return scipy.sparse.diags_array(found.cosines, format="csc") @ matrix

    return replace(problem, jacobian=jacobian, pattern=None, automatic=True)


def start_from(problem: SquaresProblem, ordinary: Outcome, is_usable: bool) -> None:
    """Start the orthogonal problem from the fit that takes x as exact, if that is the better."""
    curve: Any = problem.residuals.model
    given, start = problem.parameters, problem.parameters.start
    if is_usable:  # Symmetric data may make that fit a saddle of this one, so step off it.
        errors = (
            np.sqrt(ordinary.inverse.diagonal())
            if ordinary.is_dense and ordinary.full_rank
            else 0.0
        )
        scatter = math.sqrt(2 * ordinary.cost / problem.residuals.count)
        start = given.clip(ordinary.x + OFF_CENTRE * scatter * errors * NUMPY.random(given.size, 2))
    require_pointwise(curve, start)
    if curve.check_bends(start) and problem.cost(given.start) < problem.cost(start):
        start = given.start
    problem.parameters = given.starting_at(start)


def solve_orthogonal(problem: SquaresProblem, options: Options) -> Outcome:
    curve: Any = problem.residuals.model
    outcome = _solved(problem, options)
    if outcome.reason == Reason.STOPPED or not curve.check_bends(outcome.x):
        return outcome
    problem.parameters = problem.parameters.starting_at(outcome.x.copy())
    again = _solved(problem, options)
    again.add_work(outcome)
    return again


def _solved(problem: SquaresProblem, options: Options) -> Outcome:
    """Try the quick Jacobian. If it leaves a doubt, difference the distances themselves."""
    first = None
    if problem.pattern is None and problem.scheme == "2-point" and problem.relative_step is None:
        quick = options.limited(min(options.evaluation_limit or QUICK_RUN, QUICK_RUN))
        first = run(with_quick_jacobian(problem), problem.parameters, quick)
        first.derivatives, first.cutoff = "2-point", CUTOFF
        if first.reason == Reason.STOPPED or _is_clear(first):
            return first
    outcome = solve(problem, options, guesser(problem))
    if first is not None:
        outcome.add_work(first)
    return outcome


def _is_clear(outcome: Outcome) -> bool:
    if not (outcome.is_plain and outcome.full_rank):
        return False
    return bool((outcome.inverse.diagonal() * outcome.column_norms**2).max() < MOST_INFLATION)
