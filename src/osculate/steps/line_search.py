"""The one line search: strong Wolfe, and approximate Wolfe where values drown in noise.

Nocedal and Wright, Numerical Optimization, section 3.5; Hager and Zhang 2005, section 4.
Literals on the usual path are floats, since Python is slower on mixed operands.
"""

import math

from osculate.arrays.space import Vector
from osculate.problems.problem import Point, Problem
from osculate.problems.reasons import Halt, Reason
from osculate.steps.model import NOISE_SPREAD, SIGNIFICANT, Control, Model

WOLFE_C1 = 1e-4  # The share of the slope's promise that a step must gain. This is the usual one.
TRIALS = range(40)  # Enough to mend a length that is wrong by a factor of 10¹⁰⁰.
# In the variables' own sizes. A longer step on a mere guess tends to land on a plateau.
MAX_GUESSED_STEP = 2.0
MAX_NEWTON_STEP = 100.0  # The same for curvature from differences, which noise can fake.
# A variable that has grown by this factor, with the value still falling, is not coming back.
RUNAWAY = 1e30
USUAL_TRIALS = 3  # Few searches need more, so only then are runaways and null steps looked for.

# A step that gained less than this share of its promise, and ends where the slope is below the
# second share of the value, has probably jumped over the valley to a plateau...
PLATEAU_GAIN, PLATEAU_SLOPE = 0.1, 1e-8
PLATEAU_TRIALS = 6  # ...unless this many trials found no valley.

# A bracket is spent once it is this narrow, relative to its near end, or once all that it could
# gain is below the second share of the noise.
NARROWEST, NEGLIGIBLE = 1e-3, 1e-6
PAST_BOUND = 1 + 1e-12  # A step to a bound goes this far, so that rounding cannot leave it short.
# The shares of a bracket between which a trial lies, so that the bracket shrinks. After the early
# trials it must lose a third (Moré and Thuente 1994).
MIN_SHARE, MAX_SHARE, MAX_LATE_SHARE, EARLY_TRIALS = 0.1, 0.9, 0.66, 2
# The first length may be in the wrong units. So until some length succeeds, trial k may shorten the
# step by the k-th power of the first factor; it does so by that of the second after NaN.
BACKTRACK, BACKTRACK_FROM_NAN, MAX_BACKTRACK = 1e-2, 0.3, 1e-6
# Likewise it may lengthen the step by the k-th power of GROWTH, within these limits.
GROWTH, MIN_GROWTH, MAX_GROWTH = 10.0, 1.1, 1e4
STEEP_RISE = 10  # In promised decreases. Beyond it a cubic fits a wall too badly.
MAX_SHRINK = 1e-3  # One search is too little evidence to shorten a model's steps by more.

Trial = tuple[float, float, float]  # length, value, slope


def search(
    problem: Problem, start: Point, direction: Vector, slope: float, wolfe_c2: float
) -> tuple[Point | None, float]:
    """Search from length one along a descent direction, projected onto the bounds.

    Return the point found, or None, and its length, which is zero if a bound bent the path.
    """
    space, box, first = problem.space, problem.box, start.value
    noise = problem.noise(first)
    length, along = 1.0, direction
    low: Trial = (0.0, first, slope)
    high: Trial | None = None
    found: tuple[Point | None, float] = (None, 0.0)
    for trial in TRIALS:
        if box is None:
            x = space.move(start.x, length, direction) if trial else start.x + direction
        else:
            x, along = box.move(start.x, length, direction)
        if high is not None and trial >= USUAL_TRIALS and not space.count_nonzero(x != start.x):
            break
        point = problem.evaluate(x, first + NOISE_SPREAD * noise)
        value = point.value
        rate = math.nan if point.gradient is None else space.dot(point.gradient, along)
        straight = along is direction
        predicted = length * slope if straight else min(space.dot(start.gradient, x - start.x), 0.0)
        sufficient = value <= first + (
            WOLFE_C1 * predicted if -predicted > SIGNIFICANT * noise else noise
        )
        if (
            value - first > PLATEAU_GAIN * predicted
            and abs(rate) * length < PLATEAU_SLOPE * abs(value) < first - value
        ):
            sufficient = sufficient and (trial >= PLATEAU_TRIALS or not straight)
        if sufficient and value <= low[1] + noise and rate - rate == 0.0:
            if abs(rate) <= -wolfe_c2 * slope or (rate > 0 and not straight):
                return point, length if straight else 0.0
            if value < first - noise:
                found = point, length if straight else 0.0
            if rate * (length - low[0]) > 0:
                high = low
            previous, low = low, (length, value, rate)
        else:
            high = (length, value, rate)
        if high is None:
            if trial > USUAL_TRIALS:
                check_runaway(problem, point)
            length = extrapolate(previous, low, trial, noise)
        elif (
            abs(high[0] - low[0]) <= NARROWEST * low[0]
            or -slope * max(high[0], low[0]) < NEGLIGIBLE * noise
        ):
            break
        else:
            length = interpolate(low, high, trial, noise)
            if box is not None and not straight:  # Up to the first bound, the model still holds.
                room = box.room(start.x, direction) * PAST_BOUND
                length = room if length < room < MAX_SHARE * high[0] else length
    return found


def check_runaway(problem: Problem, point: Point, limit: float = RUNAWAY) -> float:
    """Return the factor by which the variables have grown, unless it is beyond `limit`."""
    reach = problem.space.largest(point.x / problem.lengths)
    if reach > limit:
        raise Halt(
            Reason.UNBOUNDED,
            f"The value fell to {point.value:.3g} as a variable grew {reach:.0e}-fold.",
        )
    return reach


def minimizer(near: Trial, far: Trial, noise: float) -> float:
    """Return where the curve through two samples is least, as a share of the way between them.

    NaN means that it has no minimum. The slope at `near` points downhill toward `far`.
    """
    width = far[0] - near[0]
    rise, start, end = far[1] - near[1], near[2] * width, far[2] * width
    if not start < 0:
        return math.nan
    rise, end = rise / -start, end / -start  # Now the first slope is -1, in any units.
    if end - end != 0:
        return 0.5 / (rise + 1) if rise > -1 else math.nan
    if max(abs(rise), 1.0) * -start <= SIGNIFICANT * noise:  # Only the slopes can be believed.
        return 1 / (end + 1) if end > -1 else math.nan
    if rise > STEEP_RISE and end > 3 * (rise + 1):  # Fit -t + c·t^power, as the power is above 3.
        power = (end + 1) / (rise + 1)
        return float((end + 1) ** (-1 / (power - 1)))
    square, cube = 3 * rise + 2 - end, end - 1 - 2 * rise
    discriminant = square * square + 3 * cube
    bottom = square + math.sqrt(discriminant) if discriminant >= 0 else 0.0
    return 1 / bottom if bottom > 0 else math.nan


def interpolate(low: Trial, high: Trial, trial: int, noise: float) -> float:
    """Choose the next length inside a bracket."""
    if not high[1] < math.inf:
        share = 0.5 if low[0] else max(BACKTRACK_FROM_NAN ** (trial + 1), MAX_BACKTRACK)
    else:
        share = minimizer(low, high, noise)
        least = MIN_SHARE if low[0] else max(BACKTRACK ** (trial + 1), MAX_BACKTRACK)
        most = MAX_SHARE if trial < EARLY_TRIALS else MAX_LATE_SHARE
        share = min(max(share, least), most) if share == share else 0.5
    return low[0] + share * (high[0] - low[0])


def extrapolate(previous: Trial, low: Trial, trial: int, noise: float) -> float:
    """Choose a longer step."""
    most = min(GROWTH ** (trial + 1), MAX_GROWTH)
    share = minimizer(previous, low, noise)
    share = min(max(share, MIN_GROWTH), most) if share > 1 else most / 2
    return previous[0] + share * (low[0] - previous[0])


class LineSearch(Control):
    """Follow the model's direction as far as it pays."""

    def __init__(self, model: Model, max_step: float = math.inf, by_decrease: bool = False) -> None:
        """`max_step` limits the first trial, in the variables' own sizes. With `by_decrease`, so
        does the decrease that the last step brought.
        """
        self.model, self.problem, self.propose = model, model.problem, model.direction
        self.max_step, self.by_decrease, self.last_decrease = max_step, by_decrease, 0.0

    def take(
        self, point: Point, gradient: Vector, free: Vector | None, step: Vector, slope: float
    ) -> Point | None:
        model, problem, share = self.model, self.problem, 1.0
        if self.max_step < math.inf:
            reach = problem.space.reach(step, point.x, problem.lengths)
            if reach > self.max_step and problem.box is not None:
                moved = problem.box.clip(point.x + step) - point.x
                reach = problem.space.reach(moved, point.x, problem.lengths)
            if reach > self.max_step:
                share = self.max_step / reach
            if self.last_decrease:  # Expect a like decrease from this step (Fletcher 1987, 2.6).
                share = min(share, 2.0 * self.last_decrease / -slope)
            if share < 1.0:
                step, slope = step * share, slope * share
        found, length = search(problem, point, step, slope, model.wolfe_c2)
        if found is not None:
            expected = -slope * length * length * share
            if (
                free is not None
                and 0.0 < length * share < 1.0
                and problem.space.count_nonzero(step[~free])
            ):
                # Variables were sent to bounds that they did not need: the steps are too long.
                model.shrink(max(length * share, MAX_SHRINK))
                expected = 0.0
            model.update(point, found, free, expected)
            if self.by_decrease:  # A step that had to be lengthened sets no limit.
                self.last_decrease = max(point.value - found.value, 0.0) * (length * share <= 1)
        return found
