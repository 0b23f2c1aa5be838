"""`minimize` and `least_squares` on torch tensors"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torchmin

import osculate
from benchmarks.fitting import START, as_low_as, noisy, ringing, saturating
from benchmarks.meter import METER, backward_passes_metered
from benchmarks.problems import Counts, Signal
from benchmarks.timing import Race, ladder

PEERS = {
    "bfgs": ("bfgs", "l-bfgs"),
    "lbfgs": ("l-bfgs",),
    "cg": ("cg",),
    "newton": ("newton-exact", "trust-exact"),
    "hessian-free": ("newton-cg", "trust-ncg"),
}


def by_torchmin(method: str, fun: Any, start: Any, tolerance: float) -> Any:
    return torchmin.minimize(fun, start, method, tol=1e3 * tolerance, max_iter=10_000).x


def by_osculate(method: str, fun: Any, start: Any) -> Any:
    return osculate.minimize(fun, start, method=method).x


def squares_race(name: str, fun: Any, start: Any) -> Race:
    ours = lambda: osculate.least_squares(fun, start).x
    peer = ladder(lambda tolerance: torchmin.least_squares(fun, start, ftol=tolerance).x)
    target = as_low_as(ours, lambda x: float(fun(torch.tensor(np.asarray(x))).square().sum()))
    return Race(f"least_squares: {name}", ours, {"pytorch-minimize": peer}, target)


def squares_races() -> Iterator[Race]:
    for points in (100, 100_000):
        t, y, start = map(torch.from_numpy, (*noisy(points), START))
        curve = lambda p, t=t, y=y: ringing(t, *p, xp=torch) - y
        yield squares_race(f"{points:,} × 5", curve, start)
    design, seen = map(torch.from_numpy, saturating(2000, 150))
    yield squares_race("2,000 × 150", METER(lambda x: (design @ x).tanh() - seen), 0 * design[0])


def minimize_races() -> Iterator[Race]:
    for problem in (Counts(8, 200), Counts(200, 2000), Signal(100_000)):
        fun = partial(problem.value, xp=torch, data=tuple(map(torch.from_numpy, problem.data)))
        start, target = torch.from_numpy(problem.start), problem.target()
        for method, names in PEERS.items():
            if len(start) < 1000 or method not in ("bfgs", "newton"):
                runs = (ladder(partial(by_torchmin, name, fun, start)) for name in names)
                peers = {
                    f"pytorch-minimize {name}": run for name, run in zip(names, runs, strict=True)
                }
                ours = partial(by_osculate, method, fun, start)
                yield Race(f"{method}: {problem.name}", ours, peers, target)


def races() -> Iterator[Race]:
    with backward_passes_metered():
        yield from minimize_races()
        yield from squares_races()
