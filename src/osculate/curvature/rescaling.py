"""Revise a diagonal inverse Hessian D during a run, as the variables' units come to light.

Random products with the Hessian find the rough scale. A method's own steps cannot, since they avoid
the very variables whose scale is too small; but they refine it where variables are correlated.
"""

import math
from collections.abc import Callable
from functools import partial

from osculate.arrays.space import Space, Vector
from osculate.linalg.krylov import Operator
from osculate.problems.metric import geometric_mean
from osculate.problems.problem import Point

ROUNDS = 6  # Of four products each.
# The ratio of curvatures that is worth another round, and one that chance could explain in steps.
WORTHWHILE, SPREAD = 2.5, 1.3
# The gain in conditioning that steps must show; smooth modes alone can fake a smaller one.
LEAST_GAIN = 6.0


def equilibrated(space: Space, product: Operator, scale: Vector, free: Vector | None) -> Vector:
    """Return a D that gives the rows of √D H √D like norms, or `scale` itself if that does.

    After Bradley and Murray 2011.
    """
    # A row follows its variable's scale if that stands alone, and its root if it is coupled.
    for attempt, power in enumerate((1.0, 2.0) * (ROUNDS // 2)):
        excess = _excess(space, *_row_squares(space, product, scale, free, 11 + 4 * attempt))
        if not power * space.largest(excess) > math.log(WORTHWHILE):
            break
        scale = scale * space.xp.exp(-power * excess)
        del excess  # Memory peaks during the products.
    return scale


def _row_squares(
    space: Space, product: Operator, scale: Vector, free: Vector | None, seed: int
) -> tuple[Vector, float]:
    """Estimate the rows' squared norms from four products.

    Also return what chance adds to the sum of the norms' squared logarithms.
    """

    def squares(serial: int) -> Vector:
        direction = space.xp.sqrt(scale if free is None else scale * free)
        direction *= space.random(len(scale), seed + serial)
        return product(direction) ** 2

    total, second = squares(0), squares(1)
    disagreement = _centred_logarithms(space, total / (second if free is None else second * free))
    noise = space.dot(disagreement, disagreement) / 60  # For normal noise, and all four products.
    total += second
    del second, disagreement
    total += squares(2)
    total += squares(3)
    return total * (scale if free is None else scale * free), noise


def _centred_logarithms(space: Space, sizes: Vector) -> Vector:
    """Return logarithms less their mean, and zero for sizes that have none."""
    known = (sizes > 0) & (sizes < math.inf)
    logarithms = space.xp.log(space.xp.where(known, sizes, 1.0))
    return (logarithms - space.total(logarithms) / max(int(known.sum()), 1)) * known


def _excess(space: Space, squares: Vector, noise: float) -> Vector:
    """Return the logarithm of each row's norm over the usual one, less what chance explains."""
    logarithms = 0.5 * _centred_logarithms(space, squares)
    chance = min(noise / max(space.dot(logarithms, logarithms), 1e-300), 1.0)
    # By chance, the least of n rows comes out about the fourth root of n too small.
    logarithms -= (chance * logarithms).clip(-0.5 - 0.25 * math.log(len(squares)), 1.0)
    return logarithms.clip(-10.0, 10.0)


def refined(space: Space, scale: Vector, steps: Vector, changes: Vector) -> Vector:
    """Return a better D from Σs² and Σ(Dy)² over recent steps, or `scale` itself if there is none.

    The measure of a better one is (sᵀD⁻¹s)(yᵀDy), which follows the condition number.
    """
    xp, dot = space.xp, space.dot
    ratios = xp.sqrt(steps / changes)
    if not space.largest(ratios) < math.inf:
        ratios = xp.where(ratios < math.inf, ratios, 0.0)
    common, complete = geometric_mean(space, ratios)
    ratios = ratios / common if complete else xp.where(ratios > 0, ratios / common, 1.0)
    factors = (ratios / ratios.clip(1 / SPREAD, SPREAD)).clip(1e-4, 1e4)
    weights = 1 / scale
    gain = dot(steps, weights) / dot(steps, weights / factors)
    gain *= dot(changes, weights) / dot(changes, weights * factors)
    return scale * factors if gain > LEAST_GAIN else scale


class Rescaling:
    """Equilibrates once, and then refines by steps, for a slow model that keeps none itself."""

    def __init__(
        self, space: Space, product: Callable[[Point, Vector], Vector], patience: float
    ) -> None:
        """Take products after `patience` steps, and gather steps after four times as many."""
        self.space, self.product, self.patience = space, product, patience
        self.seen = self.gathered = 0
        self.probed = False
        self.steps: Vector = 0.0
        self.changes: Vector = 0.0

    @property
    def is_due(self) -> bool:
        return self.seen >= self.patience and not self.probed

    def add(self, scale: Vector, step: Vector, change: Vector) -> None:
        self.seen += 1
        wanted = self.seen > 4 * self.patience and self.gathered < 30
        if wanted and (curvature := self.space.dot(step, change)) > 0:
            self.steps += step * (step / curvature)
            self.changes += (scale * change) ** 2 / curvature
            self.gathered += 1

    def revised(self, scale: Vector, point: Point, free: Vector | None) -> Vector:
        """Return a better scale if one is known, else `scale` itself."""
        if self.is_due:
            self.probed = True
            return equilibrated(self.space, partial(self.product, point), scale, free)
        if self.gathered < 10:
            return scale
        scale = refined(self.space, scale, self.steps, self.changes)
        self.steps, self.changes, self.gathered = 0.0, 0.0, 0
        return scale
