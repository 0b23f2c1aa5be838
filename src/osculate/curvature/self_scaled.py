"""The default BFGS, which gets more from each step than the secant equation alone."""

import math
from functools import partial
from typing import Any

import osculate.arrays.space as compiled_space
from osculate.arrays.space import NUMPY, Vector
from osculate.compiled.kernels import allocating, kernel
from osculate.curvature.bfgs import Bfgs, broyden_update
from osculate.problems.problem import Point, Problem
from osculate.steps.model import SIGNIFICANT, masked_gradient

MAX_CORRECTION = 3.0  # Of the curvature, either way. A cubic that asks for more fits too badly.


@allocating
def _update(
    space: Any,
    matrix: Any,
    unexplored: Any,
    scale: Vector,
    step: Vector,
    old_gradient: Vector,
    gradient: Vector,
    factor: float,
    share: float,
    decrease: float,
    noise: float,
    expected: float,
) -> tuple[float, float]:
    """Return the new factor, or 0 if nothing was learnt, and the new share of `unexplored`.

    A share of 0 leaves that matrix alone.
    """
    change = space.move(gradient, -1.0, old_gradient)
    curvature, correction = space.dot(step, change), 1.0
    if expected and curvature > 0:
        # The values add a cubic term, and so the curvature at the step's end (Biggs 1971).
        cubic = 6 * (decrease + space.dot(step, old_gradient)) + 3 * curvature
        if abs(cubic) > SIGNIFICANT * noise:
            correction = min(max(1 + cubic / curvature, 1 / MAX_CORRECTION), MAX_CORRECTION)
    image = space.multiply(matrix, change, correction * factor)
    curvature, squared = correction * curvature, correction * space.dot(image, change)
    if not (0 < curvature < math.inf and 0 < squared < math.inf):
        return 0.0, share
    growth = max(1.0, expected / curvature)
    factor = broyden_update(space, matrix, factor, (step, image), (curvature, squared), growth, 1.0)
    if not (expected and share):
        return factor, share
    image = space.multiply(unexplored, change, correction / curvature)
    space.add_outer(
        unexplored, step, image, correction * space.dot(image, change) / curvature, -1.0
    )
    share, wanted = share * growth, space.squared_length(step, scale) / curvature
    if wanted > share:
        space.add_matrix(matrix, unexplored, (wanted - share) / factor)
    return factor, max(wanted, share)


@partial(kernel, _nrt=True)
def _compiled_update(*arguments: Any) -> tuple[float, float]:
    return _update(compiled_space, *arguments)


class SelfScaled(Bfgs):
    """BFGS mends too large an inverse Hessian quickly and too small a one slowly.

    So it grows the matrix whenever a step shows it too small. In the directions that no step has
    explored, it assumes the least curvature seen so far (Gill and Leonard 2001). `unexplored` is
    what the updates have left of the first matrix, and `share` its weight in the inverse Hessian.
    """

    def __init__(self, problem: Problem, first: Any = None) -> None:
        super().__init__(problem, first=first)
        self._update = _compiled_update if self.space is NUMPY else partial(_update, self.space)

    def reset(self, scale: Vector) -> None:
        self.guesses_left = 0 if self.first is not None else len(scale)
        super().reset(scale)
        self.unexplored = self.space.diagonal_matrix(scale) if self.guesses_left else self.matrix
        self.share = float(self.guesses_left > 0)

    def shrink(self, factor: float) -> None:
        super().shrink(factor)
        self.share *= factor

    def update(self, old: Point, new: Point, free: Vector | None, expected: float) -> None:
        factor, self.share = self._update(
            self.matrix,
            self.unexplored,
            self.scale,
            new.x - old.x,
            old.gradient,
            masked_gradient(old, new, free, self.problem),
            self.factor,
            self.share,
            old.value - new.value,
            self.problem.noise(old.value),
            expected,
        )
        if factor:
            self.adopt(factor)
            self.guesses_left -= expected != 0
            if self.guesses_left == 0:
                self.unexplored, self.share = self.matrix, 0.0  # Its memory is freed.
