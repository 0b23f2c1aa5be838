"""A closure that calls `backward`, with its bounds, as a problem for the solvers."""

import math
from typing import Any

import torch
from torch import Tensor

from osculate.arrays.space import Vector
from osculate.arrays.torch_layout import Layout
from osculate.arrays.torch_space import TorchSpace, widest_float
from osculate.problems.problem import Point, Problem
from osculate.torch.bounds import GroupBounds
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
        self.layout, self.bounds = layout, GroupBounds(layout, space)
        # One unit for all weights: a weight that starts small has no less far to go.
        self.lengths = torch.ones(layout.size, dtype=space.dtype, device=space.device)
        self.latest: Point | None = None
        # Whether this looks like a network, whose weight matrices multiply one another.
        self.is_layered = sum(tensor.ndim > 1 for tensor in layout.tensors) > 1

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
        return self.ranks.mean_loss(loss, x.device), start

    def compute(self, x: Vector, ceiling: float) -> Point:
        self.latest = None
        self.layout.write(x)
        if self.precision > torch.finfo(x.dtype).eps:  # Learn from the step that was really taken.
            x = self.layout.read(x.dtype)
        return self._collect(x, self._call())

    def settle(self, point: Point) -> None:
        """Leave the parameters and their gradients at `point`, if the last call was elsewhere."""
        if point is not self.latest:
            self.layout.write(point.x)
            gradients = self.layout.split(point.gradient.clone())
            for parameter, gradient in zip(self.layout.tensors, gradients, strict=True):
                parameter.grad = gradient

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
        layout, ranks = self.layout, self.ranks
        # The mean over the ranks, which DistributedDataParallel's own leaves as it is.
        gradient = ranks.mean(layout.join([p.grad for p in layout.tensors], layout.dtype))
        self.latest = Point(x, float(ranks.mean_loss(loss, x.device)), gradient.to(x.dtype))
        return self.latest
