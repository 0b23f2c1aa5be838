"""Finite differences whose steps suit each variable's scale and the function's noise.

With K³ the ratio of the function's size to its noise, a central step is right when it changes the
function by K² noises or bends it by K, whichever comes first (after Gill, Murray, Saunders and
Wright 1983). A forward step is √K times shorter.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from osculate.linalg.space import EPSILON, Array

Mapper = Callable[[Iterable[Array]], Iterable[Any]]  # Calls the function at each point.

BEST_RATIO = EPSILON ** (-1 / 3)


class Differences:
    """Derivatives of a function with a number or a vector as its value, one row a variable."""

    def __init__(
        self, call_each: Mapper, x: Array, lower: Array | None, upper: Array | None
    ) -> None:
        self.call_each, self.lower, self.upper = call_each, lower, upper
        self.ratio = BEST_RATIO
        self.steps = np.where(x == 0, 1.0, abs(x)) / BEST_RATIO  # Of central differences.
        self.adaptive = True

    def fix_steps(self, steps: Array, central: bool) -> None:
        """Use the caller's own steps, for central or for forward differences."""
        self.steps, self.adaptive = steps * (1 if central else math.sqrt(self.ratio)), False

    def forward_offsets(self, x: Array) -> Array:
        """Return steps that stay in the bounds, and that x + step represents exactly."""
        steps = np.maximum(self.steps / math.sqrt(self.ratio), 1e-14 * abs(x))
        if self.lower is None or self.upper is None:
            return np.asarray((x + steps) - x)
        steps = np.where(self.upper - x >= np.minimum(2 * steps, x - self.lower), steps, -steps)
        return np.asarray(self._inside(x, x + steps) - x)

    def central_offsets(self, x: Array, lower: Any, upper: Any) -> tuple[Array, Array]:
        """Return two steps: opposite ones, or both inward next to a bound."""
        steps = np.maximum(self.steps, 1e-13 * abs(x))
        if lower is None:
            return (x + steps) - x, (x - steps) - x
        below, above = x - lower, upper - x
        centred = np.minimum(below, above) > steps
        inward = np.where(above >= below, np.minimum(steps, above / 3), -np.minimum(steps, below / 3))
        first, second = np.where(centred, steps, inward), np.where(centred, -steps, 2 * inward)
        return (x + first) - x, (x + second) - x

    def _inside(self, x: Array, moved: Array) -> Array:
        """Stop halfway to a bound, where the function may be infinite."""
        return np.clip(moved, 0.5 * (x + self.lower), 0.5 * (x + self.upper))

    def changes(self, x: Array, value: Any, offsets: Array, which: Iterable[int]) -> Array:
        """Return the change in the function as each variable of `which` moves by its offset."""
        values = np.array(list(self.call_each(_displaced(x, x + offsets, which))))
        values -= value
        return values

    def slopes(self, changes: Array, weights: Array, which: Any) -> Array:
        """Multiply the row of each variable of `which` by its weight."""
        return np.asarray((changes.T * weights[which]).T)

    def forward(self, x: Array, value: Any) -> Array:
        offsets = self.forward_offsets(x)
        if self.lower is None or offsets.all():
            return self.slopes(self.changes(x, value, offsets, range(len(x))), 1 / offsets, ...)
        rows, which = np.zeros(x.shape + np.shape(value)), np.flatnonzero(offsets)
        if len(which):
            rows[which] = self.slopes(self.changes(x, value, offsets, which), 1 / offsets, which)
        return rows

    def central(self, x: Array, value: Any, noise: float, size: float, attempts: int = 1) -> Array:
        """Return second-order derivatives, and revise the steps by what they show.

        Variables whose step proves far off are differenced again, up to `attempts` times.
        """
        if noise > 0 and self.adaptive:
            self.ratio = min(max(size / noise, 1e3) ** (1 / 3), BEST_RATIO)
        rows, lower, upper = np.zeros(x.shape + np.shape(value)), self.lower, self.upper
        first, second = self.central_offsets(x, lower, upper)
        which, before = np.flatnonzero(first * (first - second)), self.steps.copy()
        for attempt in range(max(attempts, 8)):
            if not len(which):
                break
            near, far = (self.changes(x, value, offsets, which) for offsets in (first, second))
            a, b = first[which], second[which]
            rows[which] = ((near.T * (b / a) - far.T * (a / b)) / (b - a)).T
            bend = _norms((near.T - far.T * (a / b)).T)
            again = ~np.isfinite(bend)
            if again.any():
                lower, upper = self._avoid(x, which, _norms(near), _norms(far), a, lower, upper)
            if noise > 0 and self.adaptive:
                rise = _norms(near) / (self.ratio**2 * noise)
                excess = np.where(again, 1.0, np.maximum(np.sqrt(bend / (self.ratio * noise)), rise))
                limit = 1e3 if attempt + 1 < attempts else 3.0
                self.steps[which] = abs(a) / np.clip(excess, 1 / limit, limit)
                if attempt + 1 < attempts:
                    again |= (excess > 10) | (excess < 0.03)
                else:  # A variable with no effect would otherwise be stepped ever further.
                    self.steps[which] = np.where(excess > 0, self.steps[which], before[which])
            which = which[again]
            if len(which):
                first, second = self.central_offsets(x, lower, upper)
                which = which[(first * (first - second))[which] != 0]
        return rows

    def _avoid(
        self, x: Array, which: Array, near: Array, far: Array, first: Array, lower: Any, upper: Any
    ) -> tuple[Array, Array]:
        """Treat a side where the function is not finite as out of bounds; if both, step less."""
        lower = np.full(len(x), -np.inf) if lower is None else lower.copy()
        upper = np.full(len(x), np.inf) if upper is None else upper.copy()
        near_bad, far_bad = ~np.isfinite(near), ~np.isfinite(far)
        centred = (x - lower > self.steps)[which] & (upper - x > self.steps)[which]
        one_side = centred & (near_bad != far_bad) & (abs(first) <= 1e-4 * abs(x[which]))
        up, down = which[one_side & near_bad], which[one_side & far_bad]
        upper[up], lower[down] = x[up], x[down]
        self.steps[which[(near_bad | far_bad) & ~one_side]] *= 1e-2
        return lower, upper

    def complex_step(self, x: Array) -> Array:
        """Return derivatives that are exact for a function that takes complex input."""
        offsets = 1e-15 * self.steps
        changes = self.changes(x.astype(complex), 0.0, 1j * offsets, range(len(x)))
        return self.slopes(changes.imag, 1 / offsets, ...)


def _norms(rows: Array) -> Array:
    return abs(rows) if rows.ndim == 1 else np.sqrt(np.einsum("ij,ij->i", rows, rows))


def _displaced(x: Array, moved: Array, which: Iterable[int]) -> Iterator[Array]:
    for i in which:
        point = x.copy()
        point[i] = moved[i]
        yield point
