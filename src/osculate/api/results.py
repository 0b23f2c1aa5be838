"""Results: SciPy's fields, with a reason."""

from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from osculate.api.inverses import DenseInverse, InverseHessian, inverse_from
from osculate.api.versions import PICKLE_VERSION, require_known_version
from osculate.problems.reasons import Reason

# Programs written for SciPy's trust-constr read 0 as a spent budget, and 1 or 2 as a success.
TRUST_CONSTR_STATUS = {Reason.BUDGET: 0, Reason.STOPPED: 3, Reason.INFEASIBLE: 4}
TRUST_CONSTR_GTOL = 1e-8  # Its status 1 says that the optimality is below this.


def minimize_status(result: "Result", is_trust_constr: bool) -> int:
    """Return the reason's number, or under trust-constr's name that method's own."""
    reason = result["reason"]
    if not is_trust_constr:
        return 99 if reason == Reason.STOPPED else int(reason)
    if result.success:
        return 1 if result.optimality < TRUST_CONSTR_GTOL else 2
    return TRUST_CONSTR_STATUS.get(reason, -int(reason))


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
