"""Sums over the processes of `torch.distributed`, which do nothing where there is one process."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from osculate.arrays.torch_space import widest_float


class Ranks:
    """`distributed` is None for every process there is, False for none, or a process group."""

    def __init__(self, distributed: Any) -> None:
        running = dist.is_available() and dist.is_initialized()
        if distributed is True and not running:
            raise RuntimeError("distributed=True needs torch.distributed.init_process_group first.")
        self.group = None if isinstance(distributed, bool) else distributed
        shared = running and distributed is not False
        self.count = dist.get_world_size(self.group) if shared else 1
        self.index = dist.get_rank(self.group) if shared else 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum over the ranks. It may overwrite `tensor`."""
        if self.count > 1:
            tensor = tensor.contiguous()
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def mean(self, tensor: Tensor) -> Tensor:
        return tensor if self.count == 1 else self.sum(tensor).div_(self.count)

    def mean_loss(self, loss: Any, device: torch.device) -> Any:
        """Return the mean of what the ranks' closures returned, as a tensor if it was one."""
        if self.count == 1 or loss is None:
            return loss
        local = torch.as_tensor(loss, dtype=widest_float(device), device=device).detach()
        mean = self.mean(local.reshape(1).clone())
        return mean.view(loss.shape).to(loss) if isinstance(loss, Tensor) else float(mean)

    def totals(self, numbers: Sequence[int], device: torch.device) -> list[int]:
        """Return the sum of each number over the ranks."""
        if self.count == 1:
            return list(numbers)
        return self.sum(torch.tensor(numbers, dtype=torch.int64, device=device)).tolist()

    def on_any(self, flags: Sequence[bool], device: torch.device) -> list[bool]:
        """Say of each flag whether some rank has set it."""
        return [total > 0 for total in self.totals(flags, device)]

    def counts(self, number: int, device: torch.device) -> list[int]:
        """Return every rank's `number`."""
        return self.totals([number * (rank == self.index) for rank in range(self.count)], device)

    def own(self, counts: list[int]) -> slice:
        """Return this rank's rows among those of all."""
        start = sum(counts[: self.index])
        return slice(start, start + counts[self.index])

    def gather(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Return the rows of every rank, in order. Unlike `all_gather`, counts may differ."""
        if self.count == 1:
            return rows
        whole = rows.new_zeros(sum(counts), *rows.shape[1:])
        whole[self.own(counts)] = rows
        return self.sum(whole)

    def require_equal(self, x: Tensor) -> None:
        if self.count == 1:
            return
        extremes = torch.stack((x, -x)).nan_to_num()
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group=self.group)
        if bool((extremes[0] != -extremes[1]).any()):
            raise ValueError(
                "The ranks hold different parameters. Wrap the model in DistributedDataParallel or "
                "seed every rank alike; pass distributed=False if each trains a model of its own."
            )

    def agree(self, numbers: list[tuple[int, ...]], device: torch.device) -> bool:
        """Say whether every rank holds the same numbers. Integers hash alike in every process."""
        return len(set(self.counts(hash(tuple(numbers)), device))) == 1
