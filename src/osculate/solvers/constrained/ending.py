"""Take a constrained run to its verdict."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from osculate.arrays.space import NUMPY, dot
from osculate.problems.problem import NEAR_ZERO
from osculate.problems.reasons import Halt, Reason
from osculate.solvers.constrained.checks import is_violation_noise, wrong_derivative
from osculate.solvers.constrained.feasibility import LEAST_SHARE
from osculate.solvers.constrained.noise_watch import NoiseWatch
from osculate.solvers.constrained.program import Iterate
from osculate.solvers.constrained.site import ON_CONSTRAINTS, ConstrainedSite
from osculate.solvers.constrained.sqp import Sqp, Status
from osculate.solvers.constrained.start import beside
from osculate.solvers.constrained.subproblem import Step
from osculate.verdict.certificate import certify
from osculate.verdict.site import Finding
from osculate.verdict.zeros import restart_moves

IDLE_STEPS = 4  # After so many that gain nothing and do not shrink, look for a plateau.
# So many that do not lower the Lagrangian may follow the errors of differences.
WANDERING_STEPS = 4
LOST_IN_NOISE = 100.0  # A gain of this many tolerances may be out of the line search's reach,
NEARLY_STATIONARY = 1e-3  # if no more than this share of the gradient's terms is left.
MOST_STOPS = 11  # At one point. Fewer remedies than this leave the run where it is.
MOST_CORRECTIONS = 20  # Steps to remove a slight violation. One or two usually do.
NO_PROGRESS = "No step makes progress, though the derivatives say one should."
HIDDEN = "Noise of {:.1e}, at a value of {:.3g}, hides whether this is a minimum."
NO_WAY_BACK = "The run left the constraints and found no way back, so x is an earlier point."
TOO_NOISY = 1e-3  # Noise of this share of the value and of its range leaves nothing to judge.
# A run that a profile leads this far, in lengths, for this share of the fall, is on a tail.
# Out there secants are only rounding, so a learnt Hessian can no longer show that.
LONG_WAY, FAINT_GAIN = 0.25, 1e-9
MANY_CUTS = 100  # Steps. A smooth problem too may begin with fewer that the line search cuts.
MOST_NAMED = 5  # Constraints in one message.
CONFLICTING = 1e-3  # Of the penalty. A constraint with a larger multiplier is part of a conflict.
UNOPPOSED = 0.1  # Of the conflict's terms in a variable. The objective accounts for a hundredth.
RESTORED = 0.5  # A step that leaves this share of the violation is taken whatever it does to f.
KINK = " Most steps were cut short, as at a kink: write `abs` and `max` as smooth constraints."


class Ending:
    """Where a run settles, the certificate judges. Where it sticks, each cause is tried in turn."""

    def __init__(self, run: Sqp, names: Callable[[int], str]) -> None:
        """`names` tells whose an output is."""
        self.run, self.program, self.names = run, run.program, names
        self.escapes = restart_moves(len(run.point.x))
        self.idle_limit, self.has_restarted = IDLE_STEPS, False
        self.has_drifted = self.has_checked_violation = False
        self.noise = NoiseWatch(run)
        self.corrections = 0
        self.least_violated: tuple[Iterate, Step] | None = None
        self.best: tuple[Iterate, Step] | None = None  # The lowest feasible point so far.

    def finish(self, limit: float, observe: Callable[[], Halt | None]) -> Halt:
        """`observe` sees each point once its step is planned, and may end the run."""
        run, observed = self.run, -1
        stops: Counter[int] = Counter()  # By iteration.
        while True:
            run.plan()
            is_lowest = self.best is None or run.point.value < self.best[0].value
            if is_lowest and run.feasibility.holds(True):
                self.best = run.point, run.step
            if observed != run.iterations and (halt := observe()):
                return (halt.reason is Reason.CONVERGED and self._bad_derivative(False)) or halt
            observed = run.iterations
            if run.iterations >= limit and not run.is_settled():
                hint = KINK * (run.cut_steps > max(limit / 2, MANY_CUTS))
                return Halt(Reason.BUDGET, f"The limit of {limit} iterations is reached.{hint}")
            if run.progress.steps_since_lowest == WANDERING_STEPS and self.program.sharpen():
                run.relinearize()
                continue
            is_idle = run.progress.idle_steps >= self.idle_limit
            if not is_idle and (status := run.advance()) is Status.MOVED:
                self.noise.after_step()
                continue
            stops[run.iterations] += 1
            if stops[run.iterations] > MOST_STOPS:
                return Halt(Reason.STALLED, NO_PROGRESS)
            if self.program.sharpen():
                run.relinearize()
                continue
            halt = self._when_idle() if is_idle else self._when_ended(status)
            if halt:
                return halt

    def retreat(self) -> None:
        """After a run that was cut short, go back to the lowest feasible point, if any."""
        if self.best is not None:
            self.run.point, self.run.step = self.best

    def _bad_derivative(self, is_suspected: bool) -> Halt | None:
        if not (outputs := wrong_derivative(self.run, is_suspected)):
            return None
        message = f"The derivative of {self.names(outputs[0])} disagrees with its values."
        return Halt(Reason.BAD_GRADIENT, message)

    def _when_ended(self, status: Status) -> Halt | None:
        run, progress = self.run, self.run.progress
        if halt := self._bad_derivative(is_suspected=status is Status.STUCK):
            return halt
        if status is Status.SETTLED:
            return self._judge(True)
        if not run.feasibility.holds(True):
            if self.noise.may_explain_violation():
                return None
            return self._restart() if run.feasibility.may_improve else self._escape()
        if self._tighten():
            return None
        tolerance = max(progress.tolerance, NEAR_ZERO * progress.fall)
        is_lost = progress.gain <= LOST_IN_NOISE * tolerance
        is_lost &= progress.residual <= max(NEARLY_STATIONARY, progress.residual_noise)
        is_clear = progress.gain > LOST_IN_NOISE * progress.tolerance
        if (is_clear or not is_lost) and not self.noise.is_measured:
            self.noise.measure()
            return None
        return self._judge(True) if is_lost else self._restart()

    def _when_idle(self) -> Halt | None:
        progress = self.run.progress
        progress.idle_steps = 0
        holds = self.run.feasibility.holds(True)
        if not (holds or self.run.feasibility.worst <= ON_CONSTRAINTS):
            return None
        self.idle_limit *= 2
        is_done = progress.gain <= progress.tolerance and progress.residual <= NEARLY_STATIONARY
        return self._judge(holds and is_done)

    def _judge(self, is_settled: bool) -> Halt | None:
        run, progress = self.run, self.run.progress
        if is_settled and self._tighten():
            return None
        self.noise.before_verdict()
        # The multipliers of a penalty, or vast ones that cancel, would excuse any slope.
        size = max(abs(run.point.value), progress.fall)
        is_too_noisy = progress.fall > 0 and progress.noise > TOO_NOISY * size
        if is_too_noisy and is_settled and self.has_restarted:
            return Halt(Reason.STALLED, HIDDEN.format(progress.noise, run.point.value))
        if is_too_noisy or (run.step.is_elastic and not self.has_restarted):
            return self._restart()
        for source in self.program.sources:
            source.confine(progress.lengths)
        finding = certify(site := ConstrainedSite(run, is_settled))
        if finding.reason is Reason.CONVERGED and self.has_drifted:
            return Halt(Reason.PLATEAU, "The run ended on a plateau, far along level ground.")
        if not self.program.has_hessian:
            way = NUMPY.largest((finding.point.x - run.point.x) / run.scales.lengths)
            gain = run.point.value - finding.point.value
            is_onward = site.travels(finding.point).max() >= site.travels(site.point).max()
            self.has_drifted |= is_onward and way > LONG_WAY and gain <= FAINT_GAIN * progress.fall
        for source in self.program.sources:
            source.forget()
        return self._follow(finding)

    def _follow(self, finding: Finding) -> Halt | None:
        """Move to the certificate's point. Without a verdict, the run goes on from there."""
        run = self.run
        if finding.point.x is run.point.x:
            if finding.reason is None and run.take_step() is Status.STUCK:
                return self._restart()
        elif point := self.program.visit(finding.point.x):
            run.jump_to(point)
            if finding.passed:  # The valley that led here stays in doubt.
                run.progress.drift = point.x - finding.passed.x
            if finding.reason is Reason.PLATEAU:  # A profile may end off the constraints.
                run.plan()
                if not run.feasibility.holds(True):
                    self.retreat()
        elif finding.reason is None:
            return Halt(Reason.NOT_FINITE, "A lower point has no finite derivative.")
        return None if finding.reason is None else Halt(finding.reason, finding.message)

    def _tighten(self) -> bool:
        """If a small violation is no noise, go on with none allowed, and with shorter lengths."""
        run, point, feasibility = self.run, self.run.point, self.run.feasibility
        if self.has_checked_violation or (excused := feasibility.excused()) is None:
            return False
        is_removable = feasibility.is_consistent and feasibility.violated() is None
        if is_removable and feasibility.worst <= feasibility.linearized:
            return False  # The rounding of the linear solve leaves as much.
        self.corrections += 1
        if (
            is_removable
            and self.corrections <= MOST_CORRECTIONS
            and run.take_step(1) is Status.MOVED
        ):
            return True
        self.has_checked_violation = True
        if is_violation_noise(run, excused):
            return False
        feasibility.is_strict = True
        lengths = run.progress.lengths  # The run's parts all share this array.
        is_involved = point.jacobian.magnitudes().transposed_dot(1.0 * excused) > 0
        shorter = np.clip(abs(point.x), LEAST_SHARE * lengths, lengths)
        lengths[is_involved] = shorter[is_involved]
        self.best, run.curvature.pairs = None, []
        run.jump_to(point, forget=True)
        return True

    def _restart(self) -> Halt | None:
        """What the run has learnt may be what misleads it. Forget it, once."""
        run = self.run
        if not self.has_restarted:
            self.has_restarted, run.curvature.pairs = True, []
            self.noise.forget()
            run.jump_to(run.point, forget=True)
            return None
        if run.search.met_nan:
            return Halt(Reason.NOT_FINITE, "Every way down leads to NaN or infinity.")
        if not run.feasibility.holds(True):
            if self._restore():
                return None
            if run.step.is_elastic or not run.feasibility.is_consistent:
                return self._escape()
        return Halt(Reason.STALLED, NO_PROGRESS)

    def _restore(self) -> bool:
        """The model of f may price the violation too low. Take a step that much reduces it."""
        run, per_row = self.run, 1 / self.run.scales.rows
        if self.best is not None or not (point := self.program.visit(run.step.end)):
            return False
        if not dot(point.violations, per_row) < RESTORED * dot(run.point.violations, per_row):
            return False
        run.jump_to(point, forget=True)
        return True

    def _escape(self) -> Halt | None:
        """No step lowers the violation. Start again nearby, a few times, before giving up."""
        run, scales = self.run, self.run.subproblem.scales
        known, now = self.least_violated, dot(run.point.violations, 1 / scales.rows)
        if known is None or now < dot(known[0].violations, 1 / scales.rows):
            known = self.least_violated = run.point, run.step
        for move in self.escapes:
            if point := self.program.visit(beside(run.point.x, move * scales.lengths, run.bounds)):
                run.jump_to(point, forget=True)
                return None
        if self.best is not None:
            return Halt(Reason.STALLED, NO_WAY_BACK)
        run.point, run.step = known
        return Halt(Reason.INFEASIBLE, self._conflict())

    def _conflict(self) -> str:
        point, outputs = self.run.point, self.program.limits.outputs
        scaled = abs(self.run.step.solution.z[self.run.subproblem.rows])
        is_involved = scaled >= CONFLICTING * scaled.max()
        involved = np.flatnonzero(is_involved)
        worst_first = involved[np.argsort(-point.violations[involved], kind="stable")]
        names = list(dict.fromkeys(self.names(int(outputs[k])) for k in worst_first[:MOST_NAMED]))
        names += [f"{len(involved) - MOST_NAMED} more"] * (len(involved) > MOST_NAMED)
        # A bound is part of the conflict if those constraints, together, push a variable past it.
        weights = self.run.step.multipliers * is_involved
        push = point.jacobian.transposed_dot(weights)
        is_net = abs(push) > UNOPPOSED * point.jacobian.magnitudes().transposed_dot(abs(weights))
        is_held = point.x == np.where(push > 0, *self.run.bounds)
        names += ["the bounds"] * bool((is_net & is_held).any())
        listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        return (
            f"Found no point that satisfies {listed}. "
            f"The least violation is {point.violations.max():.3g}."
        )
