"""One step of the least-squares loop, with a network's vectors and matrices on their device."""

import math

import torch
from torch import Tensor

from osculate.arrays.torch_layout import Layout
from osculate.arrays.torch_space import widest_float
from osculate.problems.reasons import Reason
from osculate.problems.warning import warn
from osculate.solvers.squares.descent import (
    LEVENBERG_MARQUARDT,
    NOT_FINITE,
    RUNNING,
    Descent,
    Settings,
)
from osculate.steps.damping import DampingRule, after_failed_factor, next_damping
from osculate.torch.checks import NO_DEPENDENCE, not_finite, require_graph
from osculate.torch.decay import WeightDecay, rates_in_use
from osculate.torch.gram import smaller_gram
from osculate.torch.jacobian import BlockJacobian
from osculate.torch.losses import residual_blocks
from osculate.torch.ranks import Ranks
from osculate.torch.replay import Replay
from osculate.torch.status import PATIENCE, UNDECIDED, Verdict, judge_decrease
from osculate.torch.tape import Tape, rerun

# A correction costs one pass through the network, far less than a Jacobian or a factorization.
SETTINGS = Settings(
    LEVENBERG_MARQUARDT, corrections=16, good_gain_ratio=0.97, rule=DampingRule(False, 1 / 2, 3.0)
)
TYPICAL_ROUNDING = 0.1  # Of the residuals, as a share of its bound ε·(‖J·diag(x)‖ + ‖r‖).
MAX_DAMPING = 1e100  # A matrix that still has no factor holds NaN or infinity.
LIKE_TARGETS = (
    "The second block of residuals depends on no parameter. If the closure returns (outputs, "
    "targets), return their difference."
)


class NetworkDescent(Descent):
    """All weights share one unit: D² is the mean diagonal entry of JᵀJ, so λ is a pure number.

    It serves for a single step, since the next may be on another batch. The cost is half of
    the sum of squares, plus the weight decay at `rates`.
    """

    def __init__(
        self, layout: Layout, ranks: Ranks, closure: Replay, damping: float, rates: list[float]
    ) -> None:
        self.layout, self.ranks, self.closure, self.rates = layout, ranks, closure, rates
        self.undamped_decrease = math.inf  # Known only where damped steps predict next to nothing.
        self.settings = SETTINGS._replace(damping=damping)
        self.x = self.start = layout.read(widest_float(layout.device))
        self.evaluations, self.radius, self.corrected = 1, math.inf, False

    def linearize(self) -> bool:
        """Evaluate the residuals and their Jacobian, and say whether there is any slope."""
        layout, ranks, tape = self.layout, self.ranks, Tape(self.layout.tensors)
        blocks = tape.record(lambda: residual_blocks(self.closure()))
        require_graph(blocks)
        if len(blocks) == 2 and blocks[0].shape == blocks[1].shape and not blocks[1].requires_grad:
            warn(LIKE_TARGETS)
        with torch.enable_grad():
            blocks = [block.to(layout.device) for block in tape.separate(blocks)]
        self.loss = ranks.sum(torch.stack([b.detach().square().sum() for b in blocks]).sum())
        if not bool(self.loss.isfinite()):  # Early, since NaN would force the slow Jacobian.
            raise not_finite("The residual")
        self.closure.keep()
        jacobians = [BlockJacobian(block, tape, layout) for block in blocks]
        by_parameter = zip(*(jacobian.pieces for jacobian in jacobians), strict=True)
        used = ranks.on_any([any(pieces) for pieces in by_parameter], layout.device)
        if not any(used):
            raise ValueError(NO_DEPENDENCE)
        self.decay = decay = WeightDecay(rates_in_use(self.rates, used), layout, self.x.dtype)
        self.gram = gram = smaller_gram(jacobians, ranks, decay)
        first, self.first_residuals = self._cost(blocks, self.x), self.residuals
        self.gradient = gram.pull_back(self.residuals)
        if decay:
            self.gradient += decay.gradient(self.x)
        sums = first, gram.trace, gram.column_squares @ self.x.square(), self.gradient.norm()
        cost, trace, terms, slope = torch.stack(sums).tolist()
        if not math.isfinite(trace + slope):
            raise not_finite("The Jacobian")
        self.unit = (trace + decay.trace) / layout.size
        self.rounding = TYPICAL_ROUNDING * layout.epsilon * math.sqrt(terms + 2 * cost)
        self.begin(cost)
        return slope > 0 and self.unit > 0

    def require_repeatable(self) -> None:
        again = float(self._cost(residual_blocks(rerun(self.closure)), self.x))
        self.closure.require_repeatable(2 * self.cost, 2 * (self.cost - again))

    def verdict(self, outcome: int, idle: int) -> Verdict:
        """Say where things stand, after `advance` and so many steps that gained only noise."""
        noise = self.noise()
        if outcome == RUNNING and idle < PATIENCE and self.undamped_decrease > noise:
            return UNDECIDED
        if outcome == NOT_FINITE:
            return Reason.NOT_FINITE, "Even the shortest step leads to NaN or infinity."
        if self.undamped_decrease == math.inf:
            self.solve(0.0)
        # Even the least damping hides a weak column, whose weight alone would gain gᵢ²/2‖Jᵢ‖².
        alone = self.gradient.square() / (self.gram.column_squares + self.decay.diagonal)
        predicted = max(2 * self.undamped_decrease, float(alone.nan_to_num(0.0, 0.0).max()))
        return judge_decrease(predicted, 2 * noise)

    def _cost(self, blocks: list[Tensor], x: Tensor) -> Tensor:
        """Keep the residuals, in the order of the Jacobian's rows, and return the cost."""
        gram, device = self.gram, self.layout.device
        flat = torch.cat([block.detach().flatten().to(device) for block in blocks])
        if len(flat) != sum(gram.heights):
            raise ValueError(
                f"The closure returned {sum(gram.heights)} residuals and then {len(flat)}. It is "
                "called several times in a step: choose the batch outside it."
            )
        parts = zip(gram.blocks, flat.split(gram.heights), strict=True)
        self.residuals = torch.cat([jacobian.arrange(part) for jacobian, part in parts])
        cost = 0.5 * self.ranks.sum(self.residuals @ self.residuals)
        return cost + self.decay.value(x) if self.decay else cost

    def solve(self, damping: float) -> float:
        gram, undamped = self.gram, damping == 0
        damping = max(damping, torch.finfo(gram.matrix.dtype).eps)
        while True:
            failure = gram.factor(damping * self.unit).to(self.gradient)
            self.solution, step = gram.step(self.first_residuals, self.gradient, self.start)
            sums = failure, self.gradient @ step, step @ step
            has_failed, slope, squared = torch.stack(sums).tolist()
            if not has_failed:
                break
            damping = after_failed_factor(damping)  # Rounding made the matrix indefinite.
            self.damping = max(self.damping, damping)
            if damping > MAX_DAMPING:
                raise not_finite("The Jacobian")
        self.step, self.length = step, math.sqrt(self.unit * squared)
        predicted = 0.5 * (damping * self.unit * squared - slope)
        if undamped:
            self.undamped_decrease = predicted
        return float(predicted)

    def evaluate(self) -> float:
        self.evaluations += 1
        x = self.x + self.step
        self.layout.write(x)
        return float(self._cost(residual_blocks(rerun(self.closure)), x))

    def correct(self) -> float:
        self.uncorrected, self.corrected = (self.solution, self.step), True
        change, moved = self.gram.correction(self.residuals, self.solution, self.start)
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
