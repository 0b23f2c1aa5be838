"""Results: SciPy's fields, with a reason and advice."""

from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from osculate.api.inverses import DenseInverse, InverseHessian, inverse_from
from osculate.problems.reasons import Reason

PICKLE_VERSION = 1  # Of `Result`, `Fit` and `Fits`, which pickle as plain data.
ADVICE = {
    Reason.BUDGET: "Raise the limit, or start again from the returned x.",
    Reason.STALLED: "The function may be noisy or have a kink here.",
    Reason.NOT_FINITE: "Add bounds that keep the variables where the function is defined.",
    Reason.UNBOUNDED: "Check the sign of the function, or add bounds.",
    Reason.BAD_GRADIENT: "osculate.check_derivatives names the wrong entries.",
    Reason.PLATEAU: "Start somewhere else, where every variable has an effect.",
    Reason.INFEASIBLE: "If they can all hold, start nearer to where they do.",
}


def with_advice(reason: Reason, message: str) -> str:
    """Add the usual advice, unless the message names an option to change."""
    return (
        f"{message} {ADVICE[reason]}" if reason in ADVICE and "`gtol`" not in message else message
    )


def require_known_version(state: dict[str, Any]) -> None:
    if (version := state.get("format_version", 0)) > PICKLE_VERSION:
        raise ValueError(
            f"This result was stored in format {version}, and this Osculate reads up to "
            f"{PICKLE_VERSION}: upgrade it."
        )


class Result(OptimizeResult):
    """A `scipy.optimize.OptimizeResult` that also has `reason`, `method` and `derivatives`."""

    __module__ = "osculate"  # Pickles hold this name.

    def __reduce__(self) -> tuple[Any, ...]:
        entries, state = dict(self.items()), {"format_version": PICKLE_VERSION}
        if isinstance(entries.get("hess_inv"), InverseHessian | DenseInverse):
            return (
                Result,
                (),
                state | {"hess_inv": entries.pop("hess_inv").plain(), "entries": entries},
            )
        return Result, (), state | {"entries": entries}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_version(state)
        self.update(state["entries"])
        if "hess_inv" in state:
            self["hess_inv"] = inverse_from(state["hess_inv"])

    def __repr__(self) -> str:
        if "reason" not in self:
            return str(super().__repr__())
        shown = ("cost" if "cost" in self else "fun", "x", "stderr", "nit", "nfev", "derivatives")
        lines = [f"{name:>13}: {_brief(self[name])}" for name in shown if name in self]
        lines += [f"{'untraced':>13}: {self.untraced}"] if self.get("untraced") else []
        return "\n".join([f"{self.method}: {self.reason}. {self.message}", *lines])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Keep IPython from showing the result as a plain dict."""
        printer.text(repr(self))


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return np.array2string(value, precision=8, threshold=12, prefix=" " * 15)
    return f"{value:.10g}" if isinstance(value, float) else str(value)
