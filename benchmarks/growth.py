"""Print how time and memory grow with the size of the job: `python -m benchmarks.growth`."""

from functools import partial

import numpy as np
import scipy.sparse
from scipy import stats

import osculate
from benchmarks.analysis import decay
from benchmarks.constrained import ignition, reactor
from benchmarks.fitting import START, noisy, ringing
from benchmarks.problems import Signal
from benchmarks.timing import Run, duration, peak_megabytes, timed
from benchmarks.traced import factors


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


def many(count: int) -> Run:
    return partial(osculate.fit_many, lambda t, *p: ringing(t, *p), *noisy(50, (count,)), START)


def tall(points: int) -> Run:
    return partial(osculate.curve_fit, lambda t, *p: ringing(t, *p), *noisy(points), START)


def newton(size: int) -> Run:
    problem = Signal(size)
    return partial(osculate.minimize, problem.both, problem.start, jac=True, hess=problem.hess)


def denoising(size: int) -> Run:
    problem = Signal(size)
    return partial(osculate.minimize, problem.value, problem.start)


def completion(users: int) -> Run:
    _, cost, start = factors(users, 1500)
    return partial(osculate.minimize, cost, start, args=(np,))


def control(size: int) -> Run:
    design = reactor(size // 2)
    balance = {"type": "eq", "fun": lambda x: np.hstack(design.equations(x, np.sum))}
    cost = lambda x: design.cost(x, np.sum)
    return partial(osculate.minimize, cost, design.start, bounds=design.bounds, constraints=balance)


def heat(size: int) -> Run:
    return partial(osculate.root, *ignition(round(size**0.5), 2)[1:])


def events(count: int) -> Run:
    lives = np.random.default_rng(0).weibull(1.7, count) * 900
    nll = lambda shape, scale: -stats.weibull_min.logpdf(lives, shape, scale=scale).sum()
    return partial(osculate.fit_likelihood, nll, {"shape": 1.0, "scale": 500.0})


def groups(count: int) -> Run:
    random, group = np.random.default_rng(0), np.repeat(np.arange(count), 50)
    t, sizes = random.uniform(0, 8, len(group)), random.uniform(1, 3, count)
    y = decay(t, sizes[group], 2.0, 1.0) + random.normal(0, 0.05, len(t))
    return partial(osculate.curve_fit, decay, t, y, [2, 1.5, 2], by=group, shared=["tau"])


def errors_in_x(points: int) -> Run:
    random, true = np.random.default_rng(0), np.linspace(0, 5, points)
    x, y = random.normal(true, 0.05), random.normal(decay(true, 3, 1.5, 0.5), 0.03)
    return partial(osculate.curve_fit, decay, x, y, [2, 1, 0.3], 0.03, sigma_x=0.05)


# Each job, and its usual size.
JOBS = {
    "`minimize`, traced: signal, variables": (denoising, 10**5),
    "`minimize`, traced: matrix completion, rows": (completion, 2000),
    "`minimize`, sparse Newton: signal, variables": (newton, 10**5),
    "`minimize`, constrained: a reactor, variables": (control, 20_000),
    "`root`: ignition in 2-D, unknowns": (heat, 10**4),
    "sparse `least_squares`: unknowns": (cable, 10**5),
    "`curve_fit`: points": (tall, 10**6),
    "`fit_many`: fits of 50 points": (many, 10**5),
    "global fit: groups": (groups, 1000),
    "errors in x: points": (errors_in_x, 10**5),
    "`fit_likelihood`: events": (events, 10**5),
}


def measured(run: Run) -> tuple[str, str]:
    run()  # Kernels are compiled or loaded.
    megabytes, (seconds, result) = peak_megabytes(run), timed(run)
    assert np.all(result.success)
    return duration(seconds), megabytes


if __name__ == "__main__":
    print("| job | size | time | MB | time at ten times the size | MB |\n|---|--:|--:|--:|--:|--:|")
    for name, (job, size) in JOBS.items():
        cells = name, f"{size:,}", *measured(job(size)), *measured(job(10 * size))
        print(f"| {' | '.join(cells)} |", flush=True)
