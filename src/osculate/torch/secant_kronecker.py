"""A Kronecker-factored estimate of the Hessian from gradients alone, with no view of the model.

Over conjugate steps s with changes of gradient y, the Hessian is Σ yyᵀ/sᵀy. A few steps give too
little of that sum, but enough to fit L ⊗ R to each parameter: the covariances of the rows and of
the columns of its y. Each is fitted with the other held, as for a matrix normal distribution.
"""

import math
from typing import Any

import torch
from torch import Tensor

from osculate.arrays.torch_layout import Layout

# The weight of fit k in the running means is LAG/(k + LAG + 1), or at least RECENCY. The first fits
# must soon forget the identity; later ones gain from the mean of more steps.
LAG, RECENCY = 3, 0.1
# A side of a parameter gets a full factor if it is this narrow; or up to the second width, if the
# factor has at most so many times the parameter's entries. Any other gets a single number.
NARROW, WIDEST, MOST_ENTRIES = 128, 512, 4
# Added to the factors, whose product has a mean diagonal of 1. It limits the steps along directions
# that the gradient never shows, such as a dead unit's.
RIDGE = 1e-9


class SecantKronecker:
    """The factors, fitted anew after each `period` steps. `self * vector` applies their inverse."""

    def __init__(self, layout: Layout, like: Tensor, period: int) -> None:
        self.sizes, self.period = layout.sizes, period
        self.shapes = [
            (shape[0], size // shape[0]) if shape else (1, 1)
            for shape, size in zip(layout.shapes, layout.sizes, strict=True)
        ]
        widths = [[_width(side, math.prod(shape)) for side in shape] for shape in self.shapes]
        self.factors = [[torch.eye(width).to(like) for width in pair] for pair in widths]
        self.inverses = [list(pair) for pair in self.factors]
        self.changes: list[Tensor] = []  # y/√(sᵀy) for this period's steps.
        self.fits = 0

    def remember(self) -> dict[str, Any]:
        matrices = {"factors": self.factors, "inverses": self.inverses}
        return matrices | {"changes": self.changes, "fits": self.fits}

    def recall(self, memory: dict[str, Any], like: Tensor) -> None:
        self.factors, self.inverses = (
            [[side.to(like) for side in pair] for pair in memory[key]]
            for key in ("factors", "inverses")
        )
        self.changes, self.fits = [change.to(like) for change in memory["changes"]], memory["fits"]

    def __mul__(self, vector: Tensor) -> Tensor:
        parts = zip(vector.split_with_sizes(self.sizes), self.shapes, self.inverses, strict=True)
        return torch.cat(
            [
                _by_right(_by_left(left, part.view(shape)), right).view(-1)
                for part, shape, (left, right) in parts
            ]
        )

    def learn(self, change: Tensor, curvature: float) -> Tensor | None:
        """Take in y and sᵀy > 0. If that ends a period, fit the factors and return a γ.

        With P the inverse, γP is as large as the steps suggest: the mean of γyᵀPy/sᵀy is 1.
        """
        self.changes.append(change * curvature**-0.5)
        if len(self.changes) < self.period:
            return None
        changes, self.changes, self.fits = torch.stack(self.changes), [], self.fits + 1
        unit = changes.norm() / math.sqrt(changes.shape[1])
        blocks = changes.div_(unit).split_with_sizes(self.sizes, 1)
        total = sum(self._fit(place, block) for place, block in enumerate(blocks))
        return self.period / (total * unit * unit)

    def _fit(self, place: int, changes: Tensor) -> Tensor:
        """Update one parameter's factors, and return its part of ΣyᵀPy."""
        factors, inverses = self.factors[place], self.inverses[place]
        blocks = changes.reshape(-1, *self.shapes[place])
        share = max(LAG / (self.fits + LAG + 1), RECENCY)
        for side, rows in enumerate((blocks, blocks.mT)):
            whitened = _by_right(rows, inverses[1 - side])
            if len(factors[side]) > 1:
                moment, count = torch.tensordot(whitened, rows, ([0, 2], [0, 2])), rows.shape[2]
            else:
                moment, count = (whitened * rows).sum().view(1, 1), self.sizes[place]
            factors[side] = factor = factors[side].lerp(moment / count, share)
            factor.diagonal().add_(RIDGE * share)
            inverses[side] = torch.linalg.inv_ex(factor).inverse.contiguous()
        return (moment * inverses[1]).sum()

    def add_to(self, matrix: Tensor, weight: Tensor) -> None:
        """Add a multiple of the inverse to a dense matrix, in place."""
        start = 0
        for size, shape, inverses in zip(self.sizes, self.shapes, self.inverses, strict=True):
            block, start = matrix[start : start + size, start : start + size], start + size
            left, right = (
                inverse if len(inverse) == side else inverse * torch.eye(side).to(inverse)
                for inverse, side in zip(inverses, shape, strict=True)
            )
            block.view(*shape, *shape).addcmul_((weight * left)[:, None, :, None], right[:, None])


def _width(side: int, entries: int) -> int:
    is_cheap = side <= NARROW or (side <= WIDEST and side * side <= MOST_ENTRIES * entries)
    return side if is_cheap else 1


def _by_left(factor: Tensor, block: Tensor) -> Tensor:
    return factor @ block if len(factor) > 1 else factor * block


def _by_right(block: Tensor, factor: Tensor) -> Tensor:
    return block @ factor if len(factor) > 1 else block * factor
