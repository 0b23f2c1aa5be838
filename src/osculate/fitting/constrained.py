"""Constraints between the parameters of a fit."""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from osculate.api.advice import ADVICE
from osculate.arrays.space import Array
from osculate.formula.layout import Layout
from osculate.formula.quantities import Relation, relations_from
from osculate.problems.parameters import Parameters
from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.sensitivity.conditioning import along_constraints
from osculate.sensitivity.factored import FactoredCovariance
from osculate.sensitivity.surfaces import Minimum
from osculate.solvers.squares.certified import run_certified
from osculate.solvers.squares.options import Options
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.run import linearized, run
from osculate.solvers.squares.site import RUNAWAY
from osculate.starts.ranking import PLATEAU_TIE

if TYPE_CHECKING:
    from osculate.api.results import Result

SAME_COST = 1e-6  # Relative. Two fits this close differ only in the order of their terms.


class Active(NamedTuple):
    """The constraints that bind at a fit."""

    texts: list[str]
    normals: Any = None  # Their gradients, as the rows of a sparse matrix.


class Constraints:
    """One that names a parameter which is not shared holds in every group."""

    def __init__(self, layout: Layout, given: Any, implied: Sequence[str] = ()) -> None:
        given = [] if given is None else [given] if isinstance(given, str) else list(given)
        self.layout, self.texts = layout, [*given, *implied]
        relations = [one for text in self.texts for one in relations_from(text, layout.positions)]
        relations.sort(key=lambda one: not one.is_equation)  # The order of the multipliers.
        self.relations = [Relation(layout.untied(slack), equal) for slack, equal in relations]

    def __bool__(self) -> bool:
        return bool(self.relations)

    def _rows(self, relation: Relation) -> int:
        varies = self.layout.local.intersection(relation.slack.names)
        return len(self.layout.groups) if varies else 1

    @property
    def equations(self) -> int:
        return sum(self._rows(one) for one in self.relations if one.is_equation)

    def broken(self, relation: Relation, x: Array) -> Any:
        slack = self.layout.value(relation.slack, x)
        return np.logical_not(slack == 0 if relation.is_equation else slack >= 0)

    def hold_at(self, x: Array) -> bool:
        return not any(self.broken(one, x).any() for one in self.relations)

    def violation(self, x: Array) -> float:
        slacks = [(self.layout.value(slack, x), equal) for slack, equal in self.relations]
        return float(
            sum(np.sum(abs(one if equal else np.minimum(one, 0))) for one, equal in slacks)
        )

    def free_count(self, active: Active, movable: Array) -> int:
        """Count the model's parameters. Like a bound, an inequality that binds takes none away."""
        if not (self.equations and active.texts):
            return int(movable.sum())
        normals, layout = active.normals[: self.equations], self.layout
        sizes = abs(normals).max(axis=0).toarray().ravel()
        scales = movable / np.where(sizes > 0, sizes, 1.0)
        unit = FactoredCovariance.of_errors(scales, layout.index, layout.is_local)
        return int(movable.sum()) - along_constraints(unit, normals)[1]

    def linked_to(self, support: Array) -> Array:
        """Return these positions, and those that share a constraint with one of them."""
        found = [support]
        for slack, _ in self.relations:
            at = np.array(np.broadcast_arrays(*(self.layout.positions[one] for one in slack.names)))
            found.append(at[..., np.isin(at, support).any(axis=0)].ravel())
        return np.unique(np.concatenate(found))

    def with_labels(self, message: str) -> str:
        """The solver numbers a constraint's entries, which in a global fit are its groups."""
        groups = self.layout.groups
        return re.sub(r"entry (\d+) of ", lambda k: f"the group {groups[int(k[1])]!r} of ", message)

    def for_solver(self) -> list[dict[str, Any]]:
        return [
            {
                "type": "eq" if equal else "ineq",
                "fun": partial(self.layout.value, slack),
                "name": slack.text,
            }
            for slack, equal in self.relations
        ]

    def active_in(self, result: "Result") -> Active:
        """Read the result of a solver that was given `for_solver`."""
        if not self.relations or not result.success:
            return Active([])
        ends = np.cumsum([self._rows(one) for one in self.relations])
        pairs = zip(self.relations, np.split(result.multipliers, ends[:-1]), strict=True)
        texts = [one.slack.text for one, forces in pairs if one.is_equation or forces.any()]
        return Active(texts, result.active_normals)


def solve_within(
    problem: SquaresProblem, parameters: Parameters, options: Options, constraints: Constraints
) -> "Result":
    from osculate.api.least_squares import least_squares

    data, given = problem.residuals, problem.jacobian
    scheme = None if problem.tape else problem.scheme  # It is of no use to trace again.
    result = least_squares(
        data,
        parameters.start,
        jac=(lambda x: data.whiten(given(x))) if given else scheme,
        bounds=(parameters.lower, parameters.upper),
        loss=problem.loss,
        jac_sparsity=problem.pattern,
        max_nfev=int(options.evaluation_limit) if options.evaluation_limit else None,
        progress=False,
        constraints=constraints.for_solver(),
    )
    if result.reason == Reason.INTERRUPTED:
        raise KeyboardInterrupt
    return result


def minimum_in(result: "Result", field: str) -> Minimum:
    """Read a solver's result for a profile. A point that breaks a constraint is outside."""
    is_feasible = result.success or not result.get("constr_violation", 0.0) > 0
    cost = result[field] if is_feasible else math.inf
    return Minimum(cost, result.x, math.ulp(result[field]), True, result.reason == Reason.BUDGET)


def within_constraints(
    problem: SquaresProblem, options: Options, constraints: Constraints, free: Outcome
) -> tuple[Outcome, Active]:
    """Return the best fit that meets the constraints. `free` is the best one without them."""
    if free.reason == Reason.STOPPED:
        return free, Active([])
    if free.reason == Reason.CONVERGED and not constraints.equations:
        free = _reordered(problem, options, constraints, free)
        if constraints.hold_at(free.x):
            return free, Active([])
    given = problem.parameters
    starts = [free.x, given.start] if free.cost < math.inf else [given.start]
    starts = [start for start in starts if problem.cost(start) < math.inf]
    results = [solve_within(problem, given.starting_at(x), options, constraints) for x in starts]
    if not results:
        return free, Active([])
    best = _best_of(results[0], results[-1], given)
    outcome = linearized(problem.measuring_noise(), given.starting_at(best.x), options)
    outcome.x, outcome.cost, outcome.residuals = best.x, best.cost, problem.residuals(best.x.copy())
    outcome.reason, outcome.passed = best.reason, 0
    outcome.message = constraints.with_labels(best.message)
    # The fit adds the advice again.
    outcome.message = outcome.message.removesuffix(ADVICE.get(best.reason, "")).rstrip()
    outcome.add_work(free)
    outcome.iterations += sum(result.nit for result in results)
    outcome.evaluations += sum(result.nfev for result in results)
    return outcome, constraints.active_in(best)


def _best_of(other: "Result", own: "Result", given: Parameters) -> "Result":
    """Choose between the run from the free fit and the one from the caller's own start."""
    if other.success and not own.success:
        sizes = abs(given.start) + (given.start == 0)
        # A run that starts far out on a plateau cannot know it for one, so it must do better.
        is_far_out = own.reason == Reason.PLATEAU and (abs(other.x) > RUNAWAY * sizes).any()
        margin = -PLATEAU_TIE if is_far_out else PLATEAU_TIE
        if other.cost > (1 + margin) * minimum_in(own, "cost").cost:
            return own
    return min(other, own, key=lambda result: (not result.success, result.cost))


def _reordered(
    problem: SquaresProblem, options: Options, constraints: Constraints, best: Outcome
) -> Outcome:
    """A constraint such as t1 <= t2 mostly says which of two like terms comes first: swap them."""
    given, positions = problem.parameters, constraints.layout.positions
    pairs = [one for one in constraints.relations if len(one.slack.names) == 2]
    for relation in pairs * len(pairs):  # As many passes as a bubble sort needs.
        first, second = (positions[name] for name in relation.slack.names)
        wrong = constraints.broken(relation, best.x)
        if np.shape(first) != np.shape(second) or not wrong.any():
            continue
        at, x = np.array([first, second])[..., wrong], best.x.copy()
        x[at] = x[at[::-1]]
        if constraints.broken(relation, x).any() or (given.clip(x) != x).any():
            continue
        held = given.starting_at(x).holding(at, x[at])
        x = run(problem, held, options.auxiliary()).x if held.movable.any() else x
        other = run_certified(problem, given.starting_at(x), options)
        other.add_work(best)
        other.residuals = problem.residuals(other.x.copy())
        other.cost = problem.loss.cost(other.residuals)
        is_as_good = other.cost <= (1 + SAME_COST) * best.cost + best.slack
        best = other if is_as_good and other.reason == Reason.CONVERGED else best
    return best
