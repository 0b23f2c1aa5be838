"""Profile-likelihood intervals: move one parameter, refit the rest, and watch the cost rise."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq

from osculate.arrays.space import NUMPY, Array
from osculate.derivatives.noise import measure_noise
from osculate.problems.inputs import suggestion
from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.sensitivity.quality import quantile
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.run import run

FIRST_STRIDE = 0.3  # Of the linear interval. Short strides keep a refit in the valley of the last.
LEAST_STRIDE = 100  # In units of the value's last place, so that a stride has some digits.
TOWARD_ZERO = 4.0  # A stride toward zero divides the value by this: about two to a decade.
NOISE_GROWTH = 3  # Two measurements of the same noise may differ by up to this factor.
LARGEST, SMALLEST = 1e300, 1e-300  # The magnitudes between which a profile is followed.
# These are shares of the rise in cost that marks an end.
LEVEL = 1e-3  # A stride that changes the cost by less is level.
BLURRED = 1e-2  # Rounding above this leaves a refit without meaning.
JUMP = 1e-2  # A bracket that closes on a larger excess holds a jump, not a root.
MOST_EXCESS = 100.0  # It stands for NaN too: where the model is undefined counts as outside.
WIDEST_RATIO = 16.0  # A bracket with ends further apart is halved on a logarithmic scale.
ACCURACY = 1e-8  # Of an end, relative to its bracket.


def interval(
    fit: Any, problem: SquaresProblem, options: Options, name: str, level: float
) -> tuple[float, float]:
    if name not in fit.names:
        raise ValueError(f"There is no parameter {name!r}.{suggestion(name, fit.names)}")
    if fit.reason not in (Reason.CONVERGED, Reason.PLATEAU):
        raise ValueError("The fit did not reach a minimum, so it has no intervals.")
    j, reach = fit.names.index(name), quantile(fit, level)
    value, error = fit.params[name], fit.stderr[name]
    rise = 0.5 * reach**2 * fit.uncertainty.cost_variance
    if error == 0 or rise == 0:
        return value, value
    if rise == math.inf:
        return float(problem.parameters.lower[j]), float(problem.parameters.upper[j])
    # A vast error says that the cost is flat here, and nothing of where that ends.
    size = max(abs(value), abs(problem.parameters.start[j])) or 1.0
    step = max(min(reach * error, size), LEAST_STRIDE * math.ulp(value))
    with np.errstate(all="ignore"):
        low, high = (Profile(problem, options, fit, j, rise).end(side * step) for side in (-1, 1))
    return low, high


class Refit(NamedTuple):
    """The best that the other parameters can do for one value."""

    value: float
    share: float  # The rise in cost, over that which marks an end.
    x: Array
    is_sound: bool  # Whether the cost is a minimum that neither rounding nor a budget has spoilt.
    is_spent: bool = False

    @property
    def excess(self) -> float:
        """Zero at the interval's end, and linear if the model is."""
        return min(math.sqrt(max(self.share, 0.0)) - 1, MOST_EXCESS)


class Profile:
    """The least cost as a function of parameter j, followed outward on one side of the fit."""

    def __init__(
        self, problem: SquaresProblem, options: Options, fit: Any, j: int, rise: float
    ) -> None:
        self.parameters, self.options = problem.parameters, options.auxiliary()
        self.problem, self.j, self.floor, self.rise = problem, j, fit.cost, rise
        self.name, self.best, self.on_plateau = fit.names[j], fit.x, not fit.success
        self.has_full_rank = fit.uncertainty.cutoff == 0
        # The farthest point known to be in the interval. Refits start here.
        self.inside = Refit(float(fit.x[j]), 0.0, fit.x, True)
        self.is_level = self.on_plateau  # Whether the last stride changed nothing.
        trend = fit.covariance[j] / fit.covariance[j, j]
        self.trend = np.where(np.isfinite(trend), trend, 0.0)

    def end(self, step: float) -> float:
        bound = float((self.parameters.lower if step < 0 else self.parameters.upper)[self.j])
        for value in self._strides(step, bound):
            before = self.inside
            if (end := self._advance(value, bound)) is not None:
                return end
            was_level, self.is_level = self.is_level, abs(self.inside.share - before.share) < LEVEL
            if was_level and not self.is_level and self._is_blurred(self.inside):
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
        if abs(outside.value) <= SMALLEST:
            return 0.0
        if self.is_level and self._is_blurred(outside):
            return bound
        if outside.is_sound or (self.inside.is_sound and outside.excess <= JUMP):
            return outside.value
        if self.is_level:  # The profile has reached its limit, and only the arithmetic gave out.
            return bound
        if outside.is_spent:
            raise RuntimeError(
                f"The profile of {self.name} cannot be followed past {outside.value:g}, where the "
                "other parameters find no minimum. Bound them, or fix one."
            )
        return outside.value

    def _is_blurred(self, refit: Refit) -> bool:
        """Say whether rounding has outgrown the profile, as where huge terms cancel."""
        noise = self._noise(refit.x)
        return noise > BLURRED * self.rise and noise > NOISE_GROWTH * self._noise(self.best)

    def _noise(self, x: Array) -> float:
        direction = x * NUMPY.random(len(x), 2)
        along = lambda t: self.problem.residuals(self.parameters.clip(x + t * direction))  # noqa: E731
        centre = along(0.0)
        return measure_noise(along, centre) * float(np.linalg.norm(centre))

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
        brentq(excess, self.inside.value, outside.value, xtol=max(ACCURACY * width, SMALLEST))
        return outside

    def _visit(self, value: float) -> Refit:
        """Refit from several starts until one lands inside, and then go on from there."""
        last, best = self.inside, None
        starts = [last.x + self.trend * (value - last.value), last.x]
        for start in starts + [self.parameters.start] * self.on_plateau:
            found = self._refit(value, start)
            best = found if best is None or found.share < best.share else best
            if best.excess < 0:
                trend = (best.x - last.x) / (value - last.value)
                self.inside, self.trend = best, np.where(np.isfinite(trend), trend, 0.0)
                break
        assert best is not None
        return best

    def _refit(self, value: float, start: Array) -> Refit:
        held = self.parameters.starting_at(self.parameters.clip(start)).holding(self.j, value)
        if held.movable.any():
            outcome = run(self.problem, held, self.options)
            if outcome.cost < math.inf:
                sound = outcome.full_rank or not self.has_full_rank
                sound &= outcome.reason != Reason.BUDGET and outcome.noise < BLURRED * self.rise
                share = (outcome.cost - self.floor) / self.rise
                return Refit(value, share, outcome.x, sound, outcome.reason == Reason.BUDGET)
        cost = self.problem.cost(held.start)
        share = (cost - self.floor) / self.rise if cost < math.inf else math.inf
        return Refit(value, share, held.start, share < math.inf)
