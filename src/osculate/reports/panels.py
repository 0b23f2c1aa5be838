"""Pictures with several panels: complex data, images, and the groups of a global fit."""

import math
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.formula.layout import bare
from osculate.formula.model import Formula
from osculate.problems.squares import SquaresProblem
from osculate.reports.axes import (
    ACCENT,
    INK,
    Style,
    add_legend,
    data_label,
    draw_points,
    label_residuals,
    literal,
    predictor_label,
    pyplot,
    require_positive,
    response_label,
    unboxed,
)
from osculate.reports.plots import Seen, smooth_curve

SECOND = "#d55e00"
FEW_DECADES = 100  # A logarithmic axis over a smaller ratio gets plain labels.
PANEL = (3.2, 2.6)  # Inches.


def _figure(columns: int, size: tuple[float, float], **layout: Any) -> Any:
    return pyplot().subplots(1, columns, figsize=size, layout="constrained", **layout)[1]


def plot_nyquist(fit: Any, problem: SquaresProblem, ax: Any, style: Style) -> Any:
    """Draw the imaginary part against the real one, and the residuals of both along x."""
    seen = Seen(fit, problem)
    if is_own := ax is None:
        ax = unboxed(_figure(2, (10, 4.2)))
    plane, bottom = ax if np.iterable(ax) else (ax, None)
    (real, imaginary), count = seen.y.reshape(2, -1), len(seen.y) // 2
    sign = -1.0 if np.median(imaginary) < 0 else 1.0  # An impedance's arcs are drawn upward.
    bars = [None, None] if seen.sigma is None else seen.sigma.reshape(2, -1)
    draw_points(plane, real, sign * imaginary, bars[1], bars[0], label="data")
    line = np.dot([1, 1j], seen.fitted.reshape(2, -1))
    if seen.places is not None:
        grid, smooth = smooth_curve(fit, problem, seen.places, line, style)
        line = smooth.value.ravel()[np.argsort(grid)]
    stroke = {"linewidth": 1.8} if seen.places is not None else {"marker": "x", "linestyle": ""}
    plane.plot(line.real, sign * line.imag, color=ACCENT, label="fit", zorder=3, **stroke)
    name = literal(response_label(seen.curve.model))
    plane.set(xlabel=f"Re {name}", ylabel=f"{'−' * (sign < 0)}Im {name}")
    is_shared = len(plane.get_shared_x_axes().get_siblings(plane)) > 1
    plane.set_aspect("equal", adjustable="box" if is_shared else "datalim")
    add_legend(plane, count)
    if bottom is not None:
        x = np.arange(float(count)) if seen.places is None else seen.places
        parts = zip(
            seen.residuals.reshape(2, -1), ("real", "imaginary"), (INK, SECOND), strict=True
        )
        for residuals, label, colour in parts:
            draw_points(bottom, x, residuals, color=colour, label=label)
        bottom.set_xscale("log" if style.has_log_x(x) else "linear")
        along = predictor_label(seen.curve.model, seen.row)
        bottom.set_xlabel("point" if seen.places is None else literal(along))
        label_residuals(bottom, seen.sigma is not None)
        if is_own:
            bottom.legend()  # With no frame, its marks would pass for residuals.
    return ax


def plot_image(fit: Any, problem: SquaresProblem, ax: Any, style: Style) -> Any:
    """Draw the data and the model on one scale of colour, and the residuals on their own."""
    from matplotlib.colors import CenteredNorm, LogNorm, Normalize

    seen = Seen(fit, problem)
    shape = seen.curve.shape
    axes = _figure(3, (12, 3.9), sharex=True, sharey=True) if ax is None else ax
    (across, upward), labels = _image_axes(seen.curve)
    values = np.append(seen.y, seen.fitted)
    if style.logy:  # A model's tails may fall far below anything measured.
        require_positive(seen.y, "logy")
        scale: Any = LogNorm(seen.y[seen.y > 0].min(), values.max(), clip=True)
    else:
        scale = Normalize(values.min(), values.max())
    residual = "residual" if seen.sigma is None else "residual / σ"
    pictures = (
        ("data", seen.y, scale, "viridis"),
        ("model", seen.fitted, scale, "viridis"),
        (residual, seen.residuals, CenteredNorm(), "RdBu_r"),
    )
    meshes = []
    for panel, (name, image, norm, colours) in zip(axes, pictures, strict=True):
        look = {"norm": norm, "cmap": colours, "shading": "nearest", "rasterized": True}
        meshes.append(panel.pcolormesh(across, upward, image.reshape(shape), **look))
        panel.set(title=name, xlabel=literal(labels[0]))
        panel.set_box_aspect(np.clip(shape[0] / shape[1], 0.5, 2))
    axes[0].set_ylabel(literal(labels[1]))
    axes[0].figure.colorbar(meshes[0], ax=list(axes[:2]), shrink=0.8)
    axes[0].figure.colorbar(meshes[2], ax=axes[2], shrink=0.8)
    return axes


def _image_axes(curve: Any) -> tuple[list[Array], list[str]]:
    """Return the places and names of columns and rows, from x if that is a grid."""
    places = [np.arange(float(size)) for size in curve.shape[::-1]]
    labels = [str(name) for name in curve.axes[::-1]] or ["column", "row"]
    model = bare(curve.model)
    parts = list(curve.x) if isinstance(curve.x, tuple | list) or np.ndim(curve.x) == 3 else []
    for k, part in enumerate(parts):
        if not isinstance(part, np.ndarray) or part.ndim != 2 or part.dtype.kind not in "fi":
            continue
        for axis, lines in enumerate((part, part.T)):
            steps = np.diff(lines[0])
            is_monotonic = (steps > 0).all() or (steps < 0).all()
            if len(lines[0]) == len(places[axis]) and (lines == lines[0]).all() and is_monotonic:
                places[axis] = lines[0]
                labels[axis] = model.predictors[k] if isinstance(model, Formula) else f"x[{k}]"
    return places, labels


def _grid_shape(count: int) -> tuple[int, int]:
    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    return math.ceil(count / columns), columns


def new_cells(count: int) -> tuple[Any, list[Any]]:
    """Return a figure, and a cell of it for each panel."""
    rows, columns = _grid_shape(count)
    size = PANEL[0] * columns + 0.5, PANEL[1] * rows + 0.8
    figure = pyplot().figure(figsize=size, layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    return figure, [grid[k] for k in range(count)]


def new_grid(count: int, among: int) -> Array:
    """Return a row for each group, with the axes of its curve and of its residuals."""
    figure, cells = new_cells(count)
    axes = np.array(
        [cell.subgridspec(2, 1, height_ratios=[3, 1], hspace=0).subplots() for cell in cells]
    )
    if among > count:
        figure.supxlabel(f"The first {count} of {among:,} groups", fontsize="medium")
    return unboxed(axes)


def title(panel: Any, label: str) -> None:
    np.ravel(panel)[0].set_title(literal(label), fontsize="medium", fontweight="bold")


def tidy_grid(axes: Array) -> None:
    """Keep one legend, and the names of the axes only at the grid's edges."""
    from matplotlib.ticker import LogLocator

    columns = _grid_shape(len(axes))[1]
    for k, (top, bottom) in enumerate(axes):
        if not top.get_xlabel():  # Both run along x.
            bottom.set_xlim(top.get_xlim())
            top.tick_params(labelbottom=False, which="both")
        low, high = top.get_ylim()
        if top.get_yscale() == "log" and high < FEW_DECADES * low:  # The usual labels collide.
            top.yaxis.set_minor_locator(LogLocator(subs=(2, 5)))
            top.yaxis.set_minor_formatter("{x:g}")
            top.yaxis.set_major_formatter("{x:g}")
        if k % columns:
            top.set_ylabel("")
            bottom.set_ylabel("")
        if k + columns < len(axes):
            bottom.set_xlabel("")
        top.get_legend().remove()
    handles, labels = axes[0, 0].get_legend_handles_labels()
    label = data_label(sum(map(_hidden_points, axes[:, 0])))
    labels = [label if one.startswith("data") else one for one in labels]
    axes[0, 0].figure.legend(handles, labels, loc="outside right upper", frameon=False)


def _hidden_points(ax: Any) -> int:
    """Count the data that a logarithmic axis cannot show."""
    is_log = np.array([ax.get_xscale(), ax.get_yscale()]) == "log"
    lines = [line for line in ax.lines if line.get_label().startswith("data")]
    return sum(int(((line.get_xydata() <= 0) & is_log).any(axis=1).sum()) for line in lines)
