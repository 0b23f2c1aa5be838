"""The losses, as weights that turn each into a local least-squares problem.

Each class holds all that the library knows of one loss. To add a robust one, subclass `RobustLoss`
and list it in `KINDS`.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from osculate.arrays.space import EMPTY, EPSILON, Array, dot
from osculate.compiled.kernels import jitable, kernel, switch

Rho = tuple[float, float, float]  # ρ and its two derivatives at a squared residual, as in SciPy.

# A row's curvature, ρ' + 2zρ'', is kept above a floor: this share of ρ'. A floor of 1 is reweighted
# least squares, which never oversteps. A run starts there, and falls toward Newton's method.
REWEIGHTED, FLOOR_DECAY, LOWEST_FLOOR = 1.0, 0.5, 0.03
# Floors with a meaning of their own: rows as SciPy weighs them, and as the covariance needs them.
NEWTON, FOR_ERRORS = EPSILON, 0.0
# The likelihood pulls the mean of an empty bin down to zero, and often ends there. Below this mean
# the cost is a steep parabola, which a fit can rest on, where a wall of NaN would stop it short.
LEAST_MEAN = 1e-10
# A proportion with fewer expected successes or failures is at 0 or 1. Elsewhere its errors are
# exactly those of logistic regression.
ON_EDGE = 1e-6


class Loss:
    """Plain least squares. Other losses override what differs."""

    name = "linear"
    number = 0  # Its place in `KINDS`, by which kernels know it.
    is_linear = True
    is_robust = False
    is_absolute = False  # Whether it knows the variance of the data, with no `sigma`.
    is_likelihood = False  # Whether it needs the model's values and the data, not only residuals.
    least_value, most_value = -math.inf, math.inf  # Of a measurement.
    valid_datum = "a number"
    # For the report: twice the cost, and where absolute errors come from.
    misfit, error_source = "chi-squared", "the given sigma"

    def __init__(self, scale: float = 1.0, data: Array = EMPTY) -> None:
        self.scale, self.data = scale, data

    @classmethod
    def for_data(cls, f_scale: float, data: Array) -> "Loss":
        return cls(f_scale, data)

    @classmethod
    def check(cls, data: Array, has_sigma: bool) -> None:
        """Refuse data that the loss cannot describe."""

    def with_weights(self, weight: Array) -> "Loss":
        """Return the loss for residuals that have been multiplied by these weights."""
        return self

    @staticmethod
    def rho(z: float) -> Rho:
        return z, 1.0, 0.0

    def deviation(self, mean: Array) -> Array:
        """Return the standard deviation of a measurement, if the loss `is_absolute`."""
        raise NotImplementedError

    def reach(self, mean: Array, level: float) -> tuple[Array, Array]:
        """Return how far below and above its mean a measurement may fall, likewise."""
        raise NotImplementedError

    def weigh(self, residuals: Array, floor: float) -> tuple[float, Array, Array | None]:
        """Return the cost, the local residuals, and the weights of the Jacobian's rows."""
        if self.is_linear:
            return 0.5 * dot(residuals, residuals), residuals, None
        local = residuals + self.data if self.is_likelihood else residuals.copy()
        weights = np.ones(len(residuals))
        return weigh(self.number, self.scale, floor, self.data, local, weights), local, weights

    def cost(self, residuals: Array) -> float:
        if self.is_linear:
            return 0.5 * dot(residuals, residuals)
        return self.weigh(residuals, REWEIGHTED)[0]

    def influence(self, residuals: Array) -> Array:
        """Return ψ, a robust loss's derivative by each residual."""
        return self.weigh(residuals.ravel(), FOR_ERRORS)[1].reshape(residuals.shape)

    def on_points(self, kept: Array) -> "Loss":
        other = copy.copy(self)
        other.data = self.data[kept] if self.data.size else self.data
        return other


class RobustLoss(Loss):
    is_linear, is_robust = False, True
    misfit, error_source = "robust chi-squared", "the given sigma or the scatter, if that is more"


class SoftL1(RobustLoss):
    name = "soft_l1"

    @staticmethod
    def rho(z: float) -> Rho:
        root = math.sqrt(1 + z)
        return 2 * z / (root + 1), 1 / root, -0.5 / (root * (1 + z))


class Huber(RobustLoss):
    name = "huber"

    @staticmethod
    def rho(z: float) -> Rho:
        if z > 1:
            return 2 * math.sqrt(z) - 1, 1 / math.sqrt(z), -0.5 / (z * math.sqrt(z))
        return z, 1.0, 0.0


class Cauchy(RobustLoss):
    name = "cauchy"

    @staticmethod
    def rho(z: float) -> Rho:
        return math.log1p(z), 1 / (1 + z), -1 / (1 + z) ** 2


class Arctan(RobustLoss):
    name = "arctan"

    @staticmethod
    def rho(z: float) -> Rho:
        return math.atan(z), 1 / (1 + z * z), -2 * z / (1 + z * z) ** 2


class CustomLoss(RobustLoss):
    """The caller's function, in SciPy's form. Kernels cannot call it."""

    name, number = "custom", -1

    def __init__(self, function: Callable[[Array], Any], scale: float) -> None:
        super().__init__(scale)
        self.function = function

    def weigh(self, residuals: Array, floor: float) -> tuple[float, Array, Array | None]:
        z = (residuals / self.scale) ** 2
        rho = np.asarray(self.function(z), float)
        if rho.shape != (3, len(z)):
            raise ValueError(
                f"`loss` must return an array of shape {(3, len(z))}, not {rho.shape}."
            )
        weights = _row_weight(z, rho[1], rho[2], floor)
        return 0.5 * self.scale**2 * float(rho[0].sum()), residuals * rho[1] / weights, weights


class CountLoss(Loss):
    """A likelihood of counts. Its scale is one over their number."""

    is_linear, is_absolute, is_likelihood = False, True, True
    least_value, valid_datum = 0.0, "a count of zero or more"
    misfit, error_source = "deviance", "counting statistics"

    @classmethod
    def for_data(cls, f_scale: float, data: Array) -> Loss:
        return cls(1 / max(len(data), 1), data)


class Poisson(CountLoss):
    """Half the deviance of counts."""

    name = "poisson"

    @classmethod
    def check(cls, data: Array, has_sigma: bool) -> None:
        if has_sigma:
            raise ValueError("loss='poisson' takes no `sigma`: the counts give their own variance.")
        if (data < 0).any():
            raise ValueError(
                f"loss='poisson' needs counts of zero or more, but one is {data.min():g}."
            )

    def deviation(self, mean: Array) -> Array:
        return np.sqrt(np.where(mean > 0, mean, np.nan))

    def reach(self, mean: Array, level: float) -> tuple[Array, Array]:
        from scipy.stats import poisson  # It is slow to import.

        lower, upper = (poisson.ppf(0.5 + 0.5 * side * level, mean) for side in (-1, 1))
        return np.maximum(mean - lower, 0.0), np.maximum(upper - mean, 0.0)


class Binomial(CountLoss):
    """Half the deviance of proportions. A residual's weight is its number of trials."""

    name = "binomial"
    most_value = 1.0
    trials: Any = 1.0

    @classmethod
    def check(cls, data: Array, has_sigma: bool) -> None:
        if ((data < 0) | (data > 1)).any():
            raise ValueError(
                "loss='binomial' needs numbers of successes from 0 to `trials`, which is 1 unless "
                f"it is given, but one is {data[np.argmax(abs(data - 0.5))]:g} times its trials."
            )

    def with_weights(self, weight: Array) -> Loss:
        other = copy.copy(self)
        other.trials = weight if weight.size else 1.0
        return other

    def weigh(self, residuals: Array, floor: float) -> tuple[float, Array, Array | None]:
        local, weights = residuals + self.trials * self.data, self.trials * np.ones(len(residuals))
        cost = weigh(self.number, self.scale, floor, self.data, local, weights)
        return cost, local, weights / self.trials

    def on_points(self, kept: Array) -> Loss:
        trials = self.trials[kept] if np.ndim(self.trials) else EMPTY
        return Loss.on_points(self, kept).with_weights(trials)

    def deviation(self, mean: Array) -> Array:
        variance = mean * (1 - mean) / self.trials
        return np.sqrt(np.where(variance > 0, variance, np.nan))

    def reach(self, mean: Array, level: float) -> tuple[Array, Array]:
        from scipy.stats import binom

        trials = np.rint(self.trials)
        lower, upper = (binom.ppf(0.5 + 0.5 * side * level, trials, mean) for side in (-1, 1))
        return np.maximum(mean - lower / trials, 0.0), np.maximum(upper / trials - mean, 0.0)


KINDS: tuple[type[Loss], ...] = (Loss, SoftL1, Huber, Cauchy, Arctan, Poisson, Binomial)
for _number, _kind in enumerate(KINDS):
    _kind.number = _number
LOSSES = {kind.name: kind for kind in KINDS}
PLAIN = Loss()
LINEAR, _POISSON, _BINOMIAL = Loss.number, Poisson.number, Binomial.number
_rho = switch([kind.rho for kind in KINDS], default=(math.nan, math.nan, math.nan))


def loss_named(name: str) -> type[Loss]:
    """Return the kind of loss that a fit names."""
    return CustomLoss if name == CustomLoss.name else LOSSES[name]


@jitable
def _row_weight(z: Any, first: Any, second: Any, floor: float) -> Any:
    """Return the factor on a row of the Jacobian (Triggs et al. 2000, section 4.3).

    The covariance of a robust fit is a multiple of that of a plain one, so its rows count alike.
    """
    if floor == FOR_ERRORS:
        return 0.0 * first + 1.0
    return np.sqrt(np.maximum(np.maximum(first + 2 * second * z, floor * first), EPSILON))


@jitable
def _count_term(mean: float, count: float) -> tuple[float, float]:
    """Return half the Poisson deviance of one count, and the variance that weighs it."""
    if count == 0:
        cost = 0.5 * mean * mean / LEAST_MEAN if mean < LEAST_MEAN else mean - 0.5 * LEAST_MEAN
        return cost, max(mean, LEAST_MEAN)
    excess = mean - count
    ratio = np.log(mean / count) if mean < 0.5 * count else np.log1p(excess / count)
    return excess - count * ratio, mean


@jitable
def _known_variance(variance: float, count: float, scale: float, floor: float) -> float:
    """In the errors, empty bins may not claim to rule out less than one count among them."""
    return max(variance, scale) if floor == FOR_ERRORS and count == 0 else variance


@kernel
def weigh(
    loss: int, scale: float, floor: float, counts: Array, residuals: Array, weights: Array
) -> float:
    """Return the cost, and replace residuals and the Jacobian's row weights by the local ones.

    For a likelihood the residuals are the model's weighted values, and `counts` are the data. A
    `loss` that is not the number of one gives NaN.
    """
    total = 0.0
    for i in range(residuals.size):
        residual = residuals[i]
        if weights[i] == 0:
            residuals[i] = 0.0
        elif loss == _POISSON:  # Half the deviance, with Fisher's weights.
            excess = residual - counts[i]
            cost, variance = _count_term(residual, counts[i])
            total += cost
            known = _known_variance(variance, counts[i], scale, floor)
            weights[i] = 1 / np.sqrt(known) if variance > 0 else 0.0
            residuals[i] = excess * weights[i] * (known / variance if known > variance else 1.0)
        elif loss == _BINOMIAL:  # The successes and the failures each give Poisson's term.
            trials = weights[i]
            successes, failures = trials * counts[i], trials * (1 - counts[i])
            cost, variance = _count_term(residual, successes)
            other_cost, other_variance = _count_term(trials - residual, failures)
            total += cost + other_cost
            least = scale if min(variance, other_variance) < ON_EDGE else 0.0
            known = _known_variance(variance, successes, least, floor)
            other_known = _known_variance(other_variance, failures, least, floor)
            slope = (residual - successes) * (1 / variance + 1 / other_variance)
            weight = np.sqrt(1 / known + 1 / other_known)
            residuals[i], weights[i] = slope / weight, trials * weight
        else:
            z = (residual / scale) ** 2
            value, first, second = _rho(loss, z)
            weight = _row_weight(z, first, second, floor)
            total += 0.5 * scale * scale * value if z < np.inf else np.nan
            residuals[i], weights[i] = residual * first / weight, weights[i] * weight
    return total


@jitable
def next_floor(floor: float) -> float:
    return max(FLOOR_DECAY * floor, LOWEST_FLOOR)
