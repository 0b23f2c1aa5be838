"""The conditions that hold at a solution, written in the caller's array library.

They are G(z, θ) = 0, where z holds x and the multipliers, and θ is what the functions close
over. The implicit function theorem then gives dz/dθ = -(∂G/∂z)⁻¹ ∂G/∂θ.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from osculate.api.constraints import Rows, read_constraints
from osculate.api.foreign_inputs import flat_side, flat_sides, open_library, with_arguments
from osculate.arrays.space import Array

RUIZ_ROUNDS = 6  # Each halves the logarithm of the imbalance between rows and columns.
RANK_ROUNDINGS = 10  # Singular values under this many roundings of the largest count as zero.
# A free direction in x adds about 1 to the trace of I - K⁺K over x; rounding adds far less.
LEAST_FREEDOM = 0.1
# ρ(z), as in `problems.losses`, in operations that a library can differentiate.
ROBUST: dict[str, Callable[[Any, Any], Any]] = {
    "soft_l1": lambda xp, z: 2 * z / (xp.sqrt(1 + z) + 1),
    "huber": lambda xp, z: xp.where(z > 1, 2 * xp.sqrt(xp.where(z > 1, z, 1.0)) - 1, z),
    "cauchy": lambda xp, z: xp.log1p(z),
    "arctan": lambda xp, z: xp.arctan(z),
}


class Conditions:
    """Its functions take flat x, as one array of the library."""

    def __init__(self, door: str, given: dict[str, Any]) -> None:
        fun = with_arguments(given["fun"], given["args"], given.get("kwargs", {}))
        self.door, self.given = door, given
        self.library = library = open_library(given["x0"], fun)
        self.xp, self.size = library.xp, library.size
        self.fun = self._flat((lambda x: fun(x)[0]) if given["jac"] is True else fun)
        self.constraints = read_constraints(given.get("constraints"), self.size)
        self.functions = [
            self._flat(one.fun) if one.matrix is None else library.product_with(one.matrix)
            for one in self.constraints
        ]
        self.bounds, self.l1 = self._bounds(), self._l1()

    def _flat(self, function: Any) -> Callable[[Any], Any]:
        return lambda x: self.library.joined(function(self.library.unflatten(x)))

    def _bounds(self) -> Any:
        if (bounds := self.given.get("bounds")) is None:
            return None
        sides = partial(flat_sides, self.library, self.given["x0"], paired=self.door == "minimize")
        return self._gathered(bounds, lambda tree: np.array(sides(tree)))

    def _l1(self) -> Any:
        if (weights := self.given.get("options", {}).get("l1")) is None:
            return None
        return self._gathered(weights, lambda tree: flat_side(self.library, tree, 0.0, True))

    def _gathered(self, tree: Any, read: Callable[[Any], Array]) -> Any:
        """Return `read(tree)`, which only rearranges, with the library's arrays still attached.

        Their entries are read once as NaN, to see where they go, and once as their own numbers.
        """
        library, found = self.library, list[Any]()

        def numbered(leaf: Any) -> Array:
            first = sum(math.prod(one.shape) for one in found)
            found.append(leaf)
            return first + np.arange(float(math.prod(leaf.shape))).reshape(tuple(leaf.shape))

        plain = read(library.map_arrays(tree, lambda leaf: np.full(tuple(leaf.shape), math.nan)))
        is_array, numbers = np.isnan(plain), read(library.map_arrays(tree, numbered))
        if not found:
            return library.from_host(plain)
        picked = library.joined(found)[np.where(is_array, numbers, 0).astype(int)]
        return self.xp.where(library.from_host(is_array) > 0, picked, library.from_host(plain))

    def set_limits(self, sizes: list[int]) -> None:
        """Number the constraints as the solver does, from the sizes of their values."""
        ends = np.cumsum([0, *sizes]).tolist()
        self.limits = Rows(self.constraints, list(map(slice, ends, ends[1:]))).limits

    def held(self, x: Any, multipliers: Any) -> tuple[Any, Any, Any]:
        """Return masks of the held variables and the binding constraints, and where x is held."""
        xp, is_held, places = self.xp, x != x, 0 * x
        if self.bounds is not None:
            # A bound has been rounded inward to x's own dtype.
            near = 2 * self.library.precision * abs(x)
            is_low, is_high = x - near <= self.bounds[0], x + near >= self.bounds[1]
            is_held = is_low | is_high
            places = xp.where(is_low, self.bounds[0], xp.where(is_high, self.bounds[1], places))
        if self.l1 is not None:
            is_zero = (x == 0) & (self.l1 > 0)
            is_held, places = is_held | is_zero, xp.where(is_zero, 0.0, places)
        binds = (self.library.from_host(self.limits.is_equation) > 0) | (multipliers > 0)
        return is_held, binds, places

    def unpack(self, z: Any, held: tuple[Any, Any, Any]) -> tuple[Any, Any]:
        """Return x and the multipliers. An entry of z that stands for a known one is zero."""
        is_held, binds, places = held
        if not len(binds):  # See `_join`.
            return self.xp.where(is_held, places, z), self.xp.zeros_like(binds, dtype=z.dtype)
        x, multipliers = z[: self.size], z[self.size :]
        return self.xp.where(is_held, places, x), self.xp.where(binds, multipliers, 0.0)

    def pack(self, x: Any, multipliers: Any, held: tuple[Any, Any, Any]) -> Any:
        return self._join(self.xp.where(held[0], 0.0, x), multipliers)

    def _join(self, head: Any, tail: Any) -> Any:
        """An empty slice of a concatenation makes JAX 0.12 miscompile every callback beside it."""
        return self.xp.concatenate([head, tail]) if len(tail) else head

    def value(self, x: Any) -> Any:
        """Return what was minimized."""
        values, loss = self.fun(x), self.given.get("loss", "linear")
        if self.door == "minimize":
            return values[0] if self.l1 is None else values[0] + (self.l1 * abs(x)).sum()
        if loss == "linear":
            return 0.5 * (values**2).sum()
        scale = self.given["f_scale"]
        z = (values / scale) ** 2
        rho = loss(z)[0] if callable(loss) else ROBUST[loss.lower()](self.xp, z)
        return 0.5 * scale**2 * rho.sum()

    def residual(self, z: Any, held: tuple[Any, Any, Any]) -> Any:
        """Return G. For a minimum its Jacobian by z is symmetric."""
        if self.door == "root":
            return self.fun(z)
        xp, limits, constant = self.xp, self.limits, self.library.from_host

        def lagrangian(both: Any) -> Any:
            if len(both) == self.size:
                return self.value(both)
            x, multipliers = both[: self.size], both[self.size :]
            outputs = xp.concatenate([function(x) for function in self.functions])[limits.outputs]
            violations = constant(limits.signs) * (outputs - constant(limits.targets))
            return self.value(x) + (multipliers * violations).sum()

        gradient = self.library.gradient_of(lagrangian, self._join(*self.unpack(z, held)))
        return xp.where(self._join(held[0], ~held[1]), z, gradient)


def balanced_inverse(xp: Any, matrix: Any, size: int) -> tuple[Any, Any]:
    """Return a pseudo-inverse that ignores units, and whether it fixes the first `size` unknowns.

    Those are x. The others are multipliers, which redundant constraints leave free without harm.
    """
    left = right = 1.0
    for _ in range(RUIZ_ROUNDS):
        rows, columns = (xp.amax(abs(matrix), axis) for axis in (1, 0))
        rows, columns = (xp.where(peaks > 0, peaks, 1.0) ** -0.5 for peaks in (rows, columns))
        matrix, left, right = matrix * rows[:, None] * columns, left * rows, right * columns
    rounding = math.sqrt(max(matrix.shape)) * float(xp.finfo(matrix.dtype).eps)
    inverse = xp.linalg.pinv(matrix, rtol=RANK_ROUNDINGS * rounding)
    freedom = (1 - (inverse * matrix.T).sum(1))[:size].sum()
    return inverse * right[:, None] * left, freedom < LEAST_FREEDOM  # type: ignore[index]
