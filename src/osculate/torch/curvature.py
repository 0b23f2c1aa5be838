"""A network's loss, gradient and curvature products, summed over the ranks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from osculate.arrays.torch_layout import Layout
from osculate.arrays.torch_space import widest_float
from osculate.derivatives.torch_passes import PushForward, pull_back
from osculate.linalg.krylov import Operator
from osculate.torch.decay import WeightDecay
from osculate.torch.losses import Batch, Loss, OutputCurvature
from osculate.torch.optimizer import not_finite, require_graph
from osculate.torch.ranks import Ranks
from osculate.torch.replay import Replay
from osculate.torch.tape import Tape, rerun

PRODUCT_TOLERANCE = 0.05  # Between forward and backward products: enough for half precision.
PROBE_SEEDS = range(1, 7)  # At that tolerance, one probe in four misses a small network's layer.
# The weight of a hidden state's mean squared change, beside the weights' own. From 10 to 100 did
# about equally well on tasks with lags of 30 to 60 steps, and better than 0 or 1.
STRUCTURAL_DAMPING = 30.0
TWICE = (
    "HessianFree differentiates the model twice. If one of its operations cannot be, use LBFGS or "
    "LevenbergMarquardt."
)


class Curvature:
    """JᵀHJ, with J the outputs' Jacobian and H the loss's Hessian by them; or the true Hessian.

    Every product goes through one graph, so it repeats no forward pass and draws no new dropout.
    In a recurrent network, λ also penalizes the mean of ‖δh‖² over the hidden states h, which a
    small change of the weights can move far (Martens and Sutskever 2011, structural damping).
    """

    def __init__(
        self, batch: Batch, tape: Tape, layout: Layout, ranks: Ranks, hessian: bool
    ) -> None:
        self.tape, self.layout, self.ranks = tape, layout, ranks
        self.outer = OutputCurvature(batch, layout.device)
        with torch.enable_grad():
            self.outputs = [output.to(layout.device) for output in batch.outputs]
            self.states = [] if hessian else [h.to(layout.device) for h in tape.hidden_states()]
        rows = sum(ranks.counts(sum(len(state) for state in self.states), layout.device))
        self.state_weight = STRUCTURAL_DAMPING / max(rows, 1)
        self.push = None if hessian else PushForward(self.outputs + self.states, layout)
        if hessian:
            with torch.enable_grad():
                value = batch.value()
                self.slopes = pull_back(
                    [value], layout.tensors, [torch.ones_like(value)], create_graph=True
                )

    def multiply(self, vector: Tensor, damping: float = 0.0) -> Tensor:
        """Return the product, with the structural part of `damping`."""
        layout, count = self.layout, len(self.outputs)
        try:
            if self.push is None:
                parts = pull_back(self.slopes, layout.tensors, layout.split(vector))
            else:
                images = self.push(vector)
                bent = self.outer.multiply(images[:count])
                bent += [damping * self.state_weight * image for image in images[count:]]
                parts = pull_back(self.outputs + self.states, layout.tensors, bent)
        except RuntimeError as error:
            error.add_note(TWICE)
            raise
        return self.ranks.sum(layout.join(parts, vector.dtype))

    def require_second_derivatives(self) -> None:
        """A `backward` that leaves autograd would drop out of the products without a word."""
        # Of the outputs alone, since hidden states would outweigh them in the probe.
        shared = None if self.states else self.push
        push = shared or PushForward(self.outputs, self.layout)
        try:
            if not all(push.is_sound(PRODUCT_TOLERANCE, seed=seed) for seed in PROBE_SEEDS):
                raise RuntimeError("The model's forward and backward products disagree.")
        except RuntimeError as error:
            error.add_note(TWICE)
            raise

    def damped(self, damping: float, decay: Tensor | float) -> Operator:
        diagonal = damping + decay
        return lambda vector: self.multiply(vector, damping).add_(diagonal * vector)


class BatchProblem:
    """One step's loss, around the parameters as they were at its start.

    `objective`, `gradient` and `fall` include the weight decay; `loss` and `value` do not.
    """

    def __init__(
        self, loss: Loss, layout: Layout, ranks: Ranks, closure: Replay, decay: WeightDecay
    ) -> None:
        self.kind, self.layout, self.ranks, self.closure = loss, layout, ranks, closure
        self.x, self.decay = layout.read(layout.dtype), decay
        self.rates = decay.diagonal(layout.dtype)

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
        self.gradient = ranks.sum(layout.join(parts, layout.dtype))
        self.loss, self.weights = ranks.sum(loss.detach()), batch.weights
        self.value = self.objective = float(self.loss)
        if self.decay:
            self.gradient += self.rates * self.x
            self.objective += 0.5 * float((self.rates * self.x) @ self.x)
        self.steepness = float(self.gradient.to(widest_float(layout.device)).norm())
        if not math.isfinite(self.value + self.steepness):
            raise not_finite("The gradient" if math.isfinite(self.value) else "The loss")
        self.closure.keep()
        if not self.steepness:
            return None
        if sample is not None:
            batch = Batch(self.kind, self.closure.aside(lambda: tape.record(sample)))
            require_graph(batch.outputs)
            batch.weigh(ranks, totals)
        return Curvature(batch, tape, layout, ranks, hessian)

    def ample_damping(self) -> float:
        """Return a damping with which no step promises more than half of the loss."""
        return self.steepness / (abs(self.objective) or 1.0) * self.steepness

    def fall(self, step: Tensor) -> float:
        """Move the parameters by `step` from the start, and return how far the loss falls."""
        self.layout.write(self.x + step)
        batch = Batch(self.kind, rerun(self.closure))
        batch.weights = self.weights
        fall = self.value - float(self.ranks.sum(batch.value()))
        if self.decay:
            fall -= float((self.rates * step) @ (self.x + 0.5 * step))
        return fall if math.isfinite(fall) else -math.inf
