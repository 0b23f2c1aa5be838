"""The losses that `HessianFree` knows, and their curvature in the network's outputs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor

from osculate.derivatives.torch_passes import pull_back
from osculate.problems.inputs import choice
from osculate.torch.ranks import Ranks

# The class that `cross_entropy` leaves out of its mean.
IGNORED = -100
# The hash of `_scramble` works modulo this prime. Any large, unrelated factors would do.
PRIME, DIGIT_FACTOR, COLUMN_FACTOR, SEED_FACTOR = 2**31 - 1, 48_271, 69_621_331, 987_654_323
ROUND_OFFSET = 16_807
UNSTABLE_BITS = 7  # The last of a float32, which the order of a sum may change.


def _squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    if outputs.shape != targets.shape:  # torch would broadcast them into a different loss.
        raise ValueError(
            f"The outputs have shape {tuple(outputs.shape)} and the targets "
            f"{tuple(targets.shape)}: loss='mse' needs them alike."
        )
    return functional.mse_loss(outputs, targets.to(outputs.dtype))


def _binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype))


NAMED: dict[str, Any] = {
    "mse": _squared_error,
    "cross_entropy": functional.cross_entropy,
    "binary_cross_entropy": _binary_cross_entropy,
    "residuals": None,
}
Loss = str | Callable[..., Tensor]


def checked_loss(loss: Any) -> Loss:
    if isinstance(loss, type):
        raise TypeError(f"`loss` must be a name or a function: pass `{loss.__name__}()`.")
    if callable(loss):
        return loss
    name = loss.lower().replace("-", "_") if isinstance(loss, str) else loss
    return choice(
        {"ce": "cross_entropy", "bce": "binary_cross_entropy"}.get(name, name), NAMED, "loss"
    )


def residual_blocks(result: Any) -> list[Tensor]:
    """Return what a closure gave as real tensors of at least one dimension."""
    blocks = list(result) if isinstance(result, tuple | list) else [result]
    for block in blocks or [result]:
        if not isinstance(block, Tensor) or not (block.is_floating_point() or block.is_complex()):
            what = block.dtype if isinstance(block, Tensor) else type(block).__name__
            raise TypeError(
                "The closure must return residuals, such as `model(x) - y`: a floating-point "
                f"tensor or a tuple of them, not {what}."
            )
    if isinstance(result, Tensor) and not result.ndim:
        raise TypeError(
            "The closure returned one number, like a loss. It must return the residuals, such as "
            "`model(x) - y`, and not call `backward`. A lone residual needs the shape (1,)."
        )
    blocks = [torch.atleast_1d(block) for block in blocks]
    return [torch.view_as_real(b.resolve_conj()) if b.is_complex() else b for b in blocks]


def _require_outputs_and_targets(loss: Loss, result: Any) -> None:
    """A function of the caller's may take further targets, of any type."""
    is_sequence = isinstance(result, tuple | list)
    if is_sequence and len(result) > 1 and isinstance(result[0], Tensor):
        is_pair = len(result) == 2 and isinstance(result[1], Tensor)
        if is_pair or callable(loss):
            return
    kinds = ", ".join(type(part).__name__ for part in (result if is_sequence else [result]))
    raise TypeError(
        "The closure must return two tensors (outputs, targets), such as `(model(x), y)`, and not "
        f"call `backward`; it returned ({kinds})."
    )


class Batch:
    """What one call of a closure gave: outputs, and the loss as a function of them."""

    def __init__(self, loss: Loss, result: Any) -> None:
        self.loss = loss
        if loss == "residuals":
            self.outputs, self.targets = residual_blocks(result), []
        else:
            _require_outputs_and_targets(loss, result)
            self.outputs, self.targets = [result[0]], list(result[1:])
        self.weights = [1.0] * len(self.outputs)

    def weigh(self, ranks: Ranks, whole: list[int] | None = None) -> list[int]:
        """Weight the loss so that its sum over the ranks stands for all of the data.

        A sum of squares is scaled up to `whole` terms. Return the terms of each output.
        """
        counts = [output.numel() for output in self.outputs]
        is_labelled = self.loss == "cross_entropy" and not self.targets[0].is_floating_point()
        if is_labelled and ranks.count > 1:
            counts = [int((self.targets[0] != IGNORED).sum())]
        totals = ranks.totals(counts, self.outputs[0].device)
        if self.loss != "residuals":
            self.weights = [counts[0] / totals[0] if totals[0] else 1.0]
        elif whole is not None:
            if len(whole) != len(totals):
                raise ValueError(
                    "`curvature` must return as many blocks of residuals as the closure."
                )
            self.weights = [terms / max(own, 1) for terms, own in zip(whole, totals, strict=True)]
        return totals

    def total(self, ranks: Ranks) -> Tensor:
        """Return the loss on the data of all ranks."""
        self.weigh(ranks)
        return ranks.sum(self.value().detach())

    def value(self, outputs: list[Tensor] | None = None) -> Tensor:
        """Return the loss, for these outputs or for stand-ins."""
        outputs = self.outputs if outputs is None else outputs
        if self.loss == "residuals":
            pairs = zip(self.weights, outputs, strict=True)
            squares = [(w * block.square().sum()).to(outputs[0].device) for w, block in pairs]
            return torch.stack(squares).sum()
        if not self.weights[0]:  # This rank has no samples, and their mean would be NaN.
            return (0 * outputs[0]).square().sum()
        function = self.loss if callable(self.loss) else NAMED[self.loss]
        value = function(outputs[0], *self.targets)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ValueError("`loss` must return a tensor of one number: the mean over the batch.")
        return value.reshape(()) * self.weights[0]


class OutputCurvature:
    """The Hessian H of a batch's loss by its outputs."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self.device = device  # Of the noise. A product stays on the device of its vector.
        self.outputs = [output.detach().requires_grad_() for output in batch.outputs]
        with torch.enable_grad():
            value = batch.value(self.outputs)
            self.slopes = torch.autograd.grad(value, self.outputs, create_graph=True)

    def multiply(self, vectors: list[Tensor]) -> list[Tensor]:
        moved = [v.to(output.device) for v, output in zip(vectors, self.outputs, strict=True)]
        pairs = zip(vectors, pull_back(self.slopes, self.outputs, moved), strict=True)
        return [0 * v if image is None else image.to(v.device) for v, image in pairs]

    def sample(self, seed: int) -> list[Tensor]:
        """Return noise with about H's covariance: each sample's is in its range, with its trace."""
        noises = [_scramble(output, seed).to(self.device) for output in self.outputs]
        samples = []
        for noise, image in zip(noises, self.multiply(noises), strict=True):
            rows = image.reshape(len(image) if image.ndim and image.numel() else 1, -1)
            trace = (rows * noise.reshape(rows.shape)).sum(1, keepdim=True).abs()
            unit = (rows / rows.abs().sum(1, keepdim=True)).nan_to_num(0.0)
            samples.append((functional.normalize(unit, dim=1) * trace.sqrt()).view(image.shape))
        return samples


def _scramble(output: Tensor, seed: int) -> Tensor:
    """Return noise of unit variance, hashed from the leading digits of each entry.

    Unlike a generator's, it does not depend on how the samples are ordered or shared among ranks.
    """
    digits = (output.detach().float().contiguous().view(torch.int32) >> UNSTABLE_BITS).long()
    columns = torch.arange(output.shape[1:].numel(), device=output.device).view(output.shape[1:])
    keys = DIGIT_FACTOR * digits + (COLUMN_FACTOR * columns + SEED_FACTOR * (seed + 1) % PRIME)
    for _ in range(2):
        keys = keys % PRIME
        keys = keys * (keys + ROUND_OFFSET)
    return (((keys % PRIME).float() / PRIME - 0.5) * 12**0.5).to(output.dtype)
