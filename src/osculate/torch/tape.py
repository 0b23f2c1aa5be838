"""Record where a closure multiplies by a weight matrix, since there the Jacobian has a known form.

If a layer computes y = xWᵀ, one sample's gradient by W is the outer product of that sample's
gradient by y with its x. So one backward pass to the layers' outputs serves every sample.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks, get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from osculate.torch.recurrent import UNROLLED
from osculate.torch.uses import Use, is_recurrent, window_of

LINEAR_ARGUMENTS = ("input", "weight", "bias")
CONVOLUTION_ARGUMENTS = (*LINEAR_ARGUMENTS, "stride", "padding", "dilation", "groups")
CONVOLUTIONS = (functional.conv1d, functional.conv2d)
PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
TRANSPOSES = (torch.t, Tensor.t, *(getattr(Tensor, name).__get__ for name in ("T", "mT")))
SUMS = (torch.add, Tensor.add, Tensor.__add__)
JOINS = (torch.cat, torch.concat, torch.concatenate)


class Tape(TorchFunctionMode):
    """Notes the linear and convolutional layers that run, and changes no result.

    A use that it misses makes the factors wrong, so callers check them or only precondition by
    them. Use it within `plain_kernels`.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.places = {id(p): i for i, p in enumerate(parameters) if not p.is_complex()}
        self.uses: list[Use] = []
        self.hooks: list[Any] = []
        self.transposes: dict[Tensor, Tensor] = {}  # The weight that each one is of.
        self.joins: dict[Any, list[Tensor]] = {}  # What each concatenation's node was made of.

    def record(self, closure: Callable[[], Any]) -> Any:
        try:
            with torch.enable_grad(), self:
                return closure()
        finally:
            while self.hooks:  # They hold tensors that hold them, which no collector would free.
                self.hooks.pop().remove()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recording = self.places and torch.is_grad_enabled()
        if func in UNROLLED and not kwargs and not _is_checkpointed():
            return UNROLLED[func](self._linear if recording else functional.linear, *args)
        if not recording:
            return func(*args, **kwargs)
        if func is functional.linear:
            return self._linear(**dict(zip(LINEAR_ARGUMENTS, args, strict=False)), **kwargs)
        binary = len(args) == 2 and not kwargs and all(isinstance(a, Tensor) for a in args)
        if binary and func in PRODUCTS and (output := self._product(*args)) is not None:
            return output
        output = func(*args, **kwargs)
        if binary and func in SUMS:
            self._sum(output, args[1])
        elif func in TRANSPOSES and args and id(args[0]) in self.places:
            self.transposes[output] = args[0]
        elif func in CONVOLUTIONS and output.requires_grad:
            self._convolution(output, dict(zip(CONVOLUTION_ARGUMENTS, args, strict=False)) | kwargs)
        elif func in JOINS and args and output.requires_grad:
            self._join(output, args[0])
        return output

    def _join(self, output: Tensor, parts: Sequence[Tensor]) -> None:
        if _is_plain(output) and all(part.shape[1:] == output.shape[1:] for part in parts):
            # Copies, since the closure may go on to overwrite the parts.
            self.joins[output.grad_fn] = [
                p.to(output.dtype, copy=True) for p in self.separate(parts)
            ]

    def separate(self, blocks: Sequence[Tensor]) -> list[Tensor]:
        """Undo concatenations along the first dimension, whose parts may share their samples."""
        found = []
        for block in blocks:
            parts = self.joins.get(block.grad_fn)
            found += [block] if parts is None else parts
        return found

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        places = self.places.get(id(weight)), self.places.get(id(bias))
        if places == (None, None) or weight.ndim != 2 or not _is_plain(input):
            return functional.linear(input, weight, bias)
        # On a matrix the output is no view, whose node an in-place activation would bypass.
        rows = input.reshape(-1, input.shape[-1])
        output = functional.linear(rows, weight, bias)
        self._note(*places, rows, output, False)
        return output if input.ndim == 2 else output.view(*input.shape[:-1], -1)

    def _note(
        self,
        weight: int | None,
        bias: int | None,
        rows: Tensor,
        output: Tensor,
        transposed: bool,
        forward: bool = True,
    ) -> None:
        """Note a product, and the transposed ones that `create_graph` makes of it.

        `rows` must feed this product alone, so that its gradient is that transposed product.
        """
        use = Use(weight, bias, rows.detach(), get_gradient_edge(output), transposed)
        self.uses.append(use)
        if weight is None or not rows.requires_grad:
            return
        use.source = rows if forward else None
        arrived: list[Tensor] = []

        def entering(gradient: Tensor | None) -> Tensor | None:
            if gradient is None or not torch.is_grad_enabled():
                return None
            arrived[:] = [gradient.view_as(gradient)]
            return arrived[0]

        def leaving(gradient: Tensor | None) -> None:
            if arrived and gradient is not None and gradient.requires_grad:
                self._note(weight, None, arrived.pop(), gradient, not transposed, forward=False)

        self.hooks += [output.register_hook(entering), rows.register_hook(leaving)]

    def _product(self, input: Tensor, matrix: Tensor) -> Tensor | None:
        """Compute and note `x @ W` or `x @ W.T`. Return None for any other product."""
        if matrix.ndim != 2 or not input.ndim or not _is_plain(input):
            return None
        if matrix in self.transposes:
            return self._linear(input, self.transposes[matrix])
        if id(matrix) not in self.places:
            return None
        rows = input.reshape(-1, input.shape[-1])
        output = rows @ matrix
        self._note(self.places[id(matrix)], None, rows, output, True)
        return output if input.ndim == 2 else output.view(*input.shape[:-1], -1)

    def _sum(self, output: Tensor, bias: Any) -> None:
        place = self.places.get(id(bias))
        if place is None or output.ndim < 2 or not _is_plain(output):
            return
        if bias.shape[-1:] == output.shape[-1:] == (bias.numel(),):
            rows = output.detach().flatten(0, -2)
            self.uses.append(Use(None, place, rows, get_gradient_edge(output)))

    def _convolution(self, output: Tensor, given: dict[str, Any]) -> None:
        places = self.places.get(id(given["weight"])), self.places.get(id(given.get("bias")))
        if places != (None, None) and _is_plain(given["input"]) and (window := window_of(given)):
            inputs = given["input"].detach()
            self.uses.append(Use(*places, inputs, get_gradient_edge(output), False, window))

    def hidden_states(self) -> list[Tensor]:
        """Return what recurrent weights were applied to, in torch's layers or in a loop."""
        by_weight: dict[int | None, list[Use]] = {}
        for use in self.uses:
            by_weight.setdefault(use.weight, []).append(use)
        recurrent = [uses for uses in by_weight.values() if is_recurrent(uses)]
        return [use.source for uses in recurrent for use in uses if use.source is not None]

    def restricted(self, cotangents: list[Any]) -> "Tape":
        """Return the tape of the uses that a backward pass reached."""
        tape = Tape([])
        tape.uses = [use for use, c in zip(self.uses, cotangents, strict=True) if c is not None]
        return tape

    def cotangents(
        self, outputs: Sequence[Tensor], weights: Sequence[Tensor], extra: Sequence[Tensor] = ()
    ) -> list[Any]:
        """Return the gradient of Σ weights·outputs by each use's output, then by `extra`."""
        targets: list[Any] = [*(use.output for use in self.uses), *extra]
        if not targets:
            return []
        return list(
            torch.autograd.grad(outputs, targets, weights, retain_graph=True, allow_unused=True)
        )


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Pick the kernels that can be differentiated twice, which compiled and fused ones cannot.

    It must cover the backward passes too, in which a checkpoint runs its layers again.
    """
    with torch.compiler.set_stance("force_eager"), sdpa_kernel(SDPBackend.MATH):
        yield


def rerun(closure: Callable[[], Any]) -> Any:
    """Call a closure on the kernels that a tape picks, since others may draw another dropout.

    Gradients stay enabled, for a closure that differentiates by its inputs.
    """
    return Tape([]).record(closure)


def _is_checkpointed() -> bool:
    """A checkpoint runs its layers again outside the tape, and needs the same graph both times."""
    try:
        with disable_saved_tensors_hooks("Only a test for such hooks."):
            return False
    except RuntimeError:
        return True


def _is_plain(tensor: Tensor) -> bool:
    """Say whether this is an ordinary tensor with entries, and not one inside `torch.func`."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return False
    return torch.func.debug_unwrap(tensor, recurse=False) is tensor
