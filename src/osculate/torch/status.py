"""What an optimizer says of its last step, and the test by which it says that it has converged."""

from typing import NamedTuple

import torch
from torch import Tensor

from osculate.problems.reasons import Reason

# Iterations in a row that may gain less than the loss's rounding before the point is judged.
PATIENCE = 20
# Rounding is only estimated, and errors add up through a network. A promise of more than this many
# roundings would show in the loss.
ROUNDING_MARGIN = 16.0

Verdict = tuple[Reason | None, str]
RUNNING: Verdict = None, "Further steps may lower the loss."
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


def loss_rounding(value: float, x: Tensor, gradient: Tensor, epsilon: float) -> float:
    """Return ε(|f| + Σ|gᵢxᵢ|): the rounding of the loss, and what that of x adds to it."""
    return epsilon * (abs(value) + float(torch.dot(gradient.abs(), x.abs().to(gradient))))


def judge_standstill(promise: float, rounding: float) -> Verdict:
    """Say why steps no longer gain, given the decrease that gradient and curvature `promise`."""
    if promise <= ROUNDING_MARGIN * rounding:
        return Reason.CONVERGED, (
            f"No step gains more than rounding: the gradient promises {promise:.2g}, and the loss "
            f"is rounded by about {rounding:.2g}."
        )
    return Reason.STALLED, (
        f"No step lowers the loss, though the gradient promises {promise:.2g}, far above its "
        f"rounding of {rounding:.2g}. The loss may have a kink, noise or NaN here, or the gradient "
        "may be wrong."
    )
