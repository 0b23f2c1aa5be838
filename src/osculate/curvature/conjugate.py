"""Nonlinear conjugate gradients, preconditioned by a diagonal that is revised at restarts."""

from osculate.arrays.space import Vector
from osculate.curvature.steepest import Steepest
from osculate.problems.problem import Point, Problem
from osculate.steps.model import masked_gradient

FORMULAS = ("hager-zhang", "polak-ribiere", "fletcher-reeves")
RESTART_SWEEPS = 6  # The default period, in steps for each variable. Powell's test acts far sooner.


class Conjugate(Steepest):
    """Restarts every `period` steps, and when successive gradients are far from orthogonal."""

    flatness = 0.1
    # How far from orthogonal gradients may be (Powell 1977). Hager and Zhang's formula bears more.
    leeway, hager_zhang_leeway = 0.2, 4.0
    SAVED = Steepest.SAVED | {
        "period": "period",
        "age": "age",
        "step": "step",
        "change": "change",
        "gradient": "gradient",
        "stretch": "stretch",
        "curvature": "curvature",
    }

    def __init__(self, problem: Problem, formula: str, period: int, rescale: bool) -> None:
        super().__init__(problem, rescale)
        self.formula, self.period = formula, period

    def reset(self, scale: Vector) -> None:
        super().reset(scale)
        self.age = 0
        # The last step taken, its change in gradient, and the gradient that it set out from.
        self.step: Vector = None
        self.change: Vector = None
        self.gradient: Vector = None
        self.stretch = 1.0
        self.curvature = 0.0

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        dot = self.space.dot
        scaled = self.scale * gradient
        direction, squared = -scaled, dot(scaled, gradient)
        weight = self._weight(gradient, scaled, squared) if self.age else 0.0
        if weight:
            bent = self.space.move(direction, weight, self.step)
            bent = bent if free is None else bent * free
            slope = dot(bent, gradient)
            if slope < -1e-2 * squared:
                direction, squared = bent, -slope
            else:
                weight = 0.0
        self.age *= bool(weight)
        # Expect the gain of the last step again, within reason (Nocedal and Wright, 3.60).
        length = self.factor
        if self.curvature > 0 and squared > 0:
            length = min(max(length, self.curvature / squared), 10 * length)
        self.next_stretch = length
        return length * direction, -length * squared

    def _weight(self, gradient: Vector, scaled: Vector, squared: float) -> float:
        """Return the multiple of the last step to add to the descent direction; zero restarts."""
        dot = self.space.dot
        with_change = dot(scaled, self.change)
        allowed = self.hager_zhang_leeway if self.formula == "hager-zhang" else self.leeway
        if self.age >= self.period or abs(squared - with_change) > allowed * squared:
            return 0.0
        if self.formula == "hager-zhang":
            return (with_change - dot(gradient, self.step) / self.factor) / self.curvature
        # Both classic formulas weigh the last direction, of which the step is a multiple.
        previous = dot(self.gradient, self.scale * self.gradient)
        top = squared if self.formula == "fletcher-reeves" else max(with_change, 0.0)
        return top / (previous * self.stretch) if previous * self.stretch > 0 else 0.0

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        self.step = new.x - old.x
        self.change = masked_gradient(old, new, free, self.problem) - old.gradient
        self.gradient = old.gradient if free is None else old.gradient * free
        revised = self.revise_scale(new, free, self.step, self.change)
        self.curvature = self.measure(self.step, self.change)
        fall = -self.space.dot(self.gradient, self.step)
        continues = expected > 0 and fall > 0 and self.curvature > 0 and not revised
        self.stretch = self.next_stretch * expected / fall if continues else 1.0
        self.age = self.age + 1 if continues else 0
