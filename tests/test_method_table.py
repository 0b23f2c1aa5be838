"""What follows from each entry in the table of methods."""

import numpy as np
import pytest
from scipy.optimize import OptimizeWarning

import osculate
from osculate.api.assembly import METHOD_OPTIONS, METHODS

GOAL = np.array([1.0, -2.0])


def bowl(x):
    return np.cosh(x - GOAL).sum()


@pytest.mark.parametrize("name", METHODS)
def test_a_method_answers_to_its_name_its_aliases_and_its_callable(name):
    for given in (name, *METHODS[name].aliases, getattr(osculate.methods, name.replace("-", "_"))):
        result = osculate.minimize(bowl, [0.0, 0.0], method=given)
        assert result.method == name
        np.testing.assert_allclose(result.x, GOAL, atol=1e-5)


def test_methods_that_share_an_option_check_it_alike():
    assert all(method.options.items() <= METHOD_OPTIONS.items() for method in METHODS.values())


def test_an_option_of_another_method_warns_and_changes_nothing():
    with pytest.warns(OptimizeWarning, match="`subproblem` has no effect on 'newton'"):
        result = osculate.minimize(bowl, [0.0, 0.0], method="newton", subproblem="steihaug")
    assert result.nfev == osculate.minimize(bowl, [0.0, 0.0], method="newton").nfev
    np.testing.assert_allclose(result.x, GOAL, atol=1e-5)


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        ("bfgs", "c2", 1),
        ("bfgs", "update", "dfp"),
        ("lbfgs", "maxcor", np.inf),
        ("cg", "restart", 0),
        ("lm", "decrease", 1.5),
        ("lm", "increase", 1),
        ("lm", "damping", np.nan),
    ],
)
def test_a_bad_value_is_named(method, name, value):
    with pytest.raises(ValueError, match=name):
        osculate.minimize(bowl, [0.0, 0.0], method=method, **{name: value})
