"""Watch a run of `minimize` that is under way, for signs that it would never come to a verdict."""

import math

from osculate.arrays.space import Vector
from osculate.problems.problem import Point, is_near_zero
from osculate.problems.reasons import Reason
from osculate.steps.line_search import check_runaway
from osculate.steps.model import Model
from osculate.verdict.probed_doubts import DRIFT_REACH
from osculate.verdict.probed_site import FADES, ProbedSite
from osculate.verdict.site import Finding
from osculate.verdict.stalls import audit
from osculate.verdict.stopping import Stopping
from osculate.verdict.trail import Trail

# Iterations between looks, and between those for a runaway. The dear ones come ever more rarely.
MILESTONE, STRETCH = 16, 32
# A run drifts if, over so many milestones, it goes far for this share of its fall.
DRIFT_MARKS, DRIFT_GAIN = 3, 1e-3
STAGNANT = 0.5  # Near zero, a run that keeps this share of its value between milestones crawls.
PAYING = 0.1  # A profile has paid if it leaves less of the value. A stretch that does not is slow.
STRUGGLING = 4  # Calls for each step. A run that takes more has its gradient checked.
# A value has faded below this share of the fall. The run is on a plateau if its variables then
# still grow by this factor between looks.
FADED, STILL_GROWING = 1e-60, 1.05
# After this many iterations, growth by this factor as they double is a runaway beyond this size.
LONG_RUN, CRAWLING_GROWTH, CRAWLING_RUNAWAY = 128, 1.5, 1e10


class Watch:
    is_crawling = False  # Whether the last look found that the point should go to the certificate.
    has_paid = False  # Whether the last profile has paid. The next then need not wait its turn.
    # The variables' growth at the last look, if the value had faded; and half the run ago.
    faded_growth = earlier_growth = math.inf

    def __init__(self, model: Model, stopping: Stopping, trail: Trail) -> None:
        self.model, self.problem, self.stopping, self.trail = model, model.problem, stopping, trail

    def look(self, point: Point, free: Vector | None, iterations: int) -> Finding | None:
        """Return a failure or a lower point, if the last stretch of the run shows one."""
        marks, finding = self.trail.milestones, None
        self.is_crawling = self._is_stagnant(point.value)
        if self.is_crawling:
            finding = self._profile_since(marks[-1], point, free)
        self.trail.mark(finding.point if finding else point)
        if finding or iterations % STRETCH:
            return finding
        growth = check_runaway(self.problem, point)
        if self._is_fading(point.value, growth):
            return Finding(Reason.PLATEAU, point, FADES)
        struggles = self.problem.evaluations > STRUGGLING * iterations
        self.is_crawling |= struggles and self._gains_nothing(point.value)
        if iterations.bit_count() > 1:
            is_slow = self.has_paid and 0 < PAYING * marks[-DRIFT_MARKS].value < point.value
            return self._profile_since(marks[-DRIFT_MARKS], point, free) if is_slow else None
        if iterations >= LONG_RUN:  # Rounding can slow a runaway to a crawl.
            limit = max(CRAWLING_RUNAWAY, CRAWLING_GROWTH * self.earlier_growth)
            self.earlier_growth = check_runaway(self.problem, point, limit)
        if len(marks) > DRIFT_MARKS and self._has_drifted(marks[-DRIFT_MARKS], point, free):
            finding = self._profile_since(marks[-DRIFT_MARKS], point, free)
        if finding is None and struggles and not is_near_zero(point.value, self.stopping.first):
            return audit(self.problem, point)
        return finding

    def _is_stagnant(self, value: float) -> bool:
        marks, stopping = self.trail.milestones, self.stopping
        if stopping.is_replaced or self.trail.is_short or not marks:
            return False
        return stopping.is_singular(value) and 0 < STAGNANT * marks[-1].value < value

    def _is_fading(self, value: float, growth: float) -> bool:
        has_faded = abs(value) < FADED * (self.stopping.first - value)
        before, self.faded_growth = self.faded_growth, growth if has_faded else math.inf
        return has_faded and growth > STILL_GROWING * before

    def _gains_nothing(self, value: float) -> bool:
        """Say whether the steps gain nothing that matters, though more than the noise."""
        stopping = self.stopping
        usual_gain = (stopping.values[-STRETCH] - value) / STRETCH
        return not stopping.is_replaced and usual_gain < stopping.negligible(value)

    def _has_drifted(self, old: Point, point: Point, free: Vector | None) -> bool:
        move = self.model.space.masked(point.x - old.x, free)
        is_far = self.stopping.reach(point, move) > DRIFT_REACH
        return is_far and old.value - point.value < DRIFT_GAIN * (self.stopping.first - point.value)

    def _profile_since(self, old: Point, point: Point, free: Vector | None) -> Finding | None:
        finding = ProbedSite(self.model, self.stopping, self.trail, point, free).follow_drift(old)
        left = finding.point.value if finding else point.value
        has_marks = len(self.trail.milestones) >= DRIFT_MARKS
        self.has_paid = has_marks and 0 < left < PAYING * point.value
        return finding
