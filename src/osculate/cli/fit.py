"""`osculate fit`: fit a formula to the columns of a file."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import numpy as np

from osculate.cli import groups, settings
from osculate.cli.output import check_folder, check_picture, print_json, save_picture
from osculate.cli.reading import table
from osculate.cli.reading.dataset import Dataset, load
from osculate.cli.requests import Requests, report_rows
from osculate.cli.spreadsheet import STANDARD_OUTPUT, rows_of_fit, write_csv
from osculate.cli.streams import say
from osculate.fitting.stored.export import fields_of
from osculate.problems.losses import LOSSES
from osculate.reports.axes import literal
from osculate.reports.report import as_text

EXAMPLE = 'osculate fit decay.csv "y ~ a*exp(-t/tau) + c" --bounds tau=0: --plot decay.png'


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a table with a header, or - for standard input")
    add("formula", metavar="FORMULA", help="names that are columns are data, the rest parameters")
    settings.add_list(parser, "--start", "NAME=VALUE", "first guesses (default: searched for)")
    settings.add_list(parser, "--bounds", "NAME=LOW:HIGH", "limits; either side may be empty")
    settings.add_list(parser, "--fix", "NAME=VALUE", "parameters to hold still")
    settings.add_list(parser, "--tie", "NAME=FORMULA", "parameters that follow from others")
    settings.add_list(parser, "--constraint", "RELATION", "such as 't1 <= t2'")
    add("--sigma", metavar="COLUMN", help="the standard deviation of each point, or a number")
    settings.add_list(parser, "--sigma-x", "COLUMN", "that of x, or a number; or PREDICTOR=COLUMN")
    add("--absolute-sigma", action="store_true", help="do not rescale errors by the scatter")
    add("--loss", choices=LOSSES, default="linear", metavar="NAME", help=", ".join(LOSSES))
    add("--loss-scale", type=float, metavar="SIZE", help="where outliers begin (default: 1)")
    add("--trials", metavar="COLUMN", help="for --loss binomial: a column or a number (default: 1)")
    add("--by", metavar="COLUMN", help="make one fit for each value of this column")
    settings.add_list(parser, "--shared", "NAME", "with --by: one global fit, with these in common")
    settings.add_list(parser, "--derive", "[NAME=]FORMULA", "quantities to report, with errors")
    settings.add_list(parser, "--interval", "NAME", "parameters or quantities to profile")
    add("--level", type=float, default=0.95, help="that of the intervals (default: 0.95)")
    add("--plot", type=Path, metavar="OUT.png", help="save a picture: .png, .pdf or .svg")
    add("--logx", action="store_true", help="give the picture a logarithmic x axis")
    add("--logy", action="store_true", help="give the picture a logarithmic y axis")
    add(
        "--csv",
        type=Path,
        nargs="?",
        const=STANDARD_OUTPUT,
        metavar="OUT.csv",
        help="save the results as a table, or with no name, print it in place of the report",
    )
    add("--json", action="store_true", help="print JSON in place of the report")
    table.add_arguments(parser)


def run(given: Namespace) -> int:
    start, bounds = settings.values(given.start, "--start"), settings.ranges(given.bounds)
    fixed = settings.values(given.fix, "--fix", start)
    options = {"p0": start, "bounds": bounds, "fixed": fixed} | _loss_options(given)
    tied, shared = settings.formulas(given.tie, "--tie"), settings.entries(given.shared)
    if shared and given.by is None:
        raise ValueError("--shared needs --by COLUMN.")
    _check_outputs(given)
    data = load(given, [*start, *bounds, *fixed, *tied, *shared])
    if given.sigma_x and given.sigma is None:
        data.notes.append(
            "With no --sigma, the standard deviation of y counts as 1 beside --sigma-x."
        )
    by_flag: dict[str, Any] = {"--start": start, "--bounds": bounds, "--fix": fixed}
    by_flag |= {"--tie": tied, "--shared": shared}
    settings.require_known(by_flag, data.model.parameters, bool(shared))
    requests = Requests.from_options(given, data.model.parameters)
    links = {"tied": tied, "constraints": settings.entries(given.constraint)}
    options |= {name: one for name, one in links.items() if one}
    options |= {"by": data.labels, "shared": shared} if shared else {}
    for name, (low, high) in bounds.items():
        if not low <= fixed.get(name, low) <= high and name in fixed:
            raise ValueError(f"--fix puts {name} at {fixed[name]:g}, outside its --bounds.")
    is_separate = given.by is not None and not shared
    failure = (groups.fit_groups if is_separate else _fit_whole)(data, options, requests, given)
    data.notes.extend(requests.notes())
    for line in data.notes if failure is None else [" ".join([failure, *data.notes])]:
        say(line)
    return 0 if failure is None else 1


def _loss_options(given: Namespace) -> dict[str, Any]:
    if given.trials is not None and given.loss != "binomial":
        raise ValueError("--trials needs --loss binomial.")
    if given.absolute_sigma and given.sigma is None:
        raise ValueError("--absolute-sigma needs --sigma COLUMN.")
    if given.loss_scale is not None and not LOSSES[given.loss].is_robust:
        raise ValueError("--loss-scale needs a robust --loss, such as soft_l1.")
    scale = 1.0 if given.loss_scale is None else given.loss_scale
    if not 0 < scale < math.inf:
        raise ValueError("--loss-scale needs a positive number.")
    return {"absolute_sigma": given.absolute_sigma, "loss": given.loss, "f_scale": scale}


def _check_outputs(given: Namespace) -> None:
    check_picture(given.plot)
    if (given.logx or given.logy) and not given.plot:
        raise ValueError("--logx and --logy need --plot.")
    if given.csv == STANDARD_OUTPUT and given.json:
        raise ValueError("--csv and --json cannot both print: give --csv a file's name.")
    if given.csv not in (None, STANDARD_OUTPUT):
        check_folder(given.csv, "--csv")
        if given.csv.exists() and Path(given.file).exists() and given.csv.samefile(given.file):
            raise ValueError("--csv would overwrite the data: give it another name.")


def _fit_whole(
    data: Dataset, options: dict[str, Any], requests: Requests, given: Namespace
) -> str | None:
    """Return why the fit failed, if it did."""
    fit = groups.fit_rows(data, slice(None), options)
    answers = requests.answered(fit)
    if given.plot and fit.success:
        figure = np.ravel(fit.plot(logx=given.logx or None, logy=given.logy))[0].figure
        figure.suptitle(literal(data.model.text), fontsize="medium", wrap=True)
        save_picture(figure, given.plot)
    if given.csv:
        with np.errstate(all="ignore"):
            values = requests.values_of_intervals(fit)
        write_csv(rows_of_fit(fit, answers, values), given.csv)
    if given.json:
        print_json(fields_of(fit) | answers)
    elif given.csv != STANDARD_OUTPUT:
        hidden = requests.beyond_the_report(fit.layout)
        print(as_text(fit, [row for row in report_rows(answers) if row[0] not in hidden]))
    if LOSSES[given.loss].is_robust and abs(fit.fun).max() < options["f_scale"]:
        data.notes.append(
            f"No residual reaches {options['f_scale']:g}, so the loss sees no outliers. "
            "Set --loss-scale to the size of the noise."
        )
    return None if fit.success else f"The fit failed. {fit.message}"
