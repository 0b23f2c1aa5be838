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

from osculate.arrays.space import Array
from osculate.compiled.kernels import kernel
from osculate.linalg.indefinite import IndefiniteFactor
from osculate.linalg.triplets import Triplets

AT_LOWER, FREE, AT_UPPER = -1, 0, 1
MOST_REFINEMENTS = 8  # Of a linear solve. Each gains several digits, if any does.
# Shares of the terms of a row: a residual that needs no refinement, and one that is no solution.
SOLVED, UNSOLVED = 1e-14, 1e-8
SLACK = 1e-13  # How far rounding may carry an entry past its bound, or a force past zero.
MOST_EXCHANGES = 12  # More cost as much as the interior-point method.
SHIFT_GROWTH, LARGEST_SHIFT = 6.0, 1e30


class Solution(NamedTuple):
    z: Array
    states: Array  # AT_LOWER, FREE or AT_UPPER
    shift: float  # δ, if H had to be replaced by H + δI.


@kernel
def find_forces(
    out: Array, terms: Array, matrix: tuple[Array, Array, Array], z: Array, data: tuple[Array, ...]
) -> None:
    """Write signs·(Kz + r) + shifts·z, and the sum of the magnitudes of its terms."""
    (rows, columns, values), (offset, signs, shifts) = matrix, data
    for j in range(len(z)):
        out[j], terms[j] = offset[j], abs(offset[j])
    for k in range(len(values)):
        i, j = rows[k], columns[k]
        out[i], terms[i] = out[i] + values[k] * z[j], terms[i] + abs(values[k] * z[j])
        if i != j:
            out[j], terms[j] = out[j] + values[k] * z[i], terms[j] + abs(values[k] * z[i])
    for j in range(len(z)):
        out[j] = signs[j] * out[j] + shifts[j] * z[j]


@kernel
def _residual(out: Array, forces: Array, terms: Array, signs: Array, free: Array) -> float:
    """Write the right side of Newton's equations, and return its largest share of a row's terms."""
    largest, error = 0.0, 0.0
    for j in range(len(out)):
        largest = max(largest, terms[j] * free[j])
    for j in range(len(out)):
        out[j] = -signs[j] * forces[j] * free[j]
        share = abs(out[j]) / (terms[j] + 1e-4 * largest + 1e-300)
        error = share if not share <= error else error
    return error


@kernel
def _hold(z: Array, free: Array, states: Array, lower: Array, upper: Array) -> None:
    for j in range(len(z)):
        if states[j] == FREE and lower[j] == upper[j]:
            states[j] = AT_LOWER
        free[j] = states[j] == FREE
        if not free[j]:
            z[j] = lower[j] if states[j] == AT_LOWER else upper[j]


@kernel
def _exchange(
    states: Array, z: Array, forces: Array, terms: Array, lower: Array, upper: Array
) -> int:
    """Hold what has crossed a bound, and free what is pulled off one. Return how many changed."""
    changes = 0
    for j in range(len(z)):
        state = states[j]
        if state == FREE:
            states[j] = AT_LOWER * (z[j] < lower[j] - SLACK) + AT_UPPER * (z[j] > upper[j] + SLACK)
            z[j] = min(max(z[j], lower[j]), upper[j])
        elif state * forces[j] > SLACK * terms[j] + 1e-3 * SLACK and lower[j] < upper[j]:
            states[j] = FREE
        changes += states[j] != state
    return changes


class Saddle:
    """The entries of z are the variables, the multipliers, and any that border H."""

    def __init__(
        self, matrix: Triplets, factor: IndefiniteFactor, offset: Array, box: Array, variables: int
    ) -> None:
        """`matrix` is one triangle of K, and `box` has the lower bounds over the upper."""
        self.entries, self.factor, self.signs = matrix[:3], factor, factor.signs
        self.offset, (self.lower, self.upper), self.variables = offset, box, variables
        self.shift, self.least_shift = 0.0, 1.0
        self.shifts, self.forces, self.terms, self.right_side = np.zeros((4, len(offset)))
        self.free = np.empty(len(offset), bool)

    def set_shift(self, shift: float) -> None:
        self.shift = self.shifts[: self.variables] = shift

    def find_forces(self, z: Array) -> None:
        find_forces(
            self.forces, self.terms, self.entries, z, (self.offset, self.signs, self.shifts)
        )

    def is_convex(self, barrier: Array | None = None) -> bool:
        """Factor the free part of K, and say whether H curves up along the constraints."""
        diagonal = self.shifts if barrier is None else self.shifts + barrier
        return self.factor.factor(self.entries[2], diagonal, self.free)

    def convexify(self, barrier: Array | None = None) -> bool:
        """Raise δ until it does (Wächter and Biegler 2006, algorithm IC)."""
        while not self.is_convex(barrier):
            if self.shift > LARGEST_SHIFT:
                return False
            self.set_shift(max(SHIFT_GROWTH * self.shift, self.least_shift))
        return True

    def hold(self, z: Array, states: Array) -> None:
        _hold(z, self.free, states, self.lower, self.upper)

    def settle(self, z: Array) -> float:
        """Move the free entries of z to where no force acts, and return the error that is left.

        Where that place is not unique, they move no more than they must.
        """
        last = math.inf
        for left in range(MOST_REFINEMENTS, -1, -1):
            self.find_forces(z)
            error = _residual(self.right_side, self.forces, self.terms, self.signs, self.free)
            if not (left and SOLVED < error < last / 2):
                break
            z += self.factor.solve(self.right_side)
            last = error if left < MOST_REFINEMENTS else math.inf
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
            error = self.settle(z)
            changes = _exchange(states, z, self.forces, self.terms, self.lower, self.upper)
            if not changes:
                return Solution(z, states, self.shift) if error <= UNSOLVED else None
            fewest, setbacks = min(fewest, changes), setbacks + (changes >= fewest)
            if setbacks > 1 or not error <= UNSOLVED:
                break
        return None
