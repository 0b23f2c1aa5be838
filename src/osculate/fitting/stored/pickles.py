"""A `Fit` as versioned plain data, for pickles.

The caller's own objects, such as the model, are sealed in bytes that are opened only when they are
needed. So the numbers open anywhere, even where the model cannot be imported.
"""

import pickle
import sys
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import cloudpickle
import numpy as np

from osculate.api.versions import PICKLE_VERSION, require_known_version
from osculate.fitting.errors_in_x import orthogonal
from osculate.fitting.groups.curve import GroupedCurve, choose_group_derivatives
from osculate.fitting.likelihood import Likelihood
from osculate.fitting.solving import choose_derivatives
from osculate.formula.layout import Layout, TiedModel, bare
from osculate.formula.model import Formula
from osculate.problems.curve import Curve
from osculate.problems.losses import LOSSES, CustomLoss
from osculate.problems.orthogonal import OrthogonalCurve
from osculate.problems.parameters import Parameters
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.sensitivity.covariance import Uncertainty
from osculate.sensitivity.factored import FactoredCovariance

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
# A model may refer to fits, even to its own. Those are stored without their models.
_is_sealing = ContextVar("is_sealing", default=False)


def fit_state(fit: Any, derived: Iterable[str]) -> dict[str, Any]:
    """`derived` names the entries that a fit computes only when asked."""
    is_large = isinstance(fit.covariance, FactoredCovariance)  # Then the factors stand for both.
    left_out = ("covariance", "correlation") if is_large else ()
    entries = {key: fit[key] for key in (*fit.keys(), *derived) if key not in left_out}
    problem, uncertainty = fit.stored_problem or _stored(fit.problem), fit.uncertainty
    return {
        "format_version": PICKLE_VERSION,
        "entries": entries,
        "full_output": fit.unpacked[2:],
        "uncertainty": uncertainty._asdict()
        | {"factors": uncertainty.factors and vars(uncertainty.factors)},
        "witnesses": fit.witnesses,
        "problem": problem,
    } | ({"json": fit.json} if fit.json else {})


def restore_fit(fit: Any, state: dict[str, Any]) -> None:
    require_known_version(state)
    fit.update(state["entries"])
    factors = state["uncertainty"].get("factors")
    factors = factors and FactoredCovariance(**factors)
    fit.setdefault("covariance", factors)
    fit.__dict__.update(
        unpacked=(fit.x, fit.covariance, *state["full_output"]),
        uncertainty=Uncertainty(**state["uncertainty"] | {"factors": factors}),
        witnesses=state["witnesses"],
        stored_problem=state["problem"],
    )
    if "json" in state:
        fit.__dict__["json"] = state["json"]


def _stored(problem: SquaresProblem | Likelihood) -> dict[str, Any]:
    start, lower, upper, scale = problem.parameters
    stored: dict[str, Any] = {"start": start, "lower": lower.copy(), "upper": upper.copy()}
    stored["scale"] = np.zeros(len(start)) if scale is None else scale
    if isinstance(problem, Likelihood):
        return stored | {"likelihood": sealed(problem.nll)}
    curve: Any = problem.residuals.model
    model, loss = bare(curve.model), problem.loss
    if isinstance(curve, OrthogonalCurve):
        stored |= {"sigma_x": curve.sigma_x, "places": curve.places, "is_bent": curve.is_bent}
        curve = curve.plain
    if isinstance(curve, GroupedCurve):
        stored |= {"members": curve.members, "broadcasts": curve.broadcasts}
    return stored | {
        "model": stored_formula(model) if isinstance(model, Formula) else sealed(model),
        "x": stored_x(curve.x),
        "writes_to_x": curve.writes_to_x,
        "y": problem.residuals.target,  # Flat, with any imaginary parts last.
        "shape": curve.shape,
        "axes": curve.axes,
        "is_complex": curve.is_complex,
        "weight": problem.residuals.weight,
        "loss": sealed(loss.function) if isinstance(loss, CustomLoss) else loss.name,
        "loss_scale": loss.scale,
        "was_traced": problem.tape is not None,
        "scheme": problem.scheme,
        "diff_step": problem.relative_step,
    }


def stored_formula(model: Any) -> dict[str, Any]:
    columns = [*model.predictors, *model.responses]
    return {"formula": model.text, "columns": columns, "parameters": model.parameters}


def stored_x(x: Any) -> Any:
    return x if type(x) is np.ndarray and x.dtype.kind != "O" else sealed(x)


def sealed(item: Any) -> dict[str, Any]:
    """Store an object of the caller's by name, and by value too if its code has no importable home.

    Code that is stored by value runs only on the same version of Python.
    """
    stored: dict[str, Any] = {"python": PYTHON}
    if _is_sealing.get():
        return stored
    token = _is_sealing.set(True)
    try:
        with suppress(Exception):  # An object may refuse in any way.
            stored["by_name"] = pickle.dumps(item)
        with suppress(Exception):
            whole = cloudpickle.dumps(item)
            if b"cloudpickle" in whole:
                stored["by_value"] = whole
    finally:
        _is_sealing.reset(token)
    return stored


def _opened(stored: Any, what: str) -> Any:
    if not isinstance(stored, dict):
        return stored
    if "formula" in stored:
        return Formula(stored["formula"], stored["columns"], stored["parameters"])
    cause = stored.get("cause", "it could not be pickled")
    if "by_value" in stored and stored["python"] != PYTHON:
        cause = f"its code is for {stored['python']}"
    for way in ("by_value", "by_name") if stored["python"] == PYTHON else ("by_name",):
        if way in stored:
            try:
                return pickle.loads(stored[way])
            except Exception as error:
                cause = str(error)
    raise ValueError(
        f"This fit was pickled without its {what}, or that cannot be opened here: {cause}. It has "
        "its numbers, but no intervals, predictions or plots."
    )


def open_problem(stored: dict[str, Any], layout: Layout) -> Any:
    """Return what was fitted: a `SquaresProblem` or a `Likelihood`."""
    model = _opened(stored["likelihood" if "likelihood" in stored else "model"], "model")
    scale = stored["scale"] if stored["scale"].any() else None
    parameters = Parameters(stored["start"], stored["lower"], stored["upper"], scale)
    if "likelihood" in stored:
        return Likelihood(model, layout, parameters)
    curve = _opened_curve(stored, model, layout)
    # The kernels take arrays that they could write to, and a pickle's buffers may be read-only.
    y, weight = (np.require(stored[name], requirements="W") for name in ("y", "weight"))
    kind, loss_scale = _opened(stored["loss"], "loss"), stored["loss_scale"]
    loss = CustomLoss(kind, loss_scale) if callable(kind) else LOSSES[kind](loss_scale, y)
    problem = SquaresProblem(Residuals(curve, y, weight), parameters, loss.with_weights(weight))
    problem.scheme, problem.relative_step = stored["scheme"], stored["diff_step"]
    if "members" in stored:
        choose_group_derivatives(problem, None if stored["was_traced"] else problem.scheme)
    elif stored["was_traced"]:
        choose_derivatives(problem, None)
    if "sigma_x" not in stored:
        return problem
    problem = orthogonal(problem, np.array(stored["sigma_x"]))
    vars(problem.residuals.model).update(places=stored["places"], is_bent=stored["is_bent"])
    return problem


def _opened_curve(stored: dict[str, Any], model: Any, layout: Layout) -> Curve:
    model = TiedModel(model, layout.parameters, layout.tied) if layout.ties else model
    x = _opened(stored["x"], "`xdata`")
    blank = np.broadcast_to(0j if stored["is_complex"] else 0.0, stored["shape"])
    curve = Curve(model, x, blank)
    if "members" in stored:
        curve = GroupedCurve(model, x, blank, layout, stored["members"])
        curve.broadcasts = stored["broadcasts"]
    curve.writes_to_x, curve.axes = stored["writes_to_x"], stored["axes"]
    return curve
