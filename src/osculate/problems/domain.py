"""The caller's function was not written for the distant points that the library chooses."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from osculate.arrays.space import Array

OUTSIDE_DOMAIN = (ArithmeticError, ValueError)  # What a function usually raises there.


def excuse(error: Exception, call_nearby: Callable[[], object]) -> None:
    """Return if the place explains the error, and else raise.

    Any error may come of the place, as an `IndexError` does once an integrator has given up. But
    one that ends the whole run, such as the caller's own limit on calls, comes again nearby.
    """
    if isinstance(error, OUTSIDE_DOMAIN):
        return
    if type(error).__module__.startswith("osculate."):
        raise error
    call_nearby()


class Forgiving:
    """A function that gives `count` NaNs in place of an excused error. Workers can pickle it."""

    def __init__(self, function: Callable[[Array], Array], count: int, start: Array) -> None:
        self.function, self.count, self.last_good = function, count, start

    def __call__(self, x: Array) -> Array:
        place = x.copy()  # The function may write to x.
        try:
            values = self.function(x)
        except Exception as error:
            excuse(error, self._repeat)
            return np.full(self.count, np.nan)
        self.last_good = place
        return values

    def _repeat(self) -> None:
        with suppress(*OUTSIDE_DOMAIN):  # A start that the library guessed may be outside too.
            self.function(self.last_good.copy())
