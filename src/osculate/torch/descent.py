"""One step of the least-squares loop, with a network's vectors and matrices on their device."""

import math

import torch
from torch import Tensor

from osculate.arrays.torch_layout import Layout
from osculate.problems.reasons import Reason
from osculate.solvers.squares.descent import (
    CONVERGED,
    LEVENBERG_MARQUARDT,
    NOT_FINITE,
    STALLED,
    Descent,
    Settings,
)
from osculate.steps.damping import DampingRule, after_failed_factor, next_damping
from osculate.torch.decay import WeightDecay
from osculate.torch.gram import Gram
from osculate.torch.jacobian import BlockJacobian
from osculate.torch.losses import residual_blocks
from osculate.torch.optimizer import not_finite, require_graph
from osculate.torch.ranks import Ranks
from osculate.torch.replay import Replay
from osculate.torch.status import PATIENCE, RUNNING, Verdict, judge_standstill
from osculate.torch.tape import Tape, rerun

# A correction costs one pass through the network, far less than a Jacobian or a factorization.
SETTINGS = Settings(
    LEVENBERG_MARQUARDT, corrections=16, good_gain_ratio=0.97, rule=DampingRule(False, 1 / 2, 3.0)
)
TYPICAL_ROUNDING = 0.1  # Of the residuals, as a share of its bound ε·(‖J‖‖x‖ + ‖r‖).
MAX_DAMPING = 1e100  # A matrix that still has no factor holds NaN or infinity.


class NetworkDescent(Descent):
    """All weights share one unit: D² is the mean diagonal entry of JᵀJ, so λ is a pure number.

    It serves for a single step, since the next may be on another batch. The cost is half of
    the sum of squares, plus the penalty of `decay`.
    """

    def __init__(
        self, layout: Layout, ranks: Ranks, closure: Replay, damping: float, decay: WeightDecay
    ) -> None:
        self.layout, self.ranks, self.closure, self.decay = layout, ranks, closure, decay
        self.undamped_promise = math.inf  # Known only where damped steps promise next to nothing.
        self.settings = SETTINGS._replace(damping=damping)
        self.x = layout.read(layout.dtype)
        self.evaluations, self.radius, self.corrected = 1, math.inf, False

    def linearize(self) -> bool:
        """Evaluate the residuals and their Jacobian, and say whether there is any slope."""
        layout, tape = self.layout, Tape(self.layout.tensors)
        blocks = tape.record(lambda: residual_blocks(self.closure()))
        require_graph(blocks)
        with torch.enable_grad():
            blocks = [block.to(layout.device) for block in tape.separate(blocks)]
        squares = torch.stack([block.detach().square().sum() for block in blocks])
        self.loss = self.ranks.sum(squares.sum())
        if not bool(self.loss.isfinite()):
            raise not_finite("The residual")
        self.closure.keep()
        jacobians = [BlockJacobian(block, tape, layout) for block in blocks]
        self.gram = gram = Gram(jacobians, self.ranks, self.decay)
        cost, self.gradient = self._measure(blocks), gram.pull_back(self.residuals)
        if self.decay:
            self.decay_slope = gram.decay * self.x.to(self.gradient)
            cost, self.gradient = cost + self._penalty(self.x), self.gradient + self.decay_slope
        self.first_residuals = self.residuals
        self.side = gram.to_side(self.residuals) if gram.dual else self.gradient
        sums = gram.trace, self.x.to(self.gradient).square().sum(), self.gradient.norm()
        trace, size, slope = torch.stack(sums).tolist()
        if not math.isfinite(trace + slope):
            raise not_finite("The Jacobian")
        self.unit, self.steepness = (trace + self.decay.trace) / layout.size, slope
        self.rounding = TYPICAL_ROUNDING * layout.epsilon * math.sqrt(self.unit * size + 2 * cost)
        self.begin(cost)
        return slope > 0 and self.unit > 0

    def require_repeatable(self) -> None:
        again = self._measure(residual_blocks(rerun(self.closure)))
        first = self.cost - self._penalty(self.x)
        self.closure.require_repeatable(2 * first, 2 * (first - again))

    def _penalty(self, x: Tensor) -> float:
        if not self.decay:
            return 0.0
        x = x.to(self.gradient)
        return 0.5 * float((self.gram.decay * x) @ x)

    def verdict(self, outcome: int, idle: int) -> Verdict:
        """Say where things stand, after `advance` and so many steps that gained only noise."""
        # A step along the gradient would gain at least ‖g‖²/2 over the curvature's trace.
        promise = 0.5 * self.steepness / (self.unit * self.layout.size) * self.steepness
        if max(self.undamped_promise, promise) <= self.noise():
            return Reason.CONVERGED, (
                f"An undamped step would lower the loss of {2 * self.cost:.3g} by only "
                f"{2 * self.undamped_promise:.2g}."
            )
        if outcome == NOT_FINITE:
            return Reason.NOT_FINITE, "Even the shortest step leads to NaN or infinity."
        if outcome not in (CONVERGED, STALLED) and idle < PATIENCE:
            return RUNNING
        return judge_standstill(2 * promise, 2 * self.noise())

    def _measure(self, blocks: list[Tensor]) -> float:
        gram, device = self.gram, self.layout.device
        flat = torch.cat([block.detach().flatten().to(device) for block in blocks])
        if len(flat) != sum(gram.heights):
            raise ValueError(
                f"The closure returned {sum(gram.heights)} residuals and then {len(flat)}. It is "
                "called several times in a step: choose the batch outside it."
            )
        parts = zip(gram.blocks, flat.split(gram.heights), strict=True)
        self.residuals = torch.cat([jacobian.arrange(part) for jacobian, part in parts])
        return 0.5 * float(self.ranks.sum(self.residuals @ self.residuals))

    def solve(self, damping: float) -> float:
        gram, undamped = self.gram, damping == 0
        damping = max(damping, torch.finfo(gram.matrix.dtype).eps)
        while not gram.factor(damping * self.unit):  # Rounding made it indefinite.
            damping = after_failed_factor(damping)
            self.damping = max(self.damping, damping)
            if damping > MAX_DAMPING:
                raise not_finite("The Jacobian")
        self.shift = damping * self.unit
        if self.decay and gram.dual:
            # The decay alone would shrink x by u = (λ + D)⁻¹Dx. The rest of the step is that for
            # the residuals r - Ju, with no penalty.
            shrink = self.decay_slope / gram.shifts
            self.side = gram.to_side(self.first_residuals - gram.push_forward(shrink))
        self.solution = -gram.solve(self.side)
        self.step = step = gram.to_step(self.solution)
        if self.decay and gram.dual:
            step -= shrink
        slope, squared = torch.stack((self.gradient @ step, step @ step)).tolist()
        self.length = math.sqrt(self.unit * squared)
        promise = 0.5 * (self.shift * squared - slope)
        if undamped:
            self.undamped_promise = promise
        return promise

    def evaluate(self) -> float:
        self.evaluations += 1
        x = self.x + self.step
        self.layout.write(x)
        return self._measure(residual_blocks(rerun(self.closure))) + self._penalty(x)

    def correct(self) -> float:
        gram, self.uncorrected, self.corrected = self.gram, (self.solution, self.step), True
        side = gram.to_side(self.residuals)
        side = side + (gram.least if gram.dual else gram.shifts) * self.solution
        change = gram.solve(side + self.decay_slope if self.decay and not gram.dual else side)
        moved = gram.to_step(change)
        self.solution, self.step = self.solution - change, self.step - moved
        return math.sqrt(self.unit) * float(moved.norm())

    def uncorrect(self) -> None:
        self.solution, self.step = self.uncorrected

    def move(self, cost: float, linearize: bool) -> bool:
        self.x, self.cost = self.x + self.step, cost
        return True

    def adjust(self, gain: float, predicted: float, length: float, failures: int) -> None:
        if gain > SETTINGS.good_gain_ratio and not (failures or self.corrected):
            # The residuals are nearly linear here, so λ may fall faster than by half.
            self.damping = next_damping(DampingRule(), self.damping, gain, 0)
        else:
            super().adjust(gain, predicted, length, failures)
