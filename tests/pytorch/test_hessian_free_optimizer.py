"""`HessianFree`, its curvature products and its preconditioner."""

import pytest
import torch
from small_problems import as_matrix, curvature, data, error, flat, network
from torch import nn
from torch.nn import functional

from osculate.arrays.torch_layout import Layout
from osculate.torch import HessianFree
from osculate.torch.kronecker import Kronecker
from osculate.torch.ranks import Ranks


def poisson(outputs, targets):
    return (outputs.exp() - targets * outputs).mean()


LOSSES = {
    "mse": functional.mse_loss,
    "cross_entropy": functional.cross_entropy,
    "binary_cross_entropy": functional.binary_cross_entropy_with_logits,
    "residuals": lambda outputs, targets: (outputs - targets).square().sum(),
    poisson: poisson,
}


@pytest.mark.parametrize("hessian", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
def test_products_match_the_dense_matrix(loss, hessian):
    model, x = network(width=3, outputs=3), data(7)[0]
    y = torch.arange(7) % 3 if loss == "cross_entropy" else torch.rand(7, 3).double()
    layout, names = Layout(list(model.parameters())), dict(model.named_parameters())

    def outputs(vector):
        return torch.func.functional_call(
            model, dict(zip(names, layout.split(vector), strict=True)), x
        )

    second, value = torch.autograd.functional.hessian, lambda z: LOSSES[loss](z, y)
    if hessian:
        expected = second(lambda vector: value(outputs(vector)), flat(model))
    else:
        jacobian = torch.autograd.functional.jacobian(outputs, flat(model)).flatten(0, 1)
        expected = jacobian.T @ second(value, model(x)).reshape(21, 21) @ jacobian
    closure = (lambda: model(x) - y) if loss == "residuals" else lambda: (model(x), y)
    operator = curvature(model, loss, closure, hessian=hessian)
    torch.testing.assert_close(as_matrix(operator.multiply, model), expected)


def test_a_sample_of_residuals_stands_for_all_of_them():
    model, (x, y) = network(width=2), data(5)
    whole = lambda: (model(x) - y).repeat(3, 1)
    operators = (curvature(model, "residuals", whole, s) for s in (None, lambda: model(x) - y))
    torch.testing.assert_close(*(as_matrix(operator.multiply, model) for operator in operators))


def test_the_preconditioner_undoes_the_units_of_the_inputs():
    model, x = nn.Linear(2, 2).double(), data(500)[0] * torch.tensor([1.0, 1000.0]) + 3
    operator = curvature(model, "mse", lambda: (model(x), 0 * x))
    kronecker = Kronecker(operator.layout)
    kronecker.update(operator.tape, operator.outputs, operator.outer.sample(0), Ranks(False))
    kronecker.damp([1e-9] * 2)
    product = as_matrix(lambda vector: kronecker.apply(operator.multiply(vector)), model)
    values = torch.linalg.eigvals(product).real
    assert 0.1 < values.min() <= values.max() < 3


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell(4, 8, batch_first=True)

    def forward(self, x):
        return self.cell(x)[0]


BODIES = {
    "convolution": lambda: [nn.Conv1d(4, 8, 3, padding=1), nn.BatchNorm1d(8), nn.ReLU()],
    "lstm": lambda: [Recurrent(nn.LSTM)],
    "gru": lambda: [Recurrent(nn.GRU)],
    "attention": lambda: [
        nn.Linear(4, 8),
        nn.TransformerEncoderLayer(8, 2, 8, 0.02, batch_first=True),
    ],
}


def share_of_loss_left(body, hessian, seed=0):
    torch.manual_seed(seed)
    x = torch.randn(60, 4, 4)
    y = x[:, :3].sum(2).argmax(1)
    model = nn.Sequential(*BODIES[body](), nn.Flatten(), nn.Linear(32, 3))
    optimizer = HessianFree(model.parameters(), "cross_entropy", hessian=hessian, max_cg=5)
    losses = [optimizer.step(lambda: (model(x), y)) for _ in range(12)]
    return losses[-1] / losses[0]


@pytest.mark.parametrize("hessian", [False, True])
@pytest.mark.parametrize("body", BODIES)
def test_classifies_with_any_kind_of_layer(body, hessian):
    assert share_of_loss_left(body, hessian) < 0.3


@pytest.mark.parametrize("seed", range(1, 7))
def test_negative_curvature_after_the_warm_start_does_not_stall_training(seed):
    assert share_of_loss_left("lstm", True, seed) < 0.1


def test_a_curvature_batch_runs_once_a_step_and_the_loss_never_rises():
    model, (x, y), calls, losses = network(), data(200), [], []
    optimizer = HessianFree(model.parameters())
    for _ in range(40):
        rows = torch.randperm(200)[:40]
        sample = lambda rows=rows: calls.append(1) or (model(x[rows]), y[rows])
        losses.append(optimizer.step(lambda: (model(x), y), curvature=sample).item())
    assert len(calls) == 40
    assert losses == sorted(losses, reverse=True)
    assert error(model, x, y) < 1e-3


def test_logistic_regression_reaches_its_minimum():
    torch.manual_seed(0)
    model, x = nn.Linear(2, 1).double(), data(100)[0]
    y = x[:, :1] + torch.randn(100, 1) > 0
    optimizer = HessianFree(model.parameters(), "binary_cross_entropy")
    for _ in range(15):
        optimizer.step(lambda: (model(x), y))
    LOSSES["binary_cross_entropy"](model(x), y.double()).backward()
    assert model.weight.grad.abs().max() < 1e-7


@pytest.mark.parametrize("width", range(2, 12))
def test_an_operation_with_no_second_derivative_is_refused(width):
    class Opaque(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)
        backward = staticmethod(lambda context, gradient: 2 * gradient.detach())

    model, (x, y) = network(width=width), data()
    with pytest.raises(RuntimeError, match="use LBFGS"):
        HessianFree(model.parameters()).step(lambda: (model[1:](Opaque.apply(model[0](x))), y))


def test_bad_input_is_named():
    model, (x, y) = network(), data()
    with pytest.raises(ValueError, match="loss"):
        HessianFree(model.parameters(), "hinge")
    with pytest.raises(TypeError, match=r"pass `MSELoss\(\)`"):
        HessianFree(model.parameters(), nn.MSELoss)
    optimizer, before, good = HessianFree(model.parameters()), flat(model), lambda: (model(x), y)
    for closures, message in [
        ([lambda: model(x)], r"two tensors \(outputs, targets\)"),
        ([lambda: ((model(x), x), y)], r"returned \(tuple, Tensor\)"),
        ([lambda: (model(x), y.numpy())], r"returned \(Tensor, ndarray\)"),
        ([lambda: (model(x), y[:, 0])], "needs them alike"),
        ([lambda: (model(x).detach(), y)], "does not depend"),
        ([good, (x, y)], "`curvature` must be a closure"),
        ([good, lambda: (model(x * torch.nan), y)], "curvature holds NaN"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            optimizer.step(*closures)
    assert torch.equal(flat(model), before)
    assert optimizer.step(good) > optimizer.step(good)
