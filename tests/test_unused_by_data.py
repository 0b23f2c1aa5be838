"""A parameter that the data cut off is undetermined, and no sign of a plateau."""

import numpy as np
import pytest
from scipy.optimize import OptimizeWarning

from osculate import FitError, curve_fit, least_squares

T = np.linspace(1, 4, 12)
GROUPS = 2 * (np.arange(12) % 2)  # Group 1 is empty.
DESIGN = np.eye(3)[GROUPS] * T[:, None]
Y = DESIGN @ [1.0, 0.0, 2.0] + 0.01 * np.cos(7 * T)

MODELS = {
    "products": lambda t, a, b, c: a * DESIGN[:, 0] + DESIGN[:, 1] * b + c * DESIGN[:, 2],
    "quotient": lambda t, a, b, c: a * DESIGN[:, 0] + DESIGN[:, 1] / b + c * DESIGN[:, 2],
    "matrix": lambda t, a, b, c: DESIGN @ np.array([a, b, c]),
    "matrix on the right": lambda t, a, b, c: np.array([a, b, c]) @ DESIGN.T,
    "index": lambda t, a, b, c: np.array([a, b, c])[GROUPS] * t,
    "where": lambda t, a, b, c: np.where(GROUPS == 1, b, np.where(GROUPS == 0, a, c)) * t,
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_an_empty_group_has_an_infinite_error(model):
    with pytest.warns(OptimizeWarning, match="determine b"):
        fit = curve_fit(model, T, Y, [3, 3, 3])
    assert fit.derivatives == "tape"
    assert fit.x[::2] == pytest.approx(np.linalg.lstsq(DESIGN, Y)[0][::2])
    assert fit.stderr["b"] == np.inf


@pytest.mark.parametrize("size", [5, 60])
def test_a_column_of_zeros_in_a_nonlinear_model(size):
    random = np.random.default_rng(size)
    design = random.normal(size=(3 * size, size)) / size * (np.arange(size) != 1)
    seen = np.exp(design @ random.normal(size=size)) + random.normal(0, 0.01, 3 * size)
    assert least_squares(lambda x: np.exp(design @ x) - seen, np.zeros(size)).success


def test_a_term_that_only_underflows_is_still_a_plateau():
    def model(t, a, b, c):
        return (DESIGN @ np.array([a, 0 * a, c])) + (GROUPS == 0) * np.exp(-((t + 1e3 + b**2) ** 2))

    with pytest.raises(FitError, match="plateau"):
        curve_fit(model, T, Y, [3, 3, 3])
