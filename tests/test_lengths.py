"""The start can mislead the guess at a variable's length. The answer and verdict must not care."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import Bounds, lsq_linear

from osculate import minimize
from osculate.arrays.space import NUMPY
from osculate.curvature.bfgs import Bfgs
from osculate.curvature.rescaling import Rescaling, equilibrated
from osculate.problems.lengths import typical_lengths
from osculate.problems.metric import Metric, curvature_weights


@pytest.fixture(params=["bfgs", "lbfgs", "cg", "trust-region"])
def method(request):
    return request.param


def regression(seed, mean=0.0, units=1.0):
    """With `mean` zero, the intercept's slope at the origin is nothing but rounding."""
    random = np.random.default_rng(seed)
    design = np.column_stack([np.ones(200), random.normal(size=(200, 4)) + 1])
    y = design @ [0, 1, -0.5, 0.3, 0.8] + random.normal(size=200)
    return design * units, (y - y.mean()) / y.std() + mean


def squares(design, y):
    return lambda w: (np.sum((design @ w - y) ** 2), 2 * (design @ w - y) @ design)


def assert_solved_in_float32(design, y, start, method):
    torch = pytest.importorskip("torch")
    rows, seen, x0 = (torch.tensor(array).float() for array in (design, y, start))
    result = minimize(lambda w: (rows @ w - seen).square().sum(), x0, method=method)
    sizes = abs(design).mean(axis=0)
    assert result.success
    np.testing.assert_allclose(
        result.x.numpy() * sizes, np.linalg.lstsq(design / sizes, y)[0], atol=1e-2
    )


def test_centred_data_cost_no_more_calls_than_others(method):
    def calls(design, y):
        result = minimize(lambda w: np.sum((design @ w - y) ** 2), np.zeros(5), method=method)
        np.testing.assert_allclose(result.x, np.linalg.lstsq(design, y)[0], atol=1e-5)
        return result.nfev

    centred, others = (sum(calls(*regression(k, mean)) for k in range(8)) for mean in (0.0, 0.3))
    assert centred < max(1.4 * others, others + 8 * 3)  # A doubtful slope takes two calls.


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("mean", [0.0, 1e-5, 1e-3])
@pytest.mark.parametrize("units", [1.0, 1e-4, 1e4, np.geomspace(1, 1e8, 5)])
def test_a_slope_that_is_zero_by_symmetry_is_no_sign_of_small_units(method, seed, mean, units):
    assert_solved_in_float32(*regression(seed, mean, units), np.zeros(5), method)


@pytest.mark.parametrize("coefficient", [0.0, 1e-4, 1e-2])
def test_a_minimum_near_a_tiny_start_is_no_plateau(method, coefficient):
    design, y = regression(0)
    y += design[:, 1] * (coefficient - np.linalg.lstsq(design, y)[0][1])
    assert_solved_in_float32(design, y, np.full(5, 1e-8), method)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("limit", [0.1, 2.0])
def test_bounds_far_closer_than_the_guessed_lengths_do_not_make_a_run_crawl(method, seed, limit):
    units = 1e4 * 10 ** np.random.default_rng(seed).uniform(-2, 2, 5)
    design, y = regression(seed, 0.1, units)
    both, bounds = squares(design, y), Bounds(-limit / units, limit / units)
    result = minimize(both, np.zeros(5), jac=True, method=method, bounds=bounds, maxfev=400)
    assert result.success
    best = lsq_linear(design / units, y, (-limit, limit), "bvls").x
    np.testing.assert_allclose(result.x * units, best, atol=1e-4)


@pytest.mark.parametrize("seed", [410, 747, 1436])
def test_a_variable_that_rounding_keeps_off_its_bound_does_not_stall_a_run(method, seed):
    random = np.random.default_rng(seed)
    design, y = (random.normal(size=(20, 2)) + 1) * 1e-4, random.normal(size=20)
    sizes = abs(design).mean(axis=0)
    bounds = Bounds([0, -np.inf], 0.15 / sizes)
    result = minimize(squares(design, y), 0.1 / sizes, jac=True, method=method, bounds=bounds)
    assert result.success
    best = lsq_linear(design / sizes, y, ([0, -np.inf], 0.15), "bvls").x
    np.testing.assert_allclose(result.x * sizes, best, atol=1e-4)


def test_a_run_that_takes_no_step_returns_its_start(method):
    both = squares(*regression(0, units=np.geomspace(1, 1e4, 5)))
    assert not minimize(both, np.zeros(5), jac=True, method=method, maxiter=0).x.any()


@pytest.mark.parametrize("bounds", [None, Bounds(0, np.inf)])
def test_variables_at_zero_among_many_keep_their_lengths_on_a_warm_start(method, bounds):
    random = np.random.default_rng(0)
    weights, best = random.uniform(1, 2, 300), 1e3 * random.uniform(1, 2, 300)
    best[:5] = 0
    both = lambda x: (weights @ (x - best) ** 2, 2 * weights * (x - best))
    start = best * (1 + 1e-6 * random.normal(size=300))
    # BFGS unlearns too long a first step one direction at a time.
    calls = 1000 if method == "bfgs" else 100
    result = minimize(both, start, jac=True, method=method, bounds=bounds, maxfev=calls)
    assert result.success
    assert result.fun < 1e-4 * both(start)[0]


@pytest.mark.parametrize("seed", range(3))
def test_a_restart_without_a_gradient_at_a_minimum_near_zero_is_no_plateau(method, seed):
    data = np.random.default_rng(seed).normal(size=100)
    data = (data - data.mean()) / data.std()
    normal = lambda p: 100 * p[1] + 0.5 * np.sum((data - p[0]) ** 2) * np.exp(-2 * p[1])
    for fun, start in ((normal, minimize(normal, [1.0, 1.0]).x), (lambda x: 1 + x @ x, [1e-8] * 2)):
        result = minimize(fun, start, method=method)
        assert (result.success, result.x) == (True, pytest.approx([0, 0], abs=1e-5))


@pytest.mark.parametrize("seed", [6, 24, 28])
def test_a_model_that_was_started_afresh_does_not_spoil_the_last_step(method, seed):
    design, y = regression(seed, 0.1, 1e5)
    result = minimize(squares(design, y), np.zeros(5), jac=True, method=method)
    assert result.success
    np.testing.assert_allclose(1e5 * result.x, np.linalg.lstsq(design / 1e5, y)[0], atol=1e-5)


def guess(x, gradient):
    with np.errstate(all="ignore"):
        return typical_lengths(NUMPY, np.asarray(x, float), np.asarray(gradient, float))


@pytest.mark.parametrize("spread", [0.0, 1.0])
def test_random_starts_and_slopes_are_no_evidence_of_units(spread):
    x, gradient = np.random.default_rng(0).normal(size=(2, 1000))
    lengths = guess(spread * x, gradient)
    assert np.mean(np.isclose(lengths, np.median(lengths))) > 0.98


def test_lengths_differ_only_where_size_and_slope_agree():
    units = np.geomspace(1e-6, 1e6, 5)
    assert (abs(np.log10(guess(units, 1 / units) / units)) < 0.6).all()
    assert guess(units, np.ones(5))[0] == pytest.approx(1.0)
    assert guess(units, np.ones(5))[-1] == pytest.approx(1e5)  # Never far below the size.
    assert guess(units, [0, 1, 1, 1, 1])[0] < 1e-5  # With no slope, the size decides.


def test_a_slope_that_underflows_gives_no_absurd_length():
    assert guess([0, 0, 0], [1, 1, 1e-200]).max() <= 1e8


def test_the_first_step_moves_one_variable_by_its_span_and_none_by_more():
    metric, x, gradient = Metric(), np.array([0.0, 50.0]), np.array([1.0, 100.0])
    metric.space = NUMPY
    metric.set_lengths(np.ones(2), x)
    np.testing.assert_allclose(metric.first_inverse(x, gradient) * gradient, [0.5, 50])


def test_a_small_start_lowers_the_least_size_within_limits():
    metric = Metric()
    metric.space = NUMPY
    metric.set_lengths(np.ones(4), np.array([0, 1, 1e-4, 1e-20]))
    np.testing.assert_allclose(metric.sizes(np.zeros(4)), [1e-2, 1e-2, 1e-4, 1e-6])


def test_curvature_that_vanishes_leaves_a_variable_some_weight():
    first = curvature_weights(np.array([-1e8, 0.0]), None, np.ones(2))
    assert first[0] == 1e8
    assert 0 < first[1] < 1
    assert (curvature_weights(np.zeros(2), first, np.ones(2)) > 0.1 * first).all()
    assert (curvature_weights(np.zeros(2), None, np.ones(2)) > 0).all()


def review(scale, curvatures, product=None):
    """Review a scale by random steps on a diagonal quadratic."""
    steps = np.random.default_rng(0).normal(size=(10, len(scale))) / np.sqrt(curvatures)
    sums = (steps**2).sum(axis=0), ((scale * curvatures * steps) ** 2).sum(axis=0)
    return Rescaling(NUMPY, product).reviewed(scale, None, None, lambda: sums)


def test_steps_that_fit_a_shared_unit_cost_no_products_and_undo_a_wrong_guess():
    refuse = lambda point, vector: pytest.fail("A product was taken.")
    curvatures, right = np.geomspace(1, 10, 50), np.ones(50)
    assert review(right, curvatures, refuse) is right
    assert np.ptp(np.log(review(np.geomspace(1, 1e3, 50), curvatures, refuse))) < 1e-9


@pytest.mark.parametrize("products", [False, True])
def test_steps_that_show_different_units_get_a_scale_that_evens_them(products):
    curvatures = np.geomspace(1, 1e6, 50)
    product = (lambda point, vector: curvatures * vector) if products else None
    evened = curvatures * review(np.ones(50), curvatures, product)
    assert evened.max() < 10 * evened.min()
    scale = evened / curvatures
    assert review(scale, curvatures) is scale


def test_rows_that_differ_only_by_chance_are_not_equilibrated():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(300, 300)))[0]
    hessian = (rotation * np.geomspace(1, 1e4, 300)) @ rotation.T
    assert np.log(equilibrated(NUMPY, hessian.dot, np.ones(300), None)).std() < 0.3


def calls_to_reach(target, both, start, **options):
    values = []

    def recorded(x):
        values.append((found := both(x))[0])
        return found

    minimize(recorded, start, jac=True, **options)
    return next(call for call, value in enumerate(values, 1) if value <= target)


@pytest.mark.parametrize("method", ["lbfgs", "cg"])
def test_a_ridge_on_features_of_uneven_spread_costs_about_as_much_as_with_x_scale(method):
    random = np.random.default_rng(0)
    design = random.normal(size=(40, 400)) * random.uniform(0, 1, 400)
    design = np.vstack([np.geomspace(1, 30, 40)[:, None] * design, np.eye(400)])
    y = random.normal(size=440)
    both, start = squares(design, y), random.normal(size=400)
    target = both(np.linalg.lstsq(design, y)[0])[0] + 1e-9 * both(start)[0]
    plain = calls_to_reach(target, both, start, method=method, x_scale=1)
    assert calls_to_reach(target, both, start, method=method) < 2 * plain


def test_bfgs_aims_at_the_minimum_over_the_free_variables_once_a_bound_holds():
    hessian, pull = np.array([[2, 1, 1], [1, 2, 1], [1, 1, 2.0]]), np.array([-1, 2, 3.0])
    model = Bfgs(SimpleNamespace(space=NUMPY), first=np.asfortranarray(np.linalg.inv(hessian)))
    model.reset(np.ones(3))
    free = np.array([False, True, True])
    step = model.direction(None, -pull * free, free)[0]
    np.testing.assert_allclose(step, [0, *np.linalg.solve(hessian[1:, 1:], pull[1:])])


def test_newton_does_not_crawl_along_a_very_narrow_curved_valley():
    def both(p):
        gap = p[1] - p[0] ** 2
        return 1e8 * gap**2 + (1 - p[0]) ** 2, np.array(
            [-4e8 * gap * p[0] + 2 * p[0] - 2, 2e8 * gap]
        )

    def hess(p):
        return 2e8 * np.array([[6 * p[0] ** 2 - 2 * p[1] + 1e-8, -2 * p[0]], [-2 * p[0], 1]])

    assert calls_to_reach(1e-12, both, [-1.2, 1.0], hess=hess) < 200


def test_one_review_moves_no_scale_absurdly_far_and_leaves_chance_alone():
    curvatures = np.geomspace(1e-20, 1e20, 51)
    assert abs(np.log10(review(np.ones(51), curvatures))).max() <= 4.01
    scale = review(np.ones(202), np.r_[1e-4, 1e4, np.geomspace(0.9, 1.1, 200)])
    assert (scale[2:] == 1).all()


def test_rows_that_are_nearly_alike_are_left_alone():
    curvatures, scale = np.geomspace(1, 2, 50), np.ones(50)
    assert equilibrated(NUMPY, lambda vector: curvatures * vector, scale, None) is scale
