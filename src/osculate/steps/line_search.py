"""The one line search: strong Wolfe, and approximate Wolfe where values drown in noise.

Nocedal and Wright, Numerical Optimization, section 3.5; Hager and Zhang 2005, section 4.
Literals on the usual path are floats, since Python is slower on mixed operands.
"""

import math

from osculate.arrays.space import Vector
from osculate.problems.problem import Point, Problem
from osculate.problems.reasons import Halt, Reason
from osculate.steps.model import Control, Model

SUFFICIENT = 1e-4
TRIALS = range(40)
# In the variables' own sizes. A longer step on a mere guess tends to land on a plateau.
LONGEST_GUESS = 2.0
FARTHEST = 100.0  # The same for a Newton step from differences, whose curvature noise can fake.
# A variable that has grown by this factor, with the value still falling, is not coming back.
RUNAWAY = 1e30
Trial = tuple[float, float, float]  # length, value, slope


def search(
    problem: Problem, start: Point, direction: Vector, slope: float, flatness: float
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
        if trial > 2 and high is not None and not (x != start.x).any():
            break
        point = problem.evaluate(x, first + 2.0 * noise)
        value = point.value
        rate = math.nan if point.gradient is None else space.dot(point.gradient, along)
        straight = along is direction
        due = length * slope if straight else min(space.dot(start.gradient, x - start.x), 0.0)
        enough = value <= first + (SUFFICIENT * due if -due > 100.0 * noise else noise)
        # A long step that gained little of its promise, onto ground with no slope at all, has
        # probably jumped over the valley to a plateau.
        if value - first > 0.1 * due and abs(rate) * length < 1e-8 * abs(value) < first - value:
            enough = enough and (trial > 5 or not straight)
        if enough and value <= low[1] + noise and rate - rate == 0.0:
            if abs(rate) <= -flatness * slope or (rate > 0 and not straight):
                return point, length if straight else 0.0
            if value < first - noise:
                found = point, length if straight else 0.0
            if rate * (length - low[0]) > 0:
                high = low
            previous, low = low, (length, value, rate)
        else:
            high = (length, value, rate)
        if high is None:
            if trial > 3:
                check_runaway(problem, point)
            length = extrapolate(previous, low, trial, noise)
        elif abs(high[0] - low[0]) <= 1e-3 * low[0] or -slope * max(high[0], low[0]) < 1e-6 * noise:
            break
        else:
            length = interpolate(low, high, trial, noise)
            if box is not None and not straight:  # Up to the first bound, the model still holds.
                room = box.room(start.x, direction) * (1 + 1e-12)
                length = room if length < room < 0.9 * high[0] else length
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
    if max(abs(rise), 1.0) * -start <= 100 * noise:  # Only the slopes can be believed.
        return 1 / (end + 1) if end > -1 else math.nan
    if rise > 10 and end > 3 * (rise + 1):  # Too steep for a cubic: fit -t + c·t^power.
        power = (end + 1) / (rise + 1)
        return float((end + 1) ** (-1 / (power - 1)))
    square, cube = 3 * rise + 2 - end, end - 1 - 2 * rise
    discriminant = square * square + 3 * cube
    bottom = square + math.sqrt(discriminant) if discriminant >= 0 else 0.0
    return 1 / bottom if bottom > 0 else math.nan


def interpolate(low: Trial, high: Trial, trial: int, noise: float) -> float:
    """Choose the next length inside a bracket."""
    if not high[1] < math.inf:
        share = 0.5 if low[0] else max(0.3 ** (trial + 1), 1e-6)
    else:
        share = minimizer(low, high, noise)
        least = 0.1 if low[0] else 1e-2 ** min(trial + 1, 3)
        share = min(max(share, least), 0.9 if trial < 2 else 0.66) if share == share else 0.5
    return low[0] + share * (high[0] - low[0])


def extrapolate(previous: Trial, low: Trial, trial: int, noise: float) -> float:
    """Choose a longer step. The limit grows quickly, since the first may be in the wrong units."""
    most = 10.0 ** min(trial + 1, 4)
    share = minimizer(previous, low, noise)
    share = min(max(share, 1.1), most) if share > 1 else most / 2
    return previous[0] + share * (low[0] - previous[0])


class LineSearch(Control):
    """Follow the model's direction as far as it pays."""

    def __init__(self, model: Model, longest: float = math.inf, paced: bool = False) -> None:
        """The first trial is limited by `longest`, in the variables' own sizes; if `paced`, by the
        last gain too.
        """
        self.model, self.problem, self.longest = model, model.problem, longest
        self.propose, self.paced, self.modest = model.direction, paced, 0.0

    def take(
        self, point: Point, gradient: Vector, free: Vector | None, step: Vector, slope: float
    ) -> Point | None:
        model, problem, share = self.model, self.problem, 1.0
        if self.longest < math.inf:
            reach = problem.space.reach(step, point.x, problem.lengths)
            if reach > self.longest and problem.box is not None:
                moved = problem.box.clip(point.x + step) - point.x
                reach = problem.space.reach(moved, point.x, problem.lengths)
            if reach > self.longest:
                share = self.longest / reach
            if self.modest:
                share = min(share, self.modest / -slope)
            if share < 1.0:
                step, slope = step * share, slope * share
        found, length = search(problem, point, step, slope, model.flatness)
        if found is not None:
            expected = -slope * length * length * share
            if free is not None and 0.0 < length * share < 1.0 and (step * ~free).any():
                # Variables were sent to bounds that they did not need: the steps are too long.
                model.shrink(max(length * share, 1e-3))
                expected = 0.0
            model.update(point, found, free, expected)
            if self.paced:  # Expect a like gain from the next step (Fletcher 1987, 2.6).
                self.modest = 2 * max(point.value - found.value, 0.0) * (length * share <= 1)
        return found
