"""`osculate fit`: fit a formula to the columns of a file."""

import math
import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from scipy.optimize import OptimizeWarning

from osculate.cli import groups, settings, table
from osculate.cli.dataset import Dataset, load
from osculate.cli.output import check_picture, print_json, save_picture, say
from osculate.fitting.curve_fit import curve_fit
from osculate.fitting.fit import Fit, FitError
from osculate.problems.losses import LOSSES
from osculate.reports.plots import literal

EXAMPLE = 'osculate fit decay.csv "y ~ a*exp(-t/tau) + c" --bounds tau=0: --plot decay.png'
JSON_FIELDS = (
    *("params", "stderr", "fixed", "on_bound", "undetermined", "dof", "chi_squared"),
    *("reduced_chi_squared", "r_squared", "aic", "bic"),
)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a table with a header, or - for standard input")
    add("formula", metavar="FORMULA", help="names that are columns are data, the rest parameters")
    settings.add_list(parser, "--start", "NAME=VALUE", "first guesses (default: searched for)")
    settings.add_list(parser, "--bounds", "NAME=LOW:HIGH", "limits; either side may be empty")
    settings.add_list(parser, "--fix", "NAME=VALUE", "parameters to hold still")
    add("--sigma", metavar="COLUMN", help="the standard deviation of each point")
    add("--absolute-sigma", action="store_true", help="do not rescale errors by the scatter")
    add("--loss", choices=LOSSES, default="linear", metavar="NAME", help=", ".join(LOSSES))
    add("--loss-scale", type=float, metavar="SIZE", help="where outliers begin (default: 1)")
    add("--by", metavar="COLUMN", help="make one fit for each value of this column")
    add("--plot", type=Path, metavar="OUT.png", help="save a picture: .png, .pdf or .svg")
    add("--json", action="store_true", help="print JSON in place of the report")
    table.add_arguments(parser)


def run(given: Namespace) -> int:
    """Fit a formula to the columns of a file."""
    start, bounds = settings.values(given.start, "--start"), settings.ranges(given.bounds)
    fixed = settings.values(given.fix, "--fix", start)
    options = {"p0": start, "bounds": bounds, "fixed": fixed} | _loss_options(given)
    check_picture(given.plot)
    data = load(given, [*start, *bounds, *fixed])
    by_flag: dict[str, Any] = {"--start": start, "--bounds": bounds, "--fix": fixed}
    settings.require_known(by_flag, data.model.parameters)
    for name, (low, high) in bounds.items():
        if not low <= fixed.get(name, low) <= high and name in fixed:
            raise ValueError(f"--fix puts {name} at {fixed[name]:g}, outside its --bounds.")
    failure = (_fit_whole if given.by is None else groups.fit_groups)(data, options, given)
    for line in data.notes if failure is None else [" ".join([failure, *data.notes])]:
        say(line)
    return 0 if failure is None else 1


def _loss_options(given: Namespace) -> dict[str, Any]:
    if given.absolute_sigma and given.sigma is None:
        raise ValueError("--absolute-sigma needs --sigma COLUMN.")
    if given.loss_scale is not None and not LOSSES[given.loss].is_robust:
        raise ValueError("--loss-scale needs a robust --loss, such as soft_l1.")
    scale = 1.0 if given.loss_scale is None else given.loss_scale
    if not 0 < scale < math.inf:
        raise ValueError("--loss-scale needs a positive number.")
    return {"absolute_sigma": given.absolute_sigma, "loss": given.loss, "f_scale": scale}


def _fit_whole(data: Dataset, options: dict[str, Any], given: Namespace) -> str | None:
    """Return why the fit failed, if it did."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", OptimizeWarning)  # The report says the same.
            fit = curve_fit(data.model, data.x, data.y, sigma=data.sigma, **options)
    except FitError as error:
        fit = error.fit
        fit["message"] = fit.message.replace("`p0`", "--start")
    if given.plot and fit.success:
        top, _ = fit.plot()
        top.set_title(literal(data.model.text), fontsize="medium", wrap=True)
        save_picture(top.figure, given.plot)
    if given.json:
        print_json({"formula": data.model.text, "loss": given.loss} | _fields(fit))
    else:
        print(fit)
    if LOSSES[given.loss].is_robust and abs(fit.fun).max() < options["f_scale"]:
        data.notes.append(
            f"No residual reaches {options['f_scale']:g}, so the loss sees no outliers. "
            "Set --loss-scale to the size of the noise."
        )
    return None if fit.success else f"The fit failed. {fit.message}"


def _fields(fit: Fit) -> dict[str, Any]:
    verdict = {"success": fit.success, "reason": str(fit.reason), "points": len(fit.fun)}
    fields = verdict | {name: fit[name] for name in JSON_FIELDS}
    fields["covariance"] = fit.covariance.tolist()
    if not fit.success:  # Away from a minimum, errors mean nothing.
        fields |= {"stderr": dict.fromkeys(fit.names), "covariance": None}
    return fields
