"""Revise a diagonal inverse Hessian D during a run, but only on evidence that units differ.

The evidence is free. For a step s that changes the gradient by y, the *mismatch*
(sᵀD⁻¹s)(yᵀDy) / (sᵀy)² is at least 1, and at most about a quarter of the condition number of
√D H √D (Kantorovich's inequality). Steps cannot say how far off a scale is, since they avoid the
very variables whose scale is too small. So products with the Hessian find the rough scale,
once, and later steps refine it.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial

from osculate.arrays.space import Space, Vector
from osculate.linalg.krylov import Operator
from osculate.problems.metric import geometric_mean
from osculate.problems.problem import Point

# Steps between reviews, each of which costs as much as several. Early waits only double the run.
REVIEW_PERIOD = 32
# The fall in mismatch that counts as evidence. The smooth modes of a mesh or an image fake up to 5.
MIN_GAIN = 6.0
WINDOW = 10  # Steps that are judged together. Fewer would fake a gain by chance.
FEW_VARIABLES = 24  # Then a product for each costs no more than the rounds of random ones may.
MAX_GATHERED = 30  # One solve of CG may offer hundreds, and more add little.
CHANCE_FACTOR = 1.3  # The part of a correction from steps that chance could explain.
MAX_CORRECTION = 1e4  # Of one variable at once, since a tiny step or row may be an accident.
MAX_EXACT_CORRECTION = 1e12  # Beyond it, a curvature is more likely zero but for rounding.
# The power of a row's norm by which each round of equilibration divides. The norm goes as D for
# a variable that stands alone, and as √D for one that is coupled.
ROUND_POWERS = (1.0, 2.0) * 3
MIN_CORRECTION = 2.5  # A smaller one does not pay for another round of four products.
# Var log(u²/v²) is π² for normal u and v. Var log‖·‖ of four such numbers is 60 times less.
NOISE_RATIO = 60.0
# By chance, the least of n rows comes out √e·n^¼ times too small, and the largest e too large.
CHANCE_SHORTFALL, SHORTFALL_POWER, CHANCE_EXCESS = 0.5, 0.25, 1.0


class Rescaling:
    """Decides between one unit for all variables, the scale at hand and a better one."""

    def __init__(
        self, space: Space, product: Callable[[Point, Vector], Vector] | None, patience: float = 0
    ) -> None:
        """`product` multiplies by the Hessian. `patience` is the wait for `revised`, in steps."""
        self.space, self.product, self.next_review = space, product, patience
        self.seen = self.gathered = 0
        self.steps: Vector = None
        self.changes: Vector = None

    @property
    def is_due(self) -> bool:
        """Whether `revised` would now consider taking products."""
        return self.seen >= self.next_review and self.product is not None

    def add(self, step: Vector, change: Vector, curvature: float) -> None:
        """Gather s, y and sᵀy, for a model that keeps no steps itself."""
        self.seen += 1
        wanted = self.seen > self.next_review - WINDOW and self.gathered < MAX_GATHERED
        if wanted and curvature > 0:
            if not self.gathered:
                self.steps, self.changes = self.space.zeros(len(step)), self.space.zeros(len(step))
            self.space.add_squares(self.steps, step, curvature**-0.5)
            self.space.add_squares(self.changes, change, curvature**-0.5)
            self.gathered += 1

    def revised(self, scale: Vector, point: Point, free: Vector | None) -> Vector:
        """Review the scale by the gathered steps, if it is time; else return `scale` itself."""
        if self.seen < self.next_review or not self.gathered:
            return scale
        self.next_review = self.seen + min(self.seen, REVIEW_PERIOD)
        return self.reviewed(scale, point, free, partial(self._take_sums, scale))

    def _take_sums(self, scale: Vector) -> tuple[Vector, Vector]:
        sums = self.steps, self.changes * scale * scale
        self.steps, self.changes, self.gathered = None, None, 0
        return sums

    def reviewed(
        self, scale: Vector, point: Point, free: Vector | None, sums: Callable[[], Iterable[Vector]]
    ) -> Vector:
        """Return a better D, or else `scale` itself. `sums` gives Σs² and Σ(Dy)² of late steps."""
        space, xp = self.space, self.space.xp
        steps, changes = sums()
        steps /= scale  # Now free of units.
        changes /= scale
        common, uniform = geometric_mean(space, scale)[0], scale.min() == scale.max()
        relative = scale / common
        current = space.total(steps) * space.total(changes)
        shared = space.dot(steps, relative) * space.total(changes / relative)
        least = space.total(xp.sqrt(steps * changes)) ** 2  # By Cauchy and Schwarz.
        if shared < MIN_GAIN * least:
            return scale if uniform else xp.full_like(scale, common)
        if self.product is not None:
            product, self.product = partial(self.product, point), None
            del steps, changes, relative  # Memory peaks during the products.
            is_few = len(scale) <= FEW_VARIABLES
            return (jacobi if is_few else equilibrated)(space, product, scale, free)
        if not current > MIN_GAIN * least:
            return scale
        del relative
        steps /= changes
        factors = xp.exp(0.5 * _centred_logarithms(space, steps))
        factors /= factors.clip(1 / CHANCE_FACTOR, CHANCE_FACTOR)
        return scale * factors.clip(1 / MAX_CORRECTION, MAX_CORRECTION)


def jacobi(space: Space, product: Operator, scale: Vector, free: Vector | None) -> Vector:
    """Return the inverse of the Hessian's own diagonal, at one product for each variable.

    No diagonal is much better (van der Sluis 1969). It keeps the geometric mean of `scale`.
    """
    curvatures = space.zeros(len(scale))
    for i in range(len(scale)):
        if free is None or free[i]:
            unit = space.zeros(len(scale))
            unit[i] = scale[i] ** 0.5
            curvatures[i] = abs(space.dot(product(unit), unit))
    factors = space.xp.exp(-_centred_logarithms(space, curvatures))
    return scale * factors.clip(1 / MAX_EXACT_CORRECTION, MAX_EXACT_CORRECTION)


def equilibrated(space: Space, product: Operator, scale: Vector, free: Vector | None) -> Vector:
    """Return a D that gives the rows of √D H √D like norms, or `scale` itself if that does.

    After Bradley and Murray 2011.
    """
    for attempt, power in enumerate(ROUND_POWERS):
        excess = _excess(space, *_row_squares(space, product, scale, free, 11 + 4 * attempt))
        if not power * space.largest(excess) > math.log(MIN_CORRECTION):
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
        direction = space.xp.sqrt(space.masked(scale, free))
        direction *= space.random(len(scale), seed + serial)
        return product(direction) ** 2

    total, second = squares(0), squares(1)
    disagreement = _centred_logarithms(space, total / space.masked(second, free))
    noise = space.dot(disagreement, disagreement) / NOISE_RATIO
    total += second
    del second, disagreement
    total += squares(2)
    total += squares(3)
    return total * space.masked(scale, free), noise


def _centred_logarithms(space: Space, sizes: Vector) -> Vector:
    """Return logarithms less their mean, and zero for sizes that have none."""
    known = (sizes > 0) & (sizes < math.inf)
    sizes = space.xp.where(known, sizes, 1.0)
    logarithms = space.xp.log(sizes)
    logarithms -= space.total(logarithms) / max(space.count_nonzero(known), 1)
    logarithms *= known
    return logarithms


def _excess(space: Space, squares: Vector, noise: float) -> Vector:
    """Return the logarithm of each row's norm over the usual one, less what chance explains."""
    logarithms = 0.5 * _centred_logarithms(space, squares)
    spread = space.dot(logarithms, logarithms)
    chance = noise / spread if noise < spread else 1.0
    shortfall = CHANCE_SHORTFALL + SHORTFALL_POWER * math.log(len(squares))
    logarithms -= (chance * logarithms).clip(-shortfall, CHANCE_EXCESS)
    return logarithms.clip(-math.log(MAX_CORRECTION), math.log(MAX_CORRECTION))
