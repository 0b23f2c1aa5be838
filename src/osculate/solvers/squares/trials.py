"""The certificate's calls and runs on a least-squares problem, far from where it was meant."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.domain import OUTSIDE_DOMAIN
from osculate.problems.draws import elsewhere
from osculate.problems.parameters import Parameters
from osculate.problems.problem import Point
from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.rank import covariance_root
from osculate.solvers.squares.run import linearized, run
from osculate.tape.dependence import uses
from osculate.verdict.site import Floor

GAUGE = 1e-7  # A singular value that the normal equations cannot tell from zero.
DAMPING_BLUR = 30.0  # In errors of the Jacobian. The damping that hides those blurs this much.
RANK_LOOKS, EFFECT_LOOKS = 4, 24  # Random points. A model may be flat or undefined at most.


def least_singular(outcome: Outcome) -> float:
    """Return the least singular value that inverse iteration can tell from zero."""
    return max(GAUGE, DAMPING_BLUR * outcome.cutoff)


class Trials:
    """Like differences, these do not count as evaluations. A model that fails has no cost."""

    def __init__(self, problem: SquaresProblem, parameters: Parameters, options: Options) -> None:
        self.problem, self.parameters, self.options = problem.exploring(), parameters, options

    @cached_property
    def given_cost(self) -> float:
        """The cost at the caller's start, if this run had another; else zero."""
        given = self.problem.origin
        cost = 0.0 if given is self.parameters.start else self.cost(given)
        return cost if cost < math.inf else 0.0

    @cached_property
    def _at_start(self) -> Outcome | None:
        return self._linearized(self.problem.origin)

    @property
    def first_norms(self) -> Array | float:
        """The norms of the Jacobian's columns at the caller's start."""
        return self._at_start.column_norms if self._at_start else math.nan

    def cost(self, x: Array) -> float:
        tape = self.problem.tape
        if tape is not None and not (tape.scalars or tape.branch.tape.guards):
            return self.problem.on_tape().cost(x)  # A large model takes far longer than its tape.
        with suppress(*OUTSIDE_DOMAIN):
            return self.problem.cost(x)
        return math.inf

    def _linearized(self, x: Array) -> Outcome | None:
        with suppress(*OUTSIDE_DOMAIN):
            there = linearized(self.problem, self.parameters.starting_at(x), self.options)
            return there if there.cost < math.inf else None
        return None

    def column_norms(self, x: Array) -> Array:
        there = self._linearized(x)
        return x * math.nan if there is None else there.column_norms

    def floor(self, x: Array, held: Array, evaluations: int, is_noisy: bool) -> Floor:
        """Minimize from x with some variables held. Central differences measure any noise first."""
        problem = self.problem.measuring_noise() if is_noisy else self.problem
        parameters = self.parameters.starting_at(x).holding(held, x[held])
        if not parameters.movable.any():
            return Floor(Point(x, self.cost(x), None), True)
        with suppress(*OUTSIDE_DOMAIN):
            end = run(problem, parameters, self.options.auxiliary(evaluations))
            is_settled = end.reason in (Reason.CONVERGED, Reason.STALLED)
            return Floor(Point(end.x, end.cost, None), is_settled)
        return Floor(Point(x, math.inf, None), False)

    def ranks_elsewhere(self, columns: Array) -> Iterator[int]:
        """Yield the rank of some columns of the Jacobian, at the start and at random points."""
        others = map(self._linearized, elsewhere(self.problem.parameters, RANK_LOOKS))
        for there in filter(None, chain([self._at_start], others)):
            yield covariance_root(there.r_factor, there.cutoff, columns)[1].shape[1]

    def starts_singular(self) -> bool:
        """Say whether a sparse Jacobian lacks a direction at the start already."""
        there = self._at_start
        return bool(there and there.flattest and there.flattest[1] <= least_singular(there))

    def has_effect(self, j: int) -> bool:
        """Say whether the model uses parameter j at all."""
        problem = self.problem
        if problem.tape is not None and problem.tape.scalars:
            return uses(problem.tape.branch.tape, j)
        points = elsewhere(problem.parameters, EFFECT_LOOKS)
        for x, other in zip(points, np.roll(points, 1, axis=0), strict=True):
            moved = np.where(np.arange(len(x)) == j, other, x)
            with suppress(*OUTSIDE_DOMAIN):
                if np.any(abs(problem.residuals(moved) - problem.residuals(x.copy())) > 0):
                    return True
        return False
