"""Mehrotra's interior-point method for a `Saddle`. It needs no guess, and finds the active set.

Each bound has a gap and a force, whose product is driven to zero. Row 0 of these arrays is for the
lower bounds and row 1 for the upper. An entry without bounds, or with equal ones, has no force.
"""

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.kernels import kernel
from osculate.solvers.constrained.saddle import AT_LOWER, AT_UPPER, FREE, Saddle, Solution

MOST_ITERATIONS = 80  # Ten or twenty are usual.
FIRST_GAP = 0.1  # From a bound, unless the box is narrower.
TO_BOUNDARY = 0.995  # The share of the way to a zero gap or force that a step may go.
SOLVED_PRODUCT = 1e-22  # Of a gap and its force. An entry where both vanish is then good to 1e-11.
LONG_STEP = 0.5  # After a shorter one, the active set cannot be told yet.
SETTLED_SHARE = 0.01  # A guess is tried once so few of its states have changed.
FINISHING_ROUNDS = 4


@kernel
def _enter(z: Array, gaps: Array, lower: Array, upper: Array) -> None:
    for j in range(len(z)):
        margin = min(FIRST_GAP, (upper[j] - lower[j]) / 4)
        z[j] = min(max(0.0, lower[j] + margin), upper[j] - margin)
        gaps[0, j], gaps[1, j] = z[j] - lower[j], upper[j] - z[j]


@kernel
def _first_forces(duals: Array, gaps: Array, forces: Array) -> None:
    """Give each pair the same product, which is of the size that the forces call for."""
    total, count = 0.0, 0
    for j in range(len(forces)):
        if 0 < gaps[0, j] < np.inf:
            total, count = total + abs(forces[j]) * min(gaps[0, j], gaps[1, j], 1.0), count + 1
    for j in range(len(forces)):
        for side in range(2):
            is_bounded = 0 < gaps[0, j] < np.inf
            duals[side, j] = max(total / count, 1e-2) / gaps[side, j] if is_bounded else 0.0


@kernel
def _prepare(barrier: Array, aims: Array, gaps: Array, duals: Array) -> None:
    for j in range(len(barrier)):
        barrier[j] = aims[0, j] = aims[1, j] = 0.0
        if duals[0, j] > 0:
            barrier[j] = duals[0, j] / gaps[0, j] + duals[1, j] / gaps[1, j]


@kernel
def _right_side(out: Array, forces: Array, signs: Array, gaps: Array, aims: Array) -> None:
    for j in range(len(out)):
        out[j] = 0.0
        if gaps[0, j] > 0:
            out[j] = signs[j] * (aims[0, j] / gaps[0, j] - aims[1, j] / gaps[1, j] - forces[j])


@kernel
def _dual_steps(out: Array, step: Array, gaps: Array, duals: Array, aims: Array) -> float:
    """Write the changes of the forces, and return the length at which a gap or a force vanishes."""
    steepest = 0.0
    for side in range(2):
        for j in range(len(step)):
            out[side, j] = 0.0
            if duals[side, j] > 0:
                gap, dual, move = gaps[side, j], duals[side, j], (1 - 2 * side) * step[j]
                out[side, j] = (aims[side, j] - dual * move) / gap - dual
                steepest = max(steepest, -move / gap, -out[side, j] / dual)
    return 1 / steepest


@kernel
def _aim(
    aims: Array, length: float, step: Array, changes: Array, gaps: Array, duals: Array
) -> float:
    """From the predictor, set the products that the corrector aims for. Return their mean now."""
    now, then, count = 0.0, 0.0, 0
    for side in range(2):
        for j in range(len(step)):
            if duals[side, j] > 0:
                gap, dual, move = gaps[side, j], duals[side, j], (1 - 2 * side) * step[j]
                then += (gap + length * move) * (dual + length * changes[side, j])
                now, count = now + gap * dual, count + 1
    centre = now / count * min(then / now, 1.0) ** 3
    for side in range(2):
        for j in range(len(step)):
            aims[side, j] = centre - length * (1 - 2 * side) * step[j] * changes[side, j]
    return now / count


@kernel
def _advance(
    z: Array, states: Array, length: float, step: Array, changes: Array, gaps: Array, duals: Array
) -> int:
    """Take the step, guess the states, and return how many changed.

    A bound is active if its gap shrinks faster than its force, in any units (Tapia's indicators).
    """
    changed = 0
    for j in range(len(z)):
        z[j] += length * step[j]
        state, near = FREE, 0 if gaps[0, j] <= gaps[1, j] else 1
        if duals[0, j] > 0:
            if (1 - 2 * near) * step[j] / gaps[near, j] < min(
                changes[near, j] / duals[near, j], -0.2
            ):
                state = AT_UPPER if near else AT_LOWER
            for side in range(2):
                gaps[side, j] += length * (1 - 2 * side) * step[j]
                duals[side, j] += length * changes[side, j]
        changed, states[j] = changed + (state != states[j]), state
    return changed


def solve_inside(saddle: Saddle) -> Solution:
    """Follow the central path until the active set shows, and finish exactly on that set."""
    size, forces, right_side = len(saddle.offset), saddle.forces, saddle.right_side
    z, barrier, states = np.empty(size), np.empty(size), np.zeros(size, np.int8)
    gaps, duals, aims, changes = np.empty((4, 2, size))
    _enter(z, gaps, saddle.lower, saddle.upper)
    saddle.find_forces(z)
    _first_forces(duals, gaps, forces)
    movable, tried = gaps[0] > 0, b""

    def newton_step() -> tuple[Array, float]:
        _right_side(right_side, forces, saddle.signs, gaps, aims)
        step = saddle.factor.solve(right_side)
        return step, _dual_steps(changes, step, gaps, duals, aims)

    for _ in range(MOST_ITERATIONS):
        _prepare(barrier, aims, gaps, duals)
        saddle.free[:] = movable
        if not saddle.convexify(barrier):
            break
        saddle.find_forces(z)
        step, longest = newton_step()
        product = _aim(aims, min(longest, 1.0), step, changes, gaps, duals)
        step, longest = newton_step()
        if not (product > SOLVED_PRODUCT and abs(step.sum()) < np.inf):
            break
        length = min(TO_BOUNDARY * longest, 1.0)
        changed = _advance(z, states, length, step, changes, gaps, duals)
        if length > LONG_STEP and changed <= SETTLED_SHARE * size and states.tobytes() != tried:
            if exact := saddle.exchange(z, states, False, FINISHING_ROUNDS):
                return exact
            tried = states.tobytes()
    # The last guess may be out of date, so only what has reached its bound is held there.
    states[(gaps.min(axis=0) > SOLVED_PRODUCT**0.5)] = FREE
    saddle.hold(z, states)
    return Solution(z.clip(saddle.lower, saddle.upper), states, saddle.shift)
