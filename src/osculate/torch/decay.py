"""The penalty ½Σ dᵢxᵢ², whose gradient is what `weight_decay` adds in `torch.optim`."""

import math

import torch
from torch import Tensor

from osculate.arrays.torch_layout import Layout


class WeightDecay:
    """`rates` has one d for each parameter. Where all are zero it is false, and costs nothing."""

    def __init__(self, rates: list[float], layout: Layout) -> None:
        if not all(0 <= rate < math.inf for rate in rates):
            raise ValueError("`weight_decay` must be a finite number of at least 0.")
        self.rates, self.layout = rates, layout
        self.trace = sum(rate * size for rate, size in zip(rates, layout.sizes, strict=True))

    def __bool__(self) -> bool:
        return self.trace > 0

    def diagonal(self, dtype: torch.dtype) -> Tensor | float:
        """Return the penalty's Hessian, as one number if all parameters share it."""
        if len(set(self.rates)) == 1:
            return self.rates[0]
        pairs, device = zip(self.layout.sizes, self.rates, strict=True), self.layout.device
        return torch.cat([torch.full((n,), d, dtype=dtype, device=device) for n, d in pairs])
