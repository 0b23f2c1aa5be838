"""Small problems with known answers, and the list of every method."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import scipy.optimize
from scipy.optimize import rosen, rosen_der, rosen_hess

VARIANTS = {
    "newton": {"method": "newton"},
    "exact": {"method": "trust-region", "subproblem": "exact"},
    "dogleg": {"method": "trust-region", "subproblem": "dogleg"},
    "steihaug": {"method": "trust-region", "subproblem": "steihaug"},
    "lm": {"method": "levenberg-marquardt"},
    "classic-lm": {"method": "levenberg-marquardt", "damping_rule": "classic"},
    "hessian-free": {"method": "hessian-free"},
    "bfgs": {"method": "bfgs"},
    "textbook": {"method": "bfgs", "update": "textbook"},
    "broyden": {"method": "bfgs", "update": "broyden"},
    "lbfgs": {"method": "lbfgs"},
    "hager-zhang": {"method": "cg"},
    "polak-ribiere": {"method": "cg", "formula": "polak-ribiere"},
    "fletcher-reeves": {"method": "cg", "formula": "fletcher-reeves"},
    "gradient-descent": {"method": "gradient-descent"},
}
every_variant = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)


class Case(NamedTuple):
    fun: Callable
    jac: Callable
    hess: Callable
    start: np.ndarray
    best: np.ndarray

    def rescaled(self, factor, units):
        """The same problem, with f multiplied by `factor` and x by `units`."""
        return Case(
            lambda x: factor * self.fun(x / units),
            lambda x: factor * self.jac(x / units) / units,
            lambda x: factor * self.hess(x / units) / np.outer(units, units),
            self.start * units,
            self.best * units,
        )


def least_by_scipy(fun, start, jac=None, bounds=None):
    """The least value that L-BFGS-B reaches when nothing but rounding stops it."""
    return scipy.optimize.minimize(fun, start, (), "L-BFGS-B", jac, bounds=bounds, tol=0).fun


def definite(size, condition, seed=0):
    rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(size, size)))[0]
    return (rotation * np.geomspace(1, condition, size)) @ rotation.T


def quadratic(size, condition, seed=0):
    matrix, best = definite(size, condition, seed), np.linspace(1, 2, size)
    return Case(
        lambda x: 0.5 * (x - best) @ matrix @ (x - best),
        lambda x: matrix @ (x - best),
        lambda x: matrix,
        np.cos(np.arange(size)) - 2,
        best,
    )


def bowl(size=4):
    """Convex but not quadratic, with a minimum that is not zero."""
    matrix, best = definite(size, 5, 1), np.linspace(-1.5, 2, size)
    return Case(
        lambda x: np.sum(np.cosh(matrix @ (x - best) / 3)),
        lambda x: matrix @ np.sinh(matrix @ (x - best) / 3) / 3,
        lambda x: (matrix * np.cosh(matrix @ (x - best) / 3)) @ matrix / 9,
        np.ones(size),
        best,
    )


ROSENBROCK = Case(rosen, rosen_der, rosen_hess, np.array([-1.2, 1.0]), np.ones(2))
