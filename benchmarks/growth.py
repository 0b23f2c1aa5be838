"""Print how time and memory grow with the size of the job: `python -m benchmarks.growth`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

import osculate
from benchmarks.fitting import START, noisy, ringing
from benchmarks.problems import Signal
from benchmarks.timing import Run, duration, peak_megabytes, timed


def cable(size: int) -> Run:
    """Find the heights of a cable's links from their stretches, and a noisy reading of each."""
    random = np.random.default_rng(0)
    heights = random.random(size)
    readings = lambda x: np.append(np.sinh(np.diff(x)), 0.1 * x)
    seen = readings(heights) + 0.01 * random.normal(size=2 * size - 1)
    links = scipy.sparse.diags_array([1.0, 1.0], offsets=[0, 1], shape=(size - 1, size))
    pattern = scipy.sparse.vstack([links, scipy.sparse.eye_array(size)])
    residuals = lambda x: readings(x) - seen
    return partial(osculate.least_squares, residuals, np.zeros(size), jac_sparsity=pattern)


def jobs() -> Iterator[tuple[str, Run]]:
    model = lambda t, *p: ringing(t, *p)
    for size in (10**5, 10**6):
        yield (
            f"`fit_many`: {size:,} × 50 points",
            partial(osculate.fit_many, model, *noisy(50, (size,)), START),
        )
    for size in (10**6, 10**7):
        yield (
            f"`curve_fit`: {size:,} points",
            partial(osculate.curve_fit, model, *noisy(size), START),
        )
    for size in (10**5, 10**6):
        yield f"sparse `least_squares`: {size:,} unknowns", cable(size)
    for problem in (Signal(10**5), Signal(10**6)):
        given: dict[str, Any] = {"jac": True, "hess": problem.hess}
        yield (
            f"sparse Newton: {problem.name}",
            partial(osculate.minimize, problem.both, problem.start, **given),
        )


if __name__ == "__main__":
    print("| job | time | MB beyond the input |\n|---|--:|--:|")
    for name, run in jobs():
        megabytes, (seconds, result) = peak_megabytes(run), timed(run)
        assert np.all(result.success)
        print(f"| {name} | {duration(seconds)} | {megabytes} |", flush=True)
