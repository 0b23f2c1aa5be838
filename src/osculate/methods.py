"""Each method as a callable, to pass as `method=` to `scipy.optimize.minimize` and its clients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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
newton = Method("newton")
trust_region = Method("trust-region")
levenberg_marquardt = Method("levenberg-marquardt")
hessian_free = Method("hessian-free")
bfgs = Method("bfgs")
lbfgs = Method("lbfgs")
cg = Method("cg")
gradient_descent = Method("gradient-descent")
