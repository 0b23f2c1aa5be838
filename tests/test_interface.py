"""SciPy's conventions, and clear errors for bad input."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.optimize
from objectives import ROSENBROCK, bowl
from scipy.optimize import rosen, rosen_der, rosen_hess

import osculate
from osculate import Reason, minimize

START = ROSENBROCK.start


@pytest.mark.parametrize(
    "name",
    ["BFGS", "L-BFGS-B", "CG", "Newton-CG", "TNC", "SLSQP", "dogleg", "trust-exact", "trust-ncg"],
)
def test_scipys_method_names_work(name):
    result = minimize(rosen, START, method=name, jac=rosen_der, hess=rosen_hess)
    assert isinstance(result, scipy.optimize.OptimizeResult)
    assert result.status == 0
    np.testing.assert_allclose(result.x, 1, rtol=1e-6)


@pytest.mark.parametrize("gtol", [1e-1, 1e-11])
def test_a_given_tolerance_means_what_it_does_in_scipy(gtol):
    case = bowl()
    result = minimize(case.fun, case.start, jac=case.jac, tol=gtol, history=True)
    slopes = [abs(state.jac).max() for state in result.history]
    assert result.success
    assert slopes[-1] <= gtol < min(slopes[:-1])


def test_slsqps_ftol_is_absolute():
    result = minimize(lambda x: rosen(x) + 1e5, START, method="SLSQP", ftol=1e-6)
    np.testing.assert_allclose(result.x, 1, rtol=1e-2)


def test_a_bounded_run_offers_scipys_operator():
    inverse = minimize(rosen, START, bounds=[(np.array([-2]), np.array([2]))] * 2).hess_inv
    np.testing.assert_allclose(inverse.todense(), np.linalg.inv(rosen_hess(np.ones(2))), rtol=0.3)


def test_both_forms_of_callback_can_stop_the_run():
    seen = []

    def by_result(intermediate_result):
        seen.append(intermediate_result.fun)
        if len(seen) == 3:
            raise StopIteration

    result = minimize(rosen, START, callback=by_result)
    assert (result.reason, result.status, result.nit) == (Reason.STOPPED, 99, 3)
    assert result.fun == seen[-1]
    points = []
    result = minimize(rosen, START, callback=points.append, return_all=True)
    np.testing.assert_array_equal(points, result.allvecs[1:])


def test_our_methods_serve_scipy_and_its_clients():
    result = scipy.optimize.minimize(
        rosen, START, method=osculate.methods.lbfgs, bounds=[(-2, 0.5)] * 2
    )
    np.testing.assert_allclose(result.x, [0.5, 0.25], rtol=1e-6)
    wells = lambda x: (x[0] ** 2 - 1) ** 2 + 0.3 * x[0]
    local = {"method": osculate.methods.auto}
    assert (
        scipy.optimize.basinhopping(wells, [1], 10, stepsize=2, minimizer_kwargs=local, seed=0).x
        < -1
    )


def test_a_matrix_keeps_its_shape_and_args_are_passed():
    best = np.arange(6.0).reshape(2, 3)
    fun, jac = (lambda x, to: np.sum((x - to) ** 2)), (lambda x, to: 2 * (x - to))
    for given in (jac, None):
        result = minimize(fun, np.ones((2, 3), order="F"), best, jac=given)
        np.testing.assert_allclose(result.x, best, atol=1e-7)


def test_buffers_may_be_reused_and_the_start_is_not_changed():
    buffer, start = np.empty(2), START.copy()

    def both(x):
        value, buffer[:] = rosen(x), rosen_der(x)
        x[:] = np.nan
        return value, buffer

    np.testing.assert_allclose(minimize(both, start, jac=True).x, 1, rtol=1e-6)
    np.testing.assert_array_equal(start, START)


@pytest.mark.parametrize("method", ["bfgs", "lbfgs", "newton"])
def test_results_pickle_and_print(method):
    result = minimize(lambda x: rosen(x), START, method=method)
    copy = pickle.loads(pickle.dumps(result))
    assert repr(copy) == repr(result)
    assert repr(result).startswith(f"{method}: converged.")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"x0": [1, np.nan]}, r"x0\[1\] is nan"),
        ({"x0": []}, "empty"),
        ({"x0": [1j, 2]}, "real numbers"),
        ({"method": "bgfs"}, "Did you mean 'bfgs'"),
        ({"method": "Nelder-Mead"}, "scipy.optimize"),
        ({"bounds": [(0, 1), (3, 2)]}, r"x\[1\]"),
        ({"bounds": [(0, 1)] * 3}, "3 entries for 2 variables"),
        ({"jac": lambda x: np.ones(3)}, r"shape \(3,\)"),
        ({"jac": True}, "value, gradient"),
        ({"jac": rosen_der, "hess": lambda x: np.eye(3)}, r"shape \(2, 2\)"),
        ({"fun": lambda x: x}, "least_squares"),
        ({"maxiter": -1}, "maxiter"),
        ({"x0": np.ones(10**6), "method": "bfgs"}, "GB of memory"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(given, message):
    with pytest.raises(ValueError, match=message):
        minimize(**{"fun": rosen, "x0": START} | given)


def test_unknown_options_are_not_ignored():
    with pytest.warns(scipy.optimize.OptimizeWarning, match="maxitr"):
        minimize(rosen, START, options={"maxitr": 3})
    with pytest.warns(scipy.optimize.OptimizeWarning, match="`formula` has no effect on 'lbfgs'"):
        minimize(rosen, START, method="lbfgs", formula="polak-ribiere")
    with pytest.raises(TypeError, match="Did you mean 'maxiter'"):
        minimize(rosen, START, maxitr=3)


def test_importing_loads_no_optional_library():
    heavy = {"torch", "jax", "matplotlib", "dask", "duckdb", "pandas", "autograd"}
    code = f"import sys, osculate; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("jac", [None, rosen_der])
@pytest.mark.parametrize(
    "options",
    [
        {"method": "bfgs", "maxcor": 3},
        {"options": {"no_such_option": 1}},
        {"maxiter": 1, "disp": True},
        {"method": "bfgs", "constraints": {"type": "ineq", "fun": lambda x: 5 - x[0]}},
    ],
)
def test_a_warning_points_at_the_caller(options, jac):
    with pytest.warns((scipy.optimize.OptimizeWarning, RuntimeWarning)) as caught:
        minimize(
            lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, [-1.2, 1], jac=jac, **options
        )
    assert {one.filename for one in caught} == {__file__}


def test_a_warning_through_scipy_points_at_the_caller():
    with pytest.warns(scipy.optimize.OptimizeWarning) as caught:
        scipy.optimize.minimize(rosen, START, method=osculate.methods.bfgs, options={"maxcor": 3})
    assert {one.filename for one in caught} == {__file__}


def test_sqp_is_a_method_for_scipy():
    total = {"type": "eq", "fun": lambda x: x.sum() - 2}
    method = osculate.methods.sqp
    result = scipy.optimize.minimize(lambda x: x @ x, [3, 0], method=method, constraints=total)
    assert (result.method, result.x) == ("sqp", pytest.approx([1, 1]))
