"""A physics-informed network for -Δu + u³ = f on a disc, trained by Levenberg-Marquardt.

python examples/pinn.py [steps]
"""

import sys

import torch
from torch import nn

from osculate.torch import LevenbergMarquardt

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)


def exact(x):
    return torch.sin(3 * x[:, 0]) * torch.cos(2 * x[:, 1])


def on_disc(radii):
    angles = 2 * torch.pi * torch.rand(len(radii))
    return radii[:, None] * torch.stack((angles.cos(), angles.sin()), 1)


inside, edge = on_disc(torch.rand(600).sqrt()).requires_grad_(), on_disc(torch.ones(100))
held_out = on_disc(torch.rand(2000).sqrt())
source = (13 * exact(inside) + exact(inside) ** 3).detach()
model = nn.Sequential(nn.Linear(2, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 1))


def gradient(values):
    return torch.autograd.grad(values.sum(), inside, create_graph=True)[0]


def residuals():
    u = model(inside)[:, 0]
    slopes = gradient(u)
    laplacian = gradient(slopes[:, 0])[:, 0] + gradient(slopes[:, 1])[:, 1]
    return u**3 - laplacian - source, 10 * (model(edge)[:, 0] - exact(edge))


optimizer = LevenbergMarquardt(model.parameters())
for step in range(1, 1 + int(sys.argv[1] if sys.argv[1:] else 80)):
    loss = optimizer.step(residuals)
    if step % 10 == 0:
        error = (model(held_out)[:, 0] - exact(held_out)).norm() / exact(held_out).norm()
        print(f"step {step:3}  sum of squares {loss:.1e}  held-out relative error {error:.1e}")
