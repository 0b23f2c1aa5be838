"""No front door claims a point that is no minimum, or gives up on a sound problem."""

import warnings

import numpy as np
import pytest
from families import SOUND, TRAPS
from verdicts import DOORS, FAMILIES, doors_of, draw, wrong_verdicts

from osculate import minimize

SEED, DRAWS = 0, 3
# Rounding still fools the certificate in under one run of a hundred, as docs/stopping.md says.
RARELY_WRONG = ("negative_binomial_of_narrow_counts",)
# So does an inflection, a winding valley or a huge offset, through these doors.
WEAKER_DOORS = ("cg, gradient", "constraint", "constraint, gradient", "constraint, black box")


@pytest.mark.parametrize(
    ("family", "door"),
    [
        (name, door)
        for name in FAMILIES
        for door in doors_of(name)
        if name not in RARELY_WRONG and door not in WEAKER_DOORS
    ],
)
def test_the_verdict_is_right(family, door):
    """Rounding may cost a success in one run of hundreds, but no excuse makes one false."""
    wrong = wrong_verdicts(family, door, SEED, DRAWS)
    assert "false success" not in wrong
    assert len(wrong.get("false failure", [])) <= 1


@pytest.mark.parametrize("family", RARELY_WRONG)
def test_the_hardest_traps_are_noticed_in_nearly_every_run(family):
    wrong = (wrong_verdicts(family, door, SEED, DRAWS) for door in doors_of(family))
    assert sum(len(one.get("false success", [])) for one in wrong) <= 3


@pytest.mark.parametrize("door", WEAKER_DOORS)
def test_the_other_doors_notice_nearly_every_trap(door):
    wrong = (wrong_verdicts(family, door, SEED, DRAWS) for family in TRAPS)
    assert sum(len(one.get("false success", [])) for one in wrong) <= 2


@pytest.mark.parametrize("door", WEAKER_DOORS)
def test_the_other_doors_solve_nearly_every_sound_problem(door):
    wrong = [wrong_verdicts(family, door, SEED, DRAWS) for family in SOUND]
    assert not any("false success" in one for one in wrong)
    assert sum(len(one.get("false failure", [])) for one in wrong) <= 2


@pytest.mark.parametrize("door", ["constraint", "constraint, gradient"])
@pytest.mark.parametrize(
    "family", ["float32_model", "float32_exponent", "model_that_prints_its_output"]
)
def test_a_rounded_model_is_solved_under_constraints(family, door):
    wrong = wrong_verdicts(family, door, SEED, 15)
    assert "false success" not in wrong
    assert len(wrong.get("false failure", [])) <= 2


@pytest.mark.parametrize("family", ["peak_beyond_the_data", "drift_in_milliseconds_from_zero"])
def test_differences_hide_no_way_down_under_constraints(family):
    wrong = wrong_verdicts(family, "constraint, black box", SEED, 20)
    assert len(wrong.get("false success", [])) <= 1


@pytest.mark.parametrize("method", ["bfgs", "lbfgs"])
def test_a_peak_that_changes_no_digit_is_sought_nearer_zero(method):
    for number in range(15):
        problem = draw("peak_beyond_the_data", SEED, number)
        cost = lambda p, problem=problem: problem.cost(p[:-1]) + 30 * p[-1] ** 2
        result = minimize(cost, [*problem.start, 0.1], jac="2-point", method=method)
        assert problem.is_minimum(result.x[:-1]) or not result.success


@pytest.mark.parametrize(
    "blur", [lambda f: round(f, 4), lambda f: float(np.float32(f + 1e3)) - 1e3]
)
def test_wide_stairs_are_measured_under_constraints(blur):
    cost = lambda x: 1 + 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2 + (x[2] - 1) ** 2
    ball = {"type": "ineq", "fun": lambda x: 100 - x @ x}
    results = [
        minimize(lambda x: blur(cost(x)), start, jac="2-point", constraints=ball)
        for start in np.random.default_rng(SEED).normal(size=(20, 3))
    ]
    assert sum(one.success and cost(one.x) < 1.05 for one in results) >= 17


def test_an_excursion_far_uphill_makes_no_value_look_like_zero():
    """A step in the vertex's place raises the cost to 10¹⁹ in a third of these runs."""
    wrong = wrong_verdicts("vertex_on_a_carrier", "constraint, gradient", 2, 20)
    assert len(wrong.get("false success", [])) <= 2


@pytest.mark.parametrize(
    ("family", "door", "draws"),
    [
        ("straight_shelf", "minimize, gradient", 60),  # Some end on the inflection itself.
        ("straight_shelf", "lbfgs, gradient", 60),
        ("straight_shelf", "hessian-free, gradient", 40),  # Probes miss the level direction.
        ("curved_shelf", "hessian-free, gradient", 40),
        ("rank_one_completion_of_a_zero_corner", "least_squares, matrix-free", 15),
        ("curved_shelf", "constraint", 20),
        ("peak_beyond_the_data", "constraint", 20),
        ("peak_beyond_the_data", "constraint, gradient", 20),
        ("logistic_curve_through_a_step", "minimize, gradient", 60),
        ("logistic_curve_through_a_step", "lbfgs, gradient", 60),
        ("meandering_raised_valley", "least_squares", 30),
        ("meandering_raised_valley", "least_squares, black box", 15),
        ("drift_in_milliseconds_from_zero", "least_squares, black box", 30),
        ("drift_since_an_epoch", "minimize, gradient", 30),
        ("peak_beyond_the_data", "minimize, bounds", 20),
        ("peak_beyond_the_data", "least_squares, black box", 30),
    ],
)
def test_a_trap_that_few_runs_meet_is_noticed_too(family, door, draws):
    assert "false success" not in wrong_verdicts(family, door, SEED, draws)


@pytest.mark.parametrize(
    ("family", "door", "seed", "number"),
    [
        ("meandering_raised_valley", "newton", 2, 28),  # A long probe climbs the valley's side.
        ("meandering_raised_valley", "newton", 2, 34),  # A floor does not settle at first.
        ("peak_beyond_the_data", "least_squares, sparse", 1, 3),  # Both columns are faint.
        ("peak_beyond_the_data", "least_squares, sparse", 202, 5),  # It fits only the last point.
        ("drift_since_an_epoch", "minimize", 1, 4),  # The noise is far greater close by.
        ("meandering_raised_valley", "least_squares", 2, 19),  # The held variable turns back.
        ("meandering_raised_valley", "least_squares", 14, 21),
        ("straight_shelf", "minimize", 40, 15),  # The way down leads toward the start.
        ("twin_decays_from_one_rate", "least_squares, sparse", 40, 6),  # The run stays symmetric.
        ("drift_since_an_epoch", "least_squares, sparse", 40, 17),  # It looks like a gauge freedom.
        ("drift_in_milliseconds_from_zero", "newton", 40, 11),  # x has outgrown the differences.
        ("drift_in_milliseconds_from_zero", "least_squares, sparse", 42, 29),  # It hardly moves.
        ("straight_shelf", "minimize, gradient", 101, 172),  # The secants overrate the curvature.
        ("meandering_raised_valley", "newton, gradient", 101, 17),  # A floor loses the valley.
        ("softmax_weight_of_an_absent_component", "trust-region", 1, 2),  # The others make up.
        ("phase_of_no_amplitude", "constraint, gradient", 1, 7),  # A length is far too short.
        ("log_linear_group_below_zero", "constraint, gradient", 2, 4),  # Only its drift shows it.
        ("straight_shelf", "constraint, gradient", 303, 2),  # A stray floor is far lower.
        ("rank_one_completion_of_a_zero_corner", "constraint, gradient", 304, 23),  # After a march.
        ("float32_saturation_of_convex_data", "constraint", 302, 8),  # Its differences are zero.
        ("negative_binomial_of_narrow_counts", "constraint", 301, 21),  # It lands deep in noise.
        ("negative_binomial_of_narrow_counts", "constraint", 301, 26),  # A restart forgets that.
        ("rank_one_factors_from_zero", "constraint, black box", 0, 21),  # Four probes miss it.
        ("noisy_model", "least_squares, sparse", 42, 35),  # The last step surprises.
        ("logistic_curve_through_a_step", "least_squares, sparse", 51, 2),  # It has just resumed.
        ("float32_exponent", "least_squares", 1, 12),  # It crawls on a Jacobian made of stairs.
        ("float32_saturation_of_convex_data", "least_squares", 1, 6),  # The stairs have widened.
        ("float32_saturation_of_convex_data", "least_squares, sparse", 1, 2),  # A column is zero.
        ("float32_saturation_of_convex_data", "least_squares, sparse", 1, 12),  # It sits on a jump.
        ("float32_saturation_of_convex_data", "newton", 1, 25),
        ("negative_binomial_of_narrow_counts", "minimize", 1, 18),  # The rise onward is noise.
        ("negative_binomial_of_narrow_counts", "newton", 1, 17),  # So is a fall.
        ("negative_binomial_of_narrow_counts", "newton, gradient", 1, 24),
        ("negative_binomial_of_narrow_counts", "newton", 1, 21),  # No digit is left.
        ("negative_binomial_of_narrow_counts", "newton", 7, 30),  # It lies between jumps.
        ("negative_binomial_of_narrow_counts", "newton", 7, 70),
        ("negative_binomial_of_narrow_counts", "minimize", 7, 49),  # Rounding fakes a curvature.
    ],
)
def test_a_rare_trap_is_noticed(family, door, seed, number):
    problem = draw(family, seed, number)
    with warnings.catch_warnings(action="ignore"):
        success, x = DOORS[door](problem)
    assert problem.is_minimum(x) or not success


@pytest.mark.parametrize("family", FAMILIES)
def test_a_solver_that_stays_at_the_start_would_be_caught(family):
    problem = draw(family, SEED, 0)
    assert np.isfinite(problem.cost(problem.start))
    assert not problem.is_minimum(problem.start)
