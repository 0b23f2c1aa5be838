"""A curvature model's state as tensors and plain values, under the keys of its `SAVED` table.

Its table `LATER`, if it has one, holds the keys that a state from an earlier release may lack.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from osculate.arrays.torch_space import TorchPairs, UpdatedMatrix
from osculate.steps.model import Model
from osculate.torch.secant_kronecker import SecantKronecker


def remember(part: Model | UpdatedMatrix) -> dict[str, Any]:
    table = part.SAVED | getattr(part, "LATER", {})
    return {key: _plain(getattr(part, attribute)) for key, attribute in table.items()}


def recall(part: Model | UpdatedMatrix, memory: dict[str, Any], like: Tensor) -> None:
    """Put back what `remember` returned, on the device of `like`. Other keys are ignored."""
    if missing := part.SAVED.keys() - memory.keys():
        raise ValueError(f"The saved state lacks {', '.join(sorted(missing))}.")
    for key, attribute in (part.SAVED | getattr(part, "LATER", {})).items():
        if key not in memory:
            continue
        held, value = getattr(part, attribute), memory[key]
        if isinstance(held, TorchPairs):
            _recall_pairs(held, value)
        elif isinstance(held, SecantKronecker):
            held.recall(value, like)
        elif isinstance(held, UpdatedMatrix):
            recall(held, value, like)
        else:
            setattr(part, attribute, value.to(like) if isinstance(value, Tensor) else value)


def _plain(value: Any) -> Any:
    if isinstance(value, TorchPairs):
        return _remember_pairs(value)
    if isinstance(value, UpdatedMatrix):
        return remember(value)
    if isinstance(value, SecantKronecker):
        return value.remember()
    # NumPy's scalars do not load with weights_only=True.
    return value.item() if isinstance(value, np.generic) else value


def _remember_pairs(pairs: TorchPairs) -> dict[str, Any]:
    return {
        "rows": pairs.rows[: 2 * pairs.stored],
        "tables": torch.from_numpy(pairs.tables),
        "least_gamma": float(pairs.least_gamma),
        "stored": pairs.stored,
        "fresh": pairs.fresh,
    }


def _recall_pairs(pairs: TorchPairs, memory: dict[str, Any]) -> None:
    pairs.tables = np.array(memory["tables"].cpu().numpy(), float)
    pairs.capacity = pairs.tables.shape[1]  # The default may differ between releases.
    pairs.rows = pairs.rows.new_empty(2 * pairs.capacity, pairs.rows.shape[1])
    pairs.rows[: len(memory["rows"])] = memory["rows"]
    pairs.stored, pairs.fresh = memory["stored"], memory["fresh"]
    pairs.least_gamma = memory["least_gamma"]
