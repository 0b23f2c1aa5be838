"""What `derive`, `profile` and `contour` return."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.arrays.wrappers import AnnotatedArray
from osculate.reports.text import rounded


@dataclass(frozen=True)
class Derived:
    """A function of the parameters. It unpacks as `value, stderr`."""

    name: str
    value: Any
    stderr: Any

    def __iter__(self) -> Iterator[Any]:
        return iter((self.value, self.stderr))

    def __repr__(self) -> str:
        if np.ndim(self.value):
            return f"Derived({self.name!r}, value={self.value!r}, stderr={self.stderr!r})"
        return f"{self.name} = {rounded(float(self.value), float(self.stderr))}"


@dataclass(frozen=True)
class ProfileCurve:
    """The least cost at each of `values`. It unpacks as `values, rise`."""

    name: str
    values: Array
    rise: Array  # Twice the cost's, in units of the variance: Δχ², or -2 Δ log L.
    x: Array  # The best parameters, with a row for each value.
    thresholds: dict[float, float]  # The rise at which an interval ends, for the usual levels.

    def __iter__(self) -> Iterator[Array]:
        return iter((self.values, self.rise))

    def plot(self, ax: Any = None) -> Any:
        """Draw the curve, with the heights at which intervals end, and return the axes."""
        from osculate.reports.profile_plots import plot_profile

        return plot_profile(self, ax)


class Contour(AnnotatedArray):
    """Points around a joint confidence region, in rows. The last repeats the first."""

    names: tuple[str, str]
    best: tuple[float, float]
    level: float

    def plot(self, ax: Any = None) -> Any:
        """Draw the region and the best fit, and return the axes. Several levels may share them."""
        from osculate.reports.profile_plots import plot_contour

        return plot_contour(self, ax)

    def __array_finalize__(self, other: Any) -> None:
        vars(self).update(getattr(other, "__dict__", {}))

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()
