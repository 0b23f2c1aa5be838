"""The vectors of the least-squares loop, in NumPy: scaling, bounds, corrections and secants."""

import math
from abc import abstractmethod

import numpy as np

from osculate.arrays.space import EPSILON, Array, combine, dot
from osculate.compiled.kernels import constants, kernel, vector_kernel
from osculate.linalg.subproblems import dogleg_weights
from osculate.linalg.triangular import clear
from osculate.problems.bounds import is_free
from osculate.solvers.squares.descent import CONVERGED, DOGLEG, RUNNING, Descent

# The rows of `VectorDescent.vectors`. Kernels take them all at once, which keeps calls cheap.
ROWS = 17
START, LOWER, UPPER, SCALE, X, GRADIENT, NORMS, FREE, STEP, TRIAL = constants(ROWS)[:10]
LAST_STEP, LAST_GRADIENT, UNCORRECTED, PRESSING, PINNED, WORK, SPARE = constants(ROWS)[10:]
# A run's `setup` is the first four: the scale is the caller's, or zeros to follow the Jacobian.
BOUNDS = slice(LOWER, UPPER + 1)
FADE = 0.7
CUTOFF = 1e-13  # For a Jacobian that is exact but for rounding.

# The report of a run is one flat row, which starts with these numbers.
VERDICT, COST, ITERATIONS, EVALUATIONS, JACOBIANS, PASSED, REGULAR, STILL, NOISE, HEADER = range(10)


@vector_kernel
def _survey(vectors: Array, fade: float) -> float:
    """Update the scale and the free set at a new point; return Σ(‖Jⱼ‖xⱼ)²."""
    v, total = vectors, 0.0
    for j in range(v.shape[1]):
        if fade > 0:
            v[SCALE, j] = max(v[NORMS, j], fade * v[SCALE, j], 1e-150)
        v[FREE, j] = is_free(v[X, j], v[GRADIENT, j], v[LOWER, j], v[UPPER, j])
        v[PRESSING, j], v[PINNED, j] = v[PINNED, j], 0.0
        total += (v[NORMS, j] * v[X, j]) ** 2
    return total


@vector_kernel
def scaled_dot(vectors: Array, left: int, right: int) -> float:
    total = 0.0
    for j in range(vectors.shape[1]):
        total += (vectors[left, j] * vectors[SCALE, j]) * (vectors[right, j] * vectors[SCALE, j])
    return total


@kernel
def _set_up(vectors: Array, setup: Array) -> bool:
    """Forget any earlier fit, and say whether this one has bounds."""
    v, bounded = vectors, False
    clear(v)
    for j in range(v.shape[1]):
        v[X, j] = v[TRIAL, j] = v[START, j] = setup[START, j]
        v[LOWER, j], v[UPPER, j], v[SCALE, j] = setup[LOWER, j], setup[UPPER, j], setup[SCALE, j]
        bounded |= v[LOWER, j] > -np.inf or v[UPPER, j] < np.inf
    return bounded


@kernel
def release(vectors: Array) -> None:
    for j in range(vectors.shape[1]):
        vectors[STEP, j] = vectors[PINNED, j] = 0.0


@kernel
def _pin(vectors: Array) -> int:
    """Pin the variables whose step crosses a bound, and count them.

    At first one goes only most of the way: an amplitude of zero would hide its other parameters.
    """
    v, count = vectors, 0
    for j in range(v.shape[1]):
        target = v[X, j] + v[STEP, j]
        if not v[PINNED, j] and (target < v[LOWER, j] or target > v[UPPER, j]):
            gap = (v[LOWER, j] if target < v[LOWER, j] else v[UPPER, j]) - v[X, j]
            whole = v[PRESSING, j] or abs(gap) <= 1e-2 * abs(v[STEP, j]) * (v[X, j] != v[START, j])
            v[STEP, j], v[PINNED, j] = gap * (1 + 4 * EPSILON if whole else 0.9), 1.0
            count += 1
    return count


@kernel
def _place(vectors: Array) -> None:
    v = vectors
    for j in range(v.shape[1]):
        target = v[X, j] + v[STEP, j]
        # What rounding leaves of a step to zero would pass for the variable's scale.
        target = target if abs(target) > 4 * EPSILON * abs(v[X, j]) else 0.0
        v[TRIAL, j] = min(max(target, v[LOWER, j]), v[UPPER, j])


@kernel
def _arrive(vectors: Array, linearized: bool) -> None:
    """Go to TRIAL. SPARE holds the gradient that was left behind, if there is a new one."""
    v = vectors
    for j in range(v.shape[1]):
        v[LAST_STEP, j], v[X, j] = v[TRIAL, j] - v[X, j], v[TRIAL, j]
        if linearized:
            v[LAST_GRADIENT, j] = v[SPARE, j]


@vector_kernel
def length_and_slope(vectors: Array) -> tuple[float, float]:
    return math.sqrt(scaled_dot(vectors, STEP, STEP)), dot(vectors[GRADIENT], vectors[STEP])


@kernel
def _reach(vectors: Array) -> float:
    v, reach = vectors, 0.0
    for j in range(v.shape[1]):
        if v[STEP, j]:
            reach = max(reach, abs(v[STEP, j]) / max(abs(v[X, j]), abs(v[START, j])))
    return reach


@kernel
def _is_any_still(vectors: Array) -> bool:
    """Say whether some variable is where it started, though no bound held it there."""
    v, still = vectors, False
    for j in range(v.shape[1]):
        unmoved = abs(v[X, j] - v[START, j]) <= 1e-7 * (abs(v[START, j]) if v[START, j] else 1.0)
        still |= unmoved and v[LOWER, j] < v[START, j] < v[UPPER, j]
    return still


@kernel
def optimality(vectors: Array) -> float:
    """Return the largest entry of the gradient that no bound holds."""
    largest = 0.0
    for j in range(vectors.shape[1]):
        largest = max(largest, abs(vectors[GRADIENT, j]) * vectors[FREE, j])
    return largest


@kernel
def _cosine(vectors: Array, cost: float) -> float:
    """Return the largest cosine between the residuals and a free column of the Jacobian."""
    largest = 0.0
    for j in range(vectors.shape[1]):
        if vectors[GRADIENT, j] and vectors[FREE, j]:
            largest = max(largest, abs(vectors[GRADIENT, j]) / vectors[NORMS, j])
    return largest / math.sqrt(2 * cost) if cost > 0 else 0.0


@kernel
def _add_damped(vectors: Array, out: int, damping: float, source: int) -> None:
    for j in range(vectors.shape[1]):
        vectors[out, j] += damping * vectors[SCALE, j] * (vectors[SCALE, j] * vectors[source, j])


@kernel
def _steepest(vectors: Array) -> None:
    v = vectors
    for j in range(v.shape[1]):
        v[WORK, j] = -v[FREE, j] * (v[GRADIENT, j] / v[SCALE, j]) / v[SCALE, j]


class VectorDescent(Descent):
    """Subclasses supply the residuals, and the linear algebra of their Jacobian."""

    vectors: Array
    fade: float  # How much of its scale a variable keeps as its column shrinks; 0 fixes the scale.
    magnitude: float  # The norm of the data, where the residuals are differences from data.
    shift: float  # The damping of the factor at hand.
    cutoff: float  # The relative error of the Jacobian, with a margin.
    bounded: bool
    passed: int  # SciPy's status for the caller's test that ended the run, or 0.

    @abstractmethod
    def linearize(self) -> float:
        """Adopt the Jacobian at TRIAL, fill GRADIENT and NORMS, and return the cost there.

        If anything is not finite, change nothing and return NaN.
        """

    @abstractmethod
    def measure(self) -> float:
        """Return the cost at TRIAL."""

    @abstractmethod
    def pull_back(self) -> None:
        """Set WORK to the Jacobian's transpose times the residuals last measured."""

    @abstractmethod
    def solve_free(self) -> None:
        """Factor with `shift`, and solve for the entries of STEP that are free and not pinned."""

    @abstractmethod
    def apply_inverse(self, row: int) -> None:
        """Solve with that factor, in place. Other variables get zero."""

    @abstractmethod
    def curvature(self, row: int) -> float:
        """Return ‖Jv‖² for the vector v in `row`."""

    def start(self, setup: Array) -> bool:
        """Linearize at the start, and say whether everything is finite there."""
        v = self.vectors
        self.bounded = _set_up(v, setup)
        self.fade = 0.0 if v[SCALE, 0] else FADE
        self.evaluations, self.jacobians, self.passed, self.gain = 1, 1, 0, 1.0
        self.begin(self.linearize())
        self.settle()
        self.radius = math.sqrt(scaled_dot(v, X, X))
        if not self.radius > 1e-3 * math.sqrt(2 * self.cost) * (self.fade > 0):
            self.radius = math.sqrt(2 * self.cost) if self.fade else 1.0
        return self.cost + self.rounding < math.inf

    def settle(self) -> None:
        terms = _survey(self.vectors, self.fade) + 2 * self.cost + self.magnitude**2
        self.rounding = 2 * EPSILON * math.sqrt(terms)

    def iterate(self) -> int:
        """Like `advance`, with the caller's own tests as SciPy states them."""
        v, settings = self.vectors, self.settings
        if settings.gtol:
            slope = _cosine(v, self.cost) if settings.scaled else optimality(v)
            if slope < settings.gtol:
                self.passed = 1
                return CONVERGED
        verdict = self.advance()
        if verdict == RUNNING and (settings.ftol or settings.xtol):
            if settings.scaled:
                step, size = scaled_dot(v, LAST_STEP, LAST_STEP), math.sqrt(scaled_dot(v, X, X))
            else:
                step, size = (
                    dot(v[LAST_STEP], v[LAST_STEP]),
                    settings.xtol + math.sqrt(dot(v[X], v[X])),
                )
            by_cost = self.gain > 0.25 and self.fall < settings.ftol * (self.cost + self.fall)
            by_step = math.sqrt(step) < settings.xtol * size
            if by_cost or by_step:
                self.passed = 4 if by_cost and by_step else 2 if by_cost else 3
                return CONVERGED
        return verdict

    def report(self, verdict: int, out: Array) -> None:
        out[VERDICT], out[COST], out[PASSED] = verdict, self.cost, self.passed
        out[ITERATIONS], out[EVALUATIONS] = self.iterations, self.evaluations
        out[JACOBIANS], out[NOISE] = self.jacobians, self.noise()
        out[REGULAR], out[STILL] = self.describe(out[HEADER:]), _is_any_still(self.vectors)

    def describe(self, out: Array) -> bool:
        """Write x and what is known of J, and say whether J is known to have full rank."""
        out[:] = self.vectors[X]
        return False

    def solve(self, damping: float) -> float:
        self.shift = damping
        release(self.vectors)
        self.solve_free()
        return self.predict()

    def predict(self) -> float:
        self.length, slope = length_and_slope(self.vectors)
        return -slope - 0.5 * self.curvature(STEP)

    def confine(self, predicted: float) -> float:
        if not (self.bounded and _pin(self.vectors)):
            return predicted
        for _ in range(4 if self.settings.control != DOGLEG else 0):  # A dogleg is only clipped.
            self.solve_free()
            if not _pin(self.vectors):
                break
        return self.predict()

    def evaluate(self) -> float:
        _place(self.vectors)
        self.evaluations += 1
        return self.measure()

    def correct(self) -> float:
        v = self.vectors
        self.pull_back()
        _add_damped(v, WORK, self.shift, STEP)
        self.apply_inverse(WORK)
        combine(v, UNCORRECTED, 1.0, STEP, 0.0, STEP)
        combine(v, STEP, 1.0, STEP, -1.0, WORK)
        return math.sqrt(scaled_dot(v, WORK, WORK))

    def uncorrect(self) -> None:
        combine(self.vectors, STEP, 1.0, UNCORRECTED, 0.0, UNCORRECTED)
        _place(self.vectors)

    def move(self, cost: float, linearize: bool) -> bool:
        v = self.vectors
        if linearize:
            combine(v, SPARE, 1.0, GRADIENT, 0.0, GRADIENT)
            self.jacobians += 1
            if not self.linearize() < math.inf:
                return False
        _arrive(v, linearize)
        self.cost = cost
        self.settle()
        return True

    def fall_by_slopes(self) -> float:
        v = self.vectors
        return -0.5 * (dot(v[GRADIENT], v[LAST_STEP]) + dot(v[LAST_GRADIENT], v[LAST_STEP]))

    def accelerate(self, predicted: float) -> float:
        """Apply the last step's BFGS update to the damped JᵀJ (Al-Baali, Fletcher 1985)."""
        v = self.vectors
        if self.settings.control == DOGLEG or (self.bounded and dot(v[PRESSING], v[PRESSING])):
            return predicted
        combine(v, SPARE, 1.0, GRADIENT, -1.0, LAST_GRADIENT)
        _add_damped(v, SPARE, self.shift, LAST_STEP)
        seen = dot(v[SPARE], v[LAST_STEP])
        if not seen > 0:
            return predicted
        combine(v, WORK, 1.0, SPARE, 0.0, SPARE)
        self.apply_inverse(WORK)
        weight = dot(v[GRADIENT], v[LAST_STEP]) / seen
        combine(v, WORK, 1.0, STEP, weight, WORK)
        combine(v, WORK, 1.0, WORK, -weight - dot(v[SPARE], v[WORK]) / seen, LAST_STEP)
        expected, squared = -0.5 * dot(v[GRADIENT], v[WORK]), scaled_dot(v, WORK, WORK)
        if not (0 < expected < 100 * predicted and squared < 100 * self.length**2):
            return predicted
        combine(v, STEP, 1.0, WORK, 0.0, WORK)
        self.length = math.sqrt(squared)
        return expected + 0.5 * self.shift * squared

    def reach(self) -> float:
        return _reach(self.vectors)

    def sensitivity(self) -> float:
        v = self.vectors
        combine(v, WORK, 0.0, STEP, 0.0, STEP)
        _add_damped(v, WORK, 1.0, STEP)
        self.apply_inverse(WORK)
        return max(scaled_dot(v, WORK, STEP), 1e-300)

    def dogleg(self) -> float:
        v, predicted = self.vectors, self.solve(0.0)
        if self.length <= self.radius:
            return predicted
        _steepest(v)
        squared, curvature = scaled_dot(v, WORK, WORK), self.curvature(WORK)
        if not squared > 0:
            return 0.0
        cross = scaled_dot(v, WORK, STEP)
        down, newton = dogleg_weights(squared, curvature, cross, self.length**2, self.radius)
        combine(v, STEP, down, WORK, newton, STEP)
        return self.predict()
