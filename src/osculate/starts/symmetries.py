"""Of parameters that give the same curve, choose those that a person would write."""

from collections.abc import Iterator

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.squares import SquaresProblem
from osculate.starts.search import with_linear_solved

TURN = 2 * np.pi
# Two curves are the same to this share of the residuals, or for an exact fit, of the data.
SAME_RESIDUALS, SAME_DATA = 1e-4, 1e-10
FASTEST_ALIAS = 1e12  # In bands. Beyond it, folding leaves no digits.


def tidied(problem: SquaresProblem, x: Array, linear: Array, movable: Array) -> Array:
    """Prefer positive widths, rates and amplitudes, and phases within half a turn of zero."""
    residuals, data = (
        problem.residuals(x.copy()),
        problem.residuals.whiten(problem.residuals.target),
    )
    slack = SAME_RESIDUALS * np.linalg.norm(residuals) + SAME_DATA * np.linalg.norm(data)

    def is_same(other: Array) -> bool:
        inside = ((problem.parameters.lower <= other) & (other <= problem.parameters.upper)).all()
        return bool(inside and np.linalg.norm(problem.residuals(other.copy()) - residuals) <= slack)

    units, free, phases = np.eye(len(x)), movable & ~linear, np.zeros(len(x), bool)
    for j in np.flatnonzero(free):
        phases[j] = is_same(x + TURN * units[j]) and not is_same(x + units[j])
    dislike = np.where(phases, 0, np.where(linear, 1, len(x)))
    for _ in range(len(x)):
        others = np.array(list(_reflections(x, free, phases))).reshape(-1, len(x))
        if linear.any():
            others = np.vstack([others, with_linear_solved(problem, others, linear)[1]])
        better = (one for one in others if dislike @ (one < 0) < dislike @ (x < 0))
        if (found := next(filter(is_same, better), None)) is None:
            break
        x = found
    wrapped = np.where(phases, x - TURN * np.round(x / TURN), x)
    return wrapped if phases.any() and is_same(wrapped) else x


def slower_aliases(x: Array, free: Array, spacing: float) -> Array:
    """On evenly spaced points a fast oscillation equals a slow one. Return the candidates.

    Each parameter in `free` is tried as an angular frequency, a plain one, and a period.
    """
    found = []
    for j in free:
        for power, band in ((1, TURN / spacing), (1, 1 / spacing), (-1, 1 / spacing)):
            frequency = x[j] ** power
            if 0.5 * band < abs(frequency) < FASTEST_ALIAS * band:
                folded = (frequency - band * np.round(frequency / band)) ** power
                found.append(np.where(np.arange(len(x)) == j, folded, x))
    return np.array(found).reshape(-1, len(x))


def _reflections(x: Array, free: Array, phases: Array) -> Iterator[Array]:
    units = np.eye(len(x), dtype=bool)
    for j in np.flatnonzero(free & ~phases & (x < 0)):
        for k in np.flatnonzero(free):  # Alone when k is j, or else with a partner.
            yield np.where(units[j] | units[k], -x, x)
    for j in np.flatnonzero(phases):
        yield x + np.pi * units[j]
