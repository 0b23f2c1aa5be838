"""The torch optimizers, until a network's squared error is below a mark"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch_levenberg_marquardt
from torch import nn

import osculate.torch
from benchmarks.meter import METER, backward_passes_metered
from benchmarks.timing import Race

MOST_SECONDS = 8
# The width of the hidden layers, the number of points, and the mark.
SIZES = ((10, 300, 1e-4), (40, 2000, 3e-5))


def by_closure(kind: Any, model: Any, x: Any, y: Any, **options: Any) -> Callable[[], Any]:
    optimizer = kind(model.parameters(), **options)

    @METER
    def closure() -> Any:
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        return loss

    return lambda: optimizer.step(closure)


def by_residuals(model: Any, x: Any, y: Any) -> Callable[[], Any]:
    optimizer = osculate.torch.LevenbergMarquardt(model.parameters())
    return partial(optimizer.step, METER(lambda: model(x) - y))


def by_outputs(model: Any, x: Any, y: Any) -> Callable[[], Any]:
    optimizer = osculate.torch.HessianFree(model.parameters(), loss="mse")
    return partial(optimizer.step, METER(lambda: (model(x), y)))


def by_peer_residuals(model: Any, x: Any, y: Any) -> Callable[[], Any]:
    peer = torch_levenberg_marquardt.training.LevenbergMarquardtModule
    return partial(peer(model, solve_method="cholesky").training_step, x, y)


def by_adam(model: Any, x: Any, y: Any) -> Callable[[], Any]:
    step = by_closure(torch.optim.Adam, model, x, y, lr=0.01)
    return lambda: [step() for _ in range(20)]


def train(stepper: Any, width: int, points: int, mark: float, device: str) -> float:
    """Return the error when it has passed the mark, or when the time is up."""
    torch.manual_seed(0)
    layers = nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    model, x = nn.Sequential(*layers).double(), 2 * torch.rand(points, 2, dtype=torch.float64) - 1
    model, x = model.to(device), x.to(device)
    y = torch.exp(-4 * x.square().sum(1, keepdim=True)) + x[:, :1] * torch.sin(4 * x[:, 1:])
    step, end = stepper(model, x, y), time.perf_counter() + MOST_SECONDS
    while True:
        step()
        with torch.no_grad():
            error = float((model(x) - y).square().mean())
        if not (error > mark and time.perf_counter() < end):
            return error


def races(device: str = "cpu", sizes: Sequence[tuple[int, int, float]] = SIZES) -> Iterator[Race]:
    exact = {"line_search_fn": "strong_wolfe", "tolerance_grad": 0, "tolerance_change": 0}
    first_order = {
        "torch.optim.LBFGS": partial(by_closure, torch.optim.LBFGS, **exact),
        "torch.optim.Adam": by_adam,
    }
    entries = {
        "LBFGS": (partial(by_closure, osculate.torch.LBFGS), first_order),
        "BFGS": (partial(by_closure, osculate.torch.BFGS), first_order),
        "ConjugateGradient": (partial(by_closure, osculate.torch.ConjugateGradient), first_order),
        "HessianFree": (by_outputs, first_order),
        "LevenbergMarquardt": (by_residuals, {"torch-levenberg-marquardt": by_peer_residuals}),
    }
    for width, points, mark in sizes:
        for name, (ours, peers) in entries.items():
            run = partial(train, width=width, points=points, mark=mark, device=device)
            runs = {peer: [partial(run, stepper)] for peer, stepper in peers.items()}
            title = f"{name}: {width * (width + 5) + 1:,} weights, to {mark:g}"
            with backward_passes_metered():
                yield Race(title, partial(run, ours), runs, lambda error, mark=mark: error <= mark)
