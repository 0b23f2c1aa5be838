"""Hold a program's values against its derivatives: for noise, and for a caller's mistake."""

from collections.abc import Callable

import numpy as np

from osculate.arrays.space import NUMPY, Array, dot
from osculate.derivatives.noise import DEVIATIONS, ROUNDINGS, noise_around
from osculate.problems.sources import Given
from osculate.solvers.constrained.program import Iterate
from osculate.solvers.constrained.sqp import Sqp
from osculate.solvers.constrained.start import beside
from osculate.verdict.zeros import TEST_STEPS, crosses_zero, mispredicted, moves_around


class Samples:
    """Calls around a point, which the measures of several quantities share."""

    def __init__(self, run: Sqp, x: Array) -> None:
        self.run, self.x, self.sizes = run, x, np.maximum(abs(x), run.progress.lengths)
        self.known: dict[bytes, Iterate] = {}

    def _at(self, x: Array) -> Iterate:
        if (key := x.tobytes()) not in self.known:
            self.known[key] = self.run.program.evaluate(x)
        return self.known[key]

    def noise(self, quantity: Callable[[Iterate], float | Array], thorough: bool = True) -> float:
        place = self.x, self.sizes, lambda x: x.clip(*self.run.bounds)
        return DEVIATIONS * noise_around(lambda x: quantity(self._at(x)), *place, thorough=thorough)

    def lagrangian_noise(self) -> float:
        """Return the change in f + yᵀc that chance could explain.

        Each part is measured by itself, since a smooth one would hide the other's wide stairs.
        """
        noise, multipliers = self.noise(lambda near: near.value), self.run.step.multipliers
        if not multipliers.any():
            return noise
        size = abs(self._at(self.x).value)  # Zero would leave the measure without a scale.
        return noise + self.noise(lambda near: size + dot(multipliers, near.constraints))

    def output_noise(self, k: int) -> float:
        return self.noise(lambda near: near.outputs[k])

    def constraint_precision(self) -> float:
        """Return the noise of the constraints that bind or fail, relative to their terms."""
        point, limits = self.run.point, self.run.program.limits
        terms = point.jacobian.magnitudes().dot(self.sizes) + abs(limits.targets)
        marked = (limits.binding(self.run.step.multipliers) | (point.violations > 0)) & (terms > 0)
        if not marked.any():
            return 0.0
        return self.noise(lambda near: 1 + near.constraints[marked] / terms[marked]) / ROUNDINGS


def is_violation_noise(run: Sqp, marked: Array) -> bool:
    """Say whether chance could explain the violation of the marked constraints."""
    point, rows = run.point, run.scales.rows[marked]
    noise = Samples(run, point.x).noise(lambda near: near.constraints[marked] / rows, False)
    is_small = NUMPY.largest(point.constraints[marked] / rows) <= noise
    return is_small and holds_nearby(run, marked, run.program.precision)


def holds_nearby(run: Sqp, marked: Array, precision: float) -> bool:
    """Say whether each marked constraint changes sign close by, as one that never holds cannot."""
    point, values = run.point, run.point.constraints[marked]
    around = (
        run.program.evaluate(np.clip(point.x + move, *run.bounds)).constraints[marked]
        for move in moves_around(run.scales.lengths, precision, is_wide=True)
    )
    return crosses_zero(values, abs(values), around, run.program.precision)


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
    misses = 0 * point.outputs
    for share in TEST_STEPS:
        move = share * lengths * NUMPY.random(len(lengths), 4)
        if not (wrong.any() and (near := program.visit(beside(point.x, move, run.bounds)))):
            return []
        wrong &= _disagrees(run, point, near)
        expected = point.output_jacobian.dot(near.x - point.x)
        misses = np.maximum(misses, abs(near.outputs - point.outputs - expected))
    samples = Samples(run, point.x)  # Within one of its stairs, a rounded value does not change.
    return [k for k in np.flatnonzero(wrong).tolist() if misses[k] > samples.output_noise(k)]


def _disagrees(run: Sqp, point: Iterate, other: Iterate) -> Array:
    step = other.x - point.x
    here, there = point.output_jacobian.dot(step), other.output_jacobian.dot(step)
    magnitudes = point.output_jacobian.magnitudes()
    rounding = run.program.precision * (abs(point.outputs) + magnitudes.dot(abs(point.x)))
    change = other.outputs - point.outputs
    return mispredicted(change, here, there, magnitudes.dot(abs(step)), rounding)
