"""The quick way for the usual fit with errors in x: one predictor, a start, and a traced model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from osculate.arrays.space import FLOAT, dot
from osculate.fitting.fit import Fit
from osculate.fitting.single import checked_data, new_fit
from osculate.problems import data
from osculate.problems.inputs import real_array
from osculate.problems.losses import PLAIN
from osculate.problems.orthogonal import OrthogonalCurve
from osculate.problems.parameters import Parameters
from osculate.problems.reasons import Reason
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.sensitivity.covariance import estimate
from osculate.solvers.squares.fits import run_fits
from osculate.solvers.squares.options import DEFAULTS, settings_for
from osculate.solvers.squares.orthogonal import tangent_problem
from osculate.solvers.squares.outcome import Outcome
from osculate.starts.recovery import agrees
from osculate.tape.function import TracedFunction
from osculate.tape.trace import OwnData


def easy_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    parameters: Parameters,
    sigma: Any,
    sigma_x: Any,
    absolute: bool,
) -> Fit | None:
    """Return None for any other case, and for any doubt. The general way then names the faults."""
    x, y, sigma = checked_data(xdata, ydata, sigma, None, None)
    sigma_x, size = real_array(sigma_x, "sigma_x"), parameters.size
    is_vector = getattr(x, "shape", None) == y.shape == (y.size,) and x.dtype == y.dtype == FLOAT
    if not (is_vector and sigma_x.shape in ((), y.shape) and sigma_x.min() > 0 and y.size > size):
        return None
    x, target, weight = real_array(x, "xdata"), data.flat(y), data.weights_from(sigma, y)
    curve, sigma_x = data.Curve(f, x, y), np.full(y.shape, sigma_x)
    call = curve.as_call()._replace(extras=(OwnData(x, is_variable=True),))
    traced = TracedFunction(call, parameters.start, True, 1, parameters.clip)
    if traced.obstacle or weight.ndim == 2 or not traced.branch.tape.is_pointwise:
        return None
    outer = OrthogonalCurve(curve, target, weight, sigma_x[None])
    if (outcome := _solved(traced, outer, parameters)) is None:
        return None
    problem = SquaresProblem(Residuals(outer, target, weight), parameters)
    covariance, uncertainty = estimate(problem, outcome, size, absolute)
    fit = new_fit(problem, DEFAULTS, outcome, covariance, uncertainty, size, absolute, False)
    fit["x_fitted"] = outer.places[0].copy()
    return fit


def _solved(traced: TracedFunction, curve: OrthogonalCurve, given: Parameters) -> Outcome | None:
    """Find the tangent problem; then the usual loop and a real call must both bear it out."""
    if (sweeps := traced.branch.sweeps) is None:
        return None
    found = tangent_problem(sweeps, curve.rows[0], curve.sigma_x[0], curve.y, curve.weights, given)
    if found is None:
        return None
    # Without its last output, the slope by x, this is the tape of an ordinary fit.
    plain = traced.branch.copy()
    plain.sweeps = sweeps._replace(outputs=sweeps.outputs[:-1])
    rows = found.places[None, None], found.targets[None], found.weights[None]
    settings, start = (
        settings_for(DEFAULTS, "exact", given.size),
        given.starting_at(found.parameters),
    )
    outcome = Outcome(run_fits(plain, PLAIN, *rows, start, settings)[0], given.size)
    if not (outcome.reason is Reason.CONVERGED and outcome.is_definite):
        return None
    curve.places = found.places[None]
    outcome.residuals = (curve.moved_to(curve.places)(outcome.x) - found.targets) * found.weights
    curve.least = dot(outcome.residuals, outcome.residuals)
    outcome.iterations += found.steps
    outcome.evaluations += 2 * found.steps
    outcome.jacobians += found.steps
    return outcome if agrees(0.5 * curve.least, outcome) else None
