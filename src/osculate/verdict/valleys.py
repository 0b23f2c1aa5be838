"""Minimize across a valley, with some variables held, by Newton steps from probes."""

import math

from osculate.arrays.space import Vector
from osculate.linalg.krylov import Operator
from osculate.problems.bounds import is_free
from osculate.problems.diagnosis import measured_at
from osculate.problems.problem import Point, Problem
from osculate.steps.line_search import MAX_NEWTON_STEP, search
from osculate.steps.model import Model
from osculate.verdict.probes import NewtonStep, Probes
from osculate.verdict.site import Floor

MOST_STEPS, MOST_PROBES = 25, 20
FORCING = 1e-3  # The share of the slope that a Newton step may leave.
SETTLED = 0.05  # A floor is known well enough if a step promises this share of its height.
MOSTLY = 0.5  # A rough solve serves if it promises this share of the height.
LEAST_GAIN = 0.1  # Of a promise that matters. A search that gains less has failed.
OTHER_SCALE = 100.0  # Difference steps that suit a value do not suit this many times as much.
LONGEST_STEP = 1.0  # In spans.
WOLFE_C2 = 0.5


def find_floor(
    model: Model,
    x: Vector,
    movable: Vector,
    normal: Vector,
    level: float,
    noise: float,
    calls: float,
) -> Floor:
    """Descend until it is clear how the floor compares with `level`, give or take `noise`."""
    problem, dot = model.problem, model.space.dot

    def precondition(vector: Vector) -> Vector:
        """Apply the model's inverse Hessian, less its part along the valley."""
        valley = model.precondition(normal)
        share = dot(valley, vector) / (dot(valley, normal) or 1.0)
        return model.precondition(vector) - share * valley

    # Differences are dear, and on level ground they are needed only if the run goes on from there.
    point = problem.evaluate(problem.inside(x), math.inf if problem.exact_gradient else -math.inf)
    if abs(point.value - level) <= noise:  # No climb up the side would cancel a fall so exactly.
        return Floor(point, True)
    point = problem.evaluate(point.x) if point.gradient is None else point
    if point.value > OTHER_SCALE * abs(level) and point.gradient is not None:
        point = _recalibrated(problem, point)
    by_model, last_call = True, problem.evaluations + calls
    for _ in range(MOST_STEPS):
        if (
            problem.evaluations >= last_call
            or point.gradient is None
            or not math.isfinite(point.value)
        ):
            break
        enough = max(SETTLED * abs(point.value - level), noise)
        probes = Probes(problem, point, _free(problem, point, movable), model.learn)
        way = probes.by_metric
        if by_model:
            model.prepare(point, probes.free)
            way = precondition
        newton = _newton_step(
            probes, way, enough, point.value - level, int(min(calls, MOST_PROBES))
        )
        if newton.decrease <= enough and newton.leverage <= enough:
            return Floor(point, True)
        lower = descend(
            problem, point, newton.step if probes.is_curved else probes.downward, LONGEST_STEP
        )
        if lower is None or point.value - lower.value <= LEAST_GAIN * enough:
            if not by_model:
                return Floor(lower or point, newton.decrease <= enough)
            by_model, lower = False, _recalibrated(problem, lower or point)
        point = lower or point
        if problem.exact_gradient and abs(point.value - level) <= noise:
            return Floor(point, True)
    return Floor(point, False)


def _recalibrated(problem: Problem, point: Point) -> Point:
    """Difference steps that suited the valley's floor may be far too short on its side."""
    if problem.exact_gradient:
        return point
    problem.measured = measured_at(problem, point, math.inf, thorough=False)
    return problem.refine(point) or point


def _free(problem: Problem, point: Point, movable: Vector) -> Vector:
    if (box := problem.box) is None:
        return movable
    return movable & is_free(point.x, point.gradient, box.lower, box.upper)


def _newton_step(
    probes: Probes, precondition: Operator, enough: float, height: float, limit: int
) -> NewtonStep:
    """A stiff direction can hide the others' slopes, so a small residual alone proves nothing."""
    rough = FORCING * probes.whole

    def is_enough(found: NewtonStep) -> bool:
        return found.leverage <= enough or (
            found.leverage <= rough and found.decrease > MOSTLY * height > 0
        )

    return probes.newton_step(precondition, is_enough, limit)


def descend(
    problem: Problem, point: Point, step: Vector | None, longest: float = math.inf
) -> Point | None:
    """Search along a step, from at most `longest` spans. Return a lower point, or None."""
    if step is None:
        return None
    if not problem.exact_gradient:  # Noise can fake a curve that is far too flat.
        longest = min(longest, MAX_NEWTON_STEP)
    reach = problem.space.largest(step / problem.spans(point.x))
    step = step * (longest / reach) if reach > longest else step
    if not -math.inf < (slope := problem.space.dot(step, point.gradient)) < 0:
        return None
    lower = search(problem, point, step, slope, WOLFE_C2)[0]
    return lower if lower and lower.value < point.value else None
