"""Options that give values by name, such as `--start a=1,tau=2` and `--bounds tau=0:`."""

import math
from argparse import ArgumentParser
from collections.abc import Collection, Iterator
from typing import Any

from osculate.formula.grammar import normalized
from osculate.problems.parameters import require_parameters


def add_list(parser: ArgumentParser, flag: str, form: str, purpose: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar=form, help=purpose)


def entries(given: list[str]) -> list[str]:
    return [normalized(entry) for text in given for entry in _split(text) if entry.strip()]


def _split(text: str) -> Iterator[str]:
    """Cut at the commas that are outside all brackets."""
    depth, begin = 0, 0
    for k, character in enumerate(text):
        depth += (character in "([") - (character in ")]")
        if character == "," and depth <= 0:
            yield text[begin:k]
            begin = k + 1
    yield text[begin:]


def formulas(given: list[str], flag: str, may_be_bare: bool = False) -> dict[str, str]:
    """Read NAME=FORMULA. A bare formula is its own name."""
    found = {}
    for entry in entries(given):
        name, _, text = (part.strip() for part in entry.partition("="))
        if not (name.isidentifier() and text):
            if name.endswith("]") and text and not may_be_bare:
                raise ValueError(
                    f"{flag} holds within every group. Relate groups by --constraint {entry!r}."
                )
            if not may_be_bare:
                raise ValueError(f"{flag} needs NAME=FORMULA, not {entry!r}.")
            name = text = entry
        if name in found:
            raise ValueError(f"{flag} gives {name} twice.")
        found[name] = text
    return found


def _pairs(given: list[str], flag: str) -> Iterator[tuple[str, str]]:
    seen = set()
    for entry in entries(given):
        name, _, value = (part.strip() for part in entry.partition("="))
        if not (name.partition("[")[0] if name.endswith("]") else name).isidentifier():
            raise ValueError(f"{flag} needs NAME=VALUE, with a decimal point, not {entry!r}.")
        if name in seen:
            raise ValueError(f"{flag} gives {name} twice.")
        seen.add(name)
        yield name, value


def _number(text: str, flag: str, name: str, finite: bool = True) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if math.isnan(number) or (finite and math.isinf(number)):
        raise ValueError(f"{flag} needs a number for {name}, not {text!r}.")
    return number


def values(given: list[str], flag: str, known: dict[str, float] | None = None) -> dict[str, float]:
    """A name with no value takes the one in `known`."""
    return {
        name: known[name] if not text and known and name in known else _number(text, flag, name)
        for name, text in _pairs(given, flag)
    }


def ranges(given: list[str]) -> dict[str, tuple[float, float]]:
    found = {}
    for name, text in _pairs(given, "--bounds"):
        if text.count(":") != 1:
            raise ValueError(f"--bounds needs {name}=LOW:HIGH, where either side may be empty.")
        low, high = (side.strip() for side in text.split(":"))
        found[name] = (
            _number(low or "-inf", "--bounds", name, finite=False),
            _number(high or "inf", "--bounds", name, finite=False),
        )
    return found


def require_known(
    settings: dict[str, Any], names: Collection[str], has_groups: bool = False
) -> None:
    """`settings` maps each flag to what it gave. A global fit itself checks names such as a[1]."""
    for flag, given in settings.items():
        whole = [name for name in given if not (has_groups and name.endswith("]"))]
        require_parameters(whole, names, flag)
