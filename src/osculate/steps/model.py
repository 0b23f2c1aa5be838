"""The two halves of a method: a curvature model (which way) and a step control (how far)."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self

from osculate.arrays.space import Array, Vector
from osculate.problems.problem import Point, Problem

# In multiples of the function's noise: the difference of two values is uncertain by the first, and
# is known to two digits from the second on.
NOISE_SPREAD, SIGNIFICANT = 2.0, 100.0
WOLFE_C2 = 0.9  # The usual one where the model sets the length (Nocedal and Wright, 3.1).


class Model(ABC):
    """An estimate of the Hessian. Its gradients are zero on variables that a bound holds."""

    # The line search stops once the slope has fallen to this share of its first value.
    wolfe_c2 = WOLFE_C2
    # A variable that reaches its bound within this share of a step is treated as active.
    active_margin = 0.02
    # Whether a step of length one is more than a guess.
    informed = False
    # What a checkpoint holds, as key: attribute. The keys are a file format and never change.
    SAVED: ClassVar[dict[str, str]] = {"scale": "scale", "informed": "informed"}

    def __init__(self, problem: Problem) -> None:
        self.problem, self.space = problem, problem.space
        # From a value, the decrease that would not be worth a step. The run sets it.
        self.negligible: Callable[[float], float] = lambda value: 0.0

    def reset(self, scale: Vector) -> None:
        """Forget everything, and take diag(scale) as the inverse Hessian."""
        self.scale, self.informed = scale, False

    @abstractmethod
    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        """Return the step to the model's minimum, and its product with `gradient`."""

    def precondition(self, vector: Vector) -> Vector:
        """Apply a positive definite estimate of the inverse Hessian."""
        return self.scale * vector

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        """Learn from a step. `expected` is the curvature sᵀBs that was assumed, or 0 if unknown."""
        return

    def shrink(self, factor: float) -> None:
        """Shorten every step, if `update` would not do so itself."""
        return

    def learn(self, point: Point, probe: Point, free: Vector | None) -> None:
        """Learn from a nearby point that is not moved to."""
        return

    def prepare(self, point: Point, free: Vector | None) -> None:
        """Centre the model on `point`, if it takes its curvature from there."""
        return

    def copy(self) -> Self:
        """Return a model that can `learn` and `prepare` without changing this one."""
        return self

    def dense_hessian(self, point: Point, free: Vector | None) -> Array | None:
        """Return the Hessian itself, if the model works with it as a NumPy array."""
        return None

    def negative_curvature(self, point: Point, free: Vector | None) -> Vector | None:
        """Return a direction in which the function curves down, if the model knows one."""
        return None


class Control(ABC):
    """Turns a model into the next point."""

    # Returns a step from a point, given its gradient and free mask, and the step's slope.
    propose: Callable[[Point, Vector, Vector | None], tuple[Vector, float]]

    @abstractmethod
    def take(
        self, point: Point, gradient: Vector, free: Vector | None, step: Vector, slope: float
    ) -> Point | None:
        """Return a better point, trying `step` first, or None if there is none to be found."""

    def reset(self) -> None:
        """Forget how far the model could be trusted."""
        return


def masked_gradient(old: Point, new: Point, free: Vector | None, problem: Problem) -> Vector:
    """Return the new gradient, with the old entries where a bound held the variable.

    A model that sees no change there learns the Hessian of the free variables alone.
    """
    if free is None:
        return new.gradient
    return problem.space.choose(free, new.gradient, old.gradient)
