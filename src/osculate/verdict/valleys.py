"""Look far along the flattest direction that a survey found, where its probes do not reach."""

import math
from functools import cached_property, partial

from osculate.arrays.space import Vector
from osculate.linalg.krylov import ConjugateSolver, Operator
from osculate.problems.problem import Point
from osculate.steps.line_search import search
from osculate.verdict.survey import Survey

CORRECTIONS = 10


class Valley:
    """`point` is that of the survey, or a short step from it."""

    def __init__(self, survey: Survey, point: Point) -> None:
        self.survey, self.point = survey, point
        self.problem, self.space = survey.problem, survey.space
        self.spans = self.problem.spans(point.x)

    @cached_property
    def course(self) -> Vector:
        """The flattest direction, as long as moves some variable by its span."""
        return self.survey.flattest / self.space.largest(self.survey.flattest / self.spans)

    @cached_property
    def bend(self) -> float:
        """The curvature along `course`, as the survey measured it."""
        return self.survey.softness * self.space.largest(self.course / self.survey.sizes) ** 2

    @cached_property
    def weights(self) -> Vector:
        weights = self.course / self.spans**2
        return weights / self.space.dot(weights, self.course)

    def share(self, step: Vector) -> float:
        """Return the multiple of `course` that is nearest to `step`."""
        return self.space.dot(step, self.weights)

    def rise(self, step: Vector) -> float:
        """Return the rise over a step, as far as bounds let it go; NaN if that is hardly at all."""
        x, here = self.problem.inside(self.point.x + step), self.point.x
        if (abs(x - here) < 0.1 * abs((here + step) - here)).any():
            return math.nan
        return self.problem.value(x) - self.point.value

    def floor_beside(self, step: Vector, goal: float) -> Point:
        """Take a step, which may climb the valley's side; then descend across it, to `goal`."""
        problem, model, free = self.problem, self.survey.model, self.survey.free
        far = problem.evaluate(self.problem.inside(self.point.x + step))
        for correction in range(CORRECTIONS):
            if far.gradient is None or not far.value > goal:
                break
            # Noise along the valley can spoil the model, so the plain gradient is tried too.
            ways: list[Operator] = [model.precondition, self._plain]
            if not self.survey.is_noisy:  # Dearer, so it leads only once the others prove slow.
                ways.insert(len(ways) if correction < 3 else 0, partial(self._newton, far))
            lower = next(filter(None, (self._across(far, way, goal) for way in ways)), None)
            if lower is None:
                break
            model.learn(far, lower, free)
            far = lower
        return far

    def _plain(self, pull: Vector) -> Vector:
        move = pull * self.spans**2
        return move - self.share(move) * self.course

    def _newton(self, far: Point, pull: Vector) -> Vector:
        """Solve with the curvature across the valley at `far`, which no model has learned."""
        product = partial(self.problem.differenced_product, far)
        solver = ConjugateSolver(self.space, -pull, product, self._plain)
        for _ in range(min(len(pull) - 1, CORRECTIONS)):
            if not (solver.remaining > 0 and 0 < solver.measure() < math.inf):
                break
            solver.advance()
        return solver.step

    def _across(self, far: Point, precondition: Operator, goal: float) -> Point | None:
        """Return a point beside `far` that is a good part of the way down to `goal`."""
        dot, free, gap = self.space.dot, self.survey.free, far.value - goal
        down = -precondition(far.gradient - dot(far.gradient, self.course) * self.weights)
        down = (down - self.share(down) * self.course) * (1 if free is None else free)
        if not -math.inf < (slope := dot(down, far.gradient)) < 0:
            return None
        length = min(2 * gap / -slope, 0.3 / self.space.largest(down / self.spans))
        lower = search(self.problem, far, length * down, length * slope, 0.1)[0]
        return lower if lower and lower.value < far.value - 0.1 * gap else None

    def lower_point(self) -> Point | None:
        """Return a clearly lower point, if there is one that noise hid from the derivatives."""
        value, goal = self.point.value, self.point.value - 2 * self.survey.noise
        for length in () if self.survey.flattest is None else (0.03, 0.2):
            sides = [self.floor_beside(way * self.course, goal) for way in (length, -length)]
            ahead, behind = (side.value - value for side in sides)
            # A parabola through the three may dip between them.
            share = 0.5 * (behind - ahead) / (ahead + behind) if min(ahead, behind) > 0 else 0.0
            if 0.25 * share * (behind - ahead) > value - goal:
                sides.append(self.floor_beside(share * length * self.course, goal))
            for side in sides:
                if side.value <= goal:
                    return side
        return None
