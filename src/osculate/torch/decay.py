"""The penalty ½Σ dᵢxᵢ², whose gradient is what `weight_decay` adds in `torch.optim`."""

import torch
from torch import Tensor

from osculate.arrays.torch_layout import Layout


class WeightDecay:
    """`rates` has one d for each parameter. Where all are zero it is false, and costs nothing."""

    def __init__(self, rates: list[float], layout: Layout, dtype: torch.dtype) -> None:
        self.rates = rates
        self.trace = sum(rate * size for rate, size in zip(rates, layout.sizes, strict=True))
        self.diagonal: Tensor | float = rates[0]  # The Hessian; one number if all share it.
        if len(set(rates)) > 1:
            pairs, device = zip(layout.sizes, rates, strict=True), layout.device
            parts = [torch.full((n,), rate, dtype=dtype, device=device) for n, rate in pairs]
            self.diagonal = torch.cat(parts)

    def __bool__(self) -> bool:
        return self.trace > 0

    def gradient(self, x: Tensor) -> Tensor:
        return self.diagonal * x

    def value(self, x: Tensor) -> Tensor:
        return 0.5 * (self.gradient(x) @ x)

    def rise(self, x: Tensor, step: Tensor) -> Tensor:
        """Return value(x + step) - value(x), without the cancellation."""
        return self.gradient(step) @ (x + 0.5 * step)


def rates_in_use(rates: list[float], used: list[bool]) -> list[float]:
    """As in `torch.optim`, a parameter that has no gradient does not decay."""
    return [rate if is_used else 0.0 for rate, is_used in zip(rates, used, strict=True)]
