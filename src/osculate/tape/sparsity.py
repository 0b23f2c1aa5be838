"""The nonzero entries of a Jacobian, as nodes, with their rows and columns.

It is a reverse sweep for all rows at once. An array's adjoint is a sparse matrix, held as a few
terms. For the form gather → elementwise → sum, each term is a node as long as the array itself, so
the entries come from the same loop as the value. A Hessian is the Jacobian of a gradient.
"""

from typing import NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.kernels import kernel
from osculate.tape.program import Graph
from osculate.tape.recording.values import stacked_factors
from osculate.tape.sweeps import operations as op
from osculate.tape.sweeps import rules
from osculate.tape.sweeps.arrays import find_runs
from osculate.tape.sweeps.graph import ACTIVE
from osculate.tape.sweeps.operations import FIRST_VARIABLE, ONE, OP, SIDES, SIZE, ZERO, P

MOST_TERMS = 32  # Of one adjoint. More are merged, lest they double at each level of a stencil.
ELEMENTWISE_SHARE = 0.02  # Of an entry's cost, where it needs no index of its own.
_partial, _add_product = kernel(rules.partial), kernel(rules.add_product)


class TooDense(Exception):
    """The entries would cost more than they were allowed."""


class Term(NamedTuple):
    """Entry i of the node `weight` is the derivative of output rows[i] by entry places[i]."""

    weight: int
    rows: Array
    places: Array


class Pattern(NamedTuple):
    """Of a compressed sparse matrix."""

    indices: Array
    pointers: Array


class Entries:
    """Adds the entries to a graph. Its arrays of indices are unique, so identity compares them."""

    def __init__(self, graph: Graph, budget: float) -> None:
        self.graph, self.nodes, self.budget = graph, graph.nodes, budget
        self.known: dict[tuple[int, ...], list[Array]] = {}
        self.counts: dict[int, Array] = {}
        self.tables: dict[int, int] = {}  # Nodes for arrays of indices, by their identity.
        self.data, self.data_size = [graph.data], len(graph.data)
        self.adjoints: dict[int, dict[tuple[int, int], Term]] = {}

    def of(self, output: int, height: int, by_columns: bool) -> tuple[int, Pattern]:
        """Return the node that holds the entries for one output, in the order of their pattern."""
        if self.nodes[output, ACTIVE]:
            size = int(self.nodes[output, SIZE])
            places = (
                self._counting(height) if size == height else self._unique(np.zeros(height, int))
            )
            self._add(output, Term(ONE, self._counting(height), places))
        for k in range(output, FIRST_VARIABLE + self.graph.variables - 1, -1):
            if k in self.adjoints:
                self._pass_back(k)
        terms = [
            term._replace(places=term.places + j) if j else term
            for j in range(self.graph.variables)
            for term in self.adjoints.get(FIRST_VARIABLE + j, {}).values()
        ]
        if by_columns:
            terms = [Term(term.weight, term.places, term.rows) for term in terms]
        width = self.graph.tape.size
        height, width = (width, height) if by_columns else (height, width)
        weight, rows, columns = self._merged(terms, height, width)
        self.graph.data = np.concatenate(self.data)
        pointers = np.append(0, np.cumsum(np.bincount(rows, minlength=height)))
        return weight, Pattern(columns.astype(np.int32), pointers.astype(np.int32))

    def _pass_back(self, k: int) -> None:
        self.graph.require_room()
        operation, *operands, size = self.nodes[k, : SIZE + 1].tolist()
        terms = list(self.adjoints.pop(k).values())
        has_repeats = size == 1 and sum(len(term.rows) for term in terms) > 1
        if has_repeats or len(terms) > MOST_TERMS:
            weight, rows, places = self._merged(
                terms, 1 + max(one.rows.max() for one in terms), size
            )
            terms = [Term(weight, self._unique(rows), self._unique(places))]
        for side, operand in enumerate(operands[: SIDES[operation]]):
            if not self.nodes[operand, ACTIVE]:
                continue
            if operation <= op.FILL:
                self._through_elementwise(k, side, operand, terms)
            elif op.SUM <= operation <= op.SCATTER and side == 1:
                for term in terms:
                    self._add(operand, term)
            else:
                self._through_linear(k, side, operand, terms)

    def _through_elementwise(self, k: int, side: int, operand: int, terms: list[Term]) -> None:
        partial = _partial(self.nodes, k, side)
        is_broadcast = self.nodes[operand, SIZE] < self.nodes[k, SIZE]
        for weight, rows, places in terms:
            own = self._unique(np.zeros_like(places)) if is_broadcast else places
            self._add(operand, Term(weight, rows, own), self._taken(partial, places))

    def _through_linear(self, k: int, side: int, operand: int, terms: list[Term]) -> None:
        """Multiply each term by the node's own sparse matrix."""
        outs, ins, factor, entries = self._matrix(k, side)
        size = int(self.nodes[k, SIZE])
        whole = self._counting(size)
        for weight, rows, places in terms:
            if outs is whole:  # Each entry of the result has one source.
                picked, local = self._counting(len(rows)), places
            elif places is whole:
                picked, local = outs, self._counting(len(outs))
            else:
                picked, local = self._joined(places, outs)
            self._spend(len(picked))
            if len(picked):
                term = Term(
                    self._taken(weight, picked), self._at(rows, picked), self._at(ins, local)
                )
                scale = ONE if entries is None else self._taken(factor, self._at(entries, local))
                self._add(operand, term, scale)

    def _matrix(self, k: int, side: int) -> tuple[Array, Array, int, Array | None]:
        """Return a linear node's entries: their rows and columns, and their places in a node."""
        operation, a, b, c, size, p, q, r = self.nodes[k, :ACTIVE].tolist()
        lengths, entries = self.nodes[[a, b], SIZE].tolist(), None
        if operation in (op.GATHER, op.SCATTER):
            if self.nodes[c, OP] != op.DATA:  # Its places change from point to point.
                raise TooDense
            index = self.graph.data[self.nodes[c, P] :][: self.nodes[c, SIZE]].astype(int) + r
            pair = index, self._counting(len(index))
            outs, ins = pair if operation == op.SCATTER else pair[::-1]
        elif operation in (op.SLICE, op.REVERSE):
            outs = self._counting(size)
            ins = outs + p if operation == op.SLICE else outs[::-1].copy()
        elif operation in (op.SUM, op.PLACE):
            ins = self._counting(lengths[0])
            outs = ins + p if operation == op.PLACE else np.zeros_like(ins)
        elif operation == op.MATMUL:
            self._spend(lengths[0] * q)
            left, right = stacked_factors(
                np.arange(lengths[0]).reshape(size // (p * q), -1), np.arange(lengths[1]), p, q, r
            )
            spread = np.broadcast_arrays(
                np.arange(size).reshape(-1, p, 1, q), left[..., None], right[:, None]
            )
            outs, ins, entries = (spread[one].ravel() for one in (0, 1 + side, 2 - side))
        elif operation == op.CONVOLVE:
            outs, ins, entries = self._band(size, p, lengths, side)
        else:
            raise TooDense
        factor = (b, a)[side]
        if entries is not None and self.nodes[factor, OP] == op.DATA:
            kept = self.graph.data[self.nodes[factor, P] + entries] != 0
            outs, ins, entries = outs[kept], ins[kept], entries[kept]
        return self._unique(outs), self._unique(ins), factor, entries

    def _band(self, size: int, offset: int, lengths: list[int], side: int) -> list[Array]:
        shorter = int(lengths[1] <= lengths[0])
        self._spend(size * lengths[shorter])
        outs, taps = np.divmod(np.arange(size * lengths[shorter]), lengths[shorter])
        others = outs + offset - taps
        kept = (others >= 0) & (others < lengths[1 - shorter])
        return [
            one[kept] for one in ((outs, taps, others) if side == shorter else (outs, others, taps))
        ]

    def _joined(self, places: Array, outs: Array) -> tuple[Array, Array]:
        """Return every pair (i, j) with places[i] = outs[j]."""
        order = np.argsort(places, kind="stable")
        first, end = (np.searchsorted(places, outs, side, order) for side in ("left", "right"))
        counts = end - first
        self._spend(int(counts.sum()))
        local = np.repeat(np.arange(len(outs)), counts)
        picked = order[np.arange(len(local)) + (end - np.cumsum(counts))[local]]
        return self._unique(picked), self._unique(local)

    def _add(self, k: int, term: Term, factor: int = ONE) -> None:
        self._spend(ELEMENTWISE_SHARE * len(term.rows))
        terms, key = self.adjoints.setdefault(k, {}), (id(term.rows), id(term.places))
        total = terms[key].weight if key in terms else ZERO
        terms[key] = Term(
            _add_product(self.nodes, total, term.weight, factor), term.rows, term.places
        )

    def _merged(self, terms: list[Term], height: int, width: int) -> Term:
        """Return the sum of some terms as one, sorted and with no entry twice."""
        if not terms:
            return Term(ZERO, np.zeros(0, int), np.zeros(0, int))
        rows, places = (np.concatenate(one) for one in list(zip(*terms, strict=True))[1:])
        slots, work = np.empty_like(rows), np.empty((2, len(rows)), int)
        count = _find_slots(rows, places, np.empty(max(height, width) + 1, int), work, slots)
        chain, start = self.graph.node(op.ZEROS, count), 0
        for weight, own, _ in terms:
            index, start = self._unique(slots[start : start + len(own)]), start + len(own)
            if self.nodes[weight, SIZE] < len(own):
                weight = self.graph.node(op.FILL, len(own), weight)
            if count == 1:
                chain = self.graph.node(op.SUM, 1, weight, chain)
            else:
                table = self._table(index)
                chain = self.graph.node(
                    op.SCATTER, count, weight, chain, table, details=find_runs(index)
                )
        merged = np.empty((2, count), int)
        merged[0, slots], merged[1, slots] = rows, places
        return Term(chain, *merged)

    def _spend(self, entries: float) -> None:
        self.budget -= entries
        if self.budget < 0:
            raise TooDense

    def _taken(self, k: int, index: Array) -> int:
        size = int(self.nodes[k, SIZE])
        if size == 1 or index is self._counting(size):
            return k
        run, rise = find_runs(index)
        if run == len(index) and (rise or run == 1):
            return self.graph.node(op.SLICE, run, k, details=(int(index[0]),))
        return self.graph.node(
            op.GATHER, len(index), k, ZERO, self._table(index), details=(run, rise)
        )

    def _at(self, array: Array, index: Array) -> Array:
        if index is self.counts.get(len(array)):
            return array
        return index if array is self.counts.get(len(array)) else self._unique(array[index])

    def _table(self, index: Array) -> int:
        if id(index) not in self.tables:
            self.tables[id(index)] = self.graph.node(op.DATA, len(index), details=(self.data_size,))
            self.data.append(index)
            self.data_size += len(index)
        return self.tables[id(index)]

    def _counting(self, length: int) -> Array:
        if length not in self.counts:
            self.counts[length] = self._unique(np.arange(length))
        return self.counts[length]

    def _unique(self, array: Array) -> Array:
        sample = array[:: len(array) // 3 + 1].tolist()
        alike = self.known.setdefault((len(array), *sample), [])
        for other in alike:
            if other is array or not np.count_nonzero(other != array):
                return other
        alike.append(array)
        return array


@kernel
def _find_slots(rows: Array, columns: Array, counts: Array, orders: Array, slots: Array) -> int:
    """Number the distinct entries in order of row and column, by two counting sorts."""
    for turn in range(2):
        keys = rows if turn else columns
        for k in range(len(counts)):
            counts[k] = 0
        for key in keys:
            counts[key + 1] += 1
        for k in range(1, len(counts)):
            counts[k] += counts[k - 1]
        for i in range(len(keys)):
            entry = orders[0, i] if turn else i
            orders[turn, counts[keys[entry]]] = entry
            counts[keys[entry]] += 1
    count, last = 0, orders[1, 0]
    for entry in orders[1]:
        count += rows[entry] != rows[last] or columns[entry] != columns[last]
        slots[entry], last = count, entry
    return count + 1
