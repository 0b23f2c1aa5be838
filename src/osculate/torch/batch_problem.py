"""The loss that one step of `HessianFree` lowers, summed over the ranks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from osculate.arrays.torch_layout import Layout
from osculate.arrays.torch_space import widest_float
from osculate.torch.checks import NO_DEPENDENCE, not_finite, require_graph
from osculate.torch.curvature import Curvature
from osculate.torch.decay import WeightDecay, rates_in_use
from osculate.torch.losses import Batch, Loss
from osculate.torch.ranks import Ranks
from osculate.torch.replay import Replay
from osculate.torch.tape import Tape, rerun

LOSS_ULPS = 4  # The error of a mean over a batch, in units of its last place.


class BatchProblem:
    """One step's loss, around the parameters as they were at its start.

    `objective`, `gradient` and `decrease` include the weight decay; `loss` and `value` do not.
    """

    def __init__(
        self, loss: Loss, layout: Layout, ranks: Ranks, closure: Replay, rates: list[float]
    ) -> None:
        self.kind, self.layout, self.ranks, self.closure = loss, layout, ranks, closure
        self.x, self.rates = layout.read(layout.dtype), rates

    def begin(self, sample: Callable[[], Any] | None, hessian: bool) -> Curvature | None:
        """Find the loss and gradient; return the curvature, or None if the gradient is zero."""
        layout, ranks, tape = self.layout, self.ranks, Tape(self.layout.tensors)
        with torch.enable_grad():
            batch = Batch(self.kind, rerun(self.closure) if sample else tape.record(self.closure))
            totals = batch.weigh(ranks)
            loss = batch.value()
        require_graph([loss])
        parts = torch.autograd.grad(
            loss, layout.tensors, retain_graph=not sample, allow_unused=True
        )
        self.used = ranks.on_any([part is not None for part in parts], layout.device)
        if not any(self.used):
            raise ValueError(NO_DEPENDENCE)
        self.decay = WeightDecay(rates_in_use(self.rates, self.used), layout, layout.dtype)
        self.gradient = ranks.sum(layout.join(parts, layout.dtype))
        self.loss, self.weights = ranks.sum(loss.detach()), batch.weights
        self._measure()
        self.closure.keep()
        if not self.gradient_norm:
            return None
        if sample is not None:
            batch = Batch(self.kind, self.closure.aside(lambda: tape.record(sample)))
            require_graph(batch.outputs)
            batch.weigh(ranks, totals)
        return Curvature(batch, tape, layout, ranks, hessian)

    def _measure(self) -> None:
        """Add the decay, and read every number that the step needs at once."""
        loss = objective = self.loss.to(self.layout.device, widest_float(self.layout.device))
        if self.decay:
            self.gradient += self.decay.gradient(self.x)
            objective = loss + self.decay.value(self.x)
        gradient = self.gradient.to(loss)
        numbers = loss, objective, gradient.norm(), (gradient * self.x).abs().sum()
        self.value, self.objective, self.gradient_norm, leverage = torch.stack(numbers).tolist()
        if not math.isfinite(self.value + self.gradient_norm):
            raise not_finite("The gradient" if math.isfinite(self.value) else "The loss")
        self.noise = LOSS_ULPS * self.layout.epsilon * abs(self.objective)
        # ε(|f| + Σ|gᵢxᵢ|) also counts the rounding of x, which is all that an exact fit leaves.
        self.rounding = self.layout.epsilon * (abs(self.objective) + leverage)

    def damping_scale(self) -> float:
        """Return a damping with which no step predicts more than half of the loss."""
        return self.gradient_norm / (abs(self.objective) or 1.0) * self.gradient_norm

    def without_unused(self, step: Tensor | None) -> Tensor | None:
        """Zero a step on the parameters that this batch does not reach."""
        if step is None or all(self.used):
            return step
        parts = zip(step.split_with_sizes(self.layout.sizes), self.used, strict=True)
        return torch.cat([part * is_used for part, is_used in parts])

    def decrease(self, step: Tensor) -> float:
        """Move the parameters by `step` from the start, and return how far the loss falls."""
        self.layout.write(self.x + step)
        batch = Batch(self.kind, rerun(self.closure))
        batch.weights = self.weights
        change = self.ranks.sum(batch.value()) - self.loss
        rise = float(change.to(step) + self.decay.rise(self.x, step) if self.decay else change)
        return -rise if math.isfinite(rise) else -math.inf
