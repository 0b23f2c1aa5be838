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
from osculate.problems.curve import Curve

# The step of the differences in x, in units of sigma_x, and at least in units of x's last place.
STEP, LEAST_STEP = 1e-3, 1e3
# The last step toward the curve, in sigmas. The squared distance is then off by the curvature times
# that step's cube, or with several predictors its square. As a fit converges the steps vanish.
SETTLED, SETTLED_AMONG_SEVERAL = 2e-3, 1e-6
LEAST_MOVE, MOST_STEPS = 1e-5, 40  # A failing step is halved down to so many sigmas.
LEAST_CURVATURE = 0.1  # The share of Gauss-Newton's curvature that a step assumes at least.
ROUNDING = 1e-9  # A squared distance may rise by this share, and still count as no worse.
# A turn's sharpness is the curve's second difference, so many sigmas to both sides of a point, over
# its chord. A point may be near two parts of the curve if it lies 1/sharpness sigmas inside the
# turn: that is rare in a sharp one, and common in a very sharp one.
BEND_SPAN, SHARP, VERY_SHARP = 2.0, 0.25, 1.0
# Searches on a curve that `is_bent` also start at these shifts, in sigmas.
OTHER_STARTS = (-3.0, -1.5, 0.0, 1.5, 3.0)
SAME_DISTANCE = 1e-6  # In sigmas. A search is no more exact.
# The distances follow the model's values to first order if no parameter has moved by more than a
# forward difference does, and they change by less than this share of their norm.
DIFFERENCE_STEP, LINEAR_CHANGE = 1e-7, 1e-3


class Projection(NamedTuple):
    """The nearest point of the curve, for each datum."""

    places: Array  # A row for each predictor.
    distances: Array  # Positive where the curve lies above.
    cosines: Array  # A distance's derivative by the model's value, in units of sigma.


class Anchor(NamedTuple):
    """The last projection."""

    parameters: Array
    projection: Projection
    curve: Curve | None = None  # At its places, once a difference has needed it.
    values: Any = None  # That curve's.


@jitable
def _sharpness(behind: Any, centre: Any, ahead: Any, weight: Any) -> Any:
    """Return its square, from the values at x and at `BEND_SPAN` sigmas to each side."""
    bend, rise = (ahead + behind - 2 * centre) * weight, (ahead - behind) * weight
    return bend * bend / (4 * BEND_SPAN**2 + rise * rise)


@jitable
def is_sharp(behind: Any, centre: Any, ahead: Any, weight: Any) -> Any:
    return _sharpness(behind, centre, ahead, weight) > SHARP**2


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

    is_bent = False  # Whether a point may be near two parts of it, and so needs several searches.

    def __init__(self, curve: Curve, y: Array, weight: Array, sigma_x: Array) -> None:
        """`sigma_x` has a row for each predictor. `y` and `weight` are those of `Residuals`."""
        super().__init__(curve.model, curve.x, y.reshape(curve.shape))
        self.curve, self.sigma_x, self.axes = curve, sigma_x, curve.axes
        self.rows = x = np.array(curve.x, float, order="C").reshape(sigma_x.shape)
        self.y, self.weights = y, weight if weight.size else np.ones(len(y))
        # Each search starts from the places that suited the best parameters so far.
        self.places, self.least = x, math.inf
        self.anchor: Anchor | None = None

    @property
    def plain(self) -> Curve:
        return self.curve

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
        distances = self._to_first_order(parameters)
        distances = self.projection(parameters).distances if distances is None else distances
        return self.y + distances / self.weights

    def _to_first_order(self, parameters: Array) -> Array | None:
        """The nearest places stay put to first order, so a difference takes one call, no search."""
        if (anchor := self.anchor) is None:
            return None
        moves = abs(parameters - anchor.parameters)
        if not np.count_nonzero(moves) or np.count_nonzero(
            moves > DIFFERENCE_STEP * abs(parameters)
        ):
            return None
        (places, distances, cosines), curve, values = anchor[1:]
        if curve is None:
            curve = self.curve.moved_to(places)
            values = curve(anchor.parameters).copy()
            self.anchor = anchor._replace(curve=curve, values=values)
        change = (curve(parameters) - values) * self.weights * cosines
        is_small = dot(change, change) <= LINEAR_CHANGE**2 * dot(distances, distances)
        return distances + change if is_small else None

    def sharpness(self, parameters: Array) -> float:
        """Return that of the sharpest turn near the data."""
        centre, moved_to, most = self.curve(parameters).copy(), self.curve.moved_to, 0.0
        for shift in BEND_SPAN * self._shifts():
            ahead, behind = (moved_to(self.rows + way)(parameters) for way in (shift, -shift))
            most = np.fmax.reduce(_sharpness(behind, centre, ahead, self.weights), initial=most)
        return math.sqrt(most)

    def finds_nearer(self, parameters: Array) -> bool:
        """Look for nearer places. They lie within a point's distance, so start from its ends."""
        before = self.known_projection(parameters)
        reach = np.fmin(abs(before.distances), max(OTHER_STARTS))
        if (after := self._nearest(parameters, before, (-reach, reach))) is not before:
            self.adopt(parameters, after)
        return after is not before

    def _shifts(self) -> Array:
        """Return, for each predictor that has errors, a move of one sigma in it alone."""
        return np.eye(len(self.rows))[self.sigma_x.any(axis=1), :, None] * self.sigma_x

    def projection(self, parameters: Array) -> Projection:
        found = self._search(parameters, self.places)
        found = self._nearest(parameters, found, OTHER_STARTS) if self.is_bent else found
        self.adopt(parameters, found)
        return found

    def adopt(self, parameters: Array, found: Projection) -> None:
        if (total := dot(found.distances, found.distances)) < self.least:
            self.places, self.least = found.places, total
        self.anchor = Anchor(parameters.copy(), found)

    def known_projection(self, parameters: Array) -> Projection:
        """Like `projection`, but it reuses the last one if that is for the same parameters."""
        anchor = self.anchor
        is_known = anchor and anchor.parameters.tobytes() == parameters.tobytes()
        return anchor.projection if anchor and is_known else self.projection(parameters)

    def _nearest(self, parameters: Array, found: Projection, starts: Any) -> Projection:
        """Return `found` itself, unless searches from these shifts, in sigmas, end nearer."""
        for shift in self._shifts():
            for sigmas in starts:
                other = self._search(parameters, self.rows + sigmas * shift)
                is_nearer = abs(other.distances) < abs(found.distances) - SAME_DISTANCE
                if is_nearer.any():
                    found = Projection._make(map(partial(np.where, is_nearer), other, found))
        return found

    def _search(self, parameters: Array, start: Array) -> Projection:
        y, weights, x = self.y, self.weights, self.rows
        trial, nudged, least = start.copy(), start.copy(), np.full(len(y), np.inf)
        found = Projection(x.copy(), np.full(len(y), np.nan), np.zeros(len(y)))
        curve, sides = self.curve.moved_to(nudged), np.empty((2, *x.shape))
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
