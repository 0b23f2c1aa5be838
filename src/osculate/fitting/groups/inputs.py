"""The labels of a global fit, and what the caller said of each group's parameters."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from osculate.api.squares_options import new_parameters
from osculate.arrays.space import Array
from osculate.fitting.parameters import NamedParameters, Settings, limits_from
from osculate.formula.layout import Layout
from osculate.problems import data
from osculate.problems.parameters import Parameters


def checked_labels(by: Any, x: Any, y: Array, sigma: Any, omits: bool) -> tuple[Array, Array]:
    """Return the labels, and y with NaN where a point has none."""
    labels = _labels(by)
    if y.ndim > 1 or labels.shape != y.shape:
        raise ValueError(
            f"`by` and `ydata` must be vectors with an entry for each point, but their shapes "
            f"are {labels.shape} and {y.shape}."
        )
    if np.ndim(sigma) == 2 and np.size(sigma) > 1:
        raise ValueError("With `by`, `sigma` must be a number or a vector, not a matrix.")
    if (missing := _unlabelled(labels)).any():
        if not omits:
            raise ValueError(f"by[{np.argmax(missing)}] names no group.{data.OMIT_ADVICE}")
        y = np.where(missing, np.nan, y)
    if omits and (omitted := np.isnan(y) | data.gaps_in(x, y.shape)).any():
        names, members = numbered(labels[~missing])
        for group in np.flatnonzero(np.bincount(members, ~omitted[~missing]) == 0)[:1]:
            raise ValueError(
                f"The group {names[group]!r} has too few points: all are omitted. Leave it out."
            )
    return labels, y


def _labels(by: Any) -> Array:
    """Keep the missing ones, which NumPy would unmask, or among text turn into "nan"."""
    if np.ma.is_masked(by):
        return np.where(by.mask, np.array(None), by.data.astype(object))
    labels = np.asarray(by)
    is_text = labels.dtype.kind == "U" and isinstance(by, list | tuple)
    return np.array(by, object) if is_text else labels


def numbered(labels: Array) -> tuple[list[str], Array]:
    """Return the groups' names, in order of first appearance, and the number of each point's."""
    labels = labels.astype(str) if labels.dtype.kind == "O" else labels
    found, first, members = np.unique(labels, return_index=True, return_inverse=True)
    order = np.argsort(first)
    names = np.datetime_as_string(found, "auto") if found.dtype.kind == "M" else found.astype(str)
    return names[order].tolist(), np.argsort(order)[members]


def _unlabelled(labels: Array) -> Array:
    """Mark None, NaN and their like."""
    if labels.dtype.kind != "O":
        return labels != labels
    # pandas' NA is equal to nothing, and has no truth value either.
    return np.array([one is None or str(one == one) != "True" for one in labels], bool)


def _is_of_one_group(name: Any) -> bool:
    return isinstance(name, str) and name.endswith("]")


def for_every_group(given: Any) -> Any:
    """Return one of the `Settings`, without the names of single parameters such as a[3]."""
    if isinstance(given, Mapping):
        return {name: value for name, value in given.items() if not _is_of_one_group(name)}
    return [name for name in given if not _is_of_one_group(name)] if _are_names(given) else given


def _are_names(given: Any) -> bool:
    return isinstance(given, list | tuple | set) and all(isinstance(one, str) for one in given)


def laid_out(given: NamedParameters, layout: Layout, settings: Settings) -> Parameters:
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
    for what, setting in settings._asdict().items():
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
