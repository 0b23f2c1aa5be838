"""What the run's own last iterates show of the curvature, at no cost in calls."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import islice

import numpy as np
from scipy.linalg import lapack

from osculate.arrays.space import NUMPY, Array, Vector
from osculate.compiled.kernels import kernel
from osculate.derivatives.differences import row_norms
from osculate.problems.problem import Point, Problem
from osculate.verdict.known_curvature import Curvature, from_root

LENGTH = 32  # Iterates that are kept, where their memory is no matter.
MOST_KEPT = 200  # Variables. Among more, only two milestones are kept.
MOST_SPANNED = 12  # Variables. Among more, the last steps seldom span every direction.
NEARBY = 0.1  # In spans. Steps from further away say little of the curvature here.
# Steps are independent if their cosines, in the Hessian's metric, have no eigenvalue below this, or
# below this many times their asymmetry, which shows how far the function is from a quadratic.
INDEPENDENT, ASYMMETRIES = 1e-5, 2.0


@kernel
def _take_pairs(pairs: Array, iterates: Array, spans: Array) -> int:
    """Write steps s and changes in gradient y, scaled to sᵀy = 1, and return their number.

    `iterates` holds x and the gradient, latest first. They count until one is not `NEARBY`.
    """
    for k in range(len(iterates) - 1):
        curvature = 0.0
        for i in range(len(spans)):
            if abs(iterates[k + 1, 0, i] - iterates[0, 0, i]) > NEARBY * spans[i]:
                return k
            pairs[0, k, i] = iterates[k, 0, i] - iterates[k + 1, 0, i]
            pairs[1, k, i] = iterates[k, 1, i] - iterates[k + 1, 1, i]
            curvature += pairs[0, k, i] * pairs[1, k, i]
        for i in range(len(spans)):
            pairs[0, k, i] /= np.sqrt(curvature)
            pairs[1, k, i] /= np.sqrt(curvature)
    return len(iterates) - 1


@kernel
def _symmetrize(matrix: Array) -> float:
    """Replace a matrix by its symmetric part, and return the largest change; or NaN."""
    largest = total = 0.0
    for j in range(len(matrix)):
        for k in range(j + 1):
            change = 0.5 * (matrix[k, j] - matrix[j, k])
            matrix[j, k] = matrix[k, j] = matrix[j, k] + change
            largest, total = max(largest, abs(change)), total + change
    return largest if math.isfinite(total) else math.nan


class Trail:
    """The last iterates, and earlier ones at ever longer intervals."""

    def __init__(self, problem: Problem, start: Point) -> None:
        self.problem, self.is_short = problem, len(start.x) > MOST_KEPT
        self.points: deque[Point] = deque(maxlen=0 if self.is_short else LENGTH)
        self.milestones: deque[Point] = deque(maxlen=1 if self.is_short else LENGTH)
        self.append, self.start = self.points.append, Point(start.x, start.value, None)

    def mark(self, point: Point) -> None:
        self.milestones.append(Point(point.x, point.value, None))

    def chords(
        self, point: Point, curvature: float, longest: float = 1.0
    ) -> Iterator[tuple[Vector, float]]:
        """Yield moves from earlier iterates that may have met less curvature, and their gains.

        None gained more than that curvature would over `longest` spans.
        """
        reach, lengths, most = (
            self.problem.space.reach,
            self.problem.lengths,
            curvature * longest**2,
        )
        for iterates in (self.points, self.milestones, [self.start]):
            for old in reversed(iterates):
                if (gain := old.value - point.value) > most:
                    break
                move = point.x - old.x
                # A move is at most twice its reach in spans, and gains ½·curvature·spans².
                if gain <= 2 * curvature * min(reach(move, point.x, lengths), 1.0) ** 2:
                    yield move, gain

    def secants(self, point: Point, free: Vector | None) -> Curvature | None:
        """Return the curvature, if the last steps span every free direction and agree on it."""
        size = len(point.x)
        count = size if free is None else self.problem.space.count_nonzero(free)
        if not 0 < count <= min(len(self.points), MOST_SPANNED) or self.is_short:
            return None
        if self.problem.space is not NUMPY:
            return None
        spans = self.problem.spans(point.x)
        latest = [point, *islice(reversed(self.points), 2 * count + 1)]
        iterates = np.array([(one.x, one.gradient) for one in latest])
        pairs = np.empty((2, len(latest) - 1, size))
        if (nearby := _take_pairs(pairs, iterates, NUMPY.masked(spans, free))) < count:
            return None
        steps, changes = pairs[0, :nearby], pairs[1, :nearby]
        cosines = steps @ changes.T
        if not (asymmetry := _symmetrize(cosines)) < math.inf:
            return None
        values, axes, _ = lapack.dsyev(cosines)
        if not values[-count] > max(INDEPENDENT, ASYMMETRIES * max(asymmetry, -values[0])):
            return None
        weights = axes[:, -count:] / np.sqrt(values[-count:])
        row_norms(norms := np.empty(size), changes.T @ weights)
        return from_root(steps.T @ weights, (norms * spans) ** 2, point.gradient, spans)
