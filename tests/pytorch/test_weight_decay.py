"""`weight_decay` in `HessianFree` and `LevenbergMarquardt`."""

import pytest
import torch
from small_problems import GAUSS_NEWTON, data, error, first_trial, flat, network, step, train
from torch import nn

from osculate.torch import LBFGS, HessianFree, LevenbergMarquardt

each = pytest.mark.parametrize("kind", GAUSS_NEWTON)


def decayed(kind, model, weight_rate, bias_rate, **settings):
    """Return an optimizer, and each entry's rate."""
    rates = [weight_rate if p.ndim == 2 else bias_rate for p in model.parameters()]
    pairs = list(zip(model.parameters(), rates, strict=True))
    optimizer = kind([{"params": p, "weight_decay": rate} for p, rate in pairs], **settings)
    return optimizer, torch.cat([torch.full_like(p, rate).flatten() for p, rate in pairs])


@each
@pytest.mark.parametrize("bias_rate", [0.3, 0.0, 2.0])
@pytest.mark.parametrize("count", [5, 40])
def test_a_linear_model_reaches_the_ridge_solution(kind, bias_rate, count):
    torch.manual_seed(0)
    model, x, y = nn.Linear(9, 1).double(), *torch.randn(count, 10).double().split(9, 1)
    optimizer, rates = decayed(kind, model, 0.3, bias_rate)
    for _ in range(200):
        if optimizer.status.reason is None:
            step(optimizer, model, x, y)
    design = torch.cat((x, torch.ones_like(y)), 1)
    factor = 2 if kind is LevenbergMarquardt else 2 / count
    best = torch.linalg.solve(factor * design.T @ design + rates.diag(), factor * design.T @ y)
    torch.testing.assert_close(flat(model), best[:, 0], atol=1e-6, rtol=0)
    assert optimizer.status.converged
    plain = error(model, x, y) * (count if kind is LevenbergMarquardt else 1)
    assert step(optimizer, model, x, y).item() == pytest.approx(plain)


@pytest.mark.parametrize("bias_rate", [0.3, 0.0])
@pytest.mark.parametrize("count", [6, 60])
def test_the_steps_are_those_of_a_penalty_among_the_residuals(count, bias_rate):
    (model, twin), (x, y) = (network(nn.LayerNorm(8), outputs=2) for _ in range(2)), data(count)
    optimizer, rates = decayed(LevenbergMarquardt, model, 0.3, bias_rate, damping=1e-3)
    explicit = LevenbergMarquardt(twin.parameters(), damping=1e-3)
    penalty = lambda: (rates / 2).sqrt() * nn.utils.parameters_to_vector(twin.parameters())
    for _ in range(4):
        step(optimizer, model, x, y)
        explicit.step(lambda: (twin(x) - y, penalty()))
    assert not torch.equal(flat(model), flat(network(nn.LayerNorm(8), outputs=2)))
    torch.testing.assert_close(flat(model), flat(twin))


def test_the_decay_enters_the_curvature():
    """Where the data say nothing, Newton's step on the penalty goes straight to zero."""
    model, (x, y) = nn.Linear(2, 1, bias=False).double(), data()
    optimizer = HessianFree(model.parameters(), damping=0, weight_decay=7)
    assert first_trial(optimizer, model, 0 * x, y).abs().max() < 1e-9


@each
def test_it_lowers_the_held_out_error_on_noisy_data(kind):
    (x, y), errors = data(240), []
    noisy = y[:40] + 0.15 * torch.randn(40, 1, generator=torch.Generator().manual_seed(0))
    for rate in (0, 3e-4 * (40 if kind is LevenbergMarquardt else 1)):
        model = network(width=12)
        train(kind(model.parameters(), weight_decay=rate), model, x[:40], noisy, 60)
        errors.append(error(model, x[40:], y[40:]))
    assert errors[1] < 0.5 * errors[0]


@each
@pytest.mark.parametrize("rate", [-1, float("nan"), float("inf"), "0.1"])
def test_a_bad_rate_is_named(kind, rate):
    with pytest.raises(ValueError, match="`weight_decay` must be"):
        kind(network().parameters(), weight_decay=rate)


@each
def test_a_parameter_that_sits_out_a_step_stays(kind):
    model, (x, y), extra = network(), data(), nn.Parameter(torch.ones(1).double())
    optimizer = kind([*model.parameters(), extra], weight_decay=0.1)
    before, start = train(optimizer, lambda x: model(x) + extra, x, y, 2), extra.item()
    train(optimizer, model, x, y + 1, 3)
    assert extra.item() == start != 1
    assert error(model, x, y) > before


def test_an_optimizer_without_it_says_so():
    with pytest.raises(ValueError, match="takes no weight_decay"):
        LBFGS([{"params": network().parameters(), "weight_decay": 0.1}])
