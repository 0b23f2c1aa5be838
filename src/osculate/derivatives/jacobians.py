"""The Jacobian of a black box, by the cheapest differences that are accurate enough."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from osculate.arrays.space import EPSILON, NUMPY, Array
from osculate.compiled.kernels import kernel
from osculate.derivatives.differences import BEST_RATIO, Differences, GivenSteps, row_norms
from osculate.derivatives.noise import OFFSETS, ROUGHNESS, deviation_of, noise_around

# A change of so many times a row's own noise is real, though few samples measured that noise.
CLEAR_OF_NOISE = 1e4
NOISE_COLUMN = 2.5  # In deviations. Noise alone changes the residuals by √2 of them.
# A guessed forward step suits if it changes the residuals by more than this many roundings, and by
# less than this share of their size. Either error in the slope is then below 10⁻⁴.
LEAST_CHANGE, MOST_CHANGE = 1e4, 1e-4
LEAST_STEP = 0.1  # Of the first one, for a variable that passes through zero.
# Fitted steps are stale once this share of the columns has changed in norm by this factor.
STALE_SHARE, STALE_FACTOR = 0.02, 100.0
MOST_CANCELLED = 1e3  # The most by which terms are taken to exceed the residuals that were seen.
FIT_ATTEMPTS = 5  # At each variable's step. One can change it a thousandfold.
# A second table of the noise reaches so many steps, but at most this share of x: a linear
# variable's step may be long, and would scale the noise. A third table is so many times wider.
TABLE_STEPS, LONGEST_TABLE, WIDER = 4.0, 1e-3, 16.0
MISSED_NOISE = 30.0  # Two measures of one noise differ by less than this factor.
MOST_MEASURES = 3  # Each lengthens the steps, which may then meet more stairs.
LEAST_NOISE = 1e-150  # A row with less has all but underflowed, and a ratio to it may overflow.


@kernel
def _follow(steps: Array, x: Array, least: Array) -> None:
    for j in range(x.size):
        steps[j] = max(abs(x[j]) / BEST_RATIO, least[j])


@kernel
def _suits(
    norms: Array, slopes: Array, x: Array, steps: Array, free: Array, size: float, precision: float
) -> bool:
    """Say whether every forward step changed the residuals well above noise, yet only slightly."""
    row_norms(norms, slopes)
    terms = size * size
    for j in range(x.size):
        terms += (norms[j] * x[j]) ** 2
    least, suits = LEAST_CHANGE * precision * math.sqrt(terms), True
    for j in range(x.size):
        change = norms[j] * steps[j] / math.sqrt(BEST_RATIO)
        suits &= not free[j] or least < change < MOST_CHANGE * size
    return suits


def _row_noises(changes: Array, residuals: Array) -> Array:
    """Return each residual's noise from its changes at `OFFSETS`; infinite if it never changed."""
    rounding = EPSILON * (abs(residuals) + abs(changes).max(axis=0))
    noises = abs(ROUGHNESS[:, 1:] @ changes).max(axis=0) + rounding
    return np.where(changes.any(axis=0) & (noises > LEAST_NOISE), noises, np.inf)


class DifferencedJacobian:
    """Forward differences while they serve; then central ones, with steps fitted to the noise."""

    def __init__(
        self,
        function: Callable[[Array], Array],
        mapper: Callable[..., Any],
        x: Array,
        bounds: Array,
        scheme: str,
        relative_step: Any,
    ) -> None:
        self.function, self.scheme = function, scheme
        self.free = bounds[0] < bounds[1]
        self.differences = self.new_differences(partial(mapper, function), x, bounds)
        if relative_step is not None:
            self.differences.fix_steps(GivenSteps(relative_step, True), x)
        self.least_steps = LEAST_STEP * self.differences.steps
        self.norms = np.empty(len(x))  # Room for those of the columns.
        self.data_size = 0.0  # The norm of the data, if the residuals are differences from data.
        self.size = 0.0  # That of the terms which make up the residuals, as far as it is known.
        self.largest = 0.0  # The largest norm of the data or the residuals so far.
        self.noise = 0.0  # As measured, if it was.
        self.row_noises: Any = None  # That of each residual.
        self.precision = EPSILON  # The noise, relative to `size`.
        self.calibrated_for: Any = None  # The columns' norms when the steps were last fitted.

    def new_differences(self, *arguments: Any) -> Differences:
        return Differences(*arguments)

    def matrix(self, slopes: Array) -> Any:
        return slopes.T

    def __call__(self, x: Array, residuals: Array) -> Any:
        """Return the Jacobian: CSC, or else dense with its columns contiguous."""
        differences = self.differences
        norm = max(self.data_size, math.sqrt(NUMPY.dot(residuals, residuals)))
        self.size, self.largest = max(self.size, norm), max(self.largest, norm)
        if self.scheme == "cs":
            return self.matrix(differences.complex_step(x))
        if self.scheme == "2-point" and not differences.adaptive:
            return self.matrix(differences.forward(x, residuals))
        if self.is_calibrated:
            slopes = self._use_calibration(x, residuals)
        else:
            slopes = self.guess_steps(x, residuals) if self.scheme == "2-point" else None
        return self.matrix(self._calibrate(x, residuals) if slopes is None else slopes)

    def guess_steps(self, x: Array, residuals: Array) -> Any:
        """Difference with steps that suit rounding as the only noise; None if they did not do."""
        differences = self.differences
        _follow(steps := differences.steps, x, self.least_steps)
        slopes = differences.forward(x, residuals)
        suits = _suits(self.norms, slopes, x, steps, self.free, self.size, self.precision)
        return slopes if suits else None

    def _use_calibration(self, x: Array, residuals: Array) -> Any:
        """Difference with the fitted steps; None if the columns have changed too much for them."""
        differences = self.differences
        if self.scheme == "2-point":
            slopes = differences.forward(x, residuals)
            slopes = self._without_noise(slopes, differences.steps / math.sqrt(differences.ratio))
        else:
            slopes = differences.central(x, residuals, self.precision * self.size, self.size)
            slopes = self._without_noise(slopes, 2 * differences.steps)
        norms, before = differences.norms(slopes), self.calibrated_for
        stale = (norms > STALE_FACTOR * before) | (STALE_FACTOR * norms < before)
        return None if differences.adaptive and stale.mean() > STALE_SHARE else slopes

    def _calibrate(self, x: Array, residuals: Array) -> Array:
        """Measure the noise, and fit the steps to it."""
        differences = self.differences
        sizes = np.where(x == 0, differences.steps * differences.ratio, abs(x))
        samples: deque[Array] = deque(maxlen=len(OFFSETS) - 1)  # The last table of differences.

        def sample(point: Array) -> Array:
            values = self.function(point)
            samples.append(values - residuals)
            return values

        known = self.noise
        self.noise = noise_around(sample, x, sizes, differences.clip, residuals, thorough=True)
        self.row_noises = _row_noises(np.array(samples), residuals) if self.noise else None
        if known > MISSED_NOISE * self.noise:  # Its stairs may only have widened.
            self._finds_stairs(x, residuals)
        slopes = self._fit_steps(x, residuals)
        for _ in range(MOST_MEASURES):
            if not self._finds_stairs(x, residuals):
                break
            slopes = self._fit_steps(x, residuals)
        self.calibrated_for = differences.norms(slopes)
        return slopes

    def _fit_steps(self, x: Array, residuals: Array) -> Array:
        # Residuals that were large far from here say nothing of the rounding now.
        norm = max(math.sqrt(NUMPY.dot(residuals, residuals)), self.data_size)
        self.size = max(norm, min(self.noise / EPSILON, MOST_CANCELLED * self.largest)) or self.size
        self.precision = max(EPSILON, self.noise / self.size) if self.size else EPSILON
        noise = self.precision * self.size
        slopes = self.differences.central(x, residuals, noise, self.size, FIT_ATTEMPTS)
        return self._without_noise(slopes, 2 * self.differences.steps)

    def _finds_stairs(self, x: Array, residuals: Array) -> bool:
        """Measure the noise again over the steps' own reach, and take that if it is far greater.

        Beside a smooth term, another may move in stairs that are wider than the first table.
        """
        differences = self.differences
        longest = LONGEST_TABLE * np.where(x == 0, np.inf, abs(x))
        reach = np.minimum(TABLE_STEPS * differences.steps, longest) * NUMPY.random(len(x), 3)

        def table(reach: Array) -> Array:
            first, last = differences.clip(x - reach), differences.clip(x + reach)
            places = (first + share * (last - first) for share in OFFSETS / OFFSETS[-1])
            values = np.array(list(differences.call_each(places)))
            return values[1:] - values[0]

        narrow = deviation_of(table(reach))
        if not narrow > MISSED_NOISE * max(self.noise, EPSILON * self.size):
            return False
        # Over a wider table, the misfit of a kink or a bend grows in proportion or faster.
        if not 0 < (wide := deviation_of(changes := table(WIDER * reach))) < WIDER / 2 * narrow:
            return False
        self.noise, self.row_noises = max(wide, narrow), _row_noises(changes, residuals)
        return True

    def _without_noise(self, slopes: Array, widths: Array) -> Array:
        """Clear the columns that are nothing but noise: a step would follow them anywhere."""
        differences = self.differences
        is_noise = differences.signals(slopes) * widths < NOISE_COLUMN * self.noise
        if not is_noise.any():
            return slopes
        # The noise of a row in large units says nothing of a column that acts on other rows.
        ratios = widths * (abs(self.matrix(slopes)).T @ (1 / self.row_noises))
        is_noise &= ratios < CLEAR_OF_NOISE * len(self.row_noises)
        return np.where(differences.spread(is_noise, slopes), 0.0, slopes)

    @property
    def is_calibrated(self) -> bool:
        """Whether the steps were fitted to a measure of the noise."""
        return self.calibrated_for is not None

    def sharpen(self) -> None:
        """Use central differences from now on, with steps fitted afresh."""
        self.scheme, self.calibrated_for = "3-point", None

    @property
    def error(self) -> float:
        """The relative error to expect in a column."""
        if self.scheme == "cs":
            return EPSILON
        return float(self.precision ** (1 / 2 if self.scheme == "2-point" else 2 / 3))
