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


@pytest.mark.parametrize("family", ["straight_shelf", "logistic_curve_through_a_step"])
def test_a_trap_that_few_runs_meet_is_noticed_too(family):
    """Those that end on the inflection itself, or so far out that rounding tilts the floor."""
    doors = ("minimize, gradient", "lbfgs, gradient")
    wrong = [wrong_verdicts(family, door, SEED, 60).get("false success", []) for door in doors]
    assert sum(map(len, wrong)) <= 1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_solver_that_stays_at_the_start_would_be_caught(family):
    problem = draw(family, SEED, 0)
    assert np.isfinite(problem.cost(problem.start))
    assert not problem.is_minimum(problem.start)
