"""Quasi-Newton models that follow the lengths that the line search finds.

A network's loss is flat in most directions, so a model does best if it expects long steps in
those it has not explored. These two expect as much as lets the first trial be accepted.
"""

import math
from typing import ClassVar

import torch

from osculate.arrays.space import Vector
from osculate.arrays.torch_space import TorchPairs, TorchSpace
from osculate.curvature.bfgs import Bfgs, broyden_update
from osculate.curvature.lbfgs import LimitedBfgs
from osculate.problems.problem import Point
from osculate.steps.model import masked_gradient
from osculate.torch.closure_problem import ClosureProblem
from osculate.torch.secant_kronecker import SecantKronecker

# The weight of the last step in a running geometric mean of lengths.
# BFGS's is small, since a step factor that follows each step's chance spoils its long runs.
GAMMA_RECENCY, FACTOR_RECENCY = 0.2, 0.07
MAX_RATIO = 10.0  # Of two curvatures, either way, so that no one step rules that mean.
# BFGS grows its inverse Hessian until its steps have to be shortened to this share.
TARGET_STEP_FACTOR = 0.25
# L-BFGS shortens its steps by the square of this over the number of its pairs, down to that share.
# With fewer pairs, it forgets a direction before the shortened steps have covered it.
FULL_STEP_PAIRS = 100
# After as many steps, γ aims at first trials that go this many times the way to the minimum along
# their line. The search accepts up to 1.9, and longer steps reach the flat directions sooner.
OVERRELAXATION = 1.3
# A network's Hessian changes as it learns. So at this period, BFGS adds this multiple of a
# Kronecker estimate to its inverse, as a Kalman filter adds process noise. From 3 to 6 did best.
DRIFT_PERIOD, DRIFT = 16, 3.0
FULL_DRIFT_SIZE = 350  # A larger matrix takes longer to learn, so it gets less in proportion.


def _adjustment(expected: float, curvature: float, recency: float) -> float:
    """Return a factor for later steps, from the curvature assumed along one and that found."""
    return float(min(max(expected / curvature, 1 / MAX_RATIO), MAX_RATIO) ** recency)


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

    On a network with a long history it shortens its steps, which lets γ rise further. Elsewhere
    that would only spoil the fast convergence that a long history brings.
    """

    pairs: TorchPairs

    def __init__(self, problem: ClosureProblem, history: int) -> None:
        super().__init__(problem, history, rescale=False)
        self.full_step_pairs = FULL_STEP_PAIRS if problem.is_layered else math.inf

    def reset(self, scale: Vector) -> None:
        super().reset(scale)
        self.pairs.least_gamma = 0.0

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        (step, slope), pairs = super().direction(point, gradient, free), self.pairs
        count = min(pairs.stored, pairs.capacity)
        if count <= self.full_step_pairs:
            return step, slope
        factor = max((FULL_STEP_PAIRS / count) ** 2, TARGET_STEP_FACTOR)
        last_step = pairs.newest_step().to(step.dtype)
        step, slope = _shortened(step, slope, factor, last_step, pairs.along_newest)
        return self.space.masked(step, free), slope

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        pairs, informed = self.pairs, self.informed
        super().update(old, new, free, expected)
        measured = informed and expected > 0 and pairs.curvature > 0
        if pairs.stored > self.full_step_pairs:
            expected *= OVERRELAXATION
        pairs.least_gamma = (
            pairs.gamma * _adjustment(expected, pairs.curvature, GAMMA_RECENCY) if measured else 0.0
        )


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

    LATER: ClassVar = {"kronecker": "kronecker"}
    problem: ClosureProblem

    def __init__(self, problem: ClosureProblem) -> None:
        super().__init__(problem, "broyden")

    def reset(self, scale: Vector) -> None:
        super().reset(scale)
        self.step_factor = 1.0
        self.curvature_ratio = 1.0  # What H assumes along the step, over the step's slope.
        self.last_step: Vector = None  # s/√(sᵀy)
        self.kronecker = SecantKronecker(self.problem.layout, scale, DRIFT_PERIOD)

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        step, self.curvature_ratio = self.space.multiply(self.matrix, gradient, -self.factor), 1.0
        last_step = step if self.last_step is None else self.last_step
        slope, along = (torch.stack((step, last_step)) @ gradient).tolist()
        if self.last_step is None or not (p := self.step_factor) * slope < 0:
            return self.space.masked(step, free), slope
        step, new_slope = _shortened(step, slope, p, self.last_step, along)
        self.curvature_ratio = (p * p * slope - (1 - p * p) * along * along) / new_slope
        return self.space.masked(step, free), new_slope

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        step, change = new.x - old.x, masked_gradient(old, new, free, self.problem) - old.gradient
        image, informed, self.last_step = self.precondition(change), self.informed, None
        curvature, squared = (torch.stack((step, image)) @ change).tolist()
        if not (0 < curvature < math.inf and 0 < squared < math.inf):
            return
        b, h = self.curvature_ratio * expected / curvature, squared / curvature
        pair, rule = (step, image), self._parameters(b, h, len(step))
        self.adopt(
            broyden_update(self.space, self.matrix, self.factor, pair, (curvature, squared), *rule)
        )
        self.last_step = step * curvature**-0.5
        if informed and expected > 0:
            adjustment = _adjustment(expected, curvature, FACTOR_RECENCY)
            self.step_factor = min(self.step_factor * adjustment, 1.0)
            if self.problem.is_layered:
                self._drift(change, curvature)

    def _drift(self, change: Vector, curvature: float) -> None:
        if (gamma := self.kronecker.learn(change, curvature)) is not None:
            drift = DRIFT * min(FULL_DRIFT_SIZE / len(change), 1.0)
            self.kronecker.add_to(self.matrix.base, drift / self.factor * gamma)

    def _parameters(self, b: float, h: float, size: int) -> tuple[float, float]:
        growth, mix = super()._parameters(b, h, size)
        if self.informed and b > 0:
            growth *= max(self.step_factor / TARGET_STEP_FACTOR, 1.0) ** (FACTOR_RECENCY / 2)
        return growth, mix
