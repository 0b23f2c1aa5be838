"""The result of `curve_fit`."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from osculate.arrays.space import Array
from osculate.fitting.entries import DERIVED
from osculate.problems.data import protected
from osculate.problems.squares import SquaresProblem
from osculate.problems.warning import warn
from osculate.sensitivity import quality
from osculate.sensitivity.covariance import Uncertainty
from osculate.sensitivity.factored import FactoredCovariance
from osculate.solvers.squares.options import DEFAULTS

if TYPE_CHECKING:
    from osculate.fitting.analysis.answers import Contour, Derived, ProfileCurve
    from osculate.formula.layout import Layout
    from osculate.sensitivity.bands import Prediction

METHODS = ("derive", "interval", "profile", "contour", "predict", "plot", "to_frame", "to_json")


class Fit(dict[str, Any]):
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
    stored_problem: Any = None  # After a pickle or JSON, the plain data from which `problem` opens.
    json: dict[str, Any] | None = None  # The fields that it was read from. Then it has no data.

    @property
    def is_likelihood(self) -> bool:
        """Whether it is from `fit_likelihood`, and so has no curve and no residuals."""
        return bool(self.loss == quality.LIKELIHOOD)

    def derive(self, quantity: Any) -> "Derived":
        """Return the `value` and `stderr` of "a/b", or of `lambda a, b: a / b`.

        In a global fit, a parameter that is not shared gives arrays, in the order of `groups`.
        """
        from osculate.fitting.analysis.queries import derive

        return derive(self, quantity)

    def interval(self, name: Any, level: float = 0.95) -> tuple[float, float]:
        """Return a profile-likelihood interval, which may be lopsided or open.

        `name` is a parameter, or a quantity as in `derive`.
        """
        from osculate.fitting.analysis.queries import interval

        return interval(self, name, level)

    def profile(self, name: Any, values: Any = None, level: float = 0.99) -> "ProfileCurve":
        """Return how the cost rises as one quantity moves and the rest are refitted.

        By default the `values` span its interval at `level`.
        """
        from osculate.fitting.analysis.queries import profile

        return profile(self, name, values, level)

    def contour(self, first: Any, second: Any, level: float = 0.95, points: int = 80) -> "Contour":
        """Return points around the region that covers two quantities together, at `level`."""
        from osculate.fitting.analysis.queries import contour

        return contour(self, first, second, level, points)

    def predict(
        self, x: Any = None, level: float = 0.95, *, sigma: Any = None, by: Any = None
    ) -> "Prediction":
        """Return the curve at x, by default the data's, with its confidence and prediction bands.

        `sigma` is that of new measurements. It is needed only if the data's own varies.
        `by` names the group, in a global fit.
        """
        from osculate.sensitivity.bands import predict

        if self.is_likelihood:
            raise ValueError("A likelihood has no curve to predict. Use `derive` for a quantity.")
        if self.groups and by is None and x is not None:
            raise ValueError(
                f"Name a group for the new x, as in predict(x, by={self.groups[0]!r})."
            )
        problem = self._checked_problem(with_data=x is None and self.json is not None)
        return predict(self, problem if by is None else self._group(problem, by), x, level, sigma)

    def plot(
        self,
        ax: Any = None,
        level: float = 0.95,
        *,
        logx: bool | None = None,
        logy: bool = False,
        terms: bool | None = None,
        by: Any = None,
    ) -> Any:
        """Draw the data, the curve, its bands and the residuals, and return the axes.

        `ax` is one axes, for the curve alone, or a pair whose second takes the residuals. By
        default `logx` holds if x is spread over decades, and the `terms` of a sum are drawn if
        they are peaks. `by` chooses groups to draw.
        Complex data, images, groups and likelihoods each get a picture of their own kind.
        """
        from osculate.fitting.analysis.pictures import draw
        from osculate.reports.axes import Style

        return draw(self, ax, Style(level, logx, logy, terms), by)

    def to_frame(self) -> Any:
        """Return a pandas data frame with each parameter's `value`, `stderr` and `status`."""
        from osculate.fitting.stored.export import to_frame

        return to_frame(self)

    def to_json(self) -> str:
        """Return the numbers and the formula, but not the data, as `osculate fit --json` would."""
        from osculate.fitting.stored.export import as_json, fields_of

        return as_json(fields_of(self))

    @staticmethod
    def from_json(text: str | bytes, model: Any = None) -> "Fit":
        """Read what `to_json` or the command wrote. `model` is the function, if it was one."""
        from osculate.fitting.stored.from_json import from_json

        return from_json(text, model)

    def _checked_problem(self, with_data: bool) -> Any:
        if self.json:
            if with_data:
                raise ValueError("JSON does not hold the data, which this needs. A pickle does.")
            if self.stored_problem["model"] is None:
                raise ValueError("JSON holds no function: pass it, as in from_json(text, model).")
            return self.problem
        problem: Any = self.problem
        if self.is_likelihood:
            is_current = problem.is_current(self)
        else:
            is_current = (quality.is_current if with_data else quality.has_same_model)(self)
        if with_data and not is_current:
            raise ValueError("The data or the model have changed since this fit: fit them again.")
        if not is_current:
            raise ValueError(
                "The model no longer gives the fitted values: `xdata`, or a variable that the "
                "model reads, has changed since this fit. Fit again, or give the model its own "
                "copy, as `functools.partial` does."
            )
        return problem

    def _group(self, problem: SquaresProblem, label: Any) -> SquaresProblem:
        from osculate.fitting.groups.curve import view_of_group

        return view_of_group(problem, self.layout, self.layout.group_number(label))

    @cached_property
    def layout(self) -> "Layout":
        """Where each name lies in `x`."""
        from osculate.formula.layout import Layout

        return Layout(self.model_parameters, self.tied, self.groups, self.shared)

    @cached_property
    def factors(self) -> FactoredCovariance:
        """The root of the covariance."""
        with np.errstate(all="ignore"):
            return self.uncertainty.factored(self.covariance)

    @cached_property
    def problem(self) -> SquaresProblem:
        """What was fitted, for intervals, bands and plots. After a pickle it opens at first use."""
        from osculate.fitting.stored.pickles import open_problem

        return open_problem(self.stored_problem, self.layout)

    def __repr__(self) -> str:
        from osculate.reports.report import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from osculate.reports.report import as_html

        return as_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Keep IPython from showing it as a plain dict."""
        printer.text(repr(self))

    def __getattr__(self, name: str) -> Any:
        """Entries are attributes, as in `Result`, whose base class takes long to import."""
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(name) from error

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        del self[name]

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
        return sorted({*self.keys(), *DERIVED, *METHODS})

    def __reduce__(self) -> tuple[Any, ...]:
        from osculate.fitting.stored.pickles import fit_state

        return Fit, (), fit_state(self, DERIVED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from osculate.fitting.stored.pickles import restore_fit

        restore_fit(self, state)

    def __copy__(self) -> "Fit":
        other = Fit(self.items())
        other.__dict__.update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fit":
        """The copy has its own numbers and data. It shares the model, as a function would be."""
        other = memo[id(self)] = copy.copy(self)
        shared = "problem", "options", "layout"
        own = {name: part for name, part in vars(self).items() if name not in shared}
        other.update(copy.deepcopy(dict(self.items()), memo))
        other.__dict__.update(copy.deepcopy(own, memo))
        if isinstance(vars(self).get("problem"), SquaresProblem):
            residuals = copy.copy(self.problem.residuals)
            residuals.model, residuals.target = copy.copy(residuals.model), residuals.target.copy()
            curve: Any = residuals.model
            if self.errors_in_x:
                curve.y = residuals.target
            if isinstance(curve.x, np.ndarray):
                curve.x = protected(curve.x.copy())
            other.__dict__["problem"] = replace(self.problem, residuals=residuals)
        return other


def checked_fit(fit: Fit) -> Fit:
    """Raise for a failure, and warn of undetermined parameters, on behalf of a front door."""
    if not fit["success"]:
        from osculate.reports.text import MOST_NAMED

        best = dict(zip(fit.names[:MOST_NAMED], fit.x.tolist(), strict=False))
        raise FitError(f"Optimal parameters not found: {fit.message} Best point: {best}", fit)
    if dict.get(fit, "undetermined"):
        from osculate.reports.text import listed

        warn(
            "Covariance of the parameters could not be estimated: the data do not determine "
            f"{listed(fit.undetermined)}.",
            scipy.optimize.OptimizeWarning,
        )
    return fit


class FitError(RuntimeError):
    """No minimum was found. `fit` holds the best point seen, and `reason` says why."""

    __module__ = "osculate"

    def __init__(self, message: str, fit: Fit) -> None:
        super().__init__(message, fit)
        self.fit = fit
        self.x, self.reason = fit.x, fit.reason

    def __str__(self) -> str:
        return str(self.args[0])
