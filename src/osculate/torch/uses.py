"""A use of a weight by a layer, seen as a product of rows with a matrix."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn import functional


@dataclass
class Use:
    """`weight` and `bias` are places among the trained parameters."""

    weight: int | None
    bias: int | None
    inputs: Tensor
    output: GradientEdge  # Unlike the tensor, this outlives an in-place activation.
    transposed: bool = False  # Whether it is xW, as in a backward pass, rather than xWᵀ.
    window: dict[str, Any] | None = None  # A convolution's arguments for `unfold`.
    source: Tensor | None = None  # `inputs` with its graph, if it depends on the parameters.

    def rows(self, cotangent: Tensor) -> Tensor:
        """Return the gradient by the output, with a row for each vector that met the weight."""
        return (cotangent if self.window is None else cotangent.flatten(2).mT).flatten(0, -2)

    def factors(self, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        """Return rows whose outer products sum to the weight's gradient."""
        left, right = self.rows(cotangent), self.inputs.to(cotangent.dtype)
        if self.window is not None:
            images = right if right.ndim == 4 else right.unsqueeze(2)
            right = functional.unfold(images, **self.window).mT.flatten(0, 1)
        return (right, left) if self.transposed else (left, right)


def is_recurrent(uses: list[Use]) -> bool:
    """Say whether a weight's last input depends on the output of an earlier use of it."""
    sources = [use.source for use in uses if use.source is not None]
    if len(uses) < 2 or not sources:
        return False
    outputs, seen = {use.output.node for use in uses}, set()
    waiting = deque([sources[-1].grad_fn])
    while waiting:
        node = waiting.popleft()
        if node in outputs:
            return True
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return False


def window_of(given: dict[str, Any]) -> dict[str, Any] | None:
    """Translate a convolution's arguments for `unfold`, or return None if it has no match."""
    weight, padding = given["weight"], given.get("padding", 0)
    if given.get("groups", 1) != 1 or given["input"].ndim != weight.ndim:
        return None
    axes = weight.ndim - 2
    kernel, dilation = _pair(weight.shape[2:], axes, 1), _pair(given.get("dilation", 1), axes, 1)
    if isinstance(padding, str):
        spans = [(k - 1) * d * (padding == "same") for k, d in zip(kernel, dilation, strict=True)]
        if any(span % 2 for span in spans):  # `unfold` cannot pad one side more.
            return None
        padding = [span // 2 for span in spans][-axes:]
    stride, padding = _pair(given.get("stride", 1), axes, 1), _pair(padding, axes, 0)
    return {"kernel_size": kernel, "dilation": dilation, "padding": padding, "stride": stride}


def _pair(value: Any, axes: int, fill: int) -> tuple[int, ...]:
    """Spell out a convolution's argument for two axes; a 1-D one gets a first axis of `fill`."""
    values = (value,) if isinstance(value, int) else tuple(value)
    return (fill,) * (2 - axes) + (values * axes)[:axes]
