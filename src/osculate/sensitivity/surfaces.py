"""The cost around a fit, as profiles and contours explore it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.parameters import Parameters

# A derived quantity is held by a spring that is this many times stiffer than the cost, in length.
# What it gives is corrected for, which leaves the fourth power of this ratio's inverse.
STIFFNESS = 100.0
NEAR_ZERO = 1e-2  # Toward zero a spring is made stiffer still, by at most this factor's inverse.
OUT_OF_REACH = 10.0  # A spring that gives so many times more than it should has met a limit.
MOST_NOISE = 1e-2  # Rounding above this share of the rise leaves a refit without meaning.
MOST_EXCESS = 100.0  # It stands for NaN too: where the model is undefined counts as outside.


class Coordinate(NamedTuple):
    """A parameter, or a function of several."""

    name: str
    value: Callable[[Array], float]
    gradient: Callable[[Array], Array]
    position: int | None  # If it is a parameter.
    support: Array  # The positions of the parameters that it depends on.
    best: float  # At the fit.
    error: float


class Spring(NamedTuple):
    """A residual to add, which draws a coordinate to a value."""

    coordinate: Coordinate
    target: float
    weight: float

    def __call__(self, x: Array) -> float:
        return self.weight * (self.coordinate.value(x) - self.target)


def energy_of(springs: Sequence[Spring], x: Array) -> float:
    forces = [spring(x) for spring in springs]
    return 0.5 * sum(force * force for force in forces)  # A float's power raises on overflow.


class Minimum(NamedTuple):
    cost: float
    x: Array
    noise: float = 0.0
    is_regular: bool = True  # Whether the data determine as much there as at the fit.
    is_spent: bool = False  # Whether the run used up its budget.


class Local(NamedTuple):
    cost: float
    gradient: Array
    inverse: Callable[[Array], Array] | None  # It multiplies by the inverse Hessian, if known.


class Surface(ABC):
    """A fit's cost. Where the caller's function raises, it is NaN."""

    problem: Any  # Its `cost` ignores the constraints.
    parameters: Parameters
    constraints: Any
    is_constrained: bool  # Whether a constraint is active at the fit.

    def allows(self, x: Array) -> bool:
        return bool(self.constraints.hold_at(x))

    def cost(self, x: Array) -> float:
        return self.problem.cost(x) if self.allows(x) else math.inf

    @abstractmethod
    def noise(self, x: Array) -> float:
        """Return the rounding in the cost."""

    @abstractmethod
    def local(self, x: Array) -> Local | None:
        """Return the cost's quadratic model, if it has one with a minimum."""

    @abstractmethod
    def minimum(self, parameters: Parameters, springs: Sequence[Spring]) -> Minimum:
        """Minimize the cost, with half of each spring's square, from this start."""


class Refit(NamedTuple):
    """The best that the other parameters can do for one value."""

    value: float
    share: float  # The rise in cost, over that which marks an end.
    x: Array
    is_sound: bool  # Whether the cost is a minimum that neither rounding nor a budget has spoilt.
    is_spent: bool = False
    is_reached: bool = True  # Whether a derived quantity can take the value at all.

    @property
    def excess(self) -> float:
        """Zero at the interval's end, and linear if the model is."""
        return min(math.sqrt(max(self.share, 0.0)) - 1, MOST_EXCESS)


class Region(NamedTuple):
    """Where the cost lies less than `rise` above that of the fit."""

    surface: Surface
    best: Array
    floor: float
    rise: float
    reach: float  # The same in standard errors.
    spread: Callable[[Array], Array]  # It multiplies by the inverse Hessian at the fit.
    on_plateau: bool

    def refit(self, held: Sequence[Coordinate], values: Sequence[float], start: Array) -> Refit:
        """Hold some coordinates at these values, and minimize over the rest."""
        parameters, springs = self.surface.parameters, []
        parameters = parameters.starting_at(parameters.clip(start))
        for one, value in zip(held, values, strict=True):
            if one.position is None:
                springs.append(Spring(one, value, self._weight(one, value)))
            else:
                parameters = parameters.holding(one.position, value)
        found = self.surface.minimum(parameters, springs) if parameters.movable.any() else None
        if found is None or not found.cost < math.inf:
            cost = self.surface.cost(parameters.start)
            cost += energy_of(springs, parameters.start)
            found = Minimum(cost if cost < math.inf else math.inf, parameters.start)
        # Closing a spring's gap would cost twice the energy that it holds.
        energy = energy_of(springs, found.x)
        share = (found.cost + energy - self.floor) / self.rise
        sound = found.is_regular and not found.is_spent and found.noise < MOST_NOISE * self.rise
        reached = not energy > self.rise * (OUT_OF_REACH / STIFFNESS) ** 2
        share = share if share < math.inf else math.inf
        return Refit(values[0], share, found.x, sound and share < math.inf, found.is_spent, reached)

    def _weight(self, one: Coordinate, value: float) -> float:
        length = max(abs(value - one.best), min(one.error, abs(one.best))) or 1.0
        length = min(max(abs(value), NEAR_ZERO * length), length)
        return STIFFNESS * math.sqrt(2 * self.rise) / length

    def trend(self, one: Coordinate) -> Array:
        """Return how the parameters move with a coordinate, near the fit."""
        gradient = one.gradient(self.best)
        way = self.spread(gradient) if 0 < one.error < math.inf else 0 * gradient
        return np.nan_to_num(way / (gradient @ way), posinf=0.0, neginf=0.0)
