"""A fit as a data frame, and as the JSON that the command prints."""

import json
import math
from typing import Any

import numpy as np

from osculate.arrays.space import EMPTY
from osculate.fitting.fit import Fit
from osculate.fitting.storage import sealed
from osculate.formula.grammar import constants_in, names_in, parse
from osculate.formula.layout import bare
from osculate.formula.model import Formula
from osculate.problems.losses import LOSSES
from osculate.problems.reasons import Reason
from osculate.reports.report import statuses
from osculate.sensitivity.covariance import Uncertainty
from osculate.sensitivity.factored import FactoredCovariance
from osculate.sensitivity.quality import LIKELIHOOD

FORMAT_VERSION = 1
LISTS = ("fixed", "on_bound", "undetermined")
STATISTICS = ("chi_squared", "reduced_chi_squared", "r_squared", "aic", "bic")
# Entries that are written only if a fit has them, and their keys. `--by` has "groups" of its own.
OPTIONAL = {name: name for name in ("absolute_sigma", "tied", "constraints", "active", "shared")}
OPTIONAL |= {"errors_in_x": "errors_in_x", "untraced": "untraced", "groups": "labels"}
VARIES = "varies"


def pandas() -> Any:
    try:
        import pandas
    except ImportError as error:
        raise ImportError("A data frame needs pandas: pip install pandas.") from error
    return pandas


def to_frame(fit: Fit) -> Any:
    errors = np.sqrt(fit.covariance.diagonal()) * (1.0 if fit.success else math.nan)
    columns = {"value": fit.x, "stderr": errors, "status": statuses(fit)}
    if fit.groups:
        layout = fit.layout
        columns["parameter"] = np.repeat(layout.parameters, layout.widths)
        columns["group"] = [
            group
            for name in layout.parameters
            for group in (layout.groups if name in layout.local else [None])
        ]
    library = pandas()
    return library.DataFrame(columns, index=library.Index(fit.names, name="name"))


def as_json(fields: dict[str, Any]) -> str:
    return json.dumps(_strict({"format_version": FORMAT_VERSION} | fields), indent=2)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    if isinstance(value, dict):
        return {key: _strict(entry) for key, entry in value.items()}
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, list | tuple):
        return [_strict(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def fields_of(fit: Fit) -> dict[str, Any]:
    if "json" in vars(fit):
        return dict(vars(fit)["json"])
    formula, described = _description(fit)
    fields = {
        "formula": formula,
        "loss": fit.loss,
        "success": fit.success,
        "reason": str(fit.reason),
    }
    fields |= {
        name: fit[name] for name in ("points", "params", "stderr", *LISTS, "dof", *STATISTICS)
    }
    is_large = isinstance(fit.covariance, FactoredCovariance)
    fields["covariance"] = None if is_large or not fit.success else fit.covariance
    if not fit.success:  # Away from a minimum, errors mean nothing.
        fields["stderr"] = dict.fromkeys(fit.names)
    elif is_large:
        fields["covariance_factors"] = vars(fit.covariance)
    fields |= {key: fit[name] for name, key in OPTIONAL.items() if fit[name]}
    if fit.groups:
        fields["model_parameters"] = fit.model_parameters
    if fit.loss == LIKELIHOOD:
        fields |= {"cost": fit.cost, "free_parameters": fit.free_parameters}
    return fields | described | ({} if formula else {"model": fit.model_name})


def _description(fit: Fit) -> tuple[str | None, dict[str, Any]]:
    """Return the formula, and whatever else a prediction needs."""
    if fit.loss == LIKELIHOOD:
        return None, {}
    stored = vars(fit).get("stored_problem")
    if stored:  # Its model may not open here.
        formula, columns = stored["model"].get("formula"), stored["model"].get("columns", ())
        weight, is_complex = stored.get("weight", EMPTY), stored.get("is_complex")
        bounds = np.array([stored.get(side, EMPTY) for side in ("lower", "upper")])
    else:
        data, bounds = fit.problem.residuals, fit.problem.parameters.bounds
        curve: Any = data.model
        model, weight, is_complex = bare(curve.model), data.weight, curve.is_complex
        formula, columns = (
            (model.text, model.predictors) if isinstance(model, Formula) else (None, ())
        )
    limits = {
        name: pair
        for name, *pair in zip(fit.names, *bounds, strict=False)
        if pair[0] < pair[1] and np.isfinite(pair).any()
    }
    described = {
        "sigma": weight.size
        and (1 / weight[0] if weight.ndim == 1 and np.ptp(weight) == 0 else VARIES),
        "complex": is_complex,
        "bounds": limits,
        "columns": [name for name in columns if name in constants_in([])],  # Such as e or pi.
    }
    return formula, {key: value for key, value in described.items() if value}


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
    names, x = list(fields["params"]), np.array(list(fields["params"].values()), float)
    reason, is_likelihood = (
        Reason[fields["reason"].upper().replace(" ", "_")],
        fields["loss"] == LIKELIHOOD,
    )
    fit = Fit({name: fields[name] for name in ("loss", "success", "points", "dof", *LISTS)})
    fit.update({name: math.nan if fields[name] is None else fields[name] for name in STATISTICS})
    fit.update({name: fields[key] for name, key in OPTIONAL.items() if key in fields})
    fit.update(
        {name: fields[name] for name in ("model_parameters", "free_parameters") if name in fields}
    )
    absolute, sigma = _errors_of(fit, fields)
    fit.update(
        names=names,
        x=x,
        reason=reason,
        message="Found a local minimum." if fit.success else f"The fit failed: {reason}.",
        covariance=_covariance(fields, np.isin(names, fit.undetermined)),
        cost=fields["cost"] if is_likelihood else fit.chi_squared / 2,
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


def _errors_of(fit: Fit, fields: dict[str, Any]) -> tuple[bool, Any]:
    """Return `absolute_sigma` and "sigma". Release 0.1.0 wrote neither, but its AIC shows both."""
    kind = LOSSES.get(fit.loss)
    if "sigma" in fields or "absolute_sigma" in fields or kind is None or kind.is_absolute:
        return bool(fields.get("absolute_sigma", kind and kind.is_absolute)), fields.get("sigma")
    misfit = fit.aic - 2 * fit.free_parameters
    if math.isclose(misfit, fit.chi_squared, abs_tol=1e-6):
        return True, VARIES
    plain = fit.points * np.log(fit.chi_squared / fit.points)
    return False, VARIES if abs(misfit - plain) > 1e-6 * fit.points else None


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
    limits = np.array(
        [fields.get("bounds", {}).get(name, (None, None)) for name in fit.names], float
    )
    held = np.isin(fit.names, fit.fixed) | fit.layout.is_tied
    lower, upper = (
        np.where(held, fit.x, np.nan_to_num(limits[:, k], nan=far, posinf=np.inf, neginf=-np.inf))
        for k, far in enumerate((-np.inf, np.inf))
    )
    parts = 1 + fields.get("complex", False)
    weight = (
        EMPTY if sigma is None else np.tile([1.0, 2.0] if sigma == VARIES else [1 / sigma], parts)
    )
    return {
        "model": stored,
        "x": EMPTY,
        "writes_to_x": False,
        "y": EMPTY,
        "shape": (0,),
        "axes": (),
        "is_complex": parts == 2,
        "weight": weight,
        "loss": fit.loss
        if fit.loss in LOSSES
        else "huber",  # Of a custom one, only that it is robust matters.
        "loss_scale": 1.0,
        "was_traced": False,
        "scheme": "2-point",
        "diff_step": None,
    } | {"start": fit.x, "lower": lower, "upper": upper, "scale": np.zeros(len(lower))}
