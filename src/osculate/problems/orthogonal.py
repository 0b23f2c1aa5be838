"""Errors in x: the distance from each point to the curve, in units of the point's two sigmas.

Orthogonal distance regression (Boggs, Byrd and Schnabel 1987) has an unknown true x for every
point. Each is solved for by itself, so that the solver sees only the model's parameters.
"""

import math
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import Array, dot
from osculate.compiled.kernels import jitable, kernel
from osculate.problems.data import Curve, protected

# The step of the differences in x, in units of sigma_x, and at least in units of x's last place.
STEP, LEAST_STEP = 1e-3, 1e3
# The last step toward the curve, in sigmas. The squared distance is then off by the curvature times
# that step's cube, or with several predictors its square. As a fit converges the steps vanish.
SETTLED, SETTLED_AMONG_SEVERAL = 2e-3, 1e-6
LEAST_MOVE, MOST_STEPS = 1e-5, 40  # A failing step is halved down to so many sigmas.
LEAST_CURVATURE = 0.1  # The share of Gauss-Newton's curvature that a step assumes at least.
ROUNDING = 1e-9  # A squared distance may rise by this share, and still count as no worse.
# The curve is bent if, so many sigmas to both sides of a point, its second difference is this
# share of its chord. Then a search also starts at these shifts, and keeps what is clearly nearer.
SIGHT, MOST_BEND = 2.0, 0.25
OTHER_STARTS, SAME_DISTANCE = (-3.0, -1.5, 0.0, 1.5, 3.0), 1e-6


class Projection(NamedTuple):
    """The nearest point of the curve, for each datum."""

    places: Array  # A row for each predictor.
    distances: Array  # Positive where the curve lies above.
    cosines: Array  # A distance's derivative by the model's value, in units of sigma.


@jitable
def is_sharp(behind: Any, centre: Any, ahead: Any, weight: Any) -> Any:
    """Say whether the model's values at x, and `SIGHT` sigmas to each side, show a sharp turn."""
    bend, rise = (ahead + behind - 2 * centre) * weight, (ahead - behind) * weight
    return bend * bend > MOST_BEND**2 * (4 * SIGHT**2 + rise * rise)


@kernel
def _approach(
    rows: tuple[tuple[Array, ...], ...],
    values: Array,
    y: Array,
    weights: Array,
    least: Array,
    distances: Array,
    cosines: Array,
) -> int:
    """Take one Newton step for each unsettled point, and count those that are still unsettled.

    With e the residual and u the shift in x, both in sigmas, and g the slope of e by u, it
    minimizes e² + u·u. `least` has the least of that so far, or -1 for a settled point.

    Each predictor has in `rows`: x, its sigma, 1/sigma (0 if exact), sigma over the step of the
    differences, the trial place, the best place, and the model a step ahead of the trial and a step
    behind it. `values` is the model at the trial.
    """
    several, unsettled = len(rows) > 1, 0
    tolerance = SETTLED_AMONG_SEVERAL if several else SETTLED
    for i in range(len(y)):
        if least[i] < 0:
            continue
        e = (values[i] - y[i]) * weights[i]
        uu = gu = gg = bend = moved = 0.0
        for x, _, per_sigma, per_step, trial, best, ahead, behind in rows:
            rise, fall = ahead[i] - values[i], values[i] - behind[i]
            rise = rise if abs(rise) < np.inf else fall  # At the edge of the model's domain.
            fall = fall if abs(fall) < np.inf else rise
            u, unit = (trial[i] - x[i]) * per_sigma[i], per_step[i] * weights[i]
            ahead[i] = g = 0.5 * (rise + fall) * unit
            bend += (rise - fall) * per_step[i] * unit * (g * g if several else 1.0)
            uu, gu, gg = uu + u * u, gu + g * u, gg + g * g
            moved += abs(trial[i] - best[i]) * per_sigma[i]
        if not e * e + uu + gg < np.inf or e * e + uu > least[i] * (1 + ROUNDING):
            for _, _, _, _, trial, best, _, _ in rows:
                trial[i] = 0.5 * (trial[i] + best[i])
            least[i] = least[i] if moved > LEAST_MOVE else -1.0
            unsettled += moved > LEAST_MOVE
            continue
        bend = bend / gg if several and gg > 0 else bend
        share = 1 / (1 + gg)
        stretch = 1 / max(1 + e * bend * share, LEAST_CURVATURE)  # Newton's over Gauss-Newton's.
        above = (e - gu) * share  # What is left of e at the nearest point of the tangent.
        gain = along = 0.0
        for x, sigma, per_sigma, _, trial, best, slope, _ in rows:
            step = -slope[i] * above - (trial[i] - x[i]) * per_sigma[i]
            gain, along = gain + step * step, along + slope[i] * step
            best[i], trial[i] = trial[i], trial[i] + stretch * step * sigma[i]
        gain += along * along
        if gain * stretch * stretch > tolerance * tolerance:
            least[i], squared, unsettled = e * e + uu, e * e + uu, unsettled + 1
        else:
            least[i], squared = -1.0, above * above * (1 + gg) - (stretch - 1) * gain
            gg += 2 * bend * stretch * along
            for _, _, _, _, trial, best, _, _ in rows:
                best[i] = trial[i]
        distances[i] = math.copysign(math.sqrt(max(squared, 0.0)), above)
        cosines[i] = 1 / math.sqrt(1 + gg)
    return unsettled


class OrthogonalCurve(Curve):
    """A curve whose values lie as many sigmas from the data as the curve does, orthogonally.

    So plain least squares on it is orthogonal distance regression, with any bounds and loss.
    """

    is_bent = False  # Whether it turns so sharply that a point may be near two parts of it.

    def __init__(self, curve: Curve, y: Array, weight: Array, sigma_x: Array) -> None:
        """`sigma_x` has a row for each predictor. `y` and `weight` are those of `Residuals`."""
        vars(self).update(vars(curve))
        self.curve, self.sigma_x = curve, sigma_x
        self.rows = x = np.asarray(curve.x, float).reshape(sigma_x.shape).copy()
        self.y, self.weights = y, weight if weight.size else np.ones(len(y))
        # Each search starts from the places that suited the best parameters so far.
        self.places, self.least = x, math.inf
        self.last: tuple[bytes, Projection] | None = None

    @cached_property
    def steps(self) -> Array:
        """Those of the differences in x: powers of two, so that adding one rounds nothing."""
        steps = np.maximum(STEP * self.sigma_x, LEAST_STEP * np.spacing(abs(self.rows)))
        return np.ldexp(1.0, np.frexp(steps)[1]) * (self.sigma_x > 0)

    @cached_property
    def units(self) -> tuple[Array, Array]:
        """1/sigma_x, and sigma_x over the step. Both are zero where x is exact."""
        sigma_x, steps = (np.where(one > 0, one, np.inf) for one in (self.sigma_x, self.steps))
        return 1 / sigma_x, self.sigma_x / steps

    def at(self, x: object, parameters: object) -> object:
        return self.curve.at(x, parameters)

    def __call__(self, parameters: Array) -> Array:
        return self.y + self.projection(parameters).distances / self.weights

    def moved_to(self, places: Array) -> Curve:
        """Return the plain curve at other values of x."""
        curve = object.__new__(type(self.curve))
        vars(curve).update(vars(self.curve))
        curve.x = protected(places.reshape(np.shape(self.x)))
        return curve

    def check_bends(self, parameters: Array) -> bool:
        """Find out whether the curve `is_bent`, and say whether that is news."""
        if self.is_bent:
            return False
        centre = self.moved_to(self.rows)(parameters)
        for shift in self._shifts(SIGHT):
            ahead, behind = (self.moved_to(self.rows + way)(parameters) for way in (shift, -shift))
            self.is_bent |= bool(is_sharp(behind, centre, ahead, self.weights).any())
        return self.is_bent

    def _shifts(self, sigmas: float) -> Array:
        """Return, for each predictor that has errors, a move in it alone."""
        alone = np.eye(len(self.rows))[self.sigma_x.any(axis=1), :, None]
        return sigmas * alone * self.sigma_x

    def projection(self, parameters: Array) -> Projection:
        found = self._search(parameters, self.places)
        for sigmas in OTHER_STARTS if self.is_bent else ():
            for shift in self._shifts(sigmas):
                other = self._search(parameters, self.rows + shift)
                is_nearer = abs(other.distances) < abs(found.distances) - SAME_DISTANCE
                found = Projection._make(map(partial(np.where, is_nearer), other, found))
        if (total := dot(found.distances, found.distances)) < self.least:
            self.places, self.least = found.places, total
        self.last = parameters.tobytes(), found
        return found

    def _search(self, parameters: Array, start: Array) -> Projection:
        y, weights, x = self.y, self.weights, self.rows
        trial, nudged, least = start.copy(), start.copy(), np.full(len(y), np.inf)
        found = Projection(x.copy(), np.full(len(y), np.nan), np.zeros(len(y)))
        curve, sides = self.moved_to(nudged), np.empty((2, *x.shape))
        rows = tuple(zip(x, self.sigma_x, *self.units, trial, found.places, *sides, strict=True))
        for _ in range(MOST_STEPS):
            for k, step in enumerate(self.steps):
                for side, move in enumerate((np.add, np.subtract)):
                    move(trial[k], step, out=nudged[k])
                    sides[side, k] = curve(parameters)
                nudged[k] = trial[k]
            values = np.require(curve(parameters), requirements=("C", "W"))  # It may be x itself.
            if not _approach(rows, values, y, weights, least, *found[1:]):
                break
            nudged[:] = trial
        return found

    def known_projection(self, parameters: Array) -> Projection:
        """Like `projection`, but a Jacobian may reuse that of the residuals just before it."""
        last = self.last
        return last[1] if last and last[0] == parameters.tobytes() else self.projection(parameters)
