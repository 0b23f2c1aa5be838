"""The Jacobian of a block of residuals by a network's parameters, held in factors."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from osculate.arrays.torch_layout import Layout
from osculate.arrays.torch_space import widest_float
from osculate.derivatives.torch_passes import dense_jacobian, noise_like
from osculate.problems.inputs import require_memory
from osculate.torch.owners import Owners, in_order
from osculate.torch.tape import Tape

# A piece must match the probe to this share of the digits. A wrong one matches to none.
MATCHING_DIGITS = 1 / 3


class Piece(NamedTuple):
    """One parameter's columns: J[(k, n), (o, i)] = Σₜ left[t, o, k, n] · right[t, i, n].

    Here n is the sample, k its output, and t a use of the weight. Columns that have no such form
    are `left` alone, with one t and no `right`. Samples come last, so that products vectorize.
    """

    left: Tensor
    right: Tensor | None

    def expand(self, out: Tensor, samples: slice = slice(None), units: slice = slice(None)) -> None:
        """Write the transposed entries for some samples, and some values of o, to `out`."""
        left = self.left[:, units, None, :, samples]
        out = out.view(left.shape[1], -1, *left.shape[3:])
        if self.right is None:
            out.copy_(left[0])
            return
        right = self.right[:, None, :, None, samples]
        torch.mul(left[0], right[0], out=out)
        for use in range(1, len(left)):
            out.addcmul_(left[use], right[use])

    def pull_back(self, weights: Tensor) -> Tensor:
        """Return the transpose times `weights`, which are indexed by (k, n)."""
        if self.right is None:
            return self.left.flatten(2)[0] @ weights.flatten()
        left = self.left * weights
        left = left[:, :, 0] if len(weights) == 1 else left.sum(2)
        return (left @ self.right.mT).sum(0).flatten()

    def column_squares(self) -> Tensor:
        """Return each column's sum of squares, without the cross terms between uses."""
        squared = Piece(self.left.square(), None if self.right is None else self.right.square())
        return squared.pull_back(self.left.new_ones(self.left.shape[2:]))

    def push_forward(self, vector: Tensor) -> Tensor:
        """Return the product with this parameter's part of a vector, indexed by (k, n)."""
        if self.right is None:
            return torch.tensordot(vector, self.left[0], 1)
        moved = vector.view(self.left.shape[1], -1) @ self.right
        return (self.left * moved[:, :, None]).sum((0, 1))


class BlockJacobian:
    """A piece for each parameter, or None where it has no effect.

    The factors come from the tape, by one backward pass for each output of a sample. That is right
    only if samples do not interact and the tape saw every use, so a random product checks each
    parameter's piece. Those that fail are computed the slow, general way.
    """

    def __init__(self, block: Tensor, tape: Tape, layout: Layout) -> None:
        self.layout, self.dtype = layout, widest_float(layout.device)
        self.pieces: list[Piece | None] = [None] * len(layout.tensors)
        self.samples, self.outputs = len(block), block.numel() // max(len(block), 1)
        self.general: list[int] = []  # The places of the parameters that took the slow way.
        if not (block.requires_grad and block.numel()):
            return
        probe = noise_like(block)
        found = tape.cotangents([block], [probe], layout.tensors)
        reached, truths = found[: len(tape.uses)], found[len(tape.uses) :]
        tape = tape.restricted(reached)
        reached = [cotangent for cotangent in reached if cotangent is not None]
        self._unflatten(reached)
        with torch.enable_grad():
            block, probe = (part.reshape(self.samples, self.outputs) for part in (block, probe))
        truth = layout.join(truths, self.dtype).split_with_sizes(layout.sizes)
        wanted = [place for place, part in enumerate(truths) if part is not None]
        if tape.uses and self.outputs < layout.size:
            wanted = self._try(wanted, block, tape, [in_order] * len(tape.uses), probe, truth)
            if any(use.weight in wanted for use in tape.uses):
                owners = Owners.trace(block, tape, probe, reached)
                wanted = self._try(wanted, block, tape, owners, probe, truth)
        if wanted:
            self._compute_generally(wanted, block)

    def _unflatten(self, cotangents: list[Tensor]) -> None:
        """Take residuals that outnumber the rows of every layer for several outputs a sample."""
        heights = {len(cotangent) for cotangent in cotangents}
        rows = heights.pop() if len(heights) == 1 else 0
        if 0 < rows < self.samples and self.samples % rows == 0:
            self.samples, self.outputs = rows, self.outputs * (self.samples // rows)

    def _try(
        self, wanted: list[int], block: Tensor, tape: Tape, groupers: Any, probe: Tensor, truth: Any
    ) -> list[int]:
        """Keep the pieces that pass the probe, and return the places that still lack one."""
        pieces = self._factor(wanted, block, tape, groupers)
        if not pieces:
            return wanted
        weights, epsilon = probe.T.to(self.dtype), self.layout.epsilon
        errors = torch.stack([(p.pull_back(weights) - truth[i]).norm() for i, p in pieces.items()])
        norms = torch.stack([part.norm() for part in truth])
        # The second term admits a derivative that is zero but for rounding.
        allowed = epsilon**MATCHING_DIGITS * norms[list(pieces)] + epsilon * norms.norm()
        for place, passed in zip(pieces, (errors <= allowed).tolist(), strict=True):
            self.pieces[place] = pieces[place] if passed else None
        return [place for place in wanted if self.pieces[place] is None]

    def _factor(
        self, wanted: list[int], block: Tensor, tape: Tape, groupers: Any
    ) -> dict[int, Piece]:
        columns: dict[int, list[Piece]] = {}
        for output in range(self.outputs):
            unit = torch.zeros_like(block)
            unit[:, output] = 1
            terms: dict[int, list[Any]] = {}
            cotangents = tape.cotangents([block], [unit])
            for use, cotangent, group in zip(tape.uses, cotangents, groupers, strict=True):
                left, right = (group(part, self.samples) for part in use.factors(cotangent))
                if left is not None and use.weight in wanted:
                    terms.setdefault(use.weight, []).append((left, right, use.transposed))
                if left is not None and use.bias in wanted:
                    terms.setdefault(use.bias, []).append((left, None, False))
            for place, found in terms.items():
                columns.setdefault(place, []).append(self._combine(found))
        return {
            place: Piece(_join([piece.left for piece in pieces], 2), pieces[0].right)
            for place, pieces in columns.items()
        }

    def _combine(self, terms: list[Any]) -> Piece:
        """Make a piece for one output, from each use's rows, indexed by (n, t, feature)."""
        left = _join([term[0] for term in terms], 1)
        right = None if terms[0][1] is None else _join([term[1] for term in terms], 1)
        if right is None:
            left = left.sum(1, keepdim=True)
        else:
            uses, height, width = left.shape[1], left.shape[2], right.shape[2]
            # Multiply out if that takes less room, or if `right` would differ between outputs.
            varies = self.outputs > 1 and any(term[2] for term in terms)
            if varies or (uses > 1 and uses * (height + width) > height * width):
                left, right = (left.mT @ right).flatten(1)[:, None], None
        return Piece(self._turn(left)[:, :, None], None if right is None else self._turn(right))

    def _turn(self, rows: Tensor) -> Tensor:
        turned = rows.flatten(1).T.contiguous().to(self.layout.device, self.dtype)
        return turned.view(*rows.shape[1:], -1)

    def _compute_generally(self, places: list[int], block: Tensor) -> None:
        part = Layout([self.layout.tensors[place] for place in places])
        part.device = self.layout.device  # Its own first parameter may be on another.
        if block.is_cpu:
            advice = "Use smaller batches, or HessianFree."
            require_memory(
                2.0 * block.numel() * part.size, "The dense part of the Jacobian", advice
            )
        matrix = dense_jacobian(block, part).view(self.samples, self.outputs, -1).permute(2, 1, 0)
        for place, columns in zip(places, matrix.split_with_sizes(part.sizes), strict=True):
            self.pieces[place] = Piece(columns.contiguous().to(self.dtype)[None], None)
        self.general = places

    def arrange(self, block: Tensor) -> Tensor:
        """Return a block's residuals in the order of this Jacobian's rows."""
        return block.reshape(self.samples, self.outputs).T.flatten().to(self.dtype)

    def pull_back(self, residuals: Tensor) -> Tensor:
        weights = residuals.view(self.outputs, self.samples)
        pieces = zip(self.pieces, self.layout.sizes, strict=True)
        return torch.cat(
            [weights.new_zeros(n) if p is None else p.pull_back(weights) for p, n in pieces]
        )

    def column_squares(self) -> Tensor:
        zeros = partial(torch.zeros, dtype=self.dtype, device=self.layout.device)
        pieces = zip(self.pieces, self.layout.sizes, strict=True)
        return torch.cat([zeros(n) if p is None else p.column_squares() for p, n in pieces])

    def push_forward(self, vector: Tensor) -> Tensor:
        image = vector.new_zeros(self.outputs, self.samples)
        for piece, part in zip(self.pieces, vector.split(self.layout.sizes), strict=True):
            if piece is not None:
                image += piece.push_forward(part)
        return image.flatten()


def _join(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
