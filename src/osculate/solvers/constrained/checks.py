"""Hold a program's values against its derivatives: for noise, and for a caller's mistake."""

from collections.abc import Callable

import numpy as np

from osculate.arrays.space import NUMPY, Array, dot
from osculate.derivatives.noise import DEVIATIONS, noise_around
from osculate.problems.sources import Given
from osculate.solvers.constrained.program import Iterate
from osculate.solvers.constrained.sqp import Sqp
from osculate.solvers.constrained.start import beside
from osculate.verdict.zeros import TEST_STEPS, crosses_zero, mispredicted, moves_around


def lagrangian_noise(run: Sqp, x: Array) -> float:
    """Measure the change in f + yᵀc that chance could explain."""
    multipliers = run.step.multipliers
    return _noise(run, x, lambda near: near.value + dot(multipliers, near.constraints), True)


def is_violation_noise(run: Sqp, marked: Array) -> bool:
    """Say whether chance could explain the violation of the marked constraints."""
    point, (lengths, rows, _), program = run.point, run.scales, run.program
    values, rows = point.constraints[marked], rows[marked]
    noise = _noise(run, point.x, lambda near: near.constraints[marked] / rows)
    around = (
        program.evaluate(np.clip(point.x + move, *run.bounds)).constraints[marked]
        for move in moves_around(lengths, program.precision, is_wide=True)
    )
    is_small = NUMPY.largest(values / rows) <= noise
    return is_small and crosses_zero(values, abs(values), around, program.precision)


def _noise(
    run: Sqp, x: Array, quantity: Callable[[Iterate], float | Array], thorough: bool = False
) -> float:
    sizes, clip = np.maximum(abs(x), run.progress.lengths), lambda x: np.clip(x, *run.bounds)
    return DEVIATIONS * noise_around(
        lambda x: quantity(run.program.evaluate(x)), x, sizes, clip, thorough=thorough
    )


def wrong_derivative(run: Sqp, is_suspected: bool) -> list[int]:
    """Return the outputs whose given derivatives disagree with their values.

    A past step shows that at no cost, so calls are spent only to confirm a suspicion.
    """
    program, point, lengths = run.program, run.point, run.subproblem.scales.lengths
    if not any(isinstance(source, Given) for source in program.sources):
        return []
    wrong = program.outputs_of(lambda source: isinstance(source, Given))
    if not (is_suspected or (run.long_step and (wrong & _disagrees(run, *run.long_step)).any())):
        return []
    for share in TEST_STEPS:
        move = share * lengths * NUMPY.random(len(lengths), 4)
        if not (wrong.any() and (near := program.visit(beside(point.x, move, run.bounds)))):
            return []
        wrong &= _disagrees(run, point, near)
    return np.flatnonzero(wrong).tolist()


def _disagrees(run: Sqp, point: Iterate, other: Iterate) -> Array:
    step = other.x - point.x
    here, there = point.output_jacobian.dot(step), other.output_jacobian.dot(step)
    magnitudes = point.output_jacobian.magnitudes()
    rounding = run.program.precision * (abs(point.outputs) + magnitudes.dot(abs(point.x)))
    change = other.outputs - point.outputs
    return mispredicted(change, here, there, magnitudes.dot(abs(step)), rounding)
