"""A curvature model's state as tensors and plain values, for `state_dict`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from osculate.arrays.torch_space import TorchPairs, UpdatedMatrix
from osculate.steps.model import Model


def remember(part: Any) -> dict[str, Any]:
    """Return the numbers that a model holds, without its links to the problem."""
    if isinstance(part, TorchPairs):
        rows, tables = part.rows[: 2 * part.stored].clone(), torch.from_numpy(part.tables)
        counts = {"stored": part.stored, "fresh": part.fresh}
        return {"rows": rows, "tables": tables, "least_gamma": float(part.least_gamma)} | counts
    memory: dict[str, Any] = {}
    for name, value in vars(part).items():
        if isinstance(value, TorchPairs | UpdatedMatrix):
            memory[name] = remember(value)
        elif value is None or isinstance(value, Tensor | int):
            memory[name] = value
        elif isinstance(value, float):
            memory[name] = float(value)  # NumPy's floats do not load with weights_only=True.
    return memory


def recall(part: Model | TorchPairs | UpdatedMatrix, memory: dict[str, Any], like: Tensor) -> None:
    """Put back what `remember` returned, on the device of `like`."""
    if isinstance(part, TorchPairs):
        part.tables = np.array(memory["tables"].cpu().numpy(), float)
        part.capacity = part.tables.shape[1]  # The default may differ between releases.
        part.rows = part.rows.new_empty(2 * part.capacity, len(like))
        part.rows[: len(memory["rows"])] = memory["rows"]
        part.stored, part.fresh = memory["stored"], memory["fresh"]
        part.least_gamma = memory["least_gamma"]
        return
    if memory and (missing := remember(part).keys() - memory.keys()):
        raise ValueError(f"The saved state lacks {', '.join(sorted(missing))}.")
    for name in memory.keys() & vars(part).keys():  # Another release may have saved others.
        value = memory[name]
        if isinstance(value, dict):
            recall(getattr(part, name), value, like)
        else:
            setattr(part, name, value.to(like) if isinstance(value, Tensor) else value)
