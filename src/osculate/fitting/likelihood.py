"""`fit_likelihood`: minimize any negative log-likelihood, with its parameters by name."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from osculate.api.minimize import minimize
from osculate.api.results import Result
from osculate.api.squares_options import checked_start, new_parameters
from osculate.arrays.space import NUMPY, Array
from osculate.derivatives.noise import measure_noise
from osculate.fitting.constrained import Constraints, minimum_in
from osculate.fitting.fit import Fit, checked_fit
from osculate.fitting.parameters import NamedParameters
from osculate.fitting.ties import tie_entries, with_tied_rows, without_tied
from osculate.formula.layout import Layout, TiedModel
from osculate.problems.parameters import Parameters
from osculate.problems.reasons import Reason
from osculate.sensitivity.covariance import Uncertainty
from osculate.sensitivity.quality import LIKELIHOOD
from osculate.sensitivity.surfaces import Local, Minimum, Spring

# A forward difference in standard errors. Its known curvature is taken off, so it may be long.
STEP = 1e-4
SAME_COST = 1e-6  # A function that now gives a value further from the fit's has changed.
VERDICT = ("success", "reason", "status", "message", "method", "derivatives", "nit", "nfev", "njev")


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
    model = ByName(nll, _names(nll, p0, [fixed, tied]))
    given = NamedParameters(model, p0, bounds, fixed, model.names)
    if max(given.start.ndim, given.lower.ndim, given.upper.ndim) > 1:
        raise ValueError("`p0` and `bounds` must have one number for each parameter.")
    layout = Layout(given.names, tied)
    parameters = new_parameters(given.start, (given.lower, given.upper), given.names)
    parameters, limits = without_tied(layout, parameters, given.fixed)
    parameters = checked_start(parameters, given.names)
    for j in np.flatnonzero(~np.isfinite(parameters.start)):
        raise ValueError(f"`p0` must give {given.names[j]} a finite start.")
    if not parameters.movable.any():
        raise ValueError("Every parameter is fixed or tied, so there is nothing to fit.")
    problem = Likelihood(model, layout, parameters)
    relations = Constraints(layout, constraints, limits)
    with np.errstate(all="ignore"):
        result = problem.minimized(parameters, relations, (), options | {"stderr": True})
        fit = _fit(problem, relations, result, points or model.terms)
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


class ByName:
    """The caller's function in the form of a model, `f(x, *parameters)`, that has no use for x."""

    terms: int | None = None  # The size of the array that it returns, if it returns one.

    def __init__(self, function: Callable[..., Any], names: list[str]) -> None:
        self.function, self.names = function, names

    def __call__(self, _: Any, *parameters: Any) -> Any:
        value = self.function(**dict(zip(self.names, parameters, strict=True)))
        if not getattr(value, "ndim", 0):
            return value
        self.terms = value.size if value.size > 1 else None
        return np.sum(getattr(value, "values", value))  # pandas would skip NaN.


class Likelihood:
    """What `fit_likelihood` minimized."""

    def __init__(self, model: ByName, layout: Layout, parameters: Parameters) -> None:
        self.by_name, self.layout, self.parameters = model, layout, parameters
        self.model = TiedModel(model, model.names, layout.tied) if layout.ties else model

    def cost(self, x: Array) -> float:
        return float(self.model(None, *x))

    def is_current(self, fit: Fit) -> bool:
        with np.errstate(all="ignore"):
            change = abs(self.cost(fit.x) - fit.cost)
        return change <= SAME_COST * max(1.0, SAME_COST * abs(fit.cost)) or not fit.success

    def of_free(self, start: Array, movable: Array) -> Callable[[Any], Any]:
        """Return the cost as a function of some parameters, with the rest at their start."""
        values, free = list(start), np.flatnonzero(movable).tolist()

        def cost(z: Any) -> Any:
            whole = values.copy()
            for k, j in enumerate(free):
                whole[j] = z[k]
            return self.model(None, *whole)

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

        def drawn(z: Array) -> float:
            return cost(z) + 0.5 * sum(spring(whole(z)) ** 2 for spring in springs)

        limits = parameters.bounds.T[free]
        result = minimize(
            drawn if springs else cost,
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
    if layout.ties:
        problem.parameters = problem.parameters.holding(layout.is_tied, x[layout.is_tied])
        unknown = np.isnan(covariance.diagonal())
        covariance = with_tied_rows(layout, x, uncertainty, covariance).toarray()
        for name in layout.ties:
            inputs = [layout.positions[one] for one in layout.quantity(name).names]
            unknown[layout.positions[name]] = unknown[inputs].any()
        covariance[unknown] = covariance[:, unknown] = math.nan
    active, normals = constraints.active_in(result)
    count = int(free.sum()) - (np.linalg.matrix_rank(normals.toarray()[:, free]) if active else 0)
    fit = Fit({name: result[name] for name in VERDICT} | tie_entries(layout))
    fit.update(
        x=x,
        covariance=covariance,
        cost=result.fun,
        fun=result.fun,
        loss=LIKELIHOOD,
        absolute_sigma=True,
        points=points,
        free_parameters=int(count),
        dof=points and points - int(count),
        aic=2 * result.fun + 2 * count,
        bic=2 * result.fun + math.log(points or math.nan) * count,
        **dict.fromkeys(("chi_squared", "reduced_chi_squared", "r_squared"), math.nan),
        model_name=getattr(problem.by_name.function, "__name__", "")
        .strip("<>")
        .replace("lambda", "")
        or "a likelihood",
        constraints=constraints.texts,
        active=active,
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


class LikelihoodSurface:
    """The negative log-likelihood, as profiles explore it."""

    def __init__(self, fit: Fit, problem: Likelihood, constraints: Constraints) -> None:
        self.problem, self.parameters, self.constraints = problem, problem.parameters, constraints
        self.is_constrained, self.free = bool(fit.active), self.parameters.movable
        # Its columns are steps of one standard error, along which the Hessian is the identity.
        self.axes = None
        if (
            np.isfinite(covariance := fit.covariance[np.ix_(self.free, self.free)]).all()
            and not fit.active
        ):
            self.axes = np.linalg.cholesky(covariance)

    def allows(self, x: Array) -> bool:
        return self.constraints.hold_at(x)

    def cost(self, x: Array) -> float:
        return self.problem.cost(x) if self.allows(x) else math.inf

    def noise(self, x: Array) -> float:
        direction = x * NUMPY.random(len(x), 2)

        def along(t: float) -> Array:
            return np.array([self.problem.cost(self.parameters.clip(x + t * direction))])

        return measure_noise(along, along(0.0))

    def local(self, x: Array) -> Local | None:
        if self.axes is None:
            return None
        cost, gradient, nearby = (
            self.problem.cost(x),
            np.zeros(len(x)),
            np.tile(x, (len(self.axes), 1)),
        )
        nearby[:, self.free] += STEP * self.axes.T
        if not (self.parameters.clip(nearby) == nearby).all():
            return None
        slopes = (np.array([self.problem.cost(one) for one in nearby]) - cost) / STEP - 0.5 * STEP
        if not np.isfinite(slopes).all():
            return None
        gradient[self.free] = np.linalg.solve(self.axes.T, slopes)
        return Local(cost, gradient, None)

    def minimum(self, parameters: Parameters, springs: Sequence[Spring]) -> Minimum:
        result = self.problem.minimized(parameters, self.constraints, springs, {"progress": False})
        return minimum_in(result, "fun")
