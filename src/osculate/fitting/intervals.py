"""Profile-likelihood intervals: move one parameter, refit the rest, and watch the cost rise."""

import math
from typing import Any

import numpy as np
from scipy.optimize import brentq

from osculate.api.inputs import suggestion
from osculate.fitting.quality import quantile, variance_scale
from osculate.squares.judge import at
from osculate.squares.task import Task
from osculate.squares.vectors import BOUNDS, LOWER, START, UPPER

# A side is open if the cost is still low this many first steps away.
FARTHEST = 1e9


def interval(fit: Any, task: Task, name: str, level: float) -> tuple[float, float]:
    if name not in fit.names:
        raise ValueError(f"There is no parameter {name!r}.{suggestion(name, fit.names)}")
    if not fit.success:
        raise ValueError("The fit did not reach a minimum, so it has no intervals.")
    j, reach = fit.names.index(name), quantile(fit, level)
    value, error = fit.params[name], fit.stderr[name]
    rise = 0.5 * reach**2 * variance_scale(fit)
    if error == 0:
        return value, value
    if rise == math.inf:
        return float(task.setup[LOWER, j]), float(task.setup[UPPER, j])
    step = reach * error if error < math.inf else abs(value) or 1.0
    task = task.variant(observe=None, tolerances=None, evaluation_limit=None)
    with np.errstate(all="ignore"):
        low, high = (Profile(task, fit, j, rise).end(side * step) for side in (-1, 1))
    return low, high


class Profile:
    """The least cost as a function of parameter j, followed outward on one side of the fit."""

    def __init__(self, task: Task, fit: Any, j: int, rise: float) -> None:
        self.task, self.j, self.floor, self.rise = task, j, fit.cost, rise
        self.inside = fit.x  # The farthest point known to be in the interval. Refits start here.
        self.known = {float(fit.x[j]): -1.0}
        trend = fit.covariance[j] / fit.covariance[j, j]
        self.trend = np.where(np.isfinite(trend), trend, 0.0)

    def excess(self, value: float) -> float:
        """Return a measure that is zero at the interval's end, and linear if the model is."""
        if value not in self.known:
            cost, x = min(self._refit(value, lead) for lead in (1.0, 0.0))
            # Where the model is undefined counts as outside.
            self.known[value] = math.sqrt(min(max(cost - self.floor, 0) / self.rise, 1e4)) - 1
            if self.known[value] < 0:
                self.inside = np.array(x)
        return self.known[value]

    def _refit(self, value: float, lead: float) -> tuple[float, list[float]]:
        """`lead` is how far the others first follow their correlation with this parameter."""
        start = self.inside + lead * self.trend * (value - self.inside[self.j])
        setup = at(self.task.setup, np.clip(start, *self.task.setup[BOUNDS]))
        setup[[START, LOWER, UPPER], self.j] = value
        cost, x = math.nan, setup[START]
        if (setup[LOWER] < setup[UPPER]).any():
            outcome = self.task.attempt(setup)
            cost, x = outcome.cost, outcome.x
        if not cost < math.inf:
            cost = self.task.cost(x)
        return cost if cost < math.inf else math.inf, x.tolist()

    def end(self, step: float) -> float:
        centre = inner = float(self.inside[self.j])
        bound = float(self.task.setup[LOWER if step < 0 else UPPER, self.j])
        distance = 0.3  # Short strides keep each refit in the valley of the last.
        while inner != bound and distance < FARTHEST:
            outer = bound if distance >= (bound - centre) / step else centre + distance * step
            if inner * outer < 0 and abs(inner) > 1e-3 * abs(centre):
                outer = inner / 4  # Many models have a pole at zero, so do not leap over it.
            else:
                distance *= 2
            if self.excess(outer) >= 0:
                return float(brentq(self.excess, inner, outer, xtol=1e-8 * abs(outer - inner)))
            inner = outer
        return bound
