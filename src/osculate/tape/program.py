"""Build a program from a tape: its value with some derivative, scheduled and ready to run."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.intrinsics import cython_address
from osculate.compiled.kernels import compile_for, kernel
from osculate.tape.obstacles import Untraceable
from osculate.tape.recording.recorder import MOST_NUMBERS, TOO_LARGE, TOO_LONG
from osculate.tape.recording.values import convolution, run_hosted
from osculate.tape.sweeps import graph, rules
from osculate.tape.sweeps import operations as op
from osculate.tape.sweeps import steps as st
from osculate.tape.sweeps.elementary import OWN_FUNCTIONS
from osculate.tape.sweeps.interpreter import INTERPRETER, evaluate, line_offset
from osculate.tape.sweeps.operations import ONE, OP, SIZE, ZERO, A, B, P, R
from osculate.tape.sweeps.schedule import AT_POINT, CONSTANT, PLAN_COLUMNS, SPARE_ROWS, schedule
from osculate.tape.trace import INTEGER, Tape

Built = TypeVar("Built")
MOST_NODES = 2**22  # With their plan and steps, they take over a gigabyte.
SPARE_NODES = 32
_node = kernel(graph.node)


class Overflow(Exception):
    """The table of nodes is full."""


class Layout(NamedTuple):
    """The rows of a program's steps at which its parts start, its memory, and its cost."""

    at_point: int
    along_direction: int
    stream: int
    end: int
    heap: int
    point_work: int  # In tenths of a nanosecond, roughly.
    last_work: int  # Of the direction's phase, or of the stream.


class Graph:
    """A tape's nodes, to which derivatives can be added."""

    def __init__(self, tape: Tape, order: int, capacity: int) -> None:
        self.tape, self.data, self.inputs = tape, tape.data, tape.inputs
        self.nodes = np.zeros((capacity, graph.COLUMNS), INTEGER)
        self.output, self.guard = graph.load(self.nodes, tape.code, order)
        self.variables = tape.variables

    def node(self, operation: int, size: int, *operands: int, details: Sequence[int] = ()) -> int:
        a, b, c = *operands, *(ZERO,) * (3 - len(operands))
        p, q, r = *details, *(0,) * (3 - len(details))
        return _node(self.nodes, operation, a, b, c, size, p, q, r)

    def new_input(self, size: int, role: int) -> int:
        self.inputs += size
        return self.node(op.INPUT, size, details=(self.inputs - size, role))

    def pull_back(self, output: int, seed: int, by_point: bool = False) -> Array:
        adjoints = np.empty(self.variables, INTEGER)
        rules.pull_back(self.nodes, output, seed, by_point, adjoints)
        return adjoints

    def push_forward(self, targets: Sequence[int] | Array, seeds: Sequence[int] = ()) -> Array:
        """Return the targets' tangents: a row for these seeds, or else for each variable's unit."""
        tangents = np.empty((1 if seeds else self.variables, len(targets)), INTEGER)
        given = np.array(targets, INTEGER), np.array(seeds, INTEGER), self.variables
        rules.push_forward(self.nodes, *given, tangents)
        return tangents

    def columns(self) -> Array:
        """Return those of the Jacobian, where each variable has a node."""
        if self.tape.is_pointwise or self.tape.points == 1:
            return self.pull_back(self.output, ONE, self.tape.is_pointwise)
        return self.push_forward([self.output])[:, 0]

    def require_room(self) -> int:
        count = int(self.nodes[ZERO, graph.NEXT])
        if count == len(self.nodes):
            raise Overflow
        return count

    def schedule(
        self, outputs: Array, streamed: int = 0, hoists: bool = True
    ) -> tuple[Array, Layout]:
        """Turn `outputs` into locations. The first two are the guard and the value."""
        INTERPRETER.load()  # Whatever runs steps gets them here.
        count = self.require_room()
        plan = np.empty((count + SPARE_ROWS, PLAN_COLUMNS), INTEGER)
        steps = np.empty((2 * count, st.COLUMNS), INTEGER)
        first_phase = CONSTANT if hoists else AT_POINT
        addresses = _addresses(self.tape.needs_blas, self.tape.calls)
        given = outputs, 2, self.inputs, first_phase, streamed, addresses
        layout = Layout(*schedule(self.nodes, plan, *given, steps))
        if layout.heap > MOST_NUMBERS:
            raise Untraceable(TOO_LARGE)
        return steps[: layout.end], layout


def with_room(tape: Tape, order: int, growth: int, build: Callable[[Graph], Built]) -> Built:
    """Call `build` on a graph with room for it. Derivatives may take `growth` times the tape."""
    capacity = 1 << (growth * len(tape.code) + SPARE_NODES).bit_length()
    while True:
        try:
            return build(Graph(tape, order, min(capacity, MOST_NODES)))
        except Overflow:
            if capacity >= MOST_NODES:
                raise Untraceable(TOO_LONG) from None
            capacity *= 4


@cache
def _addresses(needs_blas: bool, calls: tuple[str, ...]) -> Array:
    """Importing SciPy's BLAS takes a third of a short script's time, so it waits for a need."""
    blas = partial(cython_address, "scipy.linalg.cython_blas")
    products = [blas("dgemv"), blas("dgemm")] if needs_blas else [0, 0]
    return np.array([*products, *[0] * len(OWN_FUNCTIONS), *map(_special_address, calls)], INTEGER)


@cache
def _special_address(name: str) -> int:
    """Return that of the function's version for real numbers."""
    from scipy.special import cython_special

    for symbol, capsule in cython_special.__pyx_capi__.items():
        signature = repr(capsule).split('"')[1].replace("double, ", "")
        is_real = signature == "double (int __pyx_skip_dispatch)"
        if is_real and symbol.removeprefix("__pyx_fuse_").lstrip("0123456789_") == name:
            return cython_address(cython_special.__name__, symbol)
    raise Untraceable(f"This version of SciPy has no `{name}` that the tape can call.")


def new_heap(size: int, count: int = 1) -> Array:
    """Return `count` heaps, each of which starts a line of the cache."""
    size += -size % st.LINE
    memory = np.empty(count * size + st.LINE)
    start = line_offset(memory)
    return memory[start : start + count * size].reshape(count, size)


class Program:
    """It has its own memory, so one thread at a time may run it.

    Its result is a flat array: the guard, the value, and then the other outputs.
    """

    def __init__(
        self, source: Graph, others: Sequence[int] | Array, length: int | Sequence[int]
    ) -> None:
        tape = source.tape
        nodes = np.array([source.guard, source.output, *others], INTEGER)
        self.steps, self.layout = source.schedule(nodes)
        self.outputs = np.empty((len(nodes), 2), INTEGER)
        self.outputs[:, 0], self.outputs[:2, 1], self.outputs[2:, 1] = (
            nodes,
            (1, tape.points),
            length,
        )
        self.size = int(self.outputs[:, 1].sum())
        if self.size > MOST_NUMBERS:
            raise Untraceable(TOO_LARGE)
        self.data, self.hosts, self.heap = source.data, tape.hosts, new_heap(self.layout.heap)[0]
        self.inputs = self.heap[st.FIRST_INPUT : st.FIRST_INPUT + source.inputs]
        self.first = 0  # The constant steps are run once.

    def run(self, only_direction: bool = False) -> Array:
        """`only_direction` says that no other input has changed since the last run."""
        out, end = np.empty(self.size), self.layout.end
        row = self.layout.along_direction if only_direction else self.first
        while (
            row := evaluate(self.steps, self.heap, self.data, row, end, self.outputs, out)
        ) < end:
            self._run_on_host(self.steps[row].tolist())
            row += 1
        self.first = self.layout.at_point
        return out

    def _run_on_host(self, step: list[int]) -> None:
        a, b = self._array(step[A], step[st.SIZE_OF_A]), self._array(step[B], step[st.SIZE_OF_B])
        with np.errstate(all="ignore"):
            if step[OP] == op.CONVOLVE:
                result = convolution(a, b, step[P], step[SIZE], bool(step[R]))
            else:
                result = run_hosted(self.hosts[step[P]], a, b, step[SIZE])
        self._array(step[st.OUT], step[SIZE])[:] = result

    def _array(self, location: int, size: int) -> Array:
        memory = self.data if location & 3 == st.IN_DATA else self.heap
        return memory[location >> 2 :][:size]


_TABLE, _LIST, _NUMBERS = np.empty((0, 0), INTEGER), np.empty(0, INTEGER), np.empty(0)
# Each compiles a kernel that every tape needs. The longest is first.
GRAPH_JOBS = [
    INTERPRETER.load,
    partial(compile_for, schedule, _TABLE, _TABLE, _LIST, 0, 0, 0, 0, _LIST, _TABLE),
    partial(compile_for, rules.pull_back, _TABLE, 0, 0, False, _LIST),
    partial(compile_for, graph.load, _TABLE, _TABLE, 0),
]
# Those of a `Program`.
PROGRAM_JOBS = [
    partial(compile_for, rules.push_forward, _TABLE, _LIST, _LIST, 0, _TABLE),
    partial(compile_for, evaluate, _TABLE, _NUMBERS, _NUMBERS, 0, 0, _TABLE, _NUMBERS),
    partial(compile_for, _node, _TABLE, *[0] * 8),
]
