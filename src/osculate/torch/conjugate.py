"""Nonlinear conjugate gradients for networks, preconditioned by Kronecker factors."""

from typing import Any, ClassVar

from osculate.arrays.space import Vector
from osculate.curvature.conjugate import RESTART_SWEEPS, Conjugate
from osculate.problems.problem import Point
from osculate.torch.closure_problem import ClosureProblem
from osculate.torch.secant_kronecker import NARROW, SecantKronecker

PERIOD = 8  # Steps between fits of the factors. Each step keeps a vector until then.


class KroneckerConjugate(Conjugate):
    """Its `scale` is the first diagonal until the factors are fitted, and then their inverse."""

    problem: ClosureProblem
    SAVED = Conjugate.SAVED | {"scale": "diagonal"}
    LATER: ClassVar = {"kronecker": "kronecker"}

    def __init__(self, problem: ClosureProblem, formula: str) -> None:
        super().__init__(problem, formula, RESTART_SWEEPS * len(problem.lengths), rescale=False)
        # On a lone grid or table, factors of its rows and columns may well do harm.
        self.is_preconditioned = problem.is_layered or len(problem.lengths) <= NARROW

    def reset(self, scale: Vector) -> None:
        self.kronecker = SecantKronecker(self.problem.layout, scale, PERIOD)
        super().reset(scale)

    @property
    def scale(self) -> Any:
        return self.kronecker if self.kronecker.fits else self.diagonal

    @scale.setter
    def scale(self, diagonal: Vector) -> None:
        self.diagonal = diagonal

    def direction(
        self, point: Point, gradient: Vector, free: Vector | None
    ) -> tuple[Vector, float]:
        step, slope = super().direction(point, gradient, free)
        return self.space.masked(step, free), slope

    def revise_scale(self, end: Point, free: Vector | None) -> bool:
        """The factors change so little at a time that the directions need no restart."""
        return False

    def fit_factor(self, change: Vector, curvature: float) -> None:
        if curvature > 0 and self.is_preconditioned:
            self.kronecker.learn(change, curvature)
        if curvature > 0 and (squared := self.space.dot(change, self.scale * change)) > 0:
            self.factor, self.informed = curvature / squared, True
