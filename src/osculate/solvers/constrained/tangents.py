"""The curvature of the Lagrangian along the constraints that bind."""

import math
from collections.abc import Iterator

import numpy as np

from osculate.arrays.space import NUMPY, Array, dot
from osculate.solvers.constrained.saddle import Saddle
from osculate.solvers.constrained.sqp import Sqp
from osculate.solvers.constrained.subproblem import Scales

LEAST_CURVATURE = 1e-11  # In the subproblem's units: less is lost in the rounding of its factor.
FAINT_FORCE = 1e-8  # Likewise. A constraint or a bound that pushes less may as well be inactive.
INVERSE_ITERATIONS = 8
MOST_PROBES = 4  # Each is along the image of the last, as in Lanczos's method.
NEARBY = 0.3  # In lengths. A step from further off says little of the curvature here.
UNEXPLORED = 1e-2  # A unit vector with this much outside the steps' span is worth a probe.


def shortest_secant(run: Sqp) -> float:
    """Return the least step, in lengths, whose change of slope tells the curvature."""
    return math.sqrt(run.program.error)


class Tangents:
    """The directions that keep every constraint and bound with a clear multiplier, in lengths."""

    def __init__(self, run: Sqp, weak: float) -> None:
        """`weak` is the curvature over a length that proves nothing."""
        self.run, self.weak, subproblem = run, weak, run.subproblem
        self.size = subproblem.variables
        z = run.step.solution.z
        saddle = subproblem.saddle(math.inf, math.inf)
        saddle.find_forces(z)
        faint = max(FAINT_FORCE, 10 * run.program.error, weak / self.scales.value)
        lower, upper = saddle.lower[: self.size], saddle.upper[: self.size]
        on_bound = (z[: self.size] <= lower) | (z[: self.size] >= upper)
        self.free = np.ones(subproblem.rows.stop, bool)
        self.free[: self.size] = ~(on_bound & (abs(saddle.forces[: self.size]) > faint)) & (
            lower < upper
        )
        self.binding = run.program.limits.is_equation | (z[subproblem.rows] > faint)
        self.free[subproblem.rows] = self.binding

    @property
    def scales(self) -> Scales:
        return self.run.subproblem.scales

    def _saddle(self, flat: bool, shift: float) -> Saddle:
        saddle = self.run.subproblem.saddle(math.inf, math.inf, flat=flat)
        saddle.free[:] = True
        saddle.free[: len(self.free)] = self.free
        saddle.set_shift(shift)
        return saddle

    def _solve(self, saddle: Saddle, vector: Array) -> Array:
        """Return the tangent that the factored matrix maps to this vector's tangent part."""
        saddle.offset[:], z = 0.0, np.zeros(len(saddle.free))
        saddle.offset[: self.size] = -vector
        saddle.settle(z)
        return z[: self.size]

    def weak_directions(self) -> Iterator[tuple[Array, float]]:
        """Yield the least curvature over a length, after its direction, unless it is clear."""
        weak = max(self.weak / self.scales.value, LEAST_CURVATURE)
        saddle = self._saddle(False, -weak)
        if saddle.is_convex():
            return
        saddle.least_shift = weak
        if not saddle.convexify():
            return
        vector = NUMPY.random(self.size, 0)
        for _ in range(INVERSE_ITERATIONS):
            vector = self._solve(saddle, vector)
            if not (size := NUMPY.largest(vector)) > 1e-9 / (1 + saddle.shift):
                return
            vector /= size
        direction = vector * self.scales.lengths
        yield direction, dot(direction, self.run.subproblem.hessian.dot(direction))

    def explore(self) -> bool:
        """Probe the tangents that no recent step has taken, and say whether there were any."""
        run, lengths = self.run, self.scales.lengths
        saddle = self._saddle(True, 1.0)
        if not saddle.is_convex():
            return False
        explored = np.empty((0, self.size))

        def new_part(vector: Array, least: float) -> Array | None:
            tangent = self._solve(saddle, vector / (np.linalg.norm(vector) or 1.0))
            for _ in range(2):
                tangent = tangent - explored @ tangent @ explored
            length = np.linalg.norm(tangent)
            return tangent / length if length > least else None

        for pair in reversed(run.curvature.pairs):
            if NUMPY.largest((pair.start - run.point.x) / lengths) > NEARBY:
                break
            is_long = NUMPY.largest(pair.step / lengths) >= shortest_secant(run)
            if is_long and (unit := new_part(pair.step / lengths, UNEXPLORED)) is not None:
                explored = np.vstack([explored, unit])
        vector, probes = NUMPY.random(self.size, 1), 0
        while probes < MOST_PROBES and (unit := new_part(vector, 1e-3)) is not None:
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
            if NUMPY.largest((x - run.point.x) / self.scales.lengths) < 1e-3 * length:
                continue
            if near := run.program.visit(x):
                run.curvature.learn(run.point, near)
                weights = run.program.weights(run.point, run.step.multipliers)
                return run.curvature.pairs[-1].change.transposed_dot(weights)
        return None
