"""Count wrong verdicts on the families of known truth, through every front door.

    python tests/corpus/verdicts.py --seed 1 --draws 20

A false success claims a point that is no minimum. A false failure gives up in a sound family.
"""

import argparse
import sys
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
from families import SOUND, TRAPS
from scipy.optimize import Bounds
from scipy.sparse import csr_array

from osculate import FitError, curve_fit, fit_many, least_squares, minimize

FAMILIES = TRAPS | SOUND


def by_minimize(problem, gradient=False, **options):
    if gradient:
        options["jac"] = problem.gradient
    bounds = problem.bounds and Bounds(*problem.bounds)
    result = minimize(problem.cost, problem.start, bounds=bounds, **options)
    return result.success, result.x


def by_minimize_on_a_bound(problem):
    """Add a variable that a bound holds at zero, where it adds nothing to the cost."""
    weight, unlimited = abs(problem.cost(problem.start)), np.full(len(problem.start), np.inf)
    lower, upper = problem.bounds or (-unlimited, unlimited)
    result = minimize(
        lambda p: problem.cost(p[:-1]) + weight * p[-1] * (p[-1] + 1),
        np.append(problem.start, 0.5),
        jac=lambda p: np.append(problem.gradient(p[:-1]), weight * (2 * p[-1] + 1)),
        bounds=Bounds(np.append(lower, 0), np.append(upper, 1)),
    )
    return result.success, result.x[:-1]


def by_minimize_on_a_constraint(problem, gradient=False, jac=None):
    """Add a variable that a curved constraint holds at zero, where it adds nothing to the cost."""
    weight, unlimited = abs(problem.cost(problem.start)), np.full(len(problem.start), np.inf)
    lower, upper = problem.bounds or (-unlimited, unlimited)
    slopes = lambda p: np.append(problem.gradient(p[:-1]), 2 * weight * p[-1])
    result = minimize(
        lambda p: problem.cost(p[:-1]) + weight * p[-1] ** 2,
        np.append(problem.start, 0.1),
        jac=slopes if gradient else jac,
        bounds=Bounds(np.append(lower, -np.inf), np.append(upper, np.inf)),
        constraints={"type": "eq", "fun": lambda p: p[-1] + p[-1] ** 3},
    )
    return result.success, result.x[:-1]


def by_least_squares(problem, **options):
    result = least_squares(problem.residuals, problem.start, bounds=problem.bounds, **options)
    return result.success, result.x


def by_sparse_least_squares(problem):
    pattern = csr_array(np.ones((len(problem.residuals(problem.start)), len(problem.start))))
    return by_least_squares(problem, jac="2-point", jac_sparsity=pattern)


def by_curve_fit(problem):
    try:
        fit = curve_fit(problem.model, problem.x, problem.y, problem.start, bounds=problem.bounds)
    except FitError as error:
        return False, error.fit.x
    return True, fit.x


def by_fit_many(problem):
    fits = fit_many(problem.model, problem.x, [problem.y], problem.start, bounds=problem.bounds)
    return fits.success[0], fits.x[0]


SCALAR_DOORS = {
    "minimize": by_minimize,
    "minimize, gradient": partial(by_minimize, gradient=True),
    "minimize, bounds": by_minimize_on_a_bound,
    "lbfgs": partial(by_minimize, method="lbfgs"),
    "lbfgs, gradient": partial(by_minimize, method="lbfgs", gradient=True),
    "newton": partial(by_minimize, method="newton"),
    "newton, gradient": partial(by_minimize, method="newton", gradient=True),
    "hessian-free, gradient": partial(by_minimize, method="hessian-free", gradient=True),
    "trust-region": partial(by_minimize, method="trust-region"),
    "cg, gradient": partial(by_minimize, method="cg", gradient=True),
    "constraint": by_minimize_on_a_constraint,
    "constraint, gradient": partial(by_minimize_on_a_constraint, gradient=True),
    "constraint, black box": partial(by_minimize_on_a_constraint, jac="2-point"),
    "minimize, black box": partial(by_minimize, jac="2-point"),
    "lbfgs, black box": partial(by_minimize, method="lbfgs", jac="2-point"),
    "newton, black box": partial(by_minimize, method="newton", jac="2-point"),
}
DOORS = SCALAR_DOORS | {
    "least_squares": by_least_squares,
    "least_squares, black box": partial(by_least_squares, jac="2-point"),
    "curve_fit": by_curve_fit,
    "fit_many": by_fit_many,
    "least_squares, matrix-free": partial(by_least_squares, method="hessian-free"),
    "least_squares, sparse": by_sparse_least_squares,
}


def draw(family, seed, number):
    return FAMILIES[family](np.random.default_rng([seed, number]))


def doors_of(family):
    return DOORS if draw(family, 0, 0).model else SCALAR_DOORS


def wrong_verdicts(family, door, seed, draws):
    """Return the numbers of the draws that got each kind of wrong verdict."""
    wrong = defaultdict(list)
    # Models overflow far from their data, and fits warn of redundant parameters.
    with warnings.catch_warnings(action="ignore"):
        for number in range(draws):
            problem = draw(family, seed, number)
            success, x = DOORS[door](problem)
            if success and not problem.is_minimum(x):
                wrong["false success"].append(number)
            elif not success and family in SOUND:
                wrong["false failure"].append(number)
    return dict(wrong)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--family", default="", help="only families whose name contains this")
    parser.add_argument("--door", default="", help="only doors whose name contains this")
    given = parser.parse_args()
    runs, totals = 0, {"false success": 0, "false failure": 0}
    print(f"{'verdict':15}{'family':37}{'door':26}{'count':7}draws")
    for family in (name for name in FAMILIES if given.family in name):
        for door in (name for name in doors_of(family) if given.door in name):
            runs += given.draws
            for kind, numbers in wrong_verdicts(family, door, given.seed, given.draws).items():
                totals[kind] += len(numbers)
                count = f"{len(numbers)}/{given.draws}"
                print(f"{kind:15}{family:37}{door:26}{count:6}", *numbers[:8], flush=True)
    print("{} runs: {} false successes, {} false failures".format(runs, *totals.values()))
    return any(totals.values())


if __name__ == "__main__":
    sys.exit(main())
