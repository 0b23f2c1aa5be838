"""Nonlinear conjugate gradients, preconditioned by a diagonal that is revised at restarts."""

from osculate.arrays.space import Vector
from osculate.curvature.steepest import Steepest
from osculate.problems.problem import Point, Problem
from osculate.steps.model import masked_gradient

FORMULAS = ("hager-zhang", "polak-ribiere", "fletcher-reeves")
RESTART_SWEEPS = 6  # The default period, in steps for each variable. Powell's test acts far sooner.
# A direction must keep this share of steepest descent's slope, as inexact searches do not ensure.
SUFFICIENT_DESCENT = 1e-2
MAX_LENGTHENING = 10  # Of the first trial, over the length that the last step's curvature suggests.


class Conjugate(Steepest):
    """Restarts every `period` steps, and when successive gradients are far from orthogonal."""

    wolfe_c2 = 0.1  # Conjugacy needs a nearly exact search (Nocedal and Wright, 3.1).
    patience = 12  # Conjugate steps explore new directions, and so show a poor scale sooner.
    # How far from orthogonal gradients may be (Powell 1977). Hager and Zhang's formula bears more.
    restart_threshold, hager_zhang_threshold = 0.2, 4.0
    SAVED = Steepest.SAVED | {
        "period": "period",
        "age": "age",
        "step": "step",
        "change": "change",
        "gradient": "gradient",
        "stretch": "step_length",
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
        self.step_length = 1.0  # That step, as a multiple of the unscaled direction.
        self.curvature = 0.0

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        dot = self.space.dot
        scaled = self.scale * gradient
        squared = dot(scaled, gradient)
        along = dot(gradient, self.step) if self.age else 0.0
        weight = self._weight(scaled, squared, along) if self.age else 0.0
        slope = squared - weight * along
        if not (weight and slope > SUFFICIENT_DESCENT * squared):
            self.age = 0
            self.trial_length = length = self.first_length(squared)
            return -length * scaled, -length * squared
        self.trial_length = length = self.first_length(slope)
        step = self.space.blend(-length, scaled, length * weight, self.step)
        return self.space.masked(step, free), -length * slope

    def first_length(self, slope: float) -> float:
        """Expect the gain of the last step again, within reason (Nocedal and Wright, 3.60)."""
        if not (self.curvature > 0 and slope > 0):
            return self.factor
        return min(max(self.factor, self.curvature / slope), MAX_LENGTHENING * self.factor)

    def _weight(self, scaled: Vector, squared: float, along: float) -> float:
        """Return the multiple of the last step to add to the descent direction; zero restarts.

        `along` is the gradient's product with that step.
        """
        with_change = self.space.dot(scaled, self.change)
        is_hager_zhang = self.formula == "hager-zhang"
        allowed = self.hager_zhang_threshold if is_hager_zhang else self.restart_threshold
        if self.age >= self.period or abs(squared - with_change) > allowed * squared:
            return 0.0
        if is_hager_zhang:
            return (with_change - along / self.factor) / self.curvature
        # Both classic formulas weigh the last direction, of which the step is a multiple.
        previous = self.space.weighted_dot(self.gradient, self.scale, self.gradient)
        top = squared if self.formula == "fletcher-reeves" else max(with_change, 0.0)
        return top / (previous * self.step_length) if previous * self.step_length > 0 else 0.0

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        self.step = new.x - old.x
        self.change = masked_gradient(old, new, free, self.problem) - old.gradient
        self.gradient = self.space.masked(old.gradient, free)
        self.curvature = self.space.dot(self.step, self.change)
        self.rescaling.add(self.step, self.change, self.curvature)
        revised = self.revise_scale(new, free)
        self.fit_factor(self.change, self.curvature)
        fall = -self.space.dot(self.gradient, self.step)
        continues = expected > 0 and fall > 0 and self.curvature > 0 and not revised
        self.step_length = self.trial_length * expected / fall if continues else 1.0
        self.age = self.age + 1 if continues else 0
