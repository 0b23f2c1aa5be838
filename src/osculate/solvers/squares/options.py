"""How to run a least-squares solver, and the settings that suit each kind of Jacobian."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from osculate.solvers.squares.descent import LEVENBERG_MARQUARDT, TRUST_REGION, Settings
from osculate.solvers.squares.paired import PairedDescent

# The relative decrease that may be left. It is as small as the Jacobian's accuracy can resolve,
# except for large problems, where further digits would cost whole factorizations.
SPARSE_TOLERANCE = 1e-9
TOLERANCES = {
    "exact": 1e-19,
    "central": 1e-17,
    "forward": 1e-14,
    "sparse": SPARSE_TOLERANCE,
}
# A jitter must stay in sight of the stopping test. Large problems could not afford to settle it.
JITTERS = {"exact": 1e-12, "central": 1e-10, "forward": 1e-8, "sparse": 0.0}
FAINT_COLUMN = 1e3  # Roundings. Sparse problems have weights too far apart for this to mean much.
# The first damping. Large problems have weak directions that the usual one would freeze.
DENSE_DAMPING, SPARSE_DAMPING, NO_DAMPING = 1e-4, 1e-10, 1e-30
# Finding the damping for a radius takes several factorizations, so larger problems steer by λ.
LARGEST_TRUST_REGION = 200
# The default limit on evaluations. A run that needs more is crawling.
BASE_EVALUATIONS, EVALUATIONS_PER_VARIABLE, MOST_EVALUATIONS = 1000, 500, 5000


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


class Options(NamedTuple):
    control: int | None = None  # None lets the kind of Jacobian decide.
    matrix_free: bool = False
    dense_only: bool = False
    undamped: bool = (
        False  # Whether to start with full steps, which solve a linear problem at once.
    )
    evaluation_limit: float | None = None
    tolerances: Tolerances | None = None
    observer: Callable[[PairedDescent], None] | None = None  # It is called after each iteration.

    def limited(self, evaluation_limit: float) -> "Options":
        return self._replace(evaluation_limit=evaluation_limit)

    def auxiliary(self, evaluation_limit: float | None = None) -> "Options":
        """Return those for a run of the library's own: the caller's method, and nothing else."""
        return self._replace(observer=None, tolerances=None, evaluation_limit=evaluation_limit)


DEFAULTS = Options()


def chosen_control(asked: int | None, size: int, sparse: bool) -> int:
    default = LEVENBERG_MARQUARDT if sparse or size > LARGEST_TRUST_REGION else TRUST_REGION
    return default if asked is None else asked


def settings_for(options: Options, kind: str, size: int) -> Settings:
    """`kind` is a key of `TOLERANCES`."""
    settings = _tuned(kind, size, options.control, options.evaluation_limit, options.tolerances)
    if options.undamped:
        return settings._replace(
            control=LEVENBERG_MARQUARDT, damping=NO_DAMPING, jitter=0.0, faint=0.0
        )
    return settings


@lru_cache(maxsize=64)
def _tuned(
    kind: str,
    size: int,
    control: int | None,
    evaluation_limit: float | None,
    tolerances: Tolerances | None,
) -> Settings:
    usual = min(BASE_EVALUATIONS + EVALUATIONS_PER_VARIABLE * size, MOST_EVALUATIONS)
    settings = Settings(
        control=chosen_control(control, size, kind == "sparse"),
        evaluation_limit=float(evaluation_limit or usual),
        tolerance=TOLERANCES[kind],
        damping=SPARSE_DAMPING if kind == "sparse" else DENSE_DAMPING,
        jitter=JITTERS[kind] if size > 1 else 0.0,  # One variable that moves has no symmetry left.
        faint=0.0 if kind == "sparse" else FAINT_COLUMN,
    )
    if tolerances is None:
        return settings
    return settings._replace(tolerance=0.0, jitter=0.0, **tolerances._asdict())
