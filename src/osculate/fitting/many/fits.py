"""The result of `fit_many`."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from osculate.api.versions import PICKLE_VERSION, require_known_version
from osculate.arrays.space import Array
from osculate.arrays.wrappers import AnnotatedArray
from osculate.fitting.many.rows import MOST_CORRELATED, kept_pairs
from osculate.formula.layout import Layout
from osculate.problems import data
from osculate.problems.inputs import suggestion
from osculate.problems.reasons import Reason
from osculate.sensitivity.propagation import slopes_of

if TYPE_CHECKING:
    from osculate.fitting.analysis.answers import Derived


def _position(names: list[str], name: str) -> int:
    if name not in names:
        raise KeyError(f"There is no parameter {name!r}.{suggestion(name, names)}")
    return names.index(name)


class NamedArray(AnnotatedArray):
    """An array whose last axis may be indexed by name. What is computed from it is plain."""

    names: list[str]

    def __array_finalize__(self, other: Any) -> None:
        is_copy = self.base is None and self.shape == np.shape(other)
        self.names = getattr(other, "names", []) if is_copy else []

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[(..., _position(self.names, key)) if isinstance(key, str) else key]

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


@cache
def _named_lazy_array() -> Any:
    from dask.array import Array as Lazy

    class NamedLazyArray(Lazy):
        names: list[str]

        def __getitem__(self, key: Any) -> Any:
            return super().__getitem__(
                (..., _position(self.names, key)) if isinstance(key, str) else key
            )

    return NamedLazyArray


def _named(array: Any, names: list[str]) -> Any:
    if data.is_lazy(array):
        named = _named_lazy_array()(array.dask, array.name, array.chunks, meta=array)
    else:
        named = np.asarray(array).view(NamedArray)
    named.names = names
    return named


@dataclass(frozen=True)
class Fits:
    """Arrays with the leading shape of `ys`; `x` and `stderr` add an axis for the parameters.

    `stderr` takes a name too, as `params` does.
    """

    names: list[str]
    x: Any
    stderr: Any
    chi_squared: Any
    reason: Any  # Integers that compare equal to members of `Reason`.
    covariances: Any = None  # Of the `kept_pairs`, along a last axis.
    tied: dict[str, str] = field(default_factory=dict)
    untraced: str | None = None  # Why the fits did not run on a compiled tape, if one was tried.

    def __post_init__(self) -> None:
        vars(self)["stderr"] = _named(self.stderr, self.names)

    @property
    def success(self) -> Any:
        return self.reason == int(Reason.CONVERGED)

    @property
    def params(self) -> dict[str, Any]:
        return {name: self.x[..., j] for j, name in enumerate(self.names)}

    def derive(self, quantity: Any) -> "Derived":
        """Return the `value` and `stderr` of "a/b", or of `lambda a, b: a / b`, for every fit."""
        from osculate.fitting.analysis.answers import Derived

        found = Layout(self.names, self.tied).quantity(quantity)
        at, size = [self.names.index(name) for name in found.names], len(self.names)
        if len(at) > 1 and (self.covariances is None or size > MOST_CORRELATED):
            raise ValueError(
                f"{found.text} needs covariances, which these fits lack: they have over "
                f"{MOST_CORRELATED} parameters, or were stored by an earlier release."
            )
        covariances = self.x if self.covariances is None else self.covariances  # Then it is unused.
        arrays = self.x, self.stderr[...], covariances
        if data.is_lazy(self.x):
            from dask.array import apply_gufunc

            job = partial(_derived, found.function, at)
            value, error = apply_gufunc(
                job, "(i),(i),(j)->(),()", *arrays, output_dtypes=(float, float)
            )
        else:
            value, error = _derived(found.function, at, *arrays)
        return Derived(found.text, value, np.where(self.success, error, np.nan))

    def to_frame(self) -> Any:
        """Return a pandas data frame with a row for each fit, indexed by its place in `ys`."""
        from osculate.fitting.stored.export import pandas

        fits, library = self.compute() if data.is_lazy(self.x) else self, pandas()
        errors = np.where(fits.success[..., None], fits.stderr, np.nan)
        columns = []
        for j, name in enumerate(self.names):
            columns += [(name, fits.x[..., j]), (f"{name}_stderr", errors[..., j])]
        reasons = np.array([str(reason) for reason in Reason])[fits.reason]
        columns += [("chi_squared", fits.chi_squared), ("success", fits.success)]
        columns += [("reason", reasons)]
        shape = fits.reason.shape
        index = library.MultiIndex.from_product(map(range, shape)) if len(shape) > 1 else None
        frame = library.DataFrame({k: np.ravel(one) for k, (_, one) in enumerate(columns)}, index)
        return frame.set_axis([name for name, _ in columns], axis=1)

    def compute(self, **options: Any) -> "Fits":
        """Run lazy fits on Dask, once for all the arrays."""
        from dask.base import compute

        arrays = {name: one for name, one in vars(self).items() if data.is_lazy(one)}
        return Fits(**vars(self) | compute(arrays, **options)[0])

    def __getstate__(self) -> dict[str, Any]:
        return {"format_version": PICKLE_VERSION} | vars(self) | {"stderr": self.stderr[...]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_version(state)
        given = {one.name: state[one.name] for one in fields(self) if one.name in state}
        vars(self).update(vars(Fits(**given)))

    def __repr__(self) -> str:
        head = f"Fits of {', '.join(self.names)}, shape {self.reason.shape}"
        if data.is_lazy(self.reason):
            return f"{head}: lazy; call .compute()"
        counts = zip(*np.unique(self.reason, return_counts=True), strict=True)
        tally = ", ".join(f"{count:,} {Reason(code)}" for code, count in counts)
        return f"{head}: {tally}" + (f"\nUntraced: {self.untraced}" if self.untraced else "")


Fits.__module__ = "osculate"  # Pickles hold this name.


def _derived(
    function: Callable[..., Any], at: list[int], x: Array, errors: Array, covariances: Array
) -> tuple[Array, Array]:
    """Return a function of the parameters at these positions, and its error."""
    value, slopes = slopes_of(function, *([one[..., j] for j in at] for one in (x, errors)))
    slope_by, variance = dict(zip(at, slopes, strict=True)), np.zeros(x.shape[:-1])
    with np.errstate(all="ignore"):
        for j, slope in slope_by.items():
            variance = variance + np.where(slope == 0, 0.0, (slope * errors[..., j]) ** 2)
        for k, (i, j) in enumerate(np.transpose(kept_pairs(x.shape[-1])).tolist()):
            if i in slope_by and j in slope_by:
                finite = np.where(np.isinf(covariances[..., k]), 0.0, covariances[..., k])
                variance = variance + 2 * slope_by[i] * slope_by[j] * finite
        return value + np.zeros(variance.shape), np.sqrt(np.maximum(variance, 0.0))
