"""What goes around a solve at any front door: auxiliary output, and the derivative of the answer.

Each calls the door again, with `given`, its arguments by name, changed to a plainer problem.
"""

import sys
from collections.abc import Callable
from typing import Any

from osculate.api.results import Result
from osculate.problems.libraries import library_of

Door = Callable[..., Result]


class Inner:
    """Marks the function of a solve whose derivative, if one is wanted, is taken care of."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def is_wrapped(fun: Any, x0: Any) -> bool:
    """Say whether the array library may want to differentiate or to trace this solve."""
    if not (library := library_of(x0)) or isinstance(fun, Inner):
        return False
    if library == "torch":
        return sys.modules["torch"].is_grad_enabled()
    from osculate.derivatives.jax_programs import is_transformed

    return is_transformed()


def wrapped(door: Door, given: dict[str, Any], has_aux: bool) -> Result:
    if has_aux:
        return _with_aux(door, given)
    if library_of(given["x0"]) == "torch":
        from osculate.api.torch_solutions import differentiable
    else:
        from osculate.api.jax_solutions import differentiable
    return differentiable(door, given)


def _with_aux(door: Door, given: dict[str, Any]) -> Result:
    """With jac=True the function returns ((value, aux), derivative), as in JAX."""
    fun, is_paired = given["fun"], given["jac"] is True

    def split(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        output = fun(*args, **kwargs)
        both = output[0] if is_paired else output
        if not (isinstance(both, tuple | list) and len(both) == 2):
            raise ValueError("With has_aux=True, `fun` must return (value, aux).")
        return (both[0], output[1]) if is_paired else both[0], both[1]

    result = door(**given | {"fun": lambda *args, **kwargs: split(*args, **kwargs)[0]})
    x = result.x if library_of(given["x0"]) else result.x.copy()
    result["aux"] = split(x, *given["args"], **given.get("kwargs", {}))[1]
    return result
