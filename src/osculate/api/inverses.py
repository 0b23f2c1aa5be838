"""A result's `hess_inv`, in the forms that SciPy's users expect."""

import operator
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

import osculate
from osculate.arrays.pairs import Pairs
from osculate.arrays.space import Array


class DenseInverse(np.ndarray):
    """An array that can also be read as SciPy's operator, which a bounded run returns there."""

    is_operator = False  # Not so for slices, or for what is computed from the matrix.

    @classmethod
    def of(cls, matrix: Array) -> "DenseInverse":
        inverse = matrix.view(cls)
        inverse.is_operator = True
        return inverse

    def todense(self) -> Array:
        return np.asarray(self)

    def matvec(self, vector: Array) -> Array:
        return self.todense() @ vector

    rmatvec = matmat = rmatmat = matvec

    def __mul__(self, other: Any) -> Any:
        is_vector = np.shape(other) in ((len(self),), (len(self), 1)) if self.is_operator else False
        return self.matvec(other) if is_vector else self.todense() * other

    def plain(self) -> dict[str, Any]:
        return {"matrix": self.todense()}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _through_result(self) if self.is_operator else self.todense().__reduce_ex__(protocol)


class InverseHessian(LinearOperator):
    """L-BFGS's inverse Hessian, from its pairs and its first diagonal."""

    def __init__(self, pairs: Pairs, scale: Array) -> None:
        super().__init__(np.dtype(float), (len(scale), len(scale)))
        self.pairs, self.scale = pairs, scale

    def _matvec(self, vector: Array) -> Any:
        vector = np.array(vector, float).reshape(-1)
        if not self.pairs.stored:
            return self.scale * vector
        return -self.pairs.descend(self.scale, vector)[0]

    _rmatvec = _matvec

    def todense(self) -> Any:
        return self @ np.eye(self.shape[0])

    def plain(self) -> dict[str, Any]:
        return plain_pairs(self.pairs.rows, self.pairs.stored, self.scale)

    def __reduce__(self) -> tuple[Any, ...]:
        return _through_result(self)


def plain_pairs(rows: Array, stored: int, scale: Array) -> dict[str, Any]:
    """Return the diagonal D, and s and Dy for each pair in a ring of `Pairs`, the oldest first."""
    capacity = len(rows) // 2
    slots = np.arange(max(stored - capacity, 0), stored) % capacity
    return {"scale": scale, "steps": rows[2 * slots], "scaled_changes": rows[2 * slots + 1]}


def inverse_from(plain: dict[str, Any]) -> DenseInverse | InverseHessian:
    if "matrix" in plain:
        return DenseInverse.of(plain["matrix"])
    scale = plain["scale"]
    pairs, zero = Pairs(len(scale), max(len(plain["steps"]), 1)), np.zeros(len(scale))
    for step, change in zip(plain["steps"], plain["scaled_changes"], strict=True):
        pairs.append(scale, zero, step.astype(float), zero, change / scale)
    return InverseHessian(pairs, scale)


def _through_result(inverse: Any) -> tuple[Any, ...]:
    """Pickle an inverse by itself under a public name, as the entry of a result."""
    return operator.getitem, (osculate.Result(hess_inv=inverse), "hess_inv")
