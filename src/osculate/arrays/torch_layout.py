"""Several tensors of any shape, stride and dtype, seen as one flat real vector."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class Layout:
    """Where each tensor lies in the vector. A complex entry takes two places."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = list(tensors)
        reals = [_real(tensor.detach()) for tensor in tensors]
        self.shapes = [real.shape for real in reals]
        self.dtypes = [real.dtype for real in reals]
        self.sizes = [real.numel() for real in reals]
        self.size, self.device = sum(self.sizes), reals[0].device
        # A dtype that holds every tensor exactly, and the rounding of the coarsest one.
        self.dtype = reduce(torch.promote_types, self.dtypes, torch.float32)
        self.epsilon = max(torch.finfo(dtype).eps for dtype in self.dtypes)

    def over(self, tensors: list[Tensor]) -> "Layout":
        """Return this layout for other tensors of the same shapes, dtypes and devices."""
        other = object.__new__(Layout)
        vars(other).update(vars(self), tensors=tensors)
        return other

    def join(self, parts: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
        """Return a new vector from one part for each tensor. None stands for zeros."""
        pieces = [
            torch.zeros(size, dtype=self.dtype, device=self.device)
            if part is None
            else _real(part.to_dense() if part.is_sparse else part).reshape(-1).to(self.device)
            for part, size in zip(parts, self.sizes, strict=True)
        ]
        return torch.cat(pieces).to(dtype)

    def split(self, vector: Tensor) -> list[Tensor]:
        """Return the parts of `vector`, each like its tensor. They may share its memory."""
        parts = []
        for piece, tensor, shape, dtype in zip(
            vector.split_with_sizes(self.sizes), self.tensors, self.shapes, self.dtypes, strict=True
        ):
            part = piece.view(shape).to(tensor.device, dtype)
            parts.append(torch.complex(*part.unbind(-1)) if tensor.is_complex() else part)
        return parts

    def read(self, dtype: torch.dtype) -> Tensor:
        with torch.no_grad():
            return self.join(self.tensors, dtype)

    def write(self, vector: Tensor) -> None:
        pieces = vector.split_with_sizes(self.sizes)
        with torch.no_grad():
            for tensor, piece, shape in zip(self.tensors, pieces, self.shapes, strict=True):
                part = piece.view(shape)
                tensor.copy_(torch.complex(*part.unbind(-1)) if tensor.is_complex() else part)

    def round_inward(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Return bounds that the tensors can hold exactly, so that no rounding crosses them."""
        low, high = self._round(lower, math.inf), self._round(upper, -math.inf)
        nearest = self.join(self.split(lower), lower.dtype)  # For bounds with no number between.
        return torch.where(low > high, nearest, low), torch.where(low > high, nearest, high)

    def _round(self, vector: Tensor, toward: float) -> Tensor:
        pieces = []
        for piece, dtype in zip(vector.split_with_sizes(self.sizes), self.dtypes, strict=True):
            near = piece.to(dtype)
            crossed = near < piece if toward > 0 else near > piece
            further = torch.nextafter(near, torch.full_like(near, toward))
            pieces.append(torch.where(crossed, further, near).to(vector.dtype))
        return torch.cat(pieces)
