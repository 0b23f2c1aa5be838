"""The result of `curve_fit`."""

import math
import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from osculate.api.results import Result
from osculate.fitting import quality
from osculate.fitting.parameters import parameter_names
from osculate.linalg.space import Array
from osculate.squares.judge import undetermined
from osculate.squares.losses import LOSSES
from osculate.squares.outcome import Outcome
from osculate.squares.task import Task
from osculate.squares.vectors import BOUNDS, LOWER, UPPER

if TYPE_CHECKING:
    from osculate.fitting.bands import Prediction


class Fit(Result):
    """A fitted model. It unpacks like SciPy's result: `popt, pcov = fit`.

    `x` and `covariance` are arrays, `params` and `stderr` map names to numbers, and `undetermined`
    names the parameters that the data leave open. Entries not needed by every caller are computed
    at first use.
    """

    task: Task  # What was fitted, for intervals, bands and plots.
    unpacked: tuple[Any, ...]

    def interval(self, name: str, level: float = 0.95) -> tuple[float, float]:
        """Return a parameter's profile-likelihood interval, which may be lopsided or open."""
        from osculate.fitting.intervals import interval

        return interval(self, self._task(with_data=True), name, level)

    def predict(self, x: Any = None, level: float = 0.95, *, sigma: Any = None) -> "Prediction":
        """Return the curve at x, by default the data's, with its confidence and prediction bands.

        `sigma` is that of new measurements. It is needed only if the data's own varies.
        """
        from osculate.fitting.bands import predict

        return predict(self, self._task(with_data=False), x, level, sigma)

    def plot(self, ax: Any = None, level: float = 0.95) -> Any:
        """Draw the data, the curve, its bands and the residuals, and return the axes.

        `ax` is one axes, for the curve alone, or a pair whose second takes the residuals.
        """
        from osculate.fitting.plots import plot_fit

        return plot_fit(self, self._task(with_data=True), ax, level)

    def _task(self, with_data: bool) -> Task:
        if "task" not in vars(self):
            raise ValueError(
                "This fit was pickled without its model, which cannot be pickled. Use a formula, "
                "or a function defined at the top of a module."
            )
        if with_data and not quality.is_current(self):
            raise ValueError("The data or the model have changed since this fit: fit them again.")
        return self.task

    def __repr__(self) -> str:
        from osculate.fitting.report import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from osculate.fitting.report import as_html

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
        return sorted({*self.keys(), *DERIVED, *(n for n in vars(Fit) if not n.startswith("_"))})

    def __reduce__(self) -> tuple[Any, ...]:
        entries = {key: self[key] for key in (*self.keys(), *DERIVED)}
        attributes: dict[str, Any] = {"unpacked": self.unpacked}
        if "task" in vars(self):
            # A tape holds addresses that mean nothing to another process.
            task = self.task.variant(tape=None, jacobian=None, observe=None)
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                pickle.dumps(task)
                attributes["task"] = task
        return _restore, (entries, attributes)


def _restore(entries: dict[str, Any], attributes: dict[str, Any]) -> Fit:
    fit = Fit(entries)
    fit.__dict__.update(attributes)
    return fit


def _named(fit: Fit, marked: Array) -> list[str]:
    return [name for name, mark in zip(fit.names, marked, strict=True) if mark]


def _at_a_bound(fit: "Fit") -> Array:
    return (fit.x == fit.task.setup[BOUNDS]).any(axis=0)


def _held(fit: Fit) -> Array:
    return fit.task.setup[LOWER] == fit.task.setup[UPPER]


def _model_name(fit: Any) -> str:
    model = fit.task.residuals.model.model
    name = getattr(model, "text", None) or getattr(model, "__name__", type(model).__name__)
    return "the model" if name == "<lambda>" else str(name)


DERIVED: dict[str, Any] = {
    "names": lambda fit: parameter_names(fit.task.residuals.model.model, len(fit.x)),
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
    "loss": lambda fit: "custom" if callable(kind := fit.task.loss.kind) else LOSSES[kind],
    "model_name": _model_name,
}


class FitError(RuntimeError):
    """No minimum was found. `fit` holds the best point seen, and `reason` says why."""

    def __init__(self, message: str, fit: Fit) -> None:
        super().__init__(message, fit)
        self.fit = fit
        self.x, self.reason = fit.x, fit.reason

    def __str__(self) -> str:
        return str(self.args[0])


def covariance(task: Task, outcome: Outcome, freedom: int, absolute: bool) -> Array:
    """Return the covariance, with infinite rows and columns for undetermined parameters."""
    variance = 1.0 if absolute else 2 * outcome.cost / freedom if freedom > 0 else math.inf
    if outcome.regular and variance < math.inf:
        return outcome.inverse * variance
    movable = task.setup[LOWER] < task.setup[UPPER]
    if outcome.triangle is None or not variance < math.inf:
        return np.where(np.outer(movable, movable), math.inf, 0.0)
    lost, inverse = undetermined(outcome, movable)
    if not absolute:  # A redundant parameter uses up no degree of freedom.
        rank = np.trace(inverse @ outcome.triangle[:, :-1].T @ outcome.triangle[:, :-1])
        variance *= freedom / (freedom + movable.sum() - min(round(rank), movable.sum()))
    return np.where(
        np.logical_or.outer(lost, lost) & np.outer(movable, movable), math.inf, inverse * variance
    )
