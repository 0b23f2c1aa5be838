"""The bounds of the parameter groups: their check, and the box that they make."""

import math
from typing import Any

import torch
from torch import Tensor

from osculate.arrays.torch_layout import Layout
from osculate.arrays.torch_space import TorchSpace
from osculate.problems.bounds import Box

NO_BOUNDS = None, None


class GroupBounds:
    """Keeps the box from step to step while the bounds are the same numbers."""

    def __init__(self, layout: Layout, space: TorchSpace) -> None:
        self.layout, self.space = layout, space
        self._box: Box | None = None
        self._marks: list[Any] = []

    def box(self, bounds: list[Any]) -> Box | None:
        """Return the box for each parameter's (lower, upper) or None."""
        if all(pair is None for pair in bounds):
            return None
        pairs = [pair or NO_BOUNDS for pair in bounds]
        marks = [_mark(side) for pair in pairs for side in pair]
        if marks != self._marks:
            sides = self._side(pairs, 0, -math.inf), self._side(pairs, 1, math.inf)
            self._box = Box(self.space, *self.layout.round_inward(*sides))
            self._marks = marks
        return self._box

    def _side(self, pairs: list[Any], side: int, default: float) -> Tensor:
        parts = []
        for pair, parameter in zip(pairs, self.layout.tensors, strict=True):
            limit = self.space.from_host(default if pair[side] is None else pair[side])
            limit = limit.expand(parameter.shape).reshape(-1)
            parts.append(limit.repeat_interleave(2) if parameter.is_complex() else limit)
        return torch.cat(parts)


def _mark(side: Any) -> Any:
    """Return a number as it is. A tensor or an array may change unseen, so it equals nothing."""
    return side if side is None or isinstance(side, int | float) else object()


def checked_bounds(bounds: Any, parameters: list[Tensor]) -> tuple[Any, Any]:
    """Return a group's (lower, upper), each None, a float or a tensor."""
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError("`bounds` must be a pair (lower, upper) of numbers, tensors or None.")
    lower, upper = (_limit(side) for side in bounds)
    low, high = (
        torch.as_tensor(default if side is None else side, dtype=torch.float64, device="cpu")
        for side, default in ((lower, -math.inf), (upper, math.inf))
    )
    for parameter in parameters:
        try:
            low.expand(parameter.shape), high.expand(parameter.shape)
        except RuntimeError:
            raise ValueError(
                f"`bounds` of shapes {tuple(low.shape)} and {tuple(high.shape)} do not fit a "
                f"parameter of shape {tuple(parameter.shape)}. Give it a group of its own."
            ) from None
    if not bool(((low <= high) & (low < math.inf) & (high > -math.inf)).all()):
        raise ValueError("`bounds` leave no room: a lower bound is above its upper bound, or NaN.")
    return lower, upper


def _limit(side: Any) -> Any:
    if side is None:
        return None
    tensor = side.detach() if isinstance(side, Tensor) else torch.tensor(side, dtype=torch.float64)
    return tensor if tensor.ndim else float(tensor)
