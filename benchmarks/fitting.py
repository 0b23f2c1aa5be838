"""`curve_fit`, `least_squares` and `fit_many`"""

import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import iminuit
import iminuit.cost
import numpy as np
import scipy.optimize
import scipy.sparse

import osculate
from benchmarks.meter import METER
from benchmarks.timing import Race, ladder

TRUTH, START = np.array([3.0, 0.6, 2.2, 0.4, 1.0]), np.array([2.0, 1.0, 2.0, 0.2, 0.7])


@METER
def ringing(t: Any, size: Any, rate: Any, pitch: Any, phase: Any, level: Any, xp: Any = np) -> Any:
    return size * xp.exp(-rate * t) * xp.cos(pitch * t + phase) + level


@METER
def opaque(t: Any, *parameters: Any) -> Any:
    return ringing(t, *array.array("d", parameters))  # The tape cannot see into this.


def noisy(points: int, traces: tuple[int, ...] = ()) -> tuple[Any, Any]:
    t, random = np.linspace(0, 5, points), np.random.default_rng(points)
    truth = TRUTH * random.uniform(0.9, 1.1, (*traces, 5))
    return t, ringing(t, *truth.T[..., None]) + 0.1 * random.normal(size=(*traces, points))


def as_low_as(ours: Callable[[], Any], cost: Callable[[Any], Any]) -> Callable[[Any], bool]:
    """Return a test that an answer's cost is within 1e-8 of ours, and as far from a lower one."""
    best = cost(ours())
    return lambda x: bool(np.all(abs(cost(np.asarray(x)) - best) <= 1e-8 * best))


def curve_race(name: str, model: Any, points: int, **options: Any) -> Race:
    t, y = noisy(points)

    def by_minuit(tolerance: float) -> Any:
        solver = iminuit.Minuit(iminuit.cost.LeastSquares(t, y, 0.1, ringing), *START)
        solver.tol = 1e3 * tolerance
        return np.array(solver.migrad().values)

    def cost(x: Any) -> float:
        squares = (ringing(t, *x) - y) ** 2
        return float(np.sum(np.sqrt(1 + squares) - 1 if "loss" in options else squares))

    method = {"method": "trf"} if options else {}
    fit = partial(scipy.optimize.curve_fit, model, t, y, START, **options, **method)
    peers = {"SciPy": ladder(lambda tolerance: fit(ftol=tolerance)[0])}
    if not options and points < 10**5:
        peers["Minuit"] = ladder(by_minuit)
    ours = lambda: osculate.curve_fit(model, t, y, START, **options).x
    return Race(f"curve_fit, {name}: {points:,} points", ours, peers, as_low_as(ours, cost))


def squares_race(name: str, fun: Any, start: Any, method: str | None = None, **given: Any) -> Race:
    def by_scipy(method: str, tolerance: float) -> Any:
        limits = {"ftol": tolerance, "xtol": tolerance, "gtol": None if method != "lm" else 1e-14}
        return scipy.optimize.least_squares(fun, start, method=method, **given, **limits, **own).x

    own = {"tr_solver": "lsmr"} if method == "hessian-free" else {}  # It needs no factor either.
    names = ("trf",) if "jac_sparsity" in given or own else ("lm", "trf", "dogbox")
    peers = {f"SciPy {one}": ladder(partial(by_scipy, one)) for one in names}
    ours = lambda: osculate.least_squares(fun, start, method=method, **given).x
    return Race(f"least_squares, {name}", ours, peers, as_low_as(ours, lambda x: fun(x) @ fun(x)))


def saturating(rows: int, size: int) -> tuple[Any, Any]:
    """Return a design, and noisy readings of tanh(design @ x)."""
    random = np.random.default_rng(0)
    design = random.normal(size=(rows, size)) / np.sqrt(size)
    return design, np.tanh(design @ random.normal(size=size)) + 0.05 * random.normal(size=rows)


def dense_races() -> Iterator[Race]:
    t, y = noisy(100)
    for method in ("trust-region", "levenberg-marquardt", "dogleg", "hessian-free"):
        yield squares_race(f"{method}: 100 × 5", lambda p: ringing(t, *p) - y, START, method)
    for rows, size in ((100, 5), (4000, 300)):
        design, seen = saturating(rows, size)
        fun = lambda x, design=design, seen=seen: np.tanh(design @ x) - seen
        jac = lambda x, design=design: design / np.cosh(design @ x)[:, None] ** 2
        yield squares_race(
            f"given Jacobian: {rows:,} × {size}", METER(fun), np.zeros(size), jac=METER(jac)
        )


def survey(side: int) -> tuple[Callable[[Any], Any], Any, Any]:
    """Locate a grid of sensors from their distances to neighbours, and a few known positions."""
    random, index = np.random.default_rng(0), np.arange(side * side).reshape(side, side)
    truth = np.indices((side, side)).reshape(2, -1).T + random.uniform(-0.2, 0.2, (index.size, 2))
    ends = (index[1:], index[:-1]), (index[:, 1:], index[:, :-1]), (index[1:, 1:], index[:-1, :-1])
    first, second = (np.concatenate([end[k].ravel() for end in ends]) for k in (0, 1))
    known = (2 * index[:: side // 3, :: side // 3].reshape(-1, 1) + [0, 1]).ravel()

    def readings(x: Any) -> Any:
        places = x.view(complex)
        return np.append(abs(places[first] - places[second]), x[known])

    seen = readings(truth.ravel()) + 0.01 * random.normal(size=len(first) + len(known))
    columns = np.append(np.column_stack([first, first, second, second]) * 2 + [0, 1, 0, 1], known)
    rows = np.append(np.arange(len(first)).repeat(4), len(first) + np.arange(len(known)))
    pattern = scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns)))
    return METER(lambda x: readings(x) - seen), truth.round().ravel(), pattern


def many_race(traces: int, points: int) -> Race:
    import jax
    import lineax
    import optimistix

    jax.config.update("jax_enable_x64", True)
    t, ys = noisy(points, (traces,))
    linear = lineax.Normal(lineax.Cholesky())

    def by_optimistix(tolerance: float) -> Callable[[], Any]:
        solver = optimistix.LevenbergMarquardt(tolerance, tolerance, linear_solver=linear)
        residuals = lambda p, y: ringing(t, *p, xp=jax.numpy) - y
        one = lambda y: optimistix.least_squares(residuals, solver, START, y, throw=False).value
        compiled = jax.jit(jax.vmap(one)).lower(ys).compile()
        return lambda: compiled(ys).block_until_ready()

    ours = lambda: osculate.fit_many(lambda t, *p: ringing(t, *p), t, ys, START).x
    peers = {
        "Optimistix": [by_optimistix(tolerance) for tolerance in (1e-4, 1e-6)],
        "SciPy": [lambda: [scipy.optimize.curve_fit(ringing, t, y, START)[0] for y in ys]],
    }
    cost = lambda x: np.sum((ringing(t, *x.T[..., None]) - ys) ** 2, axis=1)
    return Race(f"fit_many: {traces:,} × {points} points", ours, peers, as_low_as(ours, cost))


def races() -> Iterator[Race]:
    for points in (50, 5000, 10**6):
        yield curve_race("traced", ringing, points)
        yield curve_race("black box", opaque, points)
    for points in (50, 10**5):
        yield curve_race("bounded", ringing, points, bounds=(0, 2.5))
        yield curve_race("robust", ringing, points, loss="soft_l1")
    yield from dense_races()
    for side in (10, 70):
        fun, start, pattern = survey(side)
        yield squares_race(f"sparse: {len(start):,} unknowns", fun, start, jac_sparsity=pattern)
    yield many_race(100, 50)
    yield many_race(10_000, 100)
