"""`LevenbergMarquardt`, its Jacobians and its normal equations."""

import pytest
import torch
from small_problems import data, flat, network, train
from torch import nn

from osculate.arrays.torch_layout import Layout
from osculate.torch import LevenbergMarquardt, gram
from osculate.torch.decay import WeightDecay
from osculate.torch.jacobian import BlockJacobian
from osculate.torch.ranks import Ranks
from osculate.torch.tape import Tape


def derivatives(model, x):
    x = x.clone().requires_grad_()
    u = model(x)[:, 0]
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    return u, slope[:, 0], torch.autograd.grad(slope[:, 1].sum(), x, create_graph=True)[0][:, 1]


def deep(outputs=1):
    return network(nn.Tanh(), nn.Linear(8, 8), outputs=outputs)


def shared():
    layer = nn.Linear(8, 8)
    return network(layer, nn.ReLU(inplace=True), layer)


def convolutional():
    image = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 2, 3, padding="same"), nn.Flatten(2)
    return network(*image, nn.Conv1d(2, 4, 2, stride=2), nn.Flatten())


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x.view(-1, 4, 2))[0].flatten(1)


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = (8, 5), (1, 5), (8, 5), (8,)
        self.parts = nn.ParameterList(torch.randn(shape) / 3 for shape in shapes)

    def forward(self, x):
        first, bias, second, other = self.parts
        return torch.tanh(x @ first + bias) @ second.T + other


def plain(model, x):
    return [model(x)]


# Each model, its blocks of residuals, and how many parameters need the general way.
CASES = {
    "one output": (deep, plain, 0),
    "three outputs": (lambda: deep(3), plain, 0),
    "flattened": (lambda: deep(3), lambda m, x: [m(x).flatten()], 0),
    "reordered": (deep, lambda m, x: [m(x).flip(0)[:-2]], 0),
    "sequences": (deep, lambda m, x: [m(x.view(-1, 2, 2)).sum(1)], 0),
    "shared layer": (shared, plain, 0),
    "convolutions": (convolutional, plain, 0),
    "derivatives": (deep, lambda m, x: [sum(derivatives(m, x)), m(x[:3])], 0),
    "stacked equations": (deep, lambda m, x: [torch.stack(derivatives(m, x), 1)], 0),
    "joined equations": (deep, lambda m, x: [torch.cat([*derivatives(m, x), m(x[:3])[:, 0]])], 0),
    "joined and scaled": (deep, lambda m, x: [2 * torch.cat([m(x), m(x[:3])])], 0),
    "by hand": (lambda: network(ByHand(), outputs=2), plain, 0),
    "derivatives by hand": (lambda: network(ByHand()), lambda m, x: [sum(derivatives(m, x))], 0),
    "layer norm": (lambda: network(nn.LayerNorm(8)), plain, 2),
    "recurrent": (lambda: network(Recurrent(2, 2, batch_first=True)), plain, 0),
    "weight used twice": (deep, lambda m, x: [m(x) + x @ m[0].weight[0, :, None]], 1),
    "weight decay": (deep, lambda m, x: [m(x), 0.1 * m[0].weight.flatten()], 1),
    "batch norm": (lambda: network(nn.BatchNorm1d(8)), plain, 4),
    "coupled rows": (network, lambda m, x: [m(x).cumsum(0)], 4),
}


@pytest.mark.parametrize("count", [6, 130])
@pytest.mark.parametrize("case", CASES)
def test_the_step_is_that_of_autograds_jacobian(case, count, monkeypatch):
    monkeypatch.setattr(gram, "CHUNK", 1)
    monkeypatch.setattr(gram, "FEWEST", 20)
    monkeypatch.setattr(gram, "PANEL", 5)
    build, residuals, general = CASES[case]
    model, x = build(), data(count)[0]
    layout = Layout(list(model.parameters()))
    tape = Tape(layout.tensors)
    blocks = tape.separate(tape.record(lambda: residuals(model, x)))
    jacobians = [BlockJacobian(block, tape, layout) for block in blocks]
    assert sum(len(jacobian.general) for jacobian in jacobians) == general
    decay = WeightDecay([0.0] * len(layout.sizes), layout, torch.float64)
    matrix = gram.smaller_gram(jacobians, Ranks(False), decay)
    assert matrix.factor(0.1) == 0
    arranged = torch.cat([j.arrange(b.detach()) for j, b in zip(jacobians, blocks, strict=True)])
    assert isinstance(matrix, gram.DualGram) == (len(arranged) < layout.size)

    values = torch.cat([block.flatten() for block in residuals(model, x)])
    options = {"is_grads_batched": True, "allow_unused": True}
    rows = torch.autograd.grad(values, layout.tensors, torch.eye(len(values)), **options)
    true = torch.cat([part.flatten(1) for part in rows], 1)
    expected = torch.linalg.solve(
        true.T @ true + 0.1 * torch.eye(layout.size).double(), true.T @ values
    )
    _, found = matrix.step(arranged, matrix.pull_back(arranged), layout.read(torch.float64))
    torch.testing.assert_close(found, -expected)


@pytest.mark.parametrize("join", [tuple, torch.cat])
def test_solves_a_differential_equation_and_finds_its_coefficient(join):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1)).double()
    rate = torch.ones((), dtype=torch.float64, requires_grad=True)
    t = torch.linspace(0, 1, 30, dtype=torch.float64)[:, None].requires_grad_()
    ends = torch.tensor([[0.0], [1.0]], dtype=torch.float64)

    def residuals():
        u = model(t)
        (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        return join([slope + rate * u, model(ends) - torch.exp(-2 * ends)])

    optimizer = LevenbergMarquardt([*model.parameters(), rate])
    for _ in range(40):
        optimizer.step(residuals)
    assert rate.item() == pytest.approx(2, abs=1e-6)


def test_a_part_overwritten_after_it_was_joined_keeps_its_value():
    weight = torch.zeros(2, dtype=torch.float64, requires_grad=True)

    def residuals():
        first = weight[:1] - 1
        joined = torch.cat([first, weight[1:] - 2])
        first += 5
        return joined

    optimizer = LevenbergMarquardt([weight], damping=0)
    assert optimizer.step(residuals) == 5
    assert weight.tolist() == pytest.approx([1, 2])


def test_interpolates_few_points_to_rounding():
    model = network(width=16)
    assert train(LevenbergMarquardt(model.parameters()), model, *data(10), 30) < 1e-26


def test_complex_residuals_and_parameters():
    z = torch.ones(1, dtype=torch.complex128, requires_grad=True)
    optimizer = LevenbergMarquardt([z])
    for _ in range(15):
        optimizer.step(lambda: z * z - 2j)
    assert z.item() == pytest.approx(1 + 1j)


def test_bad_closures_are_named():
    model, (x, y), sizes = network(), data(), iter(range(9, 99))
    optimizer, before = LevenbergMarquardt(model.parameters()), flat(model)
    for closure, message in [
        (lambda: (model(x) - y).square().mean(), "like a loss"),
        (lambda: None, "must return residuals"),
        (lambda: model(x).detach(), "does not depend"),
        (lambda: model(x[: next(sizes)]), "9 residuals and then 10"),
        (lambda: (model(x) - model(x).detach()).sqrt() + 1, "Jacobian holds NaN"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            optimizer.step(closure)
    assert torch.equal(flat(model), before)
    with pytest.raises(ValueError, match="takes no bounds"):
        LevenbergMarquardt([{"params": model.parameters(), "bounds": (0, 1)}])
