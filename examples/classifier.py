"""A convolutional classifier of 8×8 digits, trained by L-BFGS. Needs scikit-learn.

python examples/classifier.py [steps]
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

from osculate.torch import LBFGS

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None]
labels = torch.tensor(digits.target)
training, held_out = torch.randperm(len(images)).split(1400)

model = nn.Sequential(
    nn.Conv2d(1, 12, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(192, 10)
)
optimizer = LBFGS(model.parameters())


def closure():
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images[training]), labels[training])
    # An optimizer that reaches the minimum needs a penalty, or it learns the data by heart.
    loss = loss + 1e-4 * sum(parameter.square().sum() for parameter in model.parameters())
    loss.backward()
    return loss


def mistakes(rows):
    return (model(images[rows]).argmax(1) != labels[rows]).float().mean()


for step in range(1, 1 + int(sys.argv[1] if sys.argv[1:] else 8)):
    optimizer.step(closure)
    print(
        f"step {step}  training error {mistakes(training):.1%}  held-out {mistakes(held_out):.1%}"
    )
