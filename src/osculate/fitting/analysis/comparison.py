"""`compare_fits`: which of several models the same data favour."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import chdtrc, fdtrc

from osculate.arrays.space import Array
from osculate.fitting.fit import Fit
from osculate.fitting.stored.export import pandas
from osculate.reports.text import aligned, tables_as_html
from osculate.sensitivity import quality

# A larger model may fit worse by this much in χ², or in -2 log L, for rounding alone.
ROUNDING = 1e-6
SAME_DATA = 1e-12  # Relative.
LOSS_PROBES = np.arange(10.0)  # Residuals, in units of `f_scale`, that tell two losses apart.
COLUMNS = ("parameters", "aicc", "aicc_weights", "bic", "bic_weights", "p_values")


@dataclass(frozen=True)
class Comparison:
    """Arrays have an entry for each fit, in the order given."""

    names: list[str]
    parameters: Array  # The numbers of free ones.
    aicc: Array
    bic: Array
    aicc_weights: Array
    bic_weights: Array
    test: str  # "F" or "likelihood ratio".
    statistics: Array  # Of each fit against the next smaller one, or NaN if there is no test.
    p_values: Array

    @property
    def best(self) -> str:
        """The name of the fit with the least AICc."""
        return self.names[int(np.argmin(self.aicc))]

    @property
    def p_value(self) -> float:
        """The chance that the largest model would gain so much, if the next smaller were true."""
        return float(self.p_values[np.argmax(self.parameters)])

    @property
    def statistic(self) -> float:
        return float(self.statistics[np.argmax(self.parameters)])

    def to_frame(self) -> Any:
        columns = {
            name.removesuffix("s") if "_" in name else name: vars(self)[name] for name in COLUMNS
        }
        return pandas().DataFrame(columns, index=self.names)

    def _rows(self) -> list[list[str]]:
        forms = ("d", ".2f", ".3f", ".2f", ".3f", ".3g")
        rows = [["fit", "parameters", "AICc", "weight", "BIC", "weight", f"p ({self.test} test)"]]
        for k, name in enumerate(self.names):
            numbers = zip((vars(self)[column][k] for column in COLUMNS), forms, strict=True)
            rows.append(
                [name, *("" if np.isnan(one) else format(one, form) for one, form in numbers)]
            )
        return rows

    def _notes(self) -> list[str]:
        if np.isnan(self.p_values).all():
            return ["There is no test: that needs one model to be a special case of another."]
        return ["Each p is against the next smaller model, and holds if that is a special case."]

    def __repr__(self) -> str:
        return "\n".join([*aligned(self._rows()), "", *self._notes()])

    def _repr_html_(self) -> str:
        return tables_as_html({"Comparison of fits": self._rows()}, self._notes())


def compare_fits(*fits: Any) -> Comparison:
    """Compare fits of the same data by AICc and BIC, and by a test of nested models.

    Parameters
    ----------
    *fits : Fit
        Two or more; or one list of them, or one dict by name.

    Returns
    -------
    Comparison
        Its `p_value` is from an F test if the errors come from the scatter, and else from the
        likelihood ratio. It means something only if the smaller model is a special case of the
        larger, with no parameter put on a bound.

    Examples
    --------
    >>> from osculate import curve_fit
    >>> x = np.arange(8.0)
    >>> y = x**2 + np.cos(9 * x)
    >>> compare_fits(curve_fit("a + b*x", x, y), curve_fit("a + b*x + c*x^2", x, y)).best
    'a + b*x + c*x^2'
    """
    given = fits[0] if len(fits) == 1 and not isinstance(fits[0], Fit) else fits
    chosen = list(given.values() if isinstance(given, Mapping) else given)
    if len(chosen) < 2 or not all(isinstance(fit, Fit) for fit in chosen):
        raise TypeError(
            "`compare_fits` takes two or more results of `curve_fit` or `fit_likelihood`."
        )
    names = (
        list(map(str, given)) if isinstance(given, Mapping) else [fit.model_name for fit in chosen]
    )
    if len(set(names)) < len(names):
        names = [f"{k + 1}: {name}" for k, name in enumerate(names)]
    for name, fit in zip(names, chosen, strict=True):
        if not fit.success:
            raise ValueError(f"The fit {name!r} did not reach a minimum, so it cannot be compared.")
        if difference := _difference(chosen[0], fit):
            raise ValueError(
                f"The fits {names[0]!r} and {name!r} cannot be compared: they are not to the same "
                f"data, since they differ in {difference}."
            )
    sizes = np.array([fit.free_parameters for fit in chosen])
    tests = np.full((len(chosen), 2), math.nan)
    for small, large in pairwise(np.argsort(sizes, kind="stable")):
        # Among models of one size, none is known to be the one that is nested.
        if (sizes == sizes[small]).sum() == 1 == (sizes == sizes[large]).sum():
            tests[large] = _test(chosen[small], chosen[large])
    points = next((fit.points for fit in chosen if fit.points), None)
    closest = min(chosen, key=lambda fit: fit.cost)
    aicc, bic = np.transpose([_criteria(fit, _aic(fit, closest), points) for fit in chosen])
    kind = "likelihood ratio" if quality.knows_variance(chosen[0]) else "F"
    return Comparison(names, sizes, aicc, bic, _weights(aicc), _weights(bic), kind, *tests.T)


def _difference(one: Fit, other: Fit) -> str | None:
    """Name what makes two costs incomparable. A likelihood keeps its data to itself."""
    if one.loss != other.loss:
        return "their loss"
    if one.points != other.points and one.points and other.points:
        return f"the number of points ({one.points:,} and {other.points:,})"
    if one.absolute_sigma != other.absolute_sigma:
        return "`absolute_sigma`"
    if one.is_likelihood:
        return None
    for (what, first), second in zip(_data(one).items(), _data(other).values(), strict=True):
        if np.shape(first) != np.shape(second) or not np.allclose(first, second, SAME_DATA, 0):
            return what
    return None


def _data(fit: Fit) -> dict[str, Any]:
    problem = fit._checked_problem(with_data=True)
    data, loss = problem.residuals, problem.loss
    return {
        "`ydata`": data.target,
        "`sigma` or `trials`": data.weight if data.weight.size else np.ones(data.count),
        "`sigma_x`": data.model.sigma_x if fit.errors_in_x else 0.0,
        "`xdata`": data.model.rows[data.model.sigma_x > 0] if fit.errors_in_x else 0.0,
        "`f_scale`": loss.scale if loss.is_robust else 1.0,
        "their loss": loss.cost(LOSS_PROBES * loss.scale) if loss.is_robust else 0.0,
    }


def _aic(fit: Fit, closest: Fit) -> float:
    """A robust cost is no variance, since outliers make up most of it (Ronchetti 1985).

    So all costs are measured in the dispersion of the closest fit, as the test's gain is.
    """
    variance = closest.uncertainty.cost_variance
    if not (quality.is_robust(fit) and 0 < variance < math.inf):
        return float(fit.aic)
    return float(2 * fit.cost / variance + 2 * fit.free_parameters)


def _criteria(fit: Fit, aic: float, points: int | None) -> tuple[float, float]:
    """Return AICc (Hurvich and Tsai 1989) and BIC. With no number of points, the first is AIC."""
    if points is None:
        return aic, math.nan
    count = fit.free_parameters + (not fit.absolute_sigma)  # The variance is estimated too.
    correction = 2 * count * (count + 1) / (points - count - 1) if points > count + 1 else math.inf
    return aic + correction, aic + (math.log(points) - 2) * fit.free_parameters


def _weights(criteria: Array) -> Array:
    with np.errstate(invalid="ignore"):
        excess = np.where(criteria == criteria.min(), 0.0, criteria - criteria.min())
    odds = np.exp(-0.5 * excess) if criteria.min() < math.inf else criteria * math.nan
    return odds / odds.sum()


def _test(small: Fit, large: Fit) -> tuple[float, float]:
    """Return the statistic and its p-value, or NaN if the smaller model is clearly not nested."""
    extra, variance = large.free_parameters - small.free_parameters, large.uncertainty.cost_variance
    with np.errstate(all="ignore"):
        gain = float(np.divide(2 * (small.cost - large.cost), variance))
    if not (gain > -ROUNDING and variance < math.inf):
        return math.nan, math.nan
    gain = max(gain, 0.0)
    if quality.knows_variance(large):
        return gain, float(chdtrc(extra, gain))
    return gain / extra, float(fdtrc(extra, large.dof, gain / extra))
