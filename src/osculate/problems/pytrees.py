"""Functions of JAX arrays and pytrees, with jitted derivatives."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from osculate.linalg.space import Array, Vector
from osculate.problems.libraries import Library, not_a_number

UNTRACEABLE = (jax.errors.ConcretizationTypeError, jax.errors.NonConcreteBooleanIndexError)


class Jitted:
    """A function that is compiled, unless it turns out to branch on its argument's values."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.plain, self.chosen = function, jax.jit(function)

    def __call__(self, *vectors: Vector) -> Any:
        try:
            return self.chosen(*vectors)
        except UNTRACEABLE:
            if self.chosen is self.plain:
                raise
            self.chosen = self.plain  # type: ignore[assignment]
        return self.plain(*vectors)


class Pytree(Library):
    """The arrays and numbers among x's leaves are the variables; other leaves are passed on."""

    name = "jax"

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
        devices = next(leaf for leaf in self.leaves if isinstance(leaf, jax.Array)).devices()
        self.device = next(iter(devices)) if len(devices) == 1 else None
        self.compiled: dict[str, Jitted] = {}

    def _unflatten(self, flat: Any) -> Any:
        leaves, pieces = list(self.leaves), jnp.split(flat, self.edges)
        for i, piece, shape, dtype in zip(
            self.places, pieces, self.shapes, self.dtypes, strict=True
        ):
            leaves[i] = piece.reshape(shape).astype(dtype)
        return jax.tree.unflatten(self.structure, leaves)

    def flatten(self, form: Any) -> Vector:
        flat = np.concatenate([np.asarray(part, float).reshape(-1) for part in self.spread(form)])
        if len(flat) != self.size:
            raise ValueError(f"A derivative must have x's {self.size} entries, not {len(flat)}.")
        return flat

    def export(self, vector: Vector) -> Any:
        return self._unflatten(self.from_host(vector))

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
        parts = jax.tree.leaves(self.function(self._unflatten(flat)))
        joined = jnp.concatenate([jnp.ravel(part) for part in parts])
        if jnp.iscomplexobj(joined):
            joined = jnp.concatenate([joined.real, joined.imag])
        return self._noted(joined)

    def _noted(self, result: Any) -> Any:
        result = result.astype(jnp.result_type(result.dtype, float))
        self.precision = max(self.precision, float(jnp.finfo(result.dtype).eps))
        return result

    def _run(self, name: str, function: Callable[..., Any], *vectors: Vector) -> Any:
        if name not in self.compiled:
            self.compiled[name] = Jitted(function)
        return self.compiled[name](*map(self.from_host, vectors))

    def value_and_gradient(self, x: Vector) -> tuple[float, Vector]:
        value, gradient = self._run("gradient", lambda x: jax.value_and_grad(self._value)(x), x)
        return float(value), self.to_host(gradient)

    def hessian_product(self, x: Vector, vector: Vector) -> Vector:
        def product(x: Any, vector: Any) -> Any:
            # Reverse mode twice, since a function with a `custom_vjp` has no forward mode.
            return jax.vjp(jax.grad(self._value), x)[1](vector)[0]

        return self.to_host(self._run("product", product, x, vector))

    def hessian(self, x: Vector) -> Array:
        return self.to_host(self._run("hessian", jax.jacrev(jax.grad(self._value)), x))

    def residuals(self, x: Vector) -> Array:
        values = self.to_host(self._run("residuals", self._residuals, x))
        self.count = len(values)
        return values

    def jacobian(self, x: Vector) -> Array:
        if self.count >= self.size and "backward" not in self.compiled:
            try:
                return self.to_host(self._run("forward", jax.jacfwd(self._residuals), x))
            except TypeError:  # A `custom_vjp`. Any other fault shows again below.
                pass
        return self.to_host(self._run("backward", jax.jacrev(self._residuals), x))


def _is_variable(leaf: Any) -> bool:
    numeric = isinstance(leaf, jax.Array | np.ndarray | np.number | float | int)
    return numeric and bool(jnp.issubdtype(jnp.asarray(leaf).dtype, jnp.number))
