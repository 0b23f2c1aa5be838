"""Jacobians of any differentiable function, by one pass for each row or for each column."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from osculate.arrays.torch_layout import Layout
from osculate.linalg.krylov import Operator

# Passes run together until they hold about this many rows of the output, or of the parameters.
BATCH_ROWS, LARGEST_BATCH = 2**17, 64
AGREEING_DIGITS = 1 / 3  # Two passes that share fewer of the dtype's digits differ by a fault.


def pull_back(
    outputs: Sequence[Any], inputs: Sequence[Tensor], weights: Sequence[Any], **options: bool
) -> Sequence[Tensor | None]:
    """Return the gradient of Σ weights·outputs, with None for an input that has no effect."""
    live = [i for i, output in enumerate(outputs) if output is not None and output.requires_grad]
    if not live:
        return [None] * len(inputs)
    outputs, weights = [outputs[i] for i in live], [weights[i] for i in live]
    return torch.autograd.grad(
        outputs, inputs, weights, retain_graph=True, allow_unused=True, **options
    )


class PushForward:
    """Products Jv on a graph that is kept: Jᵀu is linear in u, so its gradient by u gives them."""

    def __init__(self, outputs: Sequence[Tensor], layout: Layout) -> None:
        self.layout = layout
        self.dummies = [noise_like(output).requires_grad_() for output in outputs]
        with torch.enable_grad():
            self.pulled = pull_back(outputs, layout.tensors, self.dummies, create_graph=True)

    def __call__(self, vector: Tensor) -> list[Tensor]:
        images = pull_back(self.pulled, self.dummies, self.layout.split(vector))
        return [
            torch.zeros_like(dummy) if image is None else image
            for image, dummy in zip(images, self.dummies, strict=True)
        ]

    def is_sound(self, tolerance: float, product: Operator | None = None, seed: int = 1) -> bool:
        """Check uᵀ(Jv) against (Jᵀu)ᵀv: an operation with no second derivative may drop out.

        `product` stands in for this object's own, for one output.
        """
        with torch.no_grad():
            backward = self.layout.join(self.pulled, self.layout.dtype)
            vector = noise_like(backward, seed)
            images = self(vector) if product is None else [product(vector)]
            pairs = zip(images, self.dummies, strict=True)
            forward = torch.cat([image.flatten() * weight.flatten() for image, weight in pairs])
            backward = backward * vector
            allowed = tolerance * (forward.norm() + backward.norm())
            return not bool(abs(forward.sum() - backward.sum()) > allowed)


def dense_jacobian(output: Tensor, layout: Layout) -> Tensor:
    """Return the Jacobian of a real `output`, flattened, whatever couples its entries."""
    columns = _columns(output, layout) if layout.size < output.numel() else None
    if columns is not None:
        return columns.T

    def row(unit: Tensor) -> Tensor:
        parts = pull_back([output], layout.tensors, [unit.view(output.shape).to(output)])
        return layout.join(parts, layout.dtype)

    matrix = _images(row, output.numel(), layout.size, layout, True)
    # Under `vmap`, some backward passes are wrong without a word; `cdist`'s is one.
    weights = noise_like(matrix[:, 0])
    allowed = weights.abs() @ matrix.abs()
    allowed = layout.epsilon**AGREEING_DIGITS * (allowed + layout.epsilon * allowed.max())
    if ((weights @ matrix - row(weights)).abs() <= allowed).all():
        return matrix
    return _images(row, output.numel(), layout.size, layout, False)


def dense_hessian(parts: Sequence[Tensor | None], layout: Layout) -> Tensor:
    """Return the Jacobian of a gradient, from its parts. If small, its symmetry is check enough."""
    with torch.enable_grad():
        gradient, size = layout.join(parts, layout.dtype), layout.size

    def row(unit: Tensor) -> Tensor:
        return layout.join(pull_back([gradient], layout.tensors, [unit]), layout.dtype)

    if 1 < size <= LARGEST_BATCH and gradient.requires_grad:
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            matrix = torch.vmap(row)(torch.eye(size, dtype=layout.dtype, device=layout.device))
            entries = matrix.numpy(force=True)
            if (abs(entries - entries.T) <= layout.epsilon**AGREEING_DIGITS * abs(entries)).all():
                return matrix
    return dense_jacobian(gradient, layout)


def _columns(output: Tensor, layout: Layout) -> Tensor | None:
    """Take the shorter way, if the function has the second derivatives for it."""
    try:
        push = PushForward([output], layout)
        column = lambda unit: push(unit)[0].reshape(-1)  # noqa: E731
        found = _images(column, layout.size, output.numel(), layout, True)
    except RuntimeError:
        return None
    return found if push.is_sound(layout.epsilon**AGREEING_DIGITS, lambda v: v @ found) else None


def _images(operator: Operator, count: int, width: int, layout: Layout, together: bool) -> Tensor:
    """Return the image of each unit vector as a row; `together`, if every operation allows."""
    matrix = torch.empty(count, width, dtype=layout.dtype, device=layout.device)
    batch = max(1, min(LARGEST_BATCH, BATCH_ROWS // max(count, width)))
    places, together = torch.arange(count, device=layout.device), together and batch > 1
    for start in range(0, count, batch):
        units = (places[start : start + batch, None] == places).to(layout.dtype)
        if together:
            try:
                with warnings.catch_warnings(action="ignore"):  # That an operation is looped over.
                    matrix[start : start + batch] = torch.vmap(operator)(units)
            except RuntimeError:
                together = False
        for row, unit in enumerate(() if together else units, start):
            matrix[row] = operator(unit)
    return matrix


def noise_like(tensor: Tensor, seed: int = 0) -> Tensor:
    """Return repeatable noise of unit variance, without drawing on the user's generators."""
    generator = torch.Generator(tensor.device).manual_seed(seed)
    noise = torch.empty(tensor.shape, device=tensor.device, dtype=torch.float32)
    return noise.uniform_(-(3**0.5), 3**0.5, generator=generator).to(tensor.dtype)
