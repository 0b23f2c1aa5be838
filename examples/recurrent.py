"""A plain tanh network learns to multiply two numbers that it saw 20 to 40 steps earlier.

python examples/recurrent.py [steps]

This is Hochreiter and Schmidhuber's multiplication problem. Guessing gives an error of 0.049.
"""

import sys

import torch
from torch import nn

from osculate.torch import HessianFree

LENGTH = 40


def batch(size):
    """Return sequences of (number, mark), and the product of the two marked numbers of each."""
    numbers, marks = torch.rand(size, LENGTH), torch.zeros(size, LENGTH, dtype=torch.bool)
    marks[range(size), torch.randint(0, LENGTH // 10, (size,))] = True
    marks[range(size), torch.randint(LENGTH // 10, LENGTH // 2, (size,))] = True
    return torch.stack((numbers, marks), 2), numbers.where(marks, 1).prod(1, keepdim=True)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent, self.last = nn.RNN(2, 32, batch_first=True), nn.Linear(32, 1)

    def forward(self, x):
        return self.last(self.recurrent(x)[0][:, -1])


torch.manual_seed(0)
model, (held_out, products) = Network(), batch(2000)
optimizer = HessianFree(model.parameters())
for step in range(1, 1 + int(sys.argv[1] if sys.argv[1:] else 100)):
    x, y = batch(1000)
    optimizer.step(lambda x=x, y=y: (model(x), y))
    if step % 5 == 0:
        error, status = nn.functional.mse_loss(model(held_out), products), optimizer.status
        print(f"step {step:3}  CG iterations {status.cg_iterations:2}  held-out error {error:.4f}")
