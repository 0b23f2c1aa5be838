"""Sparse linear least squares within bounds, by an interior-point method on the augmented system.

In an ill-conditioned problem the signs of the gradient say little about which bounds are active,
and active-set methods find them one factorization at a time.
"""

from typing import Any

import numpy as np

from osculate.arrays.space import TINY, Array, dot
from osculate.linalg.augmented import AugmentedSystem

GAP = 1e-12  # The duality gap at which to stop, relative to the cost at s = 0.
MOST_ITERATIONS = 100
TO_BOUNDARY = 0.995  # The share of the way to a bound that one step may go.
MARGIN = 0.1  # How far inside its bounds the iteration starts, as a share of the unbounded step.


class BoxProblem:
    """Minimizes ½‖As - b‖² + ½sᵀdiag(shifts)s for lower ≤ s ≤ upper, where lower ≤ 0 ≤ upper."""

    system: AugmentedSystem  # The last one factored.

    def __init__(self, matrix: Any, shifts: Array, cutoff: float, b: Array, box: Array) -> None:
        self.matrix, self.shifts, self.cutoff, self.b = matrix, shifts, cutoff, b
        self.lower, self.upper = box
        self.fixed = self.lower == self.upper

    def solve(self, noise: float) -> Array:
        """Return the minimum, to within `noise` in the cost."""
        # A step from near the answer leaves the active bounds as they are.
        on_bound = (self.lower == 0) | (self.upper == 0)
        s, gradient = self._solve_holding(on_bound, np.zeros(len(on_bound)))
        pulled_off = on_bound & np.where(gradient < 0, self.upper > 0, self.lower < 0)
        if (pulled_off := pulled_off & (gradient != 0)).any():
            on_bound = self.fixed
            s = self._solve_holding(on_bound, np.zeros(len(s)))[0]
        if np.array_equal(s, self._clip(s)):
            return s
        tolerance = GAP * dot(self.b, self.b)
        inner, active = self._interior_point(abs(s).max(), tolerance)
        # Put the active variables exactly on their bounds, unless that spoils the answer.
        nearer = np.where(inner - self.lower < self.upper - inner, self.lower, self.upper)
        s = self._clip(self._solve_holding(active, np.where(active, nearer, 0.0))[0])
        return s if self._cost(s) <= self._cost(inner) + tolerance + noise else self._clip(inner)

    def _clip(self, s: Array) -> Array:
        return np.clip(s, self.lower, self.upper)

    def _cost(self, s: Array) -> float:
        residuals = self.matrix @ s - self.b
        return 0.5 * (dot(residuals, residuals) + dot(s, self.shifts * s))

    def _factor(self, shifts: Array, held: Array) -> None:
        vars(self).pop("system", None)  # Two factors may not fit.
        self.system = AugmentedSystem(self.matrix, shifts, held)

    def _solve_holding(self, held: Array, values: Array) -> tuple[Array, Array]:
        """Return the minimum with some variables held at `values`, and the gradient there."""
        self._factor(self.shifts, held)
        s, residuals = self.system.solve(self.b - self.matrix @ values)
        s = np.where(held, values, self.system.without_null_part(s, self.cutoff))
        return s, self.shifts * s - self.matrix.T @ residuals

    def _interior_point(self, length: float, tolerance: float) -> tuple[Array, Array]:
        """Return the minimum and its active set, by Mehrotra's predictor and corrector.

        This is Nocedal and Wright's algorithm 16.4. Each finite bound has a slack and a multiplier.
        """
        margin = MARGIN * np.minimum(length, self.upper - self.lower)
        s = np.clip(0.0, self.lower + margin, self.upper - margin)
        gaps = np.array([s - self.lower, self.upper - s])
        sides, owners = np.nonzero(np.isfinite(gaps) & ~self.fixed)
        signs, slacks = 1.0 - 2 * sides, gaps[sides, owners]
        multipliers = dot(self.b, self.b) / len(slacks) / slacks

        def by_variable(values: Array) -> Array:
            return np.bincount(owners, values, len(s))

        def newton(target: Array) -> tuple[Array, Array, Array, float]:
            """Return the changes that make slacks times multipliers `target`, and their room."""
            pull = by_variable(signs * target / slacks) - self.shifts * s
            step = self.system.solve(self.b - self.matrix @ s, pull)[0]
            primal = signs * step[owners]
            dual = (target - multipliers * primal) / slacks - multipliers
            fastest = max((-primal / slacks).max(), (-dual / multipliers).max(), TINY)
            return step, primal, dual, 1 / fastest

        infeasibility = 1.0  # What is left of the first error in the multipliers.
        for _ in range(MOST_ITERATIONS):
            self._factor(self.shifts + by_variable(multipliers / slacks), self.fixed)
            gap = dot(slacks, multipliers)
            _, primal, dual, room = newton(np.zeros(len(slacks)))
            if gap <= tolerance and infeasibility <= GAP:
                # Tapia's indicator: at an active bound the slack vanishes, not the multiplier.
                return s, self.fixed | (by_variable(primal / slacks < dual / multipliers) > 0)
            share = min(room, 1.0)
            centring = (dot(slacks + share * primal, multipliers + share * dual) / gap) ** 3
            step, primal, dual, room = newton(centring * gap / len(slacks) - share * primal * dual)
            share = min(TO_BOUNDARY * room, 1.0)
            s, infeasibility = s + share * step, (1 - share) * infeasibility
            slacks, multipliers = slacks + share * primal, multipliers + share * dual
        raise np.linalg.LinAlgError("The interior-point method did not converge.")
