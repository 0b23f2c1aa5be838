"""A function may fail in any way at the distant points that the library chooses."""

import numpy as np
import pytest

import osculate
from osculate import Reason

T = np.linspace(0, 5, 30)


class Spent(Exception):
    pass


def test_a_fit_on_a_plateau_survives_errors_far_away():
    calls = []

    def model(t, top, half):
        calls.append(float(half))
        if half < 10:
            raise IndexError("The integrator gave no points.")
        return top * t / (half + t)

    with pytest.raises(osculate.FitError) as caught:
        osculate.curve_fit(model, T, 2 * T + 0.05 * T**2, [100, 50], bounds=(0, np.inf))
    assert caught.value.reason == Reason.PLATEAU
    assert min(calls) < 10


@pytest.mark.parametrize("constraints", [(), {"type": "ineq", "fun": lambda x: 9 - x[0]}])
def test_a_level_valley_may_end_in_any_error(constraints):
    def cost(x):
        if abs(x[0] - x[1]) > 0.2:
            raise KeyError("No such entry in the table.")
        return np.cosh(x[0] + x[1] - 2)

    result = osculate.minimize(cost, [0.99, 0.99], jac="2-point", constraints=constraints)
    assert result.success
    assert result.x.sum() == pytest.approx(2, abs=1e-4)


@pytest.mark.parametrize("solve", [osculate.minimize, osculate.least_squares])
def test_the_callers_own_limit_is_never_taken_for_a_wall(solve):
    def run(limit):
        calls = []

        def fun(x):
            calls.append(1)
            if len(calls) > limit:
                raise Spent
            return np.cosh(x[0] + x[1] - 2)

        solve(fun, [0.5, 0.7], jac="2-point")
        return len(calls)

    for limit in range(0, run(np.inf), 7):
        with pytest.raises(Spent):
            run(limit)
