"""Read a fit back from JSON."""

import json
import math
from typing import Any

import numpy as np

from osculate.arrays.space import EMPTY
from osculate.fitting.fit import Fit
from osculate.fitting.parameters import limits_from
from osculate.fitting.stored.export import FORMAT_VERSION, LISTS, OPTIONAL, STATISTICS, VARIES
from osculate.fitting.stored.pickles import sealed
from osculate.formula.grammar import constants_in, names_in, parse
from osculate.problems.losses import LOSSES, Huber
from osculate.problems.reasons import Reason
from osculate.sensitivity.covariance import Uncertainty
from osculate.sensitivity.factored import FactoredCovariance

# An AIC within this of a formula's, for each point, was computed by that formula.
SAME_AIC = 1e-6
UNEQUAL_WEIGHTS = (1.0, 2.0)  # They stand for a `sigma` that varies, whose values JSON lacks.
SAME_VARIANCE = 1e-6  # Relative. It allows for a tool that rewrote the numbers with fewer digits.


def from_json(text: str | bytes, model: Any) -> Fit:
    try:
        fields = json.loads(text)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`from_json` needs the text of a JSON object: {error}.") from None
    version = fields.pop("format_version", None) if isinstance(fields, dict) else None
    if not isinstance(version, int) or "runs" in fields:
        raise ValueError(
            "This JSON holds no fit: it is not from `to_json` or `osculate fit --json`."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This JSON is in format {version}, and this Osculate reads up to {FORMAT_VERSION}: "
            "upgrade it."
        )
    if "groups" in fields:
        raise ValueError("This JSON holds a separate fit for each group, and no covariances.")
    try:
        with np.errstate(all="ignore"):
            return _restored(fields, model)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"This JSON is not that of a whole fit: {error!r}.") from None


def _restored(fields: dict[str, Any], model: Any) -> Fit:
    reason = Reason[fields["reason"].upper().replace(" ", "_")]
    fit = Fit({name: fields[name] for name in ("loss", "success", "points", "dof", *LISTS)})
    fit.update({name: math.nan if fields[name] is None else fields[name] for name in STATISTICS})
    fit.update({name: fields[key] for name, key in OPTIONAL.items() if key in fields})
    fit["model_parameters"] = fields.get("model_parameters") or _implied_order(fields)
    if "free_parameters" in fields:
        fit["free_parameters"] = fields["free_parameters"]
    names = fit.layout.names
    x = np.array([fields["params"][name] for name in names], float)
    absolute, sigma = _errors_of(fit, fields)
    fit.update(
        names=names,
        x=x,
        reason=reason,
        message="Found a local minimum." if fit.success else f"The fit failed: {reason}.",
        covariance=_covariance(fields, np.isin(names, fit.undetermined)),
        cost=fields["cost"] if fit.is_likelihood else fit.chi_squared / 2,
        absolute_sigma=absolute,
        model_name=fields["formula"] or fields["model"],
    )
    variance = 1.0 if absolute else fit.reduced_chi_squared if fit.dof > 0 else math.inf
    factors = fit.covariance if isinstance(fit.covariance, FactoredCovariance) else None
    fit.__dict__.update(
        json=fields,
        uncertainty=Uncertainty(None, 0.0, variance, variance, factors),
        witnesses=np.empty(0),
        unpacked=(x, fit.covariance),
        stored_problem=_stored_problem(fit, fields, model, sigma),
    )
    return fit


def _implied_order(fields: dict[str, Any]) -> list[str]:
    """Return the parameters in the formula's order, since tools such as jq may sort the keys."""
    names = list(fields["params"])
    if text := fields["formula"]:
        written = names_in([step for side in parse(text) for step in side])
        names.sort(key=lambda name: written.index(name) if name in written else len(written))
    if np.shape(fields["covariance"]) == (len(names),) * 2:
        errors = np.array([fields["stderr"][name] for name in names], float)
        variances = np.array(fields["covariance"], float).diagonal()
        if not np.allclose(errors**2, variances, SAME_VARIANCE, 0, equal_nan=True):
            raise ValueError(
                "This JSON's `stderr` does not match its covariance: its keys were reordered."
            )
    return names


def _errors_of(fit: Fit, fields: dict[str, Any]) -> tuple[bool, Any]:
    """Return `absolute_sigma` and "sigma". Release 0.1.0 wrote neither, but its AIC shows both."""
    kind = LOSSES.get(fit.loss)
    if "sigma" in fields or "absolute_sigma" in fields or kind is None or kind.is_absolute:
        return bool(fields.get("absolute_sigma", kind and kind.is_absolute)), fields.get("sigma")
    misfit = fit.aic - 2 * fit.free_parameters
    if math.isclose(misfit, fit.chi_squared, abs_tol=SAME_AIC):
        return True, VARIES
    plain = fit.points * np.log(fit.chi_squared / fit.points)
    return False, VARIES if abs(misfit - plain) > SAME_AIC * fit.points else None


def _covariance(fields: dict[str, Any], lost: Any) -> Any:
    if (factors := fields.get("covariance_factors")) is not None:
        return FactoredCovariance(**{name: np.array(part) for name, part in factors.items()})
    if fields["covariance"] is None:
        return np.full((len(lost), len(lost)), math.nan)
    matrix = np.array(fields["covariance"], float)
    if matrix.shape != (len(lost), len(lost)):
        raise ValueError(
            f"This JSON has {len(lost)} parameters, but a covariance of shape {matrix.shape}."
        )
    return np.where(np.isnan(matrix) & np.logical_or.outer(lost, lost), math.inf, matrix)


def _stored_problem(fit: Fit, fields: dict[str, Any], model: Any, sigma: Any) -> dict[str, Any]:
    """Return a problem with no data, in the form that pickles hold."""
    if model is not None:
        stored = sealed(model)
    elif text := fields["formula"]:
        steps = [step for side in parse(text) for step in side]
        others = {*fit.model_parameters, *constants_in(steps)} - set(fields.get("columns", ()))
        columns = [name for name in names_in(steps) if name not in others]
        stored = {"formula": text, "columns": columns, "parameters": fit.model_parameters}
    else:
        stored = None
    lower, upper = np.full((2, len(fit.x)), [[-np.inf], [np.inf]])
    for name, pair in fields.get("bounds", {}).items():
        j = fit.layout.positions[name]
        lower[j], upper[j] = limits_from(pair)
    held = np.isin(fit.names, fit.fixed) | fit.layout.is_tied
    lower[held] = upper[held] = fit.x[held]
    parts = 1 + fields.get("complex", False)
    weights = np.tile(UNEQUAL_WEIGHTS, parts) if sigma == VARIES else EMPTY
    if sigma not in (None, VARIES):
        weights = np.ones(parts) / sigma
    loss = fit.loss if fit.loss in LOSSES else Huber.name  # Any robust one serves for the caller's.
    return {
        "model": stored,
        "x": EMPTY,
        "writes_to_x": False,
        "y": EMPTY,
        "shape": (0,),
        "axes": (),
        "is_complex": parts == 2,
        "weight": weights,
        "loss": loss,
        "loss_scale": 1.0,
        "was_traced": False,
        "scheme": "2-point",
        "diff_step": None,
    } | {"start": fit.x, "lower": lower, "upper": upper, "scale": np.zeros(len(lower))}
