"""Full Gauss-Newton steps for errors in x, compiled, on a tape that treats each point alone.

Near the true x of each point, the orthogonal problem is an ordinary weighted one (Britt and Luecke
1973). This finds that problem for the common, easy case, and leaves the verdict to the usual loop.
At the first sign of trouble it gives up, and `OrthogonalCurve` takes over.
"""

import math
from typing import NamedTuple

import numpy as np

from osculate.arrays.space import TINY, Array
from osculate.compiled.intrinsics import Pointer, shifted
from osculate.compiled.kernels import JIT_DISABLED, constants, vector_jitable, vector_kernel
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

PLACES, TARGETS, WEIGHTS = constants(3)  # The rows of `found`.
MOST_STEPS = 15  # Full steps that need more are better left to a trust region.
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
    has_sharp_turn: bool  # Then another part of the curve may lie nearer to some point.


@vector_jitable
def _sweep(
    sample: Sample,
    heap: Pointer,
    errors: tuple[Array, Array],
    bounds: Array,
    found: Array,
    block: Array,
    r: Array,
) -> tuple[float, float]:
    """Move each place to the nearest point of its tangent. Return the cost, and how far they went.

    `errors` are x and `sigma_x`. If the factor `r` is not empty, fold the Jacobian and residuals
    into it. `block` holds the Jacobian's columns, the residuals, the slopes by x and the new x.
    """
    size, cost, moved = len(block) - 3, 0.0, 0.0
    residuals, slopes, nearest = block[size], block[size + 1], block[size + 2]
    rows, places = (sample.stream, len(sample.steps)), shifted(heap, FIRST_INPUT + size)
    for start in range(0, sample.points, BLOCK):
        count = min(BLOCK, sample.points - start)
        run(sample.steps, heap, shifted(sample.data, 0), rows, start, start + count, False)
        for j in range(0 if r.size else size, size + 2):
            output = 2 + j if j < size else 1 if j == size else size + 2
            copy(shifted(block[j], 0), output_block(sample, heap, output, start, count), count)
        at, ys, weights = shifted(places, start), sample.target[start:], sample.weight[start:]
        xs, sigmas = errors[0][start:], errors[1][start:]
        targets, factors = found[TARGETS, start:], found[WEIGHTS, start:]
        for i in range(count):
            in_y = slopes[i] * sigmas[i]  # The error in y that sigma_x amounts to.
            factors[i] = weights[i] / math.sqrt(1 + (in_y * weights[i]) ** 2)
            targets[i] = ys[i] + slopes[i] * (at[i] - xs[i])
        for i in range(count):
            residuals[i] = (residuals[i] - targets[i]) * factors[i]
            cost += residuals[i] * residuals[i]
        for i in range(count):
            nearest[i] = xs[i] - slopes[i] * sigmas[i] * factors[i] * residuals[i] * sigmas[i]
            moved += ((nearest[i] - at[i]) / max(sigmas[i], TINY)) ** 2
        copy(shifted(found[PLACES], start), at, count)
        copy(at, shifted(nearest, 0), count)
        for j in range(size if r.size else 0):
            is_free = bounds[0, j] < bounds[1, j]
            for i in range(count):
                block[j, i] = block[j, i] * factors[i] if is_free else 0.0
        absorb(r, block, count)
    return cost, moved


@vector_jitable
def _has_sharp_turn(
    sample: Sample, heap: Pointer, p: Array, x: Array, sigma_x: Array, slopes: Array
) -> bool:
    """Compare `OrthogonalCurve.sharpness` with `SHARP`."""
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
) -> tuple[int, bool]:
    """Return the number of steps, or 0 on giving up; and whether the curve has a sharp turn."""
    (own, sigma_x, y, weights), (heaps, slopes), size = data, work, len(p)
    sample = Sample(*shared, own[:0], y, weights, LINEAR, 1.0, False)
    heap, factor, step, last = shifted(heaps[0], 0), r[:-1], r[-1], np.inf
    copy(shifted(heap, FIRST_INPUT + size), shifted(own[0], 0), sample.points)  # The places.
    for count in range(MOST_STEPS):
        clear(factor)
        # The places first catch up with the parameters, unless those are still the start.
        for turn in range(0 if count else 1, 2):
            if not begin_sweep(sample, heap, p, sample.at_point if count else 0, False):
                return 0, False
            part = factor[: turn * (size + 1)]
            cost, moved = _sweep(sample, heap, (own[0], sigma_x), bounds, found, slopes, part)
        for j in range(size):
            step[j], moved = factor[j, size], moved + factor[j, size] ** 2
        if not cost < RISE * last:
            return 0, False
        if count and moved * sample.points < SETTLED * cost:
            return count + 1, _has_sharp_turn(sample, heap, p, own[0], sigma_x, slopes)
        for j in range(0 if count else size):
            step[j] += OFF_CENTRE * math.sqrt(cost / (sample.points * (j + 1)))
        for j in range(size):
            if bounds[0, j] == bounds[1, j]:
                factor[j, j], step[j] = 1.0, 0.0
        back_substitute(factor[:size], step)
        for j in range(size):
            p[j] -= step[j]
            if not bounds[0, j] <= p[j] <= bounds[1, j]:
                return 0, False
        last = cost
    return 0, False


def tangent_problem(
    sweeps: Sweeps, x: Array, sigma_x: Array, y: Array, weights: Array, parameters: Parameters
) -> Tangents | None:
    """`sweeps` has x as a variable of its own."""
    points, size = len(y), parameters.size
    if JIT_DISABLED or 2 * work_per_sweep(sweeps, points) > WORK_PER_CALL:  # Ctrl-C would wait.
        return None
    p, found = parameters.start.copy(), np.empty((3, points))
    given = shared_part(sweeps, points), (x[None], sigma_x, y, weights), workspace(sweeps, points)
    steps, has_turn = _descend(*given, p, parameters.bounds, np.empty((size + 2, size + 1)), found)
    return (
        Tangents(p, found[PLACES], found[TARGETS], found[WEIGHTS], steps, has_turn)
        if steps
        else None
    )
