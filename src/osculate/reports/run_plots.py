"""Pictures of runs: how fast they converge, and which way they go."""

from collections.abc import Callable, Mapping
from itertools import cycle
from typing import Any

import numpy as np

from osculate.arrays.space import EPSILON, Array
from osculate.reports.axes import INK, literal, new_axes

# Okabe and Ito's colours, which stay apart for colour-blind readers, and a mark for each.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#777777")
MARKERS = "os^Dv<>p"
MOST_MARKED = 100  # Iterations. The marks of a longer run would hide its line.
DEEPEST = 1e-24  # The share of the largest gap at which the logarithmic axis ends.


def _styled(runs: Any) -> list[tuple[list[Any], dict[str, Any]]]:
    """Return each run's history and line style. `runs` is a result, a list or a dict of them."""
    if isinstance(runs, Mapping) and "reason" not in runs:
        named = list(runs.items())
    else:
        named = [(run["method"], run) for run in ([runs] if isinstance(runs, Mapping) else runs)]
    if not named or not all(run.get("history") for _, run in named):
        raise ValueError("A run has no history to plot: solve with history=True.")
    shared = {"markersize": 3.5, "linewidth": 1.3}
    return [
        (run["history"], {"label": literal(name), "color": colour, "marker": marker} | shared)
        for (name, run), colour, marker in zip(named, cycle(COLOURS), cycle(MARKERS))
    ]


def plot_convergence(
    runs: Any, ax: Any = None, *, against: str = "iterations", minimum: float | None = None
) -> Any:
    """Plot how far each run's value is above `minimum`, by default the lowest that any reached.

    `runs` is a result with a history, a list of them, or a dict from labels to them. `against` is
    "iterations" or "evaluations". Returns the axes.
    """
    counts = {"iterations": "nit", "evaluations": "nfev"}
    if against not in counts:
        raise ValueError(f"`against` must be 'iterations' or 'evaluations', not {against!r}.")
    styled = _styled(runs)
    values = [np.array([s.get("cost", s.get("fun")) for s in history]) for history, _ in styled]
    lowest = min(one.min() for one in values) if minimum is None else minimum
    # A logarithmic axis has no zero, so the lowest point is drawn below the smallest real gap.
    gaps = np.concatenate(values) - lowest
    floor = max(0.1 * gaps[gaps > 0].min(initial=1.0), EPSILON * abs(lowest), DEEPEST * gaps.max())
    ax = new_axes() if ax is None else ax
    lengths = []
    for (history, style), value in zip(styled, values, strict=True):
        steps = [state[counts[against]] for state in history]
        lengths.append(steps[-1])
        every = 1 if len(steps) <= MOST_MARKED else [-1]
        ax.plot(steps, np.maximum(value - lowest, floor), markevery=every, **style)
    ax.set(yscale="log", xlabel=against)
    ax.set_ylabel("value − lowest value" if minimum is None else "value − minimum")
    if max(lengths) > 10 * max(min(lengths), 10):  # A slow run must not squeeze the others.
        ax.set_xscale("symlog", linthresh=10, linscale=0.4, subs=range(2, 10))
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.set_xlim(left=0)
    elif ax.get_xscale() == "linear":
        ax.xaxis.get_major_locator().set_params(integer=True)
    ax.grid(alpha=0.25)
    ax.legend(frameon=False, fontsize="small")
    return ax


def plot_paths(fun: Callable[..., Any], runs: Any, ax: Any = None, *, limits: Any = None) -> Any:
    """Plot runs over the contours of `fun`, a function of two variables as `minimize` takes it.

    `runs` is as for `plot_convergence`. `limits` is ((left, right), (bottom, top)), by default a
    box around the paths. Returns the axes.
    """
    styled = _styled(runs)
    paths = [np.array([np.ravel(state["x"]) for state in history]) for history, _ in styled]
    if any(path.shape[1] != 2 for path in paths):
        raise ValueError("Paths can be drawn only for a function of two variables.")
    if limits is None:
        low, high = np.vstack(paths).min(axis=0), np.vstack(paths).max(axis=0)
        margin = 0.15 * np.where(high > low, high - low, np.where(high == 0, 1.0, abs(high)))
        limits = np.column_stack([low - margin, high + margin])
    ax = new_axes() if ax is None else ax
    _draw_contours(ax, fun, limits)
    for path, (_, style) in zip(paths, styled, strict=True):
        every = 1 if len(path) <= MOST_MARKED else 0.03
        ax.plot(*path.T, markevery=every, alpha=0.9, zorder=2 + 1 / len(path), **style)
    for k, marker, size in ((0, "o", 8), (-1, "*", 14)):
        ends = np.array([path[k] for path in paths])
        ax.plot(*ends.T, marker, markersize=size, color="white", markeredgecolor=INK, zorder=4)
    ax.set(xlim=limits[0], ylim=limits[1], xlabel="x[0]", ylabel="x[1]")
    ax.legend(fontsize="small", framealpha=0.85, edgecolor="none")
    return ax


def _draw_contours(ax: Any, fun: Callable[..., Any], limits: Any) -> None:
    across, up = (np.linspace(low, high, 150) for low, high in limits)
    with np.errstate(all="ignore"):
        heights = np.array([[_height(fun, np.array([a, b])) for a in across] for b in up])
    finite = heights[np.isfinite(heights)]
    # Levels that crowd near the bottom show a narrow valley, however steep its walls are.
    shares = np.linspace(0, 1, 15) ** 2
    levels: Any = np.unique(np.quantile(finite, shares)) if finite.size else []
    if len(levels) > 2:
        shades = [str(grey) for grey in np.linspace(1.0, 0.82, len(levels) - 1)]
        heights = np.ma.masked_invalid(heights)
        ax.contourf(across, up, heights, levels, colors=shades, zorder=0)
        lines = {"colors": "0.7", "linewidths": 0.4, "linestyles": "solid", "zorder": 1}
        ax.contour(across, up, heights, levels[1:-1], **lines)


def _height(fun: Callable[..., Any], x: Array) -> float:
    try:
        return float(np.asarray(fun(x)).item())
    except (ArithmeticError, ValueError):  # The picture may reach beyond the function's domain.
        return np.nan
