"""`least_squares` and `minimize` reach the minima of Moré, Garbow and Hillstrom's functions."""

import numpy as np
import pytest
from families import Problem
from mgh import FUNCTIONS
from verdicts import DOORS

from osculate import minimize

# The paper cuts its values off after six digits.
PUBLISHED = 1e-5
# What counts as zero: x is then right to about five digits.
ZERO = 1e-9


@pytest.mark.parametrize(
    "door", ["least_squares", "least_squares, black box", "minimize", "minimize, gradient"]
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_published_minimum_is_reached(name, door):
    residuals, start, minima = FUNCTIONS[name]
    success, x = DOORS[door](Problem.from_residuals(residuals, start, minima[0] / 2))
    if name == "biggs_exp6" and x[2] * x[5] < 0:
        minima = [*minima, 5.65565e-3]  # The coinciding terms have opposite signs: no saddle.
    allowed = [pytest.approx(one, PUBLISHED, 0.0 if one else ZERO) for one in minima]
    assert np.sum(residuals(x) ** 2) in allowed
    assert success


@pytest.mark.parametrize("options", [{"method": "newton"}, {"options": {"maxiter": 1000}}])
def test_terms_that_cancel_far_down_a_valley_are_no_success(options):
    residuals, start, _ = FUNCTIONS["biggs_exp6"]
    result = minimize(lambda x: np.sum(residuals(x) ** 2), start, **options)
    assert result.fun < ZERO or not result.success or abs(result.x).max() < 100
    assert result.success or result.fun > ZERO
    assert result.success or "method" in options  # The default changes its method.
