"""Small seeded training problems, and one way to step any of the optimizers on them."""

import torch
from torch import nn

from osculate.arrays.torch_layout import Layout
from osculate.torch import BFGS, LBFGS, ConjugateGradient, HessianFree, LevenbergMarquardt
from osculate.torch.batch_problem import BatchProblem
from osculate.torch.ranks import Ranks
from osculate.torch.replay import Replay

LINE_SEARCH = [LBFGS, BFGS, ConjugateGradient]
GAUSS_NEWTON = [LevenbergMarquardt, HessianFree]
OPTIMIZERS = LINE_SEARCH + GAUSS_NEWTON


def network(*middle, width=8, outputs=1, dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(2, width), *middle, nn.Tanh(), nn.Linear(width, outputs)).to(
        dtype
    )


def data(count=48, dtype=torch.float64):
    x = 2 * torch.rand(count, 2, generator=torch.Generator().manual_seed(1), dtype=dtype) - 1
    return x, torch.sin(2 * x[:, :1]) * x[:, 1:]


def step(optimizer, model, x, y):
    """Take a step on the mean squared error, with the closure that this optimizer wants."""
    if isinstance(optimizer, LevenbergMarquardt):
        return optimizer.step(lambda: model(x) - y)
    if isinstance(optimizer, HessianFree):
        return optimizer.step(lambda: (model(x), y))
    return optimizer.step(backward(lambda: (model(x) - y).abs().square().mean()))


def backward(loss):
    def closure():
        value = loss()
        value.backward()
        return value

    return closure


def train(optimizer, model, x, y, steps):
    for _ in range(steps):
        step(optimizer, model, x, y)
    return error(model, x, y)


def first_trial(optimizer, model, x, y):
    """Take a step, and return the first parameters that it tried."""
    start, seen = flat(model), []
    step(optimizer, lambda x: seen.append(flat(model)) or model(x), x, y)
    return next(parameters for parameters in seen if not torch.equal(parameters, start))


def error(model, x, y):
    with torch.no_grad():
        return float((model(x) - y).abs().square().mean())


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def curvature(model, loss, closure, sample=None, hessian=False):
    """Return the operator that a step of `HessianFree` would use."""
    layout = Layout(list(model.parameters()))
    replay, rates = Replay(closure, layout.tensors), [0.0] * len(layout.sizes)
    return BatchProblem(loss, layout, Ranks(False), replay, rates).begin(sample, hessian)


def as_matrix(product, model):
    return torch.stack([product(unit) for unit in torch.eye(len(flat(model))).double()])
