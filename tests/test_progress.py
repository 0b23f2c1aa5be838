"""The live line, the table of iterations, and silence."""

import io
import sys

import numpy as np
import pytest
from scipy.optimize import rosen

from osculate import curve_fit, least_squares, minimize
from osculate.api import progress

T = np.linspace(0, 5, 20)
SOLVES = {
    "minimize": lambda **given: minimize(rosen, [-1.2, 1], **given),
    "least_squares": lambda **given: least_squares(np.expm1, [1, 2], "2-point", **given),
    "curve_fit": lambda **given: curve_fit("exp(-k*t)", T, 2**-T, [3], jac="2-point", **given),
}
each_solve = pytest.mark.parametrize("solve", SOLVES.values(), ids=SOLVES)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def every_solve_is_long(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0.0)


@each_solve
def test_a_terminal_gets_a_line_that_is_then_erased(solve, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    solve(progress=False)
    assert "iteration" not in terminal.getvalue()
    solve()
    *_, last, erased, rest = terminal.getvalue().split("\r")
    assert last.startswith("iteration")
    assert (erased, rest) == (" " * len(last.rstrip()), "")


@each_solve
def test_a_pipe_gets_nothing(solve, capsys):
    solve()
    assert capsys.readouterr() == ("", "")


@each_solve
def test_the_table_has_a_row_for_each_iteration(solve, capsys):
    result = solve(progress="table")
    head, *rows = capsys.readouterr().out.splitlines()
    assert head.split()[0] == "iteration"
    assert int(rows[-1].split()[0]) == pytest.approx(result.nit, abs=1)
    assert result.x.tolist() == solve().x.tolist()


def test_an_unknown_display_is_refused():
    with pytest.raises(ValueError, match="`progress` must be"):
        minimize(rosen, [0, 0], progress="bar")
