"""A nonlinear program: min f(x) over a box, with each cᵢ(x) = 0 or cᵢ(x) ≤ 0.

The sources' values, joined, are the outputs F. The first of them make up f: one for `minimize`, or
the residuals of a fit. Each finite limit on one of the others is a constraint.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from osculate.arrays.space import EMPTY, NUMPY, Array
from osculate.compiled.kernels import kernel
from osculate.linalg.triplets import Reader, Triplets, added, no_entries, stacked
from osculate.problems.losses import NEWTON, Loss
from osculate.problems.sources import Budget, Source

DENSE_GRAM = 0.1  # From this share of entries on, JᵀJ is formed sooner from a dense J.
# A row of J stays out of JᵀJ if it would add this many times the entries of J, unless it is so
# short that its square costs nothing.
LONG_ROW, SHORT_ROW = 10.0, 200


class Limits(NamedTuple):
    """The constraints: c = signs·(F[outputs] - targets). The Lagrangian is f + yᵀc."""

    outputs: Array
    signs: Array  # -1 for an equation or a lower limit, so that y is as SciPy's SLSQP reports it.
    targets: Array
    is_equation: Array
    is_kept: Array  # Whether the objective may be called only where it holds.

    def binding(self, multipliers: Array) -> Array:
        """Mark the equations, and the inequalities that have a multiplier."""
        return self.is_equation | (multipliers > 0)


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


@kernel
def _compare(
    out: Array,
    values: Array,
    outputs: Array,
    signs: Array,
    targets: Array,
    is_equation: Array,
    is_kept: Array,
) -> tuple[bool, bool]:
    """Write c over the violations. Say whether all are finite, and whether the kept ones hold."""
    is_finite = holds = True
    for i in range(len(outputs)):
        out[0, i] = excess = signs[i] * (values[outputs[i]] - targets[i])
        out[1, i] = 0.0 if excess < 0 and not is_equation[i] else abs(excess)
        is_finite = is_finite and abs(excess) < np.inf
        holds = holds and not (is_kept[i] and excess > 0)
    return is_finite, holds


class Program:
    def __init__(
        self,
        sources: Sequence[Source],
        sizes: Sequence[int],
        head: int,
        limits: Limits,
        loss: Loss | None,
        trials: Budget,
    ) -> None:
        """The sources give `sizes` outputs each, and the first `head` make up the objective."""
        self.sources, self.head, self.limits, self.trials = sources, head, limits, trials
        self.parts = [slice(*ends) for ends in pairwise([0, *accumulate(sizes)])]
        self.sizes, self.count = sizes, sum(sizes)
        self.loss = loss  # With one, the objective is its cost of the residuals.
        self.readers = [(Reader(), Reader()) for _ in sources]
        self.keeps = bool(limits.is_kept.any())
        self.split_from: Triplets | None = None
        self.jacobians = self.hessians = 0
        self.measured_precision = 0.0  # A function may be coarser than the type of its values.
        self._note_errors()

    @property
    def has_hessian(self) -> bool:
        return all(source.has_hessian for source in self.sources)

    @property
    def secant_error(self) -> float:
        """The relative error of a learnt curvature. Early steps had only forward differences."""
        if self.error > self.precision:
            return max(self.error ** (2 / 3), self.precision ** (1 / 4))
        return self.error ** (2 / 3)  # That of a probe.

    def _note_errors(self) -> None:
        """A source learns its precision from the values that it meets."""
        self.precision = max([self.measured_precision, *(one.precision for one in self.sources)])
        self.error = max([source.error for source in self.sources])

    def coarsen(self, precision: float) -> None:
        self.measured_precision = precision
        self._note_errors()

    def sharpen(self) -> bool:
        has_sharpened = sum(source.sharpen() for source in self.sources) > 0
        self._note_errors()
        return has_sharpened

    def evaluate(self, x: Array) -> Iterate:
        """The objective comes last, so that it is not called where a kept constraint fails."""
        self.trials.spend()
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
        table = np.empty((2, len(self.limits.signs)))
        is_finite, is_kept = _compare(table, outputs, *self.limits)
        value = float(outputs[0]) if self.loss is None else self.loss.cost(outputs[: self.head])
        return Iterate(x, outputs, value if is_finite and is_kept else math.nan, table[0], table[1])

    def _breaks_kept(self, outputs: Array) -> bool:
        return not _compare(np.empty((2, len(self.limits.signs))), outputs, *self.limits)[1]

    def linearize(self, point: Iterate) -> bool:
        """Find the first derivatives, and say whether they are finite."""
        self.jacobians += 1
        blocks = []
        for source, part, (read, _) in zip(self.sources, self.parts, self.readers, strict=True):
            matrix = source.jacobian(point.x, point.outputs[part])
            blocks.append(read(_entries(matrix) if hasattr(matrix, "matvec") else matrix))
        self._note_errors()
        whole = point.output_jacobian = stacked(blocks)
        point.gradient = whole.transposed_dot(self.weights(point, EMPTY))
        point.jacobian = self._constraint_rows(whole)
        return abs(NUMPY.total(whole.values)) < math.inf

    def _constraint_rows(self, whole: Triplets) -> Triplets:
        """An output with two limits gives two rows."""
        outputs, signs = self.limits[:2]
        if not (self.split_from and whole.has_pattern(self.split_from)):
            order = np.argsort(whole.rows, kind="stable")
            starts = np.searchsorted(whole.rows[order], np.arange(self.count + 1))
            counts = np.diff(starts)[outputs]
            rows = np.repeat(np.arange(len(outputs)), counts)
            firsts = starts[outputs] - (np.cumsum(counts) - counts)
            entries = order[firsts[rows] + np.arange(len(rows))]
            self.split_from = whole
            self.split = rows, whole.columns[entries], entries, signs[rows]
        rows, columns, entries, signs = self.split
        return Triplets(
            rows, columns, signs * whole.values[entries], (len(outputs), whole.shape[1])
        )

    def weights(self, point: Iterate, multipliers: Array) -> Array:
        """Return the derivative of the Lagrangian by each output."""
        weights: Array
        if len(multipliers):
            weights = np.bincount(self.limits.outputs, self.limits.signs * multipliers, self.count)
        else:
            weights = np.zeros(self.count)
        if self.loss is None:
            weights[0] = 1.0
        else:
            _, local, roots = self.loss.weigh(point.outputs[: self.head], NEWTON)
            weights[: self.head] = local if roots is None else local * roots
        return weights

    def slope_noise(self, point: Iterate, multipliers: Array, lengths: Array) -> float:
        """Return what noise adds to the Lagrangian's differenced slopes, over a length."""
        weights, parts = (
            self.weights(point, multipliers),
            zip(self.sources, self.parts, strict=True),
        )
        return sum(source.slope_noise(weights[part], lengths) for source, part in parts)

    def known_hessian(self, point: Iterate, weights: Array) -> tuple[Triplets, Array]:
        """Return the Lagrangian's Hessian, but for the sources that have none, as M + BᵀB."""
        size, blocks = len(point.x), []
        for source, part, (_, read) in zip(self.sources, self.parts, self.readers, strict=True):
            matrix = source.hessian(point.x, weights[part]) if source.has_hessian else None
            if matrix is not None:
                blocks.append(read(matrix))
        self.hessians += bool(blocks)
        border = np.empty((0, size))
        if self.loss is not None:
            gram, border = self._gauss_newton(point)
            blocks.append(gram)
        return added(blocks) if blocks else no_entries((size, size)), border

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

    def _gauss_newton(self, point: Iterate) -> tuple[Triplets, Array]:
        """Return JᵀJ of the short rows of J, and the long rows, which would fill it."""
        rows, size = self.residual_jacobian(point), len(point.x)
        most = max(math.sqrt(LONG_ROW * max(len(rows.values), size)), SHORT_ROW)
        border = np.empty((0, size))
        if size > most and (is_long := np.bincount(rows.rows, minlength=self.head) > most).any():
            border, rows = rows.sparse_rows(is_long).toarray(), rows.selected(~is_long[rows.rows])
        is_dense = len(rows.values) >= DENSE_GRAM * math.prod(rows.shape)
        matrix = rows.dense() if is_dense else rows.sparse()
        return Reader()(matrix.T @ matrix), border


def _entries(operator: Any) -> Any:
    """Return an operator as a sparse matrix: by rows if they are fewer and it has a transpose."""

    def images(product: Callable[[Array], Array], count: int) -> Any:
        units = (np.eye(1, count, k)[0] for k in range(count))
        return scipy.sparse.vstack([scipy.sparse.csr_array([product(unit)]) for unit in units])

    height, width = operator.shape
    if height < width:
        with suppress(NotImplementedError):
            return images(operator.rmatvec, height)
    return images(operator.matvec, width).T
