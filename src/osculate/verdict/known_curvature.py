"""The curvature in every direction, where the run knows it without further calls."""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from osculate.arrays.space import Array

MOST_INVERTED = 100  # Variables. Among more, an inverse costs more than the probes that it saves.


class Curvature(NamedTuple):
    """A positive definite Hessian, in the variables that are free."""

    step: Array  # Newton's.
    decrease: float
    root: Array  # A matrix B with BBᵀ the inverse Hessian.
    effects: Array  # The curvature of each variable alone, over its span.
    softness: float  # The least curvature that holds any variable, over its span.
    flattest: Array  # The move that it holds, scaled to a curvature of 1.


def from_root(root: Array, effects: Array, gradient: Array, spans: Array) -> Curvature:
    slopes, widths = gradient @ root, (root * root).sum(axis=1) / (spans * spans)
    row = root[widest := widths.argmax()]
    flattest, softness = root @ row / math.sqrt(row @ row), 1 / float(widths[widest])
    decrease = 0.5 * float(slopes @ slopes)
    return Curvature(-root @ slopes, decrease, root, effects, softness, flattest)


def from_hessian(
    hessian: Array, gradient: Array, spans: Array, free: Array | None
) -> Curvature | None:
    """Return None unless the Hessian is positive definite."""
    block = hessian if free is None else hessian[np.ix_(free, free)]
    if not 0 < len(block) <= MOST_INVERTED:
        return None
    upper, failure = lapack.dpotrf(block)
    if failure:
        return None
    root = lapack.dtrtri(upper)[0]
    if free is not None:
        root, inverse = np.zeros((len(free), len(block))), root
        root[free] = inverse
    return from_root(root, hessian.diagonal() * (spans * spans), gradient, spans)
