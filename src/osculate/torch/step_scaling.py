"""Quasi-Newton models that follow the lengths that the line search finds.

A network's loss is flat in most directions, so a model does best if it expects long steps in
those it has not explored. These two expect as much as lets the first trial be accepted.
"""

from osculate.arrays.space import Vector
from osculate.arrays.torch_space import TorchPairs, TorchSpace
from osculate.curvature.bfgs import Bfgs
from osculate.curvature.conjugate import Conjugate
from osculate.curvature.lbfgs import LimitedBfgs
from osculate.problems.problem import Point, Problem

# The weight of the last step in a running geometric mean of lengths.
RECENCY = 0.2
MAX_RATIO = 10.0  # Of two curvatures, either way, so that no one step rules that mean.
# BFGS grows its inverse Hessian until its steps have to be shortened to this share.
TARGET_STEP_FACTOR = 0.25
# L-BFGS shortens its steps by the square of this over the number of its pairs, down to that share.
# With fewer pairs, it forgets a direction before the shortened steps have covered it.
FULL_STEP_PAIRS = 100
# After as many steps, γ aims at first trials that go this many times the way to the minimum along
# their line. The search accepts up to 1.9, and longer steps reach the flat directions sooner.
OVERRELAXATION = 1.3


def _adjustment(expected: float, curvature: float) -> float:
    """Return a factor for later steps, from the curvature assumed along one and that found."""
    return float(min(max(expected / curvature, 1 / MAX_RATIO), MAX_RATIO) ** RECENCY)


def _shortened(
    step: Vector, slope: float, factor: float, last_step: Vector, along: float
) -> tuple[Vector, float]:
    """Turn the step -Hg into that of p·H + (1 - p)·ssᵀ/sᵀy, and return its slope too.

    That is shorter by the factor p, except along the last step s, where H is exact. `last_step` is
    s/√(sᵀy), and `along` its product with g.
    """
    step = TorchSpace.move(factor * step, (factor - 1) * along, last_step)
    return step, factor * slope - (1 - factor) * along * along


class ScaledLbfgs(LimitedBfgs):
    """Raises γ above the usual sᵀy/yᵀy, which only the stiffest directions decide.

    With a long history it shortens its steps, which lets γ rise further.
    """

    pairs: TorchPairs

    def __init__(self, problem: Problem, history: int) -> None:
        super().__init__(problem, history, rescale=False)

    def reset(self, scale: Vector) -> None:
        super().reset(scale)
        self.pairs.least_gamma = 0.0

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        (step, slope), pairs = super().direction(point, gradient, free), self.pairs
        count = min(pairs.stored, pairs.capacity)
        if count <= FULL_STEP_PAIRS:
            return step, slope
        factor = max((FULL_STEP_PAIRS / count) ** 2, TARGET_STEP_FACTOR)
        last_step = pairs.newest_step().to(step.dtype)
        step, slope = _shortened(
            step, slope, factor, last_step, TorchSpace.dot(last_step, gradient)
        )
        return step if free is None else step * free, slope

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        pairs, informed = self.pairs, self.informed
        super().update(old, new, free, expected)
        measured = informed and expected > 0 and pairs.curvature > 0
        if pairs.stored > FULL_STEP_PAIRS:
            expected *= OVERRELAXATION
        pairs.least_gamma = (
            pairs.gamma * _adjustment(expected, pairs.curvature) if measured else 0.0
        )


class RestartedConjugate(Conjugate):
    """A network's loss is far from quadratic, so old directions soon stop helping."""

    hager_zhang_threshold = Conjugate.restart_threshold


class ShortenedBroyden(Bfgs):
    """Al-Baali's scaling keeps the inverse Hessian H so large that its steps overshoot.

    They are shortened by a step factor p, which follows the line search.
    """

    decouples = False  # That needs the last mask of free variables, which checkpoints lack.
    SAVED = Bfgs.SAVED | {
        "pace": "step_factor",
        "shortening": "curvature_ratio",
        "last_step": "last_step",
    }

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, "broyden")

    def reset(self, scale: Vector) -> None:
        super().reset(scale)
        self.step_factor = 1.0
        self.curvature_ratio = 1.0  # What H assumes along the step, over the step's slope.
        self.last_step: Vector = None  # s/√(sᵀy)

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        step, slope = super().direction(point, gradient, free)
        self.curvature_ratio = 1.0
        if self.last_step is None or not self.step_factor * slope < 0:
            return step, slope
        p, along = self.step_factor, self.space.dot(self.last_step, gradient)
        step, new_slope = _shortened(step, slope, p, self.last_step, along)
        self.curvature_ratio = (p * p * slope - (1 - p * p) * along * along) / new_slope
        return step if free is None else step * free, new_slope

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        step, informed = new.x - old.x, self.informed
        super().update(old, new, free, self.curvature_ratio * expected)
        curvature = self.space.dot(step, new.gradient - old.gradient)
        self.last_step = step * curvature**-0.5 if curvature > 0 else None
        if informed and expected > 0 and curvature > 0:
            self.step_factor = min(self.step_factor * _adjustment(expected, curvature), 1.0)

    def _parameters(self, b: float, h: float, size: int) -> tuple[float, float]:
        growth, mix = super()._parameters(b, h, size)
        if self.informed and b > 0:
            growth *= max(self.step_factor / TARGET_STEP_FACTOR, 1.0) ** (RECENCY / 2)
        return growth, mix
