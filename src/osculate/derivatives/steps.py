"""The step of each variable in a finite difference: within its bounds, and fitted to the noise.

With K³ the ratio of the function's size to its noise, a central step is right when it changes the
function by K² noises or bends it by K, whichever comes first (after Gill, Murray, Saunders and
Wright 1983). A forward step is √K times shorter.
"""

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.kernels import kernel

LEAST_FORWARD, LEAST_CENTRAL = 1e-14, 1e-13  # Relative to x: some tens and hundreds of roundings.
# The factor by which a step may change; and if the new one goes untried.
MOST_REVISION, LAST_REVISION = 1e3, 3.0
# A step is kept if it is between these multiples of the right one. The error then stays small.
SHORTEST_KEPT, LONGEST_KEPT = 0.03, 10.0
NO_EFFECT = 10.0  # In noises: a change that chance could explain.
# Relative to x. A step with no effect goes to the second if it is below the first.
UNTESTED_STEP, USUAL_STEP = 1e-7, 1e-5
# Where K is below this, as in float32, such a step grows by this factor until it has this length.
NOISY_RATIO, NOISY_GROWTH, NOISY_STEP = 1e4, 10.0, 1e-2


@kernel
def forward_offsets(out: Array, x: Array, steps: Array, share: float, bounds: Array) -> bool:
    """Write steps that x + step represents exactly, and say whether every variable has room."""
    roomy = True
    for j in range(len(x)):
        step = max(share * steps[j], LEAST_FORWARD * abs(x[j]))
        below, above = x[j] - bounds[0, j], bounds[1, j] - x[j]
        # Stop halfway to a bound, where the function may be infinite.
        step = min(step, above / 2) if above >= min(2 * step, below) else -min(step, below / 2)
        out[j] = (x[j] + step) - x[j]
        roomy &= out[j] != 0
    return roomy


@kernel
def steps_between(x: Array, other: Array, steps: Array) -> float:
    """Return the most steps by which any variable differs between two points."""
    most = 0.0
    for j in range(len(x)):
        most = max(most, abs(x[j] - other[j]) / steps[j])
    return most


@kernel
def central_offsets(out: Array, which: Array, x: Array, steps: Array, bounds: Array) -> bool:
    """Write two steps: opposite ones, or both inward next to a bound.

    Unmark in `which` the variables that have no room, and say whether any is left.
    """
    left = False
    for j in range(len(x)):
        step = max(steps[j], LEAST_CENTRAL * abs(x[j]))
        below, above = x[j] - bounds[0, j], bounds[1, j] - x[j]
        first, second = step, -step
        if not min(below, above) > step:
            first = min(step, above / 3) if above >= below else -min(step, below / 3)
            second = 2 * first
        out[0, j], out[1, j] = (x[j] + first) - x[j], (x[j] + second) - x[j]
        which[j] &= out[0, j] != 0 and out[0, j] != out[1, j]
        left |= which[j]
    return left


@kernel
def revise_steps(
    steps: Array,
    which: Array,
    x: Array,
    offsets: Array,
    rises: Array,
    bends: Array,
    noise: float,
    ratio: float,
    last: bool,
) -> bool:
    """Rescale the steps in `which`; leave marked those to try again, and say if there are any."""
    limit, left = LAST_REVISION if last else MOST_REVISION, False
    least = min(max(SHORTEST_KEPT, np.sqrt(NO_EFFECT / ratio)), 0.5)  # Noise can fake less.
    for j in range(len(steps)):
        if which[j] and bends[j] < np.inf:
            which[j], taken, size = False, abs(offsets[j]), abs(x[j]) or 1.0
            if not noise > 0:
                continue
            excess = max(np.sqrt(bends[j] / (ratio * noise)), rises[j] / (ratio * ratio * noise))
            step = taken / min(max(excess, 1 / limit), limit)
            # A variable with no effect must not be stepped ever further: its function may hang.
            has_no_effect = max(rises[j], bends[j]) <= NO_EFFECT * noise
            if has_no_effect and taken < UNTESTED_STEP * abs(x[j]):
                steps[j], which[j] = USUAL_STEP * size, True
            elif has_no_effect and ratio < NOISY_RATIO and 3 * taken < NOISY_STEP * size:
                steps[j], which[j] = (
                    min(max(step, NOISY_GROWTH * taken), NOISY_STEP * size),
                    not last,
                )
            elif not (has_no_effect and (last or step > max(size, 1.0))):
                steps[j], which[j] = step, not (last or least <= excess <= LONGEST_KEPT)
        left |= which[j]
    return left
