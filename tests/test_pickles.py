"""Results as copies and pickles, and those that releases stored."""

import copy
import io
import pickle
import pickletools
import sys
import types
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import rosen, rosen_der

import osculate
from osculate import Reason, curve_fit, fit_many, least_squares, load_pickle, minimize

STORED = Path(__file__).parent / "stored"
T = np.linspace(0, 5, 20)
Y = 3 * np.exp(-T) + 0.01 * np.sin(9 * T)
FORMULA = "a*exp(-k*x)"
EVERY_FORMAT = pytest.mark.parametrize("version", [0, 1])


def decay(x, a, k):
    return a * np.exp(-k * x)


def stored(version, name):
    return load_pickle(STORED / f"pickles-{version}" / f"{name}.pickle")


def assert_whole(found, fit):
    assert found.params == pytest.approx(fit.params)
    assert found.stderr == pytest.approx(fit.stderr)
    assert found.interval("k") == pytest.approx(fit.interval("k"))
    assert np.array(found.predict().prediction) == pytest.approx(
        np.array(fit.predict().prediction), rel=1e-5
    )


@pytest.fixture
def lab_models(monkeypatch):
    module = types.ModuleType("lab_models")
    module.decay = types.FunctionType(decay.__code__, {"np": np, "__name__": "lab_models"})
    monkeypatch.setitem(sys.modules, "lab_models", module)
    return module


@EVERY_FORMAT
def test_stored_fits(version):
    fit = curve_fit(FORMULA, T, Y)
    assert_whole(stored(version, "formula_fit"), fit)
    assert_whole(pickle.loads(pickle.dumps(stored(version, "formula_fit"))), fit)
    assert stored(version, "lambda_fit").stderr == pytest.approx(fit.stderr)
    assert "Converged" in str(stored(version, "lambda_fit"))
    assert stored(version, "fits").params["a"] == pytest.approx([fit.x[0], 2 * fit.x[0]])


@EVERY_FORMAT
def test_stored_results(version):
    result, more = stored(version, "result"), stored(version, "assorted")
    assert result.reason is Reason.CONVERGED
    assert result.history[-1].x == pytest.approx([3, 1], abs=1e-5)
    for inverse in (result.hess_inv, more["bounded"].hess_inv):
        assert inverse * np.ones(2) == pytest.approx([0.5, 0.1], rel=0.2)
    assert more["squares"].jac[:, 0] == pytest.approx(decay(T, 1, more["squares"].x[1]))
    assert (type(more["error"]), more["error"].fit.reason) == (osculate.FitError, Reason.BUDGET)
    options = {"loss": "poisson", "bounds": {"k": (0, 9)}}
    assert_whole(more["counts"], curve_fit(FORMULA, T, np.round(10 * Y), [20, 1], **options))
    assert len(more["counts"]) == 5


@EVERY_FORMAT
def test_a_stored_fit_finds_its_model_or_does_without(version, request):
    fit, alone = curve_fit(decay, T, Y, [1, 1]), stored(version, "assorted")["named"]
    assert alone.params == pytest.approx(fit.params)
    with pytest.raises(ValueError, match="lab_models"):
        alone.predict(T)
    request.getfixturevalue("lab_models")
    assert_whole(stored(version, "assorted")["named"], fit)


def test_anything_else_that_is_missing_is_an_error(lab_models, monkeypatch):
    saved = pickle.dumps([1, lab_models.decay])
    monkeypatch.delitem(sys.modules, "lab_models")
    with pytest.raises(ImportError, match="lab_models"):
        load_pickle(io.BytesIO(saved))


def test_pickles_name_only_what_is_public():
    inverse = minimize(rosen, [0, 0], method="lbfgs", history=True)
    results = [inverse, inverse.hess_inv, minimize(rosen, [0, 0], bounds=[(0, 2)] * 2)]
    results += [curve_fit(FORMULA, T, Y, loss="huber"), fit_many(decay, T, [Y], [1, 1])]
    results += [least_squares(lambda p: decay(T, *p) - Y, [1, 1])]
    words = {word for _, word, _ in pickletools.genops(pickle.dumps(results)) if type(word) is str}
    assert {word for word in words if "osculate" in word} == {"osculate"}


def test_a_later_format_is_refused():
    kind, arguments, state = minimize(rosen, [0, 0]).__reduce__()
    with pytest.raises(ValueError, match="upgrade"):
        kind(*arguments).__setstate__(state | {"format_version": 2})


@pytest.mark.parametrize("size", [3, 30])
def test_the_inverse_hessian_survives(size):
    inverse = minimize(rosen, np.zeros(size), jac=rosen_der, method="lbfgs").hess_inv
    assert pickle.loads(pickle.dumps(inverse)).todense() == pytest.approx(inverse.todense())


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda fit: pickle.loads(pickle.dumps(fit)),
        lambda fit: pickle.loads(cloudpickle.dumps(fit)),
    ],
)
@pytest.mark.parametrize("model", [FORMULA, decay, lambda x, a, k: a / np.exp(k * x)])
@pytest.mark.parametrize("x", [T, pd.Series(T)])
def test_a_copy_can_do_everything(duplicate, model, x):
    fit = curve_fit(model, x, Y, [1, 1], sigma=1 + T, loss="soft_l1", f_scale=0.01)
    found = duplicate(fit)
    assert str(found) == str(fit)
    assert_whole(found, fit)


def test_a_deep_copy_has_its_own_data():
    x, y = T.copy(), Y.copy()
    found = copy.deepcopy(curve_fit(decay, x, y, [1, 1]))
    x[:] = y[:] = 0
    assert_whole(found, curve_fit(decay, T, Y, [1, 1]))


class Analysis:
    def __init__(self):
        self.fits = [curve_fit(self.model, T, Y, [1, 1]) for _ in range(3)]

    def model(self, x, a, k):
        return decay(x, a, k)


def test_a_model_may_hold_its_own_fits():
    assert_whole(pickle.loads(pickle.dumps(Analysis())).fits[1], curve_fit(decay, T, Y, [1, 1]))


def test_a_model_that_cannot_be_stored_leaves_the_numbers():
    model = partial(lambda x, a, k, source: decay(x, a, k), source=(k for k in range(3)))
    fit = curve_fit(model, T, Y, [1, 1])
    found = pickle.loads(pickle.dumps(fit))
    assert str(found) == str(fit)
    with pytest.raises(ValueError, match="pickled without its model"):
        found.predict(T)
