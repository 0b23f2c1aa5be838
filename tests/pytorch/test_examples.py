"""The PyTorch examples run, and learn."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "steps", "most"),
    [("pinn", 10, 0.2), ("autoencoder", 10, 0.06), ("classifier", 1, 25), ("recurrent", 5, 0.06)],
)
def test_a_short_run_lowers_the_held_out_error(name, steps, most, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, str(steps)])
    try:
        runpy.run_path(str(EXAMPLES / f"{name}.py"))
    finally:
        torch.set_default_dtype(torch.float32)
    assert float(re.findall(r"held-out\D*([\d.e+-]+)", capsys.readouterr().out)[-1]) < most
