"""The options that `least_squares` and `curve_fit` share, checked and translated."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy

from osculate.api.advice import with_advice
from osculate.arrays.space import EMPTY, Array
from osculate.problems.inputs import bound_arrays, checked_scale, choice, real_array, suggestion
from osculate.problems.losses import LOSSES, CustomLoss, Loss
from osculate.problems.parameters import Parameters, no_bounds
from osculate.problems.reasons import Reason
from osculate.problems.squares import SquaresProblem
from osculate.solvers.squares.descent import DOGLEG, LEVENBERG_MARQUARDT, TRUST_REGION
from osculate.solvers.squares.options import Options, Tolerances, chosen_control
from osculate.solvers.squares.outcome import FTOL, FTOL_AND_XTOL, GTOL, XTOL, Outcome

UNSET: Any = type("Unset", (), {"__repr__": lambda self: "automatic"})()
CONTROLS = {
    "trust-region": TRUST_REGION,
    "levenberg-marquardt": LEVENBERG_MARQUARDT,
    "dogleg": DOGLEG,
    "hessian-free": LEVENBERG_MARQUARDT,
    "trf": TRUST_REGION,
    "lm": LEVENBERG_MARQUARDT,
    "dogbox": DOGLEG,
}
METHOD_NAMES = {control: name for name, control in reversed(CONTROLS.items())}
LSMR_OPTIONS = ("regularize", "damp", "atol", "btol", "conlim", "maxiter", "show", "x0")
MESSAGES = {
    Reason.CONVERGED: "Found a local minimum of the sum of squares.",
    Reason.BUDGET: "The maximum number of function evaluations is exceeded.",
    Reason.STALLED: "No step lowers the cost, though the gradient is not zero.",
    Reason.NOT_FINITE: "Every way down leads to NaN or infinite residuals.",
    Reason.BAD_GRADIENT: "The Jacobian, or its pattern, disagrees with the residuals.",
    Reason.PLATEAU: "The fit ran off to a plateau, where some parameters have no effect.",
}
# SciPy's numbers where it has one, and negative ones for the other failures.
STATUS = [
    {Reason.CONVERGED: 2, Reason.BUDGET: 0, Reason.STOPPED: -2}.get(r, -1 - r) for r in Reason
]
PASSED = {GTOL: "`gtol`", FTOL: "`ftol`", XTOL: "`xtol`", FTOL_AND_XTOL: "Both `ftol` and `xtol`"}


def split_bounds(bounds: Any) -> tuple[Any, Any]:
    """Split the bounds of a fit: a `Bounds`, or (lower, upper)."""
    if hasattr(bounds, "lb"):
        return bounds.lb, bounds.ub
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError("`bounds` must be (lower, upper), each a number or one for each variable.")
    return bounds[0], bounds[1]


def new_parameters(start: Array, bounds: Any, names: Sequence[str] | None = None) -> Parameters:
    """Return private copies of the start and of the bounds, which are checked."""
    if bounds is not None and (limits := bound_arrays(*split_bounds(bounds), start.shape, names)):
        return Parameters(start.copy(), limits[0].copy(), limits[1].copy())
    lower, upper = no_bounds(len(start))
    return Parameters(start.copy(), lower, upper)


def checked_start(parameters: Parameters, names: Sequence[str] | None = None) -> Parameters:
    """Put pinned variables at their value, and refuse a start outside the other bounds."""
    start, lower, upper, _ = parameters
    start = np.where(lower == upper, lower, start)
    for j in np.flatnonzero((start < lower) | (start > upper)).tolist():
        raise ValueError(
            f"Initial guess is outside of provided bounds: {names[j] if names else f'x[{j}]'} "
            f"is {start[j]:g}, not within [{lower[j]:g}, {upper[j]:g}]."
        )
    return parameters.starting_at(start)


def checked_loss(loss: Any, f_scale: float, data: Array | None) -> Loss:
    if not 0 < f_scale < math.inf:
        raise ValueError(f"`f_scale` must be a positive number, not {f_scale!r}.")
    if callable(loss):
        return CustomLoss(loss, float(f_scale))
    allowed = [name for name, kind in LOSSES.items() if data is not None or not kind.is_likelihood]
    kind = LOSSES[choice(loss, allowed, "loss")]
    return kind.for_data(float(f_scale), EMPTY if data is None else data)


def apply_options(
    problem: SquaresProblem,
    data: Array | None,
    *,
    method: str | None = None,
    loss: Any = "linear",
    f_scale: float = 1.0,
    ftol: float | None = UNSET,
    xtol: float | None = UNSET,
    gtol: float | None = UNSET,
    x_scale: Any = None,
    diff_step: Any = None,
    max_nfev: int | None = None,
    tr_solver: str | None = None,
    tr_options: Any = None,
) -> Options:
    """Put on the problem what describes it, and return the rest. Only a fit has `data`."""
    control = tolerances = None
    if method is not None:
        method = choice(method, CONTROLS, "method")
        control = CONTROLS[method]
    if loss != "linear":
        problem.loss = checked_loss(loss, f_scale, data)
    if ftol is not UNSET or xtol is not UNSET or gtol is not UNSET:
        # SciPy runs MINPACK for "lm", and by default for `curve_fit`.
        minpack = method in ("lm", "levenberg-marquardt") or (method is None and data is not None)
        tolerances = checked_tolerances({"ftol": ftol, "xtol": xtol, "gtol": gtol}, minpack)
    if x_scale is not None and not (isinstance(x_scale, str) and x_scale == "jac"):
        scale = 1 / checked_scale(x_scale, problem.parameters.size)
        problem.parameters = problem.parameters._replace(scale=scale)
    if max_nfev is not None and not max_nfev >= 1:
        raise ValueError(f"`max_nfev` must be None or at least 1, not {max_nfev!r}.")
    if tr_solver is not None:
        tr_solver = choice(tr_solver, ("exact", "lsmr"), "tr_solver")
    for name in tr_options or ():
        if name not in LSMR_OPTIONS:
            raise TypeError(f"Unknown `tr_options` key {name!r}.{suggestion(name, LSMR_OPTIONS)}")
    problem.relative_step = None if diff_step is None else real_array(diff_step, "diff_step")
    return Options(
        control,
        # The covariance of a fit needs the Jacobian's factor in any case.
        matrix_free=method == "hessian-free" and data is None,
        dense_only=tr_solver == "exact",
        evaluation_limit=max_nfev,
        tolerances=tolerances,
    )


def checked_tolerances(given: dict[str, Any], scaled: bool) -> Tolerances:
    if all(one is None for one in given.values()):
        raise ValueError("At least one of `ftol`, `xtol` and `gtol` must not be None.")
    numbers = {name: 0.0 if one is UNSET or one is None else one for name, one in given.items()}
    for name, number in numbers.items():
        if not number >= 0:
            raise ValueError(f"`{name}` must be a number of at least 0, not {number!r}.")
    return Tolerances(scaled=scaled, **{name: float(one) for name, one in numbers.items()})


def checked_jacobian(
    jac: Callable[[Array], Any], problem: SquaresProblem
) -> Callable[[Array], Any]:
    """Wrap the caller's Jacobian so that it gives a private array, CSC matrix or operator."""
    residuals, is_private = problem.residuals, problem.automatic  # No cycle may hold the problem.

    def jacobian(x: Array) -> Any:
        matrix = jac(x)
        if scipy.sparse.issparse(matrix):
            matrix = scipy.sparse.csc_array(matrix, dtype=float, copy=True)
            matrix.sum_duplicates()
        elif not hasattr(matrix, "matvec"):
            # An array library's own Jacobian is private already.
            matrix = np.array(matrix, ndmin=2, order="F", copy=None if is_private else True)
            if matrix.dtype.kind == "c":
                matrix = np.vstack([matrix.real, matrix.imag])
            matrix = matrix.astype(float, copy=False)
        shape = (residuals.count, len(x))
        if matrix.shape != shape:
            raise ValueError(f"The Jacobian must have shape {shape}, not {matrix.shape}.")
        return matrix

    return jacobian


def require_gtol(options: Options, outcome: Outcome, optimality: float) -> None:
    """Deny success to a run that has met no test of the caller's."""
    given = options.tolerances
    if given is None or not given.needs_gradient:
        return
    if outcome.reason == Reason.CONVERGED and optimality > given.gtol:
        outcome.reason, outcome.passed, outcome.has_advice = Reason.STALLED, 0, True
        outcome.message = (
            f"This is a minimum, but rounding keeps the gradient at {optimality:.3g}, above "
            f"gtol = {given.gtol:g}. Raise `gtol`, or leave it out."
        )


def verdict_fields(
    options: Options, outcome: Outcome, untraced: str | None = None
) -> dict[str, Any]:
    """Return what every least-squares result says of how its run ended."""
    reason, message = outcome.reason, outcome.message or MESSAGES.get(outcome.reason, "")
    if outcome.passed:
        message = f"{PASSED[outcome.passed]} termination condition is satisfied."
    control = chosen_control(options.control, len(outcome.x), not outcome.is_dense)
    return {
        "success": not reason,
        "reason": reason,
        "status": outcome.passed or STATUS[reason],
        "message": with_advice(reason, message, outcome.has_advice) if reason else message,
        "method": "hessian-free" if outcome.matrix_free else METHOD_NAMES[control],
        "derivatives": outcome.derivatives,
        "untraced": untraced,
        "cost": outcome.cost,
        "nit": outcome.iterations,
        "nfev": outcome.evaluations,
        "njev": outcome.jacobians,
    }
