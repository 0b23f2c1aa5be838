"""`osculate fit --by`: one fit for each group of rows."""

import math
import warnings
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.cli.group_plot import draw_groups
from osculate.cli.output import print_json, save_picture
from osculate.cli.reading.dataset import Dataset
from osculate.cli.requests import Requests, report_rows
from osculate.cli.spreadsheet import STANDARD_OUTPUT, rows_of_groups, write_csv
from osculate.fitting.curve_fit import curve_fit
from osculate.fitting.fit import Fit, FitError
from osculate.fitting.parameters import NamedParameters
from osculate.problems.reasons import Reason
from osculate.reports.text import aligned, printable, rounded

MOST_DRAWN = 200


def fit_groups(
    data: Dataset, options: dict[str, Any], requests: Requests, given: Namespace
) -> str | None:
    """Groups come in the file's order. Return which of them failed, if any did."""
    members = defaultdict(list)
    for row, label in enumerate(data.labels):
        members[label].append(row)
    if given.plot and len(members) > MOST_DRAWN:
        raise ValueError(f"--plot draws at most {MOST_DRAWN} groups, not {len(members):,}.")
    found = _fit_all(data, members, options, requests)
    failed = [one for one in found if not one["success"]]
    if given.plot and len(failed) < len(found):
        save_picture(draw_groups(data, members, found, given), given.plot)
    if given.csv:
        write_csv(rows_of_groups(found, given.by), given.csv)
    if given.json:
        head = {"formula": data.model.text, "loss": given.loss, "by": given.by}
        print_json(head | {"success": not failed, "groups": found})
    elif given.csv != STANDARD_OUTPUT:
        print(f"Fits of {data.model.text} (± one standard error)\n")
        asked = [
            *requests.derived,
            *(f"{name} ({100 * requests.level:g}%)" for name in requests.intervals),
        ]
        head_row = [given.by, *data.model.parameters, *asked, "points", "chi-squared", "verdict"]
        print("\n".join(aligned([head_row, *map(_row, found)])))
    if not failed:
        return None
    first = f"{failed[0]['group']!r} ({failed[0]['reason']})"
    return f"{len(failed):,} of {len(found):,} fits failed, the first for {first}."


def fit_rows(data: Dataset, rows: Any, options: dict[str, Any]) -> Fit:
    """Fit some rows, and return a failure too."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Covariance of the")  # The report says the same.
            return curve_fit(
                data.model, data.x[..., rows], data.y[rows], **data.arguments(rows), **options
            )
    except FitError as error:
        error.fit["message"] = error.fit.message.replace("`p0`", "--start")
        return error.fit


def _fit_all(
    data: Dataset, members: dict[str, list[int]], options: dict[str, Any], requests: Requests
) -> list[dict[str, Any]]:
    """`fit_many` takes traces of one length, so groups are batched by their size."""
    names, batches, found = data.model.parameters, defaultdict(list), {}
    tied = options.get("tied", {})
    limits = NamedParameters(data.model, None, options["bounds"], options["fixed"])
    pinned = {name for name, (low, high) in options["bounds"].items() if low == high}
    free = len(set(names) - set(options["fixed"]) - pinned - set(tied))
    for label, rows in members.items():
        batches[len(rows)].append(label)
        found[label] = {"group": label} | _unfitted(names, len(rows), free, requests)
    # `fit_many` has no profiles, constraints or errors in x.
    is_plain = not (
        requests.intervals or "constraints" in options or tied.keys() & options["bounds"]
    )
    for labels in (labels for size, labels in batches.items() if size >= free):
        index = np.array([members[label] for label in labels])
        fit_each = _together if is_plain and data.sigma_x is None else _one_by_one
        for label, fields in zip(labels, fit_each(data, index, options, requests), strict=True):
            if not fields["success"]:  # Away from a minimum, errors mean nothing.
                del fields["stderr"]
            found[label].update(fields)
            ends = zip(fields["params"].items(), limits.lower, limits.upper, strict=True)
            marked = [name for (name, x), low, high in ends if (x == low) != (x == high)]
            found[label] |= {"on_bound": marked} if marked else {}
    return list(found.values())


def _unfitted(names: list[str], points: int, free: int, requests: Requests) -> dict[str, Any]:
    unknown = dict.fromkeys(names, math.nan)
    fields: dict[str, Any] = {"success": False, "reason": "too few points", "points": points}
    fields |= {"params": unknown, "stderr": unknown}
    fields |= {"dof": max(points - free, 0), "chi_squared": math.nan}
    if requests.derived:
        fields["derived"] = {
            name: {"value": math.nan, "stderr": math.nan} for name in requests.derived
        }
    if requests.intervals:
        fields |= {
            "intervals": dict.fromkeys(requests.intervals, (math.nan, math.nan)),
            "level": requests.level,
        }
    return fields


def _together(
    data: Dataset, index: Array, options: dict[str, Any], requests: Requests
) -> Iterator[dict[str, Any]]:
    from osculate.fitting.many.fit_many import fit_many

    fits = fit_many(
        data.model, data.x[..., index], data.y[index], **data.arguments(index), **options
    )
    derived = {name: fits.derive(text) for name, text in requests.derived.items()}
    for k, success in enumerate(fits.success.tolist()):
        fields = {
            "success": success,
            "reason": str(Reason(fits.reason[k])),
            "params": dict(zip(fits.names, fits.x[k].tolist(), strict=True)),
            "stderr": dict(zip(fits.names, fits.stderr[k].tolist(), strict=True)),
            "chi_squared": float(fits.chi_squared[k]),
        }
        quantities = {
            name: {"value": float(one.value[k]), "stderr": float(one.stderr[k])}
            for name, one in derived.items()
        }
        yield fields | ({"derived": quantities} if derived else {})


def _one_by_one(
    data: Dataset, index: Array, options: dict[str, Any], requests: Requests
) -> Iterator[dict[str, Any]]:
    for rows in index:
        fit = fit_rows(data, rows, options)
        fields = {name: fit[name] for name in ("success", "params", "stderr", "dof", "chi_squared")}
        yield (
            fields | {"reason": str(fit.reason)} | requests.answered(fit, str(data.labels[rows[0]]))
        )


def _row(fit: dict[str, Any]) -> list[str]:
    values = [rounded(value, fit["stderr"][name]) for name, value in fit["params"].items()]
    values += [text for _, text, _ in report_rows(fit)]
    lost = [name for name, error in fit["stderr"].items() if error == math.inf]
    verdict = fit["reason"] + (f"; undetermined: {', '.join(lost)}" if lost else "")
    verdict += f"; on a bound: {', '.join(fit['on_bound'])}" if "on_bound" in fit else ""
    sizes = f"{fit['points']:,}", f"{fit['chi_squared']:.6g}"
    return [printable(fit["group"]), *values, *sizes, verdict]
