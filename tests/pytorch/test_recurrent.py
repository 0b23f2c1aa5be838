"""Recurrent layers as a tape unrolls them, structural damping, and a task with a long lag."""

import pytest
import torch
from small_problems import as_matrix, curvature, data, flat, network, step
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from osculate.torch import HessianFree, LevenbergMarquardt
from osculate.torch.tape import Tape

LAYERS = {
    "tanh": lambda: nn.RNN(3, 4),
    "relu without biases": lambda: nn.RNN(3, 4, 2, "relu", bias=False),
    "gru both ways": lambda: nn.GRU(3, 4, 2, bidirectional=True),
    "lstm, batch first": lambda: nn.LSTM(3, 4, 2, batch_first=True),
    "projected lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2),
    "projected, without biases": lambda: nn.LSTM(3, 4, bias=False, proj_size=2),
    "dropout, evaluating": lambda: nn.GRU(3, 4, 2, dropout=0.5).eval(),
    "everything dropped": lambda: nn.GRU(3, 4, 2, dropout=1.0),
}


def assert_unrolls(module, call):
    parameters = list(module.parameters())
    tape, found = Tape(parameters), []
    for result in (call(), tape.record(call)):
        parts = [t for t in tree_leaves(result) if t is not None and t.is_floating_point()]
        found.append((parts, torch.autograd.grad(sum(p.sin().sum() for p in parts), parameters)))
    torch.testing.assert_close(*found)
    seen = {place for use in tape.uses for place in (use.weight, use.bias)} - {None}
    assert seen == set(range(len(parameters)))


@pytest.mark.parametrize("form", ["padded", "packed", "one sequence"])
@pytest.mark.parametrize("name", LAYERS)
def test_unrolled_layers_give_torchs_values_and_gradients(name, form):
    torch.manual_seed(0)
    layer, x = LAYERS[name]().double(), torch.randn(5, 6, 3).double()
    if form == "packed":
        x = pack_padded_sequence(x, [2, 5, 1, 5, 3, 2], enforce_sorted=False)
    elif form == "one sequence":
        x = x[0]
    assert_unrolls(layer, lambda: layer(x, layer(x)[1]))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_unrolled_cells_give_torchs_values_and_gradients(kind, bias):
    torch.manual_seed(0)
    cell, x = kind(3, 4, bias).double(), torch.randn(6, 3).double()
    assert_unrolls(cell, lambda: cell(x, cell(x)))


@pytest.mark.parametrize("length", [3, 10])
def test_damping_also_holds_the_hidden_states_of_a_loop(length):
    torch.manual_seed(0)
    layer, x = nn.Linear(2, 2).double(), torch.randn(length, 5, 2).double()

    def states(vector):
        found = [x[0]]
        for inputs in x[1:]:
            found.append(torch.tanh(found[-1] @ vector[:4].view(2, 2).T + vector[4:] + inputs))
        return torch.cat(found[1:-1])  # Those that depend on the layer and also feed it.

    def closure():
        hidden = x[0]
        for inputs in x[1:]:
            hidden = torch.tanh(layer(hidden) + inputs)
        return hidden, x[0]

    operator = curvature(layer, "mse", closure)
    added = as_matrix(operator.damped(0.5, 0.0), layer) - as_matrix(operator.multiply, layer)
    moves = torch.autograd.functional.jacobian(states, flat(layer))
    mean = moves.flatten(0, 1).T @ moves.flatten(0, 1) / len(moves)
    torch.testing.assert_close(added, 0.5 * (torch.eye(6) + 30 * mean))


def test_a_network_that_runs_on_chunks_is_not_recurrent():
    model, (x, y) = network(nn.Tanh(), nn.Linear(8, 8)), data()
    operator = curvature(model, "mse", lambda: (torch.cat([model(r) for r in x.split(4)]), y))
    assert operator.states == []


@pytest.mark.parametrize("kind", [HessianFree, LevenbergMarquardt])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.MultiheadAttention])
def test_a_checkpointed_layer_learns(kind, dtype, layer):
    torch.manual_seed(0)
    is_attention = layer is nn.MultiheadAttention
    teacher, model = (layer(2, 1 if is_attention else 2).to(dtype) for _ in range(2))
    x = torch.randn(4, 5, 2, dtype=dtype)
    run = lambda m, x: (m(x, x, x, need_weights=False) if is_attention else m(x))[0]
    optimizer, y = kind(model.parameters()), run(teacher, x).detach()
    forward = lambda x: checkpoint(run, model, x, use_reentrant=False)
    losses = [step(optimizer, forward, x, y) for _ in range(15)]
    assert losses[-1] < 0.01 * losses[0]


def test_learns_to_recall_a_symbol_from_thirty_steps_back():
    torch.manual_seed(0)
    cell, last = nn.RNN(6, 16, batch_first=True), nn.Linear(16, 2)

    def batch():
        symbols = torch.randint(2, 6, (200, 32))
        symbols[:, 2] = torch.randint(2, (200,))
        return functional.one_hot(symbols, 6).float(), symbols[:, 2]

    optimizer = HessianFree([*cell.parameters(), *last.parameters()], "cross_entropy")
    for _ in range(80):
        x, y = batch()
        if optimizer.step(lambda x=x, y=y: (last(cell(x)[0][:, -1]), y)) < 0.02:
            break
    x, y = batch()
    assert (last(cell(x)[0][:, -1]).argmax(1) == y).float().mean() > 0.97
