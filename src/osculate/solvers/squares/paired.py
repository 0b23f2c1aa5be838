"""The least-squares loop on NumPy's vectors: a source of Jacobians, paired with a linear solver."""

import math
from abc import ABC, abstractmethod
from typing import Any

from osculate.arrays.space import EPSILON, TINY, Array, combine, dot
from osculate.linalg.subproblems import dogleg_weights
from osculate.problems.problem import NEAR_ZERO
from osculate.solvers.squares.descent import CONVERGED, DOGLEG, RUNNING, SLOW, Descent, Settings
from osculate.solvers.squares.outcome import (
    COST,
    DEFINITE,
    EVALUATIONS,
    FIRST_COST,
    FTOL,
    FTOL_AND_XTOL,
    FULL_RANK,
    GENERIC,
    GTOL,
    HAS_UNMOVED,
    HEADER,
    ITERATIONS,
    JACOBIANS,
    NOISE,
    PASSED,
    VERDICT,
    XTOL,
)
from osculate.solvers.squares.vectors import (
    CUTOFF,
    GRADIENT,
    LAST_GRADIENT,
    LAST_STEP,
    SCALE,
    SPARE,
    STEP,
    TRIAL,
    UNCORRECTED,
    WAS_PINNED,
    WORK,
    X,
    add_damped,
    arrive,
    cosine,
    defer,
    draw_jitter,
    has_unmoved,
    is_definite,
    is_generic,
    length_and_slope,
    optimality,
    pin,
    place,
    relative_step,
    scaled_dot,
    set_up,
    steepest,
    survey,
)
from osculate.verdict.site import is_swamped, weak_curvature

SCALE_DECAY = 0.7  # The share of its scale that a variable keeps as its column shrinks.
LEAST_FIRST_RADIUS = 1e-3  # Of the residuals' norm. Below it, ‖D·x‖ says only that x is near zero.
RESUMED_DAMPING = 1e-10  # A run resumes near its minimum, where Gauss-Newton steps serve.
MOST_PINNINGS = 4  # Rounds of pinning variables to bounds in one step. Each needs a new factor.
SECANT_GROWTH = 100  # A secant update may multiply a prediction, or a squared length, by this.
FTOL_GAIN_RATIO = 0.25  # SciPy's: a step that the model foresaw less well cannot pass `ftol`.
# A step gets a jitter if it gains this many times as much, so that its own error is larger; and
# if it leaves this share of the cost, since an exact fit is no saddle.
JITTER_MARGIN, INEXACT = 1e6, 1e-10
FIRST_JITTER_MARGIN = 1e2  # The first step may be the only one.


class Source(ABC):
    """Gives the residuals and their Jacobian, with the loss's weights, at the row TRIAL."""

    vectors: Array
    magnitude: float  # The norm of the data, where the residuals are differences from data.
    curvature_floor: float  # The loss's.
    has_left: bool = False  # Whether a tape's guard has failed, so that it no longer holds.

    @abstractmethod
    def measure(self, expects_acceptance: bool) -> float:
        """Return the cost at TRIAL."""

    @abstractmethod
    def linearize(self, solver: Any) -> float:
        """Hand the Jacobian at TRIAL to `solver`, and return the cost there.

        If anything is not finite, change nothing and return NaN.
        """

    @abstractmethod
    def pull_back(self) -> None:
        """Set WORK to the Jacobian's transpose times the residuals last measured."""

    @abstractmethod
    def prepare_errors(self, descent: "PairedDescent") -> None:
        """Linearize at X with the rows weighed as the covariance needs."""

    def settle(self, squared_terms: float) -> float:
        """Note that the run stands at TRIAL, and return the norm of the noise in the residuals."""
        return 2 * EPSILON * math.sqrt(squared_terms + self.magnitude**2)

    def uncorrect(self) -> None:  # noqa: B027
        """Go back to the residuals that the last correction started from."""

    def rewind(self, jacobian: Any) -> None:
        """Go back to the residuals at X, and use this Jacobian next if one is given."""
        raise NotImplementedError

    def known_residuals(self) -> Array | None:
        """Return those at X, before any loss, if they are kept."""
        return None


class LinearSolver(ABC):
    """Holds a Jacobian, and solves with JᵀJ + λD² on the variables that may move."""

    vectors: Array
    shift: float = 0.0  # The λ of the factor at hand.
    cutoff: float = CUTOFF  # The relative error of the Jacobian, with a margin.
    keeps_bounds: bool = False  # Whether its steps stay within the bounds by themselves.
    avoids_gradient: bool = False  # Whether the rounding in Jᵀr would spoil its steps.
    matrix_free = False

    @abstractmethod
    def take_up(self, jacobian: Any, residuals: Array, weights: Array | None, cost: float) -> float:
        """Adopt a Jacobian, given its rows' weights and the weighted residuals.

        Fill GRADIENT and NORMS, and return the cost; or change nothing, and return NaN.
        """

    @abstractmethod
    def solve(self, damping: float, keep_pinned: bool) -> tuple[float, float]:
        """Set STEP, or only its entries that are not PINNED, and return as `predict` does."""

    @abstractmethod
    def apply_inverse(self, row: int) -> None:
        """Solve with the factor at hand, in place. Variables that may not move get zero."""

    @abstractmethod
    def curvature(self, row: int) -> float:
        """Return ‖Jv‖² for the vector v in `row`."""

    def predict(self) -> tuple[float, float]:
        """Return ‖D·STEP‖, and the decrease that the linear model predicts."""
        length, slope = length_and_slope(self.vectors)
        return length, -slope - 0.5 * self.curvature(STEP)

    def prepare_inverse(self) -> bool:
        """Make `apply_inverse` act on the variables that the last step only sent toward a bound.

        False means that there is no factor to apply.
        """
        return True

    def solve_correction(self, source: Any) -> None:
        """Set WORK to (JᵀJ + λD²)⁻¹(Jᵀr + λD²·STEP), for the residuals r last measured."""
        source.pull_back()
        add_damped(self.vectors, WORK, self.shift, STEP)
        self.apply_inverse(WORK)

    def describe(self, out: Array) -> bool:
        """Write x and what is known of J, and say whether J is known to have full rank."""
        out[:] = self.vectors[X]
        return False


class PairedDescent(Descent):
    """Adds scaling, bounds and secant updates to the loop. The pair shares its `vectors`."""

    source: Source
    solver: LinearSolver
    vectors: Array
    scale_decay: float  # Zero keeps the caller's scale.
    bounded: bool
    may_defer: bool  # Whether columns that may be only rounding still wait for the others.
    has_deferred: bool
    passed: int  # The caller's test that ended the run, or 0.

    def __init__(self, source: Source, solver: LinearSolver, settings: Settings) -> None:
        self.source, self.solver, self.settings = source, solver, settings
        self.vectors = source.vectors

    def start(self, setup: Array) -> bool:
        """Linearize at the start, and say whether everything is finite there."""
        v = self.vectors
        self.bounded = set_up(v, setup)
        self.scale_decay = 0.0 if v[SCALE, 0] else SCALE_DECAY
        self.evaluations, self.jacobians, self.passed, self.gain_ratio = 1, 1, 0, 1.0
        self.may_defer = self.settings.faint > 0
        self.begin(self.source.linearize(self.solver))
        self.settle()
        self.radius = math.sqrt(scaled_dot(v, X, X))
        if not self.radius > LEAST_FIRST_RADIUS * math.sqrt(2 * self.cost) * (self.scale_decay > 0):
            self.radius = math.sqrt(2 * self.cost) if self.scale_decay else 1.0
        return self.cost + self.rounding < math.inf

    def settle(self) -> None:
        """Bring the scale, the free variables and the rounding up to date at a new point."""
        squared_terms = survey(self.vectors, self.scale_decay) + 2 * self.cost
        self.rounding = self.source.settle(squared_terms)
        least = self.settings.faint * EPSILON * math.sqrt(squared_terms)
        self.has_deferred = self.may_defer and defer(self.vectors, least)

    def relinearize(self, jacobian: Any = None) -> None:
        """Linearize again where the run stands, with this Jacobian or a new one."""
        self.vectors[TRIAL] = self.vectors[X]
        self.source.rewind(jacobian)
        self.jacobians += jacobian is None
        self.source.linearize(self.solver)
        self.settle()

    def resume(self, settings: Settings) -> None:
        """Go on after a verdict, now that the Jacobian or the noise is better known."""
        iterations, first_cost = self.iterations, self.first_cost
        self.settings, self.radius = settings, math.inf
        self.settle()
        self.begin(self.cost)
        self.iterations, self.first_cost, self.damping = iterations, first_cost, RESUMED_DAMPING

    def needs_sharper_jacobian(self, error: float) -> bool:
        """Say whether a Jacobian with this relative error could have moved the answer."""
        return False

    def point(self) -> Array:
        return self.vectors[X].copy()

    def optimality(self) -> float:
        return optimality(self.vectors)

    def iterate(self) -> int:
        """Like `advance`. Deferred variables join in once the others have little left to gain."""
        verdict = self.advance_to_tolerances()
        if self.has_deferred and (verdict != RUNNING or self.decrease < SLOW * self.cost):
            self.may_defer, self.passed, self.radius = False, 0, math.sqrt(2 * self.cost)
            self.last_predicted, self.idle_steps = math.inf, 0
            self.settle()
            return RUNNING
        return verdict

    def advance_to_tolerances(self) -> int:
        """Like `advance`, with the caller's own tests as SciPy states them."""
        v, settings = self.vectors, self.settings
        if settings.gtol:
            slope = cosine(v, self.cost) if settings.scaled else optimality(v)
            if slope < settings.gtol:
                self.passed = GTOL
                return CONVERGED
        verdict = self.advance()
        if verdict == RUNNING and (settings.ftol or settings.xtol):
            if settings.scaled:
                step, size = scaled_dot(v, LAST_STEP, LAST_STEP), math.sqrt(scaled_dot(v, X, X))
            else:
                step = dot(v[LAST_STEP], v[LAST_STEP])
                size = settings.xtol + math.sqrt(dot(v[X], v[X]))
            small = self.decrease < settings.ftol * (self.cost + self.decrease)
            by_cost = small and self.gain_ratio > FTOL_GAIN_RATIO
            by_step = math.sqrt(step) < settings.xtol * size
            if by_cost or by_step:
                self.passed = FTOL_AND_XTOL if by_cost and by_step else FTOL if by_cost else XTOL
                return CONVERGED
        return verdict

    def report(self, verdict: int, out: Array) -> None:
        out[VERDICT], out[COST], out[PASSED] = verdict, self.cost, self.passed
        out[ITERATIONS], out[EVALUATIONS] = self.iterations, self.evaluations
        out[JACOBIANS], out[NOISE], out[FIRST_COST] = self.jacobians, self.noise(), self.first_cost
        out[FULL_RANK], out[HAS_UNMOVED] = (
            self.solver.describe(out[HEADER:]),
            has_unmoved(self.vectors),
        )
        v, unseen = self.vectors, max(self.noise(), self.tolerance * self.cost)
        least, zero = weak_curvature(unseen, self.first_cost), NEAR_ZERO * self.first_cost
        if self.cost <= zero:  # On a tail, the guess of the rounding fades with the residuals.
            least = max(least, zero)
        inverse, first_norm = out[HEADER + v.shape[1] :], math.sqrt(2 * self.first_cost)
        is_clear = out[FULL_RANK] > 0 and not is_swamped(unseen, self.cost, self.first_cost)
        out[GENERIC] = is_generic(v)
        out[DEFINITE] = is_clear and is_definite(v, inverse, least, first_norm)

    def solve(self, damping: float) -> float:
        self.length, predicted = self.solver.solve(damping, False)
        return predicted

    def confine(self, predicted: float) -> float:
        solver, is_dogleg = self.solver, self.settings.control == DOGLEG
        if not self.bounded or (solver.keeps_bounds and not is_dogleg) or not pin(self.vectors):
            return predicted
        for _ in range(0 if is_dogleg else MOST_PINNINGS):  # A dogleg is only clipped.
            solver.solve(solver.shift, True)
            if not pin(self.vectors):
                break
        self.length, predicted = solver.predict()
        return predicted

    def jitter(self, predicted: float) -> None:
        """Exact steps keep any symmetry of the start, and so can end on a saddle."""
        v, share, left = self.vectors, self.settings.jitter, self.cost - predicted
        self.jitter_rise = 0.0
        margin = JITTER_MARGIN if self.iterations else FIRST_JITTER_MARGIN
        if share and predicted > margin * share * left and left > INEXACT * self.cost:
            draw_jitter(v, math.sqrt(2 * share * left))
            combine(v, STEP, 1.0, STEP, 1.0, WORK)
            self.jitter_rise = 0.5 * self.solver.curvature(WORK)

    def evaluate(self) -> float:
        place(self.vectors)
        self.evaluations += 1
        return self.source.measure(self.expects_acceptance)

    def correct(self) -> float:
        v = self.vectors
        self.solver.solve_correction(self.source)
        combine(v, UNCORRECTED, 1.0, STEP, 0.0, STEP)
        combine(v, STEP, 1.0, STEP, -1.0, WORK)
        return math.sqrt(scaled_dot(v, WORK, WORK))

    def uncorrect(self) -> None:
        combine(self.vectors, STEP, 1.0, UNCORRECTED, 0.0, UNCORRECTED)
        place(self.vectors)
        self.source.uncorrect()

    def move(self, cost: float, linearize: bool) -> bool:
        v = self.vectors
        if linearize:
            combine(v, SPARE, 1.0, GRADIENT, 0.0, GRADIENT)
            self.jacobians += 1
            if not self.source.linearize(self.solver) < math.inf:
                return False
        arrive(v, linearize)
        self.cost = cost
        self.settle()
        return True

    def decrease_by_slopes(self) -> float:
        v = self.vectors
        return -0.5 * (dot(v[GRADIENT], v[LAST_STEP]) + dot(v[LAST_GRADIENT], v[LAST_STEP]))

    def accelerate(self, predicted: float) -> float:
        """Apply the last step's BFGS update to the damped JᵀJ (Al-Baali, Fletcher 1985)."""
        v = self.vectors
        if self.settings.control == DOGLEG or self.solver.avoids_gradient:
            return predicted
        if self.bounded and dot(v[WAS_PINNED], v[WAS_PINNED]):
            return predicted
        combine(v, SPARE, 1.0, GRADIENT, -1.0, LAST_GRADIENT)
        add_damped(v, SPARE, self.solver.shift, LAST_STEP)
        seen = dot(v[SPARE], v[LAST_STEP])
        if not seen > 0:
            return predicted
        combine(v, WORK, 1.0, SPARE, 0.0, SPARE)
        self.solver.apply_inverse(WORK)
        weight = dot(v[GRADIENT], v[LAST_STEP]) / seen
        combine(v, WORK, 1.0, STEP, weight, WORK)
        combine(v, WORK, 1.0, WORK, -weight - dot(v[SPARE], v[WORK]) / seen, LAST_STEP)
        expected, squared = -0.5 * dot(v[GRADIENT], v[WORK]), scaled_dot(v, WORK, WORK)
        plausible = 0 < expected < SECANT_GROWTH * predicted
        if not (plausible and squared < SECANT_GROWTH * self.length**2):
            return predicted
        combine(v, STEP, 1.0, WORK, 0.0, WORK)
        self.length = math.sqrt(squared)
        return expected + 0.5 * self.solver.shift * squared

    def relative_step(self) -> float:
        return relative_step(self.vectors)

    def sensitivity(self) -> float:
        v = self.vectors
        combine(v, WORK, 0.0, STEP, 0.0, STEP)
        add_damped(v, WORK, 1.0, STEP)
        self.solver.apply_inverse(WORK)
        return max(scaled_dot(v, WORK, STEP), TINY)

    def dogleg(self) -> float:
        v, predicted = self.vectors, self.solve(0.0)
        if self.length <= self.radius:
            return predicted
        steepest(v)
        squared, curvature = scaled_dot(v, WORK, WORK), self.solver.curvature(WORK)
        if not squared > 0:
            return 0.0
        cross = scaled_dot(v, WORK, STEP)
        down, newton = dogleg_weights(squared, curvature, cross, self.length**2, self.radius)
        combine(v, STEP, down, WORK, newton, STEP)
        self.length, predicted = self.solver.predict()
        return predicted
