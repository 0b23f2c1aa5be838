"""Truncated conjugate gradients, and backtracking through their iterates (Martens 2010, 4)."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from osculate.arrays.torch_space import TorchSpace
from osculate.linalg.krylov import ConjugateSolver, Exit, Operator, truncated_cg
from osculate.steps.line_search import interpolate

# A step that gains this share of its prediction is taken without looking at earlier iterates.
ACCEPT_LAST_ITERATE = 0.5
MAX_BACKTRACKS = 8  # Each costs a pass through the network, and at least halves the step.
# A run of up to this many products does best conjugate to the guess. A longer one needs CG's own
# recurrence, and so a restart.
SHORT_RUN = 3


class Iterate(NamedTuple):
    step: Tensor
    decrease: float  # What the quadratic model predicts.
    depth: int  # The products that it took, beside that of the warm start.


def iterates(
    space: TorchSpace,
    gradient: Tensor,
    product: Operator,
    precondition: Operator,
    guess: Tensor | None,
    limit: int,
    forcing: float,
) -> tuple[list[Iterate], float]:
    """Run CG from the best multiple of `guess`; return iterates at doubling depths, and the last.

    Also return the curvature per unit length that stopped it, if that was negative, or else zero.
    """
    kept: list[Iterate] = []

    def keep(solver: ConjugateSolver, depth: int) -> bool:
        if depth.bit_count() == 1:
            kept.append(Iterate(solver.step, solver.decrease, depth))
        return False

    solver = ConjugateSolver(space, gradient, product, precondition, guess, limit > SHORT_RUN)
    why, depth = truncated_cg(solver, limit, forcing, stop_on_stall=True, is_last=keep)
    if solver.decrease > 0:
        kept.append(Iterate(solver.step, solver.decrease, depth))
    if why is Exit.CURVATURE and solver.curvature < 0:
        return kept, solver.curvature / space.dot(solver.direction, solver.direction)
    return kept, 0.0


def backtrack(
    candidates: list[Iterate], decrease: Callable[[Tensor], float]
) -> tuple[Iterate, float, float]:
    """Return the iterate that lowers the loss most, that decrease, and the last iterate's.

    Later iterates are longer, and the model less accurate there, so look back while that helps.
    """
    best, most = candidates[-1], decrease(candidates[-1].step)
    last = most
    for candidate in reversed(candidates[:-1]):
        if most > ACCEPT_LAST_ITERATE * best.decrease:
            break
        gained = decrease(candidate.step)
        if most > 0 and not gained > most:
            break
        if gained > most or not most > -math.inf:
            best, most = candidate, gained
    return best, most, last


def shorten(iterate: Iterate, gained: float, decrease: Callable[[Tensor], float]) -> Tensor | None:
    """Return a part of a step that lowers the loss, given what the whole of it `gained`."""
    length, slope = 1.0, -2 * iterate.decrease  # CG's steps end at the model's minimum.
    for trial in range(MAX_BACKTRACKS):
        if gained > 0:
            break
        length = interpolate((0.0, 0.0, slope), (length, -gained, math.nan), trial, 0.0)
        gained = decrease(length * iterate.step)
    return length * iterate.step if gained > 0 else None
