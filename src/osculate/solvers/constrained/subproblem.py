"""The quadratic program of an iteration, scaled and laid out as a `Saddle`."""

import math
from typing import NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.kernels import kernel
from osculate.linalg.indefinite import factor_for
from osculate.linalg.triplets import Triplets
from osculate.solvers.constrained.interior import solve_inside
from osculate.solvers.constrained.program import Iterate, Program
from osculate.solvers.constrained.saddle import (
    AT_LOWER,
    AT_UPPER,
    FREE,
    MOST_EXCHANGES,
    SHIFT_GROWTH,
    SLACK,
    Saddle,
    Solution,
)
from osculate.solvers.constrained.scales import Scales
from osculate.solvers.constrained.secants import Hessian

LEAST_SHIFT = 1e-10  # A smaller δ is lost in the factor's own regularization.
KEPT_MARGIN = 1e-13  # In lengths: how far inside a kept constraint a step aims, against rounding.
AIM_ROUNDINGS = 10  # A step may miss its aim by so many roundings of a length.
NO_PULL = 1e-13  # Of the largest terms of any slope: a slope that is only their rounding.
# Shares of a shift that are tried once the active set is known, each for a few rounds.
LESSER_SHIFTS, RETRIES = (0.0, SHIFT_GROWTH**-4, SHIFT_GROWTH**-2), 3


class Step(NamedTuple):
    direction: Array
    multipliers: Array
    end: Array  # x + d, exactly on each bound that d reaches.
    size: float  # The largest move, in lengths.
    violation: float  # What is left of it in the linearized constraints, scaled and summed.
    is_elastic: bool  # Whether the penalty, and not a constraint, limits some multiplier.
    solution: Solution


@kernel
def _scale(out: Array, rows: Array, columns: Array, units: Array, value: float) -> None:
    inverse = 1 / value
    for k in range(len(out)):
        out[k] *= units[np.uint64(rows[k])] * (units[np.uint64(columns[k])] * inverse)


@kernel
def _fill(
    out: Array,
    vectors: tuple[Array, ...],
    bounds: Array,
    is_equation: Array,
    radius: float,
    penalty: float,
    value: float,
) -> None:
    """Write the scaled r = (g, c) and the box of z, as the rows of `out`."""
    x, gradient, constraints, units = vectors
    for j in range(len(x)):
        out[0, j] = gradient[j] * units[j] / value
        out[1, j] = max((bounds[0, j] - x[j]) / units[j], -radius)
        out[2, j] = min((bounds[1, j] - x[j]) / units[j], radius)
    for j in range(len(x), len(units)):
        i = j - len(x)
        if i < len(constraints):
            out[0, j] = constraints[i] * units[j] / value
            out[1, j], out[2, j] = -penalty if is_equation[i] else 0.0, penalty
        else:
            out[0, j], out[1, j], out[2, j] = 0.0, -np.inf, np.inf


@kernel
def _arrive(end: Array, x: Array, z: Array, lengths: Array, bounds: Array) -> float:
    """Write x + d, and return the size of d."""
    size = 0.0
    for j in range(len(x)):
        lower, upper, size = bounds[0, j], bounds[1, j], max(size, abs(z[j]))
        end[j] = min(max(x[j] + z[j] * lengths[j], lower), upper)
        if z[j] <= (lower - x[j]) / lengths[j]:
            end[j] = lower
        elif z[j] >= (upper - x[j]) / lengths[j]:
            end[j] = upper
    return size


@kernel
def _left_over(vectors: tuple[Array, ...], states: Array, is_equation: Array) -> tuple[float, bool]:
    """Return the violation of the linearized constraints, and whether a penalty binds."""
    offsets, changes, rows, multipliers = vectors
    violation, is_elastic = 0.0, False
    for i in range(len(rows)):
        excess = offsets[i] + changes[i] / rows[i]
        violation += abs(excess) if is_equation[i] else max(excess, 0.0)
        is_elastic |= states[i] != FREE and multipliers[i] != 0
    return violation, is_elastic


class Subproblem:
    """Keeps the factor's analysis and the active set from one iteration to the next."""

    matrix: Triplets  # One triangle of K.

    def __init__(self, program: Program, bounds: Array) -> None:
        self.program, self.bounds, self.is_equation = program, bounds, program.limits.is_equation
        self.variables, self.count = bounds.shape[1], len(self.is_equation)
        self.rows = slice(self.variables, self.variables + self.count)
        self.patterns: tuple[Triplets, Triplets, bytes] | None = None
        self.states: Array | None = None
        self.multipliers: Array | None = None
        self.last_shift, self.last_share = 0.0, 0.0  # The last δ, in f's own unit and in its scale.

    def load(self, point: Iterate, hessian: Hessian, scales: Scales) -> None:
        self.point, self.hessian, self.scales = point, hessian, scales
        (matrix, border, signs), jacobian, known = hessian, point.jacobian, self.patterns
        is_same = known and matrix.has_pattern(known[0]) and jacobian.has_pattern(known[1])
        if not (known and is_same and signs.tobytes() == known[2]):
            self._analyse(matrix, jacobian, signs)
        values = [matrix.values.take(self.triangle), jacobian.values]
        units = [scales.lengths, scales.value / scales.rows]
        if len(signs):
            values += border.ravel(), -signs
            units.append(np.full(len(signs), math.sqrt(scales.value)))
        self.units = np.concatenate(units)
        self.matrix = self.matrix.with_values(np.concatenate(values))
        _scale(self.matrix.values, self.matrix.rows, self.matrix.columns, self.units, scales.value)

    def _analyse(self, matrix: Triplets, jacobian: Triplets, signs: Array) -> None:
        """A border bᵀd = ±t enters as one more unknown t, which keeps H sparse."""
        self.patterns = matrix, jacobian, signs.tobytes()
        self.triangle = np.flatnonzero(matrix.rows >= matrix.columns)
        size, extra = self.variables, self.rows.stop + np.arange(len(signs))
        rows = matrix.rows[self.triangle], size + jacobian.rows, extra.repeat(size), extra
        across = np.arange(size * len(signs)) % size
        columns = matrix.columns[self.triangle], jacobian.columns, across, extra
        signs = np.concatenate([np.ones(size), np.full(self.count, -1.0), -signs])
        places = np.concatenate(rows), np.concatenate(columns)
        self.matrix = Triplets(*places, places[0], (len(signs),) * 2)
        equations = np.zeros(len(signs), bool)
        equations[self.rows] = self.is_equation
        self.factor = factor_for(self.matrix, signs, equations)

    def saddle(
        self, radius: float, penalty: float, constraints: Array | None = None, flat: bool = False
    ) -> Saddle:
        """Return the program within a radius. A `flat` one has no objective."""
        point, scales, size, matrix = self.point, self.scales, self.variables, self.matrix
        constraints = point.constraints if constraints is None else constraints
        given = (point.x, point.gradient, constraints, self.units)
        table = np.empty((3, len(self.units)))
        _fill(table, given, self.bounds, self.is_equation, radius, penalty, scales.value)
        if self.program.keeps:
            margin = max(KEPT_MARGIN, AIM_ROUNDINGS * self.program.precision)
            table[0, self.rows] += margin * self.program.limits.is_kept
        if flat:
            of_objective = (matrix.rows < size) | (matrix.rows >= self.rows.stop)
            matrix = matrix.with_values(matrix.values * ~(of_objective & (matrix.columns < size)))
            table[0, :size] = 0.0
        saddle = Saddle(matrix, self.factor, table[0], table[1:], size)
        last = min(self.last_shift / scales.value, self.last_share)
        saddle.least_shift = max(last / SHIFT_GROWTH**2, LEAST_SHIFT)
        saddle.radius = radius
        return saddle

    def first_states(self, saddle: Saddle) -> Array:
        """Guess that the equations and the violated inequalities are active, and nothing else."""
        states = np.zeros(len(saddle.offset), np.int8)
        states[self.rows] = AT_LOWER * ((saddle.offset[self.rows] < 0) & ~self.is_equation)
        return states

    def estimate_multipliers(self) -> Array:
        """Return those that leave the least of the gradient, on the first guess at the states."""
        saddle, scales = self.saddle(math.inf, math.inf, flat=True), self.scales
        states, z = self.first_states(saddle), np.zeros(len(saddle.offset))
        if not (self.point.gradient.any() and (states[self.rows] == FREE).any()):
            return z[self.rows]
        saddle.offset[:] = 0.0
        saddle.offset[: self.variables] = self.point.gradient * scales.lengths / scales.value
        saddle.set_shift(1.0)
        saddle.hold(z, states)
        if saddle.is_convex():
            saddle.solve_free(z)
        return np.maximum(z[self.rows], saddle.lower[self.rows]) * self.units[self.rows]

    def solve(self, saddle: Saddle, shift: float = 0.0) -> Step:
        """Try the last active set, and else start afresh. H is shifted only if it must be."""
        zero, guess = np.zeros(len(saddle.offset)), self.states
        guess = self.first_states(saddle) if guess is None or len(guess) != len(zero) else guess
        saddle.set_shift(shift)
        if not (solution := saddle.exchange(zero, guess, True, MOST_EXCHANGES)):
            saddle.set_shift(shift)
            if self.multipliers is not None:
                zero[self.rows] = self.multipliers / self.units[self.rows]
            solution = solve_inside(saddle, None if self.multipliers is None else zero)
        if solution.shift > shift:
            states = self._with_weak_bounds(saddle, solution)
            if states.tobytes() != guess.tobytes():
                solution = self._unshifted(saddle, solution, states, shift)
        if solution.shift > shift:
            self.last_shift, self.last_share = solution.shift * self.scales.value, solution.shift
        step = self.step_of(saddle, solution)
        return step if step.size < saddle.radius else self._off_radius(saddle, step)

    def _off_radius(self, saddle: Saddle, step: Step) -> Step:
        """Release the variables that lie on the radius with no pull toward it.

        Along a redundancy they would stay there, and so run off as the radius grows.
        """
        (z, states, shift), size = step.solution, self.variables
        saddle.set_shift(shift)
        saddle.find_residuals(z)
        is_idle = abs(saddle.residuals[:size]) <= NO_PULL * saddle.terms[:size].max()
        if not (released := is_idle & (abs(z[:size]) >= saddle.radius)).any():
            return step
        states = states.copy()
        states[:size][released] = FREE
        found = saddle.exchange(np.zeros(len(z)), states, True, RETRIES)
        return step if found is None else self.step_of(saddle, found)

    def solve_near(self, saddle: Saddle, step: Step) -> Step | None:
        """Solve a program that differs little from a step's, unless its active set is far off."""
        saddle.set_shift(step.solution.shift)
        zero = np.zeros(len(saddle.offset))
        solution = saddle.exchange(zero, step.solution.states, True, MOST_EXCHANGES)
        return solution and self.step_of(saddle, solution)

    def _with_weak_bounds(self, saddle: Saddle, solution: Solution) -> Array:
        """Return the states, holding also the variables that stay on a bound with no multiplier."""
        states, size = solution.states.copy(), self.variables
        stays = (states[:size] == FREE) & (abs(solution.z[:size]) <= SLACK)
        states[:size][stays & (saddle.lower[:size] == 0)] = AT_LOWER
        states[:size][stays & (saddle.upper[:size] == 0)] = AT_UPPER
        return states

    def _unshifted(
        self, saddle: Saddle, solution: Solution, states: Array, least: float
    ) -> Solution:
        """H may curve down only where the active set, now that it is known, bars the way."""
        for share in LESSER_SHIFTS:
            saddle.set_shift(max(share * solution.shift, least))
            if found := saddle.exchange(np.zeros(len(solution.z)), states, False, RETRIES):
                return found
        return solution

    def step_of(self, saddle: Saddle, solution: Solution) -> Step:
        point, scales, rows, whole = self.point, self.scales, self.rows, solution.z * self.units
        direction, multipliers, end = whole[: rows.start], whole[rows], np.empty(rows.start)
        size = _arrive(end, point.x, solution.z, scales.lengths, self.bounds)
        vectors = saddle.offset[rows], point.jacobian.dot(direction), scales.rows, multipliers
        left = _left_over(vectors, solution.states[rows], self.is_equation)
        return Step(direction, multipliers, end, size, *left, solution)
