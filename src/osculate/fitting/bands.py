"""The fitted curve at new points, with its confidence and prediction bands."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from osculate.api.inputs import real_array
from osculate.fitting import data
from osculate.fitting.quality import quantile, variance_scale
from osculate.linalg.space import Array
from osculate.squares.losses import POISSON
from osculate.squares.task import Task
from osculate.squares.vectors import BOUNDS


@dataclass(frozen=True)
class Prediction:
    """The model's `value`, its `stderr`, and two bands, each a pair (lower, upper)."""

    value: Any
    stderr: Any
    level: float
    confidence: tuple[Any, Any]  # Where the true curve lies.
    _prediction: tuple[Any, Any] | None = field(repr=False)

    @property
    def prediction(self) -> tuple[Any, Any]:
        """Where a new measurement will fall."""
        if self._prediction is None:
            raise ValueError(
                "The data's `sigma` varies, so a prediction band needs that of the new points: "
                "call predict(x, sigma=...)."
            )
        return self._prediction

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.value, dtype, copy=copy)


def predict(fit: Any, task: Task, x: Any, level: float, sigma: Any) -> Prediction:
    curve: Any = task.residuals.model
    reach, at_data = quantile(fit, level), x is None
    x = curve.x if at_data else data.predictors(np.asarray(x) if np.isscalar(x) else x)
    kind = complex if curve.is_complex else float

    def model(parameters: Array) -> Array:
        """Real and imaginary parts go along a last axis, and each gets its own band."""
        values = np.array(curve.model(x, *parameters), kind)
        if values.ndim == 0 and isinstance(x, np.ndarray) and x.ndim == 1:
            values = np.full(x.shape, values)
        return values[..., None].view(float)

    def export(parts: Array) -> Any:
        return np.ascontiguousarray(parts).view(kind)[..., 0][()]

    def band(variance: Array) -> tuple[Any, Any]:
        return export(value - reach * np.sqrt(variance)), export(value + reach * np.sqrt(variance))

    with np.errstate(all="ignore"):
        value = model(fit.x)
        variance = _variance(fit, task.setup, model, value)
        noise = _noise(task, value, sigma, at_data)
        wide = None if noise is None else band(variance + variance_scale(fit) * noise)
        return Prediction(export(value), export(np.sqrt(variance)), level, band(variance), wide)


def _variance(fit: Any, setup: Array, model: Any, value: Array) -> Array:
    """Carry the covariance through the model's slopes (the delta method)."""
    errors = np.sqrt(fit.covariance.diagonal())
    known = np.isfinite(errors)
    # A small share of the standard error suits any units, and parameters that are zero.
    steps = np.where(known, 1e-4 * errors, 1e-4 * abs(fit.x) + 1e-8) + 4 * np.spacing(abs(fit.x))
    slopes = np.zeros((*value.shape, len(errors)))
    for j in np.flatnonzero(errors):
        step = steps * (np.arange(len(errors)) == j)
        ahead, behind = (np.clip(fit.x + side * step, *setup[BOUNDS]) for side in (1, -1))
        slopes[..., j] = (model(ahead) - model(behind)) / (ahead[j] - behind[j])
    covariance = np.where(np.outer(known, known), fit.covariance, 0.0)
    variance = np.maximum(np.sum(slopes @ covariance * slopes, axis=-1), 0.0)
    return np.where(slopes[..., ~known].any(axis=-1), np.inf, variance)


def data_sigma(task: Task) -> Array | None:
    """Return the standard deviation that the caller gave for each point."""
    weight = task.residuals.weight
    return (
        None if not weight.size else 1 / weight if weight.ndim == 1 else np.hypot.reduce(weight, 1)
    )


def _noise(task: Task, value: Array, sigma: Any, at_data: bool) -> Any:
    """Return the variance of a new measurement, in the units of `sigma`; None if it is unknown."""
    given = data_sigma(task)
    if sigma is not None:
        if given is None:
            raise ValueError("The fit had no `sigma`, so its scatter sets the prediction band.")
        sigma = real_array(sigma, "sigma")
        data.check_sigma(sigma)
        return np.broadcast_to(sigma, value.shape[:-1])[..., None] ** 2
    if given is None:
        return np.maximum(value, 0.0) if task.loss.kind == POISSON else 1.0
    if np.ptp(given) == 0:
        return given[0] ** 2
    return given[: value[..., 0].size].reshape(*value.shape[:-1], 1) ** 2 if at_data else None
