"""Tell a minimum from a plateau: far off in some direction, the value is no higher."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from osculate.arrays.space import Vector
from osculate.verdict.valleys import Valley

REACH = 0.3  # How far to look, in the variables' spans.
MOST_SINGLED_OUT = 3  # Idle variables that are moved one at a time.


class Plateau(NamedTuple):
    description: str
    # Variables that may only seem idle, since their spans are too short to show in the value.
    # If there are any, it is a plateau only once longer spans have been tried.
    cramped: Vector = None


def find_plateau(valley: Valley, start: Vector, had_effect: Vector) -> Plateau | None:
    """Describe the plateau that the valley's point lies on, if its survey hints at one."""
    survey = valley.survey
    if survey.stopping.has_vanished(valley.point.value):
        return None
    margin = 1 if survey.is_noisy else 10  # Measured noise has a margin of its own.
    for idle in _idle_sets(valley, had_effect):
        step = REACH * valley.spans * survey.space.random(len(idle), 6) * idle
        # Differences may have had to go further to see any effect.
        step = step / min(10 * valley.problem.resolutions(valley.point.x, step), 1.0)
        if any(valley.rise(way) <= margin * survey.noise for way in (step, -step)):
            cramped = idle if _is_slope_linear(valley, step) else None
            # A variable that a bound holds at zero may rightly hide others.
            if survey.free is None or cramped is not None:
                return Plateau(f"{int(idle.sum())} of the variables have no effect", cramped)
    suspect = 1e9 * survey.worth
    flat = survey.free is None and survey.softness <= suspect and valley.bend <= suspect
    if flat and _is_open_ended(valley, start, margin * survey.worth):
        return Plateau("the value does not rise however far some variables go")
    return None


def _is_slope_linear(valley: Valley, step: Vector) -> bool:
    """Say whether the slope changes evenly across a step both ways, as it does on no tail."""
    problem, point = valley.problem, valley.point
    if not problem.exact_gradient:
        return False
    sides = [problem.evaluate(problem.inside(point.x + way)) for way in (step, -step)]
    here, ahead, behind = (
        math.nan if one.gradient is None else valley.space.dot(one.gradient, step)
        for one in (point, *sides)
    )
    return abs(ahead + behind - 2 * here) < 0.03 * (abs(ahead) + abs(behind))


def _idle_sets(valley: Valley, had_effect: Vector) -> Iterator[Vector]:
    """Yield masks of variables that seem to have lost their effect: all, then the idlest alone."""
    survey = valley.survey
    effects = survey.stiffness if survey.effects is None else survey.effects
    effects = effects * (valley.spans / survey.sizes) ** 2
    faint = survey.problem.faint_variables(valley.point.x)
    idle = (effects <= 1e6 * survey.worth) | faint
    idle = idle if survey.free is None else idle & survey.free
    if not idle.any():
        return
    if int(idle.sum()) == survey.size:
        yield idle
    idle = idle & had_effect  # One that never had an effect is no sign of trouble.
    count = int(idle.sum())
    if 0 < count < survey.size:
        yield idle
    if count > 1 and survey.effects is not None:
        order = survey.space.xp.where(idle, effects * (1 - 1.0 * faint), math.inf).argsort()
        yield from (order.argsort() == rank for rank in range(min(count, MOST_SINGLED_OUT)))


def _is_open_ended(valley: Valley, start: Vector, slack: float) -> bool:
    """Say whether the valley falls from the start to here, and is level to `slack` from here on."""
    survey, value = valley.survey, valley.point.value
    travelled = valley.share(valley.point.x - start)
    if (box := valley.problem.box) is not None:  # A clipped step would climb the valley's side.
        travelled *= min(box.room(valley.point.x, -travelled * valley.course), 1.0)
    if abs(travelled) < 0.1:
        return False
    onward, back = math.copysign(REACH, travelled) * valley.course, -travelled * valley.course
    ahead = valley.rise(onward)
    if not ahead <= 100 * valley.bend + survey.worth:  # It turns, or ends.
        return False
    # A bent line of minima, as redundant variables give, rises both ways with the fourth power.
    behind = valley.rise(back)
    if not behind > max(10 * ahead * max(abs(travelled) / REACH, 1.0) ** 4, 1e4 * survey.worth):
        return False
    level, low = value + max(slack, 1e-3 * ahead), value + 0.03 * behind
    if not valley.floor_beside(onward, level).value <= level:
        return False
    # A ray of minima narrows toward its origin, where a slightly wrong course misses it.
    if not valley.floor_beside(back, low).value > low:
        return False
    blur = max(100 * ahead * (travelled / REACH) ** 2, slack)
    return not _has_an_edge(valley, back, blur, 1e-2 * behind)


def _has_an_edge(valley: Valley, back: Vector, least: float, most: float) -> bool:
    """Say whether the level ground starts at a point, as a hinge's does, not at the end of a tail.

    A tail takes as long for each tenfold fall as for the one before. Near an edge they crowd.
    """
    if not most > 100 * least:
        return False
    places = []
    for rise in (least, math.sqrt(least * most), most):
        near, far = 0.0, 1.0
        for _ in range(16):
            middle = 0.5 * (near + far)
            near, far = (middle, far) if valley.rise(middle * back) < rise else (near, middle)
        places.append(far)
    return places[1] - places[0] < 0.2 * (places[2] - places[1])
