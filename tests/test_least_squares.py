"""`least_squares` with a dense Jacobian, however that is obtained."""

import itertools
import pickle
import tracemalloc
from functools import reduce

import numpy as np
import pytest
import scipy.optimize
from black_box import black_box
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import aslinearoperator
from scipy.special import erf

from osculate import Reason, curve_fit, least_squares

T = np.linspace(0, 4, 40)
Y = 2.5 * np.exp(-1.3 * T) + 0.5 + 0.02 * np.random.default_rng(0).normal(size=40)
START = [1.0, 0.5, 0.0]
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
every_method = pytest.mark.parametrize(
    "method", ["trust-region", "levenberg-marquardt", "dogleg", "hessian-free"]
)


def decay(p, y=Y):
    return p[0] * np.exp(-p[1] * T) + p[2] - y


def decay_jacobian(p, y=Y):
    return np.column_stack([np.exp(-p[1] * T), -p[0] * T * np.exp(-p[1] * T), np.ones(40)])


BEST = scipy.optimize.least_squares(decay, START, decay_jacobian, **TIGHT).x
JACOBIANS = {
    "tape": None,
    "given": decay_jacobian,
    "2-point": "2-point",
    "3-point": "3-point",
    "cs": "cs",
}
every_jacobian = pytest.mark.parametrize("jac", JACOBIANS.values(), ids=JACOBIANS)


@every_method
@pytest.mark.parametrize("source", JACOBIANS)
def test_every_method_and_jacobian_agrees_with_scipy(method, source):
    result = least_squares(decay, START, JACOBIANS[source], method=method)
    assert (result.success, result.derivatives) == (True, source)
    peer = scipy.optimize.least_squares(decay, START, decay_jacobian, **TIGHT)
    np.testing.assert_allclose(result.x, peer.x, rtol=1e-6)
    np.testing.assert_array_equal(result.fun, decay(result.x))
    np.testing.assert_allclose(result.jac @ np.eye(3), peer.jac, atol=1e-3)


def test_an_operator_serves_as_the_jacobian():
    result = least_squares(decay, START, lambda p: aslinearoperator(decay_jacobian(p)))
    np.testing.assert_allclose(result.x, BEST, rtol=1e-6)


@every_method
@every_jacobian
def test_bounds_hold_and_agree_with_scipy(method, jac):
    bounds = [1, 0, 0], [2, 5, 0.45]

    def guarded(p):
        if p.dtype == float:
            assert ((p >= bounds[0]) & (p <= bounds[1])).all()
        return decay(p)

    result = least_squares(guarded, START, jac, bounds, method)
    peer = scipy.optimize.least_squares(decay, START, decay_jacobian, bounds, "dogbox", **TIGHT)
    assert result.success
    np.testing.assert_allclose(result.x, peer.x, rtol=1e-5)
    np.testing.assert_array_equal(result.active_mask, peer.active_mask)


def cubic_root_loss(z):
    return np.array([3 * (np.cbrt(1 + z) - 1), (1 + z) ** (-2 / 3), -2 / 3 * (1 + z) ** (-5 / 3)])


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan", cubic_root_loss])
@pytest.mark.parametrize("jac", [None, "2-point"])
def test_robust_losses_agree_with_scipy(loss, jac):
    given = {"loss": loss, "f_scale": 0.1, "args": (Y + 3 * (np.arange(40) % 9 == 4),)}
    result = least_squares(decay, [2, 1, 0.4], jac, **given)
    peer = scipy.optimize.least_squares(decay, [2, 1, 0.4], decay_jacobian, **given, **TIGHT)
    np.testing.assert_allclose(result.x, peer.x, rtol=1e-6)
    assert result.cost == pytest.approx(peer.cost, rel=1e-10)


@pytest.mark.parametrize("jac", [None, "2-point"])
@pytest.mark.parametrize("seed", range(6))
def test_units_do_not_matter(jac, seed):
    units, factor = (
        10.0 ** np.random.default_rng(seed).choice([-6, 0, 6], 3),
        10.0 ** (12 * (-1) ** seed),
    )
    result = least_squares(lambda p: factor * decay(p / units), START * units, jac)
    assert result.success
    np.testing.assert_allclose(result.x / units, BEST, rtol=1e-6)


def test_an_ill_conditioned_jacobian_keeps_its_digits():
    design = np.vander(np.linspace(1, 2, 50), 9)  # Its condition number is about 1e10.
    result = least_squares(lambda p: design @ p - design.sum(axis=1), np.zeros(9), lambda p: design)
    np.testing.assert_allclose(result.x, 1, rtol=1e-4)


@every_method
@pytest.mark.parametrize("jac", [None, "2-point"])
def test_fewer_residuals_than_parameters_and_redundant_ones(method, jac):
    result = least_squares(
        lambda p: [p[0] ** 2 + p[1] ** 2 + p[2] - 5], [1, 2, 3], jac, method=method
    )
    assert result.success
    assert result.cost < 1e-20
    result = least_squares(lambda p: p[0] * p[1] * T - Y, [1, 2], jac, method=method)
    assert result.success
    assert result.x.prod() == pytest.approx(T @ Y / (T @ T), rel=1e-6)


@pytest.mark.parametrize("jac", [None, "2-point"])
def test_a_stiff_model_is_solved_from_far_away(jac):
    model = lambda x, a, b, c: a * np.exp(b / (x + c))
    x, truth = np.arange(50.0, 130.0, 5), [0.006, 6200, 345]
    y = model(x, *truth) + np.random.default_rng(1).normal(size=16)
    near, far = (curve_fit(model, x, y, start, jac=jac) for start in (truth, [2, 4e5, 2.5e4]))
    np.testing.assert_allclose(far.x, near.x, rtol=1e-5)
    np.testing.assert_allclose(far.covariance, near.covariance, rtol=1e-2)


@pytest.mark.parametrize("blur", [np.float32, lambda r: r.round(6)], ids=["float32", "rounded"])
def test_noisy_residuals_are_solved_as_far_as_they_allow(blur):
    result = least_squares(lambda p: blur(decay(np.array(p, float), 0)) - Y, START)
    assert result.success
    np.testing.assert_allclose(result.x, BEST, rtol=1e-3)


def test_failures_are_named():
    assert least_squares(decay, START, max_nfev=2).reason == Reason.BUDGET
    wrong = lambda p: decay_jacobian(p) * [1, -1, 1]
    assert least_squares(decay, START, wrong).reason == Reason.BAD_GRADIENT
    walled = least_squares(lambda p: [p[0] - 3 if p[0] < 2 else np.nan], [0.0])
    assert (walled.success, walled.x) == (False, pytest.approx([2], abs=0.01))


def test_a_wrong_jacobian_or_pattern_is_found_out_though_the_run_converges():
    assert least_squares(decay, START, lambda p: decay_jacobian(p) * [1, 0.3, 1]).status == -6
    fun, wrong = lambda x: np.array([x[0] + x[1] - 3, x[1] - 1, x[0] - 5]), [[1, 0], [0, 1], [1, 0]]
    assert least_squares(fun, [0, 0], lambda x: wrong).reason == Reason.BAD_GRADIENT
    assert least_squares(black_box(fun), [0, 0], jac_sparsity=wrong).reason == Reason.BAD_GRADIENT
    assert least_squares(fun, [0, 0], jac_sparsity=wrong).x == pytest.approx(
        [4, 0]
    )  # It is traced.


@pytest.mark.parametrize("jac", [None, "2-point"])
def test_a_start_on_a_ridge_is_left(jac):
    angle = np.linspace(0, 2 * np.pi, 50, endpoint=False)
    fit = curve_fit(lambda t, phase: np.sin(t + phase), angle, -np.sin(angle), [0.0], jac=jac)
    assert abs(fit.x[0]) == pytest.approx(np.pi)
    result = least_squares(lambda p: np.append(p[0] * p[1] * T - 2 * T, 0.1 * p), [0, 0], jac)
    assert result.x.prod() == pytest.approx(2, rel=1e-3)


def on_a_plateau(p):
    return np.append(p[0] * np.exp(-(T + 1) / p[1]) - Y, p[2] - 1)


@pytest.mark.parametrize("given", [{"method": "hessian-free"}, {"jac_sparsity": np.ones((41, 3))}])
def test_a_plateau_is_no_success_without_a_dense_factor(given):
    assert least_squares(on_a_plateau, [1, 1e-4, 5], **given).reason == Reason.PLATEAU


def test_a_recovery_is_watched_and_keeps_to_a_small_budget():
    result = least_squares(on_a_plateau, [1, 1e-2, 5], history=True)
    assert result.success
    assert result.cost == pytest.approx(scipy.optimize.least_squares(on_a_plateau, [3, 2, 1]).cost)
    assert result.history[-1].cost == pytest.approx(result.cost)
    assert least_squares(on_a_plateau, [1, 1e-4, 5], max_nfev=10).nfev <= 10


@pytest.mark.parametrize(
    ("residuals", "start", "share"),
    [
        (decay, [1, 0.1, 3], 0.5),
        (on_a_plateau, [1, 1e-4, 5], 0.4),
        (on_a_plateau, [1, 1e-4, 5], 0.8),
    ],
)
def test_ctrl_c_returns_the_best_point_even_during_a_recovery(residuals, start, share):
    def fun(p):
        if next(calls) == last:
            raise KeyboardInterrupt
        return residuals(p)

    calls, last = itertools.count(), None
    least_squares(fun, start, "2-point")
    calls, last = itertools.count(), int(share * next(calls))
    result = least_squares(fun, start, "2-point")
    assert result.reason == Reason.INTERRUPTED
    assert result.cost == pytest.approx(np.sum(residuals(result.x) ** 2) / 2)
    assert result.cost < np.sum(residuals(start) ** 2) / 2


@pytest.mark.parametrize("points", [25, 40])
def test_the_jumps_of_an_adaptive_integrator_do_not_keep_a_fit_creeping(points):
    t, truth, start = np.linspace(0, 10, points), [1.1, 0.4, 0.1, 0.4], [1, 0.5, 0.12, 0.5]

    def populations(p):
        calls = itertools.count()

        def rates(t, n):
            if next(calls) > 2000:  # A restart far off can meet rates that would take hours.
                raise OverflowError
            return [(p[0] - p[1] * n[1]) * n[0], (p[2] * n[0] - p[3]) * n[1]]

        return solve_ivp(rates, (0, 10), [10, 5], t_eval=t).y.ravel()

    def calls_to_fit(seed):
        seen = populations(truth) + 0.2 * np.random.default_rng(seed).normal(size=2 * points)
        calls = []
        result = least_squares(lambda p: calls.append(p) or populations(p) - seen, start, "2-point")
        peer = scipy.optimize.least_squares(lambda p: populations(p) - seen, start)
        assert result.success
        # A rough function is solved to within 0.3 standard errors.
        assert result.cost < peer.cost * (1 + 0.3**2 / (2 * points - 4))
        return len(calls)

    # Rounding decides whether a run meets a jump, which can cost it several times the usual calls.
    assert np.median([calls_to_fit(seed) for seed in range(5)]) < 1000


def test_a_large_result_pickles_with_its_jacobian_and_without_its_tape():
    t = np.linspace(0, 3, 1_100_000)
    result = least_squares(lambda p: p[0] * erf(t / p[1]) - erf(t), [2, 2])
    copy = pickle.loads(pickle.dumps(result))
    assert not vars(copy)
    np.testing.assert_allclose(copy["jac"][:, 0], erf(t), atol=1e-9)


def test_curve_fit_takes_or_names_every_option():
    model, seen = lambda t, a, k, c: a * np.exp(-k * t) + c, []
    fit = curve_fit(model, T, Y, START, epsfcn=1e-12, tr_solver="exact", callback=seen.append)
    np.testing.assert_allclose(seen[-1], BEST, rtol=1e-4)
    assert fit.get("params") == fit.params
    with pytest.raises(TypeError, match="Did you mean 'loss'"):
        curve_fit(model, T, Y, START, los="huber")


@pytest.mark.parametrize("seed", range(6))
def test_injected_nans_are_survived(seed):
    random = np.random.default_rng(seed)
    spoilt = lambda p: decay(p) * (np.nan if p[1] != START[1] and random.random() < 0.2 else 1)
    result = least_squares(spoilt, START, decay_jacobian if seed % 2 else "2-point")
    # NaNs make a black box rough, and that is solved to 0.3 standard errors, of about 0.01.
    np.testing.assert_allclose(result.x, BEST, rtol=1e-4, atol=0 if seed % 2 else 3e-3)


def test_a_callback_can_stop_the_run():
    def stop(intermediate_result):
        if intermediate_result.nit == 2:
            raise StopIteration

    result = least_squares(decay, START, callback=stop, history=True)
    assert (result.status, result.nit, result.cost) == (
        -2,
        2,
        pytest.approx(result.history[-1].cost),
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"x0": [1, np.inf, 0]}, r"x0\[1\] is inf"),
        ({"bounds": (2, 3)}, r"x\[0\] is 1, not within"),
        ({"loss": "hubber"}, "Did you mean 'huber'"),
        ({"jac": lambda p: np.eye(3)}, r"shape \(40, 3\)"),
        ({"fun": lambda p: np.log(p)}, r"fun\(x0\)\[2\] is -inf"),
        ({"fun": lambda p: 1e-170 * decay(p)}, "too small to square"),
        ({"jac_sparsity": np.eye(3)}, r"shape \(40, 3\)"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(given, message):
    with pytest.raises(ValueError, match=message):
        least_squares(**{"fun": decay, "x0": START} | given)


def test_a_tall_fit_never_holds_its_jacobian():
    x, truth = np.linspace(-1, 1, 400_000), np.linspace(1, 2, 16)
    y = np.polyval(truth, x) + 1e-3 * np.cos(1e5 * x)
    model = lambda x, *coefficients: reduce(lambda total, one: total * x + one, coefficients)
    curve_fit(model, x[::4], y[::4], np.ones(16))  # Compiles the kernels.
    tracemalloc.start()
    fit = curve_fit(model, x, y, np.ones(16))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(fit.x, np.polyfit(x, y, 15), rtol=1e-7)
    assert peak < 8 * x.nbytes


@pytest.mark.parametrize("condition", [10, 1e9])
def test_many_variables_keep_their_digits_with_either_factorization(condition):
    random = np.random.default_rng(0)
    left, right = (np.linalg.qr(random.normal(size=(rows, 60)))[0] for rows in (200, 60))
    design, truth = (left * np.geomspace(1, condition, 60)) @ right, random.normal(size=60)
    result = least_squares(lambda x: design @ x - design @ truth, np.zeros(60), lambda x: design)
    assert result.success
    np.testing.assert_allclose(result.x, truth, atol=1e-13 * condition)


def test_an_extrapolated_jacobian_never_reaches_the_covariance():
    model = lambda t, a, k, c: a * np.exp(-k * t) + c
    y, start = model(T, 2.5, 1.3, 0.5), [1, 1.3, 0.5]
    exact, boxed = (curve_fit(model, T, y, start, 1.0, True, jac=jac) for jac in (None, "2-point"))
    np.testing.assert_allclose(boxed.covariance, exact.covariance, rtol=1e-4)


@pytest.mark.parametrize("noise", [1e-3, 1e-4])
def test_a_noisy_fit_from_an_amplitude_of_zero_succeeds_only_at_the_minimum(noise):
    t, successes = np.linspace(-5, 5, 80), 0
    step = lambda p: float(p[0]) / (1 + np.exp((p[1] - t) / p[2])) + p[3]
    for seed in range(12):
        random = np.random.default_rng(seed)
        y = step([1, 0.5, 0.5, 0.1]) + 0.03 * random.normal(size=80)
        noisy = lambda p, y=y, random=random: step(p) - y + noise * random.normal(size=80)
        result = least_squares(noisy, [0, 0, 1, 0])
        successes += result.success
        assert not result.success or 2 * result.cost < 0.15
    assert successes >= 8
