"""L-BFGS, BFGS and nonlinear conjugate gradients, with `torch.optim.LBFGS`'s interface."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from osculate.arrays.torch_layout import Layout
from osculate.curvature.conjugate import FORMULAS, RESTART_SWEEPS
from osculate.problems.inputs import choice, require_memory
from osculate.problems.problem import Point, Problem
from osculate.problems.reasons import Halt, Reason
from osculate.solvers.minimize import Run
from osculate.steps.line_search import LineSearch
from osculate.steps.model import Model
from osculate.torch.batches import NewBatch, new_batch
from osculate.torch.closure_problem import ClosureProblem, checked_bounds, mean_loss
from osculate.torch.memory import recall, remember
from osculate.torch.optimizer import FlatOptimizer, not_finite, require_number
from osculate.torch.status import (
    NO_SLOPE,
    PATIENCE,
    RUNNING,
    Status,
    Verdict,
    judge_standstill,
    loss_rounding,
)
from osculate.torch.step_scaling import RestartedConjugate, ScaledLbfgs, ShortenedBroyden
from osculate.verdict.tolerances import Tolerances

MAX_ITER = 20  # The default of `torch.optim.LBFGS`.
# L-BFGS keeps torch's 100 pairs, and up to 500 while their entries number so few that they cost
# little beside a pass through the model.
MIN_HISTORY, MAX_HISTORY, CHEAP_ENTRIES = 100, 500, 2**19
MATRIX_COPIES = 1.5  # BFGS's matrix, and room for the model beside it.


class LineSearchOptimizer(FlatOptimizer):
    """Runs a curvature model under the line search, for up to `max_iter` iterations a step.

    Without `max_iter` that is 20, and a step on a new batch ends before it would fit the noise.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int | None = None,
        max_eval: int | None = None,
        tolerance_grad: float | None = None,
        tolerance_change: float | None = None,
        history_size: int | None = None,
        line_search_fn: str | None = None,
        *,
        bounds: tuple[Any, Any] | None = None,
        distributed: Any = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
            "bounds": bounds,
        }
        super().__init__(params, defaults | self._own_defaults(), distributed)

    def _own_defaults(self) -> dict[str, Any]:
        return {}

    def _model(self, problem: Problem) -> Model:
        raise NotImplementedError

    def _check_group(self, group: dict[str, Any]) -> None:
        require_number(group, "lr", 0)
        require_number(group, "max_iter", 0, whole=True, optional=True)
        require_number(group, "max_eval", 1, whole=True, optional=True)
        require_number(group, "tolerance_grad", -math.inf, optional=True)
        require_number(group, "tolerance_change", -math.inf, optional=True)
        require_number(group, "history_size", 1, whole=True, optional=True)
        if group["line_search_fn"] is not None:
            choice(group["line_search_fn"], ("strong_wolfe",), "line_search_fn")
        if group["bounds"] is not None:
            group["bounds"] = checked_bounds(group["bounds"], group["params"])

    def _forget(self) -> None:
        self._run: Run | None = None
        self._recalled: dict[str, Any] = {}
        self._idle = 0  # Iterations in a row that gained no more than rounding.

    def _remember(self) -> dict[str, Any]:
        memory = self._recalled if self._run is None else remember(self._run.model)
        end = self._last_end()
        return memory if end is None else memory | {"end": end}

    def _last_end(self) -> list[Tensor] | None:
        """Return x and the gradient after the last step, if a change of batch matters."""
        if self.param_groups[0]["max_iter"] is not None:
            return None
        if self._run is None:
            return self._recalled.get("end")
        return [self._run.point.x, self._run.point.gradient]

    def _recall(self, memory: dict[str, Any], layout: Layout) -> None:
        self._recalled = memory

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Iterate on `closure`, which computes the loss, calls `backward` and returns the loss.

        Return the loss before the step, as `torch.optim.LBFGS` does: the mean over the ranks.
        """
        layout, ranks, replay = self._begin(closure)
        if layout is None:
            with torch.enable_grad():
                return mean_loss(replay.closure(), ranks, self._parameters()[0].device)
        problem = ClosureProblem(layout) if self._run is None else self._run.problem
        assert isinstance(problem, ClosureProblem)
        problem.closure, problem.ranks = replay, ranks
        problem.set_bounds(self._trained())
        try:
            loss, start = problem.begin()
            verdict, iterations = RUNNING, 0
            if start is not None:
                batch = new_batch(self._last_end(), start)
                verdict, iterations = self._iterate(self._resume(problem, start), problem, batch)
            self.status = Status(*verdict, iterations, problem.evaluations)
            return loss
        except Halt as halt:
            self.status = Status(halt.reason, halt.message, calls=problem.evaluations)
            raise ValueError(f"The loss has no minimum. {halt.message}") from None
        finally:
            replay.finish()
            self._count("func_evals", problem.evaluations)
            del problem.closure  # It may hold a batch, and the graph of its loss.

    def _resume(self, problem: ClosureProblem, start: Point) -> Run:
        """Move the run to a fresh evaluation, so that no pair ever spans two batches."""
        if not math.isfinite(start.value):
            raise not_finite("The loss")
        if not problem.space.largest(start.gradient) < math.inf:
            raise not_finite("The gradient")
        problem.closure.keep()
        if self._run is None:
            model = self._model(problem)
            # With tolerances given, though none is set, the run goes on by slopes where values tie.
            run = Run(model, LineSearch(model), start, Tolerances())
            if self._recalled:
                recall(model, self._recalled, start.x)
            self._run, self._recalled = run, {}
        self._run.move_to(start)
        self._run.idle = 0
        return self._run

    def _iterate(
        self, run: Run, problem: ClosureProblem, batch: NewBatch | None
    ) -> tuple[Verdict, int]:
        """Return where things stand after a step's iterations, and their number."""
        settings, iterations = self.param_groups[0], 0
        limit = MAX_ITER if settings["max_iter"] is None else settings["max_iter"]
        try:
            verdict = self._test_tolerances(run, None)
            while verdict is None and iterations < limit:
                old = run.point
                if not _advance(run):
                    return _judge(run, problem), iterations
                iterations, self._idle = iterations + 1, self._idle + 1 if run.idle else 0
                self._count("n_iter", 1)
                if run.point is problem.latest:
                    problem.closure.keep()
                verdict, calls = self._test_tolerances(run, old), problem.evaluations
                if calls >= (settings["max_eval"] or math.inf) or run.idle > PATIENCE:
                    break
                if batch and batch.is_spent(run.point.value, run.gradient, calls):
                    break
            if verdict is None and self._idle >= PATIENCE:
                verdict = _judge(run, problem)
            return verdict or RUNNING, iterations
        finally:
            if run.point is not problem.latest:
                layout, point = problem.layout, run.point
                layout.write(point.x)
                gradients = layout.split(point.gradient.clone())
                for parameter, gradient in zip(layout.tensors, gradients, strict=True):
                    parameter.grad = gradient

    def _count(self, name: str, more: int) -> None:
        """Keep the totals where `torch.optim.LBFGS` does, since training loops read them."""
        state = self.state[next(p for group in self.param_groups for p in group["params"])]
        state.update({"n_iter": 0, "func_evals": 0} | state)
        state[name] += more

    def _test_tolerances(self, run: Run, old: Point | None) -> Verdict | None:
        """Apply `torch.optim.LBFGS`'s absolute tests, if they were asked for."""
        settings, largest, new = self.param_groups[0], run.problem.space.largest, run.point
        if (limit := settings["tolerance_grad"]) and largest(run.gradient) <= limit:
            return Reason.CONVERGED, f"The gradient is within tolerance_grad = {limit:g}."
        limit = settings["tolerance_change"]
        if (
            limit
            and old
            and (abs(old.value - new.value) < limit or largest(new.x - old.x) <= limit)
        ):
            return Reason.CONVERGED, f"The last change is within tolerance_change = {limit:g}."
        return None


def _judge(run: Run, problem: ClosureProblem) -> Verdict:
    if not problem.space.largest(run.gradient):
        return NO_SLOPE
    point = run.point
    rounding = loss_rounding(point.value, point.x, run.gradient, problem.precision)
    return judge_standstill(problem.promise(point, run.gradient), rounding)


def _advance(run: Run) -> bool:
    """Take the model's step, or failing that one of gradient descent."""
    if not run.model.informed:  # Its first guess may stem from another batch.
        run.restart()
    if run.advance():
        return True
    if not run.model.informed:
        return False
    run.restart()
    return run.advance()


class LBFGS(LineSearchOptimizer):
    """Limited-memory BFGS, with the arguments of `torch.optim.LBFGS`; see docs/pytorch.md.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> def closure():
    ...     loss = (weight.exp() - torch.tensor([2.0, 30.0]) * weight).sum()
    ...     loss.backward()
    ...     return loss
    >>> _ = LBFGS([weight]).step(closure)
    >>> weight.detach().exp().round(decimals=2)
    tensor([ 2., 30.])
    """

    def _model(self, problem: Problem) -> Model:
        affordable = min(max(CHEAP_ENTRIES // len(problem.lengths), MIN_HISTORY), MAX_HISTORY)
        return ScaledLbfgs(problem, self.param_groups[0]["history_size"] or affordable)


class BFGS(LineSearchOptimizer):
    """Self-scaled Broyden updates of a dense inverse Hessian, for some thousands of weights."""

    def _model(self, problem: Problem) -> Model:
        size = len(problem.lengths)
        if problem.lengths.is_cpu:
            require_memory(
                MATRIX_COPIES * size * size, f"BFGS on {size:,} parameters", "Use LBFGS."
            )
        return ShortenedBroyden(problem)


class ConjugateGradient(LineSearchOptimizer):
    """Nonlinear conjugate gradients, which keep only a few vectors.

    `formula` is "hager-zhang", "polak-ribiere" or "fletcher-reeves".
    """

    def __init__(
        self, params: ParamsT, *args: Any, formula: str = FORMULAS[0], **keywords: Any
    ) -> None:
        self._formula = choice(formula, FORMULAS, "formula")
        super().__init__(params, *args, **keywords)

    def _own_defaults(self) -> dict[str, Any]:
        return {"formula": self._formula}

    def _model(self, problem: Problem) -> Model:
        formula, period = self.param_groups[0]["formula"], RESTART_SWEEPS * len(problem.lengths)
        return RestartedConjugate(problem, formula, period, rescale=False)
