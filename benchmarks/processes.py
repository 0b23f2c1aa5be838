"""Whole processes, from start to answer (memory is not measured)"""

import compileall
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import osculate
from benchmarks.timing import Race

MINIMIZE = (
    "import {} as lib; print(lib.minimize(lambda x: (x[0] - 2) ** 2 + x[1] ** 2, [0, 1]).x[0])"
)
FIT = """import sys, numpy as np, {} as lib
t, y = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1).T
print(lib.curve_fit(lambda t, a, tau, c: a * np.exp(-t / tau) + c, t, y, [1, 1, 0])[0][1])"""
# Results are SciPy's, and kernels are Numba's.
IMPORTS = "import numba, numpy as np, scipy.optimize, sys; print(0)"
READ = '; np.loadtxt(sys.argv[1], delimiter=",", skiprows=1)'


def python(*arguments: Any) -> Any:
    return json.loads(subprocess.check_output([sys.executable, *arguments]))


def races() -> Iterator[Race]:
    compileall.compile_dir(osculate.__path__[0], quiet=1)  # As an installation does.
    is_two = lambda answer: abs(answer - 2) < 0.05
    ours, peer = (partial(python, "-c", MINIMIZE.format(n)) for n in ("osculate", "scipy.optimize"))
    yield Race(
        "import and `minimize`", ours, {"SciPy": [peer]}, is_two, partial(python, "-c", IMPORTS)
    )
    with tempfile.TemporaryDirectory() as folder:
        for rows in (100, 10**6):
            t, file = np.linspace(0, 10, rows), Path(folder, "decay.csv")
            y = 3 * np.exp(-t / 2) + 1 + 0.01 * np.random.default_rng(0).normal(size=rows)
            np.savetxt(file, np.column_stack([t, y]), "%.9g", ",", header="t,y", comments="")
            ours, peer = (
                partial(python, "-c", FIT.format(n), file) for n in ("osculate", "scipy.optimize")
            )
            peers = {"a SciPy script": [peer]}
            least = partial(python, "-c", IMPORTS + READ, file)
            yield Race(f"import, read and `curve_fit`: {rows:,} rows", ours, peers, is_two, least)
            command = partial(
                python, "-m", "osculate", "fit", file, "y ~ a*exp(-t/tau) + c", "--json"
            )
            name = f"`osculate fit`, with no start: {rows:,} rows"
            yield Race(
                name, lambda command=command: command()["params"]["tau"], peers, is_two, least
            )
