"""Mehrotra's interior-point method for a `Saddle`. It needs no guess, and finds the active set.

Each bound has a gap and a dual, whose product is driven to zero; `centring` has their layout.
"""

import numpy as np

from osculate.arrays.space import NUMPY, Array, dot
from osculate.compiled.kernels import kernel, vector_kernel
from osculate.solvers.constrained.centring import centre, cold_start, warm_start
from osculate.solvers.constrained.saddle import AT_LOWER, AT_UPPER, FREE, Saddle, Solution

MOST_ITERATIONS = 80  # Ten or twenty are usual.
TO_BOUNDARY = 0.995  # The share of the way to a zero gap or dual that a step may go.
SOLVED_PRODUCT = 1e-22  # Of a gap and its dual. An entry where both vanish is then good to 1e-11.
# The active set can be told after a long step, once little is left of the first lags. It is tried
# for a few rounds when hardly any of its states have changed.
LONG_STEP, LEFT_OF_LAG, SETTLED_SHARE, FINISHING_ROUNDS = 0.5, 1e-2, 3e-4, 3
# A step of the outer loop that is this long will be followed by others. So in a program of some
# size, it may miss the best value of the model by a share.
LONG_MOVE, ROUGH_SIZE, ROUGH_SHARE = 0.05, 50, 1e-2
ROUGH_LAG = 1e-3  # What may then be left of the first lags.
# Two steps in a row this short show that the duals began far too small. They then grow.
SHORT_STEP, DUAL_GROWTH, MOST_RESTARTS = 0.05, 100.0, 4
ACTIVE_SHRINK = 0.2  # The gap of an active bound loses at least this share in Newton's step.


@kernel
def _right_side(
    out: Array, barrier: Array, pairs: Array, aims: Array, saddle: tuple[Array, ...]
) -> None:
    """Write the right side of Newton's equations, and the diagonal that the bounds add."""
    (gaps, duals, lags), (residuals, signs) = (pairs[0], pairs[1], pairs[2]), saddle
    for j in range(len(out)):
        below, above = 1 / gaps[0, j], 1 / gaps[1, j]
        push = (aims[0, j] - duals[0, j] * lags[0, j]) * below
        push -= (aims[1, j] - duals[1, j] * lags[1, j]) * above
        out[j] = signs[j] * (push - residuals[j])
        barrier[j] = duals[0, j] * below + duals[1, j] * above


@vector_kernel
def _changes(out: Array, step: Array, pairs: Array, aims: Array) -> float:
    """Write those of the gaps and duals, and return the length at which one of them vanishes."""
    steepest = 0.0
    for side in range(2):
        gaps, duals, lags, gap_steps, dual_steps = (
            pairs[0, side],
            pairs[1, side],
            pairs[2, side],
            out[0, side],
            out[1, side],
        )
        for j in range(len(step)):
            gap_steps[j] = ((1 - 2 * side) * step[j] + lags[j]) * (duals[j] > 0)
            dual_steps[j] = (aims[side, j] - duals[j] * gap_steps[j]) / gaps[j] - duals[j]
        for j in range(len(step)):
            if -gap_steps[j] > steepest * gaps[j] or -dual_steps[j] > steepest * duals[j]:
                steepest = max(-gap_steps[j] / gaps[j], -dual_steps[j] / duals[j])
    return 1 / steepest


@vector_kernel
def _aim(aims: Array, length: float, changes: Array, pairs: Array) -> tuple[float, int]:
    """Set the products that the corrector aims for. Return the present ones' sum and count."""
    now, then, count = 0.0, 0.0, 0
    for side in range(2):
        gaps, duals, gap_steps, dual_steps = (
            pairs[0, side],
            pairs[1, side],
            changes[0, side],
            changes[1, side],
        )
        for j in range(len(gaps)):
            then += (gaps[j] + length * gap_steps[j]) * (duals[j] + length * dual_steps[j])
            now, count = now + gaps[j] * duals[j], count + (duals[j] > 0)
    centre = now / count * min(then / now, 1.0) ** 3
    for side in range(2):
        duals, gap_steps, dual_steps = pairs[1, side], changes[0, side], changes[1, side]
        for j in range(len(duals)):
            aims[side, j] = (centre - length * gap_steps[j] * dual_steps[j]) * (duals[j] > 0)
    return now, count


@kernel
def _advance(
    z: Array, states: Array, length: float, step: Array, changes: Array, pairs: Array
) -> int:
    """Take the step, guess the states, and return how many changed.

    A bound is active if its gap shrinks faster than its dual, in any units (Tapia's indicators).
    """
    (gaps, duals, lags), changed = (pairs[0], pairs[1], pairs[2]), 0
    for j in range(len(z)):
        near = 0 if gaps[0, j] <= gaps[1, j] else 1
        gap_step = changes[0, near, j] * duals[near, j]
        dual_step = changes[1, near, j] * gaps[near, j]
        is_active = gap_step < min(dual_step, -ACTIVE_SHRINK * gaps[near, j] * duals[near, j])
        state = (AT_UPPER if near else AT_LOWER) if is_active else FREE
        changed, states[j], z[j] = changed + (state != states[j]), state, z[j] + length * step[j]
    for side in range(2):
        for j in range(len(z)):
            gaps[side, j] += length * changes[0, side, j]
            duals[side, j] += length * changes[1, side, j]
            lags[side, j] *= 1 - length
    return changed


def solve_inside(saddle: Saddle, guess: Array | None) -> Solution:
    """Follow the central path until the active set shows, and finish exactly on that set.

    `guess` is a z with the last multipliers, if there are any.
    """
    path, tried, short_steps, restarts = CentralPath(saddle, guess), b"", 0, 0
    for _ in range(MOST_ITERATIONS):
        if not path.advance():
            break
        short_steps = (short_steps + 1) * (path.length < SHORT_STEP)
        if path.lag > LEFT_OF_LAG:
            if short_steps > 1 and restarts < MOST_RESTARTS:
                short_steps, restarts = 0, restarts + 1
                path.restart()
        elif rough := path.rough_solution():
            return rough
        elif path.is_settled() and tried != path.states.tobytes():
            tried = path.states.tobytes()
            if exact := saddle.exchange(path.z, path.states, False, FINISHING_ROUNDS):
                return exact
    # The last guess may be out of date, so only what has reached its bound is held there.
    path.states[path.pairs[0].min(axis=0) > SOLVED_PRODUCT**0.5] = FREE
    saddle.hold(path.z, path.states)
    return Solution(path.z.clip(saddle.lower, saddle.upper), path.states, saddle.shift)


class CentralPath:
    lag = length = 1.0  # What is left of the first lags, and the share of the last step taken.
    total, count, changed = 0.0, 1, 0  # The products' sum and number; the states that changed.

    def __init__(self, saddle: Saddle, guess: Array | None) -> None:
        self.saddle, size = saddle, len(saddle.offset)
        self.pairs, self.changes = np.empty((3, 2, size)), np.empty((2, 2, size))
        self.aims, self.barrier = np.empty((2, size)), np.empty(size)
        self.states, self.movable = np.zeros(size, np.int8), saddle.lower < saddle.upper
        self.given = saddle.residuals, saddle.signs * self.movable
        if guess is None:
            self.z = cold_start(saddle, self.pairs)
        else:
            self.z = warm_start(saddle, self.pairs, guess)

    def _newton_step(self) -> tuple[Array, float]:
        step = self.saddle.factor.solve(self.saddle.right_side)
        return step, _changes(self.changes, step, self.pairs, self.aims)

    def advance(self) -> bool:
        """Take a predictor and a corrector step. Say whether there was anything left to gain."""
        saddle, shift = self.saddle, self.saddle.shift
        system = saddle.right_side, self.barrier, self.pairs, self.aims, self.given
        self.aims[:], saddle.free[:] = 0.0, self.movable
        saddle.find_residuals(self.z)
        _right_side(*system)
        if not saddle.convexify(self.barrier):
            return False
        if saddle.shift > shift:  # It is now another program.
            self.lag = 1.0
            saddle.find_residuals(self.z)
            _right_side(*system)
        predicted = min(self._newton_step()[1], 1.0)
        self.total, self.count = _aim(self.aims, predicted, self.changes, self.pairs)
        _right_side(*system)
        step, longest = self._newton_step()
        if not (self.total > SOLVED_PRODUCT * self.count and abs(NUMPY.total(step)) < np.inf):
            return False
        self.length = min(TO_BOUNDARY * longest, 1.0)
        self.changed = _advance(self.z, self.states, self.length, step, self.changes, self.pairs)
        self.lag *= 1 - self.length
        return True

    def restart(self) -> None:
        self.z, self.lag = self.z.clip(self.saddle.lower, self.saddle.upper), 1.0
        centre(self.pairs, self.z, self.saddle.box, DUAL_GROWTH * self.total / self.count)

    def is_settled(self) -> bool:
        return self.length > LONG_STEP and self.changed <= SETTLED_SHARE * len(self.z)

    def rough_solution(self) -> Solution | None:
        """The sum of the products bounds how far the model's value is from its best."""
        saddle, size = self.saddle, self.saddle.variables
        is_long = NUMPY.largest(self.z[:size]) >= LONG_MOVE
        if len(self.z) < ROUGH_SIZE or self.lag > ROUGH_LAG or not is_long:
            return None
        if self.total * (1 - self.length) > ROUGH_SHARE * dot(abs(saddle.offset), abs(self.z)):
            return None
        z, is_held = self.z.clip(saddle.lower, saddle.upper), self.states[size:] != FREE
        bounds = np.where(self.states == AT_LOWER, saddle.lower, saddle.upper)[size:]
        z[size:][is_held] = 0.0
        return None if bounds[is_held].any() else Solution(z, self.states, saddle.shift)
