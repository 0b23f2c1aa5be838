"""Meet a caller's `gtol` by gradients alone, where the values can show no more progress."""

import math

from osculate.arrays.space import Vector
from osculate.problems.problem import Point
from osculate.steps.model import Model
from osculate.verdict.probes import MOST_PROBES, Probes
from osculate.verdict.tolerances import gradient_norm

FORCING = 1e-2  # The share of the gradient that an inexact Newton step may leave.
LENGTHS = (1.0, 0.5, 0.1)
LEAST_PROGRESS = 0.1  # A step that removes less of the gradient has met the gradient's own noise.


def shrink_gradient(model: Model, old: Point, free: Vector | None, ceiling: float) -> Point | None:
    """Return the end of a Newton step, if it shortens the gradient and stays below `ceiling`."""
    problem, probes = model.problem, Probes(model.problem, old, free, model.learn)
    goal = FORCING * probes.whole
    step = probes.newton_step(
        model.precondition, lambda one: one.leverage <= goal, MOST_PROBES
    ).step
    if not 0 < problem.space.largest(step) < math.inf:
        return None
    norm = gradient_norm(problem, old.x, old.gradient, 2)
    for length in LENGTHS:
        trial = problem.evaluate(problem.inside(old.x + length * step), ceiling)
        if trial.gradient is not None and trial.value <= ceiling:
            left = gradient_norm(problem, trial.x, trial.gradient, 2) / norm
            if left < 1 - length * LEAST_PROGRESS:
                return trial
    return None
