"""Preconditioned conjugate gradients on a quadratic model gᵀs + ½sᵀAs, and when to stop them."""

import math
from collections.abc import Callable
from enum import Enum, auto

from osculate.arrays.space import NUMPY, Array, Space, Vector
from osculate.compiled.kernels import jitable

Operator = Callable[[Vector], Vector]

# Martens 2010, 4.4: progress has stalled if the last tenth of the steps, and at least this many...
LEAST_WINDOW, WINDOW_DIVISOR = 10, 10
LEAST_PROGRESS = 5e-4  # ...added on average less than this share of the decrease.
# Exact arithmetic would need one step for each variable. Rounding needs more, but not without end.
STEPS_PER_VARIABLE, MAX_STEPS = 10, 5000


class ConjugateSolver:
    """The recurrence of CG. Alternate `measure`, which takes one product, with `advance`.

    The preconditioner may change between steps, because each direction is made conjugate to the
    last one explicitly.
    """

    def __init__(
        self,
        space: Space,
        gradient: Vector,
        product: Operator,
        precondition: Operator,
        guess: Vector = None,
        restart: bool = True,
    ) -> None:
        """Start from the best multiple of `guess`, if the model curves up along it, or from zero.

        Without `restart`, the first direction is made conjugate to the guess.
        """
        self.space, self.product, self.precondition = space, product, precondition
        self.step = space.zeros(len(gradient))
        self.residual = gradient
        self.decrease = 0.0
        self.direction = guess
        is_warm = guess is not None and 0 < self.measure() < math.inf
        if is_warm:
            self.slope = space.dot(gradient, guess)
            self.move()
        self.turn(restart or not is_warm)

    def measure(self) -> float:
        """Return the curvature along `direction`."""
        self.image = self.product(self.direction)
        self.curvature = self.space.dot(self.direction, self.image)
        return self.curvature

    def advance(self, restart: bool = False) -> None:
        """Step to the minimum along `direction`, and choose the next one."""
        self.move()
        self.turn(restart)

    def move(self) -> None:
        """Step to the minimum along `direction`."""
        length = -self.slope / self.curvature
        self.step = self.space.move(self.step, length, self.direction)
        self.residual = self.space.move(self.residual, length, self.image)
        self.decrease -= 0.5 * length * self.slope

    def turn(self, restart: bool = False) -> None:
        """Choose the next direction: conjugate to the last, or on `restart` the steepest."""
        space, uphill = self.space, self.precondition(self.residual)
        # What remains is the squared length of the residual, in the preconditioner's norm.
        if restart:
            self.remaining, self.direction = space.dot(uphill, self.residual), -uphill
        else:
            self.remaining, cross = space.dots(uphill, self.residual, self.image)
            self.direction = space.blend(cross / self.curvature, self.direction, -1.0, uphill)
        self.image, self.slope = None, -self.remaining


class Exit(Enum):
    """Why `truncated_cg` stopped."""

    CONVERGED = auto()
    TRUNCATED = auto()  # By `limit`, `stop_on_stall` or `is_last`.
    BOUNDARY = auto()
    CURVATURE = auto()  # Along the solver's `direction`, it is not positive or not finite.


def truncated_cg(
    solver: ConjugateSolver,
    limit: float,
    forcing: float,
    *,
    stop_on_stall: bool = False,
    to_boundary: Callable[[Vector, Vector], float] | None = None,
    is_last: Callable[[ConjugateSolver, int], bool] | None = None,
) -> tuple[Exit, int]:
    """Advance `solver` until a rule stops it; return which, and the number of steps taken.

    `limit` counts products, and `forcing` is the share of the squared residual that may be left.
    `to_boundary(step, direction)` gives the length at which a trust region ends (Steihaug 1983).
    `is_last(solver, steps)` sees each direction once it is measured, before the step along it.
    """
    target, decreases, steps = forcing * solver.remaining, [solver.decrease], 0
    while solver.remaining > target:
        curvature = solver.measure()
        if to_boundary is not None and curvature == curvature:
            length = to_boundary(solver.step, solver.direction)
            if curvature * length <= -solver.slope:  # The model still falls at the boundary.
                solver.step = solver.space.move(solver.step, length, solver.direction)
                solver.decrease -= length * (solver.slope + 0.5 * length * curvature)
                return Exit.BOUNDARY, steps + 1
        if not 0.0 < curvature < math.inf:
            return Exit.CURVATURE, steps
        last = is_last is not None and is_last(solver, steps)
        solver.move()
        steps += 1
        if stop_on_stall:
            decreases.append(solver.decrease)
            if steps >= LEAST_WINDOW and _has_stalled(decreases):
                last = True
        if last or steps >= limit:
            return Exit.TRUNCATED, steps
        solver.turn()
    return Exit.CONVERGED, steps


def _has_stalled(decreases: list[float]) -> bool:
    window = max(LEAST_WINDOW, len(decreases) // WINDOW_DIVISOR)
    return decreases[-1] - decreases[-1 - window] < LEAST_PROGRESS * window * decreases[-1]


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
    limit = limit or min(STEPS_PER_VARIABLE * len(vector), MAX_STEPS)
    why, _ = truncated_cg(solver, limit, tolerance**2)
    return solver.step, None if why is Exit.CURVATURE else why is Exit.CONVERGED
