"""Finite differences whose steps suit each variable's scale and the function's noise."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import EPSILON, Array, dot
from osculate.compiled.kernels import kernel
from osculate.derivatives.steps import central_offsets, forward_offsets, revise_steps

Mapper = Callable[[Iterable[Array]], Iterable[Any]]  # Calls the function at each point.

SCHEMES = ("2-point", "3-point", "cs")
BEST_RATIO = EPSILON ** (-1 / 3)  # K of `steps`, where rounding is the only noise.
LEAST_RATIO = 10.0  # With a smaller K, steps would be as long as the variables.
MOST_ATTEMPTS = 8  # Each that meets no finite value shortens the step by the factor below.
RETREAT = 1e-2
SHORT_STEP = 1e-4  # Relative to x. If even this meets no finite value, x is at the domain's edge.
COMPLEX_SHARE = 1e-15  # Of a central step. A complex one has no cancellation, so it can be tiny.


@kernel
def _subtract_from_rows(rows: Array, vector: Array) -> None:
    for j in range(len(rows)):
        for i in range(rows.shape[1]):
            rows[j, i] -= vector[i]


@kernel
def _divide_rows(rows: Array, divisors: Array) -> None:
    for j in range(len(rows)):
        inverse = 1 / divisors[j]
        for i in range(rows.shape[1]):
            rows[j, i] *= inverse


@kernel
def row_norms(out: Array, rows: Array) -> None:
    for j in range(len(rows)):
        out[j] = np.sqrt(dot(rows[j], rows[j]))


class GivenSteps(NamedTuple):
    """The caller's steps: absolute, or relative to the current x as in SciPy."""

    sizes: Any
    are_relative: bool

    def at(self, x: Array) -> Array:
        return abs(
            self.sizes * (np.where(x == 0, 1.0, x) if self.are_relative else np.ones_like(x))
        )


class Differences:
    """Derivatives of a function with a number or a vector as its value, one row a variable."""

    def __init__(self, call_each: Mapper, x: Array, bounds: Any) -> None:
        self.call_each, self.bounds = call_each, np.empty((2, len(x)))
        self.bounds[0], self.bounds[1] = (-np.inf, np.inf) if bounds is None else bounds
        self.ratio = BEST_RATIO
        self.steps = (abs(x) + (x == 0)) / BEST_RATIO  # Of central differences.
        self.adaptive = True
        self.given: GivenSteps | None = None

    def fix_steps(self, given: GivenSteps, x: Array) -> None:
        """Use the caller's own steps, for forward and central differences alike."""
        self.given, self.steps, self.ratio, self.adaptive = given, given.at(x), 1.0, False

    def clip(self, x: Array) -> Array:
        return x.clip(self.bounds[0], self.bounds[1])

    def changes(self, x: Array, value: Any, offsets: Array, which: Array | None = None) -> Array:
        """Return the change in the function as each variable moves; zero if not in `which`."""
        moving = range(len(x)) if which is None else which.nonzero()[0].tolist()
        values = self.call_each(_displaced(x, (x + offsets).tolist(), moving))
        if type(value) is np.ndarray:  # Each row is written once, and no list of them is held.
            changes = np.empty((len(moving), len(value)), x.dtype)
            for row, one in enumerate(values):
                changes[row] = one
            _subtract_from_rows(changes, value)
        else:
            changes = np.array([one - value for one in values])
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
        if changes.ndim == 1:
            return abs(changes)
        row_norms(norms := np.empty(len(changes)), changes)
        return norms

    def signals(self, changes: Array) -> Array:
        """Like `norms`, on the scale of the whole function's noise."""
        return self.norms(changes)

    def forward(self, x: Array, value: Any) -> Array:
        if self.given:
            self.steps = self.given.at(x)
        offsets = np.empty(len(x))
        if forward_offsets(offsets, x, self.steps, self.ratio**-0.5, self.bounds):
            changes = self.changes(x, value, offsets)
        else:
            changes = self.changes(x, value, offsets, offsets != 0 if offsets.any() else None)
            offsets += offsets == 0
        return self.quotients(changes, offsets)

    def quotients(self, changes: Array, offsets: Array) -> Array:
        """Divide each variable's changes by its offset, in place."""
        if changes.ndim == 2:
            _divide_rows(changes, offsets)
        else:
            changes /= self.spread(offsets, changes)
        return changes

    def central(self, x: Array, value: Any, noise: float, size: float, attempts: int = 1) -> Array:
        """Return second-order derivatives, and revise the steps by what they show.

        Variables whose step proves far off are differenced again, up to `attempts` times.
        """
        if self.given:
            self.steps, noise = self.given.at(x), 0.0
        if noise:
            self.ratio = min(max(size / noise, LEAST_RATIO**3) ** (1 / 3), BEST_RATIO)
        bounds, offsets, which = self.bounds, np.empty((2, len(x))), np.ones(len(x), bool)
        slopes: Any = None
        for attempt in range(1, max(attempts, MOST_ATTEMPTS) + 1):
            if not central_offsets(offsets, which, x, self.steps, bounds):
                return self.changes(x, value, 0 * x) if slopes is None else slopes
            a, b = offsets[0], offsets[1]
            near, far = self.changes(x, value, a, which), self.changes(x, value, b, which)
            bent = near - far * self.spread(a / b, far)
            fresh = (near + bent * self.spread(a / (b - a), far)) / self.spread(a, far)
            if np.count_nonzero(which) < len(x):
                fresh = np.where(self.spread(which, far), fresh, 0.0 if slopes is None else slopes)
            slopes, rises, bends = fresh, self.signals(near), self.signals(bent)
            last = attempt >= attempts
            if not revise_steps(self.steps, which, x, a, rises, bends, noise, self.ratio, last):
                break
            if (failed := which & ~np.isfinite(bends)).any():
                bounds = self._avoid(x, failed, rises, self.norms(far), bounds)
        else:  # No step told anything of these.
            slopes = np.where(self.spread(which, far), np.nan, slopes)
        return slopes

    def _avoid(self, x: Array, failed: Array, near: Array, far: Array, bounds: Array) -> Array:
        """Treat a side where the function is not finite as out of bounds; if both, step less."""
        bad = ~np.isfinite([far, near])
        centred = abs(bounds - x).min(axis=0) > self.steps
        short = (self.steps <= SHORT_STEP * abs(x)) | (x == 0)
        one_side = failed & centred & short & (bad[0] != bad[1])
        self.steps[failed & ~one_side] *= RETREAT
        return np.where(one_side & bad, x, bounds)

    def complex_step(self, x: Array) -> Array:
        """Return derivatives that are exact for a function that takes complex input."""
        offsets = COMPLEX_SHARE * self.steps
        changes = self.changes(x.astype(complex), 0.0, 1j * offsets).imag
        return changes / self.spread(offsets, changes)


def _displaced(x: Array, moved: list[Any], which: Any) -> Iterator[Array]:
    for i in which:
        point = x.copy()
        point[i] = moved[i]
        yield point
