"""Measures of how well a model fits, and the quantiles that its errors call for."""

import math
from typing import Any

import numpy as np
import scipy

from osculate.arrays.space import Array
from osculate.problems.losses import loss_named

ONE_SIGMA = math.erf(math.sqrt(0.5))  # The share of a normal variable within one deviation.
# A model counts as changed if its values move by this share of the residuals, or of the data.
CHANGE_IN_RESIDUALS, CHANGE_IN_DATA = 1e-3, 1e-9
LIKELIHOOD = "likelihood"  # The `loss` of a fit that has no residuals.
WITNESSES = 256  # Data that a fit copies, to tell a change in them from one in the model.


def reduced_chi_squared(fit: Any) -> float:
    return fit.chi_squared / fit.dof if fit.dof > 0 else math.nan


def is_robust(fit: Any) -> bool:
    return not fit.is_likelihood and loss_named(fit.loss).is_robust


def quantile(fit: Any, level: float) -> float:
    """Return the half-width, in standard errors, of an interval that covers `level`."""
    if not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, such as 0.95, not {level!r}.")
    tail = 0.5 + 0.5 * level
    if knows_variance(fit):
        return float(scipy.special.ndtri(tail))
    return float(scipy.special.stdtrit(max(fit.dof, 1), tail))


def joint_quantile(fit: Any, level: float) -> float:
    """Like `quantile`, for the region that covers two parameters at once."""
    quantile(fit, level)  # It checks the level.
    if knows_variance(fit):
        return math.sqrt(scipy.special.chdtri(2, 1 - level))
    return math.sqrt(2 * scipy.special.fdtri(2, max(fit.dof, 1), level))


def knows_variance(fit: Any) -> bool:
    """Say whether the errors are absolute, or else estimated from `dof` residuals."""
    return bool(fit.absolute_sigma and not (is_robust(fit) and fit.dof > 0))


def scatter(fit: Any, level: float = ONE_SIGMA) -> float:
    """Return the standard deviation of a measurement, in units of its `sigma`.

    Among outliers it is that of the normal distribution which has the same quantile at `level`.
    """
    if not (is_robust(fit) and fit.dof > 0):
        return math.sqrt(fit.uncertainty.variance)
    reach = np.quantile(abs(fit.fun), level, method="weibull") * math.sqrt(len(fit.fun) / fit.dof)
    return max(float(reach / scipy.special.ndtri(0.5 + 0.5 * level)), float(fit.absolute_sigma))


def witnesses(values: Array) -> Array:
    return values[:: len(values) // WITNESSES + 1]


def is_current(fit: Any) -> bool:
    """Say whether the model and the data, which a fit does not copy, still give its residuals."""
    data = fit.problem.residuals
    with np.errstate(all="ignore"):
        return _agree(data(fit.x.copy()), fit.fun, data.whiten(data.target))


def has_same_model(fit: Any) -> bool:
    """Say whether the model still gives the fitted values, even if `ydata` was overwritten."""
    data = fit.problem.residuals
    if np.array_equal(witnesses(data.target), fit.witnesses):
        return is_current(fit)
    with np.errstate(all="ignore"):
        residuals = witnesses(data.unwhiten(fit.fun))
        now = witnesses(data.model(fit.x.copy())) - fit.witnesses
        return _agree(now, residuals, fit.witnesses)


def _agree(now: Array, before: Array, data: Array) -> bool:
    change, size, whole = map(np.linalg.norm, (now - before, before, data))
    return bool(change <= CHANGE_IN_RESIDUALS * size + CHANGE_IN_DATA * whole or not size < np.inf)


def r_squared(fit: Any) -> float:
    """Compare the fit with the best constant, under the same weights.

    With errors in x the residuals are not vertical, so the comparison means nothing.
    """
    data = fit.problem.residuals
    if fit.errors_in_x or np.ptp(data.target) == 0 or not is_current(fit):
        return math.nan
    y, ones = data.whiten(data.target), data.whiten(np.ones(data.target.size))
    spread = y - ones * (ones @ y) / (ones @ ones)
    return float(1 - (fit.fun @ fit.fun) / (spread @ spread))


def information(fit: Any, penalty: float) -> float:
    """Return -2 log L, up to a constant of the data, plus `penalty` for each free parameter."""
    points, misfit = len(fit.fun), fit.chi_squared
    if not fit.absolute_sigma:
        misfit = points * math.log(misfit / points) if misfit != 0 else -math.inf
        misfit += 2 * points * _mean_log_sigma(fit.problem.residuals.weight)
    return float(misfit + penalty * fit.free_parameters)


def _mean_log_sigma(weight: Array) -> float:
    """This is the likelihood's determinant, which cancels the units of a relative sigma."""
    if weight.ndim == 2:
        return float(np.log(weight.diagonal()).mean())
    return -float(np.log(weight[weight > 0]).mean()) if weight.any() else 0.0


def correlation_of(covariance: Array) -> Array:
    """Rows of parameters that are fixed or undetermined hold NaN."""
    errors = np.sqrt(covariance.diagonal())
    with np.errstate(all="ignore"):
        return np.clip(covariance / errors / errors[:, None], -1, 1)
