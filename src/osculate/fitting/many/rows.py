"""The results of many fits as one array, with a row for each."""

from functools import cache
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.formula.layout import Layout
from osculate.sensitivity.propagation import slopes_of

# A row holds these, then the parameters, their errors, and their covariances.
REASON, CHI_SQUARED, FIRST = range(3)
# With more parameters, the covariances would outweigh the other results twenty times over.
MOST_CORRELATED = 40


@cache
def kept_pairs(size: int) -> tuple[Array, Array]:
    """Return the row and column of each covariance that is kept beside the errors."""
    rows, columns = np.triu_indices(size if size <= MOST_CORRELATED else 0, 1)
    return rows, columns


def row_width(size: int) -> int:
    return FIRST + 2 * size + len(kept_pairs(size)[0])


def parts_of(rows: Any, size: int) -> tuple[Any, Any, Any]:
    """Return the parameters, their errors and their covariances."""
    middle, last = FIRST + size, FIRST + 2 * size
    return rows[..., FIRST:middle], rows[..., middle:last], rows[..., last:]


def new_rows(
    reasons: Any, chi_squared: Any, x: Array, covariances: Array, layout: Layout | None
) -> Array:
    """`covariances` has a whole matrix for each fit. It and x get the ties of a `layout`."""
    for name in layout.ties if layout else ():
        _fill_in(layout, name, x, covariances)
    errors, (i, j) = np.sqrt(covariances.diagonal(0, 1, 2)), kept_pairs(x.shape[1])
    return np.column_stack([reasons, chi_squared, x, errors, covariances[:, i, j]])


def _fill_in(layout: Any, name: str, x: Array, covariances: Array) -> None:
    """Parameter j is a function of those `at`, so Cov(j, k) = Σ slopeᵢ Cov(i, k)."""
    quantity, j = layout.quantity(name), layout.positions[name]
    at = [layout.positions[one] for one in quantity.names]
    errors = np.sqrt(covariances[:, at, at])
    x[:, j], found = slopes_of(quantity.function, list(x[:, at].T), list(errors.T))
    slopes = np.reshape(found, (len(at), len(x))).T

    def combined(entries: Array) -> Array:
        """An entry is infinite if it involves a parameter that is undetermined."""
        factors = slopes.reshape(*slopes.shape, *[1] * (entries.ndim - 2))
        is_lost = (np.isinf(entries) & (factors != 0)).any(axis=1)
        total = np.sum(np.where(np.isinf(entries), 0.0, entries) * factors, axis=1)
        return np.where(is_lost, np.inf, total)

    covariances[:, j] = covariances[:, :, j] = row = combined(covariances[:, at])
    covariances[:, j, j] = np.maximum(combined(row[:, at]), 0.0)
