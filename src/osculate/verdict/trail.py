"""What the run's own last iterates show of the curvature, at no cost in calls."""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np
from scipy.linalg import lapack

from osculate.arrays.space import NUMPY, Vector
from osculate.problems.problem import Point, Problem
from osculate.verdict.known_curvature import Curvature, from_root

LENGTH = 32  # Iterates that are kept, where their memory is no matter.
MOST_KEPT = 200  # Variables. Among more, only two milestones are kept.
MOST_SPANNED = 12  # Variables. Among more, the last steps seldom span every direction.
NEARBY = 0.1  # In spans. Steps from further away say little of the curvature here.
# Steps are independent if their cosines, in the Hessian's metric, have no eigenvalue below this, or
# below this many times their asymmetry, which shows how far the function is from a quadratic.
INDEPENDENT, ASYMMETRIES = 1e-5, 2.0


class Trail:
    """The last iterates, and earlier ones at ever longer intervals."""

    def __init__(self, problem: Problem, start: Point) -> None:
        self.problem, self.is_short = problem, len(start.x) > MOST_KEPT
        self.points: deque[Point] = deque(maxlen=0 if self.is_short else LENGTH)
        self.milestones: deque[Point] = deque(maxlen=1 if self.is_short else LENGTH)
        self.append, self.start = self.points.append, Point(start.x, start.value, None)

    def mark(self, point: Point) -> None:
        self.milestones.append(Point(point.x, point.value, None))

    def chords(self, point: Point, most: float) -> Iterator[tuple[Vector, float]]:
        """Yield the moves from earlier iterates that gained at most this much, and their gains."""
        for iterates in (self.points, self.milestones, [self.start]):
            for old in reversed(iterates):
                if (gain := old.value - point.value) > most:
                    break
                yield point.x - old.x, gain

    def secants(self, point: Point, free: Vector | None) -> Curvature | None:
        """Return the curvature, if the last steps span every free direction and agree on it."""
        count = len(point.x) if free is None else int(free.sum())
        if not 0 < count <= min(len(self.points), MOST_SPANNED) or self.is_short:
            return None
        if self.problem.space is not NUMPY:
            return None
        spans = self.problem.spans(point.x)
        points = [*self.points, point][-2 * count - 2 :]
        places = np.array([one.x for one in points])
        distances = abs((places - point.x) / spans)
        far = distances.max(axis=1) > NEARBY
        if free is not None:
            far |= distances[:, ~free].any(axis=1)
        first = len(points) - np.argmax(far[::-1]) if far.any() else 0
        if len(points) - first <= count:
            return None
        gradients = np.array([one.gradient for one in points[first:]])
        steps = places[first + 1 :] - places[first:-1]
        changes = gradients[1:] - gradients[:-1]
        products = steps @ changes.T
        scale = products.diagonal() ** -0.5
        cosines = products * scale * scale[:, None]
        asymmetry = 0.5 * NUMPY.largest((cosines - cosines.T).ravel())
        if not asymmetry < math.inf:
            return None
        values, axes, _ = lapack.dsyev(0.5 * (cosines + cosines.T))
        if not values[-count] > max(INDEPENDENT, ASYMMETRIES * max(asymmetry, -values[0])):
            return None
        weights = scale[:, None] * axes[:, -count:] / np.sqrt(values[-count:])
        root, effects = steps.T @ weights, np.sum((changes.T @ weights) ** 2, axis=1) * spans**2
        return from_root(root, effects, point.gradient, spans)
