"""Full Gauss-Newton steps for errors in x, compiled, on a tape that treats each point alone.

Near the true x of each point, the orthogonal problem is an ordinary weighted one (Britt and Luecke
1973). This finds that problem for the common, easy case, and leaves the verdict to the usual loop.
At the first sign of trouble it gives up, and `OrthogonalCurve` takes over.
"""

import math
from typing import NamedTuple

import numpy as np

from osculate.arrays.space import Array
from osculate.compiled.intrinsics import Pointer, shifted
from osculate.compiled.kernels import JIT_DISABLED, vector_jitable, vector_kernel
from osculate.linalg.triangular import absorb, back_substitute, clear
from osculate.problems.losses import LINEAR
from osculate.problems.orthogonal import BEND_SPAN, is_sharp
from osculate.problems.parameters import Parameters
from osculate.solvers.squares.taped import (
    WORK_PER_CALL,
    Sample,
    begin_sweep,
    output_block,
    shared_part,
    work_per_sweep,
    workspace,
)
from osculate.tape.branch import Sweeps
from osculate.tape.sweeps.arrays import copy
from osculate.tape.sweeps.interpreter import run
from osculate.tape.sweeps.steps import BLOCK, FIRST_INPUT

MOST_STEPS = 15  # Full steps that need more are no longer the quick way.
SETTLED = 1e-8  # The squared length of the last step, in standard errors. One more follows it.
RISE = 1.01  # The cost is that of each point's tangent, and so may seem to rise by this factor.
# In standard errors. Symmetric data may make the start, or the first step's end, a saddle. So that
# step ends this far off, and only steps that contract from there can settle.
OFF_CENTRE = 1e-2


class Tangents(NamedTuple):
    """The ordinary problem: the model at `places` is to meet `targets`, with these `weights`."""

    parameters: Array
    places: Array
    targets: Array
    weights: Array
    steps: int


@vector_jitable
def _sweep(
    sample: Sample, heap: Pointer, x: Array, sigma_x: Array, found: Array, slopes: Array, r: Array
) -> tuple[float, float]:
    """Move each place to the nearest point of its tangent. Return the cost, and how far they went.

    If the factor `r` is not empty, fold the Jacobian and the residuals into it.
    """
    size, cost, moved = len(slopes) - 3, 0.0, 0.0
    rows, places = (sample.stream, len(sample.steps)), shifted(heap, FIRST_INPUT + size)
    for start in range(0, sample.points, BLOCK):
        count = min(BLOCK, sample.points - start)
        run(sample.steps, heap, shifted(sample.data, 0), rows, start, start + count, False)
        for j in range(0 if r.size else size, size + 2):
            output = 2 + j if j < size else 1 if j == size else size + 2
            copy(shifted(slopes[j], 0), output_block(sample, heap, output, start, count), count)
        at, ys, weights = shifted(places, start), sample.target[start:], sample.weight[start:]
        xs, sigmas, targets, factors = (
            x[start:],
            sigma_x[start:],
            found[1, start:],
            found[2, start:],
        )
        for i in range(count):
            lever = slopes[size + 1, i] * sigmas[i]  # The error in y that sigma_x is worth.
            factors[i] = weights[i] / math.sqrt(1 + (lever * weights[i]) ** 2)
            targets[i] = ys[i] + slopes[size + 1, i] * (at[i] - xs[i])
        for i in range(count):
            slopes[size, i] = residual = (slopes[size, i] - targets[i]) * factors[i]
            cost += residual * residual
        for i in range(count):
            shift = -slopes[size + 1, i] * sigmas[i] * factors[i] * slopes[size, i] * sigmas[i]
            slopes[size + 2, i] = xs[i] + shift
            moved += ((xs[i] + shift - at[i]) / sigmas[i]) ** 2
        copy(shifted(found[0], start), at, count)
        copy(at, shifted(slopes[size + 2], 0), count)
        for j in range(size if r.size else 0):
            for i in range(count):
                slopes[j, i] *= factors[i]
        absorb(r, slopes, count)
    return cost, moved


@vector_jitable
def _is_bent(
    sample: Sample, heap: Pointer, p: Array, x: Array, sigma_x: Array, slopes: Array
) -> bool:
    """As `OrthogonalCurve.check_bends` does."""
    rows, places = (sample.stream, len(sample.steps)), shifted(heap, FIRST_INPUT + len(p))
    sharp = 0
    for start in range(0, sample.points, BLOCK):
        count = min(BLOCK, sample.points - start)
        at, xs, sigmas = shifted(places, start), x[start:], sigma_x[start:]
        for side in range(3):
            for i in range(count):
                at[i] = xs[i] + (side - 1) * BEND_SPAN * sigmas[i]
            run(sample.steps, heap, shifted(sample.data, 0), rows, start, start + count, True)
            copy(shifted(slopes[side], 0), output_block(sample, heap, 1, start, count), count)
        weights = sample.weight[start:]
        for i in range(count):
            sharp += is_sharp(slopes[0, i], slopes[1, i], slopes[2, i], weights[i])
    return sharp > 0


@vector_kernel
def _descend(
    shared: tuple[Array, Array, Array, int, int, int],
    data: tuple[Array, Array, Array, Array],
    work: tuple[Array, Array],
    p: Array,
    bounds: Array,
    r: Array,
    found: Array,
) -> int:
    """Return the number of steps, or 0 on giving up."""
    (own, sigma_x, y, weights), (heaps, slopes), size = data, work, len(p)
    sample = Sample(*shared, own[:0], y, weights, LINEAR, 1.0, False)
    heap, factor, step, last = shifted(heaps[0], 0), r[:-1], r[-1], np.inf
    copy(shifted(heap, FIRST_INPUT + size), shifted(own[0], 0), sample.points)  # The places.
    for count in range(MOST_STEPS):
        clear(factor)
        # The places first catch up with the parameters, unless those are still the start.
        for turn in range(0 if count else 1, 2):
            if not begin_sweep(sample, heap, p, sample.at_point if count else 0, False):
                return 0
            cost, moved = _sweep(
                sample, heap, own[0], sigma_x, found, slopes, factor[: turn * (size + 1)]
            )
        for j in range(size):
            step[j], moved = factor[j, size], moved + factor[j, size] ** 2
        if not cost < RISE * last:
            return 0
        if count and moved * sample.points < SETTLED * cost:
            return 0 if _is_bent(sample, heap, p, own[0], sigma_x, slopes) else count + 1
        for j in range(0 if count else size):
            step[j] += OFF_CENTRE * math.sqrt(cost / (sample.points * (j + 1)))
        back_substitute(factor[:size], step)
        for j in range(size):
            p[j] -= step[j]
            if not bounds[0, j] < p[j] < bounds[1, j]:
                return 0
        last = cost
    return 0


def tangent_problem(
    sweeps: Sweeps, x: Array, sigma_x: Array, y: Array, weights: Array, parameters: Parameters
) -> Tangents | None:
    """`sweeps` has x as a variable of its own. No parameter is held, and no `sigma_x` is zero."""
    points, size = len(y), parameters.size
    if JIT_DISABLED or 2 * work_per_sweep(sweeps, points) > WORK_PER_CALL:  # Ctrl-C would wait.
        return None
    p, found = parameters.start.copy(), np.empty((3, points))
    given = shared_part(sweeps, points), (x[None], sigma_x, y, weights), workspace(sweeps, points)
    steps = _descend(*given, p, parameters.bounds, np.empty((size + 2, size + 1)), found)
    return Tangents(p, found[0], found[1], found[2], steps) if steps else None
