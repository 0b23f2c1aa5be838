"""Many fits of one model: all in compiled code, then those that need more, one by one."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import EMPTY, Array
from osculate.compiled.threads import map_in_threads
from osculate.fitting.chunks import Chunk, Inputs, entry
from osculate.fitting.fit import Fit
from osculate.fitting.single import apply_fit_options, fit_task, quiet_fit
from osculate.problems import data
from osculate.problems.losses import POISSON
from osculate.problems.reasons import Reason
from osculate.sensitivity.robust import robust_dispersion
from osculate.solvers.squares import vectors as report
from osculate.solvers.squares.outcome import Outcome
from osculate.solvers.squares.taped import run_fits
from osculate.solvers.squares.task import Residuals, Task
from osculate.solvers.squares.vectors import SCALE
from osculate.starts.recovery import agrees, beside, is_generic
from osculate.tape import interpreter as op
from osculate.tape.recorder import Recorder
from osculate.tape.trace import trace
from osculate.tape.values import taped_values

CHUNK_NUMBERS = 2**16  # Points in one job: some milliseconds of work.
# A row of results holds these, then the parameters and then their errors.
REASON, CHI_SQUARED, FIRST = range(3)


class Plan(NamedTuple):
    """What all the fits share."""

    model: Callable[..., Any]
    x: Any  # If each fit has its own x: True if that stacks several predictors, else False.
    names: list[str]
    absolute_sigma: bool
    nan_policy: str | None
    jac: Any
    options: dict[str, Any]


class _Begun(Task):
    """A task whose first run is over already."""

    first: Outcome | None = None

    def attempt(self, setup: Array) -> Outcome:
        first, self.first = self.first, None
        return first or super().attempt(setup)


def _own_predictors(tape: Recorder, count: int, points: int) -> list[Any]:
    """Return stand-ins for predictors that differ from fit to fit."""
    tape.own_shape = (points,)
    return [tape.emit(op.OWN_DATA, k, 0, 0) for k in range(count)]


class Batch:
    """Only the calling thread ever calls the model."""

    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        self.plan, self.inputs = plan, inputs
        self.shape, self.points = inputs.ys.shape[:-1], inputs.ys.shape[-1]
        self.count, self.size = math.prod(self.shape), inputs.start.shape[-1]
        # A task with blank data, to check and hold the options.
        self.task = task = Task(Residuals(np.copy, np.zeros(self.points)), np.zeros((4, self.size)))
        apply_fit_options(task, plan.options)
        exact = plan.jac is None and task.relative_step is None and inputs.ys.dtype.kind != "c"
        if exact and not callable(task.loss.kind):
            task.tape = trace(self._call_with_stand_ins, self.size, (self.points,))
        self.gaps = data.gaps_in(plan.x, (self.points,)) if plan.nan_policy == "omit" else None
        self.pointwise = self.gaps is None or self._is_pointwise()
        self.error: Exception | None = None
        self.any_fitted = False

    def _call_with_stand_ins(self, tape: Recorder) -> Any:
        own = _own_predictors(tape, len(self.inputs.predictors), self.points)
        curve = data.Curve(self.plan.model, self._x_from(own), EMPTY)
        return curve.at(curve.x, tape.parameters)

    def _x_from(self, own: Any) -> Any:
        return self.plan.x if not len(own) else own if self.plan.x else own[0]

    def run(self, threads: int, advance: Callable[[int], object]) -> Array:
        """Return a row of results for each fit, calling `advance` with each number finished."""
        out = np.empty((self.count, FIRST + 2 * self.size))
        if not self._run(out, threads, advance):
            self.task.tape, self.any_fitted = None, False
            self._run(out, threads, advance)
        return out.reshape(*self.shape, out.shape[1])

    def _slices(self, threads: int) -> Iterator[slice]:
        share = max(-(-self.count // threads), 64)
        step = max(min(CHUNK_NUMBERS // max(self.points, self.size**2), share), 1)
        return (slice(k, min(k + step, self.count)) for k in range(0, self.count, step))

    def _run(self, out: Array, threads: int, advance: Callable[[int], object]) -> bool:
        """Fill `out`, unless a real call of the model contradicts the tape."""
        threads = threads if self.task.tape is not None and self.count > 64 else 1
        jobs = map_in_threads(
            lambda rows: (rows, *self._fit_chunk(rows, out[rows])), self._slices(threads), threads
        )
        with closing(jobs):
            for rows, chunk, reports, plain in jobs:
                for k in np.flatnonzero(plain)[:1]:
                    if not self._is_confirmed(chunk, k, reports[k]):
                        advance(-rows.start)
                        return False
                    self.any_fitted = True
                if not self.pointwise:
                    for k in np.flatnonzero(plain & chunk.missing.any(axis=1)).tolist():
                        plain[k] = self._holds_without_gaps(chunk, k, reports[k])
                doubtful = np.flatnonzero(chunk.usable & ~plain)
                advance(len(plain) - len(doubtful))
                for k in doubtful.tolist():
                    self._fit_alone(chunk, k, reports, out[rows.start + k])
                    advance(1)
        return True

    def _is_pointwise(self) -> bool:
        """Say whether a weight of zero provably equals leaving a point out: not for x - x[0].

        It does if the model takes x as a stand-in, which allows only elementwise operations, and
        neither asks for its length nor brings arrays of its own.
        """
        x, own = self.plan.x, len(self.inputs.predictors)
        shared = type(x) is np.ndarray and x.ndim <= 2 and x.shape[-1:] == (self.points,)
        if self.task.tape is None or not (own or shared):
            return False
        count, stacked = (own, x) if own else (x.size // self.points, x.ndim == 2)

        def call(tape: Recorder) -> Any:
            rows = _own_predictors(tape, count, self.points)
            output = self.plan.model(rows if stacked else rows[0], *tape.parameters)
            return tape.refuse() if tape.shapes or tape.arrays else output

        return trace(call, self.size, (self.points,)) is not None

    def _holds_without_gaps(self, chunk: Chunk, k: int, row: Array) -> bool:
        """Check a fit with gaps against the model on its kept points, as `curve_fit` calls it."""
        outcome, (x, y, _) = Outcome(row, self.size), self._data_for(chunk, k)
        kept = ~entry(chunk.missing, k)
        x = data.kept_of(data.predictors(x), kept)
        try:
            values = data.Curve(self.plan.model, x, y[kept])(outcome.x.copy())
        except Exception:  # It holds arrays of its own, so it can only be called on every point.
            return True
        task = self._task_for(chunk, k)
        residuals = (values - y[kept]) * entry(chunk.weights, k)[kept]
        cost = task.loss.weigh(residuals, 1.0)[0]
        return agrees(cost, outcome) and is_generic(outcome, task.setup)

    def _fit_chunk(self, rows: slice, out: Array) -> tuple[Chunk, Array, Array]:
        """Fill the rows of the fits that end plainly. Return the reports, and which those are."""
        task, size, loss = self.task, self.size, self.task.loss
        out[:], out[:, REASON] = np.nan, Reason.NOT_FINITE
        with np.errstate(all="ignore"):
            chunk = Chunk(self.inputs, rows, task.setup[SCALE], self.gaps)
            if self.plan.nan_policy == "raise":
                data.check_nan_policy("raise", chunk.owns, chunk.ys)
            if loss.kind == POISSON:
                chunk.usable &= ~((chunk.ys < 0) & ~chunk.missing).any(axis=1)
            if task.tape is None:
                return chunk, out[:0], np.zeros(len(out), bool)
            arrays = chunk.owns, chunk.ys, chunk.weights, chunk.setups
            reports = run_fits((*task.tape, loss.kind, loss.scale), *arrays, task.settings("exact"))
            plain = (reports[:, report.VERDICT] == Reason.CONVERGED) & (
                reports[:, report.REGULAR] > 0
            )
            plain &= chunk.usable & (chunk.freedom > 0) & (reports[:, report.STILL] == 0)
            plain &= reports[:, report.NOISE] > 0  # Else squares have underflowed.
            if task.tolerances is not None and task.tolerances.needs_gradient:
                plain &= reports[:, report.PASSED] > 0
            body, chi_squared = reports[:, report.HEADER :], 2 * reports[:, report.COST, None]
            variances = body[:, size : size * (size + 1) : size + 1]
            errors = np.sqrt(variances * self._dispersion(chunk, body[:, :size], chi_squared))
            found = np.hstack(
                [reports[:, report.VERDICT, None], chi_squared, body[:, :size], errors]
            )
            np.copyto(out, found, where=plain[:, None])
        return chunk, reports, plain

    def _dispersion(self, chunk: Chunk, xs: Array, chi_squared: Array) -> Any:
        """Return the factor on each fit's (JᵀJ)⁻¹, as a column."""
        tape, loss, absolute = self.task.tape, self.task.loss, self.plan.absolute_sigma
        if not loss.is_robust:
            return 1.0 if absolute or loss.kind == POISSON else chi_squared / chunk.freedom[:, None]
        assert tape is not None
        residuals = taped_values(tape, chunk.owns, xs) - chunk.ys
        residuals *= chunk.weights if chunk.weights.size else 1.0
        residuals = np.where(chunk.missing, np.nan, residuals)
        return robust_dispersion(loss, residuals, chunk.free, absolute).of_estimate[:, None]

    def _task_for(self, chunk: Chunk, k: int) -> _Begun:
        """Return fit k as `curve_fit` would pose it, but with the model called on all of x."""
        x, y, _ = self._data_for(chunk, k)
        curve, weights = data.Curve(self.plan.model, x, y), entry(chunk.weights, k)
        if (kept := ~entry(chunk.missing, k)).all():
            residuals = Residuals(curve, y, weights if chunk.sigma.size else EMPTY)
        else:
            residuals = Residuals(lambda point: curve(point)[kept], y[kept], weights[kept])
        task = _Begun(residuals, entry(chunk.setups, k).copy())
        if self.plan.options:
            apply_fit_options(task, self.plan.options)
        return task

    def _data_for(self, chunk: Chunk, k: int) -> tuple[Any, Array, Array | None]:
        sigma = entry(chunk.sigma, k) if chunk.sigma.size else None
        return self._x_from(entry(chunk.owns, k)), chunk.ys[k], sigma

    def _is_confirmed(self, chunk: Chunk, k: int, row: Array) -> bool:
        """Check the tape against real calls, as `curve_fit` would for fit k."""
        assert self.task.tape is not None
        outcome, task = Outcome(row, self.size), self._task_for(chunk, k)
        outcomes = [outcome]
        if not is_generic(outcome, task.setup):
            x, y, weights = (entry(one, k)[None] for one in (chunk.owns, chunk.ys, chunk.weights))
            shared = *self.task.tape, task.loss.kind, task.loss.scale
            glance = task.variant(evaluation_limit=1).settings("exact")
            nearby = run_fits(shared, x, y, weights, beside(outcome.x, task.setup)[None], glance)
            outcomes.append(Outcome(nearby[0], self.size))
        try:
            return all(agrees(task.cost(one.x), one) for one in outcomes)
        except Exception:  # Then each fit meets the model's fault by itself.
            return False

    def _fit_alone(self, chunk: Chunk, k: int, reports: Array, out: Array) -> None:
        """Give fit k everything that `curve_fit` has: black boxes, searches and recovery."""
        try:
            fit = self._resume(chunk, k, reports) or self._fit_afresh(chunk, k)
        except Exception as error:
            self.error = error
            self._require_working_model(chunk, k)
            return
        self.any_fitted = True
        out[REASON], out[CHI_SQUARED] = fit.reason, fit.chi_squared
        out[FIRST:] = *fit.x, *np.sqrt(fit.covariance.diagonal())

    def _resume(self, chunk: Chunk, k: int, reports: Array) -> Fit | None:
        """Go on from the compiled run, if it had the very tape and start that `curve_fit` would."""
        own = self.inputs.predictors or entry(chunk.missing, k).any()
        if self.task.tape is None or own or np.isnan(entry(chunk.setups, k)).any():
            return None
        task = self._task_for(chunk, k)
        task.tape, task.first = self.task.tape, Outcome(reports[k], self.size)
        return fit_task(task, self.plan.absolute_sigma, None, self.plan.names)

    def _fit_afresh(self, chunk: Chunk, k: int) -> Fit:
        plan, (x, y, sigma) = self.plan, self._data_for(chunk, k)
        return quiet_fit(
            plan.model,
            x,
            y,
            entry(chunk.setups, k).copy(),
            plan.names,
            sigma=sigma,
            absolute_sigma=plan.absolute_sigma,
            nan_policy=plan.nan_policy,
            options=plan.options,
            jac=plan.jac,
        )

    def _require_working_model(self, chunk: Chunk, k: int) -> None:
        """Raise now, not a million fits later, if the model fails where every fit starts."""
        start = self.inputs.start
        if not self.inputs.predictors and start.ndim == 1 and np.isfinite(start).all():
            data.Curve(self.plan.model, self.plan.x, chunk.ys[k])(entry(chunk.setups, k)[0])
