"""A nonlinear program: min f(x) over a box, with each cᵢ(x) = 0 or cᵢ(x) ≤ 0.

The sources' values, joined, are the outputs F. The first of them make up f: one for `minimize`, or
the residuals of a fit. Each finite limit on one of the others is a constraint.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from osculate.arrays.space import EMPTY, Array
from osculate.linalg.triplets import Reader, Triplets, added, no_entries, stacked
from osculate.problems.losses import NEWTON, Loss
from osculate.problems.sources import Source

DENSE_GRAM = 0.1  # From this share of entries on, JᵀJ is formed sooner from a dense J.


class Limits(NamedTuple):
    """The constraints: c = signs·(F[outputs] - targets). The Lagrangian is f + yᵀc."""

    outputs: Array
    signs: Array  # -1 for an equation or a lower limit, so that y is as SciPy's SLSQP reports it.
    targets: Array
    is_equation: Array
    is_kept: Array  # Whether the objective may be called only where it holds.


@dataclass(eq=False, slots=True)
class Iterate:
    """A point and its values. `Program.linearize` fills in the derivatives."""

    x: Array
    outputs: Array
    value: float  # NaN if any output is not finite, or a kept constraint is violated.
    constraints: Array
    violations: Array
    gradient: Array = None  # type: ignore[assignment]
    jacobian: Triplets = None  # type: ignore[assignment]
    output_jacobian: Triplets = None  # type: ignore[assignment]


class Program:
    def __init__(
        self,
        sources: Sequence[Source],
        sizes: Sequence[int],
        head: int,
        limits: Limits,
        loss: Loss | None,
    ) -> None:
        """The sources give `sizes` outputs each, and the first `head` make up the objective."""
        self.sources, self.head, self.limits = sources, head, limits
        self.parts = [slice(*ends) for ends in pairwise([0, *accumulate(sizes)])]
        self.sizes, self.count = sizes, sum(sizes)
        self.loss = loss  # With one, the objective is its cost of the residuals.
        self.readers = [(Reader(), Reader()) for _ in sources]
        self.keeps = bool(limits.is_kept.any())
        self.split_pattern: tuple[Array, ...] = ()
        self.jacobians = self.hessians = 0

    @property
    def has_hessian(self) -> bool:
        return all(source.has_hessian for source in self.sources)

    @property
    def precision(self) -> float:
        return max(source.precision for source in self.sources)

    @property
    def error(self) -> float:
        return max(source.error for source in self.sources)

    def sharpen(self) -> bool:
        return sum(source.sharpen() for source in self.sources) > 0

    def violations(self, constraints: Array) -> Array:
        return np.maximum(constraints, -constraints * self.limits.is_equation)

    def evaluate(self, x: Array) -> Iterate:
        """The objective comes last, so that it is not called where a kept constraint fails."""
        outputs = np.full(self.count, math.nan)
        for source, part in zip(self.sources[::-1], self.parts[::-1], strict=True):
            if part.start or not (self.keeps and self._breaks_kept(outputs)):
                outputs[part] = source.values(x)
        return self.assess(x, outputs)

    def visit(self, x: Array) -> Iterate | None:
        """Return the point with its derivatives, or None if something is not finite there."""
        point = self.evaluate(x)
        return point if abs(point.value) < math.inf and self.linearize(point) else None

    def assess(self, x: Array, outputs: Array) -> Iterate:
        constraints, head = self._constraints(outputs), outputs[: self.head]
        value = float(head[0]) if self.loss is None else self.loss.cost(head)
        if not abs(constraints.sum()) < math.inf or (self.keeps and self._breaks_kept(outputs)):
            value = math.nan
        return Iterate(x, outputs, value, constraints, self.violations(constraints))

    def _constraints(self, outputs: Array) -> Array:
        return self.limits.signs * (outputs[self.limits.outputs] - self.limits.targets)

    def _breaks_kept(self, outputs: Array) -> bool:
        return bool((self._constraints(outputs)[self.limits.is_kept] > 0).any())

    def linearize(self, point: Iterate) -> bool:
        """Find the first derivatives, and say whether they are finite."""
        self.jacobians += 1
        blocks = []
        for source, part, (read, _) in zip(self.sources, self.parts, self.readers, strict=True):
            matrix = source.jacobian(point.x, point.outputs[part])
            blocks.append(
                read(matrix @ np.eye(len(point.x)) if hasattr(matrix, "matvec") else matrix)
            )
        whole = point.output_jacobian = stacked(blocks)
        point.gradient = whole.transposed_dot(self.weights(point, EMPTY))
        point.jacobian = self._constraint_rows(whole)
        return bool(abs(point.gradient.sum() + point.jacobian.values.sum()) < math.inf)

    def _constraint_rows(self, whole: Triplets) -> Triplets:
        """An output with two limits gives two rows."""
        outputs, signs = self.limits[:2]
        if not (self.split_pattern and whole.has_pattern(*self.split_pattern)):
            order = np.argsort(whole.rows, kind="stable")
            starts = np.searchsorted(whole.rows[order], np.arange(self.count + 1))
            counts = np.diff(starts)[outputs]
            rows = np.repeat(np.arange(len(outputs)), counts)
            firsts = starts[outputs] - (np.cumsum(counts) - counts)
            entries = order[firsts[rows] + np.arange(len(rows))]
            self.split_pattern = whole[:2]
            self.split = rows, whole.columns[entries], entries, signs[rows]
        rows, columns, entries, signs = self.split
        return Triplets(
            rows, columns, signs * whole.values[entries], (len(outputs), whole.shape[1])
        )

    def weights(self, point: Iterate, multipliers: Array, objective: float = 1.0) -> Array:
        """Return the derivative of the Lagrangian by each output."""
        weights = np.zeros(self.count)
        if len(multipliers):
            weights += np.bincount(self.limits.outputs, self.limits.signs * multipliers, self.count)
        if self.loss is None:
            weights[0] = objective
        else:
            _, local, roots = self.loss.weigh(point.outputs[: self.head], NEWTON)
            weights[: self.head] = objective * (local if roots is None else local * roots)
        return weights

    def known_hessian(self, point: Iterate, weights: Array) -> Triplets:
        """Return the Lagrangian's Hessian, but for the sources that have none."""
        size, blocks = len(point.x), []
        for source, part, (_, read) in zip(self.sources, self.parts, self.readers, strict=True):
            matrix = source.hessian(point.x, weights[part]) if source.has_hessian else None
            if matrix is not None:
                blocks.append(read(matrix))
        self.hessians += bool(blocks)
        if self.loss is not None:
            blocks.append(self._gauss_newton(point))
        return added(blocks) if blocks else no_entries((size, size))

    def outputs_of(self, is_wanted: Callable[[Source], bool]) -> Array:
        """Mark the outputs of some sources."""
        return np.repeat(list(map(is_wanted, self.sources)), self.sizes)

    def residual_jacobian(self, point: Iterate, floor: float = NEWTON) -> Triplets:
        """Return the Jacobian of a fit, with its rows weighted by the loss."""
        assert self.loss is not None
        whole, roots = point.output_jacobian, self.loss.weigh(point.outputs[: self.head], floor)[2]
        rows, columns, values, _ = whole.selected(whole.rows < self.head)
        values = values if roots is None else values * roots[rows]
        return Triplets(rows, columns, values, (self.head, len(point.x)))

    def _gauss_newton(self, point: Iterate) -> Triplets:
        rows = self.residual_jacobian(point)
        is_dense = len(rows.values) >= DENSE_GRAM * math.prod(rows.shape)
        matrix = rows.dense() if is_dense else rows.sparse()
        return Reader()(matrix.T @ matrix)
