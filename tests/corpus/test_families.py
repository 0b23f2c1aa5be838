"""No front door claims a point that is no minimum, or gives up on a sound problem."""

import numpy as np
import pytest
from verdicts import FAMILIES, doors_of, draw, wrong_verdicts

SEED, DRAWS = 0, 3


@pytest.mark.parametrize(
    ("family", "door"), [(family, door) for family in FAMILIES for door in doors_of(family)]
)
def test_the_verdict_is_right(family, door):
    """A fault in the certificate spoils most draws. Rounding alone may spoil one in hundreds."""
    wrong = wrong_verdicts(family, door, SEED, DRAWS)
    assert sum(map(len, wrong.values())) <= 1, wrong


@pytest.mark.parametrize("family", FAMILIES)
def test_a_solver_that_stays_at_the_start_would_be_caught(family):
    problem = draw(family, SEED, 0)
    assert np.isfinite(problem.cost(problem.start))
    assert not problem.is_minimum(problem.start)
