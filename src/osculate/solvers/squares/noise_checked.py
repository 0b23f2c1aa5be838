"""Notice differences that noise has spoilt, where nobody has measured the noise yet.

Such noise makes long columns, and so short steps that look negligible or make a run crawl. Those
steps change the cost by far more than the Jacobian predicts.
"""

import math

from osculate.solvers.squares.called import CalledSource, DifferencedSource
from osculate.solvers.squares.descent import CLEAR_OF_NOISE, RUNNING, STALLED
from osculate.solvers.squares.paired import PairedDescent

SURPRISE = 4  # A short step changes the cost by at most this many times what was expected.
SHORT_STEP = 1e-4  # Relative to x. Over a longer one, curvature may surprise as much.
TINY_STEP = 1e-7  # A few of the differences' own steps. Over it, no loss at all is expected.


class NoiseCheckedDescent(PairedDescent):
    """It ends as STALLED after a surprise, so that its driver sharpens the differences."""

    source: CalledSource
    is_surprised = False
    extrapolated = False  # Whether the Jacobian is only extrapolated from the last point.

    @property
    def is_uncalibrated(self) -> bool:
        source = self.source
        return isinstance(source, DifferencedSource) and not source.differences.is_calibrated

    def _surprises(self, before: float, after: float, predicted: float, noise: float) -> bool:
        error = noise + self.solver.cutoff * math.sqrt(max(predicted, 0.0) * before)
        return abs(after - before) > SURPRISE * predicted + CLEAR_OF_NOISE * error

    def advance(self) -> int:
        self.is_surprised = False
        verdict = super().advance()
        return STALLED if self.is_surprised and verdict == RUNNING else verdict

    def commit(self, cost: float, predicted: float, noise: float) -> bool:
        if cost < math.inf and not self.extrapolated and self.is_uncalibrated:
            if self._surprises(self.cost, cost, predicted, noise):
                self.is_surprised |= self.relative_step() < SHORT_STEP
            elif cost >= self.cost and predicted > CLEAR_OF_NOISE * noise:
                self.is_surprised |= self.relative_step() < TINY_STEP
        return super().commit(cost, predicted, noise)

    def conclude(self, predicted: float, noise: float) -> int:
        before, calls = self.cost, self.evaluations
        verdict = super().conclude(predicted, noise)
        if self.evaluations == calls or not self.is_uncalibrated:
            return verdict
        after = self.source.loss.cost(self.source.measured)
        return STALLED if self._surprises(before, after, predicted, noise) else verdict
