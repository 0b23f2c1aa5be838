"""A least-squares problem, and one run on it by whichever solver suits its derivatives."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from scipy.linalg import solve_triangular

from osculate.arrays.space import EMPTY, EPSILON, Array, dot
from osculate.derivatives.coloured import SparseJacobian
from osculate.derivatives.jacobians import DifferencedJacobian
from osculate.problems.losses import LINEAR, Loss
from osculate.problems.reasons import Halt, Reason
from osculate.solvers.squares.called import CalledDenseDescent, CalledDescent
from osculate.solvers.squares.dense import DenseDescent, report_width
from osculate.solvers.squares.descent import (
    CONVERGED,
    LEVENBERG_MARQUARDT,
    NOT_FINITE,
    RUNNING,
    STALLED,
    Settings,
)
from osculate.solvers.squares.differenced import DifferencedDescent
from osculate.solvers.squares.outcome import Interrupted, Outcome
from osculate.solvers.squares.tall import CHUNK, TallDescent, taped_jacobian
from osculate.solvers.squares.taped import Sample, run_fits
from osculate.solvers.squares.tuning import Tolerances, tuned
from osculate.solvers.squares.vectors import (
    BOUNDS,
    COST,
    EVALUATIONS,
    GRADIENT,
    HEADER,
    NOISE,
    NORMS,
    SCALE,
    START,
    VERDICT,
    VectorDescent,
)
from osculate.tape.trace import Tape

NO_OWN_DATA = np.empty((1, 0, 0))


class Residuals:
    """(model(x) - target) * weight, or whitened by a Cholesky factor. It can be pickled."""

    def __init__(
        self, model: Callable[[Array], Array], target: Array = EMPTY, weight: Array = EMPTY
    ) -> None:
        self.model, self.target, self.weight = model, target, weight
        self.count = target.size

    def __call__(self, x: Array) -> Array:
        values = self.model(x)
        if len(values) != self.count:
            if self.count:
                raise ValueError(f"The function gave {len(values)} values, not {self.count}.")
            self.count = len(values)
        if self.target.size:
            values = values - self.target
        return self.whiten(values) if self.weight.size else values

    def whiten(self, rows: Array) -> Array:
        if self.weight.ndim == 2:
            return solve_triangular(self.weight, rows, lower=True, check_finite=False)
        return (rows.T * self.weight).T if self.weight.size else rows

    def unwhiten(self, residuals: Array) -> Array:
        if self.weight.ndim == 2:
            return self.weight @ residuals
        return residuals / self.weight if self.weight.size else residuals


class Task:
    """`setup` has four rows: the start, the bounds, and the caller's scale or zeros."""

    tape: Tape | None = None
    jacobian: Callable[[Array], Any] | None = None  # The caller's, of the model.
    automatic = False  # Whether that Jacobian is an array library's, and so beyond doubt.
    precision = EPSILON  # The rounding of the residuals and of that Jacobian.
    algebra: Any = np  # The library whose threads should work on large matrices.
    scheme = "2-point"
    pattern: Any = None
    relative_step: Any = None
    mapper: Callable[..., Any] = map
    loss = Loss(LINEAR, 1.0, EMPTY)
    control: int | None = None  # None lets the kind of Jacobian decide.
    matrix_free = dense_only = False
    bold = False  # Whether to start with undamped steps, which solve a linear problem at once.
    evaluation_limit: float | None = None
    tolerances: Tolerances | None = None
    observe: Callable[[VectorDescent], None] | None = None

    def __init__(self, residuals: Residuals, setup: Array) -> None:
        self.residuals, self.setup = residuals, setup

    def variant(self, **changes: Any) -> "Task":
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def cost(self, x: Array) -> float:
        return self.loss.weigh(self.residuals(x.copy()), 1.0)[0]

    @property
    def points(self) -> int:
        return self.residuals.count or self.residuals(self.setup[START].copy()).size

    @property
    def is_compiled(self) -> bool:
        plain = self.residuals.weight.ndim == 1 and not callable(self.loss.kind)
        return self.tape is not None and plain and not self.matrix_free

    def attempt(self, setup: Array) -> Outcome:
        """Run from one setup to the solver's own verdict."""
        outcome = self._attempt_taped(setup) if self.is_compiled else self._attempt_called(setup)
        if outcome.reason == Reason.INTERRUPTED:
            raise Interrupted(outcome)
        return outcome

    def _attempt_taped(self, setup: Array) -> Outcome:
        assert self.tape is not None
        if self.observe is None and self.tape.data.shape[1] <= CHUNK:
            return Outcome(self._run_compiled(setup[None])[0], setup.shape[1])
        descent = TallDescent(self._sample(), setup.shape[1], self.settings("exact"))
        return self._conclude(descent, *self._drive(descent, descent.start(setup)))

    def attempt_each(self, setups: Array) -> tuple[Array, Array]:
        """Return the costs and the points that many setups lead to."""
        if self.is_compiled:
            reports = self._run_compiled(setups)
            return reports[:, COST], reports[:, HEADER : HEADER + setups.shape[2]]
        outcomes = [self.attempt(setup) for setup in setups]
        return np.array([one.cost for one in outcomes]), np.array([one.x for one in outcomes])

    def settings(self, kind: str) -> Settings:
        size = self.setup.shape[1]
        settings = tuned(kind, size, self.control, self.evaluation_limit, self.tolerances)
        if self.bold:
            return settings._replace(control=LEVENBERG_MARQUARDT, damping=1e-30)
        return settings

    def _run_compiled(self, setups: Array) -> Array:
        assert self.tape is not None
        shared, data = (*self.tape, self.loss.kind, self.loss.scale), self.residuals
        given = NO_OWN_DATA, data.target[None], data.weight[None], setups
        return run_fits(shared, *given, self.settings("exact"))

    def _sample(self) -> Sample:
        assert self.tape is not None
        assert isinstance(self.loss.kind, int)
        data = NO_OWN_DATA[0], self.residuals.target, self.residuals.weight
        return Sample(*self.tape, *data, self.loss.kind, self.loss.scale)

    def _attempt_called(self, setup: Array) -> Outcome:
        x, differences = setup[START].copy(), None
        given = partial(taped_jacobian, self.tape) if self.tape is not None else self.jacobian
        if given is None:
            plan = self.mapper, setup[START], setup[BOUNDS], self.scheme, self.relative_step
            differences = (
                DifferencedJacobian(self.residuals, *plan)
                if self.pattern is None
                else SparseJacobian(self.pattern, self.residuals, *plan)
            )
            data = self.residuals.whiten(self.residuals.target)
            differences.data_size = math.sqrt(dot(data, data))
        differentiate = differences or (lambda x, residuals: self.residuals.whiten(given(x)))  # type: ignore[misc]
        residuals = self.residuals(x.copy())
        if not math.isfinite(dot(residuals, residuals)):
            return _not_finite(x, residuals)
        first = residuals, differentiate(x, residuals)
        kind, name = self._descent_for(first[1], differences is not None)
        settings = self.settings(name)
        descent = kind(self.residuals, differentiate, self.loss, first, len(x), settings)
        descent.algebra = self.algebra
        if self.precision > EPSILON:
            # The margins on the noise, made for float64, would swallow half of float32's digits.
            descent.precision, descent.cutoff = self.precision / 32, 4 * self.precision
        if differences is None:
            ending = self._drive(descent, descent.start(setup))
        else:
            ending = self._drive_differenced(descent, differences, setup)
        outcome = self._conclude(descent, *ending)
        outcome.residuals, outcome.jacobian = descent.residuals, descent.jacobian
        outcome.matrix_free = descent.matrix_free
        outcome.is_noisy = differences is not None and differences.precision > 1e3 * EPSILON
        outcome.derivatives = (
            differences.scheme if differences else "tape" if self.tape else "given"
        )
        return outcome

    def _descent_for(self, jacobian: Any, differenced: bool) -> tuple[type[CalledDescent], str]:
        if isinstance(jacobian, np.ndarray) and not self.matrix_free:
            return (DifferencedDescent, "forward") if differenced else (CalledDenseDescent, "exact")
        if self.dense_only and not isinstance(jacobian, np.ndarray):
            raise ValueError("tr_solver='exact' needs a dense Jacobian: leave `tr_solver` out.")
        from osculate.solvers.squares.sparse import OperatorDescent, SparseDescent

        if scipy.sparse.issparse(jacobian) and not self.matrix_free:
            # A few full rows would make JᵀJ dense.
            products = np.sum(np.bincount(jacobian.indices).astype(float) ** 2)
            if min(products, jacobian.shape[1] ** 2) <= max(100 * jacobian.nnz, 4e6):
                return SparseDescent, "sparse"
        return OperatorDescent, "sparse"

    def _drive_differenced(
        self, descent: CalledDescent, differences: DifferencedJacobian, setup: Array
    ) -> tuple[int, str]:
        """Run on forward differences, and go on with central ones if they could do better."""

        def follow_accuracy() -> None:
            descent.magnitude = differences.data_size
            descent.measured_noise = differences.noise
            descent.cutoff = 10 * differences.error

        follow_accuracy()
        verdict, message = self._drive(descent, descent.start(setup))
        for _ in range(4):
            forward = differences.scheme == "2-point"
            stuck = verdict in (STALLED, NOT_FINITE) and descent.cost < math.inf
            blurred = verdict == CONVERGED and not descent.passed and forward
            blurred = blurred and descent.needs_sharper_jacobian(differences.error)
            # The caller's `gtol` is for the true gradient, which forward differences only estimate.
            by_gradient = verdict == CONVERGED and forward and descent.settings.gtol > 0
            if not (stuck or blurred or (by_gradient and descent.passed <= 1)):
                break
            descent.passed = 0
            noise, norms = differences.noise, descent.vectors[NORMS].copy()
            differences.sharpen()
            descent.relinearize()
            follow_accuracy()
            same = np.allclose(descent.vectors[NORMS], norms, rtol=0.5, atol=0.0)
            if not forward and same and differences.noise <= 2 * noise:
                break
            if descent.fade and not same:  # The old columns were noise, and so is their scale.
                descent.vectors[SCALE] = descent.vectors[NORMS]
            descent.resume(
                self.settings("central" if isinstance(descent, DenseDescent) else "sparse")
            )
            verdict, message = self._drive(descent, True)
        return verdict, message

    def _drive(self, descent: VectorDescent, finite: bool) -> tuple[int, str]:
        verdict = RUNNING if finite else NOT_FINITE
        try:
            while verdict == RUNNING:
                before = descent.iterations
                verdict = descent.iterate()
                if self.observe is not None and descent.iterations > before:
                    self.observe(descent)
        except Halt as halt:
            return halt.reason, halt.message
        except KeyboardInterrupt:
            return Reason.INTERRUPTED, ""
        return verdict, ""

    def _conclude(self, descent: Any, verdict: int, message: str) -> Outcome:
        vectors, size = descent.vectors, descent.vectors.shape[1]
        dense = isinstance(descent, DenseDescent)
        try:
            if descent.cost < math.inf and verdict != Reason.INTERRUPTED:
                descent.prepare_errors()
        except KeyboardInterrupt:
            verdict = Reason.INTERRUPTED
        report = np.empty(report_width(size) if dense else HEADER + size)
        descent.report(int(verdict), report)
        outcome = Outcome(report, size)
        outcome.message, outcome.known_slopes = message, (vectors[GRADIENT], vectors[NORMS])
        outcome.cutoff = descent.cutoff
        return outcome


def _not_finite(x: Array, residuals: Array) -> Outcome:
    report = np.append(np.zeros(HEADER), x)
    report[[VERDICT, COST, EVALUATIONS, NOISE]] = NOT_FINITE, math.nan, 1, EPSILON
    outcome = Outcome(report, len(x))
    outcome.residuals, outcome.known_slopes = residuals, (x * math.nan, x * math.nan)
    return outcome
