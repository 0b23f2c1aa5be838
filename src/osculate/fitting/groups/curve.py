"""The model of a global fit, as a function of all groups' parameters."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from osculate.arrays.space import Array
from osculate.derivatives.differences import SCHEMES
from osculate.fitting.errors_in_x import orthogonal
from osculate.formula.layout import Layout, bare
from osculate.formula.model import Formula
from osculate.problems import data
from osculate.problems.curve import Curve
from osculate.problems.inputs import choice
from osculate.problems.orthogonal import OrthogonalCurve
from osculate.problems.parameters import Parameters
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.sensitivity.arrow import arrow_inverse
from osculate.sensitivity.factored import FactoredCovariance
from osculate.solvers.squares.outcome import Outcome
from osculate.tape.trace import Call

SAME_VALUES = 1e-10  # Of a group's largest value. Only rounding may differ between two calls.
FEW_GROUPS = 4  # So many are compared before a fit, and all of them after it.
GROUP_BY_GROUP = (
    "The model is called on one group at a time, since it does not give the same values when each "
    "parameter is an array with an entry for every point."
)


class GroupedCurve(Curve):
    """The model on all groups, as a function of the fit's whole vector.

    If it `broadcasts`, the model is called once, with an array for each parameter that is not
    shared. Otherwise it is called on each group in turn.
    """

    broadcasts = False

    def __init__(
        self, model: Callable[..., Any], x: Any, y: Array, layout: Layout, members: Array
    ) -> None:
        super().__init__(model, x, y)
        self.layout, self.members, self.is_local = layout, members, layout.is_local
        self.gathers = [
            at[members] if local else int(at[0])
            for at, local in zip(layout.index.T, self.is_local, strict=True)
        ]
        self.order, self.ends = np.argsort(members, kind="stable"), np.cumsum(np.bincount(members))
        # The data's own x, and its curves once it is split. Any other x may change in place.
        self.parts: tuple[Any, list[Curve]] = (self.x, [])

    def rows_of(self, group: int) -> Array:
        return self.order[self.ends[group - 1] if group else 0 : self.ends[group]]

    def residuals_of(self, group: int) -> Array:
        """Return a group's positions among the residuals, whose imaginary parts come last."""
        rows = self.rows_of(group)
        return np.append(rows, rows + len(self.members)) if self.is_complex else rows

    @cached_property
    def owners(self) -> Array:
        """Each residual's group."""
        return np.tile(self.members, 1 + self.is_complex)

    def part(self, group: int, x: Any) -> Curve:
        rows = self.rows_of(group)
        return Curve(self.model, data.kept_of(x, rows, len(self.members)), self.blank(rows.shape))

    def at(self, x: Any, parameters: Any) -> Any:
        vector = parameters.base if isinstance(parameters, np.flatiter) else parameters
        if self.broadcasts:
            return super().at(x, [vector[at] for at in self.gathers])
        parts = self.parts[1] if x is self.parts[0] else []
        if not parts:
            parts[:] = [self.part(group, x) for group in range(len(self.ends))]
        values = np.empty(len(self.owners), vector.dtype)
        for group, (part, at) in enumerate(zip(parts, self.layout.index, strict=True)):
            values[self.residuals_of(group)] = part(vector[at])
        real, imaginary = values[: len(self.members)], values[len(self.members) :]
        return real + 1j * imaginary if self.is_complex else real

    def as_call(self) -> Call:
        model, gathers, (x,) = self.model, self.gathers, super().as_call().extras

        def on_all_groups(vector: Any, x: Any) -> Any:
            return model(x, *[vector[at] for at in gathers])

        return Call(on_all_groups, (x,), False, None, self.shape, self.is_complex)

    def check_broadcasting(self, vector: Array, every_group: bool = False) -> bool:
        """Use one call if it gives each group's own values, which it does not for x - x[0]."""
        self.broadcasts, count = True, len(self.ends)
        if isinstance(bare(self.model), Formula):
            return True
        few = np.unique(np.linspace(0, count - 1, FEW_GROUPS).astype(int))
        try:
            together = self(vector)
        except Exception:  # The model takes only numbers, or only one group.
            self.broadcasts = False
            return False
        for group in range(count) if every_group else few.tolist():
            alone = self.part(group, self.x)(vector[self.layout.index[group]])
            miss = abs(together[self.residuals_of(group)] - alone).max()
            if not miss <= SAME_VALUES * abs(alone).max():
                self.broadcasts = False
                break
        return self.broadcasts

    def pattern(self, movable: Array) -> Any:
        """Return where the Jacobian may be other than zero."""
        columns = self.layout.index[self.owners]
        pointers = np.arange(0, columns.size + 1, columns.shape[1])
        entries = movable[columns].ravel(), columns.ravel(), pointers
        pattern = scipy.sparse.csr_array(entries, (len(columns), len(movable))).tocsc()
        pattern.eliminate_zeros()
        return pattern


class OneGroup(Curve):
    """The model on one group, as a function of the fit's whole vector."""

    def __init__(self, part: Curve, positions: Array) -> None:
        super().__init__(part.model, part.x, part.blank())
        self.positions, self.writes_to_x = positions, part.writes_to_x

    def at(self, x: Any, parameters: Any) -> Any:
        return super().at(x, parameters[self.positions])


def grouped_curve(problem: SquaresProblem) -> GroupedCurve:
    curve: Any = problem.residuals.model
    return curve.plain


def choose_group_derivatives(problem: SquaresProblem, jac: Any) -> None:
    """Trace the model. Differences move one parameter in every group at once, with one call."""
    curve = grouped_curve(problem)
    problem.pattern = curve.pattern(problem.parameters.movable)
    if jac is not None:
        problem.scheme = choice(jac, SCHEMES, "`jac`")
    elif not curve.broadcasts:
        problem.drop_tape(GROUP_BY_GROUP)
    elif problem.relative_step is None:
        problem.trace(curve.as_call(), scalars=False)


def on_group(
    problem: SquaresProblem, group: int, curve: Curve, parameters: Parameters
) -> SquaresProblem:
    """Return a problem on one group's data."""
    whole, rows = problem.residuals, grouped_curve(problem).residuals_of(group)
    weight = whole.weight[rows] if whole.weight.size else whole.weight
    residuals = Residuals(curve, whole.target[rows], weight)
    return SquaresProblem(residuals, parameters, problem.loss.on_points(rows))


def view_of_group(problem: SquaresProblem, layout: Layout, group: int) -> SquaresProblem:
    """Return one group of a fitted problem, for its predictions and its picture."""
    whole, at = grouped_curve(problem), layout.index[group]
    if not problem.residuals.count:  # It was read from JSON.
        residuals = Residuals(OneGroup(whole, at), weight=problem.residuals.weight)
        return replace(problem, residuals=residuals)
    view = on_group(problem, group, OneGroup(whole.part(group, whole.x), at), problem.parameters)
    return with_errors_in_x(problem, group, view)


def with_errors_in_x(problem: SquaresProblem, group: int, view: SquaresProblem) -> SquaresProblem:
    """Give a problem on one group the `sigma_x` of the whole, if that has any."""
    if isinstance(outer := problem.residuals.model, OrthogonalCurve):
        view = orthogonal(view, outer.sigma_x[:, grouped_curve(problem).rows_of(group)])
        vars(view.residuals.model).update(is_bent=outer.is_bent)
    return view


def require_points_in_groups(curve: GroupedCurve, movable: Array) -> None:
    needed = movable[curve.layout.index[:, curve.is_local]].sum(axis=1)
    points = np.bincount(curve.owners)
    for group in np.flatnonzero(points < needed)[:1]:
        raise ValueError(
            f"The group {curve.layout.groups[group]!r} has too few points: {points[group]}, for "
            f"{needed[group]} parameters of its own. Leave it out, or share or fix a parameter."
        )


def grouped_inverse(
    problem: SquaresProblem, outcome: Outcome, weights: Array | None
) -> tuple[FactoredCovariance, int]:
    """Return (JᵀJ)⁻¹ and J's rank, where a loss has put `weights` on the rows of J."""
    curve, size = grouped_curve(problem), len(outcome.x)
    index, selectors = curve.layout.index, np.zeros((size, len(curve.is_local)))
    selectors[index, np.arange(index.shape[1])] = 1.0
    # Each residual depends on one group, so a sum over the groups' columns loses nothing.
    slopes = (outcome.jacobian @ selectors).T * (1.0 if weights is None else weights)
    movable = problem.parameters.movable
    return arrow_inverse(slopes, curve.owners, index, curve.is_local, movable, outcome.cutoff)
