"""Convex problems, so that every solver has the same answer to find."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

import osculate
from benchmarks.meter import METER


class Problem:
    """`value` works in any array library; the derivatives are written out for NumPy."""

    name: str
    start: Any
    box: tuple[float, float]
    data: tuple[Any, ...]

    def value(self, x: Any, xp: Any = np, data: Any = None) -> Any:
        raise NotImplementedError

    def both(self, x: Any) -> tuple[float, Any]:
        raise NotImplementedError

    def hess(self, x: Any) -> Any:
        raise NotImplementedError

    def hessp(self, x: Any, vector: Any) -> Any:
        raise NotImplementedError

    def target(self, bounds: Any = None) -> Callable[[Any], bool]:
        """Return a test that x leaves at most 1e-9 of the fall from the start to the minimum."""
        best = osculate.minimize(self.both, self.start, jac=True, bounds=bounds).fun
        limit = best + 1e-9 * (self.value(self.start) - best)
        return lambda x: bool(self.value(np.asarray(x)) <= limit)


class Counts(Problem):
    """Poisson regression on correlated features whose units differ a hundredfold."""

    box = (-0.05, 0.05)

    def __init__(self, size: int, rows: int) -> None:
        random, units = np.random.default_rng(size), np.geomspace(0.3, 30, size)
        design = (random.normal(size=(rows, size)) + random.normal(size=(rows, 1))) * units
        weights = random.normal(size=size) / units / np.sqrt(2 * size)
        self.data = design, random.poisson(np.exp(design @ weights)).astype(float)
        self.name, self.start = f"counts, n = {size}", np.zeros(size)

    @METER
    def value(self, x: Any, xp: Any = np, data: Any = None) -> Any:
        design, counts = data or self.data
        scores = design @ x
        return xp.sum(xp.exp(scores) - counts * scores)

    @METER
    def both(self, x: Any) -> tuple[float, Any]:
        design, counts = self.data
        means = np.exp(scores := design @ x)
        return float(means.sum() - counts @ scores), (means - counts) @ design

    @METER
    def hess(self, x: Any) -> Any:
        design = self.data[0]
        return (design.T * np.exp(design @ x)) @ design

    @METER
    def hessp(self, x: Any, vector: Any) -> Any:
        design = self.data[0]
        return (np.exp(design @ x) * (design @ vector)) @ design


class Signal(Problem):
    """Denoising of a stepped signal by smoothed total variation."""

    box = (0.0, 1.0)

    def __init__(self, size: int) -> None:
        random = np.random.default_rng(0)
        self.data = (np.repeat(random.random(size // 50), 50) + 0.2 * random.normal(size=size),)
        self.name, self.start = f"signal, n = {size:,}", np.full(size, 0.5)

    @METER
    def value(self, x: Any, xp: Any = np, data: Any = None) -> Any:
        (seen,) = data or self.data
        return xp.sum((x - seen) ** 2) / 2 + xp.sum(xp.sqrt((x[1:] - x[:-1]) ** 2 + 0.01))

    @METER
    def both(self, x: Any) -> tuple[float, Any]:
        gaps, jumps = x - self.data[0], np.diff(x)
        lengths = np.sqrt(jumps**2 + 0.01)
        value = float(np.sum(gaps**2) / 2 + lengths.sum())
        return value, gaps - np.diff(jumps / lengths, prepend=0, append=0)

    def _stiffness(self, x: Any) -> Any:
        squares = np.diff(x) ** 2 + 0.01
        return 0.01 / (squares * np.sqrt(squares))

    @METER
    def hess(self, x: Any) -> Any:
        links = self._stiffness(x)
        middle = 1 + np.append(links, 0) + np.append(0, links)
        return scipy.sparse.diags_array([-links, middle, -links], offsets=[-1, 0, 1], format="csr")

    @METER
    def hessp(self, x: Any, vector: Any) -> Any:
        return vector - np.diff(self._stiffness(x) * np.diff(vector), prepend=0, append=0)
