"""The default BFGS, which gets more from each step than the secant equation alone."""

from typing import Any

from osculate.core.model import masked_gradient
from osculate.core.problem import Point
from osculate.curvature.bfgs import Bfgs
from osculate.linalg.space import Vector


class SelfScaled(Bfgs):
    """BFGS mends too large an inverse Hessian quickly and too small a one slowly.

    So in the directions that no step has explored, it assumes the least curvature seen so far
    (Gill and Leonard 2001). `unexplored` is what the updates have left of the first matrix.
    """

    def reset(self, scale: Vector) -> None:
        self.guesses_left = 0 if self.first is not None else len(scale)
        super().reset(scale)
        self.unexplored: Any = self.space.diagonal_matrix(scale) if self.guesses_left else None
        self.share = 1.0  # Its weight in the inverse Hessian.

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        dot, step = self.space.dot, new.x - old.x
        change = masked_gradient(old, new, free, self.problem) - old.gradient
        curvature = dot(step, change)
        if not (expected and curvature > 0):
            self.absorb(step, change, expected)
            return
        # The values add a cubic term, and so the curvature at the step's end (Biggs 1971).
        bend = 6 * (old.value - new.value + dot(step, old.gradient)) + 3 * curvature
        if abs(bend) > 100 * self.problem.noise(old.value):
            factor = min(max(1 + bend / curvature, 1 / 3), 3.0)
            change, curvature = factor * change, factor * curvature
        growth = self.absorb(step, change, expected)
        if growth and self.guesses_left:
            self.share *= growth
            self._guess_unexplored(step, change, curvature)

    def _guess_unexplored(self, step: Vector, change: Vector, curvature: float) -> None:
        space = self.space
        image = space.multiply(self.unexplored, change, -1 / curvature)
        along = -0.5 * space.dot(image, change) / curvature
        space.add_outer(self.unexplored, step, space.move(image, along, step))
        wanted = space.dot(step, step / self.scale) / curvature
        if wanted > self.share:
            space.add_matrix(self.matrix, self.unexplored, (wanted - self.share) / self.factor)
            self.share = wanted
        self.guesses_left -= 1
        if not self.guesses_left:
            self.unexplored = None
