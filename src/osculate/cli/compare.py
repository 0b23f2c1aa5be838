"""`osculate compare`: run several methods on one function."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

from osculate.api.assembly import METHODS
from osculate.api.minimize import minimize
from osculate.api.results import Result
from osculate.cli import settings
from osculate.cli.output import check_picture, print_json, save_picture
from osculate.cli.streams import say
from osculate.formula.model import Formula
from osculate.problems.inputs import choice, suggestion
from osculate.problems.reasons import Reason
from osculate.reports.axes import literal, pyplot
from osculate.reports.run_plots import plot_convergence, plot_paths
from osculate.reports.text import aligned

EXAMPLE = 'osculate compare "(1-x)^2 + 100*(y-x^2)^2" --start x=-1.2,y=1 --plot paths.png'
# Each function, and its usual start.
CLASSICS: dict[str, tuple[str, tuple[float, ...]]] = {
    "rosenbrock": ("(1 - x)^2 + 100*(y - x^2)^2", (-1.2, 1)),
    "beale": ("(1.5 - x + x*y)^2 + (2.25 - x + x*y^2)^2 + (2.625 - x + x*y^3)^2", (1, 1)),
    "booth": ("(x + 2*y - 7)^2 + (2*x + y - 5)^2", (-4, -2)),
    "himmelblau": ("(x^2 + y - 11)^2 + (x + y^2 - 7)^2", (0, 0)),
    "powell": ("(a + 10*b)^2 + 5*(c - d)^2 + (b - 2*c)^4 + 10*(a - d)^4", (3, -1, 0, 1)),
    "wood": (
        "(1 - a)^2 + 100*(b - a^2)^2 + (1 - c)^2 + 90*(d - c^2)^2"
        " + 10*(b + d - 2)^2 + 0.1*(b - d)^2",
        (-3, -1, -3, -1),
    ),
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("function", metavar="FUNCTION", help=f"a formula to minimize, or: {', '.join(CLASSICS)}")
    settings.add_list(parser, "--start", "NAME=VALUE", "where to start (default for a formula: 1)")
    settings.add_list(parser, "--bounds", "NAME=LOW:HIGH", "limits; either side may be empty")
    settings.add_list(parser, "--methods", "METHOD", f"default: {', '.join(METHODS)}")
    add("--plot", type=Path, metavar="OUT.png", help="save a picture: .png, .pdf or .svg")
    add("--json", action="store_true", help="print JSON in place of the table")


def run(given: Namespace) -> int:
    start, bounds = settings.values(given.start, "--start"), settings.ranges(given.bounds)
    methods = [choice(name, METHODS, "method") for name in settings.entries(given.methods)]
    formula, usual = _function(given.function, [*start, *bounds])
    names = list(usual)
    settings.require_known({"--start": start, "--bounds": bounds}, names)
    check_picture(given.plot)
    order = [names.index(name) for name in formula.parameters]

    def fun(x: Any) -> Any:
        return formula(None, *x[order])

    limits = [bounds.get(name, (None, None)) for name in names] if bounds else None
    x0 = list((usual | start).values())
    runs = {method: _timed(fun, x0, method, limits) for method in methods or METHODS}
    solved = any(result.success for result in runs.values())
    if given.plot and solved:
        save_picture(_draw(fun, runs, names, given.function), given.plot)
    rows = [_fields(result, names) for result in runs.values()]
    if given.json:
        print_json({"formula": formula.text, "start": usual | start, "runs": rows})
    else:
        print(f"Minimizing {formula.text} from {_point(usual | start)}\n")
        head = ["method", "verdict", "iterations", "evaluations", "time", "value", "at"]
        print("\n".join(aligned([head, *map(_row, rows)])))
    if not solved:
        say(f"No method found a minimum. {next(iter(runs.values())).message}")
    return 0 if solved else 1


def _function(text: str, declared: list[str]) -> tuple[Formula, dict[str, float]]:
    """Return the formula, and its variables in alphabetical order with their usual starts."""
    if text.isidentifier() and text.lower() not in CLASSICS:
        raise ValueError(f"There is no test function {text!r}.{suggestion(text, CLASSICS)}")
    text, start = CLASSICS.get(text.lower(), (text, ()))
    formula = Formula(text, (), declared)
    if formula.left:
        raise ValueError(
            "`compare` minimizes an expression such as 'x^2 + y^2', with no left side."
        )
    names = sorted(formula.parameters)
    return formula, dict(zip(names, map(float, start or [1] * len(names)), strict=True))


def _timed(fun: Callable[..., Any], x0: list[float], method: str, bounds: Any) -> Result:
    """The first run keeps the path and loads compiled code. The second is the one timed."""
    for history in (True, False):
        began = perf_counter()
        result = minimize(fun, x0, method=method, bounds=bounds, history=history)
        if result.reason == Reason.INTERRUPTED:
            raise KeyboardInterrupt
        if history:
            kept = result
    kept["seconds"] = perf_counter() - began
    return kept


def _fields(result: Result, names: list[str]) -> dict[str, Any]:
    return {
        "method": result.method,
        "success": result.success,
        "reason": str(result.reason),
        "iterations": result.nit,
        "evaluations": result.nfev,
        "seconds": result.seconds,
        "value": result.fun,
        "x": dict(zip(names, result.x.tolist(), strict=True)),
    }


def _point(x: dict[str, float]) -> str:
    return ", ".join(f"{name}={value:.6g}" for name, value in x.items())


def _row(run: dict[str, Any]) -> list[str]:
    counts = f"{run['iterations']:,}", f"{run['evaluations']:,}", f"{1e3 * run['seconds']:.1f} ms"
    return [run["method"], run["reason"], *counts, f"{run['value']:.6g}", _point(run["x"])]


def _draw(fun: Callable[..., Any], runs: dict[str, Result], names: list[str], title: str) -> Any:
    """Paths are drawn for two variables, and convergence for any number."""
    panels = 1 + (len(names) == 2)
    layout = {"figsize": (1 + 5.5 * panels, 5), "layout": "constrained", "squeeze": False}
    figure, (axes,) = pyplot().subplots(1, panels, **layout)
    plot_convergence(runs, axes[-1])
    if panels == 2:
        plot_paths(fun, runs, axes[0]).set(xlabel=literal(names[0]), ylabel=literal(names[1]))
        axes[0].get_legend().remove()
    figure.suptitle(literal(title), wrap=True)
    return figure
