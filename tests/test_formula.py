"""Formulas: their grammar, their limits, and which names are data."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

from osculate import curve_fit, fit_many
from osculate.formula.grammar import FUNCTIONS, evaluate, parse
from osculate.formula.model import Formula

T = np.linspace(0, 5, 40)
Y = 3 * np.exp(-T / 2) + 0.5


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1 + 2*3", 7),
        ("2^3^2", 512),
        ("2**-1*4", 2),
        ("-x^2", -9),
        ("8/4/2 - 1 - 1", -1),
        ("1e1 + .5 + 2.", 12.5),
        ("2×x − 1", 5),
        ("(x > 1) + (x >= 3) + (x < 3)", 2),
        ("where(x > 5, 1, max(x, 2))", 3),
    ],
)
def test_arithmetic(text, value):
    assert evaluate(parse(text)[1], {"x": 3.0}) == value


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("y ~ 2x", "'x' at character 6"),
        ("y ~ a*(x", "closing bracket"),
        ("y ~ a*", "ends where it needs a number"),
        ("y ~ a*expp(x)", "Did you mean 'exp'"),
        ("y ~ max(a)", "takes 2 arguments"),
        ("y ~ a*x²", "write powers with"),
        ("y ~ a*(0 < x < 1)", "do not chain"),
        ("y ~ a*np.exp(x)", "'.' at character 9"),
        ("y ~ print('x')", "no function"),
        ("y ~ a*X", "only in case"),
        ("y ~ a*`x x`", "no column 'x x'"),
        ("y ~ a*z + b", "uses none of the data"),
        ("y ~ 2*x", "no parameters"),
        ("a*x", "on the left"),
        ("y ~ " + "(" * 51 + "a*x" + ")" * 51, "50 levels"),
        ("y ~ " + "-" * 3000 + "a", "50 levels"),
        ("y ~ a" + "+x" * 2000, "limit is 4,000"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_formula_names_its_fault(text, cause):
    with pytest.raises(ValueError, match=cause):
        curve_fit(text, {"x": T, "y": Y})


@pytest.mark.parametrize("name", [name for name, (_, count) in FUNCTIONS.items() if count == 1])
def test_every_function_is_traced(name):
    x = np.linspace(0.1, 0.9, 9) + name.endswith("cosh")
    fit = curve_fit(
        f"{name}(b*x) + b*x^3", x, (FUNCTIONS[name][0] or getattr(special, name))(x) + x**3, [1.01]
    )
    assert fit.derivatives == "tape"
    assert fit.cost < 1e-25


@pytest.mark.parametrize(
    "table",
    [
        {"t": T, "y": Y},
        pd.DataFrame({"t": T, "y": Y, "note": "text"}),
        np.rec.array([T, Y], names="t,y"),
    ],
    ids=["dict", "pandas", "records"],
)
def test_tables(table):
    fit = curve_fit("y ~ a*exp(-t/tau) + c", table)
    assert fit.params == pytest.approx({"a": 3, "tau": 2, "c": 0.5})
    assert fit.predict(table).value == pytest.approx(Y)


def test_plain_arrays_and_many_traces():
    assert curve_fit("a*e^(-x/tau) + c", T, Y).x == pytest.approx([3, 2, 0.5])
    fits = fit_many("a*exp(-t/tau) + c", T, [Y, 2 * Y], {"a": 1, "tau": 1, "c": 1})
    assert fits.params["a"] == pytest.approx([3, 6])


def test_quoted_names_transformed_response_and_sigma_by_name():
    table = {"dure\u0301e (s)": T, "T": T**2, "n": np.exp(1 + 2 * T - T**2), "err": 1 + T}
    fit = curve_fit("log(n) ~ lambda + b*`durée (s)` + τ*T", table, sigma="err")
    assert fit.params == pytest.approx({"lambda": 1, "b": 2, "τ": -1})


def test_a_start_settles_that_a_name_is_a_parameter():
    fit = curve_fit("y ~ a*exp(-t/T) + c", {"t": T, "y": Y}, p0={"T": 1})
    assert fit.params["T"] == pytest.approx(2)


def test_e_is_a_parameter_unless_it_is_only_raised():
    assert Formula("d*x + e", ["x"]).parameters == ["d", "e"]
    assert Formula("d*e^x + pi", ["x"]).parameters == ["d"]
