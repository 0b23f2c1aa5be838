"""Refuse to differentiate through a solve, where autograd would take its answer for a constant."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def reaches_other_leaves(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Say whether the outputs depend on a tensor that needs a gradient, besides the inputs."""
    seen = {one.grad_fn for one in inputs} | {None}
    if any(one.requires_grad and one.is_leaf for one in outputs):
        return True
    pending: list[Any] = [one.grad_fn for one in outputs]
    while pending:
        if (node := pending.pop()) not in seen:
            if hasattr(node, "variable"):
                return True
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return False


class Undifferentiable(torch.autograd.Function):
    """Passes a value on, as a function of some tensors that has no derivative."""

    @staticmethod
    def forward(context: Any, value: Tensor, *sources: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise RuntimeError(
            "Osculate's answer depends on tensors that require a gradient, and cannot be "
            "differentiated by them. To treat it as a constant, `detach()` it, or solve under "
            "`torch.no_grad()`."
        )
