"""A front door loads only the code that it needs."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys, osculate
both = lambda x: (x @ x, 2 * x)
assert osculate.minimize(both, [0.0, 3.0], jac=True, callback=lambda x: None).success
print(*sys.modules)
"""


def test_minimize_with_a_gradient_imports_neither_the_tape_nor_least_squares():
    loaded = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split()
    assert "osculate.solvers.minimize" in loaded
    unwanted = ("osculate.tape", "osculate.solvers.squares", "osculate.problems.squares")
    assert [name for name in loaded if name.startswith(unwanted)] == []


FIT = """
import sys, numpy as np, osculate
t = np.linspace(0, 5, 50)
fit = osculate.curve_fit(lambda t, a, k: a * np.exp(-k * t), t, np.exp(-t) + t % 0.01, [2, 2])
assert fit.derivatives == "tape" and "Converged" in str(fit)
"""
COMMAND = """
import sys
from osculate.cli.main import main
assert main(["fit", sys.argv[1], "y ~ a*exp(-k*t)"]) == 0
"""


@pytest.mark.parametrize("script", [FIT, COMMAND], ids=["curve_fit", "command"])
def test_a_plain_fit_imports_none_of_scipys_large_packages(script, tmp_path):
    (file := tmp_path / "decay.csv").write_text("t,y\n0,8.1\n1,3.9\n2,2.1\n3,0.9\n4,0.5\n5,0.3\n")
    command = [sys.executable, "-c", script + "print(*sys.modules)", file]
    loaded = set(subprocess.check_output(command, text=True).split())
    unwanted = {
        "scipy.optimize",
        "scipy.special",
        "scipy.sparse",
        "duckdb",
        "osculate.api.minimize",
    }
    assert not loaded & unwanted


LAZY_SCIPY = """
import numpy as np, scipy, osculate
data = np.linspace(-1, 2, 30)
result = osculate.minimize(lambda x: -scipy.stats.norm.logpdf(data, x[0], x[1]).sum(), [0.3, 1.2])
assert result.derivatives == "tape", result.untraced
np.testing.assert_allclose(result.x, [data.mean(), data.std()], 1e-6)
"""


def test_a_part_of_scipy_that_is_not_yet_loaded_is_traced_at_the_first_call():
    subprocess.run([sys.executable, "-c", LAZY_SCIPY], check=True)
