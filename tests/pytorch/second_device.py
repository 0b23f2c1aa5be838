"""A second device for machines with one: tensors that claim to be on `meta`, yet hold numbers."""

from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

META, CPU = torch.device("meta"), torch.device("cpu")
MAY_MIX = (torch.ops.aten.copy_.default, torch.ops.aten.index.Tensor)


class Elsewhere(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        made = Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=META
        )
        made.held = held
        return made

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("Use these tensors under `SecondDevice`.")


class SecondDevice(TorchDispatchMode):
    """Computes on the CPU, and like CUDA refuses to mix devices except to copy or index."""

    def __enter__(self):
        on_cpu = torch.Generator  # `meta` has no generator.
        self.generators = patch("torch.Generator", lambda device=None: on_cpu())
        self.generators.start()
        return super().__enter__()

    def __exit__(self, *failure):
        self.generators.stop()
        return super().__exit__(*failure)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        away = [isinstance(tensor, Elsewhere) for tensor in tensors]
        if any(away) and not all(away) and func not in MAY_MIX:
            raise RuntimeError(f"{func} expected all tensors to be on the same device.")
        stays_away = any(away) if kwargs.get("device") is None else kwargs["device"] == META
        if kwargs.get("device") == META:
            kwargs["device"] = CPU
        plain, options = tree_map_only(Elsewhere, lambda tensor: tensor.held, (args, kwargs))
        result = func(*plain, **options)
        if tensors and result is plain[0]:  # It worked in place.
            return args[0]
        return tree_map_only(Tensor, Elsewhere, result) if stays_away else result
