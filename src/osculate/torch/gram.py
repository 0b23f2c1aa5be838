"""The normal equations of a network's residuals, in whichever form is smaller."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from osculate.problems.inputs import require_memory
from osculate.torch.decay import WeightDecay
from osculate.torch.jacobian import BlockJacobian, Piece
from osculate.torch.ranks import Ranks

# Entries of the Jacobian that exist at one time.
CHUNK = 2**19
# The fewest rows or columns in a chunk, below which a product runs at the speed of memory.
FEWEST = 256
# Rows of the Gram matrix in one product. torch has no `syrk`; panels skip most of one triangle.
PANEL = 96
MAX_PANELS = 8  # These skip 7/8 of that triangle, and more would make each product slower.
MATRIX_COPIES = 3.0  # The matrix, its factor, and the last factor while the next is found.


class Gram:
    """JᵀJ (the primal form), or JJᵀ (the dual) where there are fewer residuals than parameters.

    The step for residuals r is -(JᵀJ + λ)⁻¹Jᵀr = -Jᵀ(JJᵀ + λ)⁻¹r. In both forms it is
    `to_step(-solve(to_side(r)))`.

    A weight decay adds a diagonal D to λ. With μ the least entry of λ + D and W = (λ + D)/μ, the
    dual form is then -W⁻¹Jᵀ(JW⁻¹Jᵀ + μ)⁻¹r, so each rate of decay needs its own part of JJᵀ.
    """

    def __init__(self, blocks: list[BlockJacobian], ranks: Ranks, decay: WeightDecay) -> None:
        self.blocks, self.ranks, self.layout = blocks, ranks, blocks[0].layout
        self.heights = [block.samples * block.outputs for block in blocks]
        self.counts = ranks.counts(sum(self.heights), self.layout.device)
        self.dual = sum(self.counts) < self.layout.size
        size = min(sum(self.counts), self.layout.size)
        rates = sorted(set(decay.rates)) if self.dual else [0.0]
        if self.layout.device.type == "cpu":
            what = f"LevenbergMarquardt's matrix of order {size:,}"
            copies = MATRIX_COPIES + (len(rates) if len(rates) > 1 else 0)
            require_memory(copies * size * size, what, "Use smaller batches, or HessianFree.")
        self.parts: dict[float, Tensor] = {}  # By rate of decay.
        for rate in rates:
            self.matrix = torch.zeros(size, size, dtype=blocks[0].dtype, device=self.layout.device)
            places = [place for place, own in enumerate(decay.rates) if own == rate]
            for chunk in self._column_chunks(places) if self.dual else self._row_chunks():
                self._add(chunk)
            self.parts[rate] = self.matrix = self.matrix if self.dual else ranks.sum(self.matrix)
        self.diagonal = self.matrix.diagonal().clone()
        self.trace = torch.stack([part.trace() for part in self.parts.values()]).sum()
        self.decay = decay.diagonal(self.matrix.dtype)

    def _add(self, chunk: Tensor) -> None:
        """Add chunkᵀ·chunk to the upper triangle, the only one that `factor` reads."""
        size = len(self.matrix)
        height = max(PANEL, size // MAX_PANELS)
        for start in range(0, size, height):
            rows = slice(start, start + height)
            self.matrix[rows, start:].addmm_(chunk[:, rows].T, chunk[:, start:])

    def _row_chunks(self) -> Iterator[Tensor]:
        layout = self.layout
        for block in self.blocks:
            if not any(block.pieces):
                continue
            most = max(max(CHUNK // layout.size, FEWEST) // block.outputs, 1)
            count = math.ceil(block.samples / math.ceil(block.samples / most))
            for start in range(0, block.samples, count):
                rows = min(count, block.samples - start) * block.outputs
                chunk = self.matrix.new_empty(layout.size, rows)
                for piece, out in zip(block.pieces, chunk.split(layout.sizes), strict=True):
                    if piece is None:
                        out.zero_()
                    else:
                        piece.expand(out, slice(start, start + count))
                yield chunk.T

    def _column_chunks(self, places: list[int]) -> Iterator[Tensor]:
        most = max(CHUNK // len(self.matrix), FEWEST)
        for place in places:
            size, shape = self.layout.sizes[place], self.layout.shapes[place]
            pieces = [block.pieces[place] for block in self.blocks]
            if self.ranks.count == 1 and self._add_factored(pieces):
                continue
            width = size // shape[0] if shape else 1  # Chunks hold whole rows of a weight.
            count = max(most // width, 1) * width
            for start in range(0, size, count):
                stop = min(start + count, size)
                chunk = self.matrix.new_zeros(stop - start, sum(self.heights))
                for piece, out in zip(pieces, chunk.split(self.heights, 1), strict=True):
                    if piece is not None:
                        unit = 1 if piece.right is None else width
                        piece.expand(out, units=slice(start // unit, stop // unit))
                yield self.ranks.gather(chunk.T, self.counts).T

    def _add_factored(self, pieces: list[Piece | None]) -> bool:
        """For a weight that each sample meets once, JJᵀ is an entrywise product of two others."""
        lefts, rights = [], []
        for piece in pieces:
            if piece is None or piece.right is None or len(piece.left) > 1:
                return False
            lefts.append(piece.left[0].flatten(1))
            rights.append(piece.right[0].repeat(1, piece.left.shape[2]))
        left, right = torch.cat(lefts, 1), torch.cat(rights, 1)
        height = max(CHUNK // len(self.matrix), PANEL)
        for start in range(0, len(self.matrix), height):
            rows = slice(start, start + height)
            self.matrix[rows, start:].addcmul_(
                *(m[:, rows].T @ m[:, start:] for m in (left, right))
            )
        return True

    def factor(self, shift: float) -> bool:
        """Factor the matrix for λ = `shift`; say whether it is positive definite."""
        self.shifts, self.least = shift + self.decay, shift + min(self.parts)  # λ + D, and μ.
        if len(self.parts) > 1:
            self.matrix = torch.zeros_like(self.matrix)
            for rate, part in self.parts.items():
                self.matrix.add_(part, alpha=self.least / (shift + rate))
            self.diagonal = self.matrix.diagonal()
        added = self.least if self.dual else self.shifts
        torch.add(self.diagonal, added, out=self.matrix.diagonal())
        self.r_factor, failure = torch.linalg.cholesky_ex(self.matrix, upper=True)
        return not bool(failure)

    def solve(self, side: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self.r_factor.T, side[:, None], upper=False)
        return torch.linalg.solve_triangular(self.r_factor, half, upper=True)[:, 0]

    def pull_back(self, residuals: Tensor) -> Tensor:
        """Return Jᵀr over all ranks, given this rank's r."""
        parts = zip(self.blocks, residuals.split(self.heights), strict=True)
        return self.ranks.sum(torch.stack([block.pull_back(part) for block, part in parts]).sum(0))

    def push_forward(self, vector: Tensor) -> Tensor:
        """Return this rank's rows of Jv."""
        return torch.cat([block.push_forward(vector) for block in self.blocks])

    def to_side(self, residuals: Tensor) -> Tensor:
        return self.ranks.gather(residuals, self.counts) if self.dual else self.pull_back(residuals)

    def to_step(self, solution: Tensor) -> Tensor:
        if not self.dual:
            return solution
        step = self.pull_back(solution[self.ranks.own(self.counts)])
        return step if len(self.parts) == 1 else step * (self.least / self.shifts)
