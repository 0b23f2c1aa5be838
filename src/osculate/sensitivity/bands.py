"""The fitted curve at new points, with its confidence and prediction bands."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.arrays.wrappers import plain_array
from osculate.problems import data
from osculate.problems.inputs import real_array
from osculate.problems.squares import SquaresProblem
from osculate.sensitivity.quality import quantile, scatter

Model = Callable[[Array], Array]

FIRST_STEP, MOST_STEPS = 1e-2, 12  # In standard errors. Each further step is a tenth as long.
LEAST_MOVE = 1e-10  # Relative to a parameter.
# Ratios of a second difference to the first: one that is good enough, and one that says nothing.
STRAIGHT, ROUGH = 1e-4, 0.1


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


def predict(fit: Any, problem: SquaresProblem, x: Any, level: float, sigma: Any) -> Prediction:
    curve: Any = problem.residuals.model
    reach, at_data = quantile(fit, level), x is None
    x = curve.x if at_data else data.predictors(np.asarray(x) if np.isscalar(x) else x)
    kind = complex if curve.is_complex else float

    def model(parameters: Array) -> Array:
        """Real and imaginary parts go along a last axis, and each gets its own band."""
        values = data.aligned(curve.at(x, parameters), curve.axes)
        values = np.array(plain_array(values, "f(x)"), kind)
        if values.ndim == 0 and getattr(x, "ndim", 0) == 1:
            values = np.full(x.shape, values)
        return values[..., None].view(float)

    def export(parts: Array) -> Any:
        return np.ascontiguousarray(parts).view(kind)[..., 0][()]

    def band(below: Any, above: Any) -> tuple[Any, Any]:
        """Widen the curve's own error by these distances."""
        ends = centre - np.hypot(reach * error, below), centre + np.hypot(reach * error, above)
        lower, upper = (np.maximum(end, loss.least_value) for end in ends)
        return export(lower), export(upper)

    with np.errstate(all="ignore"):
        value, loss = model(fit.x), problem.loss
        centre = np.maximum(value, loss.least_value)
        error = _standard_error(fit, problem.parameters.bounds, model, value)
        deviation = _new_sigma(problem, value, sigma, at_data)
        if loss.is_absolute:
            wide = band(*loss.reach(centre, level))
        elif deviation is not None:
            wide = band(*[reach * scatter(fit, level) * deviation] * 2)
        else:
            wide = None
        return Prediction(export(value), export(error), level, band(0.0, 0.0), wide)


def _standard_error(fit: Any, bounds: Array, model: Model, value: Array) -> Array:
    """Add up the model's slopes along the columns of the covariance's root (the delta method)."""
    error = np.zeros(value.shape)
    for column in fit.uncertainty.root(fit.covariance).T:
        error = np.hypot(error, _slope(model, fit.x, value, column, bounds))
    for j in np.flatnonzero(np.isinf(fit.covariance.diagonal())):
        step = (abs(fit.x[j]) or 1.0) * np.eye(len(fit.x))[j]
        error[_slope(model, fit.x, value, step, bounds) != 0] = np.inf
    return error


def _slope(model: Model, x: Array, value: Array, direction: Array, bounds: Array) -> Array:
    """Return a central difference, with a step that neither curvature nor rounding spoils."""
    if not direction.any():
        return np.zeros(value.shape)
    longest = np.min((np.ptp(bounds, axis=0) / abs(2 * direction))[direction != 0])
    # The step must show in the digits of some parameter.
    length = min(max(FIRST_STEP, LEAST_MOVE / np.nanmax(abs(direction / x))), longest)
    best, least = np.full(value.shape, np.nan), np.inf
    for _ in range(MOST_STEPS):
        # Beside a bound the pair moves inward, and keeps its direction.
        step = length * direction
        middle = np.clip(x, bounds[0] + abs(step), bounds[1] - abs(step))
        ahead, behind = (model(np.clip(middle + way, *bounds)) for way in (step, -step))
        bend = ahead + behind - 2 * (value if np.array_equal(middle, x) else model(middle))
        rise, bend = (np.linalg.norm(one[np.isfinite(value)]) for one in (ahead - behind, bend))
        blur = float(bend / rise) if bend else 0.0
        if blur >= least and least < ROUGH:  # Rounding has taken over.
            break
        if blur < least:
            best, least = (ahead - behind) / (2 * length), blur
        if least < STRAIGHT:
            break
        length /= 10
    return best


def data_sigma(problem: SquaresProblem) -> Array | None:
    """Return the standard deviation that the caller gave for each point."""
    weight = problem.residuals.weight
    return (
        None if not weight.size else 1 / weight if weight.ndim == 1 else np.hypot.reduce(weight, 1)
    )


def _new_sigma(problem: SquaresProblem, value: Array, sigma: Any, at_data: bool) -> Any:
    """Return the `sigma` of a new measurement, or None if it is unknown."""
    given = data_sigma(problem)
    if sigma is not None:
        if given is None:
            raise ValueError("The fit had no `sigma`, so its scatter sets the prediction band.")
        sigma = real_array(sigma, "sigma")
        data.check_sigma(sigma)
        return np.broadcast_to(sigma, value.shape[:-1])[..., None]
    if given is None:
        return 1.0
    if np.ptp(given) == 0:
        return given[0]
    return given[: value[..., 0].size].reshape(*value.shape[:-1], 1) if at_data else None
