"""Tied parameters: held still during a fit, and given their values and errors after it."""

import math
from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.formula.layout import Layout
from osculate.problems.parameters import Parameters
from osculate.sensitivity.covariance import Uncertainty
from osculate.sensitivity.factored import FactoredCovariance
from osculate.sensitivity.propagation import propagate


def without_tied(layout: Layout, parameters: Parameters) -> tuple[Parameters, list[str]]:
    """Hold the tied parameters. Their bounds become constraints, which are returned too."""
    if not layout.ties:
        return parameters, []
    limits: list[str] = []
    for name in layout.ties:
        at = np.atleast_1d(layout.positions[name])
        for side, symbol in ((parameters.lower[at], ">="), (parameters.upper[at], "<=")):
            names = [name] if (side == side[0]).all() else [layout.names[j] for j in at]
            pairs = zip(names, side.tolist(), strict=False)
            limits += [f"`{one}` {symbol} {end!r}" for one, end in pairs if math.isfinite(end)]
    return parameters.holding(layout.is_tied, 1.0), limits


def with_tied_rows(
    layout: Layout, x: Array, uncertainty: Uncertainty, covariance: Any
) -> FactoredCovariance:
    """Return the covariance with the rows of the tied parameters filled in."""
    free, errors = uncertainty.factored(covariance), np.sqrt(covariance.diagonal())
    whole = FactoredCovariance(*(part.copy() for part in vars(free).values()))
    for name in layout.ties:
        quantity, at = layout.quantity(name), layout.positions[name]
        positions = [layout.positions[one] for one in quantity.names]
        found = propagate(quantity.function, positions, x, errors, uncertainty, free)
        whole.shared[at], whole.local[at] = free.combined(positions, found.slopes)
        whole.lost[at] = np.isinf(found.error)
        whole.group[at] = np.arange(len(at)) if np.ndim(at) else whole.group[at]
    return whole


def layout_entries(layout: Layout) -> dict[str, Any]:
    """Return what a fit stores of its layout."""
    shared = [name for name in layout.parameters if layout.groups and name not in layout.local]
    return {
        "names": layout.names,
        "model_parameters": layout.parameters,
        "tied": layout.tied,
        "groups": layout.groups,
        "shared": shared,
    }
