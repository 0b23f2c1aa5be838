"""Under constraints too, a redundancy is no way to run off, and a tail is no minimum."""

import numpy as np
import pytest
from scipy.special import gammaln, logsumexp

import osculate

ON_A_CIRCLE = {"type": "eq", "fun": lambda x: 1 - x[-1] ** 2 - x[-2] ** 2}


@pytest.mark.parametrize("seed", range(8))
def test_a_freedom_that_the_constraints_leave_is_not_followed(seed):
    """A softmax ignores a shift of its intercepts and one of its slopes. One sum fixes only one."""
    random = np.random.default_rng(seed)
    features = np.c_[np.ones(90), random.normal(size=90)]
    scores = features @ random.normal(0, 2, (2, 3)) + random.gumbel(size=(90, 3))
    labels = np.eye(3)[scores.argmax(axis=1)]
    labels[:6], features[:6, 1] = np.tile(np.eye(3), (2, 1)), np.repeat([-1, 1], 3)  # They overlap.

    def cost(p):
        scores = features @ p.reshape(2, 3)
        return np.sum(logsumexp(scores, axis=1)) - np.sum(labels * scores)

    start = random.normal(0, 0.1, 6)
    result = osculate.minimize(cost, start, constraints={"type": "eq", "fun": np.sum})
    assert result.success
    assert result.fun == pytest.approx(osculate.minimize(cost, start).fun, rel=1e-9)
    assert abs(result.x).max() < 1e3


@pytest.mark.parametrize("seed", range(6))
def test_tails_lighter_than_normal_have_no_degrees_of_freedom(seed):
    """Far out, the rounding of the gamma functions fakes a curvature."""
    random = np.random.default_rng(seed)
    sample = random.uniform(-1, 1, 100)

    def cost(p):
        freedom, z = np.exp(p[2]), (sample - p[0]) * np.exp(-p[1])
        constant = gammaln((freedom + 1) / 2) - gammaln(freedom / 2) - p[2] / 2 - p[1]
        return p[3] + p[4] - np.sum(constant - (freedom + 1) / 2 * np.log(1 + z * z / freedom))

    start = np.append(random.normal(0, 0.5, 3), [1, 0])
    assert not osculate.minimize(cost, start, constraints=ON_A_CIRCLE).success


@pytest.mark.parametrize("seed", range(6))
def test_a_row_of_no_counts_has_no_effect_size(seed):
    random = np.random.default_rng(seed)
    counts = random.poisson(8, (3, 4)) * np.array([[0], [1], [1]])

    def cost_and_gradient(p):
        means = np.exp(logarithms := p[:3, None] + p[3:7])
        excess = means - counts
        cost = np.sum(means - counts * logarithms) + p[7] + p[8]
        return cost, np.r_[excess.sum(axis=1), excess.sum(axis=0), 1, 1]

    start = np.append(random.normal(0, 0.3, 7), [1, 0])
    assert not osculate.minimize(
        cost_and_gradient, start, jac=True, constraints=ON_A_CIRCLE
    ).success


@pytest.mark.parametrize("budget", [1e2, 1e4, 1e6])
@pytest.mark.parametrize("start", [[1, 2, 1], [2, 5, 3]])
def test_redundant_variables_that_a_constraint_takes_far_are_no_plateau(budget, start):
    spent = {"type": "eq", "fun": lambda x: x.sum() - budget}
    result = osculate.minimize(lambda x: -np.log((x[0] + x[1]) * x[2]), start, constraints=spent)
    assert result.success
    assert result.x[2] == pytest.approx(budget / 2)


@pytest.mark.parametrize("radius", [1.0, 10.0, 1e4])
def test_an_unused_variable_of_a_black_box_is_no_plateau(radius):
    disc = {"type": "ineq", "fun": lambda x: radius**2 - x[0] ** 2 - x[1] ** 2}
    result = osculate.minimize(
        lambda x: x[0] + x[1], [0.1, 0.2, 1], jac="2-point", constraints=disc
    )
    assert result.success
    assert result.fun == pytest.approx(-(2**0.5) * radius)
