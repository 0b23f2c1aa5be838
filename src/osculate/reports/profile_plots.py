"""Pictures of profiles and contours."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from osculate.reports.axes import ACCENT, INK, literal, new_axes, unboxed
from osculate.reports.panels import new_cells

BELOW_ZERO = -0.01  # A lower rise is no rounding: the profile has found a better fit.


def _label_above(ax: Any, text: str, point: Any) -> None:
    ax.annotate(text, point, (0, 3), textcoords="offset points", ha="center", color=INK)


def plot_profile(curve: Any, ax: Any) -> Any:
    ax, order = new_axes() if ax is None else ax, np.argsort(curve.values)
    ax.plot(curve.values[order], curve.rise[order], color=ACCENT, linewidth=1.8)
    lowest = curve.values[np.argmin(curve.rise)]  # Above it, the labels are clear of the curve.
    for level, height in curve.thresholds.items():
        ax.axhline(height, color=INK, linewidth=0.8, linestyle=":")
        _label_above(ax, f"{level:.0%}", (lowest, height))
    ax.set(xlabel=literal(curve.name), ylabel="−2 Δ log L")
    ax.set_ylim(bottom=min(0.0, ax.get_ylim()[0]) if (curve.rise < BELOW_ZERO).any() else 0.0)
    return ax


def plot_profiles(curves: Sequence[Any], axes: Any) -> Any:
    if axes is None:
        figure, cells = new_cells(len(curves))
        axes = unboxed(np.array([figure.add_subplot(cell) for cell in cells]))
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
    _label_above(ax, line.get_label(), points[np.argmax(points[:, 1])])
    ax.margins(y=0.08)
    ax.set(xlabel=literal(contour.names[0]), ylabel=literal(contour.names[1]))
    return ax
