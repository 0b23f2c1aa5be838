"""Levenberg-Marquardt for networks, on the loop that `least_squares` runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from osculate.arrays.torch_layout import Layout
from osculate.torch.checks import require_number
from osculate.torch.descent import NetworkDescent
from osculate.torch.losses import Batch
from osculate.torch.optimizer import FlatOptimizer
from osculate.torch.status import NO_SLOPE, Status, Verdict
from osculate.torch.tape import plain_kernels, rerun


class LevenbergMarquardt(FlatOptimizer):
    """Damped Gauss-Newton steps on a sum of squares, bent to follow the valley.

    `damping` is the first λ, as a multiple of the mean diagonal entry of JᵀJ. `weight_decay` adds
    half its multiple of ‖weights‖² to the sum of squares.

    >>> line, x = torch.nn.Linear(1, 1), torch.linspace(0, 1, 9)[:, None]
    >>> optimizer = LevenbergMarquardt(line.parameters())
    >>> losses = [optimizer.step(lambda: line(x) - (3 * x - 1)) for _ in range(12)]
    >>> round(line.weight.item(), 3), round(line.bias.item(), 3)
    (3.0, -1.0)
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        damping: float = 1.0,
        weight_decay: float = 0.0,
        distributed: Any = None,
    ) -> None:
        super().__init__(params, {"damping": damping, "weight_decay": weight_decay}, distributed)

    def _check_group(self, group: dict[str, Any]) -> None:
        require_number(group, "damping", 0)
        require_number(group, "weight_decay", 0)

    def _forget(self) -> None:
        self._damping: float | None = None

    def _remember(self) -> dict[str, Any]:
        return {"damping": self._damping}

    def _recall(self, memory: dict[str, Any], layout: Layout) -> None:
        self._damping = memory["damping"]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Tensor:  # type: ignore[override]
        """Take one step, and return the sum of squares before it, without the weight decay.

        `closure` returns the residuals, as a tensor or a tuple of them with the samples along the
        first dimension, and does not call `backward`.
        """
        layout, ranks, replay = self._begin(closure)
        with self._stepping(replay), plain_kernels():
            if layout is None:
                return Batch("residuals", rerun(replay.closure)).total(ranks)
            damping = self.param_groups[0]["damping"] if self._damping is None else self._damping
            # The loop minimizes half of the loss, and so half of the penalty.
            rates = [0.5 * rate for rate in self._decay_rates()]
            descent = NetworkDescent(layout, ranks, replay, damping, rates)
            try:
                verdict = self._advance(descent) if descent.linearize() else NO_SLOPE
            finally:
                layout.write(descent.x)
        self.status = Status(*verdict, descent.iterations, replay.calls, 0, self._damping)
        return descent.loss

    def _advance(self, descent: NetworkDescent) -> Verdict:
        if self._damping is None:
            descent.require_repeatable()
        outcome, self._damping = descent.advance(), descent.damping
        self._progress.note(descent.first_cost - descent.cost > descent.noise())
        return descent.verdict(outcome, self._progress.idle)
