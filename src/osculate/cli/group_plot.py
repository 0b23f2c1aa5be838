"""The picture of `osculate fit --by`: all the separate fits on one pair of axes."""

import math
from argparse import Namespace
from itertools import cycle
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.cli.reading.dataset import Dataset
from osculate.reports import axes
from osculate.reports.run_plots import COLOURS


def draw_groups(
    data: Dataset, members: dict[str, list[int]], found: list[Any], given: Namespace
) -> Any:
    top, bottom = axes.new_axes(2)
    along_x, style = data.x.ndim == 1, axes.Style(logx=given.logx or None, logy=given.logy)
    measured = data.y / (1.0 if data.trials is None else data.trials)
    label = axes.set_scales(top, bottom, data.x if along_x else None, measured, style)
    for fit, colour in zip(found, cycle(COLOURS)):
        rows = members[fit["group"]]
        x, y = data.x[..., rows], measured[rows]
        fitted, sigma = _curve(data, fit, x, len(y)), None
        if data.sigma is not None:
            sigma = data.sigma[rows] * (1.0 if given.absolute_sigma else _scatter(fit))
        places = x if along_x else fitted
        axes.draw_points(top, places, y, sigma, color=colour, label=axes.literal(fit["group"]))
        axes.draw_points(
            bottom, places, (y - fitted) / (1 if sigma is None else sigma), color=colour
        )
        if along_x:
            grid = axes.grid_over(x, top.get_xscale() == "log")
            top.plot(grid, _curve(data, fit, grid, len(grid)), color=colour, linewidth=1.4)
    if given.logy:  # A model's tails may fall far below anything measured.
        top.set_ylim(bottom=max(top.get_ylim()[0], 0.5 * measured[measured > 0].min()))
    axes.label_axes(top, bottom, data.model, along_x, data.sigma is not None)
    remark = label.removeprefix("data")  # It counts the points that the scales hide.
    top.set_title(axes.literal(data.model.text) + remark, fontsize="medium", wrap=True)
    if len(found) <= len(COLOURS):  # Beyond that, colours repeat.
        title = axes.literal(given.by)
        top.legend(title=title, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return top.figure


def _scatter(fit: dict[str, Any]) -> float:
    """Return the factor that turns a group's relative sigmas into standard deviations."""
    return math.sqrt(fit["chi_squared"] / fit["dof"]) if fit["dof"] > 0 else math.nan


def _curve(data: Dataset, fit: dict[str, Any], x: Array, count: int) -> Array:
    with np.errstate(all="ignore"):
        values = data.model(x, *fit["params"].values()) if fit["success"] else math.nan
    return np.broadcast_to(values, count)
