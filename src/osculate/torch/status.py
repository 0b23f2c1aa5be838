"""What an optimizer says of its last step, and when it looks for a verdict."""

import math
from typing import NamedTuple

from osculate.problems.reasons import Reason

# Iterations in a row that may gain less than the loss's rounding before the point is judged.
PATIENCE = 20
# Rounding is only estimated, and errors add up through a network. A decrease of more than this many
# roundings would show in the loss.
ROUNDING_MARGIN = 16.0

Verdict = tuple[Reason | None, str]
UNDECIDED: Verdict = None, "Further steps may lower the loss."
NO_SLOPE: Verdict = Reason.CONVERGED, "The gradient is zero."
FROZEN: Verdict = Reason.STOPPED, "Every parameter is frozen, or has a learning rate of zero."


class Status(NamedTuple):
    """`reason` is None while further steps may lower the loss. Counts are of the last step."""

    reason: Reason | None = None
    message: str = "No step has been completed."
    iterations: int = 0
    calls: int = 0  # Of the closure, and of `curvature`.
    cg_iterations: int = 0  # Only `HessianFree` has any.
    damping: float | None = None  # The next step's λ, if the optimizer has one.

    @property
    def converged(self) -> bool:
        return self.reason is Reason.CONVERGED


class Progress:
    """Counts idle iterations, and keeps a verdict, which is dear, while the loss stays the same."""

    def __init__(self, idle: int = 0) -> None:
        self.idle = idle  # Iterations in a row that gained no more than rounding.
        self._verdict, self._judged_at = UNDECIDED, math.nan

    def note(self, has_gained: bool) -> None:
        self.idle = 0 if has_gained else self.idle + 1

    def record(self, verdict: Verdict, value: float) -> None:
        self._verdict, self._judged_at = verdict, value

    def verdict(self, value: float, rounding: float) -> Verdict:
        is_same = abs(value - self._judged_at) <= ROUNDING_MARGIN * rounding
        return self._verdict if is_same else UNDECIDED


def judge_decrease(predicted: float, rounding: float) -> Verdict:
    """Say why steps no longer gain, given the decrease `predicted` for an undamped Newton step."""
    if predicted <= ROUNDING_MARGIN * rounding:
        return Reason.CONVERGED, (
            f"An undamped step would lower the loss by {predicted:.2g}, and the loss is rounded by "
            f"about {rounding:.2g}."
        )
    return Reason.STALLED, (
        f"No step lowers the loss, though an undamped one should gain {predicted:.2g}, far above "
        f"the rounding of {rounding:.2g}. The inputs may be badly scaled; the loss may have a "
        "kink, or noise as from TF32 or autocast; or the gradient may be wrong."
    )
