"""The certificate's far looks do no harm, and its special cases each have a reason."""

import math

import numpy as np
import pytest
from scipy.optimize import linprog, rosen, rosen_der, rosen_hess
from scipy.special import expit

from osculate import FitError, Reason, curve_fit, least_squares, minimize
from osculate.curvature.bfgs import Bfgs
from osculate.problems.values_only import ValuesOnly
from osculate.verdict.continuation import Continuation
from osculate.verdict.doubts import along
from osculate.verdict.probed_site import ProbedSite
from osculate.verdict.profile import Profile
from osculate.verdict.stopping import Stopping
from osculate.verdict.trail import Trail

T = np.linspace(0, 4, 30)
Y = 2 * np.exp(-T) + 0.01 * np.sin(9 * T)
REDUNDANT = pytest.mark.filterwarnings("ignore:Covariance")


@pytest.mark.parametrize("unit", [1e-120, 1.0, 1e120])
def test_a_shelf_is_passed_in_any_units(unit):
    result = minimize(lambda x: unit * (1 + x[0] ** 3 + x[1] ** 2), [1, 1], bounds=[(-2, 2)] * 2)
    assert result.success
    np.testing.assert_allclose(result.x, [-2, 0], atol=1e-4)


def test_a_function_may_raise_far_along_a_redundant_direction():
    result = minimize(lambda x: (math.log(x[0]) + math.log(x[1]) - 1) ** 2 + 1, [1, 2])
    assert result.success
    assert result.x.prod() == pytest.approx(math.e, rel=1e-4)


def test_a_function_may_overflow_far_along_a_redundant_direction():
    def both(x):
        gap = x[0] - x[1] - 1
        return (-math.inf if abs(x.sum() - 9.5) > 1 else 1 + gap**2), np.array([2 * gap, -2 * gap])

    result = minimize(both, [5.0, 4.5], jac=True)
    assert (result.reason, result.fun) == (Reason.CONVERGED, pytest.approx(1))


def test_a_model_with_an_unused_parameter_may_raise_at_random_points():
    result = least_squares(lambda p: math.sqrt(p[0]) * np.exp(-p[1] * T) - Y, [1, 1, 1.2])
    assert result.success
    np.testing.assert_allclose(result.x, [4, 1, 1.2], rtol=0.02)


@REDUNDANT
@pytest.mark.parametrize("unit", [1.0, 1e3, 1e6, 1e9])
@pytest.mark.parametrize("start", [None, [1, 1, 1]])
def test_a_product_of_parameters_is_no_runaway_in_any_units(unit, start):
    a, b, rate = curve_fit(lambda t, a, b, k: a * b * np.exp(-k * t), T, unit * Y, start).x
    assert (a * b / unit, rate) == pytest.approx((2, 1), rel=0.01)


def test_the_looks_at_a_redundant_fit_are_not_charged_to_its_budget():
    result = least_squares(lambda p: p[0] * p[1] * np.exp(-p[2] * T) - Y, [1, 1, 1], max_nfev=12)
    assert result.success
    assert result.x[0] * result.x[1] == pytest.approx(2, rel=0.01)


def test_a_callback_follows_a_run_that_resumes_from_a_ridge():
    costs = []
    note = lambda intermediate_result: costs.append(intermediate_result.cost)
    result = least_squares(lambda p: np.array([p[0] ** 2 - 1, p[1] - 2]), [0, 0], callback=note)
    assert result.cost < 1e-20
    assert costs[-1] < 1e-6


def test_a_callback_stops_a_fit_that_has_no_start():
    def stop(x):
        raise StopIteration

    with pytest.raises(FitError) as caught:
        curve_fit(lambda t, a, k: a * np.exp(-k * t), T, Y, callback=stop)
    assert caught.value.fit.reason == Reason.STOPPED


def test_a_hinge_is_confirmed_by_values_along_a_line():
    def calls(seed):
        random = np.random.default_rng(seed)
        design = random.normal(size=(40, 5))
        design *= np.sign(design @ random.normal(size=5))[:, None]
        short = lambda w: np.maximum(0, 1 - design @ w)
        both = lambda w: (short(w) @ short(w), -2 * short(w) @ design)
        result = minimize(both, np.zeros(5), jac=True)
        assert (result.reason, result.fun) == (Reason.CONVERGED, pytest.approx(0, abs=1e-12))
        return result.nfev

    assert np.median([calls(seed) for seed in range(15)]) < 100


def test_many_variables_that_fade_outward_are_on_a_plateau():
    rates = np.linspace(1, 2, 400)
    both = lambda x: (np.exp(-rates * x).sum(), -rates * np.exp(-rates * x))
    result = minimize(both, np.zeros(400), jac=True)
    assert result.reason == Reason.PLATEAU
    assert result.fun < 1e-12


def test_many_variables_on_the_tails_of_peaks_are_on_a_plateau():
    rates = np.linspace(1, 2, 400)
    both = lambda x: (np.exp(-rates * x**2).sum(), -2 * rates * x * np.exp(-rates * x**2))
    assert minimize(both, np.full(400, 1.5), jac=True).reason == Reason.PLATEAU


def test_many_variables_that_creep_outward_to_a_flat_bottom_are_not():
    result = minimize(lambda x: (np.sum((x - 1) ** 4), 4 * (x - 1) ** 3), np.zeros(400), jac=True)
    assert result.success
    np.testing.assert_allclose(result.x, 1, atol=1e-2)


def test_a_regular_zero_gets_its_digits_however_high_the_start():
    fun = lambda x: rosen(x[:2]) + x[2] ** 2
    result = minimize(fun, [-1.2, 1, 1e9], jac=lambda x: np.append(rosen_der(x[:2]), 2 * x[2]))
    np.testing.assert_allclose(result.x[:2], 1, rtol=1e-4)


@pytest.mark.parametrize("jac", [None, "2-point"])
def test_a_saddle_is_left_whatever_the_axes_of_its_symmetry(jac):
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]

    def residuals(p):
        across, *others = turn @ p
        return np.array([across, across**2 - 3, others[0] - 1, others[1] + 2])

    result = least_squares(residuals, turn.T @ [0, 0.4, 0.7], jac)
    assert result.cost == pytest.approx(0.5 * (3 - 0.25))


def test_a_kink_is_not_taken_for_noise_that_excuses_a_stall():
    wrong = 0
    for seed in range(30):
        random = np.random.default_rng(seed)
        design, y = random.normal(size=(9, 3)), random.normal(size=9)
        result = minimize(lambda x, a=design, y=y: abs(a @ x - y).max(), random.normal(size=3))
        rows = np.column_stack([np.vstack([design, -design]), -np.ones(18)])
        least = linprog([0, 0, 0, 1], rows, np.append(y, -y), bounds=(None, None)).fun
        wrong += result.success and result.fun > 1.001 * least
    assert wrong == 0


@pytest.mark.parametrize("jac", [None, "2-point"])
def test_a_valley_that_still_slopes_is_followed_to_its_plateau(jac):
    residuals = lambda p, bend: p[0] * np.exp(-T / p[1]) + p[2] - (5 - T / 2 - bend * T**2)
    bounds = ([-np.inf, 0, -np.inf], np.inf)
    reasons = [
        least_squares(residuals, [3, 4, 1], jac, bounds, args=(bend,)).reason
        for bend in np.geomspace(1e-3, 3e-2, 10)
    ]
    assert Reason.CONVERGED not in reasons
    assert reasons.count(Reason.PLATEAU) >= 8


@pytest.mark.parametrize("distance", [1e3, 1e4, 1e5])
@pytest.mark.parametrize("size", [2, 6])
def test_a_distant_start_does_not_make_a_valley_pass_for_a_singular_zero(distance, size):
    start = distance * np.random.default_rng(1).normal(size=size)
    result = minimize(rosen, start, jac=rosen_der)
    assert result.success
    assert abs(np.linalg.solve(rosen_hess(result.x), rosen_der(result.x))).max() < 1e-3


@pytest.mark.parametrize("height", [2.0, 3.0, 4.0])
def test_a_crawl_near_zero_is_ended_by_a_profile(height):
    def both(x):
        wall = 1e16 * (x[1] - x[0] ** 2)
        value = wall * (x[1] - x[0] ** 2) + (1 - x[0]) ** 2
        return value, np.array([-4 * x[0] * wall - 2 * (1 - x[0]), 2 * wall])

    result = minimize(both, [-1.2, height], jac=True, maxfev=3000)
    np.testing.assert_allclose(result.x, 1, atol=1e-2)


def test_a_breakpoint_that_rests_on_a_data_point_is_a_minimum():
    on_a_point = 0
    for seed in range(25):
        y = 1 + 2 * np.maximum(T - 2, 0) + np.random.default_rng(seed).normal(0, 0.3, 30)
        residuals = lambda p, y=y: p[0] + p[1] * np.maximum(T - p[2], 0) - y
        result = least_squares(residuals, [0, 1, 1.5])
        assert result.success
        for shift in (-1e-3, 1e-3):
            design = np.column_stack([np.ones(30), np.maximum(T - result.x[2] - shift, 0)])
            assert 0.5 * np.linalg.lstsq(design, y)[1][0] > result.cost
        on_a_point += abs(T - result.x[2]).min() < 1e-5
    assert on_a_point


@pytest.mark.parametrize("door", ["differences", "ones", "jacobian", "gradient", "values"])
def test_noise_that_hides_a_valley_is_no_proof_of_a_minimum(door):
    """A cubic in calendar years, in float32. Only a fit near the true minimum may succeed."""
    years, centred = np.arange(1990, 2021, dtype=np.float32), np.linspace(-1, 1, 31)
    design = np.vander(years.astype(float), 4)
    for seed in (*range(24, 30), 47, 52, 83, 91, 97, 108, 110, 153, 162, 348):
        random = np.random.default_rng(seed)
        y = np.polyval(5 * random.normal(size=4), centred) + random.normal(0, 0.3, 31)
        misses = lambda p, y=y: np.polyval(np.float32(p), years) - y
        if door == "gradient":
            both = lambda p, misses=misses: (0.5 * misses(p) @ misses(p), misses(p) @ design)
            result = minimize(both, np.zeros(4), jac=True)
        elif door == "values":
            result = minimize(lambda p, misses=misses: 0.5 * misses(p) @ misses(p), np.zeros(4))
        else:
            jac = (lambda p: design) if door == "jacobian" else None
            result = least_squares(misses, np.full(4, float(door == "ones")), jac)
        least = np.polyfit(centred, y, 3, full=True)[1][0]
        assert not result.success or np.sum(misses(result.x) ** 2) < 1.1 * least


def test_noise_is_no_doubt_of_a_fit_that_is_well_conditioned():
    centred = np.linspace(-1, 1, 31, dtype=np.float32)
    y = np.polyval([3, -2, 1, 5], centred) + np.random.default_rng(0).normal(0, 0.3, 31)
    result = least_squares(lambda p: np.polyval(np.float32(p), centred) - y, np.ones(4))
    assert result.success
    np.testing.assert_allclose(result.x, np.polyfit(centred, y, 3), rtol=1e-3)


def test_a_run_goes_back_along_level_minima_to_where_they_become_saddles():
    """Two rates have merged. While their amplitudes cancel, parting them only adds to the cost."""
    y = np.exp(-T / 2) + 2 * np.exp(-3 * T)
    cost = lambda p: np.sum((p[0] * np.exp(-p[1] * T) + p[2] * np.exp(-p[3] * T) - y) ** 2)
    height, rate = least_squares(lambda p: p[0] * np.exp(-p[1] * T) - y, [1, 1]).x
    start = np.array([1.0, 1, 1, 1])
    far = np.array([-500, rate, 500 + height, rate])
    problem = ValuesOnly(cost, None, None, None, start.shape, None)
    first = problem.begin(start, "cs", map, None)
    problem.set_lengths(start, start)
    model = Bfgs(problem, "textbook", None)
    model.reset(start)
    stopping, trail = Stopping(problem, first, False), Trail(problem, first)
    site = ProbedSite(model, stopping, trail, problem.evaluate(far), None)
    finding = Profile(site, along(site, np.array([-1.0, 0, 1, 0]))).judge()
    assert finding.reason is None
    assert abs(finding.point.x).max() < 3
    assert finding.point.value <= cost(far) * (1 + 1e-9)


def separated_logistic(size, mixing):
    """The first feature marks only positives, so its coefficient has no finite best value."""
    random = np.random.default_rng(0)
    design = random.normal(size=(6 * size, size)) / np.sqrt(size)
    signs = np.where(random.random(6 * size) < expit(design @ random.normal(size=size)), 1, -1)
    design[:, 0], signs[:8] = np.arange(6 * size) < 8, 1
    design[:, :2] = design[:, :2] @ mixing
    design *= signs[:, None]
    return lambda w: (np.logaddexp(0, -design @ w).sum(), -expit(-design @ w) @ design)


@pytest.mark.parametrize("mixing", [np.eye(2), np.array([[1, 1], [0.7, -0.7]])])
@pytest.mark.parametrize("size", [250, 400])
def test_one_coefficient_that_runs_off_among_many_is_a_plateau(size, mixing):
    result = minimize(separated_logistic(size, mixing), np.zeros(size), jac=True)
    assert result.reason == Reason.PLATEAU


@pytest.mark.parametrize("size", [250, 400])
def test_one_variable_on_a_saddle_among_many_leaves_it(size):
    weights, centre = np.geomspace(1, 1000, size), np.random.default_rng(0).normal(size=size)

    def both(x):
        slopes, well = weights * (x[1:] - centre), x[0] ** 2 - 1
        return 1 + slopes @ (x[1:] - centre) / 2 + well**2 / 4, np.append(x[0] * well, slopes)

    result = minimize(both, np.zeros(size + 1), jac=True)
    assert (result.reason, result.fun) == (Reason.CONVERGED, pytest.approx(1))


def test_a_quadratic_gets_seven_digits():
    both = lambda x: (
        x[0] ** 2 + 2 * x[1] ** 2 - 2 * x[0] * (x[1] + 1),
        [[2, -2], [-2, 4]] @ x - [2, 0],
    )
    np.testing.assert_allclose(minimize(both, [-1.0, 1], jac=True).x, [2, 1], rtol=1e-7)


def test_a_gauge_freedom_of_a_sparse_fit_is_not_profiled():
    size, calls = 300, []
    gaps = np.random.default_rng(0).uniform(1, 2, size - 1)

    def residuals(x):
        calls.append(x)
        return np.append(np.diff(x) - gaps, x[2:] - x[:-2] - 3)

    rows = np.eye(size)
    pattern = np.vstack([rows[1:] + rows[:-1], rows[2:] + rows[:-2]])
    assert least_squares(residuals, np.zeros(size), "2-point", jac_sparsity=pattern).success
    assert len(calls) < 100


def test_the_curvature_that_a_run_knows_is_proof_enough():
    weights = np.arange(1.0, 7)
    result = minimize(lambda x: np.sum(weights * np.cosh(x - 1)), np.zeros(6), method="newton")
    np.testing.assert_allclose(result.x, 1, atol=1e-6)
    assert result.nfev <= result.nit + 4  # The tape's own checks, and the start.


@pytest.mark.parametrize("method", ["bfgs", "lbfgs"])
def test_far_floors_leave_the_inverse_hessian_as_it_was(method, monkeypatch):
    def both(p):
        decay = np.exp(-p[2] * T)
        errors = p[0] * p[1] * decay - Y
        return errors @ errors, 2 * np.array([p[1], p[0], 0]) * (errors @ decay) - np.array(
            [0, 0, 2 * p[0] * p[1] * errors @ (T * decay)]
        )

    profiled = minimize(both, [1, 1.5, 2], jac=True, method=method)
    monkeypatch.setattr(Profile, "judge", lambda self: None)
    plain = minimize(both, [1, 1.5, 2], jac=True, method=method)
    assert profiled.nfev > plain.nfev
    np.testing.assert_allclose(profiled.hess_inv @ np.ones(3), plain.hess_inv @ np.ones(3))


def test_a_runaway_that_rounding_stops_is_unbounded():
    def both(x):
        gap = x[0] + x[1]
        return gap**10 + x[0] - x[1], 10 * gap**9 + np.array([1.0, -1.0])

    assert minimize(both, [3.0, 2.0], jac=True).reason == Reason.UNBOUNDED


@pytest.mark.parametrize("size", [8, 10, 12])
def test_a_long_crawl_toward_zero_ends_at_the_minimum(size):
    """Each variable must follow the square of the one before, so the valley bends sharply."""
    cost = lambda x: (x[0] - 1) ** 2 + 100 * np.sum((x[1:] - x[:-1] ** 2) ** 2)
    result = minimize(cost, -np.ones(size), method="bfgs")
    assert result.success
    assert result.fun < 1e-9


@pytest.mark.parametrize("side", [1.0, -1.0])
def test_a_profile_that_gets_nowhere_still_knows_which_side_is_behind(side):
    """Where a valley turns at the very point, the way onward ends at a zero, which has a sign."""
    valley = object.__new__(Continuation)
    valley.start = -2 * side
    assert valley.behind(side * 0.0) == valley.start


def test_an_ill_conditioned_bowl_is_not_profiled_as_a_shelf(monkeypatch):
    """Its last moves meet as slight a curvature, but two values show that it holds."""
    floors = []
    floor = ProbedSite.floor
    monkeypatch.setattr(ProbedSite, "floor", lambda *given: floors.append(1) or floor(*given))
    random = np.random.default_rng(0)
    axes, centre = np.linalg.qr(random.normal(size=(20, 20)))[0], random.normal(size=20)
    hessian = axes * np.geomspace(1e-4, 10, 20) @ axes.T
    both = lambda x: (1 + (x - centre) @ hessian @ (x - centre) / 2, hessian @ (x - centre))
    assert minimize(both, np.zeros(20), jac=True).success
    assert not floors
