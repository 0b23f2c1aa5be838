"""The arguments of a fit with ties, constraints, groups or errors in x, checked and laid out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from osculate.api.squares_options import new_parameters
from osculate.arrays.space import Array
from osculate.fitting import errors_in_x
from osculate.fitting.groups import curve as groups
from osculate.fitting.parameters import NamedParameters, limits_from
from osculate.fitting.single import checked_data
from osculate.fitting.structure import Structure
from osculate.formula.layout import Layout
from osculate.problems import data
from osculate.problems.parameters import Parameters


def check_structure(structure: Structure, jac: Any) -> None:
    if structure.shared is not None and structure.by is None:
        raise ValueError("`shared` needs `by`, which says to which group each point belongs.")
    for name in ("tied", "by", "sigma_x"):
        if callable(jac) and getattr(structure, name) is not None:
            raise ValueError(f"`jac` cannot be a function in a fit with `{name}`: leave it out.")


def checked_points(
    xdata: Any, ydata: Any, sigma: Any, structure: Structure, check_finite: Any, nan_policy: Any
) -> tuple[Any, Array, Array | None, Array | None, Array | None]:
    """Return x, y, sigma, the labels and sigma_x, without the points that are to be omitted."""
    x, y = data.predictors(xdata), data.numeric(ydata, "ydata")
    sigma, labels, sigma_x = data.standard_deviations(sigma, ydata), None, None
    if y.ndim == 0:
        raise ValueError("`ydata` must have an entry for each point.")
    if structure.by is not None:
        labels = _labels(structure.by)
        if y.ndim > 1 or labels.shape != y.shape:
            raise ValueError(
                f"`by` and `ydata` must be vectors with an entry for each point, but their shapes "
                f"are {labels.shape} and {y.shape}."
            )
        if sigma is not None and sigma.ndim == 2 and sigma.size > 1:
            raise ValueError("With `by`, `sigma` must be a number or a vector, not a matrix.")
        if (missing := groups.unlabelled(labels)).any():
            if nan_policy != "omit":
                raise ValueError(f"by[{np.argmax(missing)}] names no group.{data.OMIT_ADVICE}")
            y = np.where(missing, np.nan, y)
    if structure.sigma_x is not None:
        x, sigma_x = errors_in_x.shaped_like(structure.sigma_x, x, y)
    if nan_policy == "omit" and (missing := np.isnan(y) | data.gaps_in(x, y.shape)).any():
        if labels is not None:
            _require_every_group(labels, missing)
        labels, sigma_x = (one if one is None else one[..., ~missing] for one in (labels, sigma_x))
    sigma_x = sigma_x if sigma_x is not None and sigma_x.any() else None
    return *checked_data(x, y, sigma, check_finite, nan_policy), labels, sigma_x


def _labels(by: Any) -> Array:
    """Keep the missing ones, which NumPy would unmask, or among text turn into "nan"."""
    if np.ma.is_masked(by):
        return np.where(by.mask, np.array(None), by.data.astype(object))
    labels = np.asarray(by)
    return (
        np.array(by, object)
        if labels.dtype.kind == "U" and isinstance(by, list | tuple)
        else labels
    )


def _require_every_group(labels: Array, omitted: Array) -> None:
    names, members = groups.numbered(labels[named := ~groups.unlabelled(labels)])
    for group in np.flatnonzero(np.bincount(members, ~omitted[named]) == 0)[:1]:
        raise ValueError(
            f"The group {names[group]!r} has too few points: all are omitted. Leave it out."
        )


def _is_of_one_group(name: Any) -> bool:
    return isinstance(name, str) and name.endswith("]")


def for_every_group(given: Any) -> Any:
    if isinstance(given, Mapping):
        return {name: value for name, value in given.items() if not _is_of_one_group(name)}
    return [name for name in given if not _is_of_one_group(name)] if _are_names(given) else given


def _are_names(given: Any) -> bool:
    return isinstance(given, list | tuple | set) and all(isinstance(one, str) for one in given)


def laid_out(given: NamedParameters, layout: Layout, settings: tuple[Any, Any, Any]) -> Parameters:
    """Lay out what was said of the model's parameters, and then of single ones such as a[3]."""
    index, sides = layout.index, []
    for side in (given.start, given.lower, given.upper):
        if side.ndim > 2 or (side.ndim == 2 and len(side) not in (1, len(index))):
            each = f", or one for each of the {len(index)} groups" if layout.groups else ""
            raise ValueError(f"`p0` and `bounds` must have one number for each parameter{each}.")
        whole = np.empty(index.max() + 1)
        whole[index] = side
        differs = ((whole[index] != side) & (side == side)).any(axis=0)
        for name in np.array(layout.parameters)[differs]:
            raise ValueError(f"{name} is shared, so it takes one start and one pair of bounds.")
        sides.append(whole)
    start, lower, upper = sides
    for what, setting in zip(("p0", "bounds", "fixed"), settings, strict=True):
        named = setting if isinstance(setting, Mapping) or _are_names(setting) else ()
        for name in filter(_is_of_one_group, named):
            j = layout.position_of(name, f"`{what}`")
            value = named[name] if isinstance(named, Mapping) else None
            if what == "bounds":
                lower[j], upper[j] = limits_from(value)
            elif value is not None:
                start[j] = value
            if what == "fixed":
                if not lower[j] <= start[j] <= upper[j] and lower[j] != upper[j]:
                    raise ValueError(f"{name} is fixed, but has no value within its bounds.")
                lower[j] = upper[j] = start[j]
    return new_parameters(start, (lower, upper), layout.names)
