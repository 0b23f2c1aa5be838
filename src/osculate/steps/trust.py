"""Step controls that restrain the model itself, by a radius or by damping, and then test it."""

import math
from abc import abstractmethod

from osculate.arrays.space import Vector
from osculate.problems.problem import Point
from osculate.steps.damping import DampingRule, next_damping, next_radius
from osculate.steps.line_search import search
from osculate.steps.model import NOISE_SPREAD, SIGNIFICANT, WOLFE_C2, Control, Model

MAX_REJECTIONS = 60  # Each about halves the step, so these take it below the rounding of x.
MIN_DAMPING = 1e-30  # Above zero, from which no factor could raise it again.


class QuadraticModel(Model):
    """A model that can minimize itself within a radius, or with damping, in its own metric."""

    active_margin = 0.05  # Its steps are more than guesses, so they are believed further ahead.

    @abstractmethod
    def multiply(self, vector: Vector) -> Vector:
        """Return the Hessian times `vector`."""

    @abstractmethod
    def length(self, step: Vector) -> float:
        """Return the length of `step` in the model's metric."""

    @abstractmethod
    def within(self, gradient: Vector, radius: float) -> Vector:
        """Return the best step that is no longer than `radius`."""

    @abstractmethod
    def damped(self, gradient: Vector, damping: float) -> tuple[Vector, float]:
        """Return the damped step, and the damping, raised if the model needed more."""

    def curvature(self, step: Vector) -> float:
        return self.space.dot(step, self.multiply(step))


class RatioTest(Control):
    """Accept a step if the function follows the model; else restrain the model and try again."""

    # How many halvings of a rejected step to try before solving for a new one.
    backtracks = 0

    def __init__(self, model: QuadraticModel) -> None:
        self.model, self.problem = model, model.problem
        self.reset()

    @abstractmethod
    def adjust(self, step: Vector, gain: float, failures: int) -> None:
        """Follow the gain ratio of `step`."""

    def take(
        self, point: Point, gradient: Vector, free: Vector | None, step: Vector, slope: float
    ) -> Point | None:
        for failures in range(MAX_REJECTIONS):
            trial, gain = self._test(point, step)
            self.adjust(step, gain, failures)
            for halvings in range(1, self.backtracks + 1):
                if gain > 0:
                    break
                trial, gain = self._test(point, step * 0.5**halvings)
            if gain > 0:
                trial = self._extend(point, trial)
                self.model.update(point, trial, free, 0.0)
                return trial
            if -slope <= self.problem.noise(point.value) or not (trial.x != point.x).any():
                break
            step, slope = self.propose(point, gradient, free)
        return None

    def _extend(self, point: Point, trial: Point) -> Point:
        """If the function curves down along the step, search on: no model says how far to go."""
        dot, step = self.problem.space.dot, trial.x - point.x
        end = dot(trial.gradient, step)
        if not end < dot(point.gradient, step) < 0:
            return trial
        return search(self.problem, trial, step, end, WOLFE_C2)[0] or trial

    def _test(self, point: Point, step: Vector) -> tuple[Point, float]:
        """Return the point at the end of `step`, and the gain ratio there."""
        problem, dot = self.problem, self.problem.space.dot
        x = point.x + step
        if problem.box is not None:
            x, along = problem.box.move(point.x, 1.0, step)
            step = step if along is step else x - point.x
        slope = dot(point.gradient, step)
        predicted = -slope - 0.5 * self.model.curvature(step)
        if not predicted > 0:
            return Point(x, math.nan, None), math.nan
        noise = problem.noise(point.value)
        trial = problem.evaluate(x, point.value + NOISE_SPREAD * noise)
        if trial.gradient is None or not math.isfinite(end := dot(trial.gradient, step)):
            return trial, math.nan
        achieved = point.value - trial.value
        if (
            abs(achieved) <= noise and predicted <= SIGNIFICANT * noise
        ):  # Only slopes can be believed.
            achieved = -0.5 * (slope + end)
        return trial, achieved / predicted


class TrustRegion(RatioTest):
    """Keep steps within a radius (Nocedal and Wright, algorithm 4.1)."""

    def __init__(
        self, model: QuadraticModel, first: float = math.nan, largest: float = math.inf
    ) -> None:
        self.first, self.largest = first, largest
        super().__init__(model)

    def reset(self) -> None:
        self.radius = self.first

    def propose(self, point: Point, gradient: Vector, free: Vector | None) -> tuple[Vector, float]:
        model = self.model
        model.prepare(point, free)
        if not 0 < self.radius < math.inf:
            self.radius = min(model.length(self.problem.lengths), self.largest)
        step = model.within(gradient, self.radius)
        return step, model.space.dot(step, gradient)

    def adjust(self, step: Vector, gain: float, failures: int) -> None:
        self.radius = min(next_radius(self.radius, self.model.length(step), gain), self.largest)


class Damping(RatioTest):
    """Add λ times the metric to the Hessian (Levenberg 1944, Marquardt 1963)."""

    def __init__(
        self, model: QuadraticModel, rule: DampingRule, first: float, backtracks: int = 0
    ) -> None:
        self.rule, self.first, self.backtracks = rule, first, backtracks
        super().__init__(model)

    def reset(self) -> None:
        self.damping = self.first

    def propose(self, point: Point, gradient: Vector, free: Vector | None) -> tuple[Vector, float]:
        self.model.prepare(point, free)
        step, self.damping = self.model.damped(gradient, self.damping)
        return step, self.model.space.dot(step, gradient)

    def adjust(self, step: Vector, gain: float, failures: int) -> None:
        curvature = 0.0
        if not gain > 0 and (squared := self.model.length(step) ** 2) > 0:
            curvature = self.model.curvature(step) / squared
        damping = next_damping(self.rule, self.damping, gain, failures, curvature)
        self.damping = max(damping, MIN_DAMPING)
