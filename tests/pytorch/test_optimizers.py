"""What holds for all five optimizers."""

import copy

import pytest
import torch
from small_problems import (
    GAUSS_NEWTON,
    LINE_SEARCH,
    OPTIMIZERS,
    data,
    error,
    flat,
    network,
    step,
    train,
)
from torch import nn

from osculate.torch import LBFGS, ConjugateGradient, HessianFree, LevenbergMarquardt

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
each = pytest.mark.parametrize("kind", OPTIMIZERS)


def steps_for(kind):
    return 30 if kind in GAUSS_NEWTON else 12 if kind is ConjugateGradient else 6


@each
@pytest.mark.parametrize(
    ("dtype", "unit"), [(torch.float64, 1), (torch.float32, 1e-9), (torch.float32, 1e9)]
)
def test_trains_in_any_units(kind, dtype, unit):
    model, (x, y) = network(dtype=dtype), data(dtype=dtype)
    optimizer = kind(model.parameters())
    assert isinstance(optimizer, torch.optim.Optimizer)
    train(optimizer, lambda x: unit * model(x), x, unit * y, steps_for(kind))
    assert error(model, x, y) < 1e-3


@each
def test_a_step_returns_the_loss_before_it(kind):
    model, (x, y) = network(), data()
    before, terms = error(model, x, y), len(x) if kind is LevenbergMarquardt else 1
    assert step(kind(model.parameters()), model, x, y).item() == pytest.approx(terms * before)
    assert error(model, x, y) < before


@each
def test_groups_with_frozen_unused_and_transposed_parameters(kind):
    model, (x, y) = network(), data()
    model[0].weight = nn.Parameter(model[0].weight.detach().T.contiguous().T)
    unused, frozen = nn.Parameter(torch.ones(3)), model[0].bias.requires_grad_(False)
    before = frozen.clone()
    groups = [{"params": [unused, *model[0].parameters()]}, {"params": model[2].parameters()}]
    optimizer, first = kind(groups), error(model, x, y)
    assert train(optimizer, model, x, y, steps_for(kind)) < 0.5 * first
    assert torch.equal(frozen, before)
    assert (unused == 1).all()
    assert not model[0].weight.is_contiguous()
    frozen.requires_grad_()
    train(optimizer, model, x, y, 3)
    assert not torch.equal(frozen, before)


@each
def test_all_frozen_is_no_step(kind):
    model, (x, y) = network(), data()
    optimizer, before = kind(model.parameters()), flat(model)
    model.requires_grad_(False)
    assert step(optimizer, model, x.requires_grad_(), y) > 0
    assert torch.equal(flat(model), before)


@each
def test_stays_at_the_minimum_of_a_linear_fit(kind):
    torch.manual_seed(0)
    model, (x, y) = nn.Linear(2, 1, bias=False), data(dtype=torch.float32)
    x = x * torch.tensor([1.0, 30.0])
    train(kind(model.parameters()), model, x, y, 40)
    best = torch.linalg.lstsq(x.double(), y.double()).solution
    torch.testing.assert_close(model(x).double(), x.double() @ best, atol=3e-4, rtol=0)


@each
def test_a_start_with_no_slope_is_left_alone(kind):
    model, (x, _) = network(), data()
    before = flat(model)
    assert train(kind(model.parameters()), model, x, model(x).detach(), 2) == 0
    assert torch.equal(flat(model), before)


@each
def test_steps_back_from_nan(kind):
    weight = torch.full((1,), 0.5, dtype=torch.float64, requires_grad=True)
    x = torch.ones(3, 1, dtype=torch.float64)
    train(kind([weight]), lambda x: x * weight.log(), x, -6 * x, 25)
    assert weight.log().item() == pytest.approx(-6, abs=1e-5)


@each
def test_nan_data_is_named_and_changes_nothing(kind):
    model, (x, y) = network(), data()
    optimizer = kind(model.parameters())
    reached, before = train(optimizer, model, x, y, 1), flat(model)
    with pytest.raises(ValueError, match="NaN or infinity"):
        step(optimizer, model, x, y * torch.nan)
    assert torch.equal(flat(model), before)
    assert train(optimizer, model, x, y, 2) < reached


@each
@pytest.mark.parametrize("call", [1, 2, 3, 4, 5])
def test_an_interruption_leaves_the_last_good_parameters(kind, call):
    model, (x, y), calls = network(), data(), []
    optimizer, before = kind(model.parameters()), error(model, x, y)

    def interrupted(x):
        calls.append(1)
        if len(calls) == call:
            raise KeyboardInterrupt
        return model(x)

    with pytest.raises(KeyboardInterrupt):
        train(optimizer, interrupted, x, y, 5)
    assert error(model, x, y) <= before
    assert train(optimizer, model, x, y, 2) < before


@each
def test_dropout_draws_once_a_step(kind):
    model, (x, y), masks = network(nn.Dropout(0.2)), data(), []
    model[1].register_forward_hook(lambda module, inputs, output: masks.append(output == 0))
    optimizer, firsts = kind(model.parameters()), []
    for _ in range(2):
        masks.clear()
        step(optimizer, model, x, y)
        assert len(masks) > 1
        assert all(torch.equal(mask, masks[0]) for mask in masks)
        firsts.append(masks[0])
    assert not torch.equal(*firsts)


@each
def test_batch_norm_trains_and_counts_no_trial(kind):
    model, (x, y) = network(nn.BatchNorm1d(8)), data()
    expected = copy.deepcopy(model)
    expected(x)
    optimizer = kind(model.parameters())
    step(optimizer, model, x, y)
    if kind in LINE_SEARCH:
        iterations = optimizer.state[model[0].weight]["n_iter"]
        assert model[1].num_batches_tracked <= 1 + iterations
    else:
        torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()))
    assert train(optimizer, model, x, y, steps_for(kind)) < 2e-3


@pytest.mark.parametrize("kind", GAUSS_NEWTON)
def test_a_closure_that_picks_its_own_batch_is_refused(kind):
    model, (x, y), shifts = network(), data(), iter(range(99))
    with pytest.raises(ValueError, match="choose the batch outside"):
        step(kind(model.parameters()), lambda x: model(x) + next(shifts), x, y)


@pytest.mark.parametrize("kind", [LBFGS, LevenbergMarquardt, HessianFree])
def test_a_compiled_model(kind):
    model, (x, y) = network(), data()
    model.compile(backend="aot_eager")
    before = error(model, x, y)
    assert train(kind(model.parameters()), model, x, y, 5) < 0.5 * before


@each
def test_autocast_around_a_step(kind):
    model, (x, y) = network(dtype=torch.float32), data(dtype=torch.float32)
    before = error(model, x, y)
    with torch.autocast("cpu", torch.bfloat16):
        train(kind(model.parameters()), lambda x: model(x).float(), x, y, 3)
        assert torch.is_autocast_enabled("cpu")
    assert error(model, x, y) < 0.7 * before


@each
def test_no_closure_and_unequal_groups_are_named(kind):
    model = network()
    with pytest.raises(TypeError, match="needs a closure"):
        kind(model.parameters()).step()
    setting = {"max_iter": 3} if kind in LINE_SEARCH else {"damping": 3.0}
    with pytest.raises(ValueError, match="must agree"):
        kind([{"params": model[0].parameters()}, {"params": model[2].parameters()} | setting])
