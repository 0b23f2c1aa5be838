"""Pictures of a fit: the data, the curve, its bands and the residuals."""

from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.arrays.wrappers import has_units
from osculate.formula.model import Formula
from osculate.problems.squares import SquaresProblem
from osculate.sensitivity.bands import data_sigma
from osculate.sensitivity.quality import scatter

INK, ACCENT = "#30363d", "#0072b2"
MOST_ERROR_BARS, CLOUD = 500, 5000  # Points.
# At this many of the data, a smooth curve must meet the fitted values to this share of their range.
MOST_CHECKED, AGREEMENT = 500, 1e-6


def pyplot() -> Any:
    try:
        import matplotlib.pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install 'osculate[plot]'.") from error
    return matplotlib.pyplot


def literal(text: object) -> str:
    """Keep matplotlib from reading a label as mathematics, or hiding it from the legend."""
    label = str(text).replace("$", r"\$")
    return f" {label}" if label.startswith("_") else label


def new_axes(rows: int = 1) -> Any:
    """Return one axes, or two with the lower one for residuals."""
    layout = {"height_ratios": [3, 1][:rows], "figsize": (7, 4.2 + 0.5 * rows), "sharex": True}
    axes = pyplot().subplots(rows, layout="constrained", **layout)[1]
    for ax in np.atleast_1d(axes):
        ax.spines[["top", "right"]].set_visible(False)
    return axes


def draw_points(ax: Any, x: Array, y: Array, sigma: Any = None, **style: Any) -> None:
    """The more points there are, the smaller and fainter each is."""
    crowding = max(len(x) / 150, 1.0)
    # A dense cloud is pale, and lies under the bands that it would hide.
    ink, layer = (INK, 2) if len(x) <= CLOUD else ("#aab0b6", 0.5)
    style = {"color": ink, "alpha": max(0.85 * crowding**-0.2, 0.3), "zorder": layer} | style
    if sigma is not None and len(x) <= MOST_ERROR_BARS:
        ax.errorbar(x, y, sigma, fmt="none", elinewidth=0.8, **style | {"label": None})
    size = max(4.5 * crowding**-0.25, 1.0)
    ax.plot(x, y, "o", markersize=size, markeredgewidth=0, rasterized=len(x) > CLOUD, **style)


def grid_over(x: Array) -> Array:
    """Return places for a smooth curve: even ones, and some that crowd where the data do."""
    crowded = np.quantile(x[:: len(x) // 5000 + 1], np.linspace(0, 1, 400))
    return np.union1d(np.linspace(x.min(), x.max(), 600), crowded)


def label_axes(top: Any, bottom: Any, model: Any, along_x: bool, weighted: bool) -> None:
    named = isinstance(model, Formula)
    response = model.response_label if named else "y"
    predictor = model.predictors[0] if named and model.predictors else "x"
    top.set_ylabel(literal(response))
    (bottom or top).set_xlabel(literal(predictor if along_x else f"fitted {response}"))
    if bottom is not None:
        bottom.axhline(0, color=INK, linewidth=0.8, zorder=1)
        bottom.set_ylabel("residual / σ" if weighted else "residual")
        reach = max(map(abs, bottom.get_ylim()))
        bottom.set_ylim(-reach, reach)


def plot_fit(fit: Any, problem: SquaresProblem, ax: Any, level: float) -> Any:
    curve: Any = problem.residuals.model
    ax = new_axes(2) if ax is None else ax
    top, bottom = ax if np.iterable(ax) else (ax, None)
    y, fitted, sigma = problem.residuals.target, curve(fit.x), data_sigma(problem)
    if problem.loss.is_absolute:
        sigma = problem.loss.deviation(fitted)
    elif sigma is not None and not fit.absolute_sigma:  # Only the ratios of the sigmas are known.
        sigma = sigma * scatter(fit) if 0 < scatter(fit) < np.inf else None
    places = _places(curve.x, y.shape)
    along_x, x = places is not None, fitted if places is None else places
    draw_points(top, x, y, sigma, label="data")
    if along_x:
        _draw_curve(top, fit, x, fitted, level)
    else:  # With several predictors there is no one curve, so compare the data with the model.
        top.plot(*[[x.min(), x.max()]] * 2, color=ACCENT, label="fit", zorder=3)
    if bottom is not None:
        draw_points(bottom, x, (y - fitted) / (1.0 if sigma is None else sigma))
    label_axes(top, bottom, curve.model, along_x, sigma is not None)
    # Searching for the best place visits every point.
    legend = top.legend(frameon=False, loc="best" if len(y) <= 20_000 else "upper right")
    for handle in legend.legend_handles:
        if handle.get_label() == "data":
            handle.set(markersize=4.5, alpha=0.85)
    return ax


def _places(x: Any, shape: tuple[int, ...]) -> Array | None:
    """Return x as numbers or dates along an axis, if it has one for each point."""
    if getattr(x, "shape", None) != shape:
        return None
    if has_units(x):
        x = getattr(x, "magnitude", x)
    places = np.asarray(x, "datetime64[ns]" if x.dtype.kind == "M" else None)
    return places if places.dtype.kind in "fM" else None


def _between_points(fit: Any, x: Array, fitted: Array, level: float) -> tuple[Array, Any] | None:
    """Return a fine grid and the prediction on it, if that passes through the fitted values.

    It does not if the model sums, convolves or normalizes over x, or holds arrays of its own.
    """
    if x.dtype.kind != "f":
        return None
    checked = np.argsort(x)[np.linspace(0, len(x) - 1, min(len(x), MOST_CHECKED)).astype(int)]
    grid = np.union1d(grid_over(x), x[checked])
    try:
        smooth = fit.predict(grid, level)
    except Exception:  # The model works on the data's own x, and may ask anything of it.
        return None
    if smooth.value.shape != grid.shape:
        return None
    miss = abs(smooth.value[np.searchsorted(grid, x[checked])] - fitted[checked]).max()
    return (grid, smooth) if miss <= AGREEMENT * np.ptp(fitted) else None


def _draw_curve(ax: Any, fit: Any, x: Array, fitted: Array, level: float) -> None:
    grid, smooth = _between_points(fit, x, fitted, level) or (x, fit.predict(None, level))
    order = np.argsort(grid)
    grid = grid[order]
    ax.plot(grid, smooth.value.ravel()[order], color=ACCENT, linewidth=1.8, label="fit", zorder=3)
    low, high = ax.get_ylim()
    bands = ("confidence", smooth.confidence, 0.35), ("prediction", smooth._prediction, 0.12)
    for name, band, alpha in bands:
        if band is not None and fit.success and np.isfinite(band).any():
            style = {"color": ACCENT, "alpha": alpha, "linewidth": 0, "zorder": 1}
            label = f"{100 * level:g}% {name}"
            ax.fill_between(grid, *(end.ravel()[order] for end in band), label=label, **style)
    # A wide band must not flatten the data.
    ax.set_ylim(np.clip(ax.get_ylim(), low - 0.5 * (high - low), high + 0.5 * (high - low)))
