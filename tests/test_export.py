"""Fits as JSON and data frames, and the command's analyses."""

import csv
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from black_box import black_box

from osculate import Fit, FitError, curve_fit, load_pickle
from osculate.cli.main import main

STORED = Path(__file__).parent / "stored"
DECAY = "y ~ a*exp(-t/tau) + c"
T = np.tile(np.linspace(0, 5, 12), 3)
LABELS = np.repeat(["=1+1", "-5", 'a,"b"'], 12)
Y = np.repeat([2, 3, 4], 12) * np.exp(-T / 2) + 0.5 + 0.05 * np.sin(np.arange(36.0) ** 2)
TABLE = {"t": T, "y": Y, "run": LABELS, "dy": 0.05 + 0.01 * T, "dt": 0.1 + 0 * T}
KINDS = {
    "plain": {},
    "known": {"sigma": 0.1, "absolute_sigma": True},
    "weighted": {"sigma": "dy", "fixed": {"c": 0.5}, "bounds": {"tau": (0, 1.5)}},
    "tied": {"tied": {"c": "a/6"}},
    "global": {"by": "run", "shared": ["tau"], "tied": {"c": "a/6"}},
    "errors in x": {"sigma": 0.05, "sigma_x": "dt"},
}


def assert_alike(found, fit):
    by = {"by": "-5"} if fit.groups else {}
    assert found.params == pytest.approx(fit.params)
    assert tuple(found.derive("tau^2")) == pytest.approx(tuple(fit.derive("tau^2")), rel=1e-4)
    assert found.predict([1.0], **by).stderr == pytest.approx(fit.predict([1.0], **by).stderr, 1e-4)
    assert str(found) == str(fit)


@pytest.mark.parametrize("kind", KINDS)
def test_json_gives_back_the_fit(kind):
    fit = curve_fit(DECAY, TABLE, **KINDS[kind])
    again = Fit.from_json(fit.to_json())
    assert_alike(again, fit)
    assert_alike(pickle.loads(pickle.dumps(again)), fit)
    assert again.to_json() == fit.to_json() == pickle.loads(pickle.dumps(fit)).to_json()
    pd.testing.assert_frame_equal(again.to_frame(), fit.to_frame())
    if kind in ("plain", "known"):
        assert again.predict(1.0).prediction == pytest.approx(fit.predict(1.0).prediction)
    with pytest.raises(ValueError, match="does not hold the data"):
        again.interval("tau")


@pytest.mark.parametrize("kind", KINDS)
def test_stored_examples_open(kind):
    fit = curve_fit(DECAY, TABLE, **KINDS[kind])
    texts = json.loads((STORED / "fits_format_1.json").read_text("utf-8"))
    assert_alike(Fit.from_json(json.dumps(texts[kind])), fit)
    stored = load_pickle(STORED / "pickles-1" / "structured.pickle")[kind]
    assert_alike(stored, fit)
    assert stored.interval("tau") == pytest.approx(fit.interval("tau"), rel=1e-5)


@pytest.mark.parametrize("kind", ["plain", "known", "weighted"])
def test_the_json_of_the_first_release_says_enough(kind):
    fit = curve_fit(DECAY, TABLE, **KINDS[kind])
    newer = ("sigma", "absolute_sigma", "bounds")
    fields = {key: one for key, one in json.loads(fit.to_json()).items() if key not in newer}
    again = Fit.from_json(json.dumps(fields))
    assert again.predict(1.0).confidence == pytest.approx(fit.predict(1.0).confidence, rel=1e-4)
    if kind != "plain":
        with pytest.raises(ValueError, match="sigma"):
            _ = again.predict(1.0).prediction


def test_a_function_must_be_given_again():
    model = black_box(lambda t, a, tau: a * np.exp(-t / tau))
    fit = curve_fit(model, T, Y)
    assert fit.untraced in str(fit)
    with pytest.raises(ValueError, match="pass it"):
        Fit.from_json(fit.to_json()).predict(T)
    assert_alike(Fit.from_json(fit.to_json(), model), fit)


@pytest.mark.filterwarnings("ignore::scipy.optimize.OptimizeWarning")
def test_undetermined_and_failed_fits():
    again = Fit.from_json(curve_fit("a*b*t + c", T, Y).to_json())
    assert again.to_frame().loc["a"].tolist()[1:] == [np.inf, "undetermined"]
    with pytest.raises(FitError) as caught:
        curve_fit("exp(-k*t)", T + 1, -Y, [1])
    again = Fit.from_json(caught.value.fit.to_json())
    assert (again.reason, np.isnan(again.stderr["k"])) == (caught.value.reason, True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("fit.json", "text of a JSON object"),
        ("[]", "holds no fit"),
        ('{"format_version": 2}', "upgrade"),
        ('{"format_version": 1, "groups": []}', "separate fit for each group"),
        ('{"format_version": 1}', "not that of a whole fit"),
    ],
)
def test_other_text_is_refused(text, words):
    with pytest.raises(ValueError, match=words):
        Fit.from_json(text)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(TABLE | {"k": np.round(Y), "n": 5}).to_csv("runs.csv", index=False)

    def run(*arguments, formula=DECAY, status=0):
        assert main(["fit", "runs.csv", formula, *arguments]) == status
        return capsys.readouterr()[status == 2]

    return run


def test_the_command_prints_what_to_json_does(run):
    assert run("--json") == curve_fit(DECAY, TABLE).to_json() + "\n"
    for kind, arguments in {
        "global": ("--by", "run", "--shared", "tau", "--tie", "c=min(a/6,9)"),
        "errors in x": ("--sigma", "dy", "--sigma-x", "dt"),
    }.items():
        options = KINDS[kind] | ({"sigma": "dy"} if "sigma" in KINDS[kind] else {})
        found = Fit.from_json(run(*arguments, "--json"))
        assert found.stderr == pytest.approx(curve_fit(DECAY, TABLE, **options).stderr, rel=1e-5)
    found = run("--loss", "binomial", "--trials", "n", "--json", formula="k ~ expit(a + b*t)")
    fit = curve_fit("expit(a + b*t)", T, np.round(Y), loss="binomial", trials=5)
    assert json.loads(found)["stderr"] == pytest.approx(fit.stderr)


def test_derived_quantities_and_intervals_of_a_global_fit(run):
    asked = "--derive", "half=tau*ln(2)", "area=a*tau", "--interval", "half,a[-5]", "--level", "0.9"
    given = "--by", "run", "--shared", "tau,c", *asked
    fit = curve_fit(DECAY, TABLE, by="run", shared=["tau", "c"])
    found = json.loads(run(*given, "--json", "--csv", "out.csv", "--plot", "out.png", "--logy"))
    assert found["derived"]["area[-5]"]["stderr"] == pytest.approx(fit.derive("a*tau").stderr[1])
    assert found["intervals"]["half"] == pytest.approx(
        np.log(2) * np.array(fit.interval("tau", 0.9))
    )
    table = pd.read_csv("out.csv", index_col="name")
    assert table.loc["a[-5]", ["low", "high"]].tolist() == pytest.approx(fit.interval("a[-5]", 0.9))
    assert "90% profile interval" in run(*given)


@pytest.mark.parametrize("more", [(), ("--interval", "tau")])
def test_separate_fits_as_a_spreadsheet(run, more):
    text = run("--by", "run", "--tie", "c=0.5", "--derive", "+a*tau", *more, "--csv")
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["run"] for row in rows] == ["'=1+1", "-5", 'a,"b"']
    fit = curve_fit(DECAY, {"t": T[:12], "y": Y[:12]}, fixed={"c": 0.5})
    assert float(rows[0]["'+a*tau_stderr"]) == pytest.approx(fit.derive("a*tau").stderr)
    assert not more or float(rows[0]["tau_high"]) == pytest.approx(fit.interval("tau")[1])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--shared", "tau"), "--shared needs --by"),
        (("--by", "run", "--shared", "tao"), "--shared names 'tao'"),
        (("--tie", "a=c,c=a"), "circular"),
        (("--tie", "a"), "--tie needs NAME=FORMULA"),
        (("--derive", "a/b"), "names 'b'"),
        (("--interval", "b"), "no parameter 'b'"),
        (("--sigma-x", "dx"), "dx"),
        (("--logx",), "need --plot"),
        (("--csv", "runs.csv"), "would overwrite the data"),
        (("--csv", "--json"), "cannot both print"),
        (("--loss", "binomial"), "at most --trials"),
    ],
)
def test_bad_options_are_named(run, arguments, words):
    assert words in run(*arguments, status=2)
