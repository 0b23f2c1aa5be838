"""A quadratic program as a saddle point in a box, and its solution on a guessed active set.

    min over d, max over y of  gᵀd + ½dᵀHd + yᵀ(c + Jd),  with d and y each between bounds.

An inequality has 0 ≤ y ≤ ρ and an equation -ρ ≤ y ≤ ρ. That is the program with an l1 penalty ρ on
the violation, so it always has a solution. With z = (d, y), K = [H Jᵀ; J 0] and r = (g, c), each
entry of signs·(Kz + r) must be zero, or else press its z against a bound. So a variable on a bound,
an inactive inequality and a constraint that cannot hold are all treated alike: they are held.
"""

import math
from typing import NamedTuple

import numpy as np

from osculate.arrays.space import TINY, Array
from osculate.compiled.kernels import kernel
from osculate.linalg.indefinite import IndefiniteFactor
from osculate.linalg.triplets import Triplets

AT_LOWER, FREE, AT_UPPER = -1, 0, 1
MOST_REFINEMENTS = 8  # Of a linear solve. Each gains several digits, if any does.
# Shares of the terms of a row: a residual that needs no refinement, and one that is no solution.
SOLVED, UNSOLVED = 1e-12, 1e-8
ROUGHLY = 1e-4  # Such a residual is enough to see that an active set is wrong.
LEAST_TERMS = 1e-4  # A row's terms count as at least this share of the largest of its kind,
ROUNDING = 1e-3  # and a constraint's as at least this: x itself is rounded.
SLACK = 1e-13  # How far rounding may carry an entry past its bound, or a residual past zero.
MOST_EXCHANGES = 12  # More cost as much as the interior-point method.
CHEAP_SIZE = 200  # Up to this size a round costs so little that one setback is forgiven.
SMALL_SHIFT = 1e-3  # A smaller δ hardly shortens a step, so it grows by two factors at a time.
SHIFT_GROWTH, MOST_SHIFTS = 6.0, 45  # They reach 1e30. Only a matrix with NaN needs more.


class Solution(NamedTuple):
    z: Array
    states: Array  # AT_LOWER, FREE or AT_UPPER
    shift: float  # δ, if H had to be replaced by H + δI.


@kernel
def find_residuals(
    out: Array, terms: Array, matrix: tuple[Array, Array, Array], z: Array, data: tuple[Array, ...]
) -> None:
    """Write signs·(Kz + r) + shifts·z, and the sum of the magnitudes of its terms."""
    (rows, columns, values), (offset, signs, shifts) = matrix, data
    for p in range(len(z)):
        out[p], terms[p] = offset[p], abs(offset[p])
    k = 0
    while k < len(values):  # A run of entries in one row is summed in registers.
        row, i, total, size = rows[k], np.uint64(rows[k]), 0.0, 0.0
        while k < len(values) and rows[k] == row:
            j, value, k = np.uint64(columns[k]), values[k], k + 1
            total, size = total + value * z[j], size + abs(value * z[j])
            if i != j:
                out[j], terms[j] = out[j] + value * z[i], terms[j] + abs(value * z[i])
        out[i], terms[i] = out[i] + total, terms[i] + size
    for p in range(len(z)):
        out[p] = signs[p] * out[p] + shifts[p] * z[p]


@kernel
def _solve_error(
    out: Array, residuals: Array, terms: Array, signs: Array, free: Array, variables: int
) -> float:
    """Write the right side of Newton's equations, and return its largest share of a row's terms."""
    error = 0.0
    for start, end, least in ((0, variables, TINY), (variables, len(out), ROUNDING)):
        for j in range(np.uint64(start), np.uint64(end)):
            if free[j] and LEAST_TERMS * terms[j] > least:
                least = LEAST_TERMS * terms[j]
        for j in range(np.uint64(start), np.uint64(end)):
            out[j] = -signs[j] * residuals[j] * free[j]
            if not abs(out[j]) <= error * (terms[j] + least):
                error = abs(out[j]) / (terms[j] + least) if out[j] == out[j] else np.inf
    return error


@kernel
def _hold(z: Array, free: Array, states: Array, lower: Array, upper: Array) -> None:
    for j in range(len(z)):
        if states[j] == FREE and lower[j] == upper[j]:
            states[j] = AT_LOWER
        free[j] = states[j] == FREE
        if free[j]:
            z[j] = min(max(z[j], lower[j]), upper[j])
        else:
            z[j] = lower[j] if states[j] == AT_LOWER else upper[j]


@kernel
def _exchange(
    states: Array, z: Array, residuals: Array, terms: Array, lower: Array, upper: Array
) -> int:
    """Hold what has crossed a bound, and free what is pulled off one. Return how many changed."""
    changes = 0
    for j in range(len(z)):
        state = states[j]
        if state == FREE:
            states[j] = AT_LOWER * (z[j] < lower[j] - SLACK) + AT_UPPER * (z[j] > upper[j] + SLACK)
        elif state * residuals[j] > SLACK * terms[j] + ROUNDING * SLACK and lower[j] < upper[j]:
            states[j] = FREE
        changes += states[j] != state
    return changes


class Saddle:
    """The entries of z are the variables, the multipliers, and any that border H."""

    radius = math.inf  # It narrows the box of the variables, where their own bounds are further.

    def __init__(
        self, matrix: Triplets, factor: IndefiniteFactor, offset: Array, box: Array, variables: int
    ) -> None:
        """`matrix` is one triangle of K, and `box` has the lower bounds over the upper."""
        self.entries, self.factor, self.signs = matrix[:3], factor, factor.signs
        self.offset, self.box, self.variables = offset, box, variables
        self.lower, self.upper = box[0], box[1]
        self.shift, self.least_shift = 0.0, 1.0
        self.shifts, self.residuals = np.zeros(len(offset)), np.empty(len(offset))
        self.terms, self.right_side = np.empty(len(offset)), np.empty(len(offset))
        self.free = np.empty(len(offset), bool)

    def set_shift(self, shift: float) -> None:
        if shift != self.shift:
            self.shift = self.shifts[: self.variables] = shift

    def find_residuals(self, z: Array) -> None:
        find_residuals(
            self.residuals, self.terms, self.entries, z, (self.offset, self.signs, self.shifts)
        )

    def is_convex(self, barrier: Array | None = None) -> bool:
        """Factor the free part of K, and say whether H curves up along the constraints."""
        diagonal = self.shifts if barrier is None else self.shifts + barrier
        return self.factor.factor(self.entries[2], diagonal, self.free)

    def convexify(self, barrier: Array | None = None) -> bool:
        """Raise δ until it does (Wächter and Biegler 2006, algorithm IC)."""
        for _ in range(MOST_SHIFTS):
            if self.is_convex(barrier):
                return True
            growth = SHIFT_GROWTH ** (2 if self.shift < SMALL_SHIFT else 1)
            self.set_shift(max(growth * self.shift, self.least_shift))
        return False

    def hold(self, z: Array, states: Array) -> None:
        _hold(z, self.free, states, self.lower, self.upper)

    def _error(self, z: Array) -> float:
        self.find_residuals(z)
        return _solve_error(
            self.right_side, self.residuals, self.terms, self.signs, self.free, self.variables
        )

    def solve_free(self, z: Array, enough: float = SOLVED) -> float:
        """Move the free entries of z until their residuals vanish. Return the error that is left.

        Where that place is not unique, they move no more than they must.
        """
        self.find_residuals(z)
        z -= self.factor.solve(self.signs * self.residuals * self.free)
        return self._refine(z, self._error(z), enough)

    def _refine(self, z: Array, error: float, enough: float) -> float:
        for _ in range(MOST_REFINEMENTS):
            if error <= enough:
                break
            z += self.factor.solve(self.right_side)
            last, error = error, self._error(z)
            if not error < last / 2:
                break
        return error

    def exchange(self, z: Array, states: Array, may_shift: bool, rounds: int) -> Solution | None:
        """Run the primal-dual active-set method (Hintermüller, Ito and Kunisch 2002).

        From a good guess it is exact in a round or two. Return None if it makes no headway.
        """
        z, states, fewest, setbacks = z.copy(), states.copy(), math.inf, 0
        for _ in range(rounds):
            self.hold(z, states)
            if not (self.convexify() if may_shift else self.is_convex()):
                return None
            error = self.solve_free(z, ROUGHLY)
            given = self.residuals, self.terms, self.lower, self.upper
            if not (changes := _exchange(states, z, *given)) and error > SOLVED:
                error = self._refine(z, error, SOLVED)
                if error > UNSOLVED and self.factor.sharpen():
                    error = self.solve_free(z)
                changes = _exchange(states, z, *given)
            if not changes:
                self.hold(z, states)
                return Solution(z, states, self.shift) if error <= UNSOLVED else None
            fewest, setbacks = min(fewest, changes), setbacks + (changes >= fewest)
            if setbacks > (len(z) <= CHEAP_SIZE) or not error <= ROUGHLY:
                break
        return None
