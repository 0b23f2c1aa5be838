"""Where the parameters of a least-squares problem start, their bounds, and their scale."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.bounds import is_free
from osculate.problems.inputs import suggestion

MOST_LISTED = 30  # Names, in the message for an unknown one.


class Parameters(NamedTuple):
    """Equal bounds hold a parameter still. The arrays are shared, so nothing may write to them.

    For many fits, `start` has a row for each, and the bounds may have too.
    """

    start: Array
    lower: Array
    upper: Array
    scale: Array | None = None  # D, the caller's 1/x_scale. None follows the Jacobian's columns.

    @property
    def size(self) -> int:
        return self.start.shape[-1]

    @property
    def bounds(self) -> Array:
        """The lower bounds, stacked on the upper ones."""
        return np.array((self.lower, self.upper))

    @property
    def movable(self) -> Array:
        return self.lower < self.upper

    def clip(self, x: Array) -> Array:
        return np.minimum(np.maximum(x, self.lower), self.upper)

    def optimality(self, x: Array, gradient: Array) -> float:
        """Return the largest entry of the gradient that no bound holds."""
        return float(abs(gradient * is_free(x, gradient, self.lower, self.upper)).max())

    def starting_at(self, x: Array) -> "Parameters":
        """Start from x, or from each of its rows."""
        return Parameters(x, self.lower, self.upper, self.scale)

    def holding(self, which: Any, values: Any) -> "Parameters":
        """Hold the parameters that an index or a mask selects, at these values."""
        start, lower, upper = (np.full(self.start.shape, side) for side in self[:3])
        start[..., which] = lower[..., which] = upper[..., which] = values
        return Parameters(start, lower, upper, self.scale)

    def row(self, k: int) -> "Parameters":
        """Return those of fit k. An array with a single row is shared by every fit."""
        start, lower, upper = (one if one.ndim == 1 else one[k % len(one)] for one in self[:3])
        return Parameters(start, lower, upper, self.scale)


@lru_cache(maxsize=8)
def no_bounds(size: int) -> tuple[Array, Array]:
    return np.broadcast_to(-np.inf, size), np.broadcast_to(np.inf, size)


def require_parameters(names: Iterable[str], known: Collection[str], user: str | None) -> None:
    """`user` is the argument or the formula that gave the names."""
    for name in names:
        if name not in known:
            advice = suggestion(name, list(known)[:MOST_LISTED])
            if user is None:
                raise ValueError(f"There is no parameter {name!r}.{advice}")
            raise ValueError(f"{user} names {name!r}, which is no parameter.{advice}")
