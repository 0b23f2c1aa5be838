"""Many fits of one model, a chunk at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from osculate.api.squares_options import apply_options
from osculate.core.reasons import Reason
from osculate.fitting.curve_fit import quiet_fit
from osculate.linalg.space import Array
from osculate.linalg.threads import map_in_threads
from osculate.squares import vectors as report
from osculate.squares.losses import POISSON
from osculate.squares.taped import run_fits
from osculate.squares.task import NO_OWN_DATA, Residuals, Task
from osculate.tape import interpreter as op
from osculate.tape.recorder import Recorder
from osculate.tape.trace import trace

CHUNK_NUMBERS = 2**16  # Points in one job: some milliseconds of work.
# A row of results holds these, then the parameters and then their errors.
REASON, CHI_SQUARED, FIRST = range(3)


class Inputs(NamedTuple):
    """Arrays whose leading axes broadcast to those of `ys`, and whose last axis is one fit's."""

    ys: Any
    sigma: Any  # Empty along its last axis if there is none.
    start: Any  # NaN where it is to be searched for.
    lower: Any
    upper: Any
    predictors: tuple[Any, ...]  # Empty if x is shared.


class Plan(NamedTuple):
    """What all the fits share."""

    model: Callable[..., Any]
    x: Any  # If each fit has its own x: True if that stacks several predictors, else False.
    names: list[str]
    absolute_sigma: bool
    omit: bool
    options: dict[str, Any]


class Batch:
    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        self.plan, self.inputs = plan, inputs
        self.shape, self.points = inputs.ys.shape[:-1], inputs.ys.shape[-1]
        self.count, self.size = math.prod(self.shape), inputs.start.shape[-1]
        # A task with no data, to check and hold the options.
        self.task = task = Task(Residuals(np.copy), np.zeros((4, self.size)))
        apply_options(task, np.empty(0), **plan.options)
        if not callable(task.loss.kind) and task.relative_step is None:
            task.tape = trace(self._call_with_stand_ins, self.size, (self.points,))
        self.errors, self.error = 0, Exception()

    def _call_with_stand_ins(self, tape: Recorder) -> Any:
        tape.own_shape = (self.points,)
        own = [tape.emit(op.OWN_DATA, k, 0, 0) for k in range(len(self.inputs.predictors))]
        return self.plan.model(self._x_from(own), *tape.parameters)

    def _x_from(self, own: Any) -> Any:
        return self.plan.x if not len(own) else own if self.plan.x else own[0]

    def run(self, threads: int, advance: Callable[[int], object]) -> Array:
        """Return a row of results for each fit, calling `advance` with each number finished."""
        out = np.full((self.count, FIRST + 2 * self.size), np.nan)
        out[:, REASON] = Reason.NOT_FINITE
        if not self._run_compiled(out, threads, advance):
            for k in range(self.count):
                self._fit_alone(k, out[k])
                advance(1)
        if self.errors == self.count > 0:  # Then the fault is not one trace's.
            raise self.error
        return out.reshape(*self.shape, out.shape[1])

    def _chunks(self) -> Iterator[slice]:
        step = max(CHUNK_NUMBERS // max(self.points, self.size**2), 1)
        return (slice(k, min(k + step, self.count)) for k in range(0, self.count, step))

    def _run_compiled(self, out: Array, threads: int, advance: Callable[[int], object]) -> bool:
        """Say whether the tape served: there is one, and real calls of the model bore it out."""
        if self.task.tape is None:
            return False
        jobs = map_in_threads(
            lambda rows: self._fit_chunk(rows, out[rows]), self._chunks(), threads
        )
        for rows, (doubtful, noise) in zip(self._chunks(), jobs, strict=True):
            plain = np.flatnonzero(out[rows, REASON] == Reason.CONVERGED)
            if len(plain) and not self._agrees(rows.start + plain[0], out, noise[plain[0]]):
                advance(-rows.start)
                return False
            advance(rows.stop - rows.start - len(doubtful))
            for k in rows.start + doubtful:
                self._fit_alone(k, out[k])
                advance(1)
        return True

    def _rows(self, array: Any, rows: slice) -> Array:
        """Return a private copy of some fits' entries, or one row if all fits share it."""
        if array.size == array.shape[-1]:
            return np.array(array, float).reshape(1, array.shape[-1])
        if array.shape[:-1] == self.shape and array.flags.c_contiguous:
            return np.array(array.reshape(self.count, -1)[rows], float)
        index = np.unravel_index(np.arange(rows.start, rows.stop), self.shape)
        whole = np.broadcast_to(array, self.shape + array.shape[-1:], subok=True)
        return np.ascontiguousarray(whole[index], float)

    def _data(self, rows: slice) -> tuple[Array, Array, Array]:
        """Return the fits' own predictors, their targets, and their weights (0 where omitted)."""
        inputs, owns = self.inputs, NO_OWN_DATA
        ys, sigma = self._rows(inputs.ys, rows), self._rows(inputs.sigma, rows)
        if np.ma.isMaskedArray(inputs.ys):
            ys[self._rows(np.ma.getmaskarray(inputs.ys), rows) > 0] = np.nan
        if inputs.predictors:
            columns = (self._rows(predictor, rows) for predictor in inputs.predictors)
            owns = np.stack(np.broadcast_arrays(ys, *columns)[1:], axis=1)
        weights = np.where(sigma > 0, 1 / sigma, np.nan) * np.ones(self.points if sigma.size else 0)
        if self.plan.omit:
            missing = np.isnan(ys) | (
                np.isnan(owns).any(axis=1) if owns.size else self._missing_x()
            )
            weights = np.where(missing, 0.0, weights if sigma.size else 1.0)
        return owns, ys, weights

    def _missing_x(self) -> Any:
        x = self.plan.x
        matches = isinstance(x, np.ndarray) and x.shape[-1:] == (self.points,)
        return matches and np.isnan(x).reshape(-1, self.points).any(axis=0)

    def _setups(self, rows: slice) -> Array:
        given = (self._rows(array, rows) for array in self.inputs[2:5])
        setups = np.stack(np.broadcast_arrays(*given, self.task.setup[3]), axis=1)
        np.copyto(setups[:, 0], setups[:, 1], where=setups[:, 1] == setups[:, 2])
        return setups

    def _fit_chunk(self, rows: slice, out: Array) -> tuple[Array, Array]:
        """Fill the rows of the fits that end plainly. Return the others, and each fit's noise."""
        task, size = self.task, self.size
        assert task.tape is not None
        with np.errstate(all="ignore"):
            (owns, ys, weights), setups = self._data(rows), self._setups(rows)
            start, lower, upper = setups[:, 0], setups[:, 1], setups[:, 2]
            shared = (*task.tape, task.loss.kind, task.loss.scale)
            reports = run_fits(shared, owns, ys, weights, setups, task.settings("exact"))
            used = np.count_nonzero(weights, axis=1) if self.plan.omit else self.points
            freedom = used - np.count_nonzero(lower < upper, axis=1)
            plain = (reports[:, report.VERDICT] == 0) & (reports[:, report.REGULAR] > 0)
            plain &= (freedom > 0) & ((lower <= start) & (start <= upper)).all(axis=1)
            absolute = self.plan.absolute_sigma or task.loss.kind == POISSON
            out[:, CHI_SQUARED] = 2 * reports[:, report.COST]
            variance = 1.0 if absolute else (out[:, CHI_SQUARED] / freedom)[:, None]
            body = reports[:, report.HEADER :]
            out[:, FIRST : FIRST + size] = body[:, :size]
            out[:, FIRST + size :] = np.sqrt(
                body[:, size : size * (size + 1) : size + 1] * variance
            )
        out[~plain] = np.nan
        out[:, REASON] = np.where(plain, Reason.CONVERGED, Reason.NOT_FINITE)
        doubtful = np.flatnonzero(~plain)
        usable = np.isfinite(ys[doubtful])
        usable = usable.any(axis=1) if self.plan.omit else usable.all(axis=1)
        return doubtful[usable], reports[:, report.NOISE]

    def _agrees(self, k: int, out: Array, noise: float) -> bool:
        """Say whether a real call of the model gives the cost that the tape gave for fit k."""
        owns, ys, weights = self._data(slice(k, k + 1))
        values = self.plan.model(self._x_from(owns[0]), *out[k, FIRST : FIRST + self.size])
        kept = weights[0] != 0 if weights.size else slice(None)
        residuals = ((values - ys[0]) * (weights[0] if weights.size else 1.0))[kept]
        loss = self.task.loss
        cost = type(loss)(loss.kind, loss.scale, ys[0][kept]).weigh(residuals, 1.0)[0]
        return bool(abs(cost - 0.5 * out[k, CHI_SQUARED]) <= 1e-10 * cost + 1e3 * noise)

    def _fit_alone(self, k: int, out: Array) -> None:
        """Give fit k everything that `curve_fit` has: black boxes, searches and recovery."""
        rows, plan = slice(k, k + 1), self.plan
        (owns, ys, _), setup = self._data(rows), self._setups(rows)[0]
        sigma = self._rows(self.inputs.sigma, rows)[0]
        out[:], out[REASON] = np.nan, Reason.NOT_FINITE
        try:
            fit = quiet_fit(
                plan.model,
                self._x_from(owns[0]),
                ys[0],
                setup,
                sigma if sigma.size else None,
                plan.absolute_sigma,
                "omit" if plan.omit else None,
                plan.options,
                plan.names,
            )
        except Exception as error:
            self.errors, self.error = self.errors + 1, error
            return
        out[REASON], out[CHI_SQUARED] = fit.reason, fit.chi_squared
        out[FIRST:] = *fit.x, *np.sqrt(fit.covariance.diagonal())
