"""The tape through the front doors: what it follows, what it says, and what it leaves alone."""

import copy
import functools
import json
import math
import pickle
import threading
import tracemalloc

import fields
import numba
import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import scipy.sparse
import scipy.special
from black_box import black_box

from osculate import curve_fit, fit_many, least_squares, minimize
from osculate.tape import reuse
from osculate.tape.recording import recorder

T = np.linspace(0, 5, 40)
Y = 3 * np.exp(-0.8 * T)
CALLS = 0


def decay(t, size, rate):
    return size * np.exp(-rate * t)


def slope_at(fun, x, step=1e-6):
    return (
        np.array([fun(x + step * one) - fun(x - step * one) for one in np.eye(len(x))]) / 2 / step
    )


@pytest.mark.parametrize("build", fields.OBJECTIVES)
def test_an_objective_from_some_field(build):
    fun, start, bounds = build(np.random.default_rng(0))
    result = minimize(fun, start, bounds=bounds)
    assert (result.success, result.untraced, result.fun) == (True, None, fun(result.x))
    free = abs(result.x) < 1 if bounds else slice(None)
    first = abs(slope_at(fun, start)).max()
    assert abs(slope_at(fun, result.x)[free]).max() < 1e-4 * first


@pytest.mark.parametrize("build", fields.MODELS)
def test_a_model_from_some_field(build):
    model, x, truth = build()
    clean = model(x, *truth)
    y = clean + 0.01 * np.ptp(clean) * np.random.default_rng(0).normal(size=len(clean))
    fit = curve_fit(model, x, y, np.multiply(truth, 1.02))
    values, covariance = scipy.optimize.curve_fit(model, x, y, truth, ftol=1e-13, xtol=1e-13)
    assert fit.untraced is None
    np.testing.assert_allclose(fit.x, values, rtol=1e-5)
    np.testing.assert_allclose(fit.covariance.diagonal(), covariance.diagonal(), rtol=1e-3)


# The method follows the cost.


def valley(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_few_variables_get_newton_and_still_an_inverse_hessian():
    result = minimize(valley, np.zeros(6), stderr=True)
    expected = np.linalg.inv(scipy.optimize.rosen_hess(np.ones(6)))
    assert (result.method, result.derivatives) == ("newton", "tape")
    np.testing.assert_allclose(result.covariance, expected, rtol=1e-7)
    np.testing.assert_allclose(result.hess_inv, expected, rtol=1e-2)


def test_a_stiff_sparse_problem_changes_to_newton():
    size = 5000
    load = np.sin(np.arange(size) / 700) / size**2
    energy = lambda u: np.sum(np.cosh(np.diff(np.pad(u, 1)))) - load @ u
    result = minimize(energy, np.zeros(size))
    stiffness = scipy.sparse.diags([-1.0, 2, -1], [-1, 0, 1], (size, size), "csc")
    assert (result.success, result.method) == (True, "newton")
    assert result.nit < 500
    np.testing.assert_allclose(result.x, scipy.sparse.linalg.spsolve(stiffness, load), atol=1e-5)


def test_an_easy_large_problem_never_builds_a_hessian():
    target = np.linspace(1, 2, 3000)
    result = minimize(lambda x: np.sum(np.cosh(x - target)), np.zeros(3000))
    assert (result.method, result.nhev) == ("lbfgs", 0)
    np.testing.assert_allclose(result.x, target, atol=1e-4)


@pytest.mark.parametrize("size", [4, 400])
@pytest.mark.parametrize("method", ["newton", "trust-exact", "hessian-free", "lm", "lbfgs", "cg"])
def test_every_method_uses_the_tape(method, size):
    result = minimize(valley, np.full(size, 0.9), method=method)
    assert (result.success, result.derivatives) == (True, "tape")
    assert (result.nhev > 0) == (method not in ("lbfgs", "cg"))
    np.testing.assert_allclose(result.x, 1, atol=1e-3)


# Least squares at any size.


def test_least_squares_finds_its_own_sparsity():
    size = 50_000
    residuals = lambda x: (3 - 2 * x) * x + 1 - np.pad(x, 1)[:-2] - 2 * np.pad(x, 1)[2:]
    result = least_squares(residuals, -np.ones(size))
    assert (result.success, result.derivatives, result.jac.nnz) == (True, "tape", 3 * size - 2)
    assert abs(result.fun).max() < 1e-9
    np.testing.assert_allclose(result.jac.diagonal(), 3 - 4 * result.x)
    assert isinstance(least_squares(residuals, -np.ones(300)).jac, np.ndarray)  # As in SciPy.


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("width", [1, 3, 5])
def test_independent_blocks_beside_shared_variables(width, bounded):
    random, blocks, rows = np.random.default_rng(width), 120, 1500
    owners = np.append(random.integers(blocks, size=rows - 5), [0] * 5)
    shared = random.integers(12, size=(rows // 2, 4)).repeat(2, axis=0)
    own, other = random.normal(size=(rows, width)), random.normal(size=(rows, 4))
    own[-5:], y = 0, random.normal(size=rows)

    def residuals(x):
        local = x[12:].reshape(blocks, width)[owners]
        return np.append(np.sum(local * own, 1) + np.sum(x[shared] * other, 1) - y, 0.1 * x)

    size, bounds = 12 + blocks * width, (-0.3, np.inf) if bounded else (-np.inf, np.inf)
    matrix = np.transpose([residuals(one) - residuals(0 * one) for one in np.eye(size)])
    expected = scipy.optimize.lsq_linear(matrix, -residuals(np.zeros(size)), bounds, "bvls")
    result = least_squares(residuals, np.zeros(size), bounds=bounds, jac_sparsity=matrix != 0)
    assert result.cost == pytest.approx(expected.cost, rel=1e-8)


def test_a_fit_may_have_hundreds_of_parameters_and_terms():
    x, centres = np.linspace(0, 100, 1500), np.arange(0.5, 100)
    truth = np.random.default_rng(0).uniform(0.9, 1.1, 300)

    def peaks(x, *p):
        height, shift, width = np.reshape(p, (3, -1, 1))
        return np.sum(height * np.exp(-(((x - centres[:, None] - shift + 1) * 4 / width) ** 2)), 0)

    fit = curve_fit(peaks, x, peaks(x, *truth), np.ones(300))
    assert fit.derivatives == "tape"
    np.testing.assert_allclose(fit.x, truth, rtol=1e-8)


def test_a_tall_concatenation_never_holds_its_jacobian():
    x, truth = np.linspace(-1, 1, 400_000), np.linspace(1, 2, 16)
    y = np.polyval(truth, x)
    residuals = lambda p: np.concatenate([np.polyval(p, x) - y, p - truth])
    curve_fit(decay, T, Y, [1, 1])  # Loading the kernels takes memory too.
    tracemalloc.start()
    result = least_squares(residuals, np.zeros(16))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(result.x, truth, rtol=1e-8)
    assert peak < 10 * x.nbytes


def test_a_tall_fit_may_sum_over_its_points():
    x = np.linspace(0, 5, 200_000)
    model = lambda x, total, rate: total * (y := np.exp(-rate * x)) / y.mean()
    fit = curve_fit(model, x, model(x, 3, 0.8), [1, 1])
    assert (fit.derivatives, *fit.x) == ("tape", pytest.approx(3), pytest.approx(0.8))


# Branches.


def two_regimes(t, size, rate):
    if rate > 1:
        return size * np.exp(-t) / (1 + (rate - 1) * t)
    return decay(t, size, rate)


@pytest.mark.parametrize(("truth", "start"), [(0.8, 1.5), (1.5, 0.5)])
def test_a_fit_crosses_into_another_branch(truth, start):
    y = two_regimes(T, 3, truth)
    fit = curve_fit(two_regimes, T, y, [1, start])
    assert (fit.derivatives, *fit.x) == ("tape", pytest.approx(3), pytest.approx(truth))
    fits = fit_many(two_regimes, T, [y, two_regimes(T, 2, start)] * 70, [1, start])
    np.testing.assert_allclose(fits.x, [[3, truth], [2, start]] * 70, rtol=1e-7)


@pytest.mark.parametrize("size", [2, 70])
def test_a_branch_that_holds_at_one_point_does_not_hide_the_slope(size):
    def fun(x):
        length = np.linalg.norm(x)
        turned = np.zeros(size) if length < 1e-12 else np.sin(length) * x / length
        return np.sum((turned - 0.1) ** 2) + 0.1 * x @ x

    result, expected = minimize(fun, np.zeros(size)), minimize(black_box(fun), np.full(size, 0.1))
    assert (result.success, result.derivatives) == (True, "tape")
    np.testing.assert_allclose(result.x, expected.x, rtol=1e-4)


def test_a_function_that_branches_everywhere_goes_on_as_a_black_box():
    table = np.linspace(-5, 5, 100_001) ** 2

    def fun(x):
        place = (x + 5) * 1e4
        low = place.astype(int)
        return np.sum(table[low] + (place - low) * (table[low + 1] - table[low])) + valley(x)

    result = minimize(fun, [-1.2, 1.0], method="cg")
    assert "another branch at most points" in result.untraced
    assert result.fun == pytest.approx(minimize(lambda x: x @ x + valley(x), [0, 0]).fun, 1e-6)


# It says why.


def by_quadrature(t, size, rate):
    return decay(t, scipy.integrate.quad(lambda s: 1.0, 0, size)[0], rate)


def in_single_precision(t, size, rate):
    return decay(t, size, rate).astype(np.float32)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (by_quadrature, ["`scipy.integrate.quad`", "np.trapezoid"]),
        (in_single_precision, ["astype(np.float32)", "float64"]),
    ],
)
def test_each_front_door_names_the_line_and_the_remedy(model, words):
    y, line = model(T, 3.0, 0.8), f"test_tape_use.py, line {model.__code__.co_firstlineno + 1}, `"
    for result in (
        curve_fit(model, T, y, [2, 1]),
        fit_many(model, T, [y], [2, 1]),
        least_squares(lambda p: model(T, *p) - y, [2, 1]),
        minimize(lambda p: np.sum((model(T, *p) - y) ** 2), [2, 1]),
    ):
        assert all(word in result.untraced for word in (line, *words))
        assert pickle.loads(pickle.dumps(result)).untraced == result.untraced
        np.testing.assert_allclose(np.ravel(result.x), [3, 0.8], rtol=1e-3)


def test_a_tape_that_grows_too_long_gives_way(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_ROWS", 100)
    result = minimize(lambda x: sum((x[0] - k) ** 2 for k in range(101)), [0.0])
    assert "whole arrays in place of loops" in result.untraced
    assert result.x == pytest.approx([50])


# Stand-ins do no harm.


def test_what_a_function_keeps_acts_as_numbers():
    kept = {}

    def fun(x):
        work = np.zeros(4)
        work[:2] = x
        kept.setdefault("first", (x, work, work[1:], x @ x, x > 1, x[x > 1], x[0] + 1j))
        return np.sum((work - 3) ** 2)

    assert minimize(fun, [1.0, 2.0]).derivatives == "tape"
    x, work, view, square, mask, selected, number = kept["first"]
    assert (f"{square:.1f}", float(square), math.sqrt(square - 1), square + 1) == ("5.0", 5, 2, 6)
    assert (x.tolist(), mask.tolist(), list(selected)) == ([1, 2], [False, True], [2])
    assert json.dumps((x * 2).tolist()) == "[2.0, 4.0]"
    assert (complex(number), abs(number), hash(square)) == (1 + 1j, pytest.approx(2**0.5), hash(5))
    view[0] = 7
    work += 1
    assert np.array_equal(work, [2, 8, 1, 1])
    assert np.array_equal(view, [8, 1, 1])
    for duplicate in (copy.deepcopy(work), pickle.loads(pickle.dumps(work))):
        assert (type(duplicate), duplicate.tolist()) == (np.ndarray, [2, 8, 1, 1])


def test_a_cache_that_is_already_warm_hides_no_slope():
    shape = functools.cache(lambda rate: np.exp(-rate * T))
    model = lambda t, size, rate: size * shape(rate)
    for _ in range(2):
        np.testing.assert_allclose(curve_fit(model, T, Y, [1, 1]).x, [3, 0.8])
        result = minimize(lambda p: np.sum((model(T, *p) - Y) ** 2), [1, 1])
        np.testing.assert_allclose(result.x, [3, 0.8], rtol=1e-5)


def test_what_a_copied_function_assigns_reaches_the_original():
    class Counter:
        calls = 0

        def root(self, x):
            self.calls += 1
            return math.sqrt(x)

    counter, seen, last = Counter(), {"by": [math.exp], "calls": 0}, np.zeros(1)

    def fun(x):
        global CALLS
        nonlocal last
        CALLS, seen["calls"], last = CALLS + 1, seen["calls"] + 1, last + x.dot(x) * 0 + 1
        seen["by"].append(None)
        return seen["by"][0](x[0]) - 4 * counter.root(x[0] ** 2 + 1) + x[0] ** 2

    before = CALLS
    assert minimize(fun, [0.0]).derivatives == "tape"
    assert CALLS - before == counter.calls == seen["calls"] == len(seen["by"]) - 1 == last[0] == 3
    assert seen["by"][0] is math.exp
    assert fun.__globals__["np"] is np


def test_other_threads_see_nothing_of_a_recording():
    seen = []

    def fun(x):
        other = threading.Thread(target=lambda: seen.append(type(np.zeros(3))))
        other.start()
        other.join()
        return math.cosh(x[0] - 1)

    assert minimize(fun, [0.0]).derivatives == "tape"
    assert set(seen) == {np.ndarray}


def test_a_solve_within_a_solve():
    inner = lambda a: minimize(lambda y: (y[0] - a) ** 2 + y[0] ** 2, [0.0]).fun  # a²/2
    result = minimize(lambda x: inner(x[0]) - x[0], [3.0])
    assert result.x == pytest.approx([1], rel=1e-4)


def test_a_kept_tape_serves_only_while_nothing_has_changed(monkeypatch):
    x, baseline, power, recordings = T.copy(), np.zeros(40), 1, []
    record = reuse.trace
    monkeypatch.setattr(reuse, "trace", lambda *args: recordings.append(1) or record(*args))
    helper = lambda t: t**power
    model = lambda t, size, rate: decay(helper(t), size, rate) + baseline

    def new_recordings():
        recordings.clear()
        for _ in range(4):
            fit = curve_fit(model, x, model(x, 3, 0.8), [1, 1])
            assert (fit.derivatives, *fit.x) == ("tape", pytest.approx(3), pytest.approx(0.8))
        return len(recordings)

    assert (1 <= new_recordings() <= 2, new_recordings()) == (True, 0)
    baseline += 1
    assert new_recordings() == 1
    power = 2
    assert new_recordings() == 1
    x /= 2
    assert new_recordings() == 2


# Stacks of images.


def test_lifetime_images_with_a_measured_response():
    t, lifetimes = np.arange(64) * 0.2, np.random.default_rng(0).uniform(1, 3, (9, 11))
    response = np.exp(-((t - 1) ** 2) / 0.1)
    model = lambda t, size, tau: np.convolve(size * np.exp(-t / tau), response)[: len(t)]
    images = np.moveaxis([[model(t, 50, tau) for tau in row] for row in lifetimes], -1, 0)
    for stack, axis in (
        (images, None),
        (images.swapaxes(0, 1), 1),
        (images.transpose(1, 2, 0), None),
    ):
        fits = fit_many(model, t, stack, [40, 2], axis=axis)
        assert fits.untraced is None
        np.testing.assert_allclose(fits.params["tau"], lifetimes, rtol=1e-8)


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize(
    "grid", [np.mgrid[:7, :9], np.meshgrid(range(7), range(9), indexing="ij"), np.ogrid[:7, :9]]
)
def test_each_image_of_a_stack_is_one_fit(grid, count):
    def spot(grid, row, column):
        return np.exp(-((grid[0] - row) ** 2 + (grid[1] - column) ** 2) / 5)

    places = np.random.default_rng(0).uniform(2.5, 4, (count, 2))
    stack = np.array([spot(grid, *place) for place in places])
    fits = fit_many(spot, grid, stack, [3, 3], sigma=np.ones((7, 9)))
    assert fits.untraced is None
    np.testing.assert_allclose(fits.x, places, rtol=1e-8)
    if np.shape(grid[0]) == (7, 9):
        stack[0, 3, 3] = np.nan
        fits = fit_many(spot, grid, stack, [3, 3], nan_policy="omit")
        np.testing.assert_allclose(fits.x, places, rtol=1e-8)


def test_logs_and_caches_get_plain_values():
    log = []

    class Model:
        weights = gram = None

        def __init__(self):
            self.design = np.c_[T, T * T]

        def cost(self, x):
            if self.weights is None:
                self.weights, self.gram = np.zeros(len(T)), self.design.T.dot(self.design)
                self.weights[:] = 1 + T
            value = x.dot(self.gram).dot(x) + np.sum(self.weights * (x[0] - T) ** 2)
            log.append({"x": x.tolist(), "value": float(value)})
            return value

    model = Model()
    assert minimize(model.cost, [1.0, 2.0]).derivatives == "tape"
    assert json.loads(json.dumps(log))[0] == {
        "x": [1, 2],
        "value": pytest.approx(Model().cost(np.array([1.0, 2.0]))),
    }
    assert type(model.weights) is type(model.gram) is np.ndarray


def test_an_objects_buffer_keeps_its_views():
    class Grid:
        def __init__(self):
            self.cells = np.zeros(len(T) + 1)
            self.inner = self.cells[1:]

        def cost(self, x):
            self.cells[:] = 0
            self.cells += decay(np.r_[-1, T], *x)
            return np.sum((self.inner - Y) ** 2) + (x[0] - 3) ** 2

    grid = Grid()
    np.testing.assert_allclose(minimize(grid.cost, [1.0, 1.0]).x, [3, 0.8], rtol=1e-5)
    assert grid.inner.base is grid.cells


def test_a_web_of_objects_is_adapted_once():
    nodes = [type("Node", (), {})() for _ in range(60)]
    for k, node in enumerate(nodes):
        node.left, node.right, node.place = nodes[k - 1], nodes[k - 2], k
    first = nodes[0]
    result = minimize(lambda x: math.cosh(x[0] - first.left.right.place), [50.0])
    assert (result.derivatives, result.x) == ("tape", pytest.approx([57]))


def test_a_function_made_in_the_call_sees_later_globals():
    made = []

    def fun(x):
        made.append(lambda: CALLS + np.zeros(1))
        return math.cosh(x[0] - 1)

    minimize(fun, [0.0])
    globals()["CALLS"] += 1
    assert made[0]() == CALLS


# Bounds and zeros, where a tape may have no slope.


def through_a_root(t, size, square):
    return size * np.cos(np.sqrt(square) * t) * np.exp(square * t)


def with_a_special_case(t, size, power):
    return size * np.where(power == 0, np.log(t + 1), ((t + 1) ** power - 1) / power)


def flat_at_zero(t, size, width):
    return size * scipy.special.voigt_profile(t - 2, width, 0.2)


@pytest.mark.parametrize("model", [through_a_root, with_a_special_case, flat_at_zero])
def test_a_bound_hides_no_descent(model):
    truth, start = [2, 0.05], [1.0, 0.0]
    y = model(T, *truth)
    cost = lambda p: np.sum((model(T, *p) - y) ** 2)
    below = {"type": "ineq", "fun": lambda p: 20 - p @ p}
    with np.errstate(all="ignore"):
        for result in (
            curve_fit(model, T, y, start, bounds=(0, 9)),
            fit_many(model, T, [y], start, bounds=(0, 9)),
            least_squares(lambda p: model(T, *p) - y, start, bounds=(0, 9)),
            minimize(cost, start, bounds=[(0, 9)] * 2),
            minimize(cost, start, bounds=[(0, 9)] * 2, constraints=below),
        ):
            np.testing.assert_allclose(np.ravel(result.x), truth, rtol=1e-3)


def test_many_rotations_may_start_at_zero():
    rng, count = np.random.default_rng(1), 80
    points, truth = rng.normal(size=(8, 3)), 0.1 * rng.normal(size=3 * count)

    def rotated(p):
        p = p.reshape(-1, 1, 3)
        angle = np.linalg.norm(p, axis=2, keepdims=True)
        axis = np.nan_to_num(p / angle)
        along = np.sum(points * axis, 2, keepdims=True) * axis
        return along + np.cos(angle) * (points - along) + np.sin(angle) * np.cross(axis, points)

    wanted, start = rotated(truth), np.r_[0, 0, 0, np.full(3 * count - 3, 0.01)]
    misfit = lambda p: (rotated(p) - wanted).ravel()
    with np.errstate(all="ignore"):
        for result in (
            least_squares(misfit, 0 * start),
            minimize(lambda p: np.sum(misfit(p) ** 2), start),
        ):
            assert result.derivatives == "tape"
            np.testing.assert_allclose(result.x, truth, atol=1e-5)


@pytest.mark.parametrize("scale", [lambda r: r**2 * 100, lambda r: (r / 0.1) ** 2])
def test_a_norm_of_zero_keeps_its_curvature(scale):
    result = minimize(lambda x: scale(np.linalg.norm(x - [1, 2])) / 2, [0.0, 0.0], stderr=True)
    np.testing.assert_allclose(result.stderr, 0.1, rtol=1e-6)


def test_python_numbers_may_turn_complex():
    model = lambda t, size, z: (
        size * np.exp(-z * t) * np.real(np.cos((1 - float(z) ** 2) ** 0.5 * t))
    )
    for seed in range(8):
        y = model(T, 2, 1.4) + 1e-3 * np.random.default_rng(seed).normal(size=len(T))
        np.testing.assert_allclose(curve_fit(model, T, y, [1, 0.5]).x, [2, 1.4], rtol=0.01)


def test_a_message_does_not_stop_the_tape(capsys):
    def fun(x):
        print("%.1f at %s" % (valley(x), np.round(x / 3, 2)), round(x[0], 1))  # noqa: UP031
        return valley(x)

    assert minimize(fun, [-1.2, 1.0]).derivatives == "tape"
    assert capsys.readouterr().out.startswith(
        f"{valley(np.array([-1.2, 1])):.1f} at [-0.4   0.33] -1.2"
    )
    assert (
        "Round only the answer" in minimize(lambda x: np.round(valley(x), 9), [0.0, 0.0]).untraced
    )


def test_a_loop_that_branches_on_each_point_is_recorded_once():
    values, recordings = np.random.default_rng(0).normal(2, 3, 200), [0]

    def huber(p):
        recordings[0] += type(p) is not np.ndarray
        return sum(e * e / 2 if abs(e) < 1 else abs(e) - 0.5 for e in (v - p[0] for v in values))

    result = minimize(huber, [0.3])
    assert result.success
    assert "np.where" in result.untraced
    assert abs(np.clip(values - result.x, -1, 1).sum()) < 1e-3
    assert recordings == [1]


def test_a_function_compiled_by_numba_is_named_as_the_obstacle():
    compiled = numba.njit(lambda x: (x[0] - 2) ** 2)
    for function in (compiled, lambda x: compiled(x)):
        result = minimize(function, [0.0])
        assert "compiled by Numba. Use its `py_func`" in result.untraced
        assert result.x == pytest.approx([2])
    assert minimize(compiled.py_func, [0.0]).derivatives == "tape"


def test_only_the_first_line_of_an_error_is_quoted():
    def function(x):
        if type(x) is not np.ndarray:
            raise TypeError("An array is needed.\nDetails follow.")
        return (x[0] - 2) ** 2

    assert "raised TypeError('An array is needed.'). " in minimize(function, [0.0]).untraced


@pytest.mark.parametrize("function", [scipy.optimize.rosen, lambda x: scipy.optimize.rosen(x)])
def test_scipys_rosen_is_named_as_the_obstacle(function):
    said = minimize(function, [0.0, 0.0]).untraced
    assert said.endswith("`scipy.optimize.rosen`. Write out its formula in NumPy.")
