"""A front door loads only the code that it needs."""

import subprocess
import sys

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
