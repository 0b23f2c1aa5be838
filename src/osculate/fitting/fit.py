"""The result of `curve_fit`."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from osculate.api.results import Result
from osculate.arrays.space import Array
from osculate.fitting.parameters import parameter_names
from osculate.problems.data import protected
from osculate.problems.squares import SquaresProblem
from osculate.sensitivity import quality
from osculate.sensitivity.covariance import Uncertainty
from osculate.solvers.squares.options import DEFAULTS

if TYPE_CHECKING:
    from osculate.sensitivity.bands import Prediction


class Fit(Result):
    """A fitted model. It unpacks like SciPy's result: `popt, pcov = fit`.

    `x` and `covariance` are arrays, `params` and `stderr` map names to numbers, and `undetermined`
    names the parameters that the data leave open. Entries not needed by every caller are computed
    at first use.
    """

    __module__ = "osculate"  # Pickles hold this name.
    uncertainty: Uncertainty
    options = DEFAULTS  # Profiles are refitted by the same method.
    witnesses: Array
    unpacked: tuple[Any, ...]

    def interval(self, name: str, level: float = 0.95) -> tuple[float, float]:
        """Return a parameter's profile-likelihood interval, which may be lopsided or open."""
        from osculate.sensitivity.intervals import interval

        return interval(self, self._checked_problem(with_data=True), self.options, name, level)

    def predict(self, x: Any = None, level: float = 0.95, *, sigma: Any = None) -> "Prediction":
        """Return the curve at x, by default the data's, with its confidence and prediction bands.

        `sigma` is that of new measurements. It is needed only if the data's own varies.
        """
        from osculate.sensitivity.bands import predict

        return predict(self, self._checked_problem(with_data=False), x, level, sigma)

    def plot(self, ax: Any = None, level: float = 0.95) -> Any:
        """Draw the data, the curve, its bands and the residuals, and return the axes.

        `ax` is one axes, for the curve alone, or a pair whose second takes the residuals.
        """
        from osculate.reports.plots import plot_fit

        return plot_fit(self, self._checked_problem(with_data=True), ax, level)

    def _checked_problem(self, with_data: bool) -> SquaresProblem:
        problem = self.problem
        if with_data and not quality.is_current(self):
            raise ValueError("The data or the model have changed since this fit: fit them again.")
        if not with_data and not quality.has_same_model(self):
            raise ValueError(
                "The model no longer gives the fitted values: `xdata`, or a variable that the "
                "model reads, has changed since this fit. Fit again, or give the model its own "
                "copy, as `functools.partial` does."
            )
        return problem

    @cached_property
    def problem(self) -> SquaresProblem:
        """What was fitted, for intervals, bands and plots. After a pickle it opens at first use."""
        from osculate.fitting.storage import open_problem

        return open_problem(vars(self)["stored_problem"])

    def __repr__(self) -> str:
        from osculate.reports.report import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from osculate.reports.report import as_html

        return as_html(self)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unpacked)

    def __len__(self) -> int:
        return len(self.unpacked)

    def __getitem__(self, key: Any) -> Any:
        return dict.__getitem__(self, key) if isinstance(key, str) else self.unpacked[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in DERIVED else super().get(key, default)

    def __contains__(self, key: object) -> bool:
        return key in DERIVED or super().__contains__(key)

    def __missing__(self, key: str) -> Any:
        if key not in DERIVED:
            raise KeyError(key)
        self[key] = DERIVED[key](self)
        return self[key]

    def __dir__(self) -> list[str]:
        return sorted({*self.keys(), *DERIVED, "interval", "predict", "plot"})

    def __reduce__(self) -> tuple[Any, ...]:
        from osculate.fitting.storage import fit_state

        return Fit, (), fit_state(self, DERIVED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from osculate.fitting.storage import restore_fit

        restore_fit(self, state)

    def __copy__(self) -> "Fit":
        other = Fit(self.items())
        other.__dict__.update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fit":
        """The copy has its own numbers and data. It shares the model, as a function would be."""
        other = memo[id(self)] = copy.copy(self)
        own = {
            name: part for name, part in vars(self).items() if name not in ("problem", "options")
        }
        other.update(copy.deepcopy(dict(self.items()), memo))
        other.__dict__.update(copy.deepcopy(own, memo))
        if "problem" in vars(self):
            residuals = copy.copy(self.problem.residuals)
            residuals.model, residuals.target = copy.copy(residuals.model), residuals.target.copy()
            curve: Any = residuals.model
            if isinstance(curve.x, np.ndarray):
                curve.x = protected(curve.x.copy())
            other.__dict__["problem"] = replace(self.problem, residuals=residuals)
        return other


def _named(fit: Fit, marked: Array) -> list[str]:
    return [name for name, mark in zip(fit.names, marked, strict=True) if mark]


def _at_a_bound(fit: "Fit") -> Array:
    return (fit.x == fit.problem.parameters.bounds).any(axis=0)


def _held(fit: Fit) -> Array:
    return fit.problem.parameters.lower == fit.problem.parameters.upper


def _model_name(fit: Any) -> str:
    model = fit.problem.residuals.model.model
    name = getattr(model, "text", None) or getattr(model, "__name__", type(model).__name__)
    return "the model" if name == "<lambda>" else str(name)


DERIVED: dict[str, Any] = {
    "names": lambda fit: parameter_names(fit.problem.residuals.model.model, len(fit.x)),
    "params": lambda fit: dict(zip(fit.names, fit.x.tolist(), strict=True)),
    "stderr": lambda fit: dict(
        zip(fit.names, np.sqrt(fit.covariance.diagonal()).tolist(), strict=True)
    ),
    "undetermined": lambda fit: _named(fit, np.isinf(fit.covariance.diagonal())),
    "fixed": lambda fit: _named(fit, _held(fit)),
    "on_bound": lambda fit: _named(fit, _at_a_bound(fit) & ~_held(fit)),
    "chi_squared": lambda fit: 2 * fit.cost,
    "reduced_chi_squared": quality.reduced_chi_squared,
    "r_squared": quality.r_squared,
    "aic": lambda fit: quality.information(fit, 2.0),
    "bic": lambda fit: quality.information(fit, math.log(len(fit.fun))),
    "correlation": quality.correlation,
    "loss": lambda fit: fit.problem.loss.name,
    "model_name": _model_name,
}


class FitError(RuntimeError):
    """No minimum was found. `fit` holds the best point seen, and `reason` says why."""

    __module__ = "osculate"

    def __init__(self, message: str, fit: Fit) -> None:
        super().__init__(message, fit)
        self.fit = fit
        self.x, self.reason = fit.x, fit.reason

    def __str__(self) -> str:
        return str(self.args[0])
