"""The one function that judges a point, for every solver."""

from osculate.problems.problem import NEAR_ZERO
from osculate.problems.reasons import Reason
from osculate.verdict.doubts import joint_escape, joint_travel
from osculate.verdict.profile import Profile
from osculate.verdict.site import MARGIN, Finding, Site
from osculate.verdict.tails import OVERFLOWED, ROUNDED, Approach


def certify(site: Site) -> Finding:
    """Return a verdict, or a lower point from which to go on.

    A point is a minimum if Newton's step is negligible, and along every direction either the
    curvature is clearly positive or the profile does not fall, near or far.
    """
    failure = site.test_newton_step()
    if failure is not None and not failure.is_obstructed:
        return failure
    is_zero = abs(site.point.value) <= max(NEAR_ZERO * site.fall, MARGIN * site.tolerance)
    is_doubted = is_weak = False
    joint = None
    for doubt in site.doubts():
        if finding := (profile := Profile(site, doubt)).judge():
            return finding
        is_doubted, is_weak = True, is_weak or doubt.is_weak
        if not (doubt.is_redundant or doubt.is_idle):
            joint = joint_travel(site, doubt.held, profile.level_places()) or joint
            joint = joint or joint_escape(site, profile.low_places())
    # With too many variables held, its walls are arbitrary, and prove no noise.
    if joint and (finding := Profile(site, joint).judge()) and finding.reason != Reason.STALLED:
        return finding
    # Slopes that are not zero usually lead on down a tail, but not where some terms have cancelled.
    has_faded = is_zero and is_doubted and site.has_gone_outward
    may_be_tail = (is_zero or is_weak) if site.may_be_rounded else has_faded
    if may_be_tail or is_weak or has_faded:
        approach = Approach(site, site.start, site.point)
        if may_be_tail and approach.is_rounded_tail():
            return Finding(Reason.PLATEAU, site.point, ROUNDED)
        if (is_weak or has_faded) and approach.fades_into_overflow():
            return Finding(Reason.PLATEAU, site.point, OVERFLOWED)
    return failure or site.conclude()
