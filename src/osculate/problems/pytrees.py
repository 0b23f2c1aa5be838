"""Functions of JAX arrays and pytrees, with jitted derivatives."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from osculate.arrays.space import Array, Vector
from osculate.derivatives import jax_programs
from osculate.problems.libraries import Library, not_a_number


class Pytree(Library):
    """The arrays and numbers among x's leaves are the variables; other leaves are passed on."""

    name, xp, array_type = "jax", jnp, jax.Array

    def __init__(self, x0: Any, function: Callable[[Any], Any]) -> None:
        self.form, self.function = x0, function
        self.leaves, self.structure = jax.tree.flatten(x0)
        self.places = [i for i, leaf in enumerate(self.leaves) if _is_variable(leaf)]
        arrays = [jnp.asarray(self.leaves[i]) for i in self.places]
        if any(jnp.iscomplexobj(array) for array in arrays):
            raise ValueError("`x0` must be real: split a complex array into its two parts.")
        self.shapes = [array.shape for array in arrays]
        self.dtypes = [jnp.result_type(array.dtype, float) for array in arrays]
        self.dtype = jnp.result_type(*self.dtypes, jnp.float32)
        self.precision = max(float(jnp.finfo(dtype).eps) for dtype in self.dtypes)
        self.edges = np.cumsum([math.prod(shape) for shape in self.shapes])[:-1].tolist()
        first = next(leaf for leaf in self.leaves if isinstance(leaf, jax.Array))
        placed = (
            not isinstance(first, jax.core.Tracer) and first.committed and len(first.devices()) == 1
        )
        self.device = next(iter(first.devices())) if placed else None
        self.compiled: dict[Any, Callable[..., Any]] = {}

    def _unflatten(self, flat: Any, place: Callable[[Any], Any] = lambda piece: piece) -> Any:
        leaves, ends = list(self.leaves), pairwise([0, *self.edges, len(flat)])
        for i, (start, end), shape, dtype in zip(
            self.places, ends, self.shapes, self.dtypes, strict=True
        ):
            leaves[i] = place(flat[start:end].reshape(shape).astype(dtype))
        return jax.tree.unflatten(self.structure, leaves)

    def flatten(self, form: Any) -> Vector:
        flat = np.concatenate([np.asarray(part, float).reshape(-1) for part in self.spread(form)])
        if len(flat) != self.size:
            raise ValueError(f"A derivative must have x's {self.size} entries, not {len(flat)}.")
        return flat

    def export(self, vector: Vector) -> Any:
        return self._unflatten(vector, partial(jax.device_put, device=self.device))

    def spread(self, prefix: Any) -> list[Any]:
        if jax.tree_util.treedef_is_leaf(self.structure):
            return [prefix]
        found: list[Any] = []
        repeat = lambda value, part: found.extend([value] * len(jax.tree.leaves(part)))  # noqa: E731
        jax.tree.map(repeat, prefix, self.form, is_leaf=lambda value: value is None)
        return [found[i] for i in self.places]

    def to_host(self, value: Any) -> Any:
        return np.array(value, float) if isinstance(value, jax.Array) else value

    def from_host(self, array: Array) -> Any:
        return jax.device_put(np.array(array, self.dtype), self.device)

    def round_inward(self, lower: Array, upper: Array) -> tuple[Vector, Vector]:
        lows, highs = [], []
        sides = np.split(lower, self.edges), np.split(upper, self.edges)
        for low, high, dtype in zip(*sides, self.dtypes, strict=True):
            near, far, most = low.astype(dtype), high.astype(dtype), np.array(np.inf, dtype)
            above = np.where(near < low, np.nextafter(near, most), near)
            below = np.where(far > high, np.nextafter(far, -most), far)
            lows.append(np.where(above > below, near, above))  # No number may lie between them.
            highs.append(np.where(above > below, near, below))
        return np.concatenate(lows).astype(float), np.concatenate(highs).astype(float)

    def _value(self, flat: Any) -> Any:
        value = self.function(self._unflatten(flat))
        if (
            not isinstance(value, jax.Array | float)
            or jnp.size(value) != 1
            or jnp.iscomplexobj(value)
        ):
            raise not_a_number(value)
        return self._noted(jnp.reshape(value, ()))

    def _residuals(self, flat: Any) -> Any:
        return self._noted(self.joined(self.function(self._unflatten(flat))))

    def joined(self, tree: Any, like_x: bool = False) -> Any:
        flat = jnp.concatenate([jnp.ravel(part) for part in jax.tree.leaves(tree)])
        if jnp.iscomplexobj(flat):
            flat = jnp.concatenate([flat.real, flat.imag])
        return flat.astype(self.dtype) if like_x else flat

    def unflatten(self, flat: Any) -> Any:
        return self._unflatten(flat)

    def gradient_of(self, function: Callable[[Any], Any], flat: Any) -> Any:
        return jax_programs.value_and_gradient(function, flat)[1]

    def product_with(self, matrix: Any) -> Callable[[Any], Any]:
        entries = scipy.sparse.coo_array(matrix)
        (rows, columns), values = entries.coords, entries.data.astype(self.dtype)
        return lambda x: jnp.zeros(entries.shape[0], x.dtype).at[rows].add(values * x[columns])

    def _noted(self, result: Any) -> Any:
        result = result.astype(jnp.result_type(result.dtype, float))
        self.precision = max(self.precision, float(jnp.finfo(result.dtype).eps))
        return result

    def _run(self, function: Any, derivative: Any, *vectors: Vector) -> Array:
        """With no device chosen, JAX takes host arrays sooner."""
        place = self.from_host if self.device else partial(np.asarray, dtype=self.dtype)
        given = list(map(place, vectors))
        if derivative not in self.compiled:
            self.compiled[derivative] = jax_programs.compiled(derivative, function, *given)
        return np.asarray(self.compiled[derivative](*given)).astype(float)

    def value_and_gradient(self, x: Vector) -> tuple[float, Vector]:
        both = self._run(self._value, jax_programs.gradient_and_value, x)
        return float(both[-1]), both[:-1]

    def hessian_product(self, x: Vector, vector: Vector) -> Vector:
        return self._run(self._value, jax_programs.hessian_product, x, vector)

    def hessian(self, x: Vector) -> Array:
        return self._run(self._value, jax_programs.hessian, x)

    def residuals(self, x: Vector) -> Array:
        return self._run(self._residuals, jax_programs.values, x)

    def jacobian(self, x: Vector) -> Array:
        return self._run(self._residuals, jax_programs.jacobian, x)

    def weighted_hessian(self, x: Vector, weights: Array) -> Array:
        return self._run(self._residuals, jax_programs.weighted_hessian, x, weights)


def _is_variable(leaf: Any) -> bool:
    numeric = isinstance(leaf, jax.Array | np.ndarray | np.number | float | int)
    return numeric and bool(jnp.issubdtype(jnp.asarray(leaf).dtype, jnp.number))
