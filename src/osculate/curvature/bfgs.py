"""BFGS and its self-scaled relatives, on a dense inverse Hessian that is updated in place."""

import math
from typing import Any

from osculate.core.model import Model, masked_gradient
from osculate.core.problem import Point, Problem
from osculate.linalg.space import Vector

UPDATES = ("self-scaled", "textbook", "broyden")


class Bfgs(Model):
    """The inverse Hessian is `factor * matrix`, so that scaling it costs nothing."""

    def __init__(self, problem: Problem, rule: str = "self-scaled", first: Any = None) -> None:
        super().__init__(problem)
        self.rule, self.first = rule, first

    def reset(self, scale: Vector) -> None:
        super().reset(scale)
        self.matrix: Any = None  # Free the old one first.
        self.matrix = self.space.diagonal_matrix(scale) if self.first is None else self.first
        self.factor, self.informed, self.first = 1.0, self.first is not None, None

    def precondition(self, vector: Vector) -> Vector:
        return self.space.multiply(self.matrix, vector, self.factor)

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        step = self.space.multiply(self.matrix, gradient, -self.factor)
        return step if free is None else step * free, self.space.dot(step, gradient)

    def inverse_hessian(self) -> Any:
        return self.factor * self.space.full_matrix(self.matrix)

    def learn(self, point: Point, probe: Point, free: Vector | None) -> None:
        self.update(point, probe, free, 0.0)

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        change = masked_gradient(old, new, free, self.problem) - old.gradient
        self.absorb(new.x - old.x, change, expected)

    def absorb(self, step: Vector, change: Vector, expected: float) -> float:
        """Make the matrix map `change` to `step`. Return its scaling, or 0 if that cannot be."""
        space = self.space
        image = self.precondition(change)
        curvature, squared = space.dot(step, change), space.dot(image, change)
        if not (0 < curvature < math.inf and 0 < squared < math.inf):
            return 0.0
        growth, mix = self._parameters(expected / curvature, squared / curvature, len(step))
        self.factor *= growth
        self.informed = True
        # H ← τ(H - uuᵀ/yᵀu + φ·yᵀu·vvᵀ) + ssᵀ/sᵀy, with u = Hy and v = s/sᵀy - u/yᵀu.
        share = mix * growth / (curvature * self.factor)
        on_step = 0.5 * (1 / (curvature * self.factor) + share * squared / curvature)
        space.add_outer(self.matrix, step, space.move(on_step * step, -share, image))
        if mix != 1:
            weight = 0.5 * growth * (mix - 1) / (squared * self.factor)
            space.add_outer(self.matrix, image, weight * image)
        if not 1e-10 < self.factor < 1e10:
            self.matrix *= self.factor
            self.factor = 1.0
        return growth

    def _parameters(self, stiffness: float, softness: float, size: int) -> tuple[float, float]:
        """Return the scaling τ and the Broyden mix φ, from b = sᵀBs/sᵀy and h = yᵀHy/sᵀy."""
        if self.rule == "textbook" or not stiffness > 0:
            return 1.0, 1.0
        if not self.informed and stiffness < 1:
            return 1.0, 1.0
        excess = stiffness * softness - 1
        if self.rule == "self-scaled" or excess < 1e-10 or size == 1:
            return max(1.0, stiffness), 1.0
        # Al-Baali 1998, in the form given by Urbán, Stefanou and Pons 2025.
        least = min(1.0, softness / ((1 + excess) * (1 + math.sqrt(excess / (1 + excess)))))
        theta = max((least - 1) / excess, min(1 / least, (1 - stiffness) / stiffness))
        sigma = max(1 + theta * excess, least)
        root, most = sigma ** (1 / (1 - size)), min(1.0, 1 / stiffness)
        shrink = min(most * root, sigma) if theta <= 0 else most * min(root, 1 / theta)
        return 1 / shrink, (1 - theta) / sigma
