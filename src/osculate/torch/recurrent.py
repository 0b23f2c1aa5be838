"""Torch's recurrent layers, written out as products with their weights so that a tape sees them.

Unlike cuDNN's kernels, these can be differentiated twice. The equations are those in the
documentation of `torch.nn.RNN`, `GRU` and `LSTM`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
State = list[Tensor]  # The hidden state, and for an LSTM the cell's after it.
# From the affine images of the input and of the hidden state, and the state, to the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def _tanh(inputs: Tensor, hidden: Tensor, state: State) -> State:
    return [torch.tanh(inputs + hidden)]


def _relu(inputs: Tensor, hidden: Tensor, state: State) -> State:
    return [torch.relu(inputs + hidden)]


def _gru(inputs: Tensor, hidden: Tensor, state: State) -> State:
    widths = 2 * state[0].shape[1], state[0].shape[1]
    (input_gates, input_new), (hidden_gates, hidden_new) = (
        part.split(widths, 1) for part in (inputs, hidden)
    )
    reset, update = torch.sigmoid(input_gates + hidden_gates).chunk(2, 1)
    new = torch.tanh(input_new + reset * hidden_new)
    return [new + update * (state[0] - new)]


def _lstm(inputs: Tensor, hidden: Tensor, state: State) -> State:
    admit, forget, new, emit = (inputs + hidden).chunk(4, 1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return [emit.sigmoid() * cell.tanh(), cell]


def _one_step(
    cell: Cell, linear: Linear, input: Tensor, state: Any, w_ih: Tensor, w_hh: Tensor, *biases: Any
) -> Any:
    """Take the place of `torch.lstm_cell` and its like."""
    state, (b_ih, b_hh) = _as_state(state), (*biases, None, None)[:2]
    state = cell(linear(input, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)
    return state[0] if len(state) == 1 else tuple(state)


def _all_steps(cell: Cell, linear: Linear, input: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Take the place of `torch.lstm` and its like, on a packed sequence or a padded one."""
    if not isinstance(rest[2], bool):  # A padded call has `has_biases` here, a packed one weights.
        return _stack(cell, linear, input, rest[0].tolist(), *rest[1:])
    *rest, batch_first = rest  # type: ignore[assignment]
    input = input.transpose(0, 1) if batch_first else input
    steps, samples = input.shape[:2]
    output, *state = _stack(cell, linear, input.flatten(0, 1), [samples] * steps, *rest)
    output = output.unflatten(0, (steps, samples))
    return output.transpose(0, 1) if batch_first else output, *state


def _stack(
    cell: Cell,
    linear: Linear,
    rows: Tensor,
    batch_sizes: list[int],
    first: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Run every layer on `rows`, which hold `batch_sizes[t]` samples for each time t in turn."""
    directions, lasts = 1 + bidirectional, []
    count = len(weights) // (layers * directions)
    for layer in range(layers):
        rows, outputs = functional.dropout(rows, dropout, training and layer > 0), []
        for direction in range(directions):
            place = layer * directions + direction
            w_ih, w_hh, *more = weights[place * count : (place + 1) * count]
            b_ih, b_hh, *projection = more if has_biases else (None, None, *more)
            advance = partial(_advance, cell, linear, w_hh, b_hh, projection)
            inputs = linear(rows, w_ih, b_ih).split(batch_sizes)
            state = [part[place] for part in _as_state(first)]
            hidden, state = _scan(advance, inputs[::-1] if direction else inputs, state)
            outputs.append(torch.cat(hidden[::-1] if direction else hidden))
            lasts.append(state)
        rows = torch.cat(outputs, 1) if bidirectional else outputs[0]
    return rows, *(torch.stack(parts) for parts in zip(*lasts, strict=True))


def _advance(
    cell: Cell,
    linear: Linear,
    w_hh: Tensor,
    b_hh: Any,
    projection: Any,
    inputs: Tensor,
    state: State,
) -> State:
    hidden, *others = cell(inputs, linear(state[0], w_hh, b_hh), state)
    return [linear(hidden, projection[0], None) if projection else hidden, *others]


def _scan(advance: Any, inputs: Sequence[Tensor], state: State) -> tuple[list[Tensor], State]:
    """Return each hidden state, and the last state. A sample with no input keeps its state."""
    hidden = []
    for rows in inputs:
        if len(rows) == len(state[0]):
            state = new = advance(rows, state)
        else:
            new = advance(rows, [part[: len(rows)] for part in state])
            state = [torch.cat((a, b[len(rows) :])) for a, b in zip(new, state, strict=True)]
        hidden.append(new[0])
    return hidden, state


def _as_state(state: Any) -> State:
    return [state] if isinstance(state, Tensor) else list(state)


_CELLS = {"rnn_tanh": _tanh, "rnn_relu": _relu, "gru": _gru, "lstm": _lstm}
# For each of torch's functions, one that takes a `Linear` and then the same arguments.
UNROLLED = {
    getattr(torch, name + suffix): partial(run, cell)
    for name, cell in _CELLS.items()
    for suffix, run in (("", _all_steps), ("_cell", _one_step))
}
