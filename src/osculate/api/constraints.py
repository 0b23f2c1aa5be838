"""SciPy's ways of giving constraints, read into one form."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from osculate.api.foreign_inputs import with_arguments
from osculate.arrays.space import Array
from osculate.derivatives.differences import SCHEMES
from osculate.problems.inputs import choice, has_constraints, real_array, require_finite, suggestion
from osculate.solvers.constrained.program import Limits

KEYS = ("type", "fun", "jac", "args", "name")


@dataclass
class Constraint:
    """lower ≤ fun(x) ≤ upper, or the same for `matrix` times flat x. An objective has no limits."""

    name: str
    fun: Any = None
    jac: Any = None  # A function, a scheme of differences, or None for the best at hand.
    hess: Callable[..., Any] | None = None  # (x, weights) -> Σ weightsᵢ∇²funᵢ
    lower: Any = -np.inf
    upper: Any = np.inf
    keep_feasible: Any = False
    matrix: Any = None
    sparsity: Any = None
    relative_step: Any = None
    checked: Any = None  # What to call in place of a NumPy `fun`, where that is not being traced.

    @property
    def is_kept(self) -> bool:
        return self.keep_feasible is not False and bool(np.any(self.keep_feasible))


def read_constraints(constraints: Any, size: int) -> list[Constraint]:
    if not has_constraints(constraints):
        return []
    if isinstance(constraints, Mapping | str) or not np.iterable(constraints):
        return [_read(constraints, "the constraint", size)]
    return [_read(one, f"constraints[{k}]", size) for k, one in enumerate(constraints)]


def _read(given: Any, name: str, size: int) -> Constraint:
    if isinstance(given, Constraint):
        return given
    if isinstance(given, Mapping):
        return _from_dict(given, str(given.get("name", name)))
    if not (hasattr(given, "lb") and hasattr(given, "ub")):
        raise TypeError(
            f"A constraint must be a dict, a `LinearConstraint` or a `NonlinearConstraint`, "
            f"but {name} is {type(given).__name__}."
        )
    if any(getattr(limit, "requires_grad", False) for limit in (given.lb, given.ub)):
        raise ValueError(
            f"The limits of {name} are constants, but one requires a gradient. "
            "Subtract it inside the constraint's function."
        )
    constraint = Constraint(name, lower=given.lb, upper=given.ub, keep_feasible=given.keep_feasible)
    if not hasattr(given, "fun"):
        constraint.matrix = _matrix(getattr(given, "A", None), name, size)
        return constraint
    constraint.fun, constraint.hess = given.fun, given.hess if callable(given.hess) else None
    constraint.sparsity = given.finite_diff_jac_sparsity
    constraint.relative_step = given.finite_diff_rel_step
    # "2-point" is the class's default, so it does not say that the caller wants differences.
    if callable(given.jac) or choice(given.jac, SCHEMES, f"`jac` of {name}") != "2-point":
        constraint.jac = given.jac
    return constraint


def _from_dict(given: Mapping[str, Any], name: str) -> Constraint:
    for key in given.keys() - KEYS:
        raise ValueError(f"Unknown key {key!r} in {name}.{suggestion(key, KEYS)}")
    kind = choice(given.get("type"), ("eq", "ineq"), f"type of {name}:")
    fun, jac, args = given.get("fun"), given.get("jac"), given.get("args", ())
    if not callable(fun):
        raise ValueError(f"The 'fun' of {name} must be a function, not {fun!r}.")
    if not (jac is None or callable(jac)):
        jac = choice(jac, SCHEMES, f"'jac' of {name}:")
    if args := tuple(args) if isinstance(args, tuple | list) else (args,):
        fun, jac = (with_arguments(one, args, {}) for one in (fun, jac))
    return Constraint(name, fun, jac, lower=0.0, upper=0.0 if kind == "eq" else np.inf)


def _matrix(given: Any, name: str, size: int) -> Any:
    if given is None:  # SciPy's `Bounds`.
        return scipy.sparse.eye_array(size, format="csr")
    if scipy.sparse.issparse(given):
        matrix = scipy.sparse.csr_array(given, dtype=float)
        require_finite(matrix.data, f"{name}.A.data")
    else:
        require_finite(matrix := np.atleast_2d(real_array(given, f"{name}.A")), f"{name}.A")
    if matrix.shape[1] != size:
        raise ValueError(
            f"The matrix of {name} has {matrix.shape[1]} columns for {size} variables."
        )
    return matrix


class Rows:
    """Which outputs of a program belong to which constraint, and the limits on them."""

    def __init__(self, constraints: list[Constraint], parts: list[slice]) -> None:
        """The order is SLSQP's: the equations, the inequalities, and those beside equations."""
        self.constraints, self.parts = constraints, parts
        count = max((part.stop for part in parts), default=0)
        # Of each output: the lower and upper limit, whether it is kept, and its constraint's rank.
        table = np.empty((4, count))
        table[0], table[1], table[2:] = -np.inf, np.inf, 0.0
        for rank, (constraint, part) in enumerate(zip(constraints, parts, strict=True)):
            _write_sides(table[:3, part], constraint)
            table[3, part] = rank
        sides, is_equal, ranks = table[:2], table[0] == table[1], table[3].astype(np.int64)
        is_limit = np.isfinite(sides)
        is_limit[1] &= ~is_equal
        side, outputs = is_limit.nonzero()
        is_beside = np.bincount(ranks, is_equal)[ranks] > 0
        kinds = (1 + is_beside) * ~is_equal
        order = np.lexsort((ranks[outputs], kinds[outputs]))
        side, outputs = side[order], outputs[order]
        is_equation = is_equal[outputs]
        self.limits = Limits(
            outputs,
            2.0 * side - 1,
            sides[side, outputs],
            is_equation,
            table[2, outputs] > is_equation,
        )

    def name(self, output: int) -> str:
        for constraint, part in zip(self.constraints, self.parts, strict=True):
            if part.start <= output < part.stop:
                index = f"entry {output - part.start} of " * (part.stop - part.start > 1)
                return index + constraint.name
        return "`fun`"


def require_kept(constraint: Constraint, values: Array) -> None:
    """Refuse a start at which a constraint that is to be kept does not hold."""
    _write_sides(sides := np.empty((3, len(values))), constraint)
    lower, upper, is_kept = sides
    for i in ((is_kept > 0) & (lower < upper) & ~((lower <= values) & (values <= upper))).nonzero()[
        0
    ]:
        raise ValueError(
            f"`x0` is infeasible for {constraint.name}, which has `keep_feasible`: entry {i} is "
            f"{values[i]:g}, not within [{lower[i]:g}, {upper[i]:g}]."
        )


def _write_sides(out: Array, constraint: Constraint) -> None:
    """Write the lower limits, the upper limits and `keep_feasible` as the rows of `out`."""
    name, count = constraint.name, out.shape[1]
    given = constraint.lower, constraint.upper, constraint.keep_feasible
    for row, what in enumerate(("lb", "ub", "keep_feasible")):
        if type(values := given[row]) not in (float, bool):
            values = real_array(values, f"{what} of {name}").ravel()
            if len(values) not in (1, count):
                raise ValueError(
                    f"`{what}` of {name} has {len(values)} entries for {count} values."
                )
        out[row] = values
    lower, upper = given[:2] if type(given[0]) is type(given[1]) is float else out[:2]
    if (has_room := (lower <= upper) & (lower < np.inf) & (upper > -np.inf)) is not True:
        for i in np.flatnonzero(~np.broadcast_to(has_room, count)):
            raise ValueError(
                f"The limits of {name} leave no room: at entry {i} the lower is {out[0, i]:g} and "
                f"the upper is {out[1, i]:g}."
            )
