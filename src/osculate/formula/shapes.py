"""Line shapes of unit area, so that the factor in front of one is the area of its peak."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

HALF_WIDTH = math.sqrt(2 * math.log(2))  # That of a Gaussian at half its height, in sigmas.
PLACE, WIDTH, SHARE = (-math.inf, math.inf), (0.0, math.inf), (0.0, 1.0)


def gaussian(x: Any, centre: Any, sigma: Any) -> Any:
    z = (x - centre) / sigma
    return np.exp(-0.5 * z * z) / (math.sqrt(2 * math.pi) * sigma)


def lorentzian(x: Any, centre: Any, gamma: Any) -> Any:
    """`gamma` is the half width at half height."""
    offset = x - centre
    return gamma / math.pi / (offset * offset + gamma * gamma)


def voigt(x: Any, centre: Any, sigma: Any, gamma: Any) -> Any:
    """A Gaussian convolved with a Lorentzian."""
    return scipy.special.voigt_profile(x - centre, sigma, gamma)


def pseudo_voigt(x: Any, centre: Any, gamma: Any, share: Any) -> Any:
    """A share of Lorentzian and the rest of Gaussian, both with the half width `gamma`."""
    bell = gaussian(x, centre, gamma / HALF_WIDTH)
    return bell + share * (lorentzian(x, centre, gamma) - bell)


# The range of each argument.
RANGES: dict[Callable[..., Any], tuple[tuple[float, float], ...]] = {
    gaussian: (PLACE, PLACE, WIDTH),
    lorentzian: (PLACE, PLACE, WIDTH),
    voigt: (PLACE, PLACE, WIDTH, WIDTH),
    pseudo_voigt: (PLACE, PLACE, WIDTH, SHARE),
}
