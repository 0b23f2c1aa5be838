"""The step of each variable in a finite difference: within its bounds, and fitted to the noise.

With K³ the ratio of the function's size to its noise, a central step is right when it changes the
function by K² noises or bends it by K, whichever comes first (after Gill, Murray, Saunders and
Wright 1983). A forward step is √K times shorter.
"""

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.kernels import kernel


@kernel
def forward_offsets(out: Array, x: Array, steps: Array, share: float, bounds: Array) -> bool:
    """Write steps that x + step represents exactly, and say whether every variable has room."""
    roomy = True
    for j in range(len(x)):
        step = max(share * steps[j], 1e-14 * abs(x[j]))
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
        step = max(steps[j], 1e-13 * abs(x[j]))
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
    limit, left = 3.0 if last else 1e3, False
    least = min(max(0.03, np.sqrt(10 / ratio)), 0.5)  # Noise alone can fake a smaller excess.
    for j in range(len(steps)):
        if which[j] and bends[j] < np.inf:
            which[j] = False
            excess = max(np.sqrt(bends[j] / (ratio * noise)), rises[j] / (ratio * ratio * noise))
            step = abs(offsets[j]) / min(max(excess, 1 / limit), limit)
            # A variable with no effect must not be stepped ever further: its function may hang.
            deaf = max(rises[j], bends[j]) <= 10 * noise
            if noise > 0 and deaf and abs(offsets[j]) < 1e-7 * abs(x[j]):  # Too short to tell.
                steps[j], which[j] = 1e-5 * abs(x[j]), True
            elif noise > 0 and deaf and ratio < 1e4 and abs(offsets[j]) < 3e-3 * (abs(x[j]) or 1.0):
                steps[j] = min(max(step, 10 * abs(offsets[j])), 1e-2 * (abs(x[j]) or 1.0))
                which[j] = not last
            elif noise > 0 and not (deaf and (last or step > max(abs(x[j]), 1.0))):
                steps[j], which[j] = step, not (last or least <= excess <= 10)
        left |= which[j]
    return left
