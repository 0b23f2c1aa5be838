"""A function that came with no gradient: differentiate it by differences."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from osculate.arrays.space import Array, Vector
from osculate.derivatives.differences import Differences, GivenSteps
from osculate.derivatives.noise import DEVIATIONS
from osculate.derivatives.rotated import LONGEST, RotatedDifferences
from osculate.derivatives.steps import steps_between
from osculate.problems.diagnosis import measured_at
from osculate.problems.objective import Objective
from osculate.problems.problem import Point, is_near_zero

MOST_ROTATED = 30  # Variables. Finding the axes takes 4n² calls.
# Attempts at a variable's step: from a guess, and from one that suited a nearby point.
FIRST_FIT, REFIT = 6, 4
SAME_NOISE = 4.0  # Steps that were fitted to one noise serve for this many times as much.
# Noise is taken to fall with the value, but in a sum of squares it falls only with its root. So it
# is measured again once the value is this share of what it was.
STALE_NOISE = 1e-10
# A fall of so many deviations shows the function's range, which is at most so many falls.
CLEAR_FALL, MOST_SIZE = 1e4, 1e2
BLURRED = 1e-6  # Of the value: an error in a slope, over the variable's size, that may matter.
OTHER_AXES = 0.1  # Once the value has changed by this share, so have the Hessian's axes.
FAINT_STEP = 0.02  # Of its size. A variable that needs a longer step has hardly any effect.
# Gradients can be compared over this many of their own steps, and this share of x.
RESOLVED_STEPS, LEAST_RESOLUTION = 10.0, 1e-11


class ValuesOnly(Objective):
    """Starts with the cheapest derivatives that work, and turns to central differences at need."""

    exact_gradient = False
    rotated: RotatedDifferences | None = None
    rotated_at = math.inf  # The value when the axes were last chosen.
    refined_at: Array | None = None

    def begin(
        self, x: Array, scheme: str, mapper: Callable[..., Any], steps: GivenSteps | None
    ) -> Point:
        """Choose the derivatives and return the start."""
        bounds = None if self.box is None else (self.box.lower, self.box.upper)
        self.mapper, self.differences = mapper, Differences(self._call_each, x, bounds)
        self.lengths, self.last_x = np.where(x == 0, 1.0, abs(x)), x
        self.derivatives = scheme
        self.first = self.value(x)
        self.best = start = Point(x, self.first, None)
        self.calibrated_for = -1.0
        if not math.isfinite(start.value):
            return start
        if scheme == "cs":
            start.gradient, self.exact_gradient = self.differences.complex_step(x), True
        else:
            if steps is not None:
                self.differences.fix_steps(steps, x)
            self.measured = measured_at(self, start, math.inf, thorough=False)
            start.gradient = self._central(x, start.value, FIRST_FIT)
        return start

    def _call_each(self, points: Iterable[Array]) -> Iterable[Any]:
        values = []
        for value in self.mapper(self.fun, self._counted(points)):
            plain = isinstance(value, float) or self.derivatives == "cs"
            values.append(value if plain else self.number(value))
        return values

    def _counted(self, points: Iterable[Array]) -> Iterator[Array]:
        for point in points:
            self.spend()
            yield point

    def _call(self, x: Array) -> float:
        self.spend()
        value = self.fun(x.copy())
        return float(value) if isinstance(value, float) else self.number(value)

    def compute(self, x: Vector, ceiling: float) -> Point:
        value = self._call(x)
        if not -math.inf < value <= ceiling or value == math.inf:
            return Point(x, value, None)
        if self.derivatives == "cs":
            return Point(x, value, self.differences.complex_step(x))
        if self.derivatives == "2-point" and self._forward_serves(x):
            gradient = self.differences.forward(x, value)
            if self.space.largest(gradient) < math.inf:
                self.gradient_evaluations += 1
                return Point(x, value, gradient)
        return Point(
            x, value, self._central(x, value, 1 if self.calibrated_for >= 0 else FIRST_FIT)
        )

    def _forward_serves(self, x: Array) -> bool:
        """Forward differences do until steps are so short that their error would show."""
        moved, self.last_x = steps_between(x, self.last_x, self.differences.steps), x
        if moved < 1:
            self.derivatives = "3-point"
        return moved >= 1

    def _central(self, x: Array, value: float, attempts: int) -> Array:
        self.gradient_evaluations += 1
        if attempts > 1:
            self.calibrated_for = self.noise(value)
        fall, deviation = self.first - value, self.noise(value) / DEVIATIONS
        size = max(abs(value), fall)
        if fall > CLEAR_FALL * deviation:  # Else the steps would grow with a mere offset.
            size = min(size, MOST_SIZE * fall)
        if self.rotated is not None and self._has_room(x):
            return self.rotated.gradient(x, value, deviation, size, attempts)
        return self.differences.central(x, value, deviation, size, attempts)

    def _has_room(self, x: Array) -> bool:
        if self.box is None:
            return True
        margin = LONGEST * (self.sizes(x) if self.rotated is None else self.rotated.sizes)
        return bool(((x - margin > self.box.lower) & (x + margin < self.box.upper)).all())

    def _is_blurred(self, point: Point) -> bool:
        """Say whether the gradient's error could hide a slope that matters."""
        x, size = point.x, abs(point.value)
        if not 1 < len(x) <= MOST_ROTATED or is_near_zero(point.value, self.first):
            return False
        shares = self.differences.steps / self.sizes(x)
        blurred = self.differences.adaptive and self.noise(size) > BLURRED * size * shares.min()
        return bool(blurred) and self._has_room(x)

    def _rotate(self, point: Point) -> Point:
        """Turn to the Hessian's axes. A second turn, measured along those, makes them exact."""
        x, value = point.x, point.value
        self.rotated_at = value
        self.measured = measured_at(self, point, self.first)
        # No axis may be held to shorter steps than the coordinates take.
        sizes = np.maximum(self.sizes(x), self.differences.steps / LONGEST)
        if self.rotated is not None and self.space.largest(np.log(sizes / self.rotated.sizes)) < 1:
            sizes = self.rotated.sizes
        else:
            self.rotated = None
        for _ in range(2):
            point = Point(x, value, self._central(x, value, REFIT))
            axes = np.eye(len(x)) if self.rotated is None else self.rotated.axes
            images = np.array([self.hessian_product(point, sizes * axis) for axis in axes.T])
            curvatures = np.nan_to_num((images * sizes) @ axes, posinf=0.0, neginf=0.0)
            # An entry is known best from the longer probe, which is that along the flatter axis.
            diagonal = abs(curvatures.diagonal())
            flatter = diagonal[:, None] < diagonal
            turn = np.linalg.eigh(np.where(flatter, curvatures, curvatures.T))[1]
            self.rotated = RotatedDifferences(self._call_each, axes @ turn, sizes)
        return Point(x, value, self._central(x, value, FIRST_FIT))

    def refine(self, point: Point) -> Point | None:
        if self.exact_gradient:
            return None
        if 0 < abs(point.value) < STALE_NOISE * self.measured.value:
            self.measured = measured_at(self, point, self.first, thorough=False)
        fresh = (
            point.x is self.refined_at
            and self.noise(point.value) <= SAME_NOISE * self.calibrated_for
        )
        if self.derivatives == "3-point" and fresh:
            moved_on = abs(point.value - self.rotated_at) > OTHER_AXES * abs(point.value)
            return self._rotate(point) if moved_on and self._is_blurred(point) else None
        self.derivatives, self.refined_at = "3-point", point.x
        return Point(point.x, point.value, self._central(point.x, point.value, REFIT))

    def faint_variables(self, x: Vector) -> Vector:
        return not self.exact_gradient and self.differences.steps > FAINT_STEP * self.sizes(x)

    def resolutions(self, x: Vector, direction: Vector) -> float:
        if self.exact_gradient:
            return super().resolutions(x, direction)
        if self.rotated is not None and self._has_room(x):
            return self.rotated.count_steps(direction) / RESOLVED_STEPS
        least = np.maximum(RESOLVED_STEPS * self.differences.steps, LEAST_RESOLUTION * abs(x))
        return self.space.largest(direction / least)
