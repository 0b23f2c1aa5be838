"""`curve_fit` reaches NIST's certified values and standard errors, with no options."""

import numpy as np
import pytest
from nist import REGRESSIONS

from osculate import curve_fit

pytestmark = pytest.mark.parametrize("name", REGRESSIONS)


def assert_certified_squares(squares, data, accuracy=1e-8):
    # Parameters of 11 digits fix the fitted values no better, which matters for Lanczos1.
    floor = np.sum((1e-10 * data.y) ** 2)
    assert squares == pytest.approx(data.squares, rel=accuracy, abs=floor)


def test_the_models_and_data_give_the_certified_sum_of_squares(name):
    data = REGRESSIONS[name]
    assert_certified_squares(np.sum((data.model(data.x, *data.values) - data.y) ** 2), data)


@pytest.mark.parametrize("start", ["far", "near"])
@pytest.mark.parametrize(
    ("jac", "value_digits", "error_digits"),
    [(None, 6, 4), ("2-point", 4, 2)],
    ids=["traced", "black box"],
)
def test_certified_values_and_errors(name, start, jac, value_digits, error_digits):
    data = REGRESSIONS[name]
    fit = curve_fit(data.model, data.x, data.y, data.starts[start], jac=jac)
    assert (fit.derivatives == "tape") == (jac is None)
    # Where residuals are tiny, rounding in the differences decides the eighth digit.
    assert_certified_squares(fit.chi_squared, data, 1e-7 if jac else 1e-8)
    is_swapped = name == "MGH17" and fit.x[3] > fit.x[4]  # Its two exponentials are exchangeable.
    order = [0, 2, 1, 4, 3] if is_swapped else slice(None)
    np.testing.assert_allclose(fit.x[order], data.values, rtol=10.0**-value_digits)
    errors = np.array(list(fit.stderr.values()))[order]
    if name == "Lanczos1":  # Its residuals are near rounding, so their size has only two digits.
        errors *= np.sqrt(data.squares / fit.chi_squared)
    np.testing.assert_allclose(errors, data.errors, rtol=10.0**-error_digits)


def test_no_start_is_needed(name):
    data = REGRESSIONS[name]
    assert_certified_squares(curve_fit(data.model, data.x, data.y).chi_squared, data)
