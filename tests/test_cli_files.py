"""Files as people save them give the same fit, or a message with the cause and the place."""

import io
import json
import sys

import pytest

from osculate.cli.main import main

ROWS = "0.5,-1.25\n1.5,2.5\n2.5,4.75\n3.5,7.5\n4.5,1009.25\n"
CLEAN = "t,y\n" + ROWS
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture
def run(tmp_path, capsys):
    def run(content, *options, name="data.csv", formula="y ~ a*t + b"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return main(["fit", str(path), formula, "--json", *options]), *capsys.readouterr()

    return run


SAME = {
    "semicolons": (SEMICOLONS,),
    "tabs": (CLEAN.replace(",", "\t"),),
    "aligned": (CLEAN.replace(",", "   ").replace("\n", " \n  "),),
    "padded": (CLEAN.replace(",", " , "),),
    "mark and CRLF": ("\ufeff" + CLEAN.replace("\n", "\r\n"),),
    "CR": (CLEAN.replace("\n", "\r"),),
    "blank rows": ("\n\n" + CLEAN.replace("\n", "\n\n  \n,\n"),),
    "title": ("Run 7, y against t\nunit,y\n\n" + CLEAN,),
    "padded title": ("Run 7,\n,\n" + CLEAN,),
    "comments": ("# t,y\n" + CLEAN.replace("2.5,4", "# it's a, b, c\n2.5,4"),),
    "savetxt": ("# y against t\n# " + CLEAN.replace(",", " "),),
    "mark over no column": (("#,t,y,z\n" + ROWS.replace("\n", ",1\n")).replace(",", "\t"),),
    "trailing commas": ("t,y\n" + ROWS.replace("\n", ",,,\n"),),
    "quotes": ('"t","y",note\n' + ROWS.replace("\n", ',"a, ""b""\nc"\n'),),
    "true minus": (CLEAN.replace("-", "−"),),
    "decimal commas": (SEMICOLONS.replace(".", ","), "--decimal", ","),
    "thousands": (
        SEMICOLONS.replace(".", ",").replace("1009", "1.009"),
        "--decimal",
        ",",
        "--thousands",
        ".",
    ),
    "utf-16": (CLEAN.encode("utf-16"), "--encoding", "utf-16"),
    "no header": ("1,2\n" + ROWS, "--columns", "t,y", "--skip", "1"),
    "dropped": (CLEAN + "5.5,n/a\n,3\n", "--drop-bad-rows"),
}


@pytest.mark.parametrize("case", SAME.values(), ids=SAME)
def test_the_same_fit_as_a_clean_file(run, case):
    assert run(*case)[:2] == (0, run(CLEAN)[1])


REFUSED = {
    "decimal commas": (SEMICOLONS.replace(".", ","), "line 2", "--decimal ,"),
    "unquoted decimal commas": (CLEAN.replace(".", ","), "line 2", "4 cells for 2 columns"),
    "either kind of comma": (SEMICOLONS + "5;1,234\n", "line 7", "or else --thousands"),
    "encoding": (("°C\n" + CLEAN).encode("cp1252"), "line 1", "--encoding"),
    "utf-16": (CLEAN.encode("utf-16-le"), "not utf-8", "--encoding"),
    "text": ("title\n\n" + CLEAN + "# c\n\n5,high\n", "line 11: column 'y' has 'high'", "--drop"),
    "spreadsheet error": (CLEAN + "#N/A,3\n", "line 7", "#N/A"),
    "infinity": (CLEAN + "5,inf\n", "line 7", "finite"),
    "short row": (CLEAN + "5\n", "line 7", "is empty"),
    "long last row": (CLEAN + "5,6,7\n", "line 7", "3 cells"),
    "short aligned row": ("t y z\n1 2 3\n2 4\n3 5 6\n", "line 3", "2 cells for 3"),
    "ditto marks": ('t,y,n\n1,2,"\n2,3,x\n3,4,"\n4,6,x\n5,7,x\n', "line 2", "quotation mark"),
    "open quote": ('t,y,n\n1,2,a\n2,3,"b\n3,4,c\n4,6,d\n', "line 3", "quotation mark"),
    "numbers above": ("1,2\n" + CLEAN, "line 1", "--skip 1"),
    "no header": (ROWS, "no column 'y'", "--columns"),
    "case": (CLEAN.replace("y", "Y"), "'Y'", "only in case"),
    "twins": ("t,y,y\n1,2,3\n", "two columns", "'y'"),
    "header alone": ("t,y\n", "data.csv", "no rows"),
    "empty": ("", "data.csv", "empty"),
}


@pytest.mark.parametrize(("content", "place", "cause"), REFUSED.values(), ids=REFUSED)
def test_one_line_with_the_place_and_the_cause(run, content, place, cause):
    status, out, error = run(content)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert place in error
    assert cause in error


def test_rows_left_out_are_counted(run):
    assert "1 of 6 rows, the first at line 7" in run(CLEAN + "5,?\n", "--drop-bad-rows")[2]
    assert "1 comment line, the first at line 7" in run(CLEAN + "#5,6\n")[2]


def test_numbers_in_another_notation_are_never_dropped_or_misread(run):
    assert "--decimal ," in run(SEMICOLONS + "5;x\n6;7,5\n", "--drop-bad-rows")[2]
    assert "decimal point" in run(SEMICOLONS, "--decimal", ",")[2]


def test_a_late_fault_in_a_long_file_is_found(run):
    assert "line 50002" in run("t,y\n" + 10_000 * ROWS + "1,2,3,4,5\n" + ROWS)[2]


def test_names_stay_text(run):
    run(CLEAN.replace("7.5", "99"), name="a1.csv")
    awkward = CLEAN.replace("t,", '"durée; ""s"" {0} $1 it\'s",')
    formula = 'y ~ a*`durée; "s" {0} $1 it\'s` + b'
    out = run(awkward, name="a[1]'.csv", formula=formula)[1]
    assert json.loads(out)["params"] == json.loads(run(CLEAN)[1])["params"]


def test_standard_input(run, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    assert main(["fit", "-", "y ~ a*t + b", "--json"]) == 0
    assert capsys.readouterr().out == run(CLEAN)[1]
