"""Standard errors at the minimum of a negative log-likelihood, from its true Hessian.

A quasi-Newton matrix only has to give good steps, and may be far from the Hessian's inverse.
"""

import math
import sys
from itertools import combinations
from typing import Any

import numpy as np
import scipy.sparse

from osculate.arrays.space import Array
from osculate.problems.inputs import require_covariance_memory
from osculate.problems.objective import Objective
from osculate.problems.problem import Point

RISE = 1e-5  # The second difference to aim for: a step of 0.003 standard errors.
# Halving a step quarters its second difference, unless a kink makes it miss by this share. Then
# steps of 1.4 standard errors are taken, if each side has the last share of their rise.
KINK, WIDE_RISE, LOPSIDED = 0.2, 2.0, 0.02
FIRST_STEP, LONGEST_STEP = 1e-4, 1e6  # Of a variable's size; and as a multiple of that first step.
# A step is rescaled this often at most, until its rise is right to a factor. One rescaling changes
# it by at most the largest factor, and a step out of the function's domain shrinks by the last.
MOST_RESCALINGS, CLOSE_ENOUGH, LARGEST_FACTOR, RETREAT = 12, 2, 100, 0.1
# Differences are taken again along the principal axes, unless the eigenvalues' ratio is above this.
MOST_ROTATIONS, WELL_CONDITIONED = 2, 0.01
CLEAR_OF_NOISE = 1e5  # A smaller second difference, in units of the noise, is not scaled up to one.
# For an exact and a differenced Hessian with a unit diagonal: the least eigenvalue that is not
# zero, and the share of an axis with no curvature that leaves a variable undetermined.
EXACT_LEAST, EXACT_LEAK, DIFFERENCED_LEAST, DIFFERENCED_LEAK = 1e-14, 1e-6, 1e-3, 3.0


def likelihood_covariance(problem: Objective, point: Point, is_minimum: bool) -> Array:
    """Errors are 0 if pinned, NaN on a bound or after a failure, and infinite if undetermined."""
    size = len(point.x)
    require_covariance_memory(size)
    covariance = np.full((size, size), math.nan)
    if is_minimum:
        problem.evaluation_limit = math.inf
        curvature = Curvature(problem, point)
        free, pinned = curvature.room > 0, curvature.lower == curvature.upper
        covariance[pinned] = covariance[:, pinned] = 0.0
        if free.any():
            with np.errstate(all="ignore"):
                covariance[np.ix_(free, free)] = curvature.inverse(free)[np.ix_(free, free)]
    return covariance


class Curvature:
    """The Hessian as BᵀHB, where the columns of the basis B are the steps of its differences."""

    def __init__(self, problem: Objective, point: Point) -> None:
        self.problem, self.point, host, box = problem, point, problem.space.to_host, problem.box
        self.x, self.noise = host(point.x), problem.noise(point.value)
        limits: Any = (host(box.lower), host(box.upper)) if box else (-np.inf, np.inf)
        self.lower, self.upper = np.broadcast_arrays(*limits, self.x)[:2]
        self.room = np.minimum(self.x - self.lower, self.upper - self.x)
        self.rise = max(RISE, math.sqrt(self.noise))

    def inverse(self, free: Array) -> Array:
        sizes = self.problem.space.to_host(self.problem.sizes(self.point.x))
        steps = np.diag(FIRST_STEP * sizes)[free]
        if self.problem.hess is not None or self.problem.hessp is not None:
            hessian: Any = self.problem.hessian(self.point)
            hessian = hessian.toarray() if scipy.sparse.issparse(hessian) else hessian
            diagonal = hessian.diagonal()
            basis = np.diag(np.where(diagonal > 0, diagonal**-0.5, sizes))[:, free]
            found = _invert(basis, basis.T @ hessian @ basis, EXACT_LEAST * len(sizes), EXACT_LEAK)
            is_doubtful = False
        else:
            found, is_doubtful = self._differenced(steps)
        doubtful = is_doubtful | ~np.isfinite(found.diagonal()[free])
        if not any(map(self._has_kink, steps[doubtful])):
            return found
        # Across many kinks the cost is a parabola again, with the curvature that sets the errors.
        self.rise = WIDE_RISE
        return _invert(*self._along_axes(steps), DIFFERENCED_LEAST, DIFFERENCED_LEAK)

    def _has_kink(self, step: Array) -> bool:
        """Say whether the cost is no parabola nearby, yet rises on both sides further out."""
        near = self._fitted(step, self.rise)
        whole, half = self._second_difference(near), self._second_difference(near / 2)
        if abs(4 * half - whole) < KINK * whole:
            return False
        step = self._fitted(step, WIDE_RISE)
        rises = [self._at(way).value - self.point.value for way in (step, -step)]
        return all(LOPSIDED * WIDE_RISE < rise < math.inf for rise in rises)

    def _along_axes(self, steps: Array) -> tuple[Array, Array]:
        """Return a basis B of steps with the wanted rise, and BᵀHB."""
        basis = np.column_stack([self._fitted(step, self.rise) for step in steps])
        coarse = self._measure(basis)
        for _ in range(MOST_ROTATIONS):  # Along these axes, correlations cost no accuracy.
            if not np.isfinite(coarse).all():
                break
            values, axes = np.linalg.eigh(coarse)
            if values[0] > WELL_CONDITIONED * values[-1]:
                break
            basis = np.column_stack([self._fitted(step, self.rise) for step in (basis @ axes).T])
            coarse = self._measure(basis)
        return basis, coarse

    def _differenced(self, steps: Array) -> tuple[Array, bool]:
        """Return the inverse Hessian, and whether it depends on the length of the steps."""
        basis, coarse = self._along_axes(steps)
        # Richardson's extrapolation, which also exposes a rise that is not quadratic.
        fine = (16 * self._measure(basis / 2) - coarse) / 3
        scale = (
            np.maximum(abs(coarse.diagonal()), CLEAR_OF_NOISE * self.noise + sys.float_info.min)
            ** -0.5
        )
        matrix = fine * scale * scale[:, None]
        is_steady = (abs(fine - coarse).diagonal() * scale**2 < KINK).all()
        return _invert(basis * scale, matrix, DIFFERENCED_LEAST, DIFFERENCED_LEAK), not is_steady

    def _at(self, step: Array, ceiling: float = -math.inf) -> Point:
        return self.problem.compute(self.problem.space.from_host(self.x + step), ceiling)

    def _second_difference(self, step: Array) -> float:
        return self._at(step).value + self._at(-step).value - 2 * self.point.value

    def _fitted(self, step: Array, wanted: float) -> Array:
        """Scale a step to the wanted rise, within the bounds and the function's domain."""
        longest = min(0.5 * np.min((self.room / abs(step))[step != 0]), LONGEST_STEP)
        length = min(1.0, longest)
        for _ in range(MOST_RESCALINGS):
            rise = abs(self._second_difference(length * step))
            least = wanted / LARGEST_FACTOR**2
            factor = math.sqrt(wanted / max(rise, least)) if rise < math.inf else RETREAT
            if 1 / CLOSE_ENOUGH < factor < CLOSE_ENOUGH or (factor > 1 and length == longest):
                break
            length = min(length * max(factor, 1 / LARGEST_FACTOR), longest)
        return length * step

    def _measure(self, basis: Array) -> Array:
        steps, host = basis.T, self.problem.space.to_host
        if self.problem.exact_gradient:
            sides = [self._at(step, math.inf).gradient for step in (*steps, *-steps)]
            slopes = np.array([self.x * math.nan if one is None else host(one) for one in sides])
            matrix = (slopes[: len(steps)] - slopes[len(steps) :]) @ basis
            return 0.25 * (matrix + matrix.T)
        matrix = np.diag([self._second_difference(step) for step in steps])
        for i, j in combinations(range(len(steps)), 2):
            both = self._second_difference(steps[i] + steps[j])
            matrix[i, j] = matrix[j, i] = 0.5 * (both - matrix[i, i] - matrix[j, j])
        return matrix


def _invert(basis: Array, matrix: Array, least: float, leak: float) -> Array:
    """Return B·matrix⁻¹·Bᵀ, infinite for variables that move along an axis with no curvature."""
    if not np.isfinite(matrix).all():
        return np.full((len(basis),) * 2, math.nan)
    values, axes = np.linalg.eigh(matrix)
    kept = values > least
    root = basis @ axes[:, kept] / np.sqrt(values[kept])
    lost = np.linalg.norm(basis @ axes[:, ~kept], axis=1) > leak * np.linalg.norm(root, axis=1)
    return np.where(np.logical_or.outer(lost, lost), math.inf, root @ root.T)
