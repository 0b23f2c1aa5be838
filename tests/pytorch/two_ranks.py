"""Training runs on a share of the data. As a script, it is one of two gloo processes."""

import datetime
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from small_problems import LINE_SEARCH, OPTIMIZERS, data, error, flat, network, step
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from osculate.torch import LBFGS, HessianFree, LevenbergMarquardt


class Loop(nn.RNNCell):
    def forward(self, x):
        hidden = None
        for _ in range(10):
            hidden = super().forward(x, hidden)
        return hidden


def runs(share, wrap, statuses):
    """Return the parameters after each run. `share(tensor, even)` picks this process's rows."""
    found = {}
    for kind, count in [*((kind, 48) for kind in OPTIMIZERS), (LevenbergMarquardt, 12)]:
        model, even = wrap(network()), kind in LINE_SEARCH
        optimizer = kind(model.parameters(), **({"max_iter": 3} if even else {}))
        for _ in range(4):
            loss = step(optimizer, model, *(share(part, even) for part in data(count)))
        found[f"{kind.__name__} on {count}"] = flat(model)
        found[f"{kind.__name__}'s report on {count}"] = loss.detach()
        statuses.append(repr(optimizer.status))

    for kind, count in [(LevenbergMarquardt, 12), (LevenbergMarquardt, 48), (HessianFree, 48)]:
        model = wrap(network())
        first, *others = model.parameters()
        optimizer = kind([{"params": first, "weight_decay": 0.1}, {"params": others}])
        for _ in range(3):
            step(optimizer, model, *(share(part, False) for part in data(count)))
        found[f"{kind.__name__} on {count}, with decay"] = flat(model)

    for kind in (LevenbergMarquardt, HessianFree):
        model, (x, y) = wrap(network()), data()
        rows = slice(None) if (share(x, True)[0] == x[0]).all() else slice(0)
        optimizer = kind(model.parameters())
        found[f"{kind.__name__}, with an empty shard"] = step(optimizer, model, x[rows], y[rows])
        step(optimizer, model, x[rows], y[rows])
        assert error(model, x, y) < error(network(), x, y)

    model = wrap(network(Loop(8, 8)))
    optimizer = HessianFree(model.parameters())
    for _ in range(3):
        step(optimizer, model, *(share(part, False) for part in data()))
    found["recurrent"] = flat(model)

    for kind in (LBFGS, LevenbergMarquardt, HessianFree):
        model, (x, y) = network().requires_grad_(False), (share(part, True) for part in data())
        loss = step(kind(model.parameters()), model, x.clone().requires_grad_(), y)
        found[f"{kind.__name__}, frozen"] = loss.detach()

    model, (x, y) = wrap(network(outputs=2)), (share(part, False) for part in data())
    labels, chosen = (y[:, 0] > 0).long(), x[:, 0] > 0
    optimizer = HessianFree(model.parameters(), "cross_entropy")
    for _ in range(4):
        optimizer.step(lambda: (model(x), labels), lambda: (model(x[chosen]), labels[chosen]))
    return found | {"curvature batch": flat(model)}


def with_batch_norm(share):
    """Each rank normalizes by its own rows, so these runs have no match in one process."""
    found = {}
    for kind in (LBFGS, LevenbergMarquardt, HessianFree):
        model = DistributedDataParallel(network(nn.BatchNorm1d(8), nn.Dropout(0.1)))
        optimizer, (x, y) = kind(model.parameters()), (share(part, True) for part in data())
        for _ in range(2):
            step(optimizer, model, x, y)
        found[kind.__name__] = flat(model)
    return found


def unequal_start(rank):
    model = network()
    nn.init.constant_(model[0].bias, rank)
    try:
        step(LBFGS(model.parameters()), model, *data())
    except ValueError as error:
        if rank == 0:  # Alone, which would hang if it waited for the other.
            step(LBFGS(model.parameters(), distributed=False), model, *data())
        return str(error)
    return ""


def main(rank, folder):
    def share(tensor, even):
        return tensor[rank::2] if even else tensor[(torch.arange(len(tensor)) % 3 == 0) == rank]

    store, patience = dist.FileStore(str(folder / "store"), 2), datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=patience)
    statuses = []
    found = {
        "plain": runs(share, lambda model: model, statuses),
        "ddp": runs(share, DistributedDataParallel, statuses),
        "statuses": statuses,
        "batch norm": with_batch_norm(share),
        "refusal": unequal_start(rank),
    }
    torch.save(found, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
