"""Measure the function's own curvature at a point, by conjugate gradients on gradient differences.

A model can take a point for a minimum because it overrates the curvature in a direction that it
never explored. One solve finds the true Newton step. A second, from a random start, looks for a
way down that the gradient does not show.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from osculate.arrays.space import Vector
from osculate.derivatives.noise import cancellation
from osculate.linalg.krylov import ConjugateSolver, Operator
from osculate.problems.problem import Point, Problem

MOST_PROBES = 200
# A probe should raise the value by this many noises, and move no variable by more than this share.
PROBE_RISE, LONGEST_PROBE = 1e4, 1e-3
# Values and slopes disagree beyond this share of the change in slope, and this many noises.
SLOPE_ERROR, VALUE_ERROR = 0.3, 10.0
# Sizes are too long if the shortest probe changes a slope by this share of the value's range. They
# are then cut by this factor, if they are that much longer than the variable itself.
OVERLONG, SHORTENING = 0.02, 10.0
# Over this many of the shortest Newton steps, a parabola rises 5,000 times as much as its tangent.
# Under the second multiple, the curvature was a kink.
KINK_STRIDE, KINK_RISE = 1e4, 30.0
RANDOM_LEFT = 0.01  # A random solve has met every direction once this share of one is left.


class NewtonStep(NamedTuple):
    step: Vector
    decrease: float
    # To first order, no move within the variables' sizes gains more than the leverage, Σ|g|·size.
    leverage: float  # The least that was left during the solve.


def contradicts_slopes(problem: Problem, old: Point, new: Point, stiffness: float) -> bool:
    """Check the rise in value against the trapezoid rule on the two slopes, if they are exact."""
    if not problem.exact_gradient:
        return False
    step, dot = new.x - old.x, problem.space.dot
    start, end = dot(old.gradient, step), dot(new.gradient, step)
    excess = new.value - old.value - 0.5 * (start + end)
    noise = problem.noise(old.value) + cancellation(problem.precision, old.value, stiffness)
    return abs(excess) > SLOPE_ERROR * abs(end - start) + VALUE_ERROR * noise


class Probes:
    """What probes around one point have shown. They move only the variables in `free`."""

    def __init__(
        self,
        problem: Problem,
        point: Point,
        free: Vector | None,
        learn: Callable[[Point, Point, Vector | None], None] | None = None,
    ) -> None:
        """`learn` is told of each probe, so that a model can improve as the solve goes."""
        self.problem, self.space, self.point = problem, problem.space, point
        self.free, self.learn = free, learn
        self.gradient = self.masked(point.gradient)
        self.count = len(point.x) if free is None else self.space.count_nonzero(free)
        self.sizes = problem.sizes(point.x)
        self.whole = self.leverage(self.gradient)
        self.downward: Vector = None  # A direction whose curvature is not positive.
        self.is_curved = self.is_suspect = self.is_undefined = self.has_stiffness = False
        # Curvatures are in the variables' sizes: the greatest seen, and each variable's part.
        self.stiffness = 0.0
        self.effects: Vector = 0 * self.sizes if self.count <= MOST_PROBES else None
        self.flattest: Vector = None
        self.softness = math.inf  # The curvature along `flattest`.
        self.seen_softness = math.inf  # The same by the probe alone, which may overrate it.
        self.expected = 0.0  # That along the next probe, as the preconditioner has it.

    def leverage(self, gradient: Vector) -> float:
        return self.space.dot(abs(gradient), self.sizes)

    def newton_step(
        self, precondition: Operator, is_enough: Callable[[NewtonStep], bool], limit: int
    ) -> NewtonStep:
        solver = self._solver(self.gradient, precondition)
        found = NewtonStep(solver.step, 0.0, self.whole)
        # With inexact products, n steps are not quite enough.
        for _ in range(min(self.count + self.count // 2 + 1, limit)):
            if is_enough(found) or not self._advance(solver):
                break
            least = min(found.leverage, self.leverage(solver.residual))
            found = NewtonStep(solver.step, solver.decrease, least)
        if is_enough(found) and solver.remaining > 0:  # The model's own step is the best guess.
            rest = self.masked(precondition(solver.residual))
            return found._replace(step=found.step - rest)
        return found

    def explore(self, precondition: Operator, limit: int) -> None:
        """Probe at random, until every direction has shown curvature."""
        solver = self._solver(self.random(), precondition)
        enough = RANDOM_LEFT * self._squared(solver.residual) / max(self.count, 1)
        problem = self.problem
        # With exact slopes the limit is on calls, of which a probe in a corner takes two.
        last_call = problem.evaluations + (limit if problem.exact_gradient else math.inf)
        for _ in range(min(self.count, limit)):
            before = problem.evaluations
            if not self._advance(solver) or self._squared(solver.residual) < enough:
                break
            if problem.evaluations + (problem.evaluations - before) > last_call:
                break

    def _squared(self, gradient: Vector) -> float:
        scaled = gradient * self.problem.lengths
        return self.space.dot(scaled, scaled)

    def measure_stiffness(self) -> None:
        """Probe with no preconditioner, since a good one steers clear of the stiff directions."""
        if not self.has_stiffness and (effects := self._random_effects()) is not None:
            self.has_stiffness = True
            self.stiffness = max(self.stiffness, self.space.total(effects))
            if self.effects is not None:
                self.effects = self.space.xp.maximum(self.effects, effects)

    def _random_effects(self) -> Vector | None:
        move = self.masked(self.space.random(len(self.sizes), 1) * self.sizes)
        if self.problem.resolutions(self.point.x, move) * LONGEST_PROBE < 1:
            return None
        effects = abs(self.masked(self.problem.differenced_product(self.point, move))) * self.sizes
        return effects if self.space.largest(effects) < math.inf else None

    def shorter_lengths(self, first: float) -> Vector | None:
        """Return new lengths, if some were guessed far too long.

        Steps would seem negligible beside such sizes, and probes would not stay near the point.
        """
        problem, value = self.problem, self.point.value
        most = max(abs(first), abs(value)) * OVERLONG / math.sqrt(problem.precision)
        if not (self.stiffness > most and value < first and problem.revisions_left):
            return None
        guessed = self.sizes > SHORTENING * abs(self.point.x)
        effects = self._random_effects() if self.effects is None and guessed.any() else self.effects
        if effects is None or not (marked := guessed & (effects > most)).any():
            return None
        return self.space.xp.where(marked, self.sizes / SHORTENING, problem.lengths)

    @cached_property
    def is_at_kink(self) -> bool:
        """A jump in slope passes for a huge curvature, but the value then rises only linearly."""
        length = KINK_STRIDE * self.whole / (self.stiffness or math.inf)
        if not 0 < length < LONGEST_PROBE:
            return False
        problem, point = self.problem, self.point
        uphill = self.space.xp.sign(self.gradient) * self.sizes
        rise = problem.value(problem.inside(point.x + length * uphill)) - point.value
        return rise < KINK_RISE * self.whole * length

    def by_metric(self, vector: Vector) -> Vector:
        """Precondition with no help from the model, which a singular Hessian can mislead."""
        return vector * self.sizes**2 / (max(self.stiffness, abs(self.point.value)) or 1.0)

    def random(self) -> Vector:
        """Return a random slope whose way down leads off the bounds."""
        slope, box = self.space.random(len(self.sizes), 1) / self.problem.lengths, self.problem.box
        if box is not None:
            x, where = self.point.x, self.space.xp.where
            slope = where(x == box.lower, -abs(slope), where(x == box.upper, abs(slope), slope))
        return self.masked(slope)

    def masked(self, vector: Vector) -> Vector:
        return self.space.masked(vector, self.free)

    def if_free(self, marks: Vector) -> Vector:
        return marks if self.free is None else marks & self.free

    def _solver(self, gradient: Vector, precondition: Operator) -> ConjugateSolver:
        return ConjugateSolver(
            self.space, gradient, self._product, lambda vector: self.masked(precondition(vector))
        )

    def _advance(self, solver: ConjugateSolver) -> bool:
        if not 0 < solver.remaining < math.inf:
            return False
        self.expected = solver.remaining
        curvature = solver.measure()
        if not math.isfinite(curvature):
            self.is_undefined = True
        elif curvature <= 0:
            self.downward = solver.direction
        else:
            self.is_curved = True
            solver.advance()
        return 0 < curvature < math.inf

    def _product(self, direction: Vector) -> Vector:
        """Probe far enough to rise above the noise, and no further."""
        problem, point, space = self.problem, self.point, self.space
        if not 0 < (reach := space.largest(direction / self.sizes)) < math.inf:
            return direction * math.nan
        shortest, whole = 1 / problem.resolutions(point.x, direction), 1 / reach
        clear = math.sqrt(PROBE_RISE * problem.noise(point.value) / self.expected)
        length = max(shortest, min(clear, LONGEST_PROBE * whole))
        trial, length, image = problem.probe(point, direction, length)
        image = self.masked(image)
        if self.effects is not None:
            self.effects += whole * abs(image) * self.sizes
            bend = seen = whole * abs(whole * space.dot(image, direction))
            if clear > LONGEST_PROBE * whole:  # So long a probe climbs the side of a curved valley.
                bend = min(bend, whole * (whole * self.expected))
            if bend < self.softness:
                self.flattest, self.softness, self.seen_softness = direction, bend, seen
        if abs(length) <= whole:  # A faint variable's differences go too far to show a curvature.
            self.stiffness = max(self.stiffness, whole * self.leverage(image))
        if length and trial.gradient is not None:
            self.is_suspect |= contradicts_slopes(problem, point, trial, self.stiffness)
            if self.learn is not None:
                self.learn(point, trial, self.free)
        return image
