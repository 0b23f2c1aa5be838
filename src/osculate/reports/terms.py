"""The terms of a fitted sum, for its picture."""

from typing import Any

import numpy as np

from osculate.arrays.space import Array
from osculate.formula.layout import bare
from osculate.formula.model import Formula

SAME = 1e-8  # Of the curve's size: what rounding may leave of a sum of terms.
MOST_PARAMETERS = 100  # Each takes two calls, and a picture could not show more terms.


def terms_of(model: Any, names: list[str], parameters: Array, x: Array) -> dict[str, Array]:
    """Return each term, under the name of its first parameter; nothing if the model is no sum."""
    model = bare(model)
    with np.errstate(all="ignore"):
        if isinstance(model, Formula):
            found = {}
            for k, (used, values) in enumerate(model.terms(x, *parameters)):
                fresh = next((name for name in used if name not in found), f"term {k + 1}")
                found[fresh] = values * np.ones(len(x))
        else:
            found = _proportional_parts(model, names, parameters, x)
    return found if len(found) > 1 else {}


def _proportional_parts(
    model: Any, names: list[str], parameters: Array, x: Array
) -> dict[str, Array]:
    """A function's terms are the parts that are proportional to one parameter each."""

    def scaled(which: Any, factor: float) -> Array:
        return np.asarray(model(x.copy(), *np.where(which, factor * parameters, parameters)), float)

    found: dict[str, Array] = {}
    whole = scaled(False, 1.0)
    rounding, taken = SAME * abs(whole).max(), np.zeros(len(names), bool)
    for name, alone in zip(names[:MOST_PARAMETERS], np.eye(len(names), dtype=bool), strict=False):
        try:
            part = scaled(alone, 2.0) - whole
            left = whole - part - sum(found.values())
            miss = abs(scaled(alone | taken, 0.0) - left).max()
            if miss <= rounding < abs(part).max():
                found[name], taken = part, taken | alone
        except Exception:  # The model need not be defined there.
            continue
    return found


def is_peak(values: Array) -> bool:
    """Say whether a term falls to less than half of its height on both sides."""
    return bool(max(abs(values[0]), abs(values[-1])) < 0.5 * abs(values).max())
