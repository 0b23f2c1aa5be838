"""Check a Jacobian that the caller gave, or whose pattern the caller gave, against real calls."""

import math

import numpy as np

from osculate.arrays.space import NUMPY, TINY, Array
from osculate.problems.parameters import Parameters
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.outcome import Outcome

LEAST_SIZE = 1e-2  # Of a variable's start.
STEP, ROOT_PRECISIONS = 1e-5, 10  # Relative to a variable; and at least so many √precision.
# The Jacobian may miss this share of the change in the residuals, and this many times their noise.
ALLOWED_MISS, NOISES = 0.03, 10
SHORTER = 0.3  # The share of the step at which the residuals are checked for straightness...
STRAIGHT = 0.1  # ...to within this share of the miss.


def is_contradicted(problem: SquaresProblem, parameters: Parameters, outcome: Outcome) -> bool:
    """Say whether the Jacobian differs from the residuals' slope, beyond noise and kinks."""
    if outcome.is_exact:
        return False
    x, step = outcome.x, _test_step(problem, parameters, outcome)

    def change(share: float) -> Array:
        return (problem.residuals(parameters.clip(x + share * step)) - outcome.residuals) / share

    seen = change(1.0)
    miss = np.linalg.norm(seen - outcome.jacobian @ step)
    noise = outcome.noise / math.sqrt(2 * outcome.cost + outcome.noise + TINY)
    if not miss > ALLOWED_MISS * np.linalg.norm(seen) + NOISES * noise:
        return False
    has_room_behind = (parameters.clip(x - step) == x - step).all()
    shares = (SHORTER, -1.0) if has_room_behind else (SHORTER,)
    return all(np.linalg.norm(change(share) - seen) < STRAIGHT * miss for share in shares)


def _test_step(problem: SquaresProblem, parameters: Parameters, outcome: Outcome) -> Array:
    """Every variable should change the residuals alike, so that none hides another's error."""
    x, norms, movable = outcome.x, outcome.column_norms, parameters.movable
    sizes = np.maximum(abs(x), LEAST_SIZE * abs(parameters.start))
    sizes = np.where(sizes == 0, 1.0, sizes)
    effects = (norms * sizes)[movable & (norms > 0)]
    alike = np.sort(effects)[effects.size // 2] / norms if effects.size else sizes
    step = np.minimum(sizes, alike) * NUMPY.random(len(x), 5) * movable
    step *= max(STEP, ROOT_PRECISIONS * math.sqrt(problem.precision))
    step = np.where(parameters.clip(x + step) == x + step, step, -step)
    return parameters.clip(x + step) - x
