"""Which parameters the data determine, here or anywhere."""

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.draws import elsewhere
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.run import linearized
from osculate.solvers.squares.vectors import LEAST_SCALE

# A parameter is undetermined if its share of the null space is this many times what the Jacobian's
# error could leak into it, within these limits.
LEAK_MARGIN, LEAK_LIMITS = 10, (1e-7, 1e-2)
RANK_LOOKS, EFFECT_LOOKS = 4, 24  # Random points. A model may be flat or undefined at most.


def undetermined(outcome: Outcome, movable: Array) -> tuple[Array, Array]:
    return covariance_root(outcome.r_factor, outcome.cutoff, movable)


def covariance_root(r_factor: Array, cutoff: float, movable: Array) -> tuple[Array, Array]:
    """Return which parameters the data do not determine, and B with BBᵀ = (JᵀJ)⁻¹ for the rest."""
    norms = np.linalg.norm(r_factor, axis=0)
    seen = movable & (norms > LEAST_SCALE)
    lost = movable & ~seen
    if not seen.any():
        return lost, np.empty((len(movable), 0))
    _, singular, right = np.linalg.svd(r_factor[:, seen] / norms[seen])
    kept = singular > 2 * cutoff * singular[0]
    leak = np.clip(LEAK_MARGIN * cutoff / singular[kept][-1], *LEAK_LIMITS)
    lost[seen] = np.linalg.norm(right[~kept], axis=0) > leak
    root = np.zeros((len(movable), np.count_nonzero(kept)))
    root[seen] = (right[kept] / singular[kept, None] / norms[seen]).T
    return lost, root


def is_always_singular(problem: SquaresProblem, options: Options) -> bool:
    """Say whether the model's parameters are redundant wherever they stand."""
    parameters = problem.parameters
    places = map(parameters.starting_at, elsewhere(parameters, RANK_LOOKS))
    return not any(linearized(problem, place, options).full_rank for place in places)


def has_effect(problem: SquaresProblem, j: int) -> bool:
    """Say whether the model uses parameter j at all."""
    if problem.tape is not None:
        return problem.tape.uses(j)
    points, residuals = elsewhere(problem.parameters, EFFECT_LOOKS), problem.residuals
    for x, other in zip(points, np.roll(points, 1, axis=0), strict=True):
        moved = np.where(np.arange(len(x)) == j, other, x)
        if np.any(abs(residuals(moved) - residuals(x.copy())) > 0):
            return True
    return False
