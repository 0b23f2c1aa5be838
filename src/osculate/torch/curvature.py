"""A network's curvature products, summed over the ranks."""

import torch
from torch import Tensor

from osculate.arrays.torch_layout import Layout
from osculate.derivatives.torch_passes import PushForward, pull_back
from osculate.linalg.krylov import Operator
from osculate.torch.losses import Batch, OutputCurvature
from osculate.torch.ranks import Ranks
from osculate.torch.tape import Tape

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
    The preconditioner leaves that term out.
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
                weighted = self.outer.multiply(images[:count])
                weighted += [damping * self.state_weight * image for image in images[count:]]
                parts = pull_back(self.outputs + self.states, layout.tensors, weighted)
        except RuntimeError as error:
            error.add_note(TWICE)
            raise
        return self.ranks.sum(layout.join(parts, vector.dtype))

    def require_second_derivatives(self) -> None:
        """A `backward` that leaves autograd would drop out of the products with no error."""
        # Of the outputs alone, since hidden states would outweigh them in the probe.
        shared = None if self.states else self.push
        push = shared or PushForward(self.outputs, self.layout)
        try:
            is_sound = all(push.is_sound(PRODUCT_TOLERANCE, seed=seed) for seed in PROBE_SEEDS)
            if self.ranks.on_any([not is_sound], self.layout.device)[0]:  # All must raise.
                raise RuntimeError("The model's forward and backward products disagree.")
        except RuntimeError as error:
            error.add_note(TWICE)
            raise

    def diagonal(self) -> Tensor:
        """Estimate the Gauss-Newton matrix's diagonal, by backward passes of noise."""
        layout, noises = self.layout, (self.outer.sample(seed) for seed in PROBE_SEEDS)
        images = (pull_back(self.outputs, layout.tensors, noise) for noise in noises)
        squares = [layout.join(parts, layout.dtype).square() for parts in images]
        return self.ranks.sum(torch.stack(squares).mean(0))

    def damped(self, damping: float, decay: Tensor | float) -> Operator:
        diagonal = damping + decay
        return lambda vector: self.multiply(vector, damping).add_(diagonal * vector)
