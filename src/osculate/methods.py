"""Each method as a callable, to pass as `method=` to `scipy.optimize.minimize` and its clients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from osculate.api.assembly import METHODS
from osculate.api.minimize import minimize
from osculate.api.results import Result

PROBLEM_KEYWORDS = ("jac", "hess", "hessp", "bounds", "constraints", "callback", "tol")


@dataclass(frozen=True)
class Method:
    name: str | None

    def __call__(self, fun: Callable[..., Any], x0: Any, args: Any = (), **options: Any) -> Result:
        given = {key: options.pop(key) for key in PROBLEM_KEYWORDS if key in options}
        return minimize(fun, x0, args, self.name, options=options, **given)


auto = Method(None)
# `newton`, `trust_region` and the rest: each method's name, with underscores.
globals().update({name.replace("-", "_"): Method(name) for name in (*METHODS, "sqp")})

if TYPE_CHECKING:

    def __getattr__(name: str) -> Method: ...
