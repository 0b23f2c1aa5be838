"""What a function's bytecode shows of the names that it uses, and of what it does to them."""

import dis
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from osculate.tape.obstacles import LIBRARIES

# Ours that wrap a user's function, and are seen through.
SEEN_THROUGH = ("osculate.api.", "osculate.fitting.", "osculate.problems.", "osculate.formula.")


class Usage(NamedTuple):
    """What a function's code does, with that of the functions within it."""

    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    builds_lists: bool
    assigns: bool
    watches: bool  # Whether it may use one of the methods that `Watched` has.
    sets_globals: bool
    has_effects: bool  # Whether it imports, or sets a global or an attribute.


NO_USAGE = Usage((), (), False, False, False, False, False)


@lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> Usage:
    codes, uses = [code], dict[str, dict[Any, None]]()
    for one in codes:
        codes += [inner for inner in one.co_consts if isinstance(inner, CodeType)]
        for step in dis.get_instructions(one):
            is_subscript = step.opname == "BINARY_OP" and step.argrepr == "[]"
            names = uses.setdefault("BINARY_SUBSCR" if is_subscript else step.opname, {})
            names[step.argval if isinstance(step.argval, str) else ""] = None
    attributes = (*uses.get("LOAD_ATTR", ()), *uses.get("LOAD_METHOD", ()))
    assigns = "STORE_SUBSCR" in uses or "STORE_SLICE" in uses or "at" in attributes
    has_masks = "COMPARE_OP" in uses and "BINARY_SUBSCR" in uses
    return Usage(
        (*uses.get("LOAD_GLOBAL", ()), *uses.get("STORE_GLOBAL", ())),
        attributes,
        "BUILD_LIST" in uses,
        assigns,
        has_masks or "dot" in attributes or (assigns and "copy" in attributes),
        "STORE_GLOBAL" in uses,
        not uses.keys().isdisjoint(("STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME")),
    )


@lru_cache(maxsize=4096)
def is_foreign(module: str | None) -> bool:
    """A library's code is never copied. What a stand-in can do in it, it does by itself."""
    module = module or ""
    return module.partition(".")[0] in LIBRARIES and not module.startswith(SEEN_THROUGH)
