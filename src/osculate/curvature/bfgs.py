"""BFGS and its relatives, on a dense inverse Hessian that is updated in place."""

import copy
import math
from typing import Any, Self

from osculate.arrays.space import Vector
from osculate.compiled.kernels import jitable
from osculate.problems.problem import Point, Problem
from osculate.steps.model import Model, masked_gradient

UPDATES = ("self-scaled", "textbook", "broyden")
# Variables that may be cut off in one step. Each costs two passes over the matrix, and a step that
# finds more bounds than this has outdated the matrix anyway.
MAX_DECOUPLED = 12
# Beyond these, the factor goes into the matrix, so that neither can overflow.
MIN_FACTOR, MAX_FACTOR = 1e-10, 1e10
# Below this value of bh - 1, s and Hy are parallel but for rounding, and all mixes are the same.
PARALLEL = 1e-10


@jitable
def broyden_update(
    space: Any,
    matrix: Any,
    factor: float,
    pair: tuple[Vector, Vector],
    products: tuple[float, float],
    growth: float,
    mix: float,
) -> float:
    """Update H = factor * matrix, given s and u = Hy, sᵀy and yᵀu, τ and φ; return the new factor.

    H ← τ(H - uuᵀ/yᵀu + φ·yᵀu·vvᵀ) + ssᵀ/sᵀy, with v = s/sᵀy - u/yᵀu.
    """
    (step, image), (curvature, squared) = pair, products
    factor *= growth
    share = mix * growth / (curvature * factor)
    on_step = 1 / (curvature * factor) + share * squared / curvature
    space.add_outer(matrix, step, image, on_step, -share)
    if mix != 1:
        space.add_outer(matrix, image, image, growth * (mix - 1) / (squared * factor), 0.0)
    return factor


class Bfgs(Model):
    """The inverse Hessian is `factor * matrix`, so that scaling it costs nothing."""

    SAVED = Model.SAVED | {"matrix": "matrix", "factor": "factor", "first": "first"}
    decouples = True
    free: Vector | None = None  # The mask of the last direction.

    def __init__(self, problem: Problem, rule: str = "textbook", first: Any = None) -> None:
        super().__init__(problem)
        self.rule, self.first = rule, first

    def reset(self, scale: Vector) -> None:
        super().reset(scale)
        self.matrix: Any = None  # Free the old one first.
        self.matrix = self.space.diagonal_matrix(scale) if self.first is None else self.first
        self.factor, self.informed, self.first = 1.0, self.first is not None, None
        self.free = None

    def precondition(self, vector: Vector) -> Vector:
        return self.space.multiply(self.matrix, vector, self.factor)

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        if free is not None and self.informed and self.decouples:
            self._decouple(~free if self.free is None else self.free & ~free)
        self.free = free
        step = self.space.multiply(self.matrix, gradient, -self.factor)
        return self.space.masked(step, free), self.space.dot(step, gradient)

    def _decouple(self, held: Vector) -> None:
        """Cut newly held variables off from the rest: H ← H - hhᵀ/hᵢ + hᵢeᵢeᵢᵀ, h = Heᵢ.

        A block of H would assume that they still move. Its Schur complement is the inverse of the
        free variables' own Hessian (Goldfarb 1969).
        """
        space = self.space
        indices = space.to_host(held).nonzero()[0]
        for index in indices if len(indices) <= MAX_DECOUPLED else ():
            unit = space.zeros(len(held))
            unit[index] = 1.0
            column = space.multiply(self.matrix, unit, 1.0)
            if (pivot := float(column[index])) > 0:
                # With c = h - hᵢeᵢ, the change is -ccᵀ/hᵢ - ceᵢᵀ - eᵢcᵀ.
                column[index] = 0.0
                space.add_outer(self.matrix, column, unit, -1 / pivot, -1.0)

    def inverse_hessian(self) -> Any:
        return self.space.full_matrix(self.matrix, self.factor)

    def shrink(self, factor: float) -> None:
        self.factor *= factor

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.matrix = self.matrix * 1.0
        return twin

    def learn(self, point: Point, probe: Point, free: Vector | None) -> None:
        self.update(point, probe, free, 0.0)

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        space, step = self.space, new.x - old.x
        change = masked_gradient(old, new, free, self.problem) - old.gradient
        image = self.precondition(change)
        curvature, squared = products = space.dot(step, change), space.dot(image, change)
        if 0 < curvature < math.inf and 0 < squared < math.inf:
            rule = self._parameters(expected / curvature, squared / curvature, len(step))
            pair = step, image
            self.adopt(broyden_update(space, self.matrix, self.factor, pair, products, *rule))

    def adopt(self, factor: float) -> None:
        """Take the factor of an updated matrix."""
        self.factor, self.informed = factor, True
        if not MIN_FACTOR < factor < MAX_FACTOR:
            self.matrix *= factor
            self.factor = 1.0

    def _parameters(self, b: float, h: float, size: int) -> tuple[float, float]:
        """Return the scaling τ and the Broyden mix φ, from b = sᵀBs/sᵀy and h = yᵀHy/sᵀy."""
        if self.rule == "textbook" or not b > 0:
            return 1.0, 1.0
        if not self.informed and b < 1:
            return 1.0, 1.0
        excess = b * h - 1
        if excess < PARALLEL or size == 1:
            return max(1.0, b), 1.0
        # Al-Baali 1998, in the form given by Urbán, Stefanou and Pons 2025.
        least = min(1.0, h / ((1 + excess) * (1 + math.sqrt(excess / (1 + excess)))))
        theta = max((least - 1) / excess, min(1 / least, (1 - b) / b))
        sigma = max(1 + theta * excess, least)
        root, most = sigma ** (1 / (1 - size)), min(1.0, 1 / b)
        shrink = min(most * root, sigma) if theta <= 0 else most * min(root, 1 / theta)
        return 1 / shrink, (1 - theta) / sigma
