"""Profile-likelihood intervals: move one coordinate, refit the rest, and watch the cost rise."""

import math
from collections.abc import Iterator

import numpy as np
import scipy

from osculate.arrays.space import Array
from osculate.sensitivity.direct import direct_end
from osculate.sensitivity.surfaces import MOST_NOISE, Coordinate, Refit, Region

FIRST_STRIDE = 0.3  # Of the linear interval. Short strides keep a refit in the valley of the last.
LEAST_STRIDE = 100  # In units of the value's last place, so that a stride has some digits.
OFF_CONSTRAINT = 1e-2  # Of the value: the least first stride where a constraint is active.
TOWARD_ZERO = 4.0  # A stride toward zero divides the value by this: about two to a decade.
NOISE_GROWTH = 3  # Two measurements of the same noise may differ by up to this factor.
LARGEST, SMALLEST = 1e300, 1e-300  # The magnitudes between which a profile is followed.
OVERFLOWING = 1e140  # From about here on, the squares in a refit overflow.
# These are shares of the rise in cost that marks an end.
LEVEL = 1e-3  # A stride that changes the cost by less is level.
JUMP = 1e-2  # A bracket that closes on a larger excess holds a jump, not a root.
WIDEST_RATIO = 16.0  # A bracket with ends further apart is halved on a logarithmic scale.
COLLAPSED = 1e-4  # Of the first step. So narrow an interval may only show that a slope is zero.
VAST = 1e3  # An end that is so many times the value and the first step may be a pole.
ACCURACY = 1e-8  # Of an end, relative to its bracket.


def ends_of(region: Region, one: Coordinate) -> tuple[float, float]:
    if region.rise == 0 or is_constant(region, one):
        return one.best, one.best
    if region.rise == math.inf:
        return limits_of(region, one)
    low = direct_end(region, one, -1, None)
    high = direct_end(region, one, 1, low[1] if low else None)
    first, second = (
        found[0] if found else Profile(region, one).end(side * first_step(region, one))
        for side, found in ((-1, low), (1, high))
    )
    return float(first), float(second)


def whole_interval(region: Region, one: Coordinate, linked: Array) -> tuple[float, float]:
    """Like `ends_of`, with the values that a profile cannot reach by small steps from the fit.

    `linked` are the positions of the parameters that can move the coordinate.
    """
    ends, step = ends_of(region, one), first_step(region, one)
    if is_constant(region, one) or not 0 < region.rise < math.inf:
        return ends
    if ends[1] - ends[0] < COLLAPSED * step:
        ends = _ends_without_slope(region, one, linked, ends if one.error else (one.best, one.best))
    for side, end in zip((-1, 1), ends, strict=True):
        is_vast = abs(end) > VAST * max(abs(one.best), step)
        if one.position is None and is_vast and _has_other_branch(region, one, side, ends):
            return -math.inf, math.inf
    return ends


def _ends_without_slope(
    region: Region, one: Coordinate, linked: Array, ends: tuple[float, float]
) -> tuple[float, float]:
    """With no slope, as max(b, 0) has none at b < 0, go on from the parameters' own ends."""
    low, high = ends
    for j in linked[region.surface.parameters.movable[linked]].tolist():
        other = _parameter(region, j)
        for side in (-1, 1):
            (profile := Profile(region, other)).end(side * first_step(region, other))
            value = one.value(profile.inside.x)
            if math.isfinite(value) and not low <= value <= high:
                onward = Profile(region, one)
                onward.inside = profile.inside._replace(value=value)
                end = onward.end(value - one.best)
                low, high = min(low, end, value), max(high, end, value)
    return low, high


def _parameter(region: Region, j: int) -> Coordinate:
    unit = 1.0 * (np.arange(len(region.best)) == j)
    error = math.sqrt(2 * region.rise * max(region.spread(unit)[j], 0.0)) / region.reach
    best = float(region.best[j])
    return Coordinate(
        "a parameter", lambda x: x.item(j), lambda x: unit, j, np.array([j]), best, error
    )


def _has_other_branch(
    region: Region, one: Coordinate, side: int, ends: tuple[float, float]
) -> bool:
    """Say whether the region goes on through a pole, as that of a ratio may (Fieller 1954)."""
    if not math.isfinite(near := ends[side < 0]):
        return False
    size = max(abs(near), abs(one.best)) or 1.0
    inverse = one._replace(
        value=lambda x: float(np.reciprocal(np.float64(one.value(x)))), best=side / size, error=0.0
    )
    # Start where the quantity has the sign that it has on the way to the pole.
    start = along(region, one, side * size * np.array([1.0, TOWARD_ZERO]))[-1].x
    found = region.refit([inverse], [-side / (VAST * size)], start)
    return found.excess < 0 and side * one.value(found.x) < -size


def is_constant(region: Region, one: Coordinate) -> bool:
    return not np.count_nonzero(region.surface.parameters.movable[one.support])


def limits_of(region: Region, one: Coordinate) -> tuple[float, float]:
    if one.position is None:
        return -math.inf, math.inf
    lower, upper = region.surface.parameters.bounds[:, one.position].tolist()
    return lower, upper


def first_step(region: Region, one: Coordinate) -> float:
    """Return the half-width of the linear interval, if that says anything of the profile."""
    start = one.value(region.surface.parameters.start)
    size = max(abs(one.best), abs(start) if math.isfinite(start) else 0.0) or 1.0
    # A vast error says that the cost is flat here, and nothing of where that ends.
    step = min(region.reach * one.error, size) if one.error > 0 else size
    # The error is along the constraint; the profile may leave it.
    if region.surface.is_constrained:
        step = max(step, OFF_CONSTRAINT * size)
    return max(step, LEAST_STRIDE * math.ulp(one.best))


def along(region: Region, one: Coordinate, values: Array) -> list[Refit]:
    """Return the profile at these values. Each side is followed outward from the fit."""
    found: dict[float, Refit] = {}
    for side in (np.sort(values[values >= one.best]), np.sort(values[values < one.best])[::-1]):
        profile = Profile(region, one)
        for value in side.tolist():
            found[value] = profile.follow(value)
    return [found[value] for value in values.tolist()]


class Profile:
    """The least cost as a function of one coordinate, followed outward on one side of the fit."""

    def __init__(self, region: Region, one: Coordinate) -> None:
        self.region, self.coordinate = region, one
        # The farthest point known to be in the interval. Refits start here.
        self.inside = Refit(one.best, 0.0, region.best, True)
        self.is_level = region.on_plateau  # Whether the last stride changed nothing.
        self.trend = region.trend(one)

    def follow(self, value: float) -> Refit:
        """Go on to a value, even outside the interval."""
        found = self._visit(value)
        if found.share < math.inf and found is not self.inside:
            self._go_on_from(found)
        return found

    def end(self, step: float) -> float:
        bound = limits_of(self.region, self.coordinate)[step > 0]
        for value in self._strides(step, bound):
            before = self.inside
            if (end := self._advance(value, bound)) is not None:
                return end
            was_level, self.is_level = self.is_level, abs(self.inside.share - before.share) < LEVEL
            if was_level and not self.is_level and self._is_lost_in_noise(self.inside):
                break
            self.is_level |= was_level and not self.inside.is_sound  # Such a change proves nothing.
        return bound

    def _strides(self, step: float, bound: float) -> Iterator[float]:
        """Yield values ever further out, and the sooner where the profile is level."""
        centre, distance, growth = self.inside.value, FIRST_STRIDE, 2.0
        while self.inside.value != bound and abs(distance * step) < LARGEST:
            value = bound if distance >= (bound - centre) / step else centre + distance * step
            if np.sign(value) != np.sign(self.inside.value) != 0:
                yield from self._strides_to_zero()
                if bound == 0:
                    return
                yield math.copysign(SMALLEST, step)
            if value != 0:
                yield value
            growth = min(growth * 2, LARGEST) if self.is_level else 2.0
            distance *= growth

    def _strides_to_zero(self) -> Iterator[float]:
        """Many models have a pole at zero, and change in every decade on the way there."""
        factor = TOWARD_ZERO
        while abs(self.inside.value) > SMALLEST:
            yield math.copysign(max(abs(self.inside.value) / factor, SMALLEST), self.inside.value)
            factor = factor * factor if self.is_level else TOWARD_ZERO

    def _advance(self, value: float, bound: float) -> float | None:
        """Move `inside` to `value`, or else return the end of the interval."""
        while (outside := self._visit(value)).excess >= 0:
            outside = self._narrow(outside)
            if outside.excess > JUMP:  # The refit may have failed only for its distant start.
                outside = self._visit(outside.value)
                if outside.excess < 0:
                    continue
            return self._end_at(outside, bound)
        return None

    def _end_at(self, outside: Refit, bound: float) -> float:
        if abs(outside.value) > OVERFLOWING > np.square(self.coordinate.best):
            return bound
        if not self.inside.is_reached:
            return self.coordinate.value(self.inside.x)
        if abs(outside.value) <= SMALLEST:
            return 0.0
        if self.is_level and self._is_lost_in_noise(outside):
            return bound
        if outside.is_sound or (self.inside.is_sound and outside.excess <= JUMP):
            return outside.value
        if self.is_level:  # The profile has reached its limit, and only the arithmetic gave out.
            return bound
        if outside.is_spent:
            raise RuntimeError(
                f"The profile of {self.coordinate.name} cannot be followed past {outside.value:g}, "
                "where the other parameters find no minimum. Bound them, or fix one."
            )
        return outside.value

    def _is_lost_in_noise(self, refit: Refit) -> bool:
        """Say whether rounding has outgrown the profile, as where huge terms cancel."""
        region, noise = self.region, self.region.surface.noise(refit.x)
        if not noise > MOST_NOISE * region.rise:
            return False
        return noise > NOISE_GROWTH * region.surface.noise(region.best)

    def _narrow(self, outside: Refit) -> Refit:
        """Close in on where the profile leaves the interval, and return the point just outside."""

        def excess(value: float) -> float:
            nonlocal outside
            for known in (self.inside, outside):
                if value == known.value:
                    return known.excess
            found = self._visit(value)
            outside = found if found.excess >= 0 else outside
            return found.excess

        while min(sizes := (abs(self.inside.value), abs(outside.value))) > SMALLEST:
            if max(sizes) < WIDEST_RATIO * min(sizes):
                break
            excess(math.copysign(math.sqrt(sizes[0]) * math.sqrt(sizes[1]), outside.value))
        width = abs(outside.value - self.inside.value)
        accuracy = max(ACCURACY * width, SMALLEST)
        scipy.optimize.brentq(excess, self.inside.value, outside.value, xtol=accuracy)
        return outside

    def _visit(self, value: float) -> Refit:
        """Refit from several starts until one lands inside, and then go on from there."""
        region, last, best = self.region, self.inside, None
        starts = [last.x + self.trend * (value - last.value), last.x]
        if (starts[0] * last.x < 0).any():  # It may have crossed a pole.
            starts.reverse()
        for start in starts + [region.surface.parameters.start] * region.on_plateau:
            found = region.refit([self.coordinate], [value], start)
            best = found if best is None or found.share < best.share else best
            if best.excess < 0:
                self._go_on_from(best)
                break
        assert best is not None
        return best

    def _go_on_from(self, refit: Refit) -> None:
        if refit.value != self.inside.value:
            trend = (refit.x - self.inside.x) / (refit.value - self.inside.value)
            self.trend = np.where(np.isfinite(trend), trend, 0.0)
        self.inside = refit
