"""Call a function once with stand-ins, and keep what it did as a tape."""

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import FLOAT, Array
from osculate.tape.adapting.adapter import Adapter
from osculate.tape.adapting.leftovers import restore
from osculate.tape.adapting.usage import NO_USAGE
from osculate.tape.library import (  # noqa: F401  They enter their rules in the table.
    matrices,
    products,
    reductions,
    signals,
    special,
)
from osculate.tape.library.complexes import is_complex
from osculate.tape.library.selection import resolved
from osculate.tape.obstacles import Untraceable, describe_error
from osculate.tape.recording.recorder import CURRENT, Recorder
from osculate.tape.recording.standin import StandIn, operand
from osculate.tape.recording.traced import NO_ROW, Traced, as_traced, traced
from osculate.tape.recording.values import HostFunction
from osculate.tape.sweeps import operations as op
from osculate.tape.sweeps.operations import FIRST_VARIABLE, ZERO

INTEGER = np.dtype(np.int64)
MOST_PIECES = 32
INDEPENDENT = "The function's result does not depend on its variables by any operation on them."
OVERWRITTEN = (
    "The function adds a stand-in to a plain array in place, and keeps that array. Make it in the "
    "function itself, with `np.zeros`, or write `total = total + term`."
)


class Tape(NamedTuple):
    """What a function did, along one of its branches."""

    code: Array  # Its last row names two others: the output, and the guard.
    data: Array
    size: int  # The number of variables.
    scalars: bool  # Whether each has a node of its own.
    variables: int  # Their nodes, with those of any own data that count as variables.
    inputs: int  # The variables and the conditions.
    points: int  # The size of the output.
    is_pointwise: bool
    guards: int
    has_kinks: bool
    needs_python: bool  # For a factorization or an FFT.
    needs_blas: bool
    calls: tuple[str, ...]
    hosts: list[HostFunction]

    def rows(self) -> Iterator[tuple[int, int, int, int, int]]:
        """Yield the number of each operation's row, and the four numbers there."""
        code = enumerate(self.code[:-1].tolist())
        for row, (operation, a, b, c) in code:
            yield row, operation, a, b, c
            if operation >= op.CALL:
                next(code)

    def pieces(self) -> list[tuple[slice, "Tape"]]:
        """Return a tape for each of a few arrays that the output joins end to end, or else none."""
        pieces: list[tuple[slice, Tape]] = []
        row, end = int(self.code[-1, 0]), self.points
        while self.code[row, 0] == op.PLACE and len(pieces) < MOST_PIECES:
            start, length = self.code[row + 1, 1:3].tolist()
            if start + length != end:
                return []
            code = self.code.copy()
            code[-1, 0], row = self.code[row, 1], int(self.code[row, 2])
            pieces.append((slice(start, end), self._replace(code=code, points=length)))
            end = start
        return pieces[::-1] if end == 0 else []

    def on_points(self, kept: Array) -> "Tape":
        """Return the tape of some of the outputs. Unless it is pointwise, it computes them all."""
        code, count = self.code.copy(), len(kept)
        if not self.is_pointwise or self.points == 1:
            row, (output, guard) = len(code) - 1, code[-1, :2]
            index = op.DATA, len(self.data), count, 0
            gather = (op.GATHER, output, ZERO, row), (count, 1, 0, 0), (row + 1, guard, 0, 0)
            code, data = np.vstack([code[:-1], index, *gather]), np.append(self.data, kept)
            return self._replace(code=code, data=data, points=count, is_pointwise=False)
        pieces, offset = [], 0
        for row, operation, start, size, _ in self.rows():
            if operation == op.DATA:
                piece = self.data[start : start + size]
                pieces.append(piece[kept] if size == self.points else piece)
                code[row, 1:3], offset = (offset, len(pieces[-1])), offset + len(pieces[-1])
            elif operation == op.FILL and code[row + 1, 0] == self.points:
                code[row + 1, 0] = count
        return self._replace(code=code, data=np.concatenate(pieces), points=count)


class Call(NamedTuple):
    """How to call a function: `function(*before, *x)` if `spread`, else `function(x, *after)`."""

    function: Callable[..., Any]
    extras: tuple[Any, ...] = ()  # Those before, or those after.
    spread: bool = False
    shape: tuple[int, ...] | None = None  # Of x, if it is not a vector.
    output: tuple[int, ...] | None = None  # The shape that the result must broadcast to.
    is_complex: bool | None = False  # Whether its imaginary parts follow the real. None: if any.
    kept: Array | None = None  # The outputs that are wanted, if not all.

    def with_numbers(self, x: Array) -> Array:
        """Return the flat result of an ordinary call."""
        if self.spread:
            return _flat(np.asarray(self.function(*self.extras, *x)), self)
        given = x.reshape(self.shape or -1).copy()
        return _flat(np.asarray(self.function(given, *self.extras)), self).astype(float)


class OwnData(NamedTuple):
    """An argument whose numbers are inputs of the tape, and so may differ from run to run."""

    values: Array
    is_variable: bool = False  # Whether a pointwise tape gives each point's slope by them too.


def trace(call: Call, x: Array, scalars: bool, order: int) -> Tape:
    """Record a call at x, for derivatives up to `order`. Raise `Untraceable`, with the cause."""
    own = call.extras[0] if call.extras and type(call.extras[0]) is OwnData else None
    inputs = x.copy() if own is None else np.append(x, own.values)
    adapter = Adapter(Recorder(inputs, len(x), scalars, order))
    result = _recorded(adapter, call, x, own, scalars)
    recorder, may_keep_views = (
        weakref.ref(adapter.tape),
        adapter.has_effects and adapter.tape.watches,
    )
    del adapter
    if may_keep_views or recorder() is not None:  # Only a stand-in could still hold the recorder.
        restore((call.function, call.extras))
    if isinstance(result, str):
        raise Untraceable(result)
    return result


def _recorded(
    adapter: Adapter, call: Call, x: Array, own: OwnData | None, scalars: bool
) -> Tape | str:
    """Return the tape, or the obstacle to it."""
    tape = adapter.tape
    token = CURRENT.set(tape)
    try:
        function = adapter.adapt(call.function, NO_USAGE)
        extras = call.extras if own is None else (_own_data(tape, len(x), own),)
        extras = adapter.arguments(call.function, extras)
        if call.spread:
            output = function(
                *extras, *[traced(tape, FIRST_VARIABLE + j, ()) for j in range(len(x))]
            )
        else:
            output = function(_variables(tape, call.shape or x.shape, scalars), *extras)
        if tape.obstacle is None:
            whole = _finished(tape, output, call, len(x), scalars)
            return whole if call.kept is None else whole.on_points(call.kept)
    except Exception as error:  # A fault of the function's own shows again in an ordinary call.
        is_explained = isinstance(error, Untraceable) and str(error)
        tape.obstacle = tape.obstacle or (str(error) if is_explained else describe_error(error))
    finally:
        CURRENT.reset(token)
        tape.close()
        adapter.finish()
    return tape.obstacle


def _variables(tape: Recorder, shape: tuple[int, ...], scalars: bool) -> Traced:
    if not scalars:
        return traced(tape, FIRST_VARIABLE, shape)
    variables = traced(tape, NO_ROW, shape)
    variables.parts = np.arange(FIRST_VARIABLE, FIRST_VARIABLE + math.prod(shape)).reshape(shape)
    return variables


def _own_data(tape: Recorder, offset: int, own: OwnData) -> Traced:
    """Several predictors get a row each."""
    values, role = own.values, op.VARIABLE if own.is_variable else op.CONDITION
    points = values.shape[-1]
    starts = range(offset, offset + values.size, points)
    rows = [traced(tape, tape.emit(op.INPUT, start, points, role), (points,)) for start in starts]
    return rows[0] if values.ndim == 1 else operand(tape, rows)


def _variable_nodes(call: Call, count: int) -> int:
    own = call.extras[0] if call.extras else None
    if isinstance(own, OwnData) and own.is_variable:
        return count + math.prod(own.values.shape[:-1])
    return count


def _flat(output: Any, call: Call) -> Any:
    wanted = call.output
    if wanted is not None and output.shape != wanted:
        is_reshaped = output.size == math.prod(wanted) and min(output.ndim, len(wanted)) == 1
        output = output if is_reshaped else np.broadcast_to(output, wanted)
    if call.is_complex or (call.is_complex is None and is_complex(output)):
        output = output + 0j
        return np.concatenate([np.ravel(output.real), np.ravel(output.imag)])
    if is_complex(output):
        raise Untraceable("The function's result is complex.")
    return output if isinstance(output, StandIn) else output.ravel()


def _finished(tape: Recorder, output: Any, call: Call, size: int, scalars: bool) -> Tape:
    if type(output) is not Traced or output.shape != call.output or call.is_complex:
        output = resolved(operand(tape, output))
        if not isinstance(output, StandIn):
            if tape.guard == ZERO:
                raise Untraceable(INDEPENDENT)
            output = np.asarray(output)
        output = as_traced(tape, _flat(output, call))
    if tape.overwritten and any(array() is not None for array, _ in tape.overwritten):
        raise Untraceable(OVERWRITTEN)
    for row in tape.sources({output.whole()}) if tape.for_display else ():
        if row in tape.for_display:
            raise Untraceable(tape.for_display[row])
    code = tape.code
    code += output.whole(), tape.guard, 0, 0
    return Tape(
        np.fromiter(code, INTEGER, len(code)).reshape(-1, 4),
        np.frombuffer(tape.data, FLOAT),
        size,
        scalars,
        _variable_nodes(call, size if scalars else 1),
        len(tape.inputs),
        output.size,
        tape.is_pointwise,
        tape.guards,
        tape.has_kinks,
        tape.needs_python,
        tape.needs_blas,
        tuple(tape.calls),
        tape.hosts,
    )
