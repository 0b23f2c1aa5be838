"""A function that came with no gradient: differentiate it with autograd or by differences."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from osculate.arrays.space import Array, Vector
from osculate.derivatives.differences import Differences, GivenSteps
from osculate.derivatives.rotated import LONGEST, RotatedDifferences
from osculate.derivatives.steps import steps_between
from osculate.problems.diagnosis import inward_direction, slope_conflict, update_noise
from osculate.problems.objective import Objective
from osculate.problems.problem import Point, is_near_zero

MOST_ROTATED = 30  # Variables. Finding the axes takes 4n² calls.
# autograd is checked at a point, and this far from it relative to the variables, to this accuracy.
NEARBY, SAME_VALUE = 1e-3, 1e-10
CHECK_CALLS = 3  # What that takes at the answer. They are kept back from the caller's budget.


class ValuesOnly(Objective):
    """Starts with the cheapest derivatives that work, and turns to central differences at need."""

    exact_gradient = False
    rotated: RotatedDifferences | None = None
    rotated_at = math.inf  # The value when the axes were last chosen.
    refined_at: Array | None = None

    def begin(
        self, x: Array, scheme: str, mapper: Callable[..., Any], steps: GivenSteps | None
    ) -> Point:
        """Choose the derivatives and return the start. `scheme` may also be "autograd"."""
        bounds = None if self.box is None else (self.box.lower, self.box.upper)
        self.mapper, self.differences = mapper, Differences(self._call_each, x, bounds)
        self.lengths, self.last_x = np.where(x == 0, 1.0, abs(x)), x
        self.derivatives = "2-point" if scheme == "autograd" else scheme
        self.first = self.value(x)
        self.best = start = Point(x, self.first, None)
        self.calibrated_for = -1.0
        if not math.isfinite(start.value):
            return start
        if scheme == "cs":
            start.gradient, self.exact_gradient = self.differences.complex_step(x), True
        elif scheme != "autograd" or not self._adopt_autograd(start):
            if steps is not None:
                self.differences.fix_steps(steps, x)
            update_noise(self, start, math.inf, thorough=False)
            start.gradient = self._central(x, start.value, 6)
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

    def _adopt_autograd(self, start: Point) -> bool:
        self.reserve(CHECK_CALLS)
        traced = self._autograd(start.x)
        if traced is None or not self._is_faithful(traced):
            self.reserve(0)
            return False
        start.gradient, self.derivatives, self.exact_gradient = traced.gradient, "autograd", True
        return True

    def _is_faithful(self, traced: Point) -> bool:
        """Say whether autograd follows the real function at a point, and beside it.

        Stand-ins may take another path through the function, and a term that they lose may vanish
        at one point. It does not where every variable has moved at random.
        """
        best = self.best, self.lowest
        near = self._autograd(traced.x + NEARBY * inward_direction(self, traced.x, 4))
        faithful = near is not None and all(map(self._has_real_value, (traced, near)))
        if faithful and near is not None and self.derivatives != "autograd":
            faithful = not slope_conflict(self, near, inward_direction(self, near.x, 5))
        self.best, self.lowest = best
        return faithful

    def _has_real_value(self, traced: Point) -> bool:
        real, slack = self._call(traced.x), SAME_VALUE * abs(traced.value)
        return abs(real - traced.value) <= slack or not (math.isfinite(real) or slack < math.inf)

    def is_borne_out(self, point: Point) -> bool:
        """The real function has the last call, so it keeps no stand-in."""
        if self.derivatives != "autograd" or not math.isfinite(point.value):
            return True
        self.reserve(0)
        return self._is_faithful(point)

    def _autograd(self, x: Array) -> Point | None:
        from osculate.derivatives.automatic import value_and_gradient

        self.spend()
        self.gradient_evaluations += 1
        found = value_and_gradient(self.fun, x)
        if found is None or (math.isfinite(found[0]) and not np.isfinite(found[1]).all()):
            return None
        return Point(x, *found)

    def _call(self, x: Array) -> float:
        self.spend()
        value = self.fun(x.copy())
        return float(value) if isinstance(value, float) else self.number(value)

    def compute(self, x: Vector, ceiling: float) -> Point:
        if self.derivatives == "autograd" and ceiling > -math.inf:
            if traced := self._autograd(x):
                return traced
            self.derivatives, self.exact_gradient = "3-point", False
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
        return Point(x, value, self._central(x, value, 1 if self.calibrated_for >= 0 else 6))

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
        size = max(abs(value), self.first - value)
        if self.rotated is not None and self._has_room(x):
            return self.rotated.gradient(x, value, self.noise(value) / 4, size, attempts)
        return self.differences.central(x, value, self.noise(value) / 4, size, attempts)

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
        blurred = self.differences.adaptive and self.noise(size) > 1e-6 * size * shares.min()
        return bool(blurred) and self._has_room(x)

    def _rotate(self, point: Point) -> Point:
        """Turn to the Hessian's axes. A second turn, measured along those, makes them exact."""
        x, value = point.x, point.value
        self.rotated_at = value
        update_noise(self, point, self.first)
        # No axis may be held to shorter steps than the coordinates take.
        sizes = np.maximum(self.sizes(x), self.differences.steps / LONGEST)
        if self.rotated is not None and self.space.largest(np.log(sizes / self.rotated.sizes)) < 1:
            sizes = self.rotated.sizes
        else:
            self.rotated = None
        for _ in range(2):
            point = Point(x, value, self._central(x, value, 4))
            axes = np.eye(len(x)) if self.rotated is None else self.rotated.axes
            images = np.array([self.hessian_product(point, sizes * axis) for axis in axes.T])
            curvatures = np.nan_to_num((images * sizes) @ axes, posinf=0.0, neginf=0.0)
            # An entry is known best from the longer probe, which is that along the flatter axis.
            diagonal = abs(curvatures.diagonal())
            flatter = diagonal[:, None] < diagonal
            turn = np.linalg.eigh(np.where(flatter, curvatures, curvatures.T))[1]
            self.rotated = RotatedDifferences(self._call_each, axes @ turn, sizes)
        return Point(x, value, self._central(x, value, 6))

    def refine(self, point: Point) -> Point | None:
        if self.exact_gradient:
            return None
        fresh = point.x is self.refined_at and self.noise(point.value) <= 4 * self.calibrated_for
        if self.derivatives == "3-point" and fresh:
            moved_on = abs(point.value - self.rotated_at) > 0.1 * abs(point.value)
            return self._rotate(point) if moved_on and self._is_blurred(point) else None
        self.derivatives, self.refined_at = "3-point", point.x
        return Point(point.x, point.value, self._central(point.x, point.value, 4))

    def faint_variables(self, x: Vector) -> Vector:
        return not self.exact_gradient and self.differences.steps > 0.02 * self.sizes(x)

    def distrust_gradient(self) -> bool:
        was_automatic = self.derivatives == "autograd"
        if was_automatic:
            self.derivatives, self.exact_gradient = "3-point", False
        return was_automatic

    def resolutions(self, x: Vector, direction: Vector) -> float:
        if self.exact_gradient:
            return super().resolutions(x, direction)
        if self.rotated is not None and self._has_room(x):
            return self.rotated.count_steps(direction) / 10
        least = np.maximum(10 * self.differences.steps, 1e-11 * abs(x))
        return self.space.largest(direction / least)
