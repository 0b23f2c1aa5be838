"""`fit_likelihood`: minimize any negative log-likelihood, with its parameters by name."""

import inspect
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from osculate.api.minimize import minimize
from osculate.api.results import Result
from osculate.api.squares_options import checked_start
from osculate.arrays.space import Array
from osculate.fitting.constrained import Constraints
from osculate.fitting.fit import Fit, checked_fit
from osculate.fitting.parameters import NamedParameters
from osculate.fitting.ties import layout_entries, with_tied_rows, without_tied
from osculate.formula.layout import Layout
from osculate.problems.parameters import Parameters
from osculate.problems.reasons import Reason
from osculate.sensitivity.covariance import Uncertainty
from osculate.sensitivity.quality import LIKELIHOOD
from osculate.sensitivity.surfaces import Spring, energy_of

SAME_COST = 1e-6  # A function that now gives a value further from the fit's has changed.
VERDICT = ("success", "reason", "status", "message", "method", "derivatives", "untraced")
COUNTS = ("nit", "nfev", "njev")


def fit_likelihood(
    nll: Callable[..., Any],
    p0: Any,
    bounds: Any = None,
    *,
    fixed: Any = None,
    tied: Mapping[str, str] | None = None,
    constraints: Any = None,
    points: int | None = None,
    **options: Any,
) -> Fit:
    """Find the parameters of greatest likelihood, and their errors from the Hessian.

    Parameters
    ----------
    nll : callable
        The negative log-likelihood, -log L. It takes the parameters by name, and returns a number,
        or else an array with a term for each observation.
    p0 : dict or sequence
        A start for every parameter that is neither fixed nor tied.
    bounds, fixed, tied, constraints : optional
        As in `curve_fit`.
    points : int, optional
        The number of observations, which `bic` needs. An array from `nll` tells it too.
    **options
        Those of `minimize`.

    Returns
    -------
    Fit
        Its `cost` is the least value of `nll`.

    Raises
    ------
    FitError
        If no minimum was found.

    Examples
    --------
    >>> waits = np.array([1.0, 2.0, 3.0, 6.0])
    >>> fit = fit_likelihood(lambda mean: np.log(mean) + waits / mean, {"mean": 1})
    >>> round(fit.params["mean"], 5), round(fit.stderr["mean"], 5)
    (3.0, 1.5)
    """
    if not callable(nll):
        raise TypeError(f"`nll` must be a function, not {nll!r}.")
    if points is not None and not points >= 1:
        raise ValueError(f"`points` must be the number of observations, not {points!r}.")
    given = NamedParameters(nll, p0, bounds, fixed, _names(nll, p0, [fixed, tied]), tied)
    layout = Layout(given.names, tied)
    parameters, limits = without_tied(layout, given.of_one_fit())
    parameters = checked_start(parameters, given.names)
    for j in np.flatnonzero(~np.isfinite(parameters.start)):
        raise ValueError(f"`p0` must give {given.names[j]} a finite start.")
    if not parameters.movable.any():
        raise ValueError("Every parameter is fixed or tied, so there is nothing to fit.")
    problem = Likelihood(nll, layout, parameters)
    relations = Constraints(layout, constraints, limits)
    with np.errstate(all="ignore"):
        result = problem.minimized(parameters, relations, (), options | {"stderr": True})
        fit = _fit(problem, relations, result, points)
    return checked_fit(fit)


def _names(nll: Callable[..., Any], p0: Any, others: list[Any]) -> list[str]:
    """Return the arguments that are parameters: those with no default, and any that are named."""
    named = [name for given in (p0, *others) if isinstance(given, Mapping) for name in given]
    arguments = list(inspect.signature(nll).parameters.values())
    plain = [one for one in arguments if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    if not isinstance(p0, Mapping):
        needed = sum(one.default is one.empty for one in plain)
        if not needed <= np.size(p0) <= len(plain):
            raise ValueError(
                f"`p0` has {np.size(p0)} entries, but `nll` takes {len(plain)} parameters by name. "
                "Give a dict. For a function of one vector, use `minimize(stderr=True)`."
            )
        return [one.name for one in plain[: np.size(p0)]]
    names = [one.name for one in plain if one.default is one.empty or one.name in named]
    if any(one.kind == one.VAR_KEYWORD for one in arguments):
        names += [name for name in dict.fromkeys(named) if name not in names]
    if not names:
        raise ValueError(
            "`nll` must take its parameters by name, as `lambda mean, width: ...` does."
        )
    return names


def _total(terms: Any) -> Any:
    if not isinstance(terms, list | tuple) and not getattr(terms, "ndim", 0):
        return terms
    return np.sum(getattr(terms, "values", terms))  # pandas would skip NaN.


class Likelihood:
    """What `fit_likelihood` minimized."""

    def __init__(self, nll: Callable[..., Any], layout: Layout, parameters: Parameters) -> None:
        self.nll, self.layout, self.parameters = nll, layout, parameters
        self.of_vector = self.of_free(parameters.start, np.ones(parameters.size, bool))
        self.tapes = threading.local()  # For its profiles.

    def cost(self, x: Array) -> float:
        return float(self.of_vector(x))

    @cached_property
    def exploring(self) -> "Likelihood":
        """One that gives NaN where the function raises, as it may far from the fit."""
        nll = self.nll

        def function(**parameters: Any) -> Any:
            try:
                return nll(**parameters)
            except (ValueError, ArithmeticError):
                return math.nan

        return Likelihood(function, self.layout, self.parameters)

    def is_current(self, fit: Fit) -> bool:
        with np.errstate(all="ignore"):
            change = abs(self.cost(fit.x) - fit.cost)
        return change <= SAME_COST * max(1.0, SAME_COST * abs(fit.cost)) or not fit.success

    def of_free(self, start: Array, movable: Array) -> Callable[[Any], Any]:
        """Return the cost as a function of some parameters, with the rest at their start."""
        nll, layout = self.nll, self.layout
        given = dict(zip(layout.names, start, strict=True))
        free = list(compress(layout.names, movable))
        ties = [(name, *layout.quantity(name)[1:]) for name in layout.ties]

        def cost(z: Any) -> Any:
            values = given | dict(zip(free, z, strict=True))
            for name, names, function in ties:
                values[name] = function(*map(values.get, names))
            return _total(nll(**values))

        return cost

    def minimized(
        self,
        parameters: Parameters,
        constraints: Constraints,
        springs: Sequence[Spring],
        options: dict[str, Any],
    ) -> Result:
        """Run `minimize` on the parameters that may move. The result covers all of them."""
        free = parameters.movable | bool(constraints)  # Those read the whole vector.
        cost = self.of_free(parameters.start, free)

        def whole(z: Array) -> Array:
            x = parameters.start.copy()
            x[free] = z
            return x

        def with_springs(z: Array) -> float:
            return cost(z) + energy_of(springs, whole(z))

        limits = parameters.bounds.T[free]
        result = minimize(
            with_springs if springs else cost,
            parameters.start[free],
            bounds=limits if np.isfinite(limits).any() else None,
            constraints=constraints.for_solver(),
            **options,
        )
        if result.reason == Reason.INTERRUPTED:
            raise KeyboardInterrupt
        result["x"] = whole(result.x)
        if "covariance" in result:
            covariance, result["covariance"] = result.covariance, np.zeros((len(free), len(free)))
            result.covariance[np.ix_(free, free)] = covariance
        return result


def _fit(problem: Likelihood, constraints: Constraints, result: Result, points: int | None) -> Fit:
    layout, free = problem.layout, problem.parameters.movable
    x, covariance = layout.completed(result.x), result.covariance
    uncertainty = Uncertainty(None, 0.0, 1.0, 1.0)
    if points is None:
        terms = np.size(problem.nll(**dict(zip(layout.names, x, strict=True))))
        points = terms if terms > 1 else None
    if layout.ties:
        problem.parameters = problem.parameters.holding(layout.is_tied, x[layout.is_tied])
        unknown = np.isnan(covariance.diagonal())
        covariance = with_tied_rows(layout, x, uncertainty, covariance).toarray()
        for name in layout.ties:
            inputs = [layout.positions[one] for one in layout.quantity(name).names]
            unknown[layout.positions[name]] = unknown[inputs].any()
        covariance[unknown] = covariance[:, unknown] = math.nan
    active = constraints.active_in(result)
    count = constraints.free_count(active, free)
    name = getattr(problem.nll, "__name__", type(problem.nll).__name__)
    fit = Fit(
        {key: result[key] for key in VERDICT + COUNTS if key in result} | layout_entries(layout)
    )
    fit.update(
        x=x,
        covariance=covariance,
        cost=result.fun,
        fun=result.fun,
        loss=LIKELIHOOD,
        absolute_sigma=True,
        points=points,
        free_parameters=count,
        dof=points and points - count,
        aic=2 * result.fun + 2 * count,
        bic=2 * result.fun + math.log(points or math.nan) * count,
        **dict.fromkeys(("chi_squared", "reduced_chi_squared", "r_squared"), math.nan),
        model_name="a likelihood" if name == "<lambda>" else name,
        constraints=constraints.texts,
        active=active.texts,
    )
    fit.__dict__.update(
        problem=problem,
        uncertainty=uncertainty,
        witnesses=np.empty(0),
        unpacked=(x, covariance),
        layout=layout,
    )
    fit["undetermined"] = fit.undetermined
    return fit
