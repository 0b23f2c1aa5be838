"""When to stop iterating on a batch that is not the last step's."""

from typing import NamedTuple

import torch
from torch import Tensor

from osculate.problems.problem import Point

# At the same parameters, the gradients of two batches differ by their sampling noise. The batch has
# changed if that is this share of the gradient; and a gradient below this share of it is all noise.
NOISE_SHARE = 0.1
# A step that takes a batch's loss below this share is learning it by heart. Cross-entropy then
# heads for zero, and the next batch meets huge logits.
LOSS_SHARE = 0.5
MAX_CALLS = 25  # The default of `torch.optim.LBFGS`.


class NewBatch(NamedTuple):
    """The levels at which a step has learnt what the batch can teach."""

    least_gradient: float
    least_loss: float

    def is_spent(self, value: float, gradient: Tensor, calls: int) -> bool:
        if calls >= MAX_CALLS or 0 <= value <= self.least_loss:
            return True
        return float(gradient.norm()) <= self.least_gradient


def new_batch(last: list[Tensor] | None, start: Point) -> NewBatch | None:
    """Compare a step's start with the x and gradient at which the `last` one ended.

    Return None if the batch is the same, or if the caller moved x, which leaves that unknown.
    """
    if last is None:
        return None
    x, gradient = (part.to(start.x) for part in last)
    vectors = torch.stack((start.x - x, start.gradient - gradient, start.gradient))
    moved, noise, steepness = vectors.norm(dim=1).tolist()
    if moved or noise <= NOISE_SHARE * steepness:
        return None
    return NewBatch(NOISE_SHARE * noise, LOSS_SHARE * start.value)
