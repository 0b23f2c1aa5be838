"""The fitted curve at new points, with its confidence and prediction bands."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.arrays.wrappers import is_tensor, plain_array
from osculate.problems import data
from osculate.problems.inputs import real_array
from osculate.problems.squares import SquaresProblem
from osculate.sensitivity.quality import quantile, scatter

Model = Callable[[Array], Array]

# The first step, in standard errors, is shortened by a factor, at most so often.
FIRST_STEP, SHORTER, MOST_STEPS = 1e-2, 10, 12
LEAST_MOVE = 1e-10  # Relative to a parameter.
# Ratios of a second difference to the first: one that is good enough, and one that says nothing.
STRAIGHT, ROUGH = 1e-4, 0.1
# Single precision rounds the parameters themselves, and no second difference shows that.
SINGLE_STEP, SINGLE_STRAIGHT = 1.0, 0.03
SIGMA_VARIES = (
    "The data's `sigma` varies, so a prediction band needs that of the new points: "
    "call predict(x, sigma=...)."
)
TRIALS_VARY = "The numbers of trials vary, so there is a prediction band only at the data."
SIGMA_X_UNKNOWN = (
    "The prediction band needs `sigma_x` at these points, but it varies, or the fit is from JSON."
)
NO_RESIDUALS = "The prediction band of a robust fit needs its residuals, which JSON does not hold."


@dataclass(frozen=True)
class Prediction:
    """The model's `value`, its `stderr`, and two bands, each a pair (lower, upper)."""

    value: Any
    stderr: Any
    level: float
    confidence: tuple[Any, Any]  # Where the true curve lies.
    _prediction: tuple[Any, Any] | str = field(repr=False)  # Or why there is none.

    @property
    def prediction(self) -> tuple[Any, Any]:
        """Where a new measurement will fall."""
        if isinstance(self._prediction, str):
            raise ValueError(self._prediction)
        return self._prediction

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.value, dtype, copy=copy)


def predict(fit: Any, problem: SquaresProblem, x: Any, level: float, sigma: Any) -> Prediction:
    curve: Any = problem.residuals.model
    reach, at_data = quantile(fit, level), x is None
    x = curve.x if at_data else _like(curve.x, x)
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
        lower, upper = (np.clip(end, loss.least_value, loss.most_value) for end in ends)
        return export(lower), export(upper)

    with np.errstate(all="ignore"):
        value, loss = model(fit.x), problem.loss
        centre = np.clip(value, loss.least_value, loss.most_value)
        is_single = "float32" in str(getattr(x, "dtype", ""))  # Only another library's stays so.
        error = _standard_error(fit, problem.parameters.bounds, model, value, is_single)
        deviation = _new_sigma(problem, value, sigma, at_data)
        wide: tuple[Any, Any] | str
        if deviation is None:
            wide = TRIALS_VARY if loss.is_absolute else SIGMA_VARIES
        elif loss.is_absolute:
            wide = band(*loss.with_weights(1 / np.asarray(deviation)).reach(centre, level))
        elif loss.is_robust and "fun" not in fit:
            wide = NO_RESIDUALS
        elif (shift := _effect_of_x(fit, curve, x, at_data) if fit.errors_in_x else 0.0) is None:
            wide = SIGMA_X_UNKNOWN
        else:
            wide = band(*[reach * scatter(fit, level) * np.hypot(deviation, shift)] * 2)
        return Prediction(export(value), export(error), level, band(0.0, 0.0), wide)


def _like(fitted: Any, x: Any) -> Any:
    """Return new x as the model takes it. A model of tensors gets a tensor."""
    x = data.predictors(np.asarray(x) if np.isscalar(x) else x)
    return fitted.new_tensor(x) if is_tensor(fitted) and type(x) is np.ndarray else x


def _effect_of_x(fit: Any, curve: Any, x: Any, at_data: bool) -> Any:
    """Return the deviation in y that a new point's `sigma_x` is worth, or None if it is unknown."""
    sigma_x = curve.sigma_x
    if sigma_x is None or (not at_data and np.ptp(sigma_x, axis=1).any()):
        return None
    x, total = np.asarray(x, float), 0.0
    rows = x.reshape(len(sigma_x), -1)
    for alone in np.eye(len(rows))[sigma_x.any(axis=1), :, None]:
        step = alone * (sigma_x if at_data else sigma_x[:, :1])
        ahead, centre, behind = (
            np.asarray(curve.at((rows + way * step).reshape(x.shape), fit.x)) for way in (1, 0, -1)
        )
        # The mean square of both sides, or of the one that lies within the model's domain.
        squares = (ahead - centre) ** 2, (behind - centre) ** 2
        total = total + 0.5 * (np.fmin(*squares) + np.fmax(*squares))
    return np.sqrt(total)[..., None]


def _standard_error(fit: Any, bounds: Array, model: Model, value: Array, is_single: bool) -> Array:
    """Add up the model's slopes along the columns of the covariance's root (the delta method)."""
    error, factors, movable = np.zeros(value.shape), fit.factors, bounds[0] < bounds[1]
    slope = partial(_slope, model, fit.x, value, bounds, is_single)
    # Each point belongs to one group, so all groups may move at once.
    for column in np.hstack([factors.shared, factors.local]).T:
        error = np.hypot(error, slope(column * movable))
    if (lost := factors.lost & movable).any():
        # The sizes are uneven, so that the effects of two parameters do not cancel.
        step = lost * np.where(fit.x == 0, 1.0, abs(fit.x)) * np.linspace(0.5, 1, len(lost))
        error[slope(step) != 0] = np.inf
    return error


def _slope(
    model: Model, x: Array, value: Array, bounds: Array, is_single: bool, direction: Array
) -> Array:
    """Return a central difference, with a step that neither curvature nor rounding spoils."""
    if not direction.any():
        return np.zeros(value.shape)
    longest = np.min((np.ptp(bounds, axis=0) / abs(2 * direction))[direction != 0])
    # The step must show in the digits of some parameter.
    first, straight = (SINGLE_STEP, SINGLE_STRAIGHT) if is_single else (FIRST_STEP, STRAIGHT)
    length = min(max(first, LEAST_MOVE / np.nanmax(abs(direction / x))), longest)
    best, least = np.full(value.shape, np.nan), np.inf
    for _ in range(MOST_STEPS):
        # Beside a bound the pair moves inward, and keeps its direction.
        step = length * direction
        middle = np.clip(x, bounds[0] + abs(step), bounds[1] - abs(step))
        ahead, behind = (model(np.clip(middle + way, *bounds)) for way in (step, -step))
        bend = ahead + behind - 2 * (value if np.array_equal(middle, x) else model(middle))
        rise, bend = (np.linalg.norm(one[np.isfinite(value)]) for one in (ahead - behind, bend))
        roughness = float(bend / rise) if bend else 0.0
        if roughness >= least and least < ROUGH:  # Rounding has taken over.
            break
        if roughness < least:
            best, least = (ahead - behind) / (2 * length), roughness
        if least < straight:
            break
        length /= SHORTER
    return best


def data_sigma(problem: SquaresProblem) -> Array | None:
    """Return the standard deviation that the caller gave for each point."""
    weight = problem.residuals.weight
    if not weight.size:
        return None
    return 1 / weight if weight.ndim == 1 else np.hypot.reduce(weight, 1)


def _new_sigma(problem: SquaresProblem, value: Array, sigma: Any, at_data: bool) -> Any:
    """Return the `sigma` of a new measurement, or None if it is unknown."""
    given, parts = data_sigma(problem), value.shape[-1]
    if sigma is not None:
        if given is None:
            raise ValueError("The fit had no `sigma`, so its scatter sets the prediction band.")
        sigma = np.array((data.numeric if parts == 2 else real_array)(sigma, "sigma"))
        data.check_sigma(sigma)
        return np.broadcast_to(sigma, value.shape[:-1])[..., None].copy().view(float)
    if given is None:
        return 1.0
    by_part = given.reshape(parts, -1)
    if (np.ptp(by_part, axis=1) == 0).all():
        return by_part[:, 0]
    return by_part.T.reshape(value.shape) if at_data else None
