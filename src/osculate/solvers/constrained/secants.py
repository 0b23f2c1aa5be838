"""The Hessian of the Lagrangian: exact where a source has it, and else learnt from secants.

The changes of the whole Jacobian are kept, not those of one gradient. So the quasi-Newton matrix is
built anew in each iteration, for the latest multipliers, and early, wrong ones leave no trace.
"""

import copy
from typing import NamedTuple

import numpy as np

from osculate.arrays.space import EMPTY, NUMPY, Array, dot
from osculate.compiled.kernels import kernel
from osculate.linalg.triplets import Reader, Triplets, added, diagonal
from osculate.solvers.constrained.program import Iterate, Program

DENSE_SIZE = 200  # Above this, the learnt part stays a diagonal and a few vectors.
MOST_PAIRS, FEW_PAIRS, SPARE_PAIRS = 60, 8, 6  # Two for each variable and the spare, up to these.
MOST_ENTRIES = 2e7  # In all the changes that are kept. A tall Jacobian leaves room for few.
LEAST_COSINE = 1e-4  # A smaller denominator makes the SR1 update unreliable.
CLEAR_MISS = 3.0  # In errors of a slope. A model that misses by less has nothing to learn.
LENGTH_GROWTH = 30.0  # A variable that has grown by more takes its length along.
LEAST_KEPT = 0.2  # Powell's damping keeps this share of the curvature along a step.
LINEAR_SHARE = 1e-3  # Of the usual first curvature, for a variable whose slopes never change.
LEAST_SHARE = 1e-8  # Of the slope: the curvature where the last step showed none.


class Hessian(NamedTuple):
    """matrix + Σ signsₖ·borderₖ·borderₖᵀ. The matrix has both of its triangles."""

    matrix: Triplets
    border: Array
    signs: Array

    def dot(self, vector: Array) -> Array:
        return self.matrix.dot(vector) + (self.border @ vector * self.signs) @ self.border


class Pair(NamedTuple):
    start: Array
    step: Array
    change: Triplets  # Of the outputs' Jacobian.


@kernel
def _symmetric_rank_one(
    first: Array, steps: Array, changes: Array, signs: Array, least: float
) -> None:
    """Replace each change y by u, so that B + sign·uuᵀ maps the step to y. B starts diagonal."""
    for k in range(len(steps)):
        step, miss = steps[k], changes[k]
        for j in range(len(step)):
            miss[j] -= first[j] * step[j]
        for i in range(k):
            weight = signs[i] * dot(changes[i], step)
            for j in range(len(step)):
                miss[j] -= weight * changes[i, j]
        along = dot(miss, step)
        is_sound = along**2 > LEAST_COSINE**2 * dot(miss, miss) * dot(step, step)
        is_sound &= along**2 > least**2 * dot(step, step)
        signs[k] = -1.0 if along < 0 else 1.0
        for j in range(len(step)):
            miss[j] = miss[j] / np.sqrt(abs(along)) if is_sound else 0.0


def _damped_bfgs(first: Array, steps: Array, changes: Array) -> tuple[Array, Array]:
    """Return the vectors and signs of BFGS's updates. Their number and signs never change."""
    vectors, signs = np.zeros((2 * FEW_PAIRS, len(first))), np.tile([1.0, -1.0], FEW_PAIRS)
    for k, (step, change) in enumerate(zip(steps, changes, strict=True)):
        image = first * step + (vectors @ step * signs) @ vectors
        expected, seen = dot(step, image), dot(step, change)
        if expected > 0:
            share = (1 - LEAST_KEPT) * expected / max(expected - seen, (1 - LEAST_KEPT) * expected)
            damped = share * change + (1 - share) * image
            vectors[2 * k] = damped / np.sqrt(dot(step, damped))
            vectors[2 * k + 1] = image / np.sqrt(expected)
    return vectors, signs


class Curvature:
    def __init__(self, program: Program, lengths: Array) -> None:
        self.program, self.lengths, size = program, lengths, len(lengths)
        self.is_dense = size <= DENSE_SIZE
        self.capacity = min(2 * size + SPARE_PAIRS, MOST_PAIRS) if self.is_dense else FEW_PAIRS
        self.pairs: list[Pair] = []
        self.has_moved = self.is_curved = np.zeros(size, bool)
        self.read = Reader()

    def copy(self) -> "Curvature":
        """`learn` replaces what it changes, so a shallow copy is independent."""
        return copy.copy(self)

    def learn(self, old: Iterate, new: Iterate) -> None:
        if self.program.has_hessian or not (step := new.x - old.x).any():
            return
        before, after = old.output_jacobian, new.output_jacobian
        if after.has_pattern(before):
            change = after.with_values(after.values - before.values)
        else:
            change = added([after, before.with_values(-before.values)])
        room = min(self.capacity, max(int(MOST_ENTRIES / (len(change.values) + 1)), 2))
        self.pairs = [*self.pairs, Pair(old.x, step, change)][-room:]
        self.has_moved = self.has_moved | (step != 0)
        self.is_curved = self.is_curved | (
            change.transposed().row_peaks(np.ones(change.shape[0])) > 0
        )

    def at(
        self, point: Iterate, multipliers: Array, error: float = 0.0, allow_indefinite: bool = False
    ) -> Hessian:
        """`error` is that of a slope, in lengths.

        With few pairs, BFGS steps better than SR1. But only SR1 can show a saddle.
        """
        program = self.program
        weights = program.weights(point, multipliers)
        known, long_rows = program.known_hessian(point, weights)
        ones = np.ones(len(long_rows)) if len(long_rows) else EMPTY
        if program.has_hessian:
            return Hessian(known, long_rows, ones)
        lengths = np.maximum(self.lengths, abs(point.x) / LENGTH_GROWTH)
        weights *= program.outputs_of(lambda source: not source.has_hessian)
        steps, changes = np.empty((2, len(self.pairs), len(lengths)))
        for k, pair in enumerate(self.pairs):
            steps[k], changes[k] = pair.step, pair.change.transposed_dot(weights)
        steps, changes = steps / lengths, changes * lengths
        if len(steps):  # The rounding of x alone changes a slope by a share of the curvature.
            stiffest = np.max(abs(changes).max(axis=1) / abs(steps).max(axis=1))
            error = max(error, program.precision * stiffest * NUMPY.largest(point.x / lengths))
        first = self._first_diagonal(point, lengths, steps, changes, error)
        if self.is_dense or allow_indefinite or len(known.values) or len(long_rows):
            _symmetric_rank_one(
                first, steps, changes, signs := np.empty(len(steps)), CLEAR_MISS * error
            )
        else:
            changes, signs = _damped_bfgs(first, steps, changes)
        first, border = first / lengths**2, changes / lengths
        if not self.is_dense:
            border, signs = np.vstack([long_rows, border]), np.append(ones, signs)
            return Hessian(added([known, diagonal(first)]), border, signs)
        learnt = np.diag(first) + (border.T * signs) @ border
        return Hessian(added([known, self.read(learnt)]), long_rows, ones)

    def _first_diagonal(
        self, point: Iterate, lengths: Array, steps: Array, changes: Array, error: float
    ) -> Array:
        """Return the curvature, in lengths, that is assumed where no step has shown one."""
        if self.program.loss is not None:  # That of a fit is mostly in JᵀJ.
            return np.zeros(len(lengths))
        shares = np.where(self.has_moved & ~self.is_curved, LINEAR_SHARE, 1.0)
        slope = float(np.linalg.norm(point.gradient * lengths))
        if not len(steps):  # The first step is then about one length long.
            return shares * (slope or abs(point.value) or 1.0)
        sizes = np.linalg.norm(changes, axis=1)
        k = max(np.flatnonzero(sizes > CLEAR_MISS * error), default=-1)
        last = sizes[k] / np.linalg.norm(shares * steps[k])
        return shares * max(last, LEAST_SHARE * slope)
