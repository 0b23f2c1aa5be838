"""Under coarse noise, a level profile proves nothing. Only a clear bowl shows a minimum."""

import math

from osculate.derivatives.noise import DEVIATIONS, ZOOM, roughness
from osculate.problems.reasons import Reason
from osculate.verdict.continuation import Continuation
from osculate.verdict.site import MARGIN, NEAR, Finding

WIDE = 0.75  # In spans. A parabola rises six times as much there as it does at `NEAR`.
ROUGH_STRETCH = 1e-4  # In spans: many roundings of float32, yet too short to show a bend.
STAIR_STRETCH = 1e-2  # In spans. Wider stairs leave no slope to follow.
BOWL_RISE = 30.0  # In noises. A floor that noise keeps from settling is too high by less.
# Under coarse noise, walls this many times as steep as a bowl can hide a second valley within it.
NARROW = 1e5


def coarse_noise(valley: Continuation) -> float:
    """Return the noise along the valley if it could hide a long slope there, and else zero.

    Across a valley the function is too steep for a step that shows all of its rounding.
    """
    site, least = valley.site, valley.site.coarse_noise
    if site.has_exact_slopes or not least < abs(site.point.value):
        return 0.0
    if valley.holds_runaway and (stairs := _wide_stairs(valley, max(least, site.noise))):
        return stairs
    if valley.doubt.is_idle:  # Noise can hide an effect, but an unused variable changes nothing.
        return site.noise if site.noise > least and valley.line(valley.course)(NEAR) else 0.0
    noise = DEVIATIONS * roughness(valley.line(ROUGH_STRETCH * valley.course), 0.0)
    if valley.holds_runaway:
        valley.allow_noise(noise)
    if not valley.doubt.is_redundant:  # Then that stretch may be level only as one stair is.
        noise = max(noise, min(site.measured_noise, site.noise))
    return noise if noise > least else 0.0


def _wide_stairs(valley: Continuation, least: float) -> float:
    """A huge variable may act through a few stairs. Unlike a kink, they lie on both sides."""

    def over(stretch: float) -> float:
        return min(roughness(valley.line(side * stretch * valley.course), 0.0) for side in (1, -1))

    if not DEVIATIONS * (rough := over(STAIR_STRETCH)) > least:
        return 0.0
    is_bend = not over(ZOOM * STAIR_STRETCH) < ZOOM**2 * rough
    return 0.0 if is_bend else DEVIATIONS * rough


def require_bowl(valley: Continuation, noise: float) -> Finding | None:
    """Under coarse noise level ground proves nothing, and floors come out too high.

    They are sought from the valley's side, where the noise is greater by the root of the value.
    """
    value, wall = abs(valley.site.point.value), valley.line(valley.course * valley.doubt.held)(NEAR)
    growth = math.sqrt(wall / value) if 0 < wall < math.inf else 1.0
    least = max(BOWL_RISE, growth)
    if all(_rises_clearly(valley, side, least, noise) for side in (-1, 1)):
        is_narrow = wall > NARROW * max(valley.rise(-NEAR), valley.rise(NEAR))
        has_room = len(valley.course) > 2  # A second valley needs a direction beside the wall's.
        if not (is_narrow and has_room):
            return None
    message = (
        f"Noise of {noise:.1e}, at a value of {valley.site.point.value:.3g}, hides whether a "
        "valley goes on down."
    )
    return Finding(Reason.STALLED, valley.site.point, message)


def _rises_clearly(valley: Continuation, side: int, noises: float, noise: float) -> bool:
    """Where the rise has begun, look further too, where the noise may be greater."""
    if (rise := valley.rise(side * NEAR)) > noises * noise:
        return True
    if not (rise > MARGIN * noise and valley.rise(t := side * WIDE) > noises * noise):
        return False
    return valley.rise(t) > MARGIN * valley.noise_at(t)
