"""`root` finds roots in any units, and calls nothing else one."""

import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator, splu
from scipy.special import digamma, erf, expit

from osculate import Reason, root
from osculate.linalg import square

NAMED = pytest.mark.parametrize("jac", [None, "2-point"])


def helical_valley(x):
    turn = np.arctan2(x[1], x[0]) / (2 * np.pi) % 1
    return [10 * (x[2] - 10 * (turn - (turn > 0.75))), 10 * (np.hypot(x[0], x[1]) - 1), x[2]]


def powell_singular(x):
    return [x[0] + 10 * x[1], x[2] - x[3], (x[1] - 2 * x[2]) ** 2, (x[0] - x[3]) ** 2]


SYSTEMS = {
    "rosenbrock": (lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]], [-1.2, 1], [1, 1]),
    "helical valley": (helical_valley, [-1, 0.1, 0.1], [1, 0, 0]),
    "singular root": (powell_singular, [3, -1, 0.1, 1], [0, 0, 0, 0]),
    "overshoot": (lambda x: np.arctan(x - 1), [30], [1]),
    "NaN beyond": (lambda x: np.log(x) + 5, [10], [np.exp(-5)]),
    "redundant": (lambda x: [x[0] - 1, x[0] * x[1] - 2, x[1] ** 3 - 8], [3, 1], [1, 2]),
    "badly scaled": (
        lambda x: [1e4 * x[0] * x[1] - 1, np.exp(-x[0]) + np.exp(-x[1]) - 1.0001],
        [1e-3, 1],
        [1.0981593297e-5, 9.1061467399],
    ),
}


@NAMED
@pytest.mark.parametrize("spread", [0, 9])
@pytest.mark.parametrize("name", SYSTEMS)
def test_roots_in_any_units(name, spread, jac):
    fun, start, answer = SYSTEMS[name]
    rng = np.random.default_rng(0)
    units, weights = (
        10 ** rng.uniform(-spread, spread, len(v)) for v in (start, fun(np.array(start)))
    )
    result = root(lambda x: weights * np.array(fun(x / units)), start * units, jac=jac)
    assert result.success
    assert result.x / units == pytest.approx(answer, rel=1e-8, abs=1e-7)


@NAMED
def test_singular_start_and_fewer_equations(jac):
    assert abs(root(lambda x: x**2 - 4, [0.0], jac=jac).x) == pytest.approx([2])
    assert np.linalg.norm(root(lambda x: x @ x - 1, [1.0, 2, 3], jac=jac).x) == pytest.approx(1)


@NAMED
@pytest.mark.parametrize(
    ("fun", "reason"),
    [
        (lambda x: 1e-30 * (x**2 + 1e-3), Reason.INFEASIBLE),
        (lambda x: [x[0] - 1, x[0] - 1.000001], Reason.INFEASIBLE),
        (lambda x: np.exp(-x), Reason.PLATEAU),
        (lambda x: 1 / x, Reason.PLATEAU),
        (lambda x: np.sqrt(abs(x)) + 1, Reason.INFEASIBLE),
        (lambda x: x + np.where(x < 0, -0.5, 0.5), Reason.INFEASIBLE),
    ],
)
def test_what_is_no_root(fun, reason, jac):
    assert root(fun, [2.0], jac=jac, maxiter=2000).reason == reason


def test_least_residual_is_reported():
    result = root(lambda x: [x[0] ** 2 + 1e-3, x[1] - 1], [2.0, 0.0])
    assert result.reason == Reason.INFEASIBLE
    assert result.fun == pytest.approx([1e-3, 0], abs=1e-6)


def test_noise_and_wrong_jacobian():
    rng = np.random.default_rng(0)
    result = root(lambda x: x**3 - 8 + 1e-7 * rng.normal(), [1.0], jac="2-point")
    assert result.success
    assert result.x == pytest.approx([2], abs=1e-6)
    assert root(lambda x: x**3 - 8, [1.0], jac=lambda x: -3 * x**2).reason == Reason.BAD_GRADIENT


@pytest.mark.parametrize("way", ["plain", "sparse", "band", "operator", "krylov", "preconditioned"])
def test_bratu(way):
    """The peak of -u'' = 3 exp(u) is known from its solution in closed form."""
    size = 201 if way in ("plain", "operator", "krylov") else 5001
    second = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(size, size))
    second = second.tocsc() * (size + 1) ** 2
    jacobian = lambda u: second - scipy.sparse.diags_array(3 * np.exp(u))
    inverse = {"inner_M": LinearOperator(second.shape, splu(second).solve)}
    given = {
        "plain": {},
        "sparse": {"jac": jacobian},
        "band": {"band": (1, 1)},
        "operator": {"jac": lambda u: aslinearoperator(jacobian(u))},
        "krylov": {"method": "krylov", "jac": "2-point"},
        "preconditioned": {"jac": "2-point", "jac_options": inverse},
    }
    result = root(lambda u: second @ u - 3 * np.exp(u), np.zeros(size), **given[way])
    assert result.success
    assert result.x.max() == pytest.approx(0.6401467, abs=2 / size**2 + 1e-7)


def test_scipys_arguments():
    seen = []
    both = lambda x, a: (x**2 - a, np.diag(2 * x.ravel()))
    result = root(both, np.ones((2, 2)), 9, "hybr", True, callback=lambda x, f: seen.append(f))
    assert result.x == pytest.approx(np.full((2, 2), 3))
    assert (result.status, len(seen)) == (1, result.nit)
    assert root(lambda x: x**2 - 9, [1.0], tol=1e-2).nit < result.nit
    assert root(lambda x: x**2 - 9, [1.0], options={"maxfev": 2}).reason == Reason.BUDGET
    assert root(lambda x: (x - 2, "extra"), [1.0], has_aux=True).aux == "extra"
    with pytest.raises(ValueError, match=r"shape \(2, 2\)"):
        root(lambda x: x - 1, [0.0, 0], jac=lambda x: np.eye(3))


NOW = 1.7e9  # A Unix time: a variable that is far larger than the scale of its equation.


@pytest.mark.parametrize(
    ("fun", "start", "reason"),
    [
        (lambda x: (x - NOW) ** 2 + 1e-2, NOW + 100, Reason.INFEASIBLE),
        (lambda x: x**2 + 1e-3, 1e14, Reason.INFEASIBLE),
        (lambda x: np.arctan(1e18 * (x - 1)) + 2, 1.0, Reason.INFEASIBLE),
        (lambda x: 1 / (x - 1), 1 + 1e-11, Reason.PLATEAU),
        (lambda x: np.exp(-x), 400.0, Reason.PLATEAU),
        (lambda x: np.exp(-(x**2)), 20.0, Reason.PLATEAU),
    ],
)
def test_short_step_or_underflow_is_no_root(fun, start, reason):
    assert root(fun, [start]).reason == reason


def test_steep_equations_are_followed_to_their_roots():
    assert root(lambda x: np.exp(20 * (x - NOW)) - 1, [NOW + 1]).x - NOW == pytest.approx(
        0, abs=1e-5
    )
    assert root(np.tan, [np.pi / 2]).fun == pytest.approx([0], abs=1e-12)
    steep = lambda x: np.exp(50 * x) - 2
    assert root(steep, [13.0], tol=0.05).x == pytest.approx([np.log(2) / 50], rel=0.05)


@NAMED
@pytest.mark.parametrize("answer", [0.0, 1.0])
def test_double_root(answer, jac):
    result = root(lambda x: np.sin(x - answer) ** 2, [answer + 0.5], jac=jac)
    assert result.success
    assert result.x == pytest.approx([answer], abs=1e-9)


def test_vast_jacobian_makes_no_root():
    result = root(lambda x: x - [1, 2], [3.0, 3], jac=lambda x: np.diag([1, 1e14]))
    assert result.reason == Reason.BAD_GRADIENT


def test_tolerance_is_not_met_by_a_least_residual():
    assert root(lambda x: [x[0] ** 2 - 1, x[0] - 2], [5.0], tol=1e-6).reason == Reason.INFEASIBLE
    assert root(lambda x: x - 1, [5.0], maxiter=0).reason == Reason.BUDGET


def test_matrix_free_in_any_units():
    solve = lambda fun, start: root(fun, start, method="krylov", jac="2-point")
    rows = solve(lambda x: [1e9 * (x[0] ** 2 - 2), 1e-6 * (x[1] - 7)], [2.0, 2])
    assert rows.x == pytest.approx([2**0.5, 7])
    columns = solve(lambda x: (x / [1e6, 1e-6]) ** 2 - 2, [2e6, 2e-6])
    assert columns.x / [1e6, 1e-6] == pytest.approx([2**0.5] * 2)
    none = solve(lambda x: [1e12 * (x[0] ** 2 - 2), 1e-6 * (x[1] ** 2 + 1)], [2.0, 2])
    assert none.reason == Reason.INFEASIBLE
    assert "equation 1 " in none.message


@NAMED
@pytest.mark.parametrize("start", [1e12, 1e13, 1e14])
@pytest.mark.parametrize(
    "fun",
    [
        lambda x: np.cos(x) + 1.001,
        lambda x: [x[0] + x[1] - 1, x[0] + x[1] - 2],
        lambda x: [x[0] - x[1] - 1, x[0] - x[1] - 2],
        lambda x: [x[0] - 3e12, np.cos(x[1]) + 1.01],
    ],
)
def test_large_offset_makes_no_root(fun, start, jac):
    assert root(fun, [start, start + 1e4], jac=jac).reason == Reason.INFEASIBLE


@NAMED
def test_rounding_of_hidden_terms_is_no_conflict(jac):
    matrix = np.random.default_rng(0).normal(size=(5, 2))
    result = root(lambda x: (matrix @ x + 1e5) - 1e5 - matrix @ [1, 2], [0.0, 0], jac=jac)
    assert result.success
    assert result.x == pytest.approx([1, 2], abs=1e-9)


@pytest.mark.parametrize("order", ["natural", "shuffled"])
def test_sparse_factor_serves_later_jacobians(order, monkeypatch):
    side, factors = 30, []
    monkeypatch.setattr(square, "splu", lambda *a, **k: factors.append(1) or splu(*a, **k))
    rows = np.random.default_rng(0).permutation(side**2) if order == "shuffled" else slice(None)
    answer = np.outer(*[np.sin(np.linspace(0, 3, side))] * 2)
    flow = lambda u: sum(np.diff(u, 2, axis, 0, 0) for axis in (0, 1)) - 1e-3 * np.exp(u)
    result = root(lambda u: (flow(u) - flow(answer)).ravel()[rows], np.zeros((side, side)))
    assert result.x == pytest.approx(answer, abs=1e-11)
    assert len(factors) == 1 < result.njev


@NAMED
@pytest.mark.parametrize("start", [0.0, 1.0, 3.0])
@pytest.mark.parametrize(
    "rise", [np.tanh, expit, erf, lambda x: 1 - np.exp(-x), lambda c: c / (1 + c)]
)
def test_a_tail_that_rounds_to_zero_is_no_root(rise, start, jac):
    assert not root(lambda x: rise(x) - 1, [start], jac=jac).success
    near = root(lambda x: rise(x) - (1 - 1e-6), [start], jac=jac)
    assert near.success
    assert 1 - rise(near.x) == pytest.approx(1e-6)


@pytest.mark.parametrize("is_reference", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_score_equations_have_no_root_if_a_group_has_only_successes(seed, is_reference):
    random = np.random.default_rng(seed)
    rows = np.c_[np.ones(100), random.normal(size=(100, 3))]
    outcomes = random.random(100) < expit(rows @ random.normal(size=4))
    group = np.isin(np.arange(100), np.flatnonzero(outcomes)[:4])
    scores = lambda rows: lambda w: (expit(rows @ w) - outcomes) @ rows
    assert root(scores(rows), np.zeros(4)).success
    assert not root(scores(np.c_[rows, group != is_reference]), np.zeros(5)).success


@NAMED
@pytest.mark.parametrize("power", [1, 2, 3])
def test_the_level_side_of_a_hinge_is_a_root(power, jac):
    result = root(lambda x: np.maximum(4 - x, 0) ** power, [0.5], jac=jac)
    assert result.success
    assert result.x[0] > 3.999


@pytest.mark.parametrize("start", [5.0, 40.0, 100.0])
def test_single_precision_reaches_a_root_far_below_its_start(start):
    def colebrook(x):
        root_f = np.sqrt(np.array([float(x[0])], np.float32))
        return 1 / root_f + 2 * np.log10(1e-4 / 3.7 + 2.51e-5 / root_f)

    result = root(colebrook, [start])
    assert result.success
    assert result.x == pytest.approx([0.0185139], rel=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_a_complementarity_problem_may_have_both_sides_zero(seed):
    random = np.random.default_rng(seed)
    factor, signed = random.normal(size=(8, 8)), random.normal(size=8)
    matrix, answer = factor @ factor.T + np.eye(8), np.maximum(signed, 0)
    slack = np.where(answer > 0, 0, np.maximum(random.normal(size=8), 0))
    result = root(lambda x: np.minimum(x, matrix @ (x - answer) + slack), np.ones(8))
    assert result.success
    assert result.x == pytest.approx(answer, abs=1e-7)


@pytest.mark.parametrize("seed", range(6))
def test_the_score_of_separated_survival_times_has_no_root(seed):
    """The treated all fail first, so Cox's partial likelihood rises with their effect for ever."""
    random = np.random.default_rng(seed)
    x = np.c_[np.arange(20) < 5, random.normal(size=20)]
    at_risk = np.triu(np.ones((20, 20)))

    def score(p):
        hazards = at_risk * np.exp(x @ p)
        return np.sum(x - hazards @ x / hazards.sum(axis=1, keepdims=True), axis=0)

    assert not root(score, random.normal(0, 0.2, 2)).success


@pytest.mark.parametrize("seed", range(6))
def test_noise_that_running_off_has_made_excuses_nothing(seed):
    """The score of a negative binomial, for counts that vary less than Poisson's."""
    counts = np.random.default_rng(seed).binomial(10, 0.5, 200)

    def score(p):
        mean, r = np.exp(p)
        excess = (counts - mean) / (r + mean)
        by_r = digamma(counts + r) - digamma(r) + np.log(r / (r + mean)) - excess
        return r * np.array([excess.sum(), by_r.sum()])

    assert not root(score, [1.0, 1.0]).success


@NAMED
@pytest.mark.parametrize(("level", "noise"), [(1e-12, 0.0), (1e-30, 0.0), (1e-12, 1e-18)])
def test_a_root_far_down_a_tail_is_one(jac, level, noise):
    random = np.random.default_rng(0)
    result = root(lambda x: np.exp(x) - level + noise * random.normal(), [0.0], jac=jac)
    assert result.success
    assert result.x == pytest.approx(np.log(level), abs=1e-4)


@pytest.mark.parametrize("floor", [0.0, -0.5])
@pytest.mark.parametrize("start", [20.0, 30.0])
def test_a_root_at_or_before_level_ground_is_one(floor, start):
    assert root(lambda x: np.maximum(np.exp(x) - 2, floor), [start]).success


def test_noise_that_grows_with_the_terms_is_no_lost_digits():
    random = np.random.default_rng(0)
    noisy = lambda x: x**3 * (1 + 1e-3 * random.normal()) - 1e9
    result = root(noisy, [1.0], jac=lambda x: np.diag(3 * x**2))
    assert result.success
    assert result.x == pytest.approx(1e3, rel=1e-2)
