"""Constraints and equations. IPOPT has CasADi's derivatives, already built; the rest have none"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import casadi
import numpy as np
import scipy.optimize

import osculate
from benchmarks.timing import Race, ladder

MOST_DENSE = 400  # Variables. With more, SciPy's dense methods take minutes.


class Design(NamedTuple):
    """Each function takes x and a function that sums, so that it suits NumPy and CasADi."""

    name: str
    cost: Callable[..., Any]
    equations: Callable[..., list[Any]]
    limits: Callable[..., list[Any]]  # Each is at least zero.
    start: Any
    bounds: tuple[float, float]


def vessel() -> Design:
    """The lightest tank with round ends that holds a volume and a pressure."""
    cost = lambda x, total: x[2] * (2 * x[0] * x[1] + 4 * x[0] ** 2) + 0.1 * x[1]
    volume = lambda x, total: [np.pi * x[0] ** 2 * (x[1] + 4 * x[0] / 3) - 30]
    limits = lambda x, total: [x[2] - 0.02 * x[0], 1.5 - x[0]]
    return Design("a tank, n = 3", cost, volume, limits, np.array([1.0, 5, 0.1]), (0.001, 50))


def allocation(size: int) -> Design:
    """Share power among noisy channels, where neighbours have a joint limit."""
    noise = np.random.default_rng(0).uniform(0.2, 3, size)
    cost = lambda x, total: total(1 / (1 + x / noise))
    budget = lambda x, total: [total(x) / size - 0.5]
    limits = lambda x, total: [1 - x[1:] ** 2 - x[:-1] ** 2]
    return Design(f"channels, n = {size:,}", cost, budget, limits, np.full(size, 0.3), (0, 2))


def reactor(steps: int) -> Design:
    """Steer a reaction of second order to a level, with a limit on the feed."""

    def balance(x: Any, total: Any) -> list[Any]:
        level, feed = x[:steps], x[steps:]
        rate = feed - level**2
        return [level[1:] - level[:-1] - 2.5 / steps * (rate[1:] + rate[:-1]), level[0] - 0.1]

    cost = lambda x, total: (total((x[:steps] - 1) ** 2) + 0.1 * total(x[steps:] ** 2)) / steps
    start = np.full(2 * steps, 0.5)
    return Design(
        f"a reactor, n = {2 * steps:,}", cost, balance, lambda x, total: [], start, (0, 1.2)
    )


def by_ipopt(design: Design, tolerance: float) -> Callable[[], Any]:
    x = casadi.SX.sym("x", len(design.start))
    equations, limits = (casadi.vertcat(*one(x, casadi.sum1)) for one in design[2:4])
    problem = {"x": x, "f": design.cost(x, casadi.sum1), "g": casadi.vertcat(equations, limits)}
    settings = {"print_level": 0, "sb": "yes", "tol": tolerance, "bound_relax_factor": 0}
    solver = casadi.nlpsol("peer", "ipopt", problem, {"ipopt": settings, "print_time": False})
    upper = np.append(np.zeros(equations.numel()), np.full(limits.numel(), np.inf))
    sides = {"lbx": design.bounds[0], "ubx": design.bounds[1], "lbg": 0, "ubg": upper}
    return lambda: np.ravel(solver(x0=design.start, **sides)["x"])


def design_race(design: Design) -> Race:
    cost = lambda x: design.cost(x, np.sum)
    equations, limits = (lambda x, f=f: np.hstack([[], *f(x, np.sum)]) for f in design[2:4])
    constraints = [{"type": "eq", "fun": equations}, {"type": "ineq", "fun": limits}]
    given = {"constraints": constraints[: 1 + bool(len(limits(design.start)))]}
    given["bounds"] = scipy.optimize.Bounds(*design.bounds)  # type: ignore[assignment]
    ours = lambda: osculate.minimize(cost, design.start, **given).x
    best = cost(ours())

    def is_accurate(x: Any) -> bool:
        violation = max(abs(equations(x)).max(), -limits(x).min(initial=0.0))
        return bool(violation <= 1e-8 and cost(x) <= best + 1e-6 * abs(best))

    peers = {"IPOPT": [by_ipopt(design, tolerance) for tolerance in (1e-6, 1e-8, 1e-10)]}
    if len(design.start) <= MOST_DENSE:
        slsqp = partial(scipy.optimize.minimize, cost, design.start, method="SLSQP", **given)
        peers["SLSQP"] = ladder(lambda tolerance: slsqp(tol=tolerance, options={"maxiter": 1000}).x)
    return Race(f"minimize: {design.name}", ours, peers, is_accurate)


def ignition(side: int, axes: int) -> tuple[str, Any, Any]:
    """Bratu's equation, for heat that makes more heat."""

    def equations(x: Any) -> Any:
        u = x.reshape((side,) * axes)
        flow = sum(np.diff(u, 2, axis, 0, 0) for axis in range(axes))
        return (flow + 3 * np.exp(u) / (side + 1) ** 2).ravel()

    return f"ignition in {axes}-D, n = {side**axes:,}", equations, np.zeros(side**axes)


def acid(x: Any) -> Any:
    """The logarithms of the concentrations in a weak acid."""
    protons, base, whole = np.exp(x)
    return np.array(
        [x[0] + x[1] - x[2] + 11, (base + whole) / 0.1 - 1, (base + 1e-14 / protons) / protons - 1]
    )


def root_race(name: str, equations: Any, start: Any) -> Race:
    def by_scipy(method: str, tolerance: float) -> Any:
        return scipy.optimize.root(equations, start, method=method, tol=tolerance).x

    methods = ("hybr", "krylov") if len(start) <= MOST_DENSE else ("krylov",)
    peers = {f"SciPy {method}": ladder(partial(by_scipy, method)) for method in methods}
    is_accurate = lambda x: bool(abs(equations(x)).max() <= 1e-8 * abs(equations(start)).max())
    return Race(f"root: {name}", lambda: osculate.root(equations, start).x, peers, is_accurate)


def races() -> Iterator[Race]:
    for design in (vessel(), allocation(50), allocation(20_000), reactor(50), reactor(10_000)):
        yield design_race(design)
    yield root_race("an acid, n = 3", acid, np.full(3, -5.0))
    for given in (ignition(200, 1), ignition(100, 2)):
        yield root_race(*given)
