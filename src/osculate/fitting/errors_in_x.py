"""`sigma_x`: check it, and pose and start the orthogonal distance problem."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.fitting.arguments import Arguments
from osculate.fitting.solving import choose_derivatives, solved
from osculate.fitting.tangents import by_tangents
from osculate.formula.layout import bare
from osculate.formula.model import Formula, column_or, require_column
from osculate.problems.inputs import real_array
from osculate.problems.orthogonal import VERY_SHARP, OrthogonalCurve
from osculate.problems.reasons import Reason
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.solvers.squares.options import DEFAULTS, Options
from osculate.solvers.squares.orthogonal import OFF_CENTRE
from osculate.solvers.squares.outcome import Outcome

# To see that the model treats each point alone, every other x is moved by this many sigmas. The
# values at the rest may then change by this share of what the moved ones do.
NUDGE, MOST_CROSSTALK = 0.1, 1e-2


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
        return x, np.full(x.shape, sigma_x) if sigma_x.ndim <= x.ndim else sigma_x.reshape(x.shape)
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
    if not (sigma_x.min() >= 0 and sigma_x.max() < np.inf):
        wrong = sigma_x[~((sigma_x >= 0) & (sigma_x < np.inf))][0]
        raise ValueError(f"`sigma_x` must be finite and not negative, but one is {wrong:g}.")
    plain: Any = data.model
    curve = OrthogonalCurve(plain, data.target, data.weight, sigma_x.reshape(-1, data.count))
    residuals, step = Residuals(curve, data.target, data.weight), problem.relative_step
    differences = {"scheme": problem.scheme, "pattern": problem.pattern, "relative_step": step}
    return SquaresProblem(residuals, problem.parameters, problem.loss, **differences)


def started(
    plain: SquaresProblem, sigma_x: Array, options: Options, unknown: Array | None, given: Arguments
) -> tuple[SquaresProblem, Outcome | None]:
    """Return the orthogonal problem of one curve, with a start; and its outcome, if known."""
    is_watched = given.callback or given.progress
    if unknown is None and given.jac is None and options == DEFAULTS and not is_watched:
        outcome = by_tangents(problem := orthogonal(plain, sigma_x))
        if outcome is not None:
            return problem, outcome
    problem = orthogonal(plain, sigma_x)
    choose_derivatives(plain, given.jac)
    start_from(problem, solved(plain, options.auxiliary(), unknown), unknown)
    return problem, None


def start_from(problem: SquaresProblem, ordinary: Outcome, unknown: Array | None) -> None:
    """Start the orthogonal problem from the fit that takes x as exact, if that is the better."""
    curve: Any = problem.residuals.model
    given, start = problem.parameters, problem.parameters.start
    if (ordinary.reason == Reason.CONVERGED or unknown is not None) and ordinary.cost < math.inf:
        # Symmetric data may make that fit a saddle of this one, so step off it.
        has_errors = ordinary.is_dense and ordinary.full_rank
        errors = np.sqrt(ordinary.inverse.diagonal()) if has_errors else 0.0
        scatter = math.sqrt(2 * ordinary.cost / problem.residuals.count)
        start = given.clip(ordinary.x + OFF_CENTRE * scatter * errors * NUMPY.random(given.size, 2))
    _require_pointwise(curve, start)
    curve.is_bent = curve.sharpness(start) > VERY_SHARP
    if curve.is_bent and problem.cost(given.start) < problem.cost(start):
        start = given.start
    problem.parameters = given.starting_at(start)


def _require_pointwise(curve: OrthogonalCurve, parameters: Array) -> None:
    if isinstance(bare(curve.model), Formula):
        return
    x, odd = curve.rows, np.arange(curve.sigma_x.shape[1]) % 2 == 1
    before = curve.plain(parameters).copy()
    for moved in (odd, ~odd):
        nudged = curve.plain.moved_to(x + NUDGE * curve.sigma_x * moved)
        change = np.nan_to_num(nudged(parameters) - before)
        if np.linalg.norm(change[~moved]) > MOST_CROSSTALK * np.linalg.norm(change[moved]):
            raise ValueError(
                "`sigma_x` needs a model whose value at each point depends on that point's x "
                "alone, but this one changes when other points move. If it measures from one "
                "point, as in x - x[0], give that point a `sigma_x` of zero."
            )
