"""The torch optimizers and `minimize` on a CUDA device"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks import networks
from benchmarks.problems import Counts, Signal
from benchmarks.tensors import PEERS, by_osculate, by_torchmin
from benchmarks.timing import Race, ladder

NETWORKS = ((40, 2000, 3e-5), (80, 20_000, 3e-5))
LEFT = 1e-9  # The share of the fall from the start that a run may leave.


def minimize_races() -> Iterator[Race]:
    for problem in (Counts(1000, 20_000), Signal(5_000_000)):
        data = tuple(torch.from_numpy(part).cuda() for part in problem.data)
        fun = partial(problem.value, xp=torch, data=data)
        start = torch.from_numpy(problem.start).cuda()
        best = fun(by_osculate("lbfgs", fun, start))
        limit = best + LEFT * (fun(start) - best)

        def is_accurate(x: Any, fun: Any = fun, limit: Any = limit) -> bool:
            return bool(fun(x) <= limit)

        for method in ("lbfgs", "hessian-free"):
            peer = PEERS[method][0]
            peers = {f"pytorch-minimize {peer}": ladder(partial(by_torchmin, peer, fun, start))}
            ours = partial(by_osculate, method, fun, start)
            yield Race(f"{method}: {problem.name}", ours, peers, is_accurate)


def races() -> Iterator[Race]:
    if torch.cuda.is_available():
        yield from networks.races("cuda", NETWORKS)
        yield from minimize_races()
