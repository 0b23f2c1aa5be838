"""Measures of how well a model fits, and the quantiles that its errors call for."""

import math
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit


def reduced_chi_squared(fit: Any) -> float:
    return fit.chi_squared / fit.dof if fit.dof > 0 else math.nan


def variance_scale(fit: Any) -> float:
    """Return the variance of a weighted residual: known, or estimated from the scatter."""
    return 1.0 if fit.absolute_sigma else fit.chi_squared / fit.dof if fit.dof > 0 else math.inf


def quantile(fit: Any, level: float) -> float:
    """Return the half-width, in standard errors, of an interval that covers `level`."""
    if not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, such as 0.95, not {level!r}.")
    tail = 0.5 + 0.5 * level
    return float(ndtri(tail) if fit.absolute_sigma else stdtrit(max(fit.dof, 1), tail))


def is_current(fit: Any) -> bool:
    """Say whether the model and the data, which a fit does not copy, still give its residuals."""
    data = fit.task.residuals
    with np.errstate(all="ignore"):
        change = np.linalg.norm(data(fit.x.copy()) - fit.fun)
        size = np.linalg.norm(data.whiten(data.target))
    return not change > 1e-3 * np.linalg.norm(fit.fun) + 1e-9 * size


def r_squared(fit: Any) -> float:
    """Compare the fit with the best constant, under the same weights."""
    data = fit.task.residuals
    if np.ptp(data.target) == 0 or not is_current(fit):
        return math.nan
    y, ones = data.whiten(data.target), data.whiten(np.ones(data.target.size))
    spread = y - ones * (ones @ y) / (ones @ ones)
    return float(1 - (fit.fun @ fit.fun) / (spread @ spread))


def information(fit: Any, penalty: float) -> float:
    """Return -2 log L, up to a constant of the data, plus `penalty` for each free parameter."""
    points, misfit = len(fit.fun), fit.chi_squared
    if not fit.absolute_sigma:
        misfit = points * math.log(misfit / points) if misfit != 0 else -math.inf
    return float(misfit + penalty * (points - fit.dof))


def correlation(fit: Any) -> Any:
    """Rows of parameters that are fixed or undetermined hold NaN."""
    errors = np.sqrt(fit.covariance.diagonal())
    with np.errstate(all="ignore"):
        return np.clip(fit.covariance / errors / errors[:, None], -1, 1)
