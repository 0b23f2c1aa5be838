"""`osculate fit` and `osculate compare`, as a user runs them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from osculate import curve_fit
from osculate.cli.main import main
from osculate.compiled import cache

DECAY = "y ~ a*exp(-t/tau) + c"
T = np.linspace(0, 5, 40)
Y = 3 * np.exp(-T) + 0.5 + 0.02 * np.random.default_rng(0).normal(size=40)
STORED = json.loads((Path(__file__).parent / "stored" / "format_1.json").read_text())


def write(name, **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("decay.csv", t=T, y=Y, err=0.02 + 0.01 * T, g=["B", "01", "01", "$x"] * 10)


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main([*arguments, "--json"]) == status
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


@pytest.mark.parametrize("tau", [1e-6, 1.0, 1e6])
def test_a_decay_in_any_units(run, tau):
    write("scaled.csv", t=tau * T, y=Y)
    found, exact = run("fit", "scaled.csv", DECAY), curve_fit(DECAY, tau * T, Y, [3, tau, 0.5])
    assert found["params"] == pytest.approx(exact.params, rel=1e-7)
    assert found["stderr"] == pytest.approx(exact.stderr, rel=1e-5)


def assert_matches(found, stored):
    assert type(found) is type(stored)
    if isinstance(stored, dict):
        assert list(found) == list(stored)
        found, stored = ([one[k] for k in one if k != "seconds"] for one in (found, stored))
    if isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_matches(*pair)
    else:
        assert found == (pytest.approx(stored, abs=1e-6) if type(stored) is float else stored)


@pytest.mark.parametrize("example", STORED, ids=["fit", "groups", "compare"])
def test_format_1_is_as_stored(run, example):
    write("small.csv", x=[0, 1, 2, 3, 4], y=[1, 3, 4, 8, 9], g="aaaab")
    found = run(*example["arguments"], status=example["status"])
    for one, stored in zip(found.get("runs", []), example["output"].get("runs", []), strict=True):
        one.update({key: type(one[key])(stored[key]) for key in ("iterations", "evaluations")})
    assert_matches(found, example["output"])


def test_options_reach_the_fit(run):
    given = "--start", "a=2,c=0.4", "--bounds", "tau=0:0.9", "a=:9", "--fix", "c", "--sigma", "err"
    found = run("fit", "decay.csv", DECAY, *given, "--absolute-sigma", "--loss", "huber")
    options = {"bounds": {"tau": (0, 0.9)}, "fixed": {"c": 0.4}, "loss": "huber"}
    fit = curve_fit(DECAY, T, Y, None, 0.02 + 0.01 * T, True, **options)
    assert found["params"] == pytest.approx(fit.params)
    assert found["stderr"] == pytest.approx(fit.stderr)
    assert (found["fixed"], found["on_bound"]) == (["c"], ["tau"])


def test_undetermined_errors_are_null(run):
    found = run("fit", "decay.csv", "y ~ a*b*t + c")
    assert (found["stderr"]["a"], found["undetermined"]) == (None, ["a", "b"])


@pytest.mark.parametrize("formula", [DECAY, "y ~ a*exp(-t) + b*err"])
def test_each_group_gets_the_fit_of_its_own_rows(run, formula):
    groups = run("fit", "decay.csv", formula, "--by", "g", "--plot", "g.png")["groups"]
    assert [(one["group"], one["points"]) for one in groups] == [("B", 10), ("01", 20), ("$x", 10)]
    alone = curve_fit(formula, {"t": T[3::4], "y": Y[3::4], "err": 0.02 + 0.01 * T[3::4]})
    assert groups[2]["params"] == pytest.approx(alone.params)
    assert groups[2]["stderr"] == pytest.approx(alone.stderr, rel=1e-5)
    assert Path("g.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.csv", DECAY], "absent.csv: No such file"),
        (["decay.csv"], "FORMULA"),
        (["decay.csv", "y ~ a*exp(-T/tau)"], "only in case"),
        (["decay.csv", "log(y - 1) ~ a*t"], "not valid in log(y - 1)"),
        (["decay.csv", DECAY, "--start", "tua=1"], "--start names 'tua'"),
        (["decay.csv", DECAY, "--start", "tau=1,5"], "decimal point"),
        (["decay.csv", DECAY, "--fix", "c"], "needs a number for c"),
        (["decay.csv", DECAY, "--fix", "c=3", "--bounds", "c=0:1"], "outside its --bounds"),
        (["decay.csv", DECAY, "--bounds", "tau=2:1"], "leave no room"),
        (["decay.csv", DECAY, "--bounds", "tau=2"], "LOW:HIGH"),
        (["decay.csv", DECAY, "--sigma", "t"], "line 2: column 't' has '0.0', not a positive"),
        (["decay.csv", DECAY, "--by", "gg"], "Did you mean 'g'"),
        (["decay.csv", DECAY, "--plot", "absent/out.png"], "no folder"),
        (["decay.csv", DECAY, "--plot", "decay.csv"], ".png"),
    ],
)
def test_bad_input_is_one_line_and_leaves_no_file(capsys, arguments, cause):
    assert main(["fit", "--plot", "out.png", *arguments]) == 2
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert cause in error
    assert [path.name for path in Path().iterdir()] == ["decay.csv"]


def test_a_failed_fit_exits_with_1_and_keeps_an_old_picture(run):
    Path("out.png").write_text("old")
    found = run("fit", "decay.csv", "y ~ sqrt(-1 - a^2)*t", "--plot", "out.png", status=1)
    assert (found["success"], found["stderr"]) == (False, {"a": None})
    assert Path("out.png").read_text() == "old"


def test_the_module_runs_as_a_program():
    command = [sys.executable, "-m", "osculate", "fit", "-", DECAY, "--plot", "out.svg"]
    ended = subprocess.run(command, input=Path("decay.csv").read_bytes(), capture_output=True)
    complaints = [line for line in ended.stderr.splitlines() if b"compiling" not in line]
    assert (ended.returncode, complaints) == (0, [])
    assert b"Converged: 40 points" in ended.stdout
    assert "<svg" in Path("out.svg").read_text()


def test_compare_prints_a_row_for_each_method(capsys):
    assert main(["compare", "booth", "--plot", "paths.png"]) == 0
    _, _, head, *rows = capsys.readouterr().out.splitlines()
    assert head.split()[2:5] == ["iterations", "evaluations", "time"]
    assert len(rows) == 8
    assert all(row.endswith("x=1, y=3") for row in rows)
    assert Path("paths.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["rosenbrock", "beale", "himmelblau", "powell", "wood"])
def test_the_classic_functions_reach_zero(run, name):
    assert run("compare", name, "--methods", "newton,lbfgs")["runs"][0]["value"] < 1e-9


def test_compare_takes_a_formula_with_bounds(run):
    given = "--start", "x=3", "--bounds", "x=2:", "--methods", "newton,cg"
    runs = run("compare", "(y - 5)^2 + x^2", *given)["runs"]
    assert [one["x"] for one in runs] == [pytest.approx({"x": 2, "y": 5})] * 2
    assert not run("compare", "x + y", "--methods", "bfgs", status=1)["runs"][0]["success"]


@pytest.mark.parametrize("arguments", [["fit", "decay.csv", DECAY], ["compare", "booth"], ["-h"]])
def test_a_closed_standard_output_is_an_error(capsys, monkeypatch, arguments):
    monkeypatch.setattr(sys, "stdout", None)
    assert main(arguments) == 2
    assert "Standard output is closed" in capsys.readouterr().err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("arguments", [["fit", "decay.csv", DECAY], ["--version"]])
def test_a_full_standard_output_is_an_error(capsys, monkeypatch, arguments):
    with open("/dev/full", "w") as full:  # Closing it would fail if any text were still waiting.
        monkeypatch.setattr(sys, "stdout", full)
        assert main(arguments) == 2
    assert capsys.readouterr().err.startswith("osculate: Standard output cannot be written: No")


def test_a_closed_standard_input_is_an_error(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert main(["fit", "-", DECAY]) == 2
    assert "Standard input is closed" in capsys.readouterr().err


def test_notes_stay_out_of_the_json_when_standard_error_is_closed(run, monkeypatch):
    write("gap.csv", t=[*T, 6], y=[*Y, ""])
    monkeypatch.setattr(sys, "stderr", None)
    assert run("fit", "gap.csv", DECAY, "--drop-bad-rows")["points"] == 40


def test_compile_runs_its_jobs_or_names_the_folder(capsys, monkeypatch):
    assert main(["compile"]) == 0
    assert str(cache.FOLDERS[-1]) in capsys.readouterr().out
    monkeypatch.setattr(cache, "is_writable", lambda folder: False)
    assert main(["compile"]) == 2
    assert f"{cache.FOLDERS[-1]} cannot be written" in capsys.readouterr().err
