"""The least-squares loop. It handles only numbers, so it runs compiled or in any array library."""

import math
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.kernels import jitable
from osculate.linalg.subproblems import next_shift
from osculate.problems.reasons import Reason
from osculate.steps.damping import DampingRule, next_damping, next_radius

LEVENBERG_MARQUARDT, TRUST_REGION, DOGLEG = range(3)

# What `advance` returns besides a `Reason`, as plain integers for compiled code.
RUNNING = -1
CONVERGED, BUDGET = int(Reason.CONVERGED), int(Reason.BUDGET)
STALLED, NOT_FINITE = int(Reason.STALLED), int(Reason.NOT_FINITE)

MOST_FAILURES = 100  # In one iteration. Each shortens the step by half or more, so none is left.
MOST_SHIFTS = 20  # Newton's iterations for the damping that gives a radius. A few are usual.
RADIUS_SLACK = 1.1  # A step may be this much longer than the radius, as in MINPACK.
LEAST_DAMPING = 1e-40  # It must stay positive, to grow again by factors.
FINAL_DAMPING = 1e-8  # After an undamped look, too little to hold back the last steps.
SLOW = 1e-3  # A share of the cost, or of the last prediction, that marks linear convergence.
LONGEST_CORRECTION = 0.5  # Of the step. A longer one is not of second order.
# Multiples of the noise: a decrease that it may hide, and one clear enough to correct a step for.
HIDDEN_BY_NOISE, CLEAR_OF_NOISE = 10, 100
IDLE_RATIO = 0.7  # Below the noise, a step is idle if its prediction is this share of the last.
IDLE_TO_CONVERGE, IDLE_TO_STALL = 3, 6  # Idle steps. One or two come by chance.
FASTEST_RATE = 1e-4  # No step is trusted to leave less of its decrease undone.
BELOW_ROUNDING = 0.01  # Of the cost that rounding alone would give.
# At a singular root: the cost that counts as zero, over the first; and the last step, over x.
ZERO_COST, ZERO_STEP = 1e-40, 1e-10
LAST_RISE = 1e-6  # The most that the last step may add to the cost, as a share, for all the noise.
# A step that gains less of its prediction is no gain if noise explains it, or if it multiplies a
# variable by this much: it has then followed a faint column to nowhere.
LEAST_GAIN_RATIO, LEAP = 1e-4, 1e3
DEFAULT_RULE = DampingRule()


class Settings(NamedTuple):
    """A tolerance of zero is off. The caller's three have SciPy's meanings."""

    control: int = TRUST_REGION
    evaluation_limit: float = math.inf
    tolerance: float = 1e-19  # The decrease that may be left, relative to the cost.
    damping: float = 1e-4  # The first one.
    corrections: int = 3  # The most second-order corrections to one step...
    good_gain_ratio: float = 0.6  # ...which a gain ratio above this makes needless.
    ftol: float = 0.0
    xtol: float = 0.0
    gtol: float = 0.0
    scaled: bool = False  # As in MINPACK: `gtol` is a cosine, and `xtol` applies to D·x.
    jitter: float = 0.0  # The share of the cost that a step gives up, to break any symmetry.
    faint: float = 0.0  # A column is deferred if its effect is under this many roundings.
    rule: DampingRule = DEFAULT_RULE


@lru_cache(maxsize=64)
def pack_settings(settings: Settings) -> Array:
    """Return all but the rule as an array, for a kernel. Compiled fits offer no other rule."""
    return np.array(settings[:-1], float)


@jitable
def unpack_settings(numbers: Array) -> Settings:
    n, rule = numbers, DEFAULT_RULE
    return Settings(
        int(n[0]), n[1], n[2], n[3], int(n[4]), n[5], n[6], n[7], n[8], n[9] > 0, n[10], n[11], rule
    )


class Descent(ABC):
    """Minimizes ½‖r‖² by steps v = -(JᵀJ + λD²)⁻¹Jᵀr. Subclasses hold the vectors and J."""

    settings: Settings
    cost: float
    first_cost: float
    lowest: float  # The least cost so far.
    rounding: float  # The norm of the noise in the residuals.
    length: float  # ‖D·step‖.
    tolerance: float
    damping: float
    radius: float
    last_predicted: float  # The decrease that the last step was expected to bring.
    decrease: float  # The decrease that it brought.
    gain_ratio: float  # Their ratio.
    jitter_rise: float  # What its jitter added to the cost.
    # Steps below the noise that predicted no less than the one before. They need not be in a row,
    # since rounding can send a run round a cycle.
    idle_steps: int
    expects_acceptance: bool  # Whether the step being tried will probably be taken as it is.
    iterations: int
    evaluations: int
    jacobians: int

    @abstractmethod
    def solve(self, damping: float) -> float:
        """Set the step and its `length`, and return the decrease that the model predicts."""

    @abstractmethod
    def evaluate(self) -> float:
        """Return the cost at the end of the step."""

    @abstractmethod
    def correct(self) -> float:
        """Improve the step s to s - (JᵀJ + λD²)⁻¹(Jᵀr(x + s) + λD²s); return ‖D·change‖."""

    @abstractmethod
    def uncorrect(self) -> None:
        """Undo the last correction."""

    @abstractmethod
    def move(self, cost: float, linearize: bool) -> bool:
        """Go to the end of the step, whose cost is given, unless J is not finite there."""

    def confine(self, predicted: float) -> float:
        """Keep the step within the bounds, and return the decrease predicted then."""
        return predicted

    def jitter(self, predicted: float) -> None:  # noqa: B027
        """Perturb the step, by too little to change the decrease that it predicts."""

    def accelerate(self, predicted: float) -> float:
        """Allow for the curvature that JᵀJ leaves out, and return the decrease predicted then."""
        return predicted

    def decrease_by_slopes(self) -> float:
        """Return the last step's decrease by the trapezoid rule, which noise does not hide."""
        return self.last_predicted

    def relative_step(self) -> float:
        """Return the step's largest entry, relative to its variable."""
        return 1.0

    def sensitivity(self) -> float:
        """Return (D²s)ᵀ(JᵀJ + λD²)⁻¹(D²s). Only trust regions need it."""
        raise NotImplementedError

    def dogleg(self) -> float:
        """Like `solve`, along Powell's path to `radius`."""
        raise NotImplementedError

    def begin(self, cost: float) -> None:
        """Start from a point that has been linearized."""
        self.cost = self.first_cost = self.lowest = cost
        self.tolerance, self.damping = self.settings.tolerance, self.settings.damping
        self.last_predicted, self.decrease, self.gain_ratio = math.inf, math.inf, 1.0
        self.idle_steps = self.iterations = 0
        self.jitter_rise = 0.0
        self.expects_acceptance = False

    def noise(self) -> float:
        """Return the change in cost that rounding alone could explain."""
        return self.rounding * (math.sqrt(2 * self.cost) + self.rounding)

    def advance(self) -> int:
        """Take one step and return RUNNING, or else return the reason why none is taken."""
        noise, verdict = self.noise(), STALLED
        for failures in range(MOST_FAILURES):
            predicted = self.propose()
            if failures == 0 and (predicted <= noise or self.is_negligible(predicted)):
                # Only the unrestrained step can say whether this is the minimum.
                predicted = self.solve(0.0)
                if self.is_negligible(predicted) or (
                    self.idle_steps >= IDLE_TO_CONVERGE and predicted <= noise
                ):
                    return self.conclude(predicted, noise)
                self.radius = max(self.radius, self.length)
                self.damping = min(self.damping, FINAL_DAMPING)
            if self.idle_steps >= IDLE_TO_STALL:
                break
            if self.evaluations >= self.settings.evaluation_limit:
                return BUDGET
            slow = self.decrease < SLOW * self.cost and predicted > SLOW * self.last_predicted
            if failures == 0 and slow:
                predicted = self.accelerate(predicted)
            length, unconfined = self.length, predicted
            predicted = self.confine(predicted)
            self.jitter(predicted)
            self.expects_acceptance = (
                failures == 0 and self.gain_ratio > self.settings.good_gain_ratio
            )
            cost = self.attempt(predicted, noise) if predicted > 0 else math.inf
            if self.commit(cost, predicted, noise):
                self.adjust(self.gain_ratio, unconfined, length, failures)
                return RUNNING
            self.adjust(-1.0, unconfined, length, failures)
            if predicted > 0:
                verdict = STALLED if self.cost <= cost < math.inf else NOT_FINITE
            if failures and unconfined <= max(noise, self.tolerance * self.cost):
                break
        return verdict

    def rate(self, predicted: float) -> float:
        """Return the share of a decrease that a step leaves undone, as seen so far."""
        return min(max(predicted / self.last_predicted, FASTEST_RATE), 1.0)

    def is_negligible(self, predicted: float) -> bool:
        """Say whether the step just solved for would leave nothing that matters."""
        left = predicted * self.rate(predicted)
        if predicted > 0:  # A step that only takes the jitter back shows that the model is exact.
            left = min(left, (math.sqrt(predicted) - math.sqrt(self.jitter_rise)) ** 2)
        if left <= self.tolerance * self.cost or predicted <= BELOW_ROUNDING * self.rounding**2:
            return True
        return self.cost <= ZERO_COST * self.first_cost and self.relative_step() <= ZERO_STEP

    def conclude(self, predicted: float, noise: float) -> int:
        """Take the last step, which needs no new Jacobian."""
        self.expects_acceptance = False
        affordable = self.evaluations < self.settings.evaluation_limit
        if affordable and predicted > 0 and self.confine(predicted) > 0:
            cost = self.evaluate()
            if cost <= self.cost + min(noise, LAST_RISE * self.cost):
                self.move(cost, False)
        return CONVERGED

    def propose(self) -> float:
        if self.settings.control == LEVENBERG_MARQUARDT:
            return self.solve(self.damping)
        if self.settings.control == DOGLEG:
            return self.dogleg()
        # Moré 1978. From below the root, Newton's iteration rises to it without overshooting.
        shift = predicted = 0.0
        for _ in range(MOST_SHIFTS):
            predicted = self.solve(shift)
            if not self.length > RADIUS_SLACK * self.radius:
                break
            shift = next_shift(shift, self.length, self.sensitivity(), self.radius)
        return predicted

    def attempt(self, predicted: float, noise: float) -> float:
        """Return the cost after the step, bent to follow the valley if it fell short."""
        cost, length, settings = self.evaluate(), self.length, self.settings
        if not (predicted > CLEAR_OF_NOISE * noise and cost < math.inf):
            return cost
        for _ in range(settings.corrections):
            enough = self.cost - cost >= settings.good_gain_ratio * predicted
            if enough or self.evaluations >= settings.evaluation_limit:
                break
            self.expects_acceptance = False
            is_short = self.correct() <= LONGEST_CORRECTION * length
            corrected = self.evaluate() if is_short else math.inf
            if not corrected < cost:
                self.uncorrect()
                break
            cost = corrected
        return cost

    def commit(self, cost: float, predicted: float, noise: float) -> bool:
        """Move if the cost fell, or if both it and the prediction are lost in the noise."""
        decrease, self.lowest = self.cost - cost, min(self.lowest, self.cost)
        below_noise = (
            predicted <= HIDDEN_BY_NOISE * noise and abs(decrease) <= HIDDEN_BY_NOISE * noise
        )
        is_gain = decrease > LEAST_GAIN_RATIO * predicted or (
            decrease > noise and self.relative_step() < LEAP
        )
        acceptable = is_gain or (below_noise and cost <= self.lowest + noise)
        if not (acceptable and self.move(cost, True)):
            return False
        is_idle = predicted > IDLE_RATIO * self.last_predicted
        self.idle_steps = self.idle_steps + int(is_idle) if below_noise else 0
        self.last_predicted = predicted
        self.decrease = self.decrease_by_slopes() if below_noise else decrease
        self.gain_ratio = self.decrease / predicted
        self.iterations += 1
        return True

    def adjust(self, gain: float, predicted: float, length: float, failures: int) -> None:
        curvature = 2 * predicted / (length * length) if length * length > 0 else 0.0
        damping = next_damping(self.settings.rule, self.damping, gain, failures, curvature)
        self.damping = max(damping, LEAST_DAMPING)
        self.radius = next_radius(self.radius, length, gain)
