"""What the optimizers say of their last step."""

import pytest
import torch
from small_problems import (
    GAUSS_NEWTON,
    LINE_SEARCH,
    OPTIMIZERS,
    backward,
    data,
    error,
    network,
    step,
)
from torch import nn

from osculate import Reason
from osculate.torch import LBFGS, HessianFree, LevenbergMarquardt

each = pytest.mark.parametrize("kind", OPTIMIZERS)


def until_it_stops(optimizer, *problem):
    for _ in range(200):
        step(optimizer, *problem)
        if optimizer.status.reason is not None:
            break
    return optimizer.status


@each
def test_counts_the_work_of_a_step_that_is_not_the_last(kind):
    model, (x, y), calls = network(), data(), []
    optimizer = kind(model.parameters())
    assert (optimizer.status.reason, optimizer.status.calls) == (None, 0)
    for _ in range(3):
        calls.clear()
        step(optimizer, lambda x: calls.append(1) or model(x), x, y)
        status = optimizer.status
        assert (status.converged, status.reason, status.calls) == (False, None, len(calls))
        assert status.iterations == (1 if kind in GAUSS_NEWTON else 20)
        assert (status.cg_iterations > 0) == (kind is HessianFree)
        saved = optimizer.state_dict()["osculate"]["saved"]["memory"]
        assert status.damping == saved.get("damping")


@each
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("dtype", "unit"), [(torch.float64, 1), (torch.float32, 1e-6), (torch.float32, 1e6)]
)
def test_converges_at_the_minimum_and_not_before(kind, exact, dtype, unit):
    torch.manual_seed(0)
    model, (x, y) = nn.Linear(2, 1).to(dtype), data(dtype=dtype)
    x = x * torch.tensor([1.0, 10.0])
    y = x.sum(1, keepdim=True) / 3 + 0.7 if exact else y
    design = torch.cat((x, torch.ones_like(y)), 1).double()
    best = design @ torch.linalg.lstsq(design, y.double()).solution
    optimizer = kind(model.parameters())
    for _ in range(2):  # It stays converged.
        assert until_it_stops(optimizer, lambda x: unit * model(x), x, unit * y).converged
        assert (model(x) - best).abs().max() < 10 * torch.finfo(dtype).eps ** 0.5


@each
@pytest.mark.parametrize(
    ("dtype", "offset", "scale"),
    [(torch.float32, 2000, 5), (torch.float32, 0, 1e6), (torch.float64, 0, 1e9)],
)
def test_an_input_in_other_units_hides_no_decrease(kind, dtype, offset, scale):
    torch.manual_seed(0)
    model, x = nn.Linear(2, 1).to(dtype), torch.randn(100, 2, dtype=dtype)
    y = x.sum(1, keepdim=True) + 0.1 * torch.randn(100, 1, dtype=dtype)
    design = torch.cat((x, torch.ones_like(y)), 1).double()
    least = (design @ torch.linalg.lstsq(design, y.double()).solution - y).square().mean()
    x[:, 1] = offset + scale * x[:, 1]
    status = until_it_stops(kind(model.parameters()), model, x, y)
    if kind is LevenbergMarquardt and scale == 1e9:  # Its damping cannot fall so low.
        assert not status.converged
    else:
        assert status.converged
        assert error(model, x, y) < 1.1 * least  # The year leaves float32 two digits of it.


@pytest.mark.parametrize("kind", LINE_SEARCH)
@pytest.mark.parametrize(("offset", "scale", "seed"), [(0, 1e-6, 1), (0, 1e-8, 1), (2e4, 5, 0)])
def test_a_slope_that_float32_values_hide_is_followed(kind, offset, scale, seed):
    torch.manual_seed(seed)
    x = torch.randn(100, 2)
    y, model = x.sum(1, keepdim=True) + 0.1 * torch.randn(100, 1), nn.Linear(2, 1)
    x[:, 1] = offset + scale * x[:, 1]
    if not offset:  # A weight of zero says nothing of its size.
        model.weight.data[0, 1] = 0
    design = torch.cat((x[:, :1], (x[:, 1:] - offset) / scale, torch.ones_like(y)), 1).double()
    least = (design @ torch.linalg.lstsq(design, y.double()).solution - y).square().mean()
    until_it_stops(kind(model.parameters()), model, x, y)
    assert error(model, x, y) < 1.1 * least


@each
def test_another_models_parameters_are_refused(kind):
    with pytest.raises(ValueError, match=r"depend on (any parameter of this|the) optimizer"):
        step(kind(network().parameters()), network(), *data())


def test_outputs_and_targets_as_residuals_draw_a_warning():
    model, (x, y) = network(), data()
    with pytest.warns(UserWarning, match="return their difference"):
        LevenbergMarquardt(model.parameters()).step(lambda: (model(x), y))


@each
def test_nan_at_the_start_is_reported(kind):
    model, (x, y) = network(), data()
    optimizer = kind(model.parameters())
    with pytest.raises(ValueError, match="NaN"):
        step(optimizer, model, x, y * torch.nan)
    assert optimizer.status.reason == Reason.NOT_FINITE


@pytest.mark.parametrize("kind", GAUSS_NEWTON)
@pytest.mark.parametrize("damping", [1e12, 1e25])
def test_a_step_that_damping_holds_back_is_no_convergence(kind, damping):
    model, (x, _) = nn.Linear(2, 1).double(), data()
    optimizer = kind(model.parameters(), damping=damping)
    assert until_it_stops(optimizer, model, x, x[:, :1] + 5).converged
    assert model.bias.item() == pytest.approx(5)


@each
def test_a_wrong_gradient_is_no_convergence(kind):
    weight, (x, y) = torch.ones(2, 1, dtype=torch.float64, requires_grad=True), data()
    uphill = lambda x: x @ (2 * weight.detach() - weight)
    status = until_it_stops(kind([weight]), uphill, x, y)
    assert status.reason == (Reason.STALLED if kind in GAUSS_NEWTON else Reason.BAD_GRADIENT)
    assert "gradient" in status.message


@each
def test_a_new_batch_ends_the_convergence_and_frozen_parameters_are_none(kind):
    model, (x, y) = network(), data()
    optimizer = kind(model.parameters())
    step(optimizer, model, x, model(x).detach())
    assert optimizer.status[:2] == (Reason.CONVERGED, "The gradient is zero.")
    step(optimizer, model, x, y)
    assert optimizer.status.reason is None
    step(optimizer, model.requires_grad_(False), x.requires_grad_(), y)
    assert optimizer.status.reason == Reason.STOPPED


@pytest.mark.parametrize("kind", LINE_SEARCH)
def test_a_minimum_on_a_bound_is_convergence(kind):
    model, (x, y) = nn.Linear(2, 1).double(), data()
    assert until_it_stops(kind(model.parameters(), bounds=(-1, 1)), model, x, y + 3).converged
    assert model.bias == 1


@pytest.mark.parametrize("tolerance", ["tolerance_grad", "tolerance_change"])
def test_names_the_tolerance_that_was_met(tolerance):
    model = network()
    status = until_it_stops(LBFGS(model.parameters(), **{tolerance: 1e-3}), model, *data())
    assert status.converged
    assert tolerance in status.message


def test_a_loss_with_no_minimum_and_a_wall_of_nan():
    weight = torch.ones(1, requires_grad=True)
    optimizer = LBFGS([weight])
    with pytest.raises(ValueError, match="no minimum"):
        optimizer.step(backward(weight.sum))
    assert optimizer.status.reason == Reason.UNBOUNDED
    weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer = LevenbergMarquardt([weight])
    optimizer.step(lambda: torch.where(weight < 0, torch.nan, weight + 1))
    assert optimizer.status.reason == Reason.NOT_FINITE
