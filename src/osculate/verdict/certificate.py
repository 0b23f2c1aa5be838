"""The one function that judges a point, for every solver."""

from osculate.problems.problem import NEAR_ZERO
from osculate.problems.reasons import Reason
from osculate.verdict.profile import Profile
from osculate.verdict.site import Finding, Site
from osculate.verdict.tails import ROUNDED, is_rounded_tail


def certify(site: Site) -> Finding:
    """Return a verdict, or a lower point from which to go on.

    A point is a minimum if Newton's step is negligible, and along every direction either the
    curvature is clearly positive or the profile does not fall, near or far.
    """
    failure = site.test_newton_step()
    if failure is not None and not failure.is_obstructed:
        return failure
    is_level = abs(site.point.value) <= NEAR_ZERO * site.fall
    for doubt in site.doubts():
        if finding := Profile(site, doubt).judge():
            return finding
        is_level |= doubt.is_weak
    if is_level and site.may_be_rounded and is_rounded_tail(site, site.start, site.point):
        return Finding(Reason.PLATEAU, site.point, ROUNDED)
    return failure or site.conclude()
