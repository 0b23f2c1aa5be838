"""The Voigt profile in real arithmetic, so that a tape can hold it.

Weideman (1994), Computation of the complex error function: with Z = (L + iz)/(L - iz),
w(z) = 2p(Z)/(L - iz)² + 1/(√π(L - iz)), for a polynomial p whose coefficients are a Fourier series.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from osculate.tape.interpreter import CALL

# An operation that the interpreter never sees. The profile takes long to record, so it is written
# out only once the whole model has proved traceable.
VOIGT = CALL + 1
TERMS = 38  # Enough for 14 digits of the peak's height.
REACH = math.sqrt(TERMS / math.sqrt(2))  # L


@cache
def _coefficients() -> list[float]:
    """Return those of p, the highest first."""
    angles = np.arange(1 - 2 * TERMS, 2 * TERMS) * math.pi / (2 * TERMS)
    squares = (REACH * np.tan(angles / 2)) ** 2
    waves = np.cos(np.outer(np.arange(TERMS, 0, -1), angles))
    return (waves @ (np.exp(-squares) * (REACH**2 + squares)) / (4 * TERMS)).tolist()


def voigt_profile(x: Any, sigma: Any, gamma: Any) -> Any:
    """Take z = (x + iγ)/s with s = σ√2, and multiply through by s, which may then be zero."""
    scale = math.sqrt(2) * sigma
    width = REACH * scale + gamma
    norm = width * width + x * x
    real, imaginary = width / norm, x / norm  # 1/(s(L - iz))
    u, v = 2 * REACH * scale * real - 1, 2 * REACH * scale * imaginary  # Z
    # Dividing p by the real quadratic with the root Z leaves p(Z) = slope·Z + offset.
    trace, determinant = 2 * u, u * u + v * v
    slope, offset, *rest = _coefficients()
    for coefficient in rest:
        slope, offset = offset + trace * slope, coefficient - determinant * slope
    turned = (slope * u + offset) * (real * real - imaginary * imaginary)
    turned = turned - 2 * slope * v * real * imaginary
    value = turned * (2 * scale / math.sqrt(math.pi)) + real / math.pi
    return np.where((sigma >= 0) & (gamma >= 0), value, math.nan)
