"""Fit a model that came with no start, or whose start failed."""

from typing import Any

import numpy as np

from osculate.core.reasons import Reason
from osculate.fitting.guesses import from_data, leaves_only_noise
from osculate.linalg.space import Array
from osculate.squares.judge import at
from osculate.squares.outcome import Outcome
from osculate.squares.search import Guesser, near, thinned
from osculate.squares.solve import confirmed, reviewed, search
from osculate.squares.task import Task

SEARCH_EFFORT = 400  # Guesses for each nonlinear parameter, when no start is given.


def guesser(task: Task, unknown: Array | None) -> Guesser:
    """Guess from the data for unknown starts; after a failed start, also near it."""
    curve: Any = task.residuals.model

    def guess(random: np.random.Generator, count: int) -> Array:
        start = task.setup[0]
        drawn = from_data(curve.x, task.residuals.target, len(start))(random, count)
        if unknown is not None:
            return np.where(unknown, drawn, start)
        return np.where(random.random((count, 1)) < 0.6, near(start)(random, count), drawn)

    return guess


def solve_unaided(task: Task, unknown: Array) -> Outcome:
    """Try SciPy's start, and search on unless its fit leaves nothing but noise."""
    guess, curve = guesser(task, unknown), task.residuals
    small = thinned(task)
    if small is task:
        outcome = reviewed(task, task.setup)
    else:  # A hopeless start must not cost many passes over large data.
        first = small.attempt(task.setup)
        limit = 30 if first.reason == Reason.CONVERGED and first.regular else 1
        outcome = reviewed(task.variant(evaluation_limit=limit), at(task.setup, first.x))
    if outcome.reason == Reason.CONVERGED and outcome.regular:
        outcome = confirmed(task, outcome, guess)
        x, y = curve.model.x, curve.whiten(curve.target)  # type: ignore[attr-defined]
        if outcome.cost <= 100 * outcome.noise or leaves_only_noise(x, y, outcome.residuals):
            return outcome
    return confirmed(task, search(task, outcome, guess, SEARCH_EFFORT), guess)
