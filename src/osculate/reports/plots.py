"""Pictures of a fit: the data, the curve, its bands and the residuals."""

from contextlib import suppress
from itertools import cycle
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.arrays.wrappers import has_units, on_host
from osculate.problems.squares import SquaresProblem
from osculate.reports.axes import (
    ACCENT,
    INK,
    Style,
    add_legend,
    draw_points,
    grid_over,
    label_axes,
    literal,
    new_axes,
    set_scales,
)
from osculate.reports.terms import is_peak, terms_of
from osculate.sensitivity.bands import data_sigma, predict
from osculate.sensitivity.quality import scatter

# At this many of the data, a smooth curve must meet the fitted values to this share of their range.
MOST_CHECKED, AGREEMENT = 500, 1e-6
TERM_COLOURS = ("#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f")


class Seen:
    """A fit's points as a picture shows them. Complex ones are flat, with imaginary parts last."""

    def __init__(self, fit: Any, problem: SquaresProblem) -> None:
        data: Any = problem.residuals
        self.curve = data.model.plain
        self.y, self.fitted, sigma = data.target, self.curve(fit.x), data_sigma(problem)
        self.sigma_x, self.row = data.model.sigma_x, _varying_row(self.curve)
        factor = 1.0 if fit.absolute_sigma else scatter(fit)  # Else only ratios are known.
        if problem.loss.is_absolute:
            sigma = problem.loss.deviation(self.fitted)
        elif not 0 < factor < np.inf:
            sigma = self.sigma_x = None
        elif sigma is not None or self.sigma_x is not None:
            sigma = factor * (np.ones(len(self.y)) if sigma is None else sigma)
            self.sigma_x = None if self.sigma_x is None else factor * self.sigma_x[self.row or 0]
        self.sigma = sigma
        misses = self.y - (self.fitted if self.curve is data.model else data.model(fit.x))
        self.residuals = misses / (1.0 if sigma is None else sigma)
        x = self.curve.x if self.row is None else self.curve.x[self.row]
        places = _places(x, self.curve.shape)
        self.places = None if places is None else places.ravel()


def _varying_row(curve: Any) -> int | None:
    """Return the only one of several predictors that varies, as a dose does not in its group."""
    x = curve.x
    if not (isinstance(x, np.ndarray) and x.ndim == 2 and x.shape[1:] == curve.shape):
        return None
    varying = np.flatnonzero((x != x[:, :1]).any(axis=1))
    return int(varying[0]) if len(varying) == 1 else None


def plot_fit(fit: Any, problem: SquaresProblem, ax: Any, style: Style) -> Any:
    seen = Seen(fit, problem)
    ax = new_axes(2) if ax is None else ax
    top, bottom = ax if np.iterable(ax) else (ax, None)
    along_x, x = seen.places is not None, seen.fitted if seen.places is None else seen.places
    label = set_scales(top, bottom, seen.places, seen.y, style)
    draw_points(top, x, seen.y, seen.sigma, seen.sigma_x if along_x else None, label=label)
    if along_x:
        _draw_curve(top, fit, problem, seen, style)
    else:  # With several predictors there is no one curve, so compare the data with the model.
        top.plot(*[[x.min(), x.max()]] * 2, color=ACCENT, label="fit", zorder=3)
    if bottom is not None:
        draw_points(bottom, x, seen.residuals)
    label_axes(top, bottom, seen.curve.model, along_x, seen.sigma is not None, seen.row)
    add_legend(top, len(x))
    return ax


def _places(x: Any, shape: tuple[int, ...]) -> Array | None:
    """Return x as numbers or dates along an axis, if it has one for each point."""
    if getattr(x, "shape", None) != shape:
        return None
    if has_units(x):
        x = getattr(x, "magnitude", x)
    is_date = getattr(x.dtype, "kind", None) == "M"  # A tensor's dtype has no kind.
    places = np.asarray(on_host(x), "datetime64[ns]" if is_date else None)
    return places if places.dtype.kind in "fM" else None


def smooth_curve(
    fit: Any, problem: SquaresProblem, x: Array, fitted: Array, style: Style
) -> tuple[Array, Any]:
    """Return a fine grid and the prediction on it, or else the data's own x and that there.

    The first misses the fitted values if the model sums, convolves or normalizes over x, or holds
    arrays of its own.
    """
    if x.dtype.kind == "f":
        checked = np.argsort(x)[np.linspace(0, len(x) - 1, min(len(x), MOST_CHECKED)).astype(int)]
        grid = np.union1d(grid_over(x, style.has_log_x(x)), x[checked])
        with suppress(Exception):  # The model may work only on the data's own x.
            smooth = predict(fit, problem, _with_others(problem, grid), style.level, None)
            miss = abs(smooth.value[np.searchsorted(grid, x[checked])] - fitted[checked]).max()
            is_near = miss <= AGREEMENT * abs(fitted - fitted[0]).max()
            if is_near and smooth.value.shape == grid.shape:
                return grid, smooth
    return x, predict(fit, problem, None, style.level, None)


def _with_others(problem: SquaresProblem, grid: Array) -> Array:
    """Add the predictors that do not vary."""
    curve: Any = problem.residuals.model
    if (row := _varying_row(curve)) is None:
        return grid
    x = np.repeat(curve.x[:, :1], len(grid), axis=1)
    x[row] = grid
    return x


def _draw_curve(ax: Any, fit: Any, problem: SquaresProblem, seen: Seen, style: Style) -> None:
    assert seen.places is not None
    grid, smooth = smooth_curve(fit, problem, seen.places, seen.fitted, style)
    order = np.argsort(grid)
    # On a logarithmic axis the model's tails may fall far below anything measured.
    scale, limits = ax.yaxis.get_transform(), ax.get_ylim() if style.logy else None
    line = {"color": ACCENT, "linewidth": 1.8, "label": "fit", "zorder": 3}
    ax.plot(grid[order], smooth.value.ravel()[order], **line)
    if style.terms is not False and grid.dtype.kind == "f" and seen.row is None:
        _draw_terms(ax, fit, seen.curve, grid, style.terms is None)
    low, high = scale.transform(limits or ax.get_ylim())
    bands = ("confidence", smooth.confidence, 0.35), ("prediction", smooth._prediction, 0.12)
    for name, band, alpha in bands:
        if not isinstance(band, str) and fit.success and np.isfinite(band).any():
            look = {"color": ACCENT, "alpha": alpha, "linewidth": 0, "zorder": 1}
            label = f"{100 * style.level:g}% {name}"
            ax.fill_between(grid[order], *(end.ravel()[order] for end in band), label=label, **look)
    # A wide band must not flatten the data.
    margin = (0.15 if style.logy else 0.5) * (high - low)
    ax.set_ylim(np.clip(ax.get_ylim(), *scale.inverted().transform([low - margin, high + margin])))


def _draw_terms(ax: Any, fit: Any, curve: Any, grid: Array, only_peaks: bool) -> None:
    """Peaks stand on the sum of the other terms, which is their baseline."""
    values, terms, order = fit.x[getattr(curve, "positions", slice(None))], {}, np.argsort(grid)
    with suppress(Exception):  # The model may need the data's own kind of x.
        found = terms_of(curve.model, fit.model_parameters, values, grid)
        terms = {name: term[order] for name, term in found.items()}
    peaks = {name: term for name, term in terms.items() if is_peak(term)}
    if len(peaks) < 2 and only_peaks:
        return
    look = {"linewidth": 1.1, "zorder": 2.5}
    shown = peaks if len(peaks) > 1 else terms
    baseline = np.sum([term for name, term in terms.items() if name not in shown], axis=0)
    for (name, term), colour in zip(shown.items(), cycle(TERM_COLOURS)):
        label = literal(name) if len(shown) <= len(TERM_COLOURS) else None
        ax.plot(grid[order], baseline + term, color=colour, label=label, **look)
    if np.ndim(baseline):
        ax.plot(grid[order], baseline, "--", color=INK, label="baseline", **look)
