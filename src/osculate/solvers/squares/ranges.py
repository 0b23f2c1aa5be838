"""Refuse a problem whose squares float64 cannot hold, which would end in a wrong verdict."""

import math
from typing import Any

import numpy as np

from osculate.arrays.space import Array, dot
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.solvers.squares.outcome import Outcome

SMALLEST, LARGEST = 1e-145, 1e150
LEAST_SQUARE, MOST_SQUARE = SMALLEST**2, LARGEST**2
STEP = 1e-3  # Relative to a variable, to measure its derivative.
FELT = 1e-9  # A smaller relative change in the residuals does not count as an effect.


def require_data_range(residuals: Residuals) -> None:
    data = residuals.whiten(residuals.target) if residuals.weight.size else residuals.target
    if not LEAST_SQUARE < dot(data, data) < MOST_SQUARE and (size := _largest(data)):
        raise _refusal("The data, divided by any `sigma`, are", size)


def require_range(problem: SquaresProblem, outcome: Outcome) -> None:
    """Look into a run that ended without full rank, or with a cost near the ends of the range."""
    if (outcome.full_rank or outcome.passed) and LEAST_SQUARE < outcome.cost < MOST_SQUARE:
        return
    start, data = problem.parameters.start, problem.residuals
    if not outcome.is_dense and _are_inside(outcome.cost**0.5, outcome.column_norms):
        return
    first = data(start.copy())
    size = _largest(data.whiten(data.target)) or _largest(first)
    if _is_outside(size):
        raise _refusal("The residuals at the start are", size)
    ratios = size / abs(start)
    for j in np.flatnonzero((start != 0) & ((ratios < SMALLEST) | (ratios > LARGEST))):
        if _is_outside(size / abs(start[j])):
            moved = problem.parameters.clip(start * (1 - STEP * (np.arange(len(start)) == j)))
            change = _largest(data(moved.copy()) - first)
            slope = max(change / abs(moved[j] - start[j]), math.ulp(0.0))
            if FELT * size < change < size and _is_outside(slope):
                raise _refusal(f"The derivative by parameter {j} is", slope)


def _are_inside(*sizes: Any) -> bool:
    return all(np.min(one) > SMALLEST and np.max(one) < LARGEST for one in sizes)


def _largest(values: Array) -> float:
    return float(abs(values).max(initial=0.0))


def _is_outside(size: float) -> bool:
    return 0 < size < SMALLEST or LARGEST < size < math.inf


def _refusal(subject: str, size: float) -> ValueError:
    return ValueError(
        f"{subject} about {size:.0e}, too {'small' if size < 1 else 'large'} to square. Least "
        f"squares needs {SMALLEST:g} to {LARGEST:g}: change the units, or the start."
    )
