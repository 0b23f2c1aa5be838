"""Derivatives of a function that came with none, and the check of those that were given."""

import numpy as np
import pytest
from black_box import black_box
from objectives import ROSENBROCK, bowl
from scipy.optimize import rosen

from osculate import check_derivatives, least_squares, minimize, root
from osculate.derivatives.noise import measure_noise

TARGET = np.linspace(1, 2, 80)


def assigning(x):
    gaps = np.zeros(len(x))
    gaps[:] = x - TARGET
    return gaps @ gaps


def aliasing(x):
    gaps = x - 2 * TARGET
    same = gaps
    gaps += TARGET
    return same @ same


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: np.sum(np.cosh(x - TARGET)),
        lambda x: np.linalg.norm(np.concatenate([x - TARGET, np.ones(1)])),
        lambda x: float(np.sum((x - TARGET) ** 2)),
        lambda x: np.sum((np.asarray(x) - TARGET) ** 2),
        assigning,
        aliasing,
    ],
)
@pytest.mark.parametrize("is_hidden", [False, True])
def test_the_tape_is_used_unless_the_function_hides(fun, is_hidden):
    result = minimize(black_box(fun) if is_hidden else fun, np.zeros(80))
    assert result.success
    assert (result.derivatives == "tape") == (result.untraced is None) == (not is_hidden)
    np.testing.assert_allclose(result.x, TARGET, rtol=1e-5)


@pytest.mark.parametrize("scheme", ["2-point", "3-point", "cs"])
def test_each_scheme_can_be_chosen(scheme):
    case = bowl()
    result = minimize(case.fun, case.start, jac=scheme)
    assert result.derivatives == ("cs" if scheme == "cs" else "3-point")
    np.testing.assert_allclose(result.x, case.best, rtol=1e-6)


@pytest.mark.parametrize(
    "blur",
    [
        lambda f, x: np.float32(f(x)),
        lambda f, x: float(f(x.astype(np.float32))),
        lambda f, x: round(f(x), 6),
        lambda f, x: f(x) + 1e-7 * np.sin(1e13 * np.sum(x)),
    ],
    ids=["float32 value", "float32 input", "rounded", "jitter"],
)
def test_a_noisy_function_is_solved_as_far_as_it_allows(blur):
    case = bowl()
    result = minimize(lambda x: blur(case.fun, x), case.start)
    assert result.success
    np.testing.assert_allclose(result.x, case.best, atol=1e-2)


@pytest.mark.parametrize(("origin", "span"), [(1.7e9, 6000), (1.7e9, 21600), (2.46e6, 10)])
@pytest.mark.parametrize("seed", [0, 5, 9])
def test_a_valley_too_narrow_for_the_coordinates_is_followed_to_its_end(origin, span, seed):
    elapsed = np.linspace(0, span, 100)
    y = 20 + 6 * elapsed / span + 0.1 * np.random.default_rng(seed).normal(size=100)
    result = minimize(lambda w: np.sum((w[0] * (origin + elapsed) + w[1] - y) ** 2), [0, 0])
    assert result.success
    assert result.x[0] == pytest.approx(np.polyfit(elapsed, y, 1)[0], rel=1e-4)


@pytest.mark.parametrize("solver", [minimize, least_squares])
def test_a_variable_with_no_effect_is_not_probed_far_away(solver):
    def residuals(k):
        assert abs(k).max() < 100
        return np.array([k[0] - 1, k[0] * (k[1] - 2), 0.1])

    fun = residuals if solver is least_squares else lambda k: np.sum(residuals(k) ** 2)
    np.testing.assert_allclose(solver(fun, [0.0, 0.0], jac="2-point").x, [1, 2], rtol=1e-5)


def test_the_callers_own_step_serves_to_the_end():
    np.testing.assert_allclose(minimize(rosen, [-1.2, 1], eps=1e-5).x, 1, rtol=1e-6)


def test_a_function_that_keeps_its_argument_ends_with_numbers():
    kept = []
    result = minimize(lambda x: kept.append(x) or np.sum((x - TARGET) ** 2), np.zeros(80))
    assert result.derivatives == "tape"
    assert type(kept[-1]) is np.ndarray
    np.testing.assert_allclose(result.x, TARGET, rtol=1e-5)


@pytest.mark.parametrize("deviation", [1e-11, 1e-4])
def test_noise_is_measured(deviation):
    random = np.random.default_rng(0)
    along = lambda t: np.exp(t) + deviation * random.normal()
    typical = np.median([measure_noise(along, along(0)) for _ in range(9)])
    assert deviation / 3 < typical < 3 * deviation


def test_worker_processes_give_the_same_run():
    alone, shared = (minimize(rosen, [-1.2, 1, 0.5], workers=count) for count in (1, 2))
    np.testing.assert_array_equal(alone.x, shared.x)
    assert shared.success


def test_right_derivatives_pass_the_check_in_any_units():
    case = bowl().rescaled(1e-9, np.array([1e-6, 1, 1e6, 1]))
    check = check_derivatives(case.fun, case.start, case.jac, case.hess)
    assert check.ok
    assert check.checked == 20


def test_the_check_names_each_wrong_entry():
    x, hess = ROSENBROCK.start, lambda x: ROSENBROCK.hess(x) * [[1, 1.01], [1, 1]]
    check = check_derivatives(rosen, x, lambda x: ROSENBROCK.jac(x) * [1, 1.001])
    assert [(one.kind, one.index) for one in check.wrong] == [("gradient", (1,))]
    check = check_derivatives(rosen, x, ROSENBROCK.jac, hess)
    assert [(one.kind, one.index) for one in check.wrong] == [("hessian", (0, 1))]
    check = check_derivatives(lambda x: x**3, [1, 2], lambda x: np.diag(3 * x))
    assert [(one.kind, one.index) for one in check.wrong] == [("jacobian", (1, 1))]


def test_the_check_stays_within_bounds():
    def fun(x):
        assert x[0] >= 0
        return np.exp(x[0])

    assert check_derivatives(fun, [0.0], np.exp, bounds=[(0, None)])


@pytest.mark.parametrize("ratio", [1e15, 1e20])
@pytest.mark.parametrize("small", [lambda y: y - 7, lambda y: y**3 - 343, lambda y: np.log(y / 7)])
def test_differences_keep_a_row_in_small_units(ratio, small):
    result = root(lambda x: [ratio * (x[0] ** 2 - 2), small(x[1])], [2.0, 2], jac="2-point")
    assert result.success
    assert result.x == pytest.approx([2**0.5, 7])
