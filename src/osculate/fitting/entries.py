"""The entries of a `Fit` that are computed at first use."""

import math
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.fitting.parameters import parameter_names
from osculate.sensitivity import quality


def _named(fit: Any, marked: Array) -> list[str]:
    return [name for name, mark in zip(fit.names, marked, strict=True) if mark]


def _at_a_bound(fit: Any) -> Array:
    return (fit.x == fit.problem.parameters.bounds).any(axis=0)


def _held(fit: Any) -> Array:
    return fit.problem.parameters.lower == fit.problem.parameters.upper


def _model_name(fit: Any) -> str:
    from osculate.formula.layout import bare

    model = bare(fit.problem.residuals.model.model)
    name = getattr(model, "text", None) or getattr(model, "__name__", type(model).__name__)
    return "the model" if name == "<lambda>" else str(name)


DERIVED: dict[str, Any] = {
    "names": lambda fit: parameter_names(fit.problem.residuals.model.model, len(fit.x)),
    "params": lambda fit: dict(zip(fit.names, fit.x.tolist(), strict=True)),
    "stderr": lambda fit: dict(
        zip(fit.names, np.sqrt(fit.covariance.diagonal()).tolist(), strict=True)
    ),
    "undetermined": lambda fit: _named(fit, np.isinf(fit.covariance.diagonal())),
    "fixed": lambda fit: _named(fit, _held(fit) & ~fit.layout.is_tied if fit.tied else _held(fit)),
    "on_bound": lambda fit: _named(fit, _at_a_bound(fit) & ~_held(fit)),
    "chi_squared": lambda fit: 2 * fit.cost,
    "reduced_chi_squared": quality.reduced_chi_squared,
    "r_squared": quality.r_squared,
    "aic": lambda fit: quality.information(fit, 2.0),
    "bic": lambda fit: quality.information(fit, math.log(fit.points)),
    "correlation": lambda fit: quality.correlation_of(np.asarray(fit.covariance)),
    "loss": lambda fit: fit.problem.loss.name,
    "model_name": _model_name,
    "points": lambda fit: len(fit.fun),
    "free_parameters": lambda fit: fit.points - fit.dof,
    "model_parameters": lambda fit: fit.names,
    "errors_in_x": lambda fit: "x_fitted" in fit,
    "untraced": lambda fit: None,
    "tied": lambda fit: {},
    **{name: lambda fit: [] for name in ("constraints", "active", "groups", "shared")},
}
