"""What the front doors need of an array library with its own derivatives, and how to spot one."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from osculate.arrays.space import NUMPY, Array, Space, Vector

HOST_TYPES = frozenset((float, int, np.float64))  # A list of these holds no tensor.


class Library(ABC):
    """A function of x in the caller's form (an array, or a tree of them), seen on flat vectors."""

    name: str
    xp: Any  # The module of its array functions.
    array_type: type
    function: Callable[[Any], Any]
    shapes: list[tuple[int, ...]]
    precision: float  # The rounding of x, or of the function's results if they are coarser.
    space: Space = NUMPY  # Where the solver's vectors live.
    algebra: Any = np  # The library whose threads should work on large matrices.
    cost_gradient: Any = None  # A method that gives Jᵀr in one pass, if it needs no compiling.

    def prefer_device(self) -> None:
        """Keep the solver's vectors beside x, if that is not on the host."""
        return

    @abstractmethod
    def flatten(self, form: Any) -> Vector:
        """Return a private vector of something in the form of x."""

    @abstractmethod
    def export(self, vector: Vector) -> Any:
        """Return a copy of `vector` in the form, dtype and device of x."""

    @abstractmethod
    def spread(self, prefix: Any) -> list[Any]:
        """Return a value for each array of x, from a tree like x that may stop short."""

    @abstractmethod
    def to_host(self, value: Any) -> Any:
        """Return this library's array as NumPy's, and anything else as it is."""

    @abstractmethod
    def from_host(self, array: Array) -> Any:
        """Return an array of this library, beside x."""

    @abstractmethod
    def round_inward(self, lower: Array, upper: Array) -> tuple[Vector, Vector]:
        """Return bounds that x's dtype holds exactly, so that no rounding crosses them."""

    @abstractmethod
    def value_and_gradient(self, x: Vector) -> tuple[float, Vector]: ...

    @abstractmethod
    def hessian_product(self, x: Vector, vector: Vector) -> Vector: ...

    @abstractmethod
    def hessian(self, x: Vector) -> Array: ...

    @abstractmethod
    def residuals(self, x: Vector) -> Array: ...

    @abstractmethod
    def jacobian(self, x: Vector) -> Array: ...

    @abstractmethod
    def weighted_hessian(self, x: Vector, weights: Array) -> Array:
        """Return the Hessian of weights·residuals."""

    # These work on the library's own arrays, and it can differentiate them.

    @abstractmethod
    def unflatten(self, flat: Any) -> Any:
        """Return one flat array in the form of x."""

    @abstractmethod
    def joined(self, tree: Any, like_x: bool = False) -> Any:
        """Return the arrays of a tree as one that is flat and real; `like_x`, as x is flattened."""

    @abstractmethod
    def gradient_of(self, function: Callable[[Any], Any], flat: Any) -> Any: ...

    @abstractmethod
    def product_with(self, matrix: Any) -> Callable[[Any], Any]:
        """Return the product with a dense or sparse matrix of the host."""

    def map_arrays(self, tree: Any, change: Callable[[Any], Any]) -> Any:
        """Change each of the library's arrays within nested dicts, lists and tuples."""
        if isinstance(tree, Mapping):
            return {key: self.map_arrays(part, change) for key, part in tree.items()}
        if not isinstance(tree, list | tuple):
            return change(tree) if isinstance(tree, self.array_type) else tree
        parts = [self.map_arrays(part, change) for part in tree]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)


def leaves(tree: Any) -> list[Any]:
    """Return what nested dicts, lists and tuples hold."""
    if not isinstance(tree, Mapping | list | tuple):
        return [tree]
    parts = tree.values() if isinstance(tree, Mapping) else tree
    return [leaf for part in parts for leaf in leaves(part)]


def library_of(x0: Any) -> str | None:
    """Return "torch" or "jax" if x0 holds their arrays. It imports neither."""
    if isinstance(x0, np.ndarray):
        return None
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if not (torch or jax) or (type(x0) in (list, tuple) and HOST_TYPES.issuperset(map(type, x0))):
        return None
    if torch and any(isinstance(leaf, torch.Tensor) for leaf in leaves(x0)):
        return "torch"
    if jax and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x0)):
        return "jax"
    return None


def not_a_number(what: Any) -> ValueError:
    found = f"{what.dtype} of shape {tuple(what.shape)}" if hasattr(what, "shape") else type(what)
    return ValueError(
        f"`fun` must return one real number, as an array of x0's library, not {found}. Pass "
        "jac=True if it returns its gradient too, or use `least_squares` if it returns residuals."
    )
