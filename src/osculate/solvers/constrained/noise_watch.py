"""When a constrained run measures its noise. That takes a dozen calls, so it needs a suspicion."""

from osculate.derivatives.noise import ROUNDINGS, UNMEASURED, Noise
from osculate.solvers.constrained.checks import Samples, holds_nearby
from osculate.solvers.constrained.progress import SLOPE_ERRORS
from osculate.solvers.constrained.sqp import Sqp

FALTERING_STEPS = 2  # One may be cut that short by chance, or by a poor Hessian.
VAIN_STEPS = 12  # Short ones in a row that do not lower the Lagrangian.
CLEARLY_COARSER = 1e3  # A long computation in float64 adds fewer roundings.
COARSEST = 1e-4  # The most noise, relative to its terms, that excuses a constraint.
DRIFTING_STEPS = 4  # Fewer long steps that gain little may only have restored the constraints.


class NoiseWatch:
    """It keeps `progress.measured`, which expires once the run has left the place."""

    def __init__(self, run: Sqp) -> None:
        self.run, self.progress = run, run.progress
        self.was_noisy = False  # Whether a measure that was dropped had found noise.

    @property
    def is_measured(self) -> bool:
        return self.progress.measured is not UNMEASURED

    def measure(self) -> None:
        point, progress, program = self.run.point, self.progress, self.run.program
        samples = Samples(self.run, point.x)
        noise = max(samples.lagrangian_noise(), progress.noise)
        progress.measured = Noise(noise, abs(point.value), point.x)
        if (
            CLEARLY_COARSER * program.precision
            < (found := samples.constraint_precision())
            < COARSEST
        ):
            violated = point.violations > 0
            if not violated.any() or holds_nearby(self.run, violated, found):
                program.coarsen(found)

    def may_explain_violation(self) -> bool:
        """Measure, where a run is stuck just off its constraints; say whether that was due."""
        if is_due := not self.is_measured and self.run.feasibility.worst < ROUNDINGS * COARSEST:
            self.measure()
        return is_due

    def after_step(self) -> None:
        """Measure once steps are cut very short, before they corrupt the quasi-Newton pairs."""
        progress = self.progress
        is_faltering = progress.faltering_steps >= FALTERING_STEPS
        if (is_faltering or progress.steps_since_lowest >= VAIN_STEPS) and not self.is_measured:
            self.measure()

    def before_verdict(self) -> None:
        """Measure if the differences have met noise, or if the run has drifted over level ground.

        Far along that, terms may cancel until their rounding fakes a minimum.
        """
        run, progress = self.run, self.progress
        if self.is_measured:
            return
        in_slopes = run.program.slope_noise(run.point, run.step.multipliers, run.scales.lengths)
        has_drifted = progress.drifting_steps >= DRIFTING_STEPS
        if self.was_noisy or has_drifted or in_slopes > SLOPE_ERRORS * progress.slope_error:
            self.measure()
            run.plan()

    def forget(self) -> None:
        """The measure is of the Lagrangian, whose multipliers may have been vast."""
        self.was_noisy, self.progress.measured = self.progress.has_noise, UNMEASURED
