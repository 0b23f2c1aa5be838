"""`osculate compile`: solve a small problem of each kind, so that its kernels are in the cache."""

import argparse
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

EXAMPLE = "osculate compile"
FEW, MANY, LARGE = 3, 400, 20_000  # Variables. Each size takes its own paths through the solvers.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none. NUMBA_CACHE_DIR chooses the folder."""


def run(given: argparse.Namespace) -> int:
    """Compile the kernels now, as for a container image, so that no first call waits long."""
    from osculate.compiled import cache

    if not cache.is_writable(cache.FOLDERS[-1]):
        raise ValueError(f"{cache.FOLDERS[-1]} cannot be written. Set NUMBA_CACHE_DIR to a folder.")
    with warnings.catch_warnings(action="ignore"):
        for job in (*_minimizations(), *_fits(), *_constrained()):
            job()
    print(f"The kernels are in {cache.FOLDERS[-1]}")
    return 0


def _valley(x: Any) -> Any:
    return (10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def _minimizations() -> Iterator[Callable[[], object]]:
    import numpy as np

    from osculate import minimize
    from osculate.api.assembly import METHODS

    for size in (FEW, MANY, LARGE):
        start, methods = np.linspace(-1, 0.5, size), ("lbfgs",) if size == LARGE else METHODS
        for bounds in (None, [(-2, 0.8)] * size):
            solve = partial(minimize, _valley, start, bounds=bounds, maxiter=100)
            yield from (partial(solve, method=method) for method in methods)
    start = np.linspace(-1, 0.5, MANY)
    for other in (7 * np.arange(MANY) % MANY, np.arange(MANY) % FEW):  # A mesh, and an arrowhead.
        yield partial(
            minimize, lambda x, k=other: np.cosh(x - x[k] / 2 - 1).sum(), start, method="newton"
        )
    yield partial(minimize, _valley, start[:FEW], jac="2-point", stderr=True)
    yield partial(minimize, _valley, start[:FEW], update="textbook")
    yield partial(minimize, _valley, start, l1=0.1)


def _fits() -> Iterator[Callable[[], object]]:
    import numpy as np

    from osculate import curve_fit, fit_many, least_squares

    def decay(t: Any, size: Any, rate: Any) -> Any:
        return size * np.exp(-rate * t)

    t = np.linspace(0, 5, MANY)
    y = decay(t, 30, 0.8) + np.cos(9 * t) ** 2
    for jac in (None, "2-point"):
        for options in ({}, {"loss": "huber"}, {"loss": "poisson"}, {"method": "dogleg"}):
            fit = partial(curve_fit, decay, t, y, jac=jac, bounds=(0, 99), **options)  # type: ignore[arg-type]
            yield lambda fit=fit: fit().interval("rate")  # type: ignore[misc]
        yield partial(curve_fit, decay, t, y, [9, 1], jac=jac, sigma=1.0, sigma_x=0.01)
        yield partial(
            curve_fit, decay, t, y, [9, 1], jac=jac, by=np.arange(MANY) % 100, shared=["rate"]
        )
        yield partial(
            least_squares,
            lambda x: np.append(np.diff(x * x), x - t),
            t + 1,
            jac=jac,
            jac_sparsity=np.vstack([np.diff(np.eye(MANY), axis=0), np.eye(MANY)]),
        )
    yield partial(curve_fit, decay, t, y, [9, 1], callback=lambda state: None)
    yield partial(curve_fit, decay, t, y, [9, 1], jac="2-point")
    yield partial(least_squares, lambda x: x**3 + np.diff(x, prepend=0) - 8, np.ones(LARGE))
    yield partial(fit_many, decay, t, [y], [9, 1], loss="huber")


def _constrained() -> Iterator[Callable[[], object]]:
    import numpy as np

    from osculate import minimize, root

    for size in (FEW, MANY):
        start = np.linspace(0.1, 0.5, size)
        steps = {"type": "ineq", "fun": lambda x: 0.01 - np.diff(x) ** 2}
        total = {"type": "eq", "fun": lambda x: x.mean() - 0.5}
        for jac in (None, "2-point") if size == FEW else (None,):
            yield partial(
                minimize,
                _valley,
                start,
                jac=jac,
                bounds=[(0, 1)] * size,
                constraints=[steps, total],
            )
        yield partial(root, lambda x: x**3 + np.diff(x, prepend=0) - 8, start)
