"""A start for a sum of peaks: one width for all of them, and places where the data stand out.

The general search draws each parameter by itself, and seldom gets several peaks right at once.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.formula.layout import bare
from osculate.formula.model import Formula
from osculate.formula.shapes import SHARE
from osculate.problems.parameters import Parameters
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.options import DEFAULTS
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.run import run
from osculate.starts.guesses import rows_of
from osculate.starts.samples import Sample
from osculate.starts.search import linear_parameters, with_linear_solved

FEWEST_UNKNOWN = 4  # Two peaks' heights and widths. For fewer, the search is quick as it is.
# So many widths are tried, from the spacing of the points up to this share of their range.
WIDTHS, WIDEST = 8, 0.2
# In the first runs a width keeps this share of its first value. At zero it may have no slope.
NARROWEST = 1e-2
NARROWEST_PLACED = 0.5  # While peaks are placed: the share of the narrowest width that is tried.
MOST_GROWTH = 2.0  # Likewise, the factor by which one run may widen a peak.
SHORT_RUN = 15  # Evaluations, to settle the peaks placed so far.
SMOOTHING = 100  # A peak is looked for among so many running means of the residuals.


def start_peaks(problem: SquaresProblem, unknown: Array) -> None:
    """Improve the problem's start, if it has two or more peaks."""
    if np.count_nonzero(unknown) < FEWEST_UNKNOWN:
        return
    x, given = rows_of(problem)[0], problem.parameters.start[~unknown]
    peaks = _unplaced(problem, unknown)
    if np.count_nonzero((x.min() < given) & (given < x.max())) + len(peaks) < 2:
        return
    explored, widths = problem.exploring(), np.ptp(x) * np.geomspace(WIDEST, 1 / len(x), WIDTHS)
    places = [peak[0] for peak in peaks]
    start = problem.parameters.start.copy()
    start[places] = np.quantile(x, np.linspace(0, 1, len(places) + 2)[1:-1])
    is_open = unknown & ~(problem.parameters.bounds.T == SHARE).all(axis=1)
    is_open[places] = False
    guesses = problem.parameters.clip(np.where(is_open, widths[:, None], start))
    linear = linear_parameters(explored, guesses[1:2]) & is_open
    # A baseline that is far off hides the peaks in its rounding, so look again once it is solved.
    linear |= linear_parameters(explored, _best_of(explored, guesses[1:2], linear)[None]) & is_open
    start = _best_of(explored, np.vstack([guesses, start]), linear)
    is_width = is_open & ~linear
    if peaks:
        outcome = _Placer(explored, x, peaks, linear, widths).best(start, is_width)
    else:
        outcome = _settled(explored, start, is_width)
    if outcome.cost < np.inf:
        problem.parameters = problem.parameters.starting_at(outcome.x.copy())


def _settled(problem: SquaresProblem, start: Array, is_width: Array) -> Outcome:
    """A step that takes a width below zero may meet NaN, and stall there. A bound lets it slide."""
    lower, upper = problem.parameters.bounds
    lower = np.where(is_width & (start > 0), np.maximum(lower, NARROWEST * start), lower)
    return run(problem, Parameters(start, lower, upper), DEFAULTS.limited(SHORT_RUN))


def _best_of(problem: SquaresProblem, guesses: Array, linear: Array) -> Array:
    costs, starts = with_linear_solved(
        problem, problem.parameters.clip(guesses), linear & problem.parameters.movable
    )
    return starts[np.argsort(costs)[0]].copy()


def _unplaced(problem: SquaresProblem, unknown: Array) -> list[list[int]]:
    """Return, for each line shape whose centre has no start, that and its unknown widths."""
    curve: Any = problem.residuals.model
    model, found = bare(curve.model), {}
    for _, (centre, _), *widths in model.peaks() if isinstance(model, Formula) else ():
        names = [centre, *(name for name, limits in widths if name and limits != SHARE)]
        if centre and unknown[j := model.parameters.index(centre)]:
            found[j] = [k for k in map(model.parameters.index, names) if unknown[k]]
    return list(found.values())


class _Placer:
    """Puts one peak after another where the most is left to explain. Those to come have no area."""

    def __init__(
        self,
        problem: SquaresProblem,
        x: Array,
        peaks: list[list[int]],
        linear: Array,
        widths: Array,
    ) -> None:
        self.problem, self.peaks, self.linear, self.widths = problem, peaks, linear, widths
        self.x, self.order = x, np.argsort(x)
        self.window = np.hanning(len(x) // SMOOTHING + 3)

    def best(self, start: Array, is_width: Array) -> Outcome:
        """A broad dip may explain more than one peak does, so try peaks of one sign first."""
        problem, outcomes = self.problem, []
        areas = [
            _area_of(problem, start, peak[0], self.linear, self.widths[0]) for peak in self.peaks
        ]
        start = start.copy()
        start[[j for area in areas for j in area]] = 0.0
        start = _best_of(self._without(start, areas), start[None], self.linear)
        left = self._unexplained(start)
        sign = 1 if left.max() > -left.min() else -1
        for signs in ((sign,), (-sign,), (sign, -sign)):
            outcomes.append(_settled(problem, self._placed(start.copy(), areas, signs), is_width))
            residuals = problem.residuals(outcomes[-1].x.copy())
            if Sample(problem, self.x[None]).leaves_only_noise(residuals):
                break
        return min(outcomes, key=lambda outcome: np.nan_to_num(outcome.cost, nan=np.inf))

    def _without(self, start: Array, areas: list[list[int]]) -> SquaresProblem:
        given = self.problem.parameters
        held = given.starting_at(given.clip(start)).holding([j for one in areas for j in one], 0.0)
        return replace(self.problem, parameters=held)

    def _narrowest_minimum(self, problem: SquaresProblem, guesses: Array) -> Array:
        """Widen a peak only while that gains. A far wider one would cover its neighbours too."""
        flat = problem.parameters.clip(guesses.reshape(-1, guesses.shape[-1]))
        costs, starts = with_linear_solved(problem, flat, self.linear & problem.parameters.movable)
        outward = np.nan_to_num(costs, nan=np.inf).reshape(len(guesses), -1)[:, ::-1]
        has_risen = np.cumsum(np.diff(outward, prepend=outward[:, :1]) > 0, axis=1) > 0
        return starts[np.argmin(np.where(has_risen, np.inf, outward)[:, ::-1])].copy()

    def _unexplained(self, x: Array) -> Array:
        left = self.problem.residuals(self.problem.parameters.clip(x))[self.order]
        return np.convolve(left - np.median(left), self.window, "same")

    def _placed(self, start: Array, areas: list[list[int]], signs: tuple[int, ...]) -> Array:
        given, peaks, widths = self.problem.parameters, self.peaks, self.widths
        narrowest = given.clip(np.full(len(start), NARROWEST_PLACED * widths[-1]))
        for k, (centre, *own) in enumerate(peaks):
            start[[j for area in areas[k:] for j in area]] = 0.0
            extremes = np.argmax(np.outer(signs, self._unexplained(start)), axis=1)
            guesses = np.tile(start, (len(signs), len(widths), 1))
            guesses[..., centre] = self.x[self.order[extremes], None]
            guesses[..., own] = widths[:, None]
            so_far = self._without(start, areas[k + 1 :])
            start = self._narrowest_minimum(so_far, guesses)

            lower, upper = so_far.parameters.bounds
            for _, *placed in peaks[: k + 1]:
                lower[placed] = narrowest[placed]
                widest = MOST_GROWTH * np.maximum(start, lower)[placed].max(initial=0.0)
                upper[placed] = np.minimum(upper[placed], widest)
            waiting = list({j for peak in peaks[k + 1 :] for j in peak} - {centre, *own})
            held = Parameters(np.maximum(start, lower), lower, upper).holding(
                waiting, start[waiting]
            )
            start = run(self.problem, held, DEFAULTS.limited(SHORT_RUN)).x.copy()
        return given.clip(start)


def _area_of(
    problem: SquaresProblem, start: Array, centre: int, linear: Array, move: float
) -> list[int]:
    """Return the linear parameter without which this centre has no effect, if there is one."""
    for j in np.flatnonzero(linear).tolist():
        here = np.where(linear, np.arange(len(start)) != j, start)
        there = here + move * (np.arange(len(start)) == centre)
        if np.array_equal(problem.residuals(here), problem.residuals(there)):
            return [j]
    return []
