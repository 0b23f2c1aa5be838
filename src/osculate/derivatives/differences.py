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
        inward = np.where(
            above >= below, np.minimum(steps, above / 3), -np.minimum(steps, below / 3)
        )
        first, second = np.where(centred, steps, inward), np.where(centred, -steps, 2 * inward)
        return (x + first) - x, (x + second) - x

    def _inside(self, x: Array, moved: Array) -> Array:
        """Stop halfway to a bound, where the function may be infinite."""
        return np.clip(moved, 0.5 * (x + self.lower), 0.5 * (x + self.upper))

    def changes(self, x: Array, value: Any, offsets: Array, which: Array | None = None) -> Array:
        """Return the change in the function as each variable moves; zero if not in `which`."""
        moving = range(len(x)) if which is None else np.flatnonzero(which)
        changes = np.array(list(self.call_each(_displaced(x, x + offsets, moving))))
        changes -= value
        if len(moving) == len(x):
            return changes
        every = np.zeros(x.shape + np.shape(value))
        every[moving] = changes
        return every

    def spread(self, entries: Array, changes: Array) -> Array:
        """Line up one entry for each variable with that variable's changes."""
        return entries if changes.ndim == 1 else entries[:, None]

    def norms(self, changes: Array) -> Array:
        """Return the size of each variable's changes."""
        return abs(changes) if changes.ndim == 1 else np.sqrt(np.vecdot(changes, changes))

    def forward(self, x: Array, value: Any) -> Array:
        offsets, which = self.forward_offsets(x), None
        if self.lower is not None and not offsets.all():
            which = offsets != 0
            if not which.any():
                return self.changes(x, value, offsets)
        changes = self.changes(x, value, offsets, which)
        changes /= self.spread(offsets if which is None else offsets + ~which, changes)
        return changes

    def central(self, x: Array, value: Any, noise: float, size: float, attempts: int = 1) -> Array:
        """Return second-order derivatives, and revise the steps by what they show.

        Variables whose step proves far off are differenced again, up to `attempts` times.
        """
        adapt = noise > 0 and self.adaptive
        if adapt:
            self.ratio = min(max(size / noise, 1e3) ** (1 / 3), BEST_RATIO)
        lower, upper, before = self.lower, self.upper, self.steps
        slopes: Any = 0.0
        which: Any = True
        for attempt in range(max(attempts, 8)):
            a, b = self.central_offsets(x, lower, upper)
            which = which & (a != 0) & (a != b)
            if not which.any():
                return slopes if attempt else self.changes(x, value, 0 * x)
            near, far = self.changes(x, value, a, which), self.changes(x, value, b, which)
            bent = near - far * self.spread(a / b, far)
            fresh = (near + bent * self.spread(a / (b - a), far)) / self.spread(a, far)
            slopes = np.where(self.spread(which, far), fresh, slopes)
            bend = self.norms(bent)
            failed = which & ~np.isfinite(bend)
            if failed.any():
                lower, upper = self._avoid(
                    x, failed, self.norms(near), self.norms(far), lower, upper
                )
            again = failed
            if adapt:
                rise = self.norms(near) / (self.ratio**2 * noise)
                excess = np.maximum(np.sqrt(bend / (self.ratio * noise)), rise)
                last = attempt + 1 >= attempts
                limit = 3.0 if last else 1e3
                revised = abs(a) / np.minimum(np.maximum(excess, 1 / limit), limit)
                if last:  # A variable with no effect would otherwise be stepped ever further.
                    revised = np.where(excess > 0, revised, before)
                else:
                    again = failed | (excess > 10) | (excess < 0.03)
                self.steps = np.where(which & ~failed, revised, self.steps)
            which = which & again
            if not which.any():
                break
        return slopes

    def _avoid(
        self, x: Array, failed: Array, near: Array, far: Array, lower: Any, upper: Any
    ) -> tuple[Array, Array]:
        """Treat a side where the function is not finite as out of bounds; if both, step less."""
        lower, upper = -np.inf if lower is None else lower, np.inf if upper is None else upper
        near_bad, far_bad = ~np.isfinite(near), ~np.isfinite(far)
        centred = np.minimum(x - lower, upper - x) > self.steps
        short = (self.steps <= 1e-4 * abs(x)) | (x == 0)
        one_side = failed & centred & short & (near_bad != far_bad)
        self.steps = np.where(failed & ~one_side, 1e-2 * self.steps, self.steps)
        return np.where(one_side & far_bad, x, lower), np.where(one_side & near_bad, x, upper)

    def complex_step(self, x: Array) -> Array:
        """Return derivatives that are exact for a function that takes complex input."""
        offsets = 1e-15 * self.steps
        changes = self.changes(x.astype(complex), 0.0, 1j * offsets).imag
        return changes / self.spread(offsets, changes)


def _displaced(x: Array, moved: Array, which: Any) -> Iterator[Array]:
    for i in which:
        point = x.copy()
        point[i] = moved[i]
        yield point
