"""Quasi-Newton models that follow the lengths that the line search finds.

A network's loss is flat in most directions, so a model does best if it expects long steps in
those it has not explored. These two expect as much as lets the first trial be accepted.
"""

from osculate.arrays.space import Vector
from osculate.arrays.torch_space import TorchPairs
from osculate.curvature.bfgs import Bfgs
from osculate.curvature.conjugate import Conjugate
from osculate.curvature.lbfgs import LimitedBfgs
from osculate.problems.problem import Point, Problem

# The weight of the last step in a running geometric mean of lengths.
RECENCY = 0.2
# BFGS grows its inverse Hessian until its steps have to be shortened to this share.
PACE = 0.25


def _adjustment(expected: float, curvature: float) -> float:
    """Return a factor for later steps, from the curvature assumed along one and that found."""
    return float(min(max(expected / curvature, 0.1), 10.0) ** RECENCY)


class PacedLbfgs(LimitedBfgs):
    """Raises γ above the usual sᵀy/yᵀy, which only the stiffest directions decide."""

    pairs: TorchPairs

    def __init__(self, problem: Problem, history: int) -> None:
        super().__init__(problem, history, rescale=False)

    def reset(self, scale: Vector) -> None:
        super().reset(scale)
        self.pairs.least_gamma = 0.0

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        pairs, informed = self.pairs, self.informed
        super().update(old, new, free, expected)
        measured = informed and expected > 0 and pairs.curvature > 0
        pairs.least_gamma = (
            pairs.gamma * _adjustment(expected, pairs.curvature) if measured else 0.0
        )


class RestartedConjugate(Conjugate):
    """A network's loss is far from quadratic, so old directions soon stop helping."""

    hager_zhang_leeway = Conjugate.leeway


class PacedBroyden(Bfgs):
    """Al-Baali's scaling keeps the inverse Hessian H so large that its steps overshoot.

    They are taken with p·H + (1 - p)·ssᵀ/sᵀy instead: shortened by the pace p, except along the
    last step s, where H is exact.
    """

    SAVED = Bfgs.SAVED | {"pace": "pace", "shortening": "shortening", "last_step": "last_step"}

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, "broyden")

    def reset(self, scale: Vector) -> None:
        super().reset(scale)
        self.pace = 1.0
        self.shortening = 1.0  # The curvature that H assumes along the step, over its slope.
        self.last_step: Vector = None  # s/√(sᵀy)

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        step, slope = super().direction(point, gradient, free)
        self.shortening = 1.0
        if self.last_step is None or not self.pace * slope < 0:
            return step, slope
        pace, along = self.pace, self.space.dot(self.last_step, gradient)
        step = self.space.move(pace * step, (pace - 1) * along, self.last_step)
        paced = pace * slope - (1 - pace) * along * along
        self.shortening = (pace * pace * slope - (1 - pace * pace) * along * along) / paced
        return step if free is None else step * free, paced

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        step, informed = new.x - old.x, self.informed
        super().update(old, new, free, self.shortening * expected)
        curvature = self.space.dot(step, new.gradient - old.gradient)
        self.last_step = step * curvature**-0.5 if curvature > 0 else None
        if informed and expected > 0 and curvature > 0:
            self.pace = min(self.pace * _adjustment(expected, curvature), 1.0)

    def _parameters(self, stiffness: float, softness: float, size: int) -> tuple[float, float]:
        growth, mix = super()._parameters(stiffness, softness, size)
        if self.informed and stiffness > 0:
            growth *= max(self.pace / PACE, 1.0) ** (RECENCY / 2)
        return growth, mix
