"""Measure a function's noise from a table of differences (Moré and Wild 2011)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

DEVIATIONS = 4.0  # What chance can explain.
SPACINGS = 10.0 ** np.arange(-11, -1.5, 1.5)
STEEP = 1e-3  # A relative change that the shortest spacing should not cause.
# Uneven, so that steps do not keep time with the function's rounding.
OFFSETS = np.array([0.0, 1.0, 2.17, 2.93, 4.21, 5.08, 5.87])
# Rows that are orthogonal to every cubic at those offsets: what they see is noise.
ROUGHNESS = np.linalg.svd(np.vander(OFFSETS, 4))[0][:, 4:].T


def measure_noise(along: Callable[[float], Any], centre: Any, thorough: bool = False) -> float:
    """Return the standard deviation of the noise; of its norm, if the values are vectors.

    `along(t)` is the function after a relative change t in its variables, and `centre` is
    `along(0)`. A `thorough` look also finds single precision under a smooth term.
    """
    for spacing in SPACINGS:
        second = along(spacing)
        changed = np.count_nonzero(second != centre)
        if changed and 2 * changed >= np.count_nonzero(centre):
            break
    else:
        return 0.0
    noise = _deviation(along, centre, second, spacing)
    if thorough and np.linalg.norm(second - centre) > STEEP * np.linalg.norm(centre):
        # On so steep a wall, the rounding of x itself looks like noise.
        return min(noise, _deviation(along, centre, along(STEEP * spacing), STEEP * spacing))
    if thorough and spacing < 1e-6:
        wide = _deviation(along, centre, along(1e-6), 1e-6)
        if wide <= 1e-6 * np.linalg.norm(centre):
            return max(noise, wide)
    return noise


def roughness(along: Callable[[float], Any], centre: Any) -> float:
    """Return the deviation of `along` from a cubic, between 0 and 1."""
    return _deviation(along, centre, along(1 / OFFSETS[-1]), 1 / OFFSETS[-1])


def _deviation(along: Callable[[float], Any], centre: Any, second: Any, spacing: float) -> float:
    rough = np.multiply.outer(ROUGHNESS[:, 1], second - centre)
    for weights, offset in zip(ROUGHNESS.T[2:], OFFSETS[2:], strict=True):
        rough += np.multiply.outer(weights, along(spacing * offset) - centre)
    peak = float(abs(rough).max())
    if not 0 < peak < math.inf:
        return 0.0
    return peak * math.sqrt(float(((rough / peak) ** 2).sum()) / len(ROUGHNESS))
