"""`state_dict`, copies, and states that earlier releases saved."""

import copy
import io
from pathlib import Path

import pytest
import torch
from small_problems import OPTIMIZERS, data, error, flat, network, step, train
from torch import nn

from osculate.torch import BFGS, LBFGS

each = pytest.mark.parametrize("kind", OPTIMIZERS)
VERSION_1 = Path(__file__).parents[1] / "stored" / "optimizers-1.pt"


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@each
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("before", [0, 2])
def test_resumes_bit_for_bit(kind, dtype, before):
    (model, twin), (x, y) = (network(dtype=dtype) for _ in range(2)), data(dtype=dtype)
    optimizer, resumed = kind(model.parameters()), kind(twin.parameters())
    train(optimizer, model, x, y, before)
    state = optimizer.state_dict()
    train(resumed, twin, x, -y, 1)
    twin.load_state_dict(model.state_dict())
    train(optimizer, model, x, y, 3)
    resumed.load_state_dict(through_a_file(state))
    resumed.load_state_dict(through_a_file(resumed.state_dict()))
    train(resumed, twin, x, y, 3)
    assert state["osculate"]["version"] == 1
    assert torch.equal(flat(twin), flat(model))


@each
def test_a_deep_copy_takes_the_same_steps(kind):
    model, (x, y) = network(), data()
    optimizer = kind(model.parameters())
    step(optimizer, model, x, y)
    twin, copied = copy.deepcopy((model, optimizer))
    assert train(copied, twin, x, y, 2) == train(optimizer, model, x, y, 2)


def test_bounds_are_saved_and_a_group_can_be_added_afterward():
    model, extra = network(), nn.Parameter(torch.zeros(1, dtype=torch.float64))
    optimizer = LBFGS(model.parameters())
    optimizer.load_state_dict(
        through_a_file(LBFGS(model.parameters(), bounds=(-0.1, 0.1)).state_dict())
    )
    optimizer.add_param_group({"params": extra})
    x, y = data()
    step(optimizer, lambda x: model(x) + extra, x, y + 5)
    assert flat(model).abs().max() <= 0.1
    assert extra > 4


@each
def test_a_state_of_version_1_still_carries_what_was_learnt(kind):
    """Saved after some steps on `network(width=2)`. Never write that file again."""
    stored, errors = torch.load(VERSION_1, weights_only=True)[kind.__name__], []
    for knows in (True, False):
        model = network(width=2)
        model.load_state_dict(stored["model"])
        optimizer, before = kind(model.parameters()), error(model, stored["x"], stored["y"])
        state = stored["optimizer"]
        optimizer.load_state_dict(
            state if knows else state | {"osculate": state["osculate"] | {"saved": None}}
        )
        errors.append(train(optimizer, model, stored["x"], stored["y"], 1))
    assert before > errors[0] != errors[1]


def test_a_state_that_does_not_fit_is_named():
    parameters = list(network().parameters())
    future = LBFGS(parameters).state_dict()
    future["osculate"]["version"] = 2
    for state, message in [
        (future, "version 2"),
        (BFGS(parameters).state_dict(), "optimizer 'BFGS'"),
        (LBFGS(network(width=3).parameters()).state_dict(), "shapes"),
        (torch.optim.Adam(parameters).state_dict(), "not saved by"),
    ]:
        with pytest.raises(ValueError, match=message):
            LBFGS(parameters).load_state_dict(state)
