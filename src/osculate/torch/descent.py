"""One step of the least-squares loop, with a network's vectors and matrices on their device."""

import math

import torch
from torch import Tensor

from osculate.arrays.torch_layout import Layout
from osculate.solvers.squares.descent import LEVENBERG_MARQUARDT, Descent, Settings
from osculate.steps.damping import DampingRule, after_failed_factor, next_damping
from osculate.torch.gram import Gram
from osculate.torch.jacobian import BlockJacobian
from osculate.torch.losses import residual_blocks
from osculate.torch.optimizer import not_finite, require_graph
from osculate.torch.ranks import Ranks
from osculate.torch.replay import Replay
from osculate.torch.tape import Tape, rerun

# A correction costs one pass through the network, far less than a Jacobian or a factorization.
SETTINGS = Settings(
    LEVENBERG_MARQUARDT, corrections=16, good_gain_ratio=0.97, rule=DampingRule(False, 1 / 2, 3.0)
)
TYPICAL_ROUNDING = 0.1  # Of the residuals, as a share of its bound ε·(‖J‖‖x‖ + ‖r‖).
MAX_DAMPING = 1e100  # A matrix that still has no factor holds NaN or infinity.


class NetworkDescent(Descent):
    """All weights share one unit: D² is the mean diagonal entry of JᵀJ, so λ is a pure number.

    It serves for a single step, since the next may be on another batch.
    """

    def __init__(self, layout: Layout, ranks: Ranks, closure: Replay, damping: float) -> None:
        self.layout, self.ranks, self.closure = layout, ranks, closure
        self.settings = SETTINGS._replace(damping=damping)
        self.x = layout.read(layout.dtype)
        self.evaluations, self.radius, self.corrected = 1, math.inf, False

    def linearize(self) -> bool:
        """Evaluate the residuals and their Jacobian, and say whether there is any slope."""
        layout, tape = self.layout, Tape(self.layout.tensors)
        blocks = tape.record(lambda: residual_blocks(self.closure()))
        require_graph(blocks)
        blocks = tape.separate(blocks)
        squares = torch.stack([block.detach().square().sum() for block in blocks])
        self.loss = self.ranks.sum(squares.sum())
        if not bool(self.loss.isfinite()):
            raise not_finite("The residual")
        self.closure.keep()
        self.gram = gram = Gram(
            [BlockJacobian(block, tape, layout) for block in blocks], self.ranks
        )
        cost, self.gradient = self._measure(blocks), gram.pull_back(self.residuals)
        self.side = gram.to_side(self.residuals) if gram.dual else self.gradient
        sums = gram.diagonal.sum(), self.x.to(self.gradient).square().sum(), self.gradient.norm()
        trace, size, slope = torch.stack(sums).tolist()
        if not math.isfinite(trace + slope):
            raise not_finite("The Jacobian")
        self.unit = trace / layout.size
        self.rounding = TYPICAL_ROUNDING * layout.epsilon * math.sqrt(self.unit * size + 2 * cost)
        self.begin(cost)
        return slope > 0 and self.unit > 0

    def require_repeatable(self) -> None:
        again = self._measure(residual_blocks(rerun(self.closure)))
        self.closure.require_repeatable(2 * self.cost, 2 * (self.cost - again))

    def _measure(self, blocks: list[Tensor]) -> float:
        gram, flat = self.gram, torch.cat([block.detach().flatten() for block in blocks])
        if len(flat) != sum(gram.heights):
            raise ValueError(
                f"The closure returned {sum(gram.heights)} residuals and then {len(flat)}. It is "
                "called several times in a step: choose the batch outside it."
            )
        parts = zip(gram.blocks, flat.split(gram.heights), strict=True)
        self.residuals = torch.cat([jacobian.arrange(part) for jacobian, part in parts])
        return 0.5 * float(self.ranks.sum(self.residuals @ self.residuals))

    def solve(self, damping: float) -> float:
        gram = self.gram
        damping = max(damping, torch.finfo(gram.matrix.dtype).eps)
        while not gram.factor(damping * self.unit):  # Rounding made it indefinite.
            damping = after_failed_factor(damping)
            self.damping = max(self.damping, damping)
            if damping > MAX_DAMPING:
                raise not_finite("The Jacobian")
        self.shift = damping * self.unit
        self.solution = -gram.solve(self.side)
        self.step = step = gram.to_step(self.solution)
        slope, squared = torch.stack((self.gradient @ step, step @ step)).tolist()
        self.length = math.sqrt(self.unit * squared)
        return 0.5 * (self.shift * squared - slope)

    def evaluate(self) -> float:
        self.evaluations += 1
        self.layout.write(self.x + self.step)
        return self._measure(residual_blocks(rerun(self.closure)))

    def correct(self) -> float:
        gram, self.uncorrected, self.corrected = self.gram, (self.solution, self.step), True
        change = gram.solve(gram.to_side(self.residuals) + self.shift * self.solution)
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
