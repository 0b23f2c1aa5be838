"""The rules by which damping λ and trust radius follow the success or failure of a step."""

from typing import NamedTuple

from osculate.compiled.kernels import jitable

# After a rejected step, λ rises from at least this share of the curvature along it. A λ far below
# that curvature would not shorten the step.
CURVATURE_SHARE = 0.1
MAX_POWER = 10  # Of the rule's `increase`, so that a run of failures cannot overflow λ.
# After a good step, λ falls to a third at most (Nielsen 1999). Where the model was nearly exact it
# falls further: to this multiple of |1 - gain|, but never by more than a hundredfold.
NIELSEN_FACTOR, MISS_WEIGHT, LEAST_FACTOR = 1 / 3, 3.0, 1e-2
FACTORING_INCREASE = 4.0  # Each try costs a factorization, so λ rises faster than by doubling.
LEAST_SHIFT = 1e-12  # Relative to the diagonal. A smaller one is lost in the matrix's rounding.

# Gain ratios that shrink and widen a trust region (Nocedal and Wright, algorithm 4.1), and one at
# which the model is so good that the radius triples.
POOR_GAIN, GOOD_GAIN, EXCELLENT_GAIN = 0.25, 0.75, 0.9
# The next radius, in lengths of the step.
AFTER_FAILURE, AFTER_POOR, AFTER_GOOD, AFTER_EXCELLENT = 0.25, 0.5, 2.0, 3.0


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
    if not gain > 0:
        increase = rule.increase ** min(failures + 1, MAX_POWER)
        return max(damping, CURVATURE_SHARE * curvature) * increase
    floor = max(min(NIELSEN_FACTOR, MISS_WEIGHT * abs(1 - gain)), LEAST_FACTOR)
    return damping * max(1 - (2 * min(gain, 1.0) - 1) ** 3, floor)


def after_failed_factor(damping: float, failures: int = 0) -> float:
    """Return the λ to try where A + λM had no Cholesky factor, after `failures` earlier tries."""
    return damping * (FACTORING_INCREASE * (1 + failures))


def offset_curvature(damping: float, curvature: float, mirror: bool = True) -> float:
    """Return a higher λ, given a direction where A + λM has a `curvature` of at most zero.

    With it the curvature there is as positive as A's is negative, or without `mirror`, zero.
    """
    return (2 if mirror else 1) * (damping - curvature)


@jitable
def next_radius(radius: float, length: float, gain: float) -> float:
    """Return the next trust radius after a step of this length."""
    if not gain > 0:
        return AFTER_FAILURE * length
    if gain < POOR_GAIN:
        return AFTER_POOR * length
    if gain > GOOD_GAIN:
        return max(radius, (AFTER_EXCELLENT if gain > EXCELLENT_GAIN else AFTER_GOOD) * length)
    return radius
