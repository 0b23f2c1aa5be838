"""The least-squares loop's work array and kernels. The rows are private to this package."""

import math
from typing import Any

import numpy as np

from osculate.arrays.space import EPSILON, Array, dot
from osculate.compiled.kernels import constants, kernel, vector_kernel
from osculate.linalg.triangular import clear
from osculate.problems.bounds import is_free
from osculate.problems.parameters import Parameters

# The rows of `vectors`. Kernels take them all at once, which keeps calls cheap.
ROWS = 18
START, LOWER, UPPER, SCALE, X, GRADIENT, NORMS, FREE, STEP, TRIAL, PEAK = constants(ROWS)[:11]
LAST_STEP, LAST_GRADIENT, UNCORRECTED, WAS_PINNED, PINNED, WORK, SPARE = constants(ROWS)[11:]
BOUNDS = slice(LOWER, UPPER + 1)

CUTOFF = 1e-13  # For a Jacobian that is exact but for rounding.
LEAST_SCALE = 1e-150  # Its square can still be held.
TO_BOUNDARY = 0.9  # The share of its way to a bound that a variable goes at first...
NEAR_BOUNDARY = 1e-2  # ...unless that way is less than this share of its step.
SPECIAL = 1e-6  # Relative to a variable's start: a distance that still counts as a special place.
UNMOVED = 1e-7  # Relative to a variable's start.
LONGEST_JITTER = 1e-3  # Relative to a variable.
LEAST_SHARE = 0.15  # Of a jitter, for any variable.
GOLDEN_RATIO = 1.618033988749895  # The fractional parts of its multiples never repeat.


def setups_of(parameters: Parameters) -> Array:
    """Return the rows START to SCALE for each fit; with no scale, it follows the Jacobian."""
    rows: Any = parameters[:SCALE] if parameters.scale is None else parameters
    return np.array(rows, ndmin=3) if rows[0].ndim == 1 else np.stack(np.broadcast_arrays(*rows), 1)


@vector_kernel
def survey(vectors: Array, scale_decay: float) -> float:
    """Update the scale and the free set at a new point; return Σ(‖Jⱼ‖xⱼ)²."""
    v, total = vectors, 0.0
    for j in range(v.shape[1]):
        if scale_decay > 0:
            v[SCALE, j] = max(v[NORMS, j], scale_decay * v[SCALE, j], LEAST_SCALE)
        v[FREE, j] = is_free(v[X, j], v[GRADIENT, j], v[LOWER, j], v[UPPER, j])
        v[WAS_PINNED, j], v[PINNED, j] = v[PINNED, j], 0.0
        v[PEAK, j] = max(v[PEAK, j], v[NORMS, j])
        total += (v[NORMS, j] * v[X, j]) ** 2
    return total


@kernel
def defer(vectors: Array, least: float) -> bool:
    """Hold the variables whose whole size moves the residuals less than `least`; say if any."""
    v, found = vectors, False
    for j in range(v.shape[1]):
        size = max(abs(v[X, j]), abs(v[START, j]) if v[START, j] else 1.0)
        if v[FREE, j] and 0 < v[NORMS, j] * size < least:
            v[FREE, j], found = 0.0, True
    return found


@kernel
def draw_jitter(vectors: Array, change: float) -> None:
    """Set WORK to an uneven move, each variable changing the residuals by about `change`."""
    v = vectors
    for j in range(v.shape[1]):
        longest = LONGEST_JITTER * max(abs(v[X, j]), abs(v[X, j] + v[STEP, j]))
        share = (LEAST_SHARE + (j + 1) * GOLDEN_RATIO % 1) * (1 - 2 * (j % 2))
        moves = v[FREE, j] and not v[PINNED, j] and v[NORMS, j] > 0
        v[WORK, j] = share * min(change / v[NORMS, j], longest) if moves else 0.0


@kernel
def is_definite(vectors: Array, inverse: Array, least: float, first_norm: float) -> bool:
    """Say whether moving any variable by its span, and refitting, adds over `least` to ‖r‖².

    `inverse` is (JᵀJ)⁻¹, flat, and `first_norm` is ‖r‖ at the start.
    """
    v, size, definite = vectors, vectors.shape[1], True
    for j in range(size):
        length = abs(v[START, j]) if v[START, j] else min(first_norm / v[PEAK, j], 1.0)
        span = max(abs(v[X, j]), length)
        definite &= v[LOWER, j] == v[UPPER, j] or span > math.sqrt(least * inverse[j * (size + 1)])
    return definite


@vector_kernel
def scaled_dot(vectors: Array, left: int, right: int) -> float:
    total = 0.0
    for j in range(vectors.shape[1]):
        total += (vectors[left, j] * vectors[SCALE, j]) * (vectors[right, j] * vectors[SCALE, j])
    return total


@kernel
def set_up(vectors: Array, setup: Array) -> bool:
    """Forget any earlier fit, and say whether this one has bounds."""
    v, bounded = vectors, False
    clear(v)
    for j in range(v.shape[1]):
        v[X, j] = v[TRIAL, j] = v[START, j] = setup[START, j]
        v[LOWER, j], v[UPPER, j] = setup[LOWER, j], setup[UPPER, j]
        v[SCALE, j] = setup[SCALE, j] if len(setup) > SCALE else 0.0
        bounded |= v[LOWER, j] > -np.inf or v[UPPER, j] < np.inf
    return bounded


@kernel
def release(vectors: Array) -> None:
    for j in range(vectors.shape[1]):
        vectors[STEP, j] = vectors[PINNED, j] = 0.0


@kernel
def pin(vectors: Array) -> int:
    """Pin the variables whose step crosses a bound, and count them.

    At first one goes only most of the way: an amplitude of zero would hide its other parameters.
    """
    v, count = vectors, 0
    for j in range(v.shape[1]):
        target = v[X, j] + v[STEP, j]
        if not v[PINNED, j] and (target < v[LOWER, j] or target > v[UPPER, j]):
            gap = (v[LOWER, j] if target < v[LOWER, j] else v[UPPER, j]) - v[X, j]
            near = NEAR_BOUNDARY * abs(v[STEP, j]) * (v[X, j] != v[START, j])
            whole = v[WAS_PINNED, j] or abs(gap) <= near
            v[STEP, j], v[PINNED, j] = gap * (1 + 4 * EPSILON if whole else TO_BOUNDARY), 1.0
            count += 1
    return count


@kernel
def place(vectors: Array) -> None:
    v = vectors
    for j in range(v.shape[1]):
        target = v[X, j] + v[STEP, j]
        # What rounding leaves of a step to zero would pass for the variable's scale.
        target = target if abs(target) > 4 * EPSILON * abs(v[X, j]) else 0.0
        v[TRIAL, j] = min(max(target, v[LOWER, j]), v[UPPER, j])


@kernel
def arrive(vectors: Array, linearized: bool) -> None:
    """Go to TRIAL. SPARE holds the gradient that was left behind, if there is a new one."""
    v = vectors
    for j in range(v.shape[1]):
        v[LAST_STEP, j], v[X, j] = v[TRIAL, j] - v[X, j], v[TRIAL, j]
        if linearized:
            v[LAST_GRADIENT, j] = v[SPARE, j]


@vector_kernel
def length_and_slope(vectors: Array) -> tuple[float, float]:
    return math.sqrt(scaled_dot(vectors, STEP, STEP)), dot(vectors[GRADIENT], vectors[STEP])


@kernel
def relative_step(vectors: Array) -> float:
    v, reach = vectors, 0.0
    for j in range(v.shape[1]):
        if v[STEP, j]:
            reach = max(reach, abs(v[STEP, j]) / max(abs(v[X, j]), abs(v[START, j])))
    return reach


@kernel
def has_unmoved(vectors: Array) -> bool:
    """Say whether some variable is where it started, though no bound held it there."""
    v, found = vectors, False
    for j in range(v.shape[1]):
        unmoved = abs(v[X, j] - v[START, j]) <= UNMOVED * (abs(v[START, j]) if v[START, j] else 1.0)
        found |= unmoved and v[LOWER, j] < v[START, j] < v[UPPER, j]
    return found


@kernel
def is_generic(vectors: Array) -> bool:
    """Say whether x is as good as random, so that functions which agree there are the same.

    A term that a tape lacks may well vanish at a start, at a bound or at zero.
    """
    v, generic = vectors, not has_unmoved(vectors)
    for j in range(v.shape[1]):
        x, near = v[X, j], SPECIAL * abs(v[START, j])
        is_inside = v[LOWER, j] < x < v[UPPER, j]
        is_clear = is_inside and abs(x) > near and abs(x - v[START, j]) > near
        generic &= is_clear or v[LOWER, j] == v[UPPER, j]
    return generic


@kernel
def optimality(vectors: Array) -> float:
    """Return the largest entry of the gradient that no bound holds."""
    largest = 0.0
    for j in range(vectors.shape[1]):
        largest = max(largest, abs(vectors[GRADIENT, j]) * vectors[FREE, j])
    return largest


@kernel
def cosine(vectors: Array, cost: float) -> float:
    """Return the largest cosine between the residuals and a free column of the Jacobian."""
    largest = 0.0
    for j in range(vectors.shape[1]):
        if vectors[GRADIENT, j] and vectors[FREE, j]:
            largest = max(largest, abs(vectors[GRADIENT, j]) / vectors[NORMS, j])
    return largest / math.sqrt(2 * cost) if cost > 0 else 0.0


@kernel
def add_damped(vectors: Array, out: int, damping: float, source: int) -> None:
    for j in range(vectors.shape[1]):
        vectors[out, j] += damping * vectors[SCALE, j] * (vectors[SCALE, j] * vectors[source, j])


@kernel
def steepest(vectors: Array) -> None:
    v = vectors
    for j in range(v.shape[1]):
        v[WORK, j] = -v[FREE, j] * (v[GRADIENT, j] / v[SCALE, j]) / v[SCALE, j]
