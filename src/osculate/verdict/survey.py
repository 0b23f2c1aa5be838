"""Look around a supposed minimum with the function's own curvature, not the model's.

A model can take a point for a minimum because it overrates the curvature in a direction that it
never explored. Conjugate gradients on differences of gradients find the true Newton step, and a
second run from a random start looks for a way down that the gradient does not show.
"""

import math

from osculate.arrays.space import Vector
from osculate.linalg.krylov import ConjugateSolver
from osculate.problems.problem import Point
from osculate.steps.model import Model
from osculate.verdict.stopping import Stopping

MOST_PROBES = 200
RANDOM_PROBES = 6


class Survey:
    """What probes around one point have shown."""

    diagonal: Vector = None  # A preconditioner in place of the model.

    def __init__(
        self, model: Model, stopping: Stopping, point: Point, gradient: Vector, free: Vector | None
    ) -> None:
        self.model, self.stopping, self.point = model, stopping, point
        self.problem, self.space = model.problem, model.space
        self.gradient, self.free = gradient, free
        self.size = len(gradient) if free is None else int(free.sum())
        self.sizes = self.problem.sizes(point.x)
        self.noise = self.problem.noise(point.value)
        self.worth = max(self.noise, stopping.tolerance(point.value))
        # Whether noise, more than rounding, limits the accuracy and blurs the gradient.
        rounding = 1e3 * self.problem.precision * abs(point.value)
        self.is_noisy = self.worth == self.noise > rounding and not self.problem.exact_gradient
        self.step: Vector = None  # The Newton step.
        self.decrease = 0.0
        self.complete = True  # Whether nothing else is left of the gradient.
        self.downward: Vector = None  # A direction whose curvature is not positive.
        self.blocked = False  # Whether the solve ended with much of the slope unexplained.
        self.partial = False  # Whether it left most of the slope, though noise may explain that.
        self.slight = False  # Whether that is too little to fail the run for.
        self.curved = self.suspect = self.undefined = False
        self.stiffness = 0.0  # The greatest curvature seen, in the variables' own sizes.
        # Each variable's part in the curvatures seen. Among very many, a few may well be idle.
        self.effects: Vector = 0 * self.sizes if self.size <= MOST_PROBES else None
        # The flattest direction probed, and its curvature in the variables' own sizes.
        self.flattest: Vector = None
        self.softness = math.inf
        self.expected = 0.0

    def find_newton_step(self) -> None:
        solver = ConjugateSolver(self.space, self.gradient, self._product, self._precondition)
        first, precision = solver.remaining, self.problem.precision
        # To first order, no move within the variables' own sizes gains more than the leverage.
        leverage = least = whole = self.space.dot(abs(self.gradient), self.sizes)
        # Among many variables, a move gains only about 1/√n of that.
        small = 1e4 * min(math.sqrt(self.size), 30) * self.stopping.negligible(self.point.value)
        harmless = max(small, self.noise, 1e-6 * whole)
        for _ in range(min(self.size + self.size // 2 + 1, MOST_PROBES)):
            if leverage <= max(harmless, precision * self.stiffness) or not self._advance(solver):
                break
            leverage = self.space.dot(abs(solver.residual), self.sizes)
            least = min(least, leverage)
            if solver.decrease > 1e3 * self.worth and solver.remaining < 1e-4 * first:
                break
        else:
            self.complete = self.size < MOST_PROBES // 2
        # Even against the stiffest curvature, a larger leverage would gain more than the noise.
        hidden = max(math.sqrt(self.noise * self.stiffness), 10 * precision * self.stiffness)
        self.blocked = least > max(harmless, 1e-2 * whole, 10 * hidden)
        self.partial = least > max(harmless, 0.1 * whole)
        self.slight = least <= 100 * small
        self.step, self.decrease = solver.step, solver.decrease
        if leverage <= harmless and solver.remaining > 0:  # The model's own step is the best guess.
            self.step = self.step - self._precondition(solver.residual)

    def inexact_newton_step(self, forcing: float) -> Vector:
        """Return a step that leaves this share of the gradient, whatever it gains in value."""
        solver = ConjugateSolver(self.space, self.gradient, self._product, self._precondition)
        enough = forcing**2 * self.space.dot(self.gradient, self.gradient)
        for _ in range(min(2 * self.size, MOST_PROBES)):
            if not (self._advance(solver) and self.space.dot(*[solver.residual] * 2) > enough):
                break
        return solver.step

    def without_model(self) -> "Survey":
        """Solve again with no help from the model, which a singular Hessian can mislead."""
        other = Survey(self.model, self.stopping, self.point, self.gradient, self.free)
        other.diagonal = self.sizes**2 / (max(self.stiffness, abs(self.point.value)) or 1.0)
        other.find_newton_step()
        other.find_way_down()
        return other

    def find_way_down(self) -> None:
        if self.downward is not None:
            return
        solver = ConjugateSolver(self.space, self._random(), self._product, self._precondition)
        first = solver.remaining
        for _ in range(min(self.size, RANDOM_PROBES)):
            if not self._advance(solver) or solver.remaining < 0.01 * first / self.size:
                break

    def overlong(self) -> Vector | None:
        """Mark the variables whose sizes were guessed far too long, if there are any.

        Steps would seem negligible beside such sizes, and probes would not stay near the point.
        """
        first, value = self.stopping.first, self.point.value
        # Above this, the shortest probe changes a slope by a fair part of the value's own range.
        most = max(abs(first), abs(value)) * 0.02 / math.sqrt(self.problem.precision)
        guessed = self.sizes > 10 * abs(self.point.x) if self.stiffness > most else None
        if guessed is None or not (value < first and guessed.any()):
            return None
        effects = self.effects
        if effects is None:
            direction = self._random() * self.problem.lengths * self.sizes
            effects = abs(self.problem.differenced_product(self.point, direction)) * self.sizes
        marked = guessed & (effects > most)
        marked = marked if self.free is None else marked & self.free
        return marked if marked.any() else None

    def note_curvature(self, direction: Vector, image: Vector, whole: float = 0.0) -> None:
        """Keep the flattest direction. `whole` is the multiple that is as long as the variables."""
        whole = whole or 1 / (self.space.largest(direction / self.sizes) or math.nan)
        if (bend := whole * abs(whole * self.space.dot(image, direction))) < self.softness:
            self.flattest, self.softness = direction, bend

    def _random(self) -> Vector:
        vector = self.space.random(len(self.gradient), 1) / self.problem.lengths
        return vector if self.free is None else vector * self.free

    def _precondition(self, vector: Vector) -> Vector:
        image = self.model.precondition(vector) if self.diagonal is None else self.diagonal * vector
        return image if self.free is None else image * self.free

    def _advance(self, solver: ConjugateSolver) -> bool:
        if not 0 < solver.remaining < math.inf:
            return False
        self.expected = solver.remaining
        curvature = solver.measure()
        if not math.isfinite(curvature):
            self.undefined = True
        elif curvature <= 0:
            self.downward = solver.direction
        else:
            self.curved = True
            solver.advance()
        return 0 < curvature < math.inf

    def _product(self, direction: Vector) -> Vector:
        """Probe far enough to rise above the noise, and no further."""
        problem, point, largest = self.problem, self.point, self.space.largest
        shortest = 1 / problem.resolutions(point.x, direction)
        whole = 1 / largest(direction / self.sizes)
        length = max(shortest, min(math.sqrt(1e4 * self.noise / self.expected), 1e-3 * whole))
        trial, length, image = problem.probe(point, direction, length)
        image = image if self.free is None else image * self.free
        if self.effects is not None:
            self.effects += whole * abs(image) * self.sizes
            self.note_curvature(direction, image, whole)
        self.stiffness = max(self.stiffness, whole * self.space.dot(abs(image), self.sizes))
        if length and trial.gradient is not None:
            self._compare(trial)
            self.model.learn(point, trial, self.free)
        return image

    def _compare(self, trial: Point) -> None:
        """Check the rise in value against the trapezoid rule on the two slopes."""
        step, dot = trial.x - self.point.x, self.space.dot
        start, end = dot(self.point.gradient, step), dot(trial.gradient, step)
        excess = trial.value - self.point.value - 0.5 * (start + end)
        if abs(excess) > 0.3 * abs(end - start) + 10 * self.noise and self.problem.exact_gradient:
            self.suspect = True
