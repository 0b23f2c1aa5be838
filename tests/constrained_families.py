"""Random constrained problems whose outcome is known, each posed in random units.

`python tests/constrained_families.py SEED DRAWS` counts the wrong outcomes.
"""

import sys
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import Bounds, NonlinearConstraint

from osculate import Reason, minimize


@dataclass
class Case:
    """min fun(x) with lower ≤ rows(x) ≤ upper. Both functions must take complex x."""

    fun: object
    rows: object
    lower: object
    upper: object
    x0: np.ndarray
    least: float = np.nan
    reasons: tuple = (Reason.CONVERGED,)
    box: tuple = field(default=(-np.inf, np.inf))


def definite(rng, size, condition):
    axes = np.linalg.qr(rng.normal(size=(size, size)))[0]
    return axes * np.geomspace(1, 1 / condition, size) @ axes.T


def quadratic(rng, slack=1.0, repeats=0):
    """The gradient at a chosen point is made to balance chosen multipliers."""
    size = rng.integers(3, 9)
    matrix, normals = definite(rng, size, 1e3), rng.normal(size=(size + 2, size))
    answer, kinds = rng.normal(size=size), np.append([0, 1], rng.choice([1, 2, 2], size))
    forces = np.where(kinds < 2, rng.uniform(0.1, 2, size + 2), 0) * (rng.random(size + 2) < slack)
    slope, picks = normals.T @ forces, np.append(np.arange(size + 2), np.arange(repeats) % 2)
    lower = (normals @ answer - (kinds == 2) * rng.uniform(0.1, 2, size + 2))[picks]
    upper = np.where(kinds[picks] == 0, lower, np.inf)
    fun = lambda x: 1 + slope @ (x - answer) + (x - answer) @ matrix @ (x - answer)
    return Case(fun, lambda x: normals[picks] @ x, lower, upper, 3 * rng.normal(size=size), 1.0)


def weakly_active(rng):
    return quadratic(rng, slack=0.5)


def repeated_rows(rng):
    return quadratic(rng, repeats=3)


def ellipsoid(rng):
    size = rng.integers(2, 8)
    matrix, slope = definite(rng, size, 100), rng.normal(size=size)
    least = -np.sqrt(slope @ np.linalg.solve(matrix, slope))
    start = rng.choice([0, 0.1, 10]) * rng.normal(size=size)
    return Case(lambda x: slope @ x, lambda x: [x @ matrix @ x], -np.inf, 1, start, least)


def saddle_on_sphere(rng):
    """It starts at an eigenvector, which is stationary."""
    size = rng.integers(2, 6)
    values = np.arange(size) + rng.uniform(1, 1.5, size)
    start = np.eye(size)[rng.integers(1, size)]
    return Case(lambda x: values @ x**2, lambda x: [x @ x], 1, 1, start, values[0])


def twice_the_sphere(rng):
    """The second equation follows from the first, though not linearly."""
    slope = rng.normal(size=4)
    rows = lambda x: [x @ x - 1, (x @ x) ** 2 - 1]
    return Case(lambda x: slope @ x, rows, 0, 0, rng.normal(size=4), -np.linalg.norm(slope))


def entropy(rng):
    """The function is NaN on the bound."""
    energies = rng.uniform(0, 6, size := rng.integers(3, 12))
    fun, least = lambda p: p @ (energies + np.log(p)), -np.log(np.exp(-energies).sum())
    start = rng.uniform(0.1, 1, size)
    return Case(fun, lambda p: [p.sum()], 1, 1, start, least, box=(0, np.inf))


def level_valley(rng):
    """Every point of a circle is a minimum."""
    rows = lambda x: [x[0] ** 2 + x[1] ** 2 - x[2]]
    return Case(lambda x: 1 + (x[2] - 1) ** 2, rows, 0, 0, rng.uniform(0.3, 2, 3), 1.0)


def minimax(rng):
    """The least circle around points, some of which lie on it."""
    angles = 2 * np.pi * (np.arange(3) + rng.uniform(0, 0.3, 3)) / 3
    points = np.vstack([np.c_[np.cos(angles), np.sin(angles)], rng.uniform(-0.6, 0.6, (5, 2))])
    rows = lambda x: ((points - x[:2]) ** 2).sum(axis=1) - x[2]
    return Case(lambda x: x[2], rows, -np.inf, 0, rng.normal(size=3), 1.0)


def apart(rng):
    centre = rng.normal(size=3)
    centre *= rng.uniform(2.1, 5) / np.linalg.norm(centre)
    rows = lambda x: [x @ x, (x - centre) @ (x - centre)]
    return Case(lambda x: x[0], rows, -np.inf, 1, rng.normal(size=3), reasons=(Reason.INFEASIBLE,))


def tail(rng):
    """Along the constraint the value falls for ever, toward a limit."""
    offset, rows = rng.choice([0, 1]), lambda x: [x[1] - 2 * x[0]]
    fun = lambda x: offset + np.exp(-x[0]) + (x[2] - 1) ** 2
    return Case(fun, rows, 0, 0, rng.uniform(0.5, 2, 3), reasons=(Reason.PLATEAU,))


def bottomless(rng):
    rows, reasons = lambda x: [x[1] - x[0]], (Reason.UNBOUNDED,)
    return Case(lambda x: -x[0] - x[1], rows, 0, 1, rng.uniform(0.5, 2, 2), reasons=reasons)


FAMILIES = (
    *(quadratic, weakly_active, repeated_rows, ellipsoid, saddle_on_sphere, twice_the_sphere),
    *(entropy, level_valley, minimax, apart, tail, bottomless),
)
MODES = ("plain", "differences", "gradients", "hessians")


def jacobian(function, x, units):
    """By complex steps, which are exact."""
    steps = 1e-30 * units
    return np.array([np.imag(function(x + 1j * s)) for s in np.diag(steps)]).T / steps


def hessian(function, x, units):
    steps = 1e-6 * np.where(x == 0, units, abs(x))
    changes = [
        jacobian(function, x + s, units) - jacobian(function, x - s, units) for s in np.diag(steps)
    ]
    matrix = np.array(changes) / (2 * steps[:, None])
    return (matrix + matrix.T) / 2


def fault(family, mode, seed):
    """Solve one problem, and return what is wrong with the outcome, if anything."""
    rng = np.random.default_rng(seed)
    case = family(rng)
    spread = rng.choice([0, 3]) if case.x0.all() else 0  # A zero says nothing of its unit.
    units = 10 ** (rng.uniform(-6, 6) + rng.uniform(-spread, spread, len(case.x0)))
    weight, weights = 10 ** rng.uniform(-8, 8), 10 ** rng.uniform(-8, 8, len(case.rows(case.x0)))
    fun = lambda x: weight * case.fun(x / units)
    rows = lambda x: weights * np.array(case.rows(x / units))
    own, of_rows = {"jac": "2-point"} if mode == "differences" else {}, {}
    if mode in ("gradients", "hessians"):
        own["jac"], of_rows["jac"] = (
            lambda x: jacobian(fun, x, units),
            lambda x: jacobian(rows, x, units),
        )
    if mode == "hessians":
        own["hess"] = lambda x: hessian(fun, x, units)
        of_rows["hess"] = lambda x, v: hessian(lambda x: v @ rows(x), x, units)
    constraint = NonlinearConstraint(rows, weights * case.lower, weights * case.upper, **of_rows)
    box = Bounds(case.box[0] * units, case.box[1] * units)
    result = minimize(fun, case.x0 * units, bounds=box, constraints=constraint, **own)
    values = np.array(case.rows(result.x / units))
    violation = np.max(np.maximum(case.lower - values, values - case.upper))
    excess = result.fun / weight - case.least
    # On a tail, rounding decides whether differences lose the slope before the profile is done.
    reasons = (*case.reasons, *[Reason.STALLED] * (family is tail and mode == "differences"))
    if result.reason not in reasons or (result.success and max(violation, abs(excess)) > 1e-7):
        return f"{result.reason} at step {result.nit}: {excess=:.1e}, {violation=:.1e}"
    return None


if __name__ == "__main__":
    first, draws = map(int, sys.argv[1:])
    runs = [
        (f, mode, seed) for f in FAMILIES for mode in MODES for seed in range(first, first + draws)
    ]
    faults = [(run, found) for run in runs if (found := fault(*run))]
    for (family, mode, seed), found in faults:
        print(family.__name__, mode, seed, found)
    print(f"{len(faults)} wrong in {len(runs)} runs")
