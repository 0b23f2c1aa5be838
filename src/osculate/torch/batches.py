"""How far a step goes, where the batch changes from step to step.

A new batch is held-out data for the last step, so it shows whether that step overfitted.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from osculate.torch.run import SteppedRun

MAX_ITER = 20  # The default of `torch.optim.LBFGS`.
# At the same parameters, the gradients of two batches differ by their sampling noise. The batch has
# changed if that is the first share of the gradient. A gradient below the second share of it is all
# noise; at twice that share, regressions ended higher.
NEW_BATCH_SHARE, NOISE_SHARE = 0.1, 0.15
# A step that gains this share of the loss's size may be separating the batch's classes. Their
# cross-entropy would head for zero, and the next batch would meet huge logits.
GAIN_SHARE = 0.5
GROWTH = 2  # Of the iterations, after a step that helped the next batch too; else they shrink so.


class LastStep(NamedTuple):
    """The fields are keys of a checkpoint, and never change."""

    start: Tensor
    end: Tensor
    gradient: Tensor  # At the end, on that step's batch.
    gain: float
    iterations: int
    was_new: bool  # Whether its batch was.


class Plan(NamedTuple):
    """The most iterations of a step and, on a new batch, the levels that end it sooner."""

    limit: int
    is_new: bool = False
    least_gradient: float = 0.0
    least_loss: float = -math.inf

    def should_stop(self, value: float, gradient: Tensor) -> bool:
        if not self.is_new:
            return False
        return value <= self.least_loss or float(gradient.norm()) <= self.least_gradient


def plan_step(run: SteppedRun, last: LastStep | None) -> Plan:
    """Compare the run's batch with the last. This may take back a step that overfitted."""
    if last is None:
        return Plan(MAX_ITER)
    point, problem = run.point, run.problem
    start, end, gradient = (part.to(point.x) for part in last[:3])
    if not torch.equal(point.x, end):  # The caller has moved the parameters.
        point = problem.evaluate(problem.inside(end))
    change = point.gradient - gradient
    sides = [problem.space.masked(v, run.free) for v in (change, point.gradient)]
    sums = sides[0].norm(), sides[1].norm(), change @ (end - start)
    noise, gradient_norm, lost = torch.stack(sums).tolist()
    if not noise > NEW_BATCH_SHARE * gradient_norm:
        return Plan(MAX_ITER)
    more = min(GROWTH * max(last.iterations, 1), MAX_ITER)
    if last.was_new or point is not run.point:
        # If both batches curve alike, the last step gained `lost` less on this one.
        limit = max(last.iterations // GROWTH, 1) if lost > last.gain else more
    else:  # That step took its batch for all of the data, and may have gone very far.
        limit = 1 if run.retreat(start) else more
    value = run.point.value
    return Plan(limit, True, NOISE_SHARE * noise, value - GAIN_SHARE * abs(value))
