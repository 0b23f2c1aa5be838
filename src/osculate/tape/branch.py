"""The programs of one tape, each built when it is first needed."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.tape.obstacles import Untraceable
from osculate.tape.program import Graph, Layout, Program, with_room
from osculate.tape.recording.recorder import MOST_NUMBERS
from osculate.tape.sweeps import operations as op
from osculate.tape.sweeps.operations import ONE
from osculate.tape.trace import INTEGER, Tape

# The usual number of nodes, for each of the tape's, with a first and with a second derivative.
FIRST_GROWTH, SECOND_GROWTH = 3, 10
SPARSE_GROWTH = 4 * SECOND_GROWTH  # Gathering the entries takes nodes too.
# Finding a sparse entry takes this much work. All may take that of one dense matrix, or be so many.
ENTRY_WORK, ANY_ENTRIES = 300, 1e5
MOST_ENTRIES = MOST_NUMBERS / 4  # Each takes some indices too.
MOST_HOISTED = 2**14  # Points. With more, what is constant is computed again, and not kept.
MOST_SYMBOLIC_NODES = 2 * 10**6  # A larger dense Hessian is found a product at a time.


class Sweeps(NamedTuple):
    """The value and the Jacobian's columns, for a kernel to run and read a block at a time."""

    steps: Array
    outputs: Array  # The locations of the guard, the value and each column.
    data: Array
    layout: Layout


def _sweeps_of(tape: Tape) -> Sweeps:
    def build(graph: Graph) -> Sweeps:
        outputs = np.empty(2 + tape.variables, INTEGER)
        outputs[0], outputs[1], outputs[2:] = graph.guard, graph.output, graph.columns()
        steps, layout = graph.schedule(outputs, tape.points, tape.points <= MOST_HOISTED)
        return Sweeps(steps, outputs, tape.data, layout)

    return with_room(tape, 1, FIRST_GROWTH, build)


class LeftBranch(Exception):
    """A guard has failed: at this point, the function does not do what the tape holds."""


class Branch:
    """The weights are those of the outputs. A single output needs none."""

    may_be_thin = False  # Whether it ended on both sides of the point where it was recorded.

    def __init__(self, tape: Tape) -> None:
        self.tape, self.size, self.points = tape, tape.size, tape.points
        self.rest = 1 + tape.points  # A program's results after the guard and the value.
        self.width = 1 if tape.scalars else tape.size  # Of a node of variables.

    def copy(self) -> "Branch":
        """Return a branch with the same `sweeps`. It shares no program, since those have memory."""
        other = Branch(self.tape)
        other.sweeps = self.sweeps
        return other

    def _built(self, order: int, growth: int, build: Callable[[Graph], Program]) -> Program:
        return with_room(self.tape, order, growth, build)

    def _gradient_in(self, graph: Graph) -> Array:
        seed = graph.new_input(self.points, op.CONDITION) if self.points > 1 else ONE
        return graph.pull_back(graph.output, seed)

    def _along_direction(self, graph: Graph, targets: Any) -> Any:
        """Return the targets' derivatives along a vector that is a new input."""
        direction = graph.new_input(self.size, op.DIRECTION)
        starts = range(0, self.size, self.width)
        seeds = [graph.node(op.SLICE, self.width, direction, details=(j,)) for j in starts]
        return graph.push_forward(targets, seeds)[0]

    @cached_property
    def for_values(self) -> Program:
        return self._built(0, 1, lambda graph: Program(graph, (), 0))

    @cached_property
    def for_gradient(self) -> Program:
        return self._built(
            1, FIRST_GROWTH, lambda one: Program(one, self._gradient_in(one), self.width)
        )

    @cached_property
    def for_jacobian_product(self) -> Program:
        def build(graph: Graph) -> Program:
            return Program(graph, self._along_direction(graph, [graph.output]), self.points)

        return self._built(1, FIRST_GROWTH, build)

    @cached_property
    def for_hessian_product(self) -> Program:
        def build(graph: Graph) -> Program:
            return Program(
                graph, self._along_direction(graph, self._gradient_in(graph)), self.width
            )

        return self._built(2, SECOND_GROWTH, build)

    @cached_property
    def for_columns(self) -> Program:
        return self._built(1, FIRST_GROWTH, lambda one: Program(one, one.columns(), self.points))

    @cached_property
    def sweeps(self) -> Sweeps | None:
        """None if Python has to do some of the steps, or they take too much memory."""
        try:
            is_compiled = self.tape.scalars and not self.tape.needs_python
            return _sweeps_of(self.tape) if is_compiled else None
        except Untraceable:
            return None

    @cached_property
    def pieces(self) -> list[tuple[slice, Sweeps]]:
        """The sweeps of each stretch of a concatenated output. Those of the whole would keep it."""
        assert self.sweeps is not None
        try:
            pieces = [(span, _sweeps_of(piece)) for span, piece in self.tape.pieces()]
        except Untraceable:
            pieces = []
        return pieces or [(slice(0, self.points), self.sweeps)]

    @cached_property
    def for_small_hessian(self) -> Program | None:
        def build(graph: Graph) -> Program:
            rows = graph.push_forward(self._gradient_in(graph))
            return Program(graph, np.where(np.tri(self.size), rows, rows.T).ravel(), 1)

        growth = FIRST_GROWTH + 2 * self.size
        if not self.tape.scalars or growth * len(self.tape.code) > MOST_SYMBOLIC_NODES:
            return None
        try:
            return self._built(2, growth, build)
        except Untraceable:
            return None

    @cached_property
    def for_sparse_jacobian(self) -> tuple[Program, Any] | None:
        return self._sparse(1, self.points, False)

    @cached_property
    def for_sparse_columns(self) -> tuple[Program, Any] | None:
        return self._sparse(1, self.points, True)

    @cached_property
    def for_sparse_hessian(self) -> tuple[Program, Any] | None:
        return None if self.tape.scalars else self._sparse(2, self.size, False)

    def _sparse(self, order: int, height: int, by_columns: bool) -> tuple[Program, Any] | None:
        """Return the program and a matrix of the right pattern, unless the matrix is too dense."""
        import scipy.sparse

        from osculate.tape.sparsity import Entries, TooDense

        dense_work = min(height, self.size) * self.for_values.layout.point_work + height * self.size
        budget = min(max(dense_work / ENTRY_WORK, ANY_ENTRIES), MOST_ENTRIES)

        def build(graph: Graph) -> tuple[Program, Any]:
            target = graph.output if order == 1 else self._gradient_in(graph)[0]
            entries, pattern = Entries(graph, budget).of(int(target), height, by_columns)
            kind = scipy.sparse.csc_array if by_columns else scipy.sparse.csr_array
            matrix = kind((np.ones(len(pattern.indices)), *pattern), (height, self.size))
            matrix.has_canonical_format = True
            return Program(graph, [entries], matrix.nnz), matrix

        try:
            return with_room(self.tape, order, SPARSE_GROWTH, build)
        except (TooDense, Untraceable):
            return None

    def run(self, program: Program, x: Array, weights: Array | None = None) -> Array:
        program.inputs[: self.size] = x
        if weights is not None and self.points > 1:
            program.inputs[self.size : self.size + self.points] = weights
        out = program.run()
        if out[0]:
            raise LeftBranch
        return out

    def _weighed(self, result: Any, weights: Array | None) -> Any:
        return result * weights[0] if weights is not None and self.points == 1 else result

    def _product(self, program: Program, x: Array, weights: Array | None, vector: Array) -> Array:
        """What depends only on the point is kept from one product to the next."""
        point = x if weights is None or self.points == 1 else np.append(x, weights)
        program.inputs[-self.size :] = vector
        is_same = program.first and np.array_equal(program.inputs[: len(point)], point)
        out = program.run(True) if is_same else self.run(program, x, weights)
        if out[0]:
            raise LeftBranch
        return out[self.rest :]

    def leaves(self, x: Array) -> bool:
        """Say whether the function takes another branch at x."""
        self.for_values.inputs[: self.size] = x
        return bool(self.for_values.run()[0])

    def values(self, x: Array) -> Array:
        return self.run(self.for_values, x)[1:]

    def value_and_gradient(self, x: Array) -> tuple[float, Array]:
        out = self.run(self.for_gradient, x)
        return out.item(1), out[2:]

    def gradient(self, x: Array, weights: Array | None) -> Array:
        return self._weighed(self.run(self.for_gradient, x, weights)[self.rest :], weights)

    def jacobian_product(self, x: Array, vector: Array) -> Array:
        return self._product(self.for_jacobian_product, x, None, vector)

    def hessian_product(self, x: Array, weights: Array | None, vector: Array) -> Array:
        return self._weighed(self._product(self.for_hessian_product, x, weights, vector), weights)

    def _by_products(self, product: Callable[[Array], Array], count: int, length: int) -> Array:
        if count * length > MOST_NUMBERS:
            raise Untraceable(f"The matrix of derivatives is dense, and {count:,} by {length:,}.")
        matrix, unit = np.empty((count, length)), np.zeros(count)
        for j in range(count):
            unit[j - 1], unit[j] = 0.0, 1.0
            matrix[j] = product(unit)
        return matrix

    def _filled(self, sparse: tuple[Program, Any], x: Array, weights: Array | None = None) -> Any:
        program, pattern = sparse
        matrix = object.__new__(type(pattern))  # `copy.copy` takes as long as a small sweep.
        entries = self._weighed(self.run(program, x, weights)[self.rest :], weights)
        vars(matrix).update(vars(pattern), data=entries)
        return matrix

    def jacobian(self, x: Array, by_columns: bool = False) -> Any:
        """Return a sparse matrix if that is the cheaper, and else an array."""
        if self.tape.scalars:
            return self.run(self.for_columns, x)[self.rest :].reshape(self.size, -1).T
        if sparse := self.for_sparse_columns if by_columns else self.for_sparse_jacobian:
            return self._filled(sparse, x)
        if self.points < self.size:
            return self._by_products(lambda unit: self.gradient(x, unit), self.points, self.size)
        return self._by_products(
            lambda unit: self.jacobian_product(x, unit), self.size, self.points
        ).T

    def hessian(self, x: Array, weights: Array | None) -> Any:
        """Return a sparse matrix if that is the cheaper, and else an array."""
        if program := self.for_small_hessian:
            entries = self.run(program, x, weights)[self.rest :]
            return self._weighed(entries.reshape(self.size, -1), weights)
        if sparse := self.for_sparse_hessian:
            return self._filled(sparse, x, weights)
        rows = self._by_products(
            lambda unit: self.hessian_product(x, weights, unit), self.size, self.size
        )
        return 0.5 * (rows + rows.T)
