"""The certificate's calls and runs on a least-squares problem, counted against the budget."""

import math
from contextlib import suppress
from functools import cached_property

from osculate.arrays.space import Array
from osculate.problems.parameters import Parameters
from osculate.problems.problem import Point
from osculate.problems.reasons import Halt, Reason
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.run import linearized, run
from osculate.verdict.site import Floor

FLOOR_RUN = 100  # Evaluations. A floor that takes more is crawling, and counts as unsettled.
OUTSIDE_DOMAIN = (ArithmeticError, ValueError)  # What a model raises far from where it is meant.


class Trials:
    def __init__(
        self, problem: SquaresProblem, parameters: Parameters, options: Options, first: Outcome
    ) -> None:
        """`first` is the run whose end is in question."""
        self.problem, self.parameters, self.options = problem, parameters, options
        self.iterations, self.jacobians = first.iterations, first.jacobians
        self.evaluations, self.own_first_cost = first.evaluations, first.first_cost

    @cached_property
    def first_cost(self) -> float:
        """The cost at the caller's start, or at this run's own if that is higher."""
        own, given = self.parameters.start, self.problem.parameters.start
        other = 0.0 if own is given else self.cost(given)
        return max(self.own_first_cost, other if other < math.inf else 0.0)

    def _allowance(self) -> float:
        left = (self.options.evaluation_limit or math.inf) - self.evaluations
        if left <= 0:
            raise Halt(Reason.BUDGET, "")
        return left

    def _counted(self, outcome: Outcome) -> Outcome:
        self.evaluations += outcome.evaluations
        self.jacobians += outcome.jacobians
        return outcome

    def cost(self, x: Array) -> float:
        self._allowance()
        self.evaluations += 1
        with suppress(*OUTSIDE_DOMAIN):
            return self.problem.cost(x)
        return math.inf

    def column_norms(self, x: Array) -> Array:
        glance = linearized(self.problem, self.parameters.starting_at(x), self.options)
        return self._counted(glance).column_norms

    def floor(self, x: Array, held: Array) -> Floor:
        """Minimize from x with some variables held."""
        parameters = self.parameters.starting_at(x).holding(held, x[held])
        if not parameters.movable.any():
            return Floor(Point(x, self.cost(x), None), True)
        options = self.options.auxiliary(min(FLOOR_RUN, self._allowance()))
        with suppress(*OUTSIDE_DOMAIN):
            end = self._counted(run(self.problem, parameters, options))
            is_settled = end.reason in (Reason.CONVERGED, Reason.STALLED)
            return Floor(Point(end.x, end.cost, None), is_settled)
        return Floor(Point(x, math.inf, None), False)

    def resume(self, x: Array) -> Outcome:
        """Go on with the caller's own run from a lower point."""
        options = self.options.unwatched()
        if options.evaluation_limit:
            options = options.limited(self._allowance())
        outcome = self._counted(run(self.problem, self.parameters.starting_at(x), options))
        self.iterations += outcome.iterations + 1
        return outcome

    def charge(self, outcome: Outcome) -> Outcome:
        """Give the outcome the counts of all the work."""
        outcome.iterations, outcome.jacobians = self.iterations, self.jacobians
        outcome.evaluations, outcome.first_cost = self.evaluations, self.own_first_cost
        return outcome
