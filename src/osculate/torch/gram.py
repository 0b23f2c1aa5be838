"""The normal equations of a network's residuals, in whichever form is smaller."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from osculate.problems.inputs import require_memory
from osculate.torch.decay import WeightDecay
from osculate.torch.jacobian import BlockJacobian, Piece
from osculate.torch.ranks import Ranks

# Entries of the Jacobian that exist at one time: to fit a CPU's cache, or to keep a GPU busy.
CHUNK, DEVICE_CHUNK = 2**19, 2**25
# The fewest rows or columns in a chunk, below which a product runs at the speed of memory.
FEWEST = 256
# Rows of the Gram matrix in one product. torch has no `syrk`; panels skip most of one triangle.
PANEL, DEVICE_PANEL = 96, 1024
MAX_PANELS = 8  # These skip 7/8 of that triangle, and more would make each product slower.
MATRIX_COPIES = 3.0  # The matrix, its factor, and the last factor while the next is found.


class Gram(ABC):
    """The matrix for the step -(JᵀJ + λ + D)⁻¹(Jᵀr + Dx), where D is the weight decay's diagonal.

    A `solution` is that of the form's own equations, from which a correction starts.
    """

    matrix: Tensor
    trace: Tensor  # Of JᵀJ.
    column_squares: Tensor  # The diagonal of JᵀJ.

    def __init__(self, blocks: list[BlockJacobian], ranks: Ranks, decay: WeightDecay) -> None:
        self.blocks, self.ranks, self.decay, self.layout = blocks, ranks, decay, blocks[0].layout
        self.heights = [block.samples * block.outputs for block in blocks]
        self.on_host = self.layout.device.type == "cpu"
        self.chunk, self.panel = (CHUNK, PANEL) if self.on_host else (DEVICE_CHUNK, DEVICE_PANEL)

    @abstractmethod
    def factor(self, shift: float) -> Tensor:
        """Factor the matrix for λ = `shift`; return a number that is 0 if that succeeded."""

    @abstractmethod
    def step(self, residuals: Tensor, gradient: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the solution and the step."""

    @abstractmethod
    def correction(self, residuals: Tensor, solution: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return what to subtract from the solution and the step, given r at the step's end."""

    def pull_back(self, residuals: Tensor) -> Tensor:
        """Return Jᵀr over all ranks, given this rank's r."""
        parts = zip(self.blocks, residuals.split(self.heights), strict=True)
        return self.ranks.sum(torch.stack([block.pull_back(part) for block, part in parts]).sum(0))

    def _require_memory(self, size: int, copies: float) -> None:
        if self.on_host:
            what = f"LevenbergMarquardt's matrix of order {size:,}"
            require_memory(copies * size * size, what, "Use smaller batches, or HessianFree.")

    def _zeros(self, size: int) -> Tensor:
        return torch.zeros(size, size, dtype=self.blocks[0].dtype, device=self.layout.device)

    def _add(self, chunk: Tensor) -> None:
        """Add chunkᵀ·chunk to the upper triangle, the only one that `factor` reads."""
        size = len(self.matrix)
        height = max(self.panel, size // MAX_PANELS)
        for start in range(0, size, height):
            rows = slice(start, start + height)
            self.matrix[rows, start:].addmm_(chunk[:, rows].T, chunk[:, start:])

    def _cholesky(self, diagonal: Tensor, added: Tensor | float) -> Tensor:
        torch.add(diagonal, added, out=self.matrix.diagonal())
        if self.on_host:
            self.r_factor, failure = torch.linalg.cholesky_ex(self.matrix, upper=True)
        else:  # cuSOLVER finds a lower factor in half the time.
            lower, failure = torch.linalg.cholesky_ex(self.matrix.T)
            self.r_factor = lower.T
        return failure

    def _solve(self, side: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self.r_factor.T, side[:, None], upper=False)
        return torch.linalg.solve_triangular(self.r_factor, half, upper=True)[:, 0]


class PrimalGram(Gram):
    """JᵀJ, whose solution is the step itself."""

    def __init__(self, blocks: list[BlockJacobian], ranks: Ranks, decay: WeightDecay) -> None:
        super().__init__(blocks, ranks, decay)
        self._require_memory(self.layout.size, MATRIX_COPIES)
        self.matrix = self._zeros(self.layout.size)
        for chunk in self._row_chunks():
            self._add(chunk)
        self.matrix = ranks.sum(self.matrix)
        self.trace, self.column_squares = self.matrix.trace(), self.matrix.diagonal().clone()

    def _row_chunks(self) -> Iterator[Tensor]:
        layout = self.layout
        for block in self.blocks:
            if not any(block.pieces):
                continue
            most = max(max(self.chunk // layout.size, FEWEST) // block.outputs, 1)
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

    def factor(self, shift: float) -> Tensor:
        self.diagonal_shift = shift + self.decay.diagonal
        return self._cholesky(self.column_squares, self.diagonal_shift)

    def step(self, residuals: Tensor, gradient: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        step = -self._solve(gradient)
        return step, step

    def correction(self, residuals: Tensor, solution: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        side = self.pull_back(residuals) + self.diagonal_shift * solution
        change = self._solve(side + self.decay.gradient(x) if self.decay else side)
        return change, change


class DualGram(Gram):
    """JJᵀ, for fewer residuals than parameters: (JᵀJ + λ)⁻¹Jᵀr = Jᵀ(JJᵀ + λ)⁻¹r.

    With μ the least entry of λ + D and W = (λ + D)/μ, that becomes W⁻¹Jᵀ(JW⁻¹Jᵀ + μ)⁻¹r, so each
    rate of decay needs its own part of JJᵀ.
    """

    def __init__(
        self, blocks: list[BlockJacobian], ranks: Ranks, decay: WeightDecay, counts: list[int]
    ) -> None:
        """`counts` holds each rank's number of residuals."""
        super().__init__(blocks, ranks, decay)
        self.counts, rates = counts, sorted(set(decay.rates))
        self._require_memory(sum(counts), MATRIX_COPIES + (len(rates) if len(rates) > 1 else 0))
        self.parts: dict[float, Tensor] = {}  # By rate of decay.
        for rate in rates:
            self.parts[rate] = self.matrix = self._zeros(sum(counts))
            places = [place for place, own in enumerate(decay.rates) if own == rate]
            for chunk in self._column_chunks(places):
                self._add(chunk)
        self.diagonal = self.matrix.diagonal().clone()
        self.trace = torch.stack([part.trace() for part in self.parts.values()]).sum()
        self.column_squares = ranks.sum(torch.stack([b.column_squares() for b in blocks]).sum(0))

    def _column_chunks(self, places: list[int]) -> Iterator[Tensor]:
        most = max(self.chunk // len(self.matrix), FEWEST)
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
        height = max(self.chunk // len(self.matrix), self.panel)
        for start in range(0, len(self.matrix), height):
            rows = slice(start, start + height)
            self.matrix[rows, start:].addcmul_(
                *(m[:, rows].T @ m[:, start:] for m in (left, right))
            )
        return True

    def factor(self, shift: float) -> Tensor:
        self.diagonal_shift, self.min_shift = shift + self.decay.diagonal, shift + min(self.parts)
        if len(self.parts) > 1:
            self.matrix = torch.zeros_like(self.matrix)
            for rate, part in self.parts.items():
                self.matrix.add_(part, alpha=self.min_shift / (shift + rate))
            self.diagonal = self.matrix.diagonal()
        return self._cholesky(self.diagonal, self.min_shift)

    def step(self, residuals: Tensor, gradient: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.decay:
            solution = -self._solve(self.ranks.gather(residuals, self.counts))
            return solution, self._to_step(solution)
        # The decay alone would shrink x by u = (λ + D)⁻¹Dx. The rest of the step is that for the
        # residuals r - Ju, with no penalty.
        shrink = self.decay.gradient(x) / self.diagonal_shift
        moved = torch.cat([block.push_forward(shrink) for block in self.blocks])
        solution = -self._solve(self.ranks.gather(residuals - moved, self.counts))
        return solution, self._to_step(solution) - shrink

    def correction(self, residuals: Tensor, solution: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        change = self._solve(self.ranks.gather(residuals, self.counts) + self.min_shift * solution)
        return change, self._to_step(change)

    def _to_step(self, solution: Tensor) -> Tensor:
        step = self.pull_back(solution[self.ranks.own(self.counts)])
        return step if len(self.parts) == 1 else step * (self.min_shift / self.diagonal_shift)


def smaller_gram(blocks: list[BlockJacobian], ranks: Ranks, decay: WeightDecay) -> Gram:
    layout = blocks[0].layout
    counts = ranks.counts(sum(block.samples * block.outputs for block in blocks), layout.device)
    if sum(counts) < layout.size:
        return DualGram(blocks, ranks, decay, counts)
    return PrimalGram(blocks, ranks, decay)
