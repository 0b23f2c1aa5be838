"""How least-squares runs ended, read by name from the flat reports that kernels write."""

from functools import cached_property
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.derivatives.differences import SCHEMES
from osculate.problems.problem import NEAR_ZERO
from osculate.problems.reasons import Reason, interruption
from osculate.solvers.squares.vectors import CUTOFF

REASONS, CONVERGED = tuple(Reason), Reason.CONVERGED
# A report starts with these numbers. Then comes x, and from a dense run (JᵀJ)⁻¹ and [R Qᵀr], flat.
HEADER = 12
VERDICT, COST, ITERATIONS, EVALUATIONS, JACOBIANS, PASSED, NOISE, FIRST_COST = range(8)
# `vectors` defines the last three.
FULL_RANK, HAS_UNMOVED, DEFINITE, GENERIC = range(8, HEADER)
GTOL, FTOL, XTOL, FTOL_AND_XTOL = range(1, 5)  # SciPy's statuses for the caller's tests.
MEASURED_MARGIN, GUESSED_MARGIN = 2, 100  # On the noise.


def report_width(size: int, is_dense: bool = True) -> int:
    return HEADER + (2 * size * (size + 1) if is_dense else size)


class Outcome:
    """One run. A sparse one has no `r_factor`, but has its `gradient` and `column_norms`."""

    residuals: Any = None  # At x, before any loss, if they are known.
    jacobian: Any = None
    first_norms: Any = None  # Of the Jacobian's columns at the caller's start, if they are known.
    derivatives = "tape"
    cutoff = CUTOFF  # The relative error of the Jacobian, with a margin.
    is_noisy = False  # Whether the function was measured to be much noisier than rounding.
    message = ""
    has_advice = False  # As in `Halt`.
    matrix_free = False
    # Of a sparse run: a direction, and its singular value.
    flattest: tuple[Array, float] | None = None

    def __init__(self, report: Array, size: int) -> None:
        head = report[:HEADER].tolist()
        self.reason, self.passed = REASONS[int(head[VERDICT])], int(head[PASSED])
        self.cost, self.first_cost, self.noise = head[COST], head[FIRST_COST], head[NOISE]
        self.iterations, self.evaluations = int(head[ITERATIONS]), int(head[EVALUATIONS])
        self.jacobians, self.full_rank = int(head[JACOBIANS]), head[FULL_RANK] > 0
        self.has_unmoved, self.is_generic = head[HAS_UNMOVED] > 0, head[GENERIC] > 0
        self.is_definite = head[DEFINITE] > 0  # Whether JᵀJ alone proves a minimum.
        self.x, self.report = report[HEADER : HEADER + size], report
        self.is_dense = len(report) > HEADER + size

    @property
    def inverse(self) -> Array:
        """(JᵀJ)⁻¹, if J has `full_rank`."""
        size = len(self.x)
        return self.report[HEADER + size : HEADER + size * (size + 1)].reshape(size, size)

    @property
    def r_factor(self) -> Array:
        """R of J = QR, if the run `is_dense`."""
        size = len(self.x)
        return self.report[HEADER + size * (size + 1) :].reshape(size, size + 1)[:, :-1]

    @property
    def qtr(self) -> Array:
        """Qᵀr, the part of the residuals that a Gauss-Newton step would remove."""
        size = len(self.x)
        return self.report[HEADER + size * (size + 2) :: size + 1]

    @cached_property
    def gradient(self) -> Array:
        return self.r_factor.T @ self.qtr

    @cached_property
    def column_norms(self) -> Array:
        return np.sqrt(np.sum(self.r_factor**2, axis=0))

    @property
    def is_plain(self) -> bool:
        """Whether it converged by the caller's own test, or where curvature is the proof."""
        # On a tail that has faded, a difference may reach back to where the residuals are large.
        is_blind = self.cost <= NEAR_ZERO * self.first_cost and self.derivatives in SCHEMES
        is_proved = self.is_definite and not (self.has_unmoved or is_blind)
        return self.reason is CONVERGED and (self.passed > 0 or is_proved)

    @property
    def is_exact(self) -> bool:
        return self.cost <= self.slack

    @property
    def slack(self) -> float:
        """A gain that noise puts out of reach. Rounding is only guessed, so it gets a margin."""
        return self.noise * (MEASURED_MARGIN if self.is_noisy else GUESSED_MARGIN)

    def add_work(self, other: "Outcome") -> None:
        self.iterations += other.iterations
        self.evaluations += other.evaluations
        self.jacobians += other.jacobians


class Outcomes:
    """Many dense runs, as arrays with an entry or a row for each. Indexing gives one `Outcome`."""

    def __init__(self, reports: Array, size: int) -> None:
        self.reports, self.size = reports, size
        self.reason, self.cost, self.noise = (reports[:, k] for k in (VERDICT, COST, NOISE))
        self.passed, self.full_rank, self.has_unmoved, self.is_definite, self.is_generic = (
            reports[:, k] > 0 for k in (PASSED, FULL_RANK, HAS_UNMOVED, DEFINITE, GENERIC)
        )
        self.x = reports[:, HEADER : HEADER + size]
        middle = HEADER + size * (size + 1)
        self.inverses = reports[:, HEADER + size : middle].reshape(-1, size, size)  # (JᵀJ)⁻¹
        self.r_factors = reports[:, middle:].reshape(-1, size, size + 1)[..., :-1]

    def __getitem__(self, k: int) -> Outcome:
        return Outcome(self.reports[k], self.size)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the best outcome so far."""

    def __init__(self, outcome: Outcome) -> None:
        halt = interruption()
        self.outcome, outcome.reason, outcome.message = outcome, halt.reason, halt.message
