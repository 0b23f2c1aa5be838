"""Fit a model that came with no start."""

from contextlib import suppress

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.draws import within_bounds
from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.certified import run_certified
from osculate.solvers.squares.fits import is_compilable
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.ranges import require_range
from osculate.solvers.squares.run import run
from osculate.starts.guesses import from_data, guesser, rows_of, strong_frequencies
from osculate.starts.ranking import better, ceiling, magnitude, ties
from osculate.starts.recovery import BLACK_BOX_THRIFT, MOST_RECOVERED, confirmed
from osculate.starts.samples import Sample
from osculate.starts.search import (
    MOST_DIMENSIONS,
    MOST_POINTS,
    linear_parameters,
    polished,
    with_linear_solved,
)
from osculate.starts.symmetries import TURN, slower_aliases, tidied

EFFORT = 200  # Guesses in a round, for each nonlinear parameter.
MOST_ROUNDS = 12
LONG_RUN = 100  # Evaluations. A run this long may have crept along a valley to nowhere.
STAND_IN = 5000  # Points that stand in for larger data, until there is a good fit to them.
PASSES = 2  # On large data, the second looks closely at whatever the first left unexplained.
WORSE = 1.02  # A start from a sample that costs this much more is not worth a run on all data.
# Evaluations: for the default start, for a promising one, and on large data for a doubtful one.
FIRST_RUN, FULL_RUN, DOUBTFUL_RUN = 100, 300, 40
TRIALS = 64  # Guesses at which to learn how the model treats its parameters and its points.
EXACT = 1e-26  # Of the data's sum of squares: a cost that is only rounding.
PROGRESS = 1e-4  # Of the cost. A round that gains less has found nothing new.
ALIASES_TRIED = 2  # The best-fitting ones. Most candidates are not frequencies at all.
# A mutation redraws up to this many neighbours and, on average, this many others. This share of the
# new values is borrowed from another parameter, whole or times this factor.
NEIGHBOURS, STRAYS, BORROWED, BORROWED_FACTOR = 3, 0.3, 0.25, 0.4


def solve_unaided(problem: SquaresProblem, options: Options, unknown: Array) -> Outcome:
    """Try SciPy's start, and search on unless its fit leaves nothing but noise."""
    whole, best = Sample(problem, rows_of(problem)), None
    if len(whole.y) <= STAND_IN:  # A hopeless start must not cost many passes over large data.
        with suppress(ArithmeticError, ValueError):  # A fault of the model's own shows again below.
            best = _finished(problem, options, problem.parameters.start)
        if best is not None and best.reason == Reason.STOPPED:
            return best
        quick = best is not None and best.evaluations < LONG_RUN
        if best and quick and _is_final(whole, best) and not whole.hides_wiggles(best):
            negative = (best.x < 0) & unknown
            start = (
                tidied(problem, best.x, ~np.ones_like(unknown), unknown)
                if negative.any()
                else best.x
            )
            return best if start is best.x else better(_finished(problem, options, start), best)
    search = Search(whole, options, unknown)
    for _ in range(PASSES):
        focus = whole.y - np.median(whole.y) if best is None else best.residuals
        sample = whole.thinned(STAND_IN, whole.without_outliers(focus), search.trials)
        start, sound = search.run(sample, best if sample is whole else None)
        if sample is not whole and best is not None and problem.cost(start) > WORSE * best.cost:
            break
        # Where the sample has no minimum, a long run on all the data would find none either.
        patient = sound or sample is whole or options.evaluation_limit is not None
        outcome = _finished(problem, options if patient else options.limited(DOUBTFUL_RUN), start)
        best = outcome if best is None else better(outcome, best)  # A tie goes to the tidied.
        if best.reason == Reason.STOPPED:
            return best
        if sample is whole or _is_final(whole, best):
            break
    assert best is not None
    require_range(problem, best)
    if best.residuals is None:
        best.residuals = problem.residuals(best.x.copy())
    if best.reason == Reason.PLATEAU:
        best.message = (
            "The fit keeps improving as parameters grow without limit, so a simpler model suits "
            "these data. Use one, or bound or fix a parameter."
        )
    return best


def _finished(problem: SquaresProblem, options: Options, start: Array) -> Outcome:
    outcome = run_certified(problem, problem.parameters.starting_at(start), options)
    return confirmed(problem, options, outcome, guesser(problem))


def _is_final(sample: Sample, outcome: Outcome) -> bool:
    if outcome.reason != Reason.CONVERGED or not outcome.full_rank:
        return False
    y = sample.problem.residuals.whiten(sample.y)
    return outcome.cost <= EXACT * (y @ y) or sample.leaves_only_noise(outcome.residuals)


class Search:
    """Rounds of guesses. Each redraws a few parameters of the best fit, and tries new starts."""

    def __init__(self, whole: Sample, options: Options, unknown: Array) -> None:
        self.parameters, self.options, self.unknown = whole.problem.parameters, options, unknown
        self.random = np.random.default_rng(0)
        self.frequencies = strong_frequencies(whole.rows, whole.y)
        gaps = np.diff(whole.rows[0, whole.order])
        self.spacing = np.median(gaps[gaps > 0]) if gaps.any() else np.nan
        few = whole.order[:: len(whole.y) // STAND_IN + 1]
        y = whole.y[few]
        self.trials = self._guess(whole.rows[:, few], y, y - np.median(y), TRIALS)

    def _guess(self, rows: Array, y: Array, unexplained: Array, count: int) -> Array:
        guess = from_data(rows, y, unexplained, self.frequencies, len(self.unknown))
        drawn = within_bounds(guess(self.random, count), self.parameters, self.random)
        return np.where(self.unknown, drawn, self.parameters.start)

    def run(self, sample: Sample, first: Outcome | None) -> tuple[Array, bool]:
        """Return the best parameters, and whether they converged. `first` is an earlier fit."""
        problem = sample.problem.exploring()
        best = first or run(problem, self.parameters, self.options.auxiliary(FIRST_RUN))
        small = sample.thinned(MOST_POINTS, None, self.trials).problem
        self.linear = linear_parameters(small.exploring(), self.trials)
        self.drawn = np.flatnonzero(self.unknown & ~self.linear & self.parameters.movable)
        pool, idle = [best], 0
        for _ in range(MOST_ROUNDS if 0 < len(self.drawn) <= MOST_RECOVERED else 1):
            before = ceiling(best)
            best = self._best_from(problem, self._round(sample, best, len(pool) == 1), best, pool)
            if best.cost <= before:
                aliases = slower_aliases(best.x, self.drawn, self.spacing)
                costs, starts = with_linear_solved(problem, aliases, self.linear)
                best = self._best_from(
                    problem, starts[np.argsort(costs)[:ALIASES_TRIED]], best, pool
                )
            idle = idle + 1 if ceiling(best) >= before * (1 - PROGRESS) else 0
            best.residuals = problem.residuals(best.x.copy())
            if idle >= (1 if _is_final(sample, best) else max(len(self.drawn), 2)):
                break
        # An oscillation has aliases that fit as well as it does. The slowest is the one meant.
        equals = [one.x for one in pool if ties(one, best)] or [best.x]
        x = min(equals, key=lambda x: float(magnitude(x[self.drawn])))
        return tidied(problem, x, self.linear, self.unknown), best.reason == Reason.CONVERGED

    def _best_from(
        self, problem: SquaresProblem, starts: Array, best: Outcome, pool: list[Outcome]
    ) -> Outcome:
        options = self.options.auxiliary(FULL_RUN)
        for start in starts:
            pool.append(run(problem, self.parameters.starting_at(start), options))
            best = better(pool[-1], best)
        return best

    def _round(self, sample: Sample, best: Outcome, first: bool) -> Array:
        thrift = 1 if is_compilable(sample.problem) else BLACK_BOX_THRIFT
        count = EFFORT * min(len(self.drawn), MOST_DIMENSIONS) // thrift + 1
        fresh = first or not best.cost < np.inf or not len(self.drawn)
        features = sample.without_outliers(sample.y - np.median(sample.y))
        left = features if fresh else sample.without_outliers(best.residuals)
        guesses = self._guess(sample.rows, sample.y, features, count)
        if not fresh:
            redrawn = self._guess(sample.rows, sample.y, left, count - count // 3)
            guesses[count // 3 :] = self._mutated(best.x, redrawn)
        small = sample.thinned(MOST_POINTS, left, self.trials).problem
        return polished(small.exploring(), self.options, guesses, self.linear)

    def _mutated(self, parent: Array, guesses: Array) -> Array:
        """Replace a few neighbours, such as one peak's place and width; some by another's value."""
        random, drawn = self.random, self.drawn
        shape = len(guesses), len(drawn)
        begin, length = random.integers([[[len(drawn)]], [[NEIGHBOURS]]], size=(2, len(guesses), 1))
        changed = (np.arange(len(drawn)) - begin) % len(drawn) <= length
        changed |= random.random(shape) < STRAYS / len(drawn)
        borrowed = parent[random.choice(drawn, shape)] * random.choice(
            [1.0, BORROWED_FACTOR], shape
        )
        values = np.where(random.random(shape) < BORROWED, borrowed, guesses[:, drawn])
        children = np.tile(parent, (len(guesses), 1))
        children[:, drawn] = np.where(changed, values, parent[drawn])
        # A phase may be so large that it has lost its digits.
        children[: len(drawn)] = np.where(np.eye(len(parent))[drawn], parent % TURN, parent)
        return within_bounds(children, self.parameters, random)
