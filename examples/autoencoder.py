"""A deep autoencoder of 8×8 digits, trained by Hessian-free optimization. Needs scikit-learn.

python examples/autoencoder.py [steps]
"""

import sys
from itertools import pairwise

import torch
from sklearn.datasets import load_digits
from torch import nn

from osculate.torch import HessianFree

torch.manual_seed(0)
images = torch.tensor(load_digits().data / 16, dtype=torch.float32)
x, held_out = images[torch.randperm(len(images))].split(1400)


def stack(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


model = nn.Sequential(stack(64, 100, 50, 25, 8), stack(8, 25, 50, 100, 64))
optimizer = HessianFree(model.parameters(), loss="mse")
for step in range(1, 1 + int(sys.argv[1] if sys.argv[1:] else 100)):
    batch = x[torch.randperm(len(x))[:300]]
    loss = optimizer.step(lambda: (model(x), x), curvature=lambda b=batch: (model(b), b))
    if step % 10 == 0:
        error = nn.functional.mse_loss(model(held_out), held_out)
        print(f"step {step:3}  training error {loss:.4f}  held-out error {error:.4f}")
