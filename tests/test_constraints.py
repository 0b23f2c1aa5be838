"""`minimize` and `least_squares` with general constraints, against answers in closed form."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from constrained_families import FAMILIES, MODES, fault, tail, twice_the_sphere
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, OptimizeWarning
from scipy.sparse.linalg import aslinearoperator

import osculate
from osculate import Reason, least_squares, minimize

CIRCLE = {"type": "eq", "fun": lambda x: x @ x - 1}
tilt = lambda x: 3 * x[0] + 4 * x[1]
NAMED = pytest.mark.parametrize("jac", [None, "2-point"])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", FAMILIES)
def test_verdicts_on_families_of_known_truth(family, mode):
    assert [fault(family, mode, seed) for seed in range(3)] == [None] * 3


@pytest.mark.parametrize(
    ("family", "mode", "seed"),
    [
        (tail, "differences", 3),
        (tail, "differences", 108),
        (tail, "gradients", 102),
        (twice_the_sphere, "gradients", 107),
        (tail, "gradients", 305),
    ],
)
def test_verdicts_where_secants_or_multipliers_mislead(family, mode, seed):
    assert fault(family, mode, seed) is None


@pytest.mark.parametrize(
    "constraint",
    [
        CIRCLE,
        {"type": "ineq", "fun": lambda x, r: r - x @ x, "jac": lambda x, r: -2 * x, "args": (1,)},
        NonlinearConstraint(lambda x: x @ x, 0.25, 1, jac="cs"),
        NonlinearConstraint(lambda x: x @ x, 0, 1, lambda x: 2 * x, lambda x, v: 2 * v * np.eye(2)),
        [LinearConstraint(scipy.sparse.csr_array([[1.0, 0]]), -0.6), Bounds(-0.8, 9)],
    ],
)
@pytest.mark.parametrize(
    "own",
    [
        {},
        {"jac": "3-point"},
        {"jac": lambda x: [3, 4], "hessp": lambda x, v: 0 * v},
        {"fun": lambda x: (tilt(x), [3, 4]), "jac": True, "method": "SLSQP"},
    ],
)
def test_every_form_of_constraint_and_derivative(constraint, own):
    result = minimize(x0=[1.0, 0.5], constraints=constraint, **{"fun": tilt} | own)
    assert result.success
    assert result.x == pytest.approx([-0.6, -0.8], abs=1e-7)
    assert result.constr_violation < 1e-9


def test_multipliers_are_ordered_and_signed_as_in_slsqp():
    fun = lambda x: np.sum((x - [0, 5, 0, 1]) ** 2)
    constraints = [
        NonlinearConstraint(lambda x: x[:2], [2, -9], [9, 3]),
        {"type": "eq", "fun": lambda x: x[2] + 4},
    ]
    result = minimize(fun, np.ones(4), constraints=constraints)
    assert result.multipliers == pytest.approx([-8, 4, 0, 0, 4], abs=1e-7)
    result = minimize(fun, np.ones(4), method="trust-constr", constraints=constraints)
    assert np.concatenate(result.v) == pytest.approx([-4, 4, 8], abs=1e-7)
    assert result.status in (1, 2)
    assert minimize(fun, np.ones(4), method="trust-constr").status in (1, 2)
    assert pickle.loads(pickle.dumps(result)).x == pytest.approx([2, 3, -4, 1])


def test_x_keeps_its_shape():
    target = np.arange(6.0).reshape(2, 3)
    rows = {"type": "eq", "fun": lambda x: x.sum(axis=1)}
    result = minimize(lambda x: np.sum((x - target) ** 2), np.ones((2, 3)), constraints=rows)
    assert result.x == pytest.approx(np.array([[-1, 0, 1]] * 2), abs=1e-7)


@NAMED
def test_start_where_nothing_has_a_gradient(jac):
    result = minimize(lambda x: x[0] ** 2 + 2 * x[1] ** 2, [0, 0], jac=jac, constraints=CIRCLE)
    assert result.success
    assert abs(result.x) == pytest.approx([1, 0], abs=1e-6)


@NAMED
def test_inflection_is_no_minimum(jac):
    same = {"type": "eq", "fun": lambda x: x[1] - x[0]}
    result = minimize(lambda x: x[0] ** 3, [0, 0], jac=jac, bounds=(-1, 1), constraints=same)
    assert result.x == pytest.approx([-1, -1])


@NAMED
def test_steep_constraint_is_not_met_by_being_steep(jac):
    hyperbola = {"type": "eq", "fun": lambda x: x[0] * x[1] - 1}
    result = minimize(lambda x: x[0], [1, 1], jac=jac, bounds=(0, None), constraints=hyperbola)
    assert not result.success
    assert result.constr_violation < 1e-6


def test_underflow_does_not_meet_a_constraint():
    never = {"type": "ineq", "fun": lambda x: -np.exp(x[0])}
    assert minimize(lambda x: x @ x, [-600, 1], constraints=never).reason == Reason.INFEASIBLE


def test_control_whose_matrix_is_too_ill_conditioned_to_square():
    """With -u'' = q ≤ 8, the largest u is the parabola 4t(1 - t)."""
    size = 9999
    poisson = lambda v: np.diff(np.pad(v[:size], 1), 2) * (size + 1) ** 2 + v[size:]
    result = minimize(
        lambda v: np.mean((v[:size] - 9) ** 2) + 1e-4 * np.mean(v[size:] ** 2),
        np.zeros(2 * size),
        bounds=[(None, None)] * size + [(0, 8)] * size,
        constraints={"type": "eq", "fun": poisson},
    )
    assert result.success
    assert result.x[:size].max() == pytest.approx(1, abs=1e-5)


@NAMED
def test_no_call_leaves_the_bounds(jac):
    def inside(x):
        assert np.all(x >= 0)
        assert np.all(x <= 1)
        return x

    below = {"type": "ineq", "fun": lambda x: 1.5 - np.sqrt(inside(x)[0]) - x[1]}
    fun = lambda x: -inside(x)[0] - 2 * x[1]
    result = minimize(fun, [0, 7], jac=jac, bounds=[(0, 1)] * 2, constraints=below)
    assert result.success
    assert result.x[0] == pytest.approx(0.25)
    assert result.x[1] == 1


def test_objective_is_called_only_where_a_kept_constraint_holds():
    def fun(x):
        assert x @ x <= 1
        return tilt(x)

    disc = NonlinearConstraint(lambda x: x @ x, -np.inf, 1, lambda x: 2 * x, keep_feasible=True)
    result = minimize(fun, [0.9, -0.4], jac=lambda x: [3, 4], constraints=disc)
    assert result.success
    assert result.x == pytest.approx([-0.6, -0.8], abs=1e-6)
    with pytest.raises(ValueError, match="keep_feasible"):
        minimize(fun, [2, 0], constraints=disc)


def test_conflict_is_named_with_its_least_violation():
    constraints = [
        {"type": "ineq", "fun": lambda x: x[1] + 50},
        {"type": "ineq", "fun": lambda x: x[0] - 3, "name": "far right"},
        LinearConstraint(np.eye(2), -np.inf, [1, 60]),
    ]
    result = minimize(lambda x: x @ x, [0.5, 0.5], constraints=constraints)
    assert result.reason == Reason.INFEASIBLE
    assert "far right" in result.message
    assert "entry 0 of constraints[2]" in result.message
    assert "constraints[0]" not in result.message
    assert 1 - 1e-9 <= result.x[0] <= 3 + 1e-9


@pytest.mark.parametrize("wrong", ["`fun`", "the constraint"])
def test_wrong_derivative_is_named(wrong):
    slope = lambda x: [3, 4 + 2 * (wrong == "`fun`")]
    circle = CIRCLE | {"jac": lambda x: 2 * x * [1, 1 + (wrong != "`fun`")]}
    result = minimize(tilt, [1.0, 0.5], jac=slope, constraints=circle)
    assert result.reason == Reason.BAD_GRADIENT
    assert wrong in result.message


@pytest.mark.parametrize("noise", ["float32", "added"])
def test_noisy_function(noise):
    rng = np.random.default_rng(0)
    smooth = lambda x: (x[0] - 3) ** 2 + (x[1] - 4) ** 2
    noisy = {
        "float32": lambda x: np.float32(smooth(x)),
        "added": lambda x: smooth(x) + 1e-7 * rng.normal(),
    }
    result = minimize(noisy[noise], [1.0, -0.5], jac="2-point", constraints=CIRCLE)
    assert result.success
    assert result.x == pytest.approx([0.6, 0.8], abs=3e-3)


def test_limits_callbacks_and_history():
    seen, solve = [], lambda **more: minimize(tilt, [1.0, 0.5], constraints=CIRCLE, **more)
    result = solve(callback=seen.append, history=True)
    assert len(seen) == result.nit == len(result.history) - 1
    assert seen[-1] == pytest.approx(result.x)
    assert solve(maxiter=1).reason == Reason.BUDGET
    assert solve(jac="2-point", maxfev=5).nfev == 5
    assert solve(callback=lambda x: next(iter(()))).status == 99
    loose = solve(tol=1e-2)
    assert loose.success
    assert loose.constr_violation < 1e-8


def test_other_methods_and_scipys_own_door():
    with pytest.warns(OptimizeWarning, match="takes no constraints"):
        assert minimize(tilt, [1, 0.5], method="BFGS", constraints=CIRCLE).fun == pytest.approx(-5)
    result = scipy.optimize.minimize(
        tilt, [1, 0.5], method=osculate.methods.auto, constraints=CIRCLE
    )
    assert result.fun == pytest.approx(-5)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"type": "less", "fun": np.sum}, "eq, ineq"),
        ({"type": "eq"}, "must be a function"),
        ({"type": "eq", "fun": np.sum, "jacc": None}, "Did you mean 'jac'"),
        ({"type": "eq", "fun": np.sum, "jac": lambda x: np.ones(3)}, r"shape \(1, 2\)"),
        ({"type": "ineq", "fun": lambda x: x > 0}, "real numbers, not bool"),
        (NonlinearConstraint(np.sum, 2, 1), "leave no room"),
        (NonlinearConstraint(np.sum, [0, 0, 0], 1), "3 entries for 1 values"),
        (LinearConstraint([1, 1, 1], 0, 1), "3 columns for 2 variables"),
        ([np.sum], "must be a dict"),
    ],
)
def test_bad_constraints(constraint, message):
    with pytest.raises((ValueError, TypeError), match=message):
        minimize(tilt, [1.0, 0.5], constraints=constraint)


@pytest.mark.parametrize("hessian", [True, False])
def test_large_sparse_problem(hessian):
    """The nearest rising sequence to a zigzag is flat over each of its falls."""
    size = 100_000 if hessian else 600
    levels = np.repeat(np.arange(size / 2), 2) / size
    target = levels + np.tile([0.3, -0.3], size // 2)
    rises = scipy.sparse.diags_array([-1.0, 1], offsets=[0, 1], shape=(size - 1, size))
    result = minimize(
        lambda x: 0.5 * np.sum((x - target) ** 2),
        np.zeros(size),
        jac=lambda x: x - target,
        hess=(lambda x: scipy.sparse.eye_array(size)) if hessian else None,
        constraints=LinearConstraint(rises, 0),
    )
    assert result.success
    assert abs(result.x - levels).max() < 1e-8


@pytest.mark.parametrize("exact", [True, False])
def test_errors_of_a_multinomial(exact):
    counts = np.array([10.0, 30, 60])
    given = {"jac": lambda p: -counts / p, "hess": lambda p: np.diag(counts / p**2)}
    result = minimize(
        lambda p: -counts @ np.log(p),
        np.full(3, 0.3),
        constraints=LinearConstraint(np.ones(3), 1, 1),
        stderr=True,
        **given if exact else {"jac": "2-point"},
    )
    shares = counts / 100
    expected = (np.diag(shares) - np.outer(shares, shares)) / 100
    assert result.covariance == pytest.approx(expected, rel=1e-4)


T = np.linspace(0, 3, 30)
Y = 0.7 * np.exp(-2 * T) + 0.3 + np.random.default_rng(0).normal(0, 0.02, 30)
decay = lambda p: p[0] * np.exp(-p[1] * T) + p[2] - Y


@NAMED
@pytest.mark.parametrize("loss", ["linear", "soft_l1", "cauchy"])
def test_constrained_fit_equals_one_with_the_constraint_solved(loss, jac):
    options = {"loss": loss, "f_scale": 0.03, "stderr": True, "jac": jac}
    whole = least_squares(
        decay, [1, 1, 1], constraints=LinearConstraint([1, 0, 1], 1, 1), **options
    )
    reduced = least_squares(lambda p: decay([*p, 1 - p[0]]), [0.5, 1], **options)
    assert whole.success
    assert whole.x[:2] == pytest.approx(reduced.x, rel=1e-6)
    assert whole.cost == pytest.approx(reduced.cost, rel=1e-9)
    assert whole.stderr == pytest.approx(reduced.stderr[[0, 1, 0]], rel=1e-4)


@pytest.mark.parametrize("sparse", [False, True])
def test_errors_of_a_plain_fit_are_those_of_curve_fit(sparse):
    result = least_squares(
        decay, [1, 1, 1], jac_sparsity=np.ones((30, 3)) if sparse else None, stderr=True
    )
    expected = scipy.optimize.curve_fit(lambda t, a, b, c: a * np.exp(-b * t) + c, T, Y)[1]
    assert result.covariance == pytest.approx(expected, rel=1e-3)


def test_errors_of_a_fit_that_is_fixed_undetermined_or_failed():
    fixed = {"type": "eq", "fun": lambda p: p[2] - 0.3}
    doubled = lambda p: decay([p[0] * p[3], p[1], p[2]])
    errors = least_squares(doubled, np.ones(4), constraints=fixed, stderr=True).stderr
    assert np.isinf(errors[[0, 3]]).all()
    assert errors[2] == 0
    assert 0 < errors[1] < 0.2
    assert np.isnan(least_squares(decay, [1, 9, 1], max_nfev=1, stderr=True).stderr).all()


@pytest.mark.parametrize("options", [{}, {"tol": 1e-6}, {"jac": "2-point"}])
@pytest.mark.parametrize(("start", "far"), [(0, 1e9), (1e9, 0), (1e12, 0)])
def test_large_start_excuses_no_conflict(start, far, options):
    conflict = LinearConstraint([[1, 0], [-1, 0], [0, 1]], [1.01, -1, far])
    result = minimize(lambda x: x @ x, [start, start], constraints=conflict, **options)
    assert result.reason == Reason.INFEASIBLE


def test_large_coefficient_excuses_no_violation():
    switched_off = LinearConstraint([[-1, 1e12], [0, -1]], 0)
    result = minimize(lambda x: x[1] - x[0], [1, 1], bounds=(0, 1), constraints=switched_off)
    assert result.x == pytest.approx([0, 0], abs=1e-6)


def test_rounding_inside_a_constraint_is_no_conflict():
    coarse = {"type": "eq", "fun": lambda x: (x[0] + 1e4) - 1e4 - 3e-13}
    result = minimize(lambda x: np.sum((x - 1) ** 2), [2.0, 2], constraints=coarse)
    assert result.success
    assert result.x == pytest.approx([0, 1], abs=1e-9)


def test_saddle_whose_steepest_way_down_is_barred():
    saddle = lambda x: x[0] ** 2 + x[1] ** 2 + 4 * x[0] * x[1] - 0.01 * x[2] ** 2
    box = LinearConstraint(np.eye(3), 0, 1)
    assert minimize(saddle, np.zeros(3), constraints=box).fun == pytest.approx(-0.01)
    idle = LinearConstraint(np.ones(3), ub=9)
    assert minimize(saddle, np.zeros(3), bounds=(0, 1), constraints=idle).fun == pytest.approx(
        -0.01
    )


def test_run_does_not_cycle_across_a_kink():
    diamond = {"type": "ineq", "fun": lambda x: 1 - abs(x).sum()}
    result = minimize(lambda x: np.sum((x - [2, 0.5]) ** 2), [0.0, 0], constraints=diamond)
    assert result.reason in (Reason.STALLED, Reason.CONVERGED)
    assert result.constr_violation < 1e-9


def test_far_constraint_from_the_minimum_of_the_objective():
    far = LinearConstraint([0, 1], 1e9)
    result = minimize(lambda x: x @ x, [0, 0], jac="2-point", constraints=far)
    assert result.success
    assert result.x / 1e9 == pytest.approx([0, 1], abs=1e-6)


def test_tolerance_does_not_excuse_a_wrong_gradient():
    wrong = {"jac": lambda x: [3, 6], "method": "trust-constr", "options": {"gtol": 1e-4}}
    assert minimize(tilt, [1, 0.5], constraints=CIRCLE, **wrong).reason == Reason.BAD_GRADIENT


def test_bounds_are_named_only_in_a_conflict():
    conflict = LinearConstraint([[1, 0], [-1, 0]], [2, -1])
    assert "bounds" not in minimize(np.sum, [1, 1], bounds=(0, 5), constraints=conflict).message
    assert "bounds" not in minimize(np.sum, [1, 1], l1=2, constraints=conflict).message
    beyond = LinearConstraint([1, 0], 6)
    assert "bounds" in minimize(np.sum, [1, 1], bounds=(0, 5), constraints=beyond).message


@pytest.mark.parametrize("is_given", [False, True])
def test_one_long_row_keeps_a_fit_sparse(is_given):
    """With x₀ = 1, each other variable minimizes (x - 1)² + (Σx)² at zero."""
    size = 3000
    whole = scipy.sparse.vstack([scipy.sparse.eye_array(size), np.ones((1, size))]).tocsr()
    first = aslinearoperator(np.eye(1, size))
    pinned = NonlinearConstraint(lambda x: x[0], 1, 1, jac=lambda x: first)
    given = {"jac": lambda x: whole} if is_given else {}
    residuals = lambda x: np.append(x - 1, x.sum())
    least_squares(residuals, np.zeros(3), constraints=CIRCLE)  # Compiling takes memory too.
    tracemalloc.start()
    result = least_squares(residuals, np.zeros(size), constraints=pinned, **given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.success
    assert result.x == pytest.approx(np.eye(1, size)[0], abs=1e-8)
    assert peak < 4 * size**2


@NAMED
@pytest.mark.parametrize("offset", [1e6, 1.7e9, 1e11])
@pytest.mark.parametrize("kind", ["eq", "ineq"])
def test_large_offset_excuses_no_conflict(kind, offset, jac):
    apart = {"type": kind, "fun": lambda x: np.array([x[0] - x[1] - 0.1, x[1] - x[0]])}
    fun = lambda x: np.sum((x - offset - 1) ** 2)
    assert not minimize(fun, [offset] * 2, jac=jac, constraints=apart, maxiter=50).success


@NAMED
def test_conflict_at_a_unix_time_is_infeasible(jac):
    now = 1.7e9
    window = LinearConstraint([[1], [-1]], [now + 0.1, -now])
    result = minimize(lambda x: (x[0] - now) ** 2, [now + 5], jac=jac, constraints=window)
    assert result.reason == Reason.INFEASIBLE


@NAMED
def test_ripple_at_a_large_offset_is_no_noise(jac):
    never = {"type": "eq", "fun": lambda x: np.cos(x[0]) + 1.001}
    assert not minimize(lambda x: (x[1] - 1) ** 2, [1e12, 2], jac=jac, constraints=never).success


def test_tolerance_ends_a_run_sooner():
    same = LinearConstraint([1, -1], 0, 0)
    solve = lambda **given: minimize(lambda x: np.sum(x**4), [1.0, 2], constraints=same, **given)
    assert solve(tol=1e-2).nit < solve().nit / 2


def test_max_nfev_counts_the_points_of_line_searches():
    points = []
    fun = lambda x: points.append(x) or np.arctan(50 * (x - [0.6, 0.8]))
    jac = lambda x: np.diag(50 / (1 + 2500 * (x - [0.6, 0.8]) ** 2))
    result = least_squares(fun, [-1.0, 0.1], jac, constraints=CIRCLE, max_nfev=5)
    assert (result.reason, result.nfev, len(points)) == (Reason.BUDGET, 5, 5)
    assert result.nit < 4


def test_vast_start_hides_no_constraint():
    fun, start = lambda x: x @ x, [1e16, 1e16]
    both = LinearConstraint(np.ones((2, 2)), [1, 2], [1, 2])
    assert minimize(fun, start, constraints=both).reason == Reason.INFEASIBLE
    one = LinearConstraint([1, 1], 1, 1)
    assert minimize(fun, start, constraints=one).x == pytest.approx([0.5, 0.5])


def test_redundant_data_of_twelve_digits_are_no_conflict():
    thirds = LinearConstraint([[1, 0], [3, 0]], *[[0.333333333333, 1]] * 2)
    result = minimize(lambda x: x @ x, [2.0, 2], constraints=thirds)
    assert result.success
    assert result.x == pytest.approx([1 / 3, 0], abs=1e-9)


@NAMED
def test_vast_start_hides_no_constant_of_a_square(jac):
    solve = lambda c: minimize(
        lambda x: (x[1] - 1) ** 2, [1e13, 2], jac=jac, constraints={"type": "eq", "fun": c}
    )
    assert not solve(lambda x: x[0] ** 2 + 1e-3).success
    found = solve(lambda x: x[0] ** 2 - 1)
    assert not found.success or abs(found.x[0]) == pytest.approx(1)


@pytest.mark.parametrize("power", [2, 5])
@pytest.mark.parametrize("seed", range(5))
def test_dependent_constraints_do_not_inflate_the_multipliers(seed, power):
    """Vast ones that cancel would excuse any slope, and make the run crawl."""
    slope, start = np.random.default_rng(seed).normal(size=(2, 4))
    twice = {"type": "eq", "fun": lambda x: np.array([x @ x - 1, (x @ x) ** power - 1])}
    result = minimize(lambda x: slope @ x, 1.01 * start / np.linalg.norm(start), constraints=twice)
    assert result.fun == pytest.approx(-np.linalg.norm(slope))
    assert result.nit < 30
    assert abs(result.multipliers).max() < 100


@pytest.mark.parametrize("seed", range(4))
def test_run_does_not_wander_on_the_noise_of_forward_differences(seed):
    target, start = np.random.default_rng(seed).normal(size=(2, 4))
    coarse = {"type": "eq", "fun": lambda x: (x @ x + 5e5) - 5e5 - 0.25}
    result = minimize(
        lambda x: np.sum((x - target) ** 2), start, jac="2-point", constraints=coarse, maxiter=60
    )
    assert result.success
    assert result.x == pytest.approx(0.5 * target / np.linalg.norm(target), abs=1e-4)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("power", [3, 5, 7])
@pytest.mark.parametrize("is_given", [False, True])
def test_inflection_that_a_run_converges_to_is_no_minimum(is_given, power, offset):
    fun, jac = lambda x: offset + x[0] ** power, lambda x: [power * x[0] ** (power - 1), 0]
    given = {"bounds": (-1, 1), "constraints": LinearConstraint([1, -1], 0, 0)}
    result = minimize(fun, [0.9, 0.9], jac=jac if is_given else None, **given)
    assert result.x == pytest.approx([-1, -1])


def test_inflection_beside_a_flatter_minimum():
    fun = lambda x: x[0] ** 3 + 10 * (x[2] - x[0] ** 2 - x[0]) ** 2 + x[3] ** 4
    same = LinearConstraint([1, -1, 0, 0], 0, 0)
    result = minimize(fun, [0.9, 0.9, 1, 1], bounds=(-1, 2), constraints=same)
    assert result.fun == pytest.approx(-1)


def test_a_violation_that_the_linear_solve_leaves_does_not_prolong_the_run():
    steps = 100_000

    def balance(x):
        level, rate = x[:steps], x[steps:] - x[:steps] ** 2
        return np.append(np.diff(level) - 2.5 / steps * (rate[1:] + rate[:-1]), level[0] - 0.1)

    cost = lambda x: (np.sum((x[:steps] - 1) ** 2) + 0.1 * np.sum(x[steps:] ** 2)) / steps
    given = {"bounds": (0, 1.2), "constraints": {"type": "eq", "fun": balance}, "maxiter": 15}
    result = minimize(cost, np.full(2 * steps, 0.5), **given)
    assert result.success
    assert result.nit < 15
    assert abs(balance(result.x)).max() < 1e-12
