"""A least-squares problem: residuals, parameters, a loss, and where derivatives come from."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy

from osculate.arrays.space import EMPTY, EPSILON, Array
from osculate.problems.domain import Forgiving
from osculate.problems.losses import PLAIN, Loss
from osculate.problems.parameters import Parameters
from osculate.tape.function import TracedFunction
from osculate.tape.trace import Call

DENSE_SHARE = 0.2  # Of a Jacobian's entries. With more that are not zero, sparse algebra is slower.


class Residuals:
    """(model(x) - target) * weight, or whitened by a Cholesky factor. It can be pickled."""

    def __init__(
        self, model: Callable[[Array], Array], target: Array = EMPTY, weight: Array = EMPTY
    ) -> None:
        self.model, self.target, self.weight = model, target, weight
        self.count = target.size

    def __call__(self, x: Array) -> Array:
        values = self.model(x)
        if len(values) != self.count:
            if self.count:
                raise ValueError(f"The function gave {len(values)} values, not {self.count}.")
            self.count = len(values)
        if self.target.size:
            values = values - self.target
        return self.whiten(values) if self.weight.size else values

    def whiten(self, rows: Array) -> Array:
        if self.weight.ndim == 2:
            return scipy.linalg.solve_triangular(self.weight, rows, lower=True, check_finite=False)
        if self.weight.size and not isinstance(rows, np.ndarray):  # A sparse Jacobian stays CSC.
            weighted: Any = rows.tocsc(copy=True)
            weighted.data *= self.weight[weighted.indices]
            return weighted
        return (rows.T * self.weight).T if self.weight.size else rows

    def unwhiten(self, residuals: Array) -> Array:
        if self.weight.ndim == 2:
            return self.weight @ residuals
        return residuals / self.weight if self.weight.size else residuals


@dataclass(eq=False, slots=True)
class SquaresProblem:
    """The Jacobian comes from `tape`, or else from `jacobian`, or else from differences."""

    residuals: Residuals
    parameters: Parameters
    loss: Loss = PLAIN
    tape: TracedFunction | None = None  # Of the model. It goes if a real call contradicts it.
    jacobian: Callable[[Array], Any] | None = None  # The caller's, of the model.
    cost_gradient: Callable[[Array], Array] | None = None  # Jᵀr, where it costs far less than J.
    automatic: bool = False  # Whether that Jacobian is an array library's, and so beyond doubt.
    precision: float = EPSILON  # The rounding of the residuals and of that Jacobian.
    algebra: Any = np  # The library whose threads should work on large matrices.
    # These are for differences.
    scheme: str = "2-point"
    pattern: Any = None
    relative_step: Any = None
    mapper: Callable[..., Any] = map

    untraced: str | None = None  # Why there is no tape, if one was tried.
    first_start: Array | None = None  # If `parameters` now has another.

    def trace(self, call: Call, scalars: bool = True) -> None:
        """Record the model at the start. `scalars` gives each parameter a node of its own."""
        tape = TracedFunction(call, self.parameters.start, scalars, 1, self.parameters.clip)
        self.tape, self.untraced = None if tape.obstacle else tape, tape.obstacle

    @property
    def origin(self) -> Array:
        """Where the fit began. A tail shows only beside that."""
        return self.parameters.start if self.first_start is None else self.first_start

    def restart_at(self, x: Array) -> None:
        self.first_start, self.parameters = self.origin, self.parameters.starting_at(x)

    def drop_tape(self, cause: str) -> None:
        self.tape, self.untraced = None, cause

    def measuring_noise(self) -> "SquaresProblem":
        """Return the problem with central differences, if any, whose steps suit its noise."""
        is_forward = self.scheme == "2-point" and self.tape is None and self.jacobian is None
        return replace(self, scheme="3-point") if is_forward else self

    def exploring(self) -> "SquaresProblem":
        """Return the problem for the library's own guesses: with NaN where the model raises."""
        whole, points = self.residuals, self.points
        model = Forgiving(whole.model, points, self.parameters.start)
        residuals = Residuals(model, whole.target, whole.weight)
        residuals.count = points
        return replace(self, residuals=residuals)

    def on_tape(self) -> "SquaresProblem":
        """Return the problem with the tape in place of the model. It may raise `Untraceable`."""
        assert self.tape is not None
        taped = Residuals(self.tape.values, self.residuals.target, self.residuals.weight)
        return replace(self, residuals=taped)

    def taped_jacobian(self, x: Array) -> Any:
        """Return the model's, in the form that is quickest to solve with."""
        assert self.tape is not None
        jacobian = self.tape.jacobian(x, by_columns=True)
        if isinstance(jacobian, np.ndarray) or self.pattern is not None:
            return jacobian
        is_dense = jacobian.nnz > DENSE_SHARE * math.prod(jacobian.shape)
        return jacobian.toarray("F") if is_dense else jacobian

    def cost(self, x: Array) -> float:
        return self.loss.cost(self.residuals(x.copy()))

    @property
    def points(self) -> int:
        return self.residuals.count or self.residuals(self.parameters.start.copy()).size
