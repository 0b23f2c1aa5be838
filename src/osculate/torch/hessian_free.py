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
from osculate.torch.batch_problem import BatchProblem
from osculate.torch.checks import require_number
from osculate.torch.curvature import Curvature
from osculate.torch.kronecker import Kronecker
from osculate.torch.losses import Batch, Loss, checked_loss
from osculate.torch.optimizer import FlatOptimizer
from osculate.torch.status import NO_SLOPE, PATIENCE, Status, Verdict, judge_decrease
from osculate.torch.tape import plain_kernels, rerun
from osculate.torch.truncation import Iterate, backtrack, iterates, shorten

# The least damping with a curvature batch, as a share of the mean curvature.
SAMPLED_FLOOR = 1e-5
# In units of `damping_scale`: the first λ, and one so large that it may fall as fast as the gain
# ratio says.
FIRST_DAMPING, EXCESSIVE_DAMPING = 0.1, 10
MAX_GAIN = 0.85  # A gain ratio from one batch is noisy. This caps the fall of λ at a third.
UNSEEN_STEP_FACTOR = 0.5  # Of λ, at most, after a step too short to change the loss.
# CG's depth starts low, while the model is poor, and grows slowly while its last iterate is best.
# If an earlier one is, the depth falls to that one's; without a curvature batch, by half at most.
FIRST_DEPTH, DEPTH_GROWTH, DEPTH_KEPT = 2.0, 1.2, 0.5
# Without a curvature batch it stays above this. Shallower steps hardly depend on λ, which then
# falls without limit, and miss the directions of low curvature in which long dependencies lie.
LEAST_DEPTH = 4.0
# There CG also stops at this share of the squared residual: the model is good for no more digits.
FORCING = 0.02
MAX_SOLVES = 10  # For one step. Each at least doubles λ, and the next step goes on from there.
# The curvature changes fast in the early steps. Later, the preconditioner follows at this period.
EARLY_STEPS, UPDATE_PERIOD = 20, 2
VERDICT_DEPTH = 250  # The products of a verdict, if the decrease does not level off sooner.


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

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["osculate"]["loss"] = None if callable(self._loss) else self._loss
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._loss = checked_loss(state_dict["osculate"].get("loss") or self._loss)

    def _check_group(self, group: dict[str, Any]) -> None:
        require_number(group, "damping", 0, optional=True)
        require_number(group, "max_cg", 1, whole=True)
        require_number(group, "weight_decay", 0)

    def _forget(self) -> None:
        self._kronecker: Kronecker | None = None
        self._guess: Tensor | None = None  # The last step, from which CG starts.
        self._damping, self._depth, self._steps = math.nan, FIRST_DEPTH, 0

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
        with self._stepping(replay), plain_kernels():
            if layout is None:
                return Batch(self._loss, rerun(replay.closure)).total(ranks)
            problem = BatchProblem(self._loss, layout, ranks, replay, self._decay_rates())
            step, self._cg_iterations = None, 0
            try:
                step, verdict = self._find_step(problem, curvature)
            finally:
                layout.write(problem.x if step is None else problem.x + step)
        damping = None if math.isnan(self._damping) else self._damping
        counts = int(step is not None), replay.calls, self._cg_iterations
        self.status = Status(*verdict, *counts, damping)
        return problem.loss

    def _find_step(
        self, problem: BatchProblem, sample: Callable[[], Any] | None
    ) -> tuple[Tensor | None, Verdict]:
        operator = problem.begin(sample, self.param_groups[0]["hessian"])
        if operator is None:
            return None, NO_SLOPE
        sampled, progress = sample is not None, self._progress
        if not self._steps:
            operator.require_second_derivatives()
        candidates = self._solve(problem, operator, sampled)
        if (progress.idle + 1) % PATIENCE == 0:
            progress.record(self._judge(problem, operator), problem.objective)
        del operator  # Free its graph before the trials.
        if not self._steps:
            problem.closure.require_repeatable(problem.value, problem.decrease(0 * problem.x))
        step, gained = self._choose(problem, candidates, sampled) if candidates else (None, 0.0)
        self._guess, self._steps = step, self._steps + 1
        progress.note(gained > problem.noise)
        return step, progress.verdict(problem.objective - max(gained, 0.0), problem.rounding)

    def _solve(self, problem: BatchProblem, operator: Curvature, sampled: bool) -> list[Iterate]:
        """Return the iterates of CG, with a λ raised until the matrix is positive along them."""
        layout, settings = problem.layout, self.param_groups[0]
        space = TorchSpace(layout.device, layout.dtype, layout.epsilon)
        kronecker = self._kronecker = self._kronecker or Kronecker(layout)
        if self._steps < EARLY_STEPS or self._steps % UPDATE_PERIOD == 0:
            noise = operator.outer.sample(self._steps)
            kronecker.update(operator.tape, operator.outputs, noise, problem.ranks)
        scale, least = problem.damping_scale(), layout.epsilon**2  # That of a rounded Jacobian.
        if math.isnan(self._damping):
            given = settings["damping"]
            self._damping = FIRST_DAMPING * scale if given is None else given
        # A sample has no curvature at all in most directions, so there the damping stands in.
        floor = (SAMPLED_FLOOR if sampled else least) * kronecker.mean_curvature
        self._damping = max(self._damping, floor, least * scale)
        limit = min(int(self._depth), settings["max_cg"])
        forcing = space.epsilon if sampled else FORCING
        guess = problem.without_unused(self._guess)
        for _ in range(MAX_SOLVES):
            kronecker.damp([self._damping + rate for rate in problem.decay.rates])
            product = operator.damped(self._damping, problem.decay.diagonal)
            found, negative = iterates(
                space, problem.gradient, product, kronecker.apply, guess, limit, forcing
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
    ) -> tuple[Tensor | None, float]:
        """Return the step to take and the best iterate's decrease; revise λ and the depth of CG."""
        (best, gained, last_gained), last = backtrack(candidates, problem.decrease), candidates[-1]
        if best.decrease <= problem.noise:
            # The loss is too coarse to judge so small a step, which less damping might lengthen.
            # Where λ is most of the curvature along the step, the decrease grows as 1/λ.
            dominates = self._damping * float(best.step @ best.step) > best.decrease
            self._damping *= min(
                UNSEEN_STEP_FACTOR, best.decrease / problem.noise if dominates else 1.0
            )
            return best.step if gained >= 0 else None, gained
        # If an earlier iterate is best, then on a curvature batch CG has begun to fit that sample,
        # and should stop sooner. Otherwise the last left the region where the model holds: raise λ.
        gain = gained / best.decrease if sampled else last_gained / last.decrease
        self._depth = self._next_depth(best, best is last, gain, sampled)
        if not self._damping > EXCESSIVE_DAMPING * problem.damping_scale():
            gain = min(gain, MAX_GAIN)
        self._damping = next_damping(DampingRule(), self._damping, gain, 0)
        return shorten(best, gained, problem.decrease), gained

    def _next_depth(self, best: Iterate, is_last: bool, gain: float, sampled: bool) -> float:
        depth = self._depth
        if not is_last:
            depth = max(best.depth, 1 if sampled else DEPTH_KEPT * depth)
        elif gain > GOOD_GAIN and best.depth >= int(depth):
            depth = min(DEPTH_GROWTH * depth, self.param_groups[0]["max_cg"])
        return depth if sampled else max(depth, LEAST_DEPTH)

    def _judge(self, problem: BatchProblem, operator: Curvature) -> Verdict:
        """Solve for the undamped step, with each weight in its own units, so that none hides."""
        layout, decay = problem.layout, problem.decay.diagonal
        space = TorchSpace(layout.device, layout.dtype, layout.epsilon)
        diagonal = operator.diagonal() + decay
        diagonal = diagonal.where(diagonal > 0, diagonal.max().clamp_min(problem.damping_scale()))
        # A singular matrix needs a shift, of the size of its own rounding.
        product = operator.damped(0.0, decay + layout.epsilon * diagonal)
        found, _ = iterates(
            space, problem.gradient, product, lambda v: v / diagonal, None, VERDICT_DEPTH, 0.0
        )
        self._cg_iterations += found[-1].depth if found else 0
        return judge_decrease(found[-1].decrease if found else math.inf, problem.rounding)
