"""The Hessian by its products alone, solved by truncated conjugate gradients."""

import math
from collections.abc import Callable

from osculate.arrays.space import Vector
from osculate.curvature.rescaling import Rescaling
from osculate.linalg.krylov import ConjugateSolver, Operator, distance_to_sphere
from osculate.problems.problem import Point, Problem
from osculate.steps.model import masked_gradient
from osculate.steps.trust import QuadraticModel

Preconditioner = Callable[[Vector, Vector], Vector]  # (x, v) -> about H(x)⁻¹v
# The share of the squared residual that a solve may leave.
TIGHTEST, LOOSEST = 1e-6, 1e-2
CREEPING = 100  # Steps after which loose solves are suspected of missing a narrow valley.
SLOW = 10  # Products after which a better scale may save more than it costs.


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
        self.steps = 0
        automatic = preconditioner is None and metric is None
        patience = SLOW if automatic else math.inf
        self.rescaling = Rescaling(self.space, problem.hessian_product, patience)

    def reset(self, scale: Vector) -> None:
        super().reset(scale if self.metric is None else 1 / self.metric)
        self.informed, self.forcing = True, LOOSEST
        self.previous: Vector = None
        self.factor, self.diagonal = 1.0, self.scale  # The second is the scale times the first.
        # The last step solved for, and the curvature along it, which CG gives for free.
        self.solved: Vector = None
        self.solved_curvature = 0.0

    def prepare(self, point: Point, free: Vector | None) -> None:
        self.point, self.free = point, free

    def multiply(self, vector: Vector) -> Vector:
        image = self.problem.hessian_product(self.point, vector)
        return image if self.free is None else image * self.free

    def curvature(self, step: Vector) -> float:
        return self.solved_curvature if step is self.solved else super().curvature(step)

    def length(self, step: Vector) -> float:
        return math.sqrt(self.space.squared_length(step, self.scale))

    def precondition(self, vector: Vector) -> Vector:
        if self.preconditioner is None:
            return self.diagonal * vector
        image = self.preconditioner(self.point.x, vector)
        return image if self.free is None else image * self.free

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        dot, change = self.space.dot, masked_gradient(old, new, free, self.problem) - old.gradient
        self.scale = self.rescaling.revised(self.scale, new, free)
        curvature, squared = dot(new.x - old.x, change), dot(change, self.scale * change)
        if curvature > 0 and squared > 0:
            self.factor = curvature / squared
        self.diagonal = self.factor * self.scale
        # Solve as closely as the gradient has just fallen (Eisenstat and Walker 1996).
        gradient = old.gradient if free is None else old.gradient * free
        before = dot(gradient, scaled := self.scale * gradient)
        after = before + 2 * dot(scaled, change) + squared
        self.forcing = min(max(after / before, TIGHTEST), LOOSEST) if before > 0 else LOOSEST
        self.steps += 1
        if self.steps > CREEPING:
            self.forcing = TIGHTEST

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        self.prepare(point, free)
        step = self.damped(gradient, 0.0)[0]
        return step, self.space.dot(step, gradient)

    def _solve(self, solver: ConjugateSolver, radius: float) -> tuple[Vector, float]:
        """Run CG; return the step and the model's decrease. It stops at `radius`, if finite."""
        dot, target = self.space.dot, self.forcing * solver.remaining
        decreases = [solver.decrease]
        while len(decreases) <= self.limit and solver.remaining > 0:
            curvature, step, direction = solver.measure(), solver.step, solver.direction
            if radius < math.inf and curvature == curvature:
                weighted = direction / self.scale
                squares = self.length(step) ** 2, dot(step, weighted), dot(direction, weighted)
                edge = distance_to_sphere(*squares, radius)
                if curvature * edge <= -solver.slope:
                    gain = -edge * (solver.slope + 0.5 * edge * curvature)
                    return self.space.move(step, edge, direction), solver.decrease + gain
            if not 0 < curvature < math.inf:
                break
            self.rescaling.add(self.scale, direction, solver.image)
            solver.advance()
            decreases.append(solver.decrease)
            ill_scaled = len(decreases) > SLOW and self.rescaling.is_due
            if solver.remaining <= target or ill_scaled or has_levelled(decreases):
                break
        return solver.step, solver.decrease

    def within(self, gradient: Vector, radius: float) -> Vector:
        solver = ConjugateSolver(self.space, gradient, self.multiply, self.precondition)
        step, decrease = self._solve(solver, radius)
        self.solved, self.solved_curvature = step, -2 * (decrease + self.space.dot(step, gradient))
        return step

    def damped(self, gradient: Vector, damping: float) -> tuple[Vector, float]:
        dot = self.space.dot
        for _ in range(30):
            product = self._damped_product(damping)
            solver = ConjugateSolver(self.space, gradient, product, self.precondition)
            if self.previous is not None:
                solver.start_from(self.previous if self.free is None else self.previous * self.free)
            step, decrease = self._solve(solver, math.inf)
            if solver.image is None or not -math.inf < solver.curvature <= 0:
                break
            # CG met negative curvature: damp enough to mirror it.
            lowest = solver.curvature / self.length(solver.direction) ** 2 - damping
            damping = max(-2 * lowest, 2 * damping, 1e-12)
        self.solved = self.previous = step
        damped_curvature = -2 * (decrease + dot(step, gradient))
        self.solved_curvature = damped_curvature - damping * self.length(step) ** 2
        return step, damping

    def _damped_product(self, damping: float) -> Operator:
        weights = damping / self.scale
        return lambda vector: self.multiply(vector) + weights * vector


def has_levelled(decreases: list[float]) -> bool:
    """Say whether CG's recent steps added too little to the decrease (Martens 2010, 4.4)."""
    window = max(10, len(decreases) // 10)
    if len(decreases) <= window:
        return False
    return decreases[-1] - decreases[-1 - window] < 5e-4 * window * decreases[-1]
