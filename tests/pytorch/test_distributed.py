"""Two gloo processes, each with a share of the data, beside one process with all of it."""

import os
import subprocess
import sys

import pytest
import torch
import two_ranks
from small_problems import OPTIMIZERS, data, error, network, step
from torch.nn.utils import vector_to_parameters

from osculate.torch import LBFGS


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = ([sys.executable, two_ranks.__file__, rank, folder] for rank in "01")
    processes = [subprocess.Popen(command, env=os.environ | loopback) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("model", ["plain", "ddp"])
def test_two_processes_match_one(ranks, model):
    alone = two_ranks.runs(lambda tensor, even: tensor, lambda model: model, [])
    torch.testing.assert_close(ranks[0][model], alone, atol=1e-8, rtol=0)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_two_processes_lower_the_loss_on_all_the_data(ranks, kind):
    model = network()
    before = error(model, *data())
    vector_to_parameters(ranks[0]["plain"][f"{kind.__name__} on 48"], model.parameters())
    assert error(model, *data()) < before


@pytest.mark.parametrize("model", ["plain", "ddp", "batch norm"])
def test_every_rank_takes_the_same_steps(ranks, model):
    torch.testing.assert_close(ranks[0][model], ranks[1][model], atol=0, rtol=0)


def test_every_rank_has_the_same_status(ranks):
    assert ranks[0]["statuses"] == ranks[1]["statuses"] != []


def test_ranks_that_start_apart_are_refused(ranks):
    assert all("different parameters" in found["refusal"] for found in ranks)


def test_asking_for_ranks_that_are_not_there():
    model = network()
    with pytest.raises(RuntimeError, match="init_process_group"):
        step(LBFGS(model.parameters(), distributed=True), model, *data())
