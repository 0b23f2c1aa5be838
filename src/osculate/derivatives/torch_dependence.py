"""How the answer of a solve enters autograd's graph."""

from collections.abc import Callable, Sequence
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
            "A solution can be differentiated once, and its `jac` and `grad` cannot be "
            "differentiated at all. To treat one as a constant, `detach()` it."
        )


class Implicit(torch.autograd.Function):
    """Passes on the z at which a residual G is zero: as G changes by dG, z moves by -K⁻¹dG."""

    @staticmethod
    def forward(
        context: Any, residual: Tensor, z: Tensor, adjoint: Callable[..., Tensor]
    ) -> Tensor:
        """`adjoint(weights)` returns K⁻ᵀweights."""
        context.adjoint = adjoint
        context.save_for_backward(residual)
        return z.clone()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        with torch.no_grad():
            found = -context.adjoint(gradients[0].detach())
        if torch.is_grad_enabled():  # A second derivative would miss the change of K.
            found = Undifferentiable.apply(found, *context.saved_tensors, *gradients)
        return found, None, None
