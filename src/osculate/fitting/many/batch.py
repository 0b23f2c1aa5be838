"""Many fits of one model: all in compiled code, then those that need more, one by one."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from osculate.arrays.space import EMPTY, Array
from osculate.compiled.threads import map_in_threads
from osculate.fitting.arguments import Arguments, apply_fit_options
from osculate.fitting.fit import Fit
from osculate.fitting.flat_bounds import trial_steps
from osculate.fitting.many.chunks import Chunk, Inputs, entry, some
from osculate.fitting.many.rows import REASON, new_rows, row_width
from osculate.fitting.parameters import default_start
from osculate.fitting.single import fit_problem, quiet_fit
from osculate.formula.layout import TiedModel
from osculate.problems import data
from osculate.problems.curve import Curve
from osculate.problems.parameters import Parameters, no_bounds
from osculate.problems.reasons import Reason
from osculate.problems.squares import Residuals, SquaresProblem
from osculate.sensitivity.robust import robust_dispersion
from osculate.solvers.squares.fits import is_compilable, run_fits
from osculate.solvers.squares.options import Options, settings_for
from osculate.solvers.squares.outcome import GUESSED_MARGIN, Outcome, Outcomes, report_width
from osculate.solvers.squares.tall import taped_values
from osculate.starts.ranking import TIE
from osculate.starts.recovery import agrees, beside
from osculate.tape.function import DISAGREES, TracedFunction, inward_step
from osculate.tape.trace import OwnData

CHUNK_NUMBERS = 2**16  # Points in one job: some milliseconds of work.
ONE_BY_ONE = (
    "Each fit is traced by itself, on one core, because of complex data, a function as the loss, "
    "or a matrix factorization or an FFT in the model. For complex data, join the real and the "
    "imaginary parts with `np.concatenate`, in the model and in `ys`."
)
FEWEST_FITS = 64  # In one thread's job. Fewer would not pay for starting it.
# A trial step off a bound that adds this much to χ² gets the fit a closer look. Where the slope is
# a guide, it adds some hundredths.
FLAT_RISE = 0.25
EVERY = slice(None)


class Plan(NamedTuple):
    """What all the fits share."""

    model: Callable[..., Any]
    x: Any  # If each fit has its own x: True if that stacks several predictors, else False.
    names: list[str]
    given: Arguments  # With no `sigma`.


class Batch:
    """Only the calling thread ever calls the model."""

    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        self.plan, self.inputs = plan, inputs
        self.shape, self.points = inputs.ys.shape[:-1], inputs.ys.shape[-1]
        self.count, self.size = math.prod(self.shape), inputs.start.shape[-1]
        # A problem with blank data, to check and hold the options.
        blank = Parameters(np.zeros(self.size), *no_bounds(self.size))
        self.problem = problem = SquaresProblem(Residuals(np.copy, np.zeros(self.points)), blank)
        self.options = apply_fit_options(problem, plan.given.options)
        exact = plan.given.jac is None and problem.relative_step is None
        if exact and self.count:
            with np.errstate(all="ignore"):
                self._trace()
        self.gaps = (
            data.gaps_in(plan.x, (self.points,)) if plan.given.nan_policy == "omit" else None
        )
        self.pointwise = self.gaps is None or self._is_pointwise()
        self.layout = plan.model.layout if isinstance(plan.model, TiedModel) else None
        self.checked = np.full(2 * self.size, -np.inf)  # The greatest x and -x checked so far.
        self.error: Exception | None = None
        self.any_fitted = False

    def _trace(self) -> None:
        """Record the model as the first fit calls it. The tape stays only if kernels can run it."""
        problem, first = self.problem, Chunk(self.inputs, slice(0, 1), None, None)
        start, lower, upper, _ = first.parameters.row(0)
        start = np.where(np.isfinite(start), start, default_start(lower, upper))
        problem.parameters = problem.parameters.starting_at(start)
        curve = Curve(self.plan.model, self._x_from(first.owns[0]), first.ys[0])
        call = curve.as_call()
        problem.trace(call._replace(extras=(OwnData(curve.x),)) if self.inputs.predictors else call)
        if problem.tape is not None and (curve.is_complex or not is_compilable(problem)):
            problem.drop_tape(ONE_BY_ONE)

    def _x_from(self, own: Any) -> Any:
        return self.plan.x if not len(own) else own if self.plan.x else own[0]

    def run(self, threads: int, advance: Callable[[int], object]) -> Array:
        """Return a row of results for each fit, calling `advance` with each number finished."""
        out = np.empty((self.count, row_width(self.size)))
        if not self._run(out, threads, advance):
            self.problem.drop_tape(DISAGREES)
            self.any_fitted = False
            self._run(out, threads, advance)
        return out.reshape(*self.shape, out.shape[1])

    def _slices(self, threads: int) -> Iterator[slice]:
        share = max(-(-self.count // threads), FEWEST_FITS)
        step = max(min(CHUNK_NUMBERS // max(self.points, self.size**2), share), 1)
        return (slice(k, min(k + step, self.count)) for k in range(0, self.count, step))

    def _run(self, out: Array, threads: int, advance: Callable[[int], object]) -> bool:
        """Fill `out`, unless a real call of the model contradicts the tape."""
        threads = threads if self.problem.tape is not None and self.count > FEWEST_FITS else 1
        jobs = map_in_threads(
            lambda rows: (rows, *self._fit_chunk(rows, out[rows])), self._slices(threads), threads
        )
        with closing(jobs):
            for rows, chunk, ends, plain in jobs:
                if plain.any():
                    if not self._is_confirmed(chunk, ends, np.flatnonzero(plain)):
                        advance(-rows.start)
                        return False
                    self.any_fitted = True
                if not self.pointwise:
                    for k in np.flatnonzero(plain & chunk.missing.any(axis=1)).tolist():
                        plain[k] = self._holds_without_gaps(chunk, k, ends[k])
                doubtful = np.flatnonzero(chunk.usable & ~plain)
                advance(len(plain) - len(doubtful))
                for k in doubtful.tolist():
                    self._fit_alone(chunk, k, ends, out[rows.start + k])
                    advance(1)
        return True

    def _is_pointwise(self) -> bool:
        """Say whether a weight of zero provably equals leaving a point out: not for x - x[0].

        It does if the model, given x as a stand-in, does only elementwise operations, brings no
        arrays of its own, and does just the same for one point more.
        """
        x, own = self.plan.x, len(self.inputs.predictors)
        shared = type(x) is np.ndarray and x.ndim <= 2 and x.shape[-1:] == (self.points,)
        if self.problem.tape is None or not (own or shared):
            return False
        rows, tapes = ((own,) if x else ()) if own else x.shape[:-1], []
        for points in (self.points, self.points + 1):
            call = Curve(self.plan.model, None, np.empty(points)).as_call()
            call = call._replace(extras=(OwnData(np.ones((*rows, points))),))
            traced = TracedFunction(call, self.problem.parameters.start, True, 1)
            if traced.obstacle or not traced.branch.tape.is_pointwise:
                return False
            tapes.append(traced.branch.tape)
        first, second = tapes
        return len(first.code) == len(second.code) and np.array_equal(first.data, second.data, True)

    def _holds_without_gaps(self, chunk: Chunk, k: int, outcome: Outcome) -> bool:
        """Check a fit with gaps against the model on its kept points, as `curve_fit` calls it."""
        x, y, _ = self._data_for(chunk, k)
        kept = ~entry(chunk.missing, k)
        x = data.kept_of(data.predictors(x), kept)
        try:
            values = Curve(self.plan.model, x, y[kept])(outcome.x.copy())
        except Exception:  # It holds arrays of its own, so it can only be called on every point.
            return True
        problem = self._problem_for(chunk, k)
        residuals = (values - y[kept]) * entry(chunk.weights, k)[kept]
        cost = problem.loss.cost(residuals)
        return agrees(cost, outcome) and outcome.is_generic

    def _fit_chunk(self, rows: slice, out: Array) -> tuple[Chunk, Outcomes, Array]:
        """Fill the rows of the fits that end plainly. Return all outcomes, and which those are."""
        problem, size, loss = self.problem, self.size, self.problem.loss
        out[:], out[:, REASON] = np.nan, Reason.NOT_FINITE
        with np.errstate(all="ignore"):
            chunk = Chunk(self.inputs, rows, problem.parameters.scale, self.gaps)
            if self.plan.given.nan_policy == "raise":
                data.check_nan_policy("raise", chunk.owns, chunk.ys)
            if loss.least_value > -math.inf:
                invalid = (chunk.ys < loss.least_value) | (chunk.ys > loss.most_value)
                chunk.usable &= ~(invalid & ~chunk.missing).any(axis=1)
            if problem.tape is None:
                no_ends = Outcomes(np.empty((0, report_width(size))), size)
                return chunk, no_ends, np.zeros(len(out), bool)
            arrays = chunk.owns, chunk.ys, chunk.weights, chunk.parameters
            settings = settings_for(self.options, "exact", size)
            ends = Outcomes(run_fits(problem.tape.branch, loss, *arrays, settings), size)
            plain = (ends.reason == Reason.CONVERGED) & ends.is_definite & ~ends.has_unmoved
            plain &= chunk.usable & (chunk.freedom > 0)
            plain &= ends.noise > 0  # Else squares have underflowed.
            if self.options.tolerances is not None and self.options.tolerances.needs_gradient:
                plain &= ends.passed
            variances = self._dispersion(chunk, ends.x, 2 * ends.cost[:, None])
            if (edges := np.flatnonzero(plain & ~ends.is_generic)).size:
                plain[edges] = ~self._fall_inward(chunk, ends, edges)
                edges = edges[plain[edges]]
                plain[edges] = ~self._are_on_flat_bounds(chunk, ends, edges, variances[edges])
            covariances = ends.inverses[plain] * variances[plain, None]
            found = ends.reason[plain], 2 * ends.cost[plain], ends.x[plain]
            out[plain] = new_rows(*found, covariances, self.layout)
        return chunk, ends, plain

    def _rerun(self, chunk: Chunk, rows: Array, starts: Array, options: Options) -> Outcomes:
        """Run some of a chunk's fits from other starts."""
        assert self.problem.tape is not None
        points = some(chunk.owns, rows), some(chunk.ys, rows), some(chunk.weights, rows)
        parameters = chunk.parameters_of(rows).starting_at(starts)
        branch, settings = self.problem.tape.branch, settings_for(options, "exact", self.size)
        reports = run_fits(branch, self.problem.loss, *points, parameters, settings)
        return Outcomes(reports, self.size)

    def _fall_inward(self, chunk: Chunk, ends: Outcomes, rows: Array) -> Array:
        """Say which of these fits end lower when run again from beside their bounds and zeros."""
        parameters, x = chunk.parameters_of(rows), ends.x[rows]
        starts = x + inward_step(x, parameters.clip, parameters.start)
        costs = self._rerun(chunk, rows, starts, self.options).cost
        return costs < (1 - TIE) * ends.cost[rows] - GUESSED_MARGIN * ends.noise[rows]

    def _are_on_flat_bounds(
        self, chunk: Chunk, ends: Outcomes, rows: Array, variances: Array
    ) -> Array:
        """Say which of these fits may need the errors of `flat_bounds`."""
        size, x, found = self.size, ends.x[rows], np.zeros(len(rows), bool)
        norms = np.linalg.norm(ends.r_factors[rows], axis=1)
        steps = trial_steps(x, chunk.parameters_of(rows), np.sqrt(variances), norms)
        for j in np.flatnonzero(steps.any(axis=0)):
            at = np.flatnonzero(steps[:, j])
            starts = x[at] + steps[at] * (np.arange(size) == j)
            costs = self._rerun(chunk, rows[at], starts, self.options.auxiliary(1)).cost
            found[at] |= ~(2 * (costs - ends.cost[rows[at]]) < FLAT_RISE * variances[at, 0])
        return found

    def _dispersion(self, chunk: Chunk, xs: Array, chi_squared: Array) -> Any:
        """Return the factor on each fit's (JᵀJ)⁻¹, as a column."""
        tape, loss, absolute = self.problem.tape, self.problem.loss, self.plan.given.absolute_sigma
        if not loss.is_robust:
            is_known = absolute or loss.is_absolute
            return np.ones(chi_squared.shape) if is_known else chi_squared / chunk.freedom[:, None]
        sweeps = tape.branch.sweeps if tape else None
        assert sweeps is not None
        residuals = taped_values(sweeps, self.points, chunk.owns, xs) - chunk.ys
        residuals *= chunk.weights if chunk.weights.size else 1.0
        residuals = np.where(chunk.missing, np.nan, residuals)
        return robust_dispersion(loss, residuals, chunk.free, absolute).of_estimate[:, None]

    def _problem_for(self, chunk: Chunk, k: int) -> SquaresProblem:
        """Return fit k as `curve_fit` would pose it, but with the model called on all of x."""
        x, y, _ = self._data_for(chunk, k)
        curve, weights = Curve(self.plan.model, x, y), entry(chunk.weights, k)
        missing = entry(chunk.missing, k)
        kept = ~missing if np.count_nonzero(missing) else EVERY
        weights = weights[kept] if chunk.sigma.size else EMPTY
        model = curve if kept is EVERY else lambda point: curve(point)[kept]
        residuals = Residuals(model, y[kept], weights)
        problem = SquaresProblem(residuals, chunk.parameters.row(k))
        if self.plan.given.options:
            apply_fit_options(problem, self.plan.given.options)
        return problem

    def _data_for(self, chunk: Chunk, k: int) -> tuple[Any, Array, Array | None]:
        sigma = entry(chunk.sigma, k) if chunk.sigma.size else None
        return self._x_from(entry(chunk.owns, k)), chunk.ys[k], sigma

    def _is_confirmed(self, chunk: Chunk, ends: Outcomes, rows: Array) -> bool:
        """Check the tape against real calls: for the first of these fits as `curve_fit` would."""
        first = int(rows[0])
        checks = [(k, ends[k]) for k in {first, *self._extremes(ends.x, rows)}]
        if not ends.is_generic[first]:
            start = beside(ends.x[first], chunk.parameters.row(first)).start[None]
            nearby = self._rerun(chunk, rows[:1], start, self.options.limited(1))[0]
            checks += [(first, nearby)] if nearby.cost < math.inf else []
        try:
            return all(agrees(self._problem_for(chunk, k).cost(one.x), one) for k, one in checks)
        except Exception:  # Then each fit meets the model's fault by itself.
            return False

    def _extremes(self, xs: Array, rows: Array) -> list[int]:
        """Return those of these fits in which a parameter is lower or higher than any checked.

        A branch of the model that the tape has missed is taken on one side of some threshold.
        """
        both = np.hstack([xs[rows], -xs[rows]])
        greatest, at = both.max(axis=0), rows[both.argmax(axis=0)]
        is_new, self.checked = greatest > self.checked, np.maximum(greatest, self.checked)
        return at[is_new].tolist()

    def _fit_alone(self, chunk: Chunk, k: int, ends: Outcomes, out: Array) -> None:
        """Give fit k everything that `curve_fit` has: black boxes, searches and recovery."""
        try:
            fit = self._resume(chunk, k, ends) or self._fit_afresh(chunk, k)
        except Exception as error:
            self.error = error
            self._require_working_model(chunk, k)
            return
        self.any_fitted = True
        estimate = fit.x[None], fit.covariance[None]
        out[:] = new_rows([fit.reason], [fit.chi_squared], *estimate, self.layout)[0]

    def _resume(self, chunk: Chunk, k: int, ends: Outcomes) -> Fit | None:
        """Go on from the compiled run, if it had the very tape and start that `curve_fit` would."""
        own = self.inputs.predictors or entry(chunk.missing, k).any()
        if self.problem.tape is None or own or np.isnan(chunk.parameters.row(k).start).any():
            return None
        problem = self._problem_for(chunk, k)
        # A change of branch in this fit must not reach the threads that run the others.
        problem.tape, plan = self.problem.tape.copy(), self.plan
        first = None if ends[k].reason is Reason.NOT_FINITE else ends[k]
        return fit_problem(problem, self.options, plan.given, None, plan.names, first)

    def _fit_afresh(self, chunk: Chunk, k: int) -> Fit:
        (model, _, names, given), (x, y, sigma) = self.plan, self._data_for(chunk, k)
        return quiet_fit(model, x, y, chunk.parameters.row(k), names, given._replace(sigma=sigma))

    def _require_working_model(self, chunk: Chunk, k: int) -> None:
        """Raise now, not a million fits later, if the model fails where every fit starts."""
        start = self.inputs.start
        if not self.inputs.predictors and start.ndim == 1 and np.isfinite(start).all():
            Curve(self.plan.model, self.plan.x, chunk.ys[k])(chunk.parameters.row(k).start)
