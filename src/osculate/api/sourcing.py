"""Choose the source of each derivative: the caller, a library, the tape or differences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import scipy.sparse

from osculate.api.constraints import Constraint, require_kept
from osculate.api.foreign_inputs import flat_limits, flat_start, open_library
from osculate.api.squares_options import split_bounds
from osculate.arrays.space import Array
from osculate.problems.inputs import (
    bound_arrays,
    paired_bounds,
    real_array,
    require_memory,
    starting_point,
)
from osculate.problems.libraries import Library, library_of
from osculate.problems.reasons import Halt, Reason
from osculate.problems.sources import (
    Automatic,
    Budget,
    Differenced,
    Function,
    Given,
    Linear,
    Source,
    Taped,
)
from osculate.tape.function import Untraceable, trace_function

BY_CALLER = (Reason.STOPPED, Reason.INTERRUPTED, Reason.BUDGET)


@dataclass
class Variables:
    """The start and the bounds as flat NumPy arrays, and the caller's form of x."""

    x: Array
    bounds: Array  # The lower over the upper.
    shape: tuple[int, ...]
    library: Library | None
    form: Any  # x0 as it was given.

    @classmethod
    def read(cls, x0: Any, bounds: Any, paired: bool) -> "Variables":
        """The bounds are `paired` as for `minimize`, or else (lower, upper). x is clipped."""
        library, limits = open_library(x0, lambda x: x) if library_of(x0) else None, None
        x = flat_start(library, x0) if library else starting_point(x0)
        if library:
            limits = flat_limits(library, x0, bounds, paired)
        elif bounds is not None:
            limits = bound_arrays(*(paired_bounds if paired else split_bounds)(bounds), x.shape)
        box = np.empty((2, x.size))
        box[0], box[1] = limits or (-np.inf, np.inf)
        return cls(np.clip(x.ravel(), *box), box, x.shape, library, x0)

    def export(self, vector: Array) -> Any:
        return self.library.export(vector) if self.library else vector.reshape(self.shape).copy()

    def array(self, values: Array) -> Any:
        """Return an array that is not shaped like x, in x's library."""
        return self.library.from_host(values) if self.library else values

    def flat(self, function: Any, is_like_x: bool = False) -> Any:
        """Turn a function of x in the caller's form into one of flat x, all on the host."""
        library = self.library
        if not callable(function) or (library is None and len(self.shape) == 1):
            return function
        if library is None:
            return lambda x, *rest: function(x.reshape(self.shape), *rest)
        read = library.flatten if is_like_x else library.to_host
        return lambda x, *rest: read(function(library.export(x), *map(library.from_host, rest)))


class Sources:
    """The sources of some functions, of which the first is the objective and spends the budget.

    Those that the tape may follow are traced as one, so that their Hessian takes one sweep. The
    outputs of `sources` are `sizes` many, and `parts` tells where each function's are among them.
    """

    def __init__(
        self, functions: Sequence[Constraint], variables: Variables, budget: Budget, may_trace: bool
    ) -> None:
        """The derivatives of `functions` must take flat x already."""
        self.variables, self.budget, self.objective = variables, budget, functions[0]
        self.plain = [self._source(one) for one in functions]
        sizes = [0] * len(functions)
        kept = {k for k, one in enumerate(functions) if one.is_kept}
        open_ones = [k for k, one in enumerate(functions) if self._is_open(one)]
        for k in reversed(range(len(functions))):  # A kept constraint may forbid the objective.
            sizes[k] = len(values := self.plain[k].values(variables.x))
            if k in kept:
                require_kept(functions[k], values)
        made: dict[tuple[int, ...], Source] = {(k,): source for k, source in enumerate(self.plain)}
        self.obstacle: str | None = None
        for is_kept in (False, True) if may_trace else ():  # Kept ones must be evaluated apart.
            group = tuple(k for k in open_ones if (k in kept) == is_kept)
            if group and (taped := self._traced([functions[k] for k in group], bool(kept))):
                made = {key: one for key, one in made.items() if key[0] not in group}
                made[group] = taped
        groups = sorted(made)
        self.sources = [made[group] for group in groups]
        self.sizes = [sum(sizes[k] for k in group) for group in groups]
        order = [k for group in groups for k in group]
        ends = pairwise([0, *accumulate(sizes[k] for k in order)])
        self.parts = [slice(*pair) for _, pair in sorted(zip(order, ends, strict=True))]

    def require_room(self) -> None:
        """Refuse at once a dense Jacobian that would not fit."""
        pairs = zip(self.sources, self.sizes, strict=True)
        rows = sum(size for source, size in pairs if source.is_dense)
        advice = "Give `jac` as a sparse matrix, or the Jacobian's sparsity."
        require_memory(4.0 * rows * len(self.variables.x), "A dense Jacobian of this size", advice)

    def real_outputs(self, x: Array) -> Array:
        """Call the caller's own functions, whatever stood in for them."""
        outputs = np.empty(sum(self.sizes))
        for source, part in zip(self.plain, self.parts, strict=True):
            outputs[part] = source.values(x)
        return outputs

    def confirm(self, x: Array, outputs: Array, halt: Halt | None) -> tuple[Array, Halt | None]:
        """Replace the tapes' outputs at x by the caller's own. Return the ending too, if it stands.

        If the caller did not end the run, it stands only if each tape agrees with its function.
        """
        spans = map(range, accumulate(self.sizes, initial=0), accumulate(self.sizes))
        pairs = zip(self.sources, spans, strict=True)
        tapes = [(source, span) for source, span in pairs if isinstance(source, Taped)]
        is_in_doubt = halt is not None and halt.reason not in BY_CALLER
        try:
            agrees = is_in_doubt and all(tape.agrees_beside(x) for tape, _ in tapes)
        except Untraceable:
            agrees = False
        self.budget.limit += 1  # This call is made even if the budget is spent.
        outputs = outputs.copy()
        for source, part in zip(self.plain, self.parts, strict=True):
            if any(part.start in span for _, span in tapes):
                outputs[part] = source.values(x)
        self.budget.limit -= 1
        for tape, span in tapes:
            agrees = agrees and tape.traced.agrees_at(x, outputs[span.start : span.stop])
        if halt and is_in_doubt and (halt.reason is Reason.NOT_FINITE or not agrees):
            return outputs, None
        return outputs, halt

    @property
    def has_tape(self) -> bool:
        return any(isinstance(source, Taped) for source in self.sources)

    def _is_open(self, one: Constraint) -> bool:
        """Say whether the caller has left the derivatives of a NumPy function to us."""
        choices = one.jac, one.matrix, one.relative_step, one.sparsity, self.variables.library
        return all(choice is None for choice in choices)

    def _source(self, one: Constraint) -> Source:
        variables, budget = self.variables, self.budget if one is self.objective else None
        if one.matrix is not None:
            return Linear(one.matrix)
        if one.jac is True:
            return self._given_beside(one, budget)
        if variables.library is None:
            function = Function(one.checked or variables.flat(one.fun), one.name, budget)
        else:
            library = open_library(variables.form, one.fun)
            function = Function(library.residuals, one.name, budget)
            function.precision = library.precision
            if not callable(one.jac):
                return Automatic(library, function)
        if callable(one.jac):
            return Given(function, one.jac, one.hess)
        pattern = None if one.sparsity is None else self._pattern(one, function)
        steps = None if one.relative_step is None else real_array(one.relative_step, "The step")
        return Differenced(
            function, one.hess, pattern, variables.bounds, one.jac or "2-point", steps
        )

    def _given_beside(self, one: Constraint, budget: Budget | None) -> Given:
        """The function returns its derivative beside its value."""
        library, last = self.variables.library, [None]

        def value_of(x: Any) -> Any:
            if not (isinstance(both := one.fun(x), tuple | list) and len(both) == 2):
                raise ValueError("With jac=True, `fun` must return (value, derivative).")
            value, last[0] = both
            return value

        def derivative(x: Array) -> Any:
            is_gradient = len(values(x)) == 1
            if library is None:
                return last[0]
            return library.flatten(last[0]) if is_gradient else library.to_host(last[0])

        values: Function = Function(self.variables.flat(value_of), one.name, budget)
        values.precision = library.precision if library else values.precision
        return Given(values, derivative, one.hess)

    def _pattern(self, one: Constraint, function: Function) -> Any:
        given, x = one.sparsity, self.variables.x
        given = given if scipy.sparse.issparse(given) else np.atleast_2d(given)
        pattern, shape = scipy.sparse.csc_array(given) != 0, (len(function(x)), len(x))
        if pattern.shape != shape:
            raise ValueError(
                f"The sparsity of {one.name} must have shape {shape}, not {pattern.shape}."
            )
        pattern.sort_indices()
        return pattern

    def _traced(self, functions: list[Constraint], has_kept: bool) -> Taped | None:
        variables, is_objective = self.variables, functions[0] is self.objective
        joined, bounds = _joined([one.fun for one in functions]), variables.bounds
        traced = trace_function(joined, variables.x, variables.shape, lambda x: x.clip(*bounds))
        if traced.obstacle:
            self.obstacle = traced.obstacle
            return None
        # Next to the answer, a kept constraint may forbid the objective.
        may_move = not (has_kept and is_objective)
        return Taped(traced, self.budget if is_objective else None, may_move)

    def untraced(self) -> str | None:
        """Say why some function has no tape, or has lost it."""
        lost = (source.traced.obstacle for source in self.sources if isinstance(source, Taped))
        return next(filter(None, lost), self.obstacle)


def _joined(calls: list[Callable[..., Any]]) -> Callable[..., Any]:
    """Each function gets an x of its own, which it may overwrite."""
    if len(calls) == 1:
        return calls[0]
    return lambda x: np.concatenate([np.ravel(call(x.copy())) for call in calls])
