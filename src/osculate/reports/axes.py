"""What all pictures share: axes, their scales and labels, and points of data."""

from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.formula.layout import bare
from osculate.formula.model import Formula

INK, ACCENT = "#30363d", "#0072b2"
# Numbers of points: beyond these they shrink, lose their error bars, and become a pale bitmap.
FEW_POINTS, MOST_ERROR_BARS, CLOUD = 150, 500, 5000
MOST_AVOIDED = 20_000  # Points that a legend keeps clear of. The search visits every one.
EVEN_PLACES, CROWDED_PLACES = 600, 400  # Of a smooth curve.
# x gets a logarithmic axis if it spans this ratio, and half of it lies in this share of its range.
DECADES, CROWDED = 100.0, 0.12


class Style(NamedTuple):
    """The arguments of `Fit.plot` with these names."""

    level: float = 0.95
    logx: bool | None = None
    logy: bool = False
    terms: bool | None = None

    def has_log_x(self, x: Array) -> bool:
        if self.logx:
            require_positive(x, "logx")
        if self.logx is not None or x.dtype.kind != "f":
            return bool(self.logx)
        return bool(0 < DECADES * x.min() <= x.max() and np.median(x) < CROWDED * x.max())


def require_positive(values: Array, option: str) -> None:
    if values.dtype.kind != "f" or not (values > 0).any():
        raise ValueError(f"`{option}` needs positive numbers, and the data have none.")


def pyplot() -> Any:
    try:
        import matplotlib.pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib.") from error
    return matplotlib.pyplot


def literal(text: object) -> str:
    """Keep matplotlib from reading a label as mathematics, or hiding it from the legend."""
    label = str(text).replace("$", r"\$")
    return f" {label}" if label.startswith("_") else label


def new_axes(rows: int = 1) -> Any:
    """Return one axes, or two with the lower one for residuals."""
    layout = {"height_ratios": [3, 1][:rows], "figsize": (7, 4.2 + 0.5 * rows), "sharex": True}
    axes = pyplot().subplots(rows, layout="constrained", **layout)[1]
    return unboxed(axes)


def unboxed(axes: Any) -> Any:
    """Hide the top and the right side of the frame."""
    for ax in np.ravel(axes):
        ax.spines[["top", "right"]].set_visible(False)
    return axes


def draw_points(
    ax: Any, x: Array, y: Array, sigma: Any = None, sigma_x: Any = None, **style: Any
) -> None:
    """The more points there are, the smaller and fainter each is."""
    crowding = max(len(x) / FEW_POINTS, 1.0)
    # A dense cloud is pale, and lies under the bands that it would hide.
    ink, layer = (INK, 2) if len(x) <= CLOUD else ("#aab0b6", 0.5)
    style = {"color": ink, "alpha": max(0.85 * crowding**-0.2, 0.3), "zorder": layer} | style
    if sigma is not None and len(x) <= MOST_ERROR_BARS:
        ax.errorbar(x, y, sigma, sigma_x, fmt="none", elinewidth=0.8, **style | {"label": None})
    size = max(4.5 * crowding**-0.25, 1.0)
    ax.plot(x, y, "o", markersize=size, markeredgewidth=0, rasterized=len(x) > CLOUD, **style)


def grid_over(x: Array, logx: bool = False) -> Array:
    """Return places for a smooth curve: even ones, and some that crowd where the data do."""
    if logx and (x > 0).any():
        return np.clip(np.exp(grid_over(np.log(x[x > 0]))), x[x > 0].min(), x.max())
    crowded = np.quantile(x[:: len(x) // CLOUD + 1], np.linspace(0, 1, CROWDED_PLACES))
    return np.union1d(np.linspace(x.min(), x.max(), EVEN_PLACES), crowded)


def response_label(model: Any) -> str:
    return bare(model).response_label if isinstance(bare(model), Formula) else "y"


def predictor_label(model: Any, row: int | None = None) -> str:
    predictors = bare(model).predictors if isinstance(bare(model), Formula) else []
    return next(iter(predictors[row:]), "x")


def label_axes(
    top: Any, bottom: Any, model: Any, along_x: bool, weighted: bool, row: int | None = None
) -> None:
    response = response_label(model)
    top.set_ylabel(literal(response))
    (bottom or top).set_xlabel(
        literal(predictor_label(model, row) if along_x else f"fitted {response}")
    )
    if bottom is not None:
        label_residuals(bottom, weighted)


def label_residuals(ax: Any, weighted: bool) -> None:
    ax.axhline(0, color=INK, linewidth=0.8, zorder=1)
    ax.set_ylabel("residual / σ" if weighted else "residual")
    reach = max(map(abs, ax.get_ylim()))
    ax.set_ylim(-reach, reach)


def set_scales(top: Any, bottom: Any, x: Array | None, y: Array, style: Style) -> str:
    """Make axes logarithmic, and return the data's label. With no x, both axes are those of y."""
    if style.logy:
        require_positive(y, "logy")
        top.set_yscale("log")
    logx = style.logy if x is None else style.has_log_x(x)
    for ax in (top, bottom) if logx else ():
        if ax is not None:
            ax.set_xscale("log")
    hidden = np.count_nonzero((style.logy & (y <= 0)) | (logx and x is not None and x <= 0))
    return data_label(int(hidden))


def data_label(hidden: int) -> str:
    return f"data ({hidden:,} not positive, not shown)" if hidden else "data"


def add_legend(ax: Any, points: int) -> None:
    legend = ax.legend(frameon=False, loc="best" if points <= MOST_AVOIDED else "upper right")
    for handle in legend.legend_handles:
        if handle.get_label().startswith("data"):
            handle.set(markersize=4.5, alpha=0.85)
