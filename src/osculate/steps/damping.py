"""The rules by which damping and trust radius follow the success of a step."""

from typing import NamedTuple

from osculate.compiled.kernels import jitable


class DampingRule(NamedTuple):
    """How λ follows the gain ratio: the decrease achieved over the decrease predicted."""

    smooth: bool = True  # Nielsen's rule; else the two fixed factors.
    decrease: float = 0.9
    increase: float = 2.0


@jitable
def next_damping(
    rule: DampingRule, damping: float, gain: float, failures: int, curvature: float = 0.0
) -> float:
    """Return the next λ. `failures` counts the rejected steps in a row before this one.

    `curvature` is the model's along a rejected step, in the units of λ, if it is known.
    """
    if not rule.smooth:
        return damping * (rule.decrease if gain > 0 else rule.increase)
    if not gain > 0:  # Damping far below that curvature would not shorten the step.
        return max(damping, 0.1 * curvature) * rule.increase ** min(failures + 1, 10)
    # Nielsen 1999, but falling faster than a third where the model was nearly exact.
    miss = abs(1 - gain)
    return damping * max(1 - (2 * min(gain, 1.0) - 1) ** 3, min(1 / 3, 3 * miss), 1e-2)


@jitable
def next_radius(radius: float, length: float, gain: float) -> float:
    """Return the next trust radius after a step of this length."""
    if not gain > 0:
        return 0.25 * length
    if gain < 0.25:
        return 0.5 * length
    return max(radius, (3.0 if gain > 0.9 else 2.0) * length) if gain > 0.75 else radius
