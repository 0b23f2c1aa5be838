"""A function with exact derivatives from a tape, which is recorded again if a branch changes."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from osculate.arrays.space import EPSILON, NUMPY, Array
from osculate.tape.branch import Branch, LeftBranch
from osculate.tape.obstacles import Untraceable
from osculate.tape.reuse import first_branch
from osculate.tape.trace import Call, trace

__all__ = ["TracedFunction", "Untraceable", "trace_function"]

Clip = Callable[[Array], Array]

# Up to this many variables, each has a node, so a Hessian is one program with no wasted terms.
FEW_VARIABLES = 16
KEPT_BRANCHES = 4
# A recording costs as much as this many calls. After the first few, they may cost no more than
# differences would have.
RECORDING_CALLS, FREE_RECORDINGS = 20, 10
FREE_ROWS = 20_000  # A long tape gets fewer free recordings: they share so many rows.
MANY_GUARDS = (
    30  # With more, as from an `if` on each point, one failure foretells many: none is free.
)
JUMP = 10  # A slope that changes this many times more over one half of a step has jumped.
NEARBY = 1e-3  # Relative to a variable: how far it is moved to check the slope.
NUDGE = 1e-7  # The same, to leave a branch that holds at little more than one point.
# An output of the tape may differ from the function's by a share of itself, a share of the largest
# output, and some roundings of its terms: their operations come in another order.
SAME_VALUE, SAME_PEAK, ROUNDINGS = 1e-10, 1e-13, 1e3
BRANCHES_OFTEN = (
    "The function takes another branch at most points. Write its `if` with `np.where`, "
    "`np.maximum` or `np.minimum`."
)
NOT_SMOOTH = "The tape has no slope at some point, as for √x at 0. Differences pass there."
DISAGREES = (
    "The function's own result differs from the tape's. It may draw random numbers, keep state "
    "from call to call, or test the type of its arguments."
)


class TracedFunction:
    """Any method raises `Untraceable` if the tape cannot go on. `obstacle` then says why."""

    obstacle: str | None = None
    version = 0  # It rises whenever another branch is taken.
    recordings = runs = 0

    def __init__(
        self, call: Call, x: Array, scalars: bool, order: int, inside: Clip | None = None
    ) -> None:
        """`inside` clips a point to the bounds, beyond which the function is never called."""
        self.call, self.scalars, self.order, self.inside = call, scalars, order, inside
        self.others: list[Branch] = []
        try:
            self.branch = first_branch(call, x, scalars, order)
            if self.branch.tape.guards and self._is_thin(x):
                self.branch.may_be_thin = True
                self._change_branch(nearby(x, inside, share=NUDGE))
        except Untraceable as error:
            self.obstacle = str(error)

    def copy(self) -> "TracedFunction":
        """Return a copy that can change its branch without changing this one's."""
        other = copy.copy(self)
        other.others = []
        return other

    def on_points(self, kept: Array) -> "TracedFunction":
        """Return the function of some of its outputs."""
        part, before = self.copy(), self.call.kept
        part.call = self.call._replace(kept=kept if before is None else before[kept])
        part.branch = Branch(self.branch.tape.on_points(kept))
        return part

    def on_branch(self, method: Callable[..., Any], x: Array, *args: Any) -> Any:
        """Call a method of the branch that the function takes at x."""
        self.runs += 1
        try:
            result = self._followed(method, x, args)
            if self.branch.may_be_thin and method is not Branch.values and self._is_thin(x):
                beside = self._followed(method, nearby(x, self.inside, share=NUDGE), args)
                return (result[0], beside[1]) if method is Branch.value_and_gradient else beside
            return result
        except LeftBranch:  # Rounding puts the tape and NumPy on two sides of a comparison.
            self.obstacle = BRANCHES_OFTEN
        except Untraceable as error:
            self.obstacle = str(error)
        raise Untraceable(self.obstacle)

    def _followed(self, method: Callable[..., Any], x: Array, args: Any) -> Any:
        try:
            return method(self.branch, x, *args)
        except LeftBranch:
            self._change_branch(x)
        return method(self.branch, x, *args)

    def _is_thin(self, x: Array) -> bool:
        """Say whether the branch ends on both sides of x, as that of `if angle == 0` does.

        Its slope then says nothing of the function's, so that is taken from beside x.
        """
        return all(self.branch.leaves(nearby(x, self.inside, share=way)) for way in (NUDGE, -NUDGE))

    def _change_branch(self, x: Array) -> None:
        self.version += 1
        found = next((one for one in self.others if not one.leaves(x)), None)
        is_new = found is None
        if found is None:
            self.recordings += 1
            tape = self.branch.tape
            free = min(FREE_RECORDINGS, 1 + FREE_ROWS // len(tape.code))
            free *= tape.guards <= MANY_GUARDS
            if (self.recordings - free) * RECORDING_CALLS > self.runs * len(x):
                raise Untraceable(BRANCHES_OFTEN)
            with np.errstate(all="ignore"):
                found = Branch(trace(self.call, x, self.scalars, self.order))
            if found.points != self.branch.points:
                raise Untraceable("The size of the function's result depends on its variables.")
        self.others = [self.branch, *(one for one in self.others if one is not found)][
            :KEPT_BRANCHES
        ]
        self.branch = found
        if is_new:
            found.may_be_thin = self._is_thin(x)

    def values(self, x: Array) -> Array:
        return self.on_branch(Branch.values, x)

    def gradient(self, x: Array, weights: Array | None = None) -> Array:
        """Return Jᵀ·weights."""
        return self.on_branch(Branch.gradient, x, weights)

    def jacobian_product(self, x: Array, vector: Array) -> Array:
        return self.on_branch(Branch.jacobian_product, x, vector)

    def hessian_product(self, x: Array, weights: Array | None, vector: Array) -> Array:
        return self.on_branch(Branch.hessian_product, x, weights, vector)

    def jacobian(self, x: Array, by_columns: bool = False) -> Any:
        """Return an array, or a sparse matrix whose pattern holds for the whole branch."""
        return self.on_branch(Branch.jacobian, x, by_columns)

    def hessian(self, x: Array, weights: Array | None = None) -> Any:
        """Return Σ weightsᵢ·∇²Fᵢ, in the same forms."""
        return self.on_branch(Branch.hessian, x, weights)

    def is_smooth_at(self, x: Array) -> bool:
        """Say whether the Jacobian at a bound or a zero is the limit of those beside it."""
        step = inward_step(x, self.inside, x)
        if self.scalars and step.any():
            with np.errstate(all="ignore"):
                far, near, here = (self.jacobian(x + share * step) for share in (1, 0.5, 0))
                rounding = SAME_VALUE * abs(near).max(1, keepdims=True)
                if (abs(here - near) > JUMP * abs(near - far) + rounding)[:, step != 0].any():
                    self.obstacle = NOT_SMOOTH
        return self.obstacle is None

    def agrees_at(self, x: Array, real: Array | None = None) -> bool:
        """`real` is the function's own result at x, if that is known."""
        with np.errstate(all="ignore"):
            real = self.call.with_numbers(x) if real is None else real
            try:
                taped = self.values(x)
            except Untraceable:
                return False
            if real.shape != taped.shape or not self._are_close(x, real, taped):
                self.obstacle = DISAGREES
        return self.obstacle is None

    def _are_close(self, x: Array, real: Array, taped: Array) -> bool:
        if NUMPY.largest(real - taped) <= SAME_PEAK * NUMPY.largest(real) < math.inf:
            return True
        sizes = np.where(np.isfinite(real), abs(real), 0.0)
        excess = abs(real - taped) - SAME_VALUE * sizes - SAME_PEAK * sizes.max()
        is_close = (excess <= 0) | ~(np.isfinite(real) | np.isfinite(taped))
        return bool(
            is_close.all() or (is_close | (excess <= ROUNDINGS * self._rounding(x, taped))).all()
        )

    def _rounding(self, x: Array, values: Array) -> Array:
        """Estimate that of each output, from its changes when x moves in its last digits."""
        moves = (NUMPY.random(len(x), seed) * (4 * EPSILON) for seed in range(4))
        program, size = self.branch.for_values, len(x)
        changes = []
        for move in moves:
            program.inputs[:size] = x * (1 + move)
            changes.append(abs(program.run()[1:] - values))
        return np.fmax.reduce(changes)


def nearby(
    x: Array, inside: Clip | None, sizes: Array | None = None, share: float = NEARBY
) -> Array:
    """Return a point near x, where every variable has moved that has room to."""
    sizes = abs(x) if sizes is None else sizes
    step = share * np.where(sizes > 0, sizes, 1.0) * NUMPY.random(len(x), 8)
    if inside is None:
        return x + step
    ahead, behind = inside(x + step), inside(x - step)
    return np.where(abs(ahead - x) >= abs(behind - x), ahead, behind)


def inward_step(x: Array, inside: Clip | None, start: Array) -> Array:
    """Return a short step off each bound or zero that x lies on. Other variables do not move.

    Only such values do runs land on exactly, and there a tape's slope may be wrong: cos √x has 0·∞,
    and `where(x == 0, …)` has none.
    """
    sizes = np.maximum(abs(x), abs(start))
    step = NEARBY * np.where(sizes > 0, sizes, 1.0)
    if inside is None:
        return step * (x == 0)
    ahead, behind = inside(x + step) - x, inside(x - step) - x
    return np.where(ahead == 0, behind, ahead * ((behind == 0) | (x == 0)))


def trace_function(
    function: Callable[..., Any], x: Array, shape: Any = None, inside: Clip | None = None
) -> TracedFunction:
    """Trace a function of x, in this shape, for two derivatives. Its result is made flat."""
    with np.errstate(all="ignore"):
        return TracedFunction(Call(function, shape=shape), x, len(x) <= FEW_VARIABLES, 2, inside)
