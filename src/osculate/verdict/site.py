"""What the certificate sees of a point, whichever solver found it, and what it answers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from osculate.arrays.space import Space, Vector
from osculate.compiled.kernels import jitable
from osculate.derivatives.noise import Noise
from osculate.problems.bounds import Box
from osculate.problems.problem import Point
from osculate.problems.reasons import Reason

# Curvature is weak if it takes under this many tolerances to move a whole span: the tolerance then
# leaves a variable uncertain by more than a thousandth.
WEAK = 1e6
LEAST_WEAK, MOST_WEAK = 100.0, 1e-4  # In noises, and as a share of the fall.
SWAMPED = 1e-2  # Rounding of this share of the value and of the fall leaves nothing to judge.
SWAMPED_FIRST = 1e-6  # Of the first value. Less rounding may be all that an exact fit has.
# Along a valley, noise of this share of the value can hide a slope that gains much of it. Unless
# terms cancel, that of float32 stays below the second share of the fall.
COARSE, COARSE_FALL = 1e-5, 1e-7
CANCELLED_NOISE = 1e-10  # Of the value. More noise than this may come of terms that cancel.
MARGIN = 3.0  # In noises or tolerances: a change that counts.
NEAR = 0.3  # In spans: a move that is finite, yet keeps the sign of every variable.
SHELF = 100.0  # The margin on the curvature that is expected near an inflection.
SHELF_LEAD = 0.03  # In spans: how far beyond an inflection to look.
# In lengths: a variable that has left the region of its start, and one that is far beyond it.
RUN_OFF, GROWN = 3.0, 100.0
LEAST_SCALE = 1e-2  # Of a span. Beside less, the error of a direction would pass for a move.


@jitable
def weak_curvature(noise: float, fall: float) -> float:
    """Return the curvature over a span that proves nothing. Under much noise, less has to do."""
    return min(WEAK * noise, max(LEAST_WEAK * noise, MOST_WEAK * fall))


@jitable
def is_swamped(noise: float, value: float, first: float) -> bool:
    return noise > max(SWAMPED * value, SWAMPED_FIRST * first)


class Finding(NamedTuple):
    """A verdict; or, if `reason` is None, a point from which to go on."""

    reason: Reason | None
    point: Point
    message: str = ""
    restart: bool = False  # Whether the solver's model of the curvature has proved misleading.
    # Whether a straight step got little or nowhere. A profile may, since it follows a curve.
    is_obstructed: bool = False
    passed: Point | None = None  # The last floor on the way there. Its valley stays in doubt.
    lengths: Vector = None  # Better typical sizes of the variables, for a restart.
    noise: Noise | None = None  # A better measure than the run has.
    most_fall: float | None = None  # In values: the fall that should count, after a high start.


class Doubt(NamedTuple):
    """A direction in which the curvature does not prove that the value rises."""

    direction: Vector
    held: Vector  # Marks the variables that a profile sets. It minimizes over the others.
    is_weak: bool = True  # Whether the value may stay level for a long way.
    # The sides on which it may fall close by: both at a saddle, and one on a shelf.
    dips: tuple[int, ...] = ()
    lead: float = 0.0  # A distance, in spans, at which a curved valley is expected to be lower.
    is_idle: bool = False  # Whether each held variable has no effect by itself.
    is_unseen: bool = False  # Whether they may yet have one, too slight for differences to show.
    is_redundant: bool = False  # Whether the model lacks this direction wherever it stands.
    is_repeated: bool = False  # Whether it was profiled before, with another variable held.


class Floor(NamedTuple):
    """The lowest point found with some variables held."""

    point: Point
    is_settled: bool  # If not, the true floor may be much lower.


class Site(ABC):
    """A point where a solver sees no step worth taking."""

    space: Space
    box: Box | None
    point: Point
    start: Vector  # Where the run began.
    lengths: Vector  # The variables' typical sizes there.
    fall: float  # The decrease since then.
    measured_noise = 0.0  # As last measured, perhaps at a higher value, where it was greater.

    @property
    @abstractmethod
    def spans(self) -> Vector:
        """A move that is large for each variable."""

    @property
    def scales(self) -> Vector:
        """Moves of the variables that count alike along a valley."""
        return self.space.xp.maximum(self.lengths, LEAST_SCALE * self.spans)

    @property
    def grown(self) -> Vector:
        """Marks the variables that are far beyond their start. One of zero says little of that."""
        firsts = self.space.xp.where(self.start == 0, self.lengths.clip(1.0, None), self.lengths)
        return abs(self.point.x) > GROWN * firsts

    @property
    def has_run_off(self) -> bool:
        """Whether some variable has left the region of its start."""
        return self.space.largest(self.travels(self.point)) > RUN_OFF

    def travels(self, point: Point) -> Vector:
        return abs(point.x - self.start) / self.lengths

    @property
    def height(self) -> float:
        """A scale of the values that neither an offset nor a high start inflates."""
        return min(self.fall, abs(self.point.value))

    @property
    def slight_curvature(self) -> float:
        """Toward an inflection, the curvature falls only as the cube root of the gain left."""
        return SHELF * math.cbrt(self.tolerance) * math.cbrt(self.height) ** 2

    @property
    def has_gone_outward(self) -> bool:
        """Whether some variable has moved outward by more than its length, as along a tail."""
        x = self.point.x
        return bool(((x - self.start) * x > self.lengths * abs(x)).any())

    @property
    @abstractmethod
    def noise(self) -> float:
        """The change in value that chance could explain."""

    @property
    def coarse_noise(self) -> float:
        """The noise from which on a level profile is no proof of a minimum."""
        return max(COARSE * abs(self.point.value), COARSE_FALL * self.fall)

    @property
    @abstractmethod
    def tolerance(self) -> float:
        """A change in value that does not matter. It is at least the noise."""

    @property
    @abstractmethod
    def has_exact_slopes(self) -> bool:
        """Whether the derivatives would show any decrease that matters."""

    @property
    def may_be_rounded(self) -> bool:
        """Whether rounding may have levelled a slope here, without the derivatives showing it."""
        return True

    @abstractmethod
    def test_newton_step(self) -> Finding | None:
        """Return None if Newton's step is negligible; else where it leads, or why it fails."""

    @abstractmethod
    def doubts(self) -> Iterator[Doubt]:
        """Yield the directions that need a look. Clearly positive curvature leaves none."""

    @abstractmethod
    def visit(self, x: Vector) -> Point:
        """Evaluate the function, within the bounds."""

    @abstractmethod
    def floor(self, x: Vector, held: Vector, level: float) -> Floor:
        """Minimize from x over the variables not held, until the floor compares with `level`."""

    @abstractmethod
    def noise_near(self, point: Point) -> float:
        """Measure the noise around a point."""

    @abstractmethod
    def conclude(self) -> Finding:
        """Return the verdict on a point that no direction leads down from."""
