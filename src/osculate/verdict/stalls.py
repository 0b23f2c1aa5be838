"""Why no step lowers the value, though the derivatives promise that one should."""

import math

from osculate.arrays.space import Vector
from osculate.derivatives.noise import LEAST_STEP, inward_direction
from osculate.problems.diagnosis import slope_conflict
from osculate.problems.problem import Point, Problem
from osculate.problems.reasons import Reason
from osculate.verdict.site import Finding

SAME_SLOPE = 1e-3  # Slopes on the two sides that agree to this show that there is no kink.


def audit(problem: Problem, point: Point) -> Finding | None:
    """Check the gradient of a run that struggles: a wrong one can creep on for very long."""
    if not problem.exact_gradient:
        return None
    direction = _random_direction(problem, point.x)
    ahead = slope_conflict(problem, point, direction)
    behind = ahead and slope_conflict(problem, point, -direction)
    if ahead and behind and math.isclose(ahead[1], -behind[1], rel_tol=SAME_SLOPE):
        return _reject_gradient(point, ahead, "it is wrong")
    return None


def check_slopes(problem: Problem, point: Point, downhill: Vector, least: float) -> Finding | None:
    """Compare the gradient with the values, downhill and at random, where slopes exceed `least`."""
    for direction in (downhill, _random_direction(problem, point.x)):
        conflict = slope_conflict(problem, point, direction)
        if conflict and max(map(abs, conflict)) > least:
            cause = "it is wrong, or the function has a kink here"
            return _reject_gradient(point, conflict, cause)
    return None


def _random_direction(problem: Problem, x: Vector) -> Vector:
    return inward_direction(x, problem.sizes(x), problem.inside, 3, problem.space)


def _reject_gradient(point: Point, slopes: tuple[float, float], cause: str) -> Finding:
    claim = "The gradient gives a slope of {:.3g} where the values give {:.3g}"
    return Finding(Reason.BAD_GRADIENT, point, f"{claim.format(*slopes)}: {cause}.")


def landing(problem: Problem, x: Vector, gradient: Vector) -> Vector | None:
    """Put variables on a bound that only rounding keeps them from: it would cut every step."""
    if problem.box is None:
        return None
    step = -LEAST_STEP * problem.precision * problem.spans(x) * problem.space.xp.sign(gradient)
    unblocked = problem.box.move(x, 1.0, step)[1]
    return None if unblocked is step else x + (step - unblocked)


def stalled(point: Point, promise: float | None, noise: float, met_failures: bool) -> Finding:
    """`promise` is the decrease of Newton's step, or None if that could not be found."""
    if met_failures:
        reason, message = Reason.NOT_FINITE, "Every way down leads to NaN or infinite values."
    elif promise is None:
        reason, message = (
            Reason.STALLED,
            "No step lowers the value, though the gradient is not zero.",
        )
    else:
        reason = Reason.STALLED
        message = (
            f"No step lowers the value, though the derivatives promise {promise:.1e} "
            f"against noise of {noise:.1e}."
        )
    return Finding(reason, point, message, is_obstructed=True)
