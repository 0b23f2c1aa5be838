"""The options that `least_squares` and `curve_fit` share, checked and put on a task."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from osculate.api.results import with_advice
from osculate.arrays.space import Array
from osculate.problems.inputs import bound_arrays, checked_scale, choice, real_array, suggestion
from osculate.problems.losses import LOSSES, POISSON, Loss
from osculate.problems.reasons import Reason
from osculate.solvers.squares.descent import DOGLEG, LEVENBERG_MARQUARDT, TRUST_REGION
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.task import Task
from osculate.solvers.squares.tuning import Tolerances, chosen_control
from osculate.solvers.squares.vectors import BOUNDS, LOWER, SCALE, START, UPPER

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
PASSED = {1: "`gtol`", 2: "`ftol`", 3: "`xtol`", 4: "Both `ftol` and `xtol`"}


def split_bounds(bounds: Any) -> tuple[Any, Any]:
    """Split the bounds of a fit: a `Bounds`, or (lower, upper)."""
    if hasattr(bounds, "lb"):
        return bounds.lb, bounds.ub
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError("`bounds` must be (lower, upper), each a number or one for each variable.")
    return bounds[0], bounds[1]


def new_setup(start: Array, bounds: Any, names: Sequence[str] | None = None) -> Array:
    """Return the rows that a task needs: the start, the bounds, and no scale of the caller's."""
    setup = np.zeros((4, len(start)))
    setup[START], setup[LOWER], setup[UPPER] = start, -np.inf, np.inf
    if bounds is not None and (limits := bound_arrays(*split_bounds(bounds), start.shape, names)):
        setup[BOUNDS] = limits
    return setup


def require_inside(setup: Array, names: Sequence[str] | None = None) -> None:
    """Put pinned variables at their value, and refuse a start outside the other bounds."""
    np.copyto(setup[START], setup[LOWER], where=setup[LOWER] == setup[UPPER])
    start, lower, upper = setup[START], *setup[BOUNDS]
    for j in np.flatnonzero((start < lower) | (start > upper)).tolist():
        raise ValueError(
            f"Initial guess is outside of provided bounds: {names[j] if names else f'x[{j}]'} "
            f"is {start[j]:g}, not within [{lower[j]:g}, {upper[j]:g}]."
        )


def checked_loss(loss: Any, f_scale: float, counts: Array | None) -> Loss:
    """`counts` are the data, without which there is no Poisson loss."""
    if not 0 < f_scale < math.inf:
        raise ValueError(f"`f_scale` must be a positive number, not {f_scale!r}.")
    allowed = LOSSES if counts is not None else LOSSES[:POISSON]
    kind = loss if callable(loss) else LOSSES.index(choice(loss, allowed, "loss"))
    counts = np.empty(0) if counts is None else counts
    return Loss(kind, 1 / max(len(counts), 1) if kind == POISSON else float(f_scale), counts)


def apply_options(
    task: Task,
    counts: Array | None,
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
) -> None:
    if method is not None:
        method = choice(method, CONTROLS, "method")
        task.control, task.matrix_free = CONTROLS[method], method == "hessian-free"
    if loss != "linear":
        task.loss = checked_loss(loss, f_scale, counts)
    if ftol is not UNSET or xtol is not UNSET or gtol is not UNSET:
        # SciPy runs MINPACK for "lm", and by default for `curve_fit`, which alone gives `counts`.
        minpack = method in ("lm", "levenberg-marquardt") or (method is None and counts is not None)
        task.tolerances = _tolerances({"ftol": ftol, "xtol": xtol, "gtol": gtol}, minpack)
    if x_scale is not None and not (isinstance(x_scale, str) and x_scale == "jac"):
        task.setup[SCALE] = 1 / checked_scale(x_scale, task.setup.shape[1])
    if max_nfev is not None and not max_nfev >= 1:
        raise ValueError(f"`max_nfev` must be None or at least 1, not {max_nfev!r}.")
    if tr_solver is not None:
        task.dense_only = choice(tr_solver, ("exact", "lsmr"), "tr_solver") == "exact"
    for name in tr_options or ():
        if name not in LSMR_OPTIONS:
            raise TypeError(f"Unknown `tr_options` key {name!r}.{suggestion(name, LSMR_OPTIONS)}")
    task.relative_step = None if diff_step is None else real_array(diff_step, "diff_step")
    task.evaluation_limit = max_nfev


def _tolerances(given: dict[str, Any], scaled: bool) -> Tolerances:
    if all(one is None for one in given.values()):
        raise ValueError("At least one of `ftol`, `xtol` and `gtol` must not be None.")
    numbers = {name: 0.0 if one is UNSET or one is None else one for name, one in given.items()}
    for name, number in numbers.items():
        if not number >= 0:
            raise ValueError(f"`{name}` must be a number of at least 0, not {number!r}.")
    return Tolerances(scaled=scaled, **{name: float(one) for name, one in numbers.items()})


def checked_jacobian(jac: Callable[[Array], Any], task: Task) -> Callable[[Array], Any]:
    """Wrap the caller's Jacobian so that it gives a private array, CSC matrix or operator."""

    def jacobian(x: Array) -> Any:
        matrix = jac(x)
        if scipy.sparse.issparse(matrix):
            matrix = scipy.sparse.csc_array(matrix, dtype=float, copy=True)
            matrix.sum_duplicates()
        elif not hasattr(matrix, "matvec"):
            # An array library's own Jacobian is private already.
            matrix = np.array(matrix, ndmin=2, order="F", copy=None if task.automatic else True)
            if matrix.dtype.kind == "c":
                matrix = np.vstack([matrix.real, matrix.imag])
            matrix = matrix.astype(float, copy=False)
        shape = (task.residuals.count, len(x))
        if matrix.shape != shape:
            raise ValueError(f"The Jacobian must have shape {shape}, not {matrix.shape}.")
        return matrix

    return jacobian


def require_gtol(task: Task, outcome: Outcome, optimality: float) -> None:
    """Deny success to a run that has met no test of the caller's."""
    given = task.tolerances
    if given is None or not given.needs_gradient:
        return
    if outcome.reason == Reason.CONVERGED and optimality > given.gtol:
        outcome.reason, outcome.passed = Reason.STALLED, 0
        outcome.message = (
            f"This is a minimum, but rounding keeps the gradient at {optimality:.3g}, above "
            f"gtol = {given.gtol:g}. Raise `gtol`, or leave it out."
        )


def verdict_fields(task: Task, outcome: Outcome) -> dict[str, Any]:
    """Return what every least-squares result says of how its run ended."""
    reason, message = outcome.reason, outcome.message or MESSAGES.get(outcome.reason, "")
    if outcome.passed:
        message = f"{PASSED[outcome.passed]} termination condition is satisfied."
    control = chosen_control(task.control, len(outcome.x), not outcome.matrices.size)
    return {
        "success": reason == Reason.CONVERGED,
        "reason": reason,
        "status": outcome.passed or STATUS[reason],
        "message": with_advice(reason, message) if reason else message,
        "method": "hessian-free" if outcome.matrix_free else METHOD_NAMES[control],
        "derivatives": outcome.derivatives,
        "cost": outcome.cost,
        "nit": outcome.iterations,
        "nfev": outcome.evaluations,
        "njev": outcome.jacobians,
    }
