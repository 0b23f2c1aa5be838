"""The quadratic program of an iteration, in units in which variables, f and each row are alike."""

import math
from typing import NamedTuple

import numpy as np

from osculate.arrays.space import NUMPY, Array
from osculate.compiled.kernels import kernel
from osculate.linalg.indefinite import factor_for
from osculate.linalg.triplets import Triplets
from osculate.solvers.constrained.interior import solve_inside
from osculate.solvers.constrained.program import Iterate, Program
from osculate.solvers.constrained.saddle import (
    AT_LOWER,
    FREE,
    MOST_EXCHANGES,
    SHIFT_GROWTH,
    Saddle,
    Solution,
)
from osculate.solvers.constrained.secants import Hessian

FARTHEST_LIMIT = 10.0  # In lengths. A row that is flatter than this is scaled by its value.
STIFF_SHARE = 1e-3  # Where the gradient is under this share of the curvature, that sets the unit.
LEAST_SHIFT = 1e-10  # A smaller δ is lost in the factor's own regularization.
KEPT_MARGIN = 1e-13  # In lengths: how far inside a kept constraint a step aims, against rounding.


class Scales(NamedTuple):
    lengths: Array  # A large move of each variable,
    rows: Array  # and what it does to each constraint
    value: float  # and to the objective.


class Step(NamedTuple):
    direction: Array
    multipliers: Array
    size: float  # The largest move, in lengths.
    violation: float  # What is left of it in the linearized constraints, scaled and summed.
    is_elastic: bool  # Whether the penalty, and not a constraint, limits some multiplier.
    solution: Solution


def scales_at(point: Iterate, hessian: Hessian, lengths: Array, last: Scales | None) -> Scales:
    """What is zero here, and so has no scale, keeps its last one."""
    rows = np.maximum(point.jacobian.row_peaks(lengths), abs(point.constraints) / FARTHEST_LIMIT)
    if not rows.all():
        rows = np.where(rows > 0, rows, last.rows if last else 1.0)
    value = NUMPY.largest(point.gradient * lengths)
    if len(hessian.matrix.values):
        stiffness = hessian.matrix.row_peaks(lengths) * lengths
        stiffness.partition(middle := len(stiffness) // 2)
        value = max(value, STIFF_SHARE * stiffness[middle]) or stiffness.max()
    return Scales(lengths, rows, value or (last.value if last else 1.0))


@kernel
def _scale(out: Array, rows: Array, columns: Array, units: Array, value: float) -> None:
    for k in range(len(out)):
        out[k] *= units[rows[k]] * (units[columns[k]] / value)


class Subproblem:
    """Keeps the factor's analysis and the active set from one iteration to the next."""

    matrix: Triplets  # One triangle of K.

    def __init__(self, program: Program, bounds: Array) -> None:
        self.program, self.bounds = program, bounds
        self.variables, self.count = bounds.shape[1], len(program.limits.signs)
        self.rows = slice(self.variables, self.variables + self.count)
        self.patterns: tuple[Triplets, Triplets, bytes] | None = None
        self.states: Array | None = None
        self.last_shift = self.last_share = 0.0  # The last δ, in f's own unit and in its scale.

    def load(self, point: Iterate, hessian: Hessian, scales: Scales) -> None:
        self.point, self.hessian, self.scales = point, hessian, scales
        matrix, jacobian, known = hessian.matrix, point.jacobian, self.patterns
        if not (
            known
            and matrix.has_pattern(*known[0][:2])
            and jacobian.has_pattern(*known[1][:2])
            and hessian.signs.tobytes() == known[2]
        ):
            self._analyse(matrix, jacobian, hessian.signs)
        parts = (
            matrix.values[self.triangle],
            jacobian.values,
            hessian.border.ravel(),
            -hessian.signs,
        )
        border = np.full(len(hessian.signs), math.sqrt(scales.value))
        self.units = np.concatenate([scales.lengths, scales.value / scales.rows, border])
        self.matrix = self.matrix.with_values(np.concatenate(parts))
        _scale(self.matrix.values, self.matrix.rows, self.matrix.columns, self.units, scales.value)

    def _analyse(self, matrix: Triplets, jacobian: Triplets, signs: Array) -> None:
        """A border bᵀd = ±t enters as one more unknown t, which keeps H sparse."""
        self.patterns, self.triangle = (
            (matrix, jacobian, signs.tobytes()),
            matrix.rows >= matrix.columns,
        )
        size, extra = self.variables, self.rows.stop + np.arange(len(signs))
        rows = matrix.rows[self.triangle], size + jacobian.rows, extra.repeat(size), extra
        across = np.arange(size * len(signs)) % size
        columns = matrix.columns[self.triangle], jacobian.columns, across, extra
        signs = np.concatenate([np.ones(size), np.full(self.count, -1.0), -signs])
        places = np.concatenate(rows), np.concatenate(columns)
        self.matrix = Triplets(*places, places[0], (len(signs),) * 2)
        equations = np.zeros(len(signs), bool)
        equations[self.rows] = self.program.limits.is_equation
        self.factor = factor_for(self.matrix, signs, equations)

    def saddle(
        self, radius: float, penalty: float, constraints: Array | None = None, flat: bool = False
    ) -> Saddle:
        """Return the program within a radius. A `flat` one has no objective."""
        point, scales, size, limits = self.point, self.scales, self.variables, self.program.limits
        offset, box = np.zeros(len(self.units)), np.empty((2, len(self.units)))
        offset[self.rows] = (
            point.constraints if constraints is None else constraints
        ) / scales.rows
        if self.program.keeps:
            offset[self.rows] += limits.is_kept * max(KEPT_MARGIN, 10 * self.program.precision)
        box[:, :size] = np.maximum(
            np.minimum((self.bounds - point.x) / scales.lengths, radius), -radius
        )
        box[0, self.rows], box[1, self.rows] = np.where(limits.is_equation, -penalty, 0.0), penalty
        box[0, self.rows.stop :], box[1, self.rows.stop :] = -math.inf, math.inf
        matrix = self.matrix
        if flat:
            of_objective = (matrix.rows < size) | (matrix.rows >= self.rows.stop)
            matrix = matrix.with_values(matrix.values * ~(of_objective & (matrix.columns < size)))
        else:
            offset[:size] = point.gradient * scales.lengths / scales.value
        saddle = Saddle(matrix, self.factor, offset, box, size)
        saddle.least_shift = max(
            min(self.last_shift / scales.value, self.last_share) / SHIFT_GROWTH**2, LEAST_SHIFT
        )
        return saddle

    def first_states(self, saddle: Saddle) -> Array:
        """Guess that the equations and the violated inequalities are active, and nothing else."""
        states = np.zeros(len(saddle.offset), np.int8)
        is_slack = (saddle.offset[self.rows] < 0) & ~self.program.limits.is_equation
        states[self.rows] = AT_LOWER * is_slack
        return states

    def estimate_multipliers(self) -> Array:
        """Return those that leave the least of the gradient, on the first guess at the states."""
        saddle = self.saddle(math.inf, math.inf, flat=True)
        states, z = self.first_states(saddle), np.zeros(len(saddle.offset))
        saddle.offset[:] = 0.0
        saddle.offset[: self.variables] = (
            self.point.gradient * self.scales.lengths / self.scales.value
        )
        saddle.set_shift(1.0)
        saddle.hold(z, states)
        if saddle.is_convex():
            saddle.settle(z)
        return z[self.rows].clip(saddle.lower[self.rows]) * self.units[self.rows]

    def solve(self, saddle: Saddle, shift: float = 0.0) -> Step:
        """Try the last active set, and else start afresh. H is shifted only if it must be."""
        zero = np.zeros(len(saddle.offset))
        guess = self.states if self.states is not None and len(self.states) == len(zero) else None
        guess = self.first_states(saddle) if guess is None else guess
        saddle.set_shift(shift)
        if not (solution := saddle.exchange(zero, guess, True, MOST_EXCHANGES)):
            saddle.set_shift(shift)
            solution = solve_inside(saddle)
        if solution.shift > shift:
            if solution.states.tobytes() != guess.tobytes():
                solution = self._unshifted(saddle, solution, shift)
            if solution.shift:
                self.last_shift, self.last_share = (
                    solution.shift * self.scales.value,
                    solution.shift,
                )
        return self._step(saddle, solution)

    def _unshifted(self, saddle: Saddle, solution: Solution, least: float) -> Solution:
        """H may curve down only where the active set, now that it is known, bars the way."""
        for share in (0.0, SHIFT_GROWTH**-4, SHIFT_GROWTH**-2):
            saddle.set_shift(max(share * solution.shift, least))
            if found := saddle.exchange(np.zeros(len(solution.z)), solution.states, False, 3):
                return found
        return solution

    def _step(self, saddle: Saddle, solution: Solution) -> Step:
        z, states, _ = solution
        step, size, rows = z * self.units, self.variables, self.rows
        linearized = saddle.offset[rows] + self.point.jacobian.dot(step[:size]) / self.scales.rows
        violation = NUMPY.total(self.program.violations(linearized))
        is_elastic = bool(z[rows][states[rows] != FREE].any())
        return Step(
            step[:size], step[rows], NUMPY.largest(z[:size]), violation, is_elastic, solution
        )

    def destination(self, step: Step) -> Array:
        """Return x + d, exactly on each bound that d reaches."""
        x, (lower, upper) = self.point.x, self.bounds
        lengths, z = self.scales.lengths, step.solution.z[: self.variables]
        ahead = np.where(z <= (lower - x) / lengths, lower, x + step.direction)
        return np.maximum(
            np.where(z >= (upper - x) / lengths, upper, np.minimum(ahead, upper)), lower
        )
