"""Pictures of profiles and contours."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from osculate.reports.panels import new_cells
from osculate.reports.plots import ACCENT, INK, literal, new_axes


def plot_profile(curve: Any, ax: Any) -> Any:
    ax, order = new_axes() if ax is None else ax, np.argsort(curve.values)
    ax.plot(curve.values[order], curve.rise[order], color=ACCENT, linewidth=1.8)
    for level, height in curve.thresholds.items():
        ax.axhline(height, color=INK, linewidth=0.8, linestyle=":")
        place = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
        ax.annotate(f"{level:.0%}", (0.5, height), (0, 2), ha="center", color=INK, **place)
    ax.set(xlabel=literal(curve.name), ylabel="−2 Δ log L")
    ax.set_ylim(bottom=min(0.0, ax.get_ylim()[0]) if (curve.rise < -0.01).any() else 0.0)
    return ax


def plot_profiles(curves: Sequence[Any], axes: Any) -> Any:
    if axes is None:
        figure, cells = new_cells(len(curves))
        axes = np.array([figure.add_subplot(cell) for cell in cells])
        for ax in axes:
            ax.spines[["top", "right"]].set_visible(False)
    if np.size(axes) < len(curves):
        raise ValueError(f"`ax` must have axes for each of the {len(curves)} free parameters.")
    for curve, ax in zip(curves, np.ravel(axes), strict=False):
        plot_profile(curve, ax)
    return axes


def plot_contour(contour: Any, ax: Any) -> Any:
    ax, points = new_axes() if ax is None else ax, np.asarray(contour)
    ax.fill(*points.T, color=ACCENT, alpha=0.15, linewidth=0)
    (line,) = ax.plot(*points.T, color=ACCENT, linewidth=1.4, label=f"{100 * contour.level:.3g}%")
    ax.plot(*contour.best, "+", color=INK, markersize=9)
    top = points[np.argmax(points[:, 1])]
    ax.annotate(line.get_label(), top, (0, 3), textcoords="offset points", ha="center", color=INK)
    ax.set(xlabel=literal(contour.names[0]), ylabel=literal(contour.names[1]))
    return ax
