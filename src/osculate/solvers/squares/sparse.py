"""Steps for a Jacobian that is sparse or known only by its products.

They come from the normal equations, which are fast but hide singular values below about 1e-7. Where
the gradient has a part along those, the run goes over to the augmented system, or else fails.
"""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import aslinearoperator

from osculate.arrays.space import EMPTY, EPSILON, NUMPY, Array, dot
from osculate.compiled.kernels import kernel
from osculate.derivatives.coloured import SparseJacobian
from osculate.derivatives.differences import Differences
from osculate.linalg.augmented import factor_fits, norm
from osculate.linalg.box import BoxProblem
from osculate.linalg.krylov import Operator, solve_definite
from osculate.linalg.refinement import Refinement
from osculate.linalg.sparse import SparseSymmetric
from osculate.problems.reasons import Halt, Reason
from osculate.solvers.squares.called import CalledDescent
from osculate.solvers.squares.descent import DOGLEG, RUNNING, STALLED, Settings
from osculate.solvers.squares.tuning import SPARSE_TOLERANCE
from osculate.solvers.squares.vectors import (
    BOUNDS,
    CUTOFF,
    FREE,
    GRADIENT,
    LOWER,
    NORMS,
    PINNED,
    SCALE,
    STEP,
    TRIAL,
    UNCORRECTED,
    UPPER,
    X,
    release,
)

LEAST_SHIFT = 1e-15  # Rounding in JᵀJ hides anything less.
UPHILL_STEPS = 3

LEAST_SINGULAR_VALUE = 1e-14  # Of J with unit columns. It is J's rounding, with a margin.
SINGULAR_MARGIN = 10.0  # Over a singular value that proved to be only the error in J.
ROUNDING_MARGIN = 8.0  # Times ε: the most error in a sum of terms that counts as rounding.
PROBE = 1e-4  # The relative length of a difference along one direction.
LONG_STEP = 0.03  # The same, for the entries of a linear row.
LINEARITY = 1e-10  # In such a row, slopes over two lengths agree better than short steps could.

MISSED = 1e-7  # A decrease, relative to the cost, that a success may not leave.
FIRST_CHECK = 4  # The iteration at which a run first checks its solver. Each next is twice as late.
LONG_RUN = 16  # Iterations, after which a check is worth a factorization of its own.
SCANT_PROGRESS = 0.01  # So is the check of a run that leaves this share of its first cost.
HOPELESS_RUN = 64  # From here on, a failed check with no remedy ends a run that crawls.
MOST_RELEASES = 4  # Rounds of freeing variables from their bounds, in one check.
ILL_CONDITIONED = "The Jacobian is too ill-conditioned to find the minimum, which may be far away."


class NormalDescent(CalledDescent):
    """Subclasses solve with JᵀJ + diag(shifts) on the variables that may move."""

    weighted: Any  # The Jacobian, with the loss's weights on its rows.
    entries: Any  # The same if it is a matrix, and None if it is an operator.
    local: Array  # The residuals that go with it.
    movable: Array
    shift = 0.0

    @abstractmethod
    def prepare(self, shifts: Array) -> bool:
        """Get ready to solve, and say whether the matrix is positive definite."""

    @abstractmethod
    def inverse(self, vector: Array) -> Array: ...

    def adopt(
        self, weighted: Any, norms: Array, residuals: Array, weights: Array | None, cost: float
    ) -> float:
        gradient = weighted.T @ residuals
        if not math.isfinite(cost + norms.sum() + gradient.sum()):
            return math.nan
        self.weighted, self.vectors[NORMS], self.vectors[GRADIENT] = weighted, norms, gradient
        self.local, self.weights, self.prepared_for = residuals, weights, EMPTY
        self.entries = None if hasattr(weighted, "matvec") else weighted
        return cost

    def solve(self, damping: float) -> float:
        """Damp enough that the Jacobian's error cannot pass for a decrease worth having.

        Along a direction that changes nothing, such as a gauge freedom, the gradient is only that
        error, and it promises a decrease of about `blur` times the cost over the damping.
        """
        blur = 2 * self.cutoff**2 / len(self.residuals)
        hidden = self.measured_noise / math.sqrt(self.cost) if self.cost else 0.0  # By noise.
        safe = blur / max(SPARSE_TOLERANCE, 0.01 * hidden)
        if damping >= safe or safe <= LEAST_SHIFT:
            return super().solve(damping)
        if self.shift == safe and self.is_negligible(predicted := super().solve(safe)):
            return predicted
        predicted = super().solve(damping)
        faked = predicted * max(damping, LEAST_SHIFT) <= blur * self.cost
        return super().solve(safe) if faked else predicted

    def solve_free(self) -> None:
        v = self.vectors
        movable = v[FREE] * (1 - v[PINNED]) * (v[NORMS] > 0)
        shifts = np.maximum(self.shift * v[SCALE] ** 2, LEAST_SHIFT * v[NORMS] ** 2) + (1 - movable)
        if not (np.array_equal(shifts, self.prepared_for) and (movable == self.movable).all()):
            self.movable, self.prepared_for = movable, shifts
            for _ in range(10):
                if self.prepare(shifts):
                    break
                shifts = np.maximum(100 * shifts, 1e-14 * v[NORMS] ** 2)
        held = v[STEP] * v[PINNED]
        gradient = (
            v[GRADIENT] + self.weighted.T @ (self.weighted @ held) if held.any() else v[GRADIENT]
        )
        v[STEP] = held - self.inverse(gradient * movable) * movable

    def apply_inverse(self, row: int) -> None:
        self.vectors[row] = self.inverse(self.vectors[row] * self.movable) * self.movable

    def curvature(self, row: int) -> float:
        image = np.asarray(self.weighted @ self.vectors[row], float)
        return dot(image, image)

    def units(self, movable: Array) -> Array:
        """Return 1/‖Jⱼ‖ for the variables that may move, and zero for the others."""
        return movable / np.where(movable, self.vectors[NORMS], 1.0)


class AugmentedDescent(NormalDescent):
    """Once `augmented` is set, steps come from the augmented system, and respect the bounds."""

    augmented = False
    singular = LEAST_SINGULAR_VALUE  # No step follows a scaled singular value below this.
    step: Array  # The last one solved for.
    system: Any = None  # The `AugmentedSystem` that gave the last step.

    def can_escalate(self) -> bool:
        possible = self.entries is not None and not self.augmented
        return possible and factor_fits(scipy.sparse.csc_array(self.entries))

    def escalate(self) -> bool:
        """Go over to the augmented system, and say whether that is new and possible."""
        if not self.can_escalate():
            return False
        self.augmented, self.caution = True, 1.0
        self.relinearize(None if self._differences() else self.jacobian)
        self.resume(self.settings)
        return True

    def resume(self, settings: Settings) -> None:
        super().resume(settings)
        if self.augmented:
            self.singular, self.damping = LEAST_SINGULAR_VALUE, LEAST_SINGULAR_VALUE**2
            self.prepared_for = EMPTY

    def _differences(self) -> Differences | None:
        """Return what differences J by its pattern, unless the caller chose the steps."""
        source = self.differentiate
        if not isinstance(source, SparseJacobian) or source.scheme == "cs":
            return None
        return source.differences if source.differences.adaptive else None

    def linearize(self) -> float:
        if self.augmented and self.pending is None and (differences := self._differences()):
            x = self.vectors[TRIAL].copy()
            self.pending, self.singular = self.differentiate(x, self.measured), LEAST_SINGULAR_VALUE
            self._difference_linear_rows(differences, x, self.pending)
        return super().linearize()

    def _difference_linear_rows(self, differences: Differences, x: Array, jacobian: Any) -> None:
        """Stiff rows are mostly linear, and there long steps give J nearly all its digits."""

        def secants(share: float) -> Array:
            ahead, behind = (self._clip(x + t * self._sizes(x)) - x for t in (share, -share))
            changes = [differences.changes(x, self.measured, side) for side in (ahead, behind)]
            spans = ahead - behind + (ahead == behind)  # A fixed variable has none.
            return differences.quotients(changes[0] - changes[1], spans)

        def by_row(entries: Array) -> Array:
            return np.bincount(jacobian.indices, abs(entries), jacobian.shape[0])

        slopes = secants(LONG_STEP)
        linear = by_row(slopes - secants(0.3 * LONG_STEP)) < LINEARITY * by_row(slopes)
        jacobian.data = np.where(linear[jacobian.indices], slopes, jacobian.data)

    def _sizes(self, x: Array) -> Array:
        """Return each variable's scale. It is never so small that rounding in r would hide it."""
        least = math.sqrt(np.mean(self.local**2)) * self.units(self.vectors[NORMS] > 0)
        return np.maximum(np.maximum(abs(x), abs(x).mean() or 1.0), least)

    def _clip(self, x: Array) -> Array:
        return np.clip(x, self.vectors[LOWER], self.vectors[UPPER])

    def settle(self) -> None:
        super().settle()
        if self.augmented:
            terms = (self.entries * self.entries) @ self.vectors[X] ** 2 + self.local**2
            # Noise that rounding does not explain may be in any row.
            other = max(self.rounding - ROUNDING_MARGIN * EPSILON * math.sqrt(terms.sum()), 0.0)
            self.first_order_noise = 2 * EPSILON * dot(np.sqrt(terms), abs(self.local))
            self.first_order_noise += other * norm(self.local)

    def noise(self) -> float:
        """Count it row by row: heavily weighted rows have large errors, but small residuals."""
        return self.first_order_noise + self.rounding**2 if self.augmented else super().noise()

    def solve(self, damping: float) -> float:
        if not self.augmented:
            return super().solve(damping)
        self.shift = damping
        release(self.vectors)
        self._solve_within_bounds()
        while self.cutoff > CUTOFF and self._raise_singular():
            self._solve_within_bounds()
        return self.predict()

    def _solve_within_bounds(self) -> None:
        v = self.vectors
        self.movable = (v[LOWER] < v[UPPER]) & (v[NORMS] > 0)
        units = self.units(self.movable)
        shifts = np.maximum(self.shift * (v[SCALE] * units) ** 2, self.singular**2)
        if np.array_equal(shifts, self.prepared_for):
            v[STEP] = self.step
            return
        scaled = scipy.sparse.csc_array(self.entries) @ scipy.sparse.diags_array(units)
        box = np.where(self.movable, (v[BOUNDS] - v[X]) * v[NORMS], 0.0)
        problem, self.system = BoxProblem(scaled, shifts, self.singular, -self.local, box), None
        try:
            step = problem.solve(self.noise())
        except np.linalg.LinAlgError as error:
            raise Halt(Reason.STALLED, f"{ILL_CONDITIONED} {error}") from error
        # Rounding must not leave a variable just short of its bound.
        self.step = step * units * np.where((step == box).any(axis=0), 1 + 8 * EPSILON, 1.0)
        self.system, self.prepared_for = problem.system, shifts
        v[STEP] = self.step

    def _raise_singular(self) -> bool:
        """Say whether the step's weakest direction is only J's error, and rule it out if so."""
        units = self.units(self.movable)
        weakest = self.system.damped_part(self.vectors[STEP] * self.vectors[NORMS])
        image = self.weighted @ (weakest * units)
        if not self.singular * norm(weakest) < norm(image) < self.cutoff * norm(weakest):
            return False
        # Along a gauge freedom the function changes not at all as J says.
        agreement = dot(image, self.measured_slopes(weakest * units)) / dot(image, image)
        if not abs(agreement - 1) > 0.5:
            return False
        self.singular = SINGULAR_MARGIN * norm(image) / norm(weakest)
        return True

    def measured_slopes(self, direction: Array, stretch: float = 1.0) -> Array:
        """Return J times `direction` by a central difference.

        Along a weak direction it is far more accurate than a Jacobian differenced by columns.
        """
        v = self.vectors
        # Where x is tiny, the change must still stand out from the rounding in the residuals.
        least = norm(self.local) / norm(direction * v[NORMS])
        length = stretch * max(PROBE / (abs(direction) / self._sizes(v[X])).max(), least)
        ahead, behind = (self._clip(v[X] + t * direction) for t in (length, -length))
        span = dot(ahead - behind, direction) / dot(direction, direction)  # Bounds may shorten it.
        change = (self.function(ahead).copy() - self.function(behind)) / span
        return change if self.weights is None else change * self.weights

    def confine(self, predicted: float) -> float:
        """The step keeps to the bounds already, and so does a dogleg once it is clipped."""
        if self.augmented and self.settings.control != DOGLEG:
            return predicted
        return super().confine(predicted)

    def apply_inverse(self, row: int) -> None:
        if self.augmented:
            units = self.units(self.movable)
            self.vectors[row] = units * self.system.solve(None, units * self.vectors[row])[0]
        else:
            super().apply_inverse(row)

    def correct(self) -> float:
        """Start from the residuals, since the rounding in Jᵀr would swamp the weak directions."""
        if not self.augmented:
            return super().correct()
        v, units, self.kept = self.vectors, self.units(self.movable), self.measured
        _, local, weights = self.loss.weigh(self.measured, self.caution)
        local = local if weights is None else local * weights / self.weights
        change = self.system.solve(local, self.shift * v[SCALE] ** 2 * v[STEP] * units)[0]
        change = units * self.system.without_null_part(change, self.singular)
        v[UNCORRECTED] = v[STEP]
        v[STEP] -= change
        return norm(v[SCALE] * change)

    def accelerate(self, predicted: float) -> float:
        """A secant update rests on gradients, which have that rounding."""
        return predicted if self.augmented else super().accelerate(predicted)

    def needs_sharper_jacobian(self, error: float) -> bool:
        return self.augmented and self.cost > self.rounding**2


class CheckedDescent(AugmentedDescent):
    """Checks that its solver misses no descent: before any verdict, and as a run grows long."""

    next_check, checked_cost = FIRST_CHECK, math.inf
    doubts_callers_tests = True

    def iterate(self) -> int:
        verdict = super().iterate()
        if self.passed > 1 and self._passed_by_damping():
            self.passed = 0
            return RUNNING
        return verdict

    def _passed_by_damping(self) -> bool:
        """Say whether hidden directions are why a step was short enough for `ftol` or `xtol`."""
        if self.augmented:
            return self.shift > self.singular**2 and self.solve(0.0) > 0.5 * self.cost
        if not self.doubts_callers_tests:
            return False
        # The last point's factor serves for a first look.
        self.vectors[STEP] = -self.inverse(self.vectors[GRADIENT] * self.movable) * self.movable
        if not self._misses_descent():
            return False
        self.doubts_callers_tests, self.damping = False, LEAST_SHIFT
        self.solve(0.0)
        if self._misses_descent():
            self._escalate_or_fail()
        return True

    def advance(self) -> int:
        verdict = super().advance()
        if verdict != STALLED:
            return verdict
        predicted = self.solve(0.0)
        unreached = self.augmented and self.cutoff > CUTOFF and self._matters(0.1 * predicted)
        if unreached or self._misses_descent() or self._bounds_hide_descent(predicted):
            return self._escalate_or_fail()
        return verdict

    def conclude(self, predicted: float, noise: float) -> int:
        step = self.vectors[STEP].copy()
        if self._misses_descent() or self._bounds_hide_descent(predicted):
            return self._escalate_or_fail()
        self.vectors[STEP] = step
        return super().conclude(predicted, noise)

    def propose(self) -> float:
        """Hidden directions make a run crawl, so it may never come to a verdict."""
        predicted, undamped = super().propose(), self.damping <= LEAST_SHIFT
        due = self.iterations >= self.next_check and (undamped or self.iterations >= LONG_RUN)
        if self.augmented or self.is_negligible(predicted):
            return predicted
        # The caller's tests come only after a step, and a tiny one from zero spoils differences.
        tiny = self.iterations == 0 and predicted <= SPARSE_TOLERANCE * self.cost
        if not (due or tiny):
            return predicted
        self.next_check, v = max(2 * self.iterations, FIRST_CHECK), self.vectors
        free = v[FREE].copy()
        if self.iterations >= LONG_RUN:  # Active bounds act as supports, and mask the condition.
            v[FREE] = v[LOWER] < v[UPPER]
        self.solve(0.0)
        misses, v[FREE] = self._misses_descent(), free
        if misses and self.escalate():
            return super().propose()
        crawls, self.checked_cost = self.cost > 0.5 * self.checked_cost, self.cost
        if misses and crawls and undamped and free.all() and self.iterations >= HOPELESS_RUN:
            raise Halt(Reason.STALLED, ILL_CONDITIONED)
        return super().propose()

    def _escalate_or_fail(self) -> int:
        if not self.escalate():
            raise Halt(Reason.STALLED, ILL_CONDITIONED)
        return RUNNING

    def _matters(self, decrease: float) -> bool:
        return decrease > max(MISSED * self.cost, self.noise())

    def _gradient_after_step(self) -> Array:
        v = self.vectors
        return np.asarray(v[GRADIENT] + self.weighted.T @ (self.weighted @ v[STEP]))

    def _bounds_hide_descent(self, predicted: float) -> bool:
        """Release the variables that the step, or rounding, would pull off their bounds.

        In a stiff problem the least step changes which are held, and only all together can move.
        """
        if self.augmented or not self.bounded or self.cost <= self.rounding**2:
            return False
        v, free, hides = self.vectors, self.vectors[FREE].copy(), False
        for releases in range(MOST_RELEASES + 1):
            pressure = self._gradient_after_step() * np.sign(v[GRADIENT])
            loose = (v[FREE] == 0) & (v[LOWER] < v[UPPER]) & (pressure < self.rounding * v[NORMS])
            if not loose.any():
                break
            v[FREE] += loose
            gain = self.solve(0.0) - 2 * predicted
            if hides := releases == MOST_RELEASES or self._matters(gain) or self._misses_descent():
                break
        v[FREE] = free
        return hides

    def _misses_descent(self) -> bool:
        """Say whether the cost slopes along a direction that the factor at hand hides."""
        if self.augmented:
            # A cutoff that was raised lies near a singular value by design.
            raised = self.singular > EPSILON / PROBE
            unclear = not raised and self.system.has_unclear_rank(self.singular)
            return unclear or self._slopes_below_cutoff()
        return self.cost > self.rounding**2 and self._normal_equations_miss()

    def _normal_equations_miss(self) -> bool:
        """STEP must be from the factor at hand."""
        v = self.vectors
        # Where no factor can tell whether J is singular, trust only a run that got somewhere.
        stuck = not self._matters(self.first_cost - self.cost)
        if self._seems_singular() and (stuck or self.can_escalate()):
            return True
        # Relative errors of e in J put an error of about e√Σᵢ(Jᵢⱼrᵢ)² in the gradient.
        if self.entries is None:
            terms = v[NORMS] * math.sqrt(np.mean(self.local**2))
        else:
            terms = np.sqrt((self.entries * self.entries).T @ self.local**2)
        refinement = Refinement(self.weighted, self.inverse, self.units(self.movable))
        hidden = refinement.hidden_part(self._gradient_after_step(), LEAST_SINGULAR_VALUE * terms)
        if hidden is None:
            return False
        if self.cutoff <= CUTOFF:
            return refinement.exceeds(hidden, LEAST_SINGULAR_VALUE * terms)
        # An inexact J cannot tell a weak direction from a gauge freedom, but the function can.
        if refinement.exceeds(hidden, self.cutoff * terms):
            return True
        share = MISSED
        if self.cost > SCANT_PROGRESS * self.first_cost:
            CalledDescent.solve(self, 0.0)  # Less damping singles out the weakest directions.
            # The direction still mixes singular values up to √LEAST_SHIFT, which dilute the gain.
            share = LEAST_SINGULAR_VALUE**2 / LEAST_SHIFT
        return self._function_slopes(refinement.step(hidden), refinement.unexplained, share)

    def _seems_singular(self) -> bool:
        """With no more rows than columns, only a singular J leaves a residual after the step."""
        if len(self.local) > self.vectors[FREE].sum():
            return False
        left = self.local + self.weighted @ self.vectors[STEP]
        return dot(left, left) > max(0.5 * dot(self.local, self.local), self.noise())

    def _slopes_below_cutoff(self) -> bool:
        """Say whether a direction that the augmented system takes for singular is not."""
        scaled, residuals = self.system.solve(self.local)
        if not self._matters(0.5 * dot(residuals, residuals)):
            return False
        direction = self.system.damped_part(self.system.damped_part(scaled))
        image = self.system.matrix @ direction
        if not norm(image) < self.singular * norm(direction):
            return False
        if self.cutoff > CUTOFF:
            direction *= self.units(self.movable)
            return self._function_slopes(
                direction, lambda change: self.system.solve(change)[1], MISSED
            )
        terms = dot(abs(residuals), abs(self.system.matrix) @ abs(direction))
        return abs(dot(residuals, image)) > ROUNDING_MARGIN * EPSILON * terms

    def _function_slopes(self, direction: Array, unexplained: Operator, share: float) -> bool:
        """Say whether calls of the function show a decrease by this share of the cost."""
        if not direction.any():
            return False
        slopes = unexplained(self.measured_slopes(direction))
        slope = dot(self.local, slopes)
        if not (slope and 0.5 * slope * (slope / dot(slopes, slopes)) > share * self.cost):
            return False
        # Noise and curvature would not give the same slope over other lengths.
        others = (unexplained(self.measured_slopes(direction, t)) for t in (0.3, 3.0))
        return all(abs(dot(self.local, other) - slope) < 0.1 * abs(slope) for other in others)


@kernel
def _gram(
    gram: tuple[Array, ...], columns: tuple[Array, ...], rows: tuple[Array, ...], work: Array
) -> None:
    """Fill the entries of JᵀJ in its known pattern. Each matrix is (pointers, indices, entries)."""
    for j in range(len(work)):
        for p in range(columns[0][j], columns[0][j + 1]):
            row, entry = columns[1][p], columns[2][p]
            for q in range(np.uint64(rows[0][row]), np.uint64(rows[0][row + 1])):
                work[np.uint64(rows[1][q])] += entry * rows[2][q]
        for p in range(gram[0][j], gram[0][j + 1]):
            gram[2][p], work[gram[1][p]] = work[gram[1][p]], 0.0


def _parts(matrix: Any) -> tuple[Array, Array, Array]:
    return matrix.indptr, matrix.indices, matrix.data


class SparseDescent(CheckedDescent):
    """Factors JᵀJ, and keeps its symbolic analysis for as long as the pattern holds."""

    pattern: Any = None

    def take_up(self, jacobian: Any, residuals: Array, weights: Array | None, cost: float) -> float:
        if weights is not None:
            jacobian = jacobian.copy()
            jacobian.data *= weights[jacobian.indices]
        squares = type(jacobian)((jacobian.data**2, *_parts(jacobian)[1::-1]), jacobian.shape)
        self.formed = False
        return self.adopt(jacobian, np.sqrt(squares.sum(axis=0)), residuals, weights, cost)

    def prepare(self, shifts: Array) -> bool:
        if not self.formed:
            self._form_gram()
        self.matrix.load(self.gram, None if self.movable.all() else self.movable)
        return self.matrix.factor(shifts)

    def _form_gram(self) -> None:
        jacobian = self.weighted
        structure = _parts(jacobian)[:2]
        if self.pattern is None or not all(map(np.array_equal, structure, self.pattern)):
            self.pattern, self.matrix = structure, SparseSymmetric(semidefinite=True)
            places = np.arange(1.0, jacobian.nnz + 1)
            numbered = type(jacobian)((places, *structure[::-1]), jacobian.shape)
            self.by_row = numbered.tocsr()
            self.row_order = self.by_row.data.astype(np.int64) - 1
            self.gram = (numbered.T @ self.by_row).T
            self.gram.sort_indices()
        self.by_row.data = jacobian.data[self.row_order]
        _gram(_parts(self.gram), _parts(jacobian), _parts(self.by_row), np.zeros(jacobian.shape[1]))
        self.formed = True

    def inverse(self, vector: Array) -> Array:
        return self.matrix.solve(vector)

    def advance(self) -> int:
        return RUNNING if self.iterations == 0 and self._leap() else super().advance()

    def _leap(self) -> bool:
        """Try undamped steps that may go uphill, and keep them only if they end lower.

        Long chains, as in pose graphs, must unwind through worse points, and damping makes them
        crawl (the watchdog of Chamberlain et al. 1982).
        """
        saved, cost = self.vectors.copy(), self.cost
        residuals, jacobian, last = self.residuals, self.jacobian, math.inf
        for _ in range(UPHILL_STEPS + 1):
            if self.evaluations + 1 >= self.settings.evaluation_limit:
                break
            predicted = self.solve(self.damping)
            if predicted <= 1e-3 * self.cost or not self.confine(predicted) > 0:
                break
            trial = self.evaluate()
            if not (trial < last and self.move(trial, True)):
                break
            if trial < cost:
                self.iterations += 1
                self.radius = max(self.radius, self.length)
                return True
            last = trial
        if not np.array_equal(saved[X], self.vectors[X]):
            self.vectors[:], self.cost, self.residuals = saved, cost, residuals
            self.relinearize(jacobian)
        return False


class OperatorDescent(CheckedDescent):
    """Hessian-free Gauss-Newton: conjugate gradients on products with J and its transpose."""

    matrix_free = True

    def take_up(self, jacobian: Any, residuals: Array, weights: Array | None, cost: float) -> float:
        explicit = scipy.sparse.issparse(jacobian) or isinstance(jacobian, np.ndarray)
        if weights is not None:
            rows = scipy.sparse.diags_array(weights)
            jacobian = (
                rows @ jacobian if explicit else aslinearoperator(rows) @ aslinearoperator(jacobian)
            )
        if explicit:
            squared = (jacobian * jacobian).T @ np.ones(len(residuals))
        else:  # Random signs estimate the norms of the columns (Hutchinson 1989).
            probes = (NUMPY.random(len(residuals), seed) for seed in range(16))
            squared = sum((jacobian.T @ probe) ** 2 for probe in probes) / (16 * 7 / 12)
        return self.adopt(jacobian, np.sqrt(squared), residuals, weights, cost)

    def prepare(self, shifts: Array) -> bool:
        self.shifts = shifts
        return True

    def inverse(self, vector: Array) -> Array:
        def product(direction: Array) -> Array:
            image = self.weighted.T @ (self.weighted @ direction)
            return image * self.movable + self.shifts * direction

        return solve_definite(product, self.vectors[NORMS] ** 2 + self.shifts, vector, 1e-6)[0]
