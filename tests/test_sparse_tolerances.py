"""A step that is short only because JᵀJ hides the way down does not pass the caller's tests."""

import numpy as np
import pytest
import scipy.sparse

from osculate import least_squares


@pytest.mark.parametrize("given", ["jac", "jac_sparsity"])
@pytest.mark.parametrize(("weight", "start"), [(1e8, 0.0), (1e10, 1.0)])
@pytest.mark.parametrize(
    "options", [{"ftol": 1e-8}, {"xtol": 1e-6}, {"ftol": 1e-3, "xtol": 1e-3}], ids=str
)
def test_a_stiff_penalty_on_curvature_gives_a_line(given, weight, start, options):
    t = np.linspace(0, 1, 60)
    data = 1 + 2 * t + np.sin(9 * t) + 0.1 * np.random.default_rng(0).normal(size=60)
    design = scipy.sparse.csr_array(np.vstack([np.eye(60), weight * np.diff(np.eye(60), 2, 0)]))
    target = np.append(data, np.zeros(58))
    derivative = {given: (lambda x: design) if given == "jac" else design}
    result = least_squares(
        lambda x: design @ x - target, np.full(60, start), **derivative, **options
    )
    assert result.success
    np.testing.assert_allclose(result.x, np.polyval(np.polyfit(t, data, 1), t), atol=0.02)
