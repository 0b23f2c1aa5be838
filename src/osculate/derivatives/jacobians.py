"""The Jacobian of a black box, by the cheapest differences that are accurate enough."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from osculate.derivatives.differences import BEST_RATIO, Differences
from osculate.derivatives.noise import measure_noise
from osculate.linalg.compilation import kernel
from osculate.linalg.space import EPSILON, NUMPY, Array


@kernel
def _suits(
    norms: Array, x: Array, steps: Array, free: Array, size: float, precision: float
) -> bool:
    """Say whether every forward step changed the residuals well above noise, yet only slightly."""
    terms = size * size
    for j in range(x.size):
        terms += (norms[j] * x[j]) ** 2
    least, suits = 1e4 * precision * math.sqrt(terms), True
    for j in range(x.size):
        suits &= not free[j] or least < norms[j] * steps[j] / math.sqrt(BEST_RATIO) < 1e-4 * size
    return suits


class DifferencedJacobian:
    """Forward differences while they serve; then central ones, with steps fitted to the noise."""

    def __init__(
        self,
        function: Callable[[Array], Array],
        mapper: Callable[..., Any],
        setup: Array,
        scheme: str,
        relative_step: Any,
    ) -> None:
        self.function, self.scheme = function, scheme
        x, self.lower, self.upper = setup[:3]
        self.free = self.lower < self.upper
        self.differences = self.new_differences(
            lambda points: mapper(function, points), x, setup[1:3]
        )
        if relative_step is not None:
            steps = abs(relative_step) * BEST_RATIO * self.differences.steps
            self.differences.fix_steps(steps, scheme == "3-point")
        self.least_steps = 0.1 * self.differences.steps
        self.size = 0.0  # The largest norm of the residuals, or of the data, so far.
        self.noise = 0.0  # As measured, if it was.
        self.precision = EPSILON  # The noise, relative to `size`.
        self.calibrated = False

    def new_differences(self, *arguments: Any) -> Differences:
        return Differences(*arguments)

    def matrix(self, slopes: Array) -> Any:
        return slopes.T

    def __call__(self, x: Array, residuals: Array) -> Any:
        """Return the Jacobian: CSC, or else dense with its columns contiguous."""
        differences = self.differences
        self.size = max(self.size, math.sqrt(NUMPY.dot(residuals, residuals)))
        if self.scheme == "cs":
            slopes = differences.complex_step(x)
        elif self.scheme == "2-point" and (self.calibrated or not differences.adaptive):
            slopes = differences.forward(x, residuals)
        elif self.calibrated:
            slopes = differences.central(x, residuals, self.precision * self.size, self.size)
        elif self.scheme != "2-point" or (slopes := self.guess_steps(x, residuals)) is None:
            slopes = self._calibrate(x, residuals)
        return self.matrix(slopes)

    def guess_steps(self, x: Array, residuals: Array) -> Any:
        """Difference with steps that suit rounding as the only noise; None if they did not do."""
        differences = self.differences
        differences.steps = steps = np.maximum(abs(x) / BEST_RATIO, self.least_steps)
        slopes = differences.forward(x, residuals)
        suits = _suits(differences.norms(slopes), x, steps, self.free, self.size, self.precision)
        return slopes if suits else None

    def _calibrate(self, x: Array, residuals: Array) -> Array:
        """Measure the noise, and fit the steps to it."""
        reach = np.where(x == 0, self.differences.steps * BEST_RATIO, abs(x))
        direction = NUMPY.random(len(x), 2) * reach
        ahead = np.clip(x + 0.1 * direction, self.lower, self.upper) - x
        direction = 10 * ahead
        self.noise = measure_noise(lambda t: self.function(x + t * direction), residuals)
        self.size = max(self.size, min(self.noise / EPSILON, 1e3 * self.size))
        self.precision = max(EPSILON, self.noise / self.size) if self.size else EPSILON
        self.calibrated = True
        return self.differences.central(x, residuals, self.precision * self.size, self.size, 5)

    def sharpen(self, recalibrate: bool) -> None:
        """Use central differences from now on."""
        self.scheme, self.calibrated = "3-point", not recalibrate

    @property
    def error(self) -> float:
        """The relative error to expect in a column."""
        if self.scheme == "cs":
            return EPSILON
        return float(self.precision ** (1 / 2 if self.scheme == "2-point" else 2 / 3))
