"""The directions at a point of `minimize` whose curvature, as surveyed, proves nothing."""

import math
from collections.abc import Iterable, Iterator

from osculate.arrays.space import Vector
from osculate.derivatives.noise import is_noisy
from osculate.verdict.doubts import (
    LEADING,
    along,
    escape,
    idle_variables,
    joint_growth,
    outward_way,
    switched_off,
)
from osculate.verdict.site import CANCELLED_NOISE, MARGIN, NEAR, RUN_OFF, SHELF_LEAD, Doubt, Site
from osculate.verdict.survey import Survey

HELD_CURVATURE = 2.0  # The factor by which the rise there may differ from a parabola's.
HELD_BY_CHORD = 3.0  # The same beside a past move, which did not end exactly at the minimum.
LONG_STEP = 3e-3  # In spans. On an exponential tail Newton's step is 0.03, and a model's less.
ONWARD = 1e-4  # Of the way so far. A step adds a hundred times less near a minimum, more on a tail.
DRIFT_REACH = 0.1  # In spans. A variable that grows by less is only settling.
# The accuracy of a curvature, as a power of the precision: by exact slopes, and by differences.
CHORD_POWERS, PROBE_POWERS = (0.6, 0.25), (0.45, 0.25)


def surveyed_doubts(site: Site, survey: Survey) -> Iterator[Doubt]:
    if survey.obstructed is not None:
        yield further_along(site, survey.obstructed)
        if survey.uncontracted is None:  # The run goes on in any case.
            return
    # Under noise, the probes may have seen only the curvature of a pit in a level valley.
    is_pit = site.measured_noise > CANCELLED_NOISE * abs(site.point.value) > 0
    suspect = survey.uncontracted
    if suspect is None and is_pit and survey.may_be_blind:
        suspect = survey.probes.flattest
    if suspect is not None and not survey.stopping.is_large:
        yield along(site, suspect, is_weak=is_pit or _is_long(survey), dips=(1,))
    weak, downward = survey.weak, None
    if not survey.is_spanned:
        downward = survey.model.negative_curvature(survey.point, survey.free)
        downward = survey.probes.downward if downward is None else downward
        if downward is not None:
            yield along(site, downward, is_weak=False, dips=(1, -1))
        if not survey.trail.is_short:  # Among very many variables, a few may well be idle.
            yield from _idle(site, survey, weak)
    if survey.trail.is_short and not survey.is_near_zero and _is_running_off(site, survey.step):
        survey.is_rationed = False
        yield along(site, survey.step)
        return
    # The run's own moves come first: they follow a narrow valley better than any probe.
    chord = _flattest_chord(survey, weak)
    if chord is None and (shelf := _slight_chord(site, survey)) is not None:
        yield along(site, shelf, is_weak=False, lead=SHELF_LEAD)
    for valley in (chord, _flattest_probe(survey, weak), downward):
        if valley is not None:
            if survey.idle is None or not _is_one_of(survey.idle, valley / survey.spans):
                survey.probes.measure_stiffness()
                yield along(site, valley)
            yield from joint_growth(site, valley)
            return
    if not (survey.problem.exact_gradient or survey.trail.is_short):
        yield from joint_growth(site)
    # This look takes a call, so it needs a tape, or else noise to suspect.
    is_due = (is_pit or survey.problem.derivatives == "tape") and not survey.trail.is_short
    if is_due and (way := outward_way(site, survey.free)) is not None:
        yield from escape(site, way)
    yield from _inflections(site, survey)


def _is_long(survey: Survey) -> bool:
    """Say whether Newton's step is negligible only because noise hides its gain, as on a tail."""
    if survey.uncontracted is None or survey.is_near_zero:
        return False
    return survey.space.largest(survey.uncontracted / survey.spans) > LONG_STEP


def _is_running_off(site: Site, step: Vector | None) -> bool:
    """Say whether Newton's step is still long, in a variable that it takes further out or
    along the run's whole way.
    """
    if step is None:
        return False
    x, dot = site.point.x, site.space.dot
    travel = (x - site.start) / site.spans
    if dot(travel, step / site.spans) > ONWARD * dot(travel, travel):
        return True
    is_outward = (step * x > 0) & (abs(x) - abs(site.start) > RUN_OFF * site.lengths)
    reach = site.space.largest(step * is_outward / site.spans)
    return reach > max(LONG_STEP, LEADING * site.space.largest(step / site.spans))


def _idle(site: Site, survey: Survey, weak: float) -> Iterator[Doubt]:
    if site.space.count_nonzero(survey.probes.if_free(survey.effects <= weak)):
        survey.probes.measure_stiffness()  # The probes so far may have met only a valley.
        survey.take_effects()
    effects = survey.effects * (1 - 1.0 * survey.problem.faint_variables(survey.point.x))
    survey.idle = survey.probes.if_free(effects <= weak)
    # A noisy function, such as an adaptive integrator, may hang on a far too large variable.
    problem, value = survey.problem, survey.point.value
    may_be_unseen = not (problem.exact_gradient or is_noisy(problem.noise(value), value))
    is_unmoved = survey.point.x == site.start  # One that has moved has shown its scale.
    if not survey.is_near_zero and site.space.count_nonzero(survey.idle):
        yield from switched_off(site, survey.idle & (survey.point.gradient == 0))
    for doubt in idle_variables(site, effects, survey.idle):
        yield doubt._replace(is_unseen=may_be_unseen and bool((doubt.held & is_unmoved).any()))


def further_along(site: Site, move: Vector) -> Doubt:
    """Return the doubt that a curved valley is lower about one such move ahead."""
    lead = min(site.space.largest(move / site.spans), NEAR)
    return along(site, move, is_weak=False, lead=lead)


def _is_one_of(variables: Vector, shares: Vector) -> bool:
    """Say whether a direction moves only one variable much, and that one is marked."""
    leading = abs(shares) >= LEADING**2 * abs(shares).max()
    return int(leading.sum()) == 1 and bool((leading & variables).any())


def _slight_chord(site: Site, survey: Survey) -> Vector | None:
    """Return a late move of slight curvature, if that does not hold on both sides.

    Probes can miss an inflection, or blur it.
    """
    if survey.is_near_zero or survey.trail.is_short:
        return None
    slight, least, point = site.slight_curvature, MARGIN * survey.tolerance, survey.point
    moves = [
        (survey.probes.masked(chord), gain)
        for chord, gain in survey.trail.chords(point, slight, SHELF_LEAD)
        if gain > least
    ]
    chord, gain = _flattest(survey, moves, slight, 0.0)
    if chord is None:
        return None
    multiple = SHELF_LEAD / survey.space.largest(chord / survey.spans)
    expected = gain * multiple**2
    rises = (site.visit(point.x + t * chord).value - point.value for t in (multiple, -multiple))
    holds = all(expected / HELD_BY_CHORD < rise < expected * HELD_BY_CHORD for rise in rises)
    return None if holds else chord


def _inflections(site: Site, survey: Survey) -> Iterator[Doubt]:
    """Look a little onward where the curvature is slight, and doubt it if it has not held."""
    probes, space, point, way = survey.probes, survey.space, survey.point, survey.softest
    if survey.is_near_zero or survey.trail.is_short:
        return
    most = HELD_CURVATURE
    if 0 < probes.softness < math.inf:
        most *= probes.seen_softness / probes.softness
        reach = space.largest(probes.flattest / probes.sizes)
        way = probes.flattest / (reach * math.sqrt(probes.softness))
    if way is None:
        return
    reach = space.largest(way / survey.spans)
    is_slight = site.slight_curvature * reach**2 > 1
    # The errors of differenced gradients pass for curvature between close iterates.
    if not (is_slight or (survey.is_spanned and not survey.problem.exact_gradient)):
        return
    is_onward = space.dot(way / survey.spans**2, point.x - site.start) >= 0
    lead = SHELF_LEAD if is_onward else -SHELF_LEAD

    def curvature(t: float) -> float:
        return 2 * (site.visit(point.x + t / reach * way).value - point.value) * (reach / t) ** 2

    if (onward := curvature(lead)) >= most:  # The way down from an inflection may lie behind.
        lead = -lead if curvature(-lead) < 1 / HELD_CURVATURE else lead
    if not 1 / HELD_CURVATURE < onward < most:
        yield along(site, way, is_weak=False, lead=lead)


def _flattest_chord(survey: Survey, weak: float) -> Vector | None:
    accuracy, effects, tolerance = survey.accuracy(CHORD_POWERS), survey.effects, survey.tolerance
    most = weak if effects is None else max(weak, accuracy * survey.space.total(effects))
    x = survey.point.x
    moves = (
        (survey.probes.masked(chord), max(gain, tolerance))
        for chord, gain in survey.trail.chords(survey.point, most)
        # Among many variables some are always slow, but few of those grow.
        if not survey.trail.is_short
        or ((abs(x) - abs(x - chord)) / survey.spans).max() > DRIFT_REACH
    )
    return _flattest(survey, moves, weak, accuracy)[0]


def _flattest_probe(survey: Survey, weak: float) -> Vector | None:
    probes = survey.probes
    if probes.flattest is None or survey.trail.is_short:
        return None
    whole = probes.flattest / survey.space.largest(probes.flattest / probes.sizes)
    moves = [(whole, 0.5 * probes.softness)]
    return _flattest(survey, moves, weak, survey.accuracy(PROBE_POWERS))[0]


def _flattest(
    survey: Survey, moves: Iterable[tuple[Vector, float]], weak: float, accuracy: float
) -> tuple[Vector | None, float]:
    """Of some moves, each with the rise that it causes, return the flattest pair if it is doubtful.

    That is so if its curvature over a span is `weak`. It is also so if the variables' own
    curvatures cancel along it to within the `accuracy` of the derivatives.
    """
    space, found, least = survey.space, (None, 0.0), 1.0
    most_cancelled = 0.0 if survey.effects is None else accuracy * space.total(survey.effects)
    for move, rise in moves:
        shares = move / survey.spans
        squared = min(space.largest(shares), 1.0) ** 2
        limit = weak * squared
        if 2 * rise < most_cancelled * squared:
            limit = max(limit, accuracy * space.dot(survey.effects, shares.clip(-1, 1) ** 2))
        if 2 * rise < least * limit:
            found, least = (move, rise), 2 * rise / limit
    return found
