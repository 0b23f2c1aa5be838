"""The end of a least-squares run, as the certificate sees it: by the factor of its Jacobian."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from osculate.arrays.space import EPSILON, NUMPY, Array
from osculate.derivatives.differences import SCHEMES
from osculate.derivatives.noise import DEVIATIONS, noise_around
from osculate.problems.bounds import Box, is_free
from osculate.problems.problem import Point
from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.options import SPARSE_TOLERANCE
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.trials import Trials, least_singular
from osculate.verdict.doubts import along, idle_variables, joint_growth
from osculate.verdict.site import (
    COARSE,
    GROWN,
    MARGIN,
    SWAMPED,
    WEAK,
    Doubt,
    Finding,
    Floor,
    Site,
    is_swamped,
    weak_curvature,
)

# Shares of the cost that do not matter: with a dense Jacobian, and with a differenced one.
DENSE_SHARE, DIFFERENCED_SHARE = 1e-12, 1e-11
COARSE_BOUND = 1e-7  # Of the cost. A bound on the rounding that is larger would hide real gains.
STALL_SHARE = 1e-10  # Where JᵀJ misses the curvature, steps fail with this much left.
FEW_VARIABLES = 50  # Among more, a look at each in turn would cost many runs.
MOST_VALLEYS, MOST_IDLE = 3, 10  # Weak directions, and idle variables, that are looked at singly.
IDLE_SHARE = 1e-6  # Of the first cost. With more effect a variable is not idle, for all the noise.
SPARSE_IDLE = 1e-4  # Of one residual's cost. The standard error is then about 100 spans.
FINE_ROUNDING = 1e-10  # Of the residuals' terms: more than in float64, and less than in float32.
RUNAWAY = 1e4  # A variable that is this many times its first length has run off.
SPARSE_WEAK = 1e5  # In tolerances: the most curvature that a tail has where a sparse run stops.
LEAST_TRAVEL = 0.4  # In spans. A curved gauge freedom takes up less of a run by itself.
DENSE_FLOOR, SPARSE_FLOOR = 100, 20  # Evaluations. A floor that takes more counts as unsettled.
NUDGE = 1e-3  # Of a span: enough to leave a ridge, and too little to leave a minimum.
CLEAR_GAIN = 100.0  # In tolerances. Another run's end is no better for less.
# At a corner the cost rises at this share of a span, along each variable and so many random ways.
CORNER_STEP, CORNER_LOOKS = 1e-6, 20
CORNER_ERRORS = 2.2  # Standard errors. A longer step that is refused points to a wall, not a kink.
STRIDE = 0.5  # Of a span: how far an idle variable is moved by itself.
COLLINEAR = 5.0  # The factor by which other columns inflate a variable's variance.
LIKE_TERMS = 0.1  # A term that is a smaller share of another cannot make up for it.
SAME_COLUMN = 0.01  # The change in a column's norm over that stride, if the model is linear there.


def _grown(outcome: Outcome, problem: SquaresProblem) -> Array:
    return abs(outcome.x) > GROWN * (abs(problem.origin) + (problem.origin == 0))


def cancelling(outcome: Outcome, problem: SquaresProblem) -> Array:
    """Mark variables that have run off together, in a way that changes the residuals little.

    Their terms then cancel, and the rounding that is left can make up a Jacobian of full rank.
    One may have shrunk instead, as k does where a·k stays constant.
    """
    if not np.count_nonzero(grown := _grown(outcome, problem)):
        return grown
    first, last = abs(problem.origin), abs(outcome.x)
    if outcome.is_dense and outcome.full_rank:
        inflations = outcome.inverse.diagonal() * outcome.column_norms**2
    elif outcome.flattest is not None:
        inflations = (outcome.flattest[0] * outcome.column_norms / outcome.flattest[1]) ** 2
    else:
        inflations = 0 * last
    collinear, terms = inflations > COLLINEAR, last * outcome.column_norms
    least = LIKE_TERMS * terms.max(where=collinear & grown, initial=0.0)
    marked = collinear & (grown | ((GROWN * last < first) & (terms > least) & (least > 0)))
    return marked & (np.count_nonzero(marked) > 1)


def may_cancel(outcome: Outcome, problem: SquaresProblem) -> bool:
    """Differences that have met the stairs of such terms do not even show them as collinear."""
    grown = np.count_nonzero(_grown(outcome, problem))
    if grown > 1 and outcome.derivatives in SCHEMES:
        return True
    return bool(grown and cancelling(outcome, problem).any())


class FactoredSite(Site):
    def __init__(self, trials: Trials, outcome: Outcome) -> None:
        self.trials, self.outcome = trials, outcome
        self.start = sizes = trials.problem.origin
        parameters = self.parameters = trials.parameters
        self.space, self.box = NUMPY, Box(NUMPY, parameters.lower, parameters.upper)
        self.point = Point(outcome.x, outcome.cost, outcome.gradient)
        self.free = is_free(outcome.x, outcome.gradient, parameters.lower, parameters.upper)
        self.first = max(trials.given_cost, outcome.first_cost, outcome.cost)
        self.fall = self.first - outcome.cost
        if outcome.is_noisy:  # The loop's bound adds up the errors, which mostly cancel.
            self.measured_noise = outcome.noise / math.sqrt(trials.problem.points)
        # A start of zero says nothing of a variable's size, but its effect may show a small one.
        unit = np.fmin(math.sqrt(2 * self.first) / outcome.column_norms, 1.0)
        self.lengths = np.where(sizes == 0, np.where(unit > 0, unit, 1.0), abs(sizes))

    @cached_property
    def spans(self) -> Array:
        sizes = abs(self.point.x)
        spans = np.maximum(sizes, self.lengths)
        if not self.outcome.is_dense and len(sizes) > FEW_VARIABLES:  # Some are near 0 by chance.
            spans = np.maximum(spans, sizes.mean())
        return np.where(self._cancelling, sizes, spans)

    @cached_property
    def _cancelling(self) -> Array:
        return cancelling(self.outcome, self.trials.problem)

    @cached_property
    def scales(self) -> Array:
        """They change the residuals alike, whatever size a variable has by chance."""
        known = self.outcome.first_norms
        first = self.trials.first_norms if known is None else known
        norms = np.fmax(self.outcome.column_norms, first)
        return np.where(norms > 0, 1 / norms, self.spans)

    @cached_property
    def noise(self) -> float:
        """The loop only bounds the rounding. Where that bound would matter, it is measured."""
        outcome = self.outcome
        noise = outcome.slack / MARGIN if outcome.is_exact else outcome.noise
        if noise > COARSE_BOUND * outcome.cost and not outcome.is_exact:
            # Noise that the differences have met is real, though wide stairs may hide it here.
            noise = min(noise, max(self.noise_near(self.point) or noise, self.measured_noise))
        return max(noise, EPSILON**2 * self.first)

    @property
    def tolerance(self) -> float:
        share = DIFFERENCED_SHARE if self.outcome.derivatives in SCHEMES else DENSE_SHARE
        share = share if self.outcome.is_dense else SPARSE_TOLERANCE
        return max(self.noise, share * self.point.value)

    @property
    def coarse_noise(self) -> float:
        """Huge variables make noise of their own, which is no sign of an exact fit."""
        if not self.grown.any():
            most = math.inf if self.is_exact else SWAMPED * self.point.value
            return min(super().coarse_noise, most)  # A high start inflates the fall.
        terms = NUMPY.largest(self.outcome.column_norms * self.point.x)
        return max(COARSE * self.point.value, (FINE_ROUNDING * terms) ** 2)

    @property
    def is_exact(self) -> bool:
        return self.point.value <= MARGIN * self.noise

    @property
    def has_exact_slopes(self) -> bool:
        return False  # A step leaves out the directions that the factor cannot resolve.

    @property
    def _is_futile(self) -> bool:
        """Whether the run has gained next to nothing, as from a start on level ground."""
        return self.fall < IDLE_SHARE * self.first

    @cached_property
    def _effects(self) -> Array:
        """The curvature of each variable alone, over its span."""
        return (self.outcome.column_norms * self.spans) ** 2

    @cached_property
    def _idle(self) -> Array:
        if not self.outcome.is_dense:
            share = max(DENSE_SHARE, SPARSE_IDLE / self.trials.problem.points)
            return self.free & (self._effects <= share * self.point.value)
        faint = max(MARGIN * self.noise, min(WEAK * self.noise, IDLE_SHARE * self.first))
        return self.free & (self._effects <= faint)

    def test_newton_step(self) -> Finding | None:
        outcome = self.outcome
        has_run_off = (abs(outcome.x) > RUNAWAY * self.lengths).any()
        if has_run_off and (self._is_futile or is_swamped(outcome.noise, outcome.cost, self.first)):
            return Finding(Reason.PLATEAU, self.point)
        if outcome.reason == Reason.STALLED and not self._is_stationary():
            is_small = outcome.is_dense and len(outcome.x) <= FEW_VARIABLES
            if is_small and (lower := self._around_kink()):
                return Finding(None, lower)
            if not (is_small and self._is_corner()):
                return Finding(Reason.STALLED, self.point, is_obstructed=True)
        lower = self._off_ridge()
        return Finding(None, lower) if lower else None

    def _is_stationary(self) -> bool:
        """Say whether no variable could gain anything alone, by curvature or by a large move."""
        allowed = max(self.outcome.slack, self.tolerance, STALL_SHARE * self.point.value)
        leverage = (self.point.gradient * self.spans) ** 2
        hopeless = leverage <= allowed * np.maximum(2 * self._effects, self.point.value)
        return self.is_exact or bool((hopeless | ~self.free).all())

    def _refused_step(self) -> float:
        """Return the length of the Gauss-Newton step, in standard errors."""
        freedom = max(self.trials.problem.points - len(self.point.x), 1)
        return math.sqrt(np.sum(self.outcome.qtr**2) * freedom / (2 * self.point.value))

    def _if_lower(self, point: Point) -> Point | None:
        return point if point.value < self.point.value - CLEAR_GAIN * self.tolerance else None

    def _around_kink(self) -> Point | None:
        """A breakpoint that sits on a data point blocks every step; hold it, and fit the rest."""
        singly = np.eye(len(self.point.x), dtype=bool)[self.parameters.movable]
        floors = (self.floor(self.point.x, held, self.point.value).point for held in singly)
        return next(filter(self._if_lower, floors), None)

    def _is_corner(self) -> bool:
        """Say whether the cost rises all around, and the step it refuses is within the errors."""
        if self._refused_step() > CORNER_ERRORS:
            return False
        size = len(self.point.x)
        ways = np.vstack([np.eye(size), np.random.default_rng(0).normal(size=(CORNER_LOOKS, size))])
        steps = (side * CORNER_STEP * self.spans * way for way in ways for side in (1, -1))
        return all(self._rise(step) >= -self.noise for step in steps)

    def _off_ridge(self) -> Point | None:
        """Symmetry can hold variables at their start on a ridge. Nudge those, and run again."""
        outcome, x = self.outcome, self.point.x
        if not outcome.has_unmoved or self.is_exact:
            return None
        # A move by its width changes the residuals by their own size.
        widths = np.fmin(math.sqrt(2 * outcome.cost) / outcome.column_norms, self.spans)
        unmoved = self.free & ~self._idle & (abs(x - self.parameters.start) <= NUDGE * widths)
        if not unmoved.any():
            return None
        nudged = x + NUDGE * widths * unmoved * NUMPY.random(len(x), 7)
        return self._if_lower(self.floor(nudged, np.zeros_like(unmoved), outcome.cost).point)

    def doubts(self) -> Iterator[Doubt]:
        yield from self._doubts_by_factor() if self.outcome.is_dense else self._doubt_by_travel()
        may_be_hidden = self.outcome.derivatives in SCHEMES and not self._cancelling.any()
        if may_be_hidden and len(self.start) <= FEW_VARIABLES and not self.is_exact:
            yield from joint_growth(self)

    def _doubt_by_travel(self) -> Iterator[Doubt]:
        """Yield the flattest direction, if it is doubtful."""
        if self.outcome.flattest is None:
            return
        direction, singular = self.outcome.flattest
        if (direction * ~self._idle).any():  # A column of nearly zero would make its share vast.
            direction = direction * ~self._idle
        reach = NUMPY.largest(direction / self.spans)
        weak = max(weak_curvature(self.noise, self.first), SPARSE_WEAK * self.tolerance)
        is_flat = singular <= max(math.sqrt(weak) * reach, least_singular(self.outcome))
        if is_flat or self._cancelling.any():
            doubt, moves = along(self, direction, dips=(1, -1)), self.point.x - self.start
            # In a valley that winds, the direction at its end may be far from that of the run.
            projected = abs(NUMPY.dot(direction * self.outcome.column_norms**2, moves)) * reach
            travel = max(projected, NUMPY.largest(moves * doubt.held / self.spans))
            if len(moves) <= FEW_VARIABLES:
                is_singular = singular <= least_singular(self.outcome)
                is_weak = travel > LEAST_TRAVEL or is_singular or self._is_futile
            else:  # A profile costs as much as the run, so it needs more of a reason.
                is_weak = travel > LEAST_TRAVEL and not self._is_gauge(direction * (travel / reach))
            yield doubt._replace(is_weak=is_weak)

    def _is_gauge(self, move: Array) -> bool:
        """A gauge freedom is there from the start, and is level or bends away both ways."""
        if not self.trials.starts_singular():
            return False
        low, high = sorted(self._rise(side * move) for side in (1, -1))
        return not high > CLEAR_GAIN * max(low, self.tolerance)

    def _doubts_by_factor(self) -> Iterator[Doubt]:
        yield from idle_variables(self, self._effects, self._idle)
        active = self.free & ~self._idle
        if not active.any():
            return
        spans, outcome = self.spans * active, self.outcome
        left, singular, right = np.linalg.svd((outcome.r_factor * spans)[:, active])
        axes = np.eye(len(spans))[:, active] @ right.T  # Its columns are moves, in spans.
        # The columns' own errors could fake this much along each axis.
        errors = outcome.cutoff**2 * self._effects @ axes**2
        weak = singular**2 <= np.maximum(weak_curvature(self.noise, self.first), errors)
        weak[-1] |= not self.is_exact and self._cancelling.any()
        if self.is_exact and np.count_nonzero(~weak) == self.trials.problem.points:
            return  # Any small change in the data could be met as well: a regular root.
        if outcome.reason == Reason.STALLED and not weak.all():
            slopes = (outcome.qtr @ left)[: len(weak)] * ~weak
            if 0.5 * slopes @ slopes > max(outcome.slack, self.tolerance):
                step = -spans * (axes @ np.where(weak, 0.0, slopes / singular))
                yield along(self, step, dips=(1,))
        if not weak.any():
            return
        rank = np.count_nonzero(~weak)
        is_redundant = all(other <= rank for other in self.trials.ranks_elsewhere(active))
        for count, valley in enumerate(self._valleys(axes[:, weak])):
            is_weak = not (is_redundant and count)
            kind = {"is_weak": is_weak, "is_redundant": is_redundant}
            yield along(self, valley * spans, dips=(1, -1), **kind)

    def _valleys(self, axes: Array) -> list[Array]:
        """Return the weak directions, the weakest first. If they are many, the run's own leads."""
        valleys = list(axes.T[::-1])
        travel = axes @ (axes.T @ ((self.point.x - self.start) / self.spans))
        if len(valleys) > 1 and travel.any():
            valleys.insert(0, travel)
        return valleys[: MOST_VALLEYS if len(axes) <= FEW_VARIABLES else 1]

    def visit(self, x: Array) -> Point:
        x = self.parameters.clip(x)
        return Point(x, self.trials.cost(x), None)

    def _rise(self, step: Array) -> float:
        return self.visit(self.point.x + step).value - self.point.value

    def floor(self, x: Array, held: Array, level: float) -> Floor:
        evaluations = DENSE_FLOOR if self.outcome.is_dense else SPARSE_FLOOR
        # Forward differences would not notice the rounding that a huge variable magnifies.
        is_noisy = bool((self.grown & held).any())
        return self.trials.floor(self.parameters.clip(x), held, evaluations, is_noisy)

    def noise_near(self, point: Point) -> float:
        place = point.x, abs(point.x), self.parameters.clip
        return DEVIATIONS * noise_around(self.trials.cost, *place, thorough=True)

    def conclude(self) -> Finding:
        if not self.is_exact and any(map(self._is_lost, self._suspects()[:MOST_IDLE])):
            return Finding(Reason.PLATEAU, self.point)
        return Finding(Reason.CONVERGED, self.point)

    def _suspects(self) -> list[int]:
        """Return the idle variables, but for those that a pattern or a bound explains."""
        x, idle, pattern = self.point.x, self._idle, self.trials.problem.pattern
        lower, upper = self.parameters.bounds
        if pattern is not None:
            idle = idle & (np.diff(pattern.indptr) > 0)
        on_bound = self.parameters.movable & ~idle & ((x == lower) | (x == upper))
        if on_bound.any():  # An amplitude that a bound holds at zero rightly hides the rest.
            if not (self.outcome.is_noisy and idle.any()):
                return []
            # Noise hides some too, and goes on doing so once the others are off their bounds.
            inward = np.where(x == lower, STRIDE, -STRIDE) * self.spans * on_bound
            idle = idle & (self.trials.column_norms(self.parameters.clip(x + inward)) == 0)
        return np.flatnonzero(idle)[self._effects[idle].argsort()].tolist()

    def _is_lost(self, j: int) -> bool:
        """Say whether variable j has an effect elsewhere, though no look from here has met it."""
        x, stride = self.point.x, STRIDE * self.spans * (np.arange(len(self.spans)) == j)
        steps = [way for way in (stride, -stride) if (self.parameters.clip(x + way) == x + way)[j]]
        rises = [self._rise(step) for step in steps]
        # A column too small for its square to be held looks idle, though the slope is real.
        is_even = len(rises) == 2 and abs(rises[0] - rises[1]) <= self.tolerance
        least = CLEAR_GAIN * self.tolerance
        if not is_even and any(self._rise(NUDGE * step) < -least for step in steps):
            return True
        if all(rise > MARGIN * self.tolerance for rise in rises):
            return False
        # A linear variable looks idle only because its best value is near zero.
        norm, others = self.outcome.column_norms[j], (x + step for step in steps)
        changes = (abs(self.trials.column_norms(other)[j] - norm) for other in others)
        is_linear = all(change < SAME_COLUMN * norm for change in changes)
        return not is_linear and self.trials.has_effect(j)
