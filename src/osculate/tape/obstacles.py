"""Say where a function did what the tape cannot follow, and how to write it instead."""

import linecache
import os
import sys
import textwrap
import traceback
from collections.abc import Iterable
from types import FrameType

# Their frames are not the place to look: that is the user's line which called them.
LIBRARIES = frozenset(("osculate", "numpy", "scipy", "pandas", "xarray", "sklearn", "statsmodels"))
LIBRARIES |= {"torch", "jax", "numba", "matplotlib", *sys.stdlib_module_names}
LONGEST_ERROR = 200  # Characters. An error may quote a whole array.

USE_LISTED = "Write it with the operations that docs/derivatives.md lists."
COMPILED_BY_NUMBA = (
    "The tape cannot follow a function compiled by Numba. Use its `py_func`, or keep it and accept "
    "differences."
)
ADVICE = {
    "a plain array": (
        "Make the array in the function itself, with `np.zeros` or `np.array`, or build it with "
        "`np.concatenate`, `np.stack` or `np.where`."
    ),
    "a plain number": (
        "Use NumPy's function in place of the one that needs a float. To fill an array, make it "
        "in the function itself with `np.zeros`."
    ),
    "astype": "Keep values in float64.",
    "scipy.integrate": (
        "Use a rule with fixed steps: `np.trapezoid` for an integral, or a loop of Runge-Kutta "
        "steps for a differential equation."
    ),
    "scipy.optimize.rosen": "Write out its formula in NumPy.",
    "scipy.optimize": "For a solver, take a fixed number of Newton's steps in a loop.",
    "numpy.vectorize": "Call the function on whole arrays, with `np.where` for its branches.",
}


class Untraceable(Exception):
    """The tape cannot hold or follow something. The text, if any, is a whole explanation."""


def describe(what: str, cause: str = "") -> str:
    """Describe an obstacle that the call in progress has just met."""
    place, library_function = _place(traceback.walk_stack(sys._getframe()))
    what = library_function or what
    advice = next((text for key, text in ADVICE.items() if key in what), USE_LISTED)
    return f"{place}{cause or f'The tape cannot follow {what}. {advice}'}"


def describe_error(error: Exception) -> str:
    place, _ = _place(reversed(list(traceback.walk_tb(error.__traceback__))))
    if type(error).__module__.partition(".")[0] == "numba":
        return f"{place}{COMPILED_BY_NUMBA}"
    first_line = str(error).strip().partition("\n")[0]
    text = f"{type(error).__name__}({textwrap.shorten(first_line, LONGEST_ERROR)!r})"
    return f"{place}With stand-ins for its variables, the function raised {text}. {USE_LISTED}"


def _place(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, str]:
    """From the innermost frame out, find the user's line and the library function it calls."""
    called = ""
    for frame, number in frames:
        module = frame.f_globals.get("__name__") or ""
        if module.partition(".")[0] not in LIBRARIES:
            file = frame.f_code.co_filename
            line = linecache.getline(file, number).strip()
            return f"{os.path.basename(file)}, line {number}{line and f', `{line}`'}: ", called
        if module == "osculate.tape.trace" and called.startswith("`scipy"):
            return "", called  # It is the traced function itself.
        name = frame.f_code.co_qualname.removesuffix(".__call__")
        called = "" if module.startswith("osculate") else f"`{public_part(module)}.{name}`"
    return "", ""


def public_part(module: str) -> str:
    """Return the name that users know a module by: numpy.linalg for numpy.linalg._linalg."""
    parts = module.split(".")
    return ".".join(parts[:2] if len(parts) > 1 and parts[1] not in ("_core", "lib") else parts[:1])
