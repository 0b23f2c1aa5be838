"""The caller's residuals as a private, flat, real vector."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import aslinearoperator

from osculate.arrays.space import Array
from osculate.arrays.wrappers import is_masked_array, plain_array


class ResidualFunction:
    """It pickles, for worker processes.

    Residuals that are masked at the start count as zero. NumPy also masks an invalid result, as of
    log(-1), so one that is masked only later is NaN: else a run would gain by losing points.
    """

    def __init__(self, fun: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.fun, self.args, self.kwargs = fun, args, kwargs
        self.is_first = True
        self.masked: Array | None = None

    def __call__(self, x: Array) -> Array:
        given = self.fun(x, *self.args, **self.kwargs)
        values = np.array(plain_array(given, "fun(x)"), ndmin=1)
        if values.ndim > 1 or values.dtype.kind not in "fiubc" or values.size == 0:
            raise ValueError(
                "`fun` must return a vector of numbers, "
                f"but it gave {values.dtype} of shape {values.shape}."
            )
        if self.is_first:
            self.is_first, self.masked = False, _mask_of(given)
        if self.masked is not None:
            self._require_same_mask(given)
            values[self.masked] = 0
        if x.dtype.kind == "c":  # A complex step.
            return values
        if values.dtype.kind == "c":
            values = np.concatenate([values.real, values.imag])
        return values.astype(float, copy=False)

    def _require_same_mask(self, given: Any) -> None:
        assert self.masked is not None
        now = _mask_of(given)
        if now is None or now.shape != self.masked.shape or (self.masked & ~now).any():
            raise ValueError(
                "A residual that was masked at `x0` is not masked elsewhere, so the costs cannot "
                "be compared. Start where every point is valid, or use a mask that stays the same."
            )

    def without_masked_rows(self, jacobian: Any) -> Any:
        """Return the caller's Jacobian, with zeros in the rows of the masked residuals."""
        if self.masked is None or np.shape(jacobian)[:1] != self.masked.shape:
            return jacobian
        kept = scipy.sparse.diags_array(1.0 * ~self.masked).tocsr()
        kept.eliminate_zeros()  # Else zero would multiply a NaN.
        if hasattr(jacobian, "matvec"):
            return aslinearoperator(kept) @ jacobian
        return kept @ (
            jacobian if scipy.sparse.issparse(jacobian) else plain_array(jacobian, "jac(x)")
        )


def _mask_of(given: Any) -> Array | None:
    if isinstance(given, list | tuple):
        mask = np.array([is_masked_array(entry) and bool(np.all(entry.mask)) for entry in given])
    elif is_masked_array(given):
        mask = np.array(np.broadcast_to(given.mask, given.shape), ndmin=1)
    else:
        return None
    if mask.size and mask.all():
        return None  # Nothing is left, so every residual is NaN.
    return mask if mask.any() else None
