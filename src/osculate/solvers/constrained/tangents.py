"""The curvature of the Lagrangian along the constraints that bind."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from osculate.arrays.space import NUMPY, Array, dot
from osculate.solvers.constrained.progress import SLOPE_ERRORS
from osculate.solvers.constrained.saddle import Saddle
from osculate.solvers.constrained.scales import Scales
from osculate.solvers.constrained.sqp import Sqp

LEAST_CURVATURE = 1e-11  # In the subproblem's units: less is lost in the rounding of its factor.
WEAKLY_ACTIVE = (
    1e-8  # A smaller multiplier, in the subproblem's units, may be that of no constraint.
)
INVERSE_ITERATIONS = 8  # The shift is near the least eigenvalue, so few suffice.
NO_TANGENT = 1e-9  # A solve that returns less has met only the factor's regularization.
TOUCHING = 1e-8  # In lengths. An inactive constraint or bound this near bars the way.
BARRED = 1e-3  # Of a direction's largest move. One that crosses by less is only bent a little.
MOST_FACES = 12  # Of the cone of feasible directions. To search them all is NP-hard.
MOST_PROBES = 4  # Each is along the image of the last, as in Lanczos's method.
NEARBY = 0.3  # In lengths. A step from further off says little of the curvature here.
UNEXPLORED = 1e-2  # A unit vector with this much outside the steps' span is worth a probe.
NEW_SHARE = 1e-3  # Of a probe: less of it, outside that span or within the bounds, tells nothing.


def shortest_secant(run: Sqp) -> float:
    """Return the least step, in lengths, whose change of slope tells the curvature."""
    return math.sqrt(run.program.error)


class Tangents:
    """The directions that keep every constraint and bound with a clear multiplier, in lengths."""

    def __init__(self, run: Sqp, weak: float) -> None:
        """`weak` is the curvature over a length that proves nothing."""
        self.run, subproblem = run, run.subproblem
        self.weak = max(weak, LEAST_CURVATURE * subproblem.scales.value)
        self.size = subproblem.variables
        z = run.step.solution.z
        saddle = subproblem.saddle(math.inf, math.inf)
        saddle.find_residuals(z)
        size, rows, (lower, upper) = self.size, subproblem.rows, saddle.box[:, : self.size]
        error = SLOPE_ERRORS * run.progress.slope_error / self.scales.value
        has_multiplier = abs(saddle.residuals[:size]) > WEAKLY_ACTIVE * saddle.terms[:size] + error
        on_bound = (z[:size] <= lower) | (z[:size] >= upper)
        self.free = np.ones(rows.stop, bool)
        self.free[:size] = ~(on_bound & has_multiplier) & (lower < upper)
        self.binding = run.program.limits.is_equation | (z[rows] > WEAKLY_ACTIVE + error)
        self.free[subproblem.rows] = self.binding

    @property
    def scales(self) -> Scales:
        return self.run.subproblem.scales

    def _saddle(self, flat: bool, shift: float, free: Array) -> Saddle:
        saddle = self.run.subproblem.saddle(math.inf, math.inf, flat=flat)
        saddle.free[:] = True
        saddle.free[: len(free)] = free
        saddle.set_shift(shift)
        return saddle

    def _solve(self, saddle: Saddle, vector: Array) -> Array:
        """Return the tangent that the factored matrix maps to this vector's tangent part."""
        saddle.offset[:], z = 0.0, np.zeros(len(saddle.free))
        saddle.offset[: self.size] = -vector
        saddle.solve_free(z)
        return z[: self.size]

    def weak_directions(self) -> Iterator[tuple[Array, float]]:
        """Yield the least curvature over a length, after its direction, unless it is clear.

        If inactive constraints bar both ways down, look again along those that bar each way.
        """
        faces = [self.free]
        for free in islice(faces, MOST_FACES):
            if (direction := self._weakest(free)) is None:
                continue
            curvature = dot(direction, self.run.subproblem.hessian.dot(direction))
            yield direction, curvature
            if curvature < -self.weak:
                narrower = [self._narrowed(free, side * direction) for side in (1, -1)]
                faces += narrower if all((face != free).any() for face in narrower) else []

    def _narrowed(self, free: Array, direction: Array) -> Array:
        """Return `free` with the bounds and constraints that bar this direction made to bind."""
        point, (lengths, rows, _) = self.run.point, self.scales
        room = abs(np.where(direction < 0, *self.run.bounds) - point.x) / lengths
        is_held = (room <= TOUCHING) & (abs(direction) > BARRED * lengths)
        is_touching = point.constraints >= -TOUCHING * rows
        binds = is_touching & (point.jacobian.dot(direction) > BARRED * rows)
        return np.concatenate([free[: self.size] & ~is_held, free[self.size :] | binds])

    def _weakest(self, free: Array) -> Array | None:
        weak = max(self.weak / self.scales.value, LEAST_CURVATURE)
        saddle = self._saddle(False, -weak, free)
        if saddle.is_convex():
            return None
        saddle.least_shift = weak
        if not saddle.convexify():
            return None
        vector = NUMPY.random(self.size, 0)
        for _ in range(INVERSE_ITERATIONS):
            vector = self._solve(saddle, vector)
            if not (size := NUMPY.largest(vector)) > NO_TANGENT / (1 + saddle.shift):
                return None
            vector /= size
        return vector * self.scales.lengths

    def explore(self, afresh: bool = False) -> bool:
        """Probe the tangents that no recent step has taken, or all; say whether there were any."""
        run, lengths = self.run, self.scales.lengths
        saddle = self._saddle(True, 1.0, self.free)
        if not saddle.is_convex():
            return False
        explored = np.empty((0, self.size))

        def new_part(vector: Array, least: float) -> Array | None:
            tangent = self._solve(saddle, vector / (np.linalg.norm(vector) or 1.0))
            for _ in range(2):
                tangent = tangent - explored @ tangent @ explored
            length = np.linalg.norm(tangent)
            return tangent / length if length > least else None

        for pair in () if afresh else reversed(run.curvature.pairs):
            if NUMPY.largest((pair.start - run.point.x) / lengths) > NEARBY:
                break
            is_long = NUMPY.largest(pair.step / lengths) >= shortest_secant(run)
            if is_long and (unit := new_part(pair.step / lengths, UNEXPLORED)) is not None:
                explored = np.vstack([explored, unit])
        vector, probes = NUMPY.random(self.size, 1), 0
        # No step has explored the variables that symmetry holds at their start.
        balanced = NUMPY.count_nonzero(
            (run.point.x == run.progress.start.x) & self.free[: self.size]
        )
        most = min(self.size if afresh else max(MOST_PROBES, balanced), run.curvature.capacity)
        while probes < most and (unit := new_part(vector, NEW_SHARE)) is not None:
            explored, image = np.vstack([explored, unit]), self._probe(unit * lengths)
            if image is None:
                break
            vector, probes = image * lengths, probes + 1
        return probes > 0

    def _probe(self, direction: Array) -> Array | None:
        """Teach the curvature a short step, and return the change in the Lagrangian's gradient."""
        run = self.run
        length = run.program.error ** (1 / 3)
        for side in (length, -length):
            x = np.clip(run.point.x + side * direction, *run.bounds)
            if NUMPY.largest((x - run.point.x) / self.scales.lengths) < NEW_SHARE * length:
                continue
            if near := run.program.visit(x):
                run.curvature.learn(run.point, near)
                weights = run.program.weights(run.point, run.step.multipliers)
                return run.curvature.pairs[-1].change.transposed_dot(weights)
        return None
