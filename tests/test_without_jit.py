"""With NUMBA_DISABLE_JIT=1. Numba reads it once, so the checks run in a process of their own."""

import os
import subprocess
import sys

import numpy as np
import scipy.sparse
from scipy import special
from scipy.optimize import rosen, rosen_der, rosen_hess

from osculate import curve_fit, fit_many, least_squares, minimize

T = np.linspace(0, 4, 25)
decay = lambda t, a, rate: a * np.exp(-rate * t)


def check_minimize():
    for method in ("bfgs", "lbfgs", "newton", "hessian-free"):
        given = {"hess": rosen_hess} if method == "newton" else {}
        result = minimize(rosen, [-1.2, 1, 0.5], jac=rosen_der, method=method, **given)
        assert result.success is True
        np.testing.assert_allclose(result.x, 1, atol=1e-4)
    result = minimize(rosen, [0.0, 0.0], bounds=[(None, 0.5), (None, None)])
    np.testing.assert_allclose(result.x, [0.5, 0.25], atol=1e-5)


def check_least_squares():
    for options in ({}, {"jac": "2-point"}, {"loss": "cauchy"}, {"method": "dogleg"}):
        result = least_squares(lambda p: decay(T, *p) - decay(T, 3, 0.7), [0.0, 1.0], **options)
        np.testing.assert_allclose(result.x, [3, 0.7], rtol=1e-6)
    chain = lambda x: np.append(x[1:] ** 3 - x[:-1], x[0] - 1)
    pattern = scipy.sparse.vstack([np.eye(29, 30) + np.eye(29, 30, 1), scipy.sparse.eye(1, 30)])
    result = least_squares(chain, np.full(30, 2.0), jac_sparsity=pattern)
    np.testing.assert_allclose(result.x, 1, rtol=1e-6)


def check_fits():
    fit = curve_fit("a*x + b", [0, 1, 2, 3], [0, 1, 1, 2])
    np.testing.assert_allclose([fit.params["a"], fit.stderr["a"]], [0.6, 0.02**0.5])
    low, high = fit.interval("a", 0.95)
    np.testing.assert_allclose(high - low, 2 * special.stdtrit(2, 0.975) * 0.02**0.5, rtol=1e-5)
    truths = np.linspace([1, 0.5], [2, 1], 70)
    fits = fit_many(decay, T[::4], [decay(T[::4], *one) for one in truths], [1, 1], workers=2)
    np.testing.assert_allclose(fits.x, truths, rtol=1e-8)


def check_functions():
    functions = np.sin, np.cos, np.tanh, np.log1p, np.sqrt, special.erf, special.j0, special.gammaln
    for function in (*functions, lambda x: np.log(1 + x), lambda x: T**x):
        shift = 1.0 if function is special.gammaln else 0.0
        model = lambda k, f=function, shift=shift: f(k * T + shift)
        result = least_squares(lambda p, model=model: model(p[0]) - model(0.5), [0.45])
        assert result.derivatives == "tape"
        np.testing.assert_allclose(result.x, 0.5, rtol=1e-9)


def test_every_front_door_works_with_compilation_turned_off(tmp_path):
    settings = os.environ | {"NUMBA_DISABLE_JIT": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-W", "error::RuntimeWarning", __file__]
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")
    assert list(tmp_path.iterdir()) == []


if __name__ == "__main__":
    for check in (check_minimize, check_least_squares, check_fits, check_functions):
        check()
