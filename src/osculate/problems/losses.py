"""Robust and Poisson losses, as weights that turn each into a local least-squares problem."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from osculate.arrays.space import EPSILON, Array, dot
from osculate.compiled.kernels import jitable, kernel

LOSSES = ("linear", "soft_l1", "huber", "cauchy", "arctan", "poisson")
LINEAR, SOFT_L1, HUBER, CAUCHY, ARCTAN, POISSON = range(6)
# The likelihood pulls the mean of an empty bin down to zero, and often ends there. Below this mean
# the cost is a steep parabola, which a fit can rest on, where a wall of NaN would stop it short.
LEAST_MEAN = 1e-10
# Cautions with a meaning of their own: rows as SciPy weighs them, and as the covariance needs them.
NEWTON, FOR_ERRORS = EPSILON, 0.0


@jitable
def _rho(loss: int, z: float) -> tuple[float, float, float]:
    """Return ρ and its two derivatives at a squared residual, as SciPy defines them."""
    if loss == SOFT_L1:
        root = math.sqrt(1 + z)
        return 2 * z / (root + 1), 1 / root, -0.5 / (root * (1 + z))
    if loss == CAUCHY:
        return math.log1p(z), 1 / (1 + z), -1 / (1 + z) ** 2
    if loss == ARCTAN:
        return math.atan(z), 1 / (1 + z * z), -2 * z / (1 + z * z) ** 2
    if z > 1:
        return 2 * math.sqrt(z) - 1, 1 / math.sqrt(z), -0.5 / (z * math.sqrt(z))
    return z, 1.0, 0.0


@jitable
def row_weight(z: Any, first: Any, second: Any, caution: float) -> Any:
    """Return the factor on a row of the Jacobian (Triggs et al. 2000, section 4.3).

    A caution of 1 is reweighted least squares, which never oversteps; near 0 it is Newton's method.
    The covariance of a robust fit is a multiple of that of a plain one, so its rows count alike.
    """
    if caution == FOR_ERRORS:
        return 0.0 * first + 1.0
    return np.sqrt(np.maximum(np.maximum(first + 2 * second * z, caution * first), EPSILON))


@kernel
def weigh(
    loss: int, scale: float, caution: float, counts: Array, residuals: Array, weights: Array
) -> float:
    """Return the cost, and replace residuals and the Jacobian's row weights by the local ones.

    For the Poisson loss the residuals are the model's values, `counts` are the data, and `scale`
    is one over their number.
    """
    total = 0.0
    for i in range(residuals.size):
        residual = residuals[i]
        if weights[i] == 0:
            residuals[i] = 0.0
        elif loss == POISSON:  # Half the deviance, with Fisher's weights.
            excess = residual - counts[i]
            variance = max(residual, LEAST_MEAN) if counts[i] == 0 else residual
            if counts[i] == 0 and residual < LEAST_MEAN:
                total += 0.5 * residual * residual / LEAST_MEAN
            elif counts[i] == 0:
                total += residual - 0.5 * LEAST_MEAN
            elif residual < 0.5 * counts[i]:
                total += excess - counts[i] * np.log(residual / counts[i])
            else:
                total += excess - counts[i] * np.log1p(excess / counts[i])
            # In the errors, empty bins may not claim to rule out less than one count among them.
            known = max(variance, scale) if caution == FOR_ERRORS and counts[i] == 0 else variance
            weights[i] = 1 / np.sqrt(known) if variance > 0 else 0.0
            residuals[i] = excess * weights[i] * (known / variance if known > variance else 1.0)
        else:
            z = (residual / scale) ** 2
            value, first, second = _rho(loss, z)
            weight = row_weight(z, first, second, caution)
            total += 0.5 * scale * scale * value if z < np.inf else np.nan
            residuals[i], weights[i] = residual * first / weight, weights[i] * weight
    return total


@jitable
def next_caution(caution: float) -> float:
    return max(0.5 * caution, 0.03)


class Loss:
    """A loss for residuals that Python computes: one of `LOSSES`, or SciPy's callable form."""

    def __init__(self, kind: int | Callable[[Array], Any], scale: float, counts: Array) -> None:
        self.kind, self.scale, self.counts = kind, scale, counts
        self.is_linear, self.is_robust = kind == LINEAR, kind not in (LINEAR, POISSON)

    def influence(self, residuals: Array) -> Array:
        """Return ψ, a robust loss's derivative by each residual."""
        return self.weigh(residuals.ravel(), FOR_ERRORS)[1].reshape(residuals.shape)

    def weigh(self, residuals: Array, caution: float) -> tuple[float, Array, Array | None]:
        """Return the cost, the local residuals, and the weights of the Jacobian's rows."""
        if self.is_linear:
            return 0.5 * dot(residuals, residuals), residuals, None
        if not callable(self.kind):
            local = residuals + self.counts if self.kind == POISSON else residuals.copy()
            weights = np.ones(len(residuals))
            return (
                weigh(self.kind, self.scale, caution, self.counts, local, weights),
                local,
                weights,
            )
        z = (residuals / self.scale) ** 2
        rho = np.asarray(self.kind(z), float)
        if rho.shape != (3, len(z)):
            raise ValueError(
                f"`loss` must return an array of shape {(3, len(z))}, not {rho.shape}."
            )
        weights = row_weight(z, rho[1], rho[2], caution)
        return 0.5 * self.scale**2 * float(rho[0].sum()), residuals * rho[1] / weights, weights
