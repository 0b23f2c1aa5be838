"""The one function that judges a point, for every solver."""

from osculate.verdict.profile import Profile
from osculate.verdict.site import Finding, Site


def certify(site: Site) -> Finding:
    """Return a verdict, or a lower point from which to go on.

    A point is a minimum if Newton's step is negligible, and along every direction either the
    curvature is clearly positive or the profile does not fall, near or far.
    """
    failure = site.test_newton_step()
    if failure is not None and not failure.is_obstructed:
        return failure
    for doubt in site.doubts():
        if finding := Profile(site, doubt).judge():
            return finding
    return failure or site.conclude()
