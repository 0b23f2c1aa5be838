"""Truncated conjugate gradients, and backtracking through their iterates (Martens 2010, 4)."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from osculate.arrays.torch_space import TorchSpace
from osculate.curvature.hessian_free import has_levelled
from osculate.linalg.krylov import ConjugateSolver, Operator
from osculate.steps.line_search import interpolate

# A step that gains this share of its promise is taken without looking at earlier iterates.
GOOD = 0.5
SHORTENINGS = 8


class Iterate(NamedTuple):
    step: Tensor
    decrease: float  # What the quadratic model promises.
    depth: int  # The products that it took, beside that of the warm start.


def iterates(
    space: TorchSpace,
    gradient: Tensor,
    product: Operator,
    precondition: Operator,
    guess: Tensor | None,
    limit: int,
) -> tuple[list[Iterate], float]:
    """Run CG from the best multiple of `guess`; return iterates at doubling depths, and the last.

    Also return the curvature per unit length that stopped it, if that was negative, or else zero.
    """
    solver = None if guess is None else _warm(space, gradient, product, precondition, guess, limit)
    solver = solver or ConjugateSolver(space, gradient, product, precondition)
    kept, decreases, negative = [], [solver.decrease], 0.0
    target = space.epsilon * solver.remaining
    for depth in range(1, limit + 1):
        if not solver.remaining > target:
            break
        if not 0 < (curvature := solver.measure()) < math.inf:
            if curvature < 0:
                negative = curvature / space.dot(solver.direction, solver.direction)
            break
        if depth == limit:  # No further direction is needed.
            solver.precondition = _unchanged
        solver.advance()
        decreases.append(solver.decrease)
        if depth.bit_count() == 1:
            kept.append(Iterate(solver.step, solver.decrease, depth))
        if has_levelled(decreases):
            break
    if solver.decrease > 0 and (not kept or kept[-1].step is not solver.step):
        kept.append(Iterate(solver.step, solver.decrease, len(decreases) - 1))
    return kept, negative


def _warm(
    space: TorchSpace,
    gradient: Tensor,
    product: Operator,
    precondition: Operator,
    guess: Tensor,
    limit: int,
) -> ConjugateSolver | None:
    """Return a solver that has stepped along `guess`, if the model curves up along it."""
    solver = ConjugateSolver(space, gradient, product, _unchanged)
    solver.precondition, solver.direction = precondition, guess
    solver.slope = space.dot(gradient, guess)
    if not 0 < solver.measure() < math.inf:
        return None
    # A short run does best conjugate to the guess; a long one needs CG's own recurrence.
    solver.advance(restart=limit > 3)
    return solver


def _unchanged(vector: Tensor) -> Tensor:
    return vector


def backtrack(candidates: list[Iterate], fall: Callable[[Tensor], float]) -> tuple[Iterate, float]:
    """Return the iterate under which the loss falls most, and that fall.

    Later iterates lean on the model where it is least right, so look back while that helps.
    """
    best, most = candidates[-1], fall(candidates[-1].step)
    for candidate in reversed(candidates[:-1]):
        if most > GOOD * best.decrease:
            break
        gained = fall(candidate.step)
        if most > 0 and not gained > most:
            break
        if gained > most or not most > -math.inf:
            best, most = candidate, gained
    return best, most


def shorten(iterate: Iterate, gained: float, fall: Callable[[Tensor], float]) -> Tensor | None:
    """Return a part of a step that lowers the loss, given what the whole of it `gained`."""
    length, slope = 1.0, -2 * iterate.decrease  # CG's steps end at the model's minimum.
    for trial in range(SHORTENINGS):
        if gained > 0:
            break
        length = interpolate((0.0, 0.0, slope), (length, -gained, math.nan), trial, 0.0)
        gained = fall(length * iterate.step)
    return length * iterate.step if gained > 0 else None
