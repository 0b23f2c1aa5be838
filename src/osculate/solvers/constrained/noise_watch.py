"""When a constrained run measures its noise. That takes a dozen calls, so it needs a suspicion."""

from osculate.derivatives.noise import UNMEASURED, Noise
from osculate.solvers.constrained.checks import lagrangian_noise
from osculate.solvers.constrained.progress import SLOPE_ERRORS
from osculate.solvers.constrained.sqp import Sqp

FALTERING_STEPS = 2  # One may be cut that short by chance, or by a poor Hessian.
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
        point, progress = self.run.point, self.progress
        noise = max(lagrangian_noise(self.run, point.x), progress.noise)
        progress.measured = Noise(noise, abs(point.value), point.x)

    def after_step(self) -> None:
        """Measure once steps are cut very short, before they corrupt the quasi-Newton pairs."""
        if self.progress.faltering_steps >= FALTERING_STEPS and not self.is_measured:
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
