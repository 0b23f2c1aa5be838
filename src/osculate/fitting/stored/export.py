"""A fit as a data frame, and as the JSON that the command prints."""

import json
import math
from typing import Any

import numpy as np

from osculate.arrays.space import EMPTY
from osculate.fitting.fit import Fit
from osculate.formula.grammar import constants_in
from osculate.formula.layout import bare
from osculate.formula.model import Formula
from osculate.reports.report import statuses
from osculate.sensitivity.factored import FactoredCovariance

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
    if fit.json:
        return dict(fit.json)
    formula, described = _description(fit)
    fields = {"formula": formula, "loss": fit.loss, "success": fit.success}
    fields["reason"] = str(fit.reason)
    for name in ("points", "params", "stderr", *LISTS, "dof", *STATISTICS):
        fields[name] = fit[name]
    is_large = isinstance(fit.covariance, FactoredCovariance)
    fields["covariance"] = None if is_large or not fit.success else fit.covariance
    if not fit.success:  # Away from a minimum, errors mean nothing.
        fields["stderr"] = dict.fromkeys(fit.names)
    elif is_large:
        fields["covariance_factors"] = vars(fit.covariance)
    fields |= {key: fit[name] for name, key in OPTIONAL.items() if fit[name]}
    if fit.groups or not formula:  # The keys of an object have no order; a formula's names do.
        fields["model_parameters"] = fit.model_parameters
    if fit.is_likelihood:
        fields["cost"] = fit.cost
    if fit.is_likelihood or fit.active:
        fields["free_parameters"] = fit.free_parameters
    return fields | described | ({} if formula else {"model": fit.model_name})


def _description(fit: Fit) -> tuple[str | None, dict[str, Any]]:
    """Return the formula, and whatever else a prediction needs."""
    if fit.is_likelihood:
        return None, {}
    if stored := fit.stored_problem:  # Its model may not open here.
        formula, columns = stored["model"].get("formula"), stored["model"].get("columns", ())
        weight, is_complex = stored.get("weight", EMPTY), stored.get("is_complex")
        bounds = np.array([stored.get(side, EMPTY) for side in ("lower", "upper")])
    else:
        data, bounds = fit.problem.residuals, fit.problem.parameters.bounds
        curve: Any = data.model
        model, weight, is_complex = bare(curve.model), data.weight, curve.is_complex
        is_formula = isinstance(model, Formula)
        formula, columns = (model.text, model.predictors) if is_formula else (None, ())
    limits = {
        name: pair
        for name, *pair in zip(fit.names, *bounds, strict=False)
        if pair[0] < pair[1] and np.isfinite(pair).any()
    }
    described = {
        "sigma": _sigma(weight, 1 + bool(is_complex)),
        "complex": is_complex,
        "bounds": limits,
        "columns": [name for name in columns if name in constants_in([])],  # Such as e or pi.
    }
    return formula, {key: value for key, value in described.items() if value}


def _sigma(weight: Any, parts: int) -> Any:
    """Return the one `sigma` of all points, or a pair for the parts of complex data."""
    if not weight.size:
        return None
    if weight.ndim > 1 or np.ptp(by_part := weight.reshape(parts, -1), axis=1).any():
        return VARIES
    return (1 / by_part[:, 0]).tolist() if np.ptp(weight) else 1 / weight[0]
