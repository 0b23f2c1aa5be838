"""Checks of settings and of what a closure returns."""

import math
import numbers
from typing import Any

from torch import Tensor

NO_DEPENDENCE = (
    "What the closure returned does not depend on any parameter of this optimizer. Run its model "
    "inside the closure, and do not detach the result or call `backward` on it."
)


class NotFiniteError(ValueError):
    """No step can start from here."""


def not_finite(what: str) -> NotFiniteError:
    return NotFiniteError(
        f"{what} holds NaN or infinity at the current parameters, which were left as they are. "
        "Check the data and the model."
    )


def require_number(
    group: dict[str, Any], name: str, least: float, whole: bool = False, optional: bool = False
) -> None:
    """Check a setting, and store it as a plain number. An `optional` one may be None."""
    value: Any = group[name]
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if value is None and optional:
        return
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not least <= number < math.inf or (whole and number % 1):
        kind = "a whole number" if whole else "a finite number"
        raise ValueError(f"`{name}` must be {kind} of at least {least:g}, not {value!r}.")
    group[name] = int(number) if whole else number


def require_graph(outputs: list[Tensor]) -> None:
    if not any(output.requires_grad for output in outputs):
        raise ValueError(NO_DEPENDENCE)
