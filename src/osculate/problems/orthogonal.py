"""Errors in x: the distance from each point to the curve, in units of the point's two sigmas.

Orthogonal distance regression (Boggs, Byrd and Schnabel 1987) has an unknown true x for every
point. Each is solved for by itself, so that the solver sees only the model's parameters.
"""

import copy
import math
from typing import NamedTuple

import numpy as np

from osculate.arrays.space import Array, dot
from osculate.compiled.kernels import kernel
from osculate.problems.data import Curve, protected

# The step of the differences in x, in units of sigma_x, and at least in units of x's last place.
STEP, LEAST_STEP = 1e-3, 1e3
# The last step toward the curve, in sigmas. The squared distance is then right to about 1e-12:
# Newton's method leaves the step's cube, and with several predictors it leaves its square.
SETTLED, SETTLED_AMONG_SEVERAL = 1e-4, 1e-6
MOST_STEPS = 40  # Enough to halve a failing step down to that length.
LEAST_CURVATURE = 0.1  # The share of Gauss-Newton's curvature that a step assumes at least.
ROUNDING = 1e-9  # A squared distance may rise by this share, and still count as no worse.


class Projection(NamedTuple):
    """The nearest point of the curve, for each datum."""

    places: Array  # A row for each predictor.
    distances: Array  # Positive where the curve lies above.
    cosines: Array  # A distance's derivative by the model's value, in units of sigma.


@kernel
def _approach(
    data: tuple[Array, ...], values: Array, trial: Array, state: Array, found: tuple[Array, ...]
) -> int:
    """Take one Newton step for each unsettled point, and count those that are still unsettled.

    `values` has the model at `trial`, then ahead and behind in each predictor. With e the residual
    and u the shift in x, both in sigmas, and g the slope of e by u, it minimizes e² + u·u.
    `state` has the least e² + u·u so far, or -1 for a settled point.
    """
    x, sigma_x, steps, y, weights = data
    places, distances, cosines = found
    count, unsettled = len(x), 0
    tolerance = SETTLED if count == 1 else SETTLED_AMONG_SEVERAL
    for i in range(len(y)):
        if state[i] < 0:
            continue
        e = (values[0, i] - y[i]) * weights[i]
        uu = gu = gg = bend = moved = 0.0
        for k in range(count):
            g = 0.0
            if sigma_x[k, i] > 0:
                per_sigma = 1 / sigma_x[k, i]
                u, ratio = (trial[k, i] - x[k, i]) * per_sigma, sigma_x[k, i] / steps[k, i]
                ahead = values[2 * k + 1, i] - values[0, i]
                behind = values[0, i] - values[2 * k + 2, i]
                ahead = ahead if abs(ahead) < np.inf else behind  # At the edge of the domain.
                behind = behind if abs(behind) < np.inf else ahead
                g = 0.5 * (ahead + behind) * ratio * weights[i]
                second = (ahead - behind) * ratio * ratio * weights[i]
                bend += second * (g * g if count > 1 else 1.0)
                uu, gu, gg = uu + u * u, gu + g * u, gg + g * g
                moved += abs(trial[k, i] - places[k, i]) * per_sigma
            values[2 * k + 1, i] = g
        if not e * e + uu + gg < np.inf or e * e + uu > state[i] * (1 + ROUNDING):
            for k in range(count):
                trial[k, i] = 0.5 * (trial[k, i] + places[k, i])
            state[i] = state[i] if moved > tolerance else -1.0
            unsettled += moved > tolerance
            continue
        bend = bend / gg if count > 1 and gg > 0 else bend
        share = 1 / (1 + gg)
        stretch = 1 / max(1 + e * bend * share, LEAST_CURVATURE)  # Newton's over Gauss-Newton's.
        above = (e - gu) * share  # What is left of e at the nearest point of the tangent.
        gain = along = 0.0
        for k in range(count):
            places[k, i] = trial[k, i]
            if sigma_x[k, i] > 0:
                step = -values[2 * k + 1, i] * above - (trial[k, i] - x[k, i]) / sigma_x[k, i]
                gain, along = gain + step * step, along + values[2 * k + 1, i] * step
                trial[k, i] += stretch * step * sigma_x[k, i]
        gain += along * along
        if gain * stretch * stretch > tolerance * tolerance:
            state[i], squared, unsettled = e * e + uu, e * e + uu, unsettled + 1
        else:
            state[i], squared = -1.0, above * above * (1 + gg) - (stretch - 1) * gain
            gg += 2 * bend * stretch * along
            for k in range(count):
                places[k, i] = trial[k, i]
        distances[i] = math.copysign(math.sqrt(max(squared, 0.0)), above)
        cosines[i] = 1 / math.sqrt(1 + gg)
    return unsettled


class OrthogonalCurve(Curve):
    """A curve whose values lie as many sigmas from the data as the curve does, orthogonally.

    So plain least squares on it is orthogonal distance regression, with any bounds and loss.
    """

    def __init__(self, curve: Curve, y: Array, weight: Array, sigma_x: Array) -> None:
        """`sigma_x` has a row for each predictor. `y` and `weight` are those of `Residuals`."""
        vars(self).update(vars(curve))
        self.curve, self.sigma_x = curve, sigma_x
        x = np.array(curve.x, float).reshape(sigma_x.shape)
        # Powers of two, so that adding a step to x rounds nothing.
        steps = np.maximum(STEP * sigma_x, LEAST_STEP * np.spacing(abs(x)))
        steps = np.where(sigma_x > 0, np.ldexp(1.0, np.frexp(steps)[1]), 0.0)
        self.data = x, sigma_x, steps, y, weight if weight.size else np.ones(len(y))
        # Each search starts from the places that suited the best parameters so far.
        self.places, self.least = x, math.inf
        self.last: tuple[bytes, Projection] | None = None

    def at(self, x: object, parameters: object) -> object:
        return self.curve.at(x, parameters)

    def __call__(self, parameters: Array) -> Array:
        y, weights = self.data[3:]
        return y + self.projection(parameters).distances / weights

    def moved_to(self, places: Array) -> Curve:
        """Return the plain curve at other values of x."""
        curve = copy.copy(self.curve)
        curve.x = protected(places.reshape(np.shape(self.x)))
        return curve

    def projection(self, parameters: Array) -> Projection:
        x, _, steps, y, _ = self.data
        trial, state = self.places.copy(), np.full(len(y), np.inf)
        found = Projection(x.copy(), np.full(len(y), np.nan), np.zeros(len(y)))
        nudged, values = trial.copy(), np.empty((1 + 2 * len(x), len(y)))
        curve = self.moved_to(nudged)
        for _ in range(MOST_STEPS):
            nudged[:] = trial
            values[0] = curve(parameters)
            for k in range(len(x)):
                for row, move in ((2 * k + 1, np.add), (2 * k + 2, np.subtract)):
                    move(trial[k], steps[k], out=nudged[k])
                    values[row] = curve(parameters)
                nudged[k] = trial[k]
            if not _approach(self.data, values, trial, state, tuple(found)):
                break
        if (total := dot(found.distances, found.distances)) < self.least:
            self.places, self.least = found.places, total
        self.last = parameters.tobytes(), found
        return found

    def known_projection(self, parameters: Array) -> Projection:
        """Like `projection`, but a Jacobian may reuse that of the residuals just before it."""
        last = self.last
        return last[1] if last and last[0] == parameters.tobytes() else self.projection(parameters)
