"""Files as people save them give the same fit, or a message with the cause and the place."""

import io
import json
import sys

import numpy as np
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


T = np.arange(1, 21) / 4
Y = np.round(1500 * np.exp(-T / 2) + 10 * np.sin(9 * T), 2)
BODY = [f"north,{t},{y}" for t, y in zip(T, Y, strict=True)]
HEAD, DROP = "site,t,y", "--drop-bad-rows"
PAIRS = [row.removeprefix("north,") for row in BODY]


def text(*lines):
    return "\n".join(lines) + "\n"


def assert_fits(ended, t=T, y=Y):
    status, out, error = ended
    assert status == 0, error
    found = json.loads(out)
    assert found["points"] == len(t)
    assert list(found["params"].values()) == pytest.approx(np.polyfit(t, y, 1), abs=1e-5)


def assert_stops(ended, *phrases):
    status, out, error = ended
    assert (status, out, error.count("\n")) == (2, "", 1), error
    for phrase in phrases:
        assert phrase in error


# A row is split one way.

QUOTED = [
    *('"A, b"', ' "A, b"', '  "A, b"', '\t"A, b"', '"A, b"  ', '"A, b" c', '5" pipe', 'a""b'),
    *('"A\n# b"', '"A\n\nb\n"', '"A,\nb, c, d, e"', '""', '"""A"", b"', "O'Neil"),
]


@pytest.mark.parametrize("cell", QUOTED)
def test_quoted_cells_do_not_shift_the_columns(run, cell):
    rows = [f"{t},{cell},7,{y}" for t, y in zip(T, Y, strict=True)]
    assert_fits(ended := run(text("t,site,z,y,note", *rows)))
    assert not ended[2]
    line = 2 + len(rows) * (1 + cell.count("\n"))
    assert_stops(run(text("t,site,z,y,note", *rows, f"9,{cell},7,low")), f"line {line}:", "'low'")


@pytest.mark.parametrize("mark", [",", "   ", "\t"])
@pytest.mark.parametrize("names", [("A b", "A, b"), ("A b", "A  b"), ("A b", "A\nb")])
def test_quoted_groups_keep_their_text(run, mark, names):
    rows = [f'{T[k]}{mark}"{names[k % 2]}"{mark}{Y[k]}' for k in range(20)]
    groups = json.loads(run(text(mark.join("tgy"), *rows), "--by", "g")[1])["groups"]
    assert [(one["group"], one["points"]) for one in groups] == [(name, 10) for name in names]


# The header and the options settle the delimiter.


@pytest.mark.parametrize("mark", ["\t", ";", "|", "  "])
@pytest.mark.parametrize("header", [True, False])
def test_decimal_commas_are_no_delimiter(run, mark, header):
    rows = [row.replace(",", mark).replace(".", ",") for row in PAIRS]
    content, options = (
        (text(f"t{mark}y", *rows), ()) if header else (text(*rows), ("--columns=t,y",))
    )
    assert_fits(run(content, *options, "--decimal", ","))
    assert_stops(run(content, *options), "--decimal ,")


@pytest.mark.parametrize(("mark", "other"), [";,", ",;", "\t,", ",|", " ,", "|;"])
def test_marks_inside_cells_are_no_delimiter(run, mark, other):
    rows = [row.replace(",", mark) + mark + other.join("pqrs") for row in PAIRS]
    assert_fits(run(text(mark.join(["t", "y", other.join("klmn")]), *rows)))
    assert_fits(run(text(*rows), "--columns", "t,y,note"))


def test_a_delimiter_of_ones_own(run):
    assert_fits(run(text(HEAD, *BODY).replace(",", ":"), "--delimiter", ":"))


# Totals.


def summary(label, statistic=np.sum, rows=slice(None), digits=2):
    return f"{label},{statistic(T[rows]):.3f},{statistic(Y[rows]):.{digits}f}"


HALVES = slice(10), slice(10, 20)


def with_subtotals(label, statistic=np.sum):
    return [one for half in HALVES for one in (*BODY[half], summary(label, statistic, half))]


TOTALS = {
    **{word: [*BODY, summary(word)] for word in ("Total", "SUM:", "Summe", "Итого", "合计", "Σ")},
    "rounded": [*BODY, summary("Grand Total", digits=0)],
    "mean": [*BODY, "", summary("Moyenne", np.mean)],
    "on top": [summary("Total"), *BODY],
    "in a used column": [*BODY, f",Total,{Y.sum():.2f}"],
    "of the response alone": [*BODY, f"Total,0,{Y.sum():.2f}"],
    "subtotals": [*with_subtotals("north total"), summary("Total")],
    "means of blocks": with_subtotals("avg", np.mean),
    "statistics": [*BODY, summary("Mean", np.mean), summary("SD", np.std), summary("?", np.max)],
}


@pytest.mark.parametrize("options", [(), (DROP,)])
@pytest.mark.parametrize("rows", TOTALS.values(), ids=TOTALS)
def test_labelled_totals_are_left_out_and_counted(run, rows, options):
    assert_fits(ended := run(text(HEAD, *rows), *options))
    assert f"Left out {len(list(filter(None, rows))) - 20} row" in ended[2]


DOUBTFUL = {
    "no label": ([*BODY, summary("")], 22),
    "unknown label": ([*BODY, summary("Kokku")], 22),
    "mean": ([*BODY, summary("", np.mean)], 22),
    "sum, then mean": ([*BODY, summary(""), summary("", np.mean)], 22),
    "on top": ([summary(""), *BODY], 2),
    "subtotals": ([*with_subtotals("north"), summary("")], 12),
    "of the response alone": ([*BODY, f"north,5.25,{Y.sum():.2f}"], 22),
    "stale": ([*BODY, "Total,50,9000"], 22),
    "of each site": ([*BODY, "Total A,1,2", "Total B,3,4", "Total C,5,6"], 22),
    "maximum": ([*BODY, summary("Max", np.max)], 22),
    "below a mean": ([*BODY, summary("Mean", np.mean), "95% CI,0.69,170"], 23),
}


@pytest.mark.parametrize(("rows", "line"), DOUBTFUL.values(), ids=DOUBTFUL)
def test_the_user_decides_on_doubtful_totals(run, rows, line):
    assert_stops(run(text(HEAD, *rows)), f"line {line}:", "--totals drop", "--totals keep")
    assert_fits(run(text(HEAD, *rows), "--totals", "drop"))
    t, y = np.array([row.split(",")[1:] for row in rows], float).T
    assert_fits(run(text(HEAD, *rows), "--totals", "keep"), t, y)


def test_totals_among_bad_rows(run):
    rows = [*BODY, "north,6,n/a", f",{T.sum() + 6},{Y.sum():.2f}"]
    assert_fits(ended := run(text(HEAD, *rows), DROP))
    assert "1 row of totals, the first at line 23" in ended[2]
    assert "1 of 22 rows, the first at line 22" in ended[2]


def test_totals_are_no_group_and_join_none(run):
    rows = [*with_subtotals("Subtotal"), summary("Total")]
    rows[11:21] = [row.replace("north", "south") for row in rows[11:21]]
    groups = json.loads(run(text(HEAD, *rows), "--by", "site")[1])["groups"]
    assert [(one["group"], one["points"]) for one in groups] == [("north", 10), ("south", 10)]


def test_a_series_of_totals_is_a_group_of_its_own(run):
    parts = {"north": 1, "south": 2, "Total": 3}
    rows = [f"{site},{T[k]},{n * Y[k]:.2f}" for k in range(20) for site, n in parts.items()]
    groups = json.loads(run(text(HEAD, *rows), "--by", "site")[1])["groups"]
    assert [(one["group"], one["points"]) for one in groups] == [(site, 20) for site in parts]
    assert_fits(run(text(HEAD, *rows)), np.r_[T, T], np.r_[Y, 2 * Y])


def test_means_of_replicates_are_left_out(run):
    rows = []
    for t, y in zip(T, Y, strict=True):
        rows += [f"1,{t},{y - 1:.2f}", f"2,{t},{y + 1:.2f}", f"mean,{t},{y}", f"SD,{t},1.41"]
    assert_fits(run(text(HEAD, *rows)), np.r_[T, T], np.r_[Y - 1, Y + 1])


LOOKALIKES = {
    "proportional": (np.arange(4), 2.125 * np.arange(4)),
    "doubling": (2 ** np.arange(12), 3 * 2 ** np.arange(12)),
    "halving": (2 ** np.arange(12)[::-1], 3 * 2 ** np.arange(12)[::-1]),
    "symmetric": (np.r_[-5:0, 1:6, 0], np.r_[-5:0, 1:6, 0] * 2),
    "sweep": (np.r_[1, 2, 3, 2], np.r_[1.125, 2.25, 3.375, 2.25]),
    "far point": (np.r_[T, 60], np.r_[Y, 9000]),
    "centre points": (np.r_[1, 5, 3, 3, 1, 5, 3], np.r_[2, 10, 6.02, 6.04, 2.1, 9.9, 6.01]),
    "small counts": tuple(np.random.default_rng(0).integers(0, 4, (2, 3000))),
}


@pytest.mark.parametrize(("t", "y"), LOOKALIKES.values(), ids=LOOKALIKES)
def test_data_that_resemble_totals_are_fitted(run, t, y):
    assert_fits(run(text("t,y", *map("{},{}".format, t, y))), t, y)


@pytest.mark.parametrize(
    "labels",
    [["total"], ["min"], ["Total", "Free"], ["Y", "N"], [*"abcdefg", "total eclipse", *"hijkl"]],
)
def test_words_for_totals_may_name_data(run, labels):
    rows = [f"{labels[k % len(labels)]},{pair}" for k, pair in enumerate(PAIRS)]
    assert_fits(ended := run(text(HEAD, *rows)))
    assert not ended[2]


# A table ends where another begins.

SECOND = {
    "fewer columns": ["f,gain", "1000,3", "2000,4"],
    "as many": ["k,f,gain", "1,1,3", "2,2,4"],
    "as many, with higher numbers": ["", "k,f,gain", "1,1000,3", "2,2000,4"],
    "more": ["k,f,gain,phase,lag,z", "1,1000,3,4,5,6", "2,2000,4,5,6,7"],
    "reordered": ["site,y,t", "south,5.25,3", "south,6,4"],
    "the same below a title": ["", "Run 2", HEAD, *BODY[:5]],
    "a title with a count": ["CURVE2,TABLE,5", HEAD, "#,s,V", *BODY[:5]],
    "a title alone": ["", "Run 2", *BODY[:5]],
}


@pytest.mark.parametrize("mark", [",", "  "])
@pytest.mark.parametrize("options", [(), (DROP,)])
@pytest.mark.parametrize("second", SECOND.values(), ids=SECOND)
def test_the_first_table_is_fitted(run, second, options, mark):
    assert_fits(ended := run(text(HEAD, *BODY, *second).replace(",", mark), *options))
    assert f"Another table begins at line {23 if not second[0] else 22}" in ended[2]


@pytest.mark.parametrize("between", [HEAD, "\ufeff" + HEAD, "Run 2"])
def test_the_user_decides_on_a_series_that_starts_again(run, between):
    content = text(HEAD, *BODY, between, *BODY[:5])
    assert_stops(run(content, DROP), "line 22:", "--last-line 21", "--last-line 27 " + DROP)
    assert_fits(run(content, "--last-line", "21"))
    assert_fits(run(content, "--last-line", "27", DROP), np.r_[T, T[:5]], np.r_[Y, Y[:5]])


def test_a_second_header_that_is_a_comment(run):
    content = text("# t,y", *PAIRS, "# t,y", *PAIRS[:5]).replace(",", " ")
    assert_stops(run(content), "line 22:", "--last-line 21", "--skip 21")
    assert_fits(run(content, "--skip", "21"), T[:5], Y[:5])


def test_a_later_table_is_not_taken_in_silence(run):
    content = text(HEAD, *BODY, "", "site,t,y,a", "south,1,2,3", "south,2,3,5")
    assert_stops(run(content), "lines 1 and 23", "--last-line 22", "--skip 22")
    assert_fits(run(content, "--last-line", "22"))


@pytest.mark.parametrize("mark", [",", "  "])
@pytest.mark.parametrize(
    "row", [HEAD, "paused", "north,n/a,n/a", "north,failed,failed", "north,sensor,offline"]
)
def test_a_bad_row_does_not_end_the_table(run, row, mark):
    content = text(HEAD, *BODY[:10], row, *BODY[10:]).replace(",", mark)
    assert_stops(run(content), "line 12:")
    assert_fits(run(content, DROP))


def test_markers_around_rows_with_no_header(run):
    rows = [row.replace(",", "\t").replace(".", ",") for row in PAIRS]
    content = text("Spectrum", "Pixels: 20", ">>Begin<<", *rows, ">>End<<")
    assert_fits(run(content, "--columns", "t,y", "--decimal", ",", "--skip", "3", DROP))


# Preambles.

PREAMBLES = {
    "title": ["Spectrum"],
    "header": ["time,signal"],
    "keys": ["Pixels,20", "Gain,3.5", ""],
    "count": ["20"],
    "wide": ["Lamp, deuterium, 30 W, 2, 3"],
    "numbers, then words": ["20,2", "begin data"],
    "long": [f"key {k}: on; off" for k in range(1200)],
}


@pytest.mark.parametrize("lines", PREAMBLES.values(), ids=PREAMBLES)
def test_a_preamble_with_no_header_points_to_skip(run, lines):
    content, count = text(*lines, *PAIRS), len(list(filter(None, lines)))
    assert_stops(run(content, "--columns", "t,y"), f"--skip {count}.")
    assert_fits(run(content, "--columns", "t,y", "--skip", str(count)))


def test_numbers_in_a_preamble_are_not_fitted_with_bad_rows_dropped(run):
    assert_stops(run(text("20,2", "begin data", *PAIRS), "--columns", "t,y", DROP), "--skip 2")


@pytest.mark.parametrize("count", [1000, 2500])
def test_a_long_preamble_points_to_skip(run, count):
    content = text("unit,y", *["gain,high"] * (count - 1), HEAD, *BODY)
    assert_stops(run(content), f"--skip {count}.")
    assert_fits(run(content, "--skip", str(count)))


@pytest.mark.parametrize("title", ["Signal,y", "y,3", "y = a * t + b", "y against t"])
@pytest.mark.parametrize("mark", [",", "  "])
def test_a_preamble_may_use_the_formulas_names(run, title, mark):
    assert_fits(run(text(title, "gain,2", "") + text("t,y", *PAIRS).replace(",", mark)))


def test_a_header_with_a_caption_points_to_skip(run):
    assert_stops(run(text("Data: t y", *PAIRS).replace(",", " ")), "line 2", "--skip", "--columns")
