"""A function of flat x with a vector as its value, and where its derivatives come from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from osculate.arrays.space import EPSILON, FLOAT, Array
from osculate.arrays.wrappers import plain_array
from osculate.derivatives.coloured import SparseJacobian
from osculate.derivatives.jacobians import DifferencedJacobian
from osculate.problems.libraries import Library
from osculate.problems.reasons import Halt, Reason
from osculate.tape.function import TracedFunction, nearby

# A Hessian that must be dense, or be built from products, is learnt from secants above this size.
LARGEST_DENSE_HESSIAN = 1000
OUTGROWN = 1e3  # The steps of differences are chosen anew once a variable has grown this much.


class Budget:
    """Counts evaluations, and ends the run at the limit."""

    def __init__(self, limit: float = math.inf, spent: int = 0) -> None:
        self.limit, self.spent = limit, spent

    def spend(self) -> None:
        if self.spent >= self.limit:
            raise Halt(Reason.BUDGET, f"The limit of {self.limit} evaluations is spent.")
        self.spent += 1


class Source(ABC):
    """Its matrices are dense or sparse, of float64, and good only until the next call."""

    name = "given"  # As a result's `derivatives` reports it.
    has_hessian = False
    is_dense = False  # Whether its Jacobian must be, however sparse the function.
    precision = EPSILON  # The rounding of the values.

    @abstractmethod
    def values(self, x: Array) -> Array: ...

    @abstractmethod
    def jacobian(self, x: Array, values: Array) -> Any: ...

    def hessian(self, x: Array, weights: Array) -> Any:
        """Return Σ weightsᵢ∇²Fᵢ if it `has_hessian`; None if that is zero, or proves lacking."""
        return None

    @property
    def error(self) -> float:
        """The relative error of the Jacobian."""
        return self.precision

    def slope_noise(self, weights: Array, lengths: Array) -> float:
        """Return the most that noise in the values adds to weightsᵀJ, over a length."""
        return 0.0

    def sharpen(self) -> bool:
        """Make the Jacobian more accurate from now on, and say whether that was possible."""
        return False

    def confine(self, lengths: Array) -> None:
        """From now on, keep the steps of any differences within these typical lengths."""
        return

    def forget(self) -> None:
        """Drop what was fitted to places far from the next one."""
        return


class Function:
    """The caller's function, with its value as a private, flat vector. It recalls the last one."""

    size = -1
    precision = EPSILON
    last: tuple[bytes, Any] = b"", None

    def __init__(self, call: Callable[[Array], Any], name: str, budget: Budget | None) -> None:
        self.call, self.name, self.budget = call, name, budget or Budget()

    def __call__(self, x: Array) -> Array:
        if (key := x.tobytes()) != self.last[0]:
            self.budget.spend()
            self.last = key, self._vector(self.call(x.copy()), x.dtype.kind == "c")
        return self.last[1]

    def _vector(self, given: Any, may_be_complex: bool) -> Array:
        try:
            values = np.array(plain_array(given, self.name)).ravel()
        except ValueError as error:
            raise ValueError(f"{self.name} must return numbers: {error}") from None
        if values.dtype is not FLOAT and not may_be_complex:
            if values.dtype.kind not in "fiu":
                raise ValueError(f"{self.name} must return real numbers, not {values.dtype}.")
            if values.dtype.kind == "f":
                self.precision = max(self.precision, float(np.finfo(values.dtype).eps))
            values = values.astype(float)
        if self.size not in (-1, len(values)):
            raise ValueError(
                f"{self.name} gave {self.size} values at first, and now {len(values)}."
            )
        self.size = len(values)
        return values


def checked_matrix(given: Any, shape: tuple[int, int], name: str) -> Any:
    """Return a dense or sparse matrix of this shape, or an operator as it is."""
    if scipy.sparse.issparse(given):
        matrix = given.reshape(shape) if given.shape == shape[1:] and shape[0] == 1 else given
    elif hasattr(given, "matvec"):
        matrix = given
    else:
        matrix = np.asarray(given)
        if matrix.dtype.kind not in "fiub":
            raise ValueError(f"{name} must hold real numbers, not {matrix.dtype}.")
        if matrix.size == math.prod(shape) and (matrix.ndim != 2 or 1 in shape):
            matrix = matrix.reshape(shape)
        matrix = matrix.astype(float, copy=False)
    if matrix.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {matrix.shape}.")
    return matrix


class Called(Source):
    """Values from the caller's function, and the Hessian from the caller if there is one."""

    def __init__(self, function: Function, hess: Callable[[Array, Array], Any] | None) -> None:
        self.function, self.hess, self.has_hessian = function, hess, hess is not None

    def values(self, x: Array) -> Array:
        values = self.function(x)
        self.precision = self.function.precision
        return values

    def hessian(self, x: Array, weights: Array) -> Any:
        assert self.hess is not None
        name, size = f"The Hessian of {self.function.name}", len(x)
        matrix = checked_matrix(self.hess(x.copy(), weights.copy()), (size, size), name)
        if not hasattr(matrix, "matvec"):
            return matrix
        self.has_hessian = size <= LARGEST_DENSE_HESSIAN
        return np.asarray(matrix @ np.eye(size), float) if self.has_hessian else None


class Given(Called):
    def __init__(self, function: Function, jac: Callable[[Array], Any], hess: Any) -> None:
        super().__init__(function, hess)
        self.jac = jac

    def jacobian(self, x: Array, values: Array) -> Any:
        name = f"The derivative of {self.function.name}"
        return checked_matrix(self.jac(x.copy()), (len(values), len(x)), name)


class Differenced(Called):
    """By forward differences while they serve, and then by central ones."""

    def __init__(
        self, function: Function, hess: Any, pattern: Any, bounds: Array, scheme: str, steps: Any
    ) -> None:
        """`pattern` is the Jacobian's, and `steps` are relative ones. Either may be None."""
        super().__init__(function, hess)
        self.kind: Any = (
            DifferencedJacobian if pattern is None else partial(SparseJacobian, pattern)
        )
        self.name, self.is_dense, self.bounds, self.steps = scheme, pattern is None, bounds, steps
        self.differences: Any = None
        self.lengths: Array | None = None
        self.reach: Any = -1.0  # Steps suit an x up to this size.

    def jacobian(self, x: Array, values: Array) -> Any:
        if self.precision > EPSILON:
            self.sharpen()  # Only central steps are fitted to a coarse precision.
        if (abs(x) > self.reach).any():
            self.reach = OUTGROWN * np.where(x == 0, abs(x).max() or 1.0, abs(x))
            self.differences = self.kind(
                self.function, map, x.copy(), self.bounds, self.name, self.steps
            )
        if self.lengths is not None:  # A variable with no effect here may overflow further off.
            room, window = np.maximum(self.lengths, abs(x) / 2), self.differences.differences.bounds
            window[0], window[1] = np.clip(x - room, *self.bounds), np.clip(x + room, *self.bounds)
        return self.differences(x, values)

    @property
    def error(self) -> float:
        return self.differences.error if self.differences else math.sqrt(self.precision)

    def slope_noise(self, weights: Array, lengths: Array) -> float:
        if not self.differences or (noises := self.differences.row_noises) is None:
            return 0.0
        noise = abs(weights) @ np.where(noises < math.inf, noises, 0.0)
        steps = self.differences.differences.steps
        return float(noise * (lengths / (2 * steps)).max(initial=0.0, where=self.differences.free))

    def forget(self) -> None:
        self.reach = -1.0

    def confine(self, lengths: Array) -> None:
        self.lengths = lengths

    def sharpen(self) -> bool:
        if self.name != "2-point":
            return False
        self.name = "3-point"
        if self.differences:
            self.differences.sharpen()
        return True


class Linear(Source):
    name, has_hessian = "exact", True

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix

    def values(self, x: Array) -> Array:
        return self.matrix @ x

    def jacobian(self, x: Array, values: Array) -> Any:
        return self.matrix


class Taped(Source):
    name, has_hessian = "tape", True

    def __init__(self, traced: TracedFunction, budget: Budget | None, may_move: bool) -> None:
        """The tape is also checked beside the answer, if x `may_move`."""
        self.traced, self.budget, self.may_move = traced, budget or Budget(), may_move

    def values(self, x: Array) -> Array:
        self.budget.spend()
        return np.array(self.traced.values(x))

    def jacobian(self, x: Array, values: Array) -> Any:
        return self.traced.jacobian(x)

    def hessian(self, x: Array, weights: Array) -> Any:
        if len(x) > LARGEST_DENSE_HESSIAN and self.traced.branch.for_sparse_hessian is None:
            self.has_hessian = False
            return None
        return self.traced.hessian(x, weights)

    def agrees_beside(self, x: Array) -> bool:
        """A term that the tape lacks may vanish at x, but not also beside it."""
        traced = self.traced
        return not self.may_move or (
            traced.is_smooth_at(x) and traced.agrees_at(nearby(x, traced.inside))
        )


class Automatic(Source):
    """A function of torch tensors or JAX arrays, whose library differentiates it."""

    is_dense = True

    def __init__(self, library: Library, function: Function) -> None:
        """`function` calls the library's `residuals`."""
        self.library, self.function, self.name = library, function, library.name
        self.has_hessian = library.size <= LARGEST_DENSE_HESSIAN

    def values(self, x: Array) -> Array:
        values = self.function(x)
        self.precision = self.library.precision
        return values

    def jacobian(self, x: Array, values: Array) -> Any:
        return self.library.jacobian(x)

    def hessian(self, x: Array, weights: Array) -> Any:
        try:
            return self.library.weighted_hessian(x, weights)
        except (RuntimeError, ValueError):  # Some operation has no second derivative.
            self.has_hessian = False
            return None
