"""Labels, dates, masks and units: data reach the model whole, or are refused."""

import numpy as np
import pandas as pd
import pint
import pytest
import xarray as xr
from astropy import units
from astropy.utils.masked import Masked
from scipy.sparse import csr_array

from osculate import FitError, curve_fit, fit_many, least_squares, minimize

T = np.linspace(0, 5, 40)
START = [1, 2]
WILD = np.isin(np.arange(40), [0, 3, 17])


def decay(t, a, k):
    return a * np.exp(-k * t)


Y = decay(T, 3, 1) + 0.01 * np.sin(9 * T)
DAYS = pd.date_range("2020", periods=40)


@pytest.mark.parametrize("jac", [None, "2-point"])
@pytest.mark.parametrize(
    ("x", "feature"),
    [
        (pd.Series(T**2, index=range(139, 99, -1)), lambda x: x.shift(1, fill_value=0.0)),
        (pd.Series(T**2), lambda x: x.rolling(3, min_periods=1).std().fillna(0)),
        (pd.Series(T**2), lambda x: x / x.std()),  # NumPy's has another divisor.
        (pd.Series(DAYS), lambda x: x.dt.day_of_week),
        (DAYS, lambda x: x.day_of_year.to_numpy()),
        (DAYS.tz_localize("UTC"), lambda x: (x - x[0]) / pd.Timedelta("1h")),
        (DAYS.to_numpy(), lambda x: (x - x[0]) / np.timedelta64(1, "D")),
        (xr.DataArray(DAYS, dims="time"), lambda x: x.dt.day),
        (xr.DataArray(T, {"z": T**3}), lambda x: x * x.z),
    ],
)
def test_labelled_data_reach_the_model(x, feature, jac):
    model = lambda x, a, b: a * feature(x) + b
    y = np.asarray(model(x, 0.3, 0.5))
    fit = curve_fit(model, x, y, [1, 1], jac=jac)
    assert fit.x == pytest.approx([0.3, 0.5])
    assert fit.predict(x).value == pytest.approx(y)
    assert fit_many(model, x, [y, 2 * y], [1, 1], jac=jac).x[1] == pytest.approx([0.6, 1])


def test_series_are_aligned_by_their_index():
    x = pd.Series(T)
    other = pd.Series(np.cos(T))[::-1]
    fit = curve_fit(lambda x, a, b: a * x + b * other, x, 2 * T + 3 * np.cos(T), [1, 1])
    assert fit.x == pytest.approx([2, 3])


def test_a_model_cannot_change_a_series():
    def model(t, a, k):
        t *= 2
        return decay(t, a, k)

    x = pd.Series(T.copy())
    assert curve_fit(model, x, decay(T, 3, 1), START).x == pytest.approx([3, 0.5])
    np.testing.assert_array_equal(x, T)


def test_axes_of_an_xarray_are_matched_by_name():
    grid = xr.Dataset(coords={"u": T[:5], "v": T[:5] ** 2})
    model = lambda grid, a, b: a * grid.u + b * grid.v
    assert curve_fit(model, grid, model(grid, 2, 3).T, [1, 1]).x == pytest.approx([2, 3])


@pytest.mark.parametrize("mask", [np.ma.array, Masked])
@pytest.mark.parametrize("form", [None, "2-point", np.asarray, csr_array])
def test_masked_residuals_are_left_out(mask, form):
    data = mask(np.where(WILD, 900, Y), mask=WILD)
    slopes = lambda p: form(np.c_[decay(T, 1, p[1]), -T * decay(T, *p)])
    result = least_squares(lambda p: decay(T, *p) - data, START, slopes if callable(form) else form)
    assert result.success
    assert result.x == pytest.approx(curve_fit(decay, T[~WILD], Y[~WILD], START).x, rel=1e-5)
    assert not result.fun[WILD].any()


def test_a_run_gains_nothing_by_making_points_invalid():
    result = least_squares(lambda p: np.ma.log(T + p[0]) - np.log(T + 0.01), [5.0])
    assert result.x == pytest.approx([0.01])
    assert minimize(lambda x: np.ma.sqrt(x[0]) + 1 / x[0], [30.0]).x == pytest.approx(
        [4 ** (1 / 3)]
    )
    with pytest.raises(ValueError, match="masked at `x0`"):
        least_squares(lambda p: np.ma.log(T + p[0]) - np.log(T + 2), [-1.0])


def test_masks_in_a_fit():
    data = np.ma.array(np.where(WILD, 900, Y), mask=WILD)
    expected = curve_fit(decay, T[~WILD], Y[~WILD], START).x
    assert fit_many(decay, T, [data, data], START, nan_policy="omit").x[1] == pytest.approx(
        expected
    )
    with pytest.raises(ValueError, match="sigma"):
        curve_fit(decay, T, Y, START, sigma=np.ma.array(1 + T, mask=WILD))
    with pytest.raises(FitError, match="masked"):
        curve_fit(lambda t, a: a * data, T, Y, [1])


@pytest.mark.parametrize("volt", [units.V, pint.UnitRegistry().V], ids=["astropy", "pint"])
@pytest.mark.parametrize(
    "call",
    [
        lambda volt: curve_fit(decay, T, Y * volt, START),
        lambda volt: curve_fit(decay, T, Y, START, sigma=0.1 * volt),
        lambda volt: curve_fit(decay, T, Y, [1 * volt, 2]),
        lambda volt: curve_fit(lambda t, a: a * t, T * volt, Y, [1]),
        lambda volt: curve_fit("a*x", T * volt, Y),
        lambda volt: fit_many(decay, T, np.array([Y, Y]) * volt, START),
        lambda volt: fit_many(decay, T, [Y * volt, Y * volt], START),
        lambda volt: fit_many(decay, T, [Y, Y], START, sigma=(1 + T) * volt),
        lambda volt: fit_many(lambda t, a: a * t, T * volt, [Y, Y], [1]),
        lambda volt: least_squares(lambda p: (decay(T, *p) - Y) * volt, START),
    ],
)
def test_units_are_never_dropped(call, volt):
    with pytest.raises(ValueError, match="has units"):
        call(volt)


def test_units_that_cancel_are_converted():
    model = lambda t, a, k: a * np.exp(-k * t / units.s)
    fit = curve_fit(model, 1e3 * T * units.ms, 100 * Y * units.percent, START)
    assert fit.x == pytest.approx(curve_fit(decay, T, Y, START).x, rel=1e-6)


def test_times_are_not_read_as_counts_of_ticks():
    with pytest.raises(ValueError, match="divide times by a unit"):
        curve_fit("y ~ a*t", {"t": DAYS, "y": Y})
    with pytest.raises(ValueError, match="divide times by a unit"):
        curve_fit(decay, T, DAYS - DAYS[0], START)


def test_units_in_the_attributes_of_an_xarray_must_match():
    y, sigma = (xr.DataArray(one, attrs={"units": u}) for one, u in ((Y, "V"), (1 + T, "mV")))
    with pytest.raises(ValueError, match="V and mV"):
        curve_fit(decay, T, y, START, sigma)
