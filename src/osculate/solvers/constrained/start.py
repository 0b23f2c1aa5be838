"""Begin a constrained run: a point with finite derivatives, and a length for each variable."""

import math

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.problems.lengths import typical_lengths
from osculate.problems.reasons import Halt, Reason
from osculate.solvers.constrained.program import Iterate, Program
from osculate.solvers.constrained.secants import Curvature
from osculate.solvers.constrained.sqp import Sqp

TELLING_WIDTH = 1e3  # In lengths. Bounds that are wider apart may only stand for infinity.
WIDTH_SHARE = 1 / 3  # The mean distance between two random points of an interval.
NUDGES = (1e-8, 1e-4, 1e-2)  # Relative moves off a start that has no finite derivative.


def begin(program: Program, start: Iterate, bounds: Array, lengths: Array | None) -> Sqp:
    if not abs(start.value) < math.inf:
        raise Halt(Reason.NOT_FINITE, "The function or a constraint is not finite at the start.")
    if not program.linearize(start):
        move = NUMPY.random(len(start.x), 3) * np.where(start.x == 0, 1.0, start.x)
        nudged = (program.visit(beside(start.x, share * move, bounds)) for share in NUDGES)
        if not (near := next(filter(None, nudged), None)):
            raise Halt(Reason.NOT_FINITE, "A derivative holds NaN or infinity at the start.")
        start = near
    lengths = _first_lengths(start, bounds) if lengths is None else lengths.copy()
    return Sqp(program, start, bounds, Curvature(program, lengths))


def _first_lengths(start: Iterate, bounds: Array) -> Array:
    """Guess how far each variable has to go, from what it does to the outputs.

    A start of zeros has no size to go by, but its distance from the constraints is one.
    """
    magnitudes, x = start.output_jacobian.magnitudes(), start.x
    if x.any():
        terms = magnitudes.dot(abs(x))
        slopes = magnitudes.transposed().row_peaks(np.where(terms > 0, 1 / terms, 0.0))
        lengths = typical_lengths(NUMPY, x, slopes)
    else:
        distances = start.violations / start.jacobian.magnitudes().dot(np.ones(len(x)))
        lengths = np.full(len(x), distances.max(initial=0.0, where=distances < math.inf) or 1.0)
    widths = bounds[1] - bounds[0]
    lengths = np.where(
        (x == 0) & (widths <= TELLING_WIDTH * lengths),
        np.maximum(lengths, widths * WIDTH_SHARE),
        lengths,
    )
    return np.where(widths > 0, np.minimum(lengths, widths), lengths)


def beside(x: Array, move: Array, bounds: Array) -> Array:
    """Move each variable one way or the other, as its bounds allow."""
    ahead, behind = np.clip(x + move, *bounds), np.clip(x - move, *bounds)
    return np.where(abs(ahead - x) >= abs(behind - x), ahead, behind)
