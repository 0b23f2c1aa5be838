"""Preconditioned conjugate gradients on a quadratic model gᵀs + ½sᵀAs, one step at a time."""

import math
from collections.abc import Callable

from osculate.arrays.space import NUMPY, Array, Space, Vector
from osculate.compiled.kernels import jitable

Operator = Callable[[Vector], Vector]


class ConjugateSolver:
    """Callers decide when to stop, and what to do where the curvature is not positive.

    Alternate `measure`, which takes one product, with `advance`. The preconditioner may change
    between steps, because each direction is made conjugate to the last one explicitly.
    """

    def __init__(
        self, space: Space, gradient: Vector, product: Operator, precondition: Operator
    ) -> None:
        self.space, self.product, self.precondition = space, product, precondition
        self.step = space.zeros(len(gradient))
        self.residual = gradient
        self.decrease = 0.0
        self.image: Vector = None
        self._turn()

    def start_from(self, guess: Vector) -> None:
        """Take the best multiple of `guess` as the first step, if the model curves up along it."""
        image = self.product(guess)
        curvature = self.space.dot(guess, image)
        if curvature > 0:
            self.direction, self.image, self.curvature = guess, image, curvature
            self.slope = self.space.dot(self.residual, guess)
            self.advance(restart=True)

    def measure(self) -> float:
        """Return the curvature along `direction`."""
        self.image = self.product(self.direction)
        self.curvature = self.space.dot(self.direction, self.image)
        return self.curvature

    def advance(self, restart: bool = False) -> None:
        """Step to the minimum along `direction`, and choose the next one."""
        length = -self.slope / self.curvature
        self.step = self.space.move(self.step, length, self.direction)
        self.residual = self.space.move(self.residual, length, self.image)
        self.decrease -= 0.5 * length * self.slope
        if restart:
            self.image = None
        self._turn()

    def _turn(self) -> None:
        dot = self.space.dot
        descent = -self.precondition(self.residual)
        # The squared length of the residual, in the preconditioner's norm.
        self.remaining = -dot(descent, self.residual)
        if self.image is not None:
            weight = -dot(descent, self.image) / self.curvature
            descent = self.space.move(descent, weight, self.direction)
        self.direction, self.image = descent, None
        self.slope = -self.remaining


@jitable
def distance_to_sphere(squared: float, cross: float, direction: float, radius: float) -> float:
    """Return t ≥ 0 with ‖s + t·d‖ = radius, given sᵀs, sᵀd and dᵀd for s inside the sphere."""
    room = max(radius * radius - squared, 0.0)
    root = math.sqrt(cross * cross + direction * room)
    return room / (root + cross) if cross > 0 else (root - cross) / direction


def solve_definite(
    product: Operator, diagonal: Array, vector: Array, tolerance: float, limit: int | None = None
) -> tuple[Array, bool | None]:
    """Solve with Jacobi's preconditioner, to a relative residual of `tolerance`.

    Also return True if that was reached, False if not, and None if the matrix is not definite.
    """
    solver = ConjugateSolver(NUMPY, -vector, product, lambda residual: residual / diagonal)
    target = tolerance**2 * solver.remaining
    for _ in range(limit or min(10 * len(vector), 5000)):
        if not solver.remaining > target:
            return solver.step, True
        if not solver.measure() > 0:
            return solver.step, None
        solver.advance()
    return solver.step, False
