"""`least_squares` and `minimize` reach the minima of Moré, Garbow and Hillstrom's functions."""

import numpy as np
import pytest
from families import Problem
from mgh import FUNCTIONS
from verdicts import DOORS

# The paper cuts its values off after six digits.
PUBLISHED = 1e-5
# What counts as zero: far below the least of the other minima, and of the saddles.
ZERO = 1e-12


@pytest.mark.parametrize(
    "door", ["least_squares", "least_squares, black box", "minimize", "minimize, gradient"]
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_published_minimum_is_reached(name, door):
    residuals, start, minima = FUNCTIONS[name]
    success, x = DOORS[door](Problem.from_residuals(residuals, start, minima[0] / 2))
    assert np.sum(residuals(x) ** 2) in [pytest.approx(one, PUBLISHED, ZERO) for one in minima]
    assert success
