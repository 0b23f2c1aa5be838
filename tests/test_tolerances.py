"""A caller's tolerances, steps and arguments mean what they mean in SciPy."""

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

from osculate import Reason, curve_fit, fit_many, least_squares, minimize

T = np.linspace(0, 5, 40)
METHODS = ["bfgs", "lbfgs", "cg", "newton", "hessian-free", "trust-region", "levenberg-marquardt"]


def decay(t, a, k):
    return a * np.exp(-k * t)


Y = decay(T, 3, 0.5) + 0.01 * np.sin(9 * T)
BEST = pytest.approx([3.00165, 0.50030], rel=1e-3)


def regression(kind, seed=0):
    random = np.random.default_rng(seed)
    matrix = (random.normal(size=(300, 30)) * np.geomspace(0.3, 3, 30)).astype(kind)
    target = random.normal(size=300).astype(kind)

    def both(x):
        errors = matrix @ x.astype(kind) - target
        return np.cosh(errors).sum(), matrix.T @ np.sinh(errors)

    return both


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("limit", [np.inf, 0.03])
@pytest.mark.parametrize(("kind", "gtol"), [(np.float32, 1e-3), (np.float64, 1e-10)])
def test_gtol_is_met_below_the_noise_of_the_values(kind, gtol, limit, method):
    both, bounds = regression(kind), [(-limit, limit)] * 30
    result = minimize(both, np.zeros(30), jac=True, method=method, bounds=bounds, gtol=gtol)
    assert result.success
    assert abs(both(result.x)[1])[abs(result.x) < limit].max() <= gtol


@pytest.mark.parametrize("method", METHODS)
def test_a_gtol_that_cannot_be_met_is_no_success(method):
    both = regression(np.float64)
    result = minimize(both, np.zeros(30), jac=True, method=method, gtol=1e-20)
    assert result.reason == Reason.STALLED
    assert result.message.endswith("Raise `gtol`, or leave it out.")
    assert abs(result.jac).max() < 1e-10
    assert minimize(both, np.zeros(30), jac=True, method=method, gtol=1e-20, ftol=1e-20).success


def test_a_large_x_does_not_round_the_gradient_away():
    fun = lambda x: 1e-18 * (x[0] - 2e9) ** 2
    result = minimize(fun, [1e9], bounds=[(0, None)], gtol=1e-15)
    assert result.x == pytest.approx([2e9])


@pytest.mark.parametrize("jac", [None, "2-point"])
@pytest.mark.parametrize("size", [1e-3, 1, 1e6])
@pytest.mark.parametrize("gtol", [1e-4, 1e-9, 1e-30])
def test_least_squares_succeeds_only_within_gtol(gtol, size, jac):
    result = least_squares(lambda p: size * (decay(T, *p) - Y), [1, 1], jac, gtol=gtol)
    assert result.success == (result.optimality <= gtol)
    assert result.success or result.x == BEST
    assert result.success or gtol < 1e-10 * size**2


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
@pytest.mark.parametrize("name", ["gtol", "xtol", "ftol"])
@pytest.mark.parametrize("tolerance", [1e-8, 1e-16])
def test_minpacks_tolerances_have_no_units(unit, name, tolerance):
    options, units = {name: tolerance}, np.array([unit, 1])
    assert curve_fit(decay, T, unit * Y, units, **options).x / units == BEST
    assert fit_many(decay, T, [unit * Y], units, **options).x[0] / units == BEST
    result = least_squares(lambda p: decay(T, *p) - unit * Y, units, method="lm", **options)
    assert (result.success, result.x / units) == (True, BEST)


def test_the_tightest_tolerances_are_taken():
    tight = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-16)
    assert curve_fit(decay, T, Y, [1, 1], **tight).x == BEST
    assert least_squares(lambda p: decay(T, *p) - Y, [1, 1], **tight).x == BEST
    assert minimize(rosen, [0, 0], method="L-BFGS-B", tol=1e-16).x == pytest.approx([1, 1])


def last_step(solve, **options):
    """Return the difference step near the answer, 0.01, of a run from 100."""
    seen = []
    result = solve(lambda x: seen.append(x[0]) or np.log(x[0] / 0.01), **options)
    assert result.x == pytest.approx([0.01], rel=1e-2)
    gaps = np.diff(seen)
    return [gap for gap, x in zip(gaps, seen, strict=False) if abs(x - 0.01) < 1e-3]


def test_steps_are_relative_to_the_current_x_or_absolute():
    scalar = lambda f, **o: minimize(lambda x: f(x) ** 2, [100.0], bounds=[(1e-4, None)], **o)
    squares = lambda f, **o: least_squares(f, [100.0], bounds=(1e-4, np.inf), **o)
    both = {"eps": 3e-7, "finite_diff_rel_step": 1e-4}
    for gaps, step in (
        (last_step(scalar, jac="3-point", **both), 1e-6),
        (last_step(scalar, **both), 3e-7),
        (last_step(squares, diff_step=1e-4), 1e-6),
    ):
        assert pytest.approx(step, rel=0.02) in gaps


def test_arguments_in_scipys_forms():
    fun = lambda x, a, b: x - [a, b]
    assert least_squares(fun, [0, 0], args=np.array([2, 3])).x == pytest.approx([2, 3])
    result = minimize(lambda x, a: (x - a) @ (x - a), [0, 0], np.array([2, 3]), constraints={})
    assert result.x == pytest.approx([2, 3])


@pytest.mark.parametrize(
    "callback",
    [
        lambda x, state: state.niter == 3 and state.constr_violation == 0,
        lambda x, state=None: state.nit == 3 and state.optimality == abs(state.grad).max(),
        lambda *given: given[1].nit == 3,
        lambda intermediate_result: intermediate_result.niter == 3,
    ],
)
def test_callbacks_of_trust_constr(callback):
    result = minimize(rosen, [-1.2, 1], method="trust-constr", callback=callback)
    assert (result.reason, result.nit) == (Reason.STOPPED, 3)


@pytest.mark.parametrize("method", [None, "L-BFGS-B"])
def test_the_inverse_hessian_of_a_bounded_run_is_an_operator(method):
    inverse = minimize(rosen, [0, 0], (), method, rosen_der, bounds=[(-2, 2)] * 2).hess_inv
    matrix, vector = inverse.todense(), np.array([1.0, 2.0])
    for image in (inverse * vector, inverse @ vector, inverse.dot(vector), inverse.matvec(vector)):
        assert image == pytest.approx(matrix @ vector)
    if method is None:
        assert np.diag(inverse) * vector == pytest.approx(np.diag(matrix) * vector)


@pytest.mark.parametrize("jac", [None, "2-point"])
@pytest.mark.parametrize("size", [1e-300, 1e-158, 1e160, 1e300])
def test_squares_beyond_float64_are_refused(size, jac):
    for solve in (
        lambda: curve_fit(decay, T, size * Y, [size, 1], jac=jac),
        lambda: curve_fit(decay, T, size * Y, jac=jac),
        lambda: curve_fit(decay, T, Y, [1, 1], sigma=size, jac=jac),
        lambda: curve_fit(decay, size * T, Y, [1, 1 / size], jac=jac),
        lambda: fit_many(decay, T, [size * Y], [size, 1], jac=jac),
        lambda: least_squares(lambda p: size * (decay(T, *p) - Y), [1, 1], jac),
    ):
        with pytest.raises(ValueError, match="to square"):
            solve()


@pytest.mark.parametrize("method", ["bfgs", "lbfgs", "newton"])
@pytest.mark.parametrize("unit", [1e-60, 1e-25, 1e25, 1e60])
def test_minimize_takes_units_that_are_far_apart(unit, method):
    units = np.array([1, unit])
    result = minimize(lambda p: np.sum((decay(T, *p / units) - Y) ** 2), units, method=method)
    assert (result.success, result.x / units) == (True, BEST)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_minimize_refuses_units_that_cannot_be_squared(unit):
    with pytest.raises(ValueError, match="Change the units"):
        minimize(lambda x: (x[0] / unit - 3) ** 2, [unit])


def test_a_fit_that_cannot_meet_gtol_gives_only_that_advice():
    y = decay(T, 3, 0.8) + 0.1 * np.cos(9 * T)
    result = least_squares(lambda x: decay(T, *x) - y, [1, 1], gtol=1e-30, ftol=None, xtol=None)
    assert result.message.endswith("Raise `gtol`, or leave it out.")
