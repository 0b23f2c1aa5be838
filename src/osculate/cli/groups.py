"""`osculate fit --by`: one fit for each group of rows."""

import math
from argparse import Namespace
from collections import defaultdict
from itertools import cycle
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.cli.dataset import Dataset
from osculate.cli.output import print_json, save_picture
from osculate.fitting.fit_many import fit_many
from osculate.problems.reasons import Reason
from osculate.reports import plots
from osculate.reports.report import aligned, rounded
from osculate.reports.run_plots import COLOURS

MOST_DRAWN = 200


def fit_groups(data: Dataset, options: dict[str, Any], given: Namespace) -> str | None:
    """Groups come in the file's order. Return which of them failed, if any did."""
    members = defaultdict(list)
    for row, label in enumerate(data.labels):
        members[label].append(row)
    if given.plot and len(members) > MOST_DRAWN:
        raise ValueError(f"--plot draws at most {MOST_DRAWN} groups, not {len(members):,}.")
    found = _fit_all(data, members, options)
    failed = [one for one in found if not one["success"]]
    if given.plot and len(failed) < len(found):
        save_picture(_draw(data, members, found, given), given.plot)
    if given.json:
        head = {"formula": data.model.text, "loss": given.loss, "by": given.by}
        print_json(head | {"success": not failed, "groups": found})
    else:
        print(f"Fits of {data.model.text} (± one standard error)\n")
        head_row = [given.by, *data.model.parameters, "points", "chi-squared", "verdict"]
        print("\n".join(aligned([head_row, *map(_row, found)])))
    if not failed:
        return None
    first = f"{failed[0]['group']!r} ({failed[0]['reason']})"
    return f"{len(failed):,} of {len(found):,} fits failed, the first for {first}."


def _fit_all(
    data: Dataset, members: dict[str, list[int]], options: dict[str, Any]
) -> list[dict[str, Any]]:
    """`fit_many` takes traces of one length, so groups are batched by their size."""
    names, batches, found = data.model.parameters, defaultdict(list), {}
    pinned = {name for name, (low, high) in options["bounds"].items() if low == high}
    free = len(set(names) - set(options["fixed"]) - pinned)
    for label, rows in members.items():
        batches[len(rows)].append(label)
        verdict = {"success": False, "reason": "too few points", "points": len(rows)}
        unknown = dict.fromkeys(names, math.nan)
        found[label] = {"group": label} | verdict | {"params": unknown, "stderr": unknown}
        found[label] |= {"dof": max(len(rows) - free, 0), "chi_squared": math.nan}
    for labels in (labels for size, labels in batches.items() if size >= free):
        index = np.array([members[label] for label in labels])
        sigma = None if data.sigma is None else data.sigma[index]
        fits = fit_many(data.model, data.x[..., index], data.y[index], sigma=sigma, **options)
        for k, (label, success) in enumerate(zip(labels, fits.success.tolist(), strict=True)):
            found[label].update(
                success=success,
                reason=str(Reason(fits.reason[k])),
                params=dict(zip(names, fits.x[k].tolist(), strict=True)),
                chi_squared=float(fits.chi_squared[k]),
            )
            if success:
                found[label]["stderr"] = dict(zip(names, fits.stderr[k].tolist(), strict=True))
    return list(found.values())


def _row(fit: dict[str, Any]) -> list[str]:
    values = [rounded(value, fit["stderr"][name]) for name, value in fit["params"].items()]
    lost = [name for name, error in fit["stderr"].items() if error == math.inf]
    verdict = fit["reason"] + (f"; undetermined: {', '.join(lost)}" if lost else "")
    label = fit["group"] if fit["group"].isprintable() else repr(fit["group"])
    return [label, *values, f"{fit['points']:,}", f"{fit['chi_squared']:.6g}", verdict]


def _draw(data: Dataset, members: dict[str, list[int]], found: list[Any], given: Namespace) -> Any:
    top, bottom = plots.new_axes(2)
    along_x = data.x.ndim == 1
    for fit, colour in zip(found, cycle(COLOURS)):
        rows = members[fit["group"]]
        x, y = data.x[..., rows], data.y[rows]
        fitted, sigma = _curve(data, fit, x, len(y)), None
        if data.sigma is not None:
            sigma = data.sigma[rows] * (1.0 if given.absolute_sigma else _scatter(fit))
        places = x if along_x else fitted
        plots.draw_points(top, places, y, sigma, color=colour, label=plots.literal(fit["group"]))
        plots.draw_points(
            bottom, places, (y - fitted) / (1 if sigma is None else sigma), color=colour
        )
        if along_x:
            grid = plots.grid_over(x)
            top.plot(grid, _curve(data, fit, grid, len(grid)), color=colour, linewidth=1.4)
    plots.label_axes(top, bottom, data.model, along_x, data.sigma is not None)
    top.set_title(plots.literal(data.model.text), fontsize="medium", wrap=True)
    if len(found) <= len(COLOURS):  # Beyond that, colours repeat.
        title = plots.literal(given.by)
        top.legend(title=title, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return top.figure


def _scatter(fit: dict[str, Any]) -> float:
    """Return the factor that turns a group's relative sigmas into standard deviations."""
    return math.sqrt(fit["chi_squared"] / fit["dof"]) if fit["dof"] > 0 else math.nan


def _curve(data: Dataset, fit: dict[str, Any], x: Array, count: int) -> Array:
    with np.errstate(all="ignore"):
        values = data.model(x, *fit["params"].values()) if fit["success"] else math.nan
    return np.broadcast_to(values, count)
