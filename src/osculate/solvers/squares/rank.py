"""Which parameters the data determine."""

import numpy as np

from osculate.arrays.space import Array
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.vectors import LEAST_SCALE

# A parameter is undetermined if its share of the null space is this many times what the Jacobian's
# error could leak into it, within these limits.
LEAK_MARGIN, LEAK_LIMITS = 10, (1e-7, 1e-2)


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
