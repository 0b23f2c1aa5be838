"""How one least-squares run ended."""

from typing import Any

import numpy as np

from osculate.core.reasons import Reason, interruption
from osculate.linalg.space import Array
from osculate.squares.vectors import CUTOFF, HEADER

REASONS = tuple(Reason)


class Outcome:
    """Read from a report. A sparse run has no triangle, and gives its gradient and norms itself."""

    triangle: Any = None
    inverse: Any = None  # (JᵀJ)⁻¹, if J is `regular`.
    residuals: Any = None  # At x, before any loss, if they are known.
    jacobian: Any = None
    derivatives = "tape"
    cutoff = CUTOFF  # The relative error of the Jacobian, with a margin.
    message = ""
    matrix_free = False
    known_slopes: tuple[Array, Array]

    def __init__(self, report: Array, size: int) -> None:
        verdict, self.cost, *counts, regular, self.noise = report[:HEADER].tolist()
        self.iterations, self.evaluations, self.jacobians, self.passed = map(int, counts)
        self.reason, self.regular = REASONS[int(verdict)], bool(regular)
        self.x, middle = report[HEADER : HEADER + size], HEADER + size * (size + 1)
        if len(report) > HEADER + size:
            self.inverse = report[HEADER + size : middle].reshape(size, size)
            self.triangle = report[middle:].reshape(size, size + 1)

    def slopes(self) -> tuple[Array, Array]:
        """Return the gradient, and the norms of the Jacobian's columns."""
        if self.triangle is None:
            return self.known_slopes
        factor = self.triangle[:, :-1]
        return factor.T @ self.triangle[:, -1], np.sqrt(np.sum(factor**2, axis=0))

    @property
    def is_plain(self) -> bool:
        """Whether it converged with full rank, or by the caller's own test."""
        return self.reason == Reason.CONVERGED and bool(self.regular or self.passed)

    def add_work(self, other: "Outcome") -> None:
        self.iterations += other.iterations
        self.evaluations += other.evaluations
        self.jacobians += other.jacobians


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the best outcome so far."""

    def __init__(self, outcome: Outcome) -> None:
        halt = interruption()
        self.outcome, outcome.reason, outcome.message = outcome, halt.reason, halt.message
