"""Functions of torch tensors, with every derivative from autograd."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from osculate.arrays.space import NUMPY, Array, Vector
from osculate.arrays.torch_layout import Layout
from osculate.arrays.torch_space import TorchSpace, widest_float
from osculate.derivatives.torch_passes import dense_hessian, dense_jacobian, pull_back
from osculate.problems.libraries import Library, leaves, not_a_number

# Devices whose memory NumPy shares, so that the compiled kernels can serve them.
HOST_DEVICES: tuple[str, ...] = ("cpu",)


class Tensors(Library):
    """x is a tensor, or nested dicts, lists and tuples of them."""

    name, algebra, xp, array_type = "torch", torch, torch, Tensor

    def __init__(self, x0: Any, function: Callable[[Any], Any]) -> None:
        self.form, self.function = x0, function
        like = next(leaf for leaf in leaves(x0) if isinstance(leaf, Tensor))
        self.layout = Layout([_variable(leaf, like) for leaf in leaves(x0)])
        self.shapes = [tuple(shape) for shape in self.layout.shapes]
        self.precision, self.wide = self.layout.epsilon, widest_float(self.layout.device)
        # One real tensor on the host needs no splitting or joining, which costs as much as a pass.
        self.is_plain = type(x0) is Tensor and x0.is_cpu and x0.dtype == self.layout.dtype
        self.graph: Any = None
        self.graph_at: Vector = None  # Where `graph`, a result and its variables, was recorded.

    def prefer_device(self) -> None:
        if self.layout.device.type not in HOST_DEVICES:
            self.space = TorchSpace(self.layout.device, self.wide, self.precision)

    def _vector(self, tensor: Tensor) -> Vector:
        return self.to_host(tensor) if self.space is NUMPY else tensor.detach()

    def _parts(self, vector: Vector) -> list[Tensor]:
        if self.is_plain and self.space is NUMPY:
            return [torch.as_tensor(vector.reshape(self.shapes[0]), dtype=self.layout.dtype)]
        flat = torch.as_tensor(vector, dtype=self.wide, device=self.layout.device)
        return self.layout.split(flat)

    def _gathered(self, parts: Sequence[Any], private: bool = True) -> Vector:
        """Return a vector from a derivative for each tensor, or None for zeros."""
        if (
            self.is_plain
            and self.space is NUMPY
            and parts[0] is not None
            and not parts[0].is_sparse
        ):
            return parts[0].numpy(force=True).astype(float, order="C", copy=private).reshape(-1)
        return self._vector(self.layout.join(parts, self.wide))

    def flatten(self, form: Any) -> Vector:
        parts = []
        for part, like in zip(self.spread(form), self.layout.tensors, strict=True):
            dtype = like.dtype if like.is_complex() else self.wide
            parts.append(torch.as_tensor(part, dtype=dtype, device=like.device).detach())
            if parts[-1].numel() != like.numel():
                raise ValueError(
                    f"A derivative must be shaped like x, {tuple(like.shape)}, "
                    f"not {tuple(parts[-1].shape)}."
                )
        return self._gathered(parts)

    def export(self, vector: Vector) -> Any:
        return _rebuild(self.form, (part.clone() for part in self._parts(vector)))

    def spread(self, prefix: Any) -> list[Any]:
        return _spread(self.form, prefix)

    def to_host(self, value: Any) -> Any:
        return value.detach().cpu().double().numpy() if isinstance(value, Tensor) else value

    def from_host(self, array: Array) -> Any:
        return torch.tensor(array, dtype=self.layout.dtype, device=self.layout.device)

    def round_inward(self, lower: Array, upper: Array) -> tuple[Vector, Vector]:
        sides = (
            torch.tensor(s, dtype=self.wide, device=self.layout.device) for s in (lower, upper)
        )
        low, high = self.layout.round_inward(*sides)
        return self._vector(low), self._vector(high)

    def _call(self, x: Vector) -> tuple[Any, Layout]:
        """Return the result and the variables. The function gets copies that it may overwrite."""
        variables = [part.detach().requires_grad_() for part in self._parts(x)]
        result = self.function(_rebuild(self.form, (part.clone() for part in variables)))
        for part in tensors_in(result):
            if part.is_floating_point():
                self.precision = max(self.precision, torch.finfo(part.dtype).eps)
        return result, self.layout.over(variables)

    def _differentiate(self, x: Vector, again: bool) -> tuple[Tensor, Sequence[Any], Layout]:
        with torch.enable_grad():
            value, variables = self._call(x)
            if isinstance(value, float) and value - value != 0:  # A plain inf or NaN: "not here".
                value = torch.tensor(value)
            if not isinstance(value, Tensor) or value.numel() != 1 or value.is_complex():
                raise not_a_number(value)
            parts = pull_back([value], variables.tensors, [None], create_graph=again)
            if all(part is None for part in parts) and bool(value.isfinite()):
                raise _detached()
            return value, parts, variables

    def value_and_gradient(self, x: Vector) -> tuple[float, Vector]:
        """Once second derivatives have been asked for, it keeps the graph that they need."""
        again, self.graph_at, self.graph = self.graph is not None, None, None
        value, gradient, variables = self._differentiate(x, again)
        if again:
            self.graph_at, self.graph = x, (gradient, variables)
        return value.item(), self._gathered(gradient)

    def _gradient_graph(self, x: Vector) -> Any:
        if x is not self.graph_at:
            self.graph_at, self.graph = x, self._differentiate(x, True)[1:]
        return self.graph

    def hessian_product(self, x: Vector, vector: Vector) -> Vector:
        gradient, variables = self._gradient_graph(x)
        image = pull_back(gradient, variables.tensors, self._parts(vector))
        return self._gathered(image, private=False)  # It is used up before the next pass.

    def hessian(self, x: Vector) -> Array:
        return self.to_host(dense_hessian(*self._gradient_graph(x)))

    def _residuals(self, x: Vector) -> tuple[Tensor, Layout]:
        with torch.enable_grad():
            result, variables = self._call(x)
            return self.joined(result), variables

    def joined(self, tree: Any, like_x: bool = False) -> Tensor:
        parts = leaves(tree)
        if like_x:
            return self.layout.join(parts, self.layout.dtype)
        if not (parts and all(isinstance(part, Tensor) for part in parts)):
            raise ValueError(f"`fun` must return a tensor, or several, not {type(tree)}.")
        flat = torch.cat([part.reshape(-1) for part in parts])
        return torch.cat((flat.real, flat.imag)) if flat.is_complex() else flat

    def unflatten(self, flat: Tensor) -> Any:
        return _rebuild(self.form, (part.clone() for part in self.layout.split(flat)))

    def gradient_of(self, function: Callable[[Any], Any], flat: Tensor) -> Tensor:
        (gradient,) = pull_back([function(flat)], [flat], [None], create_graph=True)
        return 0 * flat if gradient is None else gradient

    def product_with(self, matrix: Any) -> Callable[[Tensor], Tensor]:
        entries = scipy.sparse.coo_array(matrix)
        rows, columns = (
            torch.tensor(i, dtype=torch.int64, device=self.layout.device) for i in entries.coords
        )
        values = self.from_host(entries.data)
        return lambda x: x.new_zeros(entries.shape[0]).index_add(0, rows, values * x[columns])

    def residuals(self, x: Vector) -> Array:
        self.graph_at = self.graph = None
        self.graph, self.graph_at = self._residuals(x), x
        return self.to_host(self.graph[0])

    def _residual_graph(self, x: Vector) -> tuple[Tensor, Layout]:
        known = self.graph_at is not None and np.array_equal(x, self.graph_at)
        residuals, variables = self.graph if known else self._residuals(x)
        if not residuals.requires_grad:
            raise _detached()
        return residuals, variables

    def jacobian(self, x: Vector) -> Array:
        return self.to_host(dense_jacobian(*self._residual_graph(x)))

    def cost_gradient(self, x: Vector) -> Array:
        residuals, variables = self._residual_graph(x)
        return self._gathered(pull_back([residuals], variables.tensors, [residuals.detach()]))

    def weighted_hessian(self, x: Vector, weights: Array) -> Array:
        with torch.enable_grad():
            residuals, variables = self._residuals(x)
            by = torch.as_tensor(weights).to(residuals)
            parts = pull_back([residuals], variables.tensors, [by], create_graph=True)
            return self.to_host(dense_hessian(parts, variables))


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def _detached() -> ValueError:
    return ValueError(
        "autograd finds no path from x to the result of `fun`. Compute it with torch operations, "
        "without `item`, `detach` or `torch.tensor`; or give `jac`."
    )


def _variable(leaf: Any, like: Tensor) -> Tensor:
    """Return a floating-point tensor. Plain numbers and integers take the dtype of `like`."""
    if isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex()):
        return leaf.detach()
    dtype = like.dtype if like.is_floating_point() else torch.get_default_dtype()
    try:
        return torch.as_tensor(leaf, dtype=dtype, device=like.device)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"`x0` must hold tensors or numbers, not {leaf!r}.") from None


def _rebuild(form: Any, parts: Iterator[Tensor]) -> Any:
    if isinstance(form, Mapping):
        return {key: _rebuild(value, parts) for key, value in form.items()}
    if not isinstance(form, list | tuple):
        return next(parts)
    items = [_rebuild(value, parts) for value in form]
    return type(form)(*items) if hasattr(form, "_fields") else type(form)(items)


def _spread(form: Any, prefix: Any) -> list[Any]:
    if isinstance(form, Mapping) and isinstance(prefix, Mapping):
        if form.keys() != prefix.keys():
            raise ValueError(f"Expected the keys of x0, {list(form)}, not {list(prefix)}.")
        return [leaf for key in form for leaf in _spread(form[key], prefix[key])]
    if isinstance(form, list | tuple) and isinstance(prefix, list | tuple):
        return [leaf for pair in zip(form, prefix, strict=True) for leaf in _spread(*pair)]
    return [prefix] * len(leaves(form))
