"""Functions of a fit's parameters: derived quantities, ties, and the sides of constraints."""

import inspect
import re
from collections.abc import Callable, Collection
from itertools import pairwise
from typing import Any, NamedTuple

from osculate.formula.grammar import TOKEN, as_function, constants_in, names_in, normalized, parse
from osculate.problems.parameters import require_parameters

# A quoted name, or else one with a group's label, as in a[3].
QUOTED_OR_LABELLED = re.compile(r"""(`[^`]+`|"[^"]+"|'[^']+')|([^\W\d]\w*\[[^\]`]*\])""")
RELATIONS = {"<": -1, "<=": -1, "=": 0, ">": 1, ">=": 1}  # The sign of left - right.


class Quantity(NamedTuple):
    """`function` takes the values of `names`, in that order."""

    text: str
    names: list[str]
    function: Callable[..., Any]

    @classmethod
    def parameter(cls, name: str) -> "Quantity":
        return cls(name, [name], _itself)

    @property
    def is_parameter(self) -> bool:
        return self.function is _itself


class Relation(NamedTuple):
    """A constraint: `slack` is zero if it `is_equation`, and else not negative."""

    slack: Quantity
    is_equation: bool


def _itself(value: Any) -> Any:
    return value


def quantity_from(given: Any, known: Collection[str]) -> Quantity:
    """Take a name, a formula, or a function whose arguments are named after parameters."""
    if isinstance(given, Quantity):
        return given
    if callable(given):
        return _from_function(given, known)
    if not isinstance(given, str):
        raise TypeError(f"A quantity must be a name, a formula or a function, not {given!r}.")
    if given in known:
        return Quantity.parameter(given)
    left, steps = parse(_with_labels_quoted(given))
    if left:
        raise ValueError(f"{given!r} must be an expression, such as 'a/b', with no left side.")
    constants = {name: value for name, value in constants_in(steps).items() if name not in known}
    names = [name for name in names_in(steps) if name not in constants]
    require_parameters(names, known, None if names == [given] else repr(given))
    return Quantity(normalized(given), names, as_function(steps, names, constants))


def _with_labels_quoted(text: str) -> str:
    return QUOTED_OR_LABELLED.sub(lambda match: match[1] or f"`{match[2]}`", text)


def _from_function(function: Callable[..., Any], known: Collection[str]) -> Quantity:
    text = getattr(function, "__name__", "<lambda>").replace("<lambda>", "the quantity")
    arguments = inspect.signature(function).parameters.values()
    names = [
        one.name
        for one in arguments
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        and (one.default is one.empty or one.name in known)
    ]
    require_parameters(names, known, "The function's signature")
    if any(one.kind == one.VAR_KEYWORD for one in arguments):
        names += [name for name in known if name not in names and not name.endswith("]")]
    if not names:
        raise ValueError("The function must take parameters by name, as `lambda a, b: a / b` does.")
    return Quantity(text, names, lambda *values: function(**dict(zip(names, values, strict=True))))


def relations_from(text: Any, known: Collection[str]) -> list[Relation]:
    """Parse "a <= b" or "a + b == 1". A chain such as "a < b < c" gives several."""
    if not isinstance(text, str):
        raise TypeError(f"A constraint must be a formula, such as 'a <= b', not {text!r}.")
    sides, symbols = _split(text.replace("==", "=").replace("≤", "<=").replace("≥", ">="))
    if not symbols or not all(sides):
        raise ValueError(f"The constraint {text!r} needs two sides, with <=, >= or == between.")
    relations = []
    for (left, right), symbol in zip(pairwise(sides), symbols, strict=True):
        larger, smaller = (right, left) if RELATIONS[symbol] < 0 else (left, right)
        for side in (left, right):  # So that an error quotes what the caller wrote.
            quantity_from(side, known)
        slack = quantity_from(f"({larger}) - ({smaller})", known)
        if not slack.names:
            raise ValueError(f"The constraint {text!r} names no parameter.")
        written = f"{left} {'==' if symbol == '=' else symbol} {right}".replace("`", "")
        relations.append(Relation(slack._replace(text=written), symbol == "="))
    return relations


def _split(text: str) -> tuple[list[str], list[str]]:
    """Cut at each comparison that is outside all brackets."""
    text, sides, symbols, depth, begin = _with_labels_quoted(text), [], [], 0, 0
    for match in TOKEN.finditer(text):
        depth += (match[0] == "(") - (match[0] == ")")
        if depth == 0 and match[0] in RELATIONS:
            sides.append(text[begin : match.start()].strip())
            symbols.append(match[0])
            begin = match.end()
    return [*sides, text[begin:].strip()], symbols
