"""Meet a caller's `gtol` by gradients alone, where the values can show no more progress."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from osculate.verdict.survey import Survey

if TYPE_CHECKING:
    from osculate.solvers.minimize import Run

FORCING = 1e-2  # The share of the gradient that an inexact Newton step may leave.
LENGTHS = (1.0, 0.5, 0.1)
LEAST_PROGRESS = 0.9  # A step that leaves more of the gradient has met the gradient's own noise.
NOISE_MARGIN = 100.0  # The noise is only an estimate, and a rise of this many is not chance.


def shrink_gradient(run: Run) -> bool:
    """Take a Newton step if it shortens the gradient, and say whether it did."""
    problem, old = run.problem, run.point
    norm = run.stopping.gradient_norm(old, run.gradient, 2)
    survey = Survey(run.model, run.stopping, old, run.gradient, run.free)
    step = survey.inexact_newton_step(FORCING)
    if not 0 < problem.space.largest(step) < math.inf:
        return False
    ceiling = old.value + NOISE_MARGIN * survey.worth
    for length in LENGTHS:
        trial = problem.evaluate(problem.inside(old.x + length * step), ceiling)
        if trial.gradient is not None and trial.value <= ceiling:
            left = run.stopping.gradient_norm(trial, trial.gradient, 2) / norm
            if left < 1 - length * (1 - LEAST_PROGRESS):
                run.move_to(trial)
                return True
    return False
