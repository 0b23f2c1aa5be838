"""Fit a model that came with no start."""

from contextlib import suppress

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.reasons import Reason
from osculate.solvers.squares.judge import at
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.ranges import require_range
from osculate.solvers.squares.task import Task
from osculate.solvers.squares.vectors import LOWER, START, UPPER
from osculate.starts.guesses import from_data, guesser, rows_of, strong_frequencies
from osculate.starts.recovery import MOST_RECOVERED, confirmed, reviewed
from osculate.starts.runaways import has_run_away
from osculate.starts.samples import Sample
from osculate.starts.search import (
    MOST_POINTS,
    exploring,
    linear_parameters,
    polished,
    with_linear_solved,
    within_bounds,
)
from osculate.starts.symmetries import TURN, slower_aliases, tidied

EFFORT = 200  # Guesses in a round, for each nonlinear parameter.
MOST_ROUNDS = 12
LONG_RUN = 100  # Evaluations. A run this long may have crept along a valley to nowhere.
STAND_IN = 5000  # Points that stand in for larger data, until there is a good fit to them.


def solve_unaided(task: Task, unknown: Array) -> Outcome:
    """Try SciPy's start, and search on unless its fit leaves nothing but noise."""
    whole, best = Sample(task, rows_of(task)), None
    if len(whole.y) <= STAND_IN:  # A hopeless start must not cost many passes over large data.
        with suppress(ArithmeticError, ValueError):  # A fault of the model's own shows again below.
            best = _finished(task, task.setup[START])
        quick = best is not None and best.evaluations < LONG_RUN
        if best and quick and _is_final(whole, best) and not whole.hides_wiggles(best):
            negative = (best.x < 0) & unknown
            start = (
                tidied(task, best.x, ~np.ones_like(unknown), unknown) if negative.any() else best.x
            )
            return best if start is best.x else _better(best, _finished(task, start))
    search = Search(whole, unknown)
    # On large data, a second pass looks closely at whatever the first left unexplained.
    for _ in range(2):
        focus = whole.y - np.median(whole.y) if best is None else best.residuals
        sample = whole.thinned(STAND_IN, whole.without_outliers(focus), search.trials)
        start, sound = search.run(sample, best if sample is whole else None)
        if sample is not whole and best is not None and task.cost(start) > 1.02 * best.cost:
            break
        # Where the sample has no minimum, a long run on all the data would find none either.
        patient = sound or sample is whole or task.evaluation_limit is not None
        outcome = _finished(task if patient else task.variant(evaluation_limit=40), start)
        best = outcome if best is None else _better(best, outcome)
        if sample is whole or _is_final(whole, best):
            break
    assert best is not None
    require_range(task, best)
    if has_run_away(task, best):
        best.reason = Reason.PLATEAU
        best.message = (
            "The fit keeps improving as parameters grow without limit, so a simpler model suits "
            "these data. Use one, or bound or fix a parameter."
        )
    return best


def _finished(task: Task, start: Array) -> Outcome:
    return confirmed(task, reviewed(task, at(task.setup, start)), guesser(task))


def _is_final(sample: Sample, outcome: Outcome) -> bool:
    if outcome.reason != Reason.CONVERGED or not outcome.regular:
        return False
    y = sample.task.residuals.whiten(sample.y)
    return outcome.cost <= 1e-26 * (y @ y) or sample.leaves_only_noise(outcome.residuals)


def _ceiling(outcome: Outcome) -> float:
    """Huge parameters make rounding noise, and a low cost may owe something to that."""
    ceiling = outcome.cost + outcome.noise
    return ceiling if ceiling < np.inf else np.inf  # NaN would compare as no worse.


def _ties(one: Outcome, best: Outcome) -> bool:
    return abs(_ceiling(one) - _ceiling(best)) <= 1e-7 * best.cost + 2 * min(one.noise, best.noise)


def _better(old: Outcome, new: Outcome) -> Outcome:
    """Of two that fit equally well, a sound one wins, and then the later."""
    if _ties(new, old):
        worse = (new.reason == Reason.CONVERGED) < (old.reason == Reason.CONVERGED)
    else:
        worse = _ceiling(old) < _ceiling(new)
    kept, other = (old, new) if worse else (new, old)
    kept.add_work(other)
    return kept


def _best_from(task: Task, starts: Array, best: Outcome, pool: list[Outcome]) -> Outcome:
    for start in starts:
        pool.append(task.variant(evaluation_limit=300).attempt(at(task.setup, start)))
        best = _better(best, pool[-1])
    return best


class Search:
    """Rounds of guesses. Each redraws a few parameters of the best fit, and tries new starts."""

    def __init__(self, whole: Sample, unknown: Array) -> None:
        self.setup, self.unknown = whole.task.setup, unknown
        self.random = np.random.default_rng(0)
        self.frequencies = strong_frequencies(whole.rows, whole.y)
        gaps = np.diff(whole.rows[0, whole.order])
        self.spacing = np.median(gaps[gaps > 0]) if gaps.any() else np.nan
        few = whole.order[:: len(whole.y) // STAND_IN + 1]
        y = whole.y[few]
        self.trials = self._guess(whole.rows[:, few], y, y - np.median(y), 64)

    def _guess(self, rows: Array, y: Array, unexplained: Array, count: int) -> Array:
        guess = from_data(rows, y, unexplained, self.frequencies, len(self.unknown))
        drawn = within_bounds(guess(self.random, count), self.setup, self.random)
        return np.where(self.unknown, drawn, self.setup[START])

    def run(self, sample: Sample, first: Outcome | None) -> tuple[Array, bool]:
        """Return the best parameters, and whether they converged. `first` is an earlier fit."""
        task = exploring(sample.task)
        best = first or task.variant(evaluation_limit=100).attempt(self.setup)
        small = sample.thinned(MOST_POINTS, None, self.trials).task
        self.linear = linear_parameters(exploring(small), self.trials)
        self.drawn = np.flatnonzero(
            self.unknown & ~self.linear & (self.setup[LOWER] < self.setup[UPPER])
        )
        pool, idle = [best], 0
        for _ in range(MOST_ROUNDS if 0 < len(self.drawn) <= MOST_RECOVERED else 1):
            before = _ceiling(best)
            best = _best_from(task, self._round(sample, best, len(pool) == 1), best, pool)
            if best.cost <= before:
                aliases = slower_aliases(best.x, self.drawn, self.spacing)
                costs, starts = with_linear_solved(task, aliases, self.linear)
                best = _best_from(task, starts[np.argsort(costs)[:2]], best, pool)
            idle = idle + 1 if _ceiling(best) >= before * (1 - 1e-4) else 0
            best.residuals = task.residuals(best.x.copy())
            if idle >= (1 if _is_final(sample, best) else max(len(self.drawn), 2)):
                break
        # An oscillation has aliases that fit as well as it does. The slowest is the one meant.
        equals = [one.x for one in pool if _ties(one, best)] or [best.x]
        x = min(equals, key=lambda x: np.log(abs(x[self.drawn]) + 1e-300).sum())
        return tidied(task, x, self.linear, self.unknown), best.reason == Reason.CONVERGED

    def _round(self, sample: Sample, best: Outcome, first: bool) -> Array:
        count = EFFORT * min(len(self.drawn), 6) // (1 if sample.task.is_compiled else 4) + 1
        fresh = first or not best.cost < np.inf or not len(self.drawn)
        features = sample.without_outliers(sample.y - np.median(sample.y))
        left = features if fresh else sample.without_outliers(best.residuals)
        guesses = self._guess(sample.rows, sample.y, features, count)
        if not fresh:
            redrawn = self._guess(sample.rows, sample.y, left, count - count // 3)
            guesses[count // 3 :] = self._mutated(best.x, redrawn)
        small = sample.thinned(MOST_POINTS, left, self.trials).task
        return polished(exploring(small), guesses, self.linear)

    def _mutated(self, parent: Array, guesses: Array) -> Array:
        """Replace a few neighbours, such as one peak's place and width; some by another's value."""
        random, drawn = self.random, self.drawn
        shape = len(guesses), len(drawn)
        begin, length = random.integers([[[len(drawn)]], [[3]]], size=(2, len(guesses), 1))
        changed = (np.arange(len(drawn)) - begin) % len(drawn) <= length
        changed |= random.random(shape) < 0.3 / len(drawn)
        borrowed = parent[random.choice(drawn, shape)] * random.choice([1.0, 0.4], shape)
        values = np.where(random.random(shape) < 0.25, borrowed, guesses[:, drawn])
        children = np.tile(parent, (len(guesses), 1))
        children[:, drawn] = np.where(changed, values, parent[drawn])
        # A phase may be so large that it has lost its digits.
        children[: len(drawn)] = np.where(np.eye(len(parent))[drawn], parent % TURN, parent)
        return within_bounds(children, self.setup, random)
