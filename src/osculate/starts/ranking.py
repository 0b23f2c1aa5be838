"""Which of two ends of least squares is the better."""

import math

import numpy as np

from osculate.arrays.space import TINY, Array
from osculate.derivatives.differences import SCHEMES
from osculate.problems.parameters import Parameters
from osculate.problems.problem import NEAR_ZERO
from osculate.problems.reasons import Reason
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.site import RUNAWAY

TIE = 1e-7  # Of the cost. Runs that end on one minimum differ by less.
PLATEAU_TIE = 1e-3  # A doubtful end that gains less on a plateau is further out on the same one.


def ceiling(outcome: Outcome) -> float:
    """Huge parameters make rounding noise, and a low cost may owe something to that."""
    most = outcome.cost + outcome.noise
    return most if most < math.inf else math.inf  # NaN would compare as no worse.


def ties(one: Outcome, other: Outcome) -> bool:
    margin = TIE * other.cost + 2 * min(one.noise, other.noise)
    return abs(ceiling(one) - ceiling(other)) <= margin


def is_better(new: Outcome, old: Outcome) -> bool:
    """The lower is better. Of two that fit equally well, a success beats a failure."""
    is_success = new.reason == Reason.CONVERGED
    if old.reason == Reason.PLATEAU and not (is_success and new.is_definite):
        return ceiling(new) < (1 - PLATEAU_TIE) * old.cost - old.slack - new.slack
    if ties(new, old):
        return is_success and old.reason != Reason.CONVERGED
    return ceiling(new) < ceiling(old)


def is_on_plateau(new: Outcome, old: Outcome, parameters: Parameters) -> bool:
    """Say whether `new` may have ended on the plateau of `old`, whatever rank its Jacobian has.

    Both may have faded to zero. Or it has run off, and differences there make up columns.
    """
    if old.reason != Reason.PLATEAU:
        return False
    if max(old.cost, new.cost) <= NEAR_ZERO * old.first_cost:
        return True
    sizes = np.where(parameters.start == 0, 1.0, abs(parameters.start))
    is_level = new.derivatives in SCHEMES and new.cost > (1 - PLATEAU_TIE) * old.cost
    return is_level and bool((abs(new.x) > RUNAWAY * sizes).any())


def better(old: Outcome, new: Outcome) -> Outcome:
    """Return the better, or else `old`, with the work of both and any stop by the caller."""
    kept, other = (new, old) if is_better(new, old) else (old, new)
    kept.add_work(other)
    if other.reason == Reason.STOPPED:
        kept.reason, kept.message = other.reason, other.message
    return kept


def magnitude(points: Array) -> Array:
    """Of ends that fit alike, the one with the least is no alias of an oscillation."""
    return np.asarray(np.log(abs(points) + TINY).sum(axis=-1))
