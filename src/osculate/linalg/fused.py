"""Conjugate gradients where all but the product is diagonal, in three passes over memory a step."""

from functools import partial

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.compiled.kernels import vector_kernel
from osculate.linalg.krylov import ConjugateSolver, Operator


@vector_kernel
def _shift(image: Array, product: Array, shift: Array, direction: Array) -> float:
    curvature = 0.0
    for i in range(image.size):
        image[i] = entry = product[i] + shift[i] * direction[i]
        curvature += direction[i] * entry
    return curvature


@vector_kernel
def _move(
    step: Array, residual: Array, length: float, direction: Array, image: Array, diagonal: Array
) -> tuple[float, float]:
    remaining = cross = 0.0
    for i in range(step.size):
        step[i] += length * direction[i]
        residual[i] = entry = residual[i] + length * image[i]
        uphill = diagonal[i] * entry
        remaining += uphill * entry
        cross += uphill * image[i]
    return remaining, cross


@vector_kernel
def _turn(direction: Array, kept: float, diagonal: Array, residual: Array) -> None:
    for i in range(direction.size):
        direction[i] = kept * direction[i] - diagonal[i] * residual[i]


class FusedSolver(ConjugateSolver):
    """For A + diag(shift), preconditioned by diag(diagonal). Its vectors change in place."""

    def __init__(
        self, gradient: Array, product: Operator, shift: Array, diagonal: Array, guess: Array | None
    ) -> None:
        self.shift, self.diagonal, self.room = shift, diagonal, np.empty(len(gradient))
        super().__init__(NUMPY, gradient.copy(), product, partial(np.multiply, diagonal), guess)

    def measure(self) -> float:
        self.image, direction = self.room, self.direction
        self.curvature = _shift(self.image, self.product(direction), self.shift, direction)
        return self.curvature

    def move(self) -> None:
        length = -self.slope / self.curvature
        self.sums = _move(
            self.step, self.residual, length, self.direction, self.image, self.diagonal
        )
        self.decrease -= 0.5 * length * self.slope

    def turn(self, restart: bool = False) -> None:
        if restart:
            super().turn(restart)
            return
        self.remaining, cross = self.sums
        _turn(self.direction, cross / self.curvature, self.diagonal, self.residual)
        self.slope = -self.remaining
