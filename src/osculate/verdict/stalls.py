"""Why no step lowers the value, though the derivatives promise that one should."""

import math

from osculate.problems.diagnosis import inward_direction, slope_conflict
from osculate.problems.problem import Point, Problem
from osculate.problems.reasons import Reason
from osculate.verdict.probes import NewtonStep
from osculate.verdict.site import Finding
from osculate.verdict.stopping import ROUNDINGS

WITHIN_NOISE = 30.0  # A promise of fewer noises cannot be told from none.
SAME_SLOPE = 1e-3  # Slopes on the two sides that agree to this show that there is no kink.
EDGE_SLOPE = 1e-6  # Relative to the fall. The edge of a region of zeros fakes this much.


def wrong_gradient(
    problem: Problem, point: Point, slopes: tuple[float, float], cause: str
) -> Finding:
    """Give up on the gradient: turn to another way of computing it, or else fail."""
    if problem.distrust_gradient():
        return Finding(None, point, restart=True)
    claim = "The gradient gives a slope of {:.3g} where the values give {:.3g}"
    return Finding(Reason.BAD_GRADIENT, point, f"{claim.format(*slopes)}: {cause}.")


def audit(problem: Problem, point: Point) -> Finding | None:
    """Check the gradient of a run that struggles: a wrong one can creep on for very long."""
    if not problem.exact_gradient:
        return None
    direction = inward_direction(problem, point.x, 3)
    ahead = slope_conflict(problem, point, direction)
    behind = ahead and slope_conflict(problem, point, -direction)
    if ahead and behind and math.isclose(ahead[1], -behind[1], rel_tol=SAME_SLOPE):
        return wrong_gradient(problem, point, ahead, "it is wrong")
    return None


class Stall:
    def __init__(self, site, newton: NewtonStep, is_blocked: bool, met_failures: bool) -> None:
        self.site, self.problem, self.point = site, site.problem, site.point
        self.newton, self.is_blocked, self.met_failures = newton, is_blocked, met_failures

    def explain(self) -> Finding | None:
        site, problem, point, newton = self.site, self.problem, self.point, self.newton
        if landed := self._land():
            return Finding(None, landed)
        before = site.noise
        if problem.noise_measured_at is not point.x:
            problem.noise_measured_at = point.x
            site.measure_noise(point)
            if site.noise > 2 * before:
                return Finding(None, point)
        zero = abs(point.value) <= problem.precision * site.fall
        within_noise = (
            zero or site._is_negligible(newton) or newton.decrease <= WITHIN_NOISE * site.noise
        )
        if problem.exact_gradient and (
            site.probes.is_suspect or not within_noise or self.is_blocked
        ):
            steepest = -site.probes.gradient * site.probes.sizes**2
            for direction in (steepest, inward_direction(problem, point.x, 3)):
                conflict = slope_conflict(problem, point, direction)
                if conflict and max(map(abs, conflict)) > EDGE_SLOPE * site.fall * zero:
                    cause = "it is wrong, or the function has a kink here"
                    return wrong_gradient(problem, point, conflict, cause)
        is_blocked = (self.is_blocked and not zero) or site.noise > max(
            problem.noise(point.value), 1e-2 * max(abs(point.value), site.fall)
        )
        if site.probes.is_undefined or (self.met_failures and (is_blocked or not within_noise)):
            return Finding(
                Reason.NOT_FINITE, point, "Every way down leads to NaN or infinite values."
            )
        if is_blocked:
            return Finding(
                Reason.STALLED, point, "No step lowers the value, though the gradient is not zero."
            )
        if not within_noise:
            return Finding(
                Reason.STALLED,
                point,
                f"No step lowers the value, though the derivatives promise {newton.decrease:.1e} "
                f"against noise of {site.noise:.1e}.",
            )
        return None

    def _land(self) -> Point | None:
        """Put variables on a bound that only rounding keeps them from: it would cut every step."""
        site, problem, point = self.site, self.problem, self.point
        if problem.box is None:
            return None
        downhill = -problem.space.xp.sign(site.probes.gradient)
        step = ROUNDINGS * problem.precision * site.spans * downhill
        unblocked = problem.box.move(point.x, 1.0, step)[1]
        if unblocked is step:
            return None
        trial = site.visit(point.x + (step - unblocked))
        return trial if trial.value <= point.value + site.noise and site.is_usable(trial) else None
