"""Check whether the cost slopes along a direction that a sparse linear solver hides."""

import math

import numpy as np

from osculate.arrays.space import EPSILON, Array, dot
from osculate.linalg.augmented import norm
from osculate.linalg.krylov import Operator
from osculate.linalg.refinement import Refinement
from osculate.solvers.squares.augmented import (
    LEAST_SINGULAR_VALUE,
    ROUNDING_MARGIN,
    AugmentedSolver,
    can_augment,
)
from osculate.solvers.squares.called import CalledSource
from osculate.solvers.squares.normal import LEAST_SHIFT, NormalEquations
from osculate.solvers.squares.paired import PairedDescent
from osculate.solvers.squares.products import ProductSolver, column_norms
from osculate.solvers.squares.slopes import PROBE, measured_slopes
from osculate.solvers.squares.vectors import CUTOFF, FREE, GRADIENT, LOWER, NORMS, STEP, UPPER

MISSED = 1e-7  # A decrease, relative to the cost, that a success may not leave.
SCANT_PROGRESS = 0.01  # A run that leaves this share of its first cost is worth another factor.
MOST_RELEASES = 4  # Rounds of freeing variables from their bounds, in one check.
UNSOLVED = 0.5  # A step that leaves this share of the squared residuals has not solved for them.
# Noise and curvature would not give the same slope, to this share, over these other lengths.
SAME_SLOPE, OTHER_LENGTHS = 0.1, (0.3, 3.0)


class HiddenDescent:
    """One check of a run, with the factor and the STEP that its solver has at hand."""

    def __init__(self, descent: PairedDescent, source: CalledSource, solver: ProductSolver) -> None:
        self.descent, self.source, self.solver, self.vectors = (
            descent,
            source,
            solver,
            solver.vectors,
        )
        self.is_exact = not descent.cost > descent.rounding**2

    def matters(self, decrease: float) -> bool:
        return decrease > max(MISSED * self.descent.cost, self.descent.noise())

    def by_factor(self) -> bool:
        """Say whether the cost slopes along a direction that the factor hides."""
        solver = self.solver
        if isinstance(solver, NormalEquations):
            return not self.is_exact and self._by_normal_equations(solver)
        assert isinstance(solver, AugmentedSolver)
        # A cutoff that was raised lies near a singular value by design.
        raised = solver.singular > EPSILON / PROBE
        unclear = not raised and solver.system.has_unclear_rank(solver.singular)
        return unclear or self._below_cutoff(solver)

    def by_bounds(self, predicted: float) -> bool:
        """Release the variables that the step, or rounding, would pull off their bounds.

        In a stiff problem the least step changes which are held, and only all together can move.
        """
        descent, v = self.descent, self.vectors
        if self.solver.keeps_bounds or not descent.bounded or self.is_exact:
            return False
        free, hides = v[FREE].copy(), False
        for releases in range(MOST_RELEASES + 1):
            pressure = self._gradient_after_step() * np.sign(v[GRADIENT])
            held = (v[FREE] == 0) & (v[LOWER] < v[UPPER])
            loose = held & (pressure < descent.rounding * v[NORMS])
            if not loose.any():
                break
            v[FREE] += loose
            gain = descent.solve(0.0) - 2 * predicted
            if hides := releases == MOST_RELEASES or self.matters(gain) or self.by_factor():
                break
        v[FREE] = free
        return hides

    def _gradient_after_step(self) -> Array:
        v, jacobian = self.vectors, self.solver.weighted
        return np.asarray(v[GRADIENT] + jacobian.T @ (jacobian @ v[STEP]))

    def _by_normal_equations(self, solver: NormalEquations) -> bool:
        descent, v = self.descent, self.vectors
        # Where no factor can tell whether J is singular, trust only a run that got somewhere.
        stuck = not self.matters(descent.first_cost - descent.cost)
        if self._seems_singular() and (stuck or can_augment(solver)):
            return True
        # Relative errors of e in J put an error of about e√Σᵢ(Jᵢⱼrᵢ)² in the gradient.
        if solver.entries is None:
            terms = v[NORMS] * math.sqrt(np.mean(solver.local**2))
        else:
            terms = column_norms(solver.entries, solver.local)
        refinement = Refinement(solver.weighted, solver.inverse, solver.units(solver.movable))
        hidden = refinement.hidden_part(self._gradient_after_step(), LEAST_SINGULAR_VALUE * terms)
        if hidden is None:
            return False
        if solver.cutoff <= CUTOFF:
            return refinement.exceeds(hidden, LEAST_SINGULAR_VALUE * terms)
        # An inexact J cannot tell a weak direction from a gauge freedom, but the function can.
        if refinement.exceeds(hidden, solver.cutoff * terms):
            return True
        share = MISSED
        if descent.cost > SCANT_PROGRESS * descent.first_cost:
            PairedDescent.solve(descent, 0.0)  # Less damping singles out the weakest directions.
            # The direction still mixes singular values up to √LEAST_SHIFT, which dilute the gain.
            share = LEAST_SINGULAR_VALUE**2 / LEAST_SHIFT
        return self._function_slopes(refinement.step(hidden), refinement.unexplained, share)

    def _seems_singular(self) -> bool:
        """With no more rows than columns, only a singular J leaves a residual after the step."""
        solver = self.solver
        if len(solver.local) > self.vectors[FREE].sum():
            return False
        left = solver.local + solver.weighted @ self.vectors[STEP]
        return dot(left, left) > max(
            UNSOLVED * dot(solver.local, solver.local), self.descent.noise()
        )

    def _below_cutoff(self, solver: AugmentedSolver) -> bool:
        """Say whether a direction that the augmented system takes for singular is not."""
        scaled, residuals = solver.system.solve(solver.local)
        if not self.matters(0.5 * dot(residuals, residuals)):
            return False
        direction = solver.system.damped_part(solver.system.damped_part(scaled))
        image = solver.system.matrix @ direction
        if not norm(image) < solver.singular * norm(direction):
            return False
        if solver.cutoff > CUTOFF:
            direction *= solver.units(solver.movable)
            return self._function_slopes(
                direction, lambda change: solver.system.solve(change)[1], MISSED
            )
        terms = dot(abs(residuals), abs(solver.system.matrix) @ abs(direction))
        return abs(dot(residuals, image)) > ROUNDING_MARGIN * EPSILON * terms

    def _function_slopes(self, direction: Array, unexplained: Operator, share: float) -> bool:
        """Say whether calls of the function show a decrease by this share of the cost."""
        if not direction.any():
            return False
        solver, descent = self.solver, self.descent
        slopes = unexplained(measured_slopes(self.source, solver, direction))
        slope = dot(solver.local, slopes)
        if not (slope and 0.5 * slope * (slope / dot(slopes, slopes)) > share * descent.cost):
            return False
        others = (
            unexplained(measured_slopes(self.source, solver, direction, t)) for t in OTHER_LENGTHS
        )
        return all(
            abs(dot(solver.local, other) - slope) < SAME_SLOPE * abs(slope) for other in others
        )
