"""Record operations that Python computes at each run of the tape, such as LAPACK's."""

import math
from typing import Any

from osculate.tape.recording.elementwise import tape_of
from osculate.tape.recording.traced import Traced, as_traced, traced
from osculate.tape.recording.values import HostFunction
from osculate.tape.sweeps import operations as op

Shape = tuple[int, ...]


def hosted(function: HostFunction, shape: Shape, a: Any, b: Any = 0.0) -> Traced:
    """Record a function of two flat arrays that Python computes. It has no derivative."""
    return _record(op.HOST, [function], shape, a, b)


def linear_map(pair: list[HostFunction], shape: Shape, x: Any, given: Any = 0.0) -> Traced:
    """Record a function that is linear in x, and takes `given` as constant; and its transpose."""
    return _record(op.LINEAR, pair, shape, x, given)


def _record(operation: int, functions: list[HostFunction], shape: Shape, *given: Any) -> Traced:
    tape = tape_of(*given)
    tape.hosts += functions[:1] * (len(tape.hosts) % 2)  # A pair starts at an even number.
    details, rows = (len(tape.hosts), 0, 0), [as_traced(tape, one).whole() for one in given]
    tape.hosts += functions
    tape.needs_python = True
    return traced(tape, tape.emit_array(operation, math.prod(shape), *rows, details=details), shape)
