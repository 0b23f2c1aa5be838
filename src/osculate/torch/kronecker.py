"""A Kronecker-factored preconditioner for the Gauss-Newton matrix (Martens and Grosse 2015).

A layer's block is taken as L ⊗ R: the second moments of the gradients by its outputs, and of its
inputs. A parameter of any other kind of layer gets a multiple of the identity.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from osculate.arrays.torch_layout import Layout
from osculate.torch.checks import not_finite
from osculate.torch.ranks import Ranks
from osculate.torch.tape import Tape

# A factor wider than this keeps its diagonal alone.
WIDEST = 1200
# The weight of the last batch in the running means.
RECENCY = 0.2
# Eigenvectors are dear. They are renewed at each of the first updates, while the means still move
# fast, and then at this period.
EARLY_UPDATES, RENEWAL_PERIOD = 5, 3
# Added to a factor, as a share of its mean eigenvalue. It spares LAPACK the exact zeros of dead
# units, on which it can fail.
RIDGE = 1e-6

Key = tuple[int, int]  # The places of a weight, and of its bias or -1.


class Basis(NamedTuple):
    """Both factors' eigenvectors, or None for a diagonal one; and eigenvalues, which sum to 1."""

    left: Tensor | None
    left_values: Tensor
    right: Tensor | None
    right_values: Tensor
    trace: Tensor


class Kronecker:
    """Running means of the factors, and their eigenvectors, which are renewed less often."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.moments: dict[Key, list[Tensor]] = {}
        self.bases: dict[Key, Basis] = {}
        self.levels = torch.zeros(len(layout.tensors), dtype=layout.dtype, device=layout.device)
        self.updates, self.mean_curvature = 0, 0.0  # The latter is the mean diagonal entry.

    def remember(self) -> dict[str, Any]:
        """Return the state for a checkpoint. The keys are a file format and never change."""
        bases = {key: list(basis) for key, basis in self.bases.items()}
        factors = {"moments": self.moments, "bases": bases}
        return factors | {"levels": self.levels, "updates": self.updates}

    def recall(self, memory: dict[str, Any]) -> None:
        def moved(layers: dict[Key, list[Any]]) -> dict[Key, list[Any]]:
            return {
                key: [part if part is None else part.to(self.levels) for part in parts]
                for key, parts in layers.items()
            }

        self.moments = moved(memory["moments"])
        self.bases = {key: Basis(*parts) for key, parts in moved(memory["bases"]).items()}
        self.levels, self.updates = memory["levels"].to(self.levels), memory["updates"]
        self.mean_curvature = self._mean(self.levels)

    def update(self, tape: Tape, outputs: list[Tensor], noise: list[Tensor], ranks: Ranks) -> None:
        """Take in one batch, by a backward pass of noise that has the loss's curvature."""
        layout, count = self.layout, len(tape.uses)
        live = [i for i, output in enumerate(outputs) if output.requires_grad]
        found = tape.cotangents(
            [outputs[i] for i in live], [noise[i] for i in live], layout.tensors
        )
        squares = layout.join(found[count:], layout.dtype).square().split_with_sizes(layout.sizes)
        share = max(1 / (self.updates + 1), RECENCY)
        levels = self.levels.lerp(ranks.sum(torch.stack([part.mean() for part in squares])), share)
        if not math.isfinite(mean := self._mean(levels)):  # It would stay in the means for good.
            raise not_finite("The curvature")
        self.levels, self.mean_curvature = levels, mean
        moments = self._measure(tape, found[:count])
        if not ranks.agree(list(moments), layout.device):
            moments = {}
        for key, factors in moments.items():
            factors = [ranks.sum(factor) for factor in factors]
            old = self.moments.get(key, factors)
            moments[key] = [torch.lerp(a, b, share) for a, b in zip(old, factors, strict=True)]
        renew = self.updates < EARLY_UPDATES or self.updates % RENEWAL_PERIOD == 0
        if renew or moments.keys() != self.bases.keys():
            self.bases = {key: self._decompose(*factors) for key, factors in moments.items()}
        self.moments, self.updates = moments, self.updates + 1

    def _measure(self, tape: Tape, cotangents: list[Any]) -> dict[Key, list[Tensor]]:
        biases: dict[int, int] = {}
        for use in tape.uses:
            if use.weight is not None and use.bias is not None and use.bias not in biases.values():
                biases.setdefault(use.weight, use.bias)
        moments: dict[Key, list[Tensor]] = {}
        for use, cotangent in zip(tape.uses, cotangents, strict=True):
            if cotangent is None or use.weight is None:
                continue
            left, right = (part.to(self.levels) for part in use.factors(cotangent))
            if use.weight in biases:  # A bias is one more column of the weight.
                right = torch.nn.functional.pad(right, (0, 1), value=float(use.bias is not None))
            # Each row counts on one side by its size on the other, so uses of any scale add up.
            left_size, right_size = (part.square().sum(1, keepdim=True) for part in (left, right))
            factors = [_moment(left, right_size), _moment(right, left_size)]
            key = use.weight, biases.get(use.weight, -1)
            old = moments.get(key)
            moments[key] = factors if old is None else [old[0] + factors[0], old[1] + factors[1]]
        return moments

    def _decompose(self, *factors: Tensor) -> Basis:
        found: list[Any] = []
        for factor in factors:
            trace = factor.diagonal().sum() if factor.ndim == 2 else factor.sum()
            shares = (factor / trace).nan_to_num(0.0, 0.0, 0.0)
            if factor.ndim == 2:
                shares.diagonal().add_(RIDGE / len(shares))
            values, vectors = torch.linalg.eigh(shares) if factor.ndim == 2 else (shares, None)
            found += [vectors, values.clamp_min(0)]
        return Basis._make([*found, trace.nan_to_num(0.0, 0.0, 0.0)])

    def _mean(self, levels: Tensor) -> float:
        pairs = zip(levels.tolist(), self.layout.sizes, strict=True)
        return float(sum(level * size for level, size in pairs) / self.layout.size)

    def damp(self, dampings: list[float]) -> None:
        """Make `apply` invert the approximation with each parameter's damping on its diagonal."""
        self.divisors = {}
        for key, (_, left, _, right, trace) in self.bases.items():
            # Damping each factor, rather than their product, also restrains the directions that
            # are rare on one side alone, which a batch is most likely to have missed.
            root, extra = (trace / (len(left) * len(right))).sqrt(), dampings[key[0]] ** 0.5
            sides = (root * (values * len(values)) + extra for values in (left, right))
            self.divisors[key] = torch.outer(*sides)
        self.scalars = [level + extra for level, extra in zip(self.levels, dampings, strict=True)]

    def apply(self, vector: Tensor) -> Tensor:
        parts: list[Any] = list(vector.split_with_sizes(self.layout.sizes))
        done: set[int] = set()
        for key, (left, values, right, _, _) in self.bases.items():
            weight, bias = key
            block = parts[weight].view(len(values), -1)
            block = block if bias < 0 else torch.cat((block, parts[bias][:, None]), 1)
            block = block if left is None else left.T @ block
            block = (block if right is None else block @ right) / self.divisors[key]
            block = block if left is None else left @ block
            block = block if right is None else block @ right.T
            if bias >= 0:
                block, parts[bias] = block[:, :-1], block[:, -1]
            parts[weight] = block.reshape(-1)
            done.update(key)
        return torch.cat([p if i in done else p / self.scalars[i] for i, p in enumerate(parts)])


def _moment(rows: Tensor, weights: Tensor) -> Tensor:
    weighted = rows * weights
    return weighted.T @ rows if rows.shape[1] <= WIDEST else (weighted * rows).sum(0)
