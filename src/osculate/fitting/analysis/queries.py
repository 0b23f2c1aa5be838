"""`derive`, `interval`, `profile` and `contour`, which are methods of a `Fit`."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.fitting.analysis.answers import Contour, Derived, ProfileCurve
from osculate.fitting.analysis.likelihood_surface import LikelihoodSurface
from osculate.fitting.analysis.squares_surface import SquaresSurface
from osculate.fitting.constrained import Constraints
from osculate.formula.quantities import Quantity
from osculate.problems.inputs import real_array, require_finite
from osculate.problems.reasons import Reason
from osculate.sensitivity import contours, intervals, quality
from osculate.sensitivity.propagation import Propagated, propagate, slopes_of
from osculate.sensitivity.surfaces import Coordinate, Region

PROFILE_POINTS = 41
# From one standard error to two, an interval doubles if the data set it, and stays if bounds do.
LEAST_GROWTH = 1.5
OPEN_SIDE = 4.0  # A profile with no end is shown this many first strides out.


def _propagated(fit: Any, quantity: Quantity) -> Propagated:
    positions = [fit.layout.positions[name] for name in quantity.names]
    errors = np.sqrt(fit.covariance.diagonal())
    return propagate(quantity.function, positions, fit.x, errors, fit.uncertainty, fit.factors)


def derive(fit: Any, given: Any) -> Derived:
    quantity = fit.layout.quantity(given)
    value, error, _ = _propagated(fit, quantity)
    if fit.is_likelihood and fit.success and error == math.inf:
        error = _error_by_profile(fit, quantity)
    error = error if fit.success else error * np.nan  # Away from a minimum, errors mean nothing.
    return Derived(
        quantity.text, *((value, error) if np.ndim(value) else map(float, (value, error)))
    )


def _error_by_profile(fit: Any, quantity: Quantity) -> float:
    """The data may fix a + b, and neither a nor b. Then the profile of the sum is a parabola."""
    if len(set(quantity.names) & set(fit.undetermined)) < 2 or fit.json:
        return math.inf
    with np.errstate(all="ignore"), suppress(RuntimeError):
        one = _coordinate(fit, quantity)
        narrow, wide = (np.ptp(intervals.ends_of(_region(fit, reach), one)) for reach in (1, 2))
        if LEAST_GROWTH * narrow < wide < math.inf:
            return float(0.5 * narrow)
    return math.inf


def _coordinate(fit: Any, given: Any) -> Coordinate:
    layout, errors = fit.layout, np.sqrt(fit.covariance.diagonal())
    quantity = layout.quantity(given)
    for name in layout.local.intersection(quantity.names):
        example = layout.name_in(name, layout.groups[0])
        raise ValueError(f"{name} has a value in each group. Name one, as in {example}.")
    support = np.array([layout.positions[name] for name in quantity.names], int)
    position = int(support[0]) if quantity.is_parameter else None

    def value(x: Array) -> float:
        if position is not None:
            return x.item(position)
        try:
            return float(quantity.function(*x[support]))
        except (ValueError, ArithmeticError):  # Beyond the edge of its domain.
            return np.nan

    def gradient(x: Array) -> Array:
        found = np.zeros(len(x))
        found[support] = (
            quantity.is_parameter or slopes_of(quantity.function, x[support], errors[support])[1]
        )
        return found

    best, error = (
        _propagated(fit, quantity)[:2] if position is None else (fit.x[position], errors[position])
    )
    if not math.isfinite(best):
        raise ValueError(f"{quantity.text} is {best} at the fit, so it has no profile.")
    return Coordinate(quantity.text, value, gradient, position, support, float(best), float(error))


def _region(fit: Any, reach: float) -> Region:
    """Return where the cost rises less than it would, if linear, over `reach` standard errors."""
    problem, variance = fit._checked_problem(with_data=True), fit.uncertainty.cost_variance
    if fit.reason not in (Reason.CONVERGED, Reason.PLATEAU):
        raise ValueError("The fit did not reach a minimum, so it has no intervals.")
    kind = LikelihoodSurface if fit.is_likelihood else SquaresSurface
    surface = kind(fit, problem, Constraints(fit.layout, fit.constraints))
    movable, factors = surface.parameters.movable, fit.factors
    determined = movable & ~factors.lost

    def by_factors(vector: Array) -> Array:
        return (factors @ (vector * movable)) * determined / variance

    root = factors.shared * determined[:, None]
    spread = by_factors if fit.groups else (root @ (root.T / variance)).dot
    return Region(
        surface, fit.x, fit.cost, 0.5 * reach**2 * variance, reach, spread, not fit.success
    )


def interval(fit: Any, given: Any, level: float) -> tuple[float, float]:
    with np.errstate(all="ignore"):
        one, region = _coordinate(fit, given), _region(fit, quality.quantile(fit, level))
        linked = region.surface.constraints.linked_to(one.support) if fit.active else one.support
        return intervals.whole_interval(region, one, linked)


def profile(fit: Any, given: Any, values: Any, level: float) -> ProfileCurve:
    with np.errstate(all="ignore"):
        one, region = _coordinate(fit, given), _region(fit, quality.quantile(fit, level))
        _require_variation(region, one)
        values = _grid(region, one) if values is None else real_array(values, "values").ravel()
        require_finite(values, "values")
        lower, upper = intervals.limits_of(region, one)
        for value in values[(values < lower) | (values > upper)]:
            raise ValueError(
                f"{one.name} = {value:g} is outside its bounds, [{lower:g}, {upper:g}]."
            )
        refits = intervals.along(region, one, values)
        rise = np.array([refit.share if refit.is_reached else np.inf for refit in refits])
        x = np.array([fit.layout.completed(refit.x) for refit in refits])
    thresholds = {usual: quality.quantile(fit, usual) ** 2 for usual in (quality.ONE_SIGMA, 0.95)}
    return ProfileCurve(one.name, values, rise * region.reach**2, x, thresholds)


def _require_variation(region: Region, one: Coordinate) -> None:
    if intervals.is_constant(region, one):
        raise ValueError(f"{one.name} is fixed, so it has no profile.")
    if not 0 < region.rise < np.inf:
        raise ValueError("The fit leaves no scatter from which to estimate errors: give `sigma`.")


def _grid(region: Region, one: Coordinate) -> Array:
    """Return values that span the interval, half of them on each side of the fit."""
    low, high = intervals.ends_of(region, one)
    spans = [abs(end - one.best) for end in (low, high) if np.isfinite(end)]
    far = OPEN_SIDE * max([intervals.first_step(region, one), *spans])
    low, high = np.nan_to_num([low, high], neginf=one.best - far, posinf=one.best + far)
    return np.unique([np.linspace(one.best, end, PROFILE_POINTS // 2 + 1) for end in (low, high)])


def contour(fit: Any, first: Any, second: Any, level: float, points: int) -> Contour:
    if not points >= 4:
        raise ValueError(f"A contour needs at least 4 `points`, not {points!r}.")
    with np.errstate(all="ignore"):
        pair = _coordinate(fit, first), _coordinate(fit, second)
        region = _region(fit, quality.joint_quantile(fit, level))
        for one in pair:
            _require_variation(region, one)
        if len({*pair[0].support, *pair[1].support}) == 1:
            raise ValueError(
                f"{pair[0].name} and {pair[1].name} follow from one parameter, so they "
                "enclose no region."
            )
        found = contours.contour(region, pair, points).view(Contour)
    found.names, found.best = (pair[0].name, pair[1].name), (pair[0].best, pair[1].best)
    found.level = level
    return found
