"""Hessian-free optimization of networks (Martens 2010; Martens and Sutskever 2012)."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from osculate.arrays.torch_layout import Layout
from osculate.arrays.torch_space import TorchSpace
from osculate.steps.damping import GOOD_GAIN, DampingRule, next_damping, offset_curvature
from osculate.torch.curvature import BatchProblem, Curvature
from osculate.torch.kronecker import Kronecker
from osculate.torch.losses import Batch, Loss, checked_loss
from osculate.torch.optimizer import FlatOptimizer, require_number
from osculate.torch.status import (
    NO_SLOPE,
    PATIENCE,
    RUNNING,
    Status,
    Verdict,
    judge_standstill,
    loss_rounding,
)
from osculate.torch.tape import rerun
from osculate.torch.truncation import Iterate, backtrack, iterates, shorten

# The least damping with a curvature batch, as a share of the mean curvature.
SAMPLED_FLOOR = 1e-5
# In units of the ample damping, under which no step promises more than half of the loss: the first
# λ, and one so large that it may fall as fast as the gain ratio says.
FIRST_DAMPING, EXCESSIVE_DAMPING = 0.1, 10
MAX_GAIN = 0.85  # Otherwise one lucky batch says little: at this gain ratio, λ falls by a third.
# CG's depth starts low, while the model is poor, and grows slowly while its last iterate is best.
FIRST_DEPTH, DEPTH_GROWTH = 2.0, 1.2
# Without a curvature batch it stays above this. Fewer products hardly feel λ, which then falls
# without limit, and they miss the faint directions in which long dependencies lie.
LEAST_DEPTH = 4.0
# There CG also stops at this share of the squared residual: the model is good for no more digits.
FORCING = 0.02
MAX_SOLVES = 10  # For one step. Each at least doubles λ, and the next step goes on from there.
EARLY_STEPS = 20  # The curvature changes fast in these, and later is measured every other step.
ROUNDING = 4  # Of the loss, in units of its last place.


class HessianFree(FlatOptimizer):
    """Newton steps by conjugate gradients on curvature products; no matrix is ever formed.

    `loss` is "mse", "cross_entropy", "binary_cross_entropy", "residuals", or a function of
    (outputs, targets) that is convex in the outputs and a mean over the batch. `hessian` asks for
    the true Hessian in place of the Gauss-Newton matrix. `damping` is the first λ, and `max_cg`
    limits the products of a step. `weight_decay` adds half its multiple of ‖weights‖² to the loss.

    >>> line, x = torch.nn.Linear(1, 1), torch.linspace(0, 1, 9)[:, None]
    >>> optimizer = HessianFree(line.parameters(), loss="mse")
    >>> losses = [optimizer.step(lambda: (line(x), 3 * x - 1)) for _ in range(20)]
    >>> round(line.weight.item(), 3), round(line.bias.item(), 3)
    (3.0, -1.0)
    """

    def __init__(
        self,
        params: ParamsT,
        loss: Loss = "mse",
        *,
        hessian: bool = False,
        damping: float | None = None,
        max_cg: int = 250,
        weight_decay: float = 0.0,
        distributed: Any = None,
    ) -> None:
        self._loss = checked_loss(loss)  # Not among the settings, since a function cannot be saved.
        defaults = {"hessian": bool(hessian), "damping": damping, "max_cg": max_cg}
        super().__init__(params, defaults | {"weight_decay": weight_decay}, distributed)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_loss": self._loss}

    def _check_group(self, group: dict[str, Any]) -> None:
        require_number(group, "damping", 0, optional=True)
        require_number(group, "max_cg", 1, whole=True)
        require_number(group, "weight_decay", 0)

    def _forget(self) -> None:
        self._kronecker: Kronecker | None = None
        self._guess: Tensor | None = None  # The last step, from which CG starts.
        self._damping, self._depth, self._steps = math.nan, FIRST_DEPTH, 0
        self._idle = 0  # Steps in a row that gained no more than rounding.

    def _remember(self) -> dict[str, Any]:
        memory = {"damping": self._damping, "depth": self._depth, "steps": self._steps}
        kronecker = self._kronecker and self._kronecker.remember()
        return memory | {"guess": self._guess, "kronecker": kronecker}

    def _recall(self, memory: dict[str, Any], layout: Layout) -> None:
        self._damping, self._depth, self._steps = (memory[k] for k in ("damping", "depth", "steps"))
        if memory["guess"] is not None:
            self._guess = memory["guess"].to(layout.device, layout.dtype)
        if memory["kronecker"] is not None:
            self._kronecker = Kronecker(layout)
            self._kronecker.recall(memory["kronecker"])

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, curvature: Callable[[], Any] | None = None
    ) -> Tensor:
        """Take one step, and return the loss before it, without the weight decay.

        `closure` returns (outputs, targets), or residuals, and does not call `backward`.
        `curvature` does the same on a smaller batch, which then serves for the products.
        """
        if not (curvature is None or callable(curvature)):
            raise TypeError("`curvature` must be a closure, such as `lambda: (model(xb), yb)`.")
        layout, ranks, replay = self._begin(closure)
        if layout is None:
            return Batch(self._loss, rerun(replay.closure)).total(ranks)
        problem = BatchProblem(self._loss, layout, ranks, replay, self._decay(layout))
        step, verdict, self._cg_iterations = None, NO_SLOPE, 0
        try:
            operator = problem.begin(curvature, self.param_groups[0]["hessian"])
            if operator is not None:
                if not self._steps:
                    operator.require_second_derivatives()
                candidates = self._solve(problem, operator, curvature is not None)
                del operator  # Free its graph before the trials.
                if not self._steps:
                    replay.require_repeatable(problem.value, problem.fall(0 * problem.x))
                self._idle += 1
                if candidates:
                    step = self._choose(problem, candidates, curvature is not None)
                self._guess, self._steps = step, self._steps + 1
                verdict = RUNNING if self._idle < PATIENCE else self._judge(problem)
            damping = None if math.isnan(self._damping) else self._damping
            counts = int(step is not None), replay.calls, self._cg_iterations
            self.status = Status(*verdict, *counts, damping)
            return problem.loss
        finally:
            layout.write(problem.x if step is None else problem.x + step)
            replay.finish()

    def _solve(self, problem: BatchProblem, operator: Curvature, sampled: bool) -> list[Iterate]:
        layout, gradient, settings = problem.layout, problem.gradient, self.param_groups[0]
        space = TorchSpace(layout.device, layout.dtype, layout.epsilon)
        kronecker = self._kronecker = self._kronecker or Kronecker(layout)
        if self._steps < EARLY_STEPS or self._steps % 2 == 0:
            noise = operator.outer.sample(self._steps)
            kronecker.update(operator.tape, operator.outputs, noise, problem.ranks)
        ample = problem.ample_damping()
        if math.isnan(self._damping):
            given = settings["damping"]
            self._damping = FIRST_DAMPING * ample if given is None else given
        # A sample has no curvature at all in most directions, so there the damping stands in.
        floor = (SAMPLED_FLOOR if sampled else layout.epsilon) * kronecker.mean_curvature()
        self._damping = max(self._damping, floor, layout.epsilon**2 * ample)
        limit = min(int(self._depth), settings["max_cg"])
        forcing = space.epsilon if sampled else FORCING
        for _ in range(MAX_SOLVES):
            kronecker.damp([self._damping + rate for rate in problem.decay.rates])
            product = operator.damped(self._damping, problem.rates)
            found, negative = iterates(
                space, gradient, product, kronecker.apply, self._guess, limit, forcing
            )
            self._cg_iterations += found[-1].depth if found else 0
            # The warm start alone is no answer: it would keep every step on one line.
            failed = negative < 0 and not any(iterate.depth for iterate in found)
            self._damping = offset_curvature(self._damping, negative, mirror=failed)
            if not failed:
                break
        return found

    def _choose(
        self, problem: BatchProblem, candidates: list[Iterate], sampled: bool
    ) -> Tensor | None:
        """Return the step to take, and let its success set the damping and the depth of CG."""
        (best, gained, last_gained), last = backtrack(candidates, problem.fall), candidates[-1]
        rounding = ROUNDING * problem.layout.epsilon * abs(problem.objective)
        if gained > rounding:
            self._idle = 0
        if best.decrease <= rounding:
            # The loss is too coarse to judge so small a step, which less damping might lengthen.
            # Where λ is most of the curvature along the step, the promise grows as 1/λ.
            dominates = self._damping * float(best.step @ best.step) > best.decrease
            self._damping *= min(0.5, best.decrease / rounding) if dominates else 0.5
            return best.step if gained >= 0 else None
        # If an earlier iterate is best, then on a curvature batch CG has begun to fit that sample,
        # and should stop sooner. Otherwise the step outran the model, and λ must answer for it.
        gain = gained / best.decrease if sampled else last_gained / last.decrease
        if best is not last:
            self._depth = max(best.depth, 1 if sampled else self._depth / 2)
        elif gain > GOOD_GAIN and best.depth >= int(self._depth):
            self._depth = min(DEPTH_GROWTH * self._depth, self.param_groups[0]["max_cg"])
        if not sampled:
            self._depth = max(self._depth, LEAST_DEPTH)
        if not self._damping > EXCESSIVE_DAMPING * problem.ample_damping():
            gain = min(gain, MAX_GAIN)
        self._damping = next_damping(DampingRule(), self._damping, gain, 0)
        return shorten(best, gained, problem.fall)

    def _judge(self, problem: BatchProblem) -> Verdict:
        """A step along the gradient would gain at least ‖g‖²/2 over the curvature's trace."""
        assert self._kronecker is not None
        layout = problem.layout
        trace = layout.size * self._kronecker.mean_curvature() + problem.decay.trace
        promise = 0.5 * problem.steepness / trace * problem.steepness if trace else math.inf
        rounding = loss_rounding(problem.objective, problem.x, problem.gradient, layout.epsilon)
        return judge_standstill(promise, rounding)
