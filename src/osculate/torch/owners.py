"""Which sample each row of a layer belongs to."""

import torch
from torch import Tensor

from osculate.torch.tape import Tape

MAX_PADDING = 8  # Slots for each row and sample. True owners share the rows far more evenly.


def in_order(rows: Tensor, samples: int) -> Tensor | None:
    """Group rows as (sample, use, feature), supposing that each sample has a run of them."""
    return rows.reshape(samples, -1, rows.shape[1]) if len(rows) % samples == 0 else None


class Owners:
    """Groups rows that were concatenated, sliced or reordered on their way to the residuals."""

    def __init__(self, owners: Tensor, samples: int) -> None:
        """`owners` gives each row's sample, or `samples` for a row that has no effect."""
        ordered, self.rows = owners.sort(stable=True)
        used = ordered < samples
        self.owners, self.rows = ordered[used], self.rows[used]
        self.slots = torch.arange(len(self.owners), device=owners.device)
        self.slots -= torch.searchsorted(self.owners, self.owners)
        self.width = int(self.slots.max()) + 1 if len(self.slots) else 1
        # Rows that serve every sample all seem to belong to the middle one.
        slots = self.width * samples
        self.plausible = self.width == 1 or slots <= MAX_PADDING * (len(owners) + samples)

    def __call__(self, rows: Tensor, samples: int) -> Tensor | None:
        if not self.plausible:
            return None
        grouped = rows.new_zeros(samples, self.width, rows.shape[1])
        grouped[self.owners, self.slots] = rows[self.rows]
        return grouped

    @staticmethod
    def trace(block: Tensor, tape: Tape, probe: Tensor, cotangents: list[Tensor]) -> list["Owners"]:
        """Scale each sample's probe by its number, and read that off each row's cotangent."""
        samples, found = len(block), []
        numbers = torch.arange(1, samples + 1, device=block.device, dtype=block.dtype)
        numbered = tape.cotangents([block], [probe * numbers[:, None]])
        for use, *pair in zip(tape.uses, cotangents, numbered, strict=True):
            plain, scaled = (use.rows(cotangent).abs().sum(1) for cotangent in pair)
            owners = (scaled / plain).nan_to_num(1.0).round().clamp(1, samples).long() - 1
            found.append(Owners(torch.where(plain > 0, owners, samples), samples))
        return found
