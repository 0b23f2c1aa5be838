"""A closure that calls `backward`, with its bounds, as a problem for the solvers."""

import math
from typing import Any

import torch
from torch import Tensor

from osculate.arrays.space import Vector
from osculate.arrays.torch_layout import Layout
from osculate.arrays.torch_space import TorchSpace, widest_float
from osculate.problems.bounds import Box
from osculate.problems.problem import Point, Problem
from osculate.torch.ranks import Ranks
from osculate.torch.replay import Replay

SCALAR_SHAPES = ((), (1,), (1, 1))


class ClosureProblem(Problem):
    """Vectors are float64 whatever the parameters are, so no product of gradients underflows."""

    space: TorchSpace
    closure: Replay
    ranks: Ranks

    def __init__(self, layout: Layout) -> None:
        space = TorchSpace(layout.device, widest_float(layout.device), layout.epsilon)
        super().__init__(space, None)
        self.layout = layout
        # One unit for all weights: a weight that starts small has no less far to go.
        self.lengths = torch.ones(layout.size, dtype=space.dtype, device=space.device)
        self.latest: Point | None = None

    def begin(self) -> tuple[Any, Point | None]:
        """Evaluate where the parameters are; return the closure's result too."""
        self.evaluations, self.best, self.lowest, self.latest = 0, None, math.inf, None
        x = self.layout.read(self.space.dtype)
        if self.box is not None:
            x = self.box.clip(x)
            self.layout.write(x)
        loss = self._call()
        no_gradient = all(parameter.grad is None for parameter in self.layout.tensors)
        if loss is None and no_gradient:  # Lightning's way to skip a batch.
            return None, None
        if no_gradient:
            raise ValueError(
                "The closure left no gradient on any parameter: it must call `loss.backward()`, "
                "and the loss must depend on the optimizer's parameters."
            )
        start = self._collect(x, loss)
        return _like(loss, start.value) if self.ranks.count > 1 else loss, start

    def promise(self, point: Point, gradient: Tensor) -> float:
        """Return what a step along `gradient` should gain, by the curvature that one call finds."""
        steepness, size = float(gradient.norm()), float(point.x.norm()) or 1.0
        length = math.sqrt(self.precision) * size
        probe = self.evaluate(self.inside(point.x - gradient / steepness * length))
        step, most = probe.x - point.x, steepness * size  # The latter for a move as long as x.
        if not math.isfinite(probe.value):
            return most
        slope, curvature = (
            self.space.dot(step, v) for v in (gradient, probe.gradient - point.gradient)
        )
        return min(0.5 * slope / curvature * slope, most) if curvature > 0 else most

    def compute(self, x: Vector, ceiling: float) -> Point:
        self.latest = None
        self.layout.write(x)
        if self.precision > torch.finfo(x.dtype).eps:  # Learn from the step that was really taken.
            x = self.layout.read(x.dtype)
        return self._collect(x, self._call())

    def _call(self) -> Any:
        self.evaluations += 1
        for parameter in self.layout.tensors:
            parameter.grad = None
        with torch.enable_grad():
            return self.closure()

    def _collect(self, x: Tensor, loss: Any) -> Point:
        if not isinstance(loss, float | int) and getattr(loss, "shape", (0,)) not in SCALAR_SHAPES:
            shape = f" of shape {tuple(loss.shape)}" if hasattr(loss, "shape") else ""
            raise ValueError(
                f"The closure must return the loss, one number, not {type(loss).__name__}{shape}."
            )
        gradient = self.layout.join([p.grad for p in self.layout.tensors], x.dtype)
        if self.ranks.count > 1:  # The mean, which DistributedDataParallel's own leaves as it is.
            total = torch.as_tensor(loss, dtype=x.dtype, device=x.device).reshape(1)
            both = self.ranks.mean(torch.cat((gradient, total)))
            gradient, loss = both[:-1], both[-1]
        self.latest = Point(x, float(loss), gradient)
        return self.latest

    def set_bounds(self, trained: list[tuple[dict[str, Any], Tensor]]) -> None:
        if all(group["bounds"] is None for group, _ in trained):
            self.box = None
            return
        sides = [
            torch.cat([self._side(group["bounds"], p, side) for group, p in trained])
            for side in (0, 1)
        ]
        self.box = Box(self.space, *self.layout.round_inward(*sides))

    def _side(self, bounds: Any, parameter: Tensor, side: int) -> Tensor:
        limit = None if bounds is None else bounds[side]
        limit = (-math.inf, math.inf)[side] if limit is None else limit
        limit = self.space.from_host(limit).expand(parameter.shape).reshape(-1)
        return limit.repeat_interleave(2) if parameter.is_complex() else limit


def mean_loss(loss: Any, ranks: Ranks, device: torch.device) -> Any:
    """Return the mean over the ranks of what a closure returned."""
    if ranks.count == 1 or loss is None:
        return loss
    local = torch.as_tensor(loss, dtype=widest_float(device), device=device).detach().clone()
    return _like(loss, float(ranks.mean(local.reshape(1))))


def _like(loss: Any, value: float) -> Any:
    return torch.full_like(loss, value) if isinstance(loss, Tensor) else value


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
