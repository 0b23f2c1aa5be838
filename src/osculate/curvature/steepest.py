"""Gradient descent: no memory but the length of a good step."""

import math

from osculate.arrays.space import Vector
from osculate.curvature.rescaling import Rescaling
from osculate.problems.problem import Point, Problem
from osculate.steps.model import Model, masked_gradient


class Steepest(Model):
    """The inverse Hessian is the diagonal scale, times sᵀy / yᵀDy from the last step."""

    patience = 16  # Steps after which a better scale may save more than it costs.
    SAVED = Model.SAVED | {"factor": "factor"}

    def __init__(self, problem: Problem, rescale: bool) -> None:
        super().__init__(problem)
        patience = self.patience if rescale else math.inf
        self.rescaling = Rescaling(self.space, problem.differenced_product, patience)

    def reset(self, scale: Vector) -> None:
        super().reset(scale)
        self.factor = 1.0

    def precondition(self, vector: Vector) -> Vector:
        return self.space.scaled(self.factor, self.scale, vector)

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        step = self.space.scaled(-self.factor, self.scale, gradient)
        return step, self.space.dot(step, gradient)

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        change = masked_gradient(old, new, free, self.problem) - old.gradient
        step = new.x - old.x
        curvature = self.space.dot(step, change)
        self.rescaling.add(step, change, curvature)
        self.revise_scale(new, free)
        self.fit_factor(change, curvature)

    def revise_scale(self, end: Point, free: Vector | None) -> bool:
        """Learn the variables' units from the steps gathered, and say whether the scale changed."""
        old, self.scale = self.scale, self.rescaling.revised(self.scale, end, free)
        return self.scale is not old

    def fit_factor(self, change: Vector, curvature: float) -> None:
        """Fit the factor to a step's y and sᵀy."""
        squared = self.space.weighted_dot(change, self.scale, change)
        if curvature > 0 and squared > 0:
            self.factor, self.informed = curvature / squared, True
