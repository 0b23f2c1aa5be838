"""Trust-region subproblems: minimize gᵀs + ½sᵀAs subject to sᵀ diag(metric) s ≤ radius²."""

import math
from collections.abc import Callable

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.compiled.kernels import jitable
from osculate.linalg.krylov import distance_to_sphere
from osculate.linalg.symmetric import Symmetric

TOLERANCE = 0.02  # Of a step's length and decrease. The radius itself is only a guess.
MAX_FACTORS = 100  # A guard: Newton's iteration on the shift needs a few, and bisection some tens.
INVERSE_ITERATIONS = 3  # Few suffice, since the shift is near the least eigenvalue where it counts.
# Where Newton's iteration fails, the next shift lies at least this share into the bracket: the
# first above an estimate of the least eigenvalue, the second above a mere bound.
ABOVE_ESTIMATE, ABOVE_BOUND = 0.05, 0.1
# With no upper end to the bracket, the shift grows by this factor, from just above rounding.
GROWTH, FIRST_SHIFT = 4, 1e-12
# The bracket is spent once its relative width is rounding, or its shifts can change no entry.
NARROWEST, NEGLIGIBLE_SHIFT = 1e-14, 1e-20


@jitable
def next_shift(shift: float, length: float, sensitivity: float, radius: float) -> float:
    """Take a Newton step on 1/‖s(λ)‖ = 1/radius. `sensitivity` is (Ms)ᵀ(A + λM)⁻¹(Ms)."""
    return shift + length * length / sensitivity * (length - radius) / radius


def exact_step(
    matrix: Symmetric,
    factor: Callable[[float], bool],
    gradient: Array,
    metric: Array,
    radius: float,
    tolerance: float = TOLERANCE,
) -> Array:
    """Solve to a relative `tolerance`, the hard case included (Moré and Sorensen 1983).

    `factor(λ)` factors the matrix plus λ times the metric, and says whether that is definite.
    """
    dot, ratios = NUMPY.dot, matrix.diagonal() / metric
    # With A = 0, this shift would put the step on the boundary.
    gradient_shift = math.sqrt(NUMPY.squared_length(gradient, metric)) / radius
    least = ratios.item(ratios.argmin())  # On short vectors, `min` takes five times as long.
    low, high = -least if least < 0 else 0.0, math.inf
    shift = 2 * low + gradient_shift if low else 0.0
    best = np.zeros(len(gradient))
    for _ in range(MAX_FACTORS):
        guess = math.nan
        if factor(shift):
            step = -matrix.solve(gradient)
            weighted = metric * step
            squared = dot(step, weighted)
            length = math.sqrt(squared)
            if abs(length - radius) <= tolerance * radius or (length < radius and shift == 0):
                return step
            if 0 < (sensitivity := dot(weighted, matrix.solve(weighted))) < math.inf:
                guess = next_shift(shift, length, sensitivity, radius)
            if not length < radius:
                low, best = shift, step * (radius / length)
            else:
                high = shift
                mode, lowest = matrix.lowest_mode(metric, INVERSE_ITERATIONS)
                mode *= math.copysign(1.0, dot(mode, weighted))
                extra = distance_to_sphere(squared, dot(mode, weighted), 1.0, radius)
                best = step + extra * mode if lowest < 0 else step
                twice_decrease = shift * radius * radius - dot(step, gradient)
                if extra * extra * (lowest + shift) <= tolerance * twice_decrease:  # Lemma 3.4.
                    return best
                low = max(low, -lowest)
                if not guess > low:
                    guess = low + ABOVE_ESTIMATE * (high - low)
        else:
            low = shift
        if not low < guess < high:
            guess = (
                max(GROWTH * low, gradient_shift, FIRST_SHIFT)
                if high == math.inf
                else max(math.sqrt(low * high), low + ABOVE_BOUND * (high - low))
            )
        if high - low <= NARROWEST * low or high < NEGLIGIBLE_SHIFT:
            break
        shift = guess
    return best


@jitable
def dogleg_weights(
    squared: float, curvature: float, cross: float, newton: float, radius: float
) -> tuple[float, float]:
    """Return the weights of the descent direction d and the Newton step n on Powell's path.

    The arguments are dᵀMd, dᵀAd, dᵀMn and nᵀMn, for a Newton step that is beyond `radius`.
    """
    if curvature * radius <= squared * math.sqrt(squared):
        return radius / math.sqrt(squared), 0.0
    cauchy = squared / curvature
    corner, toward = cauchy * cauchy * squared, cauchy * cross
    share = distance_to_sphere(corner, toward - corner, newton - 2 * toward + corner, radius)
    return cauchy * (1 - share), share


def dogleg_step(
    gradient: Array, newton: Array, curvature: float, metric: Array, radius: float
) -> Array:
    """Follow Powell's path by the Cauchy point. `curvature` is that along gradient/metric."""
    dot, descent = NUMPY.dot, -gradient / metric
    squared = dot(newton, metric * newton)
    if squared <= radius * radius:
        return newton
    slopes = -dot(descent, gradient), -dot(newton, gradient)
    weights = dogleg_weights(slopes[0], curvature, slopes[1], squared, radius)
    return weights[0] * descent + weights[1] * newton
