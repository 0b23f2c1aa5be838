"""`state_dict`, copies, and states that earlier releases saved."""

import copy
import io
from pathlib import Path

import pytest
import torch
from small_problems import (
    LINE_SEARCH,
    OPTIMIZERS,
    data,
    error,
    first_trial,
    flat,
    network,
    step,
    train,
)
from torch import nn

from osculate.torch import BFGS, LBFGS, HessianFree

each = pytest.mark.parametrize("kind", OPTIMIZERS)
KINDS = {kind.__name__: kind for kind in OPTIMIZERS}
STORED = Path(__file__).parents[1] / "stored"
# Earlier code saved these, on `network(width=2)`. Never write them again.
DEFAULTS = torch.load(STORED / "optimizers-1.pt", weights_only=True)
WITH_OPTIONS = torch.load(STORED / "optimizers-1-options.pt", weights_only=True)
VERSION_1 = DEFAULTS | WITH_OPTIONS
# Keys in those files that no later step depended on.
UNUSED_KEYS = {"rescale", "next_stretch", "samples", "step_squares", "change_squares"}


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@each
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("before", [0, 2, 6])
def test_resumes_bit_for_bit(kind, dtype, before):
    (model, twin), (x, y) = (network(dtype=dtype) for _ in range(2)), data(dtype=dtype)
    optimizer, resumed = kind(model.parameters()), kind(twin.parameters())
    reached = train(optimizer, model, x, y, before)
    state = optimizer.state_dict()
    train(resumed, twin, x, -y, 1)
    twin.load_state_dict(model.state_dict())
    assert train(optimizer, model, x, y, 3) < reached
    resumed.load_state_dict(through_a_file(state))
    resumed.load_state_dict(through_a_file(resumed.state_dict()))
    train(resumed, twin, x, y, 3)
    assert state["osculate"]["version"] == 1
    assert torch.equal(flat(twin), flat(model))


@each
def test_a_deep_copy_takes_the_same_steps(kind):
    model, (x, y) = network(), data()
    optimizer = kind(model.parameters())
    reached = train(optimizer, model, x, y, 1)
    twin, copied = copy.deepcopy((model, optimizer))
    assert train(copied, twin, x, y, 2) == train(optimizer, model, x, y, 2) < reached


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


def opened(stored):
    model = network(width=2, dtype=stored["x"].dtype)
    model.load_state_dict(stored["model"])
    model[0].bias.requires_grad_(not stored.get("frozen"))
    optimizer = KINDS[stored["optimizer"]["osculate"]["optimizer"]](model.parameters())
    optimizer.load_state_dict(stored["optimizer"])
    return optimizer, model


@pytest.mark.parametrize("name", VERSION_1)
def test_a_state_of_version_1_loads_whole(name):
    stored = VERSION_1[name]
    (optimizer, model), x = opened(stored), stored["x"]
    if type(optimizer) in LINE_SEARCH:
        optimizer.param_groups[0]["max_iter"] = 0
    step(optimizer, model, x, model(x).detach())  # It takes the state in, and learns nothing.
    old, new = (one["osculate"]["saved"] for one in (stored["optimizer"], optimizer.state_dict()))
    dropped = UNUSED_KEYS - new["memory"].keys()
    used = {key: value for key, value in old["memory"].items() if key not in dropped}
    assert new["trained"] == old["trained"]
    torch.testing.assert_close({key: new["memory"][key] for key in used}, used, atol=0, rtol=0)


@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_a_state_of_version_1_leads_to_the_trial_that_it_led_to_then(name):
    stored = WITH_OPTIONS[name]
    (optimizer, model), x, y = opened(stored), stored["x"], stored["y"]
    start, before = flat(model), error(model, x, y)
    miss = first_trial(optimizer, model, x, y) - stored["trial"]
    assert miss.norm() < torch.finfo(x.dtype).eps ** (1 / 3) * (stored["trial"] - start).norm()
    assert error(model, x, y) < before


def test_a_state_that_lacks_a_key_is_named():
    stored = copy.deepcopy(DEFAULTS["BFGS"])
    del stored["optimizer"]["osculate"]["saved"]["memory"]["pace"]
    with pytest.raises(ValueError, match="lacks pace"):
        step(*opened(stored), stored["x"], stored["y"])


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


@each
def test_resumes_bit_for_bit_on_changing_batches(kind):
    (model, twin), (x, y) = (network() for _ in range(2)), data()
    settings = {} if kind in LINE_SEARCH else {"weight_decay": 1e-3}
    optimizer, resumed = kind(model.parameters(), **settings), kind(twin.parameters())
    step(optimizer, model, x[:24], y[:24])
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    resumed.load_state_dict(through_a_file(resumed.state_dict()))
    for pair in ((optimizer, model), (resumed, twin)):
        step(*pair, x[24:], y[24:])
    assert torch.equal(flat(twin), flat(model))
    assert resumed.status == optimizer.status


def test_the_name_of_the_loss_is_saved():
    model, (x, y) = network(), data()
    optimizer, labels = HessianFree(model.parameters()), (y > 0).double()
    optimizer.load_state_dict(through_a_file(HessianFree(model.parameters(), "bce").state_dict()))
    expected = nn.functional.binary_cross_entropy_with_logits(model(x), labels)
    assert step(optimizer, model, x, labels) == expected
