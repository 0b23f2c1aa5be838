"""The settings that suit each kind of Jacobian."""

from functools import lru_cache
from typing import NamedTuple

from osculate.solvers.squares.descent import LEVENBERG_MARQUARDT, TRUST_REGION, Settings

# The relative decrease that may be left. It is as small as the Jacobian's accuracy can resolve,
# except for large problems, where further digits would cost whole factorizations.
SPARSE_TOLERANCE = 1e-9
TOLERANCES = {
    "exact": 1e-19,
    "central": 1e-17,
    "forward": 1e-14,
    "sparse": SPARSE_TOLERANCE,
}


class Tolerances(NamedTuple):
    """The caller's, as in `Settings`."""

    ftol: float
    xtol: float
    gtol: float
    scaled: bool

    @property
    def needs_gradient(self) -> bool:
        """Whether only `gtol` can give success.

        `ftol` and `xtol` hold once no step is left, and a cosine is then zero to rounding.
        """
        return self.gtol > 0 and not (self.scaled or self.ftol or self.xtol)


def chosen_control(asked: int | None, size: int, sparse: bool) -> int:
    # Finding the damping for a radius takes several factorizations, so large problems steer by λ.
    default = LEVENBERG_MARQUARDT if sparse or size > 200 else TRUST_REGION
    return default if asked is None else asked


@lru_cache(maxsize=64)
def tuned(
    kind: str,
    size: int,
    control: int | None,
    evaluation_limit: float | None,
    tolerances: Tolerances | None,
) -> Settings:
    settings = Settings(
        control=chosen_control(control, size, kind == "sparse"),
        evaluation_limit=float(evaluation_limit or min(1000 + 500 * size, 5000)),
        tolerance=TOLERANCES[kind],
        damping=1e-10 if kind == "sparse" else 1e-4,
    )
    if tolerances is None:
        return settings
    return settings._replace(tolerance=0.0, **tolerances._asdict())
