"""The scatter that sets the errors of a robust fit (Huber, Robust Statistics, section 7.6).

With ψ the derivative of the loss, the covariance is (JᵀJ)⁻¹ E[ψ²] / E[ψ']², and twice the rise of
the cost over a profile is χ² times E[ψ²] / E[ψ'].
"""

from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.problems.losses import Loss

# ψ' is averaged over this many median residuals each way, times n^(-1/3) (Hall and Sheather 1988).
# Its plain mean would rest on a handful of points where `f_scale` is far below the noise.
BANDWIDTH = 1.5
LEAST_WIDTH = 1e-6  # In units of `f_scale`, for data that are fitted exactly.


class Dispersion(NamedTuple):
    """Both are the variance of a residual, if the loss is linear."""

    of_estimate: Array  # The factor on (JᵀJ)⁻¹.
    of_cost: Array  # The factor on χ².


def robust_dispersion(loss: Loss, residuals: Array, free: Any, absolute: bool) -> Dispersion:
    """Each row holds one fit's residuals, with NaN for an omitted point.

    `free` is the number of parameters of each fit. If `sigma` is `absolute`, the errors are no
    smaller than it implies, but outliers still widen them.
    """
    sizes = np.sort(abs(residuals))  # NaN comes last.
    used = np.count_nonzero(sizes == sizes, axis=1)
    ranks = np.arange(sizes.shape[1])
    freedom, present = used - free, ranks < used[:, None]
    median = sizes[np.arange(len(sizes)), np.minimum((used + free) // 2, ranks[-1])]
    width = np.fmax(BANDWIDTH * median / np.cbrt(used), LEAST_WIDTH * loss.scale)[:, None]
    sizes[~present] = 0.0
    here, ahead, behind = loss.influence(np.stack([sizes, sizes + width, sizes - width]))
    # A fit draws as many residuals to zero as it has parameters, so those say nothing of ψ'.
    counted = present & (ranks >= np.reshape(free, (-1, 1)))
    slope = np.sum((ahead - behind) * counted, axis=1) / (2 * width[:, 0] * freedom)
    slope = np.where(slope > 0, slope, 0.0)
    of_cost = np.sum(here * here, axis=1) / (freedom * slope)
    of_estimate = np.where(freedom > 0, of_cost / slope, 1.0 if absolute else np.inf)
    if absolute:
        of_estimate = np.maximum(of_estimate, 1.0)
    of_estimate[np.isnan(of_estimate)] = np.inf
    return Dispersion(of_estimate, of_estimate * np.where(slope > 0, slope, 1.0))
