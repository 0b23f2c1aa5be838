"""Choose the picture that suits a fit."""

from typing import Any

import numpy as np

from osculate.reports import panels
from osculate.reports.axes import Style
from osculate.reports.plots import plot_fit
from osculate.reports.profile_plots import plot_profiles

MOST_PANELS = 60


def draw(fit: Any, ax: Any, style: Style, by: Any) -> Any:
    problem = fit._checked_problem(with_data=True)
    if fit.is_likelihood:
        free = [name for name in fit.names if name not in fit.fixed and name not in fit.tied]
        return plot_profiles([fit.profile(name) for name in free[:MOST_PANELS]], ax)
    if by is None and not fit.groups:
        return _one(fit, problem, ax, style)
    if by is not None and not np.ndim(by):
        return _one(fit, fit._group(problem, by), ax, style)
    labels = fit.groups[:MOST_PANELS] if by is None else list(by)
    views = {str(label): fit._group(problem, label) for label in labels}
    axes = panels.new_grid(len(views), len(fit.groups) if by is None else 0) if ax is None else ax
    if not np.ndim(axes) or len(axes) < len(views):
        raise ValueError(
            f"`ax` must have axes for each of the {len(views)} groups; or give `by` one."
        )
    for (label, view), panel in zip(views.items(), axes, strict=False):
        _one(fit, view, panel, style)
        panels.title(panel, label)
    if ax is None:
        panels.tidy_grid(axes)
    return axes


def _one(fit: Any, problem: Any, ax: Any, style: Style) -> Any:
    curve = problem.residuals.model
    if curve.is_complex:
        return panels.plot_nyquist(fit, problem, ax, style)
    is_image = len(curve.shape) == 2 and min(curve.shape) > 1
    if (
        is_image
        and getattr(curve.x, "shape", None) != curve.shape
        and (ax is None or np.size(ax) == 3)
    ):
        return panels.plot_image(fit, problem, ax, style)
    return plot_fit(fit, problem, ax, style)
