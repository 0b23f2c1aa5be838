"""Jacobians of any differentiable function, by one pass for each row or for each column."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from osculate.linalg.krylov import Operator
from osculate.linalg.torch_layout import Layout

# Passes run together until they hold about this many rows of the output, or of the parameters.
BATCH_ROWS = 2**14


def pull_back(
    outputs: Sequence[Any], inputs: Sequence[Tensor], weights: Sequence[Tensor], **options: bool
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
        self.dummies = [torch.zeros_like(output, requires_grad=True) for output in outputs]
        with torch.enable_grad():
            self.pulled = pull_back(outputs, layout.tensors, self.dummies, create_graph=True)

    def __call__(self, vector: Tensor) -> list[Tensor]:
        images = pull_back(self.pulled, self.dummies, self.layout.split(vector))
        return [
            torch.zeros_like(dummy) if image is None else image
            for image, dummy in zip(images, self.dummies, strict=True)
        ]

    def is_sound(self, outputs: Sequence[Tensor], tolerance: float) -> bool:
        """Check uᵀ(Jv) against (Jᵀu)ᵀv: an operation with no second derivative may drop out."""
        layout, weights = self.layout, [noise_like(output) for output in outputs]
        backward = layout.join(pull_back(outputs, layout.tensors, weights), layout.dtype)
        vector = noise_like(backward, 1)
        images = zip(self(vector), weights, strict=True)
        forward, backward = torch.cat([(a * b).flatten() for a, b in images]), backward * vector
        allowed = tolerance * (forward.norm() + backward.norm())
        return not bool(abs(forward.sum() - backward.sum()) > allowed)


def dense_jacobian(output: Tensor, layout: Layout) -> Tensor:
    """Return the Jacobian of a real `output`, flattened, whatever couples its entries."""
    matrix = torch.zeros(output.numel(), layout.size, dtype=layout.dtype, device=layout.device)
    if not (layout.size < output.numel() and _fill_columns(matrix, output, layout)):
        _fill_rows(matrix, output, layout)
    return matrix


def _fill_rows(matrix: Tensor, output: Tensor, layout: Layout) -> None:
    def row(unit: Tensor) -> Tensor:
        parts = pull_back([output], layout.tensors, [unit.view(output.shape).to(output)])
        return layout.join(parts, layout.dtype)

    def rows(units: Tensor) -> Tensor:
        weights = units.view(-1, *output.shape).to(output)
        found = pull_back([output], layout.tensors, [weights], is_grads_batched=True)
        parts = [
            tensor.new_zeros(len(units), *tensor.shape) if part is None else part
            for part, tensor in zip(found, layout.tensors, strict=True)
        ]
        return torch.vmap(lambda *each: layout.join(each, layout.dtype))(*parts)

    _fill(matrix, row, rows)


def _fill_columns(matrix: Tensor, output: Tensor, layout: Layout) -> bool:
    """Take the shorter way, and say whether the function has the second derivatives for it."""
    try:
        push = PushForward([output], layout)
        if not push.is_sound([output], layout.epsilon ** (1 / 3)):
            return False
    except RuntimeError:
        return False

    def columns(units: Tensor) -> Tensor:
        parts = torch.vmap(layout.split)(units)
        (images,) = pull_back(push.pulled, push.dummies, parts, is_grads_batched=True)
        return matrix.new_zeros(()) if images is None else images.reshape(len(units), -1)

    _fill(matrix.T, lambda unit: push(unit)[0].reshape(-1), columns)
    return True


def _fill(matrix: Tensor, one: Operator, many: Operator) -> None:
    """Set each row to the image of its unit vector, several at a time if every operation can."""
    batch = max(1, min(64, BATCH_ROWS // max(matrix.shape)))
    places, together = torch.arange(len(matrix), device=matrix.device), batch > 1
    for start in range(0, len(matrix), batch):
        units = (places[start : start + batch, None] == places).to(matrix.dtype)
        if together:
            try:
                matrix[start : start + batch] = many(units)
            except RuntimeError:
                together = False
        if not together:
            matrix[start : start + batch] = torch.stack([one(unit) for unit in units])


def noise_like(tensor: Tensor, seed: int = 0) -> Tensor:
    """Return repeatable normal noise, without drawing on the user's generators."""
    generator = torch.Generator(tensor.device).manual_seed(seed)
    noise = torch.randn(
        tensor.shape, generator=generator, device=tensor.device, dtype=torch.float32
    )
    return noise.to(tensor.dtype)
