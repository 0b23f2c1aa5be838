"""Send on a call of `minimize` that asks for more than a smooth function within bounds."""

from typing import Any

from osculate.api.options import Options
from osculate.api.results import Result
from osculate.api.wrapping import Door, is_wrapped, wrapped
from osculate.problems.inputs import has_constraints


def is_extended(fun: Any, x0: Any, method: Any, constraints: Any, options: Options) -> bool:
    if "l1" in options or "has_aux" in options or method == "sqp":
        return True
    return has_constraints(constraints) or is_wrapped(fun, x0)


def minimize_extended(minimize: Door, given: dict[str, Any]) -> Result:
    """Take off one layer. All but the constraints call `minimize` again for the rest."""
    if "has_aux" in given["options"]:
        has_aux = given["options"].pop("has_aux")
        return wrapped(minimize, given, True) if has_aux else minimize(**given)
    if is_wrapped(given["fun"], given["x0"]):
        return wrapped(minimize, given, False)
    # A plain solve should not wait for these imports.
    from osculate.api.constrained import minimize_constrained
    from osculate.api.lasso import minimize_with_l1

    if "l1" in given["options"]:
        return minimize_with_l1(minimize, given)
    return minimize_constrained(**given)
