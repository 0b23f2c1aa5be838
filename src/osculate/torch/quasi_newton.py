"""L-BFGS, BFGS and nonlinear conjugate gradients, with `torch.optim.LBFGS`'s interface."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from osculate.arrays.torch_layout import Layout
from osculate.curvature.conjugate import FORMULAS
from osculate.problems.inputs import choice, require_memory
from osculate.problems.problem import Point
from osculate.problems.reasons import Halt, Reason
from osculate.steps.model import Model
from osculate.torch.batches import LastStep, Plan, plan_step
from osculate.torch.bounds import checked_bounds
from osculate.torch.checks import not_finite, require_number
from osculate.torch.closure_problem import ClosureProblem
from osculate.torch.conjugate import KroneckerConjugate
from osculate.torch.memory import recall, remember
from osculate.torch.optimizer import FlatOptimizer
from osculate.torch.run import SteppedRun
from osculate.torch.status import NO_SLOPE, PATIENCE, UNDECIDED, Status, Verdict
from osculate.torch.step_scaling import ScaledLbfgs, ShortenedBroyden

# L-BFGS keeps torch's 100 pairs, and more while their entries number so few that they cost little
# beside a call of the closure, which is dearer for a network.
MIN_HISTORY, MAX_HISTORY, MAX_NETWORK_HISTORY, CHEAP_ENTRIES = 100, 300, 500, 2**19
MATRIX_COPIES = 1.5  # BFGS's matrix, and room for the model beside it.


class LineSearchOptimizer(FlatOptimizer):
    """Runs a curvature model under the line search, for up to `max_iter` iterations a step.

    Without `max_iter` that is 20, or fewer where steps have overfitted their batches.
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

    def _model(self, problem: ClosureProblem) -> Model:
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
        self._run: SteppedRun | None = None
        self._recalled: dict[str, Any] = {}
        self._last: LastStep | None = None  # Kept only without `max_iter`.

    def _remember(self) -> dict[str, Any]:
        memory = self._recalled if self._run is None else remember(self._run.model)
        return memory if self._last is None else memory | {"last": self._last._asdict()}

    def _recall(self, memory: dict[str, Any], layout: Layout) -> None:
        self._recalled = {key: value for key, value in memory.items() if key != "last"}
        self._last = LastStep(**memory["last"]) if "last" in memory else None

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Iterate on `closure`, which computes the loss, calls `backward` and returns the loss.

        Return the loss before the step, as `torch.optim.LBFGS` does: the mean over the ranks.
        """
        layout, ranks, replay = self._begin(closure)
        if layout is None:
            with torch.enable_grad():
                return ranks.mean_loss(replay.closure(), self._parameters()[0].device)
        problem = ClosureProblem(layout) if self._run is None else self._run.problem
        problem.closure, problem.ranks = replay, ranks
        problem.box = problem.bounds.box([group["bounds"] for group, _ in self._trained()])
        with self._stepping(replay):
            try:
                loss, start = problem.begin()
                verdict, iterations = UNDECIDED, 0
                if start is not None:
                    verdict, iterations = self._take_step(self._resume(problem, start))
            except Halt as halt:
                self.status = Status(halt.reason, halt.message, calls=problem.evaluations)
                raise ValueError(f"The loss has no minimum. {halt.message}") from None
            finally:
                self._count("func_evals", problem.evaluations)
                del problem.closure  # It may hold a batch, and the graph of its loss.
        self.status = Status(*verdict, iterations, problem.evaluations)
        return loss

    def _resume(self, problem: ClosureProblem, start: Point) -> SteppedRun:
        """Move the run to a fresh evaluation, so that no pair ever spans two batches."""
        if not math.isfinite(start.value):
            raise not_finite("The loss")
        if not problem.space.largest(start.gradient) < math.inf:
            raise not_finite("The gradient")
        problem.closure.keep()
        if self._run is None:
            run = SteppedRun(self._model(problem), start)
            if self._recalled:
                recall(run.model, self._recalled, start.x)
            self._run, self._recalled = run, {}
        self._run.resume(start)
        return self._run

    def _take_step(self, run: SteppedRun) -> tuple[Verdict, int]:
        """Return where things stand after a step's iterations, and their number."""
        given, last, self._last = self.param_groups[0]["max_iter"], self._last, None
        try:
            plan = plan_step(run, last) if given is None else Plan(given)
            start, (verdict, iterations) = run.point, self._iterate(run, plan)
        finally:
            run.problem.settle(run.point)
        if given is None:
            end, gain = run.point, start.value - run.point.value
            self._last = LastStep(start.x, end.x, end.gradient, gain, iterations, plan.is_new)
        return verdict, iterations

    def _iterate(self, run: SteppedRun, plan: Plan) -> tuple[Verdict, int]:
        problem, progress, iterations = run.problem, self._progress, 0
        most_calls = self.param_groups[0]["max_eval"] or math.inf
        verdict = self._test_tolerances(run, None)
        while verdict is None and iterations < plan.limit:
            old = run.point
            is_idle = progress.idle >= PATIENCE and not plan.is_new
            if is_idle or not run.advance_or_restart():
                verdict = self._judge(run, plan)
            if run.point is not old:
                iterations += 1
                self._count("n_iter", 1)
                progress.note(old.value - run.point.value > problem.noise(old.value))
                if run.point is problem.latest:
                    problem.closure.keep()
                verdict = verdict or self._test_tolerances(run, old)
            if problem.evaluations >= most_calls or plan.should_stop(run.point.value, run.gradient):
                break
        return verdict or UNDECIDED, iterations

    def _judge(self, run: SteppedRun, plan: Plan) -> Verdict | None:
        """Return a verdict where steps gain nothing, or None if the run can go on after all."""
        if not run.problem.space.largest(run.gradient):
            return NO_SLOPE
        if plan.is_new:  # The next batch would undo a verdict, which takes many calls.
            return UNDECIDED
        progress, value = self._progress, run.point.value
        if (known := progress.verdict(value, run.problem.noise(value))) is not UNDECIDED:
            return known
        progress.idle = 0
        if verdict := run.examine():
            progress.record(verdict, run.point.value)
        return verdict

    def _count(self, name: str, more: int) -> None:
        """Keep the totals where `torch.optim.LBFGS` does, since training loops read them."""
        state = self.state[next(p for group in self.param_groups for p in group["params"])]
        state.update({"n_iter": 0, "func_evals": 0} | state)
        state[name] += more

    def _test_tolerances(self, run: SteppedRun, old: Point | None) -> Verdict | None:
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

    def _model(self, problem: ClosureProblem) -> Model:
        most = MAX_NETWORK_HISTORY if problem.is_layered else MAX_HISTORY
        affordable = min(max(CHEAP_ENTRIES // len(problem.lengths), MIN_HISTORY), most)
        return ScaledLbfgs(problem, self.param_groups[0]["history_size"] or affordable)


class BFGS(LineSearchOptimizer):
    """Self-scaled Broyden updates of a dense inverse Hessian, for some thousands of weights."""

    def _model(self, problem: ClosureProblem) -> Model:
        size = len(problem.lengths)
        if problem.lengths.is_cpu:
            require_memory(
                MATRIX_COPIES * size * size, f"BFGS on {size:,} parameters", "Use LBFGS."
            )
        return ShortenedBroyden(problem)


class ConjugateGradient(LineSearchOptimizer):
    """Nonlinear conjugate gradients, with two small matrices a parameter as preconditioner.

    `formula` is "hager-zhang", "polak-ribiere" or "fletcher-reeves".
    """

    def __init__(
        self, params: ParamsT, *args: Any, formula: str = FORMULAS[0], **keywords: Any
    ) -> None:
        self._formula = choice(formula, FORMULAS, "formula")
        super().__init__(params, *args, **keywords)

    def _own_defaults(self) -> dict[str, Any]:
        return {"formula": self._formula}

    def _model(self, problem: ClosureProblem) -> Model:
        return KroneckerConjugate(problem, self.param_groups[0]["formula"])
