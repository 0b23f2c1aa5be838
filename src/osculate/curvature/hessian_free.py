"""The Hessian by its products alone, solved by truncated conjugate gradients."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Self

from osculate.arrays.space import NUMPY, TINY, Vector
from osculate.curvature.rescaling import Rescaling
from osculate.linalg.fused import FusedSolver
from osculate.linalg.krylov import ConjugateSolver, Exit, distance_to_sphere, truncated_cg
from osculate.problems.problem import Point, Problem
from osculate.steps.damping import LEAST_SHIFT, offset_curvature
from osculate.steps.model import masked_gradient
from osculate.steps.trust import QuadraticModel

Preconditioner = Callable[[Vector, Vector], Vector]  # (x, v) -> about H(x)⁻¹v
# The forcing term: the share of the squared residual that a solve may leave.
MIN_FORCING, MAX_FORCING = 1e-6, 1e-2
# But a solve may leave this share of a negligible decrease, so long as it cuts the residual at all.
UNSOLVED_SHARE, LOOSEST_FORCING = 0.1, 0.5
MAX_LOOSE_STEPS = 100  # Steps after which loose solves are suspected of missing a narrow valley.
SLOW = 10  # Products after which a better scale may save more than it costs.
BREAK_GROWTH = 2  # Each break for that loses the Krylov space, so they come ever more rarely.
LONG_SOLVE = 15  # Products. The step of a shorter solve is not worth one more, as a first guess.
MAX_SOLVES = 30  # For one step. Each at least doubles the damping, so they span a factor of 10⁹.


class HessianFree(QuadraticModel):
    """Damped as in Martens 2010, or within a radius as in Steihaug 1983."""

    def __init__(
        self,
        problem: Problem,
        limit: int,
        preconditioner: Preconditioner | None = None,
        metric: Vector | None = None,
    ) -> None:
        super().__init__(problem)
        self.limit, self.preconditioner, self.metric = limit, preconditioner, metric
        self.steps = self.products = 0  # The second counts those of the last solve.
        self.next_break = 0  # The products after which a solve may again end for a better scale.
        automatic = preconditioner is None and metric is None
        patience = SLOW if automatic else math.inf
        self.rescaling = Rescaling(self.space, problem.hessian_product, patience)

    def reset(self, scale: Vector) -> None:
        super().reset(scale if self.metric is None else 1 / self.metric)
        self.informed, self.forcing = True, MAX_FORCING
        self.previous: Vector = None
        self.compliance = 0.0  # The most that a solve has gained for a unit of squared residual.
        self.factor, self.diagonal = 1.0, self.scale  # The second is the scale times the first.
        # The last step solved for, and the curvature along it, which CG gives for free.
        self.solved: Vector = None
        self.solved_curvature = 0.0

    def prepare(self, point: Point, free: Vector | None) -> None:
        self.point, self.free = point, free

    def copy(self) -> Self:
        return copy.copy(self)

    def multiply(self, vector: Vector) -> Vector:
        image = self.problem.hessian_product(self.point, vector)
        return self.space.masked(image, self.free)

    def curvature(self, step: Vector) -> float:
        return self.solved_curvature if step is self.solved else super().curvature(step)

    def length(self, step: Vector) -> float:
        return math.sqrt(self.space.squared_length(step, self.scale))

    def precondition(self, vector: Vector) -> Vector:
        if self.preconditioner is None:
            return self.diagonal * vector
        image = self.preconditioner(self.point.x, vector)
        return self.space.masked(image, self.free)

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        dot, change = self.space.dot, masked_gradient(old, new, free, self.problem) - old.gradient
        self.scale = self.rescaling.revised(self.scale, new, free)
        curvature = dot(new.x - old.x, change)
        squared = self.space.weighted_dot(change, self.scale, change)
        if curvature > 0 and squared > 0:
            self.factor = curvature / squared
        self.diagonal = self.factor * self.scale
        # Solve as closely as the gradient has just fallen (Eisenstat and Walker 1996).
        gradient = self.space.masked(old.gradient, free)
        before = self.space.weighted_dot(gradient, self.scale, gradient)
        after = before + 2 * self.space.weighted_dot(gradient, self.scale, change) + squared
        self.forcing = (
            min(max(after / before, MIN_FORCING), MAX_FORCING) if before > 0 else MAX_FORCING
        )
        self.steps += 1
        if self.steps > MAX_LOOSE_STEPS:
            self.forcing = MIN_FORCING

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        self.prepare(point, free)
        step = self.damped(gradient, 0.0)[0]
        return step, self.space.dot(step, gradient)

    def within(self, gradient: Vector, radius: float) -> Vector:
        solver = ConjugateSolver(self.space, gradient, self.multiply, self.precondition)
        self._solve(solver, gradient, radius)
        return solver.step

    def damped(self, gradient: Vector, damping: float) -> tuple[Vector, float]:
        guess = None if self.previous is None else self.space.masked(self.previous, self.free)
        for _ in range(MAX_SOLVES):
            solver = self._damped_solver(gradient, damping / self.scale, guess)
            why = self._solve(solver, gradient, math.inf)
            if not (why is Exit.CURVATURE and -math.inf < solver.curvature <= 0):
                break
            curvature = solver.curvature / max(self.length(solver.direction) ** 2, TINY)
            damping = max(offset_curvature(damping, curvature), LEAST_SHIFT)
        self.previous = solver.step if self.products >= min(LONG_SOLVE, self.limit) else None
        self.solved_curvature -= damping * self.length(solver.step) ** 2
        return solver.step, damping

    def _solve(self, solver: ConjugateSolver, gradient: Vector, radius: float) -> Exit:
        """Run CG, within `radius` if that is finite, and note the curvature along its step."""
        first, forcing = solver.remaining, self.forcing
        if (most_gain := self.compliance * first) > 0:
            needless = UNSOLVED_SHARE * self.negligible(self.point.value) / most_gain
            forcing = max(forcing, min(needless, LOOSEST_FORCING))
        before = solver.decrease
        why, self.products = truncated_cg(
            solver,
            self.limit,
            forcing,
            stop_on_stall=True,
            to_boundary=partial(self._to_boundary, radius) if radius < math.inf else None,
            is_last=self._learn_scale,
        )
        if first > 0:
            self.compliance = max(self.compliance, (solver.decrease - before) / first)
        self.solved = solver.step
        self.solved_curvature = -2 * (solver.decrease + self.space.dot(solver.step, gradient))
        return why

    def _to_boundary(self, radius: float, step: Vector, direction: Vector) -> float:
        dot, weighted = self.space.dot, direction / self.scale
        squared = self.length(step) ** 2
        return distance_to_sphere(squared, dot(step, weighted), dot(direction, weighted), radius)

    def _learn_scale(self, solver: ConjugateSolver, steps: int) -> bool:
        """Take in a direction of CG, and say whether the solve should end for a better scale."""
        self.rescaling.add(solver.direction, solver.image, solver.curvature)
        seen = self.rescaling.seen
        if is_last := steps + 1 >= SLOW and self.rescaling.is_due and seen >= self.next_break:
            self.next_break = BREAK_GROWTH * seen
        return is_last

    def _damped_solver(self, gradient: Vector, shift: Vector, guess: Vector) -> ConjugateSolver:
        if self.space is NUMPY and self.preconditioner is None:
            return FusedSolver(gradient, self.multiply, shift, self.diagonal, guess)

        def product(vector: Vector) -> Vector:
            return self.space.add_weighted(self.multiply(vector), shift, vector)

        return ConjugateSolver(self.space, gradient, product, self.precondition, guess)
