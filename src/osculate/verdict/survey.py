"""What is known around a point of `minimize`: the curvature seen, and the changes that matter."""

import math

from osculate.arrays.space import Vector
from osculate.derivatives.noise import cancellation
from osculate.problems.metric import LEAST_SIZE
from osculate.problems.problem import NEAR_ZERO, Point, is_near_zero
from osculate.steps.model import Model
from osculate.verdict.probes import Probes
from osculate.verdict.site import COARSE, weak_curvature
from osculate.verdict.stopping import VALUE_TOLERANCE, Stopping
from osculate.verdict.trail import Trail

VANISHING_SHARE = 0.03  # Of a value that is heading for zero: a change that does not matter.
UNSEEN_STIFFNESS = 1e8  # The most by which the fall may stand in for the curvature that was seen.
SLIGHT_FALL = 1e-2  # Of the value. A run that gains less may only have slid into a level valley.
FEWEST_PROBES, CALLS_PER_PROBE = 3, 12  # A rationed look gets these, or one for so many calls.
# The accuracy of a minimum's place, as a power of the precision: by exact slopes, by differences.
PLACE_POWERS = (0.87, 0.55)


class Survey:
    """The test of Newton's step fills it in, and the doubts are drawn from it."""

    step: Vector = None  # Newton's, if probes found it.
    decrease = 0.0  # What it promises.
    effects: Vector = None  # The curvature of each variable alone, over its span.
    idle: Vector = None  # Marks the variables that have next to none.
    is_spanned = False  # Whether the run knows the curvature in every direction.
    uncontracted: Vector = None  # A Newton step that does not contract.
    obstructed: Vector = None  # One that gains little of its promise.
    softest: Vector = None  # A move of curvature 1 along the flattest of those.
    _noise_inputs: tuple[float, ...] = ()

    def __init__(
        self, model: Model, stopping: Stopping, trail: Trail, point: Point, free: Vector | None
    ) -> None:
        self.model, self.stopping, self.trail, self.free = model, stopping, trail, free
        self.problem, self.space, self.point = model.problem, model.space, point
        self._spans = None if trail.is_short else self.problem.spans(point.x)
        self.is_rationed = trail.is_short  # Whether a look may take only few calls.
        self.fall = stopping.first - point.value
        self.is_near_zero = is_near_zero(point.value, stopping.first)
        self.probes = Probes(self.problem, point, free, model.learn)

    @property
    def spans(self) -> Vector:
        """Among very many variables they are not kept, since memory peaks during the probes."""
        return self.problem.spans(self.probes.point.x) if self._spans is None else self._spans

    @property
    def noise(self) -> float:
        """Nearly every test asks for it, so it is kept while its inputs stay the same."""
        problem, value, stiffness = self.problem, self.point.value, self.probes.stiffness
        if (inputs := (least := problem.noise(value), value, stiffness)) != self._noise_inputs:
            rounding = cancellation(problem.precision, value, stiffness)
            self._noise = max(least, rounding, self._rise_for(2 * problem.precision))
            self._noise_inputs = inputs
        return self._noise

    @property
    def tolerance(self) -> float:
        value = self.point.value
        least = max(self.noise, self.stopping.negligible(value))
        if not self.is_near_zero:
            return least
        share = VANISHING_SHARE * self.stopping.is_vanishing(value, self.decrease)
        return max(least, self._rise_for(self.accuracy(PLACE_POWERS)), share * abs(value))

    @property
    def weak(self) -> float:
        """The curvature that proves nothing. Noisy slopes, as differences are, need more."""
        problem, value = self.problem, self.point.value
        tolerance = self.tolerance * VALUE_TOLERANCE / self.stopping.share
        is_sharp = problem.exact_gradient and problem.noise(value) <= COARSE * abs(value)
        return weak_curvature(tolerance, self.fall if is_sharp else math.inf)

    @property
    def may_be_blind(self) -> bool:
        """Whether differences may have shown only the rounding around the start, all along."""
        return not self.problem.exact_gradient and self.fall < SLIGHT_FALL * abs(self.point.value)

    @property
    def allowance(self) -> float:
        """The calls that one look may take. Unless they are few, they follow the run's."""
        if not self.is_rationed:
            return math.inf
        return max(self.problem.evaluations // CALLS_PER_PROBE, FEWEST_PROBES)

    def take_effects(self) -> None:
        if (effects := self.probes.effects) is not None:
            # Over a tiny size, an effect may be only coupling, which grows linearly with the move.
            ratios = self.spans / self.probes.sizes
            self.effects = effects * ratios * ratios.clip(None, 1 / LEAST_SIZE)

    def accuracy(self, powers: tuple[float, float]) -> float:
        return self.problem.precision ** powers[not self.problem.exact_gradient]

    def _rise_for(self, error: float) -> float:
        """Return the rise that a relative error in x causes. It matters at a minimum of zero."""
        seen = self.probes.stiffness  # Probes may have missed the stiffest direction.
        stiffness = max(seen, min(self.fall, UNSEEN_STIFFNESS * seen or math.inf))
        return min(stiffness * error * error, NEAR_ZERO * self.fall)

    def visit(self, x: Vector) -> Point:
        """Evaluate within the bounds; with the gradient, unless the value is clearly higher."""
        return self.problem.evaluate(self.problem.inside(x), self.point.value + 2 * self.noise)

    def is_usable(self, point: Point) -> bool:
        return point.gradient is not None and self.space.largest(point.gradient) < math.inf
