"""The solvers' vector operations on torch tensors. Only scalars and small tables reach the host."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from osculate.arrays.pairs import SINGLE_PRECISION_SIZE, Pairs, compact_weights
from osculate.arrays.space import Array, Space, Vector

# Rank-two updates that wait, to be added by one matrix product.
WAITING = 16


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class TorchSpace(Space):
    """Flat tensors of one dtype on one device. `epsilon` is that of the function, not theirs."""

    xp = torch

    def __init__(self, device: torch.device, dtype: torch.dtype, epsilon: float) -> None:
        self.device, self.dtype, self.epsilon = device, dtype, epsilon

    @staticmethod
    def dot(left: Vector, right: Vector) -> float:
        return float(torch.dot(left, right))

    @staticmethod
    def dots(left: Vector, first: Vector, second: Vector) -> tuple[float, float]:
        return float(torch.dot(left, first)), float(torch.dot(left, second))

    @staticmethod
    def weighted_dot(left: Vector, weights: Vector, right: Vector) -> float:
        return float(torch.dot(left, weights * right))

    @staticmethod
    def add_squares(total: Vector, vector: Vector, factor: float) -> None:
        scaled = factor * vector
        total.addcmul_(scaled, scaled)

    @staticmethod
    def squared_length(vector: Vector, scale: Vector) -> float:
        return float(torch.dot(vector, vector / scale))

    @staticmethod
    def total(vector: Vector) -> float:
        return float(vector.sum())

    @staticmethod
    def largest(vector: Vector) -> float:
        return float(vector.abs().max())

    @staticmethod
    def reach(step: Vector, x: Vector, lengths: Vector) -> float:
        return float((step.abs() / (x.abs() + lengths)).max())

    @staticmethod
    def move(x: Vector, length: float, direction: Vector) -> Vector:
        if abs(length) > torch.finfo(x.dtype).max:  # `alpha` refuses to overflow.
            return x + length * direction
        return torch.add(x, direction, alpha=length)

    @staticmethod
    def blend(a: float, first: Vector, b: float, second: Vector) -> Vector:
        return TorchSpace.move(a * first, b, second)

    @staticmethod
    def scaled(factor: float, weights: Vector, vector: Vector) -> Vector:
        return factor * (weights * vector)

    @staticmethod
    def masked(vector: Vector, free: Vector | None) -> Vector:
        return vector if free is None else vector * free

    @staticmethod
    def choose(marks: Vector, marked: Vector, others: Vector) -> Vector:
        return torch.where(marks, marked, others)

    @staticmethod
    def add_weighted(x: Vector, weights: Vector, vector: Vector) -> Vector:
        return torch.addcmul(x, weights, vector)

    def zeros(self, size: int) -> Vector:
        return torch.zeros(size, dtype=self.dtype, device=self.device)

    def count_nonzero(self, vector: Vector) -> int:
        return int(vector.count_nonzero())

    def from_host(self, array: Any) -> Vector:
        return torch.as_tensor(array, dtype=self.dtype, device=self.device)

    def to_host(self, vector: Vector) -> Array:
        return vector.cpu().numpy()

    def random(self, size: int, seed: int) -> Vector:
        """Drawn on the device: a copy from the host would take as long as many iterations."""
        generator = torch.Generator(self.device).manual_seed(seed)
        uniform = self.zeros(size).uniform_(-0.5, 0.5, generator=generator)
        return uniform + torch.full_like(uniform, 0.5).copysign(uniform)

    def pairs(self, size: int, capacity: int) -> Pairs:
        return TorchPairs(self, size, capacity)

    def diagonal_matrix(self, diagonal: Vector) -> Any:
        return UpdatedMatrix(torch.diag(diagonal))

    @staticmethod
    def multiply(matrix: Any, vector: Vector, factor: float) -> Vector:
        return matrix.multiply(vector).mul_(factor)

    @staticmethod
    def add_outer(upper: Any, left: Vector, right: Vector, square: float, cross: float) -> None:
        upper.add_outer(left, TorchSpace.move(0.5 * square * left, cross, right))

    @staticmethod
    def add_matrix(upper: Any, other: Any, factor: float) -> None:
        upper.settle().add_(other.settle(), alpha=factor)

    def full_matrix(self, matrix: Any, factor: float) -> Any:
        return factor * matrix.settle()


class UpdatedMatrix:
    """A symmetric matrix whose updates are added in batches: each pass over it costs a product."""

    SAVED: ClassVar = {"base": "base", "used": "used", "lefts": "lefts", "rights": "rights"}

    def __init__(self, base: Tensor) -> None:
        self.base, self.used = base, 0
        self.lefts, self.rights = (base.new_zeros(2 * WAITING, len(base)) for _ in range(2))

    def multiply(self, vector: Tensor) -> Tensor:
        lefts, rights = self.lefts[: self.used], self.rights[: self.used]
        return (self.base @ vector).addmv_(lefts.T, rights @ vector)

    def add_outer(self, left: Tensor, right: Tensor) -> None:
        rows = slice(self.used, self.used + 2)
        torch.stack((left, right), out=self.lefts[rows])
        torch.stack((right, left), out=self.rights[rows])
        self.used += 2
        if self.used == len(self.lefts):
            self.settle()

    def settle(self) -> Tensor:
        """Add the waiting updates, and return the matrix."""
        self.base.addmm_(self.lefts[: self.used].T, self.rights[: self.used])
        self.used = 0
        return self.base

    def __mul__(self, factor: float) -> "UpdatedMatrix":
        return UpdatedMatrix(factor * self.settle())

    def __imul__(self, factor: float) -> "UpdatedMatrix":
        self.settle().mul_(factor)
        return self


class TorchPairs(Pairs):
    """The rows stay on the device; their products come to the host for `compact_weights`."""

    def __init__(self, space: TorchSpace, size: int, capacity: int) -> None:
        super().__init__(0, capacity)
        dtype = torch.float32 if size >= SINGLE_PRECISION_SIZE else space.dtype
        self.rows = torch.empty((2 * capacity, size), dtype=dtype, device=space.device)
        self.gamma = self.least_gamma = 0.0  # The last γ, and a floor for the next.
        self.curvature = 0.0  # sᵀy of the last pair offered.
        self.along_newest = 0.0  # The product of `newest_step` with the last vector.

    def append(self, scale: Any, old_x: Any, x: Any, old_gradient: Any, gradient: Any) -> bool:
        if self.fresh:  # The tables lack the previous pair until a product is taken.
            self.descend(scale, gradient)
        step, change = x - old_x, gradient - old_gradient
        self.curvature = curvature = float(torch.dot(step, change))
        if not 0 < curvature < math.inf:
            return False
        slot = self.stored % self.capacity
        torch.mul(step, curvature**-0.5, out=self.rows[2 * slot])
        torch.mul(change.mul_(scale), curvature**-0.5, out=self.rows[2 * slot + 1])
        self.stored, self.fresh = self.stored + 1, True
        return True

    def descend(self, scale: Any, vector: Any) -> tuple[Any, float]:
        rows = self.rows[: 2 * self.stored]
        change = rows[2 * ((self.stored - 1) % self.capacity) + 1] / scale
        # Two products with a vector take less time than one with a matrix of two columns.
        products = torch.stack([rows @ side.to(rows.dtype) for side in (vector, change)])
        weights = np.array(products.cpu().numpy(), float)
        self.along_newest = float(weights[0, 2 * ((self.stored - 1) % self.capacity)])
        self.gamma = compact_weights(
            self.tables, weights, self.stored, self.fresh, self.least_gamma
        )
        self.fresh = False
        combined = rows.T @ torch.as_tensor(-weights[0], dtype=rows.dtype, device=rows.device)
        step = combined.to(vector.dtype).addcmul_(scale, vector, value=-self.gamma)
        return step, float(torch.dot(step, vector))

    def newest_step(self) -> Tensor:
        """Return s/√(sᵀy) of the newest pair."""
        return self.rows[2 * ((self.stored - 1) % self.capacity)]

    def squares(self) -> Any:
        rows = self.rows[: 2 * self.stored]
        wide = widest_float(rows.device)
        return [sum(row.to(wide) ** 2 for row in rows[first::2]) for first in (0, 1)]

    def rescale(self, factors: Any, scale: Any) -> None:
        changes = self.rows[1 : 2 * self.stored : 2].mul_(factors)
        gram = (changes / scale.to(changes.dtype)) @ changes.T
        self.tables[1, : len(gram), : len(gram)] = gram.cpu().numpy()
