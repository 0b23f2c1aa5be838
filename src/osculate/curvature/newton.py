"""The Hessian itself, dense or sparse, with every solve done by Cholesky factors."""

import math
from typing import Any, Self

import numpy as np

from osculate.arrays.space import EPSILON, Array, Vector
from osculate.linalg.banded import BandedSymmetric, band_rows
from osculate.linalg.subproblems import dogleg_step, exact_step
from osculate.linalg.symmetric import DenseSymmetric, Symmetric
from osculate.problems.metric import curvature_weights
from osculate.problems.problem import Point, Problem
from osculate.problems.reasons import Halt, Reason
from osculate.steps.damping import LEAST_SHIFT, after_failed_factor, offset_curvature
from osculate.steps.line_search import MAX_GUESSED_STEP
from osculate.steps.trust import QuadraticModel

# Shifts are relative to the diagonal: the first guess, and one that only mends rounding.
FIRST_SHIFT, ROUNDING_SHIFT = 1e-3, 1e-13
MOST_FACTORS = 40  # The shift grows ever faster, so that any finite matrix factors long before.
# A shift should be between these multiples of the negative eigenvalue: a smaller one leaves the
# matrix nearly singular, and a larger one shortens the step needlessly.
LEAST_OFFSET, MOST_OFFSET = 1.2, 3.0
ROUGH_MODE, CLOSE_MODE = 6, 30  # Inverse iterations for the lowest mode: for a step, for a verdict.
SHIFT_CUT, MOST_CUTS = 8.0, 8  # To close in on the least eigenvalue, so that its vector stands out.


def _solver_for(matrix: Any, last: Symmetric | None, algebra: Any) -> Symmetric:
    """Return `last` if it suits the matrix, whose pattern may change during a run."""
    if isinstance(matrix, np.ndarray):
        return DenseSymmetric(algebra)
    if rows := band_rows(matrix):
        fits = isinstance(last, BandedSymmetric) and len(last.band) >= rows
        return last if last and fits else BandedSymmetric(rows, matrix.shape[0])
    from osculate.linalg.sparse import SparseSymmetric  # It is slow to import.

    return last if isinstance(last, SparseSymmetric) else SparseSymmetric()


class Newton(QuadraticModel):
    """Shifts are multiples of a diagonal metric, which makes them independent of units."""

    def __init__(self, problem: Problem, dogleg: bool = False, metric: Array | None = None) -> None:
        super().__init__(problem)
        self.dogleg, self.given_metric = dogleg, metric
        self.matrix: Symmetric = None  # type: ignore[assignment]
        self.point: Point | None = None
        self.free: Vector | None = None

    def reset(self, scale: Vector) -> None:
        super().reset(scale)
        self.metric: Array = None  # type: ignore[assignment]
        self.point, self.last_shift, self.informed = None, FIRST_SHIFT, True

    def prepare(self, point: Point, free: Vector | None) -> None:
        if point is self.point and free is self.free:
            return
        if point is not self.point:
            self.hessian = self.problem.hessian(point)
        self.point, self.free = point, free
        self.matrix = _solver_for(self.hessian, self.matrix, self.problem.algebra)
        self.matrix.load(self.hessian, free)
        self.shift = math.nan  # The shift of the factor at hand.
        if self.given_metric is not None:
            self.metric = self.given_metric
        else:
            self.metric = curvature_weights(self.matrix.diagonal(), self.metric, self.scale)

    def copy(self) -> Self:
        twin = type(self)(self.problem, self.dogleg, self.given_metric)
        twin.reset(self.scale)
        return twin

    def factor(self, shift: float) -> bool:
        if shift != self.shift:
            definite = self.matrix.factor(shift * self.metric)
            self.shift = shift if definite else math.nan
        return shift == self.shift

    def make_definite(self, least: float) -> float:
        """Factor with `least` as the shift if that works, or else with little more than works."""
        if self.factor(least) or (least < ROUNDING_SHIFT and self.factor(ROUNDING_SHIFT)):
            return self.shift
        shift = max(self.last_shift / 4, 2 * least, LEAST_SHIFT)
        for attempt in range(MOST_FACTORS):
            if self.factor(shift):
                self.last_shift = shift
                return shift
            shift = after_failed_factor(shift, attempt)
        raise Halt(Reason.NOT_FINITE, "No shift makes the Hessian positive definite.")

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        self.prepare(point, free)
        if self.make_definite(0.0) > LEAST_SHIFT:
            mode, lowest = self.matrix.lowest_mode(self.metric, ROUGH_MODE)
            if lowest < 0 and not LEAST_OFFSET <= self.shift / -lowest <= MOST_OFFSET:
                self.make_definite(offset_curvature(0.0, lowest))
                self.last_shift = self.shift
            step = -self.matrix.solve(gradient)
            if lowest < 0:  # Leave a saddle even if the gradient has no part along its way down.
                lacking = 0.5 * self.length(step) - abs(self.space.dot(mode * self.metric, step))
                step -= math.copysign(max(lacking, 0.0), self.space.dot(mode, gradient)) * mode
        else:
            step = -self.matrix.solve(gradient)
        if self.shift and self.problem.box is None:  # The shift, not the function, set the length.
            reach = self.space.reach(step, point.x, self.problem.lengths)
            if reach > 2 * MAX_GUESSED_STEP:
                step *= 2 * MAX_GUESSED_STEP / reach
        return self.space.masked(step, free), self.space.dot(step, gradient)

    def precondition(self, vector: Vector) -> Vector:
        if self.shift != self.shift:
            self.make_definite(0.0)
        return self.matrix.solve(vector)

    def dense_hessian(self, point: Point, free: Vector | None) -> Array | None:
        self.prepare(point, free)
        return self.hessian if isinstance(self.hessian, np.ndarray) else None

    def negative_curvature(self, point: Point, free: Vector | None) -> Vector | None:
        self.prepare(point, free)
        if self.make_definite(0.0) <= LEAST_SHIFT:
            return None
        for _ in range(MOST_CUTS):
            if not self.factor(self.shift / SHIFT_CUT):
                break
        self.make_definite(0.0)
        mode, lowest = self.matrix.lowest_mode(self.metric, CLOSE_MODE)
        return mode if lowest < -EPSILON else None

    def multiply(self, vector: Vector) -> Vector:
        return self.matrix.multiply(vector)

    def length(self, step: Vector) -> float:
        return math.sqrt(self.space.weighted_dot(step, self.metric, step))

    def within(self, gradient: Vector, radius: float) -> Vector:
        if self.dogleg:
            self.make_definite(0.0)
            curvature = self.curvature(gradient / self.metric)
            step = dogleg_step(
                gradient, -self.matrix.solve(gradient), curvature, self.metric, radius
            )
        else:
            step = exact_step(self.matrix, self.factor, gradient, self.metric, radius)
            if self.shift:  # A shift that served the radius would spoil the preconditioner.
                self.shift = math.nan
        return self.space.masked(step, self.free)

    def damped(self, gradient: Vector, damping: float) -> tuple[Vector, float]:
        damping = self.make_definite(damping)
        return -self.matrix.solve(gradient), damping
