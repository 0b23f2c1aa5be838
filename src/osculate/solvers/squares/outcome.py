"""How one least-squares run ended."""

from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.reasons import Reason, interruption
from osculate.solvers.squares.vectors import CUTOFF, HEADER

REASONS, CONVERGED = tuple(Reason), Reason.CONVERGED


class Outcome:
    """Read from a report. A sparse run has no triangle, and gives its gradient and norms itself."""

    residuals: Any = None  # At x, before any loss, if they are known.
    jacobian: Any = None
    derivatives = "tape"
    cutoff = CUTOFF  # The relative error of the Jacobian, with a margin.
    is_noisy = False  # Whether the function was measured to be much noisier than rounding.
    message = ""
    matrix_free = False
    known_slopes: tuple[Array, Array]

    def __init__(self, report: Array, size: int) -> None:
        head = report[:HEADER].tolist()
        verdict, self.cost, iterations, calls, jacobians, passed, regular, still, self.noise = head
        self.iterations, self.evaluations = int(iterations), int(calls)
        self.jacobians, self.passed = int(jacobians), int(passed)
        self.reason, self.regular, self.still = REASONS[int(verdict)], regular > 0, still > 0
        self.x, self.matrices = report[HEADER : HEADER + size], report[HEADER + size :]

    @property
    def inverse(self) -> Array:
        """(JᵀJ)⁻¹, if J is `regular`."""
        size = len(self.x)
        return self.matrices[: size * size].reshape(size, size)

    @property
    def triangle(self) -> Any:
        size = len(self.x)
        return self.matrices[size * size :].reshape(size, size + 1) if self.matrices.size else None

    def slopes(self) -> tuple[Array, Array]:
        """Return the gradient, and the norms of the Jacobian's columns."""
        if self.triangle is None:
            return self.known_slopes
        factor = self.triangle[:, :-1]
        return factor.T @ self.triangle[:, -1], np.sqrt(np.sum(factor**2, axis=0))

    @property
    def is_plain(self) -> bool:
        """Whether it converged with full rank, or by the caller's own test."""
        return self.reason is CONVERGED and (self.regular or self.passed > 0)

    @property
    def slack(self) -> float:
        """A gain that noise puts out of reach. Rounding is only guessed, so it gets a margin."""
        return self.noise * (2 if self.is_noisy else 100)

    def add_work(self, other: "Outcome") -> None:
        self.iterations += other.iterations
        self.evaluations += other.evaluations
        self.jacobians += other.jacobians


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the best outcome so far."""

    def __init__(self, outcome: Outcome) -> None:
        halt = interruption()
        self.outcome, outcome.reason, outcome.message = outcome, halt.reason, halt.message
