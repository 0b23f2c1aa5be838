"""Results: SciPy's fields, with a reason and advice."""

from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from osculate.core.reasons import Reason

ADVICE = {
    Reason.BUDGET: "Raise the limit, or start again from the returned x.",
    Reason.STALLED: "The function may be noisy or have a kink here.",
    Reason.NOT_FINITE: "Add bounds that keep the variables where the function is defined.",
    Reason.UNBOUNDED: "Check the sign of the function, or add bounds.",
    Reason.BAD_GRADIENT: "osculate.check_derivatives names the wrong entries.",
    Reason.PLATEAU: "Start somewhere else, where every variable has an effect.",
}


def with_advice(reason: Reason, message: str) -> str:
    return f"{message} {ADVICE[reason]}" if reason in ADVICE else message


class Result(OptimizeResult):
    """A `scipy.optimize.OptimizeResult` that also has `reason`, `method` and `derivatives`."""

    def __repr__(self) -> str:
        if "reason" not in self:
            return str(super().__repr__())
        shown = ("cost" if "cost" in self else "fun", "x", "stderr", "nit", "nfev", "derivatives")
        lines = [f"{name:>13}: {_brief(self[name])}" for name in shown if name in self]
        return "\n".join([f"{self.method}: {self.reason}. {self.message}", *lines])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Keep IPython from showing the result as a plain dict."""
        printer.text(repr(self))


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return np.array2string(value, precision=8, threshold=12, prefix=" " * 15)
    return f"{value:.10g}" if isinstance(value, float) else str(value)
