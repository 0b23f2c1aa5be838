"""Plain NumPy code with no derivatives. For `minimize`, the peer has JAX's, already compiled"""

import math
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import scipy.optimize
from scipy import special, stats

import osculate
from benchmarks.fitting import as_low_as
from benchmarks.problems import Counts, Signal
from benchmarks.timing import Race, ladder

Objective = Callable[[Any, Any], Any]  # Of x, and of the array library.


def extremes(count: int) -> tuple[str, Objective, Any]:
    """Yearly maxima, by a Gumbel distribution whose place drifts."""
    years = np.linspace(-1, 1, count)
    seen = np.random.default_rng(0).gumbel(30 + 2 * years, 4)

    def cost(p: Any, xp: Any) -> Any:
        z = (seen - p[0] - p[1] * years) / xp.exp(p[2])
        return xp.sum(z + xp.exp(-z) + p[2])

    return f"extremes of {count:,} years, n = 3", cost, np.array([25.0, 0.0, 1.0])


def factors(users: int, items: int) -> tuple[str, Objective, Any]:
    """Complete a matrix of rank 4 from a tenth of its entries."""
    random = np.random.default_rng(0)
    rows, columns = np.nonzero(random.random((users, items)) < 0.1)
    truth = random.normal(size=(users + items, 4))
    seen = np.sum(truth[rows] * truth[users + columns], axis=1) + random.normal(0, 0.1, len(rows))

    def cost(x: Any, xp: Any) -> Any:
        both = x.reshape(-1, 4)
        errors = xp.sum(both[rows] * both[users + columns], axis=1) - seen
        return errors @ errors + x @ x

    return (
        f"matrix completion, n = {truth.size:,}",
        cost,
        (truth + random.normal(0, 0.3, truth.shape)).ravel(),
    )


def beam(size: int) -> tuple[str, Objective, Any]:
    """An elastic strip under its own weight, by the angle of each piece."""
    loads = np.linspace(5, 0, size) / size**2

    def energy(angles: Any, xp: Any) -> Any:
        return 0.5 * (angles[0] ** 2 + xp.sum(xp.diff(angles) ** 2)) + loads @ xp.sin(angles)

    return f"a bent strip, n = {size:,}", energy, np.zeros(size)


def objective_race(name: str, cost: Objective, start: Any) -> Race:
    compiled = jax.jit(jax.value_and_grad(lambda x: cost(x, jax.numpy)))

    def both(x: Any) -> tuple[float, Any]:
        value, gradient = compiled(x)
        return float(value), np.asarray(gradient)

    def by_scipy(tolerance: float) -> Any:
        options = {"ftol": tolerance, "gtol": 0, "maxfun": 50_000, "maxiter": 50_000}
        return scipy.optimize.minimize(both, start, method="L-BFGS-B", jac=True, options=options).x

    ours = lambda: osculate.minimize(cost, start, args=(np,)).x
    best = cost(ours(), np)
    is_accurate = lambda x: bool(cost(x, np) <= best + 1e-9 * (both(start)[0] - best))
    return Race(f"minimize: {name}", ours, {"JAX and L-BFGS-B": ladder(by_scipy)}, is_accurate)


def dose_response(dose: Any, top: Any, middle: Any, steepness: Any, floor: Any) -> Any:
    return floor + (top - floor) / (1 + (middle / dose) ** steepness)


def edge(x: Any, height: Any, place: Any, width: Any, slope: Any) -> Any:
    return 0.5 * height * special.erfc((place - x) / (math.sqrt(2) * width)) + slope * x


def resonance(f: Any, depth: Any, centre: Any, quality: Any) -> Any:
    return np.abs(1 - depth / (1 + 2j * quality * (f / centre - 1)))


def arrivals(t: Any, count: Any, shape: Any, scale: Any) -> Any:
    return count * stats.gamma.pdf(t, shape, scale=scale)


def smeared(t: Any, size: Any, rate: Any, level: Any) -> Any:
    return np.convolve(size * np.exp(-rate * t), np.hanning(21) / 10, "same") + level


MODELS = {
    dose_response: (100, 2.5, 2, 10),
    edge: (8, 2.4, 0.4, 0.5),
    resonance: (0.7, 2.6, 6),
    arrivals: (300, 3, 0.5),
    smeared: (20, 0.9, 2),
}


def model_races(model: Any, truth: Any) -> Iterator[Race]:
    x, start = np.linspace(0.05, 5, 100), 1.1 * np.array(truth)
    clean = model(x, *truth)
    y = clean + 0.01 * np.ptp(clean) * np.random.default_rng(0).normal(size=len(x))
    fit = partial(scipy.optimize.curve_fit, model, x, y, start)
    peers = {"SciPy": ladder(lambda tolerance: fit(ftol=tolerance)[0])}
    # A new function has no kept tape. Those of the last runs stay alive, so that it is truly new.
    alive: list[Any] = []

    def first_fit() -> Any:
        alive[:] = *alive[-20:], types.FunctionType(model.__code__, model.__globals__)
        return osculate.curve_fit(alive[-1], x, y, start).x

    target = as_low_as(first_fit, lambda p: np.sum((model(x, *p) - y) ** 2))
    name = model.__name__.replace("_", " ")
    yield Race(f"curve_fit, first fit: {name}", first_fit, peers, target)
    again = lambda: osculate.curve_fit(model, x, y, start).x
    yield Race(f"curve_fit, further fits: {name}", again, peers, target)


def races() -> Iterator[Race]:
    jax.config.update("jax_enable_x64", True)
    for given in (extremes(100), extremes(100_000), factors(100, 150), factors(2000, 1500)):
        yield objective_race(*given)
    for size in (100, 2000):
        yield objective_race(*beam(size))
    for problem in (Counts(200, 2000), Signal(100_000)):
        yield objective_race(problem.name, problem.value, problem.start)
    for model, truth in MODELS.items():
        yield from model_races(model, truth)
