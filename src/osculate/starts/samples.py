"""The data of a fit as a search sees them: in order along x, and thinned if they are many."""

from contextlib import suppress
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.arrays.wrappers import is_tensor
from osculate.problems.curve import Curve
from osculate.problems.data import is_labelled
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.fits import is_compilable
from osculate.solvers.squares.outcome import Outcome
from osculate.starts.search import spread_over, subset

STRETCHES = 4000  # The most stretches of x whose means are compared, to see where data stand out.
# Shares of the data's variance that a good fit may leave: with enough points to test for a trend,
# and with too few.
ENOUGH_POINTS, UNEXPLAINED, SCARCELY_ANY = 30, 0.2, 0.005
TREND = 4.0  # Durbin and Watson's statistic is 2 ± 2/√n by chance, so this is two deviations.
NUDGE = 1e-4  # Of the gap between points, to measure the curve's slope at one.
STEEPER = 2.5  # Squared slopes at the points, over those between. At the Nyquist limit it is π²/4.
SAME_VALUES = 1e-9  # Relative. Only rounding may differ when a model gets fewer points.


class Sample:
    """A problem, with the predictors of its points as rows."""

    def __init__(self, problem: SquaresProblem, rows: Array) -> None:
        self.problem, self.rows, self.y = problem, rows, problem.residuals.target
        self.order = np.argsort(rows[0], kind="stable")

    def leaves_only_noise(self, residuals: Array) -> bool:
        """Say whether a fit explains most of y and leaves no trend, so no search could gain."""
        y, count = self.problem.residuals.whiten(self.y - self.y.mean()), len(self.y)
        left = residuals @ residuals
        # Few points hide a trend, so search anyway, unless that takes many calls of a black box.
        share = (
            UNEXPLAINED
            if count >= ENOUGH_POINTS
            else 0.0
            if is_compilable(self.problem)
            else SCARCELY_ANY
        )
        if len(self.rows) > 1 or not left < share * (y @ y):
            return False
        steps = np.diff(residuals[self.order])
        return bool(steps @ steps > left * (2 - TREND / np.sqrt(count)))

    def hides_wiggles(self, outcome: Outcome) -> bool:
        """Say whether the curve is much steeper at the points than from one to the next."""
        curve: Any = self.problem.residuals.model
        x = self.rows[0]
        if getattr(curve.x, "shape", None) != x.shape:
            return False
        nudge = np.zeros(len(x))
        nudge[self.order[:-1]] = NUDGE * np.diff(x[self.order])
        with suppress(Exception):  # The model may be defined at the data's own points only.
            values = curve(outcome.x.copy()).copy()
            moved = curve.x + (curve.x.new_tensor(nudge) if is_tensor(curve.x) else nudge)
            near = np.asarray(curve.at(moved, outcome.x)) - values
            far = np.diff(values[self.order])
            return bool(near @ near / NUDGE**2 > STEEPER * (far @ far))
        return False

    def without_outliers(self, values: Array) -> Array:
        """A robust loss says that lone points are no features, so a running median drops them."""
        if not self.problem.loss.is_robust or len(self.rows) > 1:
            return values
        padded, smooth = np.pad(values[self.order], 1, "reflect"), np.empty(len(values))
        before, here, after = padded[:-2], padded[1:-1], padded[2:]
        smooth[self.order] = np.clip(here, np.minimum(before, after), np.maximum(before, after))
        return smooth

    def thinned(self, count: int, unexplained: Array | None, trials: Array) -> "Sample":
        """Keep `count` points, half of them where `unexplained` stands out: a peak may be narrow.

        `trials` are parameters at which to check that the model treats each point by itself.
        """
        points, problem = len(self.y), self.problem
        if points <= count or problem.residuals.weight.ndim == 2:
            return self
        kept = spread_over(points, count // (1 if unexplained is None else 2))
        if unexplained is not None:
            kept = np.union1d(kept, _standing_out(unexplained[self.order], count // 2))
        kept = self.order[kept]
        model = _pointwise(problem.residuals.model, kept, trials)
        if model is None and problem.tape is None:
            return self
        return Sample(subset(problem, kept, model), self.rows[:, kept])


def _standing_out(values: Array, count: int) -> Array:
    """Draw positions from stretches whose mean is far from zero."""
    length = len(values) // STRETCHES + 1
    means = np.add.reduceat(values, np.arange(0, len(values), length))
    shares = np.cumsum(np.nan_to_num(means / abs(means).max()) ** 4)
    random = np.random.default_rng(0)
    stretches = np.searchsorted(shares, shares[-1] * random.random(count))
    return np.minimum(length * stretches + random.integers(length, size=count), len(values) - 1)


def _pointwise(curve: Any, kept: Array, trials: Array) -> Curve | None:
    """Return the curve on some of its points, unless its values depend on the others."""
    if not isinstance(curve, Curve) or curve.is_complex:
        return None
    whole, axes = curve.x, len(curve.shape)
    if getattr(whole, "shape", ())[-axes:] != curve.shape:
        return None
    if isinstance(whole, np.ndarray):
        few = whole.reshape(*whole.shape[:-axes], -1)[..., kept]
    elif is_labelled(whole) and whole.ndim == 1:
        few = getattr(whole, "iloc", whole)[kept]
    else:
        return None
    part = Curve(curve.model, few, np.empty(len(kept)))
    with suppress(Exception):  # The model may hold arrays as long as the data.
        for x in trials:
            values = part(x.copy())
            if 0 < np.ptp(values) < np.inf:
                return part if np.allclose(values, curve(x.copy())[kept], SAME_VALUES, 0) else None
    return None
