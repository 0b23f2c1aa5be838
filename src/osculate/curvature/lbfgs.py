"""L-BFGS in compact form, over a diagonal first matrix that is revised as the run goes."""

import copy
from typing import Self

from osculate.arrays.space import Vector
from osculate.curvature.rescaling import REVIEW_PERIOD, Rescaling
from osculate.problems.problem import Point, Problem
from osculate.steps.model import Model, masked_gradient


class LimitedBfgs(Model):
    """Remembers the last `history` steps. With `rescale`, it revises the variables' units."""

    SAVED = Model.SAVED | {"pairs": "pairs", "rescale": "rescale"}

    def __init__(self, problem: Problem, history: int, rescale: bool = True) -> None:
        super().__init__(problem)
        self.pairs = self.space.pairs(len(problem.lengths), history)
        self.rescale = rescale

    def reset(self, scale: Vector) -> None:
        super().reset(scale)
        self.pairs.stored, self.pairs.fresh = 0, False
        spanned = len(scale) <= self.pairs.capacity  # Then products add nothing to the pairs.
        product = None if spanned else self.problem.differenced_product
        self.rescaling = Rescaling(self.space, product)

    def precondition(self, vector: Vector) -> Vector:
        if not self.informed:
            return self.scale * vector
        return -self.pairs.descend(self.scale, vector)[0]

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        if not self.informed:
            step = -self.scale * gradient
            return step, self.space.dot(step, gradient)
        step, slope = self.pairs.descend(self.scale, gradient)
        return (step if free is None else self.space.masked(step, free)), slope

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.pairs = copy.deepcopy(self.pairs, {id(self.space): self.space})
        return twin

    def learn(self, point: Point, probe: Point, free: Vector | None) -> None:
        gradient = masked_gradient(point, probe, free, self.problem)
        self.informed |= self.pairs.append(self.scale, point.x, probe.x, point.gradient, gradient)

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        pairs = self.pairs
        gradient = new.gradient if free is None else masked_gradient(old, new, free, self.problem)
        if pairs.append(self.scale, old.x, new.x, old.gradient, gradient):
            self.informed = True
            if self.rescale and pairs.stored % REVIEW_PERIOD == 0:
                self._rescale(new, free)

    def _rescale(self, point: Point, free: Vector | None) -> None:
        pairs, old = self.pairs, self.scale
        self.scale = self.rescaling.reviewed(old, point, free, pairs.squares)
        if self.scale is not old:
            pairs.rescale(self.scale / old, self.scale)
