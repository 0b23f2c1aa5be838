"""A start for peaks whose places are given: one width for all of them."""

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.squares import SquaresProblem
from osculate.starts.guesses import rows_of
from osculate.starts.search import exploring, linear_parameters, with_linear_solved

FEWEST_UNKNOWN = 4  # Two peaks' heights and widths. For fewer, the search is quick as it is.
WIDTHS = 8  # They are tried from the spacing of the points up to this share of their range.
WIDEST = 0.2


def start_widths(problem: SquaresProblem, unknown: Array) -> None:
    """Give the unknown nonlinear parameters the one value that fits best, with the rest solved.

    The search draws each parameter by itself, and seldom gets several widths right at once.
    """
    parameters = problem.parameters
    if np.count_nonzero(unknown) < FEWEST_UNKNOWN:
        return
    x, given = rows_of(problem)[0], parameters.start[~unknown]
    if np.count_nonzero((x.min() < given) & (given < x.max())) < 2:  # No places are given.
        return
    widths = np.ptp(x) * np.geomspace(1 / len(x), WIDEST, WIDTHS)
    # A parameter with two bounds, such as a share, keeps its start between them.
    is_open = unknown & (np.ptp(parameters.bounds, axis=0) > widths[-1]) & (parameters.upper != 1)
    guesses = np.vstack(
        [parameters.clip(np.where(is_open, widths[:, None], parameters.start)), parameters.start]
    )
    explored = exploring(problem)
    linear = linear_parameters(explored, guesses[::-1][1:]) & unknown
    costs, starts = with_linear_solved(explored, guesses, linear)
    if np.isfinite(costs).any():
        problem.parameters = parameters.starting_at(starts[np.nanargmin(costs)].copy())
